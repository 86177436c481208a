"""Imputation of missing columns from the observed ones."""

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.channels import find_last_rows


def impute_gaussian(centred: Tensor, precision: Tensor) -> Tensor:
    """Replace each NaN of `(N, D)` zero-mean rows by its mean given the row's other columns.

    It runs conjugate gradients on each row's own missing columns of the `(D, D)` `precision`.
    """
    columns = centred.isnan().any(0).nonzero()[:, 0]
    mask = centred[:, columns].isnan().double()
    centred = centred.nan_to_num()
    rows = precision[columns].double()
    block, diagonal = rows[:, columns], precision.diagonal()[columns]
    residual = -(centred.double() @ rows.t()) * mask
    solution, direction = torch.zeros_like(residual), residual / diagonal
    norm = (residual * direction).sum(1, keepdim=True)
    for _ in range(min(32, 2 * int(mask.sum(1).max()) - 1)):
        product = (direction @ block) * mask
        step = norm / ((direction * product).sum(1, keepdim=True) + 1e-30)
        solution, residual = solution + step * direction, residual - step * product
        previous_norm, norm = norm, (residual * residual / diagonal).sum(1, keepdim=True)
        direction = residual / diagonal + norm / (previous_norm + 1e-30) * direction
    return centred.index_add(1, columns, solution.float())


def find_blind_rows(missing_fraction: Tensor) -> Tensor:
    """Return the mask of rows that lack over three quarters of the information on wear."""
    return missing_fraction > 0.75


class WearImputer(Fitted):
    """Imputes a prognosis's missing columns without returning the unit to its unworn state."""

    mean: Tensor  # (D,) over whole lives
    precision: Tensor  # (D, D)
    information: Tensor  # (D,) each column's fraction of the information on wear

    def forward(self, columns: Tensor, age: Tensor) -> tuple[Tensor, Tensor]:
        """Return sorted `(N, D)` columns without NaN, and the `(N,)` missing information."""
        is_missing = columns.isnan()
        missing_fraction = (is_missing.float() @ self.information).clamp_max(1)
        rows = is_missing.any(1).nonzero()[:, 0]
        if rows.shape[0] == 0:
            return columns, missing_fraction
        regressed = impute_gaussian(columns[rows] - self.mean, self.precision) + self.mean
        # A blind row keeps each column's last reading. Before its first reading that is 0, the
        # early level of the training units.
        last = columns.gather(0, find_last_rows(~is_missing, age)[rows]).nan_to_num()
        imputed = torch.where(find_blind_rows(missing_fraction[rows, None]), last, regressed)
        return columns.index_copy(0, rows, imputed), missing_fraction


def build_wear_imputer(mean: Tensor, covariance: Tensor, signal_to_noise: Tensor) -> WearImputer:
    """Build the imputer from the columns' moments and their `(D,)` ratios of wear to noise."""
    # The columns' noise has unit variance; the ridge keeps constant and duplicate ones invertible.
    ridge = 0.05 * torch.eye(len(mean), device=mean.device)
    weights = signal_to_noise.float() + 1e-9
    return WearImputer(
        mean=mean,
        precision=torch.linalg.inv(covariance.double() + ridge).float(),
        information=weights / weights.sum(),
    )
