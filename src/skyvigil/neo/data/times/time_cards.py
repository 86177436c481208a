"""The timestamps in a FITS header, each converted to UTC, with the instant that it marks."""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skyvigil.io.errors import UserError
from skyvigil.io.timestamps import DAY_S, HOUR_S, TimestampError, parse_timestamp
from skyvigil.neo.data.headers import Header
from skyvigil.neo.data.times.exposure import find_comment_unit_s, parse_unit_s
from skyvigil.neo.data.times.time_scales import (
    ASTROPY_SCALES,
    KNOWN_SYSTEMS,
    UTC_NAMES,
    convert_to_utc,
    find_scale,
    read_time_system,
)

_JD_OF_MJD_ZERO = 2400000.5
_MJD_OF_UNIX_EPOCH = 40587
# 1872 to 2132. A number outside this range is a placeholder, or counts from another epoch.
_MIN_MJD, _MAX_MJD = 5000, 100000
# A day count with fewer decimals is more likely a round value than a truncated one.
_MIN_DECIMAL_COUNT = 3
# A timestamp that was computed from another differs from it by rounding only.
_MAX_COPY_DIFFERENCE_S = 0.1


class Phase(enum.Enum):
    """The instant that a timestamp marks, as a fraction of the exposure."""

    START = 0.0
    MIDDLE = 0.5
    END = 1.0


class TimeCard(NamedTuple):
    """One timestamp. Two cards make one where the date and the time of day are separate."""

    key: str
    mjd: float  # UTC
    phase: Phase
    is_marked: bool  # whether the keyword or a comment states the phase; else it is the usual one
    resolution_s: float
    source: str  # the keywords, and any conversion
    warning: str = ""  # why the value is not that instant in UTC at the telescope


# Keywords whose definition fixes the phase. In each group, earlier ones take precedence.
# The FITS standard's come first, then those of ZTF, HST and JWST, and of amateur software.
BOUND_START_KEYS = ("DATE-BEG", "MJD-BEG", "TSTART", "SHUTOPEN", "EXPSTART")
BOUND_END_KEYS = ("DATE-END", "MJD-END", "TSTOP", "SHUTCLSD", "EXPEND")
_MIDDLE_KEYS = ("DATE-AVG", "MJD-AVG", "EXPMID", "MIDPOINT", "DATE-MID", "MJD-MID", "JD-AVG")
_END_CLOCK_KEYS = ("TIME-END", "UTCEND", "UTEND", "UT-END", "UTSTOP")
_END_KEYS = (*BOUND_END_KEYS, "DATE_END", "DATE-EXP", *_END_CLOCK_KEYS, "MJDEND", "JD-END")
_FIXED_PHASES = {
    **dict.fromkeys(_MIDDLE_KEYS, Phase.MIDDLE),
    **dict.fromkeys(BOUND_START_KEYS, Phase.START),
    **dict.fromkeys(_END_KEYS, Phase.END),
}
_CLOCK_KEYS = (
    *("TIME-OBS", "UTC-OBS", "UTCSTART", "UTSTART", "UT", "UT-START", "TIME_OBS", "UTIME"),
    "TAIHMS",
)
# Keywords whose phase a comment may state, with the usual one. WISE writes the middle in MJD_OBS.
_DEFAULT_PHASES = {
    "DATE-OBS": Phase.START,
    "MJD_OBS": Phase.MIDDLE,
    **dict.fromkeys(("DATE_OBS", *_CLOCK_KEYS, "MJD-OBS", "MJDOBS", "OBSMJD"), Phase.START),
    **dict.fromkeys(("OBSJD", "JD", "JD-OBS", "MJD", "MJDATE"), Phase.START),
}
_PHASES = _FIXED_PHASES | _DEFAULT_PHASES
_DATE_KEYS = ("DATE-OBS", "DATE-BEG", "DATE_OBS")
_RELATIVE_KEYS = ("TSTART", "TSTOP")

