"""Decoding of the network's outputs to a valid node sequence and to burn windows.

The integer codes are those of `skyvigil.pol.nodes`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .features import compute_cell_means
from .orbit import find_flagged_neighbours


def _find_peaks(
    density: Tensor, nearby_probability: Tensor, cell_mask: Tensor, min_separation: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the peaks of `density` by non-maximum suppression.

    Returns, for each cell, the event probability (zero unless it is a peak), the most probable
    step, and the index of the nearest peak.

    Args:
        density: `(B, C, 6 N)` event probabilities at each step.
        nearby_probability: `(B, C, N)` probabilities of an event within five cells.
        cell_mask: `(B, N)` False for padding.
        min_separation: the suppression radius, in cells.
    """
    # Mask after each pass: the second would otherwise read what the first wrote to the padding.
    step_mask = cell_mask.repeat_interleave(6, 1)[:, None]
    smooth = F.avg_pool1d(F.avg_pool1d(density, 5, 1, 2) * step_mask, 5, 1, 2) * step_mask
    height, step = smooth.unflatten(2, [-1, 6]).max(3)
    is_peak = (height == F.max_pool1d(height, 2 * min_separation + 1, 1, min_separation)) & (
        height > 0
    )
    cell = torch.arange(height.shape[2], device=density.device)
    before, after = find_flagged_neighbours(is_peak)
    peak_index = torch.where(cell - before <= after - cell, before, after)
    mass = density.unflatten(2, [-1, 6]).sum(3) * ((peak_index - cell).abs() <= 2 * min_separation)
    mass = torch.zeros_like(mass).scatter_add(2, peak_index, mass).clamp_max(1.0)
    # `nearby_probability` is more reliable, but alone it misses events whose time a gap obscures.
    probability = torch.maximum(
        torch.minimum(nearby_probability, 3 * mass),
        (nearby_probability + 2 * mass) / 3 * (mass > 0),
    )
    return probability, step + 6 * cell, peak_index


def _decode_viterbi_path(
    evidence: Tensor, departure_logits: Tensor, arrival_logits: Tensor
) -> Tensor:
    """Return the most probable `(B, 2, N)` station-keeping mask, by the Viterbi algorithm.

    With two states, the recursion needs only the log-probability margin of keeping over drifting.
    """
    margin = torch.zeros_like(evidence[..., 0])
    margins = []
    for cell_evidence, departure, arrival in zip(  # noqa: B905
        evidence.unbind(2), departure_logits.unbind(2), arrival_logits.unbind(2)
    ):
        margins.append(margin)
        margin = torch.maximum(margin, arrival) - (margin + departure).relu() + cell_evidence
    previous_margins = torch.stack(margins, 2)
    stays, has_left = (
        (previous_margins >= arrival_logits).unbind(2),
        (previous_margins + departure_logits > 0).unbind(2),
    )
    path = [margin > 0]
    for cell in range(evidence.shape[2] - 1, 0, -1):
        path.append(torch.where(path[-1], stays[cell], has_left[cell]))
    return torch.stack(path, 2).flip(2)


def _gather_windows(density: Tensor, row: Tensor, step: Tensor, radius: int) -> Tensor:
    """`(K, 2 reach + 1)` values of `(R, T)` around K steps, and zero beyond the ends."""
    offsets = torch.arange(2 * radius + 1, device=step.device)
    return F.pad(density, [radius, radius])[row[:, None], step[:, None] + offsets]


