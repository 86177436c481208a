from datetime import datetime, timedelta

import polars as pl
import pytest
from health_helpers import FAST_OPTIONS, ROW, build_pump_table

from skyvigil import health
from skyvigil.engine.settings import resolve_settings
from skyvigil.health.data.labels import find_classes, read_label_column
from skyvigil.health.data.reading import read_training_telemetry
from skyvigil.health.training.evaluation import score_diagnoser
from skyvigil.io.errors import UserError

HEALTH_NAMES = "healthy is_ok isOK ISOK passed PASS valid Battery-Good in_spec no_fault fault_free"
HEALTH_NAMES += " not_failed ok_flag status_ok within_limits is_not_faulty v_out_ok faultless"
FAULT_NAMES = "fault anomaly is_anomalous not_ok NotOK NOK unhealthy invalid abnormal off_nominal"
FAULT_NAMES += " in_fault out_of_range"
FAULT_NAMES += " out_of_spec fault_no has_error fault_status Machine_failure not_passed over_limits"


def find_healthy_label(name, labels, healthy=None):
    return find_classes(pl.Series(name, labels), healthy, []).classes[0]


@pytest.mark.parametrize(("true", "false"), [("True", "False"), ("1.0", "0.0"), ("Y", "N")])
@pytest.mark.parametrize("true_count", [1, 9])
def test_column_name_sets_the_polarity_of_a_flag(true, false, true_count):
    labels = [true] * true_count + [false] * (10 - true_count)
    for names, expected in [(HEALTH_NAMES, true), (FAULT_NAMES, false)]:
        assert {n: find_healthy_label(n, labels) for n in names.split()} == dict.fromkeys(
            names.split(), expected
        )


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("status", ["FAIL", "PASS"], "PASS"),
        ("healthy", ["bad", "good"], "good"),
        ("healthy", ["True"], "True"),
        ("state", ["0", "1", "2"], "0"),
        ("state", ["none", "leak"], "none"),
        ("label", ["0", "1"], "0"),
        ("leak", ["0", "0", "0", "1"], "0"),
    ],
)
def test_values_determine_the_healthy_label(name, labels, expected):
    assert find_healthy_label(name, labels) == expected


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("status", ["0", "0", "0", "1"]),
        ("health", ["0", "1"]),
        ("pass_fail", ["0", "1"]),
        ("label", ["0", "1", "1", "1"]),
        ("gesund", ["0", "1", "1"]),
        ("valid", ["0", "1", "2"]),
        ("anomaly", ["-1", "1"]),
    ],
)
def test_ambiguous_polarity_requires_the_healthy_option(name, labels):
    with pytest.raises(UserError, match="set healthy="):
        find_healthy_label(name, labels)
    assert find_healthy_label(name, labels, healthy=1) == "1"


def test_health_flag_trains_and_is_scored_against_a_fault_flag():
    table = build_pump_table().select("temp °C", "noise", is_ok=pl.col("state") != "Hot")
    model = health.train(table, target="is_ok", **FAST_OPTIONS)
    assert (model.predict(table)["verdict"] == "faulty").equals(~table["is_ok"])
    telemetry = model.read(table.with_columns(anomaly=~pl.col("is_ok")))
    settings = resolve_settings("health/evaluate", {"target": "anomaly"})
    assert (
        score_diagnoser(model, telemetry, model.predict_diagnosis(telemetry), settings)[0]["f1"]
        == 1
    )


@pytest.mark.parametrize(
    "spelling",
    [
        pl.col("time").dt.strftime("%m/%d/%Y %I:%M %p"),
        pl.col("time").dt.offset_by("2h").dt.strftime("%FT%T+02:00"),
        pl.col("time").dt.epoch("ms"),
        (pl.col("time").dt.epoch("s") / 86400 + 25569).round(5),
    ],
    ids=["american", "offset", "unix_ms", "spreadsheet"],
)
def test_labels_match_rows_by_the_value_of_the_time(spelling, tmp_path):
    times = [datetime(2026, 3, 20) + timedelta(minutes=37 * (row % 20)) for row in range(60)]
    table = build_pump_table(60, runs=3).with_columns(time=pl.Series(times))
    labels = table.select("run", spelling, "state").filter(ROW % 4 > 0).reverse()
    labels.write_csv(tmp_path / "labels.csv")
    options = {"target": "state", "group": "run", "time": "time", "labels": "labels.csv"}
    telemetry, schema = read_training_telemetry(
        table.drop("state"), resolve_settings("health/train", options)
    )
    column = read_label_column(telemetry, schema, str(tmp_path / "labels.csv"))
    assert column.equals(table.select(pl.when(ROW % 4 > 0).then("state")).to_series())
