import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from ades import packUtil, xmltompc80col
from astropy.coordinates import EarthLocation, SkyCoord
from astropy.io import fits
from astropy.time import Time
from lxml import etree
from neo_helpers import rewrite_frames

from skyvigil.engine.settings import resolve_settings
from skyvigil.io.errors import UserError
from skyvigil.neo.astrometry import mpc_codes
from skyvigil.neo.astrometry.submission import write_submission
from skyvigil.neo.astrometry.submitter import read_site_position_m, read_submitter

OPTIONS = {
    "observatory": "088",
    "submitter": "A. O'Name <&>",
    "measurers": "A. O'Name, Ł. Öther",
    "telescope": "0.4-m f/8 reflector + CMOS",
}
NEW_SITE = {
    "observatory": "xxx",
    "site_longitude_deg": -70.999999,
    "site_latitude_deg": -0.5,
    "site_altitude_m": 0,
    "site_source": "Google Earth",
}
ARGUMENTS = [*(f"{key}={value}" for key, value in OPTIONS.items()), "search=vote"]
SUBMISSION_FILES = {"ades.xml", "ades.psv", "mpc80.txt"}


def copy_without_mark(source, target, **cards):
    def remove_mark(_, pixels, header):
        del header["ORIGIN"], header["SKYVIGIL"]
        header.update(cards)
        return pixels

    return rewrite_frames(source, target, remove_mark)


@pytest.fixture(scope="module")
def unmarked_frames(frames, tmp_path_factory):
    return copy_without_mark(frames, tmp_path_factory.mktemp("unmarked"))


def read_valid_rows(path):
    tree = etree.parse(path)
    etree.XMLSchema(etree.parse(str(files("ades") / "data/xsd/submit.xsd"))).assertValid(tree)
    return [{field.tag: field.text for field in row} for row in tree.iter("optical")]


def convert_to_xml(converter, source):
    target = source.with_name(f"{converter}.xml")
    command = [sys.executable, "-m", f"ades.{converter}", source, target]
    subprocess.run(command, check=True, capture_output=True)
    return target


def read_options(**options):
    return read_submitter(resolve_settings("neo/predict", OPTIONS | options))


def write_detections(directory, options, **columns):
    """Write a submission, and return its 80-column lines."""
    columns = {"designation": "Ab1", "mjd": 60000.1, "ra": 1.0, "dec": 2.0, "mag": 9.96} | columns
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()), 10.0)
    detections = dict(zip([*columns, "snr"], arrays, strict=True))
    write_submission(directory, detections, read_options(**options)[0])
    return (directory / "mpc80.txt").read_text().splitlines()


def has_submission(directory):
    return bool(SUBMISSION_FILES & {path.name for path in Path(directory).iterdir()})


