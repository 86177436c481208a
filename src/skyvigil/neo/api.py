"""The verbs of `skyvigil neo`. Each writes its files into `output_directory`."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from skyvigil.engine import export as torchscript
from skyvigil.engine.checkpoint import reject_export
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Settings
from skyvigil.io.csv_writing import write_columns
from skyvigil.io.errors import UserError, format_name_list, reject_paths
from skyvigil.io.output import Outcome
from skyvigil.neo.astrometry.submission import (
    assign_designations,
    find_measured_tracklets,
    write_submission,
)
from skyvigil.neo.astrometry.submitter import Submitter, read_submitter
from skyvigil.neo.data.provenance import describe_synthetic_frames
from skyvigil.neo.data.reading import list_fits_files, read_sequence
from skyvigil.neo.detectors import METHOD_RULES, build_detector, select_method_settings
from skyvigil.neo.model.detector import Findings
from skyvigil.neo.reporting import report
from skyvigil.neo.reporting.regions import write_regions
from skyvigil.neo.reporting.results import KNOWN_COLUMNS, Result
from skyvigil.neo.search import run_detector, search_field
from skyvigil.neo.simulation import sequences
from skyvigil.neo.simulation.injection import inject_nights
from skyvigil.neo.simulation.scenarios import check_simulator, simulator_settings


def _describe_submission(result: Result, submitter: Submitter) -> str:
    is_measured = find_measured_tracklets(result)
    text = "Wrote ades.xml, ades.psv and mpc80.txt for the Minor Planet Center"
    text += ", without the tracklets seen only in the stack" * (not is_measured.all())
    text += ". Check each tracklet before you send one."
    if submitter.new_site:
        numbered_count = np.char.isdigit(result.tracklets["designation"][is_measured]).sum()
        text += (
            " A request for an observatory code must be in ADES and may contain only numbered "
            f"near-Earth asteroids; {numbered_count} of the {is_measured.sum()} tracklets matched "
            "a numbered object."
        )
    return text


def _write_tables(output_directory: Path, result: Result) -> None:
    write_columns(output_directory / "tracklets.csv", result.columns)
    write_columns(output_directory / "summary.csv", result.tracklets)
    if result.known is not None:
        columns = {
            name: [row[index] for row in result.known] for index, name in enumerate(KNOWN_COLUMNS)
        }
        write_columns(output_directory / "known.csv", columns)


def predict(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    """Search the frames in `paths`, and write the tables, the report and any MPC submission."""
    submitter, blockers = read_submitter(settings)
    result = search_field(paths, settings)
    if submitter:
        blockers += describe_synthetic_frames(result.sequence.frames)
    blockers = result.submission_blockers + blockers
    is_measured = find_measured_tracklets(result)
    if not is_measured.any():
        blockers = [
            "no tracklet was measured in single frames"
            if result.count
            else "there is nothing to report"
        ]
    if submitter and not blockers:
        designations = assign_designations(result)
        result = dataclasses.replace(
            result, tracklets=result.tracklets | {"designation": designations}
        )
        indices = result.detections["tracklet"] - 1
        detections = result.detections | {"designation": designations[indices]}
        measured = {name: values[is_measured[indices]] for name, values in detections.items()}
        write_submission(output_directory, measured, submitter)
        submission = _describe_submission(result, submitter)
    else:
        submission = f"No Minor Planet Center report: {'; '.join(blockers)}."
    _write_tables(output_directory, result)
    write_regions(output_directory / "tracklets.reg", result)
    report.write_report(output_directory / "report.html", result, submission)
    known_count = sum(map(bool, result.tracklets.get("known", ())))
    findings = {"tracklet": result.count, "new": result.count - known_count}
    unread_directories = [
        child.name
        for path in paths
        for child in (sorted(path.iterdir()) if path.is_dir() else ())
        if child.is_dir()
        and child not in paths
        and os.access(child, os.R_OK)
        and list_fits_files(child)
    ]
    notes = [f"Subfolders were not read: {format_name_list(unread_directories)}."] * bool(
        unread_directories
    )
    return Outcome(
        [*report.format_summary(result), *notes, submission], result.count, findings=findings
    )


def simulate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    """Write a simulated sequence, or inject movers into copies of the frames in `paths`."""
    if paths:
        check_simulator(settings)
        if settings["aperture_m"] is not None:
            raise UserError(
                "Injection into existing frames takes min_snr= and max_snr=, not aperture_m=. "
                f"Remove aperture_m={settings['aperture_m']}."
            )
        sequence = read_sequence(paths, settings)
        detector = build_detector(align=settings["align"])
        device = choose_device(settings["device"])
        nights = [
            (night, run_detector(detector, night, device))
            for night in map(sequence.select_frames, sequence.find_nights())
        ]
        injected = inject_nights(nights, settings)
        sequences.write_simulated(injected, output_directory)
        existing_count = sum(len(findings.score) for _, findings in nights)
        return Outcome(
            [
                f"Added {len(injected.truth.names) - existing_count} movers to "
                f"{len(injected.headers)} frames. "
                f"truth.csv also lists the {existing_count} found there before."
            ]
        )
    sequences.write_simulated(sequences.simulate(**simulator_settings(settings)), output_directory)
    size_px = settings["size_px"]
    return Outcome(
        [
            f"Simulated {settings['frames']} frames of {size_px} x {size_px} pixels "
            f"with {settings['movers']} movers."
        ]
    )


def train(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    # Lightning takes seconds to import, and prediction does not need it.
    """Train a vetter on simulated sequences, and on movers injected into any frames in `paths`."""
    from skyvigil.neo.training import workflow

    return workflow.train(paths, settings, output_directory)


def evaluate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    """Score the detectors against ground truth, or run the study that `experiment=` selects."""
    from skyvigil.neo.training import evaluation

    return evaluation.evaluate(paths, settings, output_directory)


def export(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    """Export the configured detector as TorchScript. `paths` must be empty."""
    reject_paths("neo export", paths)
    example = sequences.simulate(
        frames=4, size_px=160, stars=40, movers=2, seed=settings["seed"], device="cpu"
    )
    reject_export(settings["checkpoint"])
    inputs = tuple(
        value.clone() for value in example.sequence.detector_inputs(torch.device("cpu"))[:3]
    )
    card = {
        "settings": {key: settings[key] for key in METHOD_RULES},
        "inputs": {
            "frames": "(T, H, W) counts, NaN where masked",
            "mjd": "(T,) float64 mid-exposure times",
            "exposure_s": "(T,), optional",
            "saturation": "(T,) counts, optional",
            "sky": "(T, 81, 3) float64 unit vectors of a 9x9 lattice of pixels, optional",
        },
        "outputs": list(Findings._fields),
    }
    torchscript.write_export(
        build_detector(**select_method_settings(settings)), inputs, "neo", card, output_directory
    )
    return Outcome(
        [f"Exported the {settings['method']} detector as model.pt, and checked it on example.pt."]
    )


def demo(run_step: Callable[..., Path]) -> None:
    """Run the demo verbs.

    `run_step(verb, name, paths, overrides, **path_keys)` runs one verb and returns its output
    directory.
    """
    frames = run_step("simulate", "frames", [], ["frames=8", "min_snr=3"])
    run_step("predict", "predict", [frames])
    run_step("evaluate", "evaluate", [frames])
