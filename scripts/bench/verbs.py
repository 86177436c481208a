"""Every verb of every task, small and large, through the command, Python and TorchScript."""

import contextlib
import io
import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch
from common import DEVICE, clock, in_turn, skyvigil, table

import skyvigil as package
from skyvigil.cli.main import main
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import resolve_settings

ROLES = "target=fault group=run time=time"
# Each case's task and name, and its keys for `simulate` and for `train`.
CASES = [
    ("neo", "5 x 512²", "size_px=512", "sequences=10"),
    ("neo", "5 x 2048²", "size_px=2048 stars=3000", "sequences=100"),
    ("health", "2,160 rows", "runs=36 rows=60", f"data {ROLES} model=plsda"),
    ("health", "96,000 rows", "runs=600 rows=160", f"data {ROLES} model=plsda"),
    ("pol", "5 TLE histories", "satellites=5 observe=elements", "steps=10 satellites=64"),
    ("pol", "500 TLE histories", "satellites=500 observe=elements", "steps=100 satellites=64"),
    ("flight", "2 minutes", "flights=1 seconds=120", "data"),
    ("flight", "2 hours", "flights=12 seconds=600", "data updates=1000"),
]
TORCH_ALONE = """
import time
start = time.perf_counter()
import json, sys, torch
model = torch.jit.load("export/model.pt", sys.argv[1])
inputs, times = torch.load("inputs.pt", sys.argv[1]), []
with torch.inference_mode(), torch.jit.optimized_execution(False):
    for _ in range(4):
        [output.cpu() for output in model(*inputs)]
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
print(json.dumps([times[0], sorted(times[1:])[1]]))
"""


def machine() -> str:
    facts = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", facts)
    has_gpu = choose_device(DEVICE).type == "cuda"
    processor = name[1] if name else platform.machine()
    return (
        f"Measured on {torch.get_num_threads()} cores of an {processor}, "
        f"with {torch.cuda.get_device_name() if has_gpu else 'no GPU'}, Python "
        f"{platform.python_version()} and torch {torch.__version__}."
    )


def _in_this_process(*words: str) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        return clock(lambda: main([*words, f"device={DEVICE}"]) == 0 or sys.exit(1))


def _tensors(task: str) -> tuple:
    """What the export takes for the whole of `data`."""
    cpu = torch.device("cpu")
    if task == "neo":
        from skyvigil.neo.data.reading import read_sequence

        return read_sequence([Path("data")], resolve_settings("neo/predict", {})).detector_inputs(
            cpu
        )
    if task == "health":
        return package.health.Model.load("model").read("data").to(cpu)
    if task == "pol":
        from skyvigil.pol.predictor import padded

        return padded(package.pol.read_histories("data").histories)
    from skyvigil.flight.data.examples import Track

    model = package.flight.Model.load("model")
    track = Track.of(model.read("data")[0], model.layout, whole_tables=True)
    return track.inputs(track.starts(0), 1)


def _case(task: str, simulating: str, training: str) -> tuple[list[str], list[float]]:
    own = ["checkpoint=model"] * (task in ("health", "flight"))
    steps = [
        (["simulate", *simulating.split(), "seed=31"], "data"),
        (["train", *training.split()], "model"),
        (["predict", "data", *own], "found"),
        (["evaluate", "data", *own, *["baselines=false"] * (task == "neo")], "scored"),
        (["export", *own], "export"),
    ]
    cells = [
        f"{skyvigil(task, *words, f'out={out}').seconds:.1f}, {_in_this_process(task, *words):.1f}"
        for words, out in steps
    ]
    function = package.neo.detect if task == "neo" else getattr(package, task).predict
    stored = "model" if own else None
    times = in_turn(
        [
            lambda: skyvigil(task, "predict", "data", *own),
            lambda: skyvigil(task, "predict", "data", "checkpoint=export/model.pt"),
            lambda: function("data", checkpoint=stored, device=DEVICE),
            lambda: function("data", checkpoint="export/model.pt", device=DEVICE),
        ]
    )
    torch.save(_tensors(task), "inputs.pt")
    line = [sys.executable, "-c", TORCH_ALONE, choose_device(DEVICE).type]
    return cells, times + json.loads(subprocess.check_output(line, stderr=subprocess.DEVNULL))


def every_verb() -> str:
    import skyvigil.engine.training  # noqa: F401

    verbs, interfaces = [], []
    for number, (task, name, simulating, training) in enumerate(CASES):
        Path(str(number)).mkdir()
        with contextlib.chdir(str(number)):
            cells, times = _case(task, simulating, training)
        length = re.search(r"(sequences|steps|updates|model)=\w+", training)
        verbs.append([f"`{task}`", name, *cells, f"`{length[0]}`" if length else ""])
        interfaces.append([f"`{task}`", name, *times])
    return "\n\n".join(
        [
            table(
                "task | input | simulate | train | predict | evaluate | export | keys of train",
                verbs,
            ),
            table(
                "`predict` of | input | command | with the export | function | with the export | "
                "torch alone, first | torch alone, again",
                interfaces,
            ),
        ]
    )
