"""A table's motion over short intervals, from which its units and axes are inferred."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.variables import GROUND, VELOCITY

# Long enough to average out vibration and sensor delays, short enough to resolve manoeuvres.
_INTERVAL_S = 0.25
_MAX_INTERVAL_COUNT = 2000
# Enough rows to span a burst of messages.
_PERIOD_ROW_COUNT = 30
# Below this fraction of its usual top speed, an aircraft is probably on the ground.
_MIN_SPEED_FRACTION = 0.4
_CLIP_FACTOR = 5.0


def compute_magnitude(values: Array, quantile: float = 0.9) -> float:
    """Return a quantile of the finite absolute values, which a few outliers do not change."""
    magnitudes = np.abs(values[np.isfinite(values)])
    return float(np.quantile(magnitudes, quantile, method="lower")) if len(magnitudes) else 0.0


def _clip_outliers(values: Array) -> Array:
    limit = _CLIP_FACTOR * np.abs(values).mean(-1, keepdims=True)
    return np.clip(values, -limit, limit)


def smooth_signal(values: Array, count: int) -> Array:
    """Return the means of each `count` consecutive `values`, along the last axis."""
    count = min(count, values.shape[-1])
    return np.asarray(sliding_window_view(values, count, axis=-1).mean(-1))


def compute_mismatch(first: Array, second: Array, noise: float) -> float:
    """Return 0 for equal signals and 1 for opposite ones, summed over any leading axis.

    Signals that are small against `noise` match either way.
    """
    first, second = _clip_outliers(first), _clip_outliers(second)
    total = np.abs(first).mean(-1) + np.abs(second).mean(-1) + noise
    return float((np.abs(first - second).mean(-1) / total).sum())


def compute_correlation(first: Array, second: Array) -> float:
    """Return the uncentred correlation of two signals, or 0 if one of them is zero."""
    first, second = _clip_outliers(first), _clip_outliers(second)
    norm = np.linalg.norm(first) * np.linalg.norm(second)
    return float((first * second).sum() / norm) if norm > 0 else 0.0


def _fill_gaps(cells: Array) -> Array:
    is_valid = np.isfinite(cells)
    latest = np.maximum.accumulate(np.where(is_valid, np.arange(len(cells)), is_valid.argmax()))
    return np.asarray(cells[latest])


@dataclass
class SampledMotion:
    """Each variable's cells over K intervals of flight."""

    duration_s: Array  # (K,)
    samples: dict[str, Array]  # (3, K) at the start, middle and end
    means: dict[str, Array]  # (K,)

    def __contains__(self, variables: Sequence[str]) -> bool:
        return set(variables) <= set(self.means)

    def stack_means(self, variables: Sequence[str]) -> Array:
        return np.stack([self.means[variable] for variable in variables])

    def stack_samples(self, variables: Sequence[str]) -> Array:
        """Return `(len(variables), 3, K)` samples."""
        return np.stack([self.samples[variable] for variable in variables])


def _estimate_row_period_s(time_s: Array) -> float:
    """Return the usual time per row. Rows come in bursts if each holds one message of several."""
    row_count = int(np.clip(len(time_s) // 8, 1, _PERIOD_ROW_COUNT))
    spans_s = time_s[row_count:] - time_s[:-row_count]
    spans_s = spans_s[spans_s > 0]
    return float(np.median(spans_s)) / row_count if len(spans_s) else _INTERVAL_S


def sample_motion(time_s: Array, cells: Mapping[str, Array]) -> SampledMotion:
    """Return the motion in `cells`, without empty columns, gaps in time and slow intervals."""
    period_s = _estimate_row_period_s(time_s)
    row_count = int(np.clip(_INTERVAL_S / period_s, 1, max(1, len(time_s) // 8)))
    stride = max(row_count, len(time_s) // _MAX_INTERVAL_COUNT)
    start = np.arange(0, len(time_s) - row_count, stride)
    rows = start + np.array([[0], [row_count // 2], [row_count]])
    duration_s = time_s[rows[2]] - time_s[rows[0]]
    is_used = (duration_s > 0.3 * row_count * period_s) & (duration_s < 3 * row_count * period_s)
    samples, means = {}, {}
    for variable, column in cells.items():
        if np.isfinite(column).any():
            filled = _fill_gaps(column)
            sums = np.concatenate([[0], np.cumsum(filled[1:] + filled[:-1]) / 2])
            samples[variable] = filled[rows]
            means[variable] = (sums[rows[2]] - sums[rows[0]]) / row_count
    for names in (GROUND, VELOCITY, ["gps_speed"], ["airspeed"]):
        if set(names) <= set(means):
            speed = np.linalg.norm([means[name] for name in names], axis=0)
            is_fast = speed >= _MIN_SPEED_FRACTION * compute_magnitude(speed, 0.95)
            is_used &= is_fast | ~(is_used & is_fast).any()
            break
    if not is_used.any():
        return SampledMotion(duration_s[is_used], {}, {})
    return SampledMotion(
        duration_s[is_used],
        {variable: values[:, is_used] for variable, values in samples.items()},
        {variable: values[is_used] for variable, values in means.items()},
    )
