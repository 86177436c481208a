"""Select the image HDU of a FITS file, and read its pixels."""

import lzma
import math
import re
import stat
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.io.fits.hdu.compressed._compression import CfitsioException
from numpy.typing import NDArray

from skyvigil.io.errors import UserError
from skyvigil.neo.data.hdus import Hdu, get_axis_lengths, read_stored_values, scan_hdus
from skyvigil.neo.data.headers import Header

MAX_FRAME_PIXELS = 2**30
MIN_SIDE_PX = 16
_MAX_PLANES = 4
_SCALING_KEYS = ("BSCALE", "BZERO", "BLANK")
_NOT_SKY = re.compile(
    r"^(err|dq|var|ivar|invvar|unc|sig|wht|wgt|weight|bpm|flag|qual|rms|ctx|con$|samp|time|psf|"
    r"wcsdvarr|d2imarr|thumb|preview|bkg|background)|mask",
    re.IGNORECASE,
)
_DAMAGE_ERRORS = (
    *(OSError, EOFError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    *(fits.VerifyError, CfitsioException, RuntimeError, AssertionError),
)


class SeveralImagesError(UserError):
    """The user must choose among a file's extensions."""

    def __init__(self, message: str, first: int) -> None:
        super().__init__(message)
        self.first = first


@dataclass(frozen=True)
class ImageFile:
    path: Path
    hdu: int
    shape: tuple[int, ...]
    header: Header
    stored: Hdu


@contextmanager
def suppress_fits_warnings() -> Iterator[None]:
    """Suppress astropy's warnings about non-standard cards, which most real headers have."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _translate_errors(reason: str) -> Iterator[None]:
    """Turn a failure to read a file into a `UserError`: the system's reason, or else `reason`."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError("you have no permission to read it") from error
    except _DAMAGE_ERRORS as error:
        if isinstance(error, OSError) and error.filename is not None:
            reason = f"it cannot be opened: {error.strerror}"
        raise UserError(reason) from error


def _get_shape(hdu: Hdu) -> tuple[int, ...]:
    """Return the declared shape without axes of length 1; empty if `hdu` is not an image."""
    if not hdu.is_tile_compressed and hdu.header.get("XTENSION", "IMAGE") != "IMAGE":
        return ()
    lengths = get_axis_lengths(hdu.header, "Z" * hdu.is_tile_compressed)
    shape = tuple(length for length in lengths if length != 1)
    return shape if len(shape) >= 2 and min(shape) > 0 else ()


def _choose_image(hdus: list[Hdu], requested: int | str | None) -> int:
    names = {
        index: str(hdu.header.get("EXTNAME", "" if index else "PRIMARY")).upper()
        for index, hdu in enumerate(hdus)
        if _get_shape(hdu)
    }
    if not names:
        raise UserError("it holds no image")
    listing = ", ".join(f"{index} ({name or 'unnamed'})" for index, name in names.items())
    if requested is None:
        matching_indices = [i for i, name in names.items() if not _NOT_SKY.search(name)] or list(
            names
        )
    else:
        matching_indices = [
            i for i, name in names.items() if str(requested).upper() in (str(i), name)
        ]
    if not matching_indices:
        raise UserError(f"hdu={requested} is not one of its images, which are {listing}")
    if len(matching_indices) > 1:
        message = f"it holds several images, {listing}; choose one with hdu=NUMBER"
        raise SeveralImagesError(message, matching_indices[0])
    return matching_indices[0]


def inspect_image(path: Path, hdu: int | str | None = None) -> ImageFile:
    """Locate the image in `path` from its headers; raise `UserError` if none is usable."""
    with _translate_errors("it is not a FITS file, or its header is damaged"):
        # Opening a named pipe would block.
        if not stat.S_ISREG(path.stat().st_mode):
            raise UserError("it is not a regular file")
        with closing(scan_hdus(path)) as scan:
            hdus = [next(scan)]
            if hdu is not None or not _get_shape(hdus[0]):
                hdus += scan
        index = _choose_image(hdus, hdu)
        shape = _get_shape(hdus[index])
        cards = {
            card.keyword: card
            for source in sorted({0, index})
            for card in reversed(list(hdus[source].header.cards))
        }
    size = " x ".join(map(str, reversed(shape)))
    if math.prod(shape) > MAX_FRAME_PIXELS:
        raise UserError(f"its header claims {size} pixels, over the limit of {MAX_FRAME_PIXELS:,}")
    if len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > _MAX_PLANES):
        raise UserError(f"it is a {size} cube, not one image; save each plane as a file")
    image = ImageFile(path, index, shape, Header(cards), hdus[index])
    if min(get_plane_shape(image)) < MIN_SIDE_PX:
        raise UserError(f"its image is only {size} pixels")
    return image


def _get_colour_axis(shape: tuple[int, ...]) -> int:
    return 0 if shape[0] <= _MAX_PLANES else 2


def get_plane_shape(image: ImageFile) -> tuple[int, ...]:
    """Return the (height, width) of `image`, without any colour axis."""
    colour_axis = _get_colour_axis(image.shape) if len(image.shape) == 3 else None
    return tuple(length for axis, length in enumerate(image.shape) if axis != colour_axis)


def read_pixels(image: ImageFile, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """Return the scaled `(H, W)` pixels, with NaN for BLANK. Colour planes are averaged."""
    pixels = np.empty(get_plane_shape(image), np.float32) if out is None else out
    with _translate_errors("it is cut short or damaged"):
        hdu_header = image.stored.header
        header = Header({key: hdu_header.cards[key] for key in _SCALING_KEYS if key in hdu_header})
        stored = read_stored_values(image.path, image.stored).reshape(image.shape)
        scale, zero, blank = map(header.get_number, _SCALING_KEYS)
        is_blank = stored == blank if blank is not None and stored.dtype.kind in "iu" else None
        if stored.ndim == 3:
            axis = _get_colour_axis(image.shape)
            is_blank = None if is_blank is None else is_blank.any(axis)
            stored = stored.mean(axis, dtype=np.float64)
        elif stored.dtype.kind == "i" and stored.itemsize == 8 and zero == 2**63:
            # Unsigned 64-bit values: adding the offset in float64 would round small values away.
            stored, zero = stored.astype(np.uint64) ^ np.uint64(2**63), 0
        if scale not in (None, 0, 1):
            stored = stored * np.float64(scale)
        # 16-bit values are exact in float32; wider ones must be offset before they are rounded.
        sum_dtype = np.float32 if stored.itemsize <= 2 or not zero else np.float64
        np.add(stored, zero or 0, out=pixels, dtype=sum_dtype, casting="unsafe")
        if is_blank is not None:
            pixels[is_blank] = np.nan
    return pixels


def is_mosaic(image: ImageFile, pixels: NDArray[np.float32]) -> bool:
    """Whether a frame is a raw colour (Bayer) mosaic: by its header, or by a 2x2 pattern."""
    if len(image.shape) == 3:
        return False
    if re.fullmatch("[RGBCMY]{4}", image.header.get_text("BAYERPAT", "COLORTYP").upper()):
        return True
    top, left = (max(0, length // 4 * 2 - 64) for length in pixels.shape)
    crop = pixels[top : top + 128, left : left + 128]
    crop = crop[: len(crop) // 2 * 2, : crop.shape[1] // 2 * 2]
    levels = [np.nanmedian(crop[row::2, column::2]) for row in (0, 1) for column in (0, 1)]
    noise = np.nanmean(np.abs(crop[:, 2:] - crop[:, :-2]))
    return bool(np.ptp(levels) > noise > 0)
