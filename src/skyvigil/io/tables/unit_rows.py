"""Recognising a row of units above or below a table's column names."""

import re
import unicodedata
from collections.abc import Sequence

_PREFIXED_SYMBOLS = r"[kmuμnc]?(?:m|s|g|v|a|w|pa|t|hz|n|nm|ah|wh|bar|rad|l|j)"
_UNIT_WORDS = (
    r"deg(?:ree)?s?(?: ?[cfk])?|°[cfk]?|[cfk]|radians?|(?:milli|micro)?sec(?:ond)?s?|min|hr?|"
    r"met(?:er|re)s?|ft(?: \w+)?|feet|in(?:ch)?(?: ?hg)?|kts?|kn|knots?|mph|kph|fpm|fps|mps|dps|"
    r"volts?|amps?|watts?|rpm|psi|hpa|gals?|gph|lbs?|db[mw]?|gauss|pwm|%|percent|ppm|"
    r"counts?|bool|enum|ident|utc|n/a|none|unitless|-+|1|y{2,4}-mm-dd|hh:mm(?::ss)?"
)
_FACTOR = rf"(?:{_PREFIXED_SYMBOLS}|{_UNIT_WORDS})(?:\^?-?[123])?"
_UNIT = re.compile(rf"[(\[].*[)\]]|{_FACTOR}(?:[/*·]{_FACTOR}){{0,3}}")
# A row of units is mostly known symbols; short names such as t, m and V rarely reach this.
_MIN_UNIT_FRACTION = 0.6


def clean_unit(cell: str) -> str:
    """A unit without its brackets and without the `#` that comments out its row."""
    unit = cell.lstrip("#").strip()
    return unit[1:-1].strip() if unit[:1] in tuple("([") and unit[-1] in ")]" else unit


def _compute_unit_fraction(row: Sequence[str]) -> float:
    texts = [unicodedata.normalize("NFKC", cell).lstrip("# ").casefold() for cell in row if cell]
    return sum(bool(_UNIT.fullmatch(text)) for text in texts) / max(1, len(texts))


def is_units_above(upper_row: Sequence[str], lower_row: Sequence[str]) -> bool:
    """Whether `upper_row` holds the units of the column names in `lower_row`."""
    unit_fraction = _compute_unit_fraction(upper_row)
    return unit_fraction >= _MIN_UNIT_FRACTION and unit_fraction > _compute_unit_fraction(lower_row)
