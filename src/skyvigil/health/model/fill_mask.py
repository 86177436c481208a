"""Replacement of fill values by NaN, cell by cell, so that no row's result depends on its batch."""

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted


class FillMask(Fitted):
    """A table of which of K candidate values are fill values in which of C channels."""

    candidates: Tensor  # (K,) ascending, clamped to `max_magnitude`
    is_fill: Tensor  # (C, K)
    reading_range: Tensor  # (2, C) between which a channel has no fill value
    max_magnitude: float  # all larger values count as one fill value
    relative_tolerance: float

    def locate(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and channel indices of the fill values in `(N, C)` float64 values."""
        indices = ((values <= self.reading_range[0]) | (values >= self.reading_range[1])).nonzero()
        rows, channels = indices[:, 0], indices[:, 1]
        cells = values[rows, channels]
        clamped = cells.clamp(-self.max_magnitude, self.max_magnitude)
        nearest = torch.bucketize(clamped, (self.candidates[1:] + self.candidates[:-1]) / 2)
        error = (clamped - self.candidates[nearest]).abs()
        is_match = (error <= self.relative_tolerance * clamped.abs()) & cells.isfinite()
        is_match = is_match & self.is_fill[channels, nearest]
        return rows[is_match], channels[is_match]

    def forward(self, values: Tensor) -> Tensor:
        rows, channels = self.locate(values)
        return values.index_put([rows, channels], values.new_full([1], float("nan")))
