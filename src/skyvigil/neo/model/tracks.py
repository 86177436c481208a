"""Fitting tracks: a straight line, with a slight bend allowed in proportion to its length."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fit(NamedTuple):
    path: Tensor  # (K, T, 2) float64 position at each frame's time
    path_error_px: Tensor  # (K, T) uncertainty of that position
    velocity: Tensor  # (K, 2) pixels per unit of time, at the middle of the arc
    arc_px: Tensor  # (K,) distance from the first detection to the last
    chi2: Tensor  # (K,)
    log_freedom: Tensor  # (K,) log of the volume of tracks that the detections do not tell apart


def fit_tracks(xy: Tensor, error_px: Tensor, member: Tensor, time: Tensor, bend: float) -> Fit:
    """Fit `(K, T, 2)` positions where `(K, T)` `member` holds: at two or more times each.

    `bend` is the prior standard deviation of the sagitta, as a fraction of the arc. Parallax
    from an orbiting or a rotating observer curves real tracks by about 0.2%.
    """
    start = torch.where(member, time, 1.0).amin(1, keepdim=True)
    end = torch.where(member, time, -1.0).amax(1, keepdim=True)
    span = (end - start).clamp_min(1e-9)
    phase = (time - (start + end) / 2) / span
    weight = torch.where(member, error_px.double().pow(-2), 0.0)
    xy = torch.where(member[:, :, None], xy.double(), 0.0)
    total = weight.sum(1, keepdim=True).clamp_min(1e-30)
    centred = phase - (weight * phase).sum(1, keepdim=True) / total
    spread = (weight * centred.square()).sum(1, keepdim=True).clamp_min(1e-30)
    slope = ((weight * centred / spread)[:, None] @ xy)[:, 0]
    arc_px = slope.norm(2, 1)
    # Three terms orthogonal under the weights need no matrix solved per track.
    curve = 4 * phase.square()
    curve = curve - (weight * curve).sum(1, keepdim=True) / total
    curve = curve - centred * (weight * curve * centred).sum(1, keepdim=True) / spread
    prior = (bend * arc_px[:, None] + 1e-6).square()
    stiffness = (weight * curve.square()).sum(1, keepdim=True) + 1 / prior
    terms = torch.stack([torch.ones_like(phase), centred, curve], 1)
    precision = torch.stack([total, spread, stiffness], 1)
    coefficients = (terms * weight[:, None] / precision) @ xy
    path = terms.transpose(1, 2) @ coefficients
    chi2 = (weight * (xy - path).square().sum(2)).sum(1)
    chi2 = chi2 + coefficients[:, 2].square().sum(1) / prior[:, 0]
    return Fit(
        path,
        (terms.square() / precision).sum(1).sqrt(),
        slope / span,
        arc_px,
        chi2,
        (total * spread * stiffness * prior).log()[:, 0],
    )


def first_claims(owned: Tensor) -> Tensor:
    """Greedy choice among `(K, M)` rows of item numbers (-1 for none), best row first.

    A row is dropped if a kept row above it holds a third or more of its items, so objects that
    cross may share a detection. Returns the kept rows.
    """
    valid = owned >= 0
    size = int(owned.max()) + 2 if owned.numel() > 0 else 1
    rows = torch.arange(owned.shape[0], device=owned.device)
    taken = torch.zeros(size, dtype=torch.bool, device=owned.device)
    kept = [rows[:0]]
    while rows.shape[0] > 0:
        items, real = owned[rows], valid[rows]
        claim = rows.new_full([size], owned.shape[0])
        claim.scatter_reduce_(0, items[real], rows[:, None].expand_as(items)[real], "amin")
        wins = ((claim[items] == rows[:, None]) | ~real).all(1)
        kept.append(rows[wins])
        taken[items[wins][real[wins]]] = True
        rows = rows[~wins & (3 * (taken[items] & real).sum(1) < real.sum(1))]
    return torch.cat(kept).sort()[0]
