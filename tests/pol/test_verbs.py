import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch

from skyvigil import pol

COLUMNS = ["ObjectID", "TimeIndex", "Direction", "Node", "Type", "Timestamp", "Confidence"]
STANDALONE_EXPORT_SCRIPT = """
import sys, torch
sys.modules["skyvigil"] = None
model, example = torch.jit.load("x/model.pt"), torch.load("x/example.pt", weights_only=True)
torch.testing.assert_close(tuple(model(*example["inputs"])), example["outputs"])
states, start_s = example["inputs"]
assert model(states[:1, :333], start_s[:1])[0][:2, 1].tolist() == [0, 0]
"""


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


def test_predict_writes_what_python_returns(run, tmp_path, tles):
    text = (tles / "1.tle").read_text().replace("1 00001U", "<i>=ONE\n1 00001U")
    (tmp_path / "named.3le").write_text(text)
    assert "Marked 6 objects" in run("pol", "predict", tles, "named.3le", "out=o")
    nodes, burns = (pd.read_csv(tmp_path / "o" / name) for name in ("nodes.csv", "manoeuvres.csv"))
    assert list(nodes) == COLUMNS and (nodes.Node == "SS").sum() == 12
    assert nodes.groupby("ObjectID").TimeIndex.is_monotonic_increasing.all()
    assert list(burns) == ["ObjectID", "Start", "End", "Direction", "DeltaV_m_s"]
    assert len(burns) and (burns.Start < burns.End).all()
    assert pol.predict(tles).nodes["Timestamp"].to_list() == nodes.Timestamp.to_list()
    page = (tmp_path / "o/report.html").read_text()
    assert page.count("<svg") == 18 and "&lt;i&gt;=ONE" in page and "<i>" not in page


def test_predict_does_not_load_the_training_libraries(tles):
    code = "import sys, skyvigil.pol.api as v; v.run_prediction(sys.argv[1], {'model': 'forest', "
    code += "'checkpoint': None, 'device': 'cpu'}); "
    code += "assert not {'lightning', 'sklearn', 'torchmetrics', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tles], check=True)


def test_evaluate_scores_the_network_above_both_baselines(run, tmp_path):
    assert "not SPLID's test set" in run("pol", "evaluate", "satellites=16", "seed=5", "out=o")
    scores = read_metrics(tmp_path / "o")["models"]
    assert scores["network"]["f2"] > 0.9 > max(scores["snict"]["f2"], scores["forest"]["f2"]) > 0.1


@pytest.mark.parametrize("model", ["network", "snict", "forest"])
def test_an_export_gives_the_same_nodes(run, tmp_path, tles, model):
    run("pol", "export", f"model={model}", "out=x")
    expected, exported = pol.predict(tles, model=model), pol.predict(tles, checkpoint="x/model.pt")
    torch.testing.assert_close(
        tuple(exported.pattern), tuple(expected.pattern), atol=1e-3, rtol=1e-3
    )
    if model == "network":
        subprocess.run([sys.executable, "-W", "ignore", "-c", STANDALONE_EXPORT_SCRIPT], check=True)
        assert "export already" in run("pol", "export", "checkpoint=x/model.pt", code=2)


def test_training_on_the_simulator_is_seeded(run, tmp_path, tles):
    for name in "ab":
        run("pol", "train", "steps=3", "batch_size=2", "width=6", "satellites=8", f"out={name}")
    first, second = (pol.load_marker(checkpoint=name)[0].state_dict() for name in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (pol.predict(tles, checkpoint="a").nodes["Node"] == "SS").sum() == 12


def test_fine_tuning_learns_a_users_labels(run, tmp_path, splid):
    truth = pd.read_csv(splid / "truth.csv").drop(columns="Timestamp")
    truth["Type"] = truth["Type"].where(truth["Type"] == "NK", "HK")
    truth.loc[len(truth)] = [1, 1080, "ES", "ES", "ES"]
    truth.to_csv("labels.csv", sep=";", index=False)
    output = run(
        "pol", "train", splid, "labels=labels.csv", "steps=60", "learning_rate=0.03", "out=m"
    )
    assert "on 2 objects that were held out" in output
    run("pol", "evaluate", splid, "labels=labels.csv", "checkpoint=m", "out=after")
    run("pol", "evaluate", splid, "labels=labels.csv", "out=before")
    assert read_metrics(tmp_path / "after")["tp"] > read_metrics(tmp_path / "before")["tp"] + 8


def test_a_forest_trains_on_labelled_histories(run, splid):
    run("pol", "train", splid, "model=forest", "trees=3", "out=m")
    assert "forest baseline" in run("pol", "predict", splid / "1.csv", "checkpoint=m")


def test_invalid_input_exits_2_with_cause(run, tmp_path, splid):
    (tmp_path / "others.csv").write_text("ObjectID,TimeIndex,Direction,Node,Type\n99,0,EW,SS,CK\n")
    (tmp_path / "half.csv").write_text("ObjectID,TimeIndex,Direction,Node,Type\n1,0,EW,SS,CK\n")
    (tmp_path / "typo.csv").write_text("ObjectID,TimeIndex,Direction,Node,Type\n1,0,EW,SS,XK\n")
    shutil.copy(splid / "1.csv", tmp_path)
    for arguments, message in [
        (["predict"], "Name a file or a directory"),
        (["predict", "nowhere"], "does not exist"),
        (["predict", "1.csv", "model=tree"], "network or snict or forest"),
        (["predict", "1.csv", splid / "1.csv"], "second SPLID file of object 1"),
        (["evaluate", "1.csv"], "labels=FILE"),
        (["evaluate", "1.csv", "labels=others.csv"], "names none of the objects"),
        (["evaluate", "1.csv", "labels=typo.csv"], "'XK' is not one of"),
        (["train", "1.csv", "labels=half.csv"], "needs an SS row"),
        (["simulate", "start=soon"], "start"),
        (["simulate", "days=3"], "days=3 must be"),
    ]:
        assert message in run("pol", *arguments, code=2)
