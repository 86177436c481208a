"""A spatial index: points sorted into square cells, one layer per frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    xy: Tensor  # (N, 2)
    order: Tensor  # (N,) the points, sorted by layer, row and column
    starts: Tensor  # where each cell begins in `order`
    origin: Tensor  # (2,)
    cell: float
    side: int


def build_grid(xy: Tensor, layer: Tensor, layers: int, reach: float) -> Grid:
    """Index `(N, 2)` points, N > 0, for queries of radius up to `reach`."""
    origin = xy.amin(0)
    extent = float((xy - origin).max())
    cell = max(2.0 * reach, extent / math.sqrt(16.0 * xy.shape[0] / layers + 1.0), 1e-9)
    side = int(extent / cell) + 2
    place = ((xy - origin) / cell).long()
    keys = (layer * side + place[:, 1]) * side + place[:, 0]
    starts = torch.bincount(keys + 1, minlength=layers * side * side + 1).cumsum(0)
    return Grid(xy, keys.argsort(stable=True), starts, origin, cell, side)


def within(grid: Grid, xy: Tensor, layer: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All (query, point, squared distance) with the point within the query's `(Q,)` radius."""
    side = grid.side
    centre = (xy - grid.origin) / grid.cell
    reach = (radius / grid.cell)[:, None]
    low = (centre - reach).clamp(0, side - 1).long()
    high = (centre + reach).clamp(0, side - 1).long()
    # A query spans at most two rows of cells, and each row's cells are adjacent in `order`.
    rows = (layer[:, None] * side + torch.stack([low[:, 1], high[:, 1]], 1)) * side
    first = grid.starts.take(rows + low[:, :1])
    counts = grid.starts.take(rows + high[:, :1] + 1) - first
    counts[:, 1] *= high[:, 1] > low[:, 1]
    counts = counts.view(-1)
    span = torch.repeat_interleave(counts)
    skip = first.view(-1) - counts.cumsum(0) + counts
    point = grid.order.take(torch.arange(span.shape[0], device=xy.device) + skip.take(span))
    query = span >> 1
    dx, dy = (grid.xy.index_select(0, point) - xy.index_select(0, query)).unbind(1)
    distance2 = dx * dx + dy * dy
    near = (distance2 <= radius.take(query).square()).nonzero()[:, 0]
    return query.take(near), point.take(near), distance2.take(near)


def nearest(grid: Grid, xy: Tensor, layer: Tensor, radius: Tensor) -> Tensor:
    """The nearest point within each query's radius, or -1: `(Q, 2)` to `(Q,)`."""
    query, point, distance2 = within(grid, xy, layer, radius)
    least = distance2.new_zeros([xy.shape[0]])
    least.scatter_reduce_(0, query, distance2, "amin", include_self=False)
    winner = torch.where(distance2 == least.take(query), point, -1)
    return torch.full_like(layer, -1).scatter_reduce_(0, query, winner, "amax")


def close_pairs(points: Tensor, queries: Tensor, radius: float) -> tuple[Tensor, Tensor, Tensor]:
    """`within` for one layer and one radius."""
    grid = build_grid(points, torch.zeros_like(points[:, 0], dtype=torch.long), 1, radius)
    layer = torch.zeros_like(queries[:, 0], dtype=torch.long)
    return within(grid, queries, layer, torch.full_like(queries[:, 0], radius))
