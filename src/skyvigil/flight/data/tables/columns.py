"""The mapping between a table's columns and a model's variables, in both directions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skyvigil.flight.data import rotations
from skyvigil.flight.data.logs.streams import Array, Stream
from skyvigil.flight.data.tables.headers import QUATERNION
from skyvigil.flight.variables import ATTITUDE, GROUND, VELOCITY

# Version 2 reads rows of units. A version 1 model was trained without them, so it ignores them.
CURRENT_VERSION = 2
# Rounding stays well within this fraction; interpolation through a change of sign does not.
_QUATERNION_NORM_TOLERANCE = 0.25


@dataclass
class Columns:
    """For each variable, its column and the conversion `SI value = scale * cell + offset`.

    A quaternion's components are scaled and converted to Euler angles, to which the scales and
    offsets of `ATTITUDE` then apply.
    """

    names: dict[str, str] = field(default_factory=dict)  # by variable; "time" is one
    scales: dict[str, float] = field(default_factory=dict)  # negative for a reversed axis
    controls: list[str] = field(default_factory=list)
    offsets: dict[str, float] = field(default_factory=dict)
    missing: list[float] | None = None  # `missing=`, if it was given
    version: int = 1
    # The rest describes one file, and is not stored.
    is_provisional: bool = False  # inferred without any flight, so no guide to other tables
    unsigned_angles: list[str] = field(default_factory=list)  # from 0 to a whole turn
    quaternion_samples: Stream | None = None  # the cells of `QUATERNION`, in time order

    def convert_to_card(self) -> dict[str, Any]:
        """Return the fields that a checkpoint stores."""
        stored = "names", "scales", "controls", "offsets", "missing", "version"
        return {name: getattr(self, name) for name in stored}

    @property
    def has_quaternion(self) -> bool:
        return QUATERNION[1] in self.names

    def convert_to_si(self, variable: str, cells: Array) -> Array:
        return cells * self.scales.get(variable, 1.0) + self.offsets.get(variable, 0.0)

    def convert_from_si(self, variable: str, values: Array) -> Array:
        return (values - self.offsets.get(variable, 0.0)) / self.scales.get(variable, 1.0)


def assemble_quaternion(components: Mapping[str, Array]) -> Array:
    """Return `(4, N)` quaternions. If the scalar part is absent, it is the non-negative root."""
    vector = np.stack([components[name] for name in QUATERNION[1:]])
    if QUATERNION[0] in components:
        return np.concatenate([components[QUATERNION[0]][None], vector])
    return np.concatenate([np.sqrt((1 - np.square(vector).sum(0)).clip(0))[None], vector])


def decode_variables(columns: Columns, cells: Mapping[str, Array]) -> dict[str, Array]:
    """Convert each variable's `cells` to SI and standard axes, with attitude as Euler angles."""
    values = {variable: columns.convert_to_si(variable, cells[variable]) for variable in cells}
    if not columns.has_quaternion:
        return values
    quaternion = assemble_quaternion({n: values.pop(n) for n in QUATERNION if n in values})
    is_valid = np.abs(np.linalg.norm(quaternion, axis=0) - 1) < _QUATERNION_NORM_TOLERANCE
    angles = np.where(is_valid, rotations.convert_to_euler(quaternion), np.nan)
    for variable, angle in zip(ATTITUDE, angles, strict=True):
        values[variable] = rotations.wrap_angle(columns.convert_to_si(variable, angle))
    return values


def _encode_attitude(
    columns: Columns, angles: Array, start_time_s: Array, is_unsigned: NDArray[np.bool_]
) -> dict[str, Array]:
    """Return the cells of `(3, N)` predicted `angles`, in the range or hemisphere of the input."""
    scales = np.array([[columns.scales.get(variable, 1.0)] for variable in ATTITUDE])
    offsets = np.array([[columns.offsets.get(variable, 0.0)] for variable in ATTITUDE])
    radians = np.sign(scales) * (angles - offsets)
    if not columns.has_quaternion:
        is_converted = (scales < 0) | (offsets != 0)
        radians = np.where(is_converted, rotations.wrap_angle(radians), radians)
        is_unsigned = is_unsigned & ~is_converted
        is_unsigned[[variable in columns.unsigned_angles for variable in ATTITUDE]] = True
        radians[is_unsigned] %= 2 * math.pi
        return dict(zip(ATTITUDE, radians / np.abs(scales), strict=True))
    components = zip(QUATERNION, rotations.convert_to_quaternion(radians), strict=True)
    cells = np.stack([columns.convert_from_si(*component) for component in components])
    # q and -q are one attitude. An implied scalar part is non-negative.
    alignment = cells[0]
    if (samples := columns.quaternion_samples) is not None:
        latest = (np.searchsorted(samples.time_s, start_time_s, "right") - 1).clip(0)
        alignment = (cells * samples.values[latest].T).sum(0)
    return dict(zip(QUATERNION, cells * np.copysign(1, alignment), strict=True))


def encode_predictions(
    columns: Columns,
    state: Mapping[str, Array],
    half_widths: Mapping[str, Array],
    start_time_s: Array,
    is_unsigned: NDArray[np.bool_],
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the state columns and the interval columns, in the table's names, units and axes.

    Args:
        state: each state variable's `(N,)` predictions, in SI.
        half_widths: half of their 90% intervals.
        start_time_s: the time from which each prediction starts.
        is_unsigned: `(3, N)` flags of the angles to write from 0 to a whole turn.
    """
    angles = np.stack([state[variable] for variable in ATTITUDE])
    cells = _encode_attitude(columns, angles, start_time_s, is_unsigned)
    values = {variable: state[variable] for variable in state if variable not in ATTITUDE}
    widths = dict(half_widths)
    if set(GROUND) <= set(columns.names) and set(VELOCITY) <= set(state):
        matrix = rotations.compute_body_to_world(angles)
        velocity, width = (
            np.stack([by_variable[axis] for axis in VELOCITY]) for by_variable in (state, widths)
        )
        ground_widths = np.sqrt(np.square(matrix * width).sum(1))
        widths |= dict(zip(GROUND, ground_widths, strict=True))
        values |= dict(zip(GROUND, (matrix * velocity).sum(1), strict=True))
    cells |= {variable: columns.convert_from_si(variable, values[variable]) for variable in values}
    table, intervals = {}, {}
    if columns.has_quaternion or "pitch" in columns.names:
        intervals["tilt_within"] = widths["pitch"] / abs(columns.scales.get("pitch", 1.0))
    for variable in cells:
        if name := columns.names.get(variable):
            table[name] = cells[variable]
            if variable in values:
                half_width = widths[variable] / abs(columns.scales.get(variable, 1.0))
                intervals[f"{name}_low"] = table[name] - half_width
                intervals[f"{name}_high"] = table[name] + half_width
    return table, intervals
