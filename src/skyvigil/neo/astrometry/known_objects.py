"""`known=`: which tracklets are objects that have an orbit or an ephemeris."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch

from skyvigil.engine.settings import Number, Settings
from skyvigil.io.errors import UserError, format_name_list
from skyvigil.io.tables.table_reading import (
    PARQUET,
    WORKBOOKS,
    normalize_name,
    read_columns,
    read_text,
)
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.neo.astrometry import orbits, sequence_solution
from skyvigil.neo.astrometry.designations import parse_designation, unpack_designation
from skyvigil.neo.astrometry.submitter import read_site_position_m
from skyvigil.neo.astrometry.wcs import Floats, convert_to_ra_dec_deg, convert_to_unit_vectors
from skyvigil.neo.data.times.exposure_midpoint import DAY_S, MJD_ZERO
from skyvigil.neo.data.times.frame_times import TIME_COLUMNS, parse_time_cell
from skyvigil.neo.model.maps import apply_maps
from skyvigil.neo.reporting.results import Result
from skyvigil.neo.simulation import physics

_ARCSEC_PER_RAD = 648000 / np.pi
# The default of known_arcsec=, before the allowance for an orbit's age.
_BASE_TOLERANCE_ARCSEC = 20.0
# Orbits further than this from their epoch get an accuracy warning.
_STALE_ORBIT_AGE_DAYS = 200
# At 500 asteroids per square degree, one lies this near by chance for 1% of tracklets, and must
# then also share the motion. Orbits within 100 days of their epoch are more accurate than this.
_MAX_SECURE_OFFSET_ARCSEC = 10.0
# The error of the predicted motion, as a fraction of the arc, for a match and for a secure match.
_MAX_MOTION_ERROR_FRACTION = 0.1
_MAX_SECURE_MOTION_ERROR_FRACTION = 0.03
# The error of the measured displacement between a tracklet's first and last detections.
_DISPLACEMENT_ERROR_PX = 1.5
# A match is ambiguous if another has an offset below this multiple of its own.
_MIN_RIVAL_OFFSET_RATIO = 3.0
Ephemerides = dict[str, tuple[Floats, Floats]]  # each object's times and unit vectors


@dataclass(frozen=True)
class Predictions:
    """N objects at the T frames' times."""

    names: list[str]
    designations: list[str]  # as in ADES; empty for an object without one
    directions: Floats  # (N, T, 3)
    tolerance_arcsec: Floats  # (N,) maximum error of the predicted position
    parallax_arcsec: Floats  # (N,) additional error if the site is unknown
    v_mag: Floats
    age_days: Floats


class Match(NamedTuple):
    """A tracklet whose position and motion agree with those of a known object."""

    offset_arcsec: float
    tracklet_index: int
    object_index: int
    is_precise: bool  # whether they agree within the limits for a secure match


def _parse_angle_deg(text: str, sexagesimal_unit: str) -> float:
    from astropy.coordinates import Angle

    try:
        return float(text.replace(",", "."))
    except ValueError:
        return float(Angle(text.replace(",", "."), sexagesimal_unit).deg)


def _parse_times_mjd(path: Path, texts: list[str]) -> list[float | None]:
    """Parse the times as one column, since a later row can settle the order of day and month."""
    try:
        column = pl.Series("time", texts, pl.String)
        has_comma = any("," in text for text in texts)
        seconds, kind = parse_time_column(column, has_comma, strict=False, expect_dates=True)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    # Ephemerides from several sources can mix JD, MJD and calendar dates in one column.
    return [
        (unix_s - MJD_ZERO.timestamp()) / DAY_S
        if kind == "date" and unix_s is not None
        else parse_time_cell(text)
        for text, unix_s in zip(texts, seconds, strict=True)
    ]


