"""The verbs of `skyvigil health`. Each writes its files into `output_directory`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl
import torch

from skyvigil.engine import export as torchscript
from skyvigil.engine.checkpoint import reject_export
from skyvigil.engine.settings import Number, Settings
from skyvigil.health.data.reading import Telemetry
from skyvigil.health.data.sources import Source
from skyvigil.health.metrics import ScoredPredictions
from skyvigil.health.model.diagnoser import VERDICTS, Diagnosis
from skyvigil.health.model.prognoser import Prognosis
from skyvigil.health.predictor import Model
from skyvigil.health.reporting import report
from skyvigil.health.reporting.events import UNRECOGNISED, read_actions
from skyvigil.health.simulation import simulator
from skyvigil.health.training import evaluation
from skyvigil.io.csv_writing import write_table
from skyvigil.io.errors import UserError, format_name_list, reject_paths
from skyvigil.io.output import Outcome, write_json

_MAX_SUMMARY_ENTRIES = 5
# The card entries that `train` copies into metrics.json.
_METRICS_CARD_KEYS = [
    "source",
    "folds",
    "split",
    "trials",
    "thresholds",
    "separate_faults",
    "miss_rate_bound",
    "read_as_healthy",
    "indistinct",
    "notes",
]


def _load_model(settings: Settings) -> Model:
    if settings["checkpoint"] is None:
        raise UserError(
            "checkpoint= is required. Set it to a model that `skyvigil health train` wrote."
        )
    model = Model.load(settings["checkpoint"], settings["device"])
    if settings.get("actions"):
        model.actions = Path(settings["actions"]).expanduser()
    return model


def _read_telemetry(model: Model, source: Source, settings: Settings) -> Telemetry:
    return model.read(source, **{key: settings[key] for key in ("columns", "sheet", "missing")})


def _format_scores(model: Model, scores: dict[str, Any]) -> list[str]:
    """Format `scores` as summary lines."""
    if "rmse" in scores:
        unit, unit_size = report.choose_life_unit(model.card["max_life"], model.schema.time_kind)
        suffix = f" {unit}" if unit else ""
        return [
            f"  RMSE {scores['rmse'] / unit_size:.4g}{suffix} with life capped at "
            f"{scores['max_life'] / unit_size:g}{suffix}; the 90% intervals cover "
            f"{scores['coverage']:.1%}."
        ]
    alarm_summary = (
        f"{scores['false_alarms']:,} false alarms, {scores['unknown_rate']:.1%} unknown."
    )
    if not scores["faulty_rows"]:
        return [f"  {scores['rows']:,} healthy rows: {alarm_summary}"]
    return [
        f"  {scores['missed']:,} of {scores['faulty_rows']:,} faulty rows called healthy, "
        f"{alarm_summary}",
        f"  Label right on {scores['accuracy']:.1%}; F1 {scores['f1']:.3f}; area under "
        f"precision-recall {scores['average_precision']:.3f}.",
    ]


def _get_objective(scores: dict[str, Any]) -> float | None:
    """Return the metric that a sweep optimises: RMSE, or else average precision."""
    return scores["rmse"] if "rmse" in scores else scores["average_precision"]  # type: ignore[no-any-return]


def simulate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    reject_paths("health simulate", paths)
    table, truth = simulator.simulate(**{key: settings[key] for key in simulator.KEYS})
    write_table(output_directory / "telemetry.csv", table)
    write_table(output_directory / "truth.csv", truth)
    channel_count = len(set(table.columns) - set(truth.columns))
    return Outcome(
        [f"Simulated {settings['runs']} runs: {len(table):,} rows of {channel_count:,} channels."]
    )


def train(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    # Lightning takes seconds to import, and no other verb needs it.
    from skyvigil.engine.trainers import describe_single_process_step
    from skyvigil.health.training.workflow import train_model

    result = train_model(paths or None, settings)
    model, card, report_path = result.model, result.model.card, output_directory / "report.html"
    scores, title = card["validation"], "Cross-validation of the trained model"
    model.save(output_directory / "model.ckpt")
    write_json(
        output_directory / "metrics.json",
        scores | {key: card[key] for key in _METRICS_CARD_KEYS if key in card},
    )
    if isinstance(result.predictions, ScoredPredictions) and result.projections is not None:
        actions = read_actions(model.actions, [*card["classes"][1:], UNRECOGNISED])
        action_table = pl.DataFrame({"fault": list(actions), "action": list(actions.values())})
        write_table(output_directory / "actions.csv", action_table)
        score_plot_data = result.projections, result.predictions.truth
        report.write_diagnosis(
            report_path, model, title, card["notes"], score_plot_data, (scores, result.predictions)
        )
    elif isinstance(result.predictions, tuple):
        report.write_prognosis(
            report_path, model, title, card["notes"], (scores, *result.predictions)
        )
    head_names = " + ".join(trial["head"] for trial in card["trials"] if trial["chosen"])
    return Outcome(
        [
            *describe_single_process_step(
                settings, "The search, and every head but a network, runs"
            ),
            *card["notes"],
            f"Trained {head_names or 'state detection'} on "
            f"{len(model.schema.channels):,} channels. "
            f"In {card['folds']} folds by {card['split']}:",
            *_format_scores(model, scores),
        ],
        _get_objective(scores),
        model.is_prognosis,
    )


def _sort_last_rows_by_life(telemetry: Telemetry, prognosis: Prognosis) -> torch.Tensor:
    """Return the index of each group's last row, sorted by ascending remaining life."""
    last_rows = evaluation.find_group_end_rows(telemetry)
    return last_rows[prognosis.rul[last_rows].argsort(stable=True)]


