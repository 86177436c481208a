"""The real frames, which tests skip when they are absent."""

import random

import numpy as np
import pytest
import torch
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS
from neo_helpers import replace_times, score_detector

from skyvigil.engine.settings import resolve_settings
from skyvigil.io.errors import UserError
from skyvigil.neo import detect
from skyvigil.neo.astrometry.wcs import convert_to_ra_dec_deg, read_solution
from skyvigil.neo.data.images import (
    SeveralImagesError,
    inspect_image,
    read_pixels,
    suppress_fits_warnings,
)
from skyvigil.neo.data.reading import list_fits_files, read_sequence
from skyvigil.neo.data.times.exposure_midpoint import read_mid_exposure
from skyvigil.neo.data.times.frame_times import assign_times
from skyvigil.neo.data.truth import read_truth


def load_sequence(directory, names=None):
    sequence = read_sequence(
        [directory / name for name in names] if names else [directory],
        resolve_settings("neo/predict", {}),
    )
    return sequence, read_truth(directory / "truth.csv", sequence)


@pytest.fixture(scope="module")
def lowell(real_data):
    return load_sequence(real_data / "neo" / "lowell")


def test_small_real_sequences_detect_all_movers(real_data):
    false_count = 0
    for name in ("jason", "luxembourg", "neowise"):
        sequence, truth = load_sequence(real_data / "neo" / name)
        result = score_detector(sequence, truth)
        assert result.detected_names == truth.names
        assert result.errors_px.median() <= 0.5
        false_count += result.false_count
    assert false_count <= 3


def test_four_lowell_frames_detect_asteroid_5945(real_data):
    names = [f"20190326.0{number}.fits.fz" for number in (136, 150, 164, 178)]
    result = score_detector(*load_sequence(real_data / "neo" / "lowell", names))
    assert result.detected_names.count("5945") == 1 and result.false_count <= 1


def test_full_lowell_sequence_detects_bright_movers(lowell):
    result = score_detector(*lowell)
    assert result.detected_names[:3] == ["5945", "bright_1", "bright_2"]
    assert result.errors_px.median() <= 0.5 and result.false_count <= 2


def test_lowell_sky_position_and_no_placeholder_magnitude(real_data):
    table = detect(
        [real_data / "neo" / "lowell" / f"20190326.0{n}.fits.fz" for n in (140, 150, 158, 170)]
    )
    row = table[table["file"] == "20190326.0158.fits.fz"][0]
    assert (
        SkyCoord(row["ra"], row["dec"], unit="deg")
        .separation(SkyCoord(124.62981, 25.33663, unit="deg"))
        .arcsec
        < 1
    )
    assert np.isnan(table.meta["summary"]["mag"]).all()


@pytest.mark.parametrize("name", ["lowell", "luxembourg"])
def test_shuffled_times_yield_no_tracklets(real_data, lowell, name):
    sequence, truth = lowell if name == "lowell" else load_sequence(real_data / "neo" / name)
    for seed in range(2):
        times = random.Random(seed).sample(
            [frame.mjd for frame in sequence.frames], len(sequence.frames)
        )
        assert (
            torch.numel(score_detector(replace_times(sequence, times), truth).findings.score) == 0
        )


EXPECTED_MID_EXPOSURES = {
    "AST325-326-SN-20150928.1257.fits": "2015-09-28T03:01:30",
    "Debayer.GRBG.fits": "2022-10-13T22:38:39.201",
    "c4d_130105_065255_ooi_r_a1-N15.fits.fz": "2013-01-05T06:53:25.347",
    "c4d_150329_083320_ooi_r_v1.fits.fz": "2015-03-29T08:31:52.910",
    "cutout-1616687p.fits": "2013-04-09T09:21:40.042",
    "example.fits": "1984-04-22T10:40:00",  # a 60-minute plate
    "hotpants_test_frame.fits": "2024-06-10T11:40:40.759",
    "image.fits": "2007-10-11T13:12:10.560",
    "img.fits": "2007-12-05T23:51:36.978",
    "lastacq.fits": "2015-07-22T07:03:51.80",
    "mef_raw_test_frame.fits": "2021-10-08T01:56:04.632",
    "sip-wcs.fits": "2011-09-01T02:10:05",
    "solved.fits.fz": "2016-09-09T08:15:34.2",
    "test0.fits": "1994-05-19T15:41:16.490",  # EXPSTART; TIME-OBS is cut to whole seconds
    "testimg.fits": "1999-02-20T19:05:43.330",
    "NGC3344.Color.16.fits": None,
    "iris-100.fits": None,
    "noheader.fits": None,
}


@pytest.mark.parametrize("name", EXPECTED_MID_EXPOSURES)
def test_real_fits_variants_give_expected_pixels_and_mid_exposure(real_data, name):
    path = real_data / "neo" / "forms" / name
    with suppress_fits_warnings():
        try:
            image = inspect_image(path)
        except SeveralImagesError:
            image = inspect_image(path, 1)
        expected = fits.getdata(path, image.hdu).astype(float)
        np.testing.assert_allclose(
            read_pixels(image), expected.mean(0) if expected.ndim == 3 else expected, rtol=1e-6
        )
        if EXPECTED_MID_EXPOSURES[name]:
            time = read_mid_exposure(image.header)
            assert time.mjd == pytest.approx(
                Time(EXPECTED_MID_EXPOSURES[name]).mjd, abs=0.01 / 86400
            )
            # Spitzer's spectrograph writes no EXPTIME.
            assert "no EXPTIME" in time.warning if name == "img.fits" else not time.warning
        else:
            with pytest.raises(UserError, match="no time"):
                read_mid_exposure(image.header)


def test_real_sequences_have_consistent_time_cards(real_data):
    directories = {path.parent for path in (real_data / "neo").rglob("*.fit*")}
    directories.remove(real_data / "neo" / "forms")
    assert len(directories) >= 8
    for directory in directories:
        with suppress_fits_warnings():
            images = [inspect_image(path) for path in list_fits_files(directory)]
            timed, warning = assign_times(images, resolve_settings("neo/predict", {}), [])
        assert (len(timed), warning) == (len(images), "")


@pytest.mark.parametrize(
    "name",
    [
        "AST325-326-SN-20150928.1257.fits",  # SIP with PV
        "c4d_150329_083320_ooi_r_v1.fits.fz",  # TPV
        "cutout-1616687p.fits",  # TAN with PV
        "image.fits",  # ZPN
        "iris-100.fits",  # EPOCH = 1950
        "sip-wcs.fits",
    ],
)
def test_real_solutions_match_astropy(real_data, name):
    path = real_data / "neo" / "forms" / name
    xy = np.array([[0.0, 0.0], [40.0, 90.0]])
    with suppress_fits_warnings():
        image = inspect_image(path)
        primary, header = fits.getheader(path), fits.getheader(path, image.hdu)
        if "PV1_5" in header and "A_ORDER" in header:
            # astropy fails on both at once. CTYPE names SIP; PV is a copy cut to a lower order.
            del header["PV*"]
        header.extend(primary["RADE*SYS"], unique=True)
        expected = WCS(header, naxis=2).pixel_to_world(*xy.T).icrs
        actual = SkyCoord(
            *convert_to_ra_dec_deg(read_solution(image.header).compute_directions(xy)), unit="deg"
        )
    # FK5 at J2000 is taken for ICRS.
    assert actual.separation(expected).arcsec.max() < 0.04
