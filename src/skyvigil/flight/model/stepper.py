"""The one-step transition model, for each of the E members of an ensemble.

An internal tick is `(E, C, B)`: the gravity direction (3), the rotation rate since the previous
tick (3), the other state variables, and then the controls. A window is `(E, H, C, B)`.
"""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyvigil.engine.checkpoint import Fitted

from .attitude import (
    compute_gibbs_vector,
    compute_gravity_direction,
    convert_euler_to_quaternion,
    transform_to_rotated_frame,
)


def convert_to_internal_state(state: Tensor, tick_s: float) -> Tensor:
    """Convert `(S, T, B)` states, Euler angles first, to `(S + 3, T - 1, B)` internal states."""
    attitude = convert_euler_to_quaternion(state[:3])
    rotation_rate = compute_gibbs_vector(attitude[:, :-1], attitude[:, 1:]) * (2 / tick_s)
    return torch.cat([compute_gravity_direction(state[:3, 1:]), rotation_rate, state[3:, 1:]])


class Layer(nn.Module):
    """A batch of E independent linear layers."""

    def __init__(self, members: int, inputs: int, outputs: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, outputs, inputs) * scale / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, outputs, 1))

    def forward(self, x: Tensor, averaged: bool = False, rows: int = 0) -> Tensor:
        """The first `rows` outputs, or all, of each member or `averaged` over them."""
        rows = rows if rows > 0 else self.weight.shape[1]
        weight, bias = self.weight[:, :rows], self.bias[:, :rows]
        if averaged and x.shape[0] == 1:
            return torch.baddbmm(bias.mean(0), weight.mean(0, keepdim=True), x)
        if averaged:
            # One wide product is faster than several with few rows.
            concatenated_weight = weight.transpose(0, 1).flatten(1) / weight.shape[0]
            return torch.addmm(bias.mean(0), concatenated_weight, x.flatten(0, 1))[None]
        return torch.baddbmm(bias, weight, x.expand(weight.shape[0], -1, -1))


class Perceptrons(nn.Module):
    def __init__(self, members: int, sizes: list[int], outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(members, a, b, 1.0) for a, b in pairwise(sizes))
        self.last = Layer(members, sizes[-1], outputs, 0.0)

    def forward(self, x: Tensor, averaged: bool, rows: int) -> Tensor:
        # Compress outliers without saturating: a snap roll reaches 20 standard deviations.
        x = x * (1 + x.abs() / 3).rsqrt()
        for layer in self.layers:
            x = F.silu(layer(x), inplace=not torch.is_grad_enabled())
        return self.last.forward(x, averaged, rows)


