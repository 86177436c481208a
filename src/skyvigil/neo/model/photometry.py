"""Measuring a mover in every frame, against only those frames in which it is elsewhere."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .background import noise_at
from .filters import warp
from .maps import apply_maps, linearise
from .pixels import rim, robust_sigma, spread_indices, stamps
from .scene import Matched, Scene, sample, square_offsets


class Cutouts(NamedTuple):
    """Frame pixels around K tracks, with the static sky and the local background removed."""

    pixels: Tensor  # (K, T, S * S) counts; 0 where masked
    valid: Tensor  # (K, T, S * S) 1 where not masked
    static: Tensor  # (K, T, S * S) what was subtracted
    centre: Tensor  # (K, T, 2) the whole pixel in the middle
    offset: Tensor  # (K, T, 2) the predicted place, from `centre`
    trail: Tensor  # (K, T, 2) predicted motion during the exposure, in frame pixels
    sigma: Tensor  # (K, T) noise of one pixel


class Measures(NamedTuple):
    """All `(K, T)` unless stated. Fluxes are in counts."""

    xy: Tensor  # (K, T, 2) float64 centroid in the frame's own pixels
    error_px: Tensor
    flux: Tensor  # at the centroid
    forced_flux: Tensor  # at the predicted place; NaN where the frame does not show it
    flux_error: Tensor
    static_flux: Tensor  # of the stars under the predicted place
    peak: Tensor  # brightest pixel
    shape: Tensor  # (K,) 0 point, 1 trail, 2 fuzzy
    sharpness: Tensor  # (K,) core over wings, relative to the shape's own; a spike gives over 2
    clutter: Tensor  # (K,) the strongest signal just beside the stacked source, over its own


def _static(
    scene: Scene, matched: Matched, path: Tensor, xy: Tensor, radius: int, clear_px: Tensor
) -> Tensor:
    """`(K, T, S, S)` median of the other frames around `(K, T, 2)` canvas points, in unit flux.

    Frames in which the mover is within `(K,)` `clear_px` are left out, and so are its
    pixels in the rest. With nothing left it is 0.
    """
    tracks, frames = path.shape[0], path.shape[1]
    good = (matched.sigma <= 3.0 * matched.sigma.median()).nonzero()[:, 0]
    witnesses: list[int] = good[spread_indices(good.shape[0], 9, path.device)].tolist()
    offsets = square_offsets(radius, path.device)
    turn = linearise(scene.to_canvas, scene.to_canvas[:, :1])[1][:, 0].float()
    offsets = (offsets @ turn).repeat(tracks, 1, 1)
    layers = []
    for t in witnesses:
        maps = scene.to_frame[t : t + 1], scene.to_canvas[t : t + 1]
        layer = sample(scene.images[t : t + 1], maps[0], maps[1], xy.reshape(-1, 2), offsets)
        layer = layer.view(tracks, frames, -1) / matched.transparency[t]
        apart = (xy - path[:, t : t + 1]).float()
        near = (path - path[:, t : t + 1]).norm(2, 2, keepdim=True) < clear_px[:, None, None]
        dx, dy = (offsets.view(tracks, frames, -1, 2) + apart[:, :, None]).unbind(3)
        covered = dx * dx + dy * dy < (0.8 * clear_px[:, None, None]).square().float()
        layers.append(layer.masked_fill_(near | covered, float("nan")))
    return torch.stack(layers, 3).nanmedian(3)[0].nan_to_num(0.0)


def cut_out(scene: Scene, matched: Matched, path: Tensor, velocity: Tensor, radius: int) -> Cutouts:
    """Cut around `(K, T, 2)` canvas paths with `(K, 2)` velocities."""
    tracks, frames, side = path.shape[0], path.shape[1], 2 * radius + 1
    place, jacobian = linearise(scene.to_frame, path.transpose(0, 1))
    stray = (apply_maps(scene.to_canvas, place).transpose(0, 1) - path).norm(
        2, 2, keepdim=True
    ) > 50
    place, jacobian = place.transpose(0, 1).masked_fill(stray, -1e3), jacobian.transpose(0, 1)
    trail = (velocity[:, None, None] @ jacobian)[:, :, 0] * scene.exposure[:, None]
    centre = place.round()
    frame = torch.arange(frames, device=path.device).expand(tracks, -1)
    x, y = centre.long().reshape(-1, 2).unbind(1)
    pixels = stamps(scene.images, frame.reshape(-1), x, y, radius).view(tracks, frames, side * side)
    xy = apply_maps(scene.to_canvas, centre.transpose(0, 1)).transpose(0, 1)
    clear_px = 2.2 * scene.fwhm_px + trail.norm(2, 2).amax(1)
    static = _static(scene, matched, path, xy, radius, clear_px) * matched.transparency[:, None]
    # Blank sky is best left alone: subtracting it would only add the template's noise.
    sigma = noise_at(scene.noise, frame, place) * matched.correlation
    window = max(2, int(scene.fwhm_px))
    smooth = torch.nn.functional.avg_pool2d(static.view(tracks, frames, side, side), window, 1)
    relief = smooth.flatten(2).amax(2) - smooth.flatten(2).median(2)[0]
    usual = (sigma / matched.transparency).median(1, keepdim=True)[0] * matched.transparency
    static = static * (relief * window > 3.2 * usual)[:, :, None]
    pixels = pixels - static
    edge = rim(pixels.view(tracks, frames, side, side))
    sigma = torch.fmax(sigma, 0.7 * robust_sigma(edge))
    # A clipped mean: warm pixels skew the noise, and under a median all flux would read high.
    middle, limit = edge.nanmedian(2, keepdim=True)[0], 3.5 * sigma[:, :, None]
    pixels = pixels - edge.clamp(middle - limit, middle + limit).nanmean(2, keepdim=True)
    static = static - rim(static.view(tracks, frames, side, side)).median(2, keepdim=True)[0]
    valid = (pixels == pixels).float()
    offset = (place - centre).float()
    return Cutouts(pixels.nan_to_num(0.0), valid, static, centre, offset, trail.float(), sigma)


def _profile(offsets: Tensor, centre: Tensor, covariance: Tensor) -> Tensor:
    """Unit-flux Gaussians `(K, T, S * S)` at `(K, T, 2)` with `(K, T, 2, 2)` covariances."""
    xx, yy, xy = covariance[..., 0, :1], covariance[..., 1, 1:], covariance[..., 0, 1:]
    determinant = xx * yy - xy * xy
    dx, dy = offsets[:, 0] - centre[..., :1], offsets[:, 1] - centre[..., 1:]
    exponent = (dx * (yy * dx - 2 * xy * dy) + xx * dy * dy) * (-0.5 / determinant)
    return exponent.clamp_min_(-30.0).exp_() / (2 * math.pi * determinant.sqrt())


def _amplitude(cutouts: Cutouts, profile: Tensor) -> tuple[Tensor, Tensor]:
    """Least-squares `(K, T)` flux of a profile and its error; NaN if mostly masked."""
    power = profile.square()
    seen = (power * cutouts.valid).sum(2)
    seen = seen.masked_fill(seen < 0.6 * power.sum(2), float("nan"))
    return (cutouts.pixels * profile).sum(2) / seen, cutouts.sigma / seen.sqrt()


def _centroid(
    cutouts: Cutouts, offsets: Tensor, start: Tensor, covariance: Tensor, fwhm_px: float, steps: int
) -> tuple[Tensor, Tensor]:
    """The `(K, T, 2)` Gaussian-weighted centroid, and the profile there."""
    centre = start
    for _ in range(steps):
        weighted = cutouts.pixels * _profile(offsets, centre, covariance)
        step = weighted @ offsets / weighted.sum(2, keepdim=True) - centre
        centre = centre + (1.7 * step.nan_to_num(0.0)).clamp(-0.5 * fwhm_px, 0.5 * fwhm_px)
    return centre, _profile(offsets, centre, covariance)


def _stack(flux: Tensor, error: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The `(K,)` weighted mean flux, and its significance."""
    total = (flux * weight).nansum(1)
    return total / (weight * (flux == flux)).sum(1), total / (error * weight).square().nansum(
        1
    ).sqrt()


