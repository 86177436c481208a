import polars as pl
import pytest
import torch
from health_helpers import FAST_OPTIONS, ROLES, ROW, build_pump_table

from skyvigil import health
from skyvigil.engine.settings import resolve_settings
from skyvigil.health.training.evaluation import score_prognoser
from skyvigil.io.errors import UserError

HEALTHY = build_pump_table(600, seed=3, runs=1).filter(state="ok")


def test_a_table_of_categories_alone_trains():
    table = build_pump_table().select("mode", "state", lamp=pl.col("state").str.slice(0, 2))
    assert health.train(table, target="state", **FAST_OPTIONS).card["validation"]["f1"] == 1


def test_one_fill_value_does_not_hide_its_channel():
    filled = pl.when(ROW == 7).then(2**32 - 1).otherwise("temp °C").alias("temp °C")
    model = health.train(build_pump_table().with_columns(filled), **FAST_OPTIONS, **ROLES)
    test_table = build_pump_table(seed=1)
    assert (model.predict(test_table)["label"] == test_table["state"]).mean() > 0.97


def test_infinite_values_are_read_as_missing(pump):
    lost = HEALTHY.with_columns(flow=float("inf"), speed=float("inf"))
    assert "healthy" not in pump.predict(lost)["verdict"]


def test_faults_late_in_every_run_do_not_make_long_runs_faulty():
    model = health.train(build_pump_table(), ignore="temp °C", **FAST_OPTIONS, **ROLES)
    assert (model.predict(HEALTHY)["verdict"] == "faulty").mean() < 0.1


def test_single_row_class_is_reported():
    table = build_pump_table().with_columns(
        state=pl.when(ROW == 40).then(pl.lit("jam")).otherwise("state")
    )
    assert "easily missed: jam" in health.train(table, **FAST_OPTIONS, **ROLES).card["caveats"][-1]


def test_a_target_without_a_table_is_rejected():
    with pytest.raises(UserError, match="no table is given"):
        health.train(target="state", runs=2, rows=20)


def test_calendar_time_is_not_used_as_age_and_true_lives_are_matched_by_unit(tmp_path):
    fleet = pl.DataFrame(
        [
            (unit, 50_000 + day, day / life)
            for unit, life in enumerate(range(20, 32, 3))
            for day in range(life)
        ],
        ["unit", "day", "wear"],
        orient="row",
    )
    model = health.train(fleet, experiment="rul", group="unit", time="day", folds=3)
    assert model.predict(fleet.with_columns(pl.col("day") + 365))["rul"].equals(
        model.predict(fleet)["rul"]
    )
    (tmp_path / "lives.csv").write_text("unit,rul\n3,30\n2,20\n1,10\n0,0\n")
    telemetry = model.read(fleet)
    settings = resolve_settings("health/evaluate", {"labels": str(tmp_path / "lives.csv")})
    truth = score_prognoser(model, telemetry, model.predict_prognosis(telemetry), settings)[2]
    assert truth.equal(torch.tensor([0.0, 10, 20, 30]).double())
