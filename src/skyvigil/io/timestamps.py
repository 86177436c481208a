"""The date and time parser for one text. `time_columns.py` applies it to a table column."""

import functools
import re
import unicodedata
from datetime import date, datetime
from typing import NamedTuple

import dateutil.parser

from skyvigil.io.errors import UserError

MINUTE_S, HOUR_S, DAY_S = 60.0, 3600.0, 86400.0
# Longer than any real timestamp; bounds the cost of the regular expressions.
_MAX_TEXT_LENGTH = 100
# Two-digit years from this value on are 19yy: photographic sky surveys start in the 1940s.
_CENTURY_PIVOT_YEAR = 40
_UNIX_EPOCH = date(1970, 1, 1)
# Two leap years that differ in every field, to detect the fields that a text omits.
_PROBE_DEFAULTS = datetime(1972, 1, 1), datetime(1976, 3, 2, 1)

# Abbreviations with several common meanings (CST, IST, AST) are absent on purpose.
_ZONE_NAMES_BY_OFFSET_H = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST CDT",
    -4: "EDT",
    -3: "ADT BRT",
    0: "Z UT UTC GMT WET",
    1: "CET MEZ WEST BST",
    2: "CEST MESZ EET SAST",
    3: "EEST MSK",
    8: "AWST HKT SGT",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_ZONE_OFFSETS_S = {
    name: offset_h * HOUR_S
    for offset_h, names in _ZONE_NAMES_BY_OFFSET_H.items()
    for name in names.split()
}

# The date, the clock, the zone, and the year that `ctime` writes last.
_TIMESTAMP = re.compile(
    r"(?P<date>.*?)(?:(?<![A-Z])T)?[_ :,@/-]*(?<![0-9])"
    r"(?P<hour>\d{1,6}):(?P<minute>\d\d?)"
    r"(?::(?P<second>\d\d?(?:[.,]\d*|:\d{3})?))?"
    r" ?(?P<meridiem>[AP]\.?M\.?(?![A-Z]))? ?\(?(?P<zone>[A-Z]{1,5})?\)?"
    r" ?(?:(?P<sign>[-+])(?P<offset_h>\d\d?)(?::?(?P<offset_min>\d\d))?)?"
    r"(?:Z| [A-Z]{3,5}| ?[(\[].*[)\]])??(?P<year> \d{4})?",
    re.ASCII,
)
# A clock without colons, as in file names: 20260309T040506 or 2026-03-09_04-05-06.
_COLONLESS_CLOCK = re.compile(
    r"^(\d{4}[-/]\d\d[-/]\d\d[T_ -]|\d{8}[T_ -]?|\d{1,2}[./]\d{1,2}[./]\d{4} )"
    r"(\d\d)(?:[-._H ]?(\d\d)(?:[-._M ]?(\d\d(?:[.,]\d+)?)S?)?)?(?=$|[-+ A-Z])(?!.*\d:\d\d:)",
    re.ASCII,
)
_MINUTES_SECONDS = re.compile(r"^(\d{1,6}):(\d\d[.,]\d+)$", re.ASCII)
_ELAPSED_SIGN = re.compile(r"^(?:T|MET ?)?([-+]) ?(?=\d)")
_DAY_COUNT = re.compile(r"(\d{1,5})(?:\.| ?D(?:AYS?)?)?", re.ASCII)
_ORDINAL_DATE = re.compile(r"(\d{4}(?=\d{3}$)|\d{4}(?=\D)|\d\d(?=\D))[-/:._ ]?(\d{3})", re.ASCII)
NUMERIC_DATE = re.compile(r"(?<![\d:])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?![\d.])", re.ASCII)
_ALL_DIGIT_DATE = re.compile(r"\d{8}|\d{4}[-/]\d\d?|\d+(\. ?|[-/:_ ])\d\d?\1\d+\.?", re.ASCII)


class TimestampError(UserError):
    """A text is not a timestamp. The message continues a sentence that starts with the text."""


class Timestamp(NamedTuple):
    """The parts of a timestamp; their sum is Unix seconds in UTC."""

    date_s: float | None  # Unix seconds of the date's midnight; None without a date and year
    clock_s: float | None  # seconds since then, less the zone offset; None without a clock


