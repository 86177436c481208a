import gzip
from datetime import datetime, timedelta

import polars as pl
import pytest
import torch
from health_helpers import build_pump_table

from skyvigil.engine.settings import resolve_settings
from skyvigil.health.data.labels import find_classes, match_classes, read_label_column
from skyvigil.health.data.reading import read_telemetry_with_schema, read_training_telemetry
from skyvigil.io.errors import UserError

TABLE = build_pump_table(120, runs=3).with_columns(
    time=pl.Series([datetime(2026, 3, 12) + timedelta(minutes=37 * row) for row in range(120)])
)
TEXT = TABLE.write_csv(datetime_format="%Y-%m-%dT%H:%M:%S")
HEADER, _, BODY = TEXT.partition("\n")


def read_labelled(source, **options):
    roles = {"target": "state", "group": "run", "time": "time"}
    telemetry, schema = read_training_telemetry(
        source, resolve_settings("health/train", roles | options)
    )
    labels = find_classes(read_label_column(telemetry, schema, None), None, telemetry.notes)
    return telemetry, schema, labels


def assert_reads_as_reference(source, **options):
    (actual, _, labels), (expected, _, truth) = (
        read_labelled(source, **options),
        read_labelled(TABLE),
    )
    torch.testing.assert_close(actual.to("cpu"), expected.to("cpu"))
    assert labels.classes == truth.classes == ["ok", "Hot", "leak"]
    assert labels.codes.equal(truth.codes)


FORMAT_VARIANTS = {
    "plain.csv": TEXT.encode(),
    "packed.CSV.gz": gzip.compress(TEXT.encode()),
    "tabs.tsv": TABLE.write_csv(separator="\t").encode(),
    "german.csv": TABLE.write_csv(
        separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M"
    ).encode("cp1252"),
    "quoted_commas.csv": TABLE.write_csv(decimal_comma=True).encode(),
    "american.csv": TABLE.write_csv(datetime_format="%m/%d/%Y %I:%M %p").encode(),
    "day_of_year.csv": TABLE.write_csv(datetime_format="%Y-%jT%H:%M:%SZ").encode(),
    "windows.csv": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": TABLE.write_csv(separator="\t").encode("utf-16"),
    "title.csv": f"Pump log, March\n\n{TEXT}".encode(),
    "empty_rows.csv": TEXT.replace("\npass 1", "\n\n,,,,,,,,,\npass 1").encode(),
    "repeated_header.csv": TEXT.replace("\npass 2", f"\n{HEADER}\npass 2", 1).encode(),
    "units_row.csv": f"{HEADER}\n,UTC,rpm,l/s,C,,,,,\n{BODY}".encode(),
    "capitals.csv": f"{HEADER.upper()}\n{BODY.replace('true', 'TRUE')}".encode(),
    "dashes_for_units.csv": f"{HEADER}\n,,-,-,-,-,,,-,\n{BODY}".encode(),
    "true_minus.csv": TEXT.replace(",-", ",\N{MINUS SIGN}").encode(),
    "label_with_period.csv": TEXT.replace(",ok", ",ok.", 1).encode(),
    "padded.csv": TEXT.replace(",", " , ").encode(),
}


@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_file_format_variants_give_the_same_telemetry(name, tmp_path):
    (tmp_path / name).write_bytes(FORMAT_VARIANTS[name])
    assert_reads_as_reference(tmp_path / name)


def test_parquet_excel_headerless_text_and_multiple_files_are_read(tmp_path):
    TABLE.write_parquet(tmp_path / "t.parquet")
    TABLE.write_excel(tmp_path / "t.xlsx", position="B3")
    (tmp_path / "t.txt").write_text(BODY)
    (tmp_path / "parts").mkdir()
    TABLE[:50].write_csv(tmp_path / "parts" / "a.csv")
    TABLE[50:, ::-1].write_parquet(tmp_path / "parts" / "b.parquet")
    for source in ("t.parquet", "t.xlsx", "parts"):
        assert_reads_as_reference(tmp_path / source)
    assert_reads_as_reference(tmp_path / "t.txt", columns=f"[{HEADER}]")


def test_labels_in_another_case_or_with_spaces_are_one_class():
    odd = pl.int_range(pl.len()) % 9 == 0
    table = TABLE.with_columns(
        state=pl.when(odd).then(pl.col("state").str.to_uppercase() + " ").otherwise("state")
    )
    assert_reads_as_reference(table)
    assert "Read 'LEAK ' as the label 'leak'." in read_labelled(table)[0].notes


def test_counters_ids_and_empty_columns_are_excluded_and_reported():
    row = pl.int_range(pl.len())
    telemetry, schema, _ = read_labelled(
        TABLE.with_columns(index=row, id="#a" + row.cast(str) + "b", void=None)
    )
    assert not {"index", "id", "void"} & set(schema.channels)
    assert "index" in " ".join(telemetry.notes)


