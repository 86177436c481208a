"""Skill relative to the dummy model, and coverage of the prediction intervals.

Attitude is scored as the direction of gravity in body axes, which has no wrap and no singularity.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from skyvigil.flight.data.examples import Layout, Track
from skyvigil.flight.model.attitude import compute_gravity_direction
from skyvigil.flight.variables import GRAVITY

# By model, and then by seconds ahead.
Scores = dict[str, dict[str, Any]]
_LONG_HORIZON_S = 2.0
# Limits on the start ticks and the total steps of a CPU batch, and their multiplier on a GPU.
_MAX_BATCH_SIZE, _MAX_BATCH_STEPS, _GPU_BATCH_FACTOR = 1024, 200_000, 32


def compute_column_std(rows: Tensor) -> Tensor:
    """Return each column's standard deviation, or 1 for a constant column."""
    std = rows.std(0)
    return torch.where(std > 1e-6 * rows.abs().amax(0) + 1e-12, std, 1.0)


def count_steps(seconds: float, layout: Layout) -> int:
    return max(1, round(seconds / layout.step_s))


def select_headline_horizons(scores: Scores) -> list[str]:
    """Return the keys of the one-step horizon and of the horizon nearest to `_LONG_HORIZON_S`."""
    horizons = list(next(iter(scores.values())))
    long_horizon = min(horizons, key=lambda key: abs(float(key) - _LONG_HORIZON_S), default=None)
    return list(dict.fromkeys([*horizons[:1], *([long_horizon] if long_horizon else [])]))


def convert_to_scored_state(state: Tensor) -> Tensor:
    """Replace the Euler angles of `(..., S)` states with the gravity direction."""
    return torch.cat(
        [compute_gravity_direction(state.movedim(-1, 0)).movedim(0, -1), state[..., 3:]], -1
    )


@dataclass
class RolloutResult:
    """Forecasts from the `starts` ticks of `track`."""

    track: Track
    starts: Tensor  # (B,)
    state: Tensor  # (B, N, S) with the gravity direction in place of the Euler angles
    half_width: Tensor  # (B, N, S - 2) interval half-widths: tilt, then the other variables

    @cached_property
    def _truth_and_mask(self) -> tuple[Tensor, Tensor]:
        """The `(B, N, S)` true states, and `(B, N, 1)` whether each was measured."""
        tick_offsets = torch.arange(1, self.state.shape[1] + 1)
        rows = (self.starts[:, None] + tick_offsets).clamp_max(len(self.track.state) - 1)
        is_known = (
            tick_offsets <= self.track.ticks_after[self.starts, None]
        ) & self.track.measured[rows]
        return convert_to_scored_state(self.track.state)[rows], is_known[..., None]

    @cached_property
    def truth(self) -> Tensor:
        """The `(B, N, S)` true states, with NaN for unmeasured ticks."""
        return self._truth_and_mask[0].masked_fill(~self._truth_and_mask[1], torch.nan)

    @property
    def dummy_state(self) -> Tensor:
        """The `(B, 1, S)` forecast of the dummy."""
        return convert_to_scored_state(self.track.state[self.starts, None])

    def _compute_absolute_errors(self) -> Tensor:
        error = (self.state - self.truth).abs_()
        error[..., 2] = 2 * (error[..., :3].square().sum(2).sqrt() / 2).clamp_max(1).asin()
        return error[..., 2:]

    def _compute_mean_squared_errors(self) -> tuple[Tensor, Tensor]:
        """Return the `(N, S)` standardised mean squared errors of the dummy and the model."""
        truth, is_known = self._truth_and_mask
        weights = is_known / is_known.sum(0)
        variance = compute_column_std(convert_to_scored_state(self.track.state)).square()
        dummy_mse, model_mse = (
            (x - truth).square_().mul_(weights).sum(0) / variance
            for x in (self.dummy_state, self.state)
        )
        return dummy_mse, model_mse

    def compute_relative_error(self) -> float:
        dummy_mse, model_mse = self._compute_mean_squared_errors()
        return float((model_mse.sum(1) / dummy_mse.sum(1)).nanmean())

    def calibrate_intervals(self, target_coverage: float) -> Tensor:
        """Scale `half_width` to reach `target_coverage`. Return the `(N, S - 2)` factors."""
        factors = (
            (self._compute_absolute_errors() / self.half_width)
            .nanquantile(target_coverage, 0)
            .nan_to_num()
            .clamp_min(1e-9)
        )
        self.half_width = self.half_width * factors
        return factors

    def compute_max_interval_growth(self) -> Tensor:
        """Return `(S - 2,)` ratios of two standard deviations to the last median half-width."""
        std = compute_column_std(convert_to_scored_state(self.track.state))
        max_half_width = 2 * torch.cat([std[:3].norm(dim=0, keepdim=True), std[3:]])
        return (max_half_width / self.half_width[:, -1].median(0)[0]).clamp_min(1)

    def compute_scores(self) -> dict[str, Any]:
        """Return pooled skill, per-variable skill and interval coverage, by horizon in seconds."""
        layout = self.track.layout
        names = [*GRAVITY, *layout.state[3:]]
        dummy_mse, model_mse = self._compute_mean_squared_errors()
        coverage = (self._compute_absolute_errors() <= self.half_width).sum(
            0
        ) / self._truth_and_mask[1].sum(0)
        is_varying = dummy_mse[0] > 0
        has_interval = torch.cat([is_varying[:3].any(0, keepdim=True), is_varying[3:]])
        return {
            f"{(tick_index + 1) * layout.tick_s:.3g}": {
                "skill": float(
                    dummy_mse[tick_index].sum() / model_mse[tick_index].sum().clamp_min(1e-12)
                ),
                "coverage": float(coverage[tick_index, has_interval].mean()),
                "variables": {
                    name: float(
                        dummy_mse[tick_index, variable_index]
                        / model_mse[tick_index, variable_index].clamp_min(1e-12)
                    )
                    for variable_index, name in enumerate(names)
                    if is_varying[variable_index]
                },
            }
            for tick_index in range(layout.ticks - 1, len(dummy_mse), layout.ticks)
            if dummy_mse[tick_index].sum() > 0
        }


@torch.no_grad()
def run_batched_forecast(
    dynamics: torch.nn.Module, track: Track, starts: Tensor, steps: int, last_only: bool = False
) -> list[Tensor]:
    """Run `dynamics` from `starts` in batches. Return the fields of `Forecast` on the CPU."""
    device, batches = next(dynamics.buffers()).device, []
    batch_size = min(_MAX_BATCH_SIZE, 1 + _MAX_BATCH_STEPS // steps)
    batch_size *= 1 if device.type == "cpu" else _GPU_BATCH_FACTOR
    for batch_starts in starts.split(batch_size):
        outputs = dynamics(*(x.to(device) for x in track.inputs(batch_starts, steps)))
        selected_outputs = (part[:, -1:].clone() if last_only else part for part in outputs)
        batches.append([part.contiguous().cpu() for part in selected_outputs])
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def compute_rollout_result(
    dynamics: torch.nn.Module, track: Track, starts: Tensor, steps: int
) -> RolloutResult:
    state, half_width, _ = run_batched_forecast(dynamics, track, starts, steps)
    return RolloutResult(track, starts, convert_to_scored_state(state), half_width[..., 2:])
