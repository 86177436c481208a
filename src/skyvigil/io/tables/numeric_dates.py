"""Dates that a column holds as numbers: YYYYMMDD, day counts and Unix times."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from skyvigil.io.timestamps import DAY_S, MINUTE_S

# Day counts: (lowest value, highest value, value at 1970-01-01). Spreadsheet serials cover 1954
# to 2036, and modified Julian dates 1995 to 2077, so that the two ranges do not overlap.
_SPREADSHEET_SERIAL = (2e4, 5e4, 25569.0)
_MODIFIED_JULIAN_DATE = (5e4, 8e4, 40587.0)
_JULIAN_DATE = (2.42e6, 2.48e6, 2440587.5)
# Unix times from 1973 to 2100; a factor of 1,000 apart for each finer unit.
_UNIX_RANGE_S = (1e8, 4.2e9)
# YYYYMMDD, optionally followed by hh, hhmm or hhmmss.
_COMPACT_DATE_LENGTHS = (8, 10, 12, 14)
# Under 4% of a counter's values are valid as YYYYMMDD; in a date column, only a few are not.
_MIN_VALID_DATE_FRACTION = 0.9
# Steps that would be unusual sample rates if the unit were the second, such as 24 Hz for an hour.
# Longer steps are absent, since 4, 8 and 12 Hz are usual.
_COMMON_STEPS_S = MINUTE_S * np.array([1, 2, 3, 5, 10, 15, 20, 30, 60])
# If the unit were the second, a shorter step would be a sample rate above 50 kHz.
_MAX_IRREGULAR_STEP_S = 1.7
_STEP_TOLERANCE_S = 0.02
_DAY_NAME = re.compile(r"(?i)(?<![a-z])(date|m?jd)")
_OTHER_UNIT_NAME = re.compile(
    r"(?i)(?<![a-z])([mun]?s|[mun]?secs?|(milli|micro)?seconds?|min(ute)?s?|h|hrs?|hours?|"
    r"cycles?|sod|tow|uptime|elapsed)(?![a-z])"
)


def _convert_compact_dates(numbers: pl.Series, values: NDArray[np.float64]) -> pl.Series | None:
    """Unix seconds from YYYYMMDD[hh[mm[ss]]], null where a value is invalid."""
    median_digits = f"{np.quantile(values, 0.5, method='lower'):.0f}"
    length = len(median_digits)
    if length not in _COMPACT_DATE_LENGTHS or median_digits[:2] not in ("19", "20"):
        return None
    if (values % 1).any():
        return None
    texts = numbers.cast(pl.Int64, strict=False).cast(pl.String)
    # Fill values such as 0 or 99999999 become null here, and do not count as invalid dates.
    digits = texts.str.extract(rf"^((?:19|20)\d{{{length - 2}}})$").str.pad_end(14, "0")
    dates = digits.str.to_datetime("%Y%m%d%H%M%S", time_unit="us", strict=False)
    is_date_column = dates.count() >= _MIN_VALID_DATE_FRACTION * digits.count()
    return dates.to_physical() / 1e6 if is_date_column else None


def _has_day_steps(values: NDArray[np.float64]) -> bool:
    """Whether the sample interval is plausible in days and implausible in seconds."""
    steps_s = DAY_S * np.diff(np.unique(values))
    if not len(steps_s):
        return False
    # The mean of the steps near the median cancels the rounding of the values.
    median_s = np.quantile(steps_s, 0.5, method="lower")
    step_s = steps_s[np.abs(steps_s - median_s) < median_s / 2].mean()
    if step_s < MINUTE_S - 1:
        return bool(
            step_s < _MAX_IRREGULAR_STEP_S or abs(step_s - round(step_s)) < _STEP_TOLERANCE_S
        )
    return bool((np.abs(step_s - _COMMON_STEPS_S) < 1).any())


def _convert_day_counts(
    name: str, numbers: pl.Series, values: NDArray[np.float64], is_date: bool
) -> pl.Series | None:
    """Unix seconds from spreadsheet serials or Julian dates. Without `is_date`, steps decide."""
    if re.search(r"(?i)(?<![a-z])mjd", name):
        day_counts = [(0.0, *_MODIFIED_JULIAN_DATE[1:])]
    else:
        day_counts = [_SPREADSHEET_SERIAL, _MODIFIED_JULIAN_DATE, _JULIAN_DATE]
    for low, high, unix_epoch in day_counts:
        if low < values.min() and values.max() < high and (is_date or _has_day_steps(values)):
            # float64 days resolve 0.6 microseconds; rounding restores whole milliseconds.
            seconds = (numbers - unix_epoch) * DAY_S
            is_whole_ms = (seconds - seconds.round(3)).abs().lt(5e-5).all()
            return seconds.round(3) if is_whole_ms else seconds
    return None


def convert_numeric_dates(name: str, numbers: pl.Series, expect_dates: bool) -> pl.Series | None:
    """Unix seconds from the float64 column `name`, or None if its numbers are not dates.

    Unix times are recognised only with `expect_dates`.
    """
    values = numbers.filter(numbers.is_finite()).to_numpy()
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    is_date = expect_dates or bool(_DAY_NAME.search(words))
    if not len(values) or (not is_date and _OTHER_UNIT_NAME.search(words)):
        return None
    dates = _convert_compact_dates(numbers, values)
    if dates is None:
        dates = _convert_day_counts(name, numbers, values, is_date)
    for units_per_second in (1.0, 1e3, 1e6, 1e9) if expect_dates and dates is None else ():
        low, high = (bound_s * units_per_second for bound_s in _UNIX_RANGE_S)
        if low < values.min() and values.max() < high:
            return numbers / units_per_second
    return dates
