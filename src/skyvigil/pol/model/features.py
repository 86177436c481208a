"""The network's input features: one vector for each cell of six steps (12 hours).

The modelled natural perturbations are subtracted, so the residual is thrust. Absolute longitude and
date are not features.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .forces import compute_inclination_deg_per_day, compute_triaxial_deg_per_day2
from .orbit import compute_step_mask, repeat_last_valid


class CellFeatures(NamedTuple):
    values: Tensor  # (B, N, 61) features of the N cells
    valid_mask: Tensor  # (B, N) False for padding cells
    present: Tensor  # (B, 6 N) False for padding steps
    cumulative_thrust: Tensor  # (B, 3, 6 N) running sums of thrust


def shift_series(series: Tensor, offset: int) -> Tensor:
    """Return `series[..., t + offset]` of `(B, C, T)` series, with replicate padding."""
    if offset > 0:
        return F.pad(series, [0, offset], mode="replicate")[..., offset:]
    return F.pad(series, [-offset, 0], mode="replicate")[..., :offset]


def smooth_cell_means(means: Tensor) -> Tensor:
    """Apply a 1-2-1 filter to cell means, to remove the daily and half-daily lunisolar terms."""
    return (shift_series(means, -1) + 2 * means + shift_series(means, 1)) / 4


def compute_cell_means(series: Tensor, cell_mask: Tensor) -> tuple[Tensor, Tensor]:
    """`(B, C, N)` raw and smoothed cell means of `(B, C, 6 N)` series, independent of padding."""
    means = repeat_last_valid(F.avg_pool1d(series, 6), cell_mask)
    return means, repeat_last_valid(smooth_cell_means(means), cell_mask)


def _compute_signed_log(values: Tensor, unit: float) -> Tensor:
    """Signed log scaling: linear below `unit`. Burn sizes span four orders of magnitude."""
    values = values.float()
    return ((values.abs() / unit + 1).log() * 0.5).copysign(values)


def _split_into_cells(steps: Tensor) -> Tensor:
    return torch.unflatten(steps, -1, [-1, 6])


def _compute_thrust(elements: Tensor, present: Tensor, start_s: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(B, 3, T)` drift rate and inclination vector minus the integrated natural
    perturbations, and those perturbations' `(B, 3, T / 6)` rates. T must be a multiple of 6.
    """
    middle = elements[..., 3::6]
    time_s = start_s[:, None] + 43200.0 * torch.arange(middle.shape[2], device=start_s.device)
    inclination_rates = compute_inclination_deg_per_day(middle[:, 2:4], time_s + 21600)
    rates = torch.cat([compute_triaxial_deg_per_day2(middle[:, :1]).float(), inclination_rates], 1)
    natural_change = (
        (_split_into_cells(present)[:, None] * rates[..., None] / 12).flatten(2).cumsum(2)
    )
    return elements[:, 1:4] - natural_change, rates


def compute_features(elements: Tensor, known: Tensor, start_s: Tensor) -> CellFeatures:
    pad_length = -known.shape[1] % 6
    elements, known = (
        F.pad(elements, [0, pad_length], mode="replicate"),
        F.pad(known, [0, pad_length]),
    )
    present = compute_step_mask(known)
    cumulative_thrust, rates = _compute_thrust(elements, present, start_s)
    valid_mask = present[:, ::6]
    means, daily = compute_cell_means(torch.cat([elements, cumulative_thrust], 1), valid_mask)
    longitude, drift, inclination, eccentricity, daily_thrust = daily.split([1, 1, 2, 2, 3], 1)
    speed = shift_series(longitude, 1) - shift_series(longitude, -1)
    parts = [
        _compute_signed_log(drift, 0.01),
        _compute_signed_log(speed, 0.01),
        _compute_signed_log(speed - drift, 0.01),
        rates * 500,
        _compute_signed_log(inclination, 0.1),
        _compute_signed_log(inclination.square().sum(1, keepdim=True).sqrt(), 0.02),
        _compute_signed_log(eccentricity.square().sum(1, keepdim=True).sqrt(), 1e-3),
        _compute_signed_log(
            (shift_series(eccentricity, 1) - eccentricity).square().sum(1, keepdim=True).sqrt(),
            1e-4,
        ),
        _compute_signed_log(means[:, 6:] - shift_series(means[:, 6:], -1), 0.002),
        _split_into_cells(known).float().mean(2)[:, None],
    ]
    for cell_count in [2, 6, 24]:
        for offset in [cell_count, -cell_count]:
            parts.append(_compute_signed_log(shift_series(longitude, offset) - longitude, 0.03))
            parts.append(
                _compute_signed_log(
                    shift_series(daily_thrust, offset) - daily_thrust, 0.002 * cell_count**0.5
                )
            )
    # Element sets lag a burn, but the longitude lines before and after intersect at its true time.
    for cell_count in [6, 14, 32]:
        later, earlier = (
            shift_series(daily[:, :7], cell_count),
            shift_series(daily[:, :7], -cell_count),
        )
        longitude_residual = (
            later[:, :1] - earlier[:, :1] - (later[:, 1:2] + earlier[:, 1:2]) * (cell_count / 2)
        )
        change = later[:, 6:] - earlier[:, 6:]
        parts.append(
            _compute_signed_log(longitude_residual * change / (change * change + 1e-4), 0.7)
        )
        parts.append(_compute_signed_log(change, 0.03))
    parts.append(_compute_signed_log(shift_series(drift, 8) - shift_series(drift, -8), 0.02))
    # Per-step differences locate a burn within its cell, and reveal electric thrust.
    steps = (cumulative_thrust - shift_series(cumulative_thrust, -1)).float()
    parts.append(_compute_signed_log(_split_into_cells(steps[:, 0]).transpose(1, 2), 0.004))
    parts.append(_compute_signed_log(_split_into_cells(steps[:, 2]).transpose(1, 2), 0.0005))
    second_difference = steps - shift_series(steps, -1)
    parts.append(
        _compute_signed_log(F.max_pool1d(second_difference.abs() * present[:, None], 6), 0.0005)
    )
    return CellFeatures(torch.cat(parts, 1).transpose(1, 2), valid_mask, present, cumulative_thrust)
