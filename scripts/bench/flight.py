"""Benchmarks of `flight`: held-out real flights, modes against JSBSim, and run times."""

import subprocess
import sys
from pathlib import Path

import jsbsim
import numpy as np
import polars as pl
import torch
from common import HERE, clock, in_turn, real_data, scores, skyvigil, table
from pymavlink import DFReader

from skyvigil import flight
from skyvigil.flight.data import reading
from skyvigil.flight.predictor import parse_column_options
from skyvigil.flight.simulation import flights

sys.path.append(str(HERE.parents[1] / "tests"))
import flight_helpers as formats

PLAIN_JSBSIM = """
import time, skyvigil.flight as flight
fdm = flight.Aircraft().fdm
fdm.set_dt(1 / 120)
start = time.perf_counter()
for _ in range(120 * 4000):
    fdm.run()
print(4000 / (time.perf_counter() - start))
"""
BATCHED = """
import sys, time, torch, skyvigil.flight as flight
torch.set_num_threads(1)
torch.set_grad_enabled(False)
model = flight.Model.load(sys.argv[1], "cpu")
inputs = [part.repeat(512, 1, 1) for part in model.trim().held(model.layout, 25)]
model.rollout(*inputs)
start = time.perf_counter()
for _ in range(30):
    model.rollout(*inputs)
print(30 * 512 * 25 * model.layout.step_s / (time.perf_counter() - start))
"""


def real():
    metrics, rows = scores("flight", real_data() / "flight/f3a"), []
    for horizon in ("0.2", "2"):
        means = {name: model[horizon] for name, model in metrics["models"].items()}
        flight_scores = [entry["network"][horizon] for entry in metrics["flights"].values()]
        coverage = [entry["coverage"] for entry in flight_scores]
        rows.append(
            [
                f"{horizon} s",
                means["network"]["skill"],
                min(entry["skill"] for entry in flight_scores),
                min(min(entry["variables"].values()) for entry in flight_scores),
                *(means[name]["skill"] for name in ("mlp", "arx")),
                f"{np.mean(coverage):.0%} ({min(coverage):.0%} to {max(coverage):.0%} by flight)",
            ]
        )
    header = "ahead | `network` | its worst flight | its worst variable in any flight"
    return table(f"{header} | `mlp` | `arx` | 90% intervals cover", rows)


def _measure_total_throughput(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    runs = [
        subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(torch.get_num_threads())
    ]
    return f"{round(sum(float(run.communicate()[0].split()[-1]) for run in runs), -2):,.0f}"


def _simulate_50_hz_flight(seed):
    """Return a flight after a standstill, interpolated from the simulator's 10 Hz."""
    rng = np.random.default_rng(seed)
    truth = flights.simulate_flight("c172p", 3440, 1.0, rng)
    truth = truth.with_columns(yaw=np.unwrap(truth["yaw"]))
    rows = np.arange(5 * (len(truth) - 1)) / 5
    columns = {
        name: np.interp(rows, np.arange(len(truth)), truth[name]) for name in truth.columns[:-1]
    }
    truth = pl.DataFrame(columns).with_columns(manoeuvre=None)
    logged = formats.prepend_standstill(flights.add_sensor_noise(truth, 1.0, rng))
    # The runway's 100 rows last only 2 s at this rate, which would pass for a stall.
    return pl.concat([logged[:100]] * 4 + [logged])


def write_large_log(path):
    """Write a 100 MB DataFlash log of four different flights."""
    rows = pl.concat(map(_simulate_50_hz_flight, range(4)))
    rows = rows.with_columns(time=pl.int_range(pl.len()) / 50)
    path.write_bytes(formats.encode_dataflash(formats.build_dataflash_messages(rows)))


def _measure_reading():
    path = Path("large.bin")
    write_large_log(path)

    def run_message_loop():
        with DFReader.DFReader_binary(str(path)) as reader:
            while reader.recv_msg():
                pass

    def load_log():
        reading.synchronise_all(reading.read_sources(path, parse_column_options({})), 0.1)

    return [
        f"read and synchronise a simulated {path.stat().st_size / 1e6:.0f} MB `.bin`",
        f"{in_turn([load_log])[0]:.1f} s",
        f"{clock(run_message_loop):.0f} s (pymavlink's message loop)",
    ]


def _measure_step_ms(model):
    inputs, threads = model.trim().held(model.layout), torch.get_num_threads()
    torch.set_num_threads(1)
    [seconds] = in_turn([lambda: model.step(*inputs)], 500)
    torch.set_num_threads(threads)
    return f"{1e3 * seconds:.2f} ms"


def _format_root(value):
    return f"{value.real:.3g}" + f" ± {value.imag:.3g}i" * bool(value.imag)


def _compare_modes(model):
    trim = model.trim()
    aircraft = flight.Aircraft("c172p", float(trim.state[model.layout.state.index("airspeed")]))
    reference_roots = np.linalg.eigvals(jsbsim.FGLinearization(aircraft.fdm).system_matrix)
    for name, root in model.linearise(trim).modes.items():
        nearest_root = reference_roots[np.abs(reference_roots - root).argmin()]
        yield [
            name,
            _format_root(root),
            _format_root(nearest_root),
            f"{abs(root / nearest_root - 1):.0%}",
        ]


@torch.no_grad()
def simulated():
    skyvigil("flight", "train", "out=model")
    skyvigil("flight", "export", "checkpoint=model", "out=export")
    model, export = (flight.Model.load(path, "cpu") for path in ("model", "export/model.pt"))
    speeds = [
        _measure_reading(),
        [
            "simulated seconds a second, a process on each core",
            f"{_measure_total_throughput(BATCHED, 'model')} (batches of 512)",
            f"{_measure_total_throughput(PLAIN_JSBSIM)} (JSBSim at 120 Hz)",
        ],
        [
            "one step on one thread",
            f"{_measure_step_ms(export)} exported, {_measure_step_ms(model)} in Python",
            "",
        ],
    ]
    modes = table("mode | learned (1/s) | JSBSim's | off by", _compare_modes(model))
    return f"{modes}\n\n{table('job | skyvigil | peer', speeds)}"
