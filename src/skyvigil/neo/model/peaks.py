"""Summing weighed frames along single tracks: climbing to their peaks, and testing them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .index import build_grid, within
from .pixels import spread_indices, working_pixels
from .sweeping import Plan


def _sample(cube: Tensor, xy: Tensor) -> Tensor:
    """`(T, C, h, w)` at `(K, T, S, 2)` places: `(C, K, T, S)`."""
    scale = torch.tensor([2 / (cube.shape[3] - 1), 2 / (cube.shape[2] - 1)], device=xy.device)
    return F.grid_sample(cube, (xy * scale - 1).transpose(0, 1), align_corners=True).permute(
        1, 2, 0, 3
    )


def paths(tracks: Tensor, plan: Plan) -> Tensor:
    return tracks[:, None, :2] + tracks[:, None, 2:4] * plan.time.float()[:, None]


def frame_parts(cube: Tensor, xy: Tensor, plan: Plan, correlation: float) -> tuple[Tensor, Tensor]:
    """Each frame's `(K, T)` part in a track's sum, and that part's variance."""
    score, weight2 = _sample(cube, xy[:, :, None])[..., 0].unbind(0)
    # Between cells, interpolation lowers the noise.
    part = xy - xy.floor()
    noise = (1 - 2 * (1 - correlation) * part * (1 - part)).prod(2).sqrt()
    return score / noise * plan.share, weight2 * plan.share.square()


def significance(parts: Tensor, variance: Tensor, clip: float) -> Tensor:
    """`(K,)`. A frame counts for at most `clip` sigma, or 1.6 above the median if that is more.

    One far above that holds something else, such as a cosmic ray, and counts as the median.
    """
    spread = variance.sqrt()
    usual = (parts / spread).nanmedian(1, keepdim=True)[0].nan_to_num(0.0)
    most = (usual + 1.6).clamp_min(clip) * spread
    kept = torch.where(parts > most + 1.2 * spread, usual * spread, torch.minimum(parts, most))
    return kept.sum(1) / variance.sum(1).clamp_min(1e-9).sqrt()


def local_noise(cube: Tensor, xy: Tensor, plan: Plan, correlation: float, fwhm: float) -> Tensor:
    """`(K,)` by how much the sums of parallel tracks nearby scatter more than noise should."""
    turn = torch.arange(320, device=xy.device)
    radius = fwhm * (2.0 + torch.where(turn < 48, turn / 16, turn / 20 + 0.6))
    ring = (torch.stack([(2.4 * turn).cos(), (2.4 * turn).sin()], 1) * radius[:, None]).round()
    scales = [xy[:0, 0, 0]]
    for some in xy.split(max(1, working_pixels(cube) // (320 * xy.shape[1]))):
        parts, variance = frame_parts(
            cube, (some[:, None] + ring[:, None]).flatten(0, 1), plan, correlation
        )
        variance = variance.sum(1).view(-1, 320)
        squares = torch.minimum(parts.sum(1).view(-1, 320).square(), 12.0 * variance)
        near = (squares[:, :48].sum(1) / variance[:, :48].sum(1).clamp_min(1e-9)).sqrt()
        wide = (squares.sum(1) / variance.sum(1).clamp_min(1e-9)).sqrt()
        # Each is forgiven its own sampling error.
        scales.append(torch.maximum(1.5 * (near - 1.17), 1.5 * (wide - 1.02)).clamp_min(0) + 1)
    return torch.cat(scales)


def climb(cube: Tensor, tracks: Tensor, plan: Plan, width2: float, clip: float) -> Tensor:
    """One Newton step toward the top of a Gaussian peak of variance `width2`."""
    stencil = torch.tensor([[0.6, 0.0], [0.0, 0.6], [-0.6, 0.0], [0.0, -0.6]], device=cube.device)
    scores = _sample(cube[:, :1], paths(tracks, plan)[:, :, None] + stencil)[0]
    level = scores.mean(2)
    pull = plan.share * (clip / level.clamp_min(clip))
    slope = (scores[..., :2] - scores[..., 2:]) * (pull[:, :, None] / 1.2)
    time = plan.time.float()
    lever = time / (plan.share * time).square().sum()
    step = torch.cat([slope.sum(1), lever @ slope], 1)
    step = step * (1.1 * width2 / (level * pull).sum(1, keepdim=True).clamp_min(2.0))
    return tracks[:, :4] + step


def is_steady(
    parts: Tensor, variance: Tensor, along: Tensor, snr: Tensor, control: Tensor, level: float
) -> Tensor:
    """Whether no one place, stretch of time or static thing carries each track.

    `along` is each frame's `(K, T)` distance along the track, in FWHM.
    """
    count = parts.shape[1]
    anchors = along[:, spread_indices(count, 16, parts.device), None]
    elsewhere = ((along[:, None] - anchors).abs() > 1.2).float()
    left = elsewhere @ variance[:, :, None]
    rest = (elsewhere @ parts[:, :, None]) / left.clamp_min(1e-9).sqrt()
    needed = (level * (left / variance.sum(1)[:, None, None]).sqrt() - 1.4).clamp_min(4.3)
    quarter = torch.arange(count, device=parts.device) * 4 // count
    member = (quarter[:, None] == torch.arange(4, device=parts.device)).float()
    sums, variances = parts @ member, variance @ member
    flux = sums.sum(1, keepdim=True) / variances.sum(1, keepdim=True)
    unsteady = ((sums - flux * variances).square() / variances.clamp_min(1e-9)).sum(1)
    shown = (variance > 0.1 * variance.amax(1, keepdim=True)).sum(1)
    return (
        (rest > needed).flatten(1).all(1)
        & (unsteady < 12 + (0.3 * snr).square())
        & (control < 0.45 * snr)
        & (shown >= 3)
    )


def is_unshared(xy: Tensor, parts: Tensor, reach: float) -> Tensor:
    """Which of `(K, T, 2)` tracks, best first, owe little of their sum to a better one's places."""
    tracks, count = xy.shape[0], xy.shape[1]
    places, frame = xy.reshape(-1, 2), torch.arange(count, device=xy.device).repeat(tracks)
    grid, shared = (
        build_grid(places, frame, count, reach),
        torch.zeros_like(frame, dtype=torch.bool),
    )
    for some in torch.arange(tracks * count, device=xy.device).split(1 << 14):
        query, point, _ = within(
            grid, places[some], frame[some], torch.full_like(places[some, 0], reach)
        )
        shared[some[query[point < some[query]]]] = True
    return (parts * shared.view(tracks, count)).sum(1) < 0.12 * parts.sum(1)
