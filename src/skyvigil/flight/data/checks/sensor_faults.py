"""Frozen sensors, and airspeed that the ground speed contradicts."""

from collections.abc import Iterator, Sequence

import numpy as np

from skyvigil.flight.data.checks.motion import Mask, Motion, close_gaps, compute_norms
from skyvigil.flight.data.filters import compute_moving_mean, dilate_mask
from skyvigil.flight.data.logs.streams import Array

# A frozen reading lasts this long, and this many of its usual periods, while the aircraft turns.
_MIN_FROZEN_S, _MIN_FROZEN_PERIODS, _MIN_FROZEN_TURN_RAD = 2.0, 8, np.radians(2)
_MIN_STEP_QUANTA = 2.5
# Gusts, shear and position error, beyond a wind that is constant for `_WIND_BLOCK_S`.
_MIN_AIRSPEED_TOLERANCE_M_S, _AIRSPEED_TOLERANCE_FRACTION = 7.0, 0.25
_WIND_BLOCK_S, _MAX_GUST_S, _MAX_GUST_TOLERANCES = 240.0, 1.5, 2.5
_MAX_STATIONARY_SPEED_M_S, _MIN_BANK_STD = 2.0, np.radians(2)
# No wing flies slower, whatever the wind.
_MIN_AIRSPEED_M_S = 4.0
# Indicated over true airspeed: from about 11 km of altitude to a pitot that reads high.
_AIRSPEED_RATIOS = np.arange(0.55, 1.3, 0.075)


def _find_holds(column: Array, motion: Motion) -> Iterator[slice]:
    """Yield the runs in which `column` repeats one value for far longer than it usually does.

    A coarsely quantised channel repeats when healthy, and yields none.
    """
    steps = np.abs(np.diff(column, prepend=np.nan))
    change_indices = np.flatnonzero(steps != 0)
    lengths = np.diff(change_indices, append=len(steps))
    is_long = lengths >= max(4, motion.count_ticks(_MIN_FROZEN_S))
    sizes = steps[motion.is_checked & (steps > 0)]
    if is_long.any() and len(sizes) >= 10 and np.median(sizes) > _MIN_STEP_QUANTA * sizes.min():
        usual_length = np.quantile(lengths[motion.is_checked[change_indices]], 0.9)
        is_long &= lengths > _MIN_FROZEN_PERIODS * usual_length
        for start, length in zip(change_indices[is_long], lengths[is_long], strict=True):
            yield slice(start, start + length)


def find_frozen(motion: Motion, values: Array) -> Mask:
    """Flag the ticks in which one of `(T, axes)` readings repeats while the aircraft turns."""
    frozen = np.zeros(len(values), bool)
    for column in values.T:
        for held in _find_holds(column, motion):
            # In symmetric flight without noise, one axis is exactly zero while the others move.
            is_symmetric = column[held.start] == 0 and np.diff(values[held], axis=0).any()
            turns = motion.turns[held][(motion.joined & motion.is_checked)[held]]
            frozen[held] |= not is_symmetric and compute_norms(turns).sum() > _MIN_FROZEN_TURN_RAD
    return frozen & motion.is_checked


def find_frozen_attitude(motion: Motion, other_columns: Sequence[Array]) -> Mask:
    """Flag the ticks in which the attitude repeats while any of `other_columns` changes."""
    frozen = np.zeros(len(motion.angles), bool)
    steps = np.abs(np.diff(motion.angles, axis=0, prepend=motion.angles[:1])).max(1)
    for held in _find_holds(np.nancumsum(steps), motion):
        frozen[held] = any(
            (np.abs(np.diff(other_column[held])) > 0).any() for other_column in other_columns
        )
    return frozen & motion.is_checked


def is_position_unaided(motion: Motion, velocity: Array) -> bool:
    """Whether `velocity` stays near zero while the aircraft banks, as it does without a GPS fix."""
    speeds = compute_norms(velocity[motion.is_checked, :2])
    speeds = speeds[np.isfinite(speeds)]
    is_stationary = len(speeds) and np.quantile(speeds, 0.95) < _MAX_STATIONARY_SPEED_M_S
    return bool(is_stationary and np.sin(motion.angles[motion.is_checked, 0]).std() > _MIN_BANK_STD)


def _compute_airspeed_errors(airspeed: Array, velocity: Array, unit: float) -> Array:
    """Return the errors, in tolerances, under the constant wind that fits the most ticks."""
    speed_m_s = np.median(compute_norms(velocity))
    axis = np.linspace(-1, 1, 17)
    grid = np.stack(np.meshgrid(axis, axis, [0]), -1).reshape(-1, 3)
    winds = grid[compute_norms(grid) <= 1] * max(16, 0.5 * speed_m_s)

    def compute_errors(rows: slice, wind: Array, ratio: Array) -> Array:
        relative = velocity[rows] - wind
        expected = ratio * np.sqrt(np.einsum("...i,...i", relative, relative))
        error_limit = max(_MIN_AIRSPEED_TOLERANCE_M_S, _AIRSPEED_TOLERANCE_FRACTION * speed_m_s)
        return np.abs(airspeed[rows] / unit - expected) / error_limit  # type: ignore[no-any-return]

    sample = slice(None, None, 1 + len(airspeed) // 60)
    errors = compute_errors(sample, winds[:, None], _AIRSPEED_RATIOS[:, None, None])
    losses = errors.clip(max=1).mean(2)
    ratio_index, wind_index = np.unravel_index(losses.argmin(), losses.shape)
    return compute_errors(slice(None), winds[wind_index], _AIRSPEED_RATIOS[ratio_index])


def find_airspeed_faults(
    motion: Motion, airspeed: Array, velocity: Array, has_known_unit: bool
) -> Mask:
    """Flag the ticks whose `airspeed` no steady wind reconciles with the ground `velocity`."""
    indices = np.flatnonzero(motion.is_checked & np.isfinite(airspeed + velocity.sum(1)))
    errors = np.zeros(len(airspeed))
    if not len(indices):
        return errors > 0
    blocks = np.array_split(indices, 1 + len(indices) // motion.count_ticks(_WIND_BLOCK_S))
    # A table's header may leave the unit open: m/s, or knots, mph, ft/s or km/h.
    for unit in (1.0,) if has_known_unit else (1.0, 2.1, 3.5):
        fits = [_compute_airspeed_errors(airspeed[rows], velocity[rows], unit) for rows in blocks]
        if unit == 1 or (np.concatenate(fits) > 1).sum() < (errors > 1).sum() / 4:
            errors[indices] = np.concatenate(fits)
        if (errors > 1).sum() < 0.5 * len(indices):
            break
    is_too_slow = (airspeed < _MIN_AIRSPEED_M_S) & (compute_norms(velocity) > 2 * _MIN_AIRSPEED_M_S)
    faults = (errors > 1) | (is_too_slow & motion.is_checked)
    # A gust is short, so an error must last, or be larger than any gust.
    count = 2 * motion.count_ticks(_MAX_GUST_S) + 1
    is_lasting = compute_moving_mean(faults, count) > 0.5
    faults &= dilate_mask(is_lasting, count) | (errors > _MAX_GUST_TOLERANCES)
    return close_gaps(faults, motion)
