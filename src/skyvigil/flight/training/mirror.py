"""Left-right reflection of a flight, as data augmentation for a nearly symmetric aircraft."""

import torch
from torch import Tensor

from skyvigil.flight.data.examples import Layout
from skyvigil.flight.metrics import compute_column_std
from skyvigil.flight.variables import STATE

_LATERAL_VARIABLES = {"p", "r", "ay", "v", "beta"}
# The y component of gravity, and the rotation rates about the x and z axes.
_LATERAL_INTERNAL_CHANNELS = [1, 3, 5]
# A control is ambiguous if its weaker squared correlation exceeds this tolerance plus this fraction
# of its stronger one.
_R2_TOLERANCE, _MAX_R2_RATIO = 0.03, 0.35


def mirror_ticks(ticks: Tensor, layout: Layout) -> Tensor | None:
    """Reflect `(N, C)` internal ticks, or return None if a channel's symmetry is ambiguous.

    A control is lateral if it correlates with the lateral states and not with the longitudinal
    ones. Elevons correlate with both.
    """
    if not set(layout.state) <= set(STATE):
        return None
    state_count = len(layout.state) + 3
    is_lateral = torch.zeros(state_count, dtype=torch.bool, device=ticks.device)
    is_lateral[
        _LATERAL_INTERNAL_CHANNELS
        + [index + 3 for index, n in enumerate(layout.state) if n in _LATERAL_VARIABLES]
    ] = True
    standardised = (ticks - ticks.mean(0)) / compute_column_std(ticks)
    squared_correlation = (
        standardised[1:, :state_count].t() @ standardised[:-1, state_count:] / len(ticks)
    ).square()
    lateral_r2, longitudinal_r2 = (
        squared_correlation[is_lateral].amax(0),
        squared_correlation[~is_lateral].amax(0),
    )
    max_weaker_r2 = _R2_TOLERANCE + _MAX_R2_RATIO * torch.maximum(lateral_r2, longitudinal_r2)
    if (torch.minimum(lateral_r2, longitudinal_r2) > max_weaker_r2).any():
        return None
    neutral = torch.cat([ticks.new_zeros(state_count), ticks[:, state_count:].median(0)[0]])
    return torch.where(
        torch.cat([is_lateral, lateral_r2 > longitudinal_r2]), 2 * neutral - ticks, ticks
    )
