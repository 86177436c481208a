"""Designations of minor planets and comets: the MPC's own, and temporary ones for tracklets."""

import hashlib
import re
import string
from collections import Counter

import numpy as np

from skyvigil.neo.astrometry.wcs import Floats

_BASE62_DIGITS = string.digits + string.ascii_uppercase + string.ascii_lowercase
_ORDER_LETTERS = string.ascii_uppercase.replace("I", "")
# From these values on, the MPC packs a number or a cycle count as four base-62 digits.
_FIRST_EXTENDED_NUMBER = 620_000
_FIRST_EXTENDED_CYCLE = 620

_YEAR = r"(?:1[89]|20)\d\d"
_PROVISIONAL = rf"{_YEAR} [A-HJ-Y][A-HJ-Z](?:[1-9]\d{{0,4}})?"
_SURVEY = r"\d{4} (?:P-L|T-[123])"
_COMET = rf"[ACDPX]/{_YEAR} [A-HJ-Y](?:[1-9]\d?(?:-[A-Z])?|[A-HJ-Z](?:[1-9]\d?|[1-5]\d\d)?)"
_NUMBER = r"[1-9]\d{0,6}"
# Group 1, with group 2 if there is one, is the designation. The first match wins, since the
# year of `2024 YR4` also reads as a number.
_NAME_PATTERNS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"\(?({_PROVISIONAL}|{_SURVEY})\)?",
        rf"({_COMET})(?: \(.+\))?",
        rf"[^()\d]+ \(({_COMET})\)",
        r"([1-9]\d{0,3}[PDI])(?:/.+?)??(-[A-Z]{1,2})?",
        r"([1-9]\d{0,3}[PDI](?:-[A-Z]{1,2})?)/.+",
        rf"\(({_NUMBER})\)(?: .+)?",
        rf"(?!{_YEAR} \w\w$)({_NUMBER})(?: [A-Z][a-z'][-A-Za-z' ]*)?(?: \([\dA]\d{{3}} .+\))?",
    )
]
_PACKED_PROVISIONAL = re.compile(r"([IJK])(\d\d)([A-HJ-Y])([0-9A-Za-z]\d)([A-HJ-Z])", re.ASCII)

# The grid must be coarse against the change of a fitted position between runs (tenths of an
# arcsecond), and fine against the distance between movers (arcminutes).
_GRID_CELL_RAD = np.radians(20 / 3600)
# A longer step is crossed less often when a frame is added or removed, but extrapolates further.
_EPOCHS_PER_DAY = 8


