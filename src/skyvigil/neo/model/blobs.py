"""Candidate detections: connected groups of excess pixels that pass size and shape filters."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .differencing import Excess
from .filters import warp
from .maps import apply_maps, to_unit_square
from .pixels import spread_indices
from .scene import Matched, Scene, square_offsets


class Blobs(NamedTuple):
    """Sorted by frame, then from the most significant down."""

    frame: Tensor  # (N,)
    xy: Tensor  # (N, 2) centre of gravity on the canvas
    snr: Tensor  # (N,)
    flux: Tensor  # (N,) filtered peak, comparable between frames
    error_px: Tensor  # (N,)


def select_blobs(blobs: Blobs, index: Tensor) -> Blobs:
    return Blobs(
        blobs.frame[index],
        blobs.xy[index],
        blobs.snr[index],
        blobs.flux[index],
        blobs.error_px[index],
    )


def label_pixels(x: Tensor, y: Tensor) -> Tensor:
    """Number the 8-connected components of `(N,)` distinct pixels, N > 0, from 0."""
    stride = x.max() - x.min() + 2
    keys, order = (y * stride + x).sort()
    count = keys.shape[0]
    position = torch.arange(count, device=x.device)
    below = torch.searchsorted(keys, keys + stride - 1)
    # Pixels that follow each other in a row are one run; only runs are then joined.
    run = torch.cat([keys.new_zeros([1]), (keys.diff() != 1).cumsum(0)])
    uppers, lowers = [position[:0]], [position[:0]]
    for step in range(2):
        other = (below + step).clamp_max(count - 1)
        touching = ((keys.take(other) - keys - stride).abs() <= 1).nonzero()[:, 0]
        uppers.append(run.take(touching))
        lowers.append(run.take(other.take(touching)))
    upper, lower = torch.cat(uppers), torch.cat(lowers)
    root = position[: int(run[-1]) + 1].clone()
    while upper.shape[0] > 0:
        root.scatter_reduce_(0, torch.maximum(upper, lower), torch.minimum(upper, lower), "amin")
        while not torch.equal(root.take(root), root):
            root = root.take(root)
        upper, lower = root.take(upper), root.take(lower)
        apart = (upper != lower).nonzero()[:, 0]
        upper, lower = upper.take(apart), lower.take(apart)
    number = (root == position[: root.shape[0]]).cumsum(0) - 1
    return torch.empty_like(order).scatter_(0, order, number.take(root.take(run)))


class BlobFinder(nn.Module):
    """Replaces each connected component by its centre of gravity.

    Args:
        peak_sigma: the least significance of a component's best pixel.
        min_area_px: the fewest pixels.
        max_width_fwhm: the greatest width, in units of the seeing. Comets need several.
        max_elongation: the greatest ratio of length to width. Trails need a large one.
        max_per_frame: how many of the most significant to keep in each frame.
    """

    def __init__(
        self,
        peak_sigma: float,
        min_area_px: int,
        max_width_fwhm: float,
        max_elongation: float,
        max_per_frame: int,
    ) -> None:
        super().__init__()
        self.peak_sigma = peak_sigma
        self.min_area_px = min_area_px
        self.max_width_fwhm = max_width_fwhm
        self.max_elongation = max_elongation
        self.max_per_frame = max_per_frame

    def measure(self, place: Tensor, values: Tensor, fwhm_px: float, step_px: float) -> Tensor:
        """`(N, 5)` x, y, significance, flux and error of one frame's components."""
        label = label_pixels(place[:, 2].long(), place[:, 1].long())
        count = int(label.max()) + 1
        peaks = values.new_zeros([count, 2])
        peaks.scatter_reduce_(0, label[:, None].expand(-1, 2), values[:, :2], "amax")
        strong = (peaks[:, 0].take(label) > self.peak_sigma).nonzero()[:, 0]
        label, place, values = (
            label[strong],
            place[strong].double() * step_px,
            values[strong].double(),
        )
        x, y, weight = place[:, 2], place[:, 1], values[:, 1].clamp_min(1e-30)
        terms = [weight, x * weight, y * weight, x * x * weight, y * y * weight, x * y * weight]
        terms += [torch.ones_like(x), values[:, 2].clamp_min(0)]
        sums = x.new_zeros([8, count]).index_add_(1, label, torch.stack(terms))
        _, x, y, xx, yy, xy, _, blended = (sums / sums[0]).unbind(0)
        xx, yy, xy = xx - x * x + step_px**2 / 12, yy - y * y + step_px**2 / 12, xy - x * y
        half_gap = ((xx - yy).square() / 4 + xy.square()).sqrt()
        length = 2.3548 * ((xx + yy) / 2 + half_gap).sqrt()
        width = 2.3548 * ((xx + yy) / 2 - half_gap).sqrt()
        snr = peaks[:, 0].double()
        keep = (sums[6] * step_px**2 >= self.min_area_px) & (width <= self.max_width_fwhm * fwhm_px)
        keep = keep & (length <= self.max_elongation * width)
        # Noise, then a floor, then the pull of whatever the template holds here, then the shape.
        error = (0.7 / snr).square() + 0.05**2 + (0.35 * (blended - 1 / snr).clamp(0, 0.7)).square()
        error = error * fwhm_px**2 + (length.square() - width.square()) * (0.05**2 + 0.5 / snr**2)
        table = torch.stack([x, y, snr, peaks[:, 1].double(), error.sqrt()], 1)[keep].float()
        return table[table[:, 2].topk(min(self.max_per_frame, table.shape[0]))[1]]

    def forward(self, excess: Excess, frames: int, fwhm_px: float, step_px: float) -> Blobs:
        owner, order = excess.place[:, 0].sort(stable=True)
        counts: list[int] = torch.bincount(owner, minlength=frames).tolist()
        tables = [
            self.measure(excess.place[part], excess.values[part], fwhm_px, step_px)
            if part.shape[0] > 0
            else excess.values.new_zeros([0, 5])
            for part in order.split(counts)
        ]
        sizes = torch.tensor([table.shape[0] for table in tables], device=order.device)
        table = torch.cat(tables)
        frame = torch.repeat_interleave(sizes)
        return Blobs(frame, table[:, :2].contiguous(), table[:, 2], table[:, 3], table[:, 4])


