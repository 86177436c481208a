"""Read the pointing of frames, and group those that overlap."""

import math
import re
from dataclasses import dataclass

import numpy as np

from skyvigil.neo.astrometry.wcs import Floats, convert_to_unit_vectors, read_solution
from skyvigil.neo.data.headers import Header
from skyvigil.neo.data.images import ImageFile, get_plane_shape

# Maximum separation of two frames of one field, as a fraction of the frame width. Adjacent survey
# fields overlap by less than the remainder.
_MAX_SEPARATION_FRACTION = 0.75
_DEFAULT_WIDTH_DEG = 1.0


@dataclass(frozen=True)
class Pointing:
    solved: Floats | None = None  # the unit vector of the frame's centre, by its WCS
    mount: Floats | None = None  # the same as reported by the mount, which can be inaccurate
    width_rad: float = math.nan  # of the shorter side

    @property
    def is_known(self) -> bool:
        return self.solved is not None or self.mount is not None


def _read_angle_deg(header: Header, keys: tuple[str, ...], sexagesimal_deg: float) -> float | None:
    parts = re.fullmatch(
        r"([-+]?)(\d+)[: ]+(\d+(?:\.\d*)?)(?:[: ]+(\d+\.?\d*))?", header.get_text(*keys)
    )
    if not parts:
        return header.get_number(*keys)
    magnitude = sum(float(part) / 60**index for index, part in enumerate(parts.groups("0")[1:]))
    return magnitude * sexagesimal_deg * (-1 if parts[1] == "-" else 1)


def read_pointing(image: ImageFile) -> Pointing:
    header, (height, width) = image.header, get_plane_shape(image)
    ra = _read_angle_deg(header, ("OBJCTRA", "RA", "TELRA"), 15)
    dec = _read_angle_deg(header, ("OBJCTDEC", "DEC", "TELDEC"), 1)
    # A camera with no mount connected writes zeros.
    mount = (
        None
        if ra is None or dec is None or not (ra or dec)
        else convert_to_unit_vectors(*np.array([ra, dec]))
    )
    if solution := read_solution(header):
        centre, adjacent = solution.compute_directions(
            np.array([[0, 0], [1, 0]]) + np.array([width, height]) / 2
        )
        return Pointing(
            centre, mount, min(height, width) * float(np.linalg.norm(adjacent - centre))
        )
    pixel_arcsec = header.get_number("PIXSCALE", "SECPIX", "SECPIX1")
    if not pixel_arcsec and (focal_mm := header.get_number("FOCALLEN")):
        pixel_arcsec = 206.265 * (header.get_number("XPIXSZ") or 0) / focal_mm
    return Pointing(
        None, mount, math.radians(min(height, width) * (pixel_arcsec or math.nan) / 3600)
    )


def cluster_pointings(pointings: list[Pointing]) -> list[Floats | None]:
    """Return, for each frame, the direction of the first frame in its cluster of overlaps.

    A frame without a pointing joins the cluster of the preceding frame.
    """
    sources = [p.solved for p in pointings], [p.mount for p in pointings]
    source = max(sources, key=lambda vectors: sum(vector is not None for vector in vectors))
    known_indices = [index for index, vector in enumerate(source) if vector is not None]
    if not known_indices:
        return source
    directions = np.array([source[index] for index in known_indices])
    widths = [p.width_rad for p in pointings if p.width_rad > 0] or [
        math.radians(_DEFAULT_WIDTH_DEG)
    ]
    min_cosine = math.cos(_MAX_SEPARATION_FRACTION * float(np.median(widths)))
    cluster_start = np.full(len(known_indices), -1)
    for start in range(len(known_indices)):
        pending = [start] if cluster_start[start] < 0 else []
        cluster_start[pending] = start
        while pending:
            neighbours = np.flatnonzero(
                (cluster_start < 0) & (directions @ directions[pending.pop()] > min_cosine)
            )
            cluster_start[neighbours] = start
            pending += neighbours.tolist()
    preceding_indices = (np.searchsorted(known_indices, np.arange(len(source)), "right") - 1).clip(
        0
    )
    return list(directions[cluster_start[preceding_indices]])
