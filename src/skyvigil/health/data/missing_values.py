"""Which values of which telemetry channels are fill values, in training and in prediction."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from skyvigil.health.model.fill_mask import FillMask
from skyvigil.io.errors import format_name_list
from skyvigil.io.tables import fill_values

_HUGE = fill_values.HUGE_MAGNITUDE


class Profile(TypedDict):
    """A numeric channel in training."""

    low: float
    high: float
    continuous: bool
    fill_values: list[float]


def _clamp_magnitude(value: float) -> float:
    return min(max(value, -_HUGE), _HUGE)


def build_fill_mask(profiles: list[Profile | None], missing: list[float] | None) -> FillMask:
    """Build the mask for channels with the given training `profiles`; None marks a category.

    With `missing`, exactly those values are fill values. Otherwise they are those that training
    found in the channel, and the conventional ones that lie far outside its training range.
    """
    indices = [index for index, profile in enumerate(profiles) if profile is not None]
    limits, training_fill_values = np.zeros((3, len(indices))), []
    for position, profile in enumerate(filter(None, profiles)):
        limits[:, position] = profile["low"], profile["high"], profile["continuous"]
        if missing is None:
            training_fill_values += [
                (position, _clamp_magnitude(value)) for value in profile["fill_values"]
            ]
    conventional = [*fill_values.SENTINELS, *fill_values.WEAK_SENTINELS, -_HUGE, _HUGE]
    common_values = (
        conventional if missing is None else [_clamp_magnitude(value) for value in missing]
    )
    candidates = np.unique([*common_values, *(value for _, value in training_fill_values), _HUGE])
    is_fill = np.zeros((len(profiles), len(candidates)), bool)
    for value in {*common_values, *(value for _, value in training_fill_values)}:
        # Candidates within rounding error of each other must agree.
        is_close = abs(candidates - value) <= 2 * fill_values.RELATIVE_TOLERANCE * abs(value)
        is_match = np.full(len(indices), missing is not None)
        if missing is None:
            is_match = fill_values.match_sentinel(value, *limits)
            is_match[[position for position, other in training_fill_values if other == value]] = (
                True
            )
        is_fill[np.ix_(indices, is_close)] |= is_match[:, None]
    # Cells between the fill values on either side of a channel's readings need no lookup.
    middle = np.zeros((len(profiles), 1))
    middle[indices, 0] = limits[0] / 2 + limits[1] / 2
    tolerance = 2 * fill_values.RELATIVE_TOLERANCE * abs(candidates)
    lower = np.where(is_fill & (candidates <= middle), candidates + tolerance, -np.inf).max(1)
    upper = np.where(is_fill & (candidates > middle), candidates - tolerance, np.inf).min(1)
    return FillMask(
        candidates=torch.from_numpy(candidates),
        is_fill=torch.from_numpy(is_fill),
        reading_range=torch.from_numpy(np.stack([lower, upper])),
        max_magnitude=_HUGE,
        relative_tolerance=fill_values.RELATIVE_TOLERANCE,
    )


def profile_channel(
    values: NDArray[np.float64], missing: list[float] | None
) -> tuple[Profile | None, NDArray[np.bool_]]:
    """Return a training channel's profile, or None if it has no readings, and its mask of those."""
    is_reading = np.isfinite(values)
    detected_values = fill_values.find_fill_values(values) if missing is None else []
    for value in detected_values:
        is_reading &= values != value
    for value in missing or ():
        error = abs(values.clip(-_HUGE, _HUGE) - _clamp_magnitude(value))
        is_reading &= error > fill_values.RELATIVE_TOLERANCE * abs(_clamp_magnitude(value))
    if not len(readings := values[is_reading]):
        return None, is_reading
    profile: Profile = {
        "low": float(readings.min()),
        "high": float(readings.max()),
        "continuous": fill_values.is_continuous(readings),
        "fill_values": detected_values,
    }
    return profile, is_reading


def _describe_fill_values(channels_by_value: Mapping[float, Iterable[str]], count: int) -> str:
    entries = [
        f"{value:.10g} in {format_name_list(list(names), 4)}"
        for value, names in channels_by_value.items()
    ]
    return (
        f"Fill values read as missing ({count:,}): {'; '.join(entries[:6])}"
        f"{'; and others' * (len(entries) > 6)}. To keep them as readings, set missing=[]."
    )


def remove_fill_categories(
    categories: dict[str, pl.Series], missing: list[float] | None
) -> list[str]:
    """Set the fill values in columns of normalized categories to null, and return notes on them."""
    channels_by_value: dict[float, list[str]] = {}
    count = 0
    for name, keys in categories.items():
        distinct = keys.unique().sort()
        numbers = distinct.cast(pl.Float64, strict=False)
        for key in distinct.filter(numbers.is_not_null()):
            if fill_values.is_fill_text(key) if missing is None else float(key) in missing:
                is_fill = keys.eq_missing(key)
                categories[name] = categories[name].set(is_fill, None)
                channels_by_value.setdefault(float(key), []).append(name)
                count += int(is_fill.sum())
    return [_describe_fill_values(channels_by_value, count)] if count else []


def remove_fill_values(values: torch.Tensor, names: list[str], mask: FillMask) -> list[str]:
    """Set the fill values of `(N, C)` `values` to NaN in place, and return notes that name them."""
    rows, channels = mask.locate(values)
    if not len(rows):
        return []
    distinct_values, value_indices = values[rows, channels].unique(return_inverse=True)
    channels_by_value: dict[float, list[str]] = {}
    for pair in (value_indices * len(names) + channels).unique()[: 10 * len(names)].tolist():
        value = float(distinct_values[pair // len(names)])
        channels_by_value.setdefault(value, []).append(names[pair % len(names)])
    values[rows, channels] = torch.nan
    return [_describe_fill_values(channels_by_value, len(rows))]
