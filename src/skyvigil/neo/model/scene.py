"""The registered frames as one scene: a common PSF, flux scale and measured noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .background import noise_at
from .filters import blur, gaussian_kernel, warp
from .maps import apply_maps, linearise, to_unit_square
from .pixels import robust_sigma, spread_indices
from .stars import fwhm_of


class Scene(NamedTuple):
    images: Tensor  # (T, H, W) cleaned frames, in time order
    noise: Tensor  # (T, h, w) maps of one pixel's noise
    psf: Tensor  # (T, 2, 2) in each frame's own pixels
    to_frame: Tensor  # (T, 27, 2)
    to_canvas: Tensor  # (T, 27, 2)
    time: Tensor  # (T,) float64, from -0.5 to 0.5
    exposure: Tensor  # (T,) in the unit of `time`
    fwhm_px: float
    peakiness: float  # of stars, over that of an ordinary PSF; high when out of focus
    step_px: float  # spacing of the samples on which frames are filtered and differenced


class Matched(NamedTuple):
    """What makes the frames comparable: after its kernels, a star is alike in all of them."""

    kernel_x: Tensor  # (T, K); each sums to one over the frame's transparency
    kernel_y: Tensor  # (T, K)
    transparency: Tensor  # (T,) counts for a source of unit flux
    noise_gain: Tensor  # (T,) filtered noise over a pixel's noise
    correlation: Tensor  # (T,) filtered noise over what independent pixels would give
    sigma: Tensor  # (T,) typical filtered noise
    mismatch: Tensor  # (T,) fraction of a star that differencing leaves behind


def sample(
    images: Tensor, to_frame: Tensor, to_canvas: Tensor, xy: Tensor, offsets: Tensor
) -> Tensor:
    """`(T, H, W)` frames at `(P, 2)` canvas points plus `([P,] S, 2)` offsets: `(T, P, S)`."""
    height, width = images.shape[1], images.shape[2]
    centre, jacobian = linearise(to_frame, xy)
    # A polynomial may fold back far from its frame; the round trip tells.
    stray = (apply_maps(to_canvas, centre) - xy).abs().amax(2, keepdim=True) > 50
    centre = to_unit_square(centre.masked_fill(stray, -1e3), height, width).float()
    jacobian = (to_unit_square(jacobian, height, width) + 1).float()
    return warp(images, centre[:, :, None] + offsets @ jacobian)


def square_offsets(radius_px: int, device: torch.device) -> Tensor:
    """The `(S * S, 2)` offsets (x, y) of a square's pixels, row by row."""
    steps = torch.arange(-radius_px, radius_px + 1, dtype=torch.float32, device=device)
    return torch.cartesian_prod(steps, steps).flip(1)


