"""The output of every log reader: streams of samples, each with its own timestamps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

_STICKS = {"ROLL": "aileron", "PITCH": "elevator", "THROTTLE": "throttle", "YAW": "rudder"}


@dataclass
class Stream:
    names: tuple[str, ...]
    time_s: Array  # (N,)
    values: Array  # (N, len(names))
    file_position: Array  # (N,) increases through the file, and so separates boots

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, ArrayLike],
        time_s: ArrayLike,
        file_position: ArrayLike,
        scale: float = 1,
    ) -> "Stream":
        with np.errstate(invalid="ignore"):
            values = np.stack([np.asarray(c) for c in columns.values()], 1, dtype=float)
            values *= scale
        return cls(
            tuple(columns), np.asarray(time_s, float), values, np.asarray(file_position, float)
        )

    def select_rows(self, selection: NDArray[np.bool_] | slice) -> "Stream":
        """Return the samples in `selection`, which may share memory with this stream."""
        arrays = self.time_s, self.values, self.file_position
        if isinstance(selection, slice):
            return Stream(self.names, *(array[selection] for array in arrays))
        if selection.all():
            return Stream(self.names, *arrays)
        indices = np.flatnonzero(selection)
        return Stream(self.names, *(array.take(indices, 0) for array in arrays))


@dataclass
class Log:
    """Where several streams have a variable, the first that covers the flight is used."""

    streams: list[Stream]
    controls: list[Stream] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # whole sentences for the summary
    # Flags of a VTOL's samples that are not wing-borne. Any one of them marks hover.
    hover: list[Stream] = field(default_factory=list)


def number_duplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with a numeric suffix on duplicates: aileron, aileron_2."""
    name_list = list(names)
    counts = (name_list[: index + 1].count(name) for index, name in enumerate(name_list))
    return [name if n == 1 else f"{name}_{n}" for name, n in zip(name_list, counts, strict=True)]


def get_stick_channels(parameters: Mapping[str, float], prefix: str) -> dict[str, int]:
    """Return each stick's radio channel number."""
    return {
        name: int(parameters.get(prefix + axis, 0) or default)
        for default, (axis, name) in enumerate(_STICKS.items(), 1)
    }


def hold_between_events(
    event_offsets: ArrayLike, event_values: ArrayLike, samples: Stream
) -> Array:
    """Return, for each of `samples`, the value of the latest event before it in the file."""
    latest = np.searchsorted(np.asarray(event_offsets), samples.file_position, "right") - 1
    return np.asarray(event_values, float)[latest.clip(min=0)]  # type: ignore[no-any-return]