def read_known(path: Path) -> pl.DataFrame | Ephemerides:
    """Read MPCORB orbits, or else an ephemeris table of `name, time, ra, dec`, from `path`."""
    if not path.is_file():
        raise UserError(f"known={path} is not a file.")
    is_text = path.suffix.lower() not in (*WORKBOOKS, *PARQUET)
    if is_text and (orbit_table := orbits.read_orbits(path, read_text(path))) is not None:
        return orbit_table
    required_columns = {
        "name": ("name", "object", "designation", "targetname"),
        "time": TIME_COLUMNS,
    }
    columns = read_columns(
        path, required_columns | {"ra": ("ra", "ra_deg"), "dec": ("dec", "dec_deg")}
    )
    rows: dict[str, dict[float, tuple[float, float]]] = {}
    times_mjd = _parse_times_mjd(path, columns["time"])
    first_spellings: dict[str, str] = {}
    for mjd, spelling, time, ra, dec in zip(times_mjd, *columns.values(), strict=True):
        name = first_spellings.setdefault(normalize_name(spelling), spelling)
        try:
            ra_dec = _parse_angle_deg(ra, "hourangle"), _parse_angle_deg(dec, "deg")
        except ValueError:
            ra_dec = np.nan, np.nan
        if mjd is None or not (0 <= ra_dec[0] <= 360 and abs(ra_dec[1]) <= 90):
            raise UserError(
                f"{path}: '{time}', '{ra}', '{dec}' ({name}) is not a JD or a UTC time like "
                "2026-03-09T04:05:06, with RA and Dec in degrees or sexagesimal."
            )
        if not name:
            raise UserError(f"{path}: the row of '{time}' has no name. Name the object in each.")
        if rows.setdefault(name, {}).setdefault(mjd, ra_dec) != ra_dec:
            raise UserError(f"{path} gives {name} two different places at '{time}'.")
    if not rows:
        raise UserError(f"{path} lists no objects.")
    if single_row_names := [name for name, ra_dec_by_mjd in rows.items() if len(ra_dec_by_mjd) < 2]:
        raise UserError(
            f"{path} has one row for {single_row_names[0]}; interpolating its motion requires "
            "two or more times."
        )
    return {
        name: (
            np.array(sorted(ra_dec_by_mjd)),
            convert_to_unit_vectors(*np.array([ra_dec_by_mjd[t] for t in sorted(ra_dec_by_mjd)]).T),
        )
        for name, ra_dec_by_mjd in rows.items()
    }


def _parse_ephemeris_designations(names: list[str]) -> dict[str, str]:
    """A table that numbers its objects 1, 2, 3 does not mean Ceres, Pallas and Juno."""
    return {
        name: "" if name.isdecimal() and float(name) <= len(names) else parse_designation(name)
        for name in names
    }


def _interpolate_ephemerides(table: Ephemerides, mjd: Floats, notes: list[str]) -> Predictions:
    from scipy.interpolate import make_interp_spline

    directions = {}
    for name, (times, vectors) in table.items():
        step_days = np.median(np.diff(times))
        if times[0] - step_days <= mjd.min() and mjd.max() <= times[-1] + step_days:
            directions[name] = make_interp_spline(times, vectors, min(3, len(times) - 1))(mjd)
    if uncovered_count := len(table) - len(directions):
        notes.append(
            f"The ephemeris of {uncovered_count} of the known objects does not cover these times."
        )
    vectors = np.array(list(directions.values())).reshape(-1, len(mjd), 3)
    nan_values = np.full(len(vectors), np.nan)
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    designation_by_name = _parse_ephemeris_designations(list(table))
    return Predictions(
        list(directions),
        [designation_by_name[name] for name in directions],
        vectors,
        np.full(len(nan_values), _BASE_TOLERANCE_ARCSEC),
        np.zeros(len(nan_values)),
        nan_values,
        nan_values,
    )


