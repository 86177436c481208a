"""The key columns of telemetry: each row's group and time."""

from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from skyvigil.health.data.sources import Part, concat_text, convert_to_text
from skyvigil.io.errors import UserError
from skyvigil.io.tables import column_parsing
from skyvigil.io.tables.fill_values import HUGE_MAGNITUDE, find_fill_values
from skyvigil.io.tables.time_columns import TimeColumn, TimeKind, parse_time_column

# With more repeated times than this, one group holds several histories.
_MAX_REPEATED_TIME_FRACTION = 0.1


def _get_part_indices(parts: list[Part]) -> Tensor:
    return torch.from_numpy(np.repeat(np.arange(len(parts)), [len(part.table) for part in parts]))


def read_groups(parts: list[Part], name: str | None) -> Tensor:
    """Return `(N,)` group numbers in order of appearance; without `name`, each part is a group."""
    part_indices = _get_part_indices(parts)
    if name is None:
        return part_indices
    codes = column_parsing.parse_category_column(concat_text(parts, name))[0]
    if codes.null_count():
        row = codes.is_null().arg_true()[0]
        row_number = row + 1 - int((part_indices < part_indices[row]).sum())
        raise parts[int(part_indices[row])].create_error(
            f"column '{name}' is empty in row {row_number}. Every row needs its group."
        )
    first_rows = codes.to_frame().with_row_index().select(pl.min("index").over("text")).to_series()
    return torch.from_numpy(first_rows.rank("dense").to_numpy().astype(np.int64) - 1)


def _check_no_fill_values(part: Part, name: str, times: pl.Series) -> None:
    # A large positive time, such as 9999 after a long gap, is plausible.
    for value in find_fill_values(times.to_numpy()):
        if not 0 <= value < HUGE_MAGNITUDE:
            row_number = (times == value).arg_true()[0] + 1
            raise part.create_error(
                f"column '{name}', row {row_number}: {value:g} is a fill value, and every row "
                "needs a time. Give the row its time, or remove it."
            )


def parse_times(part: Part, name: str, expected_kind: TimeKind | None) -> TimeColumn:
    """Parse a time column. Plain numbers are dates or not according to `expected_kind`, if given.

    A short table cannot show whether 45000 is a date or a cycle, so the training table decides.
    """
    column = part.get_column(name)
    try:
        times = parse_time_column(column, part.decimal_comma)
        if times.kind == "number" and expected_kind == "date":
            return parse_time_column(column, part.decimal_comma, expect_dates=True)
    except UserError as error:
        raise part.create_error(error) from error
    if times.kind == "number":
        _check_no_fill_values(part, name, times.values)
    if times.kind == "date" and expected_kind in ("number", "elapsed"):
        numbers = column_parsing.parse_number_text(convert_to_text(column), part.decimal_comma)
        return times if numbers.null_count() else TimeColumn(numbers, "number")
    return times


def read_times(parts: list[Part], name: str, kind: TimeKind | None) -> tuple[Tensor, TimeKind]:
    """Return the `(N,)` times of all `parts` in one unit, and their kind."""
    columns = [parse_times(part, name, kind) for part in parts]
    if len({column.kind for column in columns}) > 1 and kind is None:
        columns = [parse_times(part, name, "date") for part in parts]
        if all(column.kind == "date" for column in columns):
            kind = "date"
        return read_times(parts, name, kind or "number")
    values = pl.concat([column.values for column in columns]).to_numpy(writable=True)
    return torch.from_numpy(values), columns[0].kind


def _has_repeated_times(group: Tensor, time: Tensor) -> bool:
    """Return whether many rows return to a time that their group has had before."""
    rows = pl.DataFrame({"group": group.numpy(), "time": time.numpy()})
    is_repeat = ~pl.struct("group", "time").is_first_distinct() & (pl.col("time").diff() != 0)
    return bool(rows.select(is_repeat.mean()).item() > _MAX_REPEATED_TIME_FRACTION)


def separate_histories(parts: list[Part], group: Tensor, time: Tensor, time_name: str) -> Tensor:
    """Return `group`, split by part if the parts reuse their group names for other histories."""
    if not _has_repeated_times(group, time):
        return group
    group = (group + _get_part_indices(parts) * len(group)).unique(return_inverse=True)[1]
    if _has_repeated_times(group, time):
        raise UserError(
            f"The times in column '{time_name}' start again, so the table holds several "
            "histories. Name the column that identifies the history with group=."
        )
    return group


def read_key_text(parts: list[Part], names: list[str]) -> pl.DataFrame:
    """Return each row's file, if there are several, and its key columns as the user wrote them."""
    columns = [concat_text(parts, name).str.strip_chars().alias(name) for name in names]
    if len(parts) > 1 and "file" not in names:
        file_names = pl.Series("file", [Path(part.name).name for part in parts])
        columns.insert(0, file_names.gather(_get_part_indices(parts).numpy()))
    return pl.DataFrame(columns)


def restore_key_types(keys: pl.DataFrame, parts: list[Part], names: list[str]) -> pl.DataFrame:
    """Give the columns `names` of `keys` the type that they have in `parts`.

    Text becomes Int64 if that loses nothing, so `007` stays text.
    """
    columns = keys.to_dict()
    for name in names:
        originals = [part.get_column(name) for part in parts]
        text = columns[name].alias("text")
        if {column.dtype for column in originals} == {originals[0].dtype} != {pl.String}:
            columns[name] = pl.concat(originals)
        elif (integers := text.cast(pl.Int64, strict=False)).cast(pl.String).equals(text):
            columns[name] = integers
    return pl.DataFrame([column.alias(name) for name, column in columns.items()])
