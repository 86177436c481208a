import numpy as np
import polars as pl
import pytest
import torch
from health_helpers import replace_cells
from polars.testing import assert_frame_equal

from skyvigil import health
from skyvigil.io.errors import UserError

RUL = {"experiment": "rul", "group": "unit", "time": "cycle"}


def simulate_fleet(units, seed):
    """Simulate engines that degrade while they switch between three operating points."""
    rng, design = np.random.default_rng(seed), np.random.default_rng(0)
    points, effect = 50 * design.normal(size=(3, 6)), design.normal(size=6)
    tables = []
    for unit in range(units):
        life = rng.integers(60, 120)
        wear = 6 * np.exp(4 * (np.arange(life) / life - 1))
        x = points[rng.integers(3, size=life)] + np.outer(wear, effect)
        table = pl.DataFrame(x + 0.4 * rng.normal(size=x.shape))
        tables.append(
            table.with_columns(
                unit=unit, cycle=np.arange(life) + 1, left=np.arange(life)[::-1].copy()
            )
        )
    return pl.concat(tables)


@pytest.fixture(scope="module")
def model():
    return health.train(simulate_fleet(30, 0), ignore="left", folds=3, **RUL)


def test_life_is_estimated_across_regimes_with_calibrated_intervals(model):
    assert model.card["regimes"] == 3
    max_life = model.card["max_life"]
    test_table = simulate_fleet(40, 1)
    predictions = (
        model.predict(test_table)
        .with_columns(truth=test_table["left"])
        .filter(pl.col("truth") < max_life)
    )
    assert ((predictions["rul"] - predictions["truth"]) ** 2).mean() ** 0.5 < 0.1 * max_life
    assert (
        0.82
        < predictions["truth"].is_between(predictions["rul_low"], predictions["rul_high"]).mean()
        < 0.98
    )


def test_life_estimate_is_causal(model):
    test_table = simulate_fleet(3, 2)
    early = test_table["cycle"] <= 45
    assert_frame_equal(
        model.predict(test_table.filter(early)),
        model.predict(test_table).filter(early),
        abs_tol=1e-3,
    )


@pytest.mark.parametrize("value", [None, -999])
def test_life_counts_down_through_a_final_gap_with_a_wider_interval(model, value):
    test_table = simulate_fleet(10, 4).filter(pl.col("left") >= 5)
    silent = replace_cells(test_table, pl.col("left") < 20, value, *model.schema.channels)
    complete, estimated = (
        model.predict(table).filter(test_table["left"] == 5) for table in (test_table, silent)
    )
    assert estimated["rul"].mean() == pytest.approx(5, abs=3)
    assert (
        estimated["rul_high"] - estimated["rul_low"] > complete["rul_high"] - complete["rul_low"]
    ).all()
    assert "The longest gap has 15 rows, from unit 0, cycle" in model.read(silent).notes[-1]


@pytest.mark.parametrize("is_missing", [pl.lit(True), pl.col("left") < 40], ids=["always", "late"])
def test_missing_channels_neither_lengthen_life_nor_narrow_its_interval(model, is_missing):
    test_table = simulate_fleet(20, 5)
    degraded = replace_cells(test_table, is_missing, None, *model.schema.channels[1:3])
    complete, estimated = (
        model.predict(table).filter(test_table["left"] < 30) for table in (test_table, degraded)
    )
    width = (pl.col("rul_high") - pl.col("rul_low")).mean()
    assert complete["rul"].mean() - 5 < estimated["rul"].mean() <= complete["rul"].mean()
    assert estimated.select(width).item() > complete.select(width).item()


def test_history_that_starts_late_is_not_treated_as_a_new_unit(model):
    late = simulate_fleet(20, 6).filter(pl.col("left").is_between(5, 25))
    estimated = model.predict(late).filter(late["left"] == 5)
    assert estimated["rul"].mean() < 15
    assert ((estimated["rul_low"] <= 5) & (estimated["rul_high"] >= 5)).mean() >= 0.8
    assert "start late in life: 20" in model.read(late).notes[-1]


def test_unit_without_any_reading_gets_the_widest_interval(model):
    silent = replace_cells(simulate_fleet(1, 4), True, None, *model.schema.channels)
    assert model.predict(silent).select("rul", "rul_low", "rul_high").row(-1) == (
        0,
        0,
        model.card["max_life"],
    )


def test_mission_clock_gives_life_in_seconds_despite_gaps_in_training(run):
    clock = pl.format(
        "{}/{}:00:00",
        100 + pl.col("cycle") // 24,
        (pl.col("cycle") % 24).cast(pl.String).str.zfill(2),
    )
    table = simulate_fleet(8, 0).with_columns(cycle=clock)
    with_gaps = replace_cells(
        table, pl.col("left").is_between(24, 27), -9999, "column_0", "column_3"
    )
    trained = health.train(with_gaps, ignore="left", folds=3, **RUL)
    assert trained.predict(table)["rul"].filter(table["left"] == 20).mean() == pytest.approx(
        20 * 3600, rel=0.15
    )
    trained.save("model.ckpt")
    table.filter(pl.col("left") >= 20).write_csv("new.csv")
    assert " hours (" in run("health", "predict", "new.csv", "checkpoint=model.ckpt")
    with pytest.raises(UserError, match="max_life= in seconds"):
        health.train(table, ignore="left", max_life=50, **RUL)


def test_the_commands_and_the_export_agree(model, run, tmp_path):
    test_table = simulate_fleet(4, 3).filter(pl.col("cycle") <= 55)
    test_table.write_csv("new.csv")
    test_table.filter(cycle=55).select(RUL="left").write_csv("lives.txt", include_header=False)
    model.save("model.ckpt")
    run("health", "export", "checkpoint=model.ckpt", "out=export")
    assert "4 units" in run("health", "predict", "new.csv", "checkpoint=export/model.pt", "out=p")
    columns = "rul", "rul_low", "rul_high"
    stored = pl.read_csv("p/predictions.csv").select(columns).to_numpy()
    np.testing.assert_allclose(
        stored, model.predict(test_table).select(columns).to_numpy(), atol=1e-3
    )
    assert "RMSE" in run(
        "health", "evaluate", "new.csv", "checkpoint=model.ckpt", "labels=lives.txt"
    )
    inputs = model.read(test_table).to(torch.device("cpu"))
    with torch.device("meta"):
        assert model.module(*inputs).rul.is_cpu


def test_invalid_input_raises_user_error_with_cause(model):
    with pytest.raises(UserError, match=r"ignore=\[left\]"):
        health.train(simulate_fleet(5, 0), **RUL)
    with pytest.raises(UserError, match="3 histories"):
        health.train(simulate_fleet(2, 0), ignore="left", **RUL)
    with pytest.raises(UserError, match="same unit"):
        model.predict(simulate_fleet(2, 0).with_columns(pl.col("cycle") * 60))
