"""Convert the detector's tensors to tables of detections, tracklets and frames."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from skyvigil.io.errors import UserError
from skyvigil.neo.astrometry import sequence_solution
from skyvigil.neo.astrometry.wcs import Floats, convert_to_ra_dec_deg, parse_solution
from skyvigil.neo.data.reading import Sequence
from skyvigil.neo.data.times.exposure_midpoint import convert_to_datetime
from skyvigil.neo.model.detector import Findings
from skyvigil.neo.model.maps import apply_maps

COLUMNS = ("tracklet", "file", "mjd", "x", "y", "ra", "dec", "snr", "score")
KNOWN_COLUMNS = ("name", "mjd", "ra", "dec", "v_mag", "orbit_age_days", "tracklet")
SHAPES = np.array(["point", "trail", "fuzzy", "stack"])

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Result:
    sequence: Sequence
    findings: Findings
    detections: Columns  # COLUMNS and mag, by tracklet and then by time
    tracklets: Columns
    frames: list[dict[str, Any]]
    left_out: list[tuple[str, str]]
    notes: list[str]
    submission_blockers: list[str]  # why the result must not be submitted
    known: list[tuple[Any, ...]] | None = None  # KNOWN_COLUMNS of the known objects in the field
    is_stack_requested: bool = False

    @property
    def count(self) -> int:
        return len(self.findings.score)

    @property
    def columns(self) -> Columns:
        """The columns of `tracklets.csv`."""
        return {key: self.detections[key] for key in (*COLUMNS, "known") if key in self.detections}

    @property
    def searched(self) -> str:
        """A description of the rate range and depth of the stack search."""
        min_rate, max_rate, track_count, stack_snr_limit = self.findings.stack.tolist()
        if not track_count:
            return "Only single-frame detections were linked" + (
                ": the rate limits and the frames' size leave no tracks to stack."
                if self.is_stack_requested
                else "; search=stack goes deeper."
            )
        noise = np.array([frame["depth_counts"] / frame["transparency"] for frame in self.frames])
        snr = stack_snr_limit / np.linalg.norm(np.median(noise) / noise)
        text = f"Stacked {track_count:.1e} tracks of {min_rate * self.sequence.binning:.3g} to "
        text += (
            f"{max_rate * self.sequence.binning:.3g} px/hour, down to an SNR of {snr:.1f} a frame"
        )
        depth_mag = np.median([frame["depth_mag"] for frame in self.frames]) + 2.5 * np.log10(
            5 / snr
        )
        return text + (f" (magnitude {depth_mag:.1f})." if np.isfinite(depth_mag) else ".")


def list_unregistered_frames(sequence: Sequence, findings: Findings) -> list[tuple[str, str]]:
    """Return the name of each frame that failed registration, with the likely cause."""
    star_counts = findings.stars.numpy()
    median_count = np.median(
        star_counts[findings.used.numpy()] if findings.used.any() else star_counts
    )
    return [
        (
            frame.name,
            f"it shows too few stars to register ({count}): cloud, or a very small field"
            if count < max(10, 0.3 * median_count)
            else "its stars do not match the other frames': another field",
        )
        for frame, count, used in zip(sequence.frames, star_counts, findings.used, strict=True)
        if not used
    ]


def _compute_magnitudes(sequence: Sequence, frame: NDArray[np.int64], counts: Floats) -> Floats:
    zero_points = np.array([item.zero_point_mag for item in sequence.frames], np.float64)
    flux = np.where(counts > 0, counts * sequence.binning**2, np.nan)
    return zero_points[frame] - 2.5 * np.log10(flux)


def _build_detection_columns(
    sequence: Sequence, findings: Findings, sky: sequence_solution.Astrometry
) -> Columns:
    frame, xy = findings.frame.numpy(), findings.xy.numpy()
    directions = np.empty((len(frame), 3))
    for t in np.unique(frame):
        directions[frame == t] = sky.convert_pixels_to_sky(int(t), xy[frame == t])
    ra, dec = convert_to_ra_dec_deg(directions)
    x, y = sequence.convert_to_file_pixels(xy).T
    return {
        "tracklet": findings.tracklet.numpy() + 1,
        "file": np.array([item.name for item in sequence.frames])[frame],
        "mjd": np.array([item.mjd for item in sequence.frames])[frame],
        "x": x.round(3),
        "y": y.round(3),
        "ra": ra.round(7) % 360,
        "dec": dec.round(7),
        "snr": findings.snr.double().numpy().round(2),
        "score": findings.score[findings.tracklet].numpy().round(6),
        "mag": _compute_magnitudes(sequence, frame, findings.counts.double().numpy()).round(2),
    }


def _build_tracklet_columns(
    sequence: Sequence, findings: Findings, sky: sequence_solution.Astrometry, detections: Columns
) -> Columns:
    tracklet_index = findings.tracklet.numpy()
    detection_counts = np.bincount(tracklet_index, minlength=len(findings.score))
    first_rows = detection_counts.cumsum() - detection_counts

    def compute_mean(values: Floats) -> Floats:
        is_finite = np.isfinite(values)
        counts = np.bincount(tracklet_index, is_finite, len(detection_counts))
        return np.bincount(
            tracklet_index, np.where(is_finite, values, 0), len(detection_counts)
        ) / np.where(counts, counts, np.nan)

    path, frame = findings.path.numpy(), findings.frame.numpy()
    midpoint_xy = (
        path[tracklet_index[first_rows], frame[first_rows]]
        + path[tracklet_index[first_rows], frame[first_rows + detection_counts - 1]]
    ) / 2
    velocity = findings.velocity_px_per_hour.numpy()
    direction = sky.convert_canvas_to_sky(midpoint_xy)
    rad_per_hour = (sky.convert_canvas_to_sky(midpoint_xy + 1e-3 * velocity) - direction) / 1e-3
    east = np.cross([0.0, 0.0, 1.0], direction)
    eastward, northward = (
        (rad_per_hour * east).sum(1),
        (rad_per_hour * np.cross(direction, east)).sum(1),
    )
    shape = SHAPES[findings.shape.numpy()]
    rms_px = np.sqrt(compute_mean(findings.residual_px.square().sum(1).numpy())) * sequence.binning
    return {
        "tracklet": tracklet_index[first_rows] + 1,
        "detections": detection_counts,
        **{key: detections[key][first_rows] for key in ("file", "mjd", "x", "y", "ra", "dec")},
        "rate_arcsec_per_min": (np.degrees(np.linalg.norm(rad_per_hour, axis=1)) * 60).round(4),
        "position_angle_deg": np.degrees(np.arctan2(eastward, northward)).round(2) % 360,
        "rate_px_per_hour": (np.hypot(*velocity.T) * sequence.binning).round(3),
        "pixel_angle_deg": _compute_pixel_angle_deg(
            findings, frame[first_rows], midpoint_xy, velocity
        ).round(2)
        % 360,
        "snr": compute_mean(detections["snr"]).round(1),
        "stacked_snr": (compute_mean(detections["snr"]) * np.sqrt(detection_counts)).round(1),
        "mag": compute_mean(detections["mag"]).round(2),
        # A stacked tracklet's positions lie on its line, so their scatter was never measured.
        "rms_px": np.where(shape == "stack", np.nan, rms_px).round(3),
        "shape": shape,
        "score": detections["score"][first_rows],
        "log10_chance": findings.log10_chance.numpy().round(1),
    }


def _compute_pixel_angle_deg(
    findings: Findings, frame: NDArray[np.int64], xy: Floats, velocity: Floats
) -> Floats:
    """The direction of motion in each tracklet's first frame, from +x toward +y."""
    ends = torch.from_numpy(np.stack([xy, xy + 1e-3 * velocity], 1))
    dx, dy = apply_maps(findings.to_frame[frame], ends).diff(dim=1)[:, 0].numpy().T
    return np.asarray(np.degrees(np.arctan2(dy, dx)))


