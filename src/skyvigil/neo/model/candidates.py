"""Measured tracks, from voting or from the stack, on their way to the vetter."""

from typing import NamedTuple

import torch
from torch import Tensor

from .index import close_pairs
from .scene import Scene


class Candidates(NamedTuple):
    log_chance: Tensor  # (K,)
    seen: Tensor  # (K, T) bool: the frames with a detection
    xy: Tensor  # (K, T, 2) centroids in each frame's own pixels
    values: Tensor  # (K, T, 3) signal-to-noise ratio, counts, brightest pixel
    path: Tensor  # (K, T, 2) the fit on the canvas
    velocity: Tensor  # (K, 2)
    shape: Tensor  # (K,) 0 point, 1 trail, 2 fuzzy, 3 seen only in the stack
    follows_detector: Tensor  # (K,) bool: it stays on the same pixels while the stars move
    plausible: Tensor  # (K,) bool: it passes every rule


def no_candidates(time: Tensor) -> Candidates:
    none = time.new_zeros([0, time.shape[0], 3])
    index, xy = time.new_zeros([0]).long(), none[..., :2]
    return Candidates(
        time[:0], xy[..., 0] > 0, xy, none.float(), xy, xy[:, 0], index, index > 0, index > 0
    )


def select(parts: list[Candidates], index: Tensor) -> Candidates:
    """Rows of the parts laid end to end."""
    return Candidates(
        torch.cat([part.log_chance for part in parts])[index],
        torch.cat([part.seen for part in parts])[index],
        torch.cat([part.xy for part in parts])[index],
        torch.cat([part.values for part in parts])[index],
        torch.cat([part.path for part in parts])[index],
        torch.cat([part.velocity for part in parts])[index],
        torch.cat([part.shape for part in parts])[index],
        torch.cat([part.follows_detector for part in parts])[index],
        torch.cat([part.plausible for part in parts])[index],
    )


def merge(parts: list[Candidates], scene: Scene) -> Candidates:
    """Best first, less the tracks that run beside a better, plausible one throughout."""
    rank = torch.cat([part.log_chance.clamp_max(50.0) + 1e6 * ~part.plausible for part in parts])
    found = select(parts, rank.argsort())
    if rank.shape[0] < 2:
        return found
    is_trailed = (found.shape == 1) | (found.shape == 2)
    trail_px = found.velocity.norm(2, 1) * scene.exposure.max() * is_trailed
    reach_px = (scene.fwhm_px * (1.5 + 2.0 * (found.shape == 2)) + trail_px) * found.plausible
    middle = found.path[:, found.path.shape[1] // 2]
    worse, better, _ = close_pairs(middle, middle, 4.0 * float(reach_px.max()))
    near = (found.path[worse] - found.path[better]).norm(2, 2) < reach_px[better, None]
    same = (near & found.seen[worse]).sum(1) > 0.6 * found.seen[worse].sum(1)
    keep = torch.ones_like(found.plausible)
    keep[worse[same & (better < worse)]] = False
    return select([found], keep)