def _clutter(
    scene: Scene,
    matched: Matched,
    cutouts: Cutouts,
    anchor: Tensor,
    covariance: Tensor,
    error: Tensor,
    member: Tensor,
) -> Tensor:
    """`Measures.clutter`: a ghost's edge goes on, and a bad subtraction has dark lobes."""
    tracks, side = member.shape[0], int(math.sqrt(cutouts.pixels.shape[2]))
    offsets = square_offsets(side // 2, member.device)
    turn = linearise(scene.to_frame, scene.to_frame[:, :1])[1][:, 0].float()
    grid = (offsets @ turn + anchor[:, :, None]) / (side // 2)
    aligned = warp(cutouts.pixels.view(-1, side, side), grid.view(-1, side, side, 2))
    aligned = aligned.view(tracks, -1, side * side) / matched.transparency[:, None]
    stack = aligned.masked_fill_(~member[:, :, None], float("nan")).nanmedian(1)[0].nan_to_num(0.0)
    stack = stack - rim(stack.view(-1, side, side)).median(1, keepdim=True)[0]
    back = torch.linalg.inv(turn)
    shape = (back.transpose(1, 2) @ covariance @ back).median(1)[0]
    spread, axes = torch.linalg.eigh(shape)
    angle = torch.arange(13, device=member.device) * (math.pi / 6)
    ring = torch.stack([angle.cos(), angle.sin()], 1) * 3.4
    ring[0] = 0.0
    places = (ring * spread.abs().sqrt()[:, None]) @ axes.transpose(1, 2)
    profiles = _profile(offsets, places, shape[:, None])
    flux = (profiles @ stack[:, :, None])[..., 0] / profiles.square().sum(2).clamp_min(1e-12)
    noise = (error / matched.transparency).masked_fill(~member, float("nan")).nanmedian(1)[0]
    return (flux[:, 1:].abs().amax(1) - 2.0 * noise / member.sum(1).sqrt()) / flux[:, 0].clamp_min(
        1e-30
    )


def measure(scene: Scene, matched: Matched, cutouts: Cutouts, member: Tensor) -> Measures:
    """Centroid and flux in every frame, with the shape that best fits the `(K, T)` members."""
    offsets = square_offsets(int(math.sqrt(cutouts.pixels.shape[2])) // 2, member.device)
    point = scene.psf.expand(member.shape[0], -1, -1, -1)
    smear = cutouts.trail[..., :, None] * cutouts.trail[..., None, :] / 10
    round_psf = (
        torch.eye(2, device=member.device) * scene.psf.diagonal(0, 1, 2).mean(1)[:, None, None]
    )
    # When the telescope follows the mover, the stars are trailed and the mover is not.
    minor, major = torch.linalg.eigvalsh(scene.psf)[:, :, None, None].unbind(1)
    untrailed = torch.where(major > 1.3 * minor, minor * torch.eye(2, device=member.device), point)
    shapes = torch.stack([point, point + smear, point + smear + 2.5 * round_psf, untrailed])
    weight = member * (matched.transparency / cutouts.sigma.square())
    # The linked path of a slow mover is bent by its own template, so where the centroid is
    # beyond doubt the shape is judged there.
    centre, profile = _centroid(
        cutouts, offsets, cutouts.offset, shapes[1] + 0.5 * round_psf, scene.fwhm_px, 3
    )
    flux, error = _amplitude(cutouts, profile)
    sure = (flux > 8.0 * error) & ((centre - cutouts.offset).norm(2, 2) < 1.2 * scene.fwhm_px)
    anchor = torch.where(sure[:, :, None], centre, cutouts.offset)
    significance = []
    for covariance in shapes.unbind(0):
        flux, error = _amplitude(cutouts, _profile(offsets, anchor, covariance))
        significance.append(_stack(flux, error, weight)[1].nan_to_num(0.0))
    handicap = torch.tensor([1.0, 0.98, 0.93, 0.98], device=member.device)
    shape = (torch.stack(significance, 1) * handicap).argmax(1)
    covariance = shapes[shape, torch.arange(member.shape[0], device=member.device)]

    profile = _profile(offsets, anchor, covariance)
    forced, error = _amplitude(cutouts, profile)
    under = (cutouts.static * profile).sum(2).abs() / profile.square().sum(2)
    clutter = _clutter(scene, matched, cutouts, anchor, covariance, error, member)

    centre, profile = _centroid(cutouts, offsets, anchor, covariance, scene.fwhm_px, 4)
    flux = _amplitude(cutouts, profile)[0]
    core = profile > 0.3 * profile.amax(2, keepdim=True)
    peak = (cutouts.pixels * core).amax(2)
    # How far the brightest pixel stands above the fitted profile, beyond what noise gives.
    luck = (2.0 * core.sum(2).log()).sqrt() - 0.4
    excess = (peak - luck * cutouts.sigma) / (flux * profile.amax(2) * scene.peakiness)
    sharpness = excess.masked_fill(~member, float("nan")).nanmedian(1)[0]
    # Noise hides the peak of a faint spike, but a narrower filter still finds it more significant.
    narrow, narrow_error = _amplitude(cutouts, _profile(offsets, centre, 0.35 * covariance))
    usual, sharper = _stack(flux, error, weight)[1], _stack(narrow, narrow_error, weight)[1]
    sharpness = sharpness.masked_fill((sharper > usual + 0.2) & (usual < 30), 2.0)
    size = covariance.diagonal(0, 2, 3).mean(2)
    noise2 = (error.square() + (under * matched.mismatch).square()) / flux.square()
    error_px = (size * (2.6 * noise2 + 0.06**2)).sqrt()
    xy = cutouts.centre + centre
    return Measures(xy, error_px, flux, forced, error, under, peak, shape % 3, sharpness, clutter)
