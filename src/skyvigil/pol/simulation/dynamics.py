"""Flying a batch of plans under triaxiality, the Sun and Moon, and the pressure of sunlight."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skyvigil.pol.model.forces import (
    compute_inclination_deg_per_day,
    compute_triaxial_deg_per_day2,
    locate_sun_and_moon,
)
from skyvigil.pol.nodes import STEP_S, STEPS_PER_DAY
from skyvigil.pol.simulation import operators as op

_DAY = 1 / STEPS_PER_DAY
# The inclination vector circles the Laplace plane's pole in 53 years.
_PRECESSION_PER_DAY = -3.2e-4j
_ECCENTRICITY_PER_DRIFT = 1 / 541


class Draws:
    """Random tensors of one batch, from one seed."""

    def __init__(self, seed: int, count: int, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)
        self.count, self.device = count, device

    def between(self, low: float, high: float, *shape: int) -> Tensor:
        """`(B, *shape)`, or `(B, 1)`."""
        size = (self.count, *(shape or (1,)))
        return low + (high - low) * torch.rand(size, generator=self.generator, device=self.device)

    def spread(self, low: float, high: float, *shape: int) -> Tensor:
        return self.between(math.log(low), math.log(high), *shape).exp()

    def chance(self, chance: float | Tensor, *shape: int) -> Tensor:
        return self.between(0, 1, *shape) < chance

    def normal(self, *shape: int) -> Tensor:
        size = (self.count, *(shape or (1,)))
        return torch.randn(size, generator=self.generator, device=self.device)

    def turn(self, *shape: int) -> Tensor:
        """Complex numbers of unit length."""
        angle = self.between(0, 2 * math.pi, *shape)
        return torch.complex(angle.cos(), angle.sin())


@dataclass
class Flight:
    """The truth about a batch of satellites."""

    elements: Tensor  # (B, 6, T) mean elements
    burnt: Tensor  # (B, 3, T) what thrust adds at each step to drift rate and inclination vector
    impulses: Tensor  # (B, 2, T) the chemical burns, east-west and north-south
    nodes: Tensor  # (N, 5) object, step, direction, kind, mode
    start_s: Tensor  # (B,)
    is_electric: Tensor  # (B, 1)


def _complex(pair: Tensor) -> Tensor:
    return torch.complex(pair[:, 0], pair[:, 1])


def _inclination(
    plans: dict[str, Tensor], commands: Tensor, start_s: Tensor, draws: Draws
) -> tuple[Tensor, Tensor]:
    """`(B, T)` complex inclination vectors, and thrust's share of each step."""
    steps, device = commands.shape[2], draws.device
    years = draws.spread(0.02, 30) * torch.where(draws.chance(0.8), 1, -0.3)
    aged = 7.4 * (1 - (_PRECESSION_PER_DAY * 365.25 * years).exp())
    free = torch.where(draws.chance(0.8), aged, draws.spread(0.1, 20) * draws.turn())
    biased = draws.chance(0.06) * draws.spread(0.1, 7) * draws.turn()
    centre = torch.where(plans["keeps_inclination"] > 0, biased, free)
    centre = centre + draws.spread(0.003, 0.07) * draws.turn()
    pair = torch.stack([centre.real, centre.imag], 1)

    def rate(every_s: float, count: int) -> Tensor:
        time_s = start_s[:, None] + every_s * (torch.arange(count, device=device) + 0.5)
        return _complex(compute_inclination_deg_per_day(pair, time_s))

    secular = rate(5 * 86400, 73).mean(1, keepdim=True)
    natural = rate(6 * STEP_S, steps // 6 + 1).repeat_interleave(6, 1)[:, :steps] * _DAY
    natural = natural * (1 + draws.spread(0.005, 0.07) * draws.turn())
    target = -secular * plans["ns_cycle_days"] / 2
    aim = secular * (1 + 0.15j * draws.normal())
    gains = commands[:, op.NS_GAIN]
    aimed = (gains * target - commands[:, op.NS_CANCEL] * aim).t().contiguous()
    offset = (target + secular * plans["tilt_days"])[:, 0]
    offsets, pushes = [], []
    for gain, push, nature in zip(gains.t().contiguous(), aimed, natural.t().clone(), strict=True):
        push = push - gain * offset
        offset = offset * (1 + _PRECESSION_PER_DAY * _DAY) + nature + push
        offsets.append(offset)
        pushes.append(push)
    return centre + torch.stack(offsets).t(), torch.stack(pushes).t()


def _longitude(
    plans: dict[str, Tensor], commands: Tensor, disturbance: Tensor, draws: Draws
) -> tuple[Tensor, Tensor, Tensor]:
    """`(B, T)` longitude, drift rate, and thrust's share of each step in the rate."""
    slot = draws.between(-180, 180)[:, 0]
    since, cycle = plans["since_days"][:, 0], plans["cycle_days"][:, 0]
    acceleration = compute_triaxial_deg_per_day2(slot)
    longitude = slot + acceleration * since * (since - cycle) / 2
    drift = plans["drift_deg_per_day"][:, 0] + acceleration * (since - cycle / 2)
    rows = commands[:, : op.FREE + 1].permute(2, 1, 0).contiguous()
    rows[:, op.KICK] += disturbance.t()
    history = []
    for step, (gain, offset, urgency, cancel, kick, free) in enumerate(rows):
        if step % 3 == 0:
            acceleration = compute_triaxial_deg_per_day2(longitude)
        push = gain * ((slot + offset - longitude) * urgency - drift) - cancel * acceleration + kick
        drift = drift + push + acceleration * _DAY
        longitude = longitude + drift * _DAY
        slot = torch.lerp(slot, longitude, free)
        history += [longitude, drift, push]
    longitude, drift, push = torch.stack(history).unflatten(0, (-1, 3)).permute(1, 2, 0)
    return longitude, drift, push


def fly(steps: int, changes: float, draws: Draws, start_s: Tensor) -> Flight:
    """Satellites for `steps` steps from `(B,)` Unix times."""
    count, device = draws.count, draws.device
    seeds = torch.randint(2**62, (count,), generator=draws.generator, device=device).tolist()
    planned = np.zeros((count, op.NS_IMPULSE + 1, steps), np.float32)
    drawn = [op.Operator(row, s, changes).draw() for row, s in zip(planned, seeds, strict=True)]
    commands = torch.from_numpy(planned).to(device)
    plans = {
        key: torch.tensor([[float(getattr(plan, key))] for plan in drawn], device=device)
        for key, value in vars(drawn[0]).items()
        if np.isscalar(value)
    }
    tilt, tilting = _inclination(plans, commands, start_s, draws)
    # A north-south burn leaks into the drift rate, and wheels are unloaded by thrusters.
    leak = (tilting.abs().clamp_max(0.05) * 0.12 * draws.normal(steps)) * draws.between(0, 1)
    calm = 14 / plans["cycle_days"].clamp_min(14)
    dumps = draws.normal(steps) * draws.spread(5e-6, 1e-4)
    longitude, drift, pushing = _longitude(plans, commands, (leak + dumps) * calm, draws)
    # Nor is an east-west burn ever quite in the plane.
    askew = pushing * draws.spread(3e-4, 0.03) * draws.turn(steps)
    tilt, tilting = tilt + askew.cumsum(1), tilting + askew
    # Sunlight carries the eccentricity vector round a circle once a year.
    days = torch.arange(0, steps + 5, 6, device=device) * STEP_S
    sun = _complex(locate_sun_and_moon(start_s[:, None] + days)[0][0]).repeat_interleave(6, 1)[
        :, :steps
    ]
    unpaired = draws.between(0, 1) * draws.turn(steps) * _ECCENTRICITY_PER_DRIFT
    eccentricity = (
        draws.spread(2e-5, 4e-4) * torch.where(draws.chance(0.12), draws.spread(1, 80), 1)
    ) * draws.turn() + draws.between(5e-5, 5e-4) * sun
    eccentricity = eccentricity + (pushing * unpaired).cumsum(1)
    parts = [longitude, drift, tilt.real, tilt.imag, eccentricity.real, eccentricity.imag]
    impulses = [
        (commands[:, op.IMPULSE] > 0) & (pushing.abs() > 0.002),
        (commands[:, op.NS_IMPULSE] > 0) & (tilting.abs() > 0.004),
    ]
    nodes = [(number, *node) for number, plan in enumerate(drawn) for node in plan.nodes]
    return Flight(
        torch.stack(parts, 1),
        torch.stack([pushing, tilting.real, tilting.imag], 1),
        torch.stack(impulses, 1),
        torch.tensor(nodes, device=device),
        start_s,
        plans["is_electric"] > 0,
    )
