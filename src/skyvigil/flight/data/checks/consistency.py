"""Attitude against gyros, and velocity against accelerometers. Array rows are ticks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skyvigil.flight.data.airborne import find_runs
from skyvigil.flight.data.checks.motion import Mask, Motion, close_gaps, compute_norms
from skyvigil.flight.data.clock import MAX_GAP_S
from skyvigil.flight.data.filters import (
    compute_median_of_five,
    compute_moving_maximum,
    compute_moving_mean,
    dilate_mask,
)
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.variables import G_M_S2

Periods = tuple[float, float]


@dataclass(frozen=True)
class _Tolerance:
    """Errors that healthy sensors stay below, in the unit of the integrated quantity."""

    jump: float  # in one tick
    drift: float  # in `_DRIFT_WINDOW_S`
    latency_s: float  # between the estimate and the inertial sensor
    # Per second and axis: no aircraft reaches these for one tick alone.
    max_isolated_rates: tuple[float, float, float]
    max_second_derivative: float  # bounds the error of extrapolating across a dropout


# An aerobatic aircraft's roll rate can pulse to 10 rad/s; its pitch and yaw rates cannot.
_ATTITUDE_TOLERANCE = _Tolerance(np.radians(2), np.radians(8), 0.25, (12.0, 2.6, 2.6), 10.0)
_VELOCITY_TOLERANCE = _Tolerance(1.5, 3.0, 0.5, (60.0, 60.0, 60.0), 0.0)
_DRIFT_WINDOW_S, _MIN_WINDOW_SAMPLE_COUNT = 1.0, 8
# Slower samples, as in telemetry, miss much of a small aircraft's motion.
_MIN_ALIASED_PERIOD_S, _MAX_PERIOD_S = 0.25, 2.0
# In a noisy log, a jump is this multiple of the 95th percentile, up to a limit on the tolerance.
_OUTLIER_FACTOR, _MAX_TOLERANCE_SCALE = 2.5, 4.0
# A disagreement is an event, not a matter of axes or units, if this fraction of blocks agree.
_MIN_AGREEING_FRACTION, _AGREEMENT_BLOCK_S, _MAX_UNEXPLAINED_FRACTION = 0.15, 10.0, 0.3
_MIN_SYSTEMATIC_FRACTION = 0.1
# A smaller heading error passes for a crosswind, and a larger crab angle for a heading error.
_MIN_HEADING_ERROR_RAD, _MAX_CRAB_ANGLE_RAD = np.radians(7), np.radians(25)
_HEADING_WINDOW_S, _RESET_REACH_TICKS = 20.0, 5
_MIN_HEADING_COHERENCE, _MIN_HEADING_ACCELERATION_M_S2 = 0.8, 0.4


@dataclass
class Disagreement:
    jumps: Mask  # the estimate steps within one tick
    drifts: Mask  # the estimate and the inertial sensor disagree for longer
    is_systematic: bool = False  # they disagree throughout; `drifts` is then empty


def _estimate_period_s(values: Array | None, motion: Motion) -> float:
    """Estimate a stream's period, which is at least a tick, from how it repeats its samples."""
    if values is None:
        return motion.tick_s
    is_present = motion.is_checked & np.isfinite(values).all(1)
    changes = (values != np.roll(values, 1, 0)).any(1)[is_present]
    held_ticks = len(changes) / changes.sum() if changes.any() else 1
    return float(max(motion.tick_s, min(held_ticks * motion.tick_s, _MAX_PERIOD_S)))


def _flag_outliers(ratios: Array, is_valid: Mask) -> Mask:
    """Flag the `ratios` above 1, or in a noisy log those far above its usual ones."""
    scale = _OUTLIER_FACTOR * np.quantile(ratios[is_valid], 0.95) if is_valid.any() else 1
    return is_valid & (ratios > np.clip(scale, 1, _MAX_TOLERANCE_SCALE))


def _find_isolated_jumps(relative_change: Array, is_valid: Mask) -> Mask:
    """Flag the steps that stand alone, for logs whose rates are absent or are differences too.

    `relative_change` is in units of the largest step that an aircraft makes from steady flight.
    """
    size = np.where(is_valid, compute_norms(relative_change), 0)
    ratios = size / (1 + 3 * compute_moving_maximum(compute_median_of_five(size), 1))
    return _flag_outliers(ratios, is_valid)


def _has_agreeing_blocks(change: Array, sensed: Array, is_valid: Mask, motion: Motion) -> bool:
    """Whether the sensor explains the change in enough blocks of time to be in the same axes.

    With other axes or units, the two agree only while the aircraft is steady.
    """
    count = motion.count_ticks(_DRIFT_WINDOW_S) | 1
    change, sensed = (compute_moving_mean(series[is_valid], count) for series in (change, sensed))
    starts = np.arange(0, len(change), motion.count_ticks(_AGREEMENT_BLOCK_S))
    errors, sizes = (
        np.add.reduceat(np.square(v).sum(1), starts) for v in (change - sensed, change)
    )
    return bool((errors < _MAX_UNEXPLAINED_FRACTION * sizes).mean() > _MIN_AGREEING_FRACTION)


