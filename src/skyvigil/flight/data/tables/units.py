"""Spellings of units, and their sizes in SI."""

import math
import re

from skyvigil.flight.variables import G_M_S2, GROUND, UNITS
from skyvigil.io.tables.table_reading import normalize_name

DEGREE_RAD = math.pi / 180
FOOT_M = 0.3048
KNOT_M_S = 0.514444

# For each SI unit, the spellings that remain after `strip_punctuation`. The first is displayed.
_SPELLINGS: dict[str, dict[str, float]] = {
    "s": {
        "s sec secs second seconds": 1,
        "ms msec millis milliseconds": 1e-3,
        "us μs usec micros microseconds": 1e-6,
        "ns nsec nanoseconds": 1e-9,
        "min minutes": 60,
    },
    "rad": {
        "rad rads radian radians": 1,
        "deg degs degree degrees degtrue degmag": DEGREE_RAD,
        "decidegrees decideg ddeg": DEGREE_RAD / 10,
        "centidegrees centideg cdeg cd": DEGREE_RAD / 100,
        "mrad": 1e-3,
    },
    "rad/s": {
        "rad/s rad/sec radps radians/s radians/sec radians/second rad/s-1": 1,
        "deg/s deg/sec degps degrees/s degrees/sec degrees/second dps deg/s-1": DEGREE_RAD,
        "decidegrees/s ddeg/s": DEGREE_RAD / 10,
        "centidegrees/s cdeg/s": DEGREE_RAD / 100,
        "mrad/s": 1e-3,
    },
    "m/s²": {
        "m/s² m/s/s mps2 m/sec2": 1,
        "g gs": G_M_S2,
        "mg": G_M_S2 / 1000,
        "ft/s² ft/sec2 fps2 ft/s/s": FOOT_M,
        "cm/s² cm/s/s": 0.01,
    },
    "m/s": {
        "m/s mps m/sec m/s-1 meters/second metres/second meters/sec": 1,
        "kt kts kn knot knots kias ktas kcas": KNOT_M_S,
        "km/h kph km/hr kmph": 1 / 3.6,
        "mph mi/h": 0.44704,
        "ft/s ft/sec fps feet/second feet/sec": FOOT_M,
        "ft/min fpm feet/minute feet/min": FOOT_M / 60,
        "cm/s cm/sec": 0.01,
        "mm/s": 1e-3,
    },
}
_SI_UNITS = UNITS | dict.fromkeys(GROUND, "m/s") | {"time": "s"}


def strip_punctuation(text: str) -> str:
    """Return the letters and digits of `text`, in lower case."""
    return re.sub(r"\W", "", normalize_name(text).replace("°", "deg"))


_SCALES = {
    si_unit: {
        strip_punctuation(spelling): scale
        for spellings, scale in units.items()
        for spelling in spellings.split()
    }
    for si_unit, units in _SPELLINGS.items()
}


def parse_unit(variable: str, text: str) -> float | None:
    """Return the SI size of the unit `text`, or None if it is not a unit of `variable`."""
    scales = _SCALES.get(_SI_UNITS.get(variable, ""), {})
    return scales.get(strip_punctuation(re.sub(r"(?i)\bper\b", "", text)))


def format_unit(variable: str, scale: float) -> str:
    """Return the name of the unit of `variable` whose SI size is `abs(scale)`."""
    si_unit = _SI_UNITS[variable]
    for spellings, size in _SPELLINGS[si_unit].items():
        if math.isclose(size, abs(scale)):
            return spellings.split()[0]
    if si_unit == "m/s²":
        return f"1/{G_M_S2 / abs(scale):.0f} g"
    return f"{abs(scale):.3g} {si_unit}"
