"""The peak memory of a search, from the frames' headers.

The terms bound the peak resident memory that was measured on a CPU at default thresholds, from 3
frames of 8192 x 8192 pixels to 1,024 of 256 x 256. docs/neo-frames.md has the measurements.
"""

import math

_PROCESS_BYTES = 400e6  # the interpreter, the libraries and cache-sized buffers
_BYTES_PER_PIXEL = 8  # the raw and the cleaned frames, as float32
_BYTES_PER_FRAME_PIXEL = 16  # temporaries while one frame is cleaned; dark= and flat=
# Detections and tracks grow with the frame count, until voting's limits apply.
_LINKING_BYTES_PER_FRAME, _MAX_LINKING_BYTES = 4e6, 1e9
# The stack's likelihood cube covers one tile, with a margin of half the longest track around it.
_STACK_BYTES_PER_CELL, _STACK_TILE_CELLS, _MIN_TILE_SIDE_PX = 14, 2**25, 192
_DEFAULT_TRACK_LENGTH_PX = 200.0
# The classic method's threshold passes noise, until its limits on tracks and pairs apply.
_CLASSIC_BYTES_PER_PIXEL, _MAX_CLASSIC_BYTES = 9, 600e6


def estimate_search_bytes(
    shape: tuple[int, int, int], search: str, is_classic: bool, track_length_px: float | None
) -> float:
    """An upper estimate of the process's peak memory.

    Args:
        shape: the frame count, the height and the width.
        search: `vote`, `stack` or `auto`.
        is_classic: whether `method=classic`.
        track_length_px: `max_rate_px_per_hour` times the sequence's length, if that is set.
    """
    frame_count, height, width = shape
    pixel_count = math.prod(shape)
    total_bytes = _PROCESS_BYTES + _BYTES_PER_PIXEL * pixel_count
    total_bytes += _BYTES_PER_FRAME_PIXEL * height * width
    total_bytes += min(_LINKING_BYTES_PER_FRAME * frame_count, _MAX_LINKING_BYTES)
    if is_classic:
        return total_bytes + min(_CLASSIC_BYTES_PER_PIXEL * pixel_count, _MAX_CLASSIC_BYTES)
    if search == "vote":
        return total_bytes
    # `auto` stacks only where the tracks are short.
    if search == "auto" or track_length_px is None:
        track_length_px = _DEFAULT_TRACK_LENGTH_PX
    side_px = max(_MIN_TILE_SIDE_PX, math.sqrt(_STACK_TILE_CELLS / frame_count)) + track_length_px
    cell_count = frame_count * min(height, side_px) * min(width, side_px)
    return total_bytes + _STACK_BYTES_PER_CELL * cell_count
