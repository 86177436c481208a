"""A table column of times as float64 values, with their kind."""

import re
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

import dateutil.tz
import numpy as np
import polars as pl
from numpy.typing import NDArray

from skyvigil.io.errors import UserError
from skyvigil.io.tables.column_parsing import escape_pattern_name, parse_number_text
from skyvigil.io.tables.numeric_dates import convert_numeric_dates
from skyvigil.io.timestamps import (
    DAY_S,
    HOUR_S,
    MINUTE_S,
    NUMERIC_DATE,
    TimestampError,
    parse_timestamp,
)

TimeKind = Literal["date", "elapsed", "number"]
FloatArray = NDArray[np.float64]

_YEAR_S = 365 * DAY_S
# Enough cells to tell a column of numbers from a column of timestamps.
_SAMPLE_ROW_COUNT = 20
# A cyclic clock that goes back by more than this fraction of its period has wrapped.
_WRAP_PERIOD_FRACTION = 0.75
# A step of more than this multiple of the median step is a gap.
_MAX_REGULAR_INTERVAL_RATIO = 3
# A column is in time order if at least this fraction of its steps have one sign.
_ORDERED_STEP_FRACTION = 0.9
# One zone for each rule by which daylight saving time ends.
_DAYLIGHT_SAVING_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "America/New_York", "America/Santiago"),
    *("America/Mexico_City", "America/Sao_Paulo", "Australia/Sydney", "Pacific/Auckland"),
    *("Asia/Jerusalem", "Africa/Cairo"),
)
_ZONE_SUFFIX = r"(?i):\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?(?:[-+]\d|z|\(?[a-z]{3})"
_HOUR_COUNT = r"^\s*(?:[A-Z]*\+)?\d+:\d\d(?::[\d.,]+)?\s*$"
# Minutes cannot be split from a negative time, a date with colons, or an offset's only colon.
_INDIVISIBLE = r"(?i)^(?:T|MET ?)?[-\u2212]|^\d{4}:\d\d:\d\d[ T]\d|^[^:]*[-+]\d\d?:\d\d[^:]*$"
_MINUTE_FIELDS = r"^(.*?\d):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?($|[^:.,\d].*$)"


class TimeColumn(NamedTuple):
    """Parsed times. `kind` gives their unit."""

    values: pl.Series
    kind: TimeKind  # date: Unix seconds in UTC; elapsed: seconds; number: as given


def _infer_day_first(column: pl.Series, texts: list[str], expect_dates: bool) -> bool | None:
    """The field order of dates such as 03/04/2026, from all the dates of the column."""
    dates = list({m[0]: m for text in texts if (m := NUMERIC_DATE.search(text))}.values())
    day_first = any(int(m[1]) > 12 or m[2] == "." for m in dates)
    month_first = any(int(m[3]) > 12 for m in dates)
    # In 26-03-13, 26-03-14 the year may come first: the last number changes as days do.
    short_dates = [m for m in dates if len(m[4]) == 2]
    if len({m[4] for m in short_dates}) > len({m[1] for m in short_dates}):
        raise UserError(
            f"Column '{column.name}': in dates such as {short_dates[0][0]}, day and year cannot be "
            "told apart. Write the year in full, like 2026-03-09."
        )
    if day_first and month_first:
        raise UserError(
            f"Column '{column.name}' mixes dates that start with the day and with the month, so "
            "day and month cannot be told apart. Write the year first, like 2026-03-09."
        )
    # Within one day the field order changes neither the order of the rows nor their intervals.
    is_irrelevant = len(dates) == 1 and not expect_dates
    return day_first if day_first or month_first or is_irrelevant else None


def _parse_distinct(texts: pl.Series, day_first: bool | None) -> pl.DataFrame:
    """`seconds`, `has_date` and `error` for each row, from one parser call per distinct text."""
    rows: list[tuple[str, float | None, bool | None, str | None]] = []
    for text in texts.drop_nulls().unique():
        try:
            date_s, clock_s = parse_timestamp(text, day_first)
            rows.append((text, (date_s or 0.0) + (clock_s or 0.0), date_s is not None, None))
        except TimestampError as error:
            rows.append((text, None, None, str(error)))
    schema = {"text": pl.String, "seconds": pl.Float64, "has_date": pl.Boolean, "error": pl.String}
    parsed = pl.DataFrame(rows, schema, orient="row")
    return texts.to_frame("text").join(parsed, "text", "left", maintain_order="left")


