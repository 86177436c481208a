"""SPLID's two baselines. Each maps elements to a `Pattern` without burns."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyvigil.engine.checkpoint import Fitted
from skyvigil.heads.trees import Trees

from .features import shift_series
from .marker import Pattern
from .orbit import compute_step_mask, repeat_last_valid


def _build_pattern(kind: Tensor, mode: Tensor, probability: Tensor, known: Tensor) -> Pattern:
    """Build a `Pattern` with a node at step 0 and wherever the `(B, 2, T)` `kind` is nonzero."""
    is_node = (kind > 0) & compute_step_mask(known)[:, None]
    is_node[..., 0] = True
    object_index, step, direction = is_node.transpose(1, 2).nonzero().unbind(1)
    kinds = kind[object_index, direction, step] * (step > 0)
    nodes = torch.stack(
        [object_index, step, direction, kinds, mode[object_index, direction, step]], 1
    )
    confidence = probability[object_index, direction, step].float()
    return Pattern(nodes, confidence, nodes[:0, :4], confidence[:0])


def _sum_by_segment(segment_ids: Tensor, values: Tensor) -> Tensor:
    return torch.zeros_like(values).scatter_add(1, segment_ids, values).gather(1, segment_ids)


class Snict(nn.Module):
    """SPLID's heuristic: thresholds on the daily std of longitude and inclination."""

    def __init__(self, longitude_deg: float = 0.03, inclination_deg: float = 0.03) -> None:
        super().__init__()
        self.longitude_deg, self.inclination_deg = longitude_deg, inclination_deg

    def _classify_propulsion(
        self, longitude: Tensor, is_keeping: Tensor, present: Tensor
    ) -> Tensor:
        """Return each segment's mode code, from its longitude's standard deviation and range."""
        segment_ids = F.pad(is_keeping[:, 1:] != is_keeping[:, :-1], [1, 0]).cumsum(1)
        count = _sum_by_segment(segment_ids, present.to(longitude.dtype)).clamp_min(1)
        residual = (longitude - _sum_by_segment(segment_ids, longitude * present) / count) * present
        deviation = (_sum_by_segment(segment_ids, residual * residual) / count).sqrt()
        half_band = torch.zeros_like(residual).scatter_reduce(
            1, segment_ids, residual.abs(), "amax"
        )
        # Impulsive burns traverse the whole deadband; continuous thrust does not.
        fills_deadband = half_band.gather(1, segment_ids) < 2.8 * deviation
        return torch.where(deviation < 0.014, 2, torch.where(fills_deadband, 1, 3))

    def forward(self, elements: Tensor, known: Tensor, start_s: Tensor) -> Pattern:
        inclination = elements[:, 2:4].square().sum(1).sqrt()
        series = torch.stack([elements[:, 0], inclination], 1).double()
        mean, square = [F.avg_pool1d(x, 12, 1) for x in [series, series * series]]
        std = F.pad((square - mean * mean).clamp_min(0).sqrt(), [11, 0], mode="replicate")
        present = compute_step_mask(known)
        std = repeat_last_valid(std, present)
        is_drifting = torch.stack(
            [std[:, 0] > self.longitude_deg, std[:, 1] > self.inclination_deg], 1
        )
        # A detection counts if it holds for most of two days.
        is_drifting = (
            F.avg_pool1d(F.pad(is_drifting.float(), [12, 12], mode="replicate"), 25, 1) > 0.5
        )
        is_drifting = repeat_last_valid(is_drifting, present)
        kind = F.pad(is_drifting[..., 1:] != is_drifting[..., :-1], [1, 0]) * (
            2 - is_drifting.long()
        )
        before, after = shift_series(std[:, :1], -1), shift_series(std[:, :1], 12)
        change = ((after - before).abs() / before.clamp_min(1e-9)).float()
        is_steady = F.max_pool1d((~is_drifting[:, :1]).float(), 49, 1, 24) == 0
        is_largest = change == F.max_pool1d(change, 49, 1, 24)
        kind[:, :1] += 3 * (is_steady & is_largest & (change > 0.1))
        propulsion = self._classify_propulsion(series[:, 0], ~is_drifting[:, 0], present)
        mode = propulsion[:, None] * ~is_drifting
        return _build_pattern(kind, mode, torch.ones_like(std), known)


def compute_lag_features(elements: Tensor) -> Tensor:
    """`(B, T, 25)` features of each step and those before it."""
    longitude, drift, inclination_vector, eccentricity = elements.split([1, 1, 2, 2], 1)
    inclination = inclination_vector.square().sum(1, keepdim=True).sqrt()
    level = [
        drift,
        inclination,
        eccentricity.square().sum(1, keepdim=True).sqrt(),
        inclination_vector,
    ]
    series = torch.cat([longitude, drift, inclination_vector], 1)
    changes = [(series - shift_series(series, -lag)).abs() for lag in [1, 12, 60, 180, 540]]
    return torch.cat(level + changes, 1).transpose(1, 2).float()


class Forest(Fitted):
    """A random forest per direction, whose classes are the latest node's kind and mode."""

    if TYPE_CHECKING:
        east_west: Trees
        north_south: Trees
    classes: Tensor  # (2, 16) 4 * kind + mode of each forest's outputs

    def forward(self, elements: Tensor, known: Tensor, start_s: Tensor) -> Pattern:
        rows = compute_lag_features(elements).flatten(0, 1)
        best = [self.east_west(rows).max(1), self.north_south(rows).max(1)]
        shape = [2, known.shape[0], known.shape[1]]
        label = self.classes.gather(1, torch.stack([pair[1] for pair in best]))
        label = label.view(shape).transpose(0, 1)
        probability = torch.stack([pair[0] for pair in best]).view(shape).transpose(0, 1)
        has_changed = F.pad(label[..., 1:] != label[..., :-1], [1, 0])
        return _build_pattern(has_changed * (label // 4), label % 4, probability, known)
