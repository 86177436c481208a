"""Node metrics against SPLID labels or against time windows."""

from collections import defaultdict

import torch
from torch import Tensor
from torchmetrics import Metric

from skyvigil.pol.nodes import SS


class _DetectionCounts(Metric):
    full_state_update = False
    counts: Tensor  # true positives, false positives, false negatives, squared error in steps

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    def _add_counts(
        self, true_positives: int, false_positives: int, false_negatives: int, squared_error: float
    ) -> None:
        self.counts += self.counts.new_tensor(
            [true_positives, false_positives, false_negatives, squared_error]
        )

    def compute(self) -> dict[str, Tensor]:
        true_positives, false_positives, false_negatives, squared_error = self.counts
        ratios = {
            "precision": true_positives / (true_positives + false_positives),
            "recall": true_positives / (true_positives + false_negatives),
            "f2": 5 * true_positives / (5 * true_positives + 4 * false_negatives + false_positives),
            "rmse": (squared_error / true_positives).sqrt(),
        }
        return {"tp": true_positives, "fp": false_positives, "fn": false_negatives} | {
            name: ratio.nan_to_num() for name, ratio in ratios.items()
        }


def _group_by_object_and_direction(nodes: Tensor) -> defaultdict[tuple[int, int], list[list[int]]]:
    groups = defaultdict(list)
    for node in nodes.tolist():
        groups[node[0], node[2]].append(node)
    return groups


class SplidScores(_DetectionCounts):
    """The official SPLID scores of `(N, 5)` nodes: object, step, direction, kind and mode.

    As in the official scorer, each true node in turn matches the first unmatched prediction within
    the tolerance, in input order. A match with a wrong label is a false positive and not a false
    negative. Objects that are absent from the truth are ignored.

    Args:
        tolerance_steps: the largest time difference of a match, in steps of two hours.
    """

    def __init__(self, tolerance_steps: int = 6) -> None:
        super().__init__()
        self.tolerance_steps = tolerance_steps

    def update(self, predicted: Tensor, truth: Tensor) -> None:
        predicted = predicted[torch.isin(predicted[:, 0], truth[:, 0])]
        unmatched = _group_by_object_and_direction(predicted)
        true_positives = false_negatives = squared_error = 0
        for object_index, step, direction, *label in truth.tolist():
            candidates = unmatched[object_index, direction]
            match = next((n for n in candidates if abs(n[1] - step) <= self.tolerance_steps), None)
            if match is None:
                false_negatives += 1
                continue
            candidates.remove(match)
            if match[3:] == label:
                true_positives, squared_error = (
                    true_positives + 1,
                    squared_error + (match[1] - step) ** 2,
                )
        self._add_counts(
            true_positives, len(predicted) - true_positives, false_negatives, squared_error
        )


def match_windows(predicted: Tensor, windows: Tensor) -> list[int]:
    """For each of the `(W, 7)` windows, return the matched row of `predicted`, or -1.

    The columns are object, step, direction, kind, first step, last step, and 1 if the window is
    graded clear or 0 if ambiguous.
    """
    indexed_nodes = torch.cat([predicted, torch.arange(len(predicted)).to(predicted)[:, None]], 1)
    unmatched, rows = _group_by_object_and_direction(indexed_nodes), windows.tolist()
    matched_rows = [-1] * len(rows)
    # Match clear windows first, in order of last step: this greedy order maximises the matches.
    for window_index in sorted(
        range(len(rows)), key=lambda window_index: (-rows[window_index][6], rows[window_index][5])
    ):
        object_index, _, direction, kind, first, last, _ = rows[window_index]
        candidates = [
            n for n in unmatched[object_index, direction] if n[3] == kind and first <= n[1] <= last
        ]
        if candidates:
            unmatched[object_index, direction].remove(min(candidates))
            matched_rows[window_index] = min(candidates)[5]
    return matched_rows


class WindowScores(_DetectionCounts):
    """Scores of `(N, 5)` nodes against `(W, 7)` windows, as `match_windows` takes them.

    `SS` nodes are ignored, and so is a node that matches an ambiguous window.
    """

    def update(self, predicted: Tensor, windows: Tensor) -> None:
        predicted = predicted[predicted[:, 3] != SS]
        matched_rows = windows.new_tensor(match_windows(predicted, windows))
        is_clear = windows[:, 6] > 0
        is_hit = is_clear & (matched_rows >= 0)
        errors = predicted[matched_rows[is_hit].long(), 1] - windows[is_hit, 1]
        true_positives, false_positives = (
            int(is_hit.sum()),
            len(predicted) - int((matched_rows >= 0).sum()),
        )
        self._add_counts(
            true_positives,
            false_positives,
            int(is_clear.sum()) - true_positives,
            float(errors.square().sum()),
        )


def compute_scores(metric: Metric) -> dict[str, float]:
    return {
        name: int(value) if name in ("tp", "fp", "fn") else float(value)
        for name, value in metric.compute().items()
    }


def compute_correct_mask(predicted: Tensor, truth: Tensor, tolerance_steps: int = 36) -> Tensor:
    """Return the `(N,)` mask of correct nodes; `Confidence` estimates the probability of True.

    An `SS` node is correct if it has the true mode. Any other node is correct if a true node of its
    kind is within `tolerance_steps` (by default three days).
    """
    true_nodes = _group_by_object_and_direction(truth)
    return torch.tensor(
        [
            any(
                kind == true_node[3]
                and (
                    mode == true_node[4]
                    if kind == SS
                    else abs(step - true_node[1]) <= tolerance_steps
                )
                for true_node in true_nodes[object_index, direction]
            )
            for object_index, step, direction, kind, mode in predicted.tolist()
        ],
        dtype=torch.bool,
    )
