"""Inference of a table's axes: the convention under which its motion obeys flight kinematics.

Each candidate has a cost. Its prior part comes from the column names. The rest measures how much
the gyros, accelerometers and velocity contradict the attitude, and whether the aircraft turns
towards its lower wing, pitches up under load and climbs with its nose up.
Without evidence, the names decide.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from skyvigil.flight.data import rotations
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.data.tables.columns import assemble_quaternion
from skyvigil.flight.data.tables.headers import COMPASS_TERMS, QUATERNION, Header, Style
from skyvigil.flight.data.tables.motion import (
    SampledMotion,
    compute_correlation,
    compute_mismatch,
    smooth_signal,
)
from skyvigil.flight.variables import ATTITUDE, FORCE, G_M_S2, GROUND, RATES, VELOCITY


class AxisMap(NamedTuple):
    """Standard component i is `signs[i]` times the table's component `order[i]`."""

    signs: tuple[int, ...]
    order: tuple[int, ...] = (0, 1, 2)

    def apply(self, vectors: Array) -> Array:
        signs = np.reshape(self.signs, (-1,) + (1,) * (vectors.ndim - 1))
        return np.asarray(signs * vectors[list(self.order)])


class AttitudeFrame(NamedTuple):
    """The conversion of a table's Euler angles."""

    pitch_sign: int
    yaw_sign: int
    yaw_offset_rad: float = 0.0
    roll_sign: int = 1


# Body axes forward, right, down and forward, left, up; world axes by compass direction.
FRD = NED = AxisMap((1, 1, 1))
FLU = NWU = AxisMap((1, -1, -1))
RFU = ENU = AxisMap((1, 1, -1), (1, 0, 2))
NEU = AxisMap((1, 1, -1))
# Simulators whose y axis is up: east-up-south (X-Plane), east-up-north and north-up-east.
_Y_UP_MAPS = (
    AxisMap((-1, 1, -1), (2, 0, 1)),
    AxisMap((1, 1, -1), (2, 0, 1)),
    AxisMap((1, 1, -1), (0, 2, 1)),
)
_BODY_MAPS = [*(AxisMap(signs) for signs in product((1, -1), repeat=3)), RFU]
STANDARD_FRAME = AttitudeFrame(1, 1)
_ENU_FRAME = AttitudeFrame(-1, -1, math.pi / 2)
_NWU_FRAME = AttitudeFrame(-1, -1)
_BLACKBOX_FRAME = AttitudeFrame(-1, 1)
# Microsoft Flight Simulator's bank is positive to the left, and its pitch nose down.
_LEFT_BANK_FRAME = AttitudeFrame(-1, 1, roll_sign=-1)
_WORLD_MAPS = {STANDARD_FRAME: NED, _ENU_FRAME: ENU, _NWU_FRAME: NWU}
_EULER_ONLY_FRAMES = _BLACKBOX_FRAME, AttitudeFrame(1, -1, math.pi / 2), AttitudeFrame(1, -1)
SCALAR_FIRST = AxisMap((1, 1, 1, 1), (0, 1, 2, 3))
_SCALAR_LAST_ORDER = (3, 0, 1, 2)

# Prior costs. One axis that plainly contradicts the motion costs about 1.
_COMMON_COST, _UNUSUAL_COST, _RARE_COST = 0.15, 0.3, 0.45
# An accelerometer whose z axis opposes the gyros' is plausible: load factor is positive upwards.
_OPPOSED_FORCE_COST = 0.35
_TURN_WEIGHT, _LOAD_WEIGHT, _CLIMB_WEIGHT, _SPEED_WEIGHT = 0.6, 0.6, 0.4, 0.25
# About 3 s, which is longer than a period of the Dutch roll.
TURN_INTERVALS = 12
# Evidence from this many intervals counts half.
_EVIDENCE_INTERVALS = 30
# Smaller signals and correlations than these are no evidence.
_RATE_NOISE_RAD_S, _ACCELERATION_NOISE_M_S2, _ANGLE_NOISE_RAD = 0.02, 0.3, 0.03
_MIN_CORRELATION = 0.3
# Specific force points upwards on average. A smaller fraction means that gravity was removed.
_MIN_UPWARD_FRACTION = 0.3


