"""Linearisation, modes and step responses of a learned model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skyvigil.flight.data.examples import Layout, Track
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.metrics import compute_column_std, count_steps

# The classical eight states; each is the first of its names that a log has.
_CLASSICAL_STATES = (
    *(("airspeed", "u", "gps_speed"), ("alpha", "w"), ("q",), ("pitch",)),
    *(("beta", "v"), ("p",), ("r",), ("roll",)),
)
_MODE_STATES = {
    "short period": {"alpha", "w", "q"},
    "phugoid": {"airspeed", "u", "gps_speed", "pitch"},
    "roll": {"p"},
    "Dutch roll": {"beta", "v", "r"},
    "spiral": {"roll"},
}
ZERO_WHEN_LEVEL = ("roll", "p", "q", "r", "climb")
MIN_UPRIGHT_SAMPLES = 40
# Only samples within these angles contribute to the statistics.
MAX_UPRIGHT_ROLL_RAD, MAX_UPRIGHT_PITCH_RAD = 0.6, 0.4
# The fraction of upright samples nearest to the median speed that is kept, and the fraction of
# those, with the least motion, that counts as level flight.
_TYPICAL_SPEED_FRACTION, _LEVEL_FRACTION = 0.7, 0.2
# More samples than this are subsampled.
_MAX_REGRESSION_SAMPLES = 20_000
# A mode is reported only if it is slower than this, and its states have this participation.
_MAX_ROOT_RAD_PER_TICK, _MIN_PARTICIPATION = 1.6, 0.4
# The finite-difference step, in standard deviations of each variable.
_PERTURBATION_STD = 0.7
# The duration of a step response.
_STEP_RESPONSE_S = 3


@dataclass
class Trim:
    """Steady flight: one row of state and one of controls, in SI units."""

    state: Tensor
    controls: Tensor

    def held(self, layout: Layout, steps: int = 1) -> tuple[Tensor, Tensor]:
        """Return the `(state, controls)` inputs of a rollout with constant trim controls.

        Args:
            layout: The model's `layout`.
            steps: The number of steps in the rollout.
        """
        rows = layout.history + (steps - 1) * layout.ticks
        return self.state.repeat(1, layout.history, 1), self.controls.repeat(1, rows, 1)


@dataclass
class Linear:
    """The linear model dx/dt = a x + b u, in deviations from a trim point."""

    state: list[str]
    controls: list[str]
    a: Array
    b: Array
    modes: dict[str, complex]  # eigenvalues, per second


def compute_linearisation_statistics(track: Track) -> dict[str, Any] | None:
    """Return the training statistics for linearisation, or None with too few upright samples.

    The model reads a history of redundant variables, whereas a linear model has eight states. The
    key "lift" holds the regression of that history on those states and the controls. "usual" and
    "spread" hold the level-flight median and the standard deviation of each variable.
    """
    layout, names = track.layout, track.layout.state
    classical_names = [
        next((n for n in choices if n in names), None) for choices in _CLASSICAL_STATES
    ]
    classical_indices = [names.index(name) for name in classical_names if name]
    starts = track.starts(0)
    max_angles_rad = torch.tensor([MAX_UPRIGHT_ROLL_RAD, MAX_UPRIGHT_PITCH_RAD])
    starts = starts[(track.state[starts, :2].abs() < max_angles_rad).all(1)]
    if len(starts) < MIN_UPRIGHT_SAMPLES or not track.state[:, :2].any():
        return None
    speed = track.state[starts, classical_indices[0]]
    speed_deviation = (speed - speed.median()).abs()
    starts = starts[speed_deviation <= speed_deviation.quantile(_TYPICAL_SPEED_FRACTION)]
    history = torch.cat(
        track.inputs(starts[:: 1 + len(starts) // _MAX_REGRESSION_SAMPLES], 1), 2
    ).double()
    history[..., 2] = (history[..., 2] - history[:, -1:, 2] + torch.pi) % (2 * torch.pi) - torch.pi
    current = history[:, -1]
    std = compute_column_std(current)
    motion_indices = [n for n, name in enumerate(names) if name in ZERO_WHEN_LEVEL]
    motion_norm = (current[:, motion_indices] / std[motion_indices]).square().sum(1)
    level_median = current[motion_norm <= motion_norm.quantile(_LEVEL_FRACTION)].median(0)[0]
    regressor_indices = classical_indices + list(range(len(names), current.shape[1]))
    x = (current - current.mean(0))[:, regressor_indices] / std[regressor_indices]
    gram = x.t() @ x + 1e-4 * len(x) * torch.eye(len(regressor_indices))
    history_map = torch.linalg.solve(gram, x.t() @ (history - history.mean(0)).flatten(1))
    history_map = history_map.view(len(regressor_indices), layout.history, -1)
    history_map[:, -1, regressor_indices] = torch.diag(std[regressor_indices])
    statistics = {"usual": level_median, "spread": std, "lift": history_map}
    return {"classical": classical_indices} | {
        key: value.tolist() for key, value in statistics.items()
    }


def predict_changes(dynamics: Any, rows: Tensor, state_count: int) -> Tensor:
    """Return the `(B, ticks, S)` state changes after `(B, H, S + C)` histories."""
    device = next(dynamics.buffers()).device
    predicted = dynamics.rollout(
        rows[..., :state_count].to(device), rows[..., state_count:].to(device)
    )
    return predicted.cpu() - rows[:, -1:, :state_count]  # type: ignore[no-any-return]


def _identify_modes(
    eigenvalues: NDArray[Any], eigenvectors: NDArray[Any], names: list[str], tick_s: float
) -> dict[str, complex]:
    """Assign each mode the real or complex eigenvalue in which its states participate most."""
    participation = np.abs(eigenvectors * np.linalg.pinv(eigenvectors).T)
    roots = np.log(eigenvalues.astype(complex) + 1e-300) / tick_s
    # A mode with a time constant of about one tick cannot be resolved.
    is_resolved = np.abs(roots) * tick_s < _MAX_ROOT_RAD_PER_TICK
    modes = {}
    for mode, mode_states in _MODE_STATES.items():
        has_expected_type = (
            eigenvalues.imag == 0 if mode in ("roll", "spiral") else eigenvalues.imag > 0
        )
        fraction = participation[[name in mode_states for name in names]].sum(
            0
        ) / participation.sum(0).clip(1e-12)
        fraction *= has_expected_type & is_resolved
        if fraction.max() > _MIN_PARTICIPATION:
            modes[mode] = complex(roots[fraction.argmax()])
            is_resolved[fraction.argmax()] = False
    return modes


@torch.no_grad()
def linearise(dynamics: Any, layout: Layout, statistics: dict[str, Any], point: Trim) -> Linear:
    """Linearise by central differences over one tick, during which the controls are known."""
    classical_indices, perturbations = (
        statistics["classical"],
        _PERTURBATION_STD * torch.tensor(statistics["lift"]),
    )
    classical_count, state_count = len(classical_indices), len(layout.state)
    rows = torch.cat([point.state, point.controls]).cpu() + torch.cat(
        [perturbations, -perturbations]
    )
    positive_changes, negative_changes = predict_changes(dynamics, rows, state_count)[
        :, 0, classical_indices
    ].chunk(2)
    perturbation_sizes = perturbations[
        :, -1, classical_indices + list(range(state_count, rows.shape[2]))
    ].diagonal()
    changes = (
        ((positive_changes - negative_changes) / (2 * perturbation_sizes[:, None]))
        .t()
        .double()
        .numpy()
    )
    eigenvalues, eigenvectors = np.linalg.eig(
        np.eye(classical_count) + changes[:, :classical_count]
    )
    # log(z) / (z - 1) converts a change per tick to a continuous rate, for each eigenvalue z.
    z = eigenvalues.astype(complex) + 1e-12j
    factors = np.log(z) / (z - 1) / layout.tick_s
    rates = np.real(eigenvectors * factors @ np.linalg.pinv(eigenvectors)) @ changes
    names = [layout.state[n] for n in classical_indices]
    modes = _identify_modes(eigenvalues, eigenvectors, names, layout.tick_s)
    return Linear(
        names, layout.controls, rates[:, :classical_count], rates[:, classical_count:], modes
    )


@torch.no_grad()
def compute_step_responses(
    dynamics: Any, layout: Layout, point: Trim, amplitudes: Tensor
) -> Tensor:
    """Return the `(C, N, S)` responses to a step of `amplitudes` in each control."""
    state, controls = point.held(layout, count_steps(_STEP_RESPONSE_S, layout))
    controls = controls.repeat(len(amplitudes) + 1, 1, 1)
    controls[1:, layout.history - 1 :] += torch.diag(amplitudes)[:, None]
    device = next(dynamics.buffers()).device
    predicted = dynamics.rollout(
        state.expand(len(controls), -1, -1).to(device), controls.to(device)
    )
    return (predicted[1:] - predicted[:1]).cpu()  # type: ignore[no-any-return]
