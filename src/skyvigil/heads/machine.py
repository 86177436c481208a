"""A fitted support vector machine."""

import torch
from torch import Tensor, nn

from skyvigil.heads.calibration import couple_pairwise_probabilities
from skyvigil.heads.kernels import Kernel, get_block_row_count


def list_class_pairs(class_count: int, device: torch.device) -> Tensor:
    """`(P, 2)` pairs of classes, in scikit-learn's order."""
    return torch.triu_indices(class_count, class_count, 1, device=device).t()


def count_votes(decision: Tensor, pairs: Tensor, class_count: int) -> Tensor:
    """`(N, K)` one-versus-one votes from `(N, P)` decisions, positive for a pair's second class."""
    second_wins = (decision > 0).to(decision.dtype)
    votes = decision.new_zeros([decision.shape[0], class_count])
    return votes.index_add_(1, pairs[:, 1], second_wins).index_add_(1, pairs[:, 0], 1 - second_wins)


class KernelMachine(nn.Module):
    """One decision function for each of P pairs of classes, over shared support vectors.

    It is differentiable in its input, and TorchScript can export it.
    """

    centre: (
        Tensor  # (D,) subtracted from the input, so that a large mean loses no float32 precision
    )
    vectors: Tensor  # (S, D) less `centre`
    coefficients: Tensor  # (S, P)
    intercept: Tensor  # (P,)
    sigmoids: Tensor  # (P, 2) slope and offset
    pairs: Tensor  # (P, 2)

    def __init__(
        self,
        kernel: Kernel,
        classes: int,
        centre: Tensor,
        vectors: Tensor,
        coefficients: Tensor,
        intercept: Tensor,
        sigmoids: Tensor,
    ) -> None:
        super().__init__()
        self.kernel = kernel
        self.classes = classes
        self.register_buffer("centre", centre)
        self.register_buffer("vectors", vectors)
        self.register_buffer("coefficients", coefficients.to(vectors.dtype))
        self.register_buffer("intercept", intercept.to(vectors.dtype))
        self.register_buffer("sigmoids", sigmoids.to(vectors.dtype))
        self.register_buffer("pairs", list_class_pairs(classes, vectors.device))

    def forward(self, x: Tensor) -> Tensor:
        """`(N, D)` to `(N, P)` decisions, positive for the second class of each pair."""
        x = (x - self.centre).to(self.vectors.dtype)
        if self.kernel.kind == "linear":
            return x @ (self.vectors.t() @ self.coefficients) + self.intercept
        prepared = self.kernel.prepare_rows(self.vectors)
        blocks = x.split(get_block_row_count(self.vectors.shape[0], x))
        return (
            torch.cat(
                [self.kernel.compute_gram(block, prepared) @ self.coefficients for block in blocks]
            )
            + self.intercept
        )

    @torch.jit.export
    def classify(self, x: Tensor) -> Tensor:
        """`(N,)` class numbers. A tie goes to the lowest, as in LIBSVM."""
        return count_votes(self.forward(x), self.pairs, self.classes).argmax(1)

    @torch.jit.export
    def probabilities(self, x: Tensor) -> Tensor:
        """`(N, K)` probabilities; calibrated if the machine was fitted with `probability=True`."""
        pairwise = torch.addcmul(
            self.sigmoids[:, 1], self.forward(x), self.sigmoids[:, 0]
        ).sigmoid()
        return couple_pairwise_probabilities(pairwise, self.pairs, self.classes)
