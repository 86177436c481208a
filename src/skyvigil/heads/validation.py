"""The estimators' inputs as validated tensors.

Messages contain the phrases that scikit-learn's estimator checks and its users look for.
scikit-learn takes a second to import, so it is imported only for its exception and warning types.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skyvigil.io.errors import UserError

ClassWeight = str | Mapping[Any, float] | None


class NonNumericError(UserError, TypeError):
    """An input holds an object that is not a number; scikit-learn raises `TypeError` for it."""


def convert_to_tensor(values: Any, name: str) -> Tensor:
    """Convert an array, table or tensor to a float tensor, sharing its memory where possible."""
    if values is None:
        raise UserError(f"Expected array-like (array or non-string sequence), got None for {name}.")
    if hasattr(values, "toarray"):
        raise NonNumericError(f"{name} is sparse, which is not supported. Use {name}.toarray().")
    array = values if isinstance(values, Tensor) else np.asarray(values)
    if array.is_complex() if isinstance(array, Tensor) else np.iscomplexobj(array):
        raise UserError(f"Complex data not supported: {name} has dtype {array.dtype}.")
    if not isinstance(array, Tensor):
        dtype = np.float32 if array.dtype == np.float32 else np.float64
        try:
            array = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise NonNumericError(f"{name} must hold only numbers: {error}") from error
    tensor = array if array.dtype in (torch.float32, torch.float64) else array.float()
    if not (tensor.sum().isfinite() or tensor.isfinite().all()):
        raise UserError(f"{name} holds NaN or infinity. Fill or drop those values first.")
    return tensor


def convert_to_matrix(values: Any, min_row_count: int = 0) -> Tensor:
    """Convert `X` to an `(N, D)` tensor with at least one column and `min_row_count` rows."""
    matrix = convert_to_tensor(values, "X")
    shape = tuple(matrix.shape)
    if matrix.dim() != 2:
        raise UserError(f"X has shape {shape}. Reshape your data to (rows, columns).")
    if shape[1] == 0:
        raise UserError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if shape[0] < min_row_count:
        raise UserError(f"X has {shape[0]} sample(s); at least {min_row_count} are required.")
    return matrix


def convert_to_numpy(values: Any) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


def convert_like(result: Tensor, reference: Any) -> Any:
    """Return `result` as a tensor if `reference` is one, and otherwise as an array."""
    return result if isinstance(reference, Tensor) else result.detach().cpu().numpy()


def encode_labels(y: Any, x: Tensor) -> tuple[NDArray[Any], Tensor]:
    """Return the sorted classes of `y`, and each row's index among them on the device of `x`."""
    if y is None:
        raise UserError("A classifier requires y to be passed, but the target y is None.")
    labels = convert_to_numpy(y)
    if labels.shape not in ((len(x),), (len(x), 1)):
        raise UserError(f"y must hold one label for each of the {len(x)} rows of X.")
    if labels.ndim == 2:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=3)
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise UserError("y holds NaN or infinity. Drop the rows that have no label.")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise UserError("y holds continuous values. A classifier needs integer or text labels.")
    classes, codes = np.unique(labels.ravel(), return_inverse=True)
    if len(classes) < 2:
        raise UserError(f"y needs two or more classes, and has {len(classes)} class.")
    return classes, torch.as_tensor(codes, device=x.device)


def convert_sample_weights(sample_weight: Any, codes: Tensor) -> Tensor:
    """Return `(N,)` float64 weights for the rows of `codes`; ones for None."""
    if sample_weight is None:
        return torch.ones_like(codes, dtype=torch.float64)
    weights = convert_to_tensor(sample_weight, "sample_weight").to(codes.device, torch.float64)
    if weights.dim() and weights.shape != codes.shape:
        raise UserError(
            f"sample_weight has shape {tuple(weights.shape)}; expected ({len(codes)},)."
        )
    return weights.expand(codes.shape)


def compute_row_weights(
    classes: NDArray[Any], codes: Tensor, class_weight: ClassWeight, sample_weights: Tensor
) -> Tensor:
    """Multiply `sample_weights` by the class weights. `balanced` equalises the classes' totals."""
    totals = sample_weights.new_zeros(len(classes)).index_add_(0, codes, sample_weights)
    if isinstance(class_weight, Mapping):
        if unknown := set(class_weight) - set(classes.tolist()):
            raise UserError(f"class_weight names {unknown.pop()!r}, which is not a class of y.")
        factors = totals.new_tensor([class_weight.get(name, 1.0) for name in classes.tolist()])
    elif class_weight in ("balanced", None):
        factors = totals.mean() / totals if class_weight else torch.ones_like(totals)
    else:
        raise UserError(f"class_weight must be None, 'balanced' or a dict, not {class_weight!r}.")
    if (sample_weights < 0).any() or not (totals * factors > 0).all():
        raise UserError("Weights must not be negative, and no class's total weight may be zero.")
    return factors[codes] * sample_weights
