"""Subtracting the static sky, tile by tile, and keeping the pixels that stand out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .background import noise_at
from .filters import blur, warp
from .maps import apply_maps, frame_lattice, linearise, warp_grid
from .pixels import pixels_above, working_pixels
from .scene import Matched, Scene, square_offsets, static_sky, template_weights


class Excess(NamedTuple):
    """Canvas pixels that are brighter than the static sky."""

    place: Tensor  # (N, 3) int32: frame, y, x, in steps of `Scene.step_px`
    values: Tensor  # (N, 3): significance, excess flux, template flux


def canvas_tiles(scene: Scene, side: int) -> list[list[int]]:
    """[left, top, right, bottom, first frame, last frame] of canvas tiles that two frames cover."""
    lattice = frame_lattice(scene.images.shape[1], scene.images.shape[2], scene.images.device)
    outline = apply_maps(scene.to_canvas, lattice).cpu() / scene.step_px
    low, high = outline.amin(1), outline.amax(1)
    start = low.kthvalue(2, 0)[0].floor()
    extent = (-(-high).kthvalue(2, 0)[0] - start).clamp_min(1)
    counts = (extent / side).ceil()
    size = (extent / counts).ceil()
    corners = start + size * torch.cartesian_prod(
        torch.arange(int(counts[0]), device="cpu"), torch.arange(int(counts[1]), device="cpu")
    )
    touched = ((corners[:, None] < high) & (corners[:, None] + size > low)).all(2).long()
    first = touched.argmax(1, keepdim=True)
    last = touched.shape[1] - touched.flip(1).argmax(1, keepdim=True)
    table = torch.cat([corners.long(), (corners + size).long(), first, last], 1)
    tiles: list[list[int]] = table[touched.sum(1) >= 2].tolist()
    return tiles


class Tile(NamedTuple):
    values: Tensor  # (F, h * w) the frames `first` to `last`, resampled and filtered
    first: int
    last: int
    top: int
    left: int
    height: int
    width: int


def resample(scene: Scene, matched: Matched, bounds: list[int], filtered: bool) -> Tile:
    """The frames on one of `canvas_tiles`."""
    left, top, right, bottom, first, last = bounds
    images = scene.images
    margin = matched.kernel_x.shape[1] // 2 if filtered else 0
    x = torch.arange(left - margin, right + margin, dtype=torch.float64, device=images.device)
    y = torch.arange(top - margin, bottom + margin, dtype=torch.float64, device=images.device)
    grid = warp_grid(
        scene.to_frame[first:last],
        x * scene.step_px,
        y * scene.step_px,
        images.shape[1],
        images.shape[2],
    )
    values = warp(images[first:last], grid)
    if filtered:
        values = blur(values, matched.kernel_x[first:last], matched.kernel_y[first:last])
    return Tile(values.flatten(1), first, last, top, left, bottom - top, right - left)


def _canvas_places(tile: Tile, index: Tensor) -> Tensor:
    """Flat indices into a tile's values as `(N, 3)` frame, y and x."""
    rows = index // tile.width
    frame = rows // tile.height
    place = [
        frame + tile.first,
        rows - frame * tile.height + tile.top,
        index - rows * tile.width + tile.left,
    ]
    return torch.stack(place, 1).int()


def _tile_noise(scene: Scene, matched: Matched, tiles: list[list[int]]) -> Tensor:
    """`(tiles, T, 1)` filtered noise: the median of nine places in each tile."""
    corners = torch.tensor(tiles, dtype=torch.float64, device=scene.images.device)[:, None]
    shares = square_offsets(1, corners.device).double() / 3 + 0.5
    xy = torch.lerp(corners[..., :2], corners[..., 2:4], shares).view(-1, 2) * scene.step_px
    frames = torch.arange(scene.images.shape[0], device=xy.device)[:, None]
    noise = noise_at(scene.noise, frames, apply_maps(scene.to_frame, xy))
    return (noise.view(frames.shape[0], -1, 9).median(2)[0].t() * matched.noise_gain)[:, :, None]


