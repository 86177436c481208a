"""Separation of the objects that share one catalogue number.

Analyst and pre-launch numbers, such as 99999, are reused. Labels alone cannot separate their
objects, because satellites are renamed and designators corrected; so the orbits are compared too.
"""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from skyvigil.io.timestamps import DAY_S
from skyvigil.pol.data.resampling import Array, compute_longitude_mismatch

Indices = NDArray[np.int64]
# A label on fewer sets may be a typing error or a file's title, so it identifies no object.
_MIN_LABELLED_SET_COUNT = 4
# Every pair of objects is compared, so the cost is quadratic in their count.
MAX_OBJECT_COUNT = 300
# Two sources may change a label on different days; a longer overlap means concurrent objects.
_MAX_RELABELLING_OVERLAP_S = 7 * DAY_S
# Two groups of sets are compared where they are within this time of their nearest approach.
_COMPARISON_WINDOW_S = 3 * DAY_S
# Burns turn the orbit plane by up to 0.5°, and the Sun and Moon by up to 0.005° a day.
_MAX_PLANE_CHANGE_DEG, _MAX_PLANE_RATE_DEG_PER_DAY = 0.5, 0.005
_DESIGNATOR = r"^(?:\d\d)?(\d\d)-?([ \d]{2}\d) *([A-Z]{1,3})$"
_UNKNOWN_NAME = r"^(UNKNOWN|TBA|TBATOBEASSIGNED)?$"


@dataclass
class CataloguedObject:
    """The rows of one object among the sets of its catalogue number."""

    rows: Indices  # ascending, and so in time order
    designators: set[str]
    names: set[str]

    def get_label(self) -> str:
        """The designator or, without one, the name."""
        return min(self.designators or self.names)


def normalize_designators(designators: pl.Series) -> pl.Series:
    """The TLE form (98067A) of 1998-067A, 98067A or `98 67  A`; null for any other text."""
    distinct = designators.drop_nulls().unique()
    fields = distinct.str.strip_chars().str.to_uppercase().str.extract_groups(_DESIGNATOR).struct
    launch_number = fields.field("2").str.replace_all(" ", "0")
    normalized = fields.field("1") + launch_number.set(launch_number == "000", None)
    normalized = normalized + fields.field("3")
    return designators.replace_strict(distinct, normalized, default=None, return_dtype=pl.String)


def _normalize_name(name: str | None) -> str | None:
    key = re.sub(r"[\W_]", "", (name or "").upper())
    return None if re.match(_UNKNOWN_NAME, key) else key


def _compute_mismatch(sets: Array, reference_sets: Array) -> tuple[Array, Array]:
    """For each of `sets`, the time (s) to the nearest reference set and their orbits' mismatch.

    A mismatch over 1 is more than one object's manoeuvres explain.
    """
    midpoints_s = (reference_sets[1:, 0] + reference_sets[:-1, 0]) / 2
    nearest = reference_sets[np.searchsorted(midpoints_s, sets[:, 0])]
    separation_s = np.abs(sets[:, 0] - nearest[:, 0])
    own_plane, nearest_plane = (x[:, 1] * np.exp(1j * np.radians(x[:, 2])) for x in (sets, nearest))
    max_change_deg = _MAX_PLANE_CHANGE_DEG + _MAX_PLANE_RATE_DEG_PER_DAY * separation_s / DAY_S
    plane_mismatch = np.abs(own_plane - nearest_plane) / max_change_deg
    return separation_s, np.maximum(compute_longitude_mismatch(sets, nearest), plane_mismatch)


def _compute_match_cost(sets: Array, group: CataloguedObject, other: CataloguedObject) -> float:
    """The mismatch of two groups' orbits, or infinity if they are different objects."""
    designators_differ, names_differ = (
        bool(first and second and first.isdisjoint(second))
        for first, second in ((group.designators, other.designators), (group.names, other.names))
    )
    spans_s = sets[[group.rows[[0, -1]], other.rows[[0, -1]]], 0]
    is_concurrent = spans_s[:, 1].min() - spans_s[:, 0].max() > _MAX_RELABELLING_OVERLAP_S
    if designators_differ and (names_differ or is_concurrent):
        return np.inf
    separation_s, mismatches = _compute_mismatch(sets[group.rows], sets[other.rows])
    is_compared = separation_s <= separation_s.min() + _COMPARISON_WINDOW_S
    mismatch = float(np.median(mismatches[is_compared]))
    # With one designator, a new name in a new slot is a satellite that was sold and moved.
    is_renamed = not is_concurrent and not group.designators.isdisjoint(other.designators)
    labels_conflict = designators_differ or (names_differ and not is_renamed)
    return np.inf if labels_conflict and mismatch > 1 else mismatch


def split_objects(sets: Array, labels: pl.DataFrame) -> list[CataloguedObject]:
    """The distinct objects among one number's `(K, 7)` sets, which are in time order.

    The list is empty if there are more than `MAX_OBJECT_COUNT`.

    Args:
        labels: each set's `designator`, from `normalize_designators`, and `name`.
    """
    rows_by_label: dict[tuple[str | None, str | None], list[int]] = {}
    label_groups = labels.with_row_index().group_by("designator", "name", maintain_order=True)
    for designator, name, rows in label_groups.agg("index").rows():
        rows_by_label.setdefault((designator, _normalize_name(name)), []).extend(rows)
    objects: list[CataloguedObject] = []
    unlabelled_rows = []
    # Complete labels go first, so that a partial one has every object to choose from.
    for label, rows in sorted(rows_by_label.items(), key=lambda item: item[0].count(None)):
        if label == (None, None) or len(rows) < _MIN_LABELLED_SET_COUNT:
            unlabelled_rows += rows
            continue
        designators, names = ({part} if part else set() for part in label)
        group = CataloguedObject(np.sort(rows), designators, names)
        costs = [_compute_match_cost(sets, group, other) for other in objects]
        if min(costs, default=np.inf) == np.inf:
            if len(objects) == MAX_OBJECT_COUNT:
                return []
            objects.append(group)
            continue
        match = objects[int(np.argmin(costs))]
        match.rows = np.union1d(match.rows, group.rows)
        match.designators |= designators
        match.names |= names
    if len(objects) < 2:
        return [CataloguedObject(np.arange(len(sets)), set(), set())]
    # Each remaining set goes to the object whose orbit fits it best. The tolerance of a mismatch
    # grows with the time between two sets, so that time is a cost too.
    remaining = np.array(unlabelled_rows, dtype=np.int64)
    comparisons = [_compute_mismatch(sets[remaining], sets[each.rows]) for each in objects]
    separation_s, mismatches = np.array(comparisons).transpose(1, 0, 2)
    owners = (mismatches + np.log1p(separation_s / _MAX_RELABELLING_OVERLAP_S)).argmin(0)
    for index, each in enumerate(objects):
        each.rows = np.union1d(each.rows, remaining[owners == index])
    return objects
