"""Tracklets as a DS9 region file."""

from pathlib import Path

import numpy as np

from skyvigil.neo.model.maps import apply_maps
from skyvigil.neo.reporting.results import Result


def write_regions(path: Path, result: Result) -> None:
    """Write a circle per detection, in ICRS or, without a WCS, in pixels of the first frame."""
    findings, detections = result.findings, result.detections
    if result.count and np.isfinite(detections["ra"]).all():
        system, radius = ["icrs"], '6"'
        positions = np.column_stack([detections["ra"], detections["dec"]])
    else:
        first_index = int(findings.used.nonzero()[0, 0])
        name = " ".join(result.sequence.frames[first_index].name.replace(";", " ").split())
        system, radius = [f"# pixels of {name}", "image"], "6"
        canvas_xy = findings.path[findings.tracklet, findings.frame] + findings.residual_px
        # DS9 counts pixels from 1.
        positions = (
            result.sequence.convert_to_file_pixels(
                apply_maps(findings.to_frame[first_index], canvas_xy).numpy()
            )
            + 1
        )
    is_first_detection = np.diff(detections["tracklet"], prepend=0) > 0
    lines = ["# Region file format: DS9 version 4.1", "global color=green width=1", *system]
    for (x, y), tracklet, is_first in zip(
        positions.tolist(), detections["tracklet"].tolist(), is_first_detection, strict=True
    ):
        label = f" text={{{tracklet}}}" if is_first else ""
        lines.append(f"circle({x:.7f},{y:.7f},{radius}) # tag={{tracklet {tracklet}}}{label}")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")
