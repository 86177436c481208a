"""Bright stars of one frame, and the width of its point-spread function (PSF)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .background import noise_at
from .pixels import frame_stamps, pixels_above, rim, robust_sigma


class Stars(NamedTuple):
    xy: Tensor  # (N, 2) float64 pixels, brightest first
    error_px: Tensor  # (N,)
    psf: Tensor  # (2, 2) covariance of the PSF in px^2; NaN without stars
    profile: Tensor  # (2,) a star's whole flux, and its peak, over those of the fitted Gaussian


def fwhm_of(psf: Tensor) -> Tensor:
    """Full width at half maximum in pixels, from `(..., 2, 2)` covariances."""
    determinant = psf[..., 0, 0] * psf[..., 1, 1] - psf[..., 0, 1] ** 2
    return 2.3548 * determinant**0.25


def _moments(cutouts: Tensor, centre: Tensor, variance: float) -> Tensor:
    """`(N, 3, 3)` sums of y^i x^j under a round Gaussian window at `(N, 2)` offsets."""
    radius = cutouts.shape[1] // 2
    offset = torch.arange(-radius, radius + 1, device=cutouts.device) - centre[:, :, None]
    window = torch.exp((offset * offset * (-0.5 / variance)).clamp_min(-30.0))
    powers = torch.stack([window, window * offset, window * offset * offset], 2)
    return powers[:, 1] @ cutouts @ powers[:, 0].transpose(1, 2)


def _peaks(binned: Tensor, noise: Tensor, most: int) -> Tensor:
    """The `(N, 2)` frame pixels of the brightest local maxima of the binned frame."""
    width = binned.shape[1]
    sample = binned.view(-1)[:: max(1, binned.numel() // 4000) | 1]
    sigma = torch.fmax(robust_sigma(sample), noise.median() / 4)
    index = pixels_above(binned.nan_to_num_(0.0), 4.5 * float(sigma))
    index = index[binned.take(index).topk(min(index.shape[0], 30 * most))[1]]
    x, y = index % width, index // width
    around = frame_stamps(binned, x, y, 1).flatten(1)
    peak = around.argmax(1) == 4
    x, y = x[peak], y[peak]
    # A bad column or row is a string of peaks, which would match itself from frame to frame.
    lone = torch.ones_like(x, dtype=torch.bool)
    for line, lines in [(x, width), (y, binned.shape[0])]:
        lone = lone & (torch.bincount(line).take(line) < 5 + 4 * x.shape[0] / lines)
    return (torch.stack([x, y], 1)[lone] * 4 + 2)[:most]


def _half_maximum_width(image: Tensor, xy: Tensor, saturation: float) -> float:
    """A first FWHM, from the area above half of each unsaturated star's peak."""
    cutouts = frame_stamps(image, xy[:, 0], xy[:, 1], 14).nan_to_num(0.0)
    peak = cutouts[:, 11:17, 11:17].flatten(1).amax(1)
    area = (cutouts > peak[:, None, None] / 2).sum([1, 2])
    good = (peak < saturation) & (area > 1)
    if not bool(good.any()):
        return 2.0 * math.sqrt(max(float(area.median()), 2.0) / math.pi)
    return 2.0 * math.sqrt(float(area[good].float().quantile(0.4)) / math.pi)


