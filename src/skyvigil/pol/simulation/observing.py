"""Two views of a simulated flight: clean osculating states, and a catalogue's element sets.

Cadence, noise, lag and gaps span what public element sets of 2026 show (docs/pol-method.md).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from skyvigil.pol.model.forces import locate_sun_and_moon
from skyvigil.pol.model.orbit import compute_sidereal_deg, pick
from skyvigil.pol.nodes import REACH_DAYS, STEP_S, STEPS_PER_DAY
from skyvigil.pol.simulation.dynamics import Draws, Flight


@dataclass
class Catalogue:
    """K element sets for each object. A set is a past state, flown on with no thrust."""

    epoch: Tensor  # (B, K) step; infinite for a set that does not exist
    source: Tensor  # (B, K) the step whose state was fitted
    error: Tensor  # (B, 6, K)


def step_times(flight: Flight) -> Tensor:
    """`(B, T)` Unix times."""
    steps = torch.arange(flight.elements.shape[2], device=flight.start_s.device)
    return flight.start_s[:, None] + STEP_S * steps


def clean(flight: Flight, draws: Draws) -> Tensor:
    """`(B, 6, T)` osculating elements: the mean ones and the daily terms of the Sun and Moon."""
    time_s = step_times(flight)
    angle = (flight.elements[:, 0] + compute_sidereal_deg(time_s).float()).deg2rad()
    cos, sin = angle.cos(), angle.sin()
    elements = flight.elements.clone()
    strength = draws.between(0.7, 1.2)
    for direction, tide in locate_sun_and_moon(time_s):
        x, y, z = direction.unbind(1)
        radial, ahead = x * cos + y * sin, y * cos - x * sin
        size = strength * tide / 39.69
        even, odd = size * (radial * radial - ahead * ahead), size * 2 * radial * ahead
        elements[:, 0] -= 150 * odd
        elements[:, 1] -= 812 * even
        elements[:, 2] += 43 * size * z * (radial * sin - ahead * cos)
        elements[:, 3] -= 43 * size * z * (radial * cos + ahead * sin)
        elements[:, 4] += 2.5 * even * cos - 2 * odd * sin
        elements[:, 5] += 2.5 * even * sin + 2 * odd * cos
    elements[:, 1] += draws.between(0, 0.004) * (angle + draws.between(0, 2 * math.pi)).cos()
    return elements


def _held(values: Tensor, renewed: Tensor) -> Tensor:
    """`(B, C, K)` values, each kept until the next set that is `renewed`."""
    index = torch.arange(renewed.shape[1], device=renewed.device)
    return pick(values, (index * renewed).cummax(1)[0])


def _epochs(flight: Flight, draws: Draws) -> Tensor:
    steps = flight.elements.shape[2]
    count = steps // 6 + 2
    usual = torch.where(draws.chance(0.8), draws.between(0.55, 0.9), draws.spread(0.9, 6))
    gaps = usual * (0.55 * draws.normal(count)).exp()
    outage = draws.chance(draws.spread(5e-4, 0.02), count) * draws.spread(1.5, 8, count)
    absence = draws.chance(0.06 / 250, count) * draws.spread(8, 70, count)
    epoch = ((gaps + outage + absence) * STEPS_PER_DAY).cumsum(1)
    epoch = epoch - epoch[:, :1]
    # Trackers often lose a satellite for days after it has changed its drift.
    total = flight.burnt[:, :1].cumsum(2)
    at = epoch.long().clamp_max(steps - 1)
    lost = (draws.spread(1.5, 16) * STEPS_PER_DAY).long() * draws.chance(0.6)
    surprise = (pick(total, at) - pick(total, (at - lost).clamp_min(0)))[:, 0].abs()
    missed = (surprise > draws.spread(0.15, 1.5)) & draws.chance(0.98, count)
    return epoch.masked_fill(missed | (epoch > steps - 1), math.inf).sort(1)[0]


def _wild(count: int, draws: Draws) -> Tensor:
    """`(B, 6, K)` errors of bad fits, and of runs of sets that belong to a neighbour."""
    sign = draws.normal(count).sign()
    bad = draws.chance(draws.chance(0.6) * draws.spread(0.002, 0.04), count)
    spike = bad * sign * torch.minimum(draws.spread(0.01, 6, count), draws.spread(0.02, 30, count))
    renewed = draws.chance(draws.spread(0.06, 1.2), count)
    tagged = draws.chance(draws.chance(0.25) * draws.spread(0.004, 0.2), count)
    apart = torch.where(draws.chance(0.5), draws.spread(0.03, 3), draws.spread(0.03, 3, count))
    apart = apart * torch.where(draws.chance(0.5), draws.normal().sign(), sign)
    neighbour = torch.cat([apart[:, None], 0.02 * draws.normal(3, 1).expand(-1, -1, count)], 1)
    error = _held(neighbour * tagged[:, None], renewed)
    error[:, 0] += spike * draws.normal(count) * 0.5
    error[:, 1] += spike
    # Two neighbours may swap names for good.
    swapped = draws.chance(0.05 / 300, count) * sign * draws.between(0.1, 0.7)
    error[:, 0] += swapped.cumsum(1)
    error[:, 0] += draws.chance(0.05) * draws.spread(0.01, 0.12) * draws.normal(count)
    tipped = draws.chance(draws.spread(5e-4, 0.02), count) * draws.spread(0.01, 0.3, count)
    error[:, 2:] += tipped[:, None] * draws.normal(2, count)
    return torch.cat([error, error[:, 1:2].expand(-1, 2, -1) * 1e-3], 1)


def catalogue(flight: Flight, draws: Draws) -> Catalogue:
    epoch = _epochs(flight, draws)
    count, steps = epoch.shape[1], flight.elements.shape[2]
    at = epoch.clamp_max(steps - 1).long()
    # Many sets only carry an earlier fit forward, so a burn shows late.
    refitted = draws.chance(draws.spread(0.15, 1.5).maximum(draws.between(0, 1)), count)
    lag_days = draws.spread(0.1, 3.5) * draws.between(0.2, 1.8, count)
    lag_days = lag_days + draws.chance(0.01, count) * draws.between(2, 8, count)
    fitted = (at - lag_days * STEPS_PER_DAY).long().clamp_min(0)
    source = _held(fitted[:, None], refitted)[:, 0]
    # Fits assume no thrust, so they are poorer where there is some all the time.
    roughness = draws.spread(0.15, 2.2) * torch.where(flight.is_electric, draws.spread(1.5, 5), 1)
    total = flight.burnt.cumsum(2)
    recent = pick(total, source) - pick(total, (source - draws.spread(12, 60).long()).clamp_min(0))
    sigma = torch.tensor([2.5e-3, 1e-3, 5e-4, 5e-4, 1e-5, 1e-5], device=draws.device)[:, None]
    tails = (draws.between(0.3, 0.9) * draws.normal(count)).exp()
    error = sigma * draws.spread(0.5, 2, 6, 1) * (roughness * tails)[:, None]
    error = error * draws.normal(6, count)
    tilt = pick(flight.elements[:, 2:4], at).square().sum(1, keepdim=True).sqrt()
    error[:, 2:4] *= 1 + tilt * draws.between(0, 0.5, 1, 1)
    # They also lean one way, with a leap the other way every few days.
    leaps = draws.chance(draws.between(0, 0.3), count) * draws.spread(0.3, 1.5, count) - 0.15
    error[:, 1] += leaps * 0.02 * draws.normal() * (flight.is_electric | draws.chance(0.15))
    # Faint, light debris is tracked so poorly that its sets are a degree apart.
    is_adrift = flight.burnt[:, 0].abs().amax(1, keepdim=True) < 2e-3
    slip = (is_adrift & draws.chance(0.3)) * draws.spread(0.03, 1.0) * draws.normal(count)
    error[:, 0] += torch.where(draws.chance(0.5), slip, 0.5 * slip.cumsum(1))
    error[:, 1] += 0.03 * slip * draws.normal(count)
    # A fit across a burn falls short of it or overshoots.
    smear = draws.chance(draws.between(0.1, 0.7), count) * draws.between(-0.9, 0.7, count)
    error[:, 1] += recent[:, 0].clamp(-1, 1) * smear
    error[:, 2:4] += recent[:, 1:] * (smear.clamp_max(0.2) * draws.chance(0.6))[:, None]
    error[:, 0] += recent[:, 0].clamp(-0.3, 0.3) * 0.4 * draws.normal(count)
    error = _held(error, refitted) + 0.12 * sigma * draws.normal(6, count)
    # SGP4 cannot reach every plane near the equator, and its fits hop between branches there.
    hops = draws.chance(draws.between(0, 0.7), count)[:, None]
    hops = hops * (0.016 * draws.normal(2, 1) + 0.007 * draws.normal(2, count))
    hops = _held(hops, draws.chance(draws.spread(0.15, 0.9), count))
    error[:, 2:4] += hops * (tilt < draws.between(0.012, 0.04)[:, None])
    return Catalogue(epoch, source, error + _wild(count, draws))


def propagated(flight: Flight, sets: Catalogue, chosen: Tensor, step: Tensor) -> Tensor:
    """`(B, 6, N)` elements that the `(B, N)` `chosen` sets give at `(B, N)` steps."""
    source, error = sets.source.gather(1, chosen), pick(sets.error, chosen)
    total = flight.burnt.cumsum(2)
    total = torch.cat([total[:, :1].double().cumsum(2) / STEPS_PER_DAY, total], 1)
    then = pick(total, source)
    unseen = pick(total, step) - then
    unseen[:, 0] -= then[:, 1] * (step - source) / STEPS_PER_DAY
    age_days = (step - sets.epoch.gather(1, chosen)) / STEPS_PER_DAY
    error[:, 0] += error[:, 1] * age_days
    error[:, :4] -= unseen.float()
    # The eccentricity is the fitted one too: the true one would betray the time of a burn.
    moving, fitted = pick(flight.elements[:, :4], step), pick(flight.elements[:, 4:], source)
    return torch.cat([moving, fitted], 1) + error


def on_grid(flight: Flight, sets: Catalogue, draws: Draws) -> tuple[Tensor, Tensor]:
    """Elements at each step and whether they are known, as the reader takes them from the nearest
    set; for a fifth of the objects, from the latest one, as other tools do."""
    count, _, steps = flight.elements.shape
    step = torch.arange(steps, device=draws.device).expand(count, -1)
    latest = draws.chance(0.2)
    later = sets.epoch[:, 1:]
    handover = torch.where(latest, later, (later + sets.epoch[:, :-1]) / 2)
    chosen = torch.searchsorted(handover, step.float().contiguous())
    near = (step - sets.epoch.gather(1, chosen)).abs() <= REACH_DAYS * STEPS_PER_DAY
    elements = propagated(flight, sets, chosen, step)
    # SGP4's own monthly and half-yearly terms.
    month = step * (2 * math.pi / 27.6 / STEPS_PER_DAY) + draws.between(0, 7)
    elements[:, 0] += draws.between(0, 0.025) * (month / 6.6 + draws.between(0, 7)).sin()
    elements[:, 0] += draws.between(0, 0.006) * month.sin()
    elements[:, 1] += draws.between(0, 0.002) * month.cos()
    return elements, near | latest
