"""Inference of the units that a table does not state. A scale is a unit's size in SI."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.data.tables.axes import TURN_INTERVALS, Axes, Kinematics
from skyvigil.flight.data.tables.headers import QUATERNION
from skyvigil.flight.data.tables.motion import (
    SampledMotion,
    compute_correlation,
    compute_magnitude,
    smooth_signal,
)
from skyvigil.flight.data.tables.units import DEGREE_RAD, FOOT_M, KNOT_M_S
from skyvigil.flight.variables import ATTITUDE, FORCE, G_M_S2, RATES

# Betaflight stores the vector part of a unit quaternion in 16 bits.
_INT16_MAX = 32767
# Cleanflight logs raw counts of a gyro whose full scale is 2000 deg/s.
_GYRO_COUNT_RAD_S = DEGREE_RAD / 16.4
# An estimate is too coarse to tell miles per hour from knots, which are more common.
_SPEED_SCALES = (KNOT_M_S, FOOT_M, 1 / 3.6, 0.01, 1e-3)
_CLIMB_SCALES = (FOOT_M, FOOT_M / 60, 0.01)
# Estimates err by wind, sideslip and air density, so one above this means m/s.
_MAX_NON_SI_SPEED_SCALE = 0.7
_SCALE_TOLERANCE = 1.4
# Larger readings cannot be in SI.
_MAX_SPEED_M_S, _MAX_CLIMB_M_S, _MAX_RATE_RAD_S = 400.0, 100.0, 15.0
_MIN_TURN_BANK_RAD, _MIN_TURN_INTERVALS = 0.15, 8
_MIN_CORRELATION = 0.6
# About 1 s, which averages out vibration and the steps of a GPS receiver.
_SMOOTHED_INTERVALS = 4


def _find_nearest(estimate: float | None, scales: Iterable[float], ratio: float) -> float | None:
    """Return the scale nearest to `estimate`, if they differ by less than the factor `ratio`."""
    if estimate is None or not 0 < estimate < math.inf:
        return None
    nearest = min(scales, key=lambda scale: abs(math.log(scale / estimate)))
    return nearest if 1 / ratio < nearest / estimate < ratio else None


def _count_jumps(angle: Array, size: float) -> int:
    return int((np.abs(np.diff(angle)) > size).sum())


def exceeds_radians(angles: Mapping[str, Array]) -> bool:
    """Return whether `angles` cannot be radians, in which pitch is small and no jump reaches 7."""
    jump_count = max((_count_jumps(angle, 7) for angle in angles.values()), default=0)
    return jump_count > 4 or compute_magnitude(angles.get("pitch", np.zeros(0)), 0.99) > 3.2


def infer_angle_scale(angles: Mapping[str, Array]) -> float:
    """Return the unit of Euler `angles`: radians, or degrees or their tenths or hundredths."""
    roll, pitch, yaw = (angles.get(name, np.zeros(0)) for name in ATTITUDE)
    # A heading may be unwrapped, so only its first value and its jumps are bounded.
    first_yaw = compute_magnitude(yaw[np.isfinite(yaw)][:5], 0.5)
    tilt = max(compute_magnitude(roll, 0.99), compute_magnitude(pitch, 0.99))
    for full_turn, scale in ((3600, DEGREE_RAD / 100), (360, DEGREE_RAD / 10)):
        steep_count = (np.abs(np.abs(pitch) - full_turn / 2) < 0.23 * full_turn).sum()
        is_beyond = max(tilt, first_yaw) > 1.03 * full_turn or steep_count > 0.02 * len(pitch)
        if is_beyond or _count_jumps(yaw, 2 * full_turn) > 1:
            return scale
    is_degrees = exceeds_radians(angles) or first_yaw > 7 or compute_magnitude(pitch, 0.5) > 1.2
    return DEGREE_RAD if is_degrees else 1.0


def has_radian_tilt(angles: Mapping[str, Array]) -> bool:
    """Return whether roll and pitch are radians beside a heading in degrees.

    An aircraft does not turn through 90° with less than 2° of bank and pitch.
    """
    heading = angles.get("yaw", np.zeros(0))
    heading = np.unwrap(heading[np.isfinite(heading)], period=360)
    tilts = [compute_magnitude(angles.get(name, np.zeros(0)), 0.99) for name in ATTITUDE[:2]]
    return bool(len(heading) and np.ptp(heading) > 90 and max(tilts) < 2)


def infer_quaternion_scale(cells: Mapping[str, Array]) -> float:
    norm = np.linalg.norm([cells[name] for name in QUATERNION if name in cells], axis=0)
    if QUATERNION[0] not in cells:
        return 1 / _INT16_MAX if compute_magnitude(norm) > 1.5 else 1.0
    usual_norm = compute_magnitude(norm[norm > 0], 0.5)
    return 1 / float(f"{usual_norm:.3g}") if usual_norm > 1.5 else 1.0


def infer_rate_scale(
    motion: SampledMotion, kinematics: Kinematics | None, is_blackbox: bool
) -> float:
    """Return the unit in which the gyros match the rotation of the attitude."""
    rate = max((compute_magnitude(motion.means[n]) for n in RATES if [n] in motion), default=0)
    turning = max(map(compute_magnitude, kinematics.rates)) if kinematics else 0.0
    if not turning:
        return DEGREE_RAD if is_blackbox or rate > _MAX_RATE_RAD_S else 1.0
    if rate <= 10 * turning:
        return 1.0
    fine_scales = DEGREE_RAD / 10, DEGREE_RAD / 100, _GYRO_COUNT_RAD_S if is_blackbox else 1e-3
    return _find_nearest(turning / rate, fine_scales, _SCALE_TOLERANCE) or DEGREE_RAD


def infer_force_scale(motion: SampledMotion, axes: Axes | None, is_blackbox: bool) -> float:
    """Return the unit in which the accelerometers carry the aircraft's weight."""
    force = motion.stack_means(FORCE)
    if axes and axes.force:
        estimate = axes.kinematics.compute_force_scale(axes.force.apply(force))
    else:
        # Manoeuvres mostly raise the load, so a low quantile is nearest to level flight.
        usual_force = compute_magnitude(np.linalg.norm(force, axis=0), 0.35)
        is_vertical = compute_magnitude(force[2], 0.5) > 0.8 * usual_force > 0
        estimate = G_M_S2 / usual_force if is_vertical else None
    counts_per_g = [2**bits for bits in range(7, 15) if is_blackbox or bits != 10]
    scales = [1.0, G_M_S2, FOOT_M, *(G_M_S2 / count for count in counts_per_g)]
    if not is_blackbox:
        scales.append(G_M_S2 / 1000)
    return _find_nearest(estimate, scales, math.sqrt(2)) or 1.0


