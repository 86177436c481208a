"""Verdict thresholds from out-of-fold scores, and a confidence bound on the miss rate."""

import math

import torch
from torch import Tensor

_MAX_MISLABELLED_FRACTION = 0.02


def compute_roc_auc(positives: Tensor, negatives: Tensor) -> float:
    """Return the area under the ROC curve for the scores of `positives` and `negatives`."""
    ordered = negatives.sort()[0]
    below = torch.searchsorted(ordered, positives) + torch.searchsorted(
        ordered, positives, right=True
    )
    return float(below.double().mean() / (2 * len(negatives)))


def find_indistinct_classes(logits: Tensor, y: Tensor, min_separation: float) -> list[int]:
    """Return the fault classes whose ROC AUC against healthy rows is below `min_separation`."""
    classes = []
    for code in y[y > 0].unique().tolist() if (y == 0).any() else []:
        log_odds = logits[:, code] - logits[:, 0], logits[:, 1:].logsumexp(1) - logits[:, 0]
        if (
            max(compute_roc_auc(scores[y == code], scores[y == 0]) for scores in log_odds)
            < min_separation
        ):
            classes.append(code)
    return classes


def compute_healthy_offset(logits: Tensor, y: Tensor, weights: Tensor) -> float:
    """Return the offset to add to the healthy logit when too many healthy rows get fault labels.

    It is the smallest offset that mislabels at most `_MAX_MISLABELLED_FRACTION` of the healthy
    rows, limited to the one that equalises the healthy and faulty priors.
    """
    fault_margins = (logits[:, 1:].amax(1) - logits[:, 0])[y == 0].sort()[0]
    if not len(fault_margins) or not (y > 0).any():
        return 0.0
    max_offset = math.log(float(weights[y > 0].sum() / weights[y == 0].sum()))
    return max(
        0.0,
        min(
            float(fault_margins[int((1 - _MAX_MISLABELLED_FRACTION) * (len(fault_margins) - 1))]),
            max_offset,
        ),
    )


def _compute_weighted_quantile(values: Tensor, weights: Tensor, fraction: float) -> Tensor:
    ordered, order = values.sort()
    cumulative_weights = weights[order].double().cumsum(0)
    # For n faults, a new one is below the k-th lowest with probability k / (n + 1).
    index = (
        torch.searchsorted(
            cumulative_weights, fraction * (cumulative_weights[-1] + weights.mean()), right=True
        )
        - 1
    )
    return ordered[index.clamp(0, len(ordered) - 1)]


def fit_thresholds(
    p_fault: Tensor, is_fault: Tensor, weights: Tensor, miss_rate: float, false_alarm_rate: float
) -> Tensor:
    """Return `(2,)` thresholds on `p_fault`: healthy below the first, faulty above the second."""
    lower, upper = p_fault.new_tensor(0.25), p_fault.new_tensor(0.5)
    if is_fault.any():
        lower = lower.minimum(
            _compute_weighted_quantile(p_fault[is_fault], weights[is_fault], miss_rate)
        )
    if not is_fault.all():
        upper = upper.maximum(
            -_compute_weighted_quantile(-p_fault[~is_fault], weights[~is_fault], false_alarm_rate)
        )
    return torch.stack([lower, upper.clamp_max(0.99)])


def compute_miss_rate_bound(miss_count: float, fault_count: int, confidence: float = 0.95) -> float:
    """Return the one-sided Clopper-Pearson upper bound on the miss rate."""
    from scipy.special import betaincinv

    return (
        float(betaincinv(miss_count + 1, fault_count - miss_count, confidence))
        if miss_count < fault_count
        else 1.0
    )
