"""Centred moving-window filters along the first axis.

`scipy.ndimage` has the same ones, but importing it would slow the start of every `predict`.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Values = TypeVar("Values", bound=NDArray[Any])


def compute_moving_maximum(values: Values, radius: int) -> Values:
    """Return the maximum of the `values` within `radius` of each one. NaN is ignored."""
    result, reach = values.copy(), 0
    while reach < radius:
        shift, previous = min(reach + 1, radius - reach), result.copy()
        np.fmax(result[shift:], previous[:-shift], out=result[shift:])
        np.fmax(result[:-shift], previous[shift:], out=result[:-shift])
        reach += shift
    return result


def dilate_mask(flags: NDArray[np.bool_], tick_count: int) -> NDArray[np.bool_]:
    """Extend each run of `flags` by `tick_count` on both sides."""
    return compute_moving_maximum(flags, tick_count)


def compute_moving_mean(values: NDArray[Any], width: int) -> NDArray[Any]:
    """Return the mean of `width` consecutive `values`, which are reflected at both ends."""
    padding = [(width // 2 + 1, (width - 1) // 2)] + [(0, 0)] * (values.ndim - 1)
    sums = np.pad(values, padding, "symmetric").cumsum(0)
    return np.asarray((sums[width:] - sums[:-width]) / width)


def compute_median_of_five(values: Values) -> Values:
    """Return the median of five consecutive `(N,)` `values`, which are mirrored at both ends."""
    padded = np.pad(values, 2, "reflect")
    lows, highs = np.minimum(padded[:-1], padded[1:]), np.maximum(padded[:-1], padded[1:])
    # These are the middle two of each value's four neighbours.
    first, second = np.maximum(lows[:-3], lows[3:]), np.minimum(highs[:-3], highs[3:])
    return values.clip(np.minimum(first, second), np.maximum(first, second))  # type: ignore[return-value]