@dataclass
class Kinematics:
    """What the attitude implies for each interval of a `SampledMotion`."""

    angles: Array  # (3, 3, K) roll, pitch and yaw at the start, middle and end
    duration_s: Array
    gyro_yaw_rate: Array | None = None  # (K,) in rad/s, for a table without a heading

    @cached_property
    def rates(self) -> Array:
        initial, final = (
            rotations.convert_to_quaternion(self.angles[:, sample_index]) for sample_index in (0, 2)
        )
        return rotations.compute_rotation_vector(initial, final) / self.duration_s

    @cached_property
    def matrices(self) -> Array:
        """`(3, 3, 3, K)`: world axis, body axis, sample, interval."""
        return rotations.compute_body_to_world(self.angles.reshape(3, -1)).reshape(3, 3, 3, -1)

    @property
    def gravity(self) -> Array:
        return self.matrices[2, :, 1]

    def compute_turns(self) -> tuple[Array, Array]:
        """Return the sideways part of gravity and the yaw rate, without the Dutch roll."""
        yaw_rate = self.rates[2] if self.gyro_yaw_rate is None else self.gyro_yaw_rate
        bank, yaw_rate = smooth_signal(np.stack([self.gravity[1], yaw_rate]), TURN_INTERVALS)
        return bank, yaw_rate

    def rotate_to_world(self, samples: Array) -> Array:
        """Return `(3, 3, K)` samples of a body vector in world axes."""
        return np.asarray((self.matrices * samples).sum(1))

    def compute_force_scale(self, force: Array) -> float | None:
        """Return the scale at which `(3, K)` specific `force` carries the weight on average."""
        upward = -(self.gravity * force).sum(0).mean()
        is_plausible = upward > _MIN_UPWARD_FRACTION * np.median(np.linalg.norm(force, axis=0))
        return float(G_M_S2 / upward) if is_plausible else None

    def compute_acceleration(self, force: Array) -> Array | None:
        """Return the `(3, K)` world acceleration in m/s² for specific `force` in any unit."""
        if (scale := self.compute_force_scale(force)) is None:
            return None
        world = scale * (self.matrices[:, :, 1] * force).sum(1)
        return np.asarray(world + np.array([[0], [0], [G_M_S2]]))


@dataclass
class Axes:
    """A candidate convention. A map is None where the table lacks one of the components."""

    frame: AttitudeFrame
    quaternion: AxisMap
    kinematics: Kinematics
    cost: float
    rates: AxisMap | None = None
    force: AxisMap | None = None
    velocity: AxisMap | None = None
    is_body_velocity: bool = False
    world_velocity: Array | None = None  # (3, 3, K) north, east and down, in the table's unit
    velocity_alignment: float = 1.0  # the mean cosine between the velocity and the nose


def get_body_map(style: Style) -> AxisMap:
    return FLU if style in ("ros", "blackbox") else FRD


def compute_kinematics(
    motion: SampledMotion,
    scales: Mapping[str, float],
    frame: AttitudeFrame = STANDARD_FRAME,
    quaternion: AxisMap = SCALAR_FIRST,
) -> Kinematics:
    if QUATERNION[1:] in motion:
        components = {n: motion.samples[n] * scales[n] for n in QUATERNION if n in motion.samples}
        angles = rotations.convert_to_euler(quaternion.apply(assemble_quaternion(components)))
    else:
        zeros = np.zeros_like(motion.samples["roll"])
        angles = np.stack([motion.samples.get(n, zeros) * scales.get(n, 1.0) for n in ATTITUDE])
    angles[0] *= frame.roll_sign
    angles[1] *= frame.pitch_sign
    angles[2] = frame.yaw_sign * angles[2] + frame.yaw_offset_rad
    return Kinematics(angles, motion.duration_s)


def _generate_attitude_candidates(
    style: Style, quaternion: Header | None, has_compass_heading: bool
) -> Iterator[tuple[AttitudeFrame, AxisMap, float]]:
    """Yield each frame, quaternion layout and prior cost. Among equal costs the first wins."""
    frames = [*_WORLD_MAPS, *(() if quaternion else _EULER_ONLY_FRAMES)]
    blackbox_frame = _NWU_FRAME if quaternion else _BLACKBOX_FRAME
    expected = {"ros": _ENU_FRAME, "blackbox": blackbox_frame}.get(style, STANDARD_FRAME)
    layouts = {SCALAR_FIRST: 0.0}
    if quaternion:
        if quaternion.style == "indexed":
            layouts[SCALAR_FIRST._replace(order=_SCALAR_LAST_ORDER)] = _COMMON_COST
        # The conjugate rotates from world to body axes.
        layouts |= {
            layout._replace(signs=(1, -1, -1, -1)): cost + _UNUSUAL_COST
            for layout, cost in layouts.items()
        }
    for frame, (layout, cost) in product(frames, layouts.items()):
        is_common = frame in _WORLD_MAPS and (quaternion or style != "standard")
        frame_cost = _COMMON_COST if is_common else _RARE_COST
        yield frame, layout, cost + frame_cost * (frame != expected)
    # The angles alone fit its mirror image `_NWU_FRAME` equally, but a compass runs clockwise.
    if has_compass_heading and style == "standard":
        yield _LEFT_BANK_FRAME, SCALAR_FIRST, _UNUSUAL_COST


