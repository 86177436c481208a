"""No command changes a user's file, reads its own results as data, or ends in a traceback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from skyvigil import pol
from skyvigil.cli.main import main
from skyvigil.engine.training import SteppedModule
from skyvigil.io.files import find_files

STORED_DIRECTORY = Path(__file__).parents[1] / "flight/stored"


@pytest.fixture(scope="module")
def simulated_logs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    assert main(["flight", "simulate", "flights=2", "seconds=40", f"out={directory}"]) == 0
    return directory


@pytest.fixture
def logs(simulated_logs, tmp_path):
    """Two flights of a user, with no manifest."""
    (tmp_path / "logs").mkdir()
    for index, path in enumerate(sorted(set(simulated_logs.glob("*.csv")))[:2]):
        shutil.copy(path, tmp_path / f"logs/{index}.csv")
    return tmp_path / "logs"


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_injection_never_replaces_its_input_frames(run, frames):
    shutil.copytree(frames, "frames")
    before = read_files("frames")
    printed = run("neo", "simulate", "frames", "out=frames", "overwrite=true", code=2)
    assert "is an input of this run" in printed
    assert read_files("frames") == before


@pytest.mark.parametrize("name", ["config.yaml", "flights.csv", "report.html"])
def test_training_never_replaces_a_user_file(run, logs, name):
    shutil.copy(logs / "0.csv", logs / name)
    before = read_files(logs)
    printed = run("flight", "train", logs, "model=arx", f"out={logs}", "overwrite=true", code=2)
    assert f"already holds {name}, which no skyvigil run wrote" in printed
    assert read_files(logs) == before


def test_results_inside_the_input_directory_are_not_read_back(run, logs):
    arguments = "flight", "train", logs, "model=arx", f"out={logs}", "overwrite=true"
    run(*arguments)
    first_flights = (logs / "flights.csv").read_bytes()
    run(*arguments)
    assert (logs / "flights.csv").read_bytes() == first_flights
    assert "is an input" in run(*arguments[:2], logs / "flights.csv", *arguments[3:], code=2)


def test_resuming_with_changed_inputs_is_refused(run, logs, monkeypatch):
    def interrupt_at_second_step(self, batch, index):
        if self.global_step == 2:
            raise KeyboardInterrupt

    arguments = (
        "flight",
        "train",
        logs,
        "updates=14",
        "save_every_s=0",
        "model=arx,mlp",
        "-m",
        "out=o",
    )
    monkeypatch.setattr(SteppedModule, "on_train_batch_start", interrupt_at_second_step)
    assert "1 jobs finished" in run(*arguments, code=130)
    (logs / "day2").mkdir()
    shutil.move(logs / "1.csv", logs / "day2")
    assert "other files or keys" in run(*arguments, code=2)
    assert "have changed since it started" in run("flight", "train", "resume=o/1", code=2)


def test_a_second_batch_into_one_directory_is_refused(run, monkeypatch):
    arguments = ["flight", "simulate", "flights=1", "seconds=10", "seed=1,2", "-m", "out=o"]
    second_runs = []

    def start_second_run(*args):
        command = [sys.executable, "-m", "skyvigil", *arguments]
        second_runs.append(subprocess.run(command, capture_output=True, text=True))

    monkeypatch.setattr("skyvigil.cli.multirun.batch._write_batch_summary", start_second_run)
    run(*arguments)
    assert second_runs[0].returncode == 2 and "is locked" in second_runs[0].stderr


@pytest.mark.parametrize(
    "key_path", ["card/layout", "module/modules/arx", "module/modules/arx/values/history"]
)
def test_a_checkpoint_that_lacks_a_part_is_refused(run, logs, key_path):
    run("flight", "train", logs, "model=arx", "out=model")
    for path, module_name in [
        ("model/model.ckpt", "arx"),
        (STORED_DIRECTORY / "format_1.ckpt", "network"),
    ]:
        stored = parent = torch.load(path, weights_only=True)
        *parent_keys, last_key = key_path.replace("arx", module_name).split("/")
        for key in parent_keys:
            parent = parent[key]
        del parent[last_key]
        torch.save(stored, "incomplete.ckpt")
        printed = run("flight", "export", "checkpoint=incomplete.ckpt", code=2)
        assert "incomplete.ckpt is damaged" in printed and last_key in printed


def test_a_windows_1252_terminal_escapes_other_characters(tmp_path):
    command = [sys.executable, "-m", "skyvigil", "pol", "simulate", "satellites=1", "days=20"]
    result = subprocess.run(
        [*command, "out=é軌"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert result.returncode == 0 and "é\\u8ecc".encode("cp1252") in result.stdout


def test_a_growing_log_beside_the_inputs_does_not_fail_a_sweep(logs):
    arguments = ["flight", "train", ".", "model=arx", "seed=1,2", "-m", "out=../sweep"]
    with (logs / "sweep.log").open("wb") as log, (logs / "errors.out").open("wb") as errors:
        command = [sys.executable, "-m", "skyvigil", *arguments]
        exit_code = subprocess.run(command, cwd=logs, stdout=log, stderr=errors).returncode
    assert exit_code == 0 and "2 jobs finished" in (logs / "sweep.log").read_text()


def test_a_file_that_no_task_reads_does_not_prevent_resuming(run, logs, monkeypatch):
    def interrupt_at_second_step(self, batch, index):
        if self.global_step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SteppedModule, "on_train_batch_start", interrupt_at_second_step)
        run("flight", "train", logs, "updates=14", "save_every_s=0", "model=mlp", "out=o", code=130)
    (logs / "slurm-2.out").write_text("requeued")
    assert "Results are in" in run("flight", "train", "resume=o")


def test_unreadable_directories_and_link_loops_are_skipped(logs, monkeypatch, caplog):
    def scan_unless_protected(path, scandir=os.scandir):
        if Path(path).name == "protected":
            raise PermissionError(path)
        return scandir(path)

    (logs / "protected").mkdir()
    (logs / "loop").symlink_to("loop")
    # The superuser ignores permission bits.
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_protected)
        assert [path.name for path in find_files(logs, [".csv"], "log")] == ["0.csv", "1.csv"]
    assert "protected" in caplog.text


def test_a_deep_output_directory_is_created(run):
    directory = Path(*["d"] * 1100)
    try:
        run("pol", "simulate", "satellites=1", "days=20", f"out={directory}")
        assert (directory / "truth.csv").is_file()
    finally:
        # pytest's own clean-up is recursive.
        shutil.rmtree(directory, ignore_errors=True)
        os.removedirs(directory.parent)


def test_a_checkpoint_without_a_list_of_parts_is_refused_if_it_lacks_a_layer(run):
    stored = torch.load(Path(pol.__file__).with_name("network.ckpt"), weights_only=True)
    stored.pop("parts", None)
    level = stored["module"]["modules"]["method"]["modules"]["network"]["modules"]["levels"]
    while "blocks" not in level["modules"]:
        level = level["modules"]["inner"]
    del level["modules"]["blocks"]["modules"]["0"]
    torch.save(stored, "incomplete.ckpt")
    assert "blocks/modules/0" in run("pol", "export", "checkpoint=incomplete.ckpt", code=2)
