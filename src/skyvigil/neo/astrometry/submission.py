"""Reports for the Minor Planet Center (MPC): ADES as XML and PSV, and the 80-column format."""

import math
import unicodedata
from datetime import timedelta
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from skyvigil import __version__
from skyvigil.neo.astrometry import designations, mpc_codes
from skyvigil.neo.astrometry.submitter import NewSite, Submitter
from skyvigil.neo.astrometry.wcs import convert_to_unit_vectors
from skyvigil.neo.data.times.exposure_midpoint import MJD_ZERO, convert_to_datetime
from skyvigil.neo.reporting.results import Columns, Result

ADES_VERSION = "2022"
_RECORD_WIDTH = 80
# The range of `mag` in the ADES schema.
_MIN_MAG, _MAX_MAG = -5, 35
# Letters that Unicode does not decompose into an ASCII letter and an accent.
_ASCII_LETTERS = str.maketrans(
    dict(zip("ØøŁłĐđı’", "OoLlDdi'", strict=True))  # noqa: RUF001
    | {"ß": "ss", "Æ": "Ae", "æ": "ae", "Œ": "Oe", "œ": "oe"}
)

Context = dict[str, list[tuple[str, str]]]


def _format_sexagesimal(value: float, decimals: int, modulus: int) -> str:
    """`DD MM SS.s`, rounded as a whole so that 59.999 carries into the minutes."""
    unit = 10**decimals
    seconds, fraction = divmod(round(value * 3600 * unit) % (modulus * 3600 * unit), unit)
    return (
        f"{seconds // 3600:02d} {seconds // 60 % 60:02d} {seconds % 60:02d}.{fraction:0{decimals}d}"
    )


def _format_site_comment(site: NewSite) -> str:
    """The comment that the MPC requires with the code XXX."""
    longitude = _format_sexagesimal(site.longitude_deg, 1, 360)
    latitude = _format_sexagesimal(abs(site.latitude_deg), 1, 360)
    return (
        f"Long. {longitude} E, Lat. {latitude} {'S' if site.latitude_deg < 0 else 'N'}, "
        f"Alt. {round(site.altitude_m)}m, {site.source}"
    )


def _build_context(submitter: Submitter) -> Context:
    telescope, site = submitter.telescope, submitter.new_site
    context: Context = {
        "observatory": [("mpcCode", submitter.observatory)],
        "submitter": [("name", submitter.name)],
        "observers": [("name", name) for name in submitter.observers],
        "measurers": [("name", name) for name in submitter.measurers],
        "telescope": [
            ("design", telescope.design),
            ("aperture", f"{telescope.aperture_m:g}"),
            ("detector", telescope.detector),
            *([("fRatio", f"{telescope.focal_ratio:g}")] if telescope.focal_ratio else []),
        ],
        "software": [("objectDetection", f"skyvigil {__version__}")],
        "comment": [("line", _format_site_comment(site))] if site else [],
    }
    return {tag: items for tag, items in context.items() if items}


def _build_observation(detection: dict[str, Any], submitter: Submitter) -> dict[str, str]:
    """The ADES fields of one detection, in the schema's order. Empty fields are not written."""
    designation = detection["designation"]
    identifier_field = "trkSub"
    if designations.pack_designation(designation):
        identifier_field = "permID" if designations.is_permanent(designation) else "provID"
    has_mag = bool(submitter.band) and _MIN_MAG <= detection["mag"] <= _MAX_MAG
    time = convert_to_datetime(detection["mjd"]).isoformat(timespec="milliseconds")
    return {
        **{"permID": "", "provID": "", "trkSub": "", identifier_field: designation},
        "mode": submitter.telescope.mode,
        "stn": submitter.observatory,
        "obsTime": time.replace("+00:00", "Z"),
        "ra": f"{round(detection['ra'], 6) % 360:.6f}",
        "dec": f"{detection['dec']:+.6f}",
        "astCat": submitter.catalog,
        "mag": f"{detection['mag']:.2f}" if has_mag else "",
        "band": submitter.band if has_mag else "",
        "logSNR": f"{math.log10(max(detection['snr'], 1.0)):.2f}",
    }


def _format_xml(context: Context, observations: list[dict[str, str]]) -> bytes:
    root = ElementTree.Element("ades", version=ADES_VERSION)
    block = ElementTree.SubElement(root, "obsBlock")
    header, data = (ElementTree.SubElement(block, tag) for tag in ("obsContext", "obsData"))
    groups = [(header, tag, items) for tag, items in context.items()]
    groups += [(data, "optical", list(observation.items())) for observation in observations]
    for parent, tag, items in groups:
        group = ElementTree.SubElement(parent, tag)
        for key, value in items:
            if value:
                ElementTree.SubElement(group, key).text = value
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "UTF-8", xml_declaration=True)) + b"\n"