def _compute_evidence(cause: Array, response: Array, noise: float = _ANGLE_NOISE_RAD) -> float:
    """Return from -1 to 1 how clearly `response` follows `cause`."""
    correlation = compute_correlation(cause, response)
    if abs(correlation) < _MIN_CORRELATION:
        return 0.0
    amplitude = float(np.sqrt(np.square(cause).mean()))
    support = len(cause) / (len(cause) + _EVIDENCE_INTERVALS)
    return correlation * support * amplitude / (amplitude + noise)


def _compute_load_cost(kinematics: Kinematics, force: Array) -> float:
    """Return the cost of pitching down when the lift exceeds the weight."""
    if (scale := kinematics.compute_force_scale(force)) is None:
        return 0.0
    excess_lift = -scale * force[2] - G_M_S2 * kinematics.gravity[2]
    evidence = _compute_evidence(excess_lift, kinematics.rates[1], _ACCELERATION_NOISE_M_S2)
    return -_LOAD_WEIGHT * evidence


def _compute_flight_cost(motion: SampledMotion, kinematics: Kinematics) -> float:
    """Return the cost of flying inverted, turning outwards, and sinking or speeding nose up."""
    gravity = kinematics.gravity
    cost = (1 - gravity[2].mean()) / 2
    if ["yaw"] in motion or QUATERNION[1:] in motion:
        bank, yaw_rate = kinematics.compute_turns()
        # Turns on the ground have no bank, and would dilute the correlation.
        is_banked = np.abs(bank) >= np.median(np.abs(bank))
        cost -= _TURN_WEIGHT * _compute_evidence(bank[is_banked], yaw_rate[is_banked])
    nose_up = gravity[0].mean() - gravity[0]
    if ["climb"] in motion:
        climb = motion.means["climb"]
        cost -= _CLIMB_WEIGHT * _compute_evidence(nose_up, climb - climb.mean())
    if name := next((n for n in ("airspeed", "gps_speed") if n in motion.samples), None):
        start, _, end = motion.samples[name]
        cost -= _SPEED_WEIGHT * _compute_evidence(nose_up, (start - end) / motion.duration_s)
    return float(cost)


def _get_body_cost(candidate: AxisMap, expected: AxisMap) -> float:
    if candidate == expected:
        return 0.0
    return _COMMON_COST if candidate in (FRD, FLU) else _UNUSUAL_COST


def _list_velocity_candidates(
    header: Header | None, axes: Axes, body_map: AxisMap
) -> dict[tuple[AxisMap, bool], float]:
    """Return the prior cost of each map, and whether it is one of body axes."""
    body = {(axis_map, True): _UNUSUAL_COST * (axis_map != body_map) for axis_map in (FRD, FLU)}
    if header is None or not header.siblings or {"body", "b"} & set(header.qualifiers):
        return body
    if header.style in ("north_east", "blackbox"):
        is_up = header.siblings[2].endswith(("u", "up", "navvel2"))
        return {
            (axis_map, False): _RARE_COST * ((axis_map == NEU) != is_up) for axis_map in (NED, NEU)
        }
    expected = _WORLD_MAPS.get(axes.frame, NED)
    if named := {"ned", "enu"} & set(header.qualifiers):
        expected = ENU if "enu" in named else NED
    world = {
        (axis_map, False): _COMMON_COST * (axis_map != expected)
        for axis_map in (NED, ENU, NWU, NEU)
    }
    world |= {(axis_map, False): _UNUSUAL_COST for axis_map in _Y_UP_MAPS}
    return world | {key: cost + _COMMON_COST for key, cost in body.items()}


def _compute_dynamics_cost(velocity: Array, acceleration: Array | None, duration_s: Array) -> float:
    """Return the mismatch of `acceleration` and the change of `velocity`, whose unit is unknown."""
    if acceleration is None:
        return 0.0
    change = (velocity[:, 2] - velocity[:, 0]) / duration_s
    change = change * np.abs(acceleration).mean() / max(np.abs(change).mean(), 1e-12)
    return compute_mismatch(change, acceleration, _ACCELERATION_NOISE_M_S2) / 2


