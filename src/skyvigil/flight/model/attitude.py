"""Rotations. Components lie along the first axis, so that each is a contiguous tensor.

An incremental rotation is a Gibbs vector, axis * tan(angle / 2), in body axes. Gibbs vectors
compose without trigonometric functions.
"""

import torch
from torch import Tensor


def convert_euler_to_quaternion(angles: Tensor) -> Tensor:
    """Convert `(3, ...)` roll, pitch and yaw to `(4, ...)` quaternions."""
    (cr, cp, cy), (sr, sp, sy) = (angles / 2).cos().unbind(0), (angles / 2).sin().unbind(0)
    a, b, c, d = cr * cp, sr * sp, sr * cp, cr * sp
    return torch.stack([a * cy + b * sy, c * cy - d * sy, d * cy + c * sy, a * sy - b * cy])


def convert_quaternion_to_euler(quaternion: Tensor) -> Tensor:
    """Convert quaternions of any norm to roll, pitch and yaw. Exact at a pitch of ±90°."""
    w, x, y, z = quaternion.unbind(0)
    total, difference = torch.atan2(z + x, w - y), torch.atan2(z - x, w + y)
    pitch = 2 * torch.atan2(torch.hypot(w + y, z - x), torch.hypot(w - y, z + x)) - torch.pi / 2
    angles = torch.stack([total - difference, pitch, total + difference])
    return (angles + torch.pi) % (2 * torch.pi) - torch.pi


def compute_gravity_direction(angles: Tensor) -> Tensor:
    """Return the `(3, ...)` unit gravity vector in body axes."""
    roll, pitch = angles[0], angles[1]
    return torch.stack([-pitch.sin(), roll.sin() * pitch.cos(), roll.cos() * pitch.cos()])


def compute_cross_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.cross(a, b, 0)


def compute_gibbs_vector(before: Tensor, after: Tensor) -> Tensor:
    """Return the `(3, ...)` Gibbs vector that rotates quaternion `before` to `after`."""
    cosine = (before * after).sum(0)
    sine = (
        before[0] * after[1:] - after[0] * before[1:] - compute_cross_product(before[1:], after[1:])
    )
    return sine / cosine.abs().clamp_min(0.2).copysign(cosine)


def rotate_quaternion(quaternion: Tensor, gibbs_vector: Tensor) -> Tensor:
    vector = (
        quaternion[1:]
        + quaternion[0] * gibbs_vector
        + compute_cross_product(quaternion[1:], gibbs_vector)
    )
    scalar = quaternion[:1] - (quaternion[1:] * gibbs_vector).sum(0, keepdim=True)
    return torch.cat([scalar, vector]) * (1 + (gibbs_vector * gibbs_vector).sum(0)).rsqrt()


def transform_to_rotated_frame(vector: Tensor, gibbs_vector: Tensor) -> Tensor:
    """Express a space-fixed `vector` in the body axes after a rotation by `gibbs_vector`."""
    cross_product = compute_cross_product(gibbs_vector, vector)
    return vector + (compute_cross_product(gibbs_vector, cross_product) - cross_product) * (
        2 / (1 + (gibbs_vector * gibbs_vector).sum(0))
    )


def transform_to_body(vector: Tensor, quaternion: Tensor) -> Tensor:
    """Transform a north-east-down `vector` to body axes."""
    cross_product = compute_cross_product(quaternion[1:], vector)
    return vector + 2 * (
        compute_cross_product(quaternion[1:], cross_product) - quaternion[0] * cross_product
    )