def _format_psv(context: Context, observations: list[dict[str, str]]) -> str:
    lines = [f"# version={ADES_VERSION}"]
    for tag, items in context.items():
        lines += [f"# {tag}", *(f"! {key} {value}" for key, value in items)]
    widths = {
        key: max(len(key), *(len(row[key]) for row in observations))
        for key in observations[0]
        if any(row[key] for row in observations)
    }
    for row in [{key: key for key in widths}, *observations]:
        lines.append("|".join(row[key].ljust(width) for key, width in widths.items()))
    return "\n".join(lines) + "\n"


def _format_mpc80_header(submitter: Submitter) -> list[str]:
    telescope = submitter.telescope
    ratio = f" f/{telescope.focal_ratio:g}" if telescope.focal_ratio else ""
    optics = f"{telescope.aperture_m:g}-m{ratio} {telescope.design}"
    lines = [f"COD {submitter.observatory}", f"CON {submitter.name}"]
    if submitter.new_site:
        lines.append(f"COM {_format_site_comment(submitter.new_site)}")
    lines += [f"OBS {name}" for name in submitter.observers]
    lines += [f"MEA {name}" for name in submitter.measurers]
    lines.append(f"TEL {' + '.join([optics, telescope.detector, *telescope.extra_optics])}")
    lines.append(f"NET {mpc_codes.CATALOG_NAMES[submitter.catalog]}")
    # The format is ASCII, so accents are dropped.
    decomposed = (unicodedata.normalize("NFKD", line.translate(_ASCII_LETTERS)) for line in lines)
    return [line.encode("ascii", "ignore").decode()[:_RECORD_WIDTH] for line in decomposed]


def format_mpc80_record(
    observation: dict[str, str], mjd: float, ra_deg: float, dec_deg: float
) -> str:
    """Format the ADES fields `observation` as 80 columns, from the unrounded time and position."""
    identifier = designations.pack_designation(observation["permID"] or observation["provID"])
    identifier = identifier or f"{'':5}{observation['trkSub']:7}"
    day, microdays = divmod(round(mjd * 1e6), 10**6)
    date = f"{MJD_ZERO + timedelta(days=day):%Y %m %d}.{microdays:06d}"
    ra = _format_sexagesimal(ra_deg / 15, 3, 24)
    dec = ("-" if dec_deg < 0 else "+") + _format_sexagesimal(abs(dec_deg), 2, 360)
    mode, photometry = mpc_codes.MODE_LETTERS[observation["mode"]], ""
    if observation["mag"]:
        band = mpc_codes.BAND_LETTERS[observation["band"]]
        photometry = f"{float(observation['mag']):4.1f} {band}"
    return f"{identifier}  {mode}{date}{ra}{dec}{'':9}{photometry:12}{observation['stn']}"


def find_measured_tracklets(result: Result) -> NDArray[np.bool_]:
    """Return a mask of the tracklets that can be submitted.

    The positions of a stacked tracklet lie on its fitted line, so they are not independent.
    """
    return np.asarray(result.tracklets["shape"] != "stack")


def assign_designations(result: Result) -> NDArray[np.str_]:
    """Return each tracklet's designation: that of a secure match, or else a temporary one."""
    detections, frames = result.detections, result.sequence.frames
    epoch_mjd = designations.select_epoch_mjd(frames[0].mjd, frames[-1].mjd)
    directions = convert_to_unit_vectors(detections["ra"], detections["dec"])
    epoch_directions = np.empty((result.count, 3))
    for index in range(result.count):
        rows = detections["tracklet"] == index + 1
        elapsed_days = detections["mjd"][rows] - epoch_mjd
        epoch_directions[index] = np.polyfit(elapsed_days, directions[rows], 1)[1]
    epoch_directions /= np.linalg.norm(epoch_directions, axis=1, keepdims=True)
    temporary = designations.create_temporary_designations(
        epoch_directions, result.tracklets["snr"], epoch_mjd
    )
    known = result.tracklets.get("designation", np.full(result.count, ""))
    return np.where((known == "") & find_measured_tracklets(result), temporary, known)


def write_submission(output_directory: Path, detections: Columns, submitter: Submitter) -> None:
    """Write `ades.xml`, `ades.psv` and `mpc80.txt`.

    `detections` has one or more rows of `designation`, `mjd`, `ra`, `dec`, `mag` and `snr`.
    """
    columns = (values.tolist() for values in detections.values())
    rows = [dict(zip(detections, row, strict=True)) for row in zip(*columns, strict=True)]
    observations = [_build_observation(row, submitter) for row in rows]
    context = _build_context(submitter)
    records = _format_mpc80_header(submitter) + [
        format_mpc80_record(observation, row["mjd"], row["ra"], row["dec"])
        for observation, row in zip(observations, rows, strict=True)
    ]
    (output_directory / "ades.xml").write_bytes(_format_xml(context, observations))
    (output_directory / "ades.psv").write_text(_format_psv(context, observations), encoding="utf-8")
    (output_directory / "mpc80.txt").write_text("\n".join(records) + "\n", encoding="ascii")
