"""Matching two lists of stars. Points are complex numbers, so a similarity is `a z + b`."""

import math

import torch
from torch import Tensor

from .index import close_pairs


def _pairs(points: Tensor, queries: Tensor, radius: float) -> tuple[Tensor, Tensor, Tensor]:
    return close_pairs(torch.view_as_real(points), torch.view_as_real(queries), radius)


def _triangles(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each star with two of its nearest neighbours: (star, longer side, shape)."""
    sides = points[None, :] - points[:, None]
    count = min(7 if points.shape[0] > 12 else 11, points.shape[0] - 1)
    sides = sides.gather(1, sides.abs().topk(count + 1, largest=False)[1][:, 1:])
    short, long = torch.triu_indices(count, count, 1, device=points.device).unbind(0)
    base = sides[:, long].flatten()
    shape = sides[:, short].flatten() / base
    usable = (base.abs() > 8) & (shape.abs() > 0.2)
    return points.repeat_interleave(short.shape[0])[usable], base[usable], shape[usable]


def _similarities(stars: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Candidate (a, b) from the brightest `count` stars' triangles; shifts only if `count` is 0."""
    if count == 0:
        shifts = (anchors[:10, None] - stars[:10]).flatten()
        shifts = torch.cat([shifts.new_zeros([1]), shifts])
        return torch.ones_like(shifts), shifts
    corner, base, shape = _triangles(stars[:count])
    anchor_corner, anchor_base, anchor_shape = _triangles(anchors[:count])
    if shape.shape[0] == 0 or anchor_shape.shape[0] == 0:
        return shape[:0], shape[:0]
    mine, theirs, distance2 = _pairs(anchor_shape, shape, 0.02)
    a = anchor_base[theirs] / base[mine]
    # Frames of one sequence nearly always share a scale, so those guesses go first.
    rank = distance2 + 1e-3 * (a.abs().log().abs() > 0.02)
    best = rank.argsort()[:1500]
    best = best[a[best].abs().log().abs() < 1.5]
    return a[best], anchor_corner[theirs[best]] - a[best] * corner[mine[best]]


def guess_similarity(stars: Tensor, anchors: Tensor, count: int, tolerance_px: float) -> Tensor:
    """The `(2,)` similarity that puts most bright stars on anchors; empty if none puts three."""
    a, b = _similarities(stars, anchors, count)
    if a.shape[0] == 0:
        return a
    tested = stars[: max(count, 40)]
    targets = anchors[: 2 * max(count, 40)]
    query, target, distance2 = _pairs(
        targets, (a[:, None] * tested + b[:, None]).flatten(), tolerance_px
    )
    # Each anchor counts once, or a guess that shrinks all stars onto one would win.
    closeness = distance2.new_zeros([a.shape[0], targets.shape[0]])
    closeness[query // tested.shape[0], target] = 1.0 - 0.2 * distance2 / tolerance_px**2
    score, best = closeness.sum(1).max(0)
    return torch.stack([a[best], b[best]]) if float(score) > 2.3 else a[:0]


def _design(points: Tensor) -> Tensor:
    """A similarity's two terms, then shear, quadratic and cubic distortion."""
    x, y = torch.real(points), torch.imag(points)
    bends = torch.stack([x * x, x * y, y * y, x * x * x, x * x * y, x * y * y, y * y * y], 1)
    linear = torch.stack([torch.ones_like(points), points, torch.complex(x, -y)], 1)
    return torch.cat([linear, bends], 1)


def _fit(design: Tensor, target: Tensor, error_px: Tensor) -> Tensor:
    """Coefficients, with as much distortion as the stars give evidence for."""
    terms, values = design / error_px[:, None], target / error_px
    adjoint = terms.conj().t()
    prior_px = torch.tensor([0.003, 0.1, 1.0, 20.0], dtype=torch.float64, device=design.device)
    # A few stars can be bent onto anything, so they are allowed little.
    prior_px = prior_px.clamp_max(0.1 * (design.shape[0] / 6) ** 2)
    ridge = prior_px[:, None].pow(-2).repeat(1, design.shape[1])
    ridge[:, :2] = 1e-12
    normal = adjoint @ terms + torch.diag_embed(ridge)
    solutions = torch.linalg.solve(normal, (adjoint @ values)[None, :, None].expand(4, -1, 1))[
        ..., 0
    ]
    misfit = (values - solutions @ terms.t()).abs().square().sum(1)
    misfit = misfit + (ridge * solutions.abs().square()).sum(1)
    cost = misfit / 2 + torch.linalg.slogdet(normal)[1] - ridge.log().sum(1)
    best: Tensor = solutions[cost.argmin()]
    return best


def refine(
    stars: Tensor,
    error_px: Tensor,
    anchors: Tensor,
    lattice: Tensor,
    guess: Tensor,
    tolerance_px: float,
) -> tuple[Tensor, Tensor, int, float]:
    """Fit all stars to the anchors, starting from the similarity `guess`.

    Returns the moved stars and lattice, the number of matches, and their scatter in pixels.
    """
    centre = lattice.mean()
    scale = (lattice - centre).abs().max()
    design = _design((stars - centre) / scale)
    moved = guess[0] * stars + guess[1]
    coefficients = design.new_zeros([design.shape[1]])
    matched, scatter = 0, 0.0
    for _ in range(8):
        star, anchor, distance2 = _pairs(anchors, moved, tolerance_px)
        if star.shape[0] < 3:
            return moved, lattice, 0, 0.0
        miss = distance2.sqrt() / error_px[star]
        inflation = (miss.median() / 1.18).clamp_min(1.0)
        # Cauchy weights: blends, movers and chance neighbours must not pull the fit.
        error = error_px[star] * (inflation**2 + miss**2 / 6).sqrt()
        coefficients = _fit(design[star], anchors[anchor], error)
        before, moved = moved, design @ coefficients
        residual = (moved[star] - anchors[anchor]).abs()
        close = residual < (4.0 * inflation * error_px[star]).clamp(0.7, 2.0)
        matched = int(close.sum())
        scatter = float(residual[: max(10, star.shape[0] // 3)].median())
        if float((moved - before).abs().max()) < 0.05:
            break
    return moved, _design((lattice - centre) / scale) @ coefficients, matched, scatter


def is_convincing(
    moved: Tensor, shared: Tensor, matched: int, area_px2: float, only_shifted: bool
) -> bool:
    """Whether `matched` stars could not be chance, given the anchors `shared` with this frame."""
    if matched < 3 or shared.shape[0] < 3:
        return False
    expected = moved.shape[0] * shared.shape[0] * math.pi * 1.5**2 / area_px2
    # A search over angle and scale makes many more tries.
    free, limit = (matched - 1, -9.0) if only_shifted else (matched - 2, -13.0)
    if free <= expected or free * math.log(expected) - expected - math.lgamma(free + 1.0) > limit:
        return False
    # Defects that both frames share match each other too, but they are not the brightest stars.
    brightest = shared[: min(20, matched)]
    found = _pairs(moved, brightest, 2.5)[0].shape[0]
    return found >= max(3.0, 0.45 * brightest.shape[0])