class Differencer(nn.Module):
    """Finds the pixels of each frame that the other frames do not explain.

    Args:
        matched_filter: filter by the PSF and subtract a template. If false, threshold each frame
            at its own mean and standard deviation and subtract the binary images.
        level_sigma: the threshold, in units of the noise or of that standard deviation.
        subtract: false keeps the static sky too, to study thresholding by itself.
    """

    def __init__(self, matched_filter: bool, level_sigma: float, subtract: bool = True) -> None:
        super().__init__()
        self.subtract = subtract
        self.matched_filter = matched_filter
        self.level_sigma = level_sigma

    def subtract_template(self, scene: Scene, matched: Matched, tiles: list[list[int]]) -> Excess:
        mix, pool = template_weights(scene.time, matched.sigma)
        allowance = 1 + 0.3 * self.level_sigma * matched.mismatch[:, None]
        places, samples = [], []
        for bounds, noise in zip(tiles, _tile_noise(scene, matched, tiles).unbind(0)):  # noqa: B905
            tile = resample(scene, matched, bounds, self.matched_filter)
            first, last = tile.first, tile.last
            values, sigma = tile.values, noise[first:last]
            template, variance = static_sky(
                values, mix[first:last], pool[:, first:last], sigma[:, 0]
            )
            if not self.subtract:
                template, variance = 0 * template, 0 * variance
            # A cheap upper bound on the score below picks the few pixels that are worth scoring.
            excess = torch.addcmul(values, template, allowance[first:last], value=-1)
            excess.mul_((variance + sigma * sigma).rsqrt_())
            bound = (values * (1 / sigma)).clamp_min_(excess)
            torch.minimum(bound, excess.mul_(1.25), out=bound)
            index = pixels_above(bound.nan_to_num_(0.0), 0.9 * self.level_sigma)
            places.append(_canvas_places(tile, index))
            share = (variance / (sigma * sigma)).expand_as(values)
            samples.append(
                torch.stack([values.take(index), template.take(index), share.take(index)])
            )
        place = torch.cat(places)
        flux, template, share = torch.cat(samples, 1).unbind(0)
        frame = place[:, 0].long()
        linear = linearise(scene.to_frame, scene.to_frame[:, :1])
        offset = place[:, 1:].flip(1) * scene.step_px - scene.to_frame[:, 0].float()[frame]
        pixel = linear[0][:, 0].float()[frame] + (
            offset[:, :, None] * linear[1][:, 0].float()[frame]
        ).sum(1)
        sigma = noise_at(scene.noise, frame, pixel) * matched.noise_gain.take(frame)
        leftover = matched.mismatch.take(frame) * template.clamp_min(0)
        differenced = (flux - template) * (
            sigma * sigma * (1 + share) + leftover * leftover
        ).rsqrt()
        # On blank sky the template adds only noise, so there the undifferenced value may raise
        # the score, by no more than that noise costs.
        score = torch.clamp(flux / sigma, differenced, differenced * 1.25)
        keep = (score > self.level_sigma).nonzero()[:, 0]
        return Excess(place[keep], torch.stack([score, flux - template, template], 1)[keep])

    def subtract_binary(self, scene: Scene, matched: Matched, tiles: list[list[int]]) -> Excess:
        mix, pool = template_weights(scene.time, matched.sigma)
        means = [image.nanmean() for image in scene.images.unbind(0)]
        spreads = [
            (scene.images[t] - mean).square_().nanmean().sqrt() for t, mean in enumerate(means)
        ]
        levels = torch.stack(means) + self.level_sigma * torch.stack(spreads)
        places, fluxes = [], []
        for bounds in tiles:
            tile = resample(scene, matched, bounds, self.matched_filter)
            first, last = tile.first, tile.last
            # Adding 0 * values carries the holes into the binary image.
            lit = (tile.values > levels[first:last, None]) + 0 * tile.values
            static = static_sky(
                lit, mix[first:last], pool[:, first:last], matched.sigma[first:last]
            )[0]
            index = (
                ((lit > 0) & (static < (0.5 if self.subtract else 2.0))).view(-1).nonzero()[:, 0]
            )
            places.append(_canvas_places(tile, index))
            fluxes.append(tile.values.take(index))
        place = torch.cat(places)
        flux = torch.cat(fluxes) / matched.transparency[place[:, 0]]
        return Excess(place, torch.stack([flux / matched.sigma[place[:, 0]], flux, 0 * flux], 1))

    def forward(self, scene: Scene, matched: Matched) -> Excess:
        side = max(96, int(math.sqrt(working_pixels(scene.images) / scene.images.shape[0])))
        tiles = canvas_tiles(scene, side)
        if len(tiles) == 0:
            nothing = scene.images.new_zeros([0, 3])
            return Excess(nothing.int(), nothing)
        if self.matched_filter:
            return self.subtract_template(scene, matched, tiles)
        return self.subtract_binary(scene, matched, tiles)
