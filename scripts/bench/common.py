"""What the benchmarks share: clocks, commands, the real data and Markdown tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
DEVICE = os.environ.get("SKYVIGIL_BENCH_DEVICE", "auto")
# A child's peak memory would count that of the process which forked it, so a small one does.
_WATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
NO_DATA = 77


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def real_data() -> Path:
    folder = Path(os.environ.get("SKYVIGIL_DATA", HERE.parents[2] / "shared" / "data"))
    if not folder.is_dir():
        sys.exit(NO_DATA)
    return folder.resolve()


def python(*words: object) -> Cost:
    line = [sys.executable, "-c", _WATCH, sys.executable, *map(str, words)]
    done = subprocess.run(line, check=True, stdout=subprocess.PIPE)
    seconds, peak_kb = map(float, done.stdout.split())
    return Cost(seconds, peak_kb * 1024 / 1e9)


def skyvigil(*words: object) -> Cost:
    """With no out=, the results go under the current folder, which is a temporary one."""
    device = [f"device={DEVICE}"] * (DEVICE != "auto")
    return python("-m", "skyvigil", *words, *device)


def scores(task: str, *words: object) -> dict:
    """The `metrics.json` of an `evaluate`."""
    with tempfile.TemporaryDirectory() as folder:
        skyvigil(task, "evaluate", *words, f"out={folder}")
        return json.loads(Path(folder, "metrics.json").read_text(encoding="utf-8"))


def clock(job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def in_turn(jobs: list, repeats: int = 3) -> list[float]:
    """Each job's median seconds. They take turns, so that a busy spell falls on all of them."""
    rounds = [[clock(job) for job in jobs] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(header: str, rows) -> str:
    """`header` has bars between its names. Floats keep the digits that a timing has."""
    lines = [f"| {header} |", "|---" * (header.count("|") + 1) + "|"]
    return "\n".join([*lines, *(f"| {' | '.join(map(_cell, row))} |" for row in rows)])
