"""Sky positions from a frame's world coordinate system (WCS)."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from skyvigil.io.errors import UserError
from skyvigil.neo.astrometry.distortion import Cards, read_projection
from skyvigil.neo.astrometry.reference_frames import ReferenceFrame, read_reference_frame
from skyvigil.neo.data.headers import Header

if TYPE_CHECKING:
    from astropy.wcs import WCS

Floats = NDArray[np.float64]

_LINEAR_KEY = re.compile(
    r"(CRVAL|CRPIX|CDELT|CROTA)[12]|(CD|PC)([12]_[12]|00[12]00[12])|LONPOLE|LATPOLE"
)
_LATITUDE_NAMES = {"RA": "DEC", "GLON": "GLAT", "SLON": "SLAT", "ELON": "ELAT"}
# One degree a pixel is the standard's default, not a solution.
_MAX_PIXEL_DEG = 0.5
# Unequal binning gives up to 4. Far above that, the solution maps the frame onto a line.
_MAX_PIXEL_ASPECT = 10.0


def convert_to_unit_vectors(ra_deg: Floats, dec_deg: Floats) -> Floats:
    ra, dec = np.radians(ra_deg), np.radians(dec_deg)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], -1)


def convert_to_ra_dec_deg(vectors: Floats) -> tuple[Floats, Floats]:
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


@dataclass(frozen=True)
class Solution:
    """A celestial WCS whose output is converted to ICRS."""

    wcs: "WCS"
    frame: ReferenceFrame

    def compute_directions(self, xy: Floats) -> Floats:
        """Return the `(N, 3)` unit vectors toward `(N, 2)` zero-based pixels `xy`."""
        world = self.wcs.all_pix2world(xy, 0).reshape(-1, 2)
        longitude, latitude = world[:, self.wcs.wcs.lng], world[:, self.wcs.wcs.lat]
        return convert_to_unit_vectors(*self.frame.convert_to_icrs(longitude, latitude))


def _read_linear_cards(header: Header) -> Cards:
    """The reference point and the matrix; empty if either is missing."""
    # Rebuilt card by card: astropy reads a number in quotes as zero, with only a warning.
    cards: Cards = {
        re.sub(r"00(\d)00", r"\1_", key): value
        for key in header.cards
        if _LINEAR_KEY.fullmatch(key) and (value := header.get_number(key)) is not None
    }
    has_scale = any(cards.get(key) for key in ("CD1_1", "CD1_2", "CDELT1", "PC1_1", "PC1_2"))
    if not has_scale or not {"CRVAL1", "CRVAL2", "CRPIX1", "CRPIX2"} <= cards.keys():
        return {}
    units = {key: header.get_text(key).lower() for key in ("CUNIT1", "CUNIT2")}
    return cards | {key: unit for key, unit in units.items() if unit and not unit.startswith("deg")}


def _check_pixel_shape(solution: Solution) -> None:
    corner = np.asarray(solution.wcs.wcs.crpix) + np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    world = solution.wcs.all_pix2world(corner, 0)
    directions = convert_to_unit_vectors(
        world[:, solution.wcs.wcs.lng], world[:, solution.wcs.wcs.lat]
    )
    sides_deg = np.degrees(np.linalg.svd(directions[1:] - directions[0], compute_uv=False))
    if not 0 < sides_deg[0] < min(_MAX_PIXEL_DEG, _MAX_PIXEL_ASPECT * sides_deg[1]):
        raise UserError(f"its pixels measure {sides_deg[0]:.2g} x {sides_deg[1]:.2g} degrees")


def parse_solution(header: Header) -> Solution | None:
    """The header's celestial WCS, or None if it has none.

    Raises:
        UserError: it has one that cannot be evaluated in ICRS.
    """
    names = [header.get_text(key).upper()[:4].rstrip("-") for key in ("CTYPE1", "CTYPE2")]
    longitude_axis = 1 if names[0] in _LATITUDE_NAMES else 2
    longitude_name = names[longitude_axis - 1]
    if _LATITUDE_NAMES.get(longitude_name) != names[2 - longitude_axis]:
        return None
    if not (cards := _read_linear_cards(header)):
        return None
    from astropy.wcs import WCS

    frame = read_reference_frame(header, longitude_name)
    try:
        projection, distortion_cards = read_projection(header, longitude_axis)
        if not projection:
            raise UserError("its CTYPE1 names no projection")
        cards |= {f"CTYPE{axis}": f"{name:-<5}{projection}" for axis, name in enumerate(names, 1)}
        cards |= distortion_cards | {"RADESYS": frame.system, "EQUINOX": frame.equinox_year}
        solution = Solution(WCS(fits.Header(cards), naxis=2), frame)
        _check_pixel_shape(solution)
    except UserError:
        raise
    except (ValueError, KeyError, MemoryError, AttributeError, RuntimeError) as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise UserError(f"its cards are invalid ({cause})") from error
    return solution


def read_solution(header: Header) -> Solution | None:
    """The header's celestial WCS, or None if it has none that can be evaluated in ICRS."""
    try:
        return parse_solution(header)
    except UserError:
        return None
