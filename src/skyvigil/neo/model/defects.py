"""Defects of the detector: holes, bleed trails, hot pixels and cosmic rays."""

import math

import torch
from torch import Tensor

from .background import noise_at, noise_map
from .filters import median_3x3
from .pixels import frame_stamps, pixels_above, rim, robust_sigma, spread_indices, working_pixels


def fill_holes(image: Tensor, holes: Tensor) -> None:
    """Interpolate the flat indices `holes` where they have neighbours. Wide regions stay NaN."""
    width = image.shape[1]
    image.view(-1).index_fill_(0, holes, float("nan"))
    values = []
    for part in holes.split(1 << 16):
        around = frame_stamps(image, part % width, part // width, 1).flatten(1)
        opposite = (around[:, :4] + around[:, 5:].flip(1)) / 2
        # Opposite neighbours cancel a star's slope, and the nearest pairs lose least of its peak.
        value = opposite[:, 1::2].nanmean(1)
        value = torch.where(value.isnan(), opposite.nanmean(1), value)
        enough = around.isnan().sum(1) <= 6
        values.append(torch.where(value.isnan() & enough, around.nanmean(1), value))
    image.view(-1).index_copy_(0, holes, torch.cat(values))


def mask_bleed(image: Tensor, saturated: Tensor, level: float, run_px: int = 24) -> None:
    """Blank the `saturated` flat indices that lie in a long run along a row or column.

    A compact saturated core stays: it may be a bright asteroid.
    """
    height, width = image.shape[0], image.shape[1]
    x, y = saturated % width, saturated // width
    steps = torch.arange(-run_px, run_px + 1, 4, device=image.device)
    down = image[(y[:, None] + steps).clamp(0, height - 1), x[:, None]] > level
    across = image[y[:, None], (x[:, None] + steps).clamp(0, width - 1)] > level
    long_run = torch.maximum(down.sum(1), across.sum(1)) > run_px // 4
    image.view(-1).index_fill_(0, saturated[long_run], float("nan"))


def level_lines(image: Tensor, sigma: float) -> None:
    """Subtract the offsets of bad columns and rows, up to five wide, that span most of a frame."""
    for plane in [image, image.t()]:
        level = plane[:: max(1, plane.shape[0] // 40)].t().contiguous().nanmedian(1)[0]
        around = torch.cat([level[1:6].flip(0), level, level[-6:-1].flip(0)]).unfold(0, 11, 1)
        offset = level - around.nanmedian(1)[0]
        limit = (6.0 * robust_sigma(offset)).clamp_min(1.2 * sigma)
        bad = (offset.abs() > limit).nonzero()[:, 0]
        plane.index_add_(1, bad, offset[bad].expand(plane.shape[0], -1), alpha=-1)


def find_spikes(image: Tensor, noise: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
    """Flat indices and 3x3 medians of pixels, bright or dark, too sharp to come through optics.

    A spike's neighbours along a row or a column hold less than `sharpness` of its height.
    """
    height, width = image.shape[0], image.shape[1]
    step = max(64, working_pixels(image) // width // 64 * 64)
    floors = noise.amin(1).clamp_min(0.7 * noise.median()).cpu()
    found = []
    for top in range(0, height - 2, step):
        strip = image[top : top + step + 2]
        contrast = strip[:-2, 1:-1] + strip[2:, 1:-1]
        contrast.add_(strip[1:-1, :-2]).add_(strip[1:-1, 2:]).sub_(strip[1:-1, 1:-1], alpha=4)
        level = 4 * 4.2 * float(floors[top // 64 : (top + step) // 64].min())
        index = pixels_above(contrast.abs_().nan_to_num_(0.0), level)
        found.append((index // (width - 2) + top + 1) * width + index % (width - 2) + 1)
    spikes, medians = [], []
    for index in torch.cat(found).split(1 << 17):
        x, y = index % width, index // width
        cross = torch.tensor([0, -1, 1, -width, width], device=index.device)
        centre, left, right, below, above = image.take(index + cross[:, None]).unbind(0)
        beside = torch.stack([left + right, below + above]) / 2
        # Many of these pixels are on bright stars, whose slope or height clears them cheaply.
        extreme = (centre - left) * (centre - right) > 0
        extreme = (extreme | ((centre - below) * (centre - above) > 0)).nonzero()[:, 0]
        index, x, y, centre = index[extreme], x[extreme], y[extreme], centre[extreme]
        square = frame_stamps(image, x, y, 2)
        floor = rim(square).nanmedian(1)[0]
        shoulder = ((beside[:, extreme] - floor) / (centre - floor)).amin(0)
        sigma = noise_at(noise[None], torch.zeros_like(x), torch.stack([x, y], 1))
        spike = ((shoulder < sharpness) & ((centre - floor).abs() > 4.2 * sigma)).nonzero()[:, 0]
        spikes.append(index[spike])
        medians.append(_medians(square[spike, 1:4, 1:4], floor[spike]))
    return torch.cat(spikes), torch.cat(medians)


def _medians(squares: Tensor, fallback: Tensor) -> Tensor:
    median = median_3x3(squares)[:, 0, 0]
    return torch.where(median.isnan(), fallback, median)


def hot_pixels(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Flat indices and dark counts of the pixels that are hot in most of `(T, H, W)` raw frames.

    The mean frame shows pixels too weak to stand out in any one. That is worth its cost only on
    a detector with many of them, so a corner is tried first.
    """
    chosen: list[int] = spread_indices(frames.shape[0], 12, frames.device).tolist()
    width = frames.shape[2]
    index = torch.zeros(0, dtype=torch.long, device=frames.device)
    for side in [192, max(frames.shape[1], width)]:
        total = frames[chosen[0], :side, :side].to(torch.float32, copy=True).contiguous()
        for t in chosen[1:]:
            total += frames[t, :side, :side]
        # The pattern is as strong as the noise in the mean, so the noise is that of a difference.
        pair = frames[chosen[0], :side, :side].float() - frames[chosen[1], :side, :side]
        index = find_spikes(total, noise_map(pair) * math.sqrt(len(chosen) / 2), 0.15)[0]
        if index.shape[0] < 1e-3 * total.numel():
            return index[:0], total.new_zeros([0])
    counts = []
    for t in chosen:
        squares = frame_stamps(frames[t], index % width, index // width, 1).float()
        counts.append(squares[:, 1, 1] - _medians(squares, squares[:, 1, 1]))
    return index, torch.stack(counts, 1).nanmedian(1)[0].nan_to_num(0.0, 0.0, 0.0)