def _propagate_orbits(
    table: pl.DataFrame,
    mjd: Floats,
    settings: Settings,
    centre: Floats,
    radius_rad: float,
    notes: list[str],
) -> Predictions:
    observer, middle_index = (
        orbits.locate_observer(read_site_position_m(settings), mjd),
        len(mjd) // 2,
    )
    if not observer.has_site:
        code = settings["observatory"]
        reason = f"{code} has no fixed site" if code else "observatory= adds parallax"
        notes.append(f"Known objects were placed as from the Earth's centre; {reason}.")
    approximate_offset = (
        orbits.compute_heliocentric_positions(table, observer.tt_mjd[middle_index, None])[:, 0]
        - observer.position[middle_index]
    )
    distance = np.linalg.norm(approximate_offset, axis=1)
    # Nothing bound to the Sun passes the Earth at over 0.05 AU a day.
    search_radius_rad = radius_rad + 0.02 + 0.05 * np.ptp(mjd) / distance
    table = table.filter(
        approximate_offset @ centre / distance > np.cos(np.minimum(search_radius_rad, np.pi))
    )
    offset = orbits.compute_astrometric_positions(table, observer)
    distance, from_sun = (
        np.linalg.norm(offset, axis=2),
        offset[:, middle_index] + observer.position[middle_index],
    )
    sun_au, observer_distance_au = np.linalg.norm(from_sun, axis=1), distance[:, middle_index]
    phase = np.arccos(
        np.clip((from_sun * offset[:, middle_index]).sum(1) / sun_au / observer_distance_au, -1, 1)
    )
    values = (
        table["absolute_mag"].to_numpy(),
        table["slope"].to_numpy(),
        sun_au,
        observer_distance_au,
        phase,
    )
    v_mag = physics.apparent_magnitude(*map(torch.tensor, values)).numpy()
    age_days = np.abs(table["epoch_mjd"].to_numpy() - mjd[middle_index])
    # The error from neglecting planetary perturbations grows with the square of `age_days`.
    tolerance_arcsec = _BASE_TOLERANCE_ARCSEC + np.minimum(
        700 * (age_days / 365) ** 2 / observer_distance_au, 3600
    )
    parallax = (
        orbits.EARTH_RADIUS_AU / observer_distance_au * _ARCSEC_PER_RAD * (not observer.has_site)
    )
    names = table["name"].to_list()
    designations = [
        unpack_designation(packed) or ("" if name == packed else parse_designation(name))
        for packed, name in zip(table["packed_designation"], names, strict=True)
    ]
    directions = offset / distance[..., None]
    return Predictions(names, designations, directions, tolerance_arcsec, parallax, v_mag, age_days)


def _find_matches(result: Result, known: Predictions, pixel_arcsec: float) -> list[Match]:
    """Return every pair whose position and motion agree, in order of increasing offset."""
    frame_indices, tracklet_indices = (
        result.findings.frame.numpy(),
        result.findings.tracklet.numpy(),
    )
    measured, matches = (
        convert_to_unit_vectors(result.detections["ra"], result.detections["dec"]),
        [],
    )
    for tracklet_index in range(result.count):
        rows = tracklet_indices == tracklet_index
        residuals = (known.directions[:, frame_indices[rows]] - measured[rows]) * _ARCSEC_PER_RAD
        offset_arcsec = np.linalg.norm(residuals.mean(1), axis=1)
        arc_arcsec = np.linalg.norm(measured[rows][-1] - measured[rows][0]) * _ARCSEC_PER_RAD
        rotation_rad = min(2.0, 2 * np.pi * np.ptp(result.detections["mjd"][rows]))
        motion_error_arcsec = np.linalg.norm(residuals[:, -1] - residuals[:, 0], axis=1)
        motion_error_arcsec -= _DISPLACEMENT_ERROR_PX * pixel_arcsec
        is_match = (offset_arcsec < known.tolerance_arcsec + known.parallax_arcsec) & (
            motion_error_arcsec
            < _MAX_MOTION_ERROR_FRACTION * arc_arcsec + rotation_rad * known.parallax_arcsec
        )
        is_precise = (offset_arcsec < _MAX_SECURE_OFFSET_ARCSEC) & (
            motion_error_arcsec < _MAX_SECURE_MOTION_ERROR_FRACTION * arc_arcsec
        )
        matches += [
            Match(float(offset_arcsec[index]), tracklet_index, index, bool(is_precise[index]))
            for index in np.flatnonzero(is_match).tolist()
        ]
    return sorted(matches)


def _find_secure_designations(matches: list[Match], known: Predictions) -> dict[int, str]:
    """Return the designations, by tracklet index, of the matches that are precise and unique."""
    competing: dict[tuple[str, int | str], list[Match]] = defaultdict(list)

    def get_identity(match: Match) -> int | str:
        # A file can list one object twice, as concatenated MPCORB and NEA files do.
        return known.designations[match.object_index] or match.object_index

    for match in matches:
        competing["tracklet", match.tracklet_index].append(match)
        competing["object", get_identity(match)].append(match)
    designations = {}
    for match in matches:
        pair = match.tracklet_index, get_identity(match)
        is_ambiguous = any(
            rival.is_precise or rival.offset_arcsec < _MIN_RIVAL_OFFSET_RATIO * match.offset_arcsec
            for rival in competing["tracklet", pair[0]] + competing["object", pair[1]]
            if (rival.tracklet_index, get_identity(rival)) != pair
        )
        if match.is_precise and not is_ambiguous:
            designations[match.tracklet_index] = known.designations[match.object_index]
    return designations


