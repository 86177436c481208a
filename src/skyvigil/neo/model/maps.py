"""Polynomial maps between planes, such as from a frame's pixels to the common canvas.

A map is a float64 `(27, 2)` tensor: the origin, the scale, then the coefficient of `y^i x^j`
in row `2 + 5 i + j`, where x and y are offsets from the origin divided by the scale.
"""

import torch
from torch import Tensor


def _powers(values: Tensor) -> Tensor:
    squares = values * values
    return torch.stack(
        [torch.ones_like(values), values, squares, squares * values, squares * squares], -1
    )


def _terms(scaled: Tensor) -> Tensor:
    powers = _powers(scaled)
    return (powers[..., 1, :, None] * powers[..., 0, None, :]).flatten(-2)


def fit_maps(source: Tensor, target: Tensor) -> Tensor:
    """Least-squares maps `(..., 27, 2)` from `(..., N, 2)` points that fill a frame."""
    origin = source.mean(-2, keepdim=True)
    scale = (source - origin).abs().amax(-2, keepdim=True).clamp_min(1e-12)
    terms = _terms((source - origin) / scale)
    degree = torch.arange(5, device=source.device)
    wanted = ((degree[:, None] + degree).flatten() <= 4).double()
    terms = terms * wanted
    normal = terms.transpose(-1, -2) @ terms + torch.diag(1.0 - wanted + 1e-13)
    coefficients = torch.linalg.solve(normal, terms.transpose(-1, -2) @ target)
    return torch.cat([origin, scale, coefficients], -2)


def apply_maps(maps: Tensor, xy: Tensor) -> Tensor:
    """Map `(..., N, 2)` points by `(..., 27, 2)` maps."""
    return _terms((xy - maps[..., :1, :]) / maps[..., 1:2, :]) @ maps[..., 2:, :]


def linearise(maps: Tensor, xy: Tensor) -> tuple[Tensor, Tensor]:
    """Mapped `(..., N, 2)` points, and `(..., N, 2, 2)` Jacobians that multiply row vectors."""
    here = apply_maps(maps, xy)
    steps = torch.eye(2, dtype=xy.dtype, device=xy.device)
    moved = [apply_maps(maps, xy + steps[axis]) - here for axis in range(2)]
    return here, torch.stack(moved, -2)


def to_unit_square(xy: Tensor, height: int, width: int) -> Tensor:
    """Pixels as the coordinates that `warp` takes."""
    return xy * torch.tensor([2 / (width - 1), 2 / (height - 1)], device=xy.device) - 1


def warp_grid(maps: Tensor, x: Tensor, y: Tensor, height: int, width: int) -> Tensor:
    """The `(B, h, w, 2)` grid that samples frames at the canvas columns `x` and rows `y`."""
    across = _powers((x - maps[:, 0, :1]) / maps[:, 1, :1])
    down = _powers((y - maps[:, 0, 1:]) / maps[:, 1, 1:])
    scaled = to_unit_square(maps[:, 2:], height, width) + 1
    scaled[:, 0] -= 1
    rows = (across[:, None] @ scaled.view(-1, 5, 5, 2)).flatten(2)
    return (down.float() @ rows.float()).view(maps.shape[0], y.shape[0], x.shape[0], 2)


def frame_lattice(height: int, width: int, device: torch.device) -> Tensor:
    """The `(81, 2)` pixels of a 9x9 lattice from corner to corner, row by row."""
    steps = torch.linspace(0, 1, 9, dtype=torch.float64, device=device)
    return torch.cartesian_prod(steps * (height - 1), steps * (width - 1)).flip(1)


def inside(xy: Tensor, height: int, width: int) -> Tensor:
    """Whether each of `(..., 2)` pixels lies on a frame."""
    x, y = xy.unbind(-1)
    return (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
