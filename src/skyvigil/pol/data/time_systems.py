"""Conversion of epochs from an OMM's `TIME_SYSTEM` to UTC."""

import erfa
import numpy as np
from numpy.typing import NDArray

from skyvigil.io.timestamps import DAY_S

_UNIX_EPOCH_MJD = 40587
# 1977-01-01T00:00:32.184, when TT, TCG and TCB had the same reading.
_COORDINATE_TIME_ORIGIN_S = 220_924_800 + erfa.TTMTAI
# Each scale's lead over TAI at that instant (s), and its relative rate. TDB is within 2 ms of TT.
_TAI_OFFSETS = {
    "TAI": (0.0, 0.0),
    "GPS": (-19.0, 0.0),
    "TT": (erfa.TTMTAI, 0.0),
    "TDB": (erfa.TTMTAI, 0.0),
    "TCG": (erfa.TTMTAI, erfa.ELG),
    "TCB": (erfa.TTMTAI, erfa.ELB),
}
# UT1 is within 0.9 s of UTC, and longitudes are computed with the two taken as equal.
TIME_SYSTEMS = ("UTC", "UT1", *_TAI_OFFSETS)


def _get_tai_minus_utc_s(utc_s: NDArray[np.float64]) -> NDArray[np.float64]:
    # The raw functions do not warn about years beyond their table of leap seconds.
    calendar_date = erfa.ufunc.jd2cal(erfa.DJM0 + _UNIX_EPOCH_MJD, utc_s / DAY_S)[:4]
    return np.asarray(erfa.ufunc.dat(*calendar_date)[0])


def convert_to_utc_s(time_s: NDArray[np.float64], time_system: str) -> NDArray[np.float64]:
    """Unix times from the clock readings, in seconds since 1970, of one of `TIME_SYSTEMS`."""
    if time_system not in _TAI_OFFSETS:
        return time_s
    offset_s, rate = _TAI_OFFSETS[time_system]
    tai_s = time_s - offset_s - rate * (time_s - _COORDINATE_TIME_ORIGIN_S)
    # The table is indexed by UTC, so the first look-up only estimates the date.
    return np.asarray(tai_s - _get_tai_minus_utc_s(tai_s - _get_tai_minus_utc_s(tai_s)))
