"""The exposure's length, from the cards for single frames and for stacks."""

import math
import re
from typing import NamedTuple

from skyvigil.io.timestamps import DAY_S, HOUR_S, MINUTE_S
from skyvigil.neo.data.headers import Header

# Cards that describe one instant differ by this much in consistent headers, because separate
# subsystems write them: by 4.4 s at Las Cumbres. TAI mistaken for UTC is 35 s or more.
TOLERANCE_S = 10.0

_EXPOSURE_KEYS = ("EXPTIME", "EXPOSURE")
_FALLBACK_EXPOSURE_KEYS = ("EXP_TIME", "ITIME")
# The accumulated integration time, which excludes dead time.
_TOTAL_KEYS = ("XPOSURE", "TOTALEXP", "LIVETIME", "TEXPTIME")
_SUBFRAME_KEYS = ("SUBEXP", "EACHSNAP")
# Each card that counts a stack's subframes, and whether the software that writes it makes
# EXPTIME the total. IRAF, ccdproc and SWarp all write NCOMBINE, and differ.
_IS_TOTAL_BY_COUNT_KEY = {
    "STACKCNT": False,  # ZWO ASIAIR and Seestar, Siril
    "SNAPSHOT": True,  # SBIG, MaxIm DL
    "NCOMBINE": None,
    "NCOADDS": None,
    "COADDS": None,
}
# Longer than any single exposure. TIMEUNIT is often meant for a time column only, so it is not
# applied to an EXPTIME that it would make longer than this.
MAX_PLAUSIBLE_EXPOSURE_S = 6 * HOUR_S
# No stack spans more, so a larger value is a fill value.
_MAX_DURATION_S = 10000 * DAY_S

_UNIT_PATTERNS = {
    1e-6: r"us|usecs?|micro-?sec\w*",
    1e-3: r"ms|msecs?|milli-?sec\w*",
    1.0: r"s|secs?|seconds?",
    MINUTE_S: r"min|mins|minutes?",
    HOUR_S: r"h|hrs?|hours?",
    DAY_S: r"d|days?",
}
# "[d]", "(min)", "in s" or a trailing ", s"; without such a marker, only unambiguous words.
_COMMENT_UNIT = re.compile(
    r"[\[(] ?([a-z-]+) ?[\])]|(?:\bin |, ?)([a-z-]+)\b|\b(?!(?:[sdh]|us|min(?!$)|day)\b)([a-z-]+)"
)
_TOTAL_COMMENT = re.compile(r"\b(total|sum|summed|cumulative|accumulated|combined|equivalent)\b")
_SUBFRAME_COMMENT = re.compile(r"\b(per|each|single|individual|sub|sub-?(frame|exposure))\b")
_DEAD_TIME_COMMENT = re.compile(r"on source|dead[ -]?time|live[ -]?time|\b(effective|net)\b")
_IDENTIFIER_COMMENT = re.compile(r"^(exposure )?(number|id|counter|index)\b")


class Duration(NamedTuple):
    seconds: float
    source: str  # the cards that give it


class Exposure(NamedTuple):
    """What a header says of the exposure's length."""

    stated_s: float | None = None  # EXPTIME or its equivalent; one subframe in some stacks
    duration: Duration | None = None  # the shortest possible time from start to end
    has_gaps: bool = False  # whether start to end may be longer: stacks and dead time
    # For a stack whose EXPTIME may be the total or one subframe: the duration if it is the total.
    alternative: Duration | None = None
    warning: str = ""  # why `duration` is not reliable


def parse_unit_s(text: str) -> float | None:
    """The seconds in the unit named `text`, such as `ms` or `days`; None if it is no time unit."""
    matches = (s for s, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, text.lower()))
    return next(matches, None)


def find_comment_unit_s(comment: str) -> float | None:
    """The seconds in the first time unit that `comment` names."""
    words = ("".join(groups) for groups in _COMMENT_UNIT.findall(comment.lower()))
    return next(filter(None, map(parse_unit_s, words)), None)


