import shutil

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from neo_helpers import rewrite_frames

from skyvigil.io.errors import UserError
from skyvigil.neo import detect
from skyvigil.neo.data.images import inspect_image, read_pixels, suppress_fits_warnings

PIXELS = np.random.default_rng(0).integers(0, 200, (20, 30))


@pytest.fixture(scope="module")
def reference_table(frames):
    table = detect(frames)
    assert len(set(table["tracklet"])) == 3
    return table


def assert_same_movers(table, reference_table, tolerance_px=0.05, scale=1):
    assert len(table) == len(reference_table)
    actual_xy, expected_xy = (np.c_[t["x"], t["y"]] for t in (table, reference_table))
    expected_xy = expected_xy * scale + (scale - 1) / 2
    assert np.linalg.norm(actual_xy[:, None] - expected_xy, axis=2).min(1).max() < tolerance_px


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("name", ["a.fits", "a.FIT.gz"])
def test_read_pixels_matches_astropy_for_every_dtype(tmp_path, dtype, name):
    fits.writeto(tmp_path / name, PIXELS.astype(dtype))
    np.testing.assert_array_equal(
        read_pixels(inspect_image(tmp_path / name)), fits.getdata(tmp_path / name)
    )


@pytest.mark.parametrize("hdu_class", [fits.ImageHDU, fits.CompImageHDU])
def test_read_pixels_applies_bscale_bzero_and_blank(tmp_path, hdu_class):
    hdu = hdu_class(PIXELS.astype("i2"))
    hdu.header.update(BSCALE=0.5, BZERO=1000, BLANK=17)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(tmp_path / "a.fits")
    expected = np.where(PIXELS == 17, np.nan, PIXELS * 0.5 + 1000)
    np.testing.assert_array_equal(read_pixels(inspect_image(tmp_path / "a.fits")), expected)


def test_science_extension_is_selected_and_ambiguity_raises(tmp_path):
    hdus = [
        fits.ImageHDU(PIXELS + k, name=name)
        for k, name in enumerate(["MASK", "SCI", "ERR", "CCD2"])
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus[:3]]).writeto(tmp_path / "one.fits")
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "two.fits")
    assert inspect_image(tmp_path / "one.fits").hdu == 2
    assert (
        inspect_image(tmp_path / "two.fits", "ccd2").hdu,
        inspect_image(tmp_path / "two.fits", 2).hdu,
    ) == (
        4,
        2,
    )
    with pytest.raises(UserError, match="hdu="):
        inspect_image(tmp_path / "two.fits")


def test_oversized_declared_shape_raises(tmp_path):
    cards = {"SIMPLE": True, "BITPIX": 16, "NAXIS": 2, "NAXIS1": 10**6, "NAXIS2": 10**6}
    (tmp_path / "a.fits").write_text(fits.Header(cards).tostring())
    with pytest.raises(UserError, match="claims 1000000 x 1000000"), suppress_fits_warnings():
        inspect_image(tmp_path / "a.fits")


def test_unusable_files_are_skipped_without_changing_detections(frames, reference_table, tmp_path):
    for path, name in zip(
        sorted(frames.glob("*.fits")), ["z.FITS", "y.fit", "x.Fts", "w.fits", "a.fits"], strict=True
    ):
        shutil.copy(path, tmp_path / name)
    first = (tmp_path / "z.FITS").read_bytes()
    (tmp_path / "zz_copy.fits").write_bytes(first)
    (tmp_path / "short.fits").write_bytes(first.replace(b"2025-11-21", b"2025-11-20")[:50000])
    (tmp_path / "._z.FITS").write_bytes(b"sidecar")
    (tmp_path / "notes.txt").write_text("clear night")
    (tmp_path / "text.fits").write_text("not an image")
    fits.writeto(tmp_path / "dark.fits", PIXELS, fits.Header({"IMAGETYP": "Dark Frame"}))
    fits.writeto(tmp_path / "master.fits", PIXELS)
    table = detect(tmp_path)
    assert_same_movers(table, reference_table)
    causes = {
        "zz_copy": "same time",
        "short": "cut short",
        "text": "not a FITS",
        "dark": "calibration",
        "master": "no time",
    }
    assert len(table.meta["left_out"]) == len(causes)
    for stem, cause in causes.items():
        assert cause in table.meta["left_out"][f"{stem}.fits"]


def test_colour_cubes_give_reference_detections(frames, reference_table, tmp_path):
    rewrite_frames(
        frames, tmp_path, lambda _, pixels, header: np.stack([pixels * 0.5, pixels, pixels * 2])
    )
    assert_same_movers(detect(tmp_path), reference_table)


@pytest.mark.parametrize("has_bayer_card", [True, False])
def test_bayer_mosaics_give_reference_detections(frames, reference_table, tmp_path, has_bayer_card):
    def create_mosaic(_, pixels, header):
        if has_bayer_card:
            header["BAYERPAT"] = "RGGB"
        return np.kron(pixels, [[0.5, 1.0], [1.0, 0.3]])

    assert_same_movers(
        detect(rewrite_frames(frames, tmp_path, create_mosaic)), reference_table, 0.1, scale=2
    )


