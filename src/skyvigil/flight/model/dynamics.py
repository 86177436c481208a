"""The learned dynamics of an aircraft, with prediction intervals and the training envelope."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted

from .attitude import convert_euler_to_quaternion, convert_quaternion_to_euler, rotate_quaternion
from .stepper import Stepper, convert_to_internal_state


class Forecast(NamedTuple):
    state: Tensor  # (B, N, S) at each of the N ticks ahead
    within: Tensor  # (B, N, S) half the 90% interval; for all three angles, of the error in tilt
    outside: Tensor  # (B, N) whether any step so far began outside the training envelope


def compute_raw_widths(log_error_scale: Tensor, ticks: int) -> Tensor:
    """Return `(E, K ticks, S - 2, B)` uncalibrated widths from `(E, K, S + 3, B)` log scales.

    The first channel is the tilt.
    """
    # Exponential moving average: each step adds error, and earlier errors decay.
    step_variances, smoothed_variances = (2 * log_error_scale).exp(), []
    moving_average = step_variances[:, 0]
    for variance in step_variances.unbind(1):
        moving_average = 0.7 * moving_average + 0.3 * variance
        smoothed_variances.append(moving_average)
    variance = torch.stack(smoothed_variances, 1)
    output_variance = torch.cat([variance[:, :, :3].mean(2, keepdim=True), variance[:, :, 6:]], 2)
    return output_variance.sqrt().repeat_interleave(ticks, 1)


class Dynamics(Fitted):
    """Predicts from `(B, H, S)` past states and `(B, H + (K - 1) ticks, C)` controls.

    Rows are one tick apart, in SI units, and H is `history`. The state begins with roll, pitch and
    yaw. Each of the K steps reads the controls up to its own start, and assumes that they move
    within the step as they did in training.
    """

    history: int
    if TYPE_CHECKING:
        stepper: Stepper
    widths: Tensor  # (N, S - 2, 1) calibration of `compute_raw_widths` by ticks ahead
    growth: Tensor  # (S - 2, 1) maximum growth factor of a width beyond the calibrated ticks
    whitening: Tensor  # (C, C) of a standardised tick
    farthest: float  # the squared distance that bounds the envelope
    lowest: Tensor  # (C, 1) and `highest` bound each channel
    highest: Tensor

    def _flag_outside_envelope(self, starts: Tensor) -> Tensor:
        """Return `(K, B)` whether any of the `(K, C, B)` ticks so far is outside the envelope."""
        standardised = (starts - self.stepper.centre) / self.stepper.scale
        # Written as tests for being inside, which NaN fails.
        is_near = (self.whitening @ standardised).square().sum(1) <= self.farthest
        is_inside = is_near & ((starts >= self.lowest) & (starts <= self.highest)).all(1)
        return (~is_inside).cumsum(0) > 0

    def _flag_non_finite(self, state: Tensor, controls: Tensor) -> Tensor:
        """Return `(K, B)` whether a step has read NaN or infinity, in its history or since."""
        is_invalid = (~controls.isfinite().all(2)).cumsum(1) > 0
        is_invalid = is_invalid | ~state.isfinite().all(2).all(1, keepdim=True)
        return is_invalid[:, self.history - 1 :: self.stepper.ticks].t()

    def _check_inputs(self, state: Tensor, controls: Tensor) -> None:
        history, ticks = self.history, self.stepper.ticks
        state_count = self.stepper.states - 3
        control_count = self.lowest.shape[0] - self.stepper.states
        is_valid = state.dim() == 3 and controls.dim() == 3
        if is_valid:
            future_row_count = controls.shape[1] - history
            is_valid = (
                state.shape[0] == controls.shape[0]
                and state.shape[1] == history
                and state.shape[2] == state_count
                and controls.shape[2] == control_count
                and future_row_count >= 0
                and future_row_count % ticks == 0
            )
        if not is_valid:
            raise ValueError(
                f"Expected {history} rows of state, of shape (B, {history}, {state_count}), and "
                f"controls of shape (B, {history} + {ticks} (K - 1), {control_count}) for K steps; "
                f"got {list(state.shape)} and {list(controls.shape)}."
            )
        # Controls may be integers, as pulse widths are.
        if not state.is_floating_point() or controls.is_complex() or controls.dtype == torch.bool:
            raise ValueError(
                "Expected state of a floating-point dtype, in SI units, and controls of a "
                "floating-point or integer dtype."
            )

    def _compute_rollout(
        self, state: Tensor, controls: Tensor, ticks: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `(B, N, S)` states, `(1, K, S + 3, B)` log error scales and `(K, C, B)` starts."""
        stepper, history = self.stepper, self.history
        self._check_inputs(state, controls)
        state = state.float().permute(2, 1, 0).contiguous()
        controls = controls.float().permute(1, 2, 0).contiguous()
        controls = torch.cat([controls, controls[-1:].expand(stepper.ticks - ticks, -1, -1)])
        past = convert_to_internal_state(state, stepper.tick_s).transpose(0, 1)
        window = torch.cat([past, controls[1:history]], 1)[None]
        predicted, log_error_scale = stepper.roll(window, controls[None, history:], True, ticks)
        attitude, attitudes = convert_euler_to_quaternion(state[:3, -1]), []
        for gibbs_vector in (
            predicted[0, :, 3:6] * (0.0 if stepper.is_still else stepper.tick_s / 2)
        ).unbind(0):
            attitude = rotate_quaternion(attitude, gibbs_vector)
            attitudes.append(attitude)
        angles = convert_quaternion_to_euler(torch.stack(attitudes, 1)).transpose(0, 1)
        starts = torch.cat([past[-1:], predicted[0, ticks - 1 : -1 : ticks]])
        starts = torch.cat([starts, controls[history - 1 :: ticks]], 1)
        return torch.cat([angles, predicted[0, :, 6:]], 1).permute(2, 0, 1), log_error_scale, starts

    def forward(self, state: Tensor, controls: Tensor) -> Forecast:
        ticks, calibrated_ticks = self.stepper.ticks, self.widths.shape[0]
        predicted, log_error_scale, starts = self._compute_rollout(state, controls, ticks)
        tick_index = torch.arange(predicted.shape[1], device=predicted.device)
        extrapolation_factor = (
            ((tick_index + 1) / calibrated_ticks).clamp_min(1.0).sqrt()[:, None, None]
        )
        widths = self.widths[tick_index.clamp_max(calibrated_ticks - 1)] * torch.minimum(
            extrapolation_factor, self.growth
        )
        half_width = compute_raw_widths(log_error_scale, ticks)[0] * widths
        half_width = torch.cat([half_width[:, :1].expand(-1, 2, -1), half_width], 1).permute(
            2, 0, 1
        )
        is_outside = self._flag_outside_envelope(starts) | self._flag_non_finite(state, controls)
        return Forecast(predicted, half_width, is_outside.repeat_interleave(ticks, 0).t())

    @torch.jit.export
    def rollout(self, state: Tensor, controls: Tensor) -> Tensor:
        """Return the `(B, K ticks, S)` states under `controls`, holding their last row constant."""
        return self._compute_rollout(state, controls, 1)[0]

    @torch.jit.export
    def step(self, state: Tensor, controls: Tensor) -> Tensor:
        """Return the `(B, H, S)` history one step later; its last row is the prediction."""
        predicted = self.rollout(state, controls)
        return torch.cat([state.float(), predicted], 1)[:, -self.history :]
