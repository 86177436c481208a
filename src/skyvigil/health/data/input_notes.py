"""Summary lines about missing readings and about values unseen in training."""

import torch
from torch import Tensor

from skyvigil.health.data.reading import Telemetry
from skyvigil.health.model.channels import Channels
from skyvigil.health.model.windows import compute_age, compute_order_and_age
from skyvigil.io.errors import format_name_list


def locate_unseen(channels: Channels, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(U,)` channels that hold a value unseen in training, and its `(N, U)` mask."""
    is_unseen = channels.find_unseen(values)
    has_unseen = is_unseen.any(0)
    return channels.get_enumerated()[has_unseen], is_unseen[:, has_unseen]


def describe_unseen(channels: Channels, telemetry: Telemetry, names: list[str]) -> list[str]:
    indices = locate_unseen(channels, telemetry.values)[0]
    is_constant = torch.isin(indices, channels.constant)
    return [
        f"{description}: {format_name_list([names[index] for index in selected.tolist()])}."
        for description, selected in [
            ("Constant in training, and now changed", indices[is_constant]),
            ("With a category that training never saw", indices[~is_constant]),
        ]
        if len(selected)
    ]


def _describe_row(telemetry: Telemetry, row: int) -> str:
    keys = telemetry.keys.row(row, named=True) if telemetry.keys.width else {"row": row + 1}
    return ", ".join(f"{name} {value}" for name, value in keys.items())


def describe_gaps(channels: Channels, telemetry: Telemetry, names: list[str]) -> list[str]:
    """Name the required channels that have missing readings, and the longest gap."""
    # A sum is finite only if all its terms are, and needs no mask of the table's size.
    has_gaps = ~telemetry.values.sum(0).isfinite()
    indices = channels.required[has_gaps[channels.required]]
    if not len(indices):
        return []
    order, age = compute_order_and_age(telemetry.values, telemetry.group, telemetry.time)
    held = channels.hold(telemetry.values[:, channels.held][order], age)
    is_missing = channels.find_missing(telemetry.values, order, held)[:, indices]
    if not (is_incomplete := is_missing.any(1)).any():
        return []
    starts_gap = (age == 0) | ~is_incomplete.roll(1)
    gap_length, last = ((compute_age(starts_gap) + 1) * is_incomplete).max(0)
    first_row, last_row = int(order[last - gap_length + 1]), int(order[last])
    gap_names = format_name_list([names[index] for index in indices[is_missing.any(0)].tolist()])
    note = (
        f"Readings of {gap_names} are missing in {int(is_incomplete.sum()):,} of {len(age):,} rows."
    )
    if gap_length > 1:
        note += (
            f" The longest gap has {int(gap_length):,} rows, from "
            f"{_describe_row(telemetry, first_row)} to {_describe_row(telemetry, last_row)}."
        )
    return [note]
