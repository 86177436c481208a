"""Orbital elements that are nonsingular at zero inclination and eccentricity.

States are `(B, T, 7)`, two hours apart: inertial position (m) and velocity (m/s), and east
longitude (deg). Elements are `(B, 6, T)`: mean longitude (deg, unwrapped), drift rate (deg/day),
the inclination vector sin i (cos node, sin node) in degrees, and the eccentricity vector.
"""

import math

import torch
from torch import Tensor


def wrap_angle_deg(angle_deg: Tensor) -> Tensor:
    """Wrap `angle_deg` to the range -180 to 180."""
    return angle_deg - 360 * (angle_deg / 360).round()


def _get_earth_gm_m3_s2() -> float:
    return 398600441800000.5  # TorchScript would store a whole number as an int


def _get_synchronous_deg_per_day() -> float:
    # The Earth's rotation, less what its flattening adds to the motion of an osculating orbit.
    return 360.98565 - 0.0215


def compute_osculating_elements(states: Tensor) -> Tensor:
    """Return `(B, 6, T)` osculating elements. The longitude is not unwrapped."""
    x, y, z, vx, vy, vz, longitude = states.double().permute(2, 0, 1).contiguous().unbind(0)
    mu = _get_earth_gm_m3_s2()
    hx, hy, hz = y * vz - z * vy, z * vx - x * vz, x * vy - y * vx
    h = (hx * hx + hy * hy + hz * hz).sqrt()
    radius = (x * x + y * y + z * z).sqrt()
    axis = 1 / (2 / radius - (vx * vx + vy * vy + vz * vz) / mu)
    position_dot_velocity = x * vx + y * vy + z * vz
    e_cos, e_sin = 1 - radius / axis, position_dot_velocity / (mu * axis).sqrt()
    root = 1 + (1 - e_cos * e_cos - e_sin * e_sin).sqrt()
    mean_minus_true = -e_sin - 2 * (e_sin / (root - e_cos)).atan()
    # The position, with the orbital plane rotated into the equator.
    flat_x, flat_y = x - z * hx / (h + hz), y - z * hy / (h + hz)
    reduction = ((x * flat_y - y * flat_x) / (x * flat_x + y * flat_y)).atan()
    along, across = (
        (h * h / (mu * radius) - 1) / radius,
        h * position_dot_velocity / (mu * radius * radius),
    )
    parts = [
        longitude + (reduction + mean_minus_true).rad2deg(),
        ((mu / axis).sqrt() / axis).rad2deg() * 86400 - _get_synchronous_deg_per_day(),
        (-hy / h).rad2deg(),
        (hx / h).rad2deg(),
        along * flat_x + across * flat_y,
        along * flat_y - across * flat_x,
    ]
    return torch.stack(parts, 1)


def find_flagged_neighbours(flags: Tensor) -> tuple[Tensor, Tensor]:
    """Return the previous and next flagged index (inclusive); if one is absent, the other."""
    count = flags.shape[-1]
    index = torch.arange(count, device=flags.device)
    before = torch.where(flags, index, -1).cummax(-1)[0]
    after = torch.where(flags, index, count).flip(-1).cummin(-1)[0].flip(-1)
    before = torch.where(before < 0, after, before).clamp_max(count - 1)
    return before, torch.where(after == count, before, after)


def pick(series: Tensor, index: Tensor) -> Tensor:
    """`(B, C, K)` values of `(B, C, T)` series at `(B, K)` steps."""
    return series.gather(2, index[:, None].expand(-1, series.shape[1], -1))


def interpolate_gaps(elements: Tensor, known: Tensor) -> Tensor:
    """Interpolate `elements` linearly across the steps where `known` is False."""
    before, after = find_flagged_neighbours(known)
    index = torch.arange(known.shape[1], device=known.device)
    fraction = (index - before).to(elements.dtype) / (after - before).clamp_min(1)
    return torch.lerp(pick(elements, before), pick(elements, after), fraction[:, None])


def convert_to_elements(states: Tensor) -> tuple[Tensor, Tensor]:
    """Return unwrapped, gap-filled elements, and the `(B, T)` mask of states that are not NaN."""
    elements = compute_osculating_elements(states)
    known = elements.sum(1).isfinite()
    elements = elements.nan_to_num(0.0, 0.0, 0.0)
    before = find_flagged_neighbours(known)[0]
    longitude, drift = pick(elements[:, :2], before).unbind(1)
    # Across a gap, the drift rate determines the number of whole revolutions.
    expected = (drift[:, 1:] + drift[:, :-1]) * before.diff() / 24
    increments = expected + wrap_angle_deg(longitude.diff() - expected)
    elements[:, 0] = torch.cat([wrap_angle_deg(longitude[:, :1]), increments], 1).cumsum(1)
    return interpolate_gaps(elements, known), known


def compute_step_mask(known: Tensor) -> Tensor:
    """Return the mask of steps up to each history's last known state; the rest are padding."""
    return known.flip(1).cumsum(1).flip(1) > 0


def repeat_last_valid(series: Tensor, valid_mask: Tensor) -> Tensor:
    """`(B, C, T)` series whose padding repeats the last value inside the `(B, T)` prefix mask.

    A window that crosses the end of a history then reads the same values whether the history is
    padded for a batch or is extended by `mode="replicate"`.
    """
    return pick(series, (valid_mask.cumsum(1) - 1).clamp_min(0))


def compute_sidereal_deg(time_s: Tensor) -> Tensor:
    """Greenwich mean sidereal angle at Unix times."""
    return (280.46061837 + 360.98564736629 * (time_s - 946728000.0) / 86400) % 360


def convert_to_states(elements: Tensor, time_s: Tensor) -> Tensor:
    """The inverse of `compute_osculating_elements` at `(B, T)` Unix times, in the frame of date."""
    longitude, drift, ix, iy, ex, ey = elements.double().unbind(1)
    sidereal = compute_sidereal_deg(time_s)
    motion = (drift + _get_synchronous_deg_per_day()).deg2rad() / 86400
    axis = (_get_earth_gm_m3_s2() / motion**2) ** (1 / 3)
    perigee, e = torch.atan2(ey, ex), torch.hypot(ex, ey)
    mean = anomaly = (longitude + sidereal).deg2rad() - perigee
    for _ in range(6):
        anomaly = mean + e * anomaly.sin()
    scaled_rotation, axis_ratio = torch.polar(axis, perigee), (1 - e * e).sqrt()
    position = scaled_rotation * torch.complex(anomaly.cos() - e, axis_ratio * anomaly.sin())
    velocity = scaled_rotation * torch.complex(-anomaly.sin(), axis_ratio * anomaly.cos())
    velocity = velocity * motion / (1 - e * anomaly.cos())
    hx, hy = iy.deg2rad(), -ix.deg2rad()
    hz = (1 - hx * hx - hy * hy).sqrt()
    parts = []
    for planar in (position, velocity):
        z = -hx * planar.real - hy * planar.imag
        parts += [planar.real + z * hx / (1 + hz), planar.imag + z * hy / (1 + hz), z]
    longitude_deg = torch.atan2(parts[1], parts[0]) * (180 / math.pi) - sidereal
    return torch.stack([*parts, wrap_angle_deg(longitude_deg)], -1)