def test_three_formats_are_valid_and_agree(run, unmarked_frames):
    run("neo", "predict", unmarked_frames, "out=o", *ARGUMENTS, "band=Sr", "catalog=gaia dr3")
    rows, table = read_valid_rows("o/ades.xml"), pl.read_csv("o/tracklets.csv")
    np.testing.assert_allclose([float(row["ra"]) for row in rows], table["ra"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(
        Time([row["obsTime"] for row in rows]).mjd, table["mjd"], atol=1e-8, rtol=0
    )
    assert {(row["stn"], row["band"], row["astCat"]) for row in rows} == {("088", "Sr", "Gaia3")}
    names = pl.read_csv("o/summary.csv")["designation"]
    assert names.n_unique() == 3
    assert [row["trkSub"] for row in rows] == names[table["tracklet"] - 1].to_list()
    assert read_valid_rows(convert_to_xml("psvtoxml", Path("o/ades.psv"))) == rows
    converted = etree.parse(convert_to_xml("mpc80coltoxml", Path("o/mpc80.txt")))
    declinations = [float(dec.text) for dec in converted.iter("dec")]
    np.testing.assert_allclose(declinations, table["dec"], atol=1e-5, rtol=0)
    assert {band.text for band in converted.iter("band")} == {"r"}
    assert {"NET Gaia-DR3", "MEA L. Other"} <= set(Path("o/mpc80.txt").read_text().splitlines())


def test_known_objects_use_the_matching_identifier_field(tmp_path):
    expected = [
        ("permID", "433"),
        ("permID", "700000"),
        ("permID", "12P"),
        ("provID", "2024 YR4"),
        ("provID", "C/2021 A1"),
        ("trkSub", "Ab12cd"),
    ]
    write_detections(tmp_path, {}, designation=[name for _, name in expected])
    rows = read_valid_rows(tmp_path / "ades.xml")
    assert [next(iter(row.items())) for row in rows] == expected
    assert not any("mag" in row for row in rows)
    assert read_valid_rows(convert_to_xml("psvtoxml", tmp_path / "ades.psv")) == rows
    converted = etree.parse(convert_to_xml("mpc80coltoxml", tmp_path / "mpc80.txt"))
    assert [(row[0].tag, row[0].text) for row in converted.iter("optical")] == expected


def test_rounding_carries_and_keeps_the_sign(tmp_path):
    line = write_detections(tmp_path, {}, mjd=58483.9999999, ra=359.99999999, dec=-0.9999999)[-1]
    assert line[15:56] == "2019 01 01.00000000 00 00.000-01 00 00.00"
    line = write_detections(tmp_path, {"band": "V"}, dec=-0.5)[-1]
    assert line[44:] == "-00 30 00.00         10.0 V      088"


def test_records_parse_back_with_astropy(tmp_path):
    rng = np.random.default_rng(0)
    seconds = rng.integers(0, 5400, (200, 2)) * 60 - rng.choice([0, 1e-4, 0.004, 7.3], (200, 2))
    ra, dec = seconds[:, 0] / 240 % 360, seconds[:, 1] / 3600 * rng.choice([-1, 1, -0.01], 200)
    lines = write_detections(tmp_path, {}, ra=ra, dec=dec)[-200:]
    assert {len(line) for line in lines} == {80}
    parsed = SkyCoord(
        [line[32:44] for line in lines], [line[44:56] for line in lines], unit=("hourangle", "deg")
    )
    assert parsed.separation(SkyCoord(ra, dec, unit="deg")).arcsec.max() < 0.01


def test_new_site_submission_has_the_location_comment(run, unmarked_frames):
    site = [f"{key}={value}" for key, value in NEW_SITE.items()]
    printed = run("neo", "predict", unmarked_frames, "out=o", *ARGUMENTS, *site)
    assert "0 of the 3 tracklets matched a numbered object" in printed
    comment = "Long. 289 00 00.0 E, Lat. 00 30 00.0 S, Alt. 0m, Google Earth"
    assert {row["stn"] for row in read_valid_rows("o/ades.xml")} == {"XXX"}
    for path in ("o/ades.xml", convert_to_xml("psvtoxml", Path("o/ades.psv"))):
        assert etree.parse(path).findtext(".//comment/line") == comment
    assert {"COD XXX", f"COM {comment}"} <= set(Path("o/mpc80.txt").read_text().splitlines())


def test_new_site_position_agrees_with_astropy():
    position_m = read_site_position_m(resolve_settings("neo/predict", NEW_SITE))
    expected_m = EarthLocation.from_geodetic(-70.999999, -0.5, 0).itrs.cartesian.xyz.value
    np.testing.assert_allclose(position_m, expected_m, atol=0.01, rtol=0)


@pytest.mark.parametrize("code", ["C51", "247", "270", "288", "311", "336", "339", "248", "500"])
def test_codes_without_a_ground_site_block_the_submission(code):
    submitter, (reason,) = read_options(observatory=code)
    assert submitter is None and f"observatory={code} is not a fixed ground site" in reason


@pytest.mark.parametrize(("value", "code"), [(0, "000"), (88, "088"), ("g96", "G96")])
def test_ground_sites_are_accepted(value, code):
    assert read_options(observatory=value)[0].observatory == code


@pytest.mark.parametrize(
    ("text", "mode", "expected"),
    [
        ("0.4-m reflector", "CCD", "0.4-m reflector + CCD"),
        ("11-inch f/2,2 astrograph sCMOS", "CMO", "0.279-m f/2.2 astrograph + sCMOS"),
        ("20 cm refractor + CMOS video", "VID", "0.2-m refractor + CMOS video"),
        ("1-m Schmidt + TDI CCD", "TDI", "1-m Schmidt + TDI CCD"),
        ("1-m Coude + CCD + f/6.3 focal reducer", "CCD", "1-m Coude + CCD + f/6.3 focal reducer"),
    ],
)
def test_detector_determines_the_mode(tmp_path, text, mode, expected):
    assert f"TEL {expected}" in write_detections(tmp_path, {"telescope": text})
    assert read_valid_rows(tmp_path / "ades.xml")[0]["mode"] == mode


def test_lists_agree_with_the_ades_converters():
    assert set(packUtil.rCatCodes) <= set(mpc_codes.CATALOG_NAMES)
    assert all(mpc_codes.parse_catalog(code) == code for code in mpc_codes.CATALOG_NAMES)
    for band, letter in mpc_codes.BAND_LETTERS.items():
        assert letter == xmltompc80col.bandconv.get(band, band[-1])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("telescope", "Hall"),
        ("telescope", "0.4-m f/0 reflector"),
        ("telescope", "0.4-m reflector + photographic plate"),
        ("observatory", "Lowell"),
        ("observatory", "z0Z"),
        ("submitter", "a|b"),
        ("catalog", "Gaia"),
        ("catalog", "Gaia9"),
        ("band", "C"),
        ("band", "Ha"),
        ("site_latitude_deg", 91),
        ("site_source", "GPS"),
    ],
)
def test_invalid_values_are_refused(key, value):
    with pytest.raises(UserError, match=f"^{key}="):
        read_options(**{key: value})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (ARGUMENTS[:2], "measurers=, telescope= are not set"),
        ([*ARGUMENTS, "observatory=XXX"], "site_altitude_m=, site_source= are not set"),
        ([*ARGUMENTS, "cadence_s=600"], "cadence_s="),
    ],
)
def test_summary_names_what_blocks_the_submission(run, unmarked_frames, arguments, cause):
    assert cause in run("neo", "predict", unmarked_frames, "out=o", *arguments)
    assert not has_submission("o")