def _encode_base62(number: int, width: int) -> str:
    return "".join(_BASE62_DIGITS[number // 62**power % 62] for power in reversed(range(width)))


def _decode_base62(text: str) -> int:
    return sum(_BASE62_DIGITS.index(digit) * 62**power for power, digit in enumerate(text[::-1]))


def _pack_decimal(number: int, width: int) -> str:
    """Write `number` with a base-62 leading digit and `width - 1` decimal digits."""
    leading, remainder = divmod(number, 10 ** (width - 1))
    return f"{_BASE62_DIGITS[leading]}{remainder:0{width - 1}d}"


def _unpack_decimal(text: str) -> int:
    return int(f"{_decode_base62(text[0])}{text[1:]}")


def unpack_designation(packed: str) -> str:
    """Return the designation in the first columns of an MPCORB line; empty if it is none."""
    if re.fullmatch(r"[0-9A-Za-z]\d{4}", packed, re.ASCII):
        return str(_unpack_decimal(packed) or "")
    if re.fullmatch(r"~[0-9A-Za-z]{4}", packed):
        return str(_FIRST_EXTENDED_NUMBER + _decode_base62(packed[1:]))
    if parts := re.fullmatch(r"(PL|T[123])S(\d{4})", packed, re.ASCII):
        return f"{parts[2]} {'-'.join(parts[1])}"
    if parts := _PACKED_PROVISIONAL.fullmatch(packed):
        year = _unpack_decimal(parts[1] + parts[2])
        return f"{year} {parts[3]}{parts[5]}{_unpack_decimal(parts[4]) or ''}"
    if parts := re.fullmatch(r"_([0-9A-Za-z])([A-HJ-Y])([0-9A-Za-z]{4})", packed):
        cycle, order = divmod(_decode_base62(parts[3]), len(_ORDER_LETTERS))
        letters = parts[2] + _ORDER_LETTERS[order]
        return f"{2000 + _decode_base62(parts[1])} {letters}{_FIRST_EXTENDED_CYCLE + cycle}"
    return ""


def parse_designation(name: str) -> str:
    """Return the designation in an object's `name`, spelled as in ADES; empty if it has none.

    For example, `433 Eros (A898 PA)` gives `433`, `2024YR4` gives `2024 YR4`, and
    `12P/Pons-Brooks` gives `12P`.
    """
    name = " ".join(name.replace("_", " ").split())
    name = re.sub(rf"^((?:[ACDPX]/)?{_YEAR})(?=[A-Z][A-Z\d])", r"\1 ", name)
    if _PACKED_PROVISIONAL.fullmatch(name):
        return unpack_designation(name)
    for pattern in _NAME_PATTERNS:
        if parts := pattern.fullmatch(name):
            designation = "".join(parts.groups(""))
            return designation if pack_designation(designation) else ""
    return ""


def is_permanent(designation: str) -> bool:
    """Whether `designation` is a number (ADES `permID`) and not provisional (`provID`)."""
    return " " not in designation


def pack_designation(designation: str) -> str:
    """Return columns 1 to 12 of an 80-column record; empty if `designation` has no packed form."""
    if designation.isdigit():
        extended_number = int(designation) - _FIRST_EXTENDED_NUMBER
        if extended_number < 0:
            return f"{_pack_decimal(int(designation), 5):12}"
        return f"~{_encode_base62(extended_number, 4):11}"
    if parts := re.fullmatch(r"(\d+)([PDI])(?:-([A-Z]+))?", designation):
        return f"{int(parts[1]):04d}{parts[2]}{(parts[3] or '').lower():>7}"
    if re.fullmatch(_SURVEY, designation):
        return f"{designation[5]}{designation[7]}S{designation[:4]}".rjust(12)
    parts = re.fullmatch(r"(?:(.)/)?(\d{4}) ([A-Z])([A-Z]?)(\d*)(?:-([A-Z]))?", designation)
    if not parts:
        return ""
    orbit_type, year, half_month, order_letter, cycle_text, fragment = parts.groups("")
    cycle = int(cycle_text or 0)
    if cycle < _FIRST_EXTENDED_CYCLE:
        suffix = _pack_decimal(cycle, 2) + (order_letter or fragment.lower() or "0")
        return f"{orbit_type:>5}{_pack_decimal(int(year), 3)}{half_month}{suffix}"
    if not 0 <= int(year) - 2000 < len(_BASE62_DIGITS):
        return ""
    index = (cycle - _FIRST_EXTENDED_CYCLE) * len(_ORDER_LETTERS)
    suffix = _encode_base62(index + _ORDER_LETTERS.index(order_letter), 4)
    return f"_{_BASE62_DIGITS[int(year) - 2000]}{half_month}{suffix}".rjust(12)


def _hash_to_designation(key: tuple[int, ...]) -> str:
    """Six characters, as the MPC prefers. No packed designation has letters in both first two."""
    value = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "big")
    letters, letter_count = string.ascii_letters, len(string.ascii_letters)
    value, first = divmod(value, letter_count)
    value, second = divmod(value, letter_count)
    return letters[first] + letters[second] + _encode_base62(value, 4)


def select_epoch_mjd(first_mjd: float, last_mjd: float) -> float:
    """Return the multiple of three hours that is nearest to the middle of a sequence."""
    return round((first_mjd + last_mjd) / 2 * _EPOCHS_PER_DAY) / _EPOCHS_PER_DAY


def create_temporary_designations(directions: Floats, snr: Floats, epoch_mjd: float) -> list[str]:
    """Name each tracklet by a hash of `epoch_mjd` and its cell in a grid on the sky.

    A name is therefore independent of the tracklet's rank and of tracklets in other cells.

    Args:
        directions: `(N, 3)` unit vectors of the tracklets at `epoch_mjd`.
        snr: `(N,)`. Tracklets in one cell are named in order of decreasing `snr`, since one that a
            deeper search adds is fainter than those already found.
        epoch_mjd: the result of `select_epoch_mjd`.
    """
    cells = np.floor(directions / _GRID_CELL_RAD).astype(np.int64).tolist()
    attempt_counts: Counter[tuple[int, ...]] = Counter()
    index_by_name: dict[str, int] = {}
    for index in np.argsort(-snr, kind="stable").tolist():
        key = (round(epoch_mjd * _EPOCHS_PER_DAY), *cells[index])
        while (name := _hash_to_designation((*key, attempt_counts[key]))) in index_by_name:
            attempt_counts[key] += 1
        index_by_name[name] = index
    return sorted(index_by_name, key=index_by_name.__getitem__)
