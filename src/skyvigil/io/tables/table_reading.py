"""Reading a table from a file: its encoding, separator, header and units.

`column_parsing.py` parses the text of the cells.
"""

import csv
import functools
import io
import itertools
import re
import tempfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import polars as pl

from skyvigil.io.decompression import check_zip_size, read_bytes
from skyvigil.io.errors import UserError
from skyvigil.io.memory import require_memory
from skyvigil.io.tables.unit_rows import clean_unit, is_units_above

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", ".dat", *PARQUET, *WORKBOOKS)
BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "?")
PLACEHOLDERS = (*BLANKS, "x", "-", "--", "---", "none", "nat", "missing")
# A row of missing values is data. A dash is excluded: it is also the unit of a dimensionless value.
_MISSING_VALUE_WORDS = {*PLACEHOLDERS, "inf", "-inf"} - {"-"}
_HEAD_ROWS = 200
_SNIFFED_ROWS = 60
_HEADER_SEARCH_ROWS = 60
# A file is whitespace-aligned if more than this fraction of its first rows, less an allowance for
# title rows, have the same field count.
_ALIGNED_ROW_FRACTION = 0.8
_TITLE_ROW_ALLOWANCE = 3
# A row with fewer non-empty cells is a title, unless the table itself is narrower.
_MIN_HEADER_CELLS = 3
_BYTES_PER_CELL = 40
_BYTES_PER_TYPED_CELL = 16
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_NUMBER_STARTS = frozenset("-0123456789")


class NoHeaderError(UserError):
    """A file has no row that names its columns."""


def normalize_name(name: str) -> str:
    """Normalize `name`: NFKC, casefold, and collapse underscores and whitespace."""
    spaced = unicodedata.normalize("NFKC", name).replace("_", " ").replace("\0", " ")
    return " ".join(spaced.split()).casefold()