def _parse_texts(column: pl.Series, expect_dates: bool) -> pl.DataFrame:
    """As `_parse_distinct`, with one parser call per distinct hour and not per row."""
    texts = column.str.strip_chars()
    if texts.str.contains(r"\bCDT\b").any():
        # Beside CDT, the otherwise ambiguous CST is North America's.
        texts = texts.str.replace(r"\bCST\b", "-0600")
    divisible_texts = texts.set(texts.str.contains(_INDIVISIBLE).fill_null(False), None)
    fields = divisible_texts.str.extract_groups(_MINUTE_FIELDS).struct.unnest()
    hours = (fields["1"] + ":00" + fields["4"]).zip_with(
        fields["3"].is_null(), fields["1"] + ":00:00" + fields["4"]
    )
    hours = hours.fill_null(texts)
    day_first = _infer_day_first(column, hours.drop_nulls().unique().to_list(), expect_dates)
    minutes, seconds = (fields[group].cast(pl.Float64, strict=False) for group in "23")
    return _parse_distinct(hours, day_first).with_columns(
        pl.col("seconds") + (MINUTE_S * minutes + seconds.fill_null(0)).fill_null(0)
    )


def _parse_iso_column(column: pl.Series) -> pl.Series | None:
    """polars reads uniform ISO 8601, which most programs write, many times faster."""
    layout = re.fullmatch(r"\d{4}-\d\d-\d\d([T ])[\d:]{8}(\.\d+)?(Z|[-+].{5})?", column[0] or "")
    if not layout:
        return None
    pattern = "%+" if layout[3] else f"%Y-%m-%d{layout[1]}%H:%M:%S%.f"
    parsed = column.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    # polars would read a two-digit year as one of the first century.
    if parsed.null_count() or parsed.dt.year().lt(1000).any():
        return None
    return parsed.to_physical() / 1e6


def _get_step_direction(steps: FloatArray) -> int:
    """1 for a column in ascending time order, -1 for descending, and 0 for neither."""
    forward_count, backward_count = int((steps > 0).sum()), int((steps < 0).sum())
    # One reversal in a short column must not hide its order.
    max_reversal_count = max(1, (1 - _ORDERED_STEP_FRACTION) * (forward_count + backward_count))
    is_ordered = min(forward_count, backward_count) <= max_reversal_count
    return int(np.sign(forward_count - backward_count)) if is_ordered else 0


def _infer_clock_period_s(texts: pl.Series, values: FloatArray) -> float | None:
    """The period of minutes in an hour, a time of day, or a day of the year; None for no period."""
    lowest_s, highest_s = float(values.min()), float(values.max())
    if highest_s < HOUR_S and texts.str.contains(r"^\s*\d+:\d\d[.,]\d").any():
        return HOUR_S
    # A zone's offset can move a time of day past 24:00.
    if highest_s <= DAY_S or (highest_s < 2 * DAY_S and texts.str.contains(_ZONE_SUFFIX).any()):
        return DAY_S
    is_in_year = lowest_s >= DAY_S and highest_s < _YEAR_S + 2 * DAY_S
    if is_in_year and not texts.str.contains(_HOUR_COUNT).any():
        return _YEAR_S + DAY_S * (highest_s >= _YEAR_S + DAY_S)
    return None


def _count_wraps(values: FloatArray, period_s: float) -> NDArray[np.int64]:
    """For each value, the number of periods to add to it."""
    steps_s = np.diff(values, prepend=values[0])
    is_jump = np.abs(steps_s) > _WRAP_PERIOD_FRACTION * period_s
    wraps = -np.sign(steps_s).astype(np.int64) * is_jump
    ordinary_steps_s = steps_s[~is_jump & (steps_s != 0)]
    if not len(ordinary_steps_s):
        wraps = wraps.clip(min=0)
    elif direction := _get_step_direction(ordinary_steps_s):
        # A return to the first value after an irregular interval starts another history.
        interval_s = np.median(np.abs(ordinary_steps_s))
        is_irregular = period_s - np.abs(steps_s) > _MAX_REGULAR_INTERVAL_RATIO * interval_s
        is_restart = is_irregular & (np.abs(values - values[0]) < interval_s)
        is_wrap = (wraps == direction) & ~is_restart
        # A row that is slightly out of order undoes the wrap just before it.
        wraps *= is_wrap | (np.roll(is_wrap, 1) & ~is_irregular)
    elif np.abs(ordinary_steps_s).max() > (1 - _WRAP_PERIOD_FRACTION) * period_s:
        # Unordered rows that cover much of the period jump without wrapping.
        wraps *= 0
    counts = np.cumsum(wraps)
    return np.asarray(counts - counts.min())


def _unwrap_clock(texts: pl.Series, seconds: pl.Series) -> pl.Series:
    """Continue minutes past the hour, a time of day past midnight, or a day past New Year."""
    values = seconds.to_numpy(writable=True)
    is_valid = np.isfinite(values)
    if is_valid.any() and (period_s := _infer_clock_period_s(texts, values[is_valid])):
        values[is_valid] += period_s * _count_wraps(values[is_valid], period_s)
    return pl.Series(values)


