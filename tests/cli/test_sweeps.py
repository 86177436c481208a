import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from skyvigil import TASKS
from skyvigil.cli.arguments import Command
from skyvigil.cli.composing import select_sweep_overrides
from skyvigil.engine.settings import CONF, read_documented_keys

ARX_COMMAND = ["flight", "train", "model=arx", "flights=1", "seconds=40"]
TWO_RANK_COMMAND = ["pol", "train", "steps=4", "batch_size=2", "satellites=8", "device=cpu"]
TWO_RANK_COMMAND += ["trainer=ddp", "trainer.devices=2"]


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_in_subprocess(working_directory, *arguments):
    command_line = [sys.executable, "-m", "skyvigil", *arguments]
    result = subprocess.run(command_line, cwd=working_directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_grid_sweep_is_ranked_and_continues_after_a_failed_job(run, tmp_path):
    out = "l'été, ${a} (1)"
    printed = run(
        *ARX_COMMAND[:2],
        "model=dummy,arx",
        *ARX_COMMAND[3:],
        "noise=1,-1",
        "-m",
        f"out={out}",
        code=2,
    )
    ranked_rows = read_csv_rows(f"{out}/sweep.csv")
    assert [row["folder"] for row in ranked_rows] == ["2", "0", "1", "3"]
    assert (
        ranked_rows[0]["overrides"] == "model=arx noise=1"
        and "noise=-1 must be" in ranked_rows[3]["error"]
    )
    assert f"The best checkpoint is {Path(out, '2', 'model.ckpt')}" in printed
    page = (tmp_path / out / "index.html").read_text()
    assert "<svg" in page and 'href="./2/report.html"' in page
    assert sorted(p.name for p in (tmp_path / out).iterdir()) == [
        ".skyvigil.json",
        ".unfinished",
        "0",
        "2",
        "index.html",
        "sweep.csv",
    ]
    assert "already holds a sweep" in run(*ARX_COMMAND, "seed=1,2", "-m", f"out={out}", code=2)


def test_interrupted_grid_sweep_is_ranked_and_resumes(run, tmp_path, monkeypatch):
    from skyvigil.engine.training import SteppedModule

    command_line = [
        *ARX_COMMAND[:2],
        *ARX_COMMAND[3:],
        "model=mlp",
        "updates=14",
        "save_every_s=0",
        "seed=1,2",
        "-m",
    ]
    executed_steps = []

    def interrupt_second_job(self, batch, index):
        executed_steps.append(self.global_step)
        if len(executed_steps) == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(SteppedModule, "on_train_batch_start", interrupt_second_job)
    assert "1 jobs finished" in run(*command_line, "out=o", code=130)
    assert "already holds a sweep" in run(*command_line, "width=9", "out=o", code=2)
    assert "2 jobs finished" in run(*command_line, "out=o")
    assert executed_steps == [0, 1, 2, 3, 4, 0, 1, 2, 2, 3, 4]
    assert "already holds a sweep" in run(*command_line, "out=o", code=2)
    (tmp_path / "o/1/notes.txt").touch()
    run(*ARX_COMMAND, "seed=7", "-m", "out=o", "overwrite=true")
    assert [path.name for path in (tmp_path / "o/1").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_killed_job_does_not_stop_other_jobs(tmp_path, launcher):
    # Every process imports this module, which kills the process that writes job 0's files.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def kill(event, details):\n"
        "    if event == 'open' and '/0/.partial' in str(details[0]):\n"
        "        os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(kill)\n"
    )
    command_line = [
        sys.executable,
        "-m",
        "skyvigil",
        "flight",
        "simulate",
        "seconds=10",
        "flights=1",
    ]
    command_line += ["seed=1,2,3", f"hydra/launcher={launcher}", "-m", "out=o"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        command_line, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    errors = {row["folder"]: row["error"] for row in read_csv_rows(tmp_path / "o/sweep.csv")}
    assert result.returncode == 2 and "killed" in errors["0"] and not errors["2"], result.stderr


def test_invalid_plugin_option_exits_2_with_cause(run):
    arguments = "seed=1,2", "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=0"
    assert "n_jobs == 0" in run("pol", "simulate", *arguments, code=2)


def test_sweep_does_not_overwrite_a_user_file(run, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert "already holds index.html" in run(*ARX_COMMAND, "seed=1,2", "-m", "out=.", code=2)


def test_seeds_give_distinct_checkpoints(run, tmp_path, real_data):
    table = real_data / "health/opssat/train.csv"
    run(
        "health",
        "train",
        table,
        "target=anomaly",
        "ignore=[segment]",
        "model=forest",
        "seed=1,2",
        "-m",
        "out=o",
    )
    assert len({path.read_bytes() for path in tmp_path.glob("o/*/model.ckpt")}) == 2


def test_optuna_searches_on_the_returned_metric(tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "noise=interval(0.5,30)"
    storage = "hydra.sweeper.storage=sqlite:///study.db"
    run_in_subprocess(tmp_path, *ARX_COMMAND, *search, storage, "-m", "out=o")
    noise = [
        float(row["overrides"].partition("=")[2]) for row in read_csv_rows(tmp_path / "o/sweep.csv")
    ]
    assert len(set(noise)) == 4 and noise == sorted(noise) and (tmp_path / "study.db").exists()


def test_joblib_runs_a_job_with_two_ranks_inside(tmp_path):
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    assert "best checkpoint" in run_in_subprocess(
        tmp_path, *TWO_RANK_COMMAND, *launcher, "-m", "out=o"
    )


def test_submitit_runs_a_job_of_the_shipped_space_with_two_ranks_inside(tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "hydra/launcher=submitit_local"
    assert "best checkpoint" in run_in_subprocess(
        tmp_path, *TWO_RANK_COMMAND, *search, "-m", "out=o"
    )
    assert "learning_rate=" in read_csv_rows(tmp_path / "o/sweep.csv")[0]["overrides"]
    assert len(read_csv_rows(next(tmp_path.glob("o/0/training_logs/network/*/metrics.csv")))) == 4


@pytest.mark.parametrize("task", TASKS)
def test_each_search_space_sweeps_real_keys(task):
    spaces = yaml.safe_load((CONF / task / "space.yaml").read_text())
    assert "train" in spaces
    for verb, space in spaces.items():
        assert space.keys() <= read_documented_keys(Command(task, verb).config_name).keys()
        assert len(
            select_sweep_overrides([f"{key}={value}" for key, value in space.items()])
        ) == len(space)


def test_survey_continues_after_a_failed_field_and_skips_finished_fields(run, tmp_path, frames):
    from astropy.io import fits

    for name in ("night/a/deep", "night/mixed", "night/bad"):
        shutil.copytree(frames, name)
    for path in sorted(Path("night/mixed").glob("*.fits")):
        fits.setval(path, "OBJECT", value="M 31")
        fits.setval(shutil.copy(path, path.with_stem(f"{path.stem}b")), "OBJECT", value="../x")
    for path in sorted(Path("night/bad").glob("*.fits"))[1:]:
        path.write_text("cut short")
    assert "3 fields finished, and 1 failed" in run(
        "neo", "predict", "night", "search=vote", "out=o", code=2
    )
    tracklet_counts = {row["folder"]: row["tracklets"] for row in read_csv_rows("o/fields.csv")}
    assert tracklet_counts == {"a - deep": "3", "mixed - M_31": "3", "mixed - _x": "3", "bad": ""}
    initial_mtime_ns = (tmp_path / "o/a - deep/tracklets.csv").stat().st_mtime_ns
    shutil.copytree(frames, "night/bad", dirs_exist_ok=True)
    assert "3 of the 4 fields were finished" in run(
        "neo", "predict", "night", "search=vote", "out=o"
    )
    assert (tmp_path / "o/a - deep/tracklets.csv").stat().st_mtime_ns == initial_mtime_ns
    assert (tmp_path / "o/index.html").read_text().count("report.html") == 4
    joined_rows = read_csv_rows("o/tracklets.csv")
    assert len({row["tracklet"] for row in joined_rows}) == 12 and float(joined_rows[0]["dec"]) > 0
    assert {(r["field"], r["field_tracklet"]) for r in joined_rows if r["tracklet"] == "5"} == {
        ("bad", "2")
    }
    assert "12 found" in run(
        "neo", "predict", "night", "search=vote", "fail_on=new", "out=o", code=3
    )
    assert "other frames or options" in run("neo", "predict", "night", "out=o", code=2)
    fits.setval("night/bad/frame_0000.fits", "EXPTIME", value=1.0)
    assert "other frames" in run("neo", "predict", "night", "search=vote", "out=o", code=2)
