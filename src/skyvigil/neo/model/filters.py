"""Median, blur and warp.

An accelerator runs kornia's. A CPU, and TorchScript (which cannot script kornia's), run the
equivalents here, which tests hold equal to kornia's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.jit.unused
def kornia_median(images: Tensor) -> Tensor:
    from kornia.filters import median_blur

    holes = F.max_pool2d(images.isnan().float(), 3, stride=1) > 0
    median = median_blur(images.nan_to_num(0.0)[:, None], (3, 3))[:, 0, 1:-1, 1:-1]
    return median.masked_fill(holes, float("nan"))


@torch.jit.unused
def kornia_blur(images: Tensor, kernel_x: Tensor, kernel_y: Tensor) -> Tensor:
    from kornia.filters import filter2d_separable

    # Fast convolution algorithms may spread NaN beyond the kernel, so holes are marked apart.
    holes = F.max_pool2d(images.isnan().float(), [kernel_y.shape[1], kernel_x.shape[1]], 1) > 0
    filled = images.nan_to_num(0.0)[:, None]
    blurred = filter2d_separable(filled, kernel_x, kernel_y, padding="valid")[:, 0]
    return blurred.masked_fill(holes, float("nan"))


@torch.jit.unused
def kornia_warp(images: Tensor, grid: Tensor) -> Tensor:
    from kornia.geometry.transform import remap

    x, y = grid.unbind(-1)
    return remap(
        images[:, None],
        x,
        y,
        padding_mode="border",
        align_corners=True,
        normalized_coordinates=True,
    )[:, 0]


def _is_for_kornia(images: Tensor) -> bool:
    # kornia refuses an empty batch, as of a frame with no spikes.
    return not (torch.jit.is_scripting() or images.is_cpu or images.numel() == 0)


def _middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))


def median_3x3(images: Tensor) -> Tensor:
    """Median of each 3x3 window: `(B, H, W)` to `(B, H - 2, W - 2)`. NaN spreads."""
    if _is_for_kornia(images):
        return kornia_median(images)
    a, b, c = images[:, :-2], images[:, 1:-1], images[:, 2:]
    low = torch.minimum(torch.minimum(a, b), c)
    high = torch.maximum(torch.maximum(a, b), c)
    mid = _middle(a, b, c)
    return _middle(
        torch.maximum(torch.maximum(low[..., :-2], low[..., 1:-1]), low[..., 2:]),
        _middle(mid[..., :-2], mid[..., 1:-1], mid[..., 2:]),
        torch.minimum(torch.minimum(high[..., :-2], high[..., 1:-1]), high[..., 2:]),
    )


def _correlate(images: Tensor, kernel: Tensor, dim: int) -> Tensor:
    taps = kernel.t()[:, :, None, None].unbind(0)
    length = images.shape[dim] - len(taps) + 1
    total = images.narrow(dim, 0, length) * taps[0]
    for offset in range(1, len(taps)):
        total.addcmul_(images.narrow(dim, offset, length), taps[offset])
    return total


def blur(images: Tensor, kernel_x: Tensor, kernel_y: Tensor) -> Tensor:
    """Filter `(B, H, W)` by separable `(B, K)` kernels, to `(B, H - K + 1, W - K + 1)`."""
    if _is_for_kornia(images):
        return kornia_blur(images, kernel_x, kernel_y)
    return _correlate(_correlate(images, kernel_y, 1), kernel_x, 2)


def warp(images: Tensor, grid: Tensor) -> Tensor:
    """Sample `(B, H, W)` bilinearly at `(B, h, w, 2)`, where -1 and 1 are the edge pixels.

    Beyond the edge the edge's value repeats; cleaned frames have NaN there.
    """
    if _is_for_kornia(images):
        return kornia_warp(images, grid)
    return F.grid_sample(images[:, None], grid, padding_mode="border", align_corners=True)[:, 0]


def gaussian_kernel(sigma_px: Tensor, radius_px: int) -> Tensor:
    """Unit-sum Gaussians: `(B,)` to `(B, 2 * radius_px + 1)`."""
    offsets = torch.arange(-radius_px, radius_px + 1, device=sigma_px.device)
    return torch.softmax(-0.5 * (offsets / sigma_px[:, None]) ** 2, dim=1)
