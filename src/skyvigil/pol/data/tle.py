"""The parser of two-line element sets. Its tables have columns of `element_sets.SCHEMA`.

Checksums are not read: many archives get them wrong, and a wrong digit shows as an outlier set.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from skyvigil.io.memory import require_memory
from skyvigil.io.timestamps import DAY_S
from skyvigil.pol.data.element_sets import ELEMENTS, parse_catalogue_numbers


class _LineFormat(NamedTuple):
    """A line's standard columns, and the order of its fields if those columns have shifted.

    A number of over five digits shifts them, and so does a web page that collapses spaces.
    """

    layout: str  # matches a line whose separators are in the standard columns
    columns: dict[str, tuple[int, int]]  # each field's offset and width
    field_order: str  # one group for each of `columns`


_NUMBER = r"([A-Z0-9][0-9]{0,8})"
_ANGLE = r" +([-+]?[0-9]{0,3}\.[0-9]+)"
_LINE_1 = _LineFormat(
    r"^1 .{6} .{9}[ 0-9]{5}\.[0-9][ 0-9]{7} .{10} .{8} .{8}(?: |$)",
    {"number": (2, 5), "designator": (9, 8), "year": (18, 2), "day": (20, 12), "type": (62, 1)},
    rf"^1 +{_NUMBER}[A-Z]? (?:(.*) )?([0-9]{{2}})([ 0-9]{{2}}[0-9]\.[0-9]{{6,}}) "
    r"(?: *\S+(?: +[-+]?[0-9]{5}[-+ ][0-9]){2} +(\w) )?",
)
_LINE_2 = _LineFormat(
    r"^2 .{5} .{3}\..{4} .{3}\..{4} [ 0-9]{7} .{3}\..{4} .{3}\..{4} .{2}\..{8}",
    dict(
        zip(
            ("number", *ELEMENTS),
            ((2, 5), (8, 8), (17, 8), (26, 7), (34, 8), (43, 8), (52, 11)),
            strict=True,
        )
    ),
    rf"^2 +{_NUMBER}{_ANGLE * 2} +([0-9]{{7}}){_ANGLE * 2} +([0-9]{{1,2}}\.[0-9]{{4,8}})",
)
_PADDING = ' \t",;\ufeff\xa0'
# Two-digit years from this value on are 19yy: the first satellite was launched in 1957.
_CENTURY_PIVOT_YEAR = 57
# A line's text, position and parsed fields take about this much memory.
_BYTES_PER_LINE = 250


def _extract_fields(lines: pl.Series, line_format: _LineFormat) -> pl.DataFrame:
    """The text of each line's fields; nulls for a line that matches neither format."""
    lines = lines.str.to_uppercase().str.replace_all(r"[\t\xa0]", " ")
    is_standard = lines.str.contains(line_format.layout).fill_null(False)
    fields = {name: lines.str.slice(*span) for name, span in line_format.columns.items()}
    if not is_standard.all():
        groups = lines.set(is_standard, None).str.extract_groups(line_format.field_order)
        for name, group in zip(line_format.columns, groups.struct.unnest(), strict=True):
            fields[name] = fields[name].zip_with(is_standard, group)
    return pl.DataFrame(fields)


def _parse_floats(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().cast(pl.Float64, strict=False)


def parse_line_pairs(first_lines: pl.Series, second_lines: pl.Series) -> pl.DataFrame:
    """One row for each pair of lines, with a `cause` if the lines do not form a set."""
    first, second = _extract_fields(first_lines, _LINE_1), _extract_fields(second_lines, _LINE_2)
    # python-sgp4 reads a blank catalogue number as 0.
    number, second_number = (
        parse_catalogue_numbers(fields["number"].replace(" " * 5, "0"))
        for fields in (first, second)
    )
    year = pl.lit(first["year"].str.strip_chars().cast(pl.Int32, strict=False))
    year = year + 1900 + 100 * (year < _CENTURY_PIVOT_YEAR).cast(pl.Int32)
    elements = {keyword: _parse_floats(second[keyword]) for keyword in ELEMENTS}
    # The decimal point is implied, and a space stands for a zero.
    elements["ECCENTRICITY"] = _parse_floats(second["ECCENTRICITY"].str.replace_all(" ", "0")) / 1e7
    is_pair = (number == second_number).fill_null(False)
    return pl.select(
        *(values.alias(keyword) for keyword, values in elements.items()),
        number=number.fill_null(second_number),
        designator=first["designator"],
        epoch_s=pl.date(year, 1, 1).dt.epoch("s") + DAY_S * (_parse_floats(first["day"]) - 1),
        EPHEMERIS_TYPE=first["type"],
        cause=pl.when(~is_pair).then(pl.lit("a missing or damaged TLE line")),
    )


def parse_tle_files(texts: dict[Path, bytes]) -> pl.DataFrame:
    """The two- or three-line sets of all files, which are parsed together for speed."""
    line_counts = [text.count(b"\n") + 1 for text in texts.values()]
    require_memory(sum(line_counts) * _BYTES_PER_LINE, "The TLE text", "Give fewer files or lines.")
    lines = pl.read_lines(b"\n".join([*texts.values(), b""])).to_series()
    table = pl.DataFrame(
        {
            "text": lines.str.strip_chars(_PADDING),
            "file_index": np.repeat(np.arange(len(texts)), line_counts),
            "position": np.concatenate([np.arange(1, count + 1) for count in line_counts]),
        }
    )
    text, file_index = pl.col("text"), pl.col("file_index")
    is_line = text.str.contains(r"^[12]\s") & (text.str.len_bytes() > 30)
    table = table.filter(text != "").with_columns(
        line_number=pl.when(is_line).then(text.str.head(1)).otherwise(pl.lit(""))
    )

    def get_neighbour(offset: int, line_number: str) -> pl.Expr:
        """The text `offset` rows later, if it is in the same file and has this line number."""
        is_match = pl.col("line_number").shift(-offset) == line_number
        return pl.when(is_match & (file_index.shift(-offset) == file_index)).then(
            text.shift(-offset)
        )

    is_first = pl.col("line_number") == "1"
    is_orphan_second = (pl.col("line_number") == "2") & get_neighbour(-1, "1").is_null()
    sets = table.select(
        "file_index",
        "position",
        name=get_neighbour(-1, "").str.strip_prefix("0 "),
        first=pl.when(is_first).then(text),
        second=pl.when(is_orphan_second).then(text).otherwise(get_neighbour(1, "2")),
        is_set=is_first | is_orphan_second,
    ).filter("is_set")
    sources = pl.Series([f"{path} line" for path in texts], dtype=pl.Categorical)
    return parse_line_pairs(sets["first"], sets["second"]).with_columns(
        sets["name"], sets["position"], source=sources.gather(sets["file_index"])
    )