def template_weights(time: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Factors `(T, G)` and `(G, T)` of each frame's weight in each other's static sky.

    Frames count by their distance in time, so that a slow mover is mostly absent from its own
    template. Grouping them keeps the cost linear in T.
    """
    count = time.shape[0]
    groups = min(count, 12)
    group = torch.arange(count, device=time.device) * groups // count
    member = (group == torch.arange(groups, device=time.device)[:, None]).float()
    pool = member * (sigma.min() / sigma).square().clamp_min(1e-6)
    middle = member @ time.float() / member.sum(1)
    mix = ((time.float()[:, None] - middle).abs() + 1e-4) * (1 - member.t())
    return mix / (mix @ pool.sum(1, keepdim=True)), pool


def _mixed(mix: Tensor, pool: Tensor, values: Tensor) -> Tensor:
    return (mix @ pool) @ values if pool.shape[0] == pool.shape[1] else mix @ (pool @ values)


def static_sky(values: Tensor, mix: Tensor, pool: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The template `(T, P)` of each row of `values`, and its variance, `(T, P)` or `(T, 1)`."""
    variance = sigma[:, None].square()
    if not bool(values.sum().isnan()):
        return _mixed(mix, pool, values), _mixed(mix * mix, pool * pool, variance)
    valid = (values == values).float()
    weight = _mixed(mix, pool, valid)
    template = _mixed(mix, pool, values.nan_to_num(0.0)).div_(weight)
    return template, _mixed(mix * mix, pool * pool * variance.t(), valid).div_(weight.square_())


def _kernels(scene: Scene) -> tuple[Tensor, Tensor]:
    """Gaussian kernels that bring each frame near one width, yet stay near its matched filter."""
    _, jacobian = linearise(scene.to_canvas, scene.to_canvas[:, :1])
    turn = jacobian[:, 0].float()
    variance = (turn.transpose(1, 2) @ scene.psf @ turn).diagonal(0, 1, 2)
    sigma = (
        (2.0 * variance.quantile(0.5, 0) - variance).clamp(0.45 * variance, 2.5 * variance).sqrt()
    )
    sigma = sigma / scene.step_px
    radius = max(2, math.ceil(2.3 * float(sigma.max()) - 0.5))
    return gaussian_kernel(sigma[:, 0], radius), gaussian_kernel(sigma[:, 1], radius)


def _filtered(
    scene: Scene, xy: Tensor, radius_px: int, kernel_x: Tensor, kernel_y: Tensor
) -> Tensor:
    """Filtered squares `(T, P, S, S)` of the given radius around canvas points."""
    margin = kernel_x.shape[1] // 2
    side, count = 2 * (radius_px + margin) + 1, xy.shape[0]
    squares = sample(
        scene.images,
        scene.to_frame,
        scene.to_canvas,
        xy,
        square_offsets(radius_px + margin, xy.device) * scene.step_px,
    )
    strip = blur(squares.view(-1, count * side, side), kernel_x, kernel_y)
    return strip.unfold(1, 2 * radius_px + 1, side).transpose(2, 3)


def _transparency(peaks: Tensor) -> Tensor:
    """Each frame's `(T,)` flux scale from the `(T, P)` brightness of stars, median 1."""
    logs = peaks.log()
    scale = torch.zeros_like(logs[:, :1])
    # Repeated, because frames that do not overlap are tied only through those between.
    for _ in range(4):
        scale = (logs - (logs - scale).nanmean(0)).nanmedian(1, keepdim=True)[0].nan_to_num(0.0)
    return (scale - scale.median()).exp()[:, 0]


def match_frames(scene: Scene, stars_xy: Tensor) -> Matched:
    """Measure transparency, noise and mismatch on `(P, 2)` canvas stars and blank sky."""
    count, height, width = scene.images.shape[0], scene.images.shape[1], scene.images.shape[2]
    device = scene.images.device
    kernel_x, kernel_y = _kernels(scene)
    reach = max(1, round(0.6 * scene.fwhm_px / scene.step_px))
    stars = scene.images.new_full([count, 1, 3, 3], float("nan"))
    if stars_xy.shape[0] > 0:
        stars = _filtered(scene, stars_xy, int(reach), kernel_x, kernel_y)
        stars = stars[:, :, :: int(reach), :: int(reach)]
    transparency = _transparency(stars.sum([2, 3]))
    kernel_x = kernel_x / transparency[:, None]
    stars = stars / transparency[:, None, None, None]

    pixel_noise = scene.noise.flatten(1).median(1)[0]
    white = pixel_noise * kernel_x.norm(2, 1) * kernel_y.norm(2, 1) / scene.step_px
    sigma = white
    spots = [[0.5, 0.5], [0.25, 0.25], [0.75, 0.75], [0.75, 0.25], [0.25, 0.75]]
    pixels = torch.tensor(spots, device=device) * torch.tensor([width, height], device=device)
    owners = spread_indices(count, 5, device).repeat(5)[:5]
    patches_xy = apply_maps(scene.to_canvas[owners], pixels.double()[:, None])[:, 0]
    patches = _filtered(scene, patches_xy, 44, kernel_x, kernel_y)[:, :, ::2, ::2]
    frame = torch.arange(count, device=device)[:, None]
    local = (
        noise_at(scene.noise, frame, apply_maps(scene.to_frame, patches_xy)) / pixel_noise[:, None]
    )
    values = patches.flatten(1)
    # Resampled and interpolated frames have correlated noise, so it is measured after filtering.
    for _ in range(3):
        mix, pool = template_weights(scene.time, sigma)
        template, variance = static_sky(values, mix, pool, sigma)
        score = (values - template) / (variance + sigma[:, None] ** 2).sqrt()
        score = score.masked_fill(template > 6.0 * sigma[:, None], float("nan"))
        score = score.view(patches.shape) / local[:, :, None, None]
        sigma = sigma * robust_sigma(score.flatten(1)).nan_to_num(1.0).clamp(0.7, 3.0)

    mix, pool = template_weights(scene.time, sigma)
    template, variance = static_sky(stars.flatten(1), mix, pool, sigma)
    excess = (stars.flatten(1) - template).square() - variance - sigma[:, None] ** 2
    bright = template > 15.0 * (variance + sigma[:, None] ** 2).sqrt()
    relative = (excess / template.square()).masked_fill(~bright, float("nan"))
    mismatch = relative.nanquantile(0.8, 1).nan_to_num(0.01).clamp(0.04**2, 0.5**2).sqrt()
    return Matched(
        kernel_x,
        kernel_y,
        transparency,
        sigma / pixel_noise,
        (sigma / white).clamp_min(1.0),
        sigma,
        mismatch,
    )


def point_area_px2(psf: Tensor) -> Tensor:
    """`(T,)` counts in a point source whose filtered peak is 1."""
    return 4 * math.pi * (fwhm_of(psf) / 2.3548).square()


def typical_fwhm(psf: Tensor) -> float:
    """The sequence's seeing in pixels, never below what a pixel can resolve."""
    return max(float(fwhm_of(psf).median()), 1.5)