def _read_duration(header: Header, key: str) -> Duration | None:
    """The card's value in seconds. Its unit is in its value, its comment, or TIMEUNIT."""
    if not (text := header.get_text(key)):
        return None
    value, comment = header.get_number(key), header.get_comment(key).lower()
    unit_s = find_comment_unit_s(comment)
    if value is None and (parts := re.fullmatch(r"(\d+\.?\d*) ?([A-Za-z]+)", text)):
        unit_s = parse_unit_s(parts[2])
        value = None if unit_s is None else float(parts[1])
    if value is None or value < 0 or (unit_s is None and _IDENTIFIER_COMMENT.match(comment)):
        return None
    if unit_s is None:
        unit_s = parse_unit_s(header.get_text("TIMEUNIT") or "s")
        if key not in ("XPOSURE", "TELAPSE") and (
            unit_s is None or value * unit_s > MAX_PLAUSIBLE_EXPOSURE_S
        ):
            unit_s = 1.0
    if unit_s is None or value * unit_s > _MAX_DURATION_S:
        return None
    return Duration(value * unit_s, key)


def _read_durations(header: Header, keys: tuple[str, ...]) -> list[Duration]:
    """The durations in `keys`. A zero beside a positive value is a placeholder."""
    durations = [duration for key in keys if (duration := _read_duration(header, key))]
    return [duration for duration in durations if duration.seconds] or durations


def _describe_conflict(first: Duration, second: Duration) -> str:
    return (
        f"{first.source} ({first.seconds:g} s) contradicts {second.source} ({second.seconds:g} s)"
    )


def _read_stack(header: Header, stated: list[Duration], count_key: str, count: float) -> Exposure:
    """The exposure of a stack of `count` subframes that has no card for the total."""
    exposure = stated[0]
    product_s = min(count * exposure.seconds, _MAX_DURATION_S)
    product = Duration(product_s, f"{count_key} x {exposure.source}")
    subframes = _read_durations(header, _SUBFRAME_KEYS)
    shortest = min(stated + subframes)
    if max(stated).seconds > math.sqrt(count) * shortest.seconds:
        return Exposure(exposure.seconds, max(stated), True)
    comment = header.get_comment(exposure.source).lower()
    is_total = _IS_TOTAL_BY_COUNT_KEY[count_key]
    if subframes or _SUBFRAME_COMMENT.search(comment):
        is_total = False
    elif _TOTAL_COMMENT.search(comment):
        is_total = True
    if is_total is not None:
        return Exposure(exposure.seconds, exposure if is_total else product, True)
    warning = (
        f"{count_key} = {count:g}, but no card says whether {exposure.source} "
        f"({exposure.seconds:g} s) is one subframe or the whole stack"
    )
    return Exposure(exposure.seconds, product, True, exposure, warning)


def _read_integration(header: Header) -> Exposure:
    stated = _read_durations(header, _EXPOSURE_KEYS)
    stated = stated or _read_durations(header, _FALLBACK_EXPOSURE_KEYS)[:1]
    counts = {key: count for key in _IS_TOTAL_BY_COUNT_KEY if (count := header.get_number(key))}
    count_key = next((key for key, count in counts.items() if count > 1), None)
    totals = [total for total in _read_durations(header, _TOTAL_KEYS) if total.seconds]
    if stated and counts and not count_key:
        # A stack's subframe may carry the running total.
        totals = [total for total in totals if total.seconds <= stated[0].seconds]
    if totals:
        stated_s = stated[0].seconds if stated and stated[0].seconds else totals[0].seconds
        return Exposure(stated_s, max(stated[:1] + totals[:1], key=lambda d: d.seconds), True)
    if not stated:
        return Exposure(has_gaps=count_key is not None)
    if count_key:
        return _read_stack(header, stated, count_key, counts[count_key])
    exposure = stated[0]
    has_gaps = bool(_DEAD_TIME_COMMENT.search(header.get_comment(exposure.source).lower()))
    is_conflict = abs(exposure.seconds - stated[-1].seconds) > TOLERANCE_S
    warning = _describe_conflict(exposure, stated[-1]) if is_conflict else ""
    return Exposure(exposure.seconds, exposure, has_gaps, warning=warning)


def read_exposure(header: Header) -> Exposure:
    """Combine the cards for the exposure, the stack and the elapsed time."""
    exposure = _read_integration(header)
    elapsed = _read_duration(header, "TELAPSE")
    if elapsed is None or not elapsed.seconds:
        return exposure
    shortest = exposure.alternative or exposure.duration
    if shortest and shortest.seconds > elapsed.seconds + TOLERANCE_S:
        return exposure._replace(warning=_describe_conflict(elapsed, shortest))
    return Exposure(exposure.stated_s or elapsed.seconds, elapsed)
