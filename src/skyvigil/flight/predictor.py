"""The trained model's Python interface: loading, saving and prediction."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Card, Fitted, load_model, save_checkpoint
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Number, Settings, resolve_settings
from skyvigil.flight import linearisation, trimming
from skyvigil.flight.data.examples import Layout, Track
from skyvigil.flight.data.reading import Flight, read_sources, synchronise_all
from skyvigil.flight.data.tables.columns import Columns, encode_predictions
from skyvigil.flight.metrics import count_steps, run_batched_forecast
from skyvigil.flight.model.dynamics import Dynamics, Forecast
from skyvigil.flight.model.stepper import Layer, Perceptrons, Stepper
from skyvigil.flight.variables import MIN_UNSIGNED_ANGLE_RAD
from skyvigil.io.errors import UserError
from skyvigil.io.files import Paths
from skyvigil.io.name_lists import parse_name_list
from skyvigil.io.tables.fill_values import parse_missing_option

_MAX_HORIZON_S = 600
# Limit on start ticks times steps per start, in one prediction.
_MAX_TOTAL_STEPS = 2e8


def parse_column_options(settings: Settings) -> dict[str, list[str]]:
    """Return the column names in `state=`, `attitude=`, `controls=` and `time=`, by option."""
    requested_columns = {
        key: parse_name_list(settings.get(key)) or [] for key in ("state", "attitude", "controls")
    }
    return requested_columns | {"time": [str(settings["time"])] if settings.get("time") else []}


def _join_columns(*groups: dict[str, Any]) -> pl.DataFrame:
    """Return one table of all `groups`. A name that is already in use gains an underscore."""
    columns: dict[str, Any] = {}
    for group in groups:
        for name, column in group.items():
            unique_name = name
            while unique_name in columns:
                unique_name += "_"
            columns[unique_name] = column
    return pl.DataFrame(columns)


@dataclass
class Model:
    """A trained dynamics model of one aircraft.

    Tensors are `(batch, ticks, variables)` in SI units. `layout` gives the variables and the tick
    period.
    """

    dynamics: Any  # a `Dynamics`, or its export
    card: Card
    baselines: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path, device: str = "auto") -> "Model":
        """Load a trained model.

        Args:
            path: A `model.ckpt`, its directory, or an exported `model.pt`.
            device: A torch device name, or "auto".
        """
        module_types = Fitted, Dynamics, Stepper, Perceptrons, Layer
        module, card = load_model(
            Path(path).expanduser(), "flight", module_types, choose_device(device)
        )
        if not isinstance(module, Fitted):
            for parameter in module.parameters():
                parameter.requires_grad_(False)
            return cls(module, card)
        models = dict(module.requires_grad_(False).named_children())
        return cls(models.pop(card["model"]), card, models)

    def save(self, path: str | Path) -> None:
        """Write the model and its baselines to the checkpoint file `path`."""
        save_checkpoint(Path(path), Fitted(**self.models), "flight", self.card)

    @property
    def models(self) -> dict[str, Any]:
        return {self.card["model"]: self.dynamics} | self.baselines

    @property
    def layout(self) -> Layout:
        return Layout(**self.card["layout"])

    @property
    def fallback(self) -> dict[str, Any] | None:
        """The `requested` model and its `skill` if a baseline replaced it, else None."""
        return self.card.get("fallback")

    def step(self, state: Tensor, controls: Tensor) -> Tensor:
        """Return the `(B, layout.history, S)` state history one step later.

        Args:
            state: `(B, layout.history, S)` past states.
            controls: `(B, layout.history, C)` controls at the same ticks.
        """
        return self.dynamics.step(state, controls)  # type: ignore[no-any-return]

    def rollout(self, state: Tensor, controls: Tensor) -> Tensor:
        """Return the `(B, K * layout.ticks, S)` predicted states of K steps.

        Args:
            state: `(B, layout.history, S)` past states.
            controls: `(B, layout.history + (K - 1) * layout.ticks, C)` past and future controls.
        """
        return self.dynamics.rollout(state, controls)  # type: ignore[no-any-return]

    def forecast(self, state: Tensor, controls: Tensor) -> Forecast:
        """Return predicted states with their 90% intervals and envelope flags.

        `state` and `controls` have the same shapes as in `rollout`.
        """
        return Forecast(*self.dynamics(state, controls))

    def _get_linearisation_inputs(self) -> tuple[Any, Layout, dict[str, Any]]:
        if self.card["survey"] is None:
            raise UserError(
                "Cannot trim: the training flights have no attitude, or fewer than "
                f"{linearisation.MIN_UPRIGHT_SAMPLES} samples with roll within "
                f"±{linearisation.MAX_UPRIGHT_ROLL_RAD} rad and pitch within "
                f"±{linearisation.MAX_UPRIGHT_PITCH_RAD} rad. Train on logs with level flight."
            )
        return self.dynamics, self.layout, self.card["survey"]

    def trim(self, speed_m_s: float | None = None) -> linearisation.Trim:
        """Return the state and controls of straight and level flight.

        Raises `ValueError` if the speed or the required controls are outside the training range.

        Args:
            speed_m_s: The trim speed. If None, the typical speed of the training flights.
        """
        return trimming.find_trim(
            *self._get_linearisation_inputs(), self.card["envelope"], speed_m_s
        )

    def linearise(self, point: linearisation.Trim | None = None) -> linearisation.Linear:
        """Return the linear state-space model and its modes at `point` (default: `trim()`)."""
        return linearisation.linearise(*self._get_linearisation_inputs(), point or self.trim())

    def read(
        self, paths: Paths, settings: Settings | None = None
    ) -> tuple[list[Flight], list[str]]:
        """Read `paths` at this model's tick period. Return the flights and exclusion notes."""
        training_columns = Columns(**self.card["columns"]) if self.card["columns"] else None
        missing = parse_missing_option((settings or {}).get("missing"))
        read_result = read_sources(
            paths, parse_column_options(settings or {}), training_columns, missing
        )
        return synchronise_all(
            read_result, self.layout.tick_s, keep_duplicates=True
        ), read_result.notes

    def count_horizon_steps(self, horizon: float | None) -> int:
        """Validate `horizon`, in seconds, and round it to a step count of at least 1."""
        Number(1e-3, _MAX_HORIZON_S, optional=True).check("horizon", horizon)
        return count_steps(horizon or 0, self.layout)

    def build_predictions(self, flights: list[Flight], steps: int) -> pl.DataFrame:
        """Return the rows of `predictions.csv`, `steps` steps ahead of each start tick."""
        layout = self.layout
        track = Track.of(flights, layout, whole_tables=True)
        starts = track.starts((steps - 1) * layout.ticks)
        if not len(starts):
            needed_s = (layout.history - 1) * layout.tick_s + (steps - 1) * layout.step_s
            raise UserError(f"{flights[0].path} has no {needed_s:.3g} s of unbroken flight to use.")
        if len(starts) * steps > _MAX_TOTAL_STEPS:
            raise UserError(
                f"{len(starts):,} start ticks of {steps:,} steps each exceed the limit of "
                f"{_MAX_TOTAL_STEPS:,.0f} steps. Use a shorter horizon= or fewer logs."
            )
        state, half_widths, is_outside = run_batched_forecast(
            self.dynamics, track, starts, steps, last_only=True
        )
        values, widths = (tensor[:, 0].double().numpy().T for tensor in (state, half_widths))
        columns = flights[0].columns or Columns({n: n for n in ["time", *layout.state]})
        # Wrap an angle to [0, 2 pi) if its input value or the training data uses that range.
        angles = track.state[starts, :3].numpy().T
        was_unsigned = np.isin([[0], [1], [2]], self.card["unsigned_angles"])
        is_unsigned = (angles > MIN_UNSIGNED_ANGLE_RAD) | ((angles >= 0) & was_unsigned)
        is_unsigned[1] = False
        start_s, flight_index = track.time_s[starts].numpy(), track.flight[starts].numpy()
        tables = []
        for index in np.unique(flight_index):
            flight, rows = flights[index], slice(*np.searchsorted(flight_index, [index, index + 1]))
            samples = flight.columns.quaternion_samples if flight.columns else None
            cells, intervals = encode_predictions(
                replace(columns, quaternion_samples=samples),
                dict(zip(layout.state, values[:, rows], strict=True)),
                dict(zip(layout.state, widths[:, rows], strict=True)),
                start_s[rows],
                is_unsigned[:, rows],
            )
            time = (start_s[rows] + steps * layout.step_s) / columns.scales.get("time", 1)
            table = _join_columns(
                {"time": time.round(6)},
                {name: column.astype(np.float32) for name, column in cells.items()},
                {name: column.astype(np.float32) for name, column in intervals.items()},
                {"outside_envelope": is_outside[rows, 0].numpy().astype(int)},
                {"flight": np.full(len(time), flight.path.name)},
            )
            tables.append(table)
        return pl.concat(tables)

    def predict(self, paths: Paths, horizon: float | None = None) -> pl.DataFrame:
        """Return the rows of `predictions.csv`: one prediction from each usable tick.

        Args:
            paths: Log files or directories.
            horizon: Seconds ahead, rounded to whole steps. If None, one step.
        """
        return self.build_predictions(self.read(paths)[0], self.count_horizon_steps(horizon))


def predict(paths: Paths, checkpoint: str | Path, **options: Any) -> pl.DataFrame:
    """Load a model and return the rows of `predictions.csv`.

    Args:
        paths: Log files or directories.
        checkpoint: A `model.ckpt`, its directory, or an exported `model.pt`.
        **options: The keys of `skyvigil flight predict`.
    """
    settings = resolve_settings("flight/predict", options)
    model = Model.load(checkpoint, settings["device"])
    return model.build_predictions(
        model.read(paths, settings)[0], model.count_horizon_steps(settings["horizon"])
    )


def build_synchronised_table(flights: list[Flight], track: Track) -> pl.DataFrame:
    """Return the rows of `flights.csv`: the training data in SI units."""
    layout = track.layout
    values = torch.cat([track.state, track.controls], 1).numpy()
    return _join_columns(
        {"time": track.time_s.numpy().round(6)},
        dict(zip(layout.state + layout.controls, values.T, strict=True)),
        {"flight": np.array([flight.path.name for flight in flights])[track.flight.numpy()]},
    )
