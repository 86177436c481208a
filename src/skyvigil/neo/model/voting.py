"""Trajectory voting: pairs of detections propose straight tracks and other frames vote."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .blobs import Blobs
from .index import build_grid, within
from .pixels import spread_indices


class Proposals(NamedTuple):
    pairs: Tensor  # (K, 2) the two blobs that define each track
    votes: Tensor  # (K,) other frames with a detection on it
    complete: bool  # false if a limit stopped the search


def frame_pairs(count: int, exhaustive: bool) -> list[tuple[int, int]]:
    """Which frames propose together: all pairs, or O(T) of them at every baseline, widest first."""
    pairs: list[tuple[int, int]] = []
    if exhaustive or count <= 8:
        for gap in range(count - 1, 0, -1):
            pairs += [(first, first + gap) for first in range(count - gap)]
        return pairs
    gap = count * 3 // 4
    while gap >= 1:
        stride = max(1, min(gap // 2, (count - gap) // 12))
        pairs += [(first, first + gap) for first in range(0, count - gap, stride)]
        gap = gap // 2 if gap <= 4 else (gap + 2) // 3
    return pairs


class Voter(nn.Module):
    """Proposes tracks from pairs of detections and counts the other frames' votes.

    Args:
        min_votes: keep a track whose votes, beyond its two proposers, exceed this. -1 asks for
            detections in more than half the frames.
        box_px: side of the square in which a detection votes, with every pair of frames
            proposing and every frame voting. 0 takes the tolerance from the centroid errors and
            spends a bounded effort: the fainter a detection, the nearer its partner must be.
        partners: with `box_px` 0, about how many partners a detection tries per frame and tier.
        max_tracks: the search stops at this many.
        max_pairs: the search stops after this many pairs.
    """

    def __init__(
        self, min_votes: int, box_px: int, max_tracks: int, max_pairs: int, partners: int = 32
    ) -> None:
        super().__init__()
        self.min_votes = min_votes
        self.box_px = box_px
        self.partners = partners
        self.max_tracks = max_tracks
        self.max_pairs = max_pairs

    def propose(
        self,
        xy: Tensor,
        first: Tensor,
        second: Tensor,
        near_px: float,
        far_px: float,
        area_px2: float,
        partners: int,
    ) -> Tensor:
        """`(K, 2)` pairs from two frames' blobs (brightest first) between the two distances."""
        pairs = [first.new_zeros([0, 2])]
        while near_px < far_px and first.shape[0] > 0 and second.shape[0] > 0:
            radius = far_px
            if self.box_px == 0 and second.shape[0] > partners:
                radius = min(far_px, math.sqrt(partners * area_px2 / (math.pi * second.shape[0])))
            if radius > near_px:
                grid = build_grid(xy[second], torch.zeros_like(second), 1, radius)
                reach = torch.full_like(first, radius, dtype=xy.dtype)
                query, point, distance2 = within(grid, xy[first], torch.zeros_like(first), reach)
                pairs.append(torch.stack([first[query], second[point]], 1)[distance2 >= near_px**2])
                near_px = radius
            first, second = first[: (first.shape[0] + 2) // 3], second[: (second.shape[0] + 2) // 3]
        return torch.cat(pairs)

    def forward(
        self,
        blobs: Blobs,
        time: Tensor,
        min_speed: float,
        max_speed: float,
        area_px2: float,
        fwhm_px: float,
    ) -> Proposals:
        """Vote on `(T,)` times; speeds are in pixels per unit of that time."""
        count, device = time.shape[0], time.device
        kept, tallies = [blobs.frame.new_zeros([0, 2])], [blobs.frame.new_zeros([0])]
        if blobs.frame.shape[0] == 0:
            return Proposals(kept[0], tallies[0], True)
        exhaustive = self.box_px > 0
        widest = self.box_px * 0.71 if exhaustive else 3.0 * fwhm_px
        grid = build_grid(blobs.xy, blobs.frame, count, widest)
        sizes: list[int] = torch.bincount(blobs.frame, minlength=count).tolist()
        members = torch.arange(blobs.frame.shape[0], device=device).split(sizes)
        times: list[float] = time.tolist()
        schedule = frame_pairs(count, exhaustive)
        partners = max(8, self.partners * 6 // max(6, len(schedule)))
        diagonal = 2.0 * grid.cell * grid.side
        min_votes = self.min_votes if self.min_votes >= 0 else max(0, count // 2 - 2)
        every = torch.arange(count, device=device)
        tracks, tried = 0, 0
        for i, j in schedule:
            gap = times[j] - times[i]
            if gap <= 0:
                continue
            voters = torch.cat([every[:i], every[i + 1 : j], every[j + 1 :]])
            if not exhaustive and count > 10 and min_votes == 0:
                # The frames between the pair and just beyond it, where the prediction is best.
                beyond = (time[voters] - (times[i] + times[j]) / 2).abs()
                voters = voters[beyond.argsort()[: max(8, j - i - 1)]]
                voters = voters[spread_indices(voters.shape[0], 8, device)]
            phase = ((time[voters] - times[i]) / gap).float()
            lever = (1 + phase.square() + (1 - phase).square()).sqrt()
            batch = (
                max(1, (1 << 21) // max(1, sizes[j] * voters.shape[0]))
                if exhaustive
                else sizes[i] + 1
            )
            for first in members[i].split(batch):
                near_px = max(min_speed * gap, 0.0 if exhaustive else 0.4 * fwhm_px)
                pairs = self.propose(
                    blobs.xy,
                    first,
                    members[j],
                    near_px,
                    min(max_speed * gap, diagonal),
                    area_px2,
                    partners,
                )
                start = blobs.xy[pairs[:, 0]][:, None]
                step = blobs.xy[pairs[:, 1]][:, None] - start
                place = torch.addcmul(start, step, phase[:, None]).view(-1, 2)
                radius = place.new_full([pairs.shape[0], voters.shape[0]], widest)
                if not exhaustive:
                    error = blobs.error_px[pairs].amax(1, keepdim=True).clamp_min(0.12 * fwhm_px)
                    radius = (3.0 * error * lever + 0.006 * step.norm(2, 2)).clamp_max(widest)
                query, point, _ = within(
                    grid, place, voters.repeat(pairs.shape[0]), radius.view(-1)
                )
                if exhaustive:
                    offset = blobs.xy[point].round() - place[query].round()
                    query = query[offset.abs().amax(1) <= self.box_px // 2]
                votes = torch.bincount(
                    torch.unique_consecutive(query) // voters.shape[0], minlength=pairs.shape[0]
                )
                keep = (votes > min_votes).nonzero()[: self.max_tracks - tracks, 0]
                kept.append(pairs[keep])
                tallies.append(votes[keep])
                tracks, tried = tracks + keep.shape[0], tried + pairs.shape[0]
                if tracks >= self.max_tracks or tried >= self.max_pairs:
                    return Proposals(torch.cat(kept), torch.cat(tallies), False)
        return Proposals(torch.cat(kept), torch.cat(tallies), True)
