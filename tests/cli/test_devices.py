"""Every verb keeps its tensors on the selected device, and equal seeds give equal results."""

from contextlib import nullcontext
from pathlib import Path

import polars as pl
import pytest
import torch
from checkpoint_helpers import load_checkpoint_tensors
from polars.testing import assert_frame_equal
from pretend_gpu import simulate_cuda

from skyvigil import TASKS

SIMULATE_OPTIONS = {
    "neo": "size_px=128 stars=40 movers=2 min_snr=12",
    "health": "runs=18 rows=24 channels=50",
    "pol": "satellites=3 days=40 changes=1 observe=elements",
    "flight": "flights=1 seconds=30",
}
TRAIN_OPTIONS = {
    "neo": "sequences=10 size_px=96 diverse=false frames=4 search=vote batch_size=8 replay=100",
    "health": "data target=fault group=run time=time folds=3 model=plsda features=instant",
    "pol": "steps=1 batch_size=2 width=6 satellites=8",
    "flight": "data updates=10 members=2 width=8",
}
HAS_GPU = torch.cuda.is_available()
RESULT_NAMES = {"neo": "tracklets.csv", "pol": "nodes.csv"}


@pytest.mark.skipif(HAS_GPU, reason="CUDA is simulated only without a real GPU")
def test_simulated_cuda_detects_mixed_devices():
    from skyvigil.pol.model.orbit import pick

    with simulate_cuda() as checker:
        pick(torch.ones(1, 2, 3, device="cuda"), torch.zeros(1, 2, dtype=torch.long))
    assert [violation.rpartition(": ")[2] for violation in checker.violations] == [
        "gather mixes devices"
    ]


@pytest.mark.parametrize("task", TASKS)
def test_each_verb_keeps_its_tensors_on_the_device(run, task):
    checkpoint_options = ["checkpoint=model"] * (task in ("health", "flight"))
    with nullcontext() if HAS_GPU else simulate_cuda() as checker:
        run(task, "simulate", *SIMULATE_OPTIONS[task].split(), "out=data")
        run(task, "train", *TRAIN_OPTIONS[task].split(), "out=model")
        run(task, "predict", "data", *checkpoint_options, "out=gpu")
        run(task, "evaluate", "data", "checkpoint=model")
        if task == "neo":
            run(task, "simulate", "data")
    assert HAS_GPU or (checker.call_count > 10_000 and not checker.violations)
    run(task, "predict", "data", *checkpoint_options, "out=cpu", "device=cpu")
    name = RESULT_NAMES.get(task, "predictions.csv")
    on_gpu, on_cpu = (pl.read_csv(Path(directory, name)) for directory in ("gpu", "cpu"))
    assert len(on_cpu)
    assert_frame_equal(on_gpu, on_cpu, rel_tol=1e-3, abs_tol=0.02)


@pytest.mark.parametrize("task", TASKS)
def test_a_seed_gives_the_same_data_and_model(run, task):
    def run_and_read_files(verb, options, seed, out):
        run(task, verb, *options[task].split(), f"seed={seed}", "device=cpu", f"out={out}")
        files = [
            path for path in sorted(Path(out).iterdir()) if path.suffix in (".csv", ".tle", ".fits")
        ]
        return [path.read_bytes() for path in files]

    first_contents = run_and_read_files("simulate", SIMULATE_OPTIONS, 1, "data")
    assert (
        first_contents
        == run_and_read_files("simulate", SIMULATE_OPTIONS, 1, "again")
        != run_and_read_files("simulate", SIMULATE_OPTIONS, 2, "other")
    )
    for out in "ab":
        run_and_read_files("train", TRAIN_OPTIONS, 1, out)
    torch.testing.assert_close(
        load_checkpoint_tensors("a"), load_checkpoint_tensors("b"), atol=0, rtol=0
    )


def test_simulators_create_tensors_on_the_given_device():
    from skyvigil.health.simulation.spacecraft import Failures, fly
    from skyvigil.pol.training.examples import simulated_lot

    cpu, kind = torch.device("cpu"), torch.arange(8)
    failures = Failures(kind, 0 * kind, 0 * kind, torch.ones(8), torch.ones(8) * 100)
    with torch.device("meta"):
        shard = simulated_lot(0, 8, 0, cpu, 0.5, 1.0)
        readings = fly(failures, 4, torch.Generator(cpu))
    assert all(part.isfinite().all() for part in (*shard, *readings.values()))