def mark_known(result: Result, table: pl.DataFrame | Ephemerides, settings: Settings) -> Result:
    """Add each tracklet's `known` name and `designation`, and the known objects in the field."""
    Number(0, optional=True).check("known_arcsec", settings["known_arcsec"])
    sequence, findings, notes = result.sequence, result.findings, list(result.notes)
    sky, names = sequence_solution.solve_astrometry(sequence, findings), [""] * result.count
    offsets = np.full(result.count, np.nan)
    designations: dict[int, str] = {}
    known_rows: list[tuple[Any, ...]] = []
    if sky.projection is None:
        notes.append("Known objects cannot be placed, since the frames have no WCS.")
    else:
        mjd, used = (
            np.array([frame.mjd for frame in sequence.frames]),
            findings.used.nonzero()[:, 0],
        )
        canvas = (
            apply_maps(findings.to_canvas[used], sequence.build_lattice()).flatten(0, 1).numpy()
        )
        centre, adjacent = sky.convert_canvas_to_sky(canvas.mean(0) + np.array([[0, 0], [1, 0]]))
        if isinstance(table, dict):
            known = _interpolate_ephemerides(table, mjd, notes)
        else:
            radius_rad = float(
                np.linalg.norm(sky.convert_canvas_to_sky(canvas) - centre, axis=1).max()
            )
            known = _propagate_orbits(table, mjd, settings, centre, radius_rad, notes)
        if settings["known_arcsec"] is not None:
            known.tolerance_arcsec[:] = settings["known_arcsec"]
        tracklet_by_object: dict[int, int] = {}
        matches = _find_matches(
            result, known, float(np.linalg.norm(adjacent - centre)) * _ARCSEC_PER_RAD
        )
        designations = _find_secure_designations(matches, known)
        for offset, tracklet, object_index, _ in matches:
            if not names[tracklet] and object_index not in tracklet_by_object:
                names[tracklet], offsets[tracklet], tracklet_by_object[object_index] = (
                    known.names[object_index],
                    offset,
                    tracklet + 1,
                )
        middle = len(mjd) // 2
        *xy, depth = (known.directions[:, middle] @ np.linalg.inv(sky.projection)).T
        canvas_xy = np.stack(xy, 1) / depth[:, None]
        in_field = (depth > 0) & ((canvas_xy >= canvas.min(0)) & (canvas_xy <= canvas.max(0))).all(
            1
        )
        ra, dec = convert_to_ra_dec_deg(known.directions[:, middle])
        for object_index in sorted({*np.flatnonzero(in_field).tolist(), *tracklet_by_object}):
            values = (
                mjd[middle],
                ra[object_index].round(6),
                dec[object_index].round(6),
                known.v_mag[object_index].round(1),
            )
            known_rows.append(
                (
                    known.names[object_index],
                    *map(float, values),
                    float(known.age_days[object_index].round()),
                    tracklet_by_object.get(object_index),
                )
            )
        notes.append(
            f"{len(tracklet_by_object)} of the {len(known_rows)} known objects in the field "
            "match a tracklet."
        )
        insecure = [
            str(number)
            for number in sorted(tracklet_by_object.values())
            if number - 1 not in designations
        ]
        if insecure:
            notes.append(
                f"The matches of these tracklets are ambiguous or imprecise, so a submission gives "
                f"them temporary designations: {format_name_list(insecure)}."
            )
        if (max_age_days := max((row[5] for row in known_rows), default=0)) > _STALE_ORBIT_AGE_DAYS:
            notes.append(
                f"Orbits up to {max_age_days:,.0f} days from their epoch may be arcminutes off."
            )
    known_names = np.array(names, str)
    return dataclasses.replace(
        result,
        detections=result.detections | {"known": known_names[findings.tracklet.numpy()]},
        tracklets=result.tracklets
        | {
            "known": known_names,
            "known_offset_arcsec": offsets.round(1),
            "designation": np.array(
                [designations.get(index, "") for index in range(result.count)], str
            ),
        },
        notes=notes,
        known=known_rows,
    )
