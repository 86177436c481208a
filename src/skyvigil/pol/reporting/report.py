"""The HTML report and the console summary of `pol predict`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from skyvigil.io.timestamps import DAY_S
from skyvigil.pol.data.reading import History, describe_skipped_objects
from skyvigil.pol.data.resampling import Array
from skyvigil.pol.model.orbit import convert_to_elements
from skyvigil.pol.nodes import DIRECTIONS, MODES, STEP_S, STEPS_PER_DAY
from skyvigil.pol.predictor import Marked, batch_by_length, padded
from skyvigil.reports.charts import COLOURS, GREY, Axis, Chart, DateAxis
from skyvigil.reports.pages import write_page

MODE_COLOURS = dict(zip(MODES, ("#ffffff", COLOURS[0], COLOURS[2], COLOURS[4]), strict=True))
_MAX_CHARTED_OBJECTS = 1500
_CHART_SIZE_PX = 268, 130
_MAX_SUMMARY_LINES = 8


def _compute_daily_means(histories: list[History]) -> dict[int, Array]:
    """Each history's `(3, days)` longitude, drift rate and inclination; NaN in gaps."""
    series = {}
    for indices in batch_by_length(histories, torch.device("cpu")):
        elements, known = convert_to_elements(padded([histories[n] for n in indices])[0])
        means = F.avg_pool1d(torch.cat([elements[:, :4], known[:, None]], 1), STEPS_PER_DAY)
        inclination = means[:, 2:4].square().sum(1, keepdim=True).sqrt().deg2rad().asin().rad2deg()
        daily = torch.cat([means[:, :2], inclination], 1).masked_fill(means[:, 4:] < 1, torch.nan)
        for object_index, object_series in zip(indices, daily.numpy(), strict=True):
            series[object_index] = object_series[
                :, : len(histories[object_index].states) // STEPS_PER_DAY
            ]
    return series


def _build_charts(history: History, daily: Array, nodes: list[dict[str, Any]]) -> list[Chart]:
    end_s = history.start_s + STEP_S * (len(history.states) - 1)
    time_s = history.start_s + DAY_S * (np.arange(daily.shape[1]) + 0.5)
    gap_times_s = time_s[np.isnan(daily[0])]
    charts = []
    labels = "Longitude (°E)", "Drift (°/day)", "Inclination (°)"
    for label, values, direction in zip(labels, daily, ("EW", "EW", "NS"), strict=True):
        axis = Axis.around(label, values if len(gap_times_s) < len(time_s) else [0])
        chart = Chart(DateAxis("", history.start_s, end_s), axis, *_CHART_SIZE_PX)
        direction_nodes = [node for node in nodes if node["Direction"] == direction]
        edges = [history.start_s + STEP_S * node["TimeIndex"] for node in direction_nodes] + [end_s]
        for node, start, end in zip(direction_nodes, edges, edges[1:], strict=False):
            if node["Type"] != "NK":
                chart.spans([start], [end], "", MODE_COLOURS[node["Type"]])
        if len(gap_times_s):
            chart.spans(gap_times_s - DAY_S / 2, gap_times_s + DAY_S / 2, "", GREY)
        chart.line(time_s, values, colour="#1c2430")
        charts.append(
            chart.flags(edges[1:-1], [node["Node"] for node in direction_nodes[1:]], COLOURS[7])
        )
    return charts


def _build_object_entries(marked: Marked) -> list[dict[str, Any]]:
    """Return each object's template variables, sorted by latest node, most recent first."""
    histories = marked.collection.histories
    nodes = marked.nodes.rows_by_key("ObjectID", named=True)
    burn_counts = Counter(marked.manoeuvres["ObjectID"])
    objects: list[dict[str, Any]] = []
    for object_index, history in enumerate(histories):
        object_nodes = nodes[history.object_id]
        changes = [node for node in object_nodes if node["Node"] != "SS"]
        last_longitude = history.states[np.isfinite(history.states[:, 6]), 6][-1]
        objects.append(
            {
                "number": object_index,
                "history": history,
                "nodes": object_nodes,
                "changes": changes,
                "count": len(changes),
                "latest": changes[-1]["Timestamp"][:10] if changes else "",
                "longitude": float(last_longitude),
                "name": history.name,
                "burns": burn_counts[history.object_id],
                **{
                    d: [
                        n["Type"] for n in object_nodes if n["Direction"] == d and n["Node"] != "AD"
                    ]
                    for d in DIRECTIONS
                },
            }
        )
    objects.sort(key=lambda entry: entry["latest"], reverse=True)
    charted = objects[:_MAX_CHARTED_OBJECTS]
    for index, daily in _compute_daily_means([entry["history"] for entry in charted]).items():
        charted[index]["charts"] = _build_charts(
            charted[index]["history"], daily, charted[index]["nodes"]
        )
    return objects


def format_summary(marked: Marked) -> list[str]:
    changes = marked.nodes.filter(marked.nodes["Node"] != "SS")
    lines = [
        f"Marked {len(marked.collection.histories):,} objects: {changes['ObjectID'].n_unique():,} "
        f"changed, at {len(changes):,} nodes. "
        + (
            f"{len(marked.manoeuvres):,} burns are resolved."
            if marked.card["model"] == "network"
            else f"The {marked.card['model']} baseline looks for no burns."
        )
    ]
    return lines + [
        f"  {row['ObjectID']}: {row['Direction']} {row['Node']} {row['Type']} at "
        f"{row['Timestamp']}, confidence {row['Confidence']:.2f}"
        for row in changes.rows(named=True)
        if len(changes) <= _MAX_SUMMARY_LINES
    ]


def format_notes(marked: Marked) -> list[str]:
    file_notes = marked.collection.notes
    overflow_note = [f"And {len(file_notes) - _MAX_SUMMARY_LINES:,} more; see the report."] * (
        len(file_notes) > _MAX_SUMMARY_LINES
    )
    return [
        *describe_skipped_objects(marked.collection),
        *file_notes[:_MAX_SUMMARY_LINES],
        *overflow_note,
    ]


def write_report(path: Path, marked: Marked) -> None:
    objects = _build_object_entries(marked)
    # The page has no JavaScript, so each row stores its rank for every sortable column.
    for key in ("number", "name", "longitude", "EW", "NS", "count", "burns"):
        ranked = sorted(objects, key=lambda entry: entry[key], reverse=key in ("count", "burns"))
        for rank, entry in enumerate(ranked):
            entry.setdefault("ranks", []).append(rank)
    write_page(
        path,
        "skyvigil.pol.reporting",
        "predict.html",
        objects=objects,
        headline=format_summary(marked)[0],
        card=marked.card,
        notes=[
            *describe_skipped_objects(marked.collection, len(marked.skipped)),
            *marked.collection.notes,
        ],
        colours=MODE_COLOURS,
        grey=GREY,
    )
