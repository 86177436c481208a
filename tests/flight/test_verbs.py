import json
import subprocess
import sys

import flight_helpers as formats
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from skyvigil import flight

STANDALONE_SCRIPT = """
import sys, torch
sys.modules["skyvigil"] = None
model, example = torch.jit.load("x/model.pt"), torch.load("x/example.pt", weights_only=True)
torch.testing.assert_close(tuple(model(*example["inputs"])), example["outputs"])
state, controls = example["inputs"]
assert model.step(state[:1], controls[:1, :7]).shape == state[:1].shape
"""


@pytest.fixture
def frame(table):
    return pd.DataFrame(table.to_dict(as_series=False))


def read_predictions(output_directory):
    return pd.read_csv(f"{output_directory}/predictions.csv")


def test_predict_writes_a_row_for_each_instant_with_history(run, tmp_path, checkpoint, frame):
    frame.to_csv("<b>a.csv", index=False)
    run("flight", "predict", "<b>a.csv", f"checkpoint={checkpoint}", "out=o")
    predicted = read_predictions("o")
    assert list(predicted)[:18] == list(frame)[:18] and len(predicted) == 594
    merged = predicted.assign(time=predicted.time.round(3)).merge(
        frame, on="time", suffixes=("", "_true")
    )
    assert len(merged) == 592 and (merged.q - merged.q_true).std() < 0.6 * frame.q.diff(2).std()
    assert 0.75 < merged.q_true.between(merged.q_low, merged.q_high).mean() < 0.99
    assert (
        merged.yaw.between(0, 2 * np.pi).all()
        and np.cos(merged.yaw - merged.yaw_true).min() > 0.999
    )
    page = (tmp_path / "o/report.html").read_text()
    assert all(words in page for words in ("Dutch roll", "aileron +", "Envelope", "90% interval"))


def test_flights_csv_matches_training_data(checkpoint, flights, model):
    saved = pd.read_csv(checkpoint / "flights.csv")
    first = saved[saved.flight == "flight_1.csv"].drop(columns="flight")
    pd.testing.assert_frame_equal(first, pd.read_csv(flights / "flight_1.csv"), atol=1e-5)
    assert len(model.predict(checkpoint / "flights.csv")) == len(saved) - 3 * 6


def test_spreadsheet_export_gives_identical_predictions(tmp_path, model, frame):
    frame.to_csv(tmp_path / "a.csv", index=False)
    text = frame.rename(columns=str.upper)[::-1].to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "b.csv").write_bytes(
        f"Flight 4\n\n{text}\n;;;\n".replace("\n", "\r\n").encode("utf-16")
    )
    clean, saved = (
        model.predict(tmp_path / name)[:, :18].to_numpy() for name in ("a.csv", "b.csv")
    )
    np.testing.assert_array_equal(saved, clean)


def test_predictions_preserve_custom_names_and_units(run, frame):
    other = pd.DataFrame({"Clock": 1000 * frame.time, "Speed": frame.airspeed})
    other[["Bank (deg)", "Nose", "Course"]] = np.degrees(frame[["roll", "pitch", "yaw"]])
    other[["stick x", "stick y"]] = frame[["aileron", "elevator"]]
    other.to_csv("a.csv", index=False)
    names = (
        "time=Clock",
        "state=[Speed]",
        "attitude=[Bank (deg),Nose,Course]",
        "controls=[stick x,stick y]",
    )
    run("flight", "train", "a.csv", *names, "model=arx", "out=m")
    run("flight", "predict", "a.csv", "checkpoint=m", "out=o")
    predicted = read_predictions("o")
    assert list(predicted)[:5] == ["time", "Bank (deg)", "Nose", "Course", "Speed"]
    assert (
        predicted.time[0] == 800
        and np.abs(predicted.Nose[:-2] - other.Nose[8:].to_numpy()).median() < 0.2
    )


def test_table_without_attitude_trains_on_requested_state(run, frame):
    frame.to_csv("a.csv", index=False)
    run(
        "flight",
        "train",
        "a.csv",
        "state=[p,az]",
        "controls=[aileron]",
        "updates=12",
        "step_s=0.1",
        "out=m",
    )
    assert list(flight.predict("a.csv", "m").columns)[:4] == ["time", "p", "az", "p_low"]


def test_logs_of_two_autopilots_train_one_seeded_model(tmp_path, flights, table):
    logged = formats.prepend_standstill(table)
    # Two logs of one flight would count once.
    other = formats.prepend_standstill(pl.read_csv(flights / "flight_1.csv")[:600])
    (tmp_path / "a.bin").write_bytes(
        formats.encode_dataflash(formats.build_dataflash_messages(logged))
    )
    (tmp_path / "b.tlog").write_bytes(formats.encode_tlog(other))
    (tmp_path / "ground.ulg").write_bytes(formats.encode_ulog(logged[:100]))
    first_model, second_model = (
        flight.train(tmp_path, updates=8, members=2, width=8) for _ in range(2)
    )
    torch.testing.assert_close(
        first_model.dynamics.state_dict(), second_model.dynamics.state_dict(), atol=0, rtol=0
    )
    assert (
        "ax" not in first_model.layout.state
        and first_model.predict(tmp_path / "a.bin")["time"].min() > 60
    )


