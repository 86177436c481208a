"""The verbs of `skyvigil pol`. Each writes its files to `output_directory`."""

from collections.abc import Callable
from pathlib import Path

import torch

from skyvigil.engine import export as torchscript
from skyvigil.engine.checkpoint import reject_export
from skyvigil.engine.settings import Settings
from skyvigil.io.csv_writing import write_table
from skyvigil.io.errors import reject_paths
from skyvigil.io.output import Outcome
from skyvigil.pol.model.orbit import convert_to_states
from skyvigil.pol.nodes import DIRECTIONS, KINDS, MODES, SS, STATE_COLUMNS, STEP_S
from skyvigil.pol.predictor import load_marker, run_prediction
from skyvigil.pol.reporting import report


def predict(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    marked = run_prediction(paths, settings)
    write_table(output_directory / "nodes.csv", marked.nodes)
    write_table(output_directory / "manoeuvres.csv", marked.manoeuvres)
    report.write_report(output_directory / "report.html", marked)
    change_count = int((marked.pattern.nodes[:, 3] != SS).sum())
    findings = {"node": change_count, "burn": len(marked.manoeuvres)}
    return Outcome(
        [*report.format_notes(marked), *report.format_summary(marked)],
        change_count,
        findings=findings,
    )


def simulate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    from skyvigil.pol.simulation.histories import write_simulated

    reject_paths("pol simulate", paths)
    change_count = (write_simulated(settings, output_directory)["Node"] != "SS").sum()
    file_format = {"states": "SPLID files", "elements": "TLE histories"}[settings["observe"]]
    return Outcome(
        [
            f"Simulated {settings['satellites']:,} satellites for {settings['days']} days as "
            f"{file_format}, with {change_count:,} nodes after their starts."
        ]
    )


def train(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    # Lightning takes seconds to import, and prediction does not need it.
    from skyvigil.pol.training import workflow

    return workflow.train(paths, settings, output_directory)


def evaluate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    from skyvigil.pol.training import evaluation

    return evaluation.evaluate(paths, settings, output_directory)


def export(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    from skyvigil.pol.training.examples import simulate_observations

    reject_paths("pol export", paths)
    reject_export(settings["checkpoint"])
    marker, card = load_marker(settings["model"], settings["checkpoint"])
    observed = next(simulate_observations(4, 1200, settings["seed"], torch.device("cpu"), 1.0, 1.0))
    time_s = observed.start_s[:, None] + STEP_S * torch.arange(observed.known.shape[1])
    card = card | {
        "inputs": {
            "states": f"(B, T, 7) float64 {', '.join(STATE_COLUMNS)}, 2 hours apart; NaN in a gap",
            "start_s": "(B,) float64 Unix time of each first state",
        },
        "outputs": {
            "nodes": "(N, 5) object, step, direction, kind, mode",
            "confidence": "(N,)",
            "burns": "(M, 4) object, direction, first step, last step",
            "delta_v_m_s": "(M,)",
        },
        "codes": {"direction": DIRECTIONS, "kind": KINDS, "mode": MODES},
    }
    inputs = convert_to_states(observed.elements, time_s), observed.start_s.clone()
    torchscript.write_export(marker, inputs, "pol", card, output_directory)
    return Outcome([f"Exported the {card['model']} as model.pt, and checked it on example.pt."])


def demo(step: Callable[..., Path]) -> None:
    """`step(verb, name, paths, overrides, **path keys)` runs a verb and returns its `out` path."""
    histories = step("simulate", "histories", [], ["satellites=12", "observe=elements"])
    step("predict", "predict", [histories])
    step("evaluate", "evaluate", [histories], ["tolerance=36"])