def fixed_on_detector(blobs: Blobs, scene: Scene, matched: Matched) -> Tensor:
    """Which blobs are also in frames that put other sky on the same pixels: `(N,)` bool.

    Hot pixels, bad columns and dust stay put while the stars are dithered, and a steady drift of
    the telescope would turn each into a perfect track.
    """
    count, height, width = scene.images.shape[0], scene.images.shape[1], scene.images.shape[2]
    pixel = apply_maps(scene.to_frame[blobs.frame], blobs.xy.double()[:, None])[:, 0]
    offsets = square_offsets(max(1, int(0.7 * scene.fwhm_px)), pixel.device)
    weights = torch.softmax(-offsets.square().sum(1) * 2.77 / scene.fwhm_px**2, 0)
    grid = to_unit_square(pixel.round().float()[:, None] + offsets, height, width)
    own = torch.zeros_like(blobs.snr)
    others = []
    witnesses: list[int] = spread_indices(count, 9, pixel.device).tolist()
    for t in range(count):
        mine = (blobs.frame == t).nonzero()[:, 0]
        own[mine] = warp(scene.images[t : t + 1], grid[mine][None])[0] @ weights
        if t in witnesses:
            value = warp(scene.images[t : t + 1], grid[None])[0] @ weights
            dither = (apply_maps(scene.to_canvas[t], pixel) - blobs.xy).norm(2, 1)
            others.append(value.masked_fill(dither < 1.5 * scene.fwhm_px, float("nan")))
    # A defect is in all of them. With few witnesses, stars under some must not condemn a mover.
    return torch.stack(others).nanquantile(0.45, 0, interpolation="lower") > 0.4 * own.abs()
