"""Parsers of the CCSDS Orbit Mean-Elements Message (OMM) as a table, JSON, XML or KVN.

Their tables have columns of `element_sets.SCHEMA`.
"""

import functools
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import defusedxml.ElementTree
import polars as pl

from skyvigil.io.errors import UserError
from skyvigil.io.memory import require_memory
from skyvigil.io.tables.table_reading import BLANKS, match_names, normalize_name
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.pol.data.element_sets import ELEMENTS, SUPPORTED_METADATA, parse_catalogue_numbers
from skyvigil.pol.data.tle import parse_line_pairs

LINE_COLUMNS = ("TLE_LINE1", "TLE_LINE2")
REQUIRED_KEYWORDS = ("NORAD_CAT_ID", "EPOCH", *ELEMENTS)
_KEYWORDS = (
    *REQUIRED_KEYWORDS,
    *SUPPORTED_METADATA,
    *LINE_COLUMNS,
    *("OBJECT_NAME", "OBJECT_ID", "EPOCH_MICROSECONDS"),
)
_VERSION_KEYWORD = "CCSDS_OMM_VERS"
_KVN_LINE = re.compile(rf"(?im)^[ \t]*({'|'.join((_VERSION_KEYWORD, *_KEYWORDS))})[ \t]*=(.*)")
# A parsed JSON value or XML element takes about this much memory.
_BYTES_PER_PARSED_VALUE = 150
# Below this count, epochs on whole minutes may be deliberate.
_MIN_ROWS_FOR_SECONDS_CHECK = 5


def _build_element_parser(keyword: str) -> pl.Expr:
    """Text to float64. No element reaches 1,000, so a comma is always the decimal mark.

    The standard allows one unit for each element; a value with another is invalid.
    """
    unit = {"MEAN_MOTION": "rev/day", "ECCENTRICITY": "n/a|-|nd"}.get(keyword, "deg")
    text = pl.col(keyword).str.replace(rf"(?i)\s*\[\s*({unit})?\s*\]$", "")
    text = text.str.replace_many([",", "\N{MINUS SIGN}"], [".", "-"])
    return text.cast(pl.Float64, strict=False)


def _parse_epochs_s(table: pl.DataFrame) -> pl.Series:
    """Seconds since 1970 in each row's `TIME_SYSTEM`; null for an invalid epoch."""
    text = table["EPOCH"]
    seconds, kind = parse_time_column(text, None, strict=False, expect_dates=True)
    if kind != "date":
        return seconds.clear(len(seconds))
    # A clock with seconds, a day count with five decimals, or Unix time.
    has_seconds = text.str.contains(r":\d\d?:\d|[.,]\d{5}|\d{9}|T\d{6}").any()
    if len(text) >= _MIN_ROWS_FOR_SECONDS_CHECK and not has_seconds and (seconds % 3600 != 0).any():
        raise UserError(
            f"epochs such as {text.drop_nulls()[0]} have no seconds, which moves a satellite by up "
            "to 0.25°. A spreadsheet drops them; use the file as it was downloaded."
        )
    microseconds = table["EPOCH_MICROSECONDS"].str.replace_all("[, ]", "")
    fraction_s = 1e-6 * microseconds.cast(pl.Float64, strict=False).fill_null(0)
    return seconds + fraction_s * (seconds % 1 == 0)


def _parse_keyword_columns(table: pl.DataFrame) -> pl.DataFrame:
    return table.select(
        "name",
        "position",
        *SUPPORTED_METADATA,
        *map(_build_element_parser, ELEMENTS),
        number=parse_catalogue_numbers(table["NORAD_CAT_ID"]),
        designator="OBJECT_ID",
        epoch_s=_parse_epochs_s(table),
        epoch_text="EPOCH",
    )


def _parse_line_columns(table: pl.DataFrame) -> pl.DataFrame:
    """A TLE's epoch is UTC by definition, so `TIME_SYSTEM` does not apply to it."""
    sets = parse_line_pairs(table["TLE_LINE1"], table["TLE_LINE2"])
    declared_type = table["EPHEMERIS_TYPE"]
    is_default_type = declared_type.is_in(SUPPORTED_METADATA["EPHEMERIS_TYPE"]).fill_null(True)
    return sets.with_columns(
        *table["name", "position", "CENTER_NAME", "REF_FRAME", "MEAN_ELEMENT_THEORY"],
        sets["EPHEMERIS_TYPE"].zip_with(is_default_type, declared_type),
    )


