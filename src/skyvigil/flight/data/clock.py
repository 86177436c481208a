"""Causal resampling of streams with different rates to one uniform clock."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

from skyvigil.flight.data.filters import compute_median_of_five
from skyvigil.flight.data.logs.streams import Array, Stream
from skyvigil.flight.model.attitude import (
    compute_gibbs_vector,
    convert_euler_to_quaternion,
    convert_quaternion_to_euler,
    rotate_quaternion,
)
from skyvigil.flight.variables import FORCE, RATES

MAX_GAP_S = 0.3
_TIME_TOLERANCE_S = 1e-6
_MAX_MAGNITUDE = 1e9
_SUM_ROUNDING_ERROR = 1e-7
# A larger backward step in time is a reboot.
_MIN_CLOCK_RESET_S = 1
# Ticks follow the sample times if a tick is a multiple of the period to within this fraction.
_PERIOD_TOLERANCE_FRACTION = 0.02


def remove_invalid_samples(stream: Stream, limits: ArrayLike = _MAX_MAGNITUDE) -> Stream:
    """Remove the samples with a missing value, a magnitude beyond `limits` or an outlying time."""
    is_valid = np.isfinite(stream.time_s)
    with np.errstate(invalid="ignore"):
        is_in_range = np.abs(stream.values) < np.minimum(limits, _MAX_MAGNITUDE)
    # Most streams are undamaged, and a reduction by row is slow.
    stream = stream.select_rows(is_valid if is_in_range.all() else is_valid & is_in_range.all(1))
    if len(stream.time_s) < 3:
        return stream
    median_time_s = compute_median_of_five(stream.time_s)
    return stream.select_rows(
        np.abs(stream.time_s - median_time_s) < 1 + 3 * compute_period_s(stream)
    )


def compute_period_s(stream: Stream) -> float:
    intervals_s = np.diff(stream.time_s)
    return float(np.median(intervals_s[intervals_s > 0])) if (intervals_s > 0).any() else 0.0


def split_at_clock_resets(master: Stream) -> list[tuple[float, float]]:
    """Return the ranges of file positions between the clock resets of `master`."""
    restarts = master.file_position[1:][np.diff(master.time_s) < -_MIN_CLOCK_RESET_S].tolist()
    return list(zip([-np.inf, *restarts], [*restarts, np.inf], strict=True))


def select_boot_samples(stream: Stream, boot: tuple[float, float]) -> Stream:
    """Return the samples of one `boot`, sorted by time and without duplicate times."""
    stream = stream.select_rows(slice(*np.searchsorted(stream.file_position, boot)))
    steps_s = np.diff(stream.time_s)
    if (steps_s > 0).all():
        return stream
    # The next boot's first samples can precede its first attitude in the file.
    restart = np.flatnonzero(steps_s < -_MIN_CLOCK_RESET_S)
    if len(restart) and boot[1] < np.inf:
        stream = stream.select_rows(slice(restart[-1] + 1))
    order = np.unique(stream.time_s, return_index=True)[1]
    return Stream(
        stream.names, stream.time_s[order], stream.values[order], stream.file_position[order]
    )


def generate_tick_times(master: Stream, tick_s: float) -> Iterator[Array]:
    """Yield the tick times of each segment of `master` that has no long gap."""
    period = compute_period_s(master)
    breaks = np.flatnonzero(np.diff(master.time_s) > 1.05 * period + MAX_GAP_S) + 1
    samples_per_tick = round(tick_s / period) if period else 0
    for time_s in np.split(master.time_s, breaks) if period else ():
        if abs(samples_per_tick * period - tick_s) > _PERIOD_TOLERANCE_FRACTION * tick_s:
            yield time_s[0] + tick_s * np.arange(
                (time_s[-1] - time_s[0] + _TIME_TOLERANCE_S) // tick_s + 1
            )
            continue
        # Where samples come at the clock's rate, ticks follow their jitter, so that none is stale.
        sample_number = np.concatenate(
            [[0], np.rint(np.diff(time_s) * samples_per_tick / tick_s).cumsum()]
        )
        ticks = np.arange(0, sample_number[-1] + 1, samples_per_tick)
        latest = np.searchsorted(sample_number, ticks, "right") - 1
        yield time_s[latest] + (ticks - sample_number[latest]) * tick_s / samples_per_tick


def resample_stream(
    stream: Stream, time_s: Array, tick_s: float, smooth: bool
) -> tuple[Array, Array]:
    """Return the `(T, k)` latest values, with NaN for stale ones, and their `(T,)` ages.

    With `smooth`, a fast gyro or accelerometer is averaged over the preceding tick.
    """
    if not len(stream.time_s):
        return np.full((len(time_s), len(stream.names)), np.nan), np.full(len(time_s), np.inf)
    stop = np.searchsorted(stream.time_s, time_s + _TIME_TOLERANCE_S, "right")
    values, age_s = stream.values[stop - 1], time_s - stream.time_s[stop - 1]
    if smooth and set(stream.names) <= {*RATES, *FORCE}:
        start = np.minimum(np.searchsorted(stream.time_s, time_s - 0.95 * tick_s), stop - 1)
        sums = np.concatenate([0 * stream.values[:1], stream.values.cumsum(0)])
        means = (sums[stop] - sums[start]) / (stop - start)[:, None]
        # The sums' rounding errors must not make a frozen sensor seem to change.
        values = np.where(np.abs(means - values) < _SUM_ROUNDING_ERROR, values, means)
    is_fresh = (stop > 0) & (age_s < compute_period_s(stream) + MAX_GAP_S)
    return np.where(is_fresh[:, None], values, np.nan), age_s


def resample_attitude(master: Stream, time_s: Array, tick_s: float) -> tuple[Array, Array]:
    """Resample Euler angles, extrapolating at the latest rotation rate. Also return the ages."""
    angles, age_s = resample_stream(master, time_s, tick_s, False)
    stale = np.flatnonzero(age_s > 1e-3)
    latest = np.searchsorted(master.time_s, time_s[stale] + _TIME_TOLERANCE_S, "right") - 1
    previous = np.maximum(latest - 1, 0)
    quaternions = [
        convert_euler_to_quaternion(torch.from_numpy(master.values[rows].T))
        for rows in (previous, latest)
    ]
    interval_s = np.maximum(
        master.time_s[latest] - master.time_s[previous], compute_period_s(master) / 2
    )
    gibbs_vector = compute_gibbs_vector(*quaternions) * torch.from_numpy(age_s[stale] / interval_s)
    angles[stale] = (
        convert_quaternion_to_euler(rotate_quaternion(quaternions[1], gibbs_vector)).numpy().T
    )
    return angles, age_s
