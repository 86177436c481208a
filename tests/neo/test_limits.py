"""Oversized and malformed input is refused from its headers."""

import bz2
import gzip
import lzma
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

from skyvigil.engine.settings import resolve_settings
from skyvigil.io import memory
from skyvigil.io.errors import UserError
from skyvigil.neo.data.hdus import MAX_HEADER_BYTES
from skyvigil.neo.data.images import inspect_image, read_pixels, suppress_fits_warnings
from skyvigil.neo.data.memory_estimate import estimate_search_bytes
from skyvigil.neo.data.reading import list_files, list_fits_files, read_sequence

PIXELS = np.random.default_rng(0).integers(0, 200, (20, 30)).astype("i2")
COMPRESSORS = {"none": bytes, "gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}


def encode_header(shape=(), first_card=("SIMPLE", True), **cards):
    axes = {f"NAXIS{axis}": length for axis, length in enumerate(shape[::-1], 1)}
    header = fits.Header([first_card, ("BITPIX", 16), ("NAXIS", len(shape))])
    header.update(axes | cards)
    return header.tostring().encode()


def write_repeated(path, compress, start, megabytes, fill=b"\0"):
    """All three formats allow concatenated streams, so one megabyte is compressed only once."""
    path.write_bytes(compress(start) + compress(fill * 1_000_000) * megabytes)
    return path


@pytest.fixture(autouse=True)
def limit_allocations():
    tracemalloc.start()
    with suppress_fits_warnings():
        yield
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("is_extension", [False, True])
def test_header_without_end_is_refused(tmp_path, compression, is_extension):
    start = encode_header() + b"XTENSION= 'IMAGE'" if is_extension else b"SIMPLE  = T"
    megabytes = 20 if compression == "none" else 20_000
    path = write_repeated(tmp_path / "a.fits", COMPRESSORS[compression], start, megabytes, b" ")
    with pytest.raises(UserError, match=f"no END card within {MAX_HEADER_BYTES:,}"):
        inspect_image(path)


@pytest.mark.parametrize("compression", ["gzip", "bzip2"])
@pytest.mark.parametrize(
    "start",
    [
        encode_header((100_000, 100_000)),
        encode_header((30_000, 30_000)),
        encode_header() + encode_header((10**10,), ("XTENSION", "IMAGE")),
    ],
    ids=["over the pixel limit", "under it", "in an extension that is skipped"],
)
def test_declared_gigabytes_are_refused_without_unpacking(tmp_path, compression, start):
    path = write_repeated(tmp_path / "a.fits", COMPRESSORS[compression], start, 2000)
    with pytest.raises(UserError, match=r"GB of data|unpacks to more"):
        inspect_image(path)


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "xz"])
def test_data_after_the_image_is_not_unpacked(tmp_path, compression):
    start = encode_header(PIXELS.shape) + PIXELS.astype(">i2").tobytes()
    path = write_repeated(tmp_path / "a.fits", COMPRESSORS[compression], start, 20_000, b" ")
    np.testing.assert_array_equal(read_pixels(inspect_image(path)), PIXELS)


def test_zip_archive_gives_its_image(tmp_path):
    fits.writeto(tmp_path / "a.fits", PIXELS)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a.fits", "a.fits")
    np.testing.assert_array_equal(read_pixels(inspect_image(tmp_path / "a.zip")), PIXELS)


def write_gzip_tile(path, shape, tile, **cards):
    column = fits.Column("COMPRESSED_DATA", "1PB", array=[np.frombuffer(tile, "u1")])
    table = fits.BinTableHDU.from_columns([column])
    table.header.update(ZIMAGE=True, ZCMPTYPE="GZIP_1", ZBITPIX=16, ZNAXIS=2, **cards)
    table.header.update(ZNAXIS1=shape[1], ZNAXIS2=shape[0], ZTILE1=shape[1], ZTILE2=shape[0])
    fits.HDUList([fits.PrimaryHDU(), table]).writeto(path)
    return path


def test_gzip_tile_is_limited_to_the_size_of_a_tile(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 30000, (300, 300)).astype(">i2")
    valid = write_gzip_tile(tmp_path / "a.fits", pixels.shape, gzip.compress(pixels.tobytes()))
    np.testing.assert_array_equal(read_pixels(inspect_image(valid)), pixels)
    tile = gzip.compress(bytes(1_000_000)) * 1000
    with pytest.raises(UserError, match="tile unpacks to more"):
        read_pixels(inspect_image(write_gzip_tile(tmp_path / "b.fits", pixels.shape, tile)))


def test_oversized_column_count_is_refused(tmp_path):
    path = write_gzip_tile(tmp_path / "a.fits", (20, 30), b"x")
    path.write_bytes(path.read_bytes().replace(b"TFIELDS =" + b" " * 20, b"TFIELDS = " + b"9" * 19))
    with pytest.raises(UserError, match="damaged"):
        read_pixels(inspect_image(path))


def test_tile_compressed_sequence_is_refused_by_its_declared_size(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit_bytes", lambda: 8e9)
    for index in range(3):
        write_gzip_tile(tmp_path / f"{index}.fits", (30_000, 30_000), b"x", JD=2460000.1 + index)
    with pytest.raises(UserError, match="3 frames of 30000 x 30000 pixels would need"):
        read_sequence([tmp_path], resolve_settings("neo/predict", {}))


@pytest.mark.parametrize(
    ("shape", "search", "is_classic", "measured_mb"),
    [
        ((3, 8192, 8192), "vote", False, 2067),
        ((256, 512, 512), "vote", False, 1907),
        ((1024, 256, 256), "vote", False, 1611),
        ((6, 4096, 4096), "stack", False, 1565),
        ((67, 660, 640), "auto", False, 895),
        ((16, 2048, 2048), "vote", True, 1380),
    ],
)
def test_memory_estimate_bounds_the_measured_peak(shape, search, is_classic, measured_mb):
    assert 1 < estimate_search_bytes(shape, search, is_classic, None) / 1e6 / measured_mb < 1.6


def test_path_over_the_length_limit_gives_a_reason(tmp_path, monkeypatch):
    directory, name = tmp_path, "f" * 240 + ".fits"
    while len(str(directory)) < os.pathconf(tmp_path, "PC_PATH_MAX") - 220:
        directory /= "d" * 200
        directory.mkdir()
    monkeypatch.chdir(directory)
    fits.writeto(name, PIXELS)
    [path] = list_files([directory])
    with pytest.raises(UserError, match="too long"):
        inspect_image(path)
    for list_directory in (list_fits_files, lambda item: list_files([item])):
        with pytest.raises(UserError, match="too long"):
            list_directory(directory / ("d" * 240))


def test_link_loop_and_pipe_give_reasons(tmp_path):
    (tmp_path / "loop.fits").symlink_to(Path("loop.fits"))
    os.mkfifo(tmp_path / "pipe.fits")
    with pytest.raises(UserError, match=r"(?s)symbolic links.*not a regular file"):
        read_sequence([tmp_path], resolve_settings("neo/predict", {}))