def _select_velocity(
    motion: SampledMotion, axes: Axes, header: Header | None, body_map: AxisMap
) -> None:
    """Set the velocity map of `axes`, under which the aircraft moves along its nose."""
    samples = motion.stack_samples(GROUND if GROUND in motion else VELOCITY)
    kinematics, acceleration = axes.kinematics, None
    if axes.force:
        acceleration = kinematics.compute_acceleration(axes.force.apply(motion.stack_means(FORCE)))
    nose, best_cost = kinematics.matrices[:, 0, 1], math.inf
    for (candidate, is_body), prior in _list_velocity_candidates(header, axes, body_map).items():
        velocity = candidate.apply(samples)
        velocity = kinematics.rotate_to_world(velocity) if is_body else velocity
        direction = velocity[:, 1] / np.linalg.norm(velocity[:, 1], axis=0).clip(1e-12)
        alignment = float((direction * nose).sum(0).mean())
        cost = prior + 1 - alignment
        path, pitch = (vector[2] - vector[2].mean() for vector in (direction, nose))
        cost += compute_mismatch(path, pitch, _ANGLE_NOISE_RAD) / 2
        cost += _compute_dynamics_cost(velocity, acceleration, motion.duration_s)
        if cost < best_cost:
            best_cost, axes.world_velocity = float(cost), velocity
            axes.velocity, axes.is_body_velocity = candidate, is_body
            axes.velocity_alignment = alignment
    axes.cost += best_cost


def _list_force_candidates(
    motion: SampledMotion, axes: Axes, body_map: AxisMap
) -> dict[AxisMap, float]:
    """Return the prior cost of each map under which specific force points upwards."""
    force = motion.stack_means(FORCE)
    candidates = {
        candidate: _get_body_cost(candidate, body_map)
        for candidate in _BODY_MAPS
        if (axes.kinematics.gravity[2] * candidate.apply(force)[2]).mean() < 0
    }
    best = min(candidates, key=candidates.__getitem__, default=body_map)
    is_specific_force = axes.kinematics.compute_force_scale(best.apply(force)) is not None
    return candidates if is_specific_force else {}


def _evaluate_candidate(
    motion: SampledMotion, axes: Axes, headers: Mapping[str, Header], scales: Mapping[str, float]
) -> dict[AxisMap, float]:
    """Complete `axes` with the best map of each vector. Returns the candidates for force."""
    axes.cost += _compute_flight_cost(motion, axes.kinematics)
    body_map = FRD if axes.frame.pitch_sign > 0 else FLU
    if RATES in motion:
        style = headers["p"].style if "p" in headers else "standard"
        expected = body_map if style == "standard" else get_body_map(style)
        rates = motion.stack_means(RATES) * np.array([[scales[rate]] for rate in RATES])
        # Without yaw, only the roll and pitch rates can be compared.
        count = 3 if ["yaw"] in motion or QUATERNION[1:] in motion else 2
        turning = axes.kinematics.rates[:count]
        costs = {
            axis_map: _get_body_cost(axis_map, expected)
            + compute_mismatch(axis_map.apply(rates)[:count], turning, _RATE_NOISE_RAD_S)
            for axis_map in _BODY_MAPS
        }
        axes.rates = body_map = min(costs, key=costs.__getitem__)
        axes.cost += costs[body_map]
        if count == 2:
            axes.kinematics.gyro_yaw_rate = body_map.apply(rates)[2]
    force_costs = _list_force_candidates(motion, axes, body_map) if FORCE in motion else {}
    if force_costs:
        axes.force = min(force_costs, key=force_costs.__getitem__)
        axes.cost += _OPPOSED_FORCE_COST * (axes.force.signs[2] != body_map.signs[2])
        axes.cost += _compute_load_cost(
            axes.kinematics, axes.force.apply(motion.stack_means(FORCE))
        )
    elif FORCE in motion:
        axes.force = body_map
    if GROUND in motion or VELOCITY in motion:
        _select_velocity(motion, axes, headers.get("vn"), body_map)
    return force_costs


def infer_axes(
    motion: SampledMotion, headers: Mapping[str, Header], scales: Mapping[str, float], style: Style
) -> Axes:
    """Return the convention of least cost. `scales` holds the units of attitude and rates."""
    quaternion = headers.get(QUATERNION[1]) if QUATERNION[1:] in motion else None
    candidates = []
    has_compass_heading = "yaw" in headers and headers["yaw"].term in COMPASS_TERMS
    for frame, layout, cost in _generate_attitude_candidates(
        style, quaternion, has_compass_heading
    ):
        axes = Axes(frame, layout, compute_kinematics(motion, scales, frame, layout), cost)
        candidates.append((axes, _evaluate_candidate(motion, axes, headers, scales)))
    # Rounding makes the first of two equivalent conventions win.
    axes, force_costs = min(candidates, key=lambda pair: round(pair[0].cost, 6))
    if axes.world_velocity is not None and force_costs:
        # Gravity gives only the accelerometer's z axis. The change of velocity gives the others.
        for candidate in force_costs:
            force = candidate.apply(motion.stack_means(FORCE))
            acceleration = axes.kinematics.compute_acceleration(force)
            force_costs[candidate] = (
                math.inf
                if acceleration is None
                else force_costs[candidate] / 3
                + _compute_dynamics_cost(axes.world_velocity, acceleration, motion.duration_s)
            )
        axes.force = min(force_costs, key=force_costs.__getitem__)
    return axes