def match_names(expected_names: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Map each of `expected_names` to its exact or else normalized match in `names`, if any."""
    requested_names, available_names = list(expected_names), set(names)
    names_by_normalized = {
        normalize_name(name): name for name in sorted(available_names.difference(requested_names))
    }
    matches = {
        name: name if name in available_names else names_by_normalized.get(normalize_name(name))
        for name in requested_names
    }
    return {name: match for name, match in matches.items() if match is not None}


def _convert_workbook_to_csv(path: Path, sheet: str | None) -> bytes:
    import python_calamine

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_zip_size(path, archive)
        with python_calamine.load_workbook(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False)
                for name in workbook.sheet_names
            }
            names = [name for name, worksheet in sheets.items() if worksheet.height > 1]
            selected_names = names if sheet is None else list(match_names([sheet], names).values())
            if len(selected_names) != 1:
                name_list = ", ".join(names) or "none"
                raise UserError(
                    f"{path}: name one sheet with sheet=. Those with data: {name_list}."
                )
            rows = sheets[selected_names[0]].to_python()
    except (
        python_calamine.CalamineError,
        zipfile.BadZipFile,
        NotImplementedError,
        UnicodeDecodeError,
    ) as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it again.") from error
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode()


def read_text(path: Path) -> bytes:
    """Read the file as UTF-8 with LF line endings."""
    content = read_bytes(path)
    if not content.isascii():
        import charset_normalizer

        # Use the first valid encoding: the library's ranking can prefer a wrong one to UTF-8.
        encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
        candidates = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=100)
        decoded = min(
            candidates, key=lambda candidate: encodings.index(candidate.encoding), default=None
        )
        if decoded is None:
            raise UserError(f"{path} is not text. Save it as UTF-8 CSV.")
        content = str(decoded).encode()
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


def _replace_decimal_commas(line: bytes) -> bytes:
    """Replace decimal commas, which the sniffer would count as separators below a title row."""
    converted_line = re.sub(rb"(?<=\d),(?=\d)", b".", line) if re.search(rb"[;\t|]", line) else line
    return line if b"," in converted_line else converted_line


@functools.lru_cache(16)
def _detect_separator(lines: bytes) -> str:
    import duckdb

    with tempfile.TemporaryDirectory() as temporary_directory, duckdb.cursor() as connection:
        sample_path = Path(temporary_directory, "head.csv")
        sample_path.write_bytes(lines)
        options = "all_varchar = true, header = false, null_padding = true, comment = ''"
        query = f"select Delimiter from sniff_csv(?, {options})"
        try:
            return str(connection.execute(query, [str(sample_path)]).fetchall()[0][0])
        except duckdb.Error as error:
            raise csv.Error("its separators and quotes are inconsistent") from error


def _parse_grid(content: bytes) -> pl.DataFrame:
    """Read every cell as text, including title rows."""
    head = list(itertools.islice(io.BytesIO(content), _HEAD_ROWS))
    # Replace each number by 0, so that files of one layout share a cached sniffer result.
    lines = b"".join(map(_replace_decimal_commas, head[:_SNIFFED_ROWS]))
    separator = _detect_separator(re.sub(rb"-?\d[\d.]*(?:e[-+]?\d+)?", b"0", lines))
    if 2 * sum(separator.encode() in line for line in head) < sum(
        map(bool, map(bytes.split, head))
    ):
        # Columns aligned by runs of spaces, or a single column.
        field_counts = Counter(len(line.split()) for line in head if line.strip())
        aligned_row_count = field_counts.most_common(1)[0][1]
        is_aligned = aligned_row_count > _ALIGNED_ROW_FRACTION * len(head) - _TITLE_ROW_ALLOWANCE
        if is_aligned and _NUMBER.search(head[-1].decode() + head[0].decode()):
            content, separator = (
                b"\n".join(b"\t".join(line.split()) for line in io.BytesIO(content)),
                "\t",
            )
            head = list(itertools.islice(io.BytesIO(content), _HEAD_ROWS))
    width = max(map(len, csv.reader(map(bytes.decode, head), delimiter=separator)))
    require_memory(content.count(b"\n") * width * _BYTES_PER_CELL, "The table", "Use fewer rows.")
    return pl.read_csv(
        content,
        has_header=False,
        separator=separator,
        schema={f"column_{index}": pl.String for index in range(width)},
        missing_columns="insert",
    )


def _is_header_candidate(row: Sequence[str]) -> bool:
    """Whether a row could be a header: mostly words, or columns numbered in order."""
    numbers = [cell for cell in row if _NUMBER.fullmatch(cell)]
    consecutive_numbers = [str(index) for index in range(len(numbers) + 1)]
    return 2 * len(numbers) < sum(map(bool, row)) or numbers in (
        consecutive_numbers[:-1],
        consecutive_numbers[1:],
    )


def _is_names_row(rows: list[list[str]]) -> bool:
    """Whether the first of two rows has distinct words only, above a row that has numbers."""
    if len(rows) < 2 or not any(map(_NUMBER.fullmatch, rows[1])):
        return False
    words = [cell.lower() for cell in rows[0] if cell]
    is_gap_row = all(word in _MISSING_VALUE_WORDS or word == "-" for word in words)
    return not (is_gap_row or any(map(_NUMBER.fullmatch, words))) and len(words) == len(set(words))


def _find_header_row(head: list[list[str]], expected: Collection[str]) -> int | None:
    """Return the index of the row with most `expected` names, or of the first nearly full one."""
    expected_names = set(map(normalize_name, expected))
    cell_counts = [sum(map(bool, row)) for row in head]
    if expected_names:
        is_numbered = any(name[:1] in _NUMBER_STARTS for name in expected_names)
        match_counts = [
            len(
                expected_names
                & {
                    normalize_name(cell)
                    for cell in row
                    if is_numbered or cell[:1] not in _NUMBER_STARTS
                }
            )
            for row in head[:_HEADER_SEARCH_ROWS]
        ]
        if max(match_counts):
            best_rows = [
                row for row, count in enumerate(match_counts) if count == max(match_counts)
            ]
            return max(
                best_rows, key=lambda row: (_is_header_candidate(head[row]), cell_counts[row])
            )
    min_cell_count = min(max(cell_counts), max(_MIN_HEADER_CELLS, max(cell_counts) // 2 + 1))
    first_index = next(row for row, count in enumerate(cell_counts) if count >= min_cell_count)
    if not _is_header_candidate(head[first_index]):
        return None
    has_units = _is_names_row(head[first_index + 1 : first_index + 3]) and is_units_above(
        *head[first_index:][:2]
    )
    return first_index + has_units


def _map_column_names(path: Path, header: list[str], body: pl.DataFrame) -> dict[str, str]:
    """Map the grid's columns that belong to the table to their names."""
    unnamed_indices = [
        index
        for index, name in enumerate(header)
        if not name and (body[:, index].str.strip_chars() != "").any()
    ]
    # An unnamed first column is the row index that pandas and R write.
    if unnamed_indices and unnamed_indices != [0]:
        raise UserError(
            f"{path}: the header has {sum(map(bool, header))} names, but column "
            f"{unnamed_indices[-1] + 1} has values and no name, so the names may be shifted. "
            "Correct the header, or name every column with columns=[...]."
        )
    return {column: name for column, name in zip(body.columns, header, strict=True) if name}


def _is_units_row(body: pl.DataFrame) -> bool:
    """Whether the first row has words, and no numbers, where the next rows have numbers."""
    if len(body) < 2:
        return False
    first_row, *next_rows = [[(cell or "").strip() for cell in row] for row in body.head(4).rows()]
    cells_above_numbers = [
        cell
        for index, cell in enumerate(first_row)
        if all(_NUMBER.fullmatch(row[index]) for row in next_rows)
    ]
    has_no_numbers = not any(
        _NUMBER.fullmatch(cell) or re.search(r"\d\d", cell) for cell in first_row
    )
    return has_no_numbers and any(
        cell.lower() not in _MISSING_VALUE_WORDS for cell in cells_above_numbers
    )


def _drop_non_data_rows(body: pl.DataFrame, header: list[str]) -> pl.DataFrame:
    """Drop the empty rows, comment lines and repeated headers from `body`."""
    first_cell = pl.first().str.strip_chars().fill_null("")
    is_candidate = body.select(
        (first_cell == header[0]) | first_cell.str.contains("^(#|```|$)")
    ).to_series()
    candidate_indices = is_candidate.arg_true()
    if not len(candidate_indices):
        return body
    cells = [pl.col(name).str.strip_chars().fill_null("") for name in body.columns]
    is_header = pl.all_horizontal(cell == name for cell, name in zip(cells, header, strict=True))
    is_blank = pl.all_horizontal(
        cells[0].str.contains("^(#.*|```.*|)$"), *(cell == "" for cell in cells[1:])
    )
    return body.filter(
        ~is_candidate.scatter(
            candidate_indices, body[candidate_indices].select(is_header | is_blank).to_series()
        )
    )


def _find_optional_header(head: list[list[str]], columns: Sequence[str]) -> int | None:
    """Return the index of the header row, or None if the file has no header."""
    header_index = _find_header_row(head, columns)
    if header_index is None or normalize_name(columns[0]) == normalize_name(head[header_index][0]):
        return header_index
    words = [normalize_name(cell) for cell in head[header_index] if cell]
    if any(map(_NUMBER.fullmatch, words)) or set(words) <= set(PLACEHOLDERS):
        return None
    # A first row of words is data if one of its cells recurs in the same column.
    has_recurring_cell = any(
        cell and cell == lower_cell
        for row in head[header_index + 1 :]
        if row != head[header_index]
        for cell, lower_cell in zip(head[header_index], row, strict=True)
    )
    return None if has_recurring_cell else header_index


def _select_layout(head: list[list[str]], layouts: Sequence[Sequence[str]]) -> Sequence[str] | None:
    """Return the layout with the file's width; None if the file's header names its columns."""
    used_indices = {index for row in head for index, cell in enumerate(row) if cell}
    header_index = _find_optional_header(head, layouts[0])
    if (
        header_index is not None
        and match_names(layouts[0], head[header_index])
        and all(head[header_index][index] for index in used_indices - {0})
    ):
        return None
    # An empty last column is indistinguishable from a trailing separator on each line.
    widths = len(head[0]), max(used_indices) + 1
    return next((names for width in widths for names in layouts if len(names) == width), layouts[0])


def _extract_table(
    path: Path,
    grid: pl.DataFrame,
    expected: Collection[str],
    columns: Sequence[str] | None,
    layouts: Sequence[Sequence[str]],
) -> tuple[pl.DataFrame, dict[str, str]]:
    head = [[(cell or "").strip() for cell in row] for row in grid.head(_HEAD_ROWS).rows()]
    if not any(map(any, head)):
        raise UserError(f"{path} has nothing in its first {len(head)} rows.")
    if not columns and layouts:
        columns = _select_layout(head, layouts)
    if not columns:
        header_index = _find_header_row(head, expected)
        if header_index is None:
            raise NoHeaderError(f"{path} has no header row. Name its columns with columns=[...].")
        body = _drop_non_data_rows(grid[header_index + 1 :], head[header_index])
        names = _map_column_names(path, head[header_index], body)
    else:
        max_cell_count = max(sum(map(bool, row)) for row in head)
        # A sparse first row is a title, unless it begins with a number or a date.
        start_index = next(
            row
            for row, cells in enumerate(head)
            if 2 * sum(map(bool, cells)) > max_cell_count or re.match(r"[-+.]?\d", "".join(cells))
        )
        header_index = _find_optional_header(head, columns)
        body = grid[start_index if header_index is None else header_index + 1 :]
        body = _drop_non_data_rows(
            body, [""] * grid.width if header_index is None else head[header_index]
        )
        used_column_count = max(
            (index + 1 for index in range(body.width) if body[:, index].count()), default=0
        )
        if not used_column_count <= len(columns) <= body.width:
            raise UserError(
                f"{path} has {used_column_count} columns, but columns= names {len(columns)}."
            )
        names = dict(zip(body.columns, columns, strict=False))
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path} has {count} columns named '{name}'. Rename all but one.")
    table = pl.DataFrame([body[column].alias(name) for column, name in names.items()])
    unit_cells: Sequence[str | None] = ()
    if _is_units_row(table):
        unit_cells, table = body.row(0), table[1:]
    elif header_index and is_units_above(head[header_index - 1], head[header_index]):
        unit_cells = head[header_index - 1]
    cells_by_column = dict(zip(body.columns, unit_cells, strict=False))
    units = {name: clean_unit(cells_by_column.get(column) or "") for column, name in names.items()}
    return table, {name: unit for name, unit in units.items() if unit}