def find_stars(image: Tensor, binned: Tensor, noise: Tensor, saturation: float, most: int) -> Stars:
    """Measure up to `most` stars of a sky-subtracted `(H, W)` frame."""
    xy = _peaks(binned, noise, most)
    unknown = torch.full([2, 2], float("nan"), device=image.device)
    if xy.shape[0] == 0:
        return Stars(xy.double(), image.new_zeros([0]), unknown, unknown[0])
    bright = xy[: max(12, xy.shape[0] // 2)]
    fwhm = _half_maximum_width(image, bright[:: max(1, bright.shape[0] // 30)], saturation)
    variance = max(fwhm / 2.3548, 0.8) ** 2
    radius = math.ceil(1.6 * fwhm) + 2
    cutouts = frame_stamps(image, xy[:, 0], xy[:, 1], radius)
    whole = cutouts.isnan().sum([1, 2]) < 2 * radius + 2
    cutouts = (cutouts - rim(cutouts).nanmedian(1)[0][:, None, None]).nan_to_num(0.0)
    centre = cutouts.new_zeros([xy.shape[0], 2])
    moments = _moments(cutouts, centre, 2.0 * variance + 1.0)
    for gain in [1.3, 1.8, 1.8, 1.8]:
        step = torch.stack([moments[:, 0, 1], moments[:, 1, 0]], 1) / moments[:, 0, :1]
        centre = (centre + gain * step.nan_to_num(0.0)).clamp(-radius, radius)
        moments = _moments(cutouts, centre, variance)
    weighted = moments[:, 0, 0]
    xx, yy, cross = moments[:, 0, 2], moments[:, 2, 0], moments[:, 1, 1]
    seen = torch.stack([xx, cross, cross, yy], 1) / weighted[:, None]
    size = (seen[:, 0] + seen[:, 3]) / 2
    snr = weighted / math.sqrt(math.pi * variance) / noise_at(noise[None], xy[:, 0] * 0, xy)
    good = whole & (snr > 5) & (centre.abs().amax(1) < radius - 1) & (size > 0)
    typical = good & (cutouts.amax([1, 2]) < saturation)
    if not bool(typical.any()):
        return Stars((xy + centre.double())[good], snr[good] * 0 + 0.5, unknown, unknown[0])
    typical = typical & (snr >= snr[typical].median().clamp_max(30.0))
    # The window narrows what it measures: 1 / seen = 1 / psf + 1 / window.
    spread, axes = torch.linalg.eigh(seen[typical].median(0)[0].view(2, 2))
    spread = spread.clamp(0.15 * variance, 0.9 * variance)
    spread = (spread * variance / (variance - spread)).clamp_min(0.25)
    psf = (axes * spread) @ axes.t()
    good = good & (size > 0.6 * size[typical].median())
    # In the wings of a faint star, noise and neighbours outweigh its own light.
    chosen = (typical & (snr >= (0.5 * snr[typical].max()).clamp_max(100.0))).nonzero()[:40, 0]
    profile = _profile_ratios(image, xy[chosen], centre[chosen], float(spread.prod().sqrt()))
    error = (0.03**2 + 2.0 * variance / snr**2).sqrt() + 0.3 * (~typical & (snr > 30))
    return Stars((xy + centre.double())[good], error[good], psf, profile)


def _profile_ratios(image: Tensor, xy: Tensor, centre: Tensor, variance: float) -> Tensor:
    """`Stars.profile`, taking the whole flux within 3 FWHM."""
    radius = math.ceil(7.0 * math.sqrt(variance))
    whole = xy + centre.round().long()
    cutouts = frame_stamps(image, whole[:, 0], whole[:, 1], radius + 2)
    cutouts = (cutouts - rim(cutouts).nanmedian(1)[0][:, None, None]).nan_to_num(0.0)
    cutouts = F.pad(cutouts, [-2, -2, -2, -2])
    fitted = 2.0 * _moments(cutouts, centre - centre.round(), variance)[:, 0, 0]
    # The cores are summed star by star; the wings come from a median, which drops neighbours.
    shares = cutouts / fitted[:, None, None]
    core = radius - math.ceil(2.5 * math.sqrt(variance))
    cores, wings = F.pad(shares, [-core] * 4).sum([1, 2]), shares.quantile(0.5, 0)
    growth = cores.median() + wings.sum() - F.pad(wings, [-core] * 4).sum()
    peak = F.pad(shares, [-core] * 4).amax([1, 2]).median() * 2 * math.pi * variance
    return torch.stack([growth.clamp(0.8, 2.5), peak])