def _check_repeated_hour(column: pl.Series, values: FloatArray) -> None:
    """Refuse local times that repeat an hour at the end of daylight saving time."""
    direction = _get_step_direction(np.diff(values))
    steps_s = direction * np.diff(values)
    if not direction or not (steps_s < 0).any():
        return
    # The clock goes back one hour, less the time that passed between the two rows.
    min_reversal_s = max(min(HOUR_S / 2, HOUR_S - 2 * np.median(steps_s[steps_s > 0])), MINUTE_S)
    is_same_hour = np.diff(values // HOUR_S) == 0
    reversals = np.flatnonzero(is_same_hour & (steps_s <= -min_reversal_s))
    for index in reversals[np.unique(values[reversals] // HOUR_S, return_index=True)[1]].tolist():
        local_time = datetime(1970, 1, 1) + timedelta(seconds=values[index])
        text = str(column[index + 1])
        if not re.search(_ZONE_SUFFIX, text) and any(
            dateutil.tz.datetime_ambiguous(local_time, dateutil.tz.gettz(zone) or dateutil.tz.UTC)
            for zone in _DAYLIGHT_SAVING_ZONES
        ):
            raise UserError(
                f"Column '{column.name}', row {index + 2}: '{text}' repeats an hour at the clock "
                "change that ends daylight saving time. Write the times in UTC, or with their "
                "offset or zone, such as +02:00 or CEST."
            )


def _convert_numbers(name: str, numbers: pl.Series, expect_dates: bool) -> TimeColumn:
    dates = convert_numeric_dates(name, numbers, expect_dates)
    return TimeColumn(numbers, "number") if dates is None else TimeColumn(dates, "date")


def _parse_text_column(
    column: pl.Series, decimal_comma: bool | None, expect_dates: bool
) -> tuple[TimeColumn, pl.Series | None]:
    """The times, and the cause for each cell that is invalid."""
    sample = column.drop_nulls().head(_SAMPLE_ROW_COUNT)
    if not len(sample):
        return TimeColumn(column.cast(pl.Float64), "number"), None
    if (iso_times := _parse_iso_column(column)) is not None:
        return TimeColumn(iso_times, "date"), None
    if 2 * parse_number_text(sample, decimal_comma).count() >= len(sample):
        numbers = parse_number_text(column, decimal_comma)
        return _convert_numbers(column.name, numbers, expect_dates), None
    if sample.str.contains(r"^\s*\d+:\d\d[.,]\d+\s*$").any():
        # A spreadsheet saves a time that has a fraction as minutes and seconds, without its hour.
        column = column.str.replace(r"^\s*(\d+:\d\d)\s*$", "${1}.0")
    parsed = _parse_texts(column, expect_dates)
    if parsed["has_date"].any():
        seconds = parsed["seconds"].set(~parsed["has_date"].fill_null(False), None)
        causes = parsed["error"].fill_null("has no date, although other rows have one.")
        return TimeColumn(seconds, "date"), causes
    return TimeColumn(_unwrap_clock(column, parsed["seconds"]), "elapsed"), parsed["error"]


def parse_time_column(
    column: pl.Series, decimal_comma: bool | None, strict: bool = True, expect_dates: bool = False
) -> TimeColumn:
    """Parse a column of timestamps, elapsed times or numbers.

    Args:
        column: text, numbers or a temporal type.
        decimal_comma: whether a comma in a number is the decimal mark; None if that is unknown.
        strict: raise `UserError` for an invalid cell or a repeated daylight-saving hour.
            Otherwise an invalid cell is null.
        expect_dates: the caller knows that the column holds absolute times. Numbers are then
            Unix times, Julian dates or spreadsheet serials according to their magnitude, and a
            single ambiguous date is an error. `kind` still reports what the column holds.
    """
    column, causes = escape_pattern_name(column), None
    if column.dtype in (pl.Datetime, pl.Date):
        times = TimeColumn(column.dt.epoch("us") / 1e6, "date")
    elif column.dtype == pl.Duration:
        times = TimeColumn(column.dt.total_microseconds() / 1e6, "elapsed")
    elif column.dtype.is_numeric():
        times = _convert_numbers(column.name, column.cast(pl.Float64), expect_dates)
    elif column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        raise UserError(f"Column '{column.name}' has type {column.dtype}; expected times.")
    else:
        times, causes = _parse_text_column(column.cast(pl.String), decimal_comma, expect_dates)
    is_invalid = ~times.values.is_finite().fill_null(False)
    if strict and is_invalid.any():
        index = is_invalid.arg_true()[0]
        text = "" if column[index] is None else str(column[index])[:60]
        cause = causes[index] if causes is not None and text.strip() else None
        raise UserError(
            f"Column '{column.name}', row {index + 1}: '{text}' "
            f"{cause or 'is no time. Every row needs one.'}"
        )
    if strict and times.kind == "date":
        _check_repeated_hour(column, times.values.to_numpy())
    return TimeColumn(times.values.set(is_invalid, None).alias(column.name), times.kind)