def _read_parquet(path: Path) -> pl.DataFrame:
    with path.open("rb") as file:
        # A few kilobytes of run-length encoding can hold billions of cells.
        lazy_table = pl.scan_parquet(file)
        cell_count = lazy_table.select(pl.len()).collect().item() * len(lazy_table.collect_schema())
        require_memory(cell_count * _BYTES_PER_TYPED_CELL, str(path), "Use fewer rows.")
        return lazy_table.collect()


def read_table_with_units(
    path: Path,
    expected: Collection[str] = (),
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    layouts: Sequence[Sequence[str]] = (),
) -> tuple[pl.DataFrame, dict[str, str]]:
    """As `read_table`, with the units that a row above or below the header states, by name."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    try:
        if path.suffix.lower() in PARQUET:
            return _read_parquet(path), {}
        is_workbook = path.suffix.lower() in WORKBOOKS
        content = _convert_workbook_to_csv(path, sheet) if is_workbook else read_text(path)
        if not re.search(rb"[^\s,;|]", content):
            raise UserError(f"{path} is empty.")
        return _extract_table(path, _parse_grid(content), expected, columns, layouts)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, csv.Error) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read as a table: {cause}") from error


def read_table(
    path: Path,
    expected: Collection[str] = (),
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    layouts: Sequence[Sequence[str]] = (),
) -> pl.DataFrame:
    """The table in a text file or workbook, as text; or in a Parquet file, as it is stored.

    Args:
        expected: names that distinguish the header from a title above it.
        columns: names for a file that has no header, or that replace its header.
        sheet: the sheet of a workbook; required if several contain data.
        layouts: lists like `columns`, of different lengths; a file's header takes precedence.
    """
    return read_table_with_units(path, expected, columns, sheet, layouts)[0]


def read_columns(
    path: Path, required_columns: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Read columns of a small table as text. `required_columns` maps keys to accepted names."""
    table = read_table(path, [name for names in required_columns.values() for name in names])
    matched_names = {
        key: list(match_names(names, table.columns).values())
        for key, names in (dict(required_columns) | {key: [key] for key in optional}).items()
    }
    if not all(matched_names[key] for key in required_columns):
        raise UserError(
            f"{path} needs a header row with the columns {', '.join(required_columns)}."
        )
    return {
        key: table[names[0]].alias(key).cast(pl.String).str.strip_chars().fill_null("").to_list()
        if names
        else [""] * len(table)
        for key, names in matched_names.items()
    }
