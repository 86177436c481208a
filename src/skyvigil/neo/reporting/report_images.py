"""The report's images, drawn from the raw frames so that they check the detector."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from skyvigil.neo.model.background import bin_4x4, sky_map, subtract_sky
from skyvigil.neo.model.filters import warp
from skyvigil.neo.model.maps import apply_maps, frame_lattice, inside, linearise, warp_grid
from skyvigil.neo.model.pixels import robust_sigma, spread_indices
from skyvigil.neo.model.scene import square_offsets
from skyvigil.neo.reporting.results import Result
from skyvigil.reports.pages import encode_image_uri

FIELD_SIDE_PX = 1024
BLINK_FRAMES = 12


@dataclass(frozen=True)
class FieldView:
    uri: str
    width: int
    height: int
    corner: Tensor  # (2,) the canvas point of the bottom left pixel
    step: int  # canvas pixels per image pixel

    def convert_to_image_xy(self, xy: Tensor) -> list[list[float]]:
        """Convert `(N, 2)` canvas points `xy` to image coordinates, whose y increases downward."""
        x, y = ((xy - self.corner) / self.step + 0.5).unbind(1)
        return torch.stack([x, self.height - y], 1).round(decimals=1).tolist()


def _render_greyscale(sigmas: Tensor, white_sigma: float) -> Image.Image:
    """Render `(H, W)` `sigmas` (in units of the noise) with y upward, as in DS9."""
    low, high = math.asinh(-2 / 3), math.asinh(white_sigma / 3)
    levels = (torch.from_numpy(np.arcsinh(sigmas.numpy() / 3)) - low) / (high - low)
    return Image.fromarray((levels.nan_to_num(0.0).clamp(0, 1) * 255).byte().flip(0).numpy())


def _standardise_images(images: Tensor) -> Tensor:
    """Subtract the median from each of the `(B, P)` `images`, and divide by its noise."""
    sample = images[:, :: max(1, images.shape[1] // 500) | 1]
    sigma = robust_sigma(sample)[:, None]
    return (images - sample.nanmedian(1, keepdim=True)[0]) / torch.where(sigma > 0, sigma, 1.0)


def render_field_view(result: Result) -> FieldView:
    """Render the mean of up to four evenly spaced frames, in canvas coordinates."""
    findings, pixels = result.findings, result.sequence.pixels
    used_indices = findings.used.nonzero()[:, 0]
    height, width = pixels.shape[1:]
    outline = apply_maps(
        findings.to_canvas[used_indices], frame_lattice(height, width, pixels.device)
    ).flatten(0, 1)
    corner, extent = outline.amin(0), outline.amax(0) - outline.amin(0)
    step = max(1, round(float(extent.max()) / FIELD_SIDE_PX))
    x, y = (corner[axis] + step * torch.arange(int(extent[axis] / step) + 1) for axis in (0, 1))
    clear_indices = used_indices[findings.transparency[used_indices] > 0.5]
    layers = []
    for t in clear_indices[spread_indices(len(clear_indices), 4, pixels.device)].tolist():
        binned = (
            bin_4x4(pixels[t])
            if step == 4
            else F.avg_pool2d(pixels[t, None], min(step, height // 8, width // 8))[0]
        )
        subtract_sky(binned, sky_map(bin_4x4(binned)), 32)
        grid = warp_grid(findings.to_frame[t, None], x, y, height, width)
        layer = warp(F.pad(binned[None, 1:-1, 1:-1], [1, 1, 1, 1], value=math.nan), grid)
        layers.append(_standardise_images(layer.flatten(1)).view(len(y), len(x)))
    image = _render_greyscale(torch.stack(layers).nanmean(0), 40.0)
    return FieldView(encode_image_uri(image, "jpeg", quality=80), len(x), len(y), corner, step)


def _extract_cutouts(result: Result, frames: Tensor, centres: Tensor, radius: int) -> Tensor:
    """Return `(F, S, S)` standardised nearest-pixel cutouts at `(F, 2)` canvas `centres`."""
    pixels, side = result.sequence.pixels, 2 * radius + 1
    height, width = pixels.shape[1:]
    frame_xy, jacobian = linearise(result.findings.to_frame[frames], centres[:, None])
    xy = (frame_xy.float() + square_offsets(radius, pixels.device) @ jacobian[:, 0].float()).round()
    is_inside = inside(xy, height, width)
    x, y = xy.long().unbind(2)
    cutouts = pixels.take(((frames[:, None] * height + y) * width + x) * is_inside)
    return _standardise_images(cutouts.masked_fill_(~is_inside, math.nan)).view(-1, side, side)


def render_tracklet_views(result: Result, tracklet_index: int) -> dict[str, object]:
    """Render the blink strip and the stack of the tracklet at zero-based `tracklet_index`."""
    findings = result.findings
    detection_mask = findings.tracklet == tracklet_index
    frames = findings.frame[detection_mask]
    path = findings.path[tracklet_index, frames]
    radius = max(16, round(5 * float(findings.fwhm_px[frames].median())))
    layers = _extract_cutouts(result, frames, path, radius)
    # Clip star trails, which would dominate an object that is detected only in the stack.
    clip_sigma = 3.5 if findings.shape[tracklet_index] == 3 else math.inf
    stack = layers.masked_fill(layers > clip_sigma + 4, math.nan).clamp_max(clip_sigma).nanmean(
        0
    ) * math.sqrt(len(frames))
    blink_indices = spread_indices(len(frames), BLINK_FRAMES, frames.device)
    half_arc = float((path - (path[0] + path[-1]) / 2).abs().max())
    # Keep the cutouts fixed on the stars, unless the object would leave them.
    follows_object = half_arc > 3 * radius
    centres = (
        path[blink_indices]
        if follows_object
        else ((path[0] + path[-1]) / 2).expand(len(blink_indices), 2)
    )
    window = radius if follows_object else max(radius, round(half_arc + radius / 2))
    cutouts = _extract_cutouts(result, frames[blink_indices], centres, window)
    marks = (path[blink_indices] - centres) / (2 * window + 1)
    peak_sigma = stack[radius - 1 : radius + 2, radius - 1 : radius + 2].nan_to_num(0.0).max()
    white_sigma = max(8.0, float(peak_sigma) / math.sqrt(len(frames)))
    residuals = findings.residual_px[detection_mask].numpy() * result.sequence.binning
    mjd = result.detections["mjd"][detection_mask.numpy()]
    limit_px = max(0.5, math.ceil(2 * float(np.abs(residuals).max())) / 2)
    return {
        "strip": encode_image_uri(
            _render_greyscale(torch.cat(cutouts.unbind(0), 1), white_sigma), compress_level=1
        ),
        "marks": [
            (round(k + 0.5 + x, 3), round(0.5 - y, 3)) for k, (x, y) in enumerate(marks.tolist())
        ],
        "mark_radius": round(min(0.2, 0.4 * radius / (2 * window + 1)), 3),
        "follows": follows_object,
        "window_px": (2 * window + 1) * result.sequence.binning,
        "stack": encode_image_uri(
            _render_greyscale(stack, max(6.0, float(peak_sigma))), compress_level=1
        ),
        "residuals": np.column_stack([(mjd - mjd[0]) / np.ptp(mjd), residuals / limit_px])
        .round(3)
        .tolist(),
        "residual_limit_px": limit_px,
        "minutes": float(np.ptp(mjd)) * 1440,
    }
