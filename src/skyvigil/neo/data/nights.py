"""Splitting the frames of one pointing into nights, from their times alone."""

from collections.abc import Sequence

import numpy as np

from skyvigil.neo.astrometry.wcs import Floats

MIN_FRAME_COUNT = 3
# The duration of darkness at midwinter at 60 degrees of latitude.
_MAX_NIGHT_H = 16.0
# One field is rarely observable both before and after a longer gap within one night.
_MAX_CLOUD_GAP_H = 11.0
# Day and twilight together last longer than this outside the polar circles.
_MIN_DAY_H = 6.0
# A spacecraft in low orbit revisits a field after whole revolutions of 1.6 hours. With this
# ratio, none of its gaps below `_MAX_NIGHT_H` is a night boundary.
_MIN_GAP_TO_CADENCE_RATIO = 10.0


def _find_night_boundary(mjd: Floats) -> int | None:
    """Return the index after the longest gap in the sorted `mjd`, if that gap contains a day."""
    gaps_h = np.diff(mjd) * 24
    if not len(gaps_h):
        return None
    longest = int(gaps_h.argmax())
    other_gaps_h = np.delete(gaps_h, longest)
    cadence_h = np.median(other_gaps_h[other_gaps_h > 0]) if other_gaps_h.any() else 0.0
    min_gap_h = _MIN_DAY_H if gaps_h.sum() > _MAX_NIGHT_H else _MAX_CLOUD_GAP_H
    min_gap_h = min(_MAX_NIGHT_H, max(min_gap_h, _MIN_GAP_TO_CADENCE_RATIO * cadence_h))
    return longest + 1 if gaps_h[longest] > min_gap_h else None


def split_nights(mjd: Sequence[float]) -> list[list[int]]:
    """Return the indices into `mjd` of each night, in time order. NaN belongs to no night."""
    times = np.asarray(mjd, np.float64)
    order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    pending, nights = [order] if len(order) else [], []
    while pending:
        indices = pending.pop()
        if boundary := _find_night_boundary(times[indices]):
            pending += [indices[boundary:], indices[:boundary]]
        else:
            nights.append(indices.tolist())
    return nights


def find_searchable_groups(mjd: Sequence[float]) -> list[list[int]]:
    """Return the indices of each night that has enough frames for a search.

    The frames of all other nights form one further group if together they are enough, which is
    how distant objects are observed: once or twice a night.
    """
    nights = split_nights(mjd)
    pooled = [index for night in nights if len(night) < MIN_FRAME_COUNT for index in night]
    return [group for group in [*nights, pooled] if len(group) >= MIN_FRAME_COUNT]
