"""Causal windows over rows in time order. None reaches across a group or a long gap."""

import torch
from torch import Tensor


def compute_order_and_age(
    values: Tensor, group: Tensor | None, time: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the order that sorts `(N, C)` rows by group and time, and each sorted row's age.

    A row's age is the number of rows before it in its group.
    """
    order = torch.arange(values.shape[0], device=values.device)
    starts = order == 0
    if time is not None:
        order = time.argsort(stable=True)
    if group is not None:
        order = order[group[order].argsort(stable=True)]
        starts[1:] = group[order].diff() != 0
    return order, compute_age(starts)


def compute_age(starts: Tensor) -> Tensor:
    """Return each row's distance from the last row at which `starts` is true."""
    row = torch.arange(starts.shape[0], device=starts.device)
    return row - (row * starts).cummax(0)[0]


def compute_remaining_time(group: Tensor, time: Tensor) -> Tensor:
    """Return the time from each row to the last row of its group."""
    ends = time.new_zeros(int(group.max()) + 1)
    return ends.scatter_reduce(0, group, time, "amax", include_self=False)[group] - time


def break_at_gaps(age: Tensor, time: Tensor) -> Tensor:
    """Return ages that restart after a step over 64 times the longest of the 8 steps before it."""
    step = torch.diff(time, prepend=time[:1]) * (age > 0)
    max_recent_step = torch.zeros_like(step)
    for lag in range(1, 9):
        max_recent_step = torch.maximum(max_recent_step, step.roll(lag) * (age > lag))
    return compute_age((age == 0) | ((max_recent_step > 0) & (step > 64 * max_recent_step)))


def break_after_outages(age: Tensor, missing_fraction: Tensor) -> Tensor:
    """Return ages that start again after four or more rows that lack most of their readings.

    Such rows are a gap in time, and their imputed values must stay out of later windows.
    """
    is_outage = missing_fraction > 0.5
    outage_length = compute_age(~is_outage) * is_outage
    return compute_age((age == 0) | (~is_outage & (outage_length.roll(1) >= 4)))


def compute_window_sums(x: Tensor, age: Tensor, widths: list[int]) -> list[Tensor]:
    """Return `(N, D)` trailing window sums for ascending `widths`, which are powers of two.

    Unlike a cumulative sum, doubling makes each row's result independent of where its batch starts.
    """
    sums: list[Tensor] = []
    current_width = 1
    for width in widths:
        while current_width < width:
            if current_width < x.shape[0]:
                doubled = x.clone()
                doubled[current_width:].addcmul_(
                    x[:-current_width], (age[current_width:, None] >= current_width).to(x.dtype)
                )
                x = doubled
            current_width *= 2
        sums.append(x)
    return sums


def compute_differences(x: Tensor, age: Tensor) -> Tensor:
    """Return the `(N, D)` differences from the previous row; zero where `age` is 0."""
    return (x - x.roll(1, 0)).mul_((age > 0)[:, None].to(x.dtype))


def count_window_rows(age: Tensor, width: int) -> Tensor:
    """Return the `(N, 1)` number of rows in each row's window."""
    return (age[:, None] + 1).clamp_max(width).float()


def split_row_blocks(
    row_count: int, column_count: int, lookback: int, like: Tensor
) -> list[tuple[int, int, int]]:
    """Return `(lookback start, start, end)` indices of row blocks sized for a CPU cache or GPU."""
    block_size = max(
        16 * lookback, 256, (1 << 17 if like.is_cpu else 1 << 26) // max(1, column_count)
    )
    return [
        (max(0, start - lookback), start, min(row_count, start + block_size))
        for start in range(0, row_count, block_size)
    ]