def _find_drifts(
    change: Array,
    sensed: Array,
    is_valid: Mask,
    motion: Motion,
    tolerance: _Tolerance,
    period_s: float,
) -> Mask:
    """Flag the windows over which `change` and `sensed`, sampled every `period_s`, diverge."""
    window_s = max(_DRIFT_WINDOW_S, _MIN_WINDOW_SAMPLE_COUNT * period_s)
    count, sample_count = motion.count_ticks(window_s) | 1, window_s / period_s
    drift = compute_norms(compute_moving_mean(change - sensed, count)) * count
    lag_s = tolerance.latency_s + period_s
    reach = count // 2 + motion.count_ticks(lag_s)
    rate = compute_moving_maximum(compute_norms(change), reach) / motion.tick_s
    if period_s < _MIN_ALIASED_PERIOD_S:
        # The smaller signal bounds the motion, so that a faulty one cannot widen its tolerance.
        sensed_rate = compute_moving_maximum(compute_norms(sensed), reach) / motion.tick_s
        rate = np.minimum(rate, sensed_rate)
    steps = compute_norms(np.diff(sensed[is_valid], axis=0)) * period_s / motion.tick_s
    noise = 2 * np.sqrt(sample_count) * np.quantile(steps[steps > 0], 0.3) if steps.any() else 0
    floor = tolerance.drift * np.sqrt(window_s / _DRIFT_WINDOW_S)
    # Latency misplaces the ends of the window, and each sample misses the motion around it.
    error_limit = (
        floor + min(noise, 2 * floor) + max(lag_s, np.sqrt(sample_count) * period_s) * rate
    )
    drifts = (drift > error_limit) & ~dilate_mask(~is_valid, count // 2)
    return close_gaps(dilate_mask(drifts, count // 2), motion)


def _compare_increments(
    change: Array, sensed: Array | None, motion: Motion, tolerance: _Tolerance, periods_s: Periods
) -> Disagreement:
    """Compare each tick's `change` of an estimate with the change that a sensor measured.

    `periods_s` are the intervals between the samples of the estimate and of the sensor.
    """
    is_valid = motion.is_checked & motion.joined & np.isfinite(change).all(1)
    age_s = np.maximum(motion.age_s, np.roll(motion.age_s, 1))
    bridging_error = tolerance.max_second_derivative * age_s * (age_s + periods_s[0]) / 2
    # A held sample accumulates the change of all the ticks that it was held for.
    indices = np.arange(len(change))
    last_changes = np.roll(np.maximum.accumulate(np.where(change.any(1), indices, 0)), 1)
    held_s = (indices - last_changes) * motion.tick_s
    intervals_s = held_s.clip(periods_s[0], periods_s[0] + 2 * MAX_GAP_S)
    limits = np.outer(intervals_s, tolerance.max_isolated_rates) + bridging_error[:, None]
    jumps = _find_isolated_jumps(change / limits, is_valid)
    no_ticks = np.zeros_like(jumps)
    if sensed is None:
        return Disagreement(jumps, no_ticks)
    is_valid &= np.isfinite(sensed).all(1)
    change, sensed = (np.where(is_valid[:, None], series, 0) for series in (change, sensed))
    reach = motion.count_ticks(tolerance.latency_s + max(periods_s) - motion.tick_s)
    sensed_size = compute_moving_maximum(compute_norms(sensed), reach)
    floor = tolerance.jump * (1 + (intervals_s - motion.tick_s) / MAX_GAP_S)
    error_limit = floor + bridging_error + 1.5 * intervals_s / motion.tick_s * sensed_size
    steps = _flag_outliers(compute_norms(change - sensed) / error_limit, is_valid)
    # A step that persists from tick to tick is a drift.
    steps &= ~dilate_mask(compute_median_of_five(steps), 2)
    change[jumps | steps] = sensed[jumps | steps]
    drifts = _find_drifts(change, sensed, is_valid, motion, tolerance, max(periods_s))
    if not drifts.any() or _has_agreeing_blocks(change, sensed, is_valid, motion):
        return Disagreement(jumps | steps, drifts)
    # Aliased or noisy samples can be right, although their integral is not.
    is_aliased = max(periods_s) >= _MIN_ALIASED_PERIOD_S
    if is_aliased or drifts[is_valid].mean() < _MIN_SYSTEMATIC_FRACTION:
        return Disagreement(jumps | steps, no_ticks)
    return Disagreement(jumps, no_ticks, is_systematic=True)


def check_attitude(motion: Motion, rates: Array | None) -> Disagreement:
    """Compare the change of attitude with the gyros' `rates`."""
    turns = motion.turns
    sensed = None if rates is None or not motion.has_tilt else rates * motion.tick_s
    if sensed is not None and not motion.has_heading:
        down = motion.rotate_to_body(np.broadcast_to([0.0, 0.0, 1.0], turns.shape))
        turns, sensed = (v - down * (v * down).sum(1, keepdims=True) for v in (turns, sensed))
    periods_s = max(motion.tick_s, motion.period_s), _estimate_period_s(rates, motion)
    return _compare_increments(turns, sensed, motion, _ATTITUDE_TOLERANCE, periods_s)


def _compute_velocity_change(velocity: Array) -> Array:
    return np.diff(velocity, axis=0, prepend=np.nan)


def check_velocity(motion: Motion, velocity: Array, force: Array | None) -> Disagreement:
    """Compare the change of `velocity`, in world axes, with the accelerometers' `force`."""
    sensed = None
    if force is not None:
        sensed = (motion.rotate_to_world(force) + np.array([0, 0, G_M_S2])) * motion.tick_s
    change = _compute_velocity_change(velocity)
    periods_s = _estimate_period_s(velocity, motion), _estimate_period_s(force, motion)
    return _compare_increments(change, sensed, motion, _VELOCITY_TOLERANCE, periods_s)


def _estimate_heading_error_rad(horizontal: NDArray[np.complex128], motion: Motion) -> Array | None:
    """Estimate the angle between two `(2, N)` horizontal accelerations; None in steady flight."""
    measured, sensed = compute_moving_mean(horizontal.T, motion.count_ticks(_DRIFT_WINDOW_S)).T
    products = measured * sensed.conj(), np.abs(measured) ** 2, np.abs(sensed) ** 2
    width = motion.count_ticks(_HEADING_WINDOW_S)
    cross, *powers = (compute_moving_mean(series, width) for series in products)
    power = np.sqrt(np.abs(powers[0] * powers[1]))
    is_coherent = np.abs(cross) > _MIN_HEADING_COHERENCE * power
    indices = np.flatnonzero(is_coherent & (power > _MIN_HEADING_ACCELERATION_M_S2**2))
    if not len(indices):
        return None
    # Straight flight shows nothing, and takes the estimate of the nearest manoeuvres.
    return np.asarray(np.interp(np.arange(len(cross)), indices, np.abs(np.angle(cross[indices]))))


def find_heading_errors(motion: Motion, velocity: Array, force: Array | None, jumps: Mask) -> Mask:
    """Flag the side of each heading reset among `jumps` on which the heading is wrong.

    There the horizontal acceleration from `velocity` is rotated against that from `force`.
    Without accelerometers, the force is taken to be lift along the body's -z axis.
    """
    errors = np.zeros(len(jumps), bool)
    if not jumps.any():
        return errors
    lift = np.broadcast_to([0, 0, -G_M_S2], velocity.shape)
    sensed = motion.rotate_to_world(lift if force is None else force)
    pair = np.stack([_compute_velocity_change(velocity) / motion.tick_s, sensed])
    is_valid = motion.is_checked & motion.joined & np.isfinite(pair).all((0, 2))
    horizontal = np.where(is_valid, pair[..., 0] + 1j * pair[..., 1], 0)
    crab_rad = np.angle((velocity[:, 0] + 1j * velocity[:, 1]) * np.exp(-1j * motion.angles[:, 2]))
    heading_steps = motion.rotate_to_world(motion.turns)[:, 2] * motion.joined
    heading_steps = np.abs(heading_steps - compute_median_of_five(heading_steps)) * jumps
    reset_rad = compute_moving_maximum(heading_steps, _RESET_REACH_TICKS)
    for start, stop in find_runs(~jumps):
        # The wrong side is off by about the size of the reset.
        threshold_rad = max(reset_rad[start], reset_rad[stop - 1]) / 2
        if threshold_rad < _MIN_HEADING_ERROR_RAD or not is_valid[start:stop].any():
            continue
        error_rad = _estimate_heading_error_rad(horizontal[:, start:stop], motion)
        if error_rad is None:
            error_rad = np.median(np.abs(crab_rad[start:stop][is_valid[start:stop]]))
            threshold_rad = max(threshold_rad, _MAX_CRAB_ANGLE_RAD)
        is_wrong = np.broadcast_to(error_rad > threshold_rad, stop - start)
        # Only an error that extends to a reset is explained by it.
        errors[start:stop] |= np.minimum.accumulate(is_wrong) & (reset_rad[start] > threshold_rad)
        reaches_end = np.minimum.accumulate(is_wrong[::-1])[::-1]
        errors[start:stop] |= reaches_end & (reset_rad[stop - 1] > threshold_rad)
    return errors