_PHASE_COMMENTS = {
    Phase.START: re.compile(r"\b(t?start|begin|beg\b|open)"),
    Phase.MIDDLE: re.compile(
        r"\b(mid(\b|_|dle|point|time|exp)|half-?way"
        r"|cent(er|re|ral)\b(?! of (the )?(earth|sun|field|image))"
        r"|(?<!greenwich )(average|mean) (time|date|epoch|utc?))"
    ),
    Phase.END: re.compile(r"\b(end(s|ed|ing)?\b|t?stop|finish|clos(e|ing)|complet)"),
}
# Events that follow the exposure: the readout, and the frame's arrival in SharpCap.
_READOUT_COMMENT = re.compile(
    r"\b((start|beginning) of (the )?read-?out|read-?out (start|beg)\w*|after (the )?exposure"
    r"|frame (grabbed|received))"
)
_FILE_TIME_COMMENT = re.compile(r"\bfile (was )?(writ|creat|generat|sav)")
_SOLAR_SYSTEM_COMMENT = re.compile(r"helio|baryc(?!entric (dyn|coord))|\b(hjd|bjd|btjd)\b")


class _Value(NamedTuple):
    """A card's value in its own time scale."""

    mjd: float
    resolution_s: float
    date_key: str = ""  # the card that gave the date to a time of day


def convert_day_count_to_mjd(days: float | None) -> float | None:
    """An MJD from an MJD or a JD; None for a number that is neither, such as a placeholder 0."""
    if days is not None and days > _JD_OF_MJD_ZERO:
        days -= _JD_OF_MJD_ZERO
    return days if days is not None and _MIN_MJD < days < _MAX_MJD else None


def parse_date_and_clock(text: str, day_first: bool | None = None) -> tuple[float | None, ...]:
    """The MJD of the midnight in `text` and the days since then; None for each that it lacks."""
    try:
        date_s, clock_s = parse_timestamp(text, day_first)
    except TimestampError:
        return None, None
    day = None if date_s is None else date_s / DAY_S + _MJD_OF_UNIX_EPOCH
    if day is not None and not _MIN_MJD < day < _MAX_MJD:
        return None, None
    return day, None if clock_s is None else clock_s / DAY_S


def _parse_card_text(text: str) -> tuple[float | None, ...]:
    # Before 1999 the standard's only form of date was dd/mm/yy.
    if re.match(r"\d\d/\d\d/\d\d(?!\d)", text):
        return parse_date_and_clock(text, day_first=True)
    return parse_date_and_clock(re.sub(r"^(\d\d?)[ -](\d\d) ?[ -](?=\d\d\b)", r"\1:\2:", text))


def _get_text_resolution_s(text: str) -> float:
    return 1.0 if re.search(r"\d:\d\d?:\d", text) else 60.0


def _get_day_count_resolution_s(text: str, mjd: float) -> float:
    decimal_count = len(text.replace(",", ".").partition(".")[2])
    # Some pipelines pass the MJD through float32, whose spacing is 338 s, and print all its digits.
    if decimal_count > _MIN_DECIMAL_COUNT and float(np.float32(mjd)) == mjd:
        return float(np.spacing(np.float32(mjd))) * DAY_S / 2
    return float(DAY_S / 10 ** max(decimal_count, _MIN_DECIMAL_COUNT))


def _read_reference_mjd(header: Header) -> float:
    """The epoch of TSTART and TSTOP, by the standard's order of precedence."""
    for key in ("MJDREF", "JDREF", "BJDREF"):
        whole = header.get_number(f"{key}I")
        days = (
            header.get_number(key) if whole is None else whole + (header.get_number(f"{key}F") or 0)
        )
        if days is not None:
            return days - (0 if key == "MJDREF" else _JD_OF_MJD_ZERO)
    day, fraction = parse_date_and_clock(header.get_text("DATEREF"))
    return (day or 0) + (fraction or 0)