class _FixedCenturyParserInfo(dateutil.parser.parserinfo):
    """dateutil's own two-digit years depend on today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return year + (1900 if year >= _CENTURY_PIVOT_YEAR else 2000)


_PARSER_INFO = _FixedCenturyParserInfo()


def _create_format_error() -> TimestampError:
    return TimestampError("is not a valid time. Write it like 2026-03-09T04:05:06.")


def _convert_to_unix_s(day: date) -> float:
    return (day - _UNIX_EPOCH).days * DAY_S


def _parse_ordinal_date(year_text: str, day_number: int) -> float:
    year = _PARSER_INFO.convertyear(int(year_text), len(year_text) == 4)
    if not 1 <= day_number <= date(year, 12, 31).timetuple().tm_yday:
        raise ValueError(f"{year} has no day {day_number}")
    return _convert_to_unix_s(date(year, 1, 1)) + (day_number - 1) * DAY_S


def _resolve_day_first(text: str, day_first: bool | None) -> bool:
    if not (parts := NUMERIC_DATE.search(text)):
        return not re.search(r"^\D*\d{4}", text) and bool(re.search(r"^\D*\d+\W*[A-Z]", text))
    first, second = int(parts[1]), int(parts[3])
    if day_first is None and parts[2] != "." and first != second and max(first, second) <= 12:
        raise TimestampError(
            "is ambiguous: day and month cannot be told apart. Write the year first, like "
            "2026-03-09."
        )
    return parts[2] == "." if day_first is None else day_first


@functools.lru_cache(4096)
def _parse_date(text: str, day_first: bool | None) -> tuple[float | None, float]:
    """Unix seconds of the midnight and 0; or, without a year, None and the elapsed seconds."""
    if ordinal := _ORDINAL_DATE.fullmatch(text):
        return _parse_ordinal_date(ordinal[1], int(ordinal[2])), 0.0
    if day_count := _DAY_COUNT.fullmatch(text):
        return None, int(day_count[1]) * DAY_S
    if re.fullmatch(r"\d{4}-(\d\d-\d\d|W\d\d-\d)", text):
        return _convert_to_unix_s(date.fromisoformat(text)), 0.0
    if not re.search(r"[A-Z]{3}", text):
        if not _ALL_DIGIT_DATE.fullmatch(text):
            raise ValueError("not three fields")
        text = re.sub(r"[:_ ]", "-", text.replace(". ", ".").rstrip("."))
    elif re.search(r"\d\.\d", text):
        raise ValueError("dateutil drops a fraction of a day")
    is_day_first = _resolve_day_first(text, day_first)
    parsed, probe = (
        dateutil.parser.parse(
            text, _PARSER_INFO, dayfirst=is_day_first, default=default, ignoretz=True
        )
        for default in _PROBE_DEFAULTS
    )
    lacks_year = parsed.year != probe.year
    if parsed.month != probe.month or parsed.hour == probe.hour or parsed.year < 1000:
        raise ValueError("no month, or a clock that the pattern did not match")
    if lacks_year:
        return None, parsed.timetuple().tm_yday * DAY_S
    return _convert_to_unix_s(parsed.date()), 0.0


def _parse_zone_offset_s(parts: re.Match[str]) -> float:
    if parts["sign"]:
        hours, minutes = int(parts["offset_h"]), int(parts["offset_min"] or 0)
        if hours > 14 or minutes > 59:
            raise ValueError("no such UTC offset")
        return int(parts["sign"] + "1") * (hours * HOUR_S + minutes * MINUTE_S)
    if parts["zone"] and parts["zone"] not in _ZONE_OFFSETS_S:
        raise TimestampError(
            f"has the unknown or ambiguous time zone '{parts['zone']}'. Write UTC, or an offset "
            "such as -06:00."
        )
    return _ZONE_OFFSETS_S[parts["zone"] or "UTC"]


def _parse_clock_s(parts: re.Match[str]) -> float:
    hour, minute = int(parts["hour"]), int(parts["minute"])
    second = float(re.sub("[,:]", ".", parts["second"] or "0"))
    max_hour = 12 if parts["meridiem"] else 24 if parts["date"] else hour
    if hour > max_hour or minute > 59 or second >= 61:
        raise ValueError("a clock field is out of range")
    if parts["meridiem"]:
        hour = hour % 12 + 12 * parts["meridiem"].startswith("P")
    return hour * HOUR_S + minute * MINUTE_S + second - _parse_zone_offset_s(parts)


def _parse_normalized(text: str, day_first: bool | None) -> Timestamp:
    if sign := _ELAPSED_SIGN.match(text):
        date_s, clock_s = _parse_normalized(text[sign.end() :], day_first)
        if date_s is not None or clock_s is None:
            raise ValueError("a sign before a date")
        return Timestamp(None, int(sign[1] + "1") * clock_s)
    if pair := _MINUTES_SECONDS.match(text):
        return Timestamp(None, int(pair[1]) * MINUTE_S + float(pair[2].replace(",", ".")))
    if ":" not in text[:16]:
        text = _COLONLESS_CLOCK.sub(lambda m: "{} {}:{}:{}".format(*m.groups("00")), text)
    parts = _TIMESTAMP.fullmatch(text)
    if parts is None:
        date_s, elapsed_s = _parse_date(text.removesuffix("Z"), day_first)
        if date_s is None and not re.search("[A-Z]", text):
            raise ValueError("a bare number")
        return Timestamp(date_s, elapsed_s if date_s is None else None)
    date_text = parts["date"].rstrip() + (parts["year"] or "")
    date_s, elapsed_s = _parse_date(date_text, day_first) if date_text else (None, 0.0)
    return Timestamp(date_s, elapsed_s + _parse_clock_s(parts))


def parse_timestamp(text: str, day_first: bool | None = None) -> Timestamp:
    """Parse a date, a time of day, an elapsed time, or a date with a time.

    Args:
        text: for example `2026-03-09T04:05:06Z`, `9 Mar 2026 4:05 PM EST`, `2026-068/04:05:06`,
            `20260309`, `045:04:05:06` or `125:30:00`. A time without a zone is UTC.
        day_first: whether `03/04/2026` is in April. With None, such a date is an error.

    Raises:
        TimestampError: the text is invalid or ambiguous.
    """
    if len(text) > _MAX_TEXT_LENGTH:
        raise _create_format_error()
    normalized = " ".join(unicodedata.normalize("NFKC", text).upper().split())
    try:
        return _parse_normalized(normalized.replace("\N{MINUS SIGN}", "-"), day_first)
    except TimestampError:
        raise
    except (ValueError, ArithmeticError) as error:
        raise _create_format_error() from error