def test_stale_wcs_blocks_the_submission(run, frames, tmp_path):
    stale = copy_without_mark(frames, tmp_path / "in", CRPIX1=128.0, CRPIX2=128.0)
    assert "WCS disagree" in run("neo", "predict", stale, "out=o", *ARGUMENTS)
    assert not has_submission("o")


def test_simulated_and_injected_frames_give_no_submission(run, frames, unmarked_frames):
    run("neo", "simulate", unmarked_frames, "out=injected")
    for index, directory in enumerate([frames, "injected"]):
        printed = run("neo", "predict", directory, f"out=o{index}", *ARGUMENTS)
        assert "the header marks frame_0000.fits" in printed and not has_submission(f"o{index}")


@pytest.mark.parametrize(
    "cards",
    [
        {"ORIGIN": "skyvigil simulator"},
        {"ORIGIN": "skyvigil: real frames with made-up movers"},
        {"ORIGIN": "NOAO-IRAF FITS Image Kernel", "SKYVIGIL": "injected"},
        {"INSTRUME": "CCD Simulator"},
    ],
    ids=["earlier simulation", "earlier injection", "origin overwritten", "camera simulator"],
)
def test_one_marked_frame_blocks_the_submission(run, unmarked_frames, cards):
    shutil.copytree(unmarked_frames, "in")
    for keyword, value in cards.items():
        fits.setval("in/frame_0003.fits", keyword, value=value)
    assert "the header marks frame_0003.fits as" in run("neo", "predict", "in", "out=o", *ARGUMENTS)
    assert not has_submission("o")


def test_temporary_designations_are_stable_and_distinct(run, frames, unmarked_frames, tmp_path):
    def read_designations(directory, *arguments):
        """In order of x."""
        run("neo", "predict", directory, "out=o", "overwrite=true", *ARGUMENTS, *arguments)
        return pl.read_csv("o/summary.csv").sort("x")["designation"].to_list()

    expected = read_designations(unmarked_frames)
    report = (tmp_path / "o" / "report.html").read_text(encoding="utf-8")
    assert all(f">{name}<" in report for name in expected)
    assert read_designations(unmarked_frames, "threshold_sigma=7", "vet=false") == expected
    without_first = copy_without_mark(frames, tmp_path / "without_first")
    min(without_first.glob("*.fits")).unlink()
    assert read_designations(without_first) == expected
    run("neo", "simulate", unmarked_frames, "movers=4", "min_snr=40", "max_snr=60", "out=more")
    with_more = read_designations(copy_without_mark(tmp_path / "more", tmp_path / "more_unmarked"))
    assert len(with_more) > 3 and [name for name in with_more if name in expected] == expected
    other_field = copy_without_mark(frames, tmp_path / "other", CRVAL1=151.0)
    assert not set(read_designations(other_field)) & set(expected)
