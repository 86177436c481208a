"""Maps of the sky's level and noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .filters import median_3x3
from .pixels import working_pixels


def _cells(values: Tensor, rows: int, columns: int) -> Tensor:
    """Cut `(H, W)` into `(H / rows, W / columns, rows * columns)`, padded with NaN."""
    padding = [0, -values.shape[1] % columns, 0, -values.shape[0] % rows]
    padded = F.pad(values, padding, value=float("nan"))
    return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)


def _extend(mesh: Tensor) -> Tensor:
    """Add a border of cells that continues the slope, which vignetting makes steep there."""
    for _ in range(2):
        step = min(1, mesh.shape[0] - 1)
        before, after = 2 * mesh[0] - mesh[step], 2 * mesh[-1] - mesh[-1 - step]
        mesh = torch.cat([before[None], mesh, after[None]]).t()
    return mesh


def _fill(mesh: Tensor) -> Tensor:
    """Give empty cells the mean of their neighbours, or far from any the median."""
    for _ in range(2):
        if not bool(mesh.isnan().any()):
            return mesh
        around = F.pad(mesh, [1, 1, 1, 1], value=float("nan")).unfold(0, 3, 1).unfold(1, 3, 1)
        mesh = torch.where(mesh.isnan(), around.flatten(2).nanmean(2), mesh)
    return torch.where(mesh.isnan(), mesh.nanmedian().nan_to_num(0.0), mesh)


def noise_map(frame: Tensor) -> Tensor:
    """The noise of one pixel in each 64 px cell of `(H, W)`.

    Differences along rows ignore gradients and nebulosity. Clipped means stand in for medians,
    which are zero in coarsely quantised frames.
    """
    step = 16 if frame.numel() > 4_000_000 else 8
    rows = frame[::step]
    steps = F.pad((rows[:, 2:] - rows[:, :-2]).abs_(), [1, 1], value=float("nan"))
    cells = _cells(steps, 64 // step, 64)
    count = (cells == cells).sum(2)
    cells = cells.nan_to_num_(0.0)
    mean = cells.sum(2) / count
    for _ in range(3):
        mean = torch.minimum(cells, 3.0 * mean[:, :, None]).sum(2) / count
    # For Gaussian noise the clipped mean of |a - b| is 1.12 sigma.
    sigma = _fill((mean / 1.12).masked_fill((count < 32) | (mean == 0), float("nan")))
    smooth = median_3x3(F.pad(sigma[None], [1, 1, 1, 1], mode="replicate"))[0]
    return smooth.clamp_min(1e-30)


def noise_at(noise: Tensor, frame: Tensor, xy: Tensor) -> Tensor:
    """Look up `(T, h, w)` noise maps at the pixels `(..., 2)` of the frames `(...)`."""
    cell = (xy / 64).long()
    return noise[
        frame, cell[..., 1].clamp(0, noise.shape[1] - 1), cell[..., 0].clamp(0, noise.shape[2] - 1)
    ]


def bin_4x4(frame: Tensor) -> Tensor:
    """Means of whole 4x4 blocks of `(H, W)`."""
    height, width = frame.shape[0] // 4, frame.shape[1] // 4
    rows = frame[: 4 * height, : 4 * width].view(height, 4, 4 * width)
    sums = (rows[:, 0] + rows[:, 1]).add_(rows[:, 2]).add_(rows[:, 3])
    return (sums.view(-1, 4) @ sums.new_full([4], 1 / 16)).view(height, width)


def sky_map(binned: Tensor) -> Tensor:
    """The sky's level in each 32 px cell, with a border of one cell, from the binned frame."""
    # Averaging pairs of rows first halves the cost of the medians.
    rows = binned.shape[0] // 2 * 2
    mesh = _fill(_cells((binned[:rows:2] + binned[1:rows:2]) / 2, 4, 8).nanmedian(2)[0])
    smooth = median_3x3(_extend(mesh)[None])[0]
    # Only cells that a bright source lifts are smoothed: a median would flatten real curvature.
    excess = mesh - smooth
    return _extend(torch.where(excess > 5.0 * excess.abs().mean(), smooth, mesh))


def subtract_sky(image: Tensor, sky: Tensor, cell_px: int) -> None:
    """Subtract from `(H, W)`, in place, the map interpolated between its cells' centres."""
    height, width = image.shape[0], image.shape[1]
    place = (torch.arange(max(height, width), device=image.device) + 0.5) / cell_px + 0.5
    left = place[:width].long().clamp_max(sky.shape[1] - 2)
    across = torch.lerp(
        sky.index_select(1, left), sky.index_select(1, left + 1), place[:width] - left
    )
    knots = torch.arange(sky.shape[0], device=image.device)
    step = max(1, working_pixels(image) // width)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        first, last = top // cell_px, bottom // cell_px + 3
        weights = (1 - (place[top:bottom, None] - knots[first:last]).abs()).clamp_min(0)
        image[top:bottom].addmm_(weights, across[first:last], alpha=-1)
