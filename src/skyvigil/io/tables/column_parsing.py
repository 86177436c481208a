"""Parsing the text of a table's columns as numbers or categories."""

import re
import unicodedata

import polars as pl

from skyvigil.io.errors import UserError
from skyvigil.io.tables.table_reading import BLANKS, PLACEHOLDERS, normalize_name

_FLAGS = {"true": 1, "on": 1, "yes": 1, "false": 0, "off": 0, "no": 0}
_COMMA_DECIMAL = r"^-?(\d{1,3}([. ]\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?$"
_COMMA_THOUSANDS = r"^-?[1-9]\d{0,2}([, ]\d{3})+(\.\d+)?$"
_POINT_THOUSANDS = r"^-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"
_QUANTITY = r"^[(<>~$€£]? ?-?[\d.,']+\)? ?[^\d]{0,6}$"
_DECIMAL_MARK_SAMPLE_ROWS = 200
# A column that mixes numbers and words is numeric if it has more distinct numbers than distinct
# words, and more than this count; otherwise the numbers are category codes.
_MAX_FRACTIONAL_CODE_COUNT = 2
_MAX_INTEGER_CODE_COUNT = 12
# Above this count of distinct cells such as `3 V`, the column is a measurement with units.
_MAX_QUANTITY_CATEGORY_COUNT = 20
# Up to this count of distinct words in a numeric column are markers of missing values.
_MAX_MISSING_MARKER_COUNT = 8


def _normalize_text(text: pl.Series) -> pl.Series:
    return text.str.normalize("NFKC").str.replace_all("\N{MINUS SIGN}", "-").str.strip_chars()


