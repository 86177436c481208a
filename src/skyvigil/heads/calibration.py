"""Probabilities from an SVM's decision values."""

import torch
from torch import Tensor


def fit_sigmoids(decision: Tensor, signs: Tensor) -> Tensor:
    """Platt's `(P, 2)` slope and offset from `(P, N)` held-out decisions with nonzero signs."""
    positives, negatives = (signs > 0).sum(1, keepdim=True), (signs < 0).sum(1, keepdim=True)
    # Softened targets keep the slope finite when the classes are separable.
    target = torch.where(signs > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2)).double()
    row_mask = (signs != 0).double()
    scale = (
        ((decision.square() * row_mask).sum(1, keepdim=True) / row_mask.sum(1, keepdim=True))
        .sqrt()
        .clamp_min(1e-12)
    )
    terms = torch.stack([decision / scale, torch.ones_like(decision)], 1)
    parameters = decision.new_zeros(len(decision), 2)
    ridge = 1e-6 * torch.eye(2, device=decision.device)
    for _ in range(60):
        probability = (parameters[:, None] @ terms)[:, 0].sigmoid()
        curvature = (
            terms * (row_mask * probability * (1 - probability))[:, None]
        ) @ terms.mT + ridge
        step = torch.linalg.solve(
            curvature, (terms * (row_mask * (target - probability))[:, None]).sum(2)
        )
        parameters = parameters + step / (step.abs().amax(1, keepdim=True) / 2).clamp_min(1)
        if step.abs().max() < 1e-6:
            break
    # Held-out decisions for a class of one or two rows can give a negative slope; clamp it to 0.
    return torch.cat([parameters[:, :1].clamp_min(0) / scale, parameters[:, 1:]], 1)


def couple_pairwise_probabilities(pairwise: Tensor, pairs: Tensor, class_count: int) -> Tensor:
    """Return `(N, K)` class probabilities from `(N, P)` probabilities of each pair's second class.

    The second method of Wu, Lin and Weng (2004), which LIBSVM also uses.
    """
    probability = pairwise.clamp(1e-7, 1 - 1e-7)
    if class_count == 2:
        return torch.cat([1 - probability, probability], 1)
    win_probabilities = probability.new_zeros([probability.shape[0], class_count, class_count])
    win_probabilities[:, pairs[:, 1], pairs[:, 0]] = probability
    win_probabilities[:, pairs[:, 0], pairs[:, 1]] = 1 - probability
    # Adding 1 to every entry makes the matrix nonsingular and only rescales the solution.
    matrix = (
        torch.diag_embed(win_probabilities.square().sum(1))
        - win_probabilities * win_probabilities.transpose(1, 2)
        + 1
    )
    solution: Tensor = torch.linalg.solve(matrix, torch.ones_like(matrix[:, :, :1]))[
        :, :, 0
    ].clamp_min(0)
    return solution / solution.sum(1, keepdim=True)
