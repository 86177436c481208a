import json
from pathlib import Path

ENGINE = "columns=[unit,cycle,a,b,c," + ",".join(f"s{n}" for n in range(1, 22)) + "]"


def train_and_evaluate(run, data_directory, files, train, evaluate=()):
    run("health", "train", data_directory / files.format("train"), *train, "out=model")
    run(
        "health",
        "evaluate",
        data_directory / files.format("test"),
        *evaluate,
        "checkpoint=model",
        "out=e",
    )
    return json.loads(Path("e/metrics.json").read_text())


def test_opssat_scores_meet_bounds(run, real_data):
    scores = train_and_evaluate(
        run, real_data / "health/opssat", "{}.csv", ["target=anomaly", "ignore=[segment]"]
    )
    assert scores["f1"] > 0.93
    assert scores["average_precision"] > 0.975
    assert scores["missed"] <= 3
    assert scores["unknown_rate"] < 0.25


def test_tennessee_eastman_scores_meet_bounds(run, real_data):
    roles = ["target=fault", "group=run", "time=time"]
    scores = train_and_evaluate(run, real_data / "health/tep", "{}.csv.gz", roles)
    assert scores["accuracy"] > 0.82
    assert scores["classes"]["0"]["recall"] > 0.95


def test_turbofan_scores_meet_bounds(run, real_data):
    data_directory = real_data / "health/cmapss"
    train = ["experiment=rul", "group=unit", "time=cycle", ENGINE]
    scores = train_and_evaluate(
        run,
        data_directory,
        "{}_FD001.txt",
        train,
        [f"labels={data_directory}/RUL_FD001.txt", "max_life=125"],
    )
    assert scores["rmse"] < 11.5
    assert 0.85 <= scores["coverage"] <= 0.95


def test_a_header_that_lacks_a_name_is_rejected(run, real_data):
    message = run("health", "train", real_data / "health/forms/opssat_downlink.csv", code=2)
    assert "shifted" in message
