"""Steady, straight and level flight of a learned model."""

from typing import Any

import torch
from torch import Tensor

from skyvigil.flight.data.examples import Layout
from skyvigil.flight.linearisation import ZERO_WHEN_LEVEL, Trim, predict_changes
from skyvigil.flight.model.attitude import compute_gravity_direction
from skyvigil.flight.variables import FORCE, G_M_S2, VELOCITY
from skyvigil.io.errors import UserError

_SPEEDS = ("airspeed", "u", "gps_speed")
_ITERATION_COUNT = 8
# All sizes are in standard deviations of upright flight.
_DIFFERENCE_STEP = 0.3
# Where the model leaves a variable undetermined, this weight keeps it at its usual value.
_PRIOR_WEIGHT = 3e-4
# Kinematics outweighs the model's drift. An accelerometer is trusted only to within its bias.
_KINEMATIC_WEIGHT, _ACCELEROMETER_BIAS_M_S2 = 3.0, 0.5
# A model that gains or loses speed faster than this has no level flight there. Models of real
# aircraft that do fly level err by up to 1.3 m/s².
_MAX_ACCELERATION_M_S2 = 1.5
# A control this far beyond its flown range, as a fraction of it, is within the model's error.
_CONTROL_TOLERANCE = 0.01


def _compute_kinematic_errors(rows: Tensor, usual: Tensor, std: Tensor, names: list[str]) -> Tensor:
    """Return `(B, E)` violations of the relations that hold in level flight without sideslip.

    The model has redundant variables, which stand still at inconsistent values too. Wind and
    calibration set the speeds apart, so their ratios stay those of `usual`.
    """
    column = dict(zip(names, rows.t(), strict=False))
    reference, scale = (
        dict(zip(names, source_values, strict=False)) for source_values in (usual, std)
    )
    down, errors = compute_gravity_direction(rows.t()), [rows.new_zeros(len(rows))]
    speeds = {name: (column[name], reference[name]) for name in _SPEEDS if name in names}
    if set(VELOCITY) <= set(names):
        velocity, usual_velocity = (
            torch.stack([source_values[axis] for axis in VELOCITY])
            for source_values in (column, reference)
        )
        speeds["u"] = velocity.norm(dim=0), usual_velocity.norm()
        errors.append((down * velocity).sum(0) / scale.get("climb", scale["w"]))
    ratios = {
        name: speed / usual_speed
        for name, (speed, usual_speed) in speeds.items()
        if usual_speed > 0
    }
    first, *others = ratios or [""]
    errors += [(ratios[name] - ratios[first]) * reference[name] / scale[name] for name in others]
    if "alpha" in names:
        errors.append((column["pitch"] - column["alpha"]) / scale["pitch"])
    errors += [column[name] / scale[name] for name in ("v", "beta") if name in names]
    force_errors = [
        (column[name] + G_M_S2 * part) / _ACCELEROMETER_BIAS_M_S2
        for name, part in zip(FORCE, down, strict=True)
        if name in names
    ]
    return torch.stack([*(_KINEMATIC_WEIGHT * error for error in errors), *force_errors], 1)


def _check_speed(name: str, speed_m_s: float, envelope_row: list[float]) -> None:
    if name not in _SPEEDS:
        raise UserError("Cannot trim at a given speed: the model has no speed among its variables.")
    low, *_, high = envelope_row
    if not low <= speed_m_s <= high:
        raise UserError(
            f"Cannot trim at {speed_m_s:g} m/s: the training flights have {name} from {low:.1f} "
            f"to {high:.1f} m/s."
        )


def _check_controls(
    layout: Layout, speed_m_s: float, controls: Tensor, envelope: list[list[float]]
) -> None:
    ranges = envelope[len(layout.state) :]
    for name, value, (low, *_, high) in zip(layout.controls, controls, ranges, strict=True):
        tolerance = _CONTROL_TOLERANCE * (high - low) + 1e-6 * abs(high)
        if not low - tolerance <= value <= high + tolerance:
            raise UserError(
                f"Cannot trim at {speed_m_s:g} m/s: level flight needs {name}={value:.3g}, and "
                f"the training flights have it from {low:.3g} to {high:.3g}."
            )


@torch.no_grad()
def find_trim(
    dynamics: Any,
    layout: Layout,
    survey: dict[str, Any],
    envelope: list[list[float]],
    speed_m_s: float | None,
) -> Trim:
    """Return the level flight at `speed_m_s`, or the usual speed, in which the state is steady."""
    usual, std = (torch.tensor(survey[key]) for key in ("usual", "spread"))
    low, *_, high = torch.tensor(envelope).t()
    state_count, speed_index = len(layout.state), survey["classical"][0]
    level = [index for index, name in enumerate(layout.state) if name in ZERO_WHEN_LEVEL]
    usual[level] = 0
    prior = usual.clone()
    if speed_m_s is not None:
        _check_speed(layout.state[speed_index], speed_m_s, envelope[speed_index])
        if usual[speed_index] > 0:
            speeds = [index for index, name in enumerate(layout.state) if name in _SPEEDS]
            prior[speeds] *= speed_m_s / usual[speed_index]
        prior[speed_index] = speed_m_s
    fixed = [layout.state.index("yaw"), speed_index, *level]
    free = [index for index in range(len(usual)) if index not in fixed and low[index] < high[index]]
    point, offsets = prior.clone(), _DIFFERENCE_STEP * torch.diag(std)[free]
    for _ in range(_ITERATION_COUNT):
        rows = torch.cat([point[None], point + offsets, point - offsets])
        history = rows[:, None].repeat(1, layout.history, 1)
        drift = predict_changes(dynamics, history, state_count)[:, -1] / std[:state_count]
        errors = torch.cat([drift, _compute_kinematic_errors(rows, usual, std, layout.state)], 1)
        above, below = errors[1:].tensor_split([len(free)])
        slopes = (above - below) / (2 * _DIFFERENCE_STEP)
        gram = slopes @ slopes.t() + _PRIOR_WEIGHT * torch.eye(len(free))
        gradient = slopes @ errors[0] + _PRIOR_WEIGHT * ((point - prior) / std)[free]
        step = torch.linalg.solve(gram, gradient)
        point[free] -= step / step.norm(dim=0).div(3).clamp_min(1) * std[free]
    if speed_m_s is not None:
        _check_controls(layout, speed_m_s, point[state_count:], envelope)
        change = predict_changes(dynamics, point.repeat(1, layout.history, 1), state_count)
        acceleration_m_s2 = float(change[0, -1, speed_index]) / layout.step_s
        if not abs(acceleration_m_s2) <= _MAX_ACCELERATION_M_S2:
            raise UserError(
                f"Cannot trim at {speed_m_s:g} m/s: in level flight, the model's speed changes by "
                f"{acceleration_m_s2:.2g} m/s² under the best controls."
            )
    return Trim(
        point[:state_count], point[state_count:].clamp(low[state_count:], high[state_count:])
    )
