"""Flights as one tensor of ticks, with its input windows and cross-validation folds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skyvigil.flight.data.reading import Flight
from skyvigil.io.errors import UserError

_BLOCK_S = 20.0


@dataclass
class Layout:
    """A model's variables and sampling."""

    state: list[str]  # begins with roll, pitch and yaw
    controls: list[str]
    tick_s: float
    ticks: int  # in a step
    history: int  # ticks that a step reads, the present one included

    @property
    def step_s(self) -> float:
        return self.tick_s * self.ticks


@dataclass
class Track:
    """The usable ticks of several flights, concatenated."""

    layout: Layout
    state: Tensor  # (N, S)
    controls: Tensor  # (N, C)
    time_s: Tensor  # (N,)
    flight: Tensor  # (N,)
    measured: Tensor  # (N,)
    ticks_before: Tensor  # (N,) earlier ticks in the same gap-free segment
    ticks_after: Tensor  # (N,) later ticks in that segment

    @classmethod
    def of(cls, flights: list[Flight], layout: Layout, whole_tables: bool = False) -> "Track":
        """Concatenate the valid airborne ticks; with `whole_tables`, all finite rows of tables."""
        parts = []
        for flight_index, flight in enumerate(flights):
            names, available = layout.state + layout.controls, flight.withheld | flight.values
            if missing_names := [name for name in names if name not in available]:
                raise UserError(
                    f"{flight.path} lacks {', '.join(missing_names)}, which the model needs."
                )
            rows = np.stack([available[name] for name in names], 1)
            is_used = np.isfinite(rows).all(1)
            if not whole_tables or flight.columns is None:
                is_used &= flight.airborne & ~flight.find_faulty_ticks(names)
            is_contiguous = flight.joined & np.roll(is_used, 1)
            columns = (
                rows,
                flight.time_s,
                np.full(len(rows), flight_index),
                flight.measured,
                is_contiguous,
            )
            parts.append([column[is_used] for column in columns])
        values, time_s, flight_indices, measured, joined = (
            torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True)
        )
        segment_index, index = (~joined).cumsum(0), torch.arange(len(joined))
        ticks_before = index - torch.searchsorted(segment_index, segment_index)
        ticks_after = torch.searchsorted(segment_index, segment_index, right=True) - 1 - index
        state, controls = values.float().split([len(layout.state), len(layout.controls)], 1)
        return cls(
            layout, state, controls, time_s, flight_indices, measured, ticks_before, ticks_after
        )

    def starts(self, ticks_ahead: int) -> Tensor:
        """Return the indices of the ticks with a full history and `ticks_ahead` later ticks."""
        return (
            (self.ticks_before >= self.layout.history - 1) & (self.ticks_after >= ticks_ahead)
        ).nonzero()[:, 0]

    def inputs(self, starts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Return the inputs of `Dynamics`. Controls are held constant past a segment's end."""
        layout = self.layout
        offsets = torch.arange(1 - layout.history, (steps - 1) * layout.ticks + 1)
        rows = starts[:, None] + torch.minimum(offsets, self.ticks_after[starts, None])
        return self.state[rows[:, : layout.history]], self.controls[rows]

    def assign_folds(self, fold_count: int) -> Tensor:
        """Return each tick's fold index. Blocks of time are assigned round-robin."""
        block_ticks = max(
            1, min(round(_BLOCK_S / self.layout.tick_s), len(self.ticks_after) // fold_count)
        )
        block_count = max(1, len(self.ticks_after) // block_ticks // fold_count) * fold_count
        return (
            torch.arange(len(self.ticks_after))
            * block_count
            // max(1, len(self.ticks_after))
            % fold_count
        )
