"""Sums along every straight track, from partial sums that neighbouring velocities share.

Frames fall into G groups in time. Over one group's short span, a block of n x n velocities shift
the frames alike, so each group is summed once a block. A track then costs G additions, not T.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .pixels import pixels_above, working_pixels


class Plan(NamedTuple):
    """Velocities are in cells per unit of time."""

    time: Tensor  # (T,) about its weighted mean
    share: Tensor  # (T,) each frame's weight in a sum of unit noise
    groups: list[list[int]]
    blocks: Tensor  # (B, 2) velocity at the middle of each block
    within: Tensor  # (n * n, 2) velocities about that
    group_time: Tensor  # (G,)


def _grouping(time: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, int]:
    """The cheapest split: each frame's group, the groups' mean times, and n."""
    spread = float(weight @ time.square())
    least, best, middles, side = float("inf"), time.long(), time, 1
    phase = (time - time.min()) / (time.max() - time.min()).clamp_min(1e-9)
    for parts in range(2, 13):
        group = torch.unique((phase * parts).long().clamp_max(parts - 1), return_inverse=True)[1]
        mean = torch.bincount(group, weight * time) / torch.bincount(group, weight)
        blur = float(weight @ (time - mean[group]).square())
        n = int(min(math.sqrt(spread / max(blur, 1e-12)) + 0.35, 8.0))
        cost = mean.shape[0] + (2 * time.shape[0] + 2) / (n * n)
        if cost < least:
            least, best, middles, side = cost, group, mean, n
    return best, middles, side


def make_plan(time: Tensor, sigma: Tensor, fwhm: float, slowest: float, fastest: float) -> Plan:
    """For frames at `(T,)` times with `(T,)` noise. Lengths are in cells."""
    weight = (sigma.min() / sigma).double().square().clamp_min(1e-9)
    weight = weight / weight.sum()
    time = time - weight @ time
    group, group_time, n = _grouping(time, weight)
    # The nearest velocity then misses by about a tenth of the FWHM, in each axis.
    step = 0.38 * fwhm / max(math.sqrt(float(weight @ time.square())), 0.02)
    count = math.ceil(fastest / (n * step) + 0.5)
    axis = (torch.arange(-count, count, device=time.device) + 0.5) * (n * step)
    blocks = torch.cartesian_prod(axis, axis).double()
    nearest = (blocks.abs() - n * step / 2).norm(2, 1)
    blocks = blocks[(nearest < fastest) & ((blocks.abs() + n * step / 2).norm(2, 1) > slowest)]
    fine = (torch.arange(n, device=time.device).double() - (n - 1) / 2) * step
    groups: list[list[int]] = []
    for g in range(group_time.shape[0]):
        members: list[int] = (group == g).nonzero()[:, 0].tolist()
        groups.append(members)
    return Plan(
        time, weight.sqrt().float(), groups, blocks, torch.cartesian_prod(fine, fine), group_time
    )


def additions_per_cell(plan: Plan) -> int:
    return plan.blocks.shape[0] * (2 * plan.time.shape[0] + plan.within.shape[0] * len(plan.groups))


def _shifts(velocity: Tensor, time: Tensor, width: int) -> Tensor:
    """`(V, T)` offsets in a flattened image."""
    shift = (velocity[:, None] * time[:, None]).round().long()
    return shift[..., 1] * width + shift[..., 0]


def sweep(scores: Tensor, plan: Plan, rows: list[int], level: float, clip: float) -> Tensor:
    """`(K, 5)` x, y, velocity and sum of the tracks that peak above `level`.

    Args:
        scores: `(T, h, w)`, of unit noise. They are clipped to `clip`.
        rows: the first and the end row in which a track may be at time 0.
    """
    count, height, device = scores.shape[0], scores.shape[1], scores.device
    fastest = float(plan.blocks.abs().max() + plan.within.abs().max())
    pad = math.ceil(fastest * float(plan.time.abs().max())) + 4
    width = scores.shape[2] + pad
    # Sums of small integers move little memory, and are the same on every device. Up to six frames,
    # rounding to 8 bits adds under a tenth of a sigma.
    dtype = torch.int8 if count <= 6 else torch.int16
    unit = ((127 if count <= 6 else 32767) - count / 2) / (clip * float(plan.share.sum()))
    flat = torch.zeros([count, height + 2 * pad, width], dtype=dtype, device=device)
    for t in range(count):
        scaled = scores[t].clamp(-clip, clip).mul_(plan.share[t] * unit).round_()
        flat[t] = F.pad(scaled, [0, pad, pad, pad])
    flat = flat.view(count, -1)
    coarse = _shifts(plan.blocks, plan.time, width)
    fine = _shifts(plan.within, plan.group_time, width)
    halo = int(fine.abs().max())
    offsets: list[list[int]] = (fine + halo).tolist()
    strips = 1 + (rows[1] - rows[0]) * width // (working_pixels(scores) // 4)
    length = -(-(rows[1] - rows[0]) // strips) * width
    batch = max(
        1, (working_pixels(scores) * (2 if scores.is_cpu else 8)) // (length * flat.element_size())
    )
    around = torch.tensor(
        [-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1], device=device
    )
    found = [scores.new_zeros([0, 5])]
    for start in range((pad + rows[0]) * width, (pad + rows[1]) * width, length):
        size = min(length, (pad + rows[1]) * width - start)
        shifted = [frame.unfold(0, size + 2 * halo, 1) for frame in flat.unbind(0)]
        for first in range(0, coarse.shape[0], batch):
            where = (coarse[first : first + batch] + (start - halo)).t().contiguous().unbind(0)
            partial: list[Tensor] = []
            for members in plan.groups:
                total = shifted[members[0]].index_select(0, where[members[0]])
                for t in members[1:]:
                    total += shifted[t].index_select(0, where[t])
                partial.append(total)
            best = _best_of_block(partial, offsets, size)
            hit = pixels_above(best, min(level, clip * float(plan.share.sum())) * unit)
            peak = best.take(hit)
            neighbours = best.take((hit[:, None] + around).clamp(0, best.numel() - 1))
            hit = hit[peak >= neighbours.amax(1) - 0.3 * unit]
            block, place = hit // size, hit % size
            index = (block * (size + 2 * halo) + place + halo)[:, None, None] + fine
            sums = torch.stack([part.take(index[:, :, g]) for g, part in enumerate(partial)]).sum(0)
            peak, which = sums.max(1)
            place = place + (start - pad * width)
            velocity = (plan.blocks[first + block] + plan.within[which]).float()
            xy = torch.stack([place % width, place // width], 1).float()
            found.append(torch.cat([xy, velocity, (peak / unit)[:, None]], 1))
    return torch.cat(found)


def _best_of_block(partial: list[Tensor], offsets: list[list[int]], size: int) -> Tensor:
    """`(B, size)` greatest sums of the groups' `(B, size + halo)` sums, over their offsets."""
    best = partial[0].new_empty([partial[0].shape[0], size])
    spare = torch.empty_like(best)
    for turn, shifts in enumerate(offsets):
        views = [part.narrow(1, shifts[g], size) for g, part in enumerate(partial)]
        total = torch.add(views[0], views[1], out=spare if turn > 0 else best)
        for view in views[2:]:
            total += view
        if turn > 0:
            torch.maximum(best, total, out=best)
    return best
