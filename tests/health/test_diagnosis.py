import numpy as np
import polars as pl
import pytest
import torch
from health_helpers import ROLES, build_pump_table
from polars.testing import assert_frame_equal
from sklearn.datasets import load_wine
from sklearn.ensemble import ExtraTreesClassifier

from skyvigil import health
from skyvigil.io.errors import UserError

FAST_OPTIONS = {"scaling": "standard", "features": "all", "folds": 3}
UNTIMED_OPTIONS = {"target": "state", "ignore": ["run", "time"]}


@pytest.mark.parametrize("head", ["plsda", "svm", "pls_svm", "deep_svm", "forest", "boosting"])
def test_each_head_trains_round_trips_through_checkpoint_and_exports(head, run, tmp_path):
    model, test_table = (
        health.train(build_pump_table(), model=head, **UNTIMED_OPTIONS, **FAST_OPTIONS),
        build_pump_table(seed=1),
    )
    predictions = model.predict(test_table)
    assert (predictions["label"] == test_table["state"]).mean() > 0.95
    model.save(tmp_path / "model.ckpt")
    assert torch.load(tmp_path / "model.ckpt", weights_only=True)["format"] == 1
    assert_frame_equal(health.predict(test_table, tmp_path / "model.ckpt"), predictions)
    run("health", "export", "checkpoint=model.ckpt", "out=export")
    assert_frame_equal(health.predict(test_table, "export/model.pt"), predictions, abs_tol=1e-3)


def test_the_default_matches_trees_where_they_beat_an_svm():
    rng = np.random.default_rng(0)
    x = np.exp(3 * rng.normal(size=(1600, 6)))
    y = ((x[:, 0] > 2) & (x[:, 1] < 1)) | (x[:, 2] < 0.02)
    table = pl.DataFrame(x).with_columns(y=y)
    labels = health.train(table[:600], target="y", folds=3).predict(table[600:])["label"]
    trees = ExtraTreesClassifier(random_state=0).fit(np.log(x[:600]), y[:600])
    assert ((labels == "true") == y[600:]).mean() >= trees.score(np.log(x[600:]), y[600:]) - 0.01


def test_predictions_are_independent_of_row_order_later_rows_and_other_groups(pump):
    test_table = build_pump_table(seed=2)
    expected = pump.predict(test_table)
    shuffle = np.random.default_rng(0).permutation(len(test_table))
    assert_frame_equal(pump.predict(test_table[shuffle][:, ::-1]), expected[shuffle], abs_tol=1e-4)
    part = (pl.col("run") == "pass 3") & (pl.col("time") < 370)
    assert_frame_equal(pump.predict(test_table.filter(part)), expected.filter(part), abs_tol=1e-4)


def test_group_and_time_are_not_features(pump):
    test_table = build_pump_table(seed=2)
    modified_table = test_table.with_columns(pl.col("time") + 10**9, pl.col("run") + " again")
    assert pump.predict(modified_table)["p_fault"].equals(pump.predict(test_table)["p_fault"])


def test_blockwise_prediction_matches_single_block(pump):
    test_table = build_pump_table(80_000, seed=3, runs=1)
    late = pump.predict(test_table[74_000:])[200:]
    assert_frame_equal(pump.predict(test_table)[74_200:], late, abs_tol=1e-4)


def test_fault_labelled_before_onset_is_not_predicted_at_every_history_start():
    table = build_pump_table(4800, runs=6).with_columns(
        early=pl.col("run").is_in(["pass 1", "pass 3", "pass 5"])
    )
    table = table.filter(pl.col("state") != "leak")
    table = table.with_columns(
        pl.col("temp °C") + 9 * (pl.col("early") & pl.col("time").is_between(120, 4790)),
        state=pl.when("early").then(pl.lit("Hot")).otherwise(pl.lit("ok")),
    ).drop("early")
    model = health.train(table, model="forest", **ROLES, **FAST_OPTIONS)
    starts = build_pump_table(600, seed=5, runs=20).filter(pl.col("time") < 120)
    assert (model.predict(starts)["label"] == "ok").mean() > 0.9


def test_gaps_and_unseen_categories_get_predictions_but_no_unsupported_healthy_verdict(pump):
    test_table = build_pump_table(seed=4).filter(state="ok")
    partly_missing = test_table.with_columns(pl.when(pl.int_range(pl.len()) % 3 > 0).then("speed"))
    assert (pump.predict(partly_missing)["label"] == "ok").mean() > 0.95
    all_missing = test_table.with_columns(
        pl.lit(None).alias(name) for name in ("speed", "flow", "temp °C")
    )
    for table in (all_missing, test_table.with_columns(mode=pl.lit("tumbling"))):
        predictions = pump.predict(table)
        assert predictions["p_fault"].is_finite().all()
        assert "healthy" not in predictions["verdict"]


