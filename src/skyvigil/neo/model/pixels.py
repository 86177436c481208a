"""Sparse access to the pixels of large images."""

import torch
from torch import Tensor


def working_pixels(like: Tensor) -> int:
    """How many pixels to process at once: what a CPU's cache holds, or what fills a GPU."""
    return (1 << 19) if like.is_cpu else (1 << 25)


def pixels_above(values: Tensor, level: float) -> Tensor:
    """Flat indices where a contiguous tensor is above `level` or NaN, in order.

    Such pixels are rare, and testing the maxima of short runs first is five times as fast as
    `nonzero` on every pixel.
    """
    run = 32
    flat = values.view(-1)
    whole = flat.numel() // run * run
    runs = flat[:whole].view(-1, run)
    busy = (runs.amax(1) <= level).logical_not().nonzero()[:, 0]
    hits = (runs.index_select(0, busy) <= level).logical_not().nonzero()
    tail = (flat[whole:] <= level).logical_not().nonzero()[:, 0] + whole
    return torch.cat([busy[hits[:, 0]] * run + hits[:, 1], tail])


def stamps(images: Tensor, frame: Tensor, x: Tensor, y: Tensor, radius_px: int) -> Tensor:
    """Square cut-outs `(N, S, S)` of `(T, H, W)` around whole pixels; the edge's value repeats."""
    height, width = images.shape[1], images.shape[2]
    offsets = torch.arange(-radius_px, radius_px + 1, device=images.device)
    rows = (y[:, None] + offsets).clamp(0, height - 1) + frame[:, None] * height
    columns = (x[:, None] + offsets).clamp(0, width - 1)
    return images.take(rows[:, :, None] * width + columns[:, None, :])


def frame_stamps(image: Tensor, x: Tensor, y: Tensor, radius_px: int) -> Tensor:
    """`stamps` of one `(H, W)` image."""
    return stamps(image[None], torch.zeros_like(x), x, y, radius_px)


def rim(cutouts: Tensor) -> Tensor:
    """The outermost pixels of `(..., S, S)`, as `(..., 4 * S - 4)`."""
    return torch.cat(
        [cutouts[..., 0, :], cutouts[..., -1, :], cutouts[..., 1:-1, 0], cutouts[..., 1:-1, -1]], -1
    )


def robust_sigma(values: Tensor) -> Tensor:
    """The standard deviation along the last axis, from the median absolute deviation."""
    centre = values.nanmedian(-1, keepdim=True)[0]
    return 1.4826 * (values - centre).abs().nanmedian(-1)[0]


def spread_indices(count: int, most: int, device: torch.device) -> Tensor:
    """Up to `most` indices below `count`, evenly spaced from the first to the last."""
    return torch.linspace(0, count - 1, min(count, most), device=device).round().long()
