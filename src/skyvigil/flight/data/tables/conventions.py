"""Units and axes of a table's columns, from its headers and its motion."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.data.tables import axes as frames
from skyvigil.flight.data.tables import scales as estimators
from skyvigil.flight.data.tables.axes import Axes, AxisMap
from skyvigil.flight.data.tables.columns import Columns
from skyvigil.flight.data.tables.headers import QUATERNION, Header, Style
from skyvigil.flight.data.tables.motion import SampledMotion, compute_magnitude, sample_motion
from skyvigil.flight.data.tables.units import DEGREE_RAD
from skyvigil.flight.variables import ATTITUDE, FORCE, GROUND, RATES, VELOCITY

Value = TypeVar("Value")
_SPEEDS = ("airspeed", "gps_speed")
_CENTIMETRE_M = 0.01
MIN_FLIGHT_SPEED_M_S = 5.0
# A crosswind of half the airspeed turns the velocity 30° from the nose. This is about 40°.
_MIN_VELOCITY_ALIGNMENT = 0.75


def get_table_style(headers: Mapping[str, Header]) -> Style:
    styles = {header.style for header in headers.values()}
    return "blackbox" if "blackbox" in styles else "ros" if "ros" in styles else "standard"


def _get_blackbox_scales(headers: Mapping[str, Header]) -> dict[str, float]:
    """Return the units that INAV and Betaflight use in every version."""
    scales = {name: _CENTIMETRE_M for name in (*GROUND, *_SPEEDS) if name in headers}
    if "roll" in headers and headers["roll"].term == "attitude0":
        scales |= dict.fromkeys(ATTITUDE, DEGREE_RAD / 10)
    return scales


def _share_scale(scales: dict[str, float], variables: Sequence[str], inferred: float) -> None:
    """Give `variables` without a unit that of a sibling, or else the `inferred` one."""
    shared = next((scales[variable] for variable in variables if variable in scales), inferred)
    for variable in variables:
        scales.setdefault(variable, shared)


def _infer_angle_scales(cells: Mapping[str, Array], scales: dict[str, float]) -> None:
    angles = {variable: cells[variable] for variable in ATTITUDE if variable in cells}
    inferred = estimators.infer_angle_scale(angles)
    if scales.get("yaw", inferred) == DEGREE_RAD and estimators.has_radian_tilt(angles):
        scales.setdefault("yaw", DEGREE_RAD)
        _share_scale(scales, ATTITUDE[:2], 1.0)
    _share_scale(scales, ATTITUDE, inferred)
    if QUATERNION[1] in cells:
        scales |= dict.fromkeys(ATTITUDE, 1.0)
        _share_scale(scales, QUATERNION, estimators.infer_quaternion_scale(cells))
    # Sideslip is often under a degree, so the angle of attack speaks for both.
    flow_angles = [cells[variable] for variable in ("alpha", "beta") if variable in cells]
    # Radians pass a right angle only briefly, and never half a turn.
    is_degrees = any(
        compute_magnitude(angle) > math.pi / 2 + 0.03
        or compute_magnitude(angle, 0.99) > math.pi + 0.03
        for angle in flow_angles
    )
    _share_scale(scales, ("alpha", "beta"), DEGREE_RAD if is_degrees else 1.0)


def _infer_speed_scales(motion: SampledMotion, axes: Axes, scales: dict[str, float]) -> None:
    velocity_m_s = None
    if axes.world_velocity is not None:
        variables = GROUND if GROUND in motion else VELOCITY
        inferred = estimators.infer_velocity_scale(motion, axes, axes.world_velocity)
        _share_scale(scales, variables, inferred)
        velocity_m_s = axes.world_velocity[:, 1] * scales[variables[0]]
    for variable, scale in estimators.infer_speed_scales(motion, axes, velocity_m_s).items():
        scales.setdefault(variable, scale)
    _share_scale(scales, _SPEEDS, 1.0)
    if ["climb"] in motion:
        speeds_m_s = [motion.means[name] * scales[name] for name in _SPEEDS if [name] in motion]
        expected_m_s = -speeds_m_s[0] * axes.kinematics.gravity[0] if speeds_m_s else None
        expected_m_s = expected_m_s if velocity_m_s is None else -velocity_m_s[2]
        scale = estimators.infer_climb_scale(motion.means["climb"], expected_m_s)
        scales["climb"] = math.copysign(scales.get("climb", scale), scale)


def _apply_map(
    columns: Columns, sources: Sequence[str], axis_map: AxisMap, targets: Sequence[str] = ()
) -> None:
    """Reorder and reverse the columns of `sources`, which then hold `targets` if given."""
    names = [columns.names.pop(variable, None) for variable in sources]
    scales = [columns.scales.pop(variable, 1.0) for variable in sources]
    for target, sign, index in zip(targets or sources, *axis_map, strict=True):
        if (name := names[index]) is not None:
            columns.names[target], columns.scales[target] = name, sign * scales[index]


def _apply_axes(columns: Columns, axes: Axes) -> None:
    if columns.has_quaternion:
        _apply_map(columns, QUATERNION, axes.quaternion)
    columns.scales["roll"] *= axes.frame.roll_sign
    columns.scales["pitch"] *= axes.frame.pitch_sign
    columns.scales["yaw"] *= axes.frame.yaw_sign
    if axes.frame.yaw_offset_rad:
        columns.offsets["yaw"] = axes.frame.yaw_offset_rad
    for variables, axis_map in ((RATES, axes.rates), (FORCE, axes.force)):
        if axis_map:
            _apply_map(columns, variables, axis_map)
    if axes.velocity:
        sources = GROUND if set(GROUND) <= set(columns.names) else VELOCITY
        _apply_map(columns, sources, axes.velocity, VELOCITY if axes.is_body_velocity else GROUND)


def _is_velocity_misaligned(axes: Axes, header: Header | None) -> bool:
    """Return whether a velocity in unnamed axes shows flight that is not along the nose."""
    if axes.world_velocity is None or header is None or header.style not in ("xyz", "ros"):
        return False
    is_flying = compute_magnitude(axes.world_velocity) > MIN_FLIGHT_SPEED_M_S
    return is_flying and axes.velocity_alignment < _MIN_VELOCITY_ALIGNMENT


def _omit_velocity(by_variable: Mapping[str, Value]) -> dict[str, Value]:
    return {variable: value for variable, value in by_variable.items() if variable not in GROUND}


def infer_conventions(
    names: Mapping[str, str],
    headers: Mapping[str, Header],
    given_scales: Mapping[str, float],
    time_s: Array,
    cells: Mapping[str, Array],
) -> Columns:
    """Return the mapping under which a table's state columns are in SI and standard axes.

    A velocity that fits no known axes is omitted.

    Args:
        names: each state variable's column, going by its name. Components may be reassigned.
        headers: the interpretation of those names that the vocabulary has.
        given_scales: the unsigned units that need no inference.
        time_s: the time of each row.
        cells: each variable's numbers.
    """
    style = get_table_style(headers)
    is_blackbox = style == "blackbox"
    scales = (_get_blackbox_scales(headers) if is_blackbox else {}) | dict(given_scales)
    _infer_angle_scales(cells, scales)
    motion = sample_motion(time_s, cells)
    has_attitude = ATTITUDE[:2] in motion or QUATERNION[1:] in motion
    kinematics = frames.compute_kinematics(motion, scales) if has_attitude else None
    _share_scale(scales, RATES, estimators.infer_rate_scale(motion, kinematics, is_blackbox))
    axes = frames.infer_axes(motion, headers, scales, style) if has_attitude else None
    if axes and _is_velocity_misaligned(axes, headers.get("vn")):
        # Its axes are, for example, Earth-centred, and would give a meaningless body velocity.
        names, headers, cells = (
            _omit_velocity(names),
            _omit_velocity(headers),
            _omit_velocity(cells),
        )
        return infer_conventions(names, headers, given_scales, time_s, cells)
    if FORCE in motion:
        _share_scale(scales, FORCE, estimators.infer_force_scale(motion, axes, is_blackbox))
    columns = Columns(dict(names), scales)
    if axes:
        _infer_speed_scales(motion, axes, scales)
        _apply_axes(columns, axes)
    else:
        for variables in (RATES, FORCE):
            if header := headers.get(variables[0]):
                _apply_map(columns, variables, frames.get_body_map(header.style))
    scaled = [*columns.names, *(ATTITUDE if columns.has_quaternion else ())]
    columns.scales = {variable: float(scales.get(variable, 1.0)) for variable in scaled}
    return columns
