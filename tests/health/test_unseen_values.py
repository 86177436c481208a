import numpy as np
import polars as pl
import pytest
from health_helpers import ROW, build_pump_table, replace_cells

from skyvigil import health
from skyvigil.health.model.channels import MAX_INDICATORS

TEST_TABLE = build_pump_table(seed=1)


def build_category_table(seed, column_count, row_count=1500):
    rng = np.random.default_rng(seed)
    codes = rng.integers(25, size=(column_count, row_count))
    categories = {f"k{index}": [f"level {code}" for code in row] for index, row in enumerate(codes)}
    numbers = dict(zip("abc", rng.normal(size=(3, row_count)), strict=True))
    return pl.DataFrame({"time": np.arange(row_count), **numbers, **categories})


@pytest.mark.parametrize(
    ("channel", "value"), [("constant", 0), ("constant", 5.001), ("mode", "x1")]
)
def test_unseen_value_gives_one_unrecognised_event_beside_the_known_faults(pump, channel, value):
    table = replace_cells(TEST_TABLE, ROW.is_between(10, 44) & (ROW != 20), value, channel)
    events = pump.events(table).filter(run="pass 0")
    assert events["fault"].to_list() == ["unrecognised", "leak"]
    assert events.select("channels", "first_row", "last_row").row(0) == (channel, 11, 45)
    assert channel not in events["channels"][1]
    assert pump.predict(table)[11].select("label", "verdict", "channel").row(0) == (
        "ok",
        "unknown",
        channel,
    )
    assert channel in pump.read(table).notes[0]


def test_without_labels_a_changed_constant_is_faulty_and_unrecognised():
    table = build_pump_table(900).filter(state="ok").drop("state")
    model = health.train(table, group="run", time="time")
    changed = replace_cells(table, ROW < 12, 6, "constant")[:14]
    assert model.events(changed).select("fault", "channels", "rows").rows() == [
        ("unrecognised", "constant", 12)
    ]
    assert set(model.predict(changed)["verdict"][:12]) == {"faulty"}


def test_new_level_is_reported_although_training_had_a_level_of_one_row():
    table = replace_cells(
        build_pump_table(900).filter(state="ok").drop("state"), ROW == 5, "boot", "mode"
    )
    model = health.train(table, ignore=["run", "time"])
    events = model.events(table[:2].with_columns(mode=pl.Series(["boot", "tumbling"])))
    assert events.filter(fault="unrecognised").select("channels", "first_row").rows() == [
        ("mode", 2)
    ]


@pytest.mark.parametrize("column_count", [6, 120])
def test_categories_keep_the_healthy_limit_and_a_bounded_column_count(column_count):
    training, test_table = (build_category_table(seed, column_count) for seed in (0, 1))
    model = health.train(training, time="time", folds=3)
    assert len(model.module.channels.source) <= MAX_INDICATORS + training.width
    for table in (training, test_table):
        assert (model.predict(table)["novelty"] > 1).mean() < 0.03
    assert (model.predict(test_table.with_columns(pl.col("a") + 2))["novelty"] > 1).mean() > 0.9
    events = model.events(test_table[:5].with_columns(pl.lit("new").alias(test_table.columns[-1])))
    assert events.filter(fault="unrecognised")["channels"].to_list() == [test_table.columns[-1]]
