"""The pages and summaries of `neo predict` and `neo evaluate`."""

import math
from pathlib import Path
from typing import Any

import torch

from skyvigil.neo.reporting.report_images import render_field_view, render_tracklet_views
from skyvigil.neo.reporting.results import Result
from skyvigil.reports.pages import write_page

MAX_REPORT_TRACKLETS = 100


def _get_tracklet_rows(result: Result, max_count: int) -> list[dict[str, Any]]:
    columns = result.tracklets
    return [
        {key: values[index].item() for key, values in columns.items()}
        for index in range(min(max_count, result.count))
    ]


def format_motion(row: dict[str, Any]) -> str:
    """Format the rate and direction of tracklet `row`, in sky coordinates if they are known."""
    if math.isfinite(row["rate_arcsec_per_min"]):
        rate, angle = row["rate_arcsec_per_min"], row["position_angle_deg"]
        return f"{rate:,.3f} arcsec/min at position angle {angle:.1f} deg"
    rate, angle = row["rate_px_per_hour"], row["pixel_angle_deg"]
    return f"{rate:,.1f} px/hour at {angle:.1f} deg from +x toward +y"


def format_headline(result: Result) -> str:
    frame_count = len(result.frames) + len(result.left_out)
    frames = f"{len(result.frames)} of {frame_count}" if result.left_out else str(frame_count)
    count = f"{result.count:,}" if result.count else "No"
    return f"{count} tracklet{'s' * (result.count != 1)} in {frames} frames"


def format_summary(result: Result) -> list[str]:
    """Return the summary lines that `neo predict` prints."""
    lines = [format_headline(result) + "."]
    lines += [
        f"  {row['tracklet']}: {format_motion(row)}, {row['detections']} detections, "
        f"SNR {row['snr']:.1f}{' (stacked)' * (row['shape'] == 'stack')}, score {row['score']:.3f}"
        + f", {row.get('known')}"
        * bool(row.get("known"))
        for row in _get_tracklet_rows(result, 10)
    ]
    if result.count > 10:
        lines.append(f"  and {result.count - 10:,} more in summary.csv")
    lines += [f"Left out {name}: {reason}." for name, reason in result.left_out[:10]]
    if len(result.left_out) > 10:
        lines.append(f"report.html names {len(result.left_out) - 10} more that were left out.")
    return [*lines, result.searched, *result.notes]


@torch.inference_mode()
def write_report(path: Path, result: Result, submission: str) -> None:
    field, findings = render_field_view(result), result.findings
    tracklets = _get_tracklet_rows(result, MAX_REPORT_TRACKLETS)
    for index, row in enumerate(tracklets):
        points = field.convert_to_image_xy(
            findings.path[index, findings.frame[findings.tracklet == index]]
        )
        row |= {
            "motion": format_motion(row),
            "points": points,
            **render_tracklet_views(result, index),
        }
    write_page(
        path,
        "skyvigil.neo.reporting",
        "predict.html",
        headline=format_headline(result),
        result=result,
        field=field,
        tracklets=tracklets,
        submission=submission,
        has_magnitudes=any(math.isfinite(frame["depth_mag"]) for frame in result.frames),
    )
