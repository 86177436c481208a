"""Cross-validation folds, as a fold index for each row."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skyvigil.heads.validation import convert_to_numpy
from skyvigil.io.errors import UserError


def assign_stratified_folds(codes: Tensor, fold_count: int) -> Tensor:
    """Return each row's fold, with every class divided evenly. The result is deterministic."""
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(len(codes), generator=generator, device="cpu").to(codes.device)
    order = shuffled[codes[shuffled].argsort(stable=True)]
    cyclic_folds = torch.arange(len(codes), device=codes.device) % fold_count
    return torch.empty_like(codes).scatter_(0, order, cyclic_folds)


def resolve_folds(cv: Any, codes: Tensor) -> Tensor:
    """Return `(N,)` fold indices from a count, a label for each row, or (train, test) splits."""
    if isinstance(cv, numbers.Integral):
        folds = assign_stratified_folds(codes, max(1, int(cv)))
    elif isinstance(cv, list) and cv and isinstance(cv[0], tuple):
        folds = torch.full_like(codes, -1)
        for index, (_, test_rows) in enumerate(cv):
            folds[torch.as_tensor(test_rows, device=codes.device)] = index
    else:
        indices = np.unique(convert_to_numpy(cv), return_inverse=True)[1]
        folds = torch.as_tensor(indices, device=codes.device)
    if folds.shape != codes.shape or folds.max() < 1 or folds.min() < 0:
        raise UserError(
            "cv must be 2 or more folds, an array that names each row's fold, or a list of "
            "(train, test) splits whose test rows cover X."
        )
    return folds