def test_export_predictions_match_checkpoint(run, tmp_path, checkpoint, frame):
    frame.to_csv("a.csv", index=False)
    run("flight", "export", f"checkpoint={checkpoint}", "out=x")
    for name, path in (("ours", checkpoint), ("exported", "x/model.pt")):
        run("flight", "predict", "a.csv", f"checkpoint={path}", "horizon=1", f"out={name}")
    pd.testing.assert_frame_equal(read_predictions("exported"), read_predictions("ours"), atol=1e-3)
    subprocess.run([sys.executable, "-W", "ignore", "-c", STANDALONE_SCRIPT], check=True)


def test_evaluate_leaves_each_flight_out(run, tmp_path):
    printed = run("flight", "evaluate", "model=arx", "flights=2", "seconds=60", "out=o")
    scores = json.loads((tmp_path / "o/metrics.json").read_text())
    fold_skills = [fold_scores["arx"]["0.2"]["skill"] for fold_scores in scores["flights"].values()]
    assert (
        "simulated" in printed
        and len(fold_skills) == 2
        and scores["skill"] == pytest.approx(np.mean(fold_skills))
    )


def test_invalid_input_exits_2_with_cause(run, checkpoint, frame):
    frame.to_csv("a.csv", index=False)
    frame[:32].to_csv("short.csv", index=False)
    frame.drop(columns="rudder").to_csv("less.csv", index=False)
    frame.drop(columns="roll").to_csv("flat.csv", index=False)
    frame.iloc[:, :18].to_csv("free.csv", index=False)
    checkpoint_option = f"checkpoint={checkpoint}"
    for arguments, message in [
        (["predict", "a.csv"], "Name a trained model"),
        (["predict", "less.csv", checkpoint_option], "lacks the column 'rudder'"),
        (["predict", "short.csv", checkpoint_option, "horizon=9"], "unbroken flight"),
        (["predict", "a.csv", checkpoint_option, "horizon=-1"], "horizon=-1 must be"),
        (["train", "short.csv"], "too few or too broken"),
        (["train", "flat.csv"], "no attitude"),
        (["train", "free.csv"], "no controls"),
        (["train", "a.csv", "controls=[ruder]"], "Did you mean 'rudder'"),
        (["evaluate", "a.csv"], "two flights or more"),
        (["simulate", "aircraft=737"], "c172p or c182"),
    ]:
        assert message in run("flight", *arguments, code=2)


def test_every_file_is_predicted_even_if_two_hold_one_flight(tmp_path, model, table):
    for name in ("a.csv", "b.csv"):
        table.write_csv(tmp_path / name)
    first, second = model.predict(tmp_path).partition_by("flight", include_key=False)
    assert len(first) == len(second) == len(model.predict(tmp_path / "a.csv"))


# plane_3.6.tlog is a quadplane's. Its 21 s of hover and transition, out of 66 s, are left out, so
# its bound is 70 rows instead of the 100 that the whole flight exceeds.
@pytest.mark.parametrize(("name", "row_count"), [("plane_2012.tlog", 1000), ("plane_3.6.tlog", 70)])
def test_real_telemetry_trains_and_predicts(run, tmp_path, real_data, name, row_count):
    path = real_data / "flight/logs" / name
    run("flight", "train", path, "updates=60", "out=m")
    metrics = json.loads((tmp_path / "m/metrics.json").read_text())
    assert metrics["skill"] > 1 and metrics["fallback"] is None
    predicted = flight.predict(path, "m")
    assert len(predicted) > row_count and predicted["airspeed"].is_between(0, 40).all()


def test_real_logs_with_no_flight_are_refused(run, real_data):
    for name, cause in [
        ("ground_4.0.8.BIN", "no flight"),
        ("ground_4.2.3.BIN", "no flight"),
        ("no_attitude.ulg", "no attitude"),
    ]:
        assert cause in run("flight", "train", real_data / "flight/logs" / name, code=2)


def test_real_aerobatic_flights_reach_expected_skill(run, tmp_path, real_data):
    *training_paths, held_out_path = sorted((real_data / "flight/f3a").glob("*.csv"))
    run("flight", "train", *training_paths, "updates=500", "members=4", "out=m")
    run("flight", "evaluate", held_out_path, "checkpoint=m", "out=o")
    scores = json.loads((tmp_path / "o/metrics.json").read_text())["models"]
    assert scores["network"]["0.2"]["skill"] > 2.2 and scores["network"]["2"]["skill"] > 4.4
    assert len(flight.predict(held_out_path, "m")) > 0.95 * len(pd.read_csv(held_out_path))