class Stepper(Fitted):
    """Maps a window to the `ticks` ticks of the next step, as changes from the current tick."""

    tick_s: float
    ticks: int
    states: int  # inner state channels
    state_lags: int
    is_still: bool  # true for the dummy model
    is_physical: bool
    is_linear: bool
    # The index of each variable's first channel, or -1 if it is absent.
    force_at: int
    velocity_at: int
    climb_at: int
    speed_at: int
    centre: Tensor  # (C, 1) and `scale` standardise a tick
    scale: Tensor
    feature_centre: Tensor  # (F, 1)
    feature_gain: Tensor
    change_scale: Tensor  # (ticks, states - 3, 1)
    low: Tensor  # (states, 1) bounds of any rollout
    high: Tensor
    if TYPE_CHECKING:
        linear: Layer
        hidden: Perceptrons

    def compute_raw_features(self, window: Tensor) -> Tensor:
        """Return `(E, F, B)` features: the current tick and the recent differences."""
        current, states = window[:, -1], self.states
        recent = window[:, -self.state_lags - 1 :, 3:states]
        parts = [
            current,
            recent.diff(1, 1).flatten(1, 2),
            window[:, :, states:].diff(1, 1).flatten(1, 2),
        ]
        if self.is_physical and self.speed_at >= 0:
            # Control moments grow with dynamic pressure, and damping with speed.
            speed_index = self.speed_at
            standardised_speed = (
                current[:, speed_index : speed_index + 1] - self.centre[speed_index]
            ) / self.scale[speed_index]
            controls = window[:, -2:, states:] - self.centre[states:]
            parts += [
                standardised_speed * controls.flatten(1, 2),
                standardised_speed * (current[:, :states] - self.centre[:states]),
            ]
        if self.is_physical and min(self.velocity_at, self.climb_at) >= 0:
            sink_rate = (current[:, :3] * current[:, self.velocity_at : self.velocity_at + 3]).sum(
                1, keepdim=True
            )
            parts.append(current[:, self.climb_at : self.climb_at + 1] + sink_rate)
        return torch.cat(parts, 1)

    def compute_features(self, window: Tensor) -> Tensor:
        return (self.compute_raw_features(window) - self.feature_centre) * self.feature_gain

    def integrate_kinematics(self, current: Tensor, change: Tensor) -> Tensor:
        """Return `(E, ticks, states, B)` from `(E, states, B)` and the non-kinematic `change`."""
        residual_states = (current[:, None, 3:] + change).permute(1, 2, 0, 3)
        previous, ticks = current.transpose(0, 1), []
        velocity_index, force_index, climb_index = self.velocity_at, self.force_at, self.climb_at
        half_tick_s = self.tick_s / 2
        velocity_gain = torch.zeros_like(previous[:3])
        for residual_state in residual_states.unbind(0):
            gibbs_vector = residual_state[:3] * half_tick_s
            gravity_direction = transform_to_rotated_frame(previous[:3], gibbs_vector)
            if self.is_physical and velocity_index >= 0:
                start_acceleration, end_acceleration = (
                    9.80665 * previous[:3],
                    9.80665 * gravity_direction,
                )
                if force_index >= 0:
                    start_acceleration, end_acceleration = (
                        start_acceleration + previous[force_index : force_index + 3],
                        end_acceleration + residual_state[force_index - 3 : force_index],
                    )
                previous_velocity = previous[velocity_index : velocity_index + 3]
                velocity_gain = (
                    velocity_gain
                    + transform_to_rotated_frame(
                        previous_velocity + half_tick_s * start_acceleration, gibbs_vector
                    )
                    + half_tick_s * end_acceleration
                    - previous_velocity
                )
                velocity = residual_state[velocity_index - 3 : velocity_index] + velocity_gain
                parts = [
                    gravity_direction,
                    residual_state[: velocity_index - 3],
                    velocity,
                    residual_state[velocity_index:],
                ]
                if climb_index >= 0:
                    climb_change = (
                        current[:, :3] * current[:, velocity_index : velocity_index + 3]
                    ).sum(1) - (gravity_direction * velocity).sum(0)
                    parts = [
                        gravity_direction,
                        residual_state[: velocity_index - 3],
                        velocity,
                        residual_state[velocity_index : velocity_index + 1] + climb_change,
                        residual_state[velocity_index + 1 :],
                    ]
                previous = torch.cat(parts)
            else:
                previous = torch.cat([gravity_direction, residual_state])
            ticks.append(previous)
        return torch.stack(ticks).permute(2, 0, 1, 3)

    def forward(
        self, window: Tensor, together: bool, ticks: int, shift: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next `ticks` ticks and, for a full step, the `(E, states, B)` log error scale.

        `together` averages over the members. `shift` is added to the networks' input.
        """
        current = window[:, -1, : self.states]
        log_error_scale = torch.zeros_like(current)
        if self.is_still:
            return current[:, None].expand(-1, ticks, -1, -1), log_error_scale
        features, change_count = self.compute_features(window), ticks * (self.states - 3)
        change = self.linear(features, together, change_count)
        if not self.is_linear:
            features = features if shift is None else features + shift
            network_output = self.hidden(
                features, together, change_count if ticks < self.ticks else 0
            )
            change = change + network_output[:, :change_count]
            if ticks == self.ticks:
                log_error_scale = network_output[:, change_count:].clamp(-4.0, 5.0)
        change = change.unflatten(1, [ticks, -1]) * self.change_scale[:ticks]
        return self.integrate_kinematics(current, change).clamp(
            self.low, self.high
        ), log_error_scale

    @torch.jit.export
    def roll(
        self,
        window: Tensor,
        controls: Tensor,
        together: bool,
        ticks: int,
        shift: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `(E, K ticks, states, B)` states and `(E, K, states, B)` log error scales.

        `controls` is `(E, (K - 1) ticks, controls, B)` and follows `window`. A step cannot read the
        controls after its start, so the window advances one tick at a time with the actual
        controls, and multi-tick predictions are never fed back.
        """
        states, log_error_scales = [], []
        for tick_index in range(controls.shape[1] + 1):
            state, log_error_scale = self.forward(
                window, together, ticks if tick_index % ticks == 0 else 1, shift
            )
            if tick_index % ticks == 0:
                states.append(state)
                log_error_scales.append(log_error_scale)
            if tick_index < controls.shape[1]:
                newest = torch.cat([state[:, :1], controls[:, tick_index : tick_index + 1]], 2)
                window = torch.cat([window[:, 1:], newest], 1)
        return torch.cat(states, 1), torch.stack(log_error_scales, 1)