def decode_nodes(
    modes: Tensor,
    density: Tensor,
    nearby_probability: Tensor,
    cumulative_thrust: Tensor,
    valid_mask: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return `(K, 5)` nodes (object, step, direction, kind, mode) and uncalibrated probabilities.

    ID and IK alternate, AD occurs only in an east-west drift, and each station-keeping segment has
    one mode.
    """
    object_count, cell_count = valid_mask.shape
    mass, step, _ = _find_peaks(density[:, :4], nearby_probability[:, :4], valid_mask, 8)
    # Penalise nodes within three cells of an end, where only one or two element sets support them.
    edge_distance = torch.minimum(valid_mask.cumsum(1), valid_mask.flip(1).cumsum(1).flip(1))[
        :, None
    ]
    logits = torch.where(
        mass > 0, mass.clamp(1e-5, 0.99).logit() - 3.0 * (edge_distance <= 3), -1e4
    )
    logits[..., 0] = -1e4
    # Logits of adjacent cells are correlated, so down-weight small `evidence` values.
    evidence = (modes[..., 1:].logsumexp(3) - modes[..., 0]).clamp(-6.0, 6.0)
    evidence = evidence * (0.002 + 0.0015 * evidence.square()) * valid_mask[:, None]
    is_keeping = _decode_viterbi_path(evidence, logits[:, 0::2] + 0.5, logits[:, 1::2] + 0.5)
    is_transition = F.pad(is_keeping[..., 1:] != is_keeping[..., :-1], [1, 0])
    segment_ids = is_transition.cumsum(2)[..., None].expand(-1, -1, -1, 4)
    mode_probabilities = modes.softmax(3) * valid_mask[:, None, :, None]
    mode_totals = (
        torch.zeros_like(mode_probabilities)
        .scatter_add(2, segment_ids, mode_probabilities)
        .gather(2, segment_ids)
    )
    mode = (mode_totals[..., 1:].argmax(3) + 1) * is_keeping

    adjustment_probability, adjusted_step, _ = _find_peaks(
        density[:, 4:5], nearby_probability[:, 4:5], valid_mask, 4
    )
    is_suppressed = F.max_pool1d((is_transition[:, :1] | is_keeping[:, :1]).float(), 5, 1, 2) > 0
    # A jump in longitude alone is a bad element set; an adjustment also changes the drift rate.
    rate = compute_cell_means(cumulative_thrust[:, :1], valid_mask)[1].float()
    rate_range = F.max_pool1d(rate, 41, 1, 20) + F.max_pool1d(-rate, 41, 1, 20)
    is_suppressed = is_suppressed | (rate_range < 0.07)
    is_adjusted = (adjustment_probability > 0.4 + 0.5 * (edge_distance <= 3)) & ~is_suppressed
    kind = is_transition * (1 + is_keeping)
    kind[:, :1] += 3 * is_adjusted
    step = torch.where(is_keeping, step[:, 1::2], step[:, 0::2])
    step[:, :1] = torch.where(is_adjusted, adjusted_step.clamp_min(1), step[:, :1])

    object_index, direction, cell = kind.nonzero().unbind(1)
    kind, step = kind[object_index, direction, cell], step[object_index, direction, cell]
    channel = torch.where(kind == 3, 4, 2 * direction + kind - 1)
    probability = nearby_probability[object_index, channel, cell]
    events = torch.stack(
        [object_index, step, direction, kind, mode[object_index, direction, cell]], 1
    )

    series_index = torch.arange(2 * object_count, device=valid_mask.device)
    start_mode = mode[..., 0].flatten()
    starts = torch.stack(
        [series_index // 2, series_index * 0, series_index % 2, series_index * 0, start_mode], 1
    )
    start_totals = mode_totals[:, :, 0].flatten(0, 1)
    nodes = torch.cat([starts, events])
    order = ((nodes[:, 0] * 6 * cell_count + nodes[:, 1]) * 2 + nodes[:, 2]).argsort()
    return nodes[order], torch.cat(
        [start_totals[series_index, start_mode] / start_totals.sum(1), probability]
    )[order]


def decode_burns(
    density: Tensor, nearby_probability: Tensor, cumulative_thrust: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `(M, 4)` burns (object, direction, first step, last step) and their delta-v in m/s.

    Args:
        density: `(B, 2, 6 N)` burn probabilities at each step.
        nearby_probability: `(B, 2, N)` probabilities of a burn within five cells.
        cumulative_thrust: `(B, 3, 6 N)` running sums of thrust in drift rate and inclination.
        steps: `(B,)` lengths of the histories.
    """
    cell_mask = (
        6 * torch.arange(nearby_probability.shape[2], device=nearby_probability.device)
        < steps[:, None]
    )
    mass, step, peak_index = _find_peaks(density, nearby_probability, cell_mask, 4)
    object_index, direction, cell = (mass > 0.5).nonzero().unbind(1)
    row, step = 2 * object_index + direction, step[object_index, direction, cell]
    is_same_peak = (
        _gather_windows(peak_index.repeat_interleave(6, 2).flatten(0, 1), row, step, 48)
        == cell[:, None]
    )
    cumulative_mass = (_gather_windows(density.flatten(0, 1), row, step, 48) * is_same_peak).cumsum(
        1
    )
    first = (step - 49 + (cumulative_mass < 0.04 * cumulative_mass[:, -1:]).sum(1)).clamp_min(0)
    last = torch.minimum(
        step - 47 + (cumulative_mass < 0.96 * cumulative_mass[:, -1:]).sum(1),
        steps[object_index] - 1,
    )
    # Delta-v is the difference of the median levels before and after, bounded by adjacent burns.
    daily = compute_cell_means(cumulative_thrust, cell_mask)[1]
    earliest = torch.where((row == row.roll(1)) & (step > step.roll(1)), last.roll(1) + 12, 0)
    has_next = (row == row.roll(-1)) & (step < step.roll(-1))
    latest = torch.where(has_next, first.roll(-1) - 6, steps[object_index] - 1)
    offsets = 6 * torch.arange(1, 10, device=step.device)
    before = torch.maximum(first[:, None] - offsets, torch.minimum(earliest, first)[:, None]) // 6
    after = torch.minimum(last[:, None] + 6 + offsets, torch.maximum(latest, last)[:, None]) // 6
    levels = daily.transpose(1, 2)[object_index[:, None], torch.stack([before, after])].median(2)[0]
    change = levels[1] - levels[0]
    delta_v_m_s = torch.where(
        direction == 0, 2.839 * change[:, 0].abs(), 53.66 * change[:, 1:].norm(2, 1)
    )
    return torch.stack([object_index, direction, first, last], 1), delta_v_m_s.float()
