import csv
import gzip
import io
import tempfile
import zipfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skyvigil.io import decompression
from skyvigil.io.csv_writing import write_table
from skyvigil.io.errors import UserError
from skyvigil.io.memory import read_cgroup_limits_bytes
from skyvigil.io.tables.column_parsing import detect_decimal_comma, parse_number_column
from skyvigil.io.tables.table_reading import read_table, read_table_with_units
from skyvigil.io.tables.time_columns import parse_time_column

NAMES = ["time", "Température", "bus voltage", "^g$", "*", "a.b[0]", "ch10"]
UNITS = ["s", "°C", "V", "m/s^2", "-", "deg", "rpm"]
NUMBERS = st.floats(-1e6, 1e6).map(lambda value: round(value, 4))


@st.composite
def draw_saved_table(draw):
    """Column names, rows of numbers, and the bytes of one way to save them."""
    indices = draw(st.lists(st.integers(0, len(NAMES) - 1), min_size=3, max_size=6, unique=True))
    names = [NAMES[index] for index in indices]
    row = st.lists(NUMBERS, min_size=len(names), max_size=len(names))
    rows = draw(st.lists(row, min_size=3, max_size=6))
    separator = draw(st.sampled_from(",;\t|"))
    decimal_mark = draw(st.sampled_from(".,")) if separator != "," else "."
    units = [UNITS[index] for index in indices]
    lines = draw(st.sampled_from([[], [["Bench test 7"]], [["Export"], []]])).copy()
    lines += draw(st.sampled_from([[names], [names, units], [units, names]]))
    for values in rows:
        lines += [[f"{value:.4f}".replace(".", decimal_mark) for value in values]]
        lines += draw(st.sampled_from([[], [], [[]], [[""] * len(names)]]))
    text = io.StringIO()
    line_ending, quoting = draw(st.sampled_from(["\n", "\r\n"])), draw(st.sampled_from([0, 1]))
    csv.writer(text, delimiter=separator, lineterminator=line_ending, quoting=quoting).writerows(
        lines
    )
    content = text.getvalue().encode(
        draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    )
    return names, rows, gzip.compress(content) if draw(st.booleans()) else content


@given(draw_saved_table())
def test_a_table_reads_back_equal_however_it_is_saved(saved):
    names, rows, content = saved
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        path.write_bytes(content)
        table = read_table(path)
        assert path.read_bytes() == content
    assert table.columns == names
    columns = [
        parse_number_column(column, detect_decimal_comma(table), True).to_list() for column in table
    ]
    assert [list(row) for row in zip(*columns, strict=True)] == rows


@given(st.lists(st.tuples(st.text("ab=+-@1 ,\"'\n\té", max_size=5), st.floats()), max_size=5))
def test_a_written_table_reads_back_with_no_formula(rows):
    table = pl.DataFrame(rows, {"=name": pl.String, "^g$": pl.Float64}, orient="row")
    with tempfile.TemporaryDirectory() as directory:
        write_table(path := Path(directory, "table.csv"), table)
        with path.open(newline="", encoding="utf-8") as file:
            header, *written_rows = csv.reader(file)
    assert header == ["'=name", "^g$"]
    for (text, number), (written_text, written_number) in zip(rows, written_rows, strict=True):
        assert written_text in (text, "'" + text)
        assert not written_text.startswith(tuple("=+-@\t")) or set(written_text[1:]) == {"1"}
        assert written_number == "" if number != number else float(written_number) == number


@pytest.mark.parametrize("lines", [["#[s],kt", "t,^g$"], ["t,^g$", "(s),kt"]])
def test_units_are_read_from_the_row_above_or_below_the_names(tmp_path, lines):
    (tmp_path / "a.csv").write_text("\n".join([*lines, "00:00:01,2", "00:00:02,3"]))
    table, units = read_table_with_units(tmp_path / "a.csv")
    assert units == {"t": "s", "^g$": "kt"}
    assert parse_time_column(table["^g$"], None).values.to_list() == [2, 3]


def test_highly_compressed_files_are_refused_before_they_are_unpacked(tmp_path):
    # 64 GB from 1,000 gzip members, and a workbook that declares 300 MB.
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(bytes(1 << 26)) * 1000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(300_000_000))
    for name in ("a.csv.gz", "a.xlsx"):
        with pytest.raises(UserError, match="unpacks to more than 400 times"):
            read_table(tmp_path / name)


def test_content_beyond_the_memory_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decompression, "get_memory_limit_bytes", lambda: 1_000_000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 100_000))
    with pytest.raises(UserError, match="Split it into smaller files"):
        read_table(tmp_path / "a.csv.gz")


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected"),
    [
        ("0::/", {"memory.max": "2000\n"}, [2000]),
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": "3000\n"}, [3000]),
        ("4:memory:/docker/abc\n3:cpu:/x", {"memory/memory.limit_in_bytes": "4000\n"}, [4000]),
    ],
)
def test_container_limits_are_read_from_cgroups(tmp_path, membership, limit_files, expected):
    for name, text in (limit_files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(read_cgroup_limits_bytes(tmp_path / "membership", tmp_path)) == expected


def test_workbook_with_a_damaged_zip_directory_is_refused(tmp_path):
    member = zipfile.ZipInfo("xl/workbook.xml")
    member.extract_version = 185
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr(member, "")
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        read_table(tmp_path / "a.xlsx")
