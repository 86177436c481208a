"""The healthy baseline: each column's distribution, and its regression on the other columns."""

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.channels import compute_finite_range
from skyvigil.health.model.imputation import impute_gaussian

_RIDGES = (1e-6, 1e-4, 1e-2, 0.1, 1.0, 10.0)


def compress_tails(x: Tensor) -> Tensor:
    """Apply a signed log transform that is nearly the identity within a few standard deviations."""
    return x.abs().mul_(0.125).log1p_().mul_(8.0).copysign_(x)


class Baseline(Fitted):
    """A Gaussian model of healthy rows, in D columns with A principal components."""

    mean: Tensor  # (D,)
    scale: Tensor  # (D,)
    centre: Tensor  # (D,) of the standardised rows that the matrices come from
    precision: Tensor  # (D, D)
    residual: Tensor  # (D, D) to each column's error when the others predict it
    residual_scale: Tensor  # (D,)
    monitored: Tensor  # (D,) false for context, which predicts other columns and has no limits
    components: Tensor  # (D, A)
    variances: Tensor  # (A,)

    def standardise(self, columns: Tensor) -> Tensor:
        """Standardise `(N, D)` columns, and impute each NaN with its conditional mean."""
        z = (columns - self.mean).div_(self.scale).clamp_(-1e4, 1e4)
        rows = z.sum(1).isnan().nonzero()[:, 0]
        if rows.shape[0] > 0:
            z[rows] = impute_gaussian(z[rows] - self.centre, self.precision) + self.centre
        return z

    def constrain_imputation(self) -> None:
        """Add the residuals to `precision`, so that imputation preserves exact linear relations."""
        scaled = (self.residual / self.residual_scale).double()
        self.precision = self.precision + scaled @ scaled.t()

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(N, 2D)` signals (levels, then residuals) and the `(N, 2)` T^2 and SPE."""
        centred = z - self.centre
        scores = centred @ self.components
        reconstruction_error = torch.addmm(
            centred * self.monitored, scores, self.components.t(), alpha=-1
        )
        distances = [
            (scores.square() / self.variances).sum(1),
            reconstruction_error.square_().sum(1),
        ]
        signals = torch.cat([z, (centred @ self.residual).div_(self.residual_scale)], 1)
        return compress_tails(signals), torch.stack(distances, 1)


def _compute_gram_matrix(z: Tensor) -> Tensor:
    """Return the `(D + 1, D + 1)` Gram matrix of `z` with a column of ones appended."""
    padded = torch.nn.functional.pad(z, (0, 1), value=1.0).double()
    return padded.t() @ padded


def _compute_covariance(sums: Tensor, centre: Tensor) -> Tensor:
    """Return the second moments about `centre`, from the Gram matrix `sums`."""
    count = sums[-1, -1].clamp_min(1)
    offset = torch.outer(sums[-1, :-1] / count, centre)
    return sums[:-1, :-1] / count - offset - offset.t() + torch.outer(centre, centre)


class _Spectrum:
    def __init__(self, sums: Tensor, monitored: Tensor) -> None:
        self.monitored = monitored
        self.row_count = float(sums[-1, -1])
        self.centre = sums[-1, :-1] / max(self.row_count, 1)
        covariance = _compute_covariance(sums, self.centre)
        # A constant column keeps unit variance, so that it predicts nothing and any change shows.
        covariance.diagonal().add_(covariance.diagonal() < 1e-9)
        values, self.vectors = torch.linalg.eigh(covariance)
        self.values = values.clamp_min(0)
        self.variances, self.components = self.values, self.vectors
        if not monitored.all():
            self.variances, vectors = torch.linalg.eigh(covariance[monitored][:, monitored])
            self.components = vectors.new_zeros(len(monitored), len(vectors))
            self.components[monitored] = vectors

    def compute_residual_matrix(self, ridge: Tensor) -> Tensor:
        """Return the matrix whose column j gives the ridge residual of column j on the others."""
        inverse: Tensor = self.vectors @ (self.vectors.t() / (self.values[:, None] + ridge))
        return inverse / inverse.diagonal()

    def compute_errors(self, ridge: Tensor, sums: Tensor) -> Tensor:
        """Return the `(D,)` mean squared residuals on the rows with the Gram matrix `sums`."""
        residual = self.compute_residual_matrix(ridge)
        return (residual * (_compute_covariance(sums, self.centre) @ residual)).sum(0)

    def build_baseline(self, mean: Tensor, scale: Tensor, ridge: Tensor) -> Baseline:
        component_count = max(1, min(int((self.variances > 1.001).sum()), 64))
        regularised_eigenvalues = (
            self.values + 1e-4 + 0.1 * (len(mean) / max(self.row_count, 1)) ** 2
        )
        return Baseline(
            mean=mean,
            scale=scale,
            centre=self.centre.float(),
            precision=((self.vectors / regularised_eigenvalues) @ self.vectors.t()).float(),
            residual=self.compute_residual_matrix(ridge).float(),
            residual_scale=torch.ones_like(mean),
            monitored=self.monitored,
            components=self.components[:, -component_count:].float(),
            variances=self.variances[-component_count:].float().clamp_min(1e-6),
        )


def _find_inliers(columns: Tensor) -> Tensor:
    """Return the `(N,)` mask of rows with no value far outside its column's central 98%."""
    sample = columns[:: 1 + len(columns) // 4000]
    low, high = sample.nanquantile(sample.new_tensor([0.01, 0.99]), 0)
    margin = torch.where(high > low, 4 * (high - low), torch.inf)
    is_outlier = ((columns < low - margin) | (columns > high + margin)).any(1)
    return ~is_outlier if is_outlier.float().mean() < 0.2 else torch.ones_like(is_outlier)


def fit_baselines(
    columns: Tensor, folds: Tensor, fold_count: int, is_context: Tensor
) -> tuple[Baseline, list[Baseline]]:
    """Fit a baseline on all healthy `(N, D)` columns, and one without each fold.

    A column in the `(D,)` mask `is_context` is not monitored, unless it is constant in `columns`.
    """
    low, high = compute_finite_range(columns)
    monitored = ~is_context | (low == high)
    is_inlier = _find_inliers(columns)
    columns, folds = columns[is_inlier], folds[is_inlier]
    mean = columns.nanmean(0).nan_to_num()
    scale = (columns - mean).square_().nanmean(0).nan_to_num().sqrt()
    scale = torch.where(scale > 1e-5 * mean.abs().clamp_min(1), scale, 0.02)
    z = (columns - mean) / scale
    if z.isnan().any():
        z = (
            _Spectrum(_compute_gram_matrix(z.nan_to_num()), monitored)
            .build_baseline(mean, scale, mean.new_ones(1))
            .standardise(columns)
        )
    parts = [_compute_gram_matrix(z[folds == fold]) for fold in range(fold_count)]
    total = sum(parts, _compute_gram_matrix(z[folds < 0]))
    spectra = [_Spectrum(total - part, monitored) for part in parts]
    # Choose the ridge by column: an exact relation needs a small one, a noisy channel a large one.
    ridges = total.new_tensor(_RIDGES)
    validation_folds = range(fold_count if len(mean) < 300 else 1)
    errors = torch.stack(
        [sum(spectra[k].compute_errors(r, parts[k]) for k in validation_folds) for r in ridges]  # type: ignore[misc]
    )
    ridge = ridges[errors.argmin(0)]
    spectra.insert(0, _Spectrum(total, monitored))
    baselines = [spectrum.build_baseline(mean, scale, ridge) for spectrum in spectra]
    squares = torch.zeros_like(mean)
    for fold, baseline in enumerate(baselines[1:]):
        squares += ((z[folds == fold] - baseline.centre) @ baseline.residual).square_().sum(0)
    residual_rms = (squares / len(z)).sqrt()
    for baseline in baselines:
        baseline.residual_scale = torch.where(z.any(0), residual_rms.clamp_min(1e-3), 1.0)
        baseline.constrain_imputation()
    return baselines[0], baselines[1:]
