"""The Python interface to a trained model."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor, nn

from skyvigil.engine.checkpoint import Card, load_model, save_checkpoint
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import resolve_settings
from skyvigil.heads import kernels, latent, machine, pls
from skyvigil.heads.trees import Trees
from skyvigil.health.data.input_notes import describe_gaps, describe_unseen, locate_unseen
from skyvigil.health.data.keys import restore_key_types
from skyvigil.health.data.reading import Schema, Telemetry, read_telemetry_with_schema
from skyvigil.health.data.sources import Source
from skyvigil.health.migration import load_channels, upgrade_model
from skyvigil.health.model import (
    assessment,
    baseline,
    channels,
    features,
    monitor,
    prognoser,
)
from skyvigil.health.model.diagnoser import VERDICTS, Diagnoser, Diagnosis
from skyvigil.health.model.exported import ExportedDiagnoser, ExportedPrognoser
from skyvigil.health.model.imputation import WearImputer
from skyvigil.health.model.prognoser import Prognosis, find_late_rows
from skyvigil.health.model.windows import compute_order_and_age
from skyvigil.health.reporting.events import (
    DEFAULT_ACTIONS,
    UNRECOGNISED,
    find_events,
    prepend_keys,
    read_actions,
)
from skyvigil.io.errors import UserError
from skyvigil.io.progress import show_indeterminate_progress

_STORED_CLASSES = (
    *(Diagnoser, channels.Channels, baseline.Baseline, monitor.Monitor, Trees, WearImputer),
    *(features.Features, features.Scaler, prognoser.Prognoser, prognoser.Regimes, prognoser.Wear),
    *(
        assessment.Blend,
        assessment.Dense,
        assessment.Landmarks,
        assessment.LogShares,
        assessment.Margins,
    ),
    *(kernels.Kernel, machine.KernelMachine, latent.LatentModel, pls.Discriminant),
)
# A remaining-life model rejects a time step this many times off training's, as another time unit.
_MAX_STEP_RATIO = 20
# A difference by this factor gets a note, because window widths are in rows.
_NOTED_STEP_RATIO = 2


@dataclass
class Model:
    """A trained diagnosis or remaining-life model.

    Args:
        module: maps raw channel values to a `Diagnosis` or a `Prognosis`.
        card: the model's metadata, such as its schema, classes and validation scores.
        actions: the path of the table that maps each fault to a recommended action.
    """

    module: nn.Module
    card: Card
    actions: Path = DEFAULT_ACTIONS

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "auto") -> "Model":
        """Load a model, and the `actions.csv` in its directory if there is one.

        Args:
            path: a `model.ckpt`, the directory that contains it, or an exported `model.pt`.
            device: `auto`, `cpu` or `cuda`.
        """
        file = Path(path).expanduser()
        module, card = load_model(file, "health", _STORED_CLASSES, choose_device(device))
        # Unwrap an export: `read` validates inputs and masks fill values itself, using missing=.
        model = cls(getattr(module, "model", module), card)
        upgrade_model(model.module, card)
        actions_path = (file if file.is_dir() else file.parent) / "actions.csv"
        return dataclasses.replace(model, actions=actions_path) if actions_path.is_file() else model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a checkpoint to the file `path`."""
        save_checkpoint(Path(path).expanduser(), self.module, "health", self.card)

    @property
    def schema(self) -> Schema:
        return Schema(**self.card["schema"])

    @property
    def is_prognosis(self) -> bool:
        return bool(self.card["experiment"] == "rul")

    def wrap_for_export(self) -> nn.Module:
        wrapper = ExportedPrognoser if self.is_prognosis else ExportedDiagnoser
        return wrapper(fill_mask=self.schema.build_fill_mask(), model=self.module)

    def read(self, source: Source, **options: Any) -> Telemetry:
        """Read `source` with the model's schema, and add notes on differences from training."""
        telemetry = read_telemetry_with_schema(
            source, self.schema, resolve_settings("health/table", options)
        )
        for describe in (describe_gaps, describe_unseen):
            telemetry.notes += describe(
                load_channels(self.module).cpu(), telemetry, self.schema.channels
            )
        if telemetry.time is not None and (training_step := self.card["step"]):
            step = compute_median_step(telemetry) or training_step
            step_description = (
                f"Rows are {step:g} apart in '{self.schema.time}', "
                f"and were {training_step:g} in training"
            )
            if (
                self.is_prognosis
                and not 1 / _MAX_STEP_RATIO < step / training_step < _MAX_STEP_RATIO
            ):
                raise UserError(f"{step_description}. Give times in the same unit.")
            if not 1 / _NOTED_STEP_RATIO < step / training_step < _NOTED_STEP_RATIO:
                telemetry.notes.append(
                    f"{step_description}; windows count rows, so answers may be poorer."
                )
        if telemetry.time is not None and self.card.get("origin") is not None:
            order, age = compute_order_and_age(telemetry.values, telemetry.group, telemetry.time)
            elapsed = telemetry.time[order] - self.card["origin"]
            if late_count := int(
                find_late_rows(elapsed, age, self.card["max_life"])[age == 0].sum()
            ):
                telemetry.notes.append(
                    f"Histories that start late in life: {late_count:,}. Their wear is measured "
                    "from the training units' early level, and their intervals are wider."
                )
        return telemetry

    def create_example_inputs(self, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Create random inputs at the training scale, so that an export contains no user rows."""
        fitted_channels = self.module.get_submodule("channels")
        assert isinstance(fitted_channels, channels.Channels)
        noise = torch.randn(
            48, len(fitted_channels.numeric), generator=torch.Generator().manual_seed(seed)
        )
        numbers = fitted_channels.centre + fitted_channels.scale * noise
        numbers[:, fitted_channels.logged] = (
            numbers[:, fitted_channels.logged].sinh() * fitted_channels.knee
        )
        values = numbers.new_zeros(48, len(self.schema.channels)).index_copy(
            1, fitted_channels.numeric, numbers
        )
        values[:, [name in self.schema.levels for name in self.schema.channels]] = 0
        row = torch.arange(48)
        return values, row // 24, (row % 24).double() * (self.card["step"] or 1)

    def _run_module(self, telemetry: Telemetry) -> list[Tensor]:
        # For a single call, the JIT's profiling runs cost more than its optimisation saves.
        with (
            torch.inference_mode(),
            torch.jit.optimized_execution(False),
            show_indeterminate_progress("Assessing"),
        ):
            outputs = self.module(*telemetry.to(next(self.module.buffers()).device))
        return [output.cpu() for output in outputs]

    def predict_diagnosis(self, telemetry: Telemetry) -> Diagnosis:
        return Diagnosis(*self._run_module(telemetry))

    def predict_prognosis(self, telemetry: Telemetry) -> Prognosis:
        return Prognosis(*self._run_module(telemetry))

    def build_prediction_table(
        self, telemetry: Telemetry, prediction: Diagnosis | Prognosis
    ) -> pl.DataFrame:
        """Build the table of `predictions.csv`."""
        if isinstance(prediction, Prognosis):
            columns = {
                name: pl.Series(value.numpy()) for name, value in prediction._asdict().items()
            }
            if telemetry.time_kind != "number":
                columns["rul_hours"] = columns["rul"] / 3600
        else:
            columns = {
                "label": pl.Series(self.card["classes"]).gather(prediction.label.numpy()),
                "p_fault": pl.Series(prediction.p_fault.numpy()),
                "verdict": pl.Series(VERDICTS).gather(prediction.verdict.numpy()),
                "novelty": pl.Series(prediction.statistics.amax(1).numpy()),
                "channel": pl.Series(self.schema.channels).gather(
                    prediction.channels[:, 0].numpy()
                ),
            }
        return prepend_keys(telemetry.keys, columns)

    def build_event_table(self, telemetry: Telemetry, diagnosis: Diagnosis) -> pl.DataFrame:
        """Build the table of `events.csv`."""
        classes = self.card["classes"]
        actions = read_actions(self.actions, [UNRECOGNISED, *classes[1:]])
        unseen = locate_unseen(load_channels(self.module).cpu(), telemetry.values)
        return find_events(telemetry, diagnosis, unseen, self.card, actions)

    def _read_with_typed_keys(self, source: Source, **options: Any) -> Telemetry:
        telemetry = self.read(source, **options)
        telemetry.keys = restore_key_types(telemetry.keys, telemetry.parts, self.schema.keys)
        return telemetry

    def predict(self, source: Source, **options: Any) -> pl.DataFrame:
        """Return the table of `predictions.csv`, with one row for each input row.

        Args:
            source: a path, a data frame, a dict of columns, or a list of these.
            **options: `columns`, `sheet` and `missing`, as for `skyvigil health predict`.
        """
        telemetry = self._read_with_typed_keys(source, **options)
        return self.build_prediction_table(
            telemetry,
            (self.predict_prognosis if self.is_prognosis else self.predict_diagnosis)(telemetry),
        )

    def events(self, source: Source, **options: Any) -> pl.DataFrame:
        """Return the table of `events.csv`. A remaining-life model raises `UserError`.

        Args:
            source: a path, a data frame, a dict of columns, or a list of these.
            **options: `columns`, `sheet` and `missing`, as for `skyvigil health predict`.
        """
        if self.is_prognosis:
            raise UserError(
                "A remaining-life model (experiment=rul) has no events. Call predict() instead."
            )
        telemetry = self._read_with_typed_keys(source, **options)
        return self.build_event_table(telemetry, self.predict_diagnosis(telemetry))


def compute_median_step(telemetry: Telemetry) -> float | None:
    """Return the median positive time step within groups, or None if there is none."""
    if telemetry.time is None:
        return None
    order, age = compute_order_and_age(telemetry.values, telemetry.group, telemetry.time)
    steps = telemetry.time[order].diff()[age[1:] > 0]
    return float(steps[steps > 0].median()) if (steps > 0).any() else None


def predict(
    source: Source, checkpoint: str | os.PathLike[str], device: str = "auto", **options: Any
) -> pl.DataFrame:
    """Load a stored model, and return the table of `predictions.csv` for `source`.

    Args:
        source: a path, a data frame, a dict of columns, or a list of these.
        checkpoint: a `model.ckpt`, the directory that contains it, or an exported `model.pt`.
        device: `auto`, `cpu` or `cuda`.
        **options: `columns`, `sheet` and `missing`, as for `skyvigil health predict`.
    """
    return Model.load(checkpoint, device).predict(source, **options)