def detect_decimal_comma(table: pl.DataFrame) -> bool | None:
    """Whether commas in the table's numbers are decimal marks; None if undetermined."""
    sample = table.gather_every(1 + len(table) // _DECIMAL_MARK_SAMPLE_ROWS)
    texts = [column.alias("text") for column in sample if column.dtype == pl.String]
    if not texts:
        return None
    cell = pl.col("text").str
    comma_count, point_count = (
        _normalize_text(pl.concat(texts))
        .to_frame()
        .select(
            commas=cell.contains(",")
            & cell.contains(_COMMA_DECIMAL)
            & ~cell.contains(_COMMA_THOUSANDS),
            points=cell.contains(r"^-?[\d,]*\.\d+$") & ~cell.contains(_POINT_THOUSANDS),
        )
        .sum()
        .row(0)
    )
    return None if comma_count == point_count else comma_count > point_count


def _create_cell_error(column: pl.Series, is_invalid: pl.Series, cause: str) -> UserError:
    row = is_invalid.arg_true()[0]
    return UserError(f"Column '{column.name}', row {row + 1}: '{column[row]}' {cause}")


def escape_pattern_name(column: pl.Series) -> pl.Series:
    """`column` under a name that prints alike, since polars reads `^g$` as a name pattern."""
    is_pattern = column.name.startswith("^") and column.name.endswith("$")
    return column.alias(column.name + "\N{WORD JOINER}") if is_pattern else column


def _parse_formatted_numbers(
    column: pl.Series, text: pl.Series, decimal_comma: bool | None
) -> pl.Series:
    """Parse numbers with decimal commas or thousands separators, and flags; otherwise null."""
    has_decimal_comma, has_thousands_marks = (
        text.str.contains(_COMMA_DECIMAL),
        text.str.contains(_COMMA_THOUSANDS),
    )
    is_ambiguous = has_decimal_comma & has_thousands_marks & text.str.contains(",")
    if decimal_comma is None and is_ambiguous.any():
        raise UserError(
            f"Column '{column.name}': '{text.filter(is_ambiguous)[0]}' may have a decimal comma "
            "or a thousands comma. Save the table with decimal points and no thousands marks."
        )
    cell = pl.col("text")
    canonical_text = (
        pl.when(has_thousands_marks & ~(is_ambiguous & bool(decimal_comma)))
        .then(cell.str.replace_all("[, ]", ""))
        .when(has_decimal_comma)
        .then(cell.str.replace_all("[. ]", "").str.replace(",", "."))
        .otherwise(
            cell.str.to_lowercase().replace({word: str(value) for word, value in _FLAGS.items()})
        )
    )
    return text.to_frame("text").select(canonical_text.cast(pl.Float64, strict=False)).to_series()


def _parse_numbers(column: pl.Series, decimal_comma: bool | None) -> tuple[pl.Series, pl.Series]:
    """Return a text column's numbers, and its distinct normalized texts that are not numbers."""
    numbers = column.cast(pl.Float64, strict=False)
    if not decimal_comma and numbers.null_count() == column.null_count():
        return numbers, column.clear()
    is_unparsed = numbers.is_null() & column.is_not_null()
    if decimal_comma:
        is_unparsed = is_unparsed | column.str.contains(_POINT_THOUSANDS).fill_null(False)
    if not is_unparsed.any():
        return numbers, column.clear()
    distinct_texts = column.filter(is_unparsed).unique()
    text = _normalize_text(distinct_texts)
    distinct_numbers = text.cast(pl.Float64, strict=False)
    if decimal_comma:
        distinct_numbers = distinct_numbers.set(text.str.contains(_POINT_THOUSANDS), None)
    distinct_numbers = distinct_numbers.fill_null(
        _parse_formatted_numbers(column, text, decimal_comma)
    )
    parsed_numbers = column.replace_strict(
        distinct_texts, distinct_numbers, default=None, return_dtype=pl.Float64
    )
    return parsed_numbers.zip_with(is_unparsed, numbers), text.filter(distinct_numbers.is_null())


def parse_number_text(column: pl.Series, decimal_comma: bool | None) -> pl.Series:
    """A text column as float64, with null for each cell that is not a number."""
    return _parse_numbers(escape_pattern_name(column), decimal_comma)[0]


def parse_number_column(
    column: pl.Series, decimal_comma: bool | None, required: bool
) -> pl.Series | None:
    """A column as float64, with null for what is missing; None if it holds categories.

    Words among numbers, such as `x` or `ERR`, stand for missing values. With `required`, the
    column must hold numbers.
    """
    column = escape_pattern_name(column)
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Float64)
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        raise UserError(f"Column '{column.name}' holds no plain values. Leave it out with ignore=.")
    if column.dtype.is_temporal() and not required:
        return None
    column = column.cast(pl.String)
    numbers, words = _parse_numbers(column, decimal_comma)
    if len(words):
        is_placeholder = words.str.to_lowercase().is_in(PLACEHOLDERS) | words.str.starts_with("#")
        words = words.filter(~is_placeholder)
    if not len(words):
        return numbers
    distinct_numbers = numbers.drop_nulls().unique()
    has_fractions = (distinct_numbers % 1 != 0).any()
    max_code_count = _MAX_FRACTIONAL_CODE_COUNT if has_fractions else _MAX_INTEGER_CODE_COUNT
    is_measured = len(distinct_numbers) > max(len(words), max_code_count)
    has_units = len(words) > _MAX_QUANTITY_CATEGORY_COUNT and words.str.contains(_QUANTITY).all()
    if not (required or is_measured or has_units):
        return None
    invalid_words = (
        words
        if len(words) > _MAX_MISSING_MARKER_COUNT or not numbers.count()
        else words.filter(words.str.contains(r"\d"))
    )
    if len(invalid_words):
        cause = "is not a plain number. Correct or empty the cell, and put units in the header."
        raise _create_cell_error(
            column, _normalize_text(column).is_in(invalid_words.implode()), cause
        )
    return numbers


def normalize_category(text: str) -> str | None:
    """Normalize a category or label's case, spaces and number format; None if it is missing."""
    key = re.sub(r"(?<=\w)\.$", "", normalize_name(text))
    if key in BLANKS:
        return None
    key = {"true": "1", "false": "0"}.get(key, key)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", key)


def parse_category_column(column: pl.Series) -> tuple[pl.Series, dict[str, list[str]]]:
    """Return each row's `normalize_category` key, and each key's spellings by falling count."""
    text = column.cast(pl.String).rename("text")
    counts = text.drop_nulls().value_counts().sort("count", "text", descending=[True, False])
    keys = {spelling: normalize_category(spelling) for spelling in counts["text"]}
    spellings: dict[str, list[str]] = {}
    for spelling, key in keys.items():
        if key is not None:
            spellings.setdefault(key, []).append(unicodedata.normalize("NFC", spelling))
    return text.replace_strict(keys, default=None, return_dtype=pl.String), spellings
