"""`health evaluate`: scores of a model and of the task's baselines against ground truth."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.health import metrics
from skyvigil.health.data.labels import (
    find_classes,
    is_flag_column,
    match_classes,
    match_rows,
    read_label_column,
)
from skyvigil.health.data.reading import Schema, Telemetry
from skyvigil.health.data.sources import Part
from skyvigil.health.model.diagnoser import Diagnosis
from skyvigil.health.model.prognoser import Prognosis
from skyvigil.health.model.windows import compute_remaining_time
from skyvigil.health.predictor import Model
from skyvigil.io.errors import UserError
from skyvigil.io.tables import column_parsing, table_reading

_BASELINE_METRICS = ("missed", "false_alarms", "precision", "recall", "f1", "average_precision")


def _compute_limit_ratios(values: Tensor, ranges: list[list[float | None]]) -> Tensor:
    """Return each row's largest channel distance from its range's centre, in half-widths."""
    low, high = values.new_tensor(
        [[torch.nan if limit is None else limit for limit in pair] for pair in ranges]
    ).t()
    half_width = ((high - low) / 2).clamp_min(1e-12) * (1 + 1e-9)
    return torch.cat(
        [
            ((block - (low + high) / 2).abs() / half_width).nan_to_num().amax(1)
            for block in values.split(4096)
        ]
    )


def score_diagnoser(
    model: Model, telemetry: Telemetry, diagnosis: Diagnosis, settings: Settings
) -> tuple[dict[str, Any], metrics.ScoredPredictions, Tensor]:
    """Return the metrics, the scored predictions, and the `(N,)` mask of labelled rows."""
    schema, classes = model.schema, model.card["classes"]
    schema.target = settings["target"] or schema.target
    if schema.target is None:
        raise UserError("The model was trained without labels. Name their column with target=.")
    column = read_label_column(telemetry, schema, settings["labels"])
    # Another flag column, such as is_ok for a model trained on fault, has its own polarity.
    is_trained_target = table_reading.normalize_name(schema.target) == table_reading.normalize_name(
        model.schema.target or ""
    )
    is_other_flag = not is_trained_target and len(classes) == 2 and is_flag_column(column)
    if model.card["is_labelled"] and not is_other_flag:
        labels = match_classes(column, classes)
        classes, codes = labels.classes, labels.codes
        if new_classes := classes[len(model.card["classes"]) :]:
            telemetry.notes.append(
                f"Labels that training never saw count as faults: {', '.join(new_classes)}."
            )
    else:
        healthy = settings["healthy"]
        if healthy is None and model.schema.target and not is_other_flag:
            healthy = classes[0]
        codes = find_classes(column, healthy, []).codes.clamp_max(1)
    has_label = codes >= 0
    if not has_label.all():
        telemetry.notes.append(
            f"{int((~has_label).sum()):,} rows have no label, and are not scored."
        )
    truth, weights = codes[has_label], torch.ones(int(has_label.sum()))
    label, p_fault, verdict = (value[has_label] for value in diagnosis[:3])
    scored = metrics.ScoredPredictions(truth, label, p_fault, verdict, weights)
    baselines = {}
    for name, score in [
        (
            "limits on each channel",
            _compute_limit_ratios(telemetry.values, model.card["healthy_range"]),
        ),
        ("state detection alone", diagnosis.statistics.amax(1)),
    ]:
        alarm = (score[has_label] > 1).long()
        baseline_predictions = metrics.ScoredPredictions(
            truth.clamp_max(1), alarm, score[has_label], 2 * alarm, weights
        )
        scores = metrics.score_diagnosis(baseline_predictions, ["healthy", "faulty"])
        baselines[name] = {key: scores[key] for key in _BASELINE_METRICS}
    return metrics.score_diagnosis(scored, classes) | {"baselines": baselines}, scored, has_label


def find_group_end_rows(telemetry: Telemetry) -> Tensor:
    """Return the index of each group's latest row, ordered by the groups' first appearance."""
    assert telemetry.time is not None
    order = telemetry.time.argsort(stable=True)
    latest = torch.zeros(int(telemetry.group.max()) + 1, dtype=torch.long)
    return order[latest.scatter_reduce(0, telemetry.group[order], torch.arange(len(order)), "amax")]


def _read_lives(path: Path, telemetry: Telemetry, schema: Schema) -> tuple[Tensor, Tensor]:
    """Return the indices of the rows that have a remaining life in `path`, and those lives."""
    try:
        table = table_reading.read_table(path, columns=["rul"])
    except UserError:
        table = table_reading.read_table(path, ["rul"])
    name = table_reading.match_names(["rul"], table.columns).get("rul")
    if name is None:
        raise UserError(f"{path} needs a column named rul, or else one number on each line.")
    part = Part(str(path), table)
    lives = column_parsing.parse_number_column(table[name], part.decimal_comma, required=True)
    if lives is None or lives.null_count() or not (lives.is_finite() & (lives >= 0)).all():
        raise UserError(
            f"{path} has a row without a remaining life. Each rul must be a finite number >= 0."
        )
    rows, last_indices = torch.arange(len(telemetry.group)), find_group_end_rows(telemetry)
    if len(lives) not in (len(rows), len(last_indices)):
        raise UserError(
            f"{path} has {len(lives)} lives, and the telemetry has {len(last_indices)} groups in "
            f"{len(rows)} rows. Provide one life for each group, or for each row."
        )
    rows = last_indices if len(lives) == len(last_indices) else rows
    if (label_indices := match_rows(part, telemetry, schema, rows)) is not None:
        if label_indices.null_count():
            unmatched_keys = telemetry.keys.row(int(rows[label_indices.is_null().arg_true()[0]]))
            raise UserError(f"{path} has no life for {' at '.join(unmatched_keys)}.")
        lives = lives.gather(label_indices)
    return rows, torch.tensor(lives.to_numpy())


def score_prognoser(
    model: Model, telemetry: Telemetry, prognosis: Prognosis, settings: Settings
) -> tuple[dict[str, Any], Prognosis, Tensor]:
    """Return the metrics, and the predictions and true lives that they were computed from.

    `labels=` gives a life for each group's last row, or for every row. Without it, each history is
    assumed to end in failure.
    """
    assert telemetry.time is not None
    max_life, time = min(settings["max_life"] or torch.inf, model.card["max_life"]), telemetry.time
    rows, truth = torch.arange(len(time)), compute_remaining_time(telemetry.group, time)
    if settings["labels"]:
        path = Path(settings["labels"]).expanduser()
        rows, truth = _read_lives(path, telemetry, model.schema)
    else:
        telemetry.notes.append("Without labels=, each history is taken to end in failure.")
    prediction = Prognosis(*(value[rows] for value in prognosis))
    origin = model.card["origin"]
    age = compute_remaining_time(telemetry.group, -time) if origin is None else time - origin
    baseline_rul = (model.card["mean_life"] - age[rows]).clamp_min(0)
    baseline_scores = metrics.score_prognosis(
        Prognosis(baseline_rul, baseline_rul, baseline_rul), truth, max_life
    )
    baselines = {
        "mean life less age": {
            key: baseline_scores[key] for key in ("rmse", "mean_absolute_error", "bias")
        }
    }
    return (
        metrics.score_prognosis(prediction, truth, max_life) | {"baselines": baselines},
        prediction,
        truth,
    )