def _read_instant(header: Header, key: str) -> _Value | None:
    """The value of a card that holds both a date and a time, as text or as a number."""
    text, days = header.get_text(key), header.get_number(key)
    if days is not None and key in _RELATIVE_KEYS:
        unit_s = find_comment_unit_s(header.get_comment(key))
        unit_s = unit_s or parse_unit_s(header.get_text("TIMEUNIT") or "s")
        if unit_s and (reference_mjd := _read_reference_mjd(header)):
            offset = header.get_number("TIMEOFFS", "TIMEZERO") or 0
            mjd = convert_day_count_to_mjd(reference_mjd + (days + offset) * unit_s / DAY_S)
            return _Value(mjd, 0.0) if mjd else None
        if unit_s != DAY_S and days < _JD_OF_MJD_ZERO:
            return None  # Seconds since an unstated epoch can look like an MJD.
    if mjd := convert_day_count_to_mjd(days):
        # An integer is a date, and so is the MJD that wcslib derives from a date without a time.
        date_key = key.replace("MJD-", "DATE-")
        day, fraction = (
            _parse_card_text(header.get_text(date_key)) if mjd % 1 == 0 else (None, None)
        )
        if text.isdecimal() or (day == mjd and fraction is None):
            return None
        return _Value(mjd, _get_day_count_resolution_s(text, mjd))
    day, fraction = _parse_card_text(text)
    if day is None or fraction is None:
        return None
    return _Value(day + fraction, _get_text_resolution_s(text))


def _read_clock(header: Header, key: str, anchor_mjd: float | None) -> _Value | None:
    """The value of a time of day, as `hh:mm:ss` or decimal hours, on the observation's date."""
    text, hours = header.get_text(key), header.get_number(key)
    if hours is not None and 0 <= hours < 24 and "." in text:
        fraction, resolution_s = hours / 24, HOUR_S / 10 ** max(len(text.partition(".")[2]), 2)
    else:
        day, parsed = _parse_card_text(text)
        if day is not None or parsed is None or parsed > 1:
            return None
        fraction, resolution_s = parsed, _get_text_resolution_s(text)
    end_keys = ("DATE-END", "DATE_END", "DATEEND") if key in _END_CLOCK_KEYS else ()
    for date_key in (*end_keys, *_DATE_KEYS):
        if date_key in header.cards and (day := _parse_card_text(header.get_text(date_key))[0]):
            # A date kept from the start of the night is a day behind after midnight.
            day_shift = round(anchor_mjd - day - fraction) if anchor_mjd else 0
            mjd = day + fraction + (day_shift if abs(day_shift) <= 1 else 0)
            return _Value(mjd, resolution_s, date_key)
    return None


def _is_date_only(key: str, value: _Value, header: Header) -> bool:
    """Whether a value may be a bare date that was padded with zeros."""
    is_whole = value.mjd % 1 == 0 or (header.get_number(key) or 0.5) % 1 == 0
    return is_whole and key in _DEFAULT_PHASES


def _read_values(header: Header) -> dict[str, _Value]:
    keys = [
        key
        for key in _PHASES
        if header.get_text(key) and not _FILE_TIME_COMMENT.search(header.get_comment(key).lower())
    ]
    instants = {key: value for key in keys if (value := _read_instant(header, key))}
    values = {key: v for key, v in instants.items() if not _is_date_only(key, v, header)}
    # Start clocks come first, so that they can date an end clock that is past midnight.
    for key in (*_CLOCK_KEYS, *_END_CLOCK_KEYS, *_MIDDLE_KEYS):
        if key in keys and key not in instants:
            anchor_mjd = next((value.mjd for value in values.values()), None)
            if value := _read_clock(header, key, anchor_mjd):
                values[key] = value
    if all(_PHASES[key] is Phase.END for key in values):
        values = instants | values
    return {key: values[key] for key in keys if key in values}


def _is_creation_time(header: Header, key: str) -> bool:
    """Whether ZWO's firmware stamped `key` after the exposure; versions with DATE-EXP do not."""
    return header.get_comment(key).lower() == "image created time" and not header.get_text(
        "DATE-EXP"
    )


def _is_zwo_stack(header: Header) -> bool:
    return (header.get_number("STACKCNT") or 0) > 1


def _read_comment_phase(header: Header, key: str) -> Phase | None:
    comment = header.get_comment(key).lower()
    if _is_creation_time(header, key) and not _is_zwo_stack(header):
        return Phase.END
    comment = _READOUT_COMMENT.sub("end", comment)
    phases = [phase for phase, pattern in _PHASE_COMMENTS.items() if pattern.search(comment)]
    if Phase.MIDDLE in phases:  # The middle is often defined by the start or the end.
        return Phase.MIDDLE
    return phases[0] if len(phases) == 1 else None


