"""NumPy forms of the model's rotations. Components lie along the first axis."""

import numpy as np
import torch

from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.model import attitude


def wrap_angle(angle_rad: Array) -> Array:
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def convert_to_quaternion(angles: Array) -> Array:
    return attitude.convert_euler_to_quaternion(torch.from_numpy(angles)).numpy()


def convert_to_euler(quaternion: Array) -> Array:
    return attitude.convert_quaternion_to_euler(torch.from_numpy(quaternion)).numpy()


def compute_body_to_world(angles: Array) -> Array:
    """Return `(3, 3, N)` matrices for `(3, N)` Euler angles; the first axis is the world's."""
    quaternion = attitude.convert_euler_to_quaternion(torch.from_numpy(angles))
    axes = torch.eye(3, dtype=quaternion.dtype)[..., None].expand(-1, -1, angles.shape[1])
    return torch.stack([attitude.transform_to_body(axis, quaternion) for axis in axes]).numpy()


def compute_rotation_vector(initial: Array, final: Array) -> Array:
    """Return the `(3, N)` rotations between `(4, N)` quaternions, in radians and body axes."""
    cosine = (initial * final).sum(0)
    sine = initial[0] * final[1:] - final[0] * initial[1:]
    sine = (sine - np.cross(initial[1:], final[1:], axis=0)) * np.copysign(1, cosine)
    norm = np.linalg.norm(sine, axis=0).clip(min=1e-12)
    return np.asarray(sine / norm * 2 * np.arctan2(norm, np.abs(cosine)))
