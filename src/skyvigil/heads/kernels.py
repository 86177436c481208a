"""Kernel functions."""

import torch
from torch import Tensor, nn

KINDS = ("linear", "poly", "rbf", "chi2")


def _compute_chi2_distance(x: Tensor, y: Tensor) -> Tensor:
    total = x.new_zeros([x.shape[0], y.shape[0]])
    # Column by column, so that no (N, M, D) temporary is made. The tiny term makes 0 / 0 zero.
    y_columns = y.t().contiguous()
    for column in range(x.shape[1]):
        x_column, y_column = x[:, column : column + 1], y_columns[column]
        difference = x_column - y_column
        total.addcdiv_(difference * difference, (x_column + 1e-30) + y_column)
    return total


class Kernel(nn.Module):
    """scikit-learn's kernels: `(N, D)` and `(M, D)` to `(N, M)`.

    linear is x.y, poly (gamma x.y + coef0)^degree, rbf exp(-gamma |x - y|^2), and chi2
    exp(-gamma sum (x - y)^2 / (x + y)) for features that are not negative.
    """

    def __init__(self, kind: str, gamma: float = 1.0, degree: int = 3, coef0: float = 0.0) -> None:
        super().__init__()
        self.kind = kind
        self.gamma = float(gamma)
        self.degree = int(degree)
        self.coef0 = float(coef0)

    def prepare_rows(self, y: Tensor) -> Tensor:
        """Precompute the right-hand operand of `compute_gram`, for reuse across calls."""
        if self.kind == "chi2":
            return y
        if self.kind != "rbf":
            return y * self.gamma if self.kind == "poly" else y
        # With the norms as two more columns, one matrix product gives the whole exponent.
        norms = y.square().sum(-1, keepdim=True)
        return torch.cat([2.0 * y, -norms, -torch.ones_like(norms)], -1) * self.gamma

    def compute_gram(self, x: Tensor, prepared: Tensor) -> Tensor:
        if self.kind == "linear":
            return x @ prepared.transpose(-1, -2)
        if self.kind == "poly":
            return (x @ prepared.transpose(-1, -2) + self.coef0) ** self.degree
        if self.kind == "chi2":
            exponent = _compute_chi2_distance(x, prepared).mul_(-self.gamma)
        else:
            norms = x.square().sum(-1, keepdim=True)
            exponent = torch.cat([x, torch.ones_like(norms), norms], -1) @ prepared.transpose(
                -1, -2
            )
        # Clamp the exponent: values near underflow are negligible and very slow on a CPU.
        return exponent.clamp_min_(-40.0).exp_()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.compute_gram(x, self.prepare_rows(y))


def get_block_row_count(column_count: int, reference: Tensor) -> int:
    """Return the kernel rows per block that fit the CPU cache or GPU memory of `reference`."""
    return max(64, (1 << 20 if reference.is_cpu else 1 << 27) // max(1, column_count))


class KernelRows:
    """The kernel matrix of the training rows, with each row computed on demand and cached."""

    def __init__(self, kernel: Kernel, x: Tensor) -> None:
        self.kernel, self.x, self.prepared = kernel, x, kernel.prepare_rows(x)
        self.rows = x.new_empty(len(x), len(x))  # Memory is committed only as rows are written.
        self.slot = torch.full([len(x)], -1, device=x.device)
        self.cached_count = 0

    def cache_rows(self, index: Tensor) -> Tensor:
        """Compute the uncached rows in `index`, and return their positions in `self.rows`."""
        missing = index[self.slot[index] < 0].unique()
        for part in missing.split(get_block_row_count(len(self.x), self.x)):
            end = self.cached_count + len(part)
            self.rows[self.cached_count : end] = self.kernel.compute_gram(
                self.x[part], self.prepared
            )
            self.slot[part] = torch.arange(self.cached_count, end, device=index.device)
            self.cached_count = end
        return self.slot[index]

    def get_block(self, index: Tensor, dtype: torch.dtype) -> Tensor:
        """`(P, Q, Q)` square blocks for `(P, Q)` row numbers."""
        # With many features, a cache lookup is cheaper than recomputation.
        if self.kernel.kind == "chi2" or (self.x.shape[1] > 150 and dtype == self.x.dtype):
            return self.rows.take(
                self.cache_rows(index)[:, :, None] * len(self.x) + index[:, None]
            ).to(dtype)
        rows = self.x[index].to(dtype)
        return self.kernel.forward(rows, rows)

    def estimate_rounding_error(self, coefficients: Tensor) -> float:
        """Estimate the rounding error of the matrix's product with `(P, N)` coefficients."""
        largest = (
            self.rows[: self.cached_count : 1 + self.cached_count // 16].abs().max()
            if self.cached_count
            else 0.0
        )
        return float(2 * torch.finfo(self.x.dtype).eps * largest * coefficients.norm(dim=1).max())

    def compute_exact_product(self, coefficients: Tensor) -> Tensor:
        """The matrix times `(P, N)` coefficients, recomputed in float64."""
        x, product = self.x.double(), torch.zeros_like(coefficients)
        prepared = self.kernel.prepare_rows(x)
        for part in coefficients.any(0).nonzero()[:, 0].split(get_block_row_count(len(x), x)):
            product.addmm_(coefficients[:, part], self.kernel.compute_gram(x[part], prepared))
        return product

    def sum_weighted_rows(self, index: Tensor, weights: Tensor) -> Tensor:
        """`(P, N)` sums of the `(P, Q)` rows, each times its weight."""
        is_nonzero = weights != 0
        counts = is_nonzero.sum(1)
        return nn.functional.embedding_bag(
            self.cache_rows(index[is_nonzero]),
            self.rows,
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=weights[is_nonzero].to(self.rows.dtype),
        )
