"""Partial least squares (PLS): the fit, and the fitted model with its monitoring statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted

# `compute_limits` subsamples to at most this many rows.
_MAX_LIMIT_ROW_COUNT = 4096


class Monitoring(NamedTuple):
    """Each row's distances from the training data, and each channel's contribution to them."""

    t2: Tensor  # (N,) Hotelling's T^2: distance within the model's plane
    spe: Tensor  # (N,) squared prediction error: distance from that plane
    t2_contributions: Tensor  # (N, D), summing to `t2`
    spe_contributions: Tensor  # (N, D), summing to `spe`


class LatentModel(Fitted):
    """A fitted PLS model of A components. Differentiable, and TorchScript can export it."""

    mean: Tensor  # (D,)
    scale: Tensor  # (D,)
    weights: Tensor  # (D, A)
    rotations: Tensor  # (D, A) from scaled rows to scores
    loadings: Tensor  # (D, A)
    y_loadings: Tensor  # (K, A) in units of `y_scale`
    y_mean: Tensor  # (K,)
    y_scale: Tensor  # (K,)
    score_variance: Tensor  # (A,)

    @torch.jit.export
    def scores(self, x: Tensor) -> Tensor:
        """`(N, D)` to `(N, A)`."""
        rotations = self.rotations / self.scale[:, None]
        return torch.cat(
            [(block - self.mean) @ rotations for block in x.split(_get_block_row_count(x))]
        )

    def forward(self, x: Tensor) -> Tensor:
        """`(N, D)` to `(N, K)` predictions."""
        return self.scores(x) @ self.y_loadings.t() * self.y_scale + self.y_mean

    @torch.jit.export
    def monitor(self, x: Tensor) -> Monitoring:
        scaled = (x - self.mean) / self.scale
        scores = scaled @ self.rotations
        t2_contributions = scaled * ((scores / self.score_variance) @ self.rotations.t())
        spe_contributions = (scaled - scores @ self.loadings.t()).square()
        return Monitoring(
            t2_contributions.sum(1), spe_contributions.sum(1), t2_contributions, spe_contributions
        )

    def compute_vip(self) -> Tensor:
        """`(D,)` variable importance in projection; the mean of the squares is 1."""
        explained = self.score_variance * self.y_loadings.square().sum(0)
        return (
            len(self.weights) * self.weights.square() @ explained / explained.sum().clamp_min(1e-30)
        ).sqrt()

    def compute_limits(self, x: Tensor, confidence: float = 0.99) -> Tensor:
        """`(2,)` limits of T^2 and SPE for rows like `x`.

        Each statistic is matched by mean and variance to a scaled chi-squared (Box, 1954), whose
        quantile is Wilson and Hilferty's.
        """
        values = torch.stack(self.monitor(x[:: 1 + len(x) // _MAX_LIMIT_ROW_COUNT])[:2])
        mean = values.mean(1)
        relative_variance = values.var(1) / (9 * mean.square()).clamp_min(1e-30)
        normal = torch.special.ndtri(mean.new_tensor(confidence))
        limits: Tensor = mean * (
            1 - relative_variance + normal * relative_variance.sqrt()
        ).clamp_min(1).pow(3)
        return limits


def _get_block_row_count(x: Tensor) -> int:
    return max(16, (1 << 18 if x.is_cpu else 1 << 28) // x.shape[1])


def _compute_moments(x: Tensor, weights: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted mean and sum of squares of `x`, and its product with `y`, in one pass."""
    block_row_count = _get_block_row_count(x)
    # Subtracting a reference avoids cancellation with a large mean, and keeps constant columns at
    # 0.
    reference = x[:: 1 + len(x) // 64].detach().median(0)[0]
    weighted_columns = torch.cat([weights[:, None], y * weights[:, None]], 1)
    sums, squares = x.new_zeros(weighted_columns.shape[1], x.shape[1]), torch.zeros_like(reference)
    for block, factors in zip(
        x.split(block_row_count), weighted_columns.split(block_row_count), strict=True
    ):
        offset = block - reference
        sums = sums + factors.t() @ offset
        squares = squares + factors[:, 0] @ (offset * offset)
    mean_offset = sums[0] / weights.sum()
    return reference + mean_offset, squares - sums[0] * mean_offset, sums[1:].t()


def _iterate_nipals(covariance: Tensor, tolerance: float, max_steps: int) -> tuple[Tensor, int]:
    """The unit weight vector that NIPALS reaches from the first usable response, and its steps."""
    sizes = covariance.detach().norm(dim=0)
    weight = covariance[:, int((sizes > 1e-6 * sizes.max()).byte().argmax())]
    weight = weight / weight.norm()
    step_count = 1
    while step_count < max_steps and covariance.shape[1] > 1:
        step_count += 1
        previous, weight = weight, covariance @ (weight @ covariance)
        weight = weight / weight.norm()
        if (weight - previous).square().sum() < tolerance:
            break
    return torch.mul(weight, weight[weight.abs().argmax()].sign()), step_count


def fit_latent(
    x: Tensor,
    y: Tensor,
    components: int,
    weights: Tensor | None = None,
    scale: bool = True,
    tolerance: float = 1e-6,
    max_steps: int = 500,
    sample_count: float | None = None,
) -> tuple[LatentModel, list[int]]:
    """Fit `(N, K)` responses on `(N, D)` rows, stopping early at the rank of the data.

    This is the first algorithm of Dayal and MacGregor (1997): it gives NIPALS's model without
    deflating X, so each component costs one pass over the rows. Gradients pass through it.

    `sample_count` is the number of observations that the weighted rows represent. Returns the
    model, and the number of NIPALS steps for each component.
    """
    weights = (
        torch.ones_like(x[:, 0]) if weights is None else (weights / weights.mean()).to(x.dtype)
    )
    degrees_of_freedom = len(x) * (1 - 1 / sample_count) if sample_count else len(x) - 1
    y_mean, y_squares, _ = _compute_moments(y, weights, y[:, :0])
    y_scale = _compute_scale(y_squares / degrees_of_freedom, y_mean, scale)
    mean, squares, covariance = _compute_moments(x, weights, (y - y_mean) / y_scale)
    x_scale = _compute_scale(squares / degrees_of_freedom, mean, scale)
    covariance = covariance / x_scale[:, None]
    # Centring after the product avoids a copy, but loses precision if the mean dominates the std.
    offset = mean
    if (mean.abs() / (squares / degrees_of_freedom).sqrt()).nan_to_num(0).max() * torch.finfo(
        x.dtype
    ).eps > 1e-6:
        x, offset = x - mean, torch.zeros_like(mean)
    blocks = list(
        zip(x.split(_get_block_row_count(x)), weights.split(_get_block_row_count(x)), strict=True)
    )
    noise = 10 * torch.finfo(x.dtype).eps
    negligible, min_score_norm = (
        noise * covariance.detach().norm(),
        noise**2 * (squares / x_scale**2).sum().detach(),
    )
    directions, rotations, loadings = (x.new_zeros(x.shape[1], 0) for _ in range(3))
    y_loadings, variances = x.new_zeros(y.shape[1], 0), x.new_zeros(0)
    step_counts = []
    for _ in range(min(components, len(x) - 1, x.shape[1])):
        if covariance.norm() <= negligible:
            break
        direction, step_count = _iterate_nipals(covariance, tolerance, max_steps)
        rotation = direction - rotations @ (direction @ loadings)
        unscaled_rotation = rotation / x_scale
        score_offset, product, total = (
            offset @ unscaled_rotation,
            torch.zeros_like(unscaled_rotation),
            unscaled_rotation.new_zeros(()),
        )
        for block, block_weights in blocks:
            score = (block @ unscaled_rotation - score_offset) * block_weights
            product, total = torch.addmv(product, block.t(), score), total + score.sum()
        product = (product - offset * total) / x_scale
        score_norm = product @ rotation
        if score_norm <= min_score_norm:
            break
        loading, y_loading = product / score_norm, rotation @ covariance / score_norm
        covariance = covariance - product[:, None] * y_loading
        directions, rotations = (
            torch.column_stack([directions, direction]),
            torch.column_stack([rotations, rotation]),
        )
        loadings, y_loadings = (
            torch.column_stack([loadings, loading]),
            torch.column_stack([y_loadings, y_loading]),
        )
        step_counts.append(step_count)
        variances = torch.cat([variances, score_norm[None] / degrees_of_freedom])
    model = LatentModel(
        mean=mean,
        scale=x_scale,
        weights=directions,
        rotations=rotations,
        loadings=loadings,
        y_loadings=y_loadings,
        y_mean=y_mean,
        y_scale=y_scale,
        score_variance=variances,
    )
    return model, step_counts


def _compute_scale(variance: Tensor, mean: Tensor, scale: bool) -> Tensor:
    """The standard deviation, or 1 for a column that is constant or is not to be scaled."""
    is_scaled = (variance > (torch.finfo(mean.dtype).eps * mean).square()) & scale
    return torch.where(is_scaled, variance, 1.0).sqrt()
