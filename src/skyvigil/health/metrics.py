"""Diagnosis and prognosis metrics. Diagnosis rows have weights that correct for subsampling."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skyvigil.health.model.prognoser import Prognosis


@dataclass
class ScoredPredictions:
    """`(N,)` predictions with their ground truth and row weights. Class 0 is healthy."""

    truth: Tensor
    label: Tensor
    p_fault: Tensor
    verdict: Tensor
    weights: Tensor


def _compute_ratio(numerator: Tensor | float, denominator: Tensor | float) -> float | None:
    return round(float(numerator) / float(denominator), 5) if denominator > 0 else None


def accumulate_positives(scored: ScoredPredictions) -> tuple[Tensor, Tensor, Tensor]:
    """Return the true and false positive weights at each distinct `p_fault`, and those values.

    The values are in descending order.
    """
    values, score_indices = (-scored.p_fault).unique(return_inverse=True)
    true_positives, false_positives = (
        torch.bincount(score_indices, scored.weights.double() * mask, len(values)).cumsum(0)
        for mask in (scored.truth > 0, scored.truth == 0)
    )
    return true_positives, false_positives, -values


def _compute_class_scores(
    true_positives: Tensor, actual: Tensor, predicted: Tensor
) -> dict[str, Any]:
    return {
        "false_negatives": round(float(actual - true_positives)),
        "false_positives": round(float(predicted - true_positives)),
        "precision": _compute_ratio(true_positives, predicted),
        "recall": _compute_ratio(true_positives, actual),
        "f1": _compute_ratio(2 * true_positives, actual + predicted),
    }


def score_diagnosis(scored: ScoredPredictions, classes: list[str]) -> dict[str, Any]:
    """Return fault-versus-healthy metrics, with per-class metrics under the key `classes`."""
    class_count, weights = len(classes), scored.weights.double()
    confusion = torch.bincount(
        scored.truth * class_count + scored.label, weights, class_count**2
    ).view(class_count, -1)
    verdicts = torch.bincount(scored.truth * 3 + scored.verdict, weights, class_count * 3).view(
        class_count, 3
    )
    faulty, healthy, _ = accumulate_positives(scored)
    area = (faulty / (faulty + healthy)) @ faulty.diff(prepend=faulty[:1] * 0)
    actual, predicted = confusion.sum(1), confusion.sum(0)
    return {
        "rows": round(float(actual.sum())),
        "faulty_rows": round(float(actual[1:].sum())),
        "missed": round(float(verdicts[1:, 0].sum())),
        "miss_rate": _compute_ratio(verdicts[1:, 0].sum(), actual[1:].sum()),
        "false_alarms": round(float(verdicts[0, 2])),
        "false_alarm_rate": _compute_ratio(verdicts[0, 2], actual[0]),
        "unknown_rate": _compute_ratio(verdicts[:, 1].sum(), actual.sum()),
        **_compute_class_scores(confusion[1:, 1:].sum(), actual[1:].sum(), predicted[1:].sum()),
        "average_precision": _compute_ratio(area, faulty[-1]),
        "accuracy": _compute_ratio(confusion.trace(), actual.sum()),
        "classes": {
            name: {
                "rows": round(float(actual[index])),
                "called_healthy": round(float(verdicts[index, 0])),
            }
            | _compute_class_scores(confusion[index, index], actual[index], predicted[index])
            for index, name in enumerate(classes)
        },
        "confusion": confusion.round().long().tolist(),
    }


def score_prognosis(prediction: Prognosis, truth: Tensor, max_life: float) -> dict[str, Any]:
    """Return error and interval metrics, with lives clamped to `max_life`, in the table's unit."""
    estimate, low, high, truth = (
        value.float().clamp_max(max_life) for value in (*prediction, truth)
    )
    error = estimate - truth
    return {
        "rows": len(truth),
        "max_life": max_life,
        "rmse": float(error.square().mean().sqrt()),
        "mean_absolute_error": float(error.abs().mean()),
        "bias": float(error.mean()),
        "coverage": _compute_ratio(((low <= truth) & (truth <= high)).sum(), len(truth)),
        "interval_width": float((high - low).mean()),
    }
