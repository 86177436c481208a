"""`health train`: from tables and settings to a model and its validation."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.health import metrics
from skyvigil.health.data.labels import Labels, find_classes, read_label_column
from skyvigil.health.data.reading import Schema, Telemetry, read_training_telemetry
from skyvigil.health.data.sources import Source
from skyvigil.health.model.channels import compute_finite_range
from skyvigil.health.model.prognoser import Prognosis
from skyvigil.health.model.windows import compute_order_and_age, compute_remaining_time
from skyvigil.health.predictor import Model, compute_median_step
from skyvigil.health.simulation import simulator
from skyvigil.health.training import verdicts
from skyvigil.health.training.diagnosis import train_diagnoser
from skyvigil.health.training.prognosis import train_prognoser
from skyvigil.io.errors import UserError, format_name_list

_OPTION_RULES: dict[str, Number | Choice] = {
    "max_miss_rate": Number(0, 0.5),
    "max_false_alarm_rate": Number(1e-6, 0.5),
    "min_separation": Number(0, 1),
    "max_life": Number(1e-9, optional=True),
    # With 2 folds, training and scoring would use the residuals of different baselines.
    "folds": Number(3, 20, whole=True, optional=True),
    "max_rows": Number(1000, whole=True),
    "scaling": Choice((None, "standard", "rank")),
    "n_components": Number(1, 1000, whole=True, optional=True),
    "C": Number(1e-6, 1e6, optional=True),
    "gamma": Number(1e-6, 1e6, optional=True),
    "kernel": Choice((None, "rbf", "linear", "poly")),
}


@dataclass
class TrainingResult:
    """A trained model, and the out-of-fold predictions for its report."""

    model: Model
    predictions: metrics.ScoredPredictions | tuple[Prognosis, Tensor]
    projections: Tensor | None = None  # (N, 2) for the score plot


def _validate_settings(settings: Settings) -> None:
    validate_options(settings, _OPTION_RULES)
    widths = settings["windows"]
    if not isinstance(widths, list) or not all(
        width in [2**n for n in range(1, 11)] for width in widths
    ):
        raise UserError(f"windows={widths} must list powers of two up to 1024, such as [4,16,64].")
    if settings["experiment"] != "rul":
        Choice((None, "all", "levels", "instant")).check("features", settings["features"])
    elif unused := [key for key in ("target", "labels", "features") if settings[key] is not None]:
        raise UserError(
            f"experiment=rul takes no {unused[0]}=: each history's last row is its failure. "
            "Leave a column of remaining life out with ignore=."
        )
    elif settings["time"] is None or settings["model"] != "auto":
        raise UserError("experiment=rul needs time= and group=, and chooses its own model.")


def _compute_healthy_range(values: Tensor) -> list[list[float | None]]:
    low, high = compute_finite_range(values).tolist()
    return [
        [minimum, maximum] if minimum <= maximum else [None, None]
        for minimum, maximum in zip(low, high, strict=True)
    ]


def _count_fault_episodes(codes: Tensor, telemetry: Telemetry, is_counted: Tensor) -> int:
    """Count the fault episodes. Consecutive rows of one fault are not independent trials."""
    if telemetry.time is None:
        return int(is_counted.sum())
    order = compute_order_and_age(telemetry.values, telemetry.group, telemetry.time)[0]
    order = order[codes[order] >= 0]
    runs = torch.stack([telemetry.group, codes * is_counted])[:, order].unique_consecutive(dim=1)
    return int((runs[1] > 0).sum())


def _train_diagnosis(
    telemetry: Telemetry, schema: Schema, settings: Settings, card: dict[str, Any]
) -> TrainingResult:
    labels = Labels(["healthy"], torch.zeros_like(telemetry.group))
    if schema.target is not None:
        column = read_label_column(telemetry, schema, settings["labels"])
        labels = find_classes(column, settings["healthy"], telemetry.notes)
    elif settings["labels"] or settings["healthy"] is not None:
        raise UserError("labels= and healthy= need target=, the name of the column of labels.")
    telemetry.parts.clear()  # The text of the tables is several times the size of their values.
    device = choose_device(settings["device"])
    module, validation = train_diagnoser(telemetry, schema, labels.codes, settings, device)
    is_labelled, metadata, rows = (
        len(labels.classes) > 1,
        validation.metadata,
        validation.rows.cpu(),
    )
    classes = labels.classes + ["anomaly"] * (not is_labelled)
    predictions = (validation.label, validation.p_fault, validation.verdict, validation.weights)
    scored = metrics.ScoredPredictions(
        labels.codes[rows], *(tensor.cpu() for tensor in predictions)
    )
    merged_codes = torch.tensor(metadata["read_as_healthy"], dtype=torch.long)
    is_counted = (scored.truth > 0) & ~torch.isin(scored.truth, merged_codes)
    episode_count = _count_fault_episodes(
        labels.codes, telemetry, (labels.codes > 0) & ~torch.isin(labels.codes, merged_codes)
    )
    miss_rate = float((scored.verdict[is_counted] == 0).float().mean().nan_to_num())
    notes, caveats = telemetry.notes + metadata.pop("notes"), []
    for key, text in [
        (
            "read_as_healthy",
            "Read as healthy and never reported, since validation cannot tell them from it",
        ),
        ("indistinct", "Hard to tell from healthy"),
    ]:
        metadata[key] = [classes[code] for code in metadata[key]]
        caveats += [f"{text}: {format_name_list(metadata[key], 30)}."] * bool(metadata[key])
    class_sizes = torch.bincount(labels.codes[labels.codes >= 0]).tolist()
    if singleton_classes := [
        name for name, size in zip(labels.classes, class_sizes, strict=True) if size == 1
    ]:
        caveats.append(
            "Seen in one row only, so not validated and easily missed: "
            f"{format_name_list(singleton_classes)}."
        )
    detected_verdicts = scored.verdict[is_counted & (scored.label > 0)]
    if 2 * (detected_verdicts == 2).sum() < len(detected_verdicts):
        caveats.append(
            "Most faults that validation found got the verdict unknown and raised no alarm, since "
            "some healthy rows score as high. Check their labels, or raise max_false_alarm_rate=."
        )
    if not is_labelled:
        notes.append(
            "There are no faults to learn from, so the model flags what is unlike these rows."
        )
    card |= metadata | {
        "classes": classes,
        "is_labelled": is_labelled,
        "thresholds": module.thresholds.tolist(),
        "max_miss_rate": settings["max_miss_rate"],
        "separate_faults": episode_count,
        "miss_rate_bound": verdicts.compute_miss_rate_bound(
            miss_rate * episode_count, episode_count
        ),
        "healthy_range": _compute_healthy_range(telemetry.values[labels.codes == 0]),
        "validation": metrics.score_diagnosis(scored, classes),
        "caveats": caveats,
        "notes": notes + caveats,
    }
    return TrainingResult(Model(module, card), scored, validation.scores.cpu())


def _train_prognosis(
    telemetry: Telemetry, schema: Schema, settings: Settings, card: dict[str, Any]
) -> TrainingResult:
    assert telemetry.time is not None
    remaining_life = compute_remaining_time(telemetry.group, telemetry.time)
    if telemetry.time_kind != "number":
        if settings["max_life"] and settings["max_life"] < (card["step"] or 0):
            raise UserError(
                f"max_life={settings['max_life']} is less than the {card['step']:g} s between "
                f"rows. Column '{schema.time}' holds times, so give max_life= in seconds."
            )
        telemetry.notes.append(
            f"Column '{schema.time}' holds times, so rul and max_life= are in seconds."
        )
    for index, name in enumerate(schema.channels):
        if torch.allclose(
            telemetry.values[:, index].clamp_max(remaining_life.median()),
            remaining_life.clamp_max(remaining_life.median()),
        ):
            raise UserError(f"Column '{name}' is the remaining life itself. Add ignore=[{name}].")
    module, rows, prediction, metadata = train_prognoser(
        telemetry, schema, settings, choose_device(settings["device"])
    )
    prediction, truth = (
        Prognosis(*(value.cpu() for value in prediction)),
        remaining_life[rows.cpu()],
    )
    card |= metadata | {
        "max_life": module.cap,
        "origin": None if module.origin.isnan() else float(module.origin),
        "validation": metrics.score_prognosis(prediction, truth, module.cap),
        "notes": telemetry.notes,
    }
    return TrainingResult(Model(module, card), (prediction, truth))


def train_model(source: Source | None, settings: Settings) -> TrainingResult:
    """Train on `source`, or on simulated runs if it is None."""
    if source is None:
        source = simulator.simulate(**{key: settings[key] for key in simulator.KEYS})[0]
        roles = {"group": "run", "time": "time"} | (
            {"target": "fault"} if "fault" in source else {}
        )
        for key in ("target", "group", "time"):
            if settings[key] not in (None, roles.get(key)):
                raise UserError(f"{key}={settings[key]} names a column, but no table is given.")
        settings = settings | roles
    _validate_settings(settings)
    telemetry, schema = read_training_telemetry(source, settings)
    card = {
        "experiment": settings["experiment"],
        "source": format_name_list([Path(part.name).name for part in telemetry.parts], 3),
        "schema": dataclasses.asdict(schema),
        "step": compute_median_step(telemetry),
    }
    return (_train_prognosis if settings["experiment"] == "rul" else _train_diagnosis)(
        telemetry, schema, settings, card
    )
