"""The CSV writer for every result table. polars loads on first use: `neo.detect` never needs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import polars as pl

_FORMULA = r"^[-=+@\t\r]"


def _escape_formulas(column: "pl.Series") -> "pl.Series":
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    is_formula = column.str.contains(_FORMULA) & column.cast(float, strict=False).is_null()
    return ("'" + column).zip_with(is_formula, column) if is_formula.any() else column


def write_table(path: Path, table: "pl.DataFrame", float_precision: int | None = None) -> None:
    """Write `table` as UTF-8 CSV. NaN, null and empty text become empty cells."""
    import polars as pl

    names = _escape_formulas(pl.Series(table.columns, dtype=pl.String))
    columns = []
    for index, column in enumerate(table.iter_columns()):
        # polars reads a name such as ^g$ as a pattern, so the header is written as a row.
        column = column.alias("cell")
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = _escape_formulas(column.cast(pl.String)).replace("", None)
        elif column.dtype.is_float():
            column = column.fill_nan(None)
        columns.append(column.alias(str(index)))
    with path.open("wb") as file:
        pl.DataFrame([names.to_list()], orient="row").write_csv(file, include_header=False)
        pl.DataFrame(columns).write_csv(file, include_header=False, float_precision=float_precision)


def write_columns(path: Path, columns: Mapping[str, ArrayLike]) -> None:
    """`write_table` for arrays or lists of equal length."""
    import polars as pl

    series = []
    for name, column in columns.items():
        values = np.asarray(column)
        if values.dtype.kind == "U":
            # A file name that is not UTF-8 contains surrogates, which polars rejects.
            values = np.char.decode(np.char.encode(values, "utf-8", "replace"), "utf-8")
        series.append(pl.Series(name, values.tolist(), strict=False))
    write_table(path, pl.DataFrame(series))