def _compute_median_ratio(numerator: Array, denominator: Array) -> float | None:
    """Return the usual ratio of two signals, or None if it varies widely."""
    is_defined = denominator != 0
    if is_defined.sum() < _MIN_TURN_INTERVALS:
        return None
    ratios = numerator[is_defined] / denominator[is_defined]
    low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return float(median) if high - low < 0.6 * median else None


def _estimate_from_turns(speed: Array, kinematics: Kinematics) -> float | None:
    """In a coordinated turn, yaw rate times speed balances the sideways part of gravity."""
    bank, yaw_rate = kinematics.compute_turns()
    is_turning = np.abs(bank) > _MIN_TURN_BANK_RAD
    centripetal = yaw_rate * smooth_signal(speed, TURN_INTERVALS)
    return _compute_median_ratio(G_M_S2 * bank[is_turning], centripetal[is_turning])


def _estimate_from_acceleration(motion: SampledMotion, axes: Axes, velocity: Array) -> float | None:
    if not axes.force:
        return None
    force = axes.force.apply(motion.stack_means(FORCE))
    acceleration = axes.kinematics.compute_acceleration(force)
    change = (velocity[:, 2] - velocity[:, 0]) / motion.duration_s
    if acceleration is None:
        return None
    acceleration, change = (
        smooth_signal(series, _SMOOTHED_INTERVALS) for series in (acceleration, change)
    )
    if compute_correlation(acceleration, change) < _MIN_CORRELATION:
        return None
    # Noise in the differenced velocity does not bias this regression.
    return float(np.square(acceleration).sum() / (acceleration * change).sum())


def _select_speed_scale(estimate: float | None, speed: Array) -> float | None:
    if estimate is not None and estimate > _MAX_NON_SI_SPEED_SCALE:
        return 1.0
    fallback = 0.01 if compute_magnitude(speed, 0.5) > _MAX_SPEED_M_S else None
    return _find_nearest(estimate, _SPEED_SCALES, _SCALE_TOLERANCE) or fallback


def infer_velocity_scale(motion: SampledMotion, axes: Axes, velocity: Array) -> float:
    """Return the unit of `(3, 3, K)` samples of world `velocity`."""
    speed = np.linalg.norm(velocity[:, 1], axis=0)
    estimate = _estimate_from_acceleration(motion, axes, velocity)
    estimate = estimate or _estimate_from_turns(speed, axes.kinematics)
    return _select_speed_scale(estimate, speed) or 1.0


def infer_speed_scales(
    motion: SampledMotion, axes: Axes, velocity_m_s: Array | None
) -> dict[str, float]:
    """Return the units of `airspeed` and `gps_speed`, where the motion settles them."""
    scales = {}
    for variable in ("gps_speed", "airspeed"):
        if [variable] not in motion:
            continue
        speed = motion.means[variable]
        estimate = _estimate_from_turns(speed, axes.kinematics)
        # Wind separates airspeed from ground speed, so only the latter is compared with velocity.
        if velocity_m_s is not None and variable == "gps_speed":
            estimate = _compute_median_ratio(np.hypot(*velocity_m_s[:2]), speed) or estimate
        # A constant reading is a failed sensor, whatever its size.
        if np.ptp(speed) > 0 and (scale := _select_speed_scale(estimate, speed)):
            scales[variable] = scale
    return scales


def infer_climb_scale(climb: Array, expected_m_s: Array | None) -> float:
    """Return the signed unit in which `climb` follows the climb rate of the other columns."""
    fallback = FOOT_M / 60 if compute_magnitude(climb) > _MAX_CLIMB_M_S else 1.0
    if expected_m_s is None:
        return fallback
    climb, expected_m_s = climb - climb.mean(), expected_m_s - expected_m_s.mean()
    correlation = compute_correlation(climb, expected_m_s)
    if abs(correlation) < _MIN_CORRELATION:
        return fallback
    estimate = float(expected_m_s.std() / climb.std())
    return math.copysign(
        _find_nearest(estimate, _CLIMB_SCALES, _SCALE_TOLERANCE) or fallback, correlation
    )
