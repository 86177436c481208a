"""Shift-and-stack: movers too faint for any one frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .candidates import Candidates, no_candidates, select
from .differencing import canvas_tiles
from .likelihood import blank, filtered_cube, neighbour_correlation, remove_pattern, settle, weigh
from .maps import apply_maps
from .peaks import climb, frame_parts, is_steady, is_unshared, local_noise, paths, significance
from .pixels import working_pixels
from .scene import Matched, Scene, point_area_px2
from .sweeping import Plan, additions_per_cell, make_plan, sweep


class Search(NamedTuple):
    """What is searched. Lengths are in cells, and speeds are distances over the sequence."""

    plan: Plan
    tiles: list[list[int]]  # left, top, right, bottom
    stride: int
    cell_px: float
    fwhm: float
    slowest: float
    fastest: float
    area: float


class Peaks(NamedTuple):
    tracks: Tensor  # (K, 4) place at time 0, and velocity
    log_chance: Tensor  # (K,)
    samples: Tensor  # (K, T, 2) each frame's part in the sum, and its variance


def _as_candidates(
    scene: Scene, matched: Matched, search: Search, peaks: Peaks, corner: Tensor
) -> Candidates:
    """A detection in every frame that saw the place, with the flux of the whole stack."""
    tracks = (peaks.tracks.double() + corner) * search.cell_px
    path = tracks[:, None, :2] + tracks[:, None, 2:] * search.plan.time[:, None]
    xy = apply_maps(scene.to_frame, path.transpose(0, 1)).transpose(0, 1)
    parts, variance = peaks.samples.unbind(2)
    seen = variance > 0.1 * search.plan.share.square() * (
        variance / search.plan.share.square()
    ).amax(1, keepdim=True)
    flux = (
        parts.sum(1, keepdim=True)
        / variance.sum(1, keepdim=True)
        / matched.sigma.reciprocal().norm()
    )
    counts = flux * matched.transparency * point_area_px2(scene.psf)
    values = torch.stack([parts / variance.sqrt(), counts, 0 * counts], 2)
    # With a drifting telescope, a faint flaw of the detector makes a perfect track.
    wander = (xy - xy.mean(1, keepdim=True)).square().sum(2).mean(1).sqrt()
    fixed = wander < 0.4 * scene.fwhm_px
    # What is plain in most frames is for voting to judge, by how common such things are there.
    is_faint = values[..., 0].masked_fill(~seen, float("nan")).nanmedian(1)[0] < 6.0
    shape = torch.full_like(wander, 3).long()
    return Candidates(
        peaks.log_chance.double(),
        seen,
        xy,
        values,
        path,
        tracks[:, 2:],
        shape,
        fixed,
        is_faint & ~fixed,
    )


class Stacker(nn.Module):
    """Finds the straight tracks along which the frames sum to more than chance would give.

    Args:
        mode: `stack` always searches, `vote` never, and `auto` as far as is cheap.
        max_false: keep tracks that Gaussian noise would make fewer times than this per sequence.
    """

    def __init__(self, mode: str, max_false: float) -> None:
        super().__init__()
        self.mode = mode
        self.log_limit = math.log(max_false)
        self.auto_additions = 3e10
        self.max_additions = 1e14

    def prepare(
        self, scene: Scene, matched: Matched, slowest_px: float, fastest_px: float
    ) -> Search | None:
        """The search within these limits on the travel; None if there is to be none."""
        count, side_px = scene.images.shape[0], max(scene.images.shape[1], scene.images.shape[2])
        stride = max(1, int(scene.fwhm_px / 2.1 / scene.step_px))
        cell_px = stride * scene.step_px
        fwhm = scene.fwhm_px / cell_px
        tiles: list[list[int]] = []
        # Three frames must each show 4 sigma to pass, which is within voting's reach.
        if self.mode == "stack" or (self.mode == "auto" and count > 3):
            cells = (64 if scene.images.is_cpu else 8) * working_pixels(scene.images)
            side = max(192, int(math.sqrt(cells / count)))
            tiles = [
                [edge // stride for edge in tile[:4]] for tile in canvas_tiles(scene, side * stride)
            ]
        slowest = max(slowest_px / cell_px, 2.5 * fwhm)
        fastest = min(fastest_px, float(side_px)) / cell_px
        if math.isinf(fastest_px):
            # Trails over two FWHM long have lost a third of their signal to a point's filter.
            by_trail = 2.0 / max(float(scene.exposure.median()), 1e-9)
            # A long sequence lasts long, and ordinary asteroids travel further in it.
            furthest = 80.0 if self.mode == "stack" and count >= 16 else 48.0
            travel = min(furthest, max(by_trail, 24.0)) * fwhm
            fastest = max(min(travel, 0.4 * side_px / cell_px), min(2 * slowest, fastest))
        if len(tiles) == 0 or fastest <= slowest or float(scene.time[-1] - scene.time[0]) < 0.5:
            return None
        area = float(sum([(tile[2] - tile[0]) * (tile[3] - tile[1]) for tile in tiles]))
        plan = make_plan(scene.time, matched.sigma, fwhm, slowest, fastest)
        additions = area * additions_per_cell(plan)
        # Filtering and weighing a sample costs about as much as 400 additions.
        spare = self.auto_additions - 400 * area * count * stride
        if self.mode == "auto" and additions > spare:
            fastest = fastest * math.sqrt(max(spare, 0.0) / additions)
            if not math.isinf(fastest_px) or fastest < max(16 * fwhm, 2 * slowest):
                return None
            plan = make_plan(scene.time, matched.sigma, fwhm, slowest, fastest)
        elif additions > self.max_additions:
            raise ValueError("The stack would take hours. Lower max_rate_px_per_hour=.")
        return Search(plan, tiles, stride, cell_px, fwhm, slowest, fastest, area)

    def log_peaks(self, search: Search, speed: Tensor, width2: float) -> Tensor:
        """Log of the noise peaks to expect above u, but for the factor (u^3 - 3u) exp(-u^2 / 2).

        It is the Euler characteristic of a Gaussian field in place and velocity (Adler 1981). Each
        octave of speed has the same allowance, so a wide search costs slow movers little.
        """
        octaves = max(math.log(search.fastest / search.slowest), 0.3)
        velocities = 2 * math.pi * octaves * speed.clamp_min(3 * search.fwhm).square()
        spread2 = float((search.plan.share * search.plan.time).square().sum())
        density = search.area * spread2 / (width2 * width2 * math.pow(2 * math.pi, 2.5))
        return (velocities * density).log()

    def threshold(self, search: Search, width2: float, log_false: float) -> float:
        """The sum that noise passes exp(`log_false`) times, at a middling speed."""
        speed = search.plan.share.new_full([1], math.sqrt(search.slowest * search.fastest))
        peaks, level = float(self.log_peaks(search, speed, width2)), 6.0
        for _ in range(4):
            level = math.sqrt(
                max(2 * (peaks + math.log(level * (level * level - 3)) - log_false), 12.0)
            )
        return level

    def refine(self, cube: Tensor, tracks: Tensor, search: Search, correlation: float) -> Peaks:
        """Those of the `(K, 5)` coarse tracks that hold up, each once."""
        plan, width2 = search.plan, -0.5 / math.log(correlation)
        level = self.threshold(search, width2, self.log_limit)
        clip = max(level / math.sqrt(cube.shape[0]) + 1.3, 3.6)
        kept = [tracks[:0, :4]]
        for part in tracks.split(max(64, working_pixels(cube) // (2 * cube.shape[0]))):
            for turn in range(5):
                part = climb(cube, part, plan, width2, clip)
                if turn in [0, 2]:
                    parts, variance = frame_parts(cube, paths(part, plan), plan, correlation)
                    part = part[
                        significance(parts, variance, clip) > level - (0.7 if turn == 0 else 0.4)
                    ]
            kept.append(part)
        tracks = torch.cat(kept)
        # Many coarse tracks climb to each peak.
        label = torch.unique(
            (tracks * torch.tensor([1.0, 1.0, 0.4, 0.4], device=tracks.device)).round(),
            dim=0,
            return_inverse=True,
        )[1]
        first = torch.full_like(label, -1).scatter_reduce_(
            0, label, torch.arange(label.shape[0], device=label.device), "amax"
        )
        tracks = tracks[first[first >= 0]]
        noise = local_noise(cube, paths(tracks, plan), plan, correlation, search.fwhm)
        found, chances = [tracks[:0]], [tracks[:0, 0]]
        samples = [tracks.new_zeros([0, cube.shape[0], 2])]
        for _ in range(12):
            xy, speed = paths(tracks, plan), tracks[:, 2:].norm(2, 1)
            parts, variance = frame_parts(cube, xy, plan, correlation)
            snr = significance(parts, variance, clip) / noise
            others, weights = frame_parts(cube, xy.roll(cube.shape[0] // 2, 1), plan, correlation)
            u = snr.clamp_min(3.0)
            chance = self.log_peaks(search, speed, width2) + (u * (u * u - 3)).log() - u * u / 2
            along = speed[:, None] * plan.time.float() / search.fwhm
            good = is_steady(
                parts, variance, along, snr, significance(others, weights, clip), level
            )
            good = (
                good
                & (chance < self.log_limit)
                & (speed >= search.slowest)
                & (speed <= search.fastest)
            )
            order = good.nonzero()[:, 0]
            order = order[snr[order].argsort(descending=True)]
            if order.shape[0] == 0:
                break
            # The best take their light out of the frames; those that shared it are summed again.
            wins = is_unshared(xy[order], parts[order], 1.2 * search.fwhm)
            winners = order[wins]
            found.append(tracks[winners])
            chances.append(chance[winners])
            samples.append(torch.stack([parts[winners], variance[winners]], 2))
            blank(cube, xy[winners], search.fwhm * (0.5 + 0.35 * snr[winners].log()), 0.0)
            tracks, noise = tracks[order[~wins]], noise[order[~wins]]
        return Peaks(torch.cat(found), torch.cat(chances), torch.cat(samples))

    def evidence(
        self, scene: Scene, matched: Matched, search: Search, bounds: list[int], known: Candidates
    ) -> Tensor:
        """The weighed cube within `bounds`, without the light of the `known` tracklets."""
        cube = filtered_cube(scene, matched, bounds, search.stride)
        corner = torch.tensor(bounds[:2], device=cube.device)
        snr = known.values[..., 0].nan_to_num(1.0).amax(1).clamp_min(3.0) * math.sqrt(cube.shape[0])
        radius = search.fwhm * (0.4 + 0.4 * snr.log()) * (1 + (known.shape == 2).float())
        trail = known.velocity[:, None] * scene.exposure[:, None]
        for along in [-0.4, 0.0, 0.4]:
            blank(
                cube, (known.path + along * trail) / search.cell_px - corner, radius, float("nan")
            )
        weigh(cube, scene.time, matched)
        remove_pattern(cube, scene, bounds, search.cell_px)
        settle(cube)
        return cube

    def forward(
        self, scene: Scene, matched: Matched, search: Search, known: Candidates
    ) -> tuple[Candidates, float]:
        """The candidates other than `known`, and the summed SNR that noise passes once in ten."""
        plan, count = search.plan, scene.images.shape[0]
        margin = math.ceil(search.fastest * float(plan.time.abs().max()) + 3 * search.fwhm)
        first, last = search.tiles[0], search.tiles[-1]
        top, bottom = (
            min([tile[1] for tile in search.tiles]),
            max([tile[3] for tile in search.tiles]),
        )
        found, depth = [no_candidates(scene.time)], 0.0
        for tile in search.tiles:
            bounds = [max(tile[0] - margin, first[0]), max(tile[1] - margin, top)]
            bounds += [min(tile[2] + margin, last[2]), min(tile[3] + margin, bottom)]
            if min(bounds[2] - bounds[0], bounds[3] - bounds[1]) < 4:
                continue
            cube = self.evidence(scene, matched, search, bounds, known)
            correlation = neighbour_correlation(cube)
            depth = self.threshold(search, -0.5 / math.log(correlation), math.log(0.1))
            rows = [tile[1] - bounds[1], tile[3] - bounds[1]]
            tracks = sweep(cube[:, 0], plan, rows, depth - 2.1, depth / math.sqrt(count) + 2.3)
            x = tracks[:, 0] + bounds[0]
            tracks = tracks[(x >= tile[0]) & (x < tile[2])]
            tracks = tracks[
                tracks[:, 4].argsort(descending=True)[: 2000 + cube[0, 0].numel() // 10]
            ]
            corner = torch.tensor([bounds[0], bounds[1], 0, 0], device=cube.device)
            peaks = self.refine(cube, tracks, search, correlation)
            found.append(_as_candidates(scene, matched, search, peaks, corner))
        return select(found, torch.cat([part.log_chance for part in found]).argsort()), depth
