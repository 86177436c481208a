"""Distributed training, and resuming interrupted runs."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from checkpoint_helpers import load_checkpoint_tensors

from skyvigil.engine.training import SteppedModule

SINGLE_TRIAL_OPTIONS = [
    "heads.network.features=slow2",
    "heads.network.noise=0.1",
    "heads.forest.trees=1",
]
SMALL_TRAINING_OPTIONS = {
    "neo": [
        "sequences=10",
        "size_px=96",
        "diverse=false",
        "frames=4",
        "movers=6",
        "replay=100",
        "batch_size=8",
    ],
    "pol": ["steps=14", "batch_size=2", "width=6", "satellites=8", "reuse=2"],
    "flight": ["flights=1", "seconds=30", "updates=14", "members=2", "width=8", "model=network"],
    "health": ["experiment=rul", "runs=4", "rows=20", "folds=3", *SINGLE_TRIAL_OPTIONS],
}
# Each rank records a sum over every batch that it sees, and its weights at the end.
INSTRUMENTED_PROGRAM = """
import os, sys, torch
from skyvigil.cli.main import main
from skyvigil.engine.training import SteppedModule

batch_sums = []
def on_train_batch_start(self, batch, index):
    first = batch[0].double()
    batch_sums.append(float(first.nan_to_num().sum()))
def on_train_end(self):
    weights = [p.detach().clone() for p in self.parameters()]
    path = f"{type(self).__name__}_{self.steps}_{self.global_rank}.pt"
    torch.save((batch_sums[:10], weights), path)
    batch_sums.clear()
SteppedModule.on_train_batch_start, SteppedModule.on_train_end = on_train_batch_start, on_train_end
if __name__ == "__main__":
    sys.exit(max(main(line.split()) for line in sys.argv[1:]))
"""


def test_two_ranks_see_different_data_and_end_with_equal_weights(tmp_path):
    (tmp_path / "instrumented.py").write_text(INSTRUMENTED_PROGRAM)
    command_lines = [
        f"{task} train {' '.join(options)} trainer=nodes device=cpu out={task}"
        for task, options in SMALL_TRAINING_OPTIONS.items()
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    launcher_arguments = ["--local-addr=127.0.0.1", "instrumented.py"]
    result = subprocess.run(
        [*launcher, *launcher_arguments, *command_lines],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("Results are in") == 4
    for name in ("VetterModule_10", "NetworkModule_14", "StepperModule_14", "LifeNetwork_300"):
        (first_sums, first_weights), (second_sums, second_weights) = (
            torch.load(tmp_path / f"{name}_{rank}.pt") for rank in (0, 1)
        )
        assert any(first_sums) and not (set(first_sums) & set(second_sums)) - {0.0}
        torch.testing.assert_close(first_weights, second_weights, atol=0, rtol=0)
    assert all((tmp_path / task / "model.ckpt").exists() for task in SMALL_TRAINING_OPTIONS)


@pytest.mark.parametrize("task", SMALL_TRAINING_OPTIONS)
def test_a_stopped_run_resumes_to_the_same_weights(run, tmp_path, monkeypatch, task):
    run(task, "train", *SMALL_TRAINING_OPTIONS[task], "out=whole")
    executed_steps = []

    def interrupt_seventh_step(self, batch, index):
        executed_steps.extend([self.global_step] * bool(self.progress.name))
        if len(executed_steps) == 7 and self.progress.name:
            raise KeyboardInterrupt

    monkeypatch.setattr(
        SteppedModule, "on_train_batch_start", interrupt_seventh_step, raising=False
    )
    run(task, "train", *SMALL_TRAINING_OPTIONS[task], "save_every_s=0", "out=broken", code=130)
    assert [path.name for path in (tmp_path / "broken").iterdir()] == ["progress"]
    assert "resume=broken" in run(
        task, "train", *SMALL_TRAINING_OPTIONS[task], "out=broken", code=2
    )
    run(task, "train", "resume=broken")
    assert executed_steps[6:9] == [6, 6, 7]
    torch.testing.assert_close(
        load_checkpoint_tensors("broken"), load_checkpoint_tensors("whole"), atol=0, rtol=0
    )
    assert not (tmp_path / "broken/progress").exists()
    logs = tmp_path.glob("broken/training_logs/*/*/metrics.csv")
    assert any("loss" in path.read_text() for path in logs)
    assert "no unfinished run" in run(task, "train", "resume=broken", code=2)


def test_a_killed_run_resumes_and_logs_to_tensorboard(run, tmp_path):
    options = [*SMALL_TRAINING_OPTIONS["pol"][1:], "steps=40", "tensorboard=true"]
    command_line = [
        sys.executable,
        "-m",
        "skyvigil",
        "pol",
        "train",
        *options,
        "save_every_s=0",
        "out=killed",
    ]
    thread_environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command_line, env=os.environ | thread_environment) as process:
        while (
            process.poll() is None and not (tmp_path / "killed/progress/network/last.ckpt").exists()
        ):
            time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        assert "is locked" in run("pol", "train", "resume=killed", code=2)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "killed/model.ckpt").exists()
    run("pol", "train", "steps=0", "out=killed", "overwrite=true", code=2)
    state_path = tmp_path / "killed/progress/network/last.ckpt"
    intact_content = state_path.read_bytes()
    state_path.write_bytes(intact_content[:-100])
    assert "last.ckpt is damaged" in run("pol", "train", "resume=killed", code=2)
    state_path.write_bytes(intact_content)
    run("pol", "train", "resume=killed")
    run("pol", "train", *options, "out=whole")
    torch.testing.assert_close(
        load_checkpoint_tensors("killed"), load_checkpoint_tensors("whole"), atol=0, rtol=0
    )
    assert list(tmp_path.glob("whole/training_logs/network/tensorboard/events.*"))
    assert not list(tmp_path.glob("killed/.partial*"))


def test_spawned_ranks_in_a_slurm_job_report_a_failure_briefly(tmp_path):
    slurm_environment = {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_PROCID": "0"}
    command_line = [
        sys.executable,
        "-m",
        "skyvigil",
        "pol",
        "train",
        *SMALL_TRAINING_OPTIONS["pol"],
        "save_every_s=0",
    ]
    result = subprocess.run(
        [*command_line, "trainer.devices=2", "device=cpu", "out=o"],
        cwd=tmp_path,
        env=os.environ | slurm_environment,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert result.returncode == 2 and "File too large" in result.stderr
    assert "Traceback" not in result.stderr and not (tmp_path / "o").exists()


def test_unusable_trainer_settings_are_reported(run):
    assert "is unknown" in run("pol", "train", "trainer=big", code=2)
    assert "needs a GPU" in run(
        "pol", "train", *SMALL_TRAINING_OPTIONS["pol"], "trainer=gpu", "device=cpu", code=2
    )
    assert "srun or torchrun" in run("pol", "train", "trainer=nodes", code=2)
    assert "does not apply" in run("pol", "train", "+trainer.max_epochs=1", code=2)
    multiprocess_options = "trainer=ddp", "trainer.devices=2"
    assert "in one process" in run(
        "pol", "train", "model=forest", "satellites=8", "trees=1", *multiprocess_options
    )