def test_unlabelled_model_flags_anomalies():
    model = health.train(
        build_pump_table(900).filter(state="ok").drop("state"), group="run", time="time"
    )
    test_table = build_pump_table(seed=6)
    verdict, is_fault = model.predict(test_table)["verdict"], test_table["state"] != "ok"
    assert (verdict.filter(is_fault) == "faulty").mean() > 0.97
    assert (verdict.filter(~is_fault) == "healthy").mean() > 0.9


def test_training_accepts_unlabelled_rows_and_a_single_row_class():
    row = pl.int_range(pl.len())
    state = pl.when(row == 7).then(pl.lit("odd")).when(row % 3 > 0).then("state")
    model = health.train(
        build_pump_table().with_columns(state=state), model="svm", **UNTIMED_OPTIONS, **FAST_OPTIONS
    )
    assert model.card["classes"] == ["ok", "Hot", "leak", "odd"]
    assert any("rows have no label" in note for note in model.card["notes"])
    test_table = build_pump_table(seed=1)
    assert (model.predict(test_table)["label"] == test_table["state"]).mean() > 0.95


def test_inseparable_fault_is_reported_and_not_predicted_for_healthy_rows():
    hidden = (pl.col("state") == "ok") & (pl.int_range(pl.len()) % 5 < 3)
    table = build_pump_table(600).with_columns(
        state=pl.when(hidden).then(pl.lit("ghost")).otherwise("state")
    )
    model = health.train(table, model="plsda", **UNTIMED_OPTIONS, **FAST_OPTIONS)
    assert model.card["read_as_healthy"] == ["ghost"]
    assert "ghost" in model.card["caveats"][0]
    predictions = model.predict(build_pump_table(seed=1).filter(state="ok"))
    assert (predictions["label"] == "ok").mean() > 0.97
    assert (predictions["verdict"] == "faulty").mean() < 0.03


def test_the_miss_rate_holds_on_new_rows_where_classes_overlap():
    rng = np.random.default_rng(0)
    y = rng.random(22_000) < 0.3
    table = pl.DataFrame(rng.normal(size=(len(y), 3)) + y[:, None]).with_columns(y=y)
    model = health.train(
        table[:4000], target="y", model="plsda", max_miss_rate=0.05, **FAST_OPTIONS
    )
    predictions = model.predict(table[4000:])
    missed = (predictions["verdict"].filter(y[4000:]) == "healthy").mean()
    assert 0.03 < missed < model.card["miss_rate_bound"] < 0.08
    for low in (0.1, 0.4, 0.7):
        near = predictions["p_fault"].is_between(low, low + 0.2).to_numpy()
        assert y[4000:][near].mean() == pytest.approx(
            predictions["p_fault"].filter(near).mean(), abs=0.05
        )


def test_training_accepts_more_channels_than_rows():
    x, y = load_wine(return_X_y=True)
    x = np.hstack([x, np.random.default_rng(0).normal(size=(len(x), 1137))])
    table = pl.DataFrame(x).with_columns(y=y)
    predictions = health.train(table[::2], target="y", model="forest", **FAST_OPTIONS).predict(
        table[1::2]
    )
    assert (predictions["label"].cast(int) == y[1::2]).mean() > 0.85


def test_events_name_the_faulty_units_channel(spacecraft):
    faults = spacecraft.card["classes"][1:]
    table, truth = health.simulate(runs=40, rows=80, faults=faults, min_severity=0.3, seed=9)
    hits = []
    for event in spacecraft.events(table).rows(named=True):
        unit = truth["unit"][event["last_row"] - 1] or "no unit"
        hits.append(any(name.startswith(unit) for name in event["channels"].split("; ")))
    assert len(hits) >= 32
    assert np.mean(hits) >= 0.85


def test_a_fault_left_out_of_training_is_not_called_healthy(spacecraft):
    table, _ = health.simulate(runs=12, rows=80, faults=["magnetometer"], min_severity=0.3, seed=9)
    verdicts = spacecraft.predict(table)["verdict"].filter(table["fault"] != "nominal")
    assert (verdicts == "healthy").mean() < 0.02


def test_model_allocates_tensors_on_input_device(pump):
    inputs = pump.read(build_pump_table().with_columns(speed=None)).to(torch.device("cpu"))
    expected = pump.module(*inputs)
    with torch.device("meta"):
        outputs = pump.module(*inputs)
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "stat"}, "Did you mean 'state'"),
        ({"target": "mode"}, "set healthy= to one of day, night, safe"),
        ({"target": "state", "healthy": "fine"}, "No row is 'fine'"),
        ({"target": "flow"}, "different labels"),
        ({"target": "state", "time": "time"}, "group="),
        ({"target": "state", "windows": [5]}, "powers of two"),
        ({"target": "state", "model": "tree"}, "Choose auto"),
        ({"healthy": "ok"}, "need target="),
    ],
)
def test_invalid_input_raises_user_error_with_cause(options, message):
    with pytest.raises(UserError, match=message):
        health.train(build_pump_table(), **options)