def test_placeholders_are_missing_values(tmp_path):
    marked = (
        pl.when(pl.int_range(pl.len()) % 4 == 0)
        .then(pl.lit("x"))
        .otherwise(pl.col("flow").cast(str))
    )
    telemetry, schema, _ = read_labelled(TABLE.with_columns(flow=marked))
    assert telemetry.values[:, schema.channels.index("flow")].isnan().sum() == 30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (f"{HEADER.replace('noise,', '')}\n{BODY}", "shifted"),
        (f"{HEADER.replace('noise', 'flow')}\n{BODY}", "2 columns named 'flow'"),
        (TEXT.replace("2026-03-12T00:37:00", "soon"), "row 2: 'soon' is not a valid time"),
        (TEXT.replace(f",{TABLE['speed'][3]},", ",15OO.1,"), "row 4: '15OO.1' is not a plain"),
        (
            TABLE.with_columns(pl.col("time").dt.offset_by("-9d")).write_csv(
                datetime_format="%d/%m/%Y %H:%M"
            ),
            "day and month",
        ),
        (TABLE.write_csv(datetime_format="%y-%m-%d %H:%M"), "day and year"),
    ],
    ids=["empty", "header", "shifted", "twice", "time", "number", "dates", "years"],
)
def test_invalid_table_raises_user_error_with_cause(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_labelled(tmp_path / "t.csv")


def test_a_missing_column_is_named_at_prediction():
    with pytest.raises(UserError, match="needs the column 'flow'"):
        read_telemetry_with_schema(
            TABLE.drop("flow"), read_labelled(TABLE)[1], resolve_settings("health/table", {})
        )


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("header", [True, False])
def test_stored_column_names_need_no_labels_and_a_header_overrides_them(labelled, header, tmp_path):
    (tmp_path / "old.txt").write_text(BODY)
    expected, schema, _ = read_labelled(tmp_path / "old.txt", columns=TABLE.columns)
    test_table = TABLE if labelled else TABLE.drop("state")
    (test_table[:, ::-1] if header else test_table).write_csv(
        tmp_path / "new.txt", include_header=header
    )
    actual = read_telemetry_with_schema(
        tmp_path / "new.txt", schema, resolve_settings("health/table", {})
    )
    assert actual.values.equal(expected.values)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,b,c\nNaN,NaN,NaN\n1,2,3\n4,5,6\n7,8,9\n", None),
        ("1,,\n1,2,3\n4,5,6\n7,8,9\n", "[a,b,c]"),
        ("on,day,ok\noff,day,ok\non,night,ok\noff,night,hot\n", "[a,b,c]"),
    ],
    ids=["missing", "sparse", "words"],
)
def test_atypical_first_data_row_is_kept(text, columns, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    settings = resolve_settings("health/train", {"columns": columns})
    assert len(read_training_telemetry(tmp_path / "t.csv", settings)[0].values) == 4


def test_dates_and_jittery_clocks_are_not_channels():
    clock = 1.7e9 + 10 * pl.int_range(pl.len()) + pl.col("noise") / 10
    table = TABLE.with_columns(day=pl.col("time").dt.date(), clock=clock)
    assert "Left out as a counter or clock: day, clock." in read_labelled(table)[0].notes


def test_rows_without_a_label_can_be_the_healthy_ones():
    column = pl.Series("state", ["NA", None, "leak"])
    with pytest.raises(UserError, match="or to NA"):
        find_classes(column, None, [])
    labels = find_classes(column, "NA", [])
    assert labels.classes == ["NA", "leak"]
    assert labels.codes.tolist() == [0, 0, 1]
    assert match_classes(column, labels.classes).codes.equal(labels.codes)


def test_a_pandas_frame_needs_no_pyarrow():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(TABLE.to_dict(as_series=False)).set_index("time")
    assert_reads_as_reference(
        frame.astype({"mode": "category", "constant": "Int64", "valve": "boolean"})
    )


@pytest.mark.parametrize(
    "texts",
    [
        ["2026-03-09T04:05:06.25Z", "2026-03-09 06:05:07.25+02:00"],
        ["2026-03-09T04:05:06.25Z", "2026-03-09T04:05:07.25"],
        ["2026-03-09T04:05:06.25Z", "9 March 2026 04:05:07.25"],
    ],
)
def test_mixed_time_spellings_read_as_unix_seconds(texts):
    start_s = datetime.fromisoformat(texts[0]).timestamp()
    settings = resolve_settings("health/train", {"time": "time"})
    telemetry, _ = read_training_telemetry({"time": texts, "flow": [1.5, 2.5]}, settings)
    assert telemetry.time.tolist() == [start_s, start_s + 1]
