"""Running the detector on files."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Settings, resolve_settings
from skyvigil.io.errors import UserError
from skyvigil.io.progress import show_indeterminate_progress
from skyvigil.neo.data.nights import MIN_FRAME_COUNT
from skyvigil.neo.data.reading import Sequence, create_frame_count_error, read_sequence
from skyvigil.neo.data.survey import find_fields
from skyvigil.neo.detectors import load_or_build_detector
from skyvigil.neo.model.detector import Detector, Findings
from skyvigil.neo.reporting.results import Result, build_result, list_unregistered_frames

if TYPE_CHECKING:
    from astropy.table import Table

PathLike = str | os.PathLike[str]


def run_detector(detector: nn.Module, sequence: Sequence, device: torch.device) -> Findings:
    """Run `detector` on `device`, and return its findings on the CPU.

    Raises:
        UserError: fewer than three frames can be registered.
    """
    detector.to(device)
    # On a single call, TorchScript's profiling optimiser costs more time than it saves.
    with (
        torch.inference_mode(),
        torch.jit.optimized_execution(False),
        show_indeterminate_progress("Searching"),
    ):
        try:
            outputs = detector(*sequence.detector_inputs(device))
        except (ValueError, torch.jit.Error) as error:
            if "Lower max_rate" not in str(error):
                raise
            raise UserError(str(error).strip().splitlines()[-1]) from error
        findings = Findings(*(value.cpu() for value in outputs))
    if findings.used.sum() < 3:
        left_out = list_unregistered_frames(sequence, findings) + sequence.left_out
        hint = "If the frames are already aligned, add align=false."
        raise create_frame_count_error(int(findings.used.sum()), left_out, hint)
    return findings


def _select_searchable_night(sequence: Sequence) -> Sequence:
    """Leave out the stray frames of other nights. `find_fields` separates full nights."""
    indices, *other_groups = sequence.find_nights()
    if other_groups:
        raise UserError(
            f"{sequence.frames[indices[0]].name} and {sequence.frames[other_groups[0][0]].name} "
            "are from different nights. Name the files of one night at a time."
        )
    start, stop = indices[0], indices[-1] + 1
    reason = f"it is from another night, which has fewer than {MIN_FRAME_COUNT} usable frames"
    strays = [(frame.name, reason) for frame in sequence.frames[:start] + sequence.frames[stop:]]
    return dataclasses.replace(sequence.select_frames(indices), left_out=sequence.left_out + strays)


def search_field(paths: Iterable[Path], settings: Settings) -> Result:
    """Search the frames of one field and night, with the keys of `conf/neo/predict.yaml`."""
    known = None
    if settings["known"] is not None:
        from skyvigil.neo.astrometry.known_objects import (
            mark_known,
            read_known,
        )  # Polars is slow to import.

        known = read_known(Path(settings["known"]).expanduser())
    device = choose_device(settings["device"])
    detector = load_or_build_detector(settings, device)
    sequence = _select_searchable_night(read_sequence(paths, settings))
    result = build_result(sequence, run_detector(detector, sequence, device))
    # An export has its own settings.
    is_stack_requested = isinstance(detector, Detector) and settings["search"] == "stack"
    result = dataclasses.replace(result, is_stack_requested=is_stack_requested)
    return result if known is None else mark_known(result, known, settings)


def _convert_to_table(result: Result) -> "Table":
    from astropy.table import Table

    columns = result.columns
    columns |= {name: np.ma.masked_invalid(columns[name]) for name in ("ra", "dec")}
    table = Table(columns)
    table.meta.update(
        summary=Table(result.tracklets),
        left_out=dict(result.left_out),
        notes=result.notes,
        searched=result.searched,
    )
    return table


def _search_fields(fields: dict[str, list[Path]], settings: Settings) -> "Table":
    """Search each of `fields` and join the results, as the command does for a survey."""
    from astropy.table import vstack

    tables, summaries, errors, tracklet_count = [], [], [], 0
    metadata: dict[str, Any] = {"left_out": {}, "notes": []}
    searched = []
    for field_name, files in fields.items():
        try:
            table = _convert_to_table(search_field(files, settings))
        except UserError as error:
            errors.append(error)
            metadata["left_out"] |= {f"{field_name}/{path.name}": str(error) for path in files}
            metadata["notes"].append(f"{field_name} was not searched: {error}")
            continue
        field_metadata, table.meta = table.meta, {}
        summary = field_metadata["summary"]
        for rows in (table, summary):
            rows["field"] = np.full(len(rows), field_name)
            rows["field_tracklet"] = rows["tracklet"]
            rows["tracklet"] += tracklet_count
        tracklet_count += len(summary)
        tables.append(table)
        summaries.append(summary)
        for file_name, reason in field_metadata["left_out"].items():
            metadata["left_out"][f"{field_name}/{file_name}"] = reason
        metadata["notes"] += [f"{field_name}: {note}" for note in field_metadata["notes"]]
        searched.append(f"{field_name}: {field_metadata['searched']}")
    if not tables:
        raise errors[0]
    joined = vstack(tables)
    joined.meta.update(metadata, summary=vstack(summaries), searched="\n".join(searched))
    return joined


def detect(paths: PathLike | Iterable[PathLike], **options: Any) -> "Table":
    """Find what moves in FITS frames. Each field and each night is searched separately.

    Args:
        paths: a directory, or several files and directories.
        options: the keys of `skyvigil neo predict`, such as `method="classic"` or `hdu=1`.

    Returns:
        A row per detection, with the columns of `tracklets.csv`; `ra` and `dec` (degrees, ICRS)
        are masked without a WCS. `meta` holds `summary` (a table with a row per tracklet),
        `left_out` (file name to reason), `notes` and `searched` (how deep the search went).
        With several fields or nights, both tables also have the columns `field` and
        `field_tracklet`, and the other entries of `meta` are prefixed with the field's name.

    Raises:
        UserError: a `ValueError` that names the file or option, the cause and the fix.
    """
    path_arguments = [paths] if isinstance(paths, str | os.PathLike) else paths
    input_paths = [Path(path).expanduser() for path in path_arguments]
    settings = resolve_settings("neo/predict", options)
    if fields := find_fields(input_paths, settings):
        return _search_fields(fields, settings)
    return _convert_to_table(search_field(input_paths, settings))
