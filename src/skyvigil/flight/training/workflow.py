"""The training workflow: read the logs, then fit a model and its baselines."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.flight.data import clock
from skyvigil.flight.data.examples import Layout, Track
from skyvigil.flight.data.reading import Flight, read_sources, synchronise_all
from skyvigil.flight.linearisation import compute_linearisation_statistics
from skyvigil.flight.metrics import RolloutResult
from skyvigil.flight.predictor import Model, parse_column_options
from skyvigil.flight.simulation.flights import write_simulated_flights
from skyvigil.flight.training.fallback import select_model
from skyvigil.flight.training.fitting import Fitter
from skyvigil.flight.variables import ATTITUDE, MIN_UNSIGNED_ANGLE_RAD, STATE
from skyvigil.io.errors import UserError
from skyvigil.io.files import Paths
from skyvigil.io.tables.fill_values import parse_missing_option

MODELS = ("network", "mlp", "arx", "dummy")
_OPTION_RULES: dict[str, Number | Choice] = {
    "model": Choice(MODELS),
    "step_s": Number(0.005, 2, optional=True),
    "members": Number(2, 32, whole=True),
    "width": Number(4, 4096, whole=True),
    "depth": Number(1, 16, whole=True),
    "updates": Number(1, 1e8, whole=True, optional=True),
    "batch_size": Number(4, 65_536, whole=True),
    "learning_rate": Number(1e-9, 1),
    "rollout_s": Number(0, 20),
}
_DEFAULT_STEP_S, _DEFAULT_TICK_S, _HISTORY_S = 0.2, 0.1, 0.6
# If the attitude period exceeds the step by this ratio, it becomes the default step.
_MAX_PERIOD_TO_STEP_RATIO = 1.25


@dataclass
class TrainingData:
    """Synchronised flights, with the tick period and the variables common to all of them."""

    flights: list[Flight]
    layout: Layout
    notes: list[str]
    source: str


@contextmanager
def _provide_log_paths(paths: Paths | None, settings: Settings) -> Iterator[Paths]:
    """Yield `paths`, or a temporary directory of simulated flights if there are none."""
    if paths:
        yield paths
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_simulated_flights(settings, Path(temporary_directory))
        yield temporary_directory


def _select_variables(flights: list[Flight], notes: list[str]) -> tuple[list[str], list[str]]:
    """Return the state and control names that all `flights` have."""
    first_flight = flights[0]
    common_names = [name for name in first_flight.values if all(name in f.values for f in flights)]
    if excluded_names := sorted({name for f in flights for name in f.values} - set(common_names)):
        notes.append(f"Left out, since not every log has them: {', '.join(excluded_names)}.")

    def is_varying(name: str) -> bool:
        values = np.concatenate([flight.values[name][flight.airborne] for flight in flights])
        return bool(np.nanmax(values) > np.nanmin(values))

    used_names = [
        name
        for name in common_names
        if first_flight.columns or name in ATTITUDE or is_varying(name)
    ]
    controls = [name for name in used_names if name in first_flight.controls]
    if not any(map(is_varying, controls)):
        raise UserError(
            f"{first_flight.path} has no controls that move in flight and that every log has."
        )
    state = [name for name in used_names if name not in controls]
    return sorted(state, key=lambda n: STATE.index(n) if n in STATE else len(STATE)), controls


def read_training_data(paths: Paths | None, settings: Settings) -> TrainingData:
    validate_options(settings, _OPTION_RULES)
    missing = parse_missing_option(settings["missing"])
    with _provide_log_paths(paths, settings) as log_paths:
        read_result = read_sources(log_paths, parse_column_options(settings), missing=missing)
    period_s = max(clock.compute_period_s(source.master) for source in read_result.sources)
    step_s = settings["step_s"] or _DEFAULT_STEP_S
    if period_s > _MAX_PERIOD_TO_STEP_RATIO * step_s:
        step_s = settings["step_s"] or float(f"{period_s:.2g}")
        read_result.notes.append(
            f"Attitude is logged only every {period_s:.2g} s; a step is {step_s:g} s."
        )
    ticks_per_step = max(1, round(step_s / max(_DEFAULT_TICK_S, period_s)))
    flights = synchronise_all(read_result, step_s / ticks_per_step)
    history = 1 + int(np.clip(round(_HISTORY_S * ticks_per_step / step_s), 3, 6))
    layout = Layout(
        *_select_variables(flights, read_result.notes),
        step_s / ticks_per_step,
        ticks_per_step,
        history,
    )
    source = "the given logs" if paths else f"simulated flights of JSBSim's {settings['aircraft']}"
    return TrainingData(flights, layout, read_result.notes, source)


def train_models(
    training_data: TrainingData, flights: Sequence[Flight], settings: Settings
) -> tuple[Model, dict[str, RolloutResult]]:
    """Return the model with its baselines, and each one's forecasts of the held-out folds.

    The first forecasts are the delivered model's: `model=`, or a baseline if that scored below the
    dummy.
    """
    layout, track = training_data.layout, Track.of(list(flights), training_data.layout)
    try:
        fitter = Fitter(track, settings, choose_device(settings["device"]))
    except UserError as error:
        # The notes list excluded data, which may be the cause.
        raise UserError(" ".join([str(error), *training_data.notes[:3]])) from error
    fitted = {name: fitter.fit(name) for name in MODELS[MODELS.index(settings["model"]) :]}
    name, fallback = select_model(
        {name: rollout.compute_scores() for name, (_, rollout) in fitted.items()}
    )
    fitted = {name: fitted[name]} | fitted
    columns, values = flights[0].columns, np.hstack([track.state, track.controls])
    card = {
        "model": name,
        "fallback": fallback,
        "source": training_data.source,
        "seconds": round(len(track.state) * layout.tick_s, 1),
        "layout": asdict(layout),
        "columns": columns.convert_to_card() if columns else None,
        "unsigned_angles": [
            index for index in (0, 2) if values[:, index].max() > MIN_UNSIGNED_ANGLE_RAD
        ],
        "envelope": np.quantile(values, [0, 0.05, 0.5, 0.95, 1], axis=0).T.tolist(),
        "survey": compute_linearisation_statistics(track),
    }
    models = {name: dynamics for name, (dynamics, _) in fitted.items()}
    rollouts = {name: rollout for name, (_, rollout) in fitted.items()}
    return Model(models.pop(name), card, models), rollouts
