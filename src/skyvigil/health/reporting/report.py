"""Presentation: the pages of `train`, `evaluate` and `predict`."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from skyvigil.health import metrics
from skyvigil.health.data.reading import Telemetry
from skyvigil.health.model.diagnoser import Diagnosis
from skyvigil.health.model.prognoser import Prognosis
from skyvigil.health.model.windows import compute_order_and_age
from skyvigil.health.predictor import Model
from skyvigil.health.reporting.events import UNRECOGNISED
from skyvigil.io.tables.time_columns import TimeKind
from skyvigil.reports.charts import COLOURS, GREY, Axis, Chart
from skyvigil.reports.pages import write_page

_MAX_TABLE_ROWS = 300
_MAX_EVENT_PLOTS = 12
_MAX_EVENT_CHANNEL_PLOTS = 3
_DURATION_UNITS = [("days", 86400), ("hours", 3600), ("minutes", 60)]
_MAX_UNIT_PLOTS = 12


def _plot_threshold_curves(
    scored: metrics.ScoredPredictions, thresholds: list[float]
) -> dict[str, Chart]:
    """Plot the precision-recall curve, and the error rates against the threshold on `p_fault`."""
    faulty, healthy, scores = (values.numpy() for values in metrics.accumulate_positives(scored))
    if not faulty[-1] or not healthy[-1]:
        return {}
    recall_chart = Chart(Axis("recall", 0, 1), Axis("precision", 0, 1.02))
    recall_chart.line(np.r_[0, faulty / faulty[-1]], np.r_[1, faulty / (faulty + healthy)])
    fraction_above = (faulty + healthy) / (faulty[-1] + healthy[-1])
    alarm_fraction = np.r_[0, fraction_above][np.sum(scores > thresholds[1])]
    tradeoff_chart = Chart(
        Axis("threshold on p_fault", 1e-4, 1, log=True), Axis("% of rows", 0.1, 100, log=True)
    )
    tradeoff_chart.line(
        scores, 100 * (1 - faulty / faulty[-1]), "faults missed below it", COLOURS[7]
    )
    tradeoff_chart.line(scores, 100 * healthy / healthy[-1], "healthy rows above it", COLOURS[0])
    tradeoff_chart.line(
        scores,
        100 * (fraction_above - alarm_fraction),
        "unknown, if it were the lower one",
        COLOURS[1],
    )
    for name, threshold in zip(("the model's thresholds", ""), thresholds, strict=True):
        tradeoff_chart.line([threshold] * 2, [0.1, 100], name, GREY, "dashed")
    return {"recall": recall_chart, "trade": tradeoff_chart}


def _plot_scores(scores: Tensor, codes: Tensor, classes: list[str], is_labelled: bool) -> Chart:
    kind = "PLS score" if is_labelled else "principal component"
    x, y = scores.numpy().T
    chart = Chart(
        Axis.around(f"{kind} 1", x, 0.002), Axis.around(f"{kind} 2", y, 0.002), height=330
    )
    for code in codes.unique().tolist():
        rows, colour = (codes == code).numpy(), COLOURS[(code - 1) % len(COLOURS)] if code else GREY
        chart.dots(x[rows], y[rows], classes[code], colour, most=300 if code else 1500)
    return chart


def _build_timeline(
    model: Model, telemetry: Telemetry, diagnosis: Diagnosis, events: pl.DataFrame
) -> dict[str, Any]:
    order = compute_order_and_age(telemetry.values, telemetry.group, telemetry.time)[0]
    sorted_indices, x = order.argsort().numpy(), np.arange(1, len(order) + 1)
    row_axis = Axis(
        "row, by group and time" if telemetry.time is not None else "row", 0, len(x) + 1
    )
    starts, ends = (sorted_indices[events[key].to_numpy() - 1] for key in ("first_row", "last_row"))
    is_unrecognised = (events["fault"] == UNRECOGNISED).to_numpy()
    score_chart = Chart(row_axis, Axis("p_fault", 0, 1), 970, 150)
    score_chart.spans(
        starts[~is_unrecognised] + 0.5, ends[~is_unrecognised] + 1.5, "event", COLOURS[7]
    )
    score_chart.spans(
        starts[is_unrecognised] + 0.5, ends[is_unrecognised] + 1.5, "unrecognised event", COLOURS[4]
    )
    score_chart.line(x, diagnosis.p_fault[order].numpy())
    for name, threshold in zip(("thresholds", ""), model.card["thresholds"], strict=True):
        score_chart.line([0, len(x) + 1], [threshold] * 2, name, GREY, "dashed")
    state_chart = Chart(row_axis, Axis("over its limit", 0.01, 1000, log=True), 970, 150)
    for index, name in enumerate(("T²", "prediction error (SPE)", "peak channel")):
        state_chart.line(x, diagnosis.statistics[order, index].numpy(), name, COLOURS[index])
    state_chart.line([0, len(x) + 1], [1, 1], "healthy limit", GREY, "dashed")
    # The longest events are shown, in the order of the table.
    longest = np.argsort(-events["rows"].to_numpy().astype(int), kind="stable")
    channel_indices = {name: number for number, name in enumerate(model.schema.channels)}
    numbered_events = events.with_row_index("No.", 1)
    plots = []
    for event in np.sort(longest[: _MAX_EVENT_PLOTS * (telemetry.time is not None)]).tolist():
        start, end = starts[event], ends[event]
        margin = max(20, (end - start) // 2)
        window_rows = np.arange(max(0, start - margin), min(len(x), end + margin + 1))
        window_rows = window_rows[
            (telemetry.group[order[window_rows]] == telemetry.group[order[start]]).numpy()
        ]
        charts = []
        for name in events["channels"][event].split("; ")[:_MAX_EVENT_CHANNEL_PLOTS]:
            values = telemetry.values[order[window_rows], channel_indices.get(name, 0)].numpy()
            if name in channel_indices and np.isfinite(values).any():
                axis = Axis(
                    "rows from the start",
                    window_rows[0] - start - 0.5,
                    window_rows[-1] - start + 0.5,
                )
                low, high = model.card["healthy_range"][channel_indices[name]]
                constant = [low] if low is not None and low == high else []
                shown_values = np.r_[values[np.isfinite(values)], constant]
                chart = Chart(axis, Axis.around("", shown_values), 250, 110)
                chart.spans([-0.5], [end - start + 0.5], "", COLOURS[7])
                if constant:
                    chart.line(
                        window_rows[[0, -1]] - start, 2 * constant, "in training", GREY, "dashed"
                    )
                charts.append(chart.line(window_rows - start, values, name))
        plots.append((numbered_events.row(event, named=True), charts))
    displayed_events = numbered_events[np.sort(longest[:_MAX_TABLE_ROWS])].drop(
        "first_row", "last_row"
    )
    return {
        "score": score_chart,
        "state": state_chart,
        "events": displayed_events,
        "count": len(events),
        "plots": plots,
    }


def _rank_channel_importance(model: Model) -> list[tuple[str, float]]:
    pairs = zip(model.schema.channels, model.card["importance"], strict=False)
    return sorted(pairs, key=lambda pair: -pair[1])[:14]


def write_diagnosis(
    path: Path,
    model: Model,
    title: str,
    notes: list[str],
    scores: tuple[Tensor, Tensor],
    scored: tuple[dict[str, Any], metrics.ScoredPredictions] | None = None,
    rows: tuple[Telemetry, Diagnosis, pl.DataFrame] | None = None,
) -> None:
    """Write the diagnosis report to `path`.

    Args:
        scores: the `(N, 2)` PLS scores and `(N,)` class codes of the score plot.
        scored: metrics and scored predictions, which add the accuracy sections.
        rows: telemetry with its diagnosis and events, which add the timeline.
    """
    card = model.card
    classes = list(scored[0]["classes"]) if scored else card["classes"]
    write_page(
        path,
        "skyvigil.health.reporting",
        "diagnosis.html",
        title=title,
        notes=notes,
        card=card,
        metrics=scored[0] if scored else None,
        curves=_plot_threshold_curves(scored[1], card["thresholds"]) if scored else {},
        verdicts=torch.bincount(rows[1].verdict, minlength=3).tolist() if rows else None,
        timeline=_build_timeline(model, *rows) if rows else None,
        score_plot=_plot_scores(*scores, classes, card["is_labelled"]),
        importance=_rank_channel_importance(model),
    )


def choose_life_unit(max_life: float, time_kind: TimeKind | None) -> tuple[str, int]:
    """Return the name and size of the unit in which to show lives; no name if it is unknown."""
    if time_kind == "number":
        return "", 1
    return next((unit for unit in _DURATION_UNITS if max_life >= 10 * unit[1]), ("seconds", 1))


def _plot_life_accuracy(prediction: Prognosis, truth: Tensor, max_life: float) -> Chart:
    chart = Chart(
        Axis("true remaining life, capped", 0, 1.03 * max_life),
        Axis("estimate", 0, 1.03 * max_life),
        height=330,
    )
    truth, low, high = (
        value.float().clamp_max(max_life)
        for value in (truth, prediction.rul_low, prediction.rul_high)
    )
    is_covered = (low <= truth) & (truth <= high)
    stride = 1 + len(truth) // 2500
    for rows, name, colour in [
        (is_covered, "truth inside the interval", COLOURS[0]),
        (~is_covered, "outside", COLOURS[1]),
    ]:
        chart.dots(
            truth[rows][::stride].numpy(), prediction.rul[rows][::stride].numpy(), name, colour
        )
    return chart.line([0, max_life], [0, max_life], "", GREY, "dashed")


def _plot_unit_histories(
    model: Model, telemetry: Telemetry, prognosis: Prognosis, last_rows: Tensor, unit_size: int
) -> list[tuple[str, Chart]]:
    assert telemetry.time is not None
    plots = []
    for row in last_rows[:_MAX_UNIT_PLOTS].tolist():
        rows = (telemetry.group == telemetry.group[row]).nonzero()[:, 0]
        rows = rows[telemetry.time[rows].argsort()]
        time = (telemetry.time[rows] - telemetry.time[row]).numpy() / unit_size
        estimate, low, high = (values[rows].numpy() / unit_size for values in prognosis)
        chart = Chart(
            Axis("time before its last row", min(time[0], -1e-9), 0),
            Axis("remaining life", 0, 1.03 * model.card["max_life"] / unit_size),
            260,
            140,
        )
        chart.line(np.r_[time, time[::-1]], np.r_[low, high[::-1]], kind="band").line(
            time, estimate
        )
        plots.append(
            (
                ", ".join(
                    f"{name} {value}" for name, value in telemetry.keys.row(row, named=True).items()
                ),
                chart,
            )
        )
    return plots


def write_prognosis(
    path: Path,
    model: Model,
    title: str,
    notes: list[str],
    scored: tuple[dict[str, Any], Prognosis, Tensor] | None = None,
    rows: tuple[Telemetry, Prognosis, Tensor] | None = None,
) -> None:
    """Write the remaining-life report to `path`.

    Args:
        scored: metrics, predictions and true lives, which add the accuracy section.
        rows: telemetry, its prognosis, and each unit's last row index by ascending remaining life.
    """
    time_kind = rows[0].time_kind if rows else model.schema.time_kind
    unit, unit_size = choose_life_unit(model.card["max_life"], time_kind)
    accuracy = units = None
    if scored:
        prediction = Prognosis(*(values / unit_size for values in scored[1]))
        accuracy = _plot_life_accuracy(
            prediction, scored[2] / unit_size, scored[0]["max_life"] / unit_size
        )
    if rows:
        table = model.build_prediction_table(
            rows[0], Prognosis(*(values / unit_size for values in rows[1]))
        )
        units = table.drop("rul_hours", strict=False)[rows[2][:_MAX_TABLE_ROWS].numpy()]
    write_page(
        path,
        "skyvigil.health.reporting",
        "prognosis.html",
        title=title,
        notes=notes,
        card=model.card,
        metrics=scored[0] if scored else None,
        life_unit=unit,
        unit_size=unit_size,
        accuracy=accuracy,
        units=units,
        plots=_plot_unit_histories(model, *rows, unit_size) if rows else [],
        importance=_rank_channel_importance(model),
    )
