import numpy as np
import polars as pl
import pytest
import torch
from health_helpers import FAST_OPTIONS, ROLES, ROW, build_pump_table, replace_cells
from polars.testing import assert_frame_equal

from skyvigil import health
from skyvigil.engine.settings import resolve_settings
from skyvigil.health.data.reading import read_training_telemetry

TEST_TABLE = build_pump_table(seed=1)
IS_HOT = TEST_TABLE["state"] == "Hot"


def read_pump_table(table, **options):
    return read_training_telemetry(table, resolve_settings("health/train", ROLES | options))


@pytest.mark.parametrize("fill_value", [-999, -9999, -32768, 65535, 9.97e36, -1e31, -5555])
def test_training_reads_fill_values_as_empty_cells_and_names_them(fill_value):
    telemetry, schema = read_pump_table(
        replace_cells(build_pump_table(), ROW % 20 == 3, fill_value, "flow")
    )
    expected, _ = read_pump_table(replace_cells(build_pump_table(), ROW % 20 == 3, None, "flow"))
    torch.testing.assert_close(telemetry.values, expected.values, equal_nan=True)
    assert schema.profiles["flow"]["fill_values"] == [fill_value]
    assert f"{fill_value:g} in flow" in telemetry.notes[0]


@pytest.mark.parametrize(
    ("missing", "expected_count"), [(None, 15), ("[]", 0), (0, 30), ("[0,-999]", 45)]
)
def test_missing_option_overrides_detection(missing, expected_count):
    table = replace_cells(build_pump_table(), ROW % 20 == 3, -999, "flow")
    table = replace_cells(table, ROW % 10 == 4, 0, "flow")
    telemetry, schema = read_pump_table(table, missing=missing)
    assert telemetry.values[:, schema.channels.index("flow")].isnan().sum() == expected_count


def test_channel_of_fill_values_only_is_excluded_and_reported():
    telemetry, schema = read_pump_table(build_pump_table().with_columns(spare=-9999))
    assert "spare" not in schema.channels
    assert telemetry.notes == ["Left out as holding only fill values: spare."]


@pytest.mark.parametrize("row_count", [1, 300])
@pytest.mark.parametrize("fill_value", [-999, 65535, 9.96921e36, float(np.float32(-999.9))])
def test_fill_value_first_seen_in_prediction_is_missing_in_any_batch(pump, fill_value, row_count):
    filled, empty = (
        replace_cells(TEST_TABLE, ROW % 7 == 0, value, "flow")[:row_count]
        for value in (fill_value, None)
    )
    assert_frame_equal(pump.predict(filled), pump.predict(empty))
    assert pump.predict(filled, missing=[])["novelty"][0] > 100


def test_sentinel_inside_the_training_range_is_a_reading(pump):
    assert pump.read(TEST_TABLE.with_columns(speed=999)).values.isfinite().all()


def test_evaluate_names_fill_values_and_accepts_the_missing_option(pump, run):
    pump.save("model.ckpt")
    replace_cells(TEST_TABLE, ROW % 7 == 0, -1, "flow").write_csv("new.csv")
    summary = run("health", "evaluate", "new.csv", "checkpoint=model.ckpt", "missing=[-1,-2]")
    assert "Fill values read as missing (43): -1 in flow" in summary


def test_one_missing_channel_among_many_never_gives_a_healthy_verdict(spacecraft):
    table, _ = health.simulate(runs=6, rows=80, faults=["gyro_bias"], min_severity=0.3, seed=9)
    predictions = spacecraft.predict(table.with_columns(gyro_spare_deg_s=None))
    assert "healthy" not in predictions["verdict"]
    assert predictions["p_fault"].min() >= spacecraft.card["thresholds"][0]


@pytest.mark.parametrize("missing_fraction", [0.03, 1.0])
def test_imputation_raises_no_false_alarms(spacecraft, missing_fraction):
    table, _ = health.simulate(runs=12, rows=80, seed=9)
    table, rng = table.filter(fault="nominal"), np.random.default_rng(0)
    for name in spacecraft.schema.channels:
        is_missing = pl.Series(rng.random(len(table)) < missing_fraction) & (ROW % 80 > 20)
        table = replace_cells(table, is_missing, None, name)
    assert (spacecraft.predict(table)["verdict"] == "faulty").mean() < 0.04


def test_alarm_persists_while_its_channel_is_missing(pump):
    is_late = IS_HOT & (TEST_TABLE["time"] >= 400)
    predictions = pump.predict(replace_cells(TEST_TABLE, is_late, None, "temp °C"))
    assert predictions.filter(is_late).select("label", "verdict").unique().rows() == [
        ("Hot", "faulty")
    ]
    assert (predictions.filter(TEST_TABLE["state"] == "ok")["verdict"] == "faulty").mean() < 0.03


def test_slow_channel_is_held_until_its_next_reading_is_overdue():
    def make_table(seed):
        table = (
            build_pump_table(1500, seed, runs=1)
            .filter(state="ok")
            .select("time", "speed", "flow", "noise")
        )
        return replace_cells(table, ROW % 5 > 0, None, "noise")

    model = health.train(make_table(0), time="time")
    verdicts = model.predict(replace_cells(make_table(1), ROW > 600, None, "noise"))["verdict"]
    assert (verdicts[:600] == "healthy").mean() > 0.9
    assert "healthy" not in verdicts[621:]


def test_outage_in_training_does_not_reduce_accuracy():
    table = replace_cells(build_pump_table(), ROW.is_between(100, 125), -999, "temp °C")
    model = health.train(table, **FAST_OPTIONS, **ROLES)
    assert (model.predict(TEST_TABLE)["label"] == TEST_TABLE["state"]).mean() > 0.97
