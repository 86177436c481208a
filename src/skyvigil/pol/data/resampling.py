"""Outlier rejection and SGP4 propagation of one object's element sets to the two-hour grid."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from sgp4.api import WGS72, Satrec

from skyvigil.io.timestamps import DAY_S
from skyvigil.pol.model.orbit import compute_sidereal_deg
from skyvigil.pol.nodes import REACH_DAYS, STEP_S

Array = NDArray[np.float64]
TURNS_PER_DAY = 1.00273791
_UNIX_JD = 2440587.5
_SGP4_EPOCH_S = -7306 * DAY_S
# Each set is compared with this many sets on either side.
_NEIGHBOUR_COUNT = 12
# A longer gap between epochs starts a new segment.
_SEGMENT_GAP_DAYS = 60
# A drift rate that differs from both neighbours by more than this, with one sign, is a spike.
_SPIKE_DEG_PER_DAY = 0.2


def _compute_sidereal_deg(time_s: Array) -> Array:
    return compute_sidereal_deg(torch.from_numpy(time_s)).numpy()


def _compute_track(sets: Array) -> Array:
    """`(3, K)` epochs (days), mean longitudes (deg) and drift rates (deg/day) of `(K, 7)` sets."""
    longitude_deg = sets[:, 2] + sets[:, 4] + sets[:, 5] - _compute_sidereal_deg(sets[:, 0])
    return np.stack([sets[:, 0] / DAY_S, longitude_deg, 360 * (sets[:, 6] - TURNS_PER_DAY)])


def _compute_track_mismatch(track: Array, other_track: Array) -> Array:
    """The longitude residual of each pair of sets, over the most that one burn can explain."""
    interval_days, change_deg, drift_change = other_track - track
    residual_deg = change_deg - (track[2] + other_track[2]) / 2 * interval_days
    residual_deg -= 360 * np.rint(residual_deg / 360)
    span_days = np.abs(interval_days)
    tolerance_deg = 0.15 + (np.abs(drift_change) / 2 + 0.02 + 5e-4 * span_days) * span_days
    return np.asarray(np.abs(residual_deg) / tolerance_deg)


def compute_longitude_mismatch(sets: Array, other_sets: Array) -> Array:
    """For each pair of `(K, 7)` sets, a ratio that is over 1 if no single burn can join them."""
    return _compute_track_mismatch(_compute_track(sets), _compute_track(other_sets))


def _detect_mismatches(track: Array, lag: int) -> NDArray[np.bool_]:
    """For each set and the one `lag` later, whether no single burn could join them."""
    return _compute_track_mismatch(track[:, :-lag], track[:, lag:]) > 1


def detect_outliers(sets: Array) -> NDArray[np.bool_]:
    """Return the `(K,)` outlier mask of `(K, 7)` time-ordered sets: epoch (s), then `ELEMENTS`.

    A real manoeuvre is consistent with the sets on at least one side of it.
    """
    track, count = _compute_track(sets), len(sets)
    mismatch_counts = np.zeros((2, count))
    for lag in range(1, min(count, _NEIGHBOUR_COUNT + 1)):
        is_mismatch = _detect_mismatches(track, lag)
        mismatch_counts[0, lag:] += is_mismatch
        mismatch_counts[1, :-lag] += is_mismatch
    # Near an end of the history, a side with under three sets cannot confirm a set.
    neighbour_counts = np.minimum(np.arange(count), _NEIGHBOUR_COUNT) * (np.arange(count) > 2)
    is_outlier = (
        (2 * mismatch_counts[0] >= neighbour_counts)
        & (2 * mismatch_counts[1] >= neighbour_counts[::-1])
        & mismatch_counts.any(0)
    )
    # Reject leading and trailing segments of up to three sets: they would only lengthen the grid.
    segment_ids = np.concatenate([[0], (np.diff(track[0]) > _SEGMENT_GAP_DAYS).cumsum()])
    long_segments = np.flatnonzero(np.bincount(segment_ids) > 3)
    if len(long_segments):
        is_outlier |= (segment_ids < long_segments[0]) | (segment_ids > long_segments[-1])
    # Reject a spike in drift rate if the sets before and after it are consistent.
    inliers = np.flatnonzero(~is_outlier)
    track = track[:, inliers]
    rise, fall = np.diff(track[2])[:-1], -np.diff(track[2])[1:]
    is_spike = (rise * fall > 0) & (np.minimum(np.abs(rise), np.abs(fall)) > _SPIKE_DEG_PER_DAY)
    is_outlier[inliers[1:-1]] = is_spike & ~_detect_mismatches(track, 2)
    return np.asarray(is_outlier)


def build_sgp4_record(epoch_s: float, elements: list[float], number: int = 0) -> Satrec:
    """Build the SGP4 record of `ELEMENTS`. Drag terms are zero: drag is negligible in GEO."""
    inclination, node, e, perigee, anomaly, turns_per_day = elements
    record, radian = Satrec(), math.pi / 180
    record.sgp4init(
        *(WGS72, "i", number, (epoch_s - _SGP4_EPOCH_S) / DAY_S, 0.0, 0.0, 0.0, e),
        *(perigee * radian, inclination * radian, anomaly * radian, turns_per_day * math.pi / 720),
        node * radian,
    )
    return record


def build_states(position_km: Array, velocity_km_s: Array, time_s: Array) -> Array:
    """Return `(T, 7)` states in metres, with east longitude, from SGP4's TEME vectors."""
    longitude_deg = np.degrees(
        np.arctan2(position_km[:, 1], position_km[:, 0])
    ) - _compute_sidereal_deg(time_s)
    longitude_deg -= 360 * np.rint(longitude_deg / 360)
    return np.column_stack([1e3 * position_km, 1e3 * velocity_km_s, longitude_deg])


def compute_grid_times_s(first_s: float, last_s: float) -> Array:
    """Return Unix times at even UTC hours, starting at the last one at or before `first_s`."""
    # A TLE rounds its epoch to a millisecond.
    return STEP_S * np.arange((first_s + 1) // STEP_S, (last_s + 1) // STEP_S + 1)


def resample_sets(sets: Array, time_s: Array) -> Array:
    """Return `(T, 7)` states from the nearest-epoch set; NaN beyond `REACH_DAYS` of any epoch."""
    epoch_s = sets[:, 0]
    midpoint_steps = np.searchsorted(time_s, (epoch_s[1:] + epoch_s[:-1]) / 2)
    first, stop = np.searchsorted(time_s, epoch_s + np.array([[-1], [1]]) * REACH_DAYS * DAY_S)
    first[1:], stop[:-1] = (
        np.maximum(first[1:], midpoint_steps),
        np.minimum(stop[:-1], midpoint_steps),
    )
    position, velocity = np.full((2, len(time_s), 3), np.nan)
    julian_day, fraction = np.full(len(time_s), _UNIX_JD), time_s / DAY_S
    for (epoch, *elements), start_step, stop_step in zip(
        sets.tolist(), first.tolist(), stop.tolist(), strict=True
    ):
        if start_step < stop_step:
            record = build_sgp4_record(epoch, elements)
            _, position[start_step:stop_step], velocity[start_step:stop_step] = record.sgp4_array(
                julian_day[start_step:stop_step], fraction[start_step:stop_step]
            )
    return build_states(position, velocity, time_s)
