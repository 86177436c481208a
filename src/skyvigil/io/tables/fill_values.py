"""Detection of fill values: numbers such as -999 that a logger writes for a missing reading."""

import math
import numbers

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skyvigil.io.errors import UserError
from skyvigil.io.name_lists import parse_name_list

# netCDF's 9.97e36, CDF's -1e31 and the float32 limit are written with any number of digits.
HUGE_MAGNITUDE = 1e30
# Readings within this factor of HUGE_MAGNITUDE make a huge value a plausible reading too.
HUGE_RATIO = 1e6
# A sentinel that passed through float32 differs from its decimal spelling by up to 6e-8.
RELATIVE_TOLERANCE = 1e-7

_NINES = [10.0**digits - step for digits in range(3, 11) for step in (1, 0.1, 0.01, 0.001)]
# Conventional fill values that are implausible as a state code or a set point.
SENTINELS = tuple(
    sorted(
        {sign * value for value in _NINES for sign in (-1, 1)} - {999.0}
        | {-(2.0**bits) + step for bits in (15, 31, 63) for step in (0, 1)}
        | {2.0**bits - 1 for bits in (15, 16, 31, 32, 63, 64)}
        | {-999.25, -7777.0, -8888.0, -1e10, -1e20, 1e20}
    )
)
# Conventional too, but also plausible as a state code: fill values in continuous channels only.
WEAK_SENTINELS = (-1e4, -1000.0, -888.0, -777.0, -128.0, -127.0, -99.99, -99.9, -99.0, 999.0)

# A channel with fewer distinct values is a flag or a mode, whose rare state is information.
MIN_CONTINUOUS_VALUES = 12
# Any other value must be this large, repeat this often, and be this many times the largest reading.
_MIN_UNLISTED_MAGNITUDE = 500.0
_MIN_UNLISTED_REPEATS = 3
_MIN_UNLISTED_RATIO = 50.0
# The full scale of a 10, 12 or 14-bit converter is a saturated reading, which is a fault.
_CONVERTER_FULL_SCALES = (1023.0, 4095.0, 16383.0)
_MIN_SENTINEL_MAGNITUDE = min(map(abs, WEAK_SENTINELS))
_MAX_CANDIDATES = 8
_SAMPLE_SIZE = 4096


def _is_listed(value: float, sentinels: tuple[float, ...]) -> bool:
    return bool((abs(np.array(sentinels) - value) <= RELATIVE_TOLERANCE * abs(value)).any())


def _is_strong_sentinel(value: float) -> bool:
    return abs(value) >= HUGE_MAGNITUDE or _is_listed(value, SENTINELS)


def _is_sentinel(value: float) -> bool:
    return _is_strong_sentinel(value) or _is_listed(value, WEAK_SENTINELS)


def is_fill_text(text: str) -> bool:
    """Return whether a category or a label spells a negative or a huge conventional fill value."""
    try:
        value = float(text)
    except ValueError:
        return False
    return math.isfinite(value) and not 0 <= value < HUGE_MAGNITUDE and _is_strong_sentinel(value)


def is_continuous(readings: NDArray[np.float64]) -> bool:
    """Return whether the finite `readings` have more distinct values than a flag or a mode has."""
    sample = readings[:: 1 + len(readings) // _SAMPLE_SIZE]
    return len(np.unique(sample)) >= MIN_CONTINUOUS_VALUES


def match_sentinel(
    value: float, low: ArrayLike, high: ArrayLike, continuous: ArrayLike
) -> NDArray[np.bool_]:
    """Return for each channel whether `value` is a conventional fill value in it.

    Args:
        low, high: the range of each channel's readings.
        continuous: the result of `is_continuous` for each channel's readings.
    """
    low, high, continuous = np.asarray(low), np.asarray(high), np.asarray(continuous, bool)
    if abs(value) >= HUGE_MAGNITUDE:
        return np.asarray(np.maximum(-low, high) < HUGE_MAGNITUDE / HUGE_RATIO)
    is_strong = _is_strong_sentinel(value)
    distance, half_extent = np.maximum(low - value, value - high), high / 2 - low / 2
    # A few discrete values say little about the range, so the distance must be large in itself.
    is_distant = (distance > abs(value) / 2) | (continuous & (distance / 6 > half_extent))
    is_far = is_distant & (distance / 2 > half_extent)
    if is_strong:
        # A wide channel, such as an altitude from -20 to 10,000, can be wider than the distance.
        is_far = is_far | (continuous & (distance > half_extent * (0.1 if value < 0 else 1)))
        is_far = is_far | ((value < 0) & (low >= 0))
    return np.asarray(is_far & (is_strong | (continuous & _is_sentinel(value))))


def _find_unlisted_value(readings: NDArray[np.float64], extreme: float) -> list[float]:
    """Return `[extreme]` if it repeats exactly, far outside a continuous channel's other values."""
    if abs(extreme) < _MIN_UNLISTED_MAGNITUDE or extreme in _CONVERTER_FULL_SCALES:
        return []
    is_extreme = readings == extreme
    if not _MIN_UNLISTED_REPEATS <= np.count_nonzero(is_extreme) < len(readings) / 2:
        return []
    # The opposite extreme may be a second fill value, so it does not set the scale.
    others = readings[(readings > readings.min()) & (readings < readings.max())]
    is_fill = is_continuous(others) and abs(extreme) > _MIN_UNLISTED_RATIO * abs(others).max()
    return [extreme] if is_fill else []


def find_fill_values(values: NDArray[np.float64]) -> list[float]:
    """Return the fill values of one channel in ascending order, exactly as `values` holds them.

    A fill value is a conventional sentinel far outside the range of the other values, or another
    large number that repeats exactly and is far larger in magnitude than all of them. A channel
    that holds nothing but a sentinel has no readings. NaN and infinity are ignored.
    """
    is_finite = np.isfinite(values)
    readings = values if is_finite.all() else values[is_finite]
    candidates: list[float] = []
    while len(readings):
        low, high = float(readings.min()), float(readings.max())
        if max(-low, high) < _MIN_SENTINEL_MAGNITUDE:
            break
        extremes = [value for value in {low, high} if _is_sentinel(value)]
        if not extremes or len(candidates) >= _MAX_CANDIDATES:
            break
        candidates += extremes
        readings = readings[~np.isin(readings, extremes)]
    if not len(readings):
        return sorted(filter(_is_strong_sentinel, candidates))
    fill_values = _find_unlisted_value(readings, low) + _find_unlisted_value(readings, high)
    if candidates:
        readings = readings[~np.isin(readings, fill_values)]
        limits = float(readings.min()), float(readings.max()), is_continuous(readings)
        fill_values += [value for value in candidates if match_sentinel(value, *limits)]
    return sorted(fill_values)


def parse_missing_option(value: object) -> list[float] | None:
    """Parse `missing=`: None to detect fill values, or exactly the numbers that are fill values.

    `value` is None, a number, a list of numbers, or any of these as typed on the command line.
    An empty list turns detection off.
    """
    if value is None or (isinstance(value, str) and value.strip().lower() == "null"):
        return None
    try:
        entries = [str(value)] if isinstance(value, numbers.Real) else parse_name_list(value) or []
        fill_values = [float(entry.replace("\N{MINUS SIGN}", "-")) for entry in entries]
    except (TypeError, ValueError):
        fill_values = [math.nan]
    if not all(map(math.isfinite, fill_values)):
        raise UserError(
            f"missing={value} must be a finite number, a list such as [-999,65535], [] for no "
            "fill values, or null to detect them."
        )
    return sorted(set(fill_values))