def _create_card(header: Header, key: str, value: _Value) -> TimeCard:
    phase = _FIXED_PHASES.get(key) or (Phase.START if "START" in key else None)
    for comment_key in (value.date_key, key) if key in _DEFAULT_PHASES else ():
        phase = _read_comment_phase(header, comment_key) or phase
    mjd, source, warning = value.mjd, " + ".join(filter(None, (value.date_key, key))), ""
    scale = find_scale(header, key, value.date_key)
    if scale in ASTROPY_SCALES:
        mjd, source = convert_to_utc(mjd, scale), f"{source} in {scale}"
    elif scale not in UTC_NAMES:
        warning = f"{key} is in the time system '{scale}', which cannot be converted to UTC"
    elif _is_creation_time(header, key) and _is_zwo_stack(header):
        warning = f"{key} is a stack's 'Image created time', which may be that of any subframe"
    is_marked = phase is not None
    return TimeCard(key, mjd, phase or _PHASES[key], is_marked, value.resolution_s, source, warning)


def _remove_light_time(header: Header, cards: list[TimeCard]) -> Iterator[TimeCard]:
    """Convert arrival times at the Sun or the barycentre to those at the telescope."""
    applies_to_all = header.get_text("TREFPOS").upper().startswith(("BAR", "HEL"))
    applies_to_relative = "BJDREFI" in header.cards or header.get_text(
        "TIMEREF"
    ).upper().startswith(("SOLAR", "HELIO"))
    shifted = [
        card
        for card in cards
        if applies_to_all
        or (applies_to_relative and card.key in _RELATIVE_KEYS)
        or _SOLAR_SYSTEM_COMMENT.search(header.get_comment(card.key).lower())
    ]
    # TESS and Kepler copy TSTART and TSTOP, with the correction in them, to DATE-OBS and DATE-END.
    copied = [card for card in shifted if card.key in _RELATIVE_KEYS]
    correction = header.get_number("BARYCORR")
    for card in cards:
        if card not in shifted and not any(
            abs(card.mjd - other.mjd) * DAY_S < _MAX_COPY_DIFFERENCE_S for other in copied
        ):
            yield card
        elif correction is None or abs(correction) > 1:
            warning = f"{card.key} is a barycentric or heliocentric time, and BARYCORR is missing"
            yield card._replace(warning=card.warning or warning)
        else:
            yield card._replace(mjd=card.mjd - correction, source=f"{card.source} less BARYCORR")


def _inherit_warning(cards: list[TimeCard]) -> list[TimeCard]:
    """Extend the warning on DATE-OBS to an MJD-OBS that a plate solver computed from it."""
    original = next((card for card in cards if card.key == "DATE-OBS" and card.warning), None)
    return [
        card._replace(warning=original.warning)
        if original
        and card.key == "MJD-OBS"
        and abs(card.mjd - original.mjd) * DAY_S <= max(card.resolution_s, original.resolution_s)
        else card
        for card in cards
    ]


def _inherit_phases(cards: list[TimeCard]) -> Iterator[TimeCard]:
    """Extend the comment on one spelling of the observation time to the equal spellings."""
    marked = [card for card in cards if card.is_marked and card.key in _DEFAULT_PHASES]
    for card in cards:
        for other in () if card.is_marked else marked:
            if abs(card.mjd - other.mjd) * DAY_S <= max(card.resolution_s, other.resolution_s):
                yield card._replace(phase=other.phase, is_marked=True)
                break
        else:
            yield card


def read_time_cards(header: Header) -> list[TimeCard]:
    """The header's timestamps, in order of precedence. `DATE`, the file's own time, is not one.

    Raises:
        UserError: there is none, or TIMESYS cannot be converted to UTC and applies to all.
    """
    cards = [_create_card(header, key, value) for key, value in _read_values(header).items()]
    if not cards:
        date = header.get_text("DATE-OBS")
        cause = (
            f"DATE-OBS = '{date}' gives no full date and time"
            if date
            else "no DATE-OBS, MJD-OBS or JD"
        )
        raise UserError(f"it has no time of observation ({cause})")
    if all(card.warning for card in cards) and read_time_system(header) not in KNOWN_SYSTEMS:
        raise UserError(cards[0].warning)
    cards = list(_remove_light_time(header, _inherit_warning(cards)))
    return list(_inherit_phases([card for card in cards if not card.warning] or cards))
