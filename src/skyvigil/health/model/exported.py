"""The modules that `health export` writes: input validation and fill values around a model."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.diagnoser import Diagnoser, Diagnosis
from skyvigil.health.model.fill_mask import FillMask
from skyvigil.health.model.prognoser import Prognoser, Prognosis


def check_row_vector(name: str, vector: Tensor, row_count: int) -> None:
    if vector.dim() != 1 or vector.shape[0] != row_count:
        raise ValueError(
            f"{name} must have shape (N,) = ({row_count},), one entry for each row of values; "
            f"got {list(vector.shape)}."
        )


def check_inputs(
    values: Tensor, group: Tensor | None, time: Tensor | None, channel_count: int
) -> None:
    """Raise an error that names the expected shape or dtype of the first invalid input."""
    if values.dim() != 2 or values.shape[1] != channel_count:
        raise ValueError(
            f"values must have shape (N, {channel_count}), one column for each of the card's "
            f"schema.channels; got {list(values.shape)}."
        )
    if values.is_complex() or values.dtype in [torch.bool, torch.float16, torch.bfloat16]:
        raise ValueError("values must have dtype float64; float32 and integers are converted.")
    if group is not None:
        check_row_vector("group", group, values.shape[0])
        if group.is_floating_point() or group.is_complex():
            raise ValueError("group must have an integer dtype, such as int64.")
    if time is not None:
        check_row_vector("time", time, values.shape[0])
        if time.is_complex() or time.dtype in [torch.bool, torch.float16, torch.bfloat16]:
            raise ValueError("time must have dtype float64 or int64.")
        if not bool(time.isfinite().all()):
            raise ValueError("time must be finite in every row.")
        # float32 rounds Unix times to 128 s, which would merge and reorder rows.
        if time.dtype == torch.float32 and bool((time.abs() > 2**24).any()):
            raise ValueError("time above 2**24 must have dtype float64; float32 rounds it.")


def pad_empty(tensor: Tensor) -> Tensor:
    """Give an input with no rows one row of zeros, so that the model sets the outputs' shapes."""
    return tensor if tensor.shape[0] > 0 else tensor.new_zeros([1] + list(tensor.shape[1:]))  # noqa: RUF005


class ExportedDiagnoser(Fitted):
    if TYPE_CHECKING:
        fill_mask: FillMask
        model: Diagnoser

    def forward(
        self, values: Tensor, group: Tensor | None = None, time: Tensor | None = None
    ) -> Diagnosis:
        check_inputs(values, group, time, self.fill_mask.is_fill.shape[0])
        row_count = values.shape[0]
        result = self.model.forward(
            self.fill_mask(pad_empty(values).double()),
            None if group is None else pad_empty(group),
            None if time is None else pad_empty(time).double(),
        )
        out = [output[:row_count] for output in result]
        return Diagnosis(out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7])


class ExportedPrognoser(Fitted):
    if TYPE_CHECKING:
        fill_mask: FillMask
        model: Prognoser

    def forward(self, values: Tensor, group: Tensor, time: Tensor) -> Prognosis:
        check_inputs(values, group, time, self.fill_mask.is_fill.shape[0])
        row_count = values.shape[0]
        rul, low, high = self.model.forward(
            self.fill_mask(pad_empty(values).double()), pad_empty(group), pad_empty(time).double()
        )
        return Prognosis(rul[:row_count], low[:row_count], high[:row_count])
