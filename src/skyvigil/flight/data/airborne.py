"""Detection of the ticks at which an aircraft is airborne."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.variables import VELOCITY

_GROUND_SPEED_M_S, _AIRSPEED_M_S = 5.0, 9.0
# A stall turn or a spin passes through a standstill.
_MAX_PAUSE_S = 6.0
_MIN_FLIGHT_S = 3.0
_CLEARANCE_M = 2.0


def find_runs(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and stop index of each run of true `flags`."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def is_airborne(time_s: Array, values: Mapping[str, Array]) -> NDArray[np.bool_] | None:
    """Return a flag for each tick of one boot, or None if `values` has no speed."""
    speeds = [values[name] / _GROUND_SPEED_M_S for name in ["gps_speed"] if name in values]
    if "u" in values:
        velocity = [values[name] for name in VELOCITY if name in values]
        speeds.append(np.linalg.norm(velocity, axis=0) / _GROUND_SPEED_M_S)
    # With no sensor fitted, airspeed is logged as zero.
    if "airspeed" in values and np.nan_to_num(values["airspeed"]).any():
        speeds.append(values["airspeed"] / _AIRSPEED_M_S)
    if not speeds:
        return None
    speed = np.fmax.reduce(speeds)
    is_slow = speed < 1
    for start, stop in find_runs(~(speed >= 1)):
        if start and stop < len(speed) and time_s[stop] - time_s[start] < _MAX_PAUSE_S:
            speed[start:stop], is_slow[start:stop] = 1, False
    is_flying = np.zeros(len(speed), bool)
    for start, stop in find_runs(speed >= 1):
        is_above_runway = np.ones(stop - start, bool)
        if "climb" in values and np.isfinite(values["climb"][start:stop]).mean() > 0.5:
            # A run from or to a standstill includes the runway.
            intervals_s = np.diff(time_s[start:stop], prepend=time_s[start]).clip(max=1)
            height_m = np.cumsum(np.nan_to_num(values["climb"][start:stop]) * intervals_s)
            if start and is_slow[start - 1]:
                is_above_runway &= np.maximum.accumulate(np.abs(height_m)) > _CLEARANCE_M
            if stop < len(speed) and is_slow[stop]:
                height_from_end_m = np.abs(height_m - height_m[-1])
                is_above_runway &= (
                    np.maximum.accumulate(height_from_end_m[::-1])[::-1] > _CLEARANCE_M
                )
        spans_all_ticks = stop - start == len(speed)
        is_long = time_s[stop - 1] - time_s[start] >= _MIN_FLIGHT_S
        is_flying[start:stop] = is_above_runway & (spans_all_ticks or is_long)
    return is_flying
