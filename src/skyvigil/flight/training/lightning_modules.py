"""The Lightning module that trains an ensemble, with one fold held out from each member."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.engine.training import SteppedModule, create_step_generator
from skyvigil.flight.model.stepper import Stepper

# The initial fraction of updates that train on single steps only.
_ONE_STEP_FRACTION = 0.35
# The weighted squared error at which the loss changes from quadratic to linear.
_HUBER_TRANSITION = 0.3
# The fraction of each batch that is mirrored.
_MIRRORED_FRACTION = 0.28
_ERROR_SCALE_LOSS_WEIGHT = 0.03


@dataclass
class Windows:
    """The internal ticks of a track, and the training windows available to each member."""

    ticks: Tensor  # (N, C)
    measured: Tensor  # (N,)
    available_ticks: Tensor  # (E, N) later ticks in the segment, before the held-out fold
    lags: int  # ticks in a window
    mirrored: Tensor | None = None  # (N, C)

    def gather_windows(
        self, starts: Tensor, first_offset: int, last_offset: int, mirrored_count: int = 0
    ) -> Tensor:
        """Return `(E, ticks, C, B)` windows at `(E, B)` starts, mirroring `mirrored_count` of B."""
        offsets = torch.arange(first_offset, last_offset + 1, device=starts.device)
        rows = (starts[:, None] + offsets[:, None]).clamp_max(len(self.ticks) - 1)
        ticks = self.ticks[rows]
        if self.mirrored is not None:
            ticks[:, :, :mirrored_count] = self.mirrored[rows[..., :mirrored_count]]
        return ticks.transpose(2, 3).contiguous()


class StepperModule(SteppedModule):
    """Trains on single steps first, and then on rollouts of up to `len(weights)` ticks."""

    def __init__(
        self, stepper: Stepper, windows: Windows, weights: Tensor, updates: int, settings: Settings
    ) -> None:
        """`weights` is `(ticks ahead, states, 1)`, for squared errors."""
        super().__init__(updates)
        self.stepper, self.windows = stepper, windows
        self.weights, self.settings = weights, settings
        # Torque and rigging break the symmetry, so mirrored samples get a learned feature offset.
        members, _, features = stepper.linear.weight.shape
        self.lopsided = torch.nn.Parameter(0.2 * torch.randn(members, features, 1))

    def on_train_start(self) -> None:
        self.weights = self.weights.to(self.device)
        self.windows = apply_to_collection(self.windows, Tensor, Tensor.to, self.device)

    def batches(self, steps: range, rank: int, ranks: int) -> Iterator[tuple[Tensor, int]]:
        """Yield `(E, B)` start indices and the rollout length in steps."""
        ticks, available_ticks = self.stepper.ticks, self.windows.available_ticks.cpu()
        max_steps = len(self.weights) // ticks
        lengths = [1, 1, (max_steps + 2) // 3, max_steps]
        start_pools = {
            k: [(member_ticks >= k * ticks).nonzero()[:, 0] for member_ticks in available_ticks]
            for k in lengths
        }
        for update in steps:
            generator = create_step_generator(self.settings["seed"], update, rank)
            length = (
                1 if update < _ONE_STEP_FRACTION * self.steps else lengths[update % len(lengths)]
            )
            batch_size = self.settings["batch_size"] // (1 if length == 1 else 4)
            sampled_starts = [
                p[torch.randint(len(p), [batch_size], generator=generator)]
                for p in start_pools[length]
            ]
            yield torch.stack(sampled_starts), length

    def loss(self, batch: tuple[Tensor, int], step: int) -> Tensor:
        (starts, steps), stepper, lags = batch, self.stepper, self.windows.lags
        tick_count, state_count = steps * stepper.ticks, stepper.states
        mirrored_count = round(_MIRRORED_FRACTION * starts.shape[1]) * (
            self.windows.mirrored is not None
        )
        window_ticks = self.windows.gather_windows(starts, 1 - lags, tick_count, mirrored_count)
        shift = self.lopsided * (torch.arange(starts.shape[1], device=self.device) < mirrored_count)
        controls = window_ticks[:, lags : -stepper.ticks, state_count:]
        predicted, log_error_scale = stepper.roll(
            window_ticks[:, :lags], controls, False, stepper.ticks, shift
        )
        target_indices = (
            starts[:, None] + torch.arange(1, tick_count + 1, device=self.device)[:, None]
        )
        error = (predicted - window_ticks[:, lags:, :state_count]) * self.windows.measured[
            target_indices
        ][:, :, None]
        squared_error = (error.square() * self.weights[:tick_count]).sum(2)
        # Pseudo-Huber loss: limits the influence of outliers.
        loss = (2 * _HUBER_TRANSITION * ((1 + squared_error / _HUBER_TRANSITION).sqrt() - 1)).mean()
        # Laplace negative log-likelihood: trains each member's one-step error scale.
        error_unit = torch.cat(
            [stepper.change_scale[-1, :3] * stepper.tick_s, stepper.change_scale[-1]]
        )
        absolute_error = error[:, stepper.ticks - 1].detach().abs() / error_unit
        return (
            loss
            + _ERROR_SCALE_LOSS_WEIGHT
            * (log_error_scale[:, 0] + absolute_error * (-log_error_scale[:, 0]).exp()).mean()
        )

    def configure_optimizers(self) -> Any:
        learning_rate = self.settings["learning_rate"]
        parameter_groups = [
            {"params": [*self.stepper.hidden.parameters(), self.lopsided], "weight_decay": 0.3},
            {"params": list(self.stepper.linear.parameters()), "lr": learning_rate / 5},
        ]
        optimiser = torch.optim.AdamW(
            parameter_groups, learning_rate, (0.9, 0.98), weight_decay=0, fused=True
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / 30, 1 - step / self.steps)
        )
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]
