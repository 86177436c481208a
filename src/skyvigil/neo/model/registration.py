"""Placing every frame on one canvas, by its stars."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .maps import apply_maps, fit_maps, frame_lattice, inside
from .matching import guess_similarity, is_convincing, refine
from .stars import Stars


class Alignment(NamedTuple):
    to_canvas: Tensor  # (T, 27, 2) maps from each frame's pixels
    to_frame: Tensor  # (T, 27, 2)
    used: Tensor  # (T,) bool
    matched: Tensor  # (T,) stars matched; 0 if placed without stars
    error_px: Tensor  # (T,) median distance between matched bright stars


class Placement(NamedTuple):
    lattice: Tensor  # (81,) complex: the frame's lattice on the canvas
    stars: Tensor  # (N,) complex: its stars on the canvas
    matched: int
    error_px: float


def _complex(xy: Tensor) -> Tensor:
    return torch.complex(xy[..., 0], xy[..., 1])


def _first_guess(sky: Tensor, lattice: Tensor, reference: int) -> tuple[Tensor, Tensor]:
    """Each lattice `(T, 81, 2)` on the canvas by its WCS, and which frames that places.

    The canvas is the plane tangent at the reference frame, with that frame's scale and angle.
    """
    centre = sky[reference, 40]
    across = sky[reference, 41] - sky[reference, 39]
    across = across / across.norm()
    depth = sky @ centre
    plane = sky @ torch.stack([across, torch.linalg.cross(centre, across)], 1) / depth[..., None]
    placed = (depth > 0.2).all(1)
    if not bool(placed[reference]):
        return lattice.expand(sky.shape[0], -1, -1), placed
    offsets = plane[reference] - plane[reference].mean(0)
    linear = torch.linalg.solve(offsets.t() @ offsets, offsets.t() @ (lattice - lattice[40]))
    guess = (plane - plane[reference].mean(0)) @ linear + lattice[40]
    return torch.where(placed[:, None, None], guess, lattice), placed


def _covered(lattice: Tensor, points: Tensor) -> Tensor:
    """Which complex `points` lie in the parallelogram of a frame's lattice."""
    across, down, offset = lattice[8] - lattice[0], lattice[72] - lattice[0], points - lattice[0]
    u = torch.imag(offset / down) / torch.imag(across / down)
    v = torch.imag(offset / across) / torch.imag(down / across)
    return inside(torch.stack([u, v], 1), 2, 2)


def _place(frame: Placement, star_error_px: Tensor, anchor: Placement) -> Placement:
    """`frame` moved onto `anchor`; `matched` is 0 if their stars do not agree."""
    if frame.stars.shape[0] < 3 or anchor.stars.shape[0] < 3:
        return frame
    size_px = float((frame.lattice[80] - frame.lattice[0]).abs())
    tolerance_px = max(2.5, 0.001 * size_px)
    fewest = min(frame.stars.shape[0], anchor.stars.shape[0])
    for mirrored, count in [(0, 0), (0, 10), (0, 40), (0, 160), (0, 500), (1, 10), (1, 60)]:
        if count > 4 * fewest + 10:
            continue
        stars = frame.stars.conj_physical() if mirrored == 1 else frame.stars
        lattice = frame.lattice.conj_physical() if mirrored == 1 else frame.lattice
        guess = guess_similarity(stars, anchor.stars, count, tolerance_px)
        if guess.shape[0] == 0:
            continue
        moved, lattice, matched, error_px = refine(
            stars, 1.4 * star_error_px, anchor.stars, lattice, guess, tolerance_px
        )
        area_px2 = float(((lattice[8] - lattice[0]) * (lattice[72] - lattice[0])).abs())
        if is_convincing(
            moved, anchor.stars[_covered(lattice, anchor.stars)], matched, area_px2, count == 0
        ):
            return Placement(lattice, moved, matched, error_px)
    return frame


def _place_all(guesses: list[Placement], stars: list[Stars], reference: int) -> list[Placement]:
    """Work outward in time from the reference, changing anchor when the field drifts off it."""
    placed = guesses.copy()
    for direction in [1, -1]:
        anchor, latest = reference, reference
        for t in range(reference + direction, len(guesses) if direction > 0 else -1, direction):
            best = _place(guesses[t], stars[t].error_px, placed[anchor])
            overlap = float(_covered(placed[anchor].lattice, best.lattice).float().mean())
            if latest != anchor and (best.matched == 0 or overlap < 0.5):
                other = _place(guesses[t], stars[t].error_px, placed[latest])
                if other.matched > best.matched:
                    best, anchor = other, latest
            placed[t] = best
            if best.matched > 0:
                latest = t
    matched = max([frame.matched for frame in placed])
    placed[reference] = Placement(placed[reference].lattice, placed[reference].stars, matched, 0.0)
    return placed


class Registrar(nn.Module):
    """Finds the largest group of frames that show one field, and maps each to a common canvas.

    Args:
        align: match stars. If false, frames are placed by their WCS, or taken as aligned.
    """

    def __init__(self, align: bool) -> None:
        super().__init__()
        self.align = align

    def forward(self, stars: list[Stars], sky: Tensor, height: int, width: int) -> Alignment:
        """Register frames in time order; `sky` is `(T, 81, 3)` unit vectors of `frame_lattice`."""
        count = len(stars)
        lattice = frame_lattice(height, width, sky.device)
        solved = sky.isfinite().flatten(1).all(1)
        middle = 1 - (torch.arange(count, device=sky.device) - count / 2).abs() / count
        merit = torch.tensor([found.xy.shape[0] for found in stars], device=sky.device) + middle
        merit = merit * (1 + 3 * solved)
        canvas, used = _first_guess(sky, lattice, int(merit.argmax()))
        by_wcs = int(used.sum()) >= 3
        matched = torch.zeros(count, dtype=torch.long, device=sky.device)
        error_px = torch.zeros(count, device=sky.device)
        if not by_wcs:
            used = torch.full_like(used, not self.align)
        # The richest frame may be the odd one out, so others get a turn until most are placed.
        for _ in range(4 if self.align else 0):
            reference = int(merit.argmax())
            guess = _first_guess(sky, lattice, reference)[0]
            maps = fit_maps(lattice.expand_as(guess), guess)
            guesses = [
                Placement(_complex(guess[t]), _complex(apply_maps(maps[t], stars[t].xy)), 0, 0.0)
                for t in range(count)
            ]
            placed = _place_all(guesses, stars, reference)
            found = torch.tensor([frame.matched for frame in placed], device=sky.device)
            size = int((found > 0).sum())
            if size > int((matched > 0).sum()) and (size >= 3 or not by_wcs):
                canvas = torch.view_as_real(torch.stack([frame.lattice for frame in placed]))
                error_px = torch.tensor([frame.error_px for frame in placed], device=sky.device)
                matched, used = found, found > 0
            merit = merit.masked_fill(found > 0, -1.0)
            merit[reference] = -1.0
            if int((matched > 0).sum()) >= max(3, int((merit >= 0).sum())):
                break
        pixels = lattice.expand_as(canvas)
        canvas = torch.where(used[:, None, None], canvas, pixels)
        return Alignment(
            fit_maps(pixels, canvas), fit_maps(canvas, pixels), used, matched, error_px
        )
