"""From raw frames to repaired, sky-subtracted ones with their noise maps and stars."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .background import bin_4x4, noise_map, sky_map, subtract_sky
from .defects import fill_holes, find_spikes, hot_pixels, level_lines, mask_bleed
from .filters import median_3x3
from .pixels import pixels_above, working_pixels
from .stars import Stars, find_stars, fwhm_of


class Cleaned(NamedTuple):
    images: Tensor  # (T, H, W) sky-subtracted; NaN where masked and on the outermost pixels
    noise: Tensor  # (T, H / 64, W / 64)
    psf: Tensor  # (T, 2, 2) covariance in px^2
    growth: Tensor  # () aperture correction
    peakiness: float  # see `Scene`
    saturation: Tensor  # (T,) level above the sky; infinite when nothing saturates
    gain: float  # the images over the raw frames


def _saturation(image: Tensor, tops: Tensor, sky: float, sigma: float, stated: float) -> float:
    """The header's level if it is plausible, or a plateau among the brightest pixels."""
    level = 0.95 * stated if stated > sky + 50.0 * sigma else float("inf")
    plateau = sky + 0.95 * (float(tops.max()) - sky)
    if plateau > sky + 50.0 * sigma and int((image[tops > plateau] > plateau).sum()) >= 12:
        return min(level, plateau)
    return level


def _gain(frames: Tensor) -> float:
    """A factor that keeps squares of pixel values within float32, whatever their physical unit."""
    sample = frames[:, :: frames.shape[1] // 16, :: frames.shape[2] // 16].abs().flatten().float()
    size = float(sample[sample > 0].median().nan_to_num(1.0, 1.0))
    return 1.0 if 1e-3 < size < 1e6 else 1.0 / size


class Cleaner(nn.Module):
    """Masks defects, subtracts the sky and finds the stars of each frame.

    Args:
        median_filter: replace every pixel by its 3x3 median, not only the spikes.
        max_stars: how many stars of each frame to measure.
    """

    def __init__(self, median_filter: bool, max_stars: int = 800) -> None:
        super().__init__()
        self.median_filter = median_filter
        self.max_stars = max_stars

    def clean(
        self, image: Tensor, stated_saturation: float, sharpness: float
    ) -> tuple[Tensor, Stars, float]:
        """Clean an `(H, W)` frame in place; return its noise map, stars and saturation."""
        sample = image[:: image.shape[0] // 100 | 1, :: image.shape[1] // 100 | 1].flatten()
        sky = float(sample.masked_fill(sample == 0, float("nan")).nanmedian().nan_to_num(0.0))
        if not bool(image.sum().isfinite()):
            image.nan_to_num_(float("nan"), float("nan"), float("nan"))
            fill_holes(image, pixels_above(image, float("inf")))
        noise = noise_map(image)
        sigma = float(noise.median())
        if sky > 10.0 * sigma and bool((sample == 0).any()):
            # Far below the sky, exact zeros are the padding that alignment software leaves.
            fill_holes(image, (image.view(-1) == 0).nonzero()[:, 0])
        level_lines(image, sigma)
        spikes, medians = find_spikes(image, noise, sharpness)
        image.view(-1).index_copy_(0, spikes, medians)
        tops = image.amax(1)
        if bool(tops.isnan().any()):
            tops = image.nan_to_num(sky).amax(1)
        saturation = _saturation(image, tops, sky, sigma, stated_saturation)
        if saturation < float("inf"):
            # Charge starts to bleed well below the converter's limit.
            level = (sky + saturation) / 2
            rows = (tops > level).nonzero()[:, 0]
            full = pixels_above(image[rows].nan_to_num_(sky), level)
            mask_bleed(
                image, rows[full // image.shape[1]] * image.shape[1] + full % image.shape[1], level
            )
        binned = bin_4x4(image)
        mesh = sky_map(binned)
        subtract_sky(image, mesh, 32)
        subtract_sky(binned, mesh, 8)
        stars = find_stars(image, binned, noise, 0.9 * (saturation - sky), self.max_stars)
        return noise, stars, saturation - sky

    def forward(
        self, frames: Tensor, saturation: Tensor, order: Tensor
    ) -> tuple[Cleaned, list[Stars]]:
        """Clean `(T, H, W)` frames in the given order; `saturation` is NaN where unknown."""
        images = torch.empty(frames.shape, dtype=torch.float32, device=frames.device)
        gain = _gain(frames)
        hot, dark_counts = hot_pixels(frames)
        noises: list[Tensor] = []
        stars: list[Stars] = []
        levels: list[float] = []
        sources: list[int] = order.tolist()
        for t, source in enumerate(sources):
            image, stated = images[t].copy_(frames[source]), float(saturation[source]) * gain
            image.view(-1).index_add_(0, hot, dark_counts, alpha=-1)
            noise, found, level = self.clean(
                image if gain == 1.0 else image.mul_(gain), stated, 0.15
            )
            if float(fwhm_of(found.psf)) < 1.6:
                # Undersampled stars are nearly as sharp as spikes.
                noise, found, level = self.clean(
                    image.copy_(frames[source]).mul_(gain), stated, 0.03
                )
            if self.median_filter:
                strips = (
                    images[t].unfold(0, 3, 1).split(working_pixels(images) // images.shape[2] + 1)
                )
                rows = [median_3x3(strip.transpose(1, 2))[:, 0] for strip in strips]
                images[t, 1:-1, 1:-1] = torch.cat(rows)
            noises.append(noise)
            stars.append(found)
            levels.append(level)
        for edge in [0, -1]:
            images[:, edge] = float("nan")
            images[:, :, edge] = float("nan")
        psf = torch.stack([found.psf for found in stars])
        usual = psf.nanmedian(0)[0]
        usual = torch.where(usual.isnan(), 1.6 * torch.eye(2, device=psf.device), usual)
        profile = torch.stack([found.profile for found in stars]).nanmedian(0)[0].nan_to_num(1.0)
        cleaned = Cleaned(
            images,
            torch.stack(noises),
            torch.where(psf.isnan(), usual, psf),
            profile[0],
            max(1.0, float(profile[1]) / 1.25),
            torch.tensor(levels, device=frames.device),
            gain,
        )
        return cleaned, stars
