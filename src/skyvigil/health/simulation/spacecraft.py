"""Closed-loop attitude control of a small satellite, batched over runs. SI units."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

ROW_S = 4.0
MODES = ("pointing", "slew", "unloading")
# Each fault kind, with the hardware units that it can affect.
FAULTS = {
    "gyro_bias": ("gyro_x", "gyro_y", "gyro_z", "gyro_spare"),
    "gyro_drift": ("gyro_x", "gyro_y", "gyro_z", "gyro_spare"),
    "gyro_stuck": ("gyro_x", "gyro_y", "gyro_z", "gyro_spare"),
    "wheel_friction": ("wheel_1", "wheel_2", "wheel_3", "wheel_4"),
    "wheel_failure": ("wheel_1", "wheel_2", "wheel_3", "wheel_4"),
    "magnetometer": ("mag_x", "mag_y", "mag_z"),
    "magnetorquer": ("torquer_x", "torquer_y", "torquer_z"),
    "star_loss": ("star",),
}
INERTIA_KG_M2 = (2.0, 2.4, 1.6)
_STEP_S = 2.0
_SETTLING_ROWS = 20
_ORBIT_S = 5670.0
_WHEEL_KG_M2 = 1e-3
_WHEEL_BIAS_NMS = 0.15
_MOTOR_NM_PER_A = 0.03
_GYRO_NOISE_RAD_S = 2e-5


@dataclass
class Failures:
    """The failure of each run, as `(R,)` tensors. A run whose `kind` is -1 stays healthy."""

    kind: Tensor  # index into FAULTS
    unit: Tensor
    start_row: Tensor
    severity: Tensor  # from 0, barely visible, to 1, obvious
    growth_rows: Tensor  # rows over which friction grows e-fold; infinite for a step


def build_wheel_axes(like: Tensor) -> Tensor:
    """Return the `(4, 3)` spin axes of the reaction wheels, in a pyramid configuration."""
    return like.new_tensor([[1, 1, 1], [-1, 1, 1], [-1, -1, 1], [1, -1, 1]]) / math.sqrt(3)


def multiply_quaternions(p: Tensor, q: Tensor) -> Tensor:
    """Return the Hamilton product of `(R, 4)` scalar-first quaternions."""
    vector = p[:, :1] * q[:, 1:] + q[:, :1] * p[:, 1:] + torch.linalg.cross(p[:, 1:], q[:, 1:])
    return torch.cat([p[:, :1] * q[:, :1] - (p[:, 1:] * q[:, 1:]).sum(1, keepdim=True), vector], 1)


def _invert_quaternion(q: Tensor) -> Tensor:
    return torch.cat([q[:, :1], -q[:, 1:]], 1)


def _rotate_attitude(q: Tensor, angle: Tensor) -> Tensor:
    half = angle.norm(dim=1, keepdim=True) / 2
    return multiply_quaternions(
        q, torch.cat([half.cos(), angle / 2 * torch.sinc(half / math.pi)], 1)
    )


def _compute_relative_rotation(start: Tensor, end: Tensor) -> Tensor:
    """Return the `(R, 3)` small-angle rotation from `start` to `end`, in the body frame."""
    change = multiply_quaternions(_invert_quaternion(start), end)
    return 2 * change[:, 1:] * change[:, :1].sign()


def rotate_to_body(q: Tensor, vector: Tensor) -> Tensor:
    double_cross = 2 * torch.linalg.cross(vector, q[:, 1:])
    rotated: Tensor = vector + q[:, :1] * double_cross + torch.linalg.cross(double_cross, q[:, 1:])
    return rotated


def integrate_step(
    q: Tensor,
    rate: Tensor,
    wheels: Tensor,
    wheel_torque: Tensor,
    external_torque: Tensor,
    step_s: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Integrate Euler's equations by one RK4 step; return attitude, body rate and wheel momenta."""
    inertia, axes = rate.new_tensor(INERTIA_KG_M2), build_wheel_axes(rate)
    stored_momentum, reaction = wheels @ axes, wheel_torque @ axes

    def compute_derivative(state: Tensor, elapsed_s: float) -> Tensor:
        body_rate = state[:, 4:]
        gyroscopic = torch.linalg.cross(
            body_rate, inertia * body_rate + stored_momentum + elapsed_s * reaction
        )
        q_derivative = (
            multiply_quaternions(state[:, :4], torch.nn.functional.pad(body_rate, (1, 0))) / 2
        )
        return torch.cat([q_derivative, (external_torque - reaction - gyroscopic) / inertia], 1)

    state, half = torch.cat([q, rate], 1), step_s / 2
    k1 = compute_derivative(state, 0)
    k2 = compute_derivative(state + half * k1, half)
    k3 = compute_derivative(state + half * k2, half)
    state = state + step_s / 6 * (
        k1 + 2 * (k2 + k3) + compute_derivative(state + step_s * k3, step_s)
    )
    return torch.nn.functional.normalize(state[:, :4]), state[:, 4:], wheels + step_s * wheel_torque