def test_masked_frames_of_different_sizes_give_reference_detections(
    frames, reference_table, tmp_path
):
    def crop_and_mask(index, pixels, header):
        pixels[:4], pixels[:, :3] = np.nan, 0
        return pixels[: 256 - 2 * index, : 250 + index]

    assert_same_movers(
        detect(rewrite_frames(frames, tmp_path, crop_and_mask)), reference_table, 0.2
    )


def test_dark_and_flat_calibration_restores_reference_detections(frames, reference_table, tmp_path):
    rng = np.random.default_rng(1)
    dark, flat = rng.uniform(0, 3000, (256, 256)), rng.uniform(0.5, 1.5, (256, 256))
    rewrite_frames(frames, tmp_path, lambda _, pixels, header: pixels * flat + dark)
    fits.writeto(tmp_path / "d.fits", dark)
    fits.writeto(tmp_path / "f.fits", flat * 20000)
    table = detect(tmp_path, dark=tmp_path / "d.fits", flat=tmp_path / "f.fits")
    assert_same_movers(table, reference_table)
    assert not table.meta["left_out"]


@pytest.mark.parametrize("date", [None, "2025-01-01T01:00:00"])
def test_frames_without_times_need_a_table_or_a_cadence(frames, reference_table, tmp_path, date):
    def replace_date(_, pixels, header):
        header["DATE-OBS"] = date
        return pixels

    rewrite_frames(frames, tmp_path, replace_date)
    with pytest.raises(UserError, match=r"times=FILE.*cadence_s="):
        detect(tmp_path)
    rows = {f"{row['file'].upper()};{row['mjd']}".replace(".2", ",2") for row in reference_table}
    (tmp_path / "times.csv").write_text(
        "Night log\n\nFile;Time\n" + "\n".join(rows), encoding="utf-8-sig"
    )
    table = detect(tmp_path, times=tmp_path / "times.csv")
    assert_same_movers(table, reference_table)
    np.testing.assert_allclose(table["mjd"], reference_table["mjd"], atol=1e-9, rtol=0)
    assert "cadence_s" in detect(tmp_path, cadence_s=600).meta["notes"][0]


def test_sky_positions_equal_astropys_with_sip(frames, tmp_path):
    def add_sip_cards(_, pixels, header):
        header.update(
            CTYPE1="RA---TAN-SIP",
            CTYPE2="DEC--TAN-SIP",
            A_ORDER=2,
            B_ORDER=2,
            A_2_0=2e-5,
            B_1_1=-1e-5,
        )
        return pixels

    for row in detect(rewrite_frames(frames, tmp_path, add_sip_cards)):
        expected = WCS(fits.getheader(tmp_path / row["file"]), fix=False).all_pix2world(
            row["x"], row["y"], 0
        )
        np.testing.assert_allclose([row["ra"], row["dec"]], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "cards",
    [
        {"RADESYS": "FK4", "EPOCH": 1950},
        {"RADESYS": "FK5", "EPOCH": 2020},
        {"CUNIT1": "degree", "CUNIT2": "degree"},
    ],
)
def test_other_frames_of_reference_give_icrs(frames, tmp_path, cards):
    row = detect(
        rewrite_frames(frames, tmp_path, lambda _, pixels, header: header.update(cards) or pixels)
    )[0]
    with suppress_fits_warnings():
        expected = (
            WCS(fits.getheader(tmp_path / row["file"])).pixel_to_world(row["x"], row["y"]).icrs
        )
    np.testing.assert_allclose(
        [row["ra"], row["dec"]], [expected.ra.deg, expected.dec.deg], atol=1e-6, rtol=0
    )


def test_wrong_or_missing_wcs_is_replaced_by_consensus(frames, reference_table, tmp_path):
    def corrupt_wcs(index, pixels, header):
        header["CRPIX1"] += 30 * (index == 1)
        if index == 2:
            del header["CTYPE1"]
        return pixels

    table = detect(rewrite_frames(frames, tmp_path, corrupt_wcs))
    for axis in ("ra", "dec"):
        np.testing.assert_allclose(
            np.sort(table[axis]), np.sort(reference_table[axis]), atol=0.2 / 3600, rtol=0
        )


def test_without_a_wcs_there_are_no_sky_positions(frames, reference_table, tmp_path):
    def zero_cd_matrix(_, pixels, header):
        header.update(CD1_1=0.0, CD1_2=0.0, CD2_1=0.0, CD2_2=0.0)
        return pixels

    table = detect(rewrite_frames(frames, tmp_path, zero_cd_matrix))
    assert_same_movers(table, reference_table)
    assert table["ra"].mask.all() and table["dec"].mask.all()