def _format_life(model: Model, telemetry: Telemetry, prognosis: Prognosis, row: int) -> str:
    unit, unit_size = report.choose_life_unit(model.card["max_life"], telemetry.time_kind)
    rul, low, high = (round(float(values[row]) / unit_size, 3) for values in prognosis)
    keys = " at ".join(telemetry.keys.row(row))
    return f"  {keys}: {rul:.4g}{f' {unit}' if unit else ''} ({low:.4g} to {high:.4g})"


def predict(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    model, report_path = _load_model(settings), output_directory / "report.html"
    telemetry = _read_telemetry(model, paths, settings)
    if model.is_prognosis:
        if settings["fail_on"]:
            raise UserError(
                f"fail_on={settings['fail_on']} needs verdicts, but the model predicts remaining "
                "life. Remove fail_on=."
            )
        prognosis = model.predict_prognosis(telemetry)
        table, last_rows = (
            model.build_prediction_table(telemetry, prognosis),
            _sort_last_rows_by_life(telemetry, prognosis),
        )
        write_table(output_directory / "predictions.csv", table)
        title = f"Remaining life of {len(last_rows):,} unit{'s' * (len(last_rows) > 1)}"
        report.write_prognosis(
            report_path, model, title, telemetry.notes, None, (telemetry, prognosis, last_rows)
        )
        lines = [
            _format_life(model, telemetry, prognosis, row)
            for row in last_rows[:_MAX_SUMMARY_ENTRIES].tolist()
        ]
        return Outcome([*telemetry.notes, f"{title}, the most urgent first:", *lines])
    diagnosis = model.predict_diagnosis(telemetry)
    events = model.build_event_table(telemetry, diagnosis)
    write_table(
        output_directory / "predictions.csv", model.build_prediction_table(telemetry, diagnosis)
    )
    write_table(output_directory / "events.csv", events)
    title = f"{len(events):,} event{'s' * (len(events) != 1)} in {len(diagnosis.label):,} rows"
    notes = telemetry.notes + model.card["caveats"]
    score_plot_data = diagnosis.scores, diagnosis.label
    report.write_diagnosis(
        report_path, model, title, notes, score_plot_data, None, (telemetry, diagnosis, events)
    )
    healthy_count, unknown_count, faulty_count = torch.bincount(
        diagnosis.verdict, minlength=3
    ).tolist()
    longest_events = events.sort("rows", descending=True, maintain_order=True).head(
        _MAX_SUMMARY_ENTRIES
    )
    lines = [
        f"  rows {event['first_row']:,} to {event['last_row']:,}: "
        f"{event['fault']} ({event['channels']})"
        for event in longest_events.rows(named=True)
    ]
    count_summary = (
        f"{title}: {faulty_count:,} faulty, {unknown_count:,} unknown, {healthy_count:,} healthy."
    )
    summary = [*notes, count_summary + " The longest:" * (len(events) > len(lines)), *lines]
    return Outcome(
        summary, faulty_count, findings={"fault": faulty_count, "unknown": unknown_count}
    )


def evaluate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    Number(1e-9, optional=True).check("max_life", settings["max_life"])
    model, report_path = _load_model(settings), output_directory / "report.html"
    source: Source = paths
    if not paths:
        options = {key: settings[key] for key in simulator.KEYS if key != "experiment"}
        # Flip the seed's top bit, so that these runs differ from those of `train` at this seed.
        options |= {"seed": settings["seed"] ^ 2**31, "experiment": model.card["experiment"]}
        source = simulator.simulate(**options)[0]
    telemetry = _read_telemetry(model, source, settings)
    source_name = format_name_list([path.name for path in paths], 3) or "simulated runs"
    title = f"The model scored on {source_name}"
    if model.is_prognosis:
        prognosis = model.predict_prognosis(telemetry)
        scored = evaluation.score_prognoser(model, telemetry, prognosis, settings)
        scores, last_rows = scored[0], _sort_last_rows_by_life(telemetry, prognosis)
        report.write_prognosis(
            report_path, model, title, telemetry.notes, scored, (telemetry, prognosis, last_rows)
        )
    else:
        diagnosis = model.predict_diagnosis(telemetry)
        scores, predictions, has_label = evaluation.score_diagnoser(
            model, telemetry, diagnosis, settings
        )
        telemetry.notes += model.card["caveats"]
        score_plot_data, timeline_data = (
            (diagnosis.scores[has_label], predictions.truth),
            (telemetry, diagnosis, model.build_event_table(telemetry, diagnosis)),
        )
        report.write_diagnosis(
            report_path,
            model,
            title,
            telemetry.notes,
            score_plot_data,
            (scores, predictions),
            timeline_data,
        )
    write_json(output_directory / "metrics.json", {"source": source_name, **scores})
    summary = [*telemetry.notes, f"On {source_name}:", *_format_scores(model, scores)]
    return Outcome(summary, _get_objective(scores), model.is_prognosis)


def export(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    reject_paths("health export", paths)
    model = _load_model(settings | {"device": "cpu"})
    reject_export(settings["checkpoint"])
    card = {
        "inputs": {
            "values": "(N, C) raw values of schema.channels, NaN or a fill value where missing; "
            "true is 1; a category is its position in schema.levels, or -1",
            "group": "(N,) int64",
            "time": "(N,) float64",
        },
        "outputs": list((Prognosis if model.is_prognosis else Diagnosis)._fields),
        "verdicts": VERDICTS,
    }
    inputs = model.create_example_inputs(settings["seed"])
    torchscript.write_export(
        model.wrap_for_export(), inputs, "health", model.card | card, output_directory
    )
    return Outcome(["Exported the model as model.pt, and checked it on example.pt."])


def demo(run_step: Callable[..., Path]) -> None:
    """Simulate, train, predict and evaluate on a small data set.

    `run_step(verb, name, paths, overrides, **path_keys)` runs a verb and returns its output
    directory.
    """
    overrides = ["model=forest", "folds=3", "features=all", "scaling=standard"]
    overrides += ["heads.forest.breadth=3", "heads.forest.trees=100"]
    model_directory = run_step("train", "train", [], ["runs=72", "rows=100", *overrides])
    data_directory = run_step(
        "simulate", "telemetry", [], ["runs=9", "rows=100", "min_severity=0.3", "seed=4294967295"]
    )
    run_step("predict", "predict", [data_directory], checkpoint=str(model_directory))
    run_step("evaluate", "evaluate", [data_directory], checkpoint=str(model_directory))
