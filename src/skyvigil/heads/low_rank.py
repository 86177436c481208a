"""The SVM on a low-rank (Nystrom) map of its kernel: for many rows, and behind an encoder."""

import torch
from torch import Tensor, nn

from skyvigil.heads.kernels import Kernel, get_block_row_count


def compute_whitening_matrix(gram: Tensor) -> Tensor:
    """From the landmarks' kernel, W such that k(x, landmarks) W has the kernel as dot product."""
    identity = torch.eye(gram.shape[0], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky(gram + (1e-6 * gram.diagonal().mean() + 1e-30) * identity)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse.t()


def compute_kernel_features(
    kernel: Kernel, x: Tensor, landmarks: Tensor, whitening_matrix: Tensor
) -> Tensor:
    """`(N, M + 1)` features, the last being the constant that carries the intercept."""
    features = x.new_ones(len(x), len(landmarks) + 1)
    prepared, step = kernel.prepare_rows(landmarks), get_block_row_count(len(landmarks), x)
    for rows, out in zip(x.split(step), features.split(step), strict=True):
        out[:, :-1] = kernel.compute_gram(rows, prepared) @ whitening_matrix
    return features


def fit_hinge(features: Tensor, signs: Tensor, cost: Tensor) -> Tensor:
    """Return the `(M + 1,)` w that minimises |w|^2 / 2 + sum(cost * hinge(signs * features w)).

    Newton's method on a Huber-smoothed hinge whose width shrinks to 0.02, as in Chapelle, "Training
    a Support Vector Machine in the Primal" (2007). Only the rows in the quadratic region enter the
    Hessian.
    """
    weights = cost.new_zeros(features.shape[1])
    penalty = torch.cat([torch.ones_like(weights[1:]), weights[:1] + 1e-6])
    margin_violation = torch.ones_like(cost)
    for width in (2.0, 0.4, 0.08, 0.02):
        for _ in range(25):
            hinge_slope = (margin_violation / width + 0.5).clamp(0, 1)
            gradient = (
                penalty * weights - (cost * hinge_slope * signs).to(features.dtype) @ features
            )
            quadratic_rows = ((margin_violation.abs() <= width / 2) & (cost > 0)).nonzero()[:, 0]
            # Subsampling a large quadratic region gives nearly the same Hessian.
            stride = 1 + len(quadratic_rows) // (30 * len(weights))
            rows = features[quadratic_rows[::stride]] * (
                cost[quadratic_rows[::stride], None] * stride / width
            ).sqrt().to(features.dtype)
            hessian = (rows.t() @ rows).double()
            hessian.diagonal().mul_(1 + 1e-5).add_(penalty)
            step = -torch.linalg.solve(hessian, gradient)
            change = -signs * (features @ step.to(features.dtype))
            low, high = 0.0, 2.0
            for _ in range(14):
                length = (low + high) / 2
                loss_derivative = (cost * change) @ (
                    (margin_violation + length * change) / width + 0.5
                ).clamp(0, 1)
                is_decreasing = loss_derivative + (penalty * (weights + length * step)) @ step < 0
                low, high = (length, high) if is_decreasing else (low, length)
            weights, margin_violation = weights + length * step, margin_violation + length * change
            if -(gradient @ step) < 1e-4 * (
                cost @ margin_violation.clamp_min(0) + weights @ weights
            ):
                break
    return weights


class LowRankSVM(nn.Module):
    """An SVM head that trains by gradient descent, with the encoder before it.

    Args:
        landmarks: `(M, D)` initial landmarks of the kernel map, such as a sample of encoded rows.
        classes: the number of classes.
        gamma: the RBF coefficient; by default one over the landmarks' total variance.
    """

    def __init__(self, landmarks: Tensor, classes: int, gamma: float | None = None) -> None:
        super().__init__()
        total_variance = float(landmarks.detach().var(0, correction=0).sum())
        self.kernel = Kernel("rbf", gamma or 1 / (total_variance or 1.0))
        self.landmarks = nn.Parameter(landmarks.detach().clone())
        self.linear = nn.Linear(
            len(landmarks), classes, device=landmarks.device, dtype=landmarks.dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        """`(N, D)` to `(N, K)` scores."""
        whitening_matrix = compute_whitening_matrix(
            self.kernel(self.landmarks.double(), self.landmarks.double())
        )
        scores: Tensor = self.linear(self.kernel(x, self.landmarks) @ whitening_matrix.to(x.dtype))
        return scores

    def loss(
        self,
        scores: Tensor,
        classes: Tensor,
        decay: float = 1e-4,
        class_weight: Tensor | None = None,
    ) -> Tensor:
        """Return the mean multi-class hinge loss plus an L2 penalty.

        Args:
            scores: `(N, K)` outputs of `forward`.
            classes: `(N,)` true class indices.
            decay: the L2 coefficient, equivalent to 1 / (C * rows).
            class_weight: optional `(K,)` loss weights.
        """
        hinge = nn.functional.multi_margin_loss(scores, classes, weight=class_weight)
        return hinge + decay / 2 * self.linear.weight.square().sum()