def parse_omm_table(path: Path, table: pl.DataFrame, row_name: str = "row") -> pl.DataFrame:
    """Keywords as columns. TLE lines are preferred, since a spreadsheet does not round them."""
    names = match_names(_KEYWORDS, table.columns)
    if names.keys().isdisjoint((*ELEMENTS, *LINE_COLUMNS)):
        raise UserError("it has none of OMM's element keywords, such as MEAN_MOTION.")
    # Indexing takes a name literally, whereas `pl.col` reads ^...$ as a regular expression.
    table = pl.DataFrame({keyword: table[name] for keyword, name in names.items()})
    text = pl.all().cast(pl.String).str.strip_chars()
    table = table.select(pl.when(~text.str.to_lowercase().is_in(BLANKS)).then(text).name.keep())
    table = table.with_columns(
        *(pl.lit(None, pl.String).alias(keyword) for keyword in _KEYWORDS if keyword not in names),
        position=pl.int_range(1, pl.len() + 1),
    ).rename({"OBJECT_NAME": "name"})
    # A row with neither an epoch nor an element is a footer or a comment, not an element set.
    table = table.filter(pl.any_horizontal(pl.col("EPOCH", *ELEMENTS, *LINE_COLUMNS).is_not_null()))
    parts = []
    if table["TLE_LINE1"].count() or table["TLE_LINE2"].count():
        sets = _parse_line_columns(table)
        is_complete = pl.all_horizontal(pl.col("epoch_s", *ELEMENTS).is_not_null())
        uses_lines = sets.select(pl.col("cause").is_null() & is_complete).to_series()
        uses_lines = uses_lines | table["MEAN_MOTION"].is_null()
        parts, table = [sets.filter(uses_lines)], table.filter(~uses_lines)
    if len(table) or not parts:
        parts.append(_parse_keyword_columns(table))
    source = pl.lit(f"{path} {row_name}", pl.Categorical)
    return pl.concat(parts, how="diagonal").with_columns(source=source)


def _parse_records(path: Path, records: list[dict[str, Any]]) -> pl.DataFrame:
    """Records that were joined from several sources may spell one keyword in several ways."""
    keywords = {normalize_name(keyword): keyword for keyword in _KEYWORDS}
    columns: dict[str, pl.Series] = {}
    for name in sorted(set().union(*records)):
        if keyword := keywords.get(normalize_name(name)):
            column = _convert_to_text([record.get(name) for record in records])
            columns[keyword] = columns.get(keyword, column).fill_null(column)
    return parse_omm_table(path, pl.DataFrame(columns), "set")


def _convert_to_text(values: list[Any]) -> pl.Series:
    """Strings as they are; a nested value, a boolean or invalid Unicode counts as text too."""
    try:
        return pl.Series(values, dtype=pl.String)
    except (TypeError, UnicodeError, pl.exceptions.PolarsError):
        texts = (value if isinstance(value, str | None) else "invalid" for value in values)
        return pl.Series(
            [text and text.encode(errors="replace").decode() for text in texts], dtype=pl.String
        )


def _require_parsing_memory(path: Path, value_count: int) -> None:
    require_memory(value_count * _BYTES_PER_PARSED_VALUE, str(path), "Split it into smaller files.")


def parse_omm_json(path: Path, text: bytes) -> pl.DataFrame:
    """One object of keywords, or a list of them."""
    _require_parsing_memory(path, text.count(b","))
    try:
        records = json.loads(text, parse_float=str, parse_int=str)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply; expected a list of OMM objects.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged JSON ({error}). Download it again.") from error
    records = records if isinstance(records, list) else [records]
    return _parse_records(path, [record if isinstance(record, dict) else {} for record in records])


@functools.lru_cache(1024)
def _get_local_name(tag: str) -> str:
    return tag.rpartition("}")[2]


def _collect_segments(elements: Iterable[ElementTree.Element]) -> list[dict[str, Any]]:
    """The text of each `segment`'s fields, with a `units` attribute appended as in KVN."""
    records: list[dict[str, Any]] = []
    for element in elements:
        name = _get_local_name(element.tag)
        if name == "segment":
            records.append({})
        elif records:
            unit = element.get("units")
            records[-1].setdefault(name, f"{element.text} [{unit}]" if unit else element.text)
    return records


def parse_omm_xml(path: Path, text: bytes) -> pl.DataFrame:
    """One `omm` element, or an `ndm` element that holds many."""
    _require_parsing_memory(path, text.count(b"<"))
    document = text.decode("utf-8-sig").strip()
    try:
        # Entities and attribute defaults expand, and are declared before the root element. So
        # defusedxml checks the document up to there, and the faster C parser reads all of it.
        has_defaults = "<!ATTLIST" in document
        next(defusedxml.ElementTree.iterparse(io.StringIO(document), ["start"], None, has_defaults))
        root = ElementTree.fromstring(document)
    except defusedxml.DefusedXmlException as error:
        raise UserError(
            f"{path} declares XML entities or attribute defaults, which can expand without limit "
            "and which OMM does not use. Remove its DOCTYPE declaration."
        ) from error
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is damaged XML ({error}). Download it again.") from error
    return _parse_records(path, _collect_segments(root.iter()))


def parse_omm_kvn(path: Path, text: bytes) -> pl.DataFrame:
    """`KEYWORD = value [unit]` lines. The version line or a repeated keyword starts a message."""
    _require_parsing_memory(path, text.count(b"="))
    records: list[dict[str, Any]] = []
    for spelling, value in _KVN_LINE.findall(text.decode().replace("\ufeff", "")):
        keyword = spelling.upper()
        if not records or keyword == _VERSION_KEYWORD or keyword in records[-1]:
            records.append({})
        records[-1][keyword] = value
    return _parse_records(path, records)
