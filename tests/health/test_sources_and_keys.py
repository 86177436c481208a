import json
from datetime import date, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from health_helpers import FAST_OPTIONS, ROLES, ROW, build_pump_table
from polars.testing import assert_frame_equal

from skyvigil import health
from skyvigil.engine.settings import resolve_settings
from skyvigil.health.data.reading import read_telemetry_with_schema, read_training_telemetry
from skyvigil.io.errors import UserError

TEST_TABLE = build_pump_table(seed=1)


def read_times(training_times, new_times=None, name="time"):
    def make_table(times):
        return {name: times, "flow": [0.5 * (-1) ** row for row in range(len(times))]}

    telemetry, schema = read_training_telemetry(
        make_table(training_times), resolve_settings("health/train", {"time": name})
    )
    if new_times is not None:
        telemetry = read_telemetry_with_schema(
            make_table(new_times), schema, resolve_settings("health/table", {})
        )
    return telemetry.time


@pytest.mark.parametrize(
    ("times", "expected_step_s"),
    [
        (["099/23:30:00", "100/00:30:00"], 3600),
        (["99:30:00", "100:30:00"], 3600),
        ([20260228, 20260301], 86400),
        (["2026-11-01 01:30:00 EDT", "2026-11-01 01:30:00 EST"], 3600),
        ([timedelta(hours=1), timedelta(hours=3)], 7200),
    ],
)
def test_clocks_and_dates_are_read_as_seconds(times, expected_step_s):
    assert read_times(times).diff().tolist() == [expected_step_s]


def test_training_decides_whether_plain_numbers_are_dates():
    days = [date(2026, 3, 9), date(2026, 3, 10)]
    assert read_times(days, [46090, 46091]).equal(read_times(days))
    assert read_times([1, 2], [20260309, 20260310]).tolist() == [20260309, 20260310]


@pytest.mark.parametrize("fill_value", [-999, 9.97e36])
def test_fill_value_in_the_time_column_is_rejected(fill_value):
    with pytest.raises(UserError, match=r"row 3: \S+ is a fill value"):
        read_times([1.0, 2.0, fill_value, 4.0])


def test_lazy_frames_lists_of_frames_and_records_give_the_frames_result(pump, tmp_path):
    expected = pump.predict(TEST_TABLE)
    TEST_TABLE[200:].write_csv(tmp_path / "last.csv")
    assert_frame_equal(pump.predict(TEST_TABLE.lazy()), expected)
    assert_frame_equal(pump.predict(TEST_TABLE.to_dicts()), expected)
    parts = [TEST_TABLE[:100], TEST_TABLE[100:200].lazy(), tmp_path / "last.csv"]
    assert_frame_equal(pump.predict(parts).drop("file"), expected)


@pytest.mark.parametrize(
    "source", [7, [TEST_TABLE, object()], [], TEST_TABLE.lazy().select("absent")]
)
def test_invalid_source_raises_a_user_error(pump, source):
    with pytest.raises(UserError):
        pump.predict(source)


def test_keys_keep_their_type_in_python_results(pump, tmp_path):
    table = TEST_TABLE.with_columns(run=(ROW // 50).cast(pl.Int16))
    table.write_csv(tmp_path / "new.csv")
    assert_frame_equal(pump.predict(table).select("run", "time"), table.select("run", "time"))
    assert pump.events(tmp_path / "new.csv").select("run", "start", "end").dtypes == [pl.Int64] * 3
    dated = table.with_columns(
        run=pl.format("00{}", "run"), time=datetime(2026, 3, 9) + pl.duration(seconds="time")
    )
    assert_frame_equal(pump.predict(dated).select("run", "time"), dated.select("run", "time"))


@pytest.mark.parametrize("all_columns_role", ["run", "time", "state", "mode", "flow"])
def test_names_that_polars_reads_as_patterns_are_plain_names(run, all_columns_role):
    table = build_pump_table()
    names = {name: "*" if name == all_columns_role else f"^{name}$" for name in table.columns}
    text = ",".join(names.values()) + "\n" + table.write_csv(include_header=False)
    Path("table.csv").write_text(text, encoding="utf-8")
    roles = {role: names[name] for role, name in ROLES.items()}
    model = health.train("table.csv", **FAST_OPTIONS | {"model": "plsda"}, **roles)
    model.save("model.ckpt")
    frame = pl.DataFrame([column.alias(names[column.name]) for column in table])
    assert model.events(frame).columns[0] == roles["group"]
    assert model.predict(frame).columns[:2] == [roles["group"], roles["time"]]
    run("health", "predict", "table.csv", "checkpoint=model.ckpt", "out=predicted")
    run(
        "health", "evaluate", "table.csv", "checkpoint=model.ckpt", "labels=table.csv", "out=scored"
    )
    assert json.loads(Path("scored/metrics.json").read_text())["f1"] > 0.9
