"""Files and data frames to tables with named columns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from skyvigil.io.errors import UserError, format_name_list
from skyvigil.io.files import find_files, prefetch_files
from skyvigil.io.tables import column_parsing, table_reading

SingleSource = str | os.PathLike[str] | Mapping[str, Any] | pl.DataFrame | pl.LazyFrame
Source = SingleSource | Sequence[SingleSource]


@dataclass
class Part:
    """One file's or data frame's table."""

    name: str
    table: pl.DataFrame

    def __post_init__(self) -> None:
        self.decimal_comma = column_parsing.detect_decimal_comma(self.table)

    def create_error(self, error: object) -> UserError:
        return UserError(f"{self.name}: {error}")

    def get_columns(self, names: list[str]) -> dict[str, pl.Series]:
        """Return the columns that match `names`, safe to use in polars expressions."""
        matches = table_reading.match_names(names, self.table.columns)
        if missing := [name for name in names if name not in matches]:
            raise self.create_error(
                f"the model needs the column {format_name_list(list(map(repr, missing)), 5)}."
            )
        return {
            name: column_parsing.escape_pattern_name(self.table.get_column(match))
            for name, match in matches.items()
        }

    def get_column(self, name: str) -> pl.Series:
        return self.get_columns([name])[name]


def convert_to_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        raise UserError(f"Column '{column.name}' has type {column.dtype}; expected plain values.")
    return column.dt.to_string("polars") if column.dtype == pl.Duration else column.cast(pl.String)


def concat_text(parts: list[Part], name: str) -> pl.Series:
    """Return the column `name` of all `parts` as text."""
    return pl.concat([convert_to_text(part.get_column(name)) for part in parts])


def _convert_pandas_column(column: Any) -> Any:
    """Return a column that polars accepts without pyarrow."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return column.to_numpy()
    typed = column if column.dtype.kind in "iu" else column.astype("string")
    return typed.to_numpy(object, na_value=None).tolist()


def _convert_pandas_frame(frame: Any) -> dict[str, Any]:
    """Return the columns of a pandas data frame; a named index is one of them."""
    if all(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise UserError("The table has columns that share a name. Rename all but one.")
    return {str(name): _convert_pandas_column(column) for name, column in frame.items()}


def _convert_to_frame(source: Any) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame):
        return source
    try:
        if isinstance(source, pl.LazyFrame):
            return source.collect()
        if hasattr(source, "iloc") and hasattr(source, "columns"):
            source = _convert_pandas_frame(source)
        return pl.DataFrame(source, strict=False, infer_schema_length=None)
    except (pl.exceptions.PolarsError, OSError, TypeError, ValueError) as error:
        raise UserError(
            f"The source, of type {type(source).__name__}, gives no table: {error}. Pass a path, a "
            "data frame, a dict of columns, or a list of these."
        ) from error


def _is_record(entry: object) -> bool:
    """Return whether `entry` is one row as a dict, and not a dict of columns."""
    return isinstance(entry, Mapping) and not any(
        hasattr(value, "__len__") and not isinstance(value, str) for value in entry.values()
    )


def load_parts(
    source: Source,
    expected: list[str],
    columns: list[str] | None,
    sheet: str | None,
    layouts: Sequence[list[str]] = (),
) -> list[Part]:
    """Load the tables of a path, a data frame, a dict of columns, or a list of these."""

    def read_part(path: Path) -> Part:
        return Part(str(path), table_reading.read_table(path, expected, columns, sheet, layouts))

    def read_paths(paths: Any) -> list[Part]:
        # Subdirectories often hold other splits of the same data, which must not be mixed in.
        files = find_files(paths, table_reading.SUFFIXES, "table of telemetry", is_deep=False)
        return [future.result() for future in prefetch_files(read_part, list(files))]

    entries = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if all(isinstance(entry, str | os.PathLike) for entry in entries):
        parts = read_paths(source)
    elif entries is not source or all(map(_is_record, entries)):
        parts = [Part("The table", _convert_to_frame(source))]
    else:
        parts = []
        for number, entry in enumerate(entries, 1):
            is_path = isinstance(entry, str | os.PathLike)
            parts += (
                read_paths(entry)
                if is_path
                else [Part(f"table {number}", _convert_to_frame(entry))]
            )
    if not any(len(part.table) for part in parts):
        raise parts[0].create_error("there are no rows under the header.")
    return [part for part in parts if len(part.table)]
