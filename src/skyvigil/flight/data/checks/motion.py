"""A flight's attitude on its ticks, and the array operations that the sensor checks share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from skyvigil.flight.data.filters import dilate_mask
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.data.rotations import compute_rotation_vector
from skyvigil.flight.model.attitude import convert_euler_to_quaternion, transform_to_body

Mask = NDArray[np.bool_]
# Shorter intervals of agreement between two faults are coincidence.
_MIN_AGREEMENT_S = 5.0


@dataclass
class Motion:
    """The attitude that every check refers to."""

    tick_s: float
    period_s: float  # between the attitude's samples
    angles: Array  # (T, 3)
    age_s: Array  # (T,) since the attitude's last sample
    is_checked: Mask  # (T,) the ticks of wing-borne flight
    joined: Mask

    def __post_init__(self) -> None:
        self.quaternion = convert_euler_to_quaternion(torch.from_numpy(self.angles.T))
        # A table may have no attitude, or no heading; the missing angles are then constant.
        varies = (self.angles != self.angles[:1]).any(0)
        self.has_tilt, self.has_heading = varies[:2].any(), varies[2]

    def count_ticks(self, duration_s: float) -> int:
        return max(1, round(duration_s / self.tick_s))

    def rotate_to_body(self, vectors: Array) -> Array:
        return transform_to_body(torch.from_numpy(vectors.T.copy()), self.quaternion).numpy().T

    def rotate_to_world(self, vectors: Array) -> Array:
        inverse = torch.cat([-self.quaternion[:1], self.quaternion[1:]])
        return transform_to_body(torch.from_numpy(vectors.T.copy()), inverse).numpy().T

    @cached_property
    def turns(self) -> Array:
        """The rotation vector, in body axes, from the previous tick to each tick."""
        quaternion = self.quaternion.numpy()
        return compute_rotation_vector(np.roll(quaternion, 1, 1), quaternion).T


def close_gaps(flags: Mask, motion: Motion) -> Mask:
    """Fill the gaps in `flags` that are shorter than `_MIN_AGREEMENT_S`."""
    count = motion.count_ticks(_MIN_AGREEMENT_S / 2)
    return ~dilate_mask(~dilate_mask(flags, count), count)


def compute_norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))  # type: ignore[no-any-return]
