"""Selection among a log's redundant sensors, with the ticks on which each one fails its checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TypeVar

import numpy as np

from skyvigil.flight.data.checks import consistency, sensor_faults
from skyvigil.flight.data.checks.motion import Mask, Motion
from skyvigil.flight.data.filters import dilate_mask
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.variables import ATTITUDE, FORCE, GROUND, RATES, UNITS, VELOCITY

Candidate = TypeVar("Candidate")
# A variable that is valid in less of the flight would cost more rows than it is worth.
MIN_COVERAGE = 0.6
# An earlier candidate is preferred unless a later one covers this much more of the flight.
_COVERAGE_MARGIN = 0.05
# A held sample can lag a reset by a tick or two.
_JUMP_MARGIN_TICKS = 2
_VELOCITY_NAMES = (*VELOCITY, "climb")
# By each sensor's first variable.
_SENSOR_NAMES = {"p": "gyro", "ax": "accelerometer", "vn": "velocity", "u": "velocity"}


@dataclass
class Fault:
    """Ticks that a model with any of `variables` must not use."""

    variables: tuple[str, ...]
    ticks: Mask
    cause: str  # completes "because ..."
    # Whether `variables` are to blame, so that the ticks are sound for a model without them.
    is_attributed: bool = False


@dataclass
class Selection:
    values: dict[str, Array] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    # The variables that disagree with the others throughout, and the cause for each group.
    contradicted: dict[tuple[str, ...], str] = field(default_factory=dict)

    def merge_selection(self, other: "Selection") -> None:
        self.values |= other.values
        self.faults += [fault for fault in other.faults if fault.ticks.any()]
        self.contradicted |= other.contradicted

    def stack_valid_values(self, names: Sequence[str]) -> Array | None:
        """Return `(T, len(names))` values with NaN at their faults, or None if one is absent."""
        if not set(names) <= self.values.keys() or tuple(names) in self.contradicted:
            return None
        values = np.stack([self.values[name] for name in names], 1)
        for fault in self.faults:
            if set(fault.variables) & set(names):
                values[fault.ticks] = np.nan
        return values

    def compute_coverage(self, ticks: Mask) -> float:
        """Return the mean fraction of `ticks` in which each variable is present and passes."""
        fractions = []
        for name, column in self.values.items():
            is_valid = np.isfinite(column) & all(name not in names for names in self.contradicted)
            for fault in self.faults:
                is_valid &= ~fault.ticks | (fault.is_attributed and name not in fault.variables)
            fractions.append(is_valid[ticks].mean())
        return float(np.mean(fractions)) if fractions else 1.0


def select_best_candidate(
    candidates: Iterable[Candidate], check: Callable[[Candidate], Selection], ticks: Mask
) -> Selection:
    """Return the first candidate that is valid in nearly as many of `ticks` as any other."""
    best, best_coverage = Selection(), -1.0
    for candidate in candidates:
        selection = check(candidate)
        if (coverage := selection.compute_coverage(ticks)) > best_coverage + _COVERAGE_MARGIN:
            best, best_coverage = selection, coverage
        if best_coverage >= 1 - _COVERAGE_MARGIN:
            break
    return best


def _list_candidates(
    columns: Mapping[str, list[Array]], names: tuple[str, ...], motion: Motion, is_table: bool
) -> list[Selection]:
    """List each sensor that gives all of `names`, with the ticks in which it is frozen."""
    if not set(names) <= columns.keys():
        return []
    candidates = []
    for axes in zip(*(columns[name] for name in names), strict=False):
        values = np.stack(axes, 1)
        frozen = sensor_faults.find_frozen(motion, values)
        # A log holds zeros for a sensor that is not fitted. A table's constant columns are kept.
        present = values[motion.is_checked & np.isfinite(values).all(1)]
        if not is_table and len(present) and (present == present[0]).all():
            frozen = motion.is_checked
        cause = f"the {_SENSOR_NAMES.get(names[0], names[0])} reading is frozen"
        is_ground_speed = names in (GROUND, ("gps_speed",)) and not is_table
        if is_ground_speed and sensor_faults.is_position_unaided(motion, values):
            frozen, cause = motion.is_checked, "the ground speed stays near zero in flight"
        variables = (*GROUND, *_VELOCITY_NAMES) if names in (GROUND, VELOCITY) else names
        fault = Fault(variables, frozen, cause, is_attributed=True)
        candidates.append(Selection(dict(zip(names, axes, strict=True)), [fault]))
    return candidates


def _merge_selections(*parts: Selection) -> Selection:
    merged = Selection()
    for part in parts:
        merged.merge_selection(part)
    return merged


def _check_gyros(gyros: Selection, motion: Motion) -> Selection:
    result = consistency.check_attitude(motion, gyros.stack_valid_values(RATES))
    selection = _merge_selections(gyros)
    jumps = dilate_mask(result.jumps, _JUMP_MARGIN_TICKS)
    selection.faults += [
        Fault(ATTITUDE, jumps, "the attitude jumps faster than the aircraft turns"),
        Fault(ATTITUDE, result.drifts & ~jumps, "the attitude and the gyros disagree"),
    ]
    if result.is_systematic:
        selection.contradicted[RATES] = "the gyros and the attitude disagree throughout"
    return selection


def _get_world_velocity(selection: Selection, motion: Motion) -> Array | None:
    if (velocity := selection.stack_valid_values(GROUND)) is not None:
        return velocity
    velocity = selection.stack_valid_values(VELOCITY)
    return motion.rotate_to_world(velocity) if velocity is not None and motion.has_heading else None


def _check_velocity(selection: Selection, motion: Motion, attitude_faults: Mask) -> Selection:
    """Add the faults that the velocity and the accelerometers in `selection` show."""
    velocity, force = _get_world_velocity(selection, motion), selection.stack_valid_values(FORCE)
    if velocity is None or not motion.has_heading:
        return selection
    variables = (*GROUND, *_VELOCITY_NAMES)
    heading_errors = consistency.find_heading_errors(motion, velocity, force, attitude_faults)
    is_checked = motion.is_checked & ~attitude_faults & ~heading_errors
    result = consistency.check_velocity(replace(motion, is_checked=is_checked), velocity, force)
    jumps = dilate_mask(result.jumps, _JUMP_MARGIN_TICKS)
    cause = "the velocity and the accelerometers disagree"
    selection.faults += [
        Fault(VELOCITY, heading_errors, "the heading is wrong on one side of a reset"),
        Fault(variables, jumps, "the velocity jumps faster than the aircraft accelerates"),
        Fault((*variables, *FORCE), result.drifts & ~jumps, cause),
    ]
    if result.is_systematic:
        selection.contradicted[FORCE] = f"{cause} throughout"
    return selection


def _estimate_ground_velocity(selection: Selection, motion: Motion) -> Array | None:
    """Return the velocity in world axes, or else the ground speed along the heading."""
    if (velocity := _get_world_velocity(selection, motion)) is not None:
        return velocity
    if (speed := selection.stack_valid_values(["gps_speed"])) is None or not motion.has_heading:
        return None
    _, pitch, yaw = motion.angles.T
    direction: Array = np.stack([np.cos(yaw), np.sin(yaw), -np.tan(pitch.clip(-1, 1))], 1)
    return speed * direction


def _check_airspeed(
    pitot: Selection, velocity: Array | None, motion: Motion, is_table: bool
) -> Selection:
    selection, airspeed = _merge_selections(pitot), pitot.values["airspeed"]
    if velocity is None or sensor_faults.is_position_unaided(motion, velocity):
        return selection
    # A table may hold zeros for a pitot that is not fitted.
    if np.nan_to_num(airspeed[motion.is_checked]).any():
        is_frozen = pitot.faults[0].ticks
        healthy_motion = replace(motion, is_checked=motion.is_checked & ~is_frozen)
        ticks = sensor_faults.find_airspeed_faults(healthy_motion, airspeed, velocity, not is_table)
        cause = "the ground speed contradicts the airspeed under any steady wind"
        selection.faults.append(Fault(("airspeed",), ticks, cause, is_attributed=True))
    return selection


def select_sensors(columns: Mapping[str, list[Array]], motion: Motion, is_table: bool) -> Selection:
    """Select one of each variable's candidate `columns`, which are in order of preference."""
    ticks, selection = motion.is_checked, Selection()

    def list_candidates(*names: str) -> list[Selection]:
        return _list_candidates(columns, names, motion, is_table)

    gyros = list_candidates(*RATES) or [Selection()]
    kinematic = [
        series for name in (*RATES, *GROUND, *VELOCITY) for series in columns.get(name, ())
    ]
    frozen = sensor_faults.find_frozen_attitude(motion, kinematic)
    selection.faults.append(Fault(ATTITUDE, dilate_mask(frozen, 1), "the attitude is frozen"))
    live_motion = replace(motion, is_checked=ticks & ~dilate_mask(frozen, 1))
    selection.merge_selection(
        select_best_candidate(gyros, lambda gyro: _check_gyros(gyro, live_motion), ticks)
    )
    attitude_faults = np.zeros_like(ticks)
    for fault in selection.faults:
        attitude_faults |= fault.ticks & (fault.variables == ATTITUDE)
    pairs = product(
        list_candidates(*GROUND) or list_candidates(*VELOCITY) or [Selection()],
        list_candidates(*FORCE) or [Selection()],
    )
    selection.merge_selection(
        select_best_candidate(
            pairs, lambda p: _check_velocity(_merge_selections(*p), motion, attitude_faults), ticks
        )
    )
    for name in columns:
        if name not in selection.values and name != "airspeed":
            # A table's other columns may be anything, such as a mode that rightly stays constant.
            unchecked = [Selection({name: column}) for column in columns[name]]
            candidates = list_candidates(name) if name in UNITS else unchecked
            selection.merge_selection(select_best_candidate(candidates, _merge_selections, ticks))
    velocity, pitots = _estimate_ground_velocity(selection, motion), list_candidates("airspeed")
    selection.merge_selection(
        select_best_candidate(
            pitots, lambda p: _check_airspeed(p, velocity, motion, is_table), ticks
        )
    )
    selection.values = {name: selection.values[name] for name in columns}
    return selection