def _build_frame_rows(sequence: Sequence, findings: Findings) -> list[dict[str, Any]]:
    depth_mag = _compute_magnitudes(
        sequence, np.arange(len(sequence.frames)), findings.depth_counts.numpy()
    )
    return [
        {
            "file": frame.name,
            "mjd": frame.mjd,
            "utc": f"{convert_to_datetime(frame.mjd):%Y-%m-%d %H:%M:%S}"
            if frame.mjd > 5000
            else "",
            "time_source": frame.time_source,
            "stars": int(findings.stars[t]),
            "matched_stars": int(findings.matched_stars[t]),
            "fwhm_px": float(findings.fwhm_px[t]) * sequence.binning
            if findings.stars[t]
            else math.nan,
            "registration_error_px": float(findings.registration_error_px[t]) * sequence.binning
            if findings.matched_stars[t]
            else math.nan,
            "transparency": float(findings.transparency[t]),
            "depth_counts": float(findings.depth_counts[t]) * sequence.binning**2,
            "depth_mag": float(depth_mag[t]),
            "candidates": int(findings.candidates[t]),
        }
        for t, frame in enumerate(sequence.frames)
        if findings.used[t]
    ]


def _describe_missing_wcs(sequence: Sequence) -> str:
    for frame in sequence.frames:
        try:
            if frame.header:
                parse_solution(frame.header)
        except UserError as error:
            return f"the WCS of {frame.name} cannot be used: {error} (plate-solve the frames)"
    return "the frames have no WCS (plate-solve them)"


def build_result(sequence: Sequence, findings: Findings) -> Result:
    """Add file names, times, sky positions and magnitudes to `findings`, which are on the CPU."""
    sky = sequence_solution.solve_astrometry(sequence, findings)
    blockers = [warning for warning in (sequence.time_warning, sky.wcs_warning) if warning]
    notes = [f"{warning[0].upper()}{warning[1:]}." for warning in blockers]
    used = findings.used.nonzero()[:, 0].tolist()
    if sky.projection is None:
        blockers.append(_describe_missing_wcs(sequence))
    elif untrusted_names := [sequence.frames[t].name for t in used if t not in sky.trusted]:
        notes.append(
            f"{len(untrusted_names)} of the frames, such as {untrusted_names[0]}, have no WCS "
            "or one that their stars contradict; their positions come from the other "
            "frames' WCS."
        )
    if not findings.matched_stars.any():
        notes.append(
            "No stars were matched: the frames were placed by their WCS, or taken as aligned."
        )
    if sequence.binning > 1:
        notes.append("The frames are colour mosaics and were searched in 2x2 blocks.")
    if not findings.complete:
        notes.append(
            f"The search is incomplete: voting stopped at its limit, with "
            f"{int(findings.voted_tracks):,} tracks among "
            f"{int(findings.candidates.sum()):,} detections, most of them noise. Raise "
            "threshold_sigma= or min_votes=, or set max_rate_px_per_hour=."
        )
    detections = _build_detection_columns(sequence, findings, sky)
    return Result(
        sequence,
        findings,
        detections,
        _build_tracklet_columns(sequence, findings, sky, detections),
        _build_frame_rows(sequence, findings),
        sorted(sequence.left_out + list_unregistered_frames(sequence, findings)),
        notes,
        blockers,
    )
