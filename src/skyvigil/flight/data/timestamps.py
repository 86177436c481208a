"""Repairs of a log's timestamps: blocks that were written twice, and streams on another clock."""

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from skyvigil.flight.data import clock
from skyvigil.flight.data.logs.streams import Array, Log, Stream

# A repeated block equals its original, but for messages that damage at its edges has altered.
_MAX_REPEAT_CONFLICT_FRACTION = 0.1
# Sensor latency and logger buffering stay below this; a larger offset is another clock.
_MAX_LATENCY_S = 2.0
_OFFSET_SAMPLE_COUNT, _OFFSET_MEDIAN_WIDTH = 2000, 21
# Topics that a tool wrote one after another interleave less, and their file order says nothing.
_MIN_INTERLEAVED_FRACTION = 0.3


def _find_repeated_samples(stream: Stream) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Flag the samples that repeat an earlier one, and those that repeat only its timestamp."""
    is_rewound = np.diff(np.maximum.accumulate(stream.time_s), prepend=-np.inf) == 0
    if not is_rewound.any():
        return is_rewound, is_rewound
    rows = pl.DataFrame(np.column_stack([stream.time_s, stream.values]), orient="row")
    is_repeat = ~rows.hash_rows().is_first_distinct().to_numpy()
    return is_repeat, ~rows.to_series().is_first_distinct().to_numpy() & ~is_repeat


def remove_repeated_blocks(log: Log, master: Stream) -> float:
    """Remove the samples that were written twice, and return their duration in seconds.

    Time also goes back at a reboot, but then equal timestamps have different values.
    """
    restart_offsets = [start for start, _ in clock.split_at_clock_resets(master)[1:]]
    if not restart_offsets:
        return 0.0
    streams = [*log.streams, *log.controls, *log.hover]
    flags = [_find_repeated_samples(stream) for stream in streams]
    boot_indices = [
        np.searchsorted(restart_offsets, stream.file_position, "right") for stream in streams
    ]
    is_reboot = np.zeros(len(restart_offsets) + 1, bool)
    for (is_repeat, is_conflict), indices in zip(flags, boot_indices, strict=True):
        repeat_count = np.bincount(indices, is_repeat, len(is_reboot))
        conflict_count = np.bincount(indices, is_conflict, len(is_reboot))
        is_reboot |= conflict_count > 2 + _MAX_REPEAT_CONFLICT_FRACTION * repeat_count
    sample_count = len(master.time_s)
    for stream, (is_repeat, _), indices in zip(streams, flags, boot_indices, strict=True):
        kept = stream.select_rows(~is_repeat | is_reboot[indices])
        stream.time_s, stream.values, stream.file_position = (
            kept.time_s,
            kept.values,
            kept.file_position,
        )
    return (sample_count - len(master.time_s)) * clock.compute_period_s(master)


def _estimate_offsets_s(stream: Stream, reference: Stream) -> Array | None:
    """Estimate each sample's offset to the time of the next `reference` sample in the file.

    Returns None if the two streams are not interleaved.
    """
    indices = np.arange(0, len(stream.time_s), 1 + len(stream.time_s) // _OFFSET_SAMPLE_COUNT)
    following = np.searchsorted(reference.file_position, stream.file_position[indices]).clip(min=1)
    # Across a gap in the reference, its next sample does not show the present time.
    gaps_s = np.diff(reference.time_s, append=np.inf)[following - 1]
    is_covered = np.abs(gaps_s) < _MAX_LATENCY_S / 2 + clock.compute_period_s(reference)
    is_covered &= stream.file_position[indices] >= reference.file_position[0]
    indices, following = indices[is_covered], following[is_covered]
    expected_count = min(len(indices), len(reference.time_s))
    if len(np.unique(following)) < max(3, _MIN_INTERLEAVED_FRACTION * expected_count):
        return None
    offsets_s = reference.time_s[following] - stream.time_s[indices]
    padded = np.pad(offsets_s, _OFFSET_MEDIAN_WIDTH // 2, "reflect")
    offsets_s = np.median(sliding_window_view(padded, _OFFSET_MEDIAN_WIDTH), axis=1)
    return np.repeat(offsets_s, np.diff([-1, *indices[:-1], len(stream.time_s) - 1]))


def _align_stream(stream: Stream, master: Stream, references: list[Stream]) -> float:
    """Shift the samples that are on another clock than `master`; return the typical shift."""
    offsets_s = _estimate_offsets_s(stream, master)
    tolerance_s = _MAX_LATENCY_S + clock.compute_period_s(master)
    if offsets_s is None:
        # All topics start and stop with the logger, so equal durations align at their ends.
        first_s, last_s = master.time_s[[0, -1]] - stream.time_s[[0, -1]]
        is_shifted = abs(first_s) > tolerance_s and abs(last_s - first_s) < _MAX_LATENCY_S
        offsets_s = np.full(len(stream.time_s), max(first_s, last_s) * is_shifted)
    is_foreign = np.abs(offsets_s) > tolerance_s
    if not is_foreign.any():
        return 0.0
    # Each reference gives an upper bound, so that no sample is moved before its true time.
    for reference in references:
        bounds_s = _estimate_offsets_s(stream, reference) if reference is not stream else None
        if bounds_s is not None:
            is_tighter = (bounds_s < offsets_s) & (
                bounds_s > offsets_s - clock.compute_period_s(master) - 0.01
            )
            offsets_s = np.where(is_tighter, bounds_s, offsets_s)
    stream.time_s = np.where(is_foreign, (stream.time_s + offsets_s).round(6), stream.time_s)
    return float(np.median(offsets_s[is_foreign]))


def align_clocks(log: Log, master: Stream) -> dict[str, float]:
    """Move every stream to the clock of `master`, and return each moved variable's shift."""
    shifts_s: dict[str, float] = {}
    for stream in (*log.controls, *log.streams, *log.hover):
        if stream is not master and (shift_s := _align_stream(stream, master, log.controls)):
            shifts_s |= dict.fromkeys(stream.names, shift_s)
    return shifts_s
