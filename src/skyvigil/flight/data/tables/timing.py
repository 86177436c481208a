"""A flight table's time column."""

import numpy as np
import polars as pl

from skyvigil.flight.data.logs.streams import Array
from skyvigil.io.errors import UserError
from skyvigil.io.tables.column_parsing import parse_number_text
from skyvigil.io.tables.time_columns import parse_time_column

# A logger that loses power, or a damaged frame, spoils a few times. More is another format.
_MAX_INVALID_FRACTION = 0.01
# No flight is logged more slowly than this.
_MAX_SAMPLE_INTERVAL_S = 10.0
# Unix times from 2001 to 2096.
_UNIX_RANGE_S = 1e9, 4e9


def parse_times(column: pl.Series, decimal_comma: bool | None) -> tuple[Array, bool]:
    """Return the times, NaN where a cell is invalid, and whether they are known to be seconds."""
    times = parse_time_column(column, decimal_comma, strict=False)
    steps = times.values.drop_nulls().unique().sort().diff().drop_nulls().to_numpy()
    if times.kind == "date" and len(steps) and np.median(steps) > _MAX_SAMPLE_INTERVAL_S:
        # Seconds of the day at 24 Hz look like spreadsheet serials an hour apart.
        numbers = parse_number_text(column.cast(pl.String), decimal_comma)
        if numbers.count():
            return numbers.to_numpy(), False
    invalid_count = times.values.null_count()
    if invalid_count > max(1, _MAX_INVALID_FRACTION * len(column)):
        parse_time_column(column, decimal_comma)
    elif times.kind == "date":
        # Only the strict parser checks for a change of daylight-saving time.
        parse_time_column(column.filter(times.values.is_not_null()), decimal_comma)
    return times.values.to_numpy(), times.kind != "number"


def infer_time_scale(name: str, times: Array, stated_scale: float | None) -> float:
    """Return the unit of `times` in seconds: the stated one, or that of their size and spacing."""
    distinct = np.unique(times)
    if len(distinct) < 3:
        raise UserError(
            f"time column '{name}' has {len(distinct)} distinct values; at least 3 are required. "
            "Export timestamps at full precision."
        )
    spacing, scale = np.median(np.diff(distinct)), stated_scale
    for unit_s in (1.0, 1e-3, 1e-6, 1e-9):
        is_unix_time = _UNIX_RANGE_S[0] < distinct[0] * unit_s < _UNIX_RANGE_S[1]
        # Microseconds since boot reach the same size, but at a far larger spacing.
        if scale is None and is_unix_time and spacing * unit_s < 2:
            scale = unit_s
    if spacing * (scale or 1) == 1 and len(times) > 1.5 * len(distinct):
        raise UserError("several rows share each second. Save its time with all its decimals.")
    if scale is None and spacing == 1:
        raise UserError(
            f"'{name}' rises by 1 a row, which may be seconds, milliseconds or a count. "
            "Give it a unit in the header, like 'time (s)'."
        )
    return scale or (
        1.0 if spacing < 2 else 1e-3 if spacing < 2e3 else 1e-6 if spacing < 2e6 else 1e-9
    )
