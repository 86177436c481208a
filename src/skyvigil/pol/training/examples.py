"""Training batches: features and target tensors, from simulated or labelled histories."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyvigil.pol.data.reading import History
from skyvigil.pol.model.features import compute_features
from skyvigil.pol.model.orbit import compute_step_mask, convert_to_elements, interpolate_gaps
from skyvigil.pol.nodes import AD, ID, SS, STEP_S, STEPS_PER_DAY
from skyvigil.pol.predictor import batch_by_length, padded
from skyvigil.pol.simulation import observing
from skyvigil.pol.simulation.dynamics import Draws, Flight, fly

_YEAR_S = 31_557_600
_PROBABILITY_BY_LENGTH_DAYS = {
    16: 0.05,
    30: 0.06,
    60: 0.08,
    110: 0.13,
    181: 0.25,
    220: 0.26,
    300: 0.1,
    420: 0.07,
}


class Observed(NamedTuple):
    """A batch of histories with their truth."""

    elements: Tensor  # (B, 6, T)
    known: Tensor  # (B, T)
    start_s: Tensor  # (B,)
    nodes: Tensor  # (N, 5) object, step, direction, kind, mode
    burns: Tensor  # (B, 2, T) the probability of a burn at each step


class Batch(NamedTuple):
    features: Tensor  # (B, N, F)
    valid_mask: Tensor  # (B, N)
    modes: Tensor  # (B, 2, N)
    events: Tensor  # (B, 7, 6 N)


def expand_nodes_to_steps(
    nodes: Tensor, object_count: int, step_count: int
) -> tuple[Tensor, Tensor]:
    """`(B, 2, T)` kind and mode of the latest node, at each step."""
    object_index, step, direction, kind, mode = nodes.unbind(1)
    code = torch.zeros(object_count, 2, step_count, dtype=torch.long, device=nodes.device)
    code[object_index, direction, step] = 16 * step + 4 * kind + mode
    code = code.cummax(2)[0] % 16
    return code // 4, code % 4


def build_batch(observed: Observed) -> Batch:
    values, valid_mask, _, _ = compute_features(observed.elements, observed.known, observed.start_s)
    object_count, step_count = len(valid_mask), 6 * valid_mask.shape[1]
    object_index, step, direction, kind, _ = observed.nodes[observed.nodes[:, 3] != SS].unbind(1)
    events = values.new_zeros(object_count, 7, step_count)
    events[object_index, torch.where(kind == AD, 4, 2 * direction + (kind != ID)), step] = 1
    events[:, 5:, : observed.burns.shape[2]] = observed.burns
    return Batch(
        values,
        valid_mask,
        expand_nodes_to_steps(observed.nodes, object_count, step_count)[1][..., 3::6],
        events,
    )


def _select_rows(flight: Flight, rows: slice) -> Flight:
    parts = ("elements", "burnt", "start_s", "is_electric")
    return replace(flight, **{name: getattr(flight, name)[rows] for name in parts})


def simulate_observations(
    count: int, steps: int, seed: int, device: torch.device, clean_share: float, changes: float
) -> Iterator[Observed]:
    """Simulate `count` objects, and yield them in groups that fit the CPU cache.

    The fraction `clean_share` is observed as noise-free states, and the rest as element sets.
    """
    draws = Draws(seed, count, device)
    start_s = (draws.between(35, 65)[:, 0].double() * _YEAR_S / STEP_S).round() * STEP_S
    flight = fly(steps, changes, draws, start_s)
    group_size = count if device.type == "cuda" else 64
    for first in range(0, count, group_size):
        rows = slice(first, first + group_size)
        group = _select_rows(flight, rows)
        draws.count = len(group.start_s)
        clean_count = round(draws.count * clean_share)
        known = torch.ones(draws.count, steps, dtype=torch.bool, device=device)
        elements = torch.empty_like(group.elements)
        if clean_count < len(known):
            catalogued_flight, draws.count = (
                _select_rows(group, slice(clean_count, None)),
                len(known) - clean_count,
            )
            sets = observing.catalogue(catalogued_flight, draws)
            elements[clean_count:], known[clean_count:] = observing.on_grid(
                catalogued_flight, sets, draws
            )
        if clean_count:
            draws.count = clean_count
            elements[:clean_count] = observing.clean(_select_rows(group, slice(clean_count)), draws)
        nodes = flight.nodes[
            (flight.nodes[:, 0] >= first) & (flight.nodes[:, 0] < first + group_size)
        ]
        nodes = nodes - F.pad(nodes.new_tensor([first]), [0, 4])
        nodes = nodes[compute_step_mask(known)[nodes[:, 0], nodes[:, 1]]]
        yield Observed(
            interpolate_gaps(elements, known), known, group.start_s, nodes, flight.impulses[rows]
        )


def augment_observations(observed: Observed, draws: Draws) -> Observed:
    """Augment `observed` with random offsets of frame, clock, meridian and gravity model."""
    elements = observed.elements.clone()
    elements[:, 0] += draws.chance(0.3) * 4 * draws.normal()
    elements[:, 1] += 0.003 * draws.normal() + draws.chance(0.25) * 0.012 * draws.normal()
    # The equator of date is inclined in the J2000 frame.
    elements[:, 3] += draws.chance(0.25) * draws.between(0.05, 0.17)
    time_offset_s = (draws.chance(0.2) * 4 * 86400 * draws.normal())[:, 0]
    return observed._replace(elements=elements, start_s=observed.start_s + time_offset_s)


def simulated_lot(
    shard_index: int,
    count: int,
    seed: int,
    device: torch.device,
    clean_share: float,
    changes: float,
) -> Batch:
    """Simulate training shard `shard_index`: `count` objects of one random length."""
    generator = np.random.default_rng([seed, shard_index])
    days = generator.choice(
        list(_PROBABILITY_BY_LENGTH_DAYS), p=list(_PROBABILITY_BY_LENGTH_DAYS.values())
    )
    steps = round(days * generator.uniform(0.85, 1.15) * STEPS_PER_DAY)
    seeds = generator.integers(2**31, 2**32, 2).tolist()
    draws, parts = Draws(seeds[0], 0, device), []
    for observed in simulate_observations(count, steps, seeds[1], device, clean_share, changes):
        draws.count = len(observed.known)
        parts.append(build_batch(augment_observations(observed, draws)))
    return Batch(*(torch.cat(part) for part in zip(*parts, strict=True)))


@torch.no_grad()
def iterate_labelled_histories(
    histories: list[History],
    indices: list[int],
    nodes: Tensor,
    teacher: nn.Module,
    device: torch.device,
) -> Iterator[Observed]:
    """Yield the `histories` at `indices` in batches. Labels have no burns, so the burn targets are
    the predictions of `teacher`.
    """
    for group in batch_by_length([histories[number] for number in indices], device):
        batch_indices = [indices[index] for index in group]
        states, start_s = (
            part.to(device) for part in padded([histories[n] for n in batch_indices])
        )
        elements, known = convert_to_elements(states)
        batch_index = torch.full([len(histories)], -1)
        batch_index[batch_indices] = torch.arange(len(batch_indices))
        batch_nodes = torch.cat([batch_index[nodes[:, :1]], nodes[:, 1:]], 1)
        burns = teacher(*compute_features(elements, known, start_s)[:2])[1][:, 5:].sigmoid()
        yield Observed(
            elements, known, start_s, batch_nodes[batch_nodes[:, 0] >= 0].to(device), burns
        )
