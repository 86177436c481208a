import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from health_helpers import build_pump_table

from skyvigil import health

TRAIN = ("target=state", "group=run", "time=time", "model=plsda", "folds=3")


def test_train_and_predict_write_events_with_custom_action(run):
    build_pump_table().write_csv("old.csv")
    test_table = build_pump_table(seed=1)
    test_table.drop("state").write_csv("new.csv")
    assert "by group" in run("health", "train", "old.csv", *TRAIN, "out=model")
    page = Path("model/report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Confusion matrix", "VIP", "95% confidence", "OSA-CBM"))
    Path("model/actions.csv").write_text("fault;action\nLEAK;Close valve 2\n")
    run("health", "predict", "new.csv", "checkpoint=model/model.ckpt", "out=found")
    rows, events = pl.read_csv("found/predictions.csv"), pl.read_csv("found/events.csv")
    assert (rows["label"] == test_table["state"]).mean() > 0.95
    leaks = events.filter(fault="leak")
    assert leaks["run"].to_list() == ["pass 0", "pass 2", "pass 4"]
    assert leaks["start"].is_between(300, 320).all()
    assert set(leaks["end"]) == {490}
    assert set(leaks["action"]) == {"Close valve 2"}
    assert leaks["channels"].str.contains("flow").all()

    test_table.select("run", "time", "state").reverse().write_csv("truth.csv")
    run("health", "evaluate", "new.csv", "labels=truth.csv", "checkpoint=model", "out=scored")
    scores = json.loads(Path("scored/metrics.json").read_text())
    assert scores["accuracy"] == pytest.approx(
        (rows["label"] == test_table["state"]).mean(), abs=1e-4
    )
    assert scores["f1"] > scores["baselines"]["limits on each channel"]["f1"]


def test_user_names_are_escaped_in_outputs(run):
    names = {"flow": "=cmd|<script>x</script>", "temp °C": "@SUM(1)"}
    table = (
        build_pump_table().rename(names).with_columns(pl.col("state").replace("leak", "=1+1<b>"))
    )
    table.write_csv("t.csv")
    run("health", "train", "t.csv", *TRAIN, "out=model")
    run("health", "predict", "t.csv", "checkpoint=model", "out=found")
    for page in Path().glob("*/report.html"):
        text = page.read_text(encoding="utf-8")
        assert "<script" not in text
        assert "1+1<b>" not in text
        assert "&lt;script&gt;" in text
    for file in Path().glob("*/*.csv"):
        cells = pl.read_csv(file, infer_schema=False).to_numpy().ravel()
        assert not any(str(cell).startswith(("=", "@")) for cell in cells)


def test_predict_accepts_event_free_and_single_row_tables(pump, run):
    pump.save("model.ckpt")
    build_pump_table(seed=1)[:1].write_csv("t.csv")
    assert "0 events in 1 row" in run("health", "predict", "t.csv", "checkpoint=.", "out=found")
    assert Path("found/events.csv").read_text().startswith("run,start,end,fault,channels,action")


def test_the_export_takes_raw_values_with_torch_alone(pump, run):
    pump.save("model.ckpt")
    run("health", "export", "checkpoint=model.ckpt", "out=export")
    files, test_table = {"card.json": ""}, build_pump_table(seed=1)
    module = torch.jit.load("export/model.pt", _extra_files=files)
    card = json.loads(files["card.json"])
    levels = {level: index for index, level in enumerate(card["schema"]["levels"]["mode"])}
    values = test_table.with_columns(pl.col("mode").replace_strict(levels)).select(
        card["schema"]["channels"]
    )
    values = torch.tensor(values.cast(pl.Float64).to_numpy())
    outputs = module(values, torch.arange(300) // 50, test_table["time"].to_torch().double())
    expected = pump.predict(test_table)
    assert [card["classes"][code] for code in outputs.label] == expected["label"].to_list()
    assert [card["verdicts"][code] for code in outputs.verdict] == expected["verdict"].to_list()
    torch.testing.assert_close(outputs.p_fault, expected["p_fault"].to_torch(), atol=1e-4, rtol=0)


def test_predict_imports_neither_lightning_nor_scikit_learn(pump, tmp_path):
    pump.save(tmp_path / "model.ckpt")
    build_pump_table().write_csv(tmp_path / "t.csv")
    code = (
        "import sys; from skyvigil.cli.main import main;"
        "assert main(['health', 'predict', 't.csv', 'checkpoint=.']) == 0;"
        "assert not {'lightning', 'sklearn', 'hydra', 'astropy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_simulated_evaluation_does_not_reuse_the_training_runs(run):
    size = "runs=18", "rows=30"
    run("health", "train", *size, "model=forest", "folds=3", "features=all", "out=model")
    run("health", "evaluate", *size, "checkpoint=model", "out=scored")
    assert 0.5 < json.loads(Path("scored/metrics.json").read_text())["accuracy"] < 0.98


def test_bad_checkpoints_are_rejected(pump, run):
    build_pump_table().write_csv("t.csv")
    assert "checkpoint=" in run("health", "predict", "t.csv", code=2)
    pump.save("whole.ckpt")
    Path("cut.ckpt").write_bytes(Path("whole.ckpt").read_bytes()[:2000])
    assert "damaged" in run("health", "predict", "t.csv", "checkpoint=cut.ckpt", code=2)
    torch.save(torch.load("whole.ckpt") | {"format": 99}, "later.ckpt")
    assert "Upgrade" in run("health", "predict", "t.csv", "checkpoint=later.ckpt", code=2)
    run("health", "export", "checkpoint=whole.ckpt", "out=export")
    Path("export/model.pt").rename("code.ckpt")
    assert "damaged" in run("health", "predict", "t.csv", "checkpoint=code.ckpt", code=2)


@pytest.mark.parametrize("name", ["diagnosis", "rul"])
def test_checkpoints_of_format_1_reproduce_their_stored_outputs(name):
    stored = torch.load(Path(__file__).with_name("stored") / f"{name}_example.pt")
    model = health.Model.load(Path(__file__).with_name("stored") / f"{name}.ckpt", "cpu")
    actual = tuple(model.module(*stored["inputs"]))
    torch.testing.assert_close(actual, stored["outputs"], atol=1e-3, rtol=1e-3)
