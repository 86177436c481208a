"""Health assessment: heads that score each class, and their calibrated blend."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from skyvigil.engine.checkpoint import Fitted


class Margins(Fitted):
    """Maps an SVM's `(N, P)` pairwise decision values to each class's `(N, K)` minimum margin."""

    pairs: Tensor  # (P, 2)
    classes: int

    def forward(self, decision: Tensor) -> Tensor:
        margins = decision.new_full([decision.shape[0], self.classes], 5.0)
        class_indices = self.pairs.t().flatten().expand(decision.shape[0], -1)
        signed_decisions = torch.cat([-decision, decision], 1)
        return (
            margins.scatter_reduce(1, class_indices, signed_decisions, "amin")
            .clamp_min(-5.0)
            .float()
        )


class LogShares(Fitted):
    """Maps `(N, K)` probabilities or logits to log probabilities, bounded below by `floor`."""

    floor: float
    from_logits: bool

    def forward(self, x: Tensor) -> Tensor:
        return ((x.softmax(1) if self.from_logits else x) + self.floor).log()


class Dense(Fitted):
    """One layer of a trained network."""

    weight: Tensor  # (inputs, outputs)
    bias: Tensor
    activated: bool

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addmm(self.bias, x, self.weight)
        return nn.functional.silu(x) if self.activated else x


class Landmarks(Fitted):
    """Maps `(N, D)` rows to their `(N, M)` kernel values with the landmark `points`."""

    if TYPE_CHECKING:
        kernel: nn.Module
    points: Tensor

    def forward(self, x: Tensor) -> Tensor:
        values: Tensor = self.kernel(x, self.points)
        return values


class Blend(Fitted):
    """A weighted sum of the members' `(N, K)` outputs, plus an offset."""

    if TYPE_CHECKING:
        members: nn.ModuleList
    weights: Tensor  # (M,)
    offset: Tensor  # (K,)

    def forward(self, features: Tensor) -> Tensor:
        total = self.offset.repeat(features.shape[0], 1)
        for index, member in enumerate(self.members):
            total += self.weights[index] * member(features)
        return total
