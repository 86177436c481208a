"""A FITS file's header and data units (HDUs), read within size limits.

`astropy.io.fits.open` reads a header without END to the end of the file, and unpacks whatever size
a compressed file declares, so the HDUs are located here and astropy parses them one at a time.
"""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from skyvigil.io.decompression import check_content_size
from skyvigil.io.errors import UserError

# For all of a file's headers: 200,000 cards. A 64-chip mosaic has about a tenth of that.
MAX_HEADER_BYTES = 16_000_000
_BLOCK_BYTES, _CARD_BYTES = 2880, 80
_MAX_AXIS_COUNT = _MAX_COLUMN_COUNT = 999  # by the standard
_END_CARD = re.compile(rb"(?:.{80})*?(?=END(?![A-Z0-9_-]))", re.DOTALL)
_DTYPES_BY_BITPIX = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_EMPTY_PRIMARY = fits.Header({"SIMPLE": True, "BITPIX": 8, "NAXIS": 0, "EXTEND": True})
# Deflate expands at most 1,032 times, so a gzip tile smaller than this stays under 70 MB.
_MAX_UNCHECKED_TILE_BYTES = 1 << 16


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    [name] = archive.namelist()
    return archive.open(name)


_DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": _open_zip_member,
}


class Hdu(NamedTuple):
    """An HDU's header, and its position in the decompressed file."""

    header: fits.Header
    header_offset: int
    data_offset: int
    end_offset: int  # without the padding

    @property
    def is_tile_compressed(self) -> bool:
        return self.header.get("XTENSION") == "BINTABLE" and bool(self.header.get("ZIMAGE"))


@contextmanager
def _open_stream(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The decompressed stream and the file. They are one object if the file is not compressed."""
    with path.open("rb") as file:
        start = file.peek(_CARD_BYTES)
        for magic, decompress in _DECOMPRESSORS_BY_MAGIC.items():
            if start.startswith(magic):
                with decompress(file) as stream:
                    yield stream, file
                return
        yield file, file


def _read_header(stream: IO[bytes], signature: bytes) -> fits.Header | None:
    """The header at the stream's position; None if its first keyword is not `signature`."""
    blocks = [stream.read(_BLOCK_BYTES)]
    if not blocks[0].startswith(signature):
        return None
    while not (end := _END_CARD.match(blocks[-1])):
        blocks.append(stream.read(_BLOCK_BYTES))
        if not blocks[-1]:
            raise UserError("its header has no END card: the file is cut short or damaged")
        if len(blocks) * _BLOCK_BYTES > MAX_HEADER_BYTES:
            raise UserError(f"its header has no END card within {MAX_HEADER_BYTES:,} bytes")
    blocks[-1] = end[0]
    text = b"".join(blocks).decode("ascii", "replace").replace("\N{REPLACEMENT CHARACTER}", "?")
    return fits.Header.fromstring(text)


def get_axis_lengths(header: fits.Header, prefix: str = "") -> list[int]:
    """The lengths of the axes, slowest first. `prefix` is `Z` for a tile-compressed image."""
    axis_count = header[f"{prefix}NAXIS"]
    if not 0 <= axis_count <= _MAX_AXIS_COUNT:
        raise ValueError(f"NAXIS = {axis_count}")
    lengths = [int(header[f"{prefix}NAXIS{axis}"]) for axis in range(axis_count, 0, -1)]
    if min(lengths, default=0) < 0:
        raise ValueError(f"negative axis length in {lengths}")
    return lengths


def _compute_data_bytes(header: fits.Header) -> int:
    lengths = get_axis_lengths(header)
    value_count = math.prod(lengths) if lengths else 0
    if "XTENSION" in header:
        value_count += max(0, int(header.get("PCOUNT", 0)))
    return value_count * np.dtype(_DTYPES_BY_BITPIX[header["BITPIX"]]).itemsize


def scan_hdus(path: Path) -> Generator[Hdu, None, None]:
    """Each HDU in turn. No data is read or unpacked before the next HDU is requested."""
    with _open_stream(path) as (stream, file):
        offset, header_bytes, file_bytes = 0, 0, path.stat().st_size
        while header_bytes <= MAX_HEADER_BYTES:
            header = _read_header(stream, b"XTENSION" if offset else b"SIMPLE")
            if header is None:
                if not offset:
                    raise ValueError("no SIMPLE card")
                return
            data_offset = stream.tell()
            hdu = Hdu(header, offset, data_offset, data_offset + _compute_data_bytes(header))
            if stream is not file:
                check_content_size(path, data_offset, file.tell())
                check_content_size(path, hdu.end_offset, file_bytes)
            yield hdu
            header_bytes += data_offset - offset
            offset = math.ceil(hdu.end_offset / _BLOCK_BYTES) * _BLOCK_BYTES
            if stream is file and offset >= file_bytes:
                return
            stream.seek(offset)
    raise UserError(f"its headers are over the limit of {MAX_HEADER_BYTES:,} bytes")


def _check_gzip_tiles(content: bytes, header: fits.Header) -> None:
    """Refuse a gzip tile that unpacks to more than a tile; astropy would unpack all of it."""
    if int(header.get("PCOUNT", 0)) <= _MAX_UNCHECKED_TILE_BYTES:
        return
    names = ["GZIP_COMPRESSED_DATA"]
    names += ["COMPRESSED_DATA"] * str(header.get("ZCMPTYPE")).startswith("GZIP")
    fields = [header.get(f"TTYPE{index + 1}") for index in range(header["TFIELDS"])]
    if not (names := [name for name in names if name in fields]):
        return
    lengths = get_axis_lengths(header, "Z")[::-1]
    max_bytes = np.dtype(np.float64).itemsize * math.prod(
        min(length, header.get(f"ZTILE{axis}", length)) for axis, length in enumerate(lengths, 1)
    )
    table = fits.HDUList.fromstring(content, disable_image_compression=True)[1].data
    for tile in (tile for name in names for tile in table[name]):
        if tile.nbytes > _MAX_UNCHECKED_TILE_BYTES:
            with gzip.open(io.BytesIO(tile.tobytes())) as stream:
                if stream.seek(max_bytes + 1) > max_bytes:
                    raise UserError(f"a compressed tile unpacks to more than {max_bytes:,} bytes")


def read_stored_values(path: Path, hdu: Hdu) -> NDArray[Any]:
    """The image's values as stored: without BSCALE, BZERO and BLANK, and in any shape."""
    with _open_stream(path) as (stream, file):
        if stream is file and hdu.end_offset > path.stat().st_size:
            raise EOFError
        if not hdu.is_tile_compressed:
            dtype = np.dtype(_DTYPES_BY_BITPIX[hdu.header["BITPIX"]])
            count = math.prod(get_axis_lengths(hdu.header))
            if stream is file:
                return np.asarray(np.memmap(file, dtype, "r", hdu.data_offset, count))
            stream.seek(hdu.data_offset)
            return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
        if hdu.header["TFIELDS"] > _MAX_COLUMN_COUNT:  # astropy would loop over them all.
            raise ValueError(f"TFIELDS = {hdu.header['TFIELDS']}")
        stream.seek(hdu.header_offset)
        content = _EMPTY_PRIMARY.tostring().encode()
        content += stream.read(hdu.end_offset - hdu.header_offset)
    content += bytes(-len(content) % _BLOCK_BYTES)
    _check_gzip_tiles(content, hdu.header)
    with fits.open(io.BytesIO(content), do_not_scale_image_data=True) as hdus:
        return np.asarray(hdus[1].data)
