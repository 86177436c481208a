"""The time scale of a header's timestamp, and its conversion to UTC."""

import re
from datetime import UTC, datetime

from skyvigil.io.timestamps import DAY_S, HOUR_S
from skyvigil.neo.data.headers import Header

MJD_ZERO = datetime(1858, 11, 17, tzinfo=UTC)
_GPS_BEHIND_TAI_S = 19.0
_SCALE_COMMENT = re.compile(
    # "GPS" alone is absent: cameras write it for UTC from a GPS receiver.
    r"\b(UTC?|GMT|TAI|TT|TDB|TCG|TCB|LOCAL(?!.*\bTO (UTC?|GMT)\b))\b|(?<=[\[(])(GPS)(?=[\])])"
)
UTC_NAMES = ("UTC", "UT", "UT1", "GMT", "Z")
ASTROPY_SCALES = {"TAI": "tai", "IAT": "tai", "GPS": "tai", "TT": "tt", "TDT": "tt", "ET": "tt"}
ASTROPY_SCALES |= {"TDB": "tdb", "TCG": "tcg", "TCB": "tcb"}
KNOWN_SYSTEMS = ("", *UTC_NAMES, *ASTROPY_SCALES)


def read_time_system(header: Header) -> str:
    return header.get_text("TIMESYS").upper().partition("(")[0].strip()


def find_scale(header: Header, key: str, date_key: str) -> str:
    """The card's time scale: by its value, its comment, its keyword, and last TIMESYS."""
    if re.search(r":\d[\d.]* ?((?![AP]M)[A-Z]+|[-+][\d:]+)$", header.get_text(key).upper()):
        return "UTC"  # The parser has applied the zone.
    for comment in (header.get_comment(key), header.get_comment(date_key)):
        if scale := _SCALE_COMMENT.search(comment.upper()):
            return scale[0]
    if key.startswith("UT"):
        return "UTC"
    if system := read_time_system(header):
        return system
    # DwarfLab's telescopes write their own clock, which is set to the user's time zone.
    if re.match(r"DWARF ?(I|\d|MINI)", header.get_text("TELESCOP", "INSTRUME"), re.I):
        return "LOCAL"
    # The Pan-STARRS archive's images lack the TIMESYS = 'TAI' that its cutout service adds.
    is_pan_starrs = re.match(
        r"PS[12]\b|PAN-?STARRS", header.get_text("FPA.TELESCOPE", "TELESCOP"), re.I
    )
    return "TAI" if is_pan_starrs and key == "MJD-OBS" else "UTC"


def convert_to_utc(mjd: float, scale: str) -> float:
    # These imports are slow, and most headers are in UTC.
    from astropy.time import Time
    from astropy.utils import iers

    offset_days = _GPS_BEHIND_TAI_S / DAY_S if scale == "GPS" else 0.0
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        time = Time(mjd, offset_days, format="mjd", scale=ASTROPY_SCALES[scale])
        # Not `.mjd`, which spreads 86,401 s over a day that has a leap second.
        *date, hour, minute, second = time.utc.ymdhms.tolist()
    day = (datetime(date[0], date[1], date[2], tzinfo=UTC) - MJD_ZERO).days
    return float(day + (hour * HOUR_S + minute * 60 + second) / DAY_S)