def _compute_magnetic_field_t(phase: Tensor) -> Tensor:
    """Return the `(R, 3)` inertial magnetic field in tesla of an axial dipole, on a polar orbit."""
    zero = torch.zeros_like(phase)
    return 2.4e-5 * torch.cat(
        [-1.5 * (2 * phase).sin(), zero + 0.2, 1.5 * (2 * phase).cos() - 0.5], 1
    )


def fly(failures: Failures, rows: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Simulate `rows` telemetry rows for each run; return each channel's `(R, rows)` readings."""
    runs, device = len(failures.kind), failures.kind.device

    def draw_samples(sample: Callable[..., Tensor], size: int) -> Tensor:
        return sample(runs, size, generator=generator, device=device, dtype=torch.float64)

    def draw_normal(size: int) -> Tensor:
        return draw_samples(torch.randn, size)

    def draw_uniform(size: int = 1) -> Tensor:
        return draw_samples(torch.rand, size)

    severity = failures.severity[:, None].double()
    fault_masks = {
        kind: (
            (failures.kind == code)[:, None]
            & (failures.unit[:, None] == torch.arange(len(units), device=device))
        ).double()
        for code, (kind, units) in enumerate(FAULTS.items())
    }
    signed_magnitude = draw_normal(1).sign() * 30**severity
    q = torch.nn.functional.normalize(draw_normal(4))
    estimate, target, last_star = q, q, q
    axes, inertia = build_wheel_axes(q), q.new_tensor(INERTIA_KG_M2)
    gyro_axes = torch.cat([torch.eye(3, dtype=q.dtype, device=device), axes[:1]])
    allocation_matrix, null_vector = torch.linalg.pinv(axes), q.new_tensor([1, -1, 1, -1])
    rate, slew = 0 * draw_normal(3), 0 * draw_normal(3)
    wheels = _WHEEL_BIAS_NMS * null_vector + 0.03 * draw_normal(3) @ allocation_matrix
    gyro_offset, drag = 0.3 * _GYRO_NOISE_RAD_S * draw_normal(4), 2e-5 * draw_normal(3)
    bearing, phase = 1 + 0.03 * draw_normal(4), 2 * math.pi * draw_uniform()
    gyros, mean_rate, mode, planned_rate = 0 * draw_normal(4), rate, 0 * draw_uniform(), slew
    frozen, bearing_c = gyros, 20 + draw_normal(4)
    records = []
    for step in range(-2 * _SETTLING_ROWS, 2 * rows):
        rows_since_onset = step / 2 - failures.start_row[:, None]
        active = {kind: mask * (rows_since_onset >= 0) for kind, mask in fault_masks.items()}
        phase = phase + 2 * math.pi * _STEP_S / _ORBIT_S
        is_eclipse = (phase.cos() < -0.4).double()

        # Sensors
        frozen = torch.where(rows_since_onset <= 0, gyros, frozen)
        error = (
            _GYRO_NOISE_RAD_S
            * signed_magnitude
            * (3 * active["gyro_bias"] + 0.1 * (rows_since_onset + 10) * active["gyro_drift"])
        )
        gyros = mean_rate @ gyro_axes.t() + gyro_offset + error + _GYRO_NOISE_RAD_S * draw_normal(4)
        gyros = gyros.lerp(frozen, active["gyro_stuck"])
        stars = (
            (
                (22 + 4 * is_eclipse) * (1 - active["star_loss"] * (0.35 + 0.9 * severity))
                + 2 * draw_normal(1)
            )
            .round()
            .clamp_min(0)
        )
        is_tracking = (stars >= 5).double()
        star = _rotate_attitude(q, 2e-5 * draw_normal(3))
        predicted = _rotate_attitude(estimate, gyros[:, :3] * _STEP_S)
        star_rate = (_compute_relative_rotation(last_star, star) / _STEP_S).lerp(
            gyros[:, :3], 1 - is_tracking
        )
        estimate, last_star = (
            _rotate_attitude(
                predicted, 0.5 * is_tracking * _compute_relative_rotation(predicted, star)
            ),
            star,
        )
        field, model_field = (
            rotate_to_body(q, _compute_magnetic_field_t(phase)),
            rotate_to_body(estimate, _compute_magnetic_field_t(phase)),
        )
        magnetometer = field + 1e-7 * (
            draw_normal(3) + 3 * signed_magnitude * active["magnetometer"]
        )

        # Guidance and control
        is_change = draw_uniform() < 1 / 60
        mode = torch.where(is_change, (5 * draw_uniform() - 2).floor().clamp_min(0), mode)
        planned_rate = torch.where(is_change, 0.003 * draw_normal(3), planned_rate)
        slew_change = (planned_rate * (mode == 1) - slew).clamp(-4e-4, 4e-4)
        target, slew = _rotate_attitude(target, slew * _STEP_S), slew + slew_change
        pointing = _compute_relative_rotation(target, estimate)
        stored_momentum = wheels @ axes
        demand = inertia * (slew_change / _STEP_S - 0.005 * pointing - 0.13 * (gyros[:, :3] - slew))
        demand = demand + torch.linalg.cross(gyros[:, :3], inertia * gyros[:, :3] + stored_momentum)
        null_space_torque = (
            0.005 * (_WHEEL_BIAS_NMS - wheels @ null_vector[:, None] / 4) * null_vector
        )
        command = (null_space_torque - demand @ allocation_matrix).clamp(-5e-3, 5e-3)
        gain = torch.where(mode == 2, 4e-3, 1e-3)
        dipole = (
            gain
            * torch.linalg.cross(stored_momentum, magnetometer)
            / magnetometer.square().sum(1, keepdim=True)
        ).clamp(-5, 5)

        # Actuators. The wheel driver compensates for friction, which raises the motor current.
        wear = 0.1 * 30**severity * (rows_since_onset / failures.growth_rows[:, None]).exp()
        friction = (
            bearing
            * (1 + active["wheel_friction"] * wear)
            * (1e-4 * (wheels / 0.005).tanh() + 1e-3 * wheels)
        )
        motor = (command + friction) * (1 - active["wheel_failure"] * (0.2 + severity).clamp_max(1))
        coils = (
            dipole * (1 - active["magnetorquer"] * severity)
            + 0.06 * signed_magnitude * active["magnetorquer"]
        )
        bearing_c = bearing_c + 0.01 * (
            17 + 1e4 * friction.abs() + 2 * (1 - is_eclipse) - bearing_c
        )
        if step >= 0 and step % 2 == 0:
            records.append(
                {
                    "mode": mode,
                    "eclipse": is_eclipse,
                    "gyro_{x,y,z,spare}_deg_s": gyros.rad2deg(),
                    "star_count": stars,
                    "star_tracking": is_tracking,
                    "star_rate_{x,y,z}_deg_s": star_rate.rad2deg(),
                    "rate_demand_{x,y,z}_deg_s": (slew - slew_change).rad2deg(),
                    "pointing_error_{x,y,z}_deg": pointing.rad2deg(),
                    "mag_{x,y,z}_ut": 1e6 * magnetometer,
                    "field_model_{x,y,z}_ut": 1e6 * model_field,
                    "torquer_{x,y,z}_demand_am2": dipole,
                    "torquer_{x,y,z}_current_ma": 50 * coils + draw_normal(3),
                    "wheel_{1,2,3,4}_speed_rpm": wheels / _WHEEL_KG_M2 * 30 / math.pi
                    + draw_normal(4),
                    "wheel_{1,2,3,4}_demand_mnm": 1e3 * command,
                    "wheel_{1,2,3,4}_current_ma": 1e3 * motor / _MOTOR_NM_PER_A
                    + 0.2 * draw_normal(4),
                    "wheel_{1,2,3,4}_temperature_c": bearing_c + 0.2 * draw_normal(4),
                    "array_current_a": (1 - is_eclipse)
                    * (3 + rotate_to_body(q, axes[:1].expand(runs, 3))[:, :1])
                    + 0.02 * draw_normal(1),
                }
            )
        previous_q = q
        external_torque = drag + torch.linalg.cross(coils, field)
        q, rate, wheels = integrate_step(
            q, rate, wheels, motor - friction, external_torque, _STEP_S
        )
        # Rate-integrating gyros report the mean over the step.
        mean_rate = _compute_relative_rotation(previous_q, q) / _STEP_S
    channels: dict[str, Tensor] = {}
    for pattern in records[0]:
        series = torch.stack([record[pattern] for record in records], 2)
        prefix, _, rest = pattern.partition("{")
        names, _, suffix = rest.partition("}")
        channels |= {
            prefix + name + suffix: series[:, index] for index, name in enumerate(names.split(","))
        }
    return channels
