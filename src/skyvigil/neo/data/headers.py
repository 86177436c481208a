"""Tolerant parsing of FITS header values, including non-standard ones."""

import math
import re
from dataclasses import dataclass

from astropy.io import fits

_CALIBRATION = re.compile(r"dark|bias|flat|zero|offset", re.IGNORECASE)
# Zero points for the counts in the frame. Per-second conventions are converted.
_ZERO_POINT_KEYS = ("MAGZP", "PHOTZP", "MAGZEROP", "MAGZERO", "ZEROPT")
# Pipelines write 0, 99 or -999 for a missing zero point.
_MIN_ZERO_POINT_MAG, _MAX_ZERO_POINT_MAG = 5, 45


@dataclass(frozen=True)
class Header:
    """The cards of an image's HDU, which override those of the file's primary HDU."""

    cards: dict[str, fits.Card]

    def get_text(self, *keys: str) -> str:
        """Return the value of the first of `keys` that has one, as text; empty if none has."""
        for key in keys:
            if key not in self.cards:
                continue
            try:
                value = self.cards[key].value
            except fits.VerifyError:
                continue
            if not isinstance(value, fits.Undefined) and str(value).strip():
                return str(value).strip()
        return ""

    def get_number(self, *keys: str) -> float | None:
        """Return the value of the first of `keys` that holds a finite number, quoted or not."""
        for key in keys:
            try:
                value = float(self.get_text(key).upper().replace("D", "E").replace(",", "."))
            except ValueError:
                continue
            if math.isfinite(value):
                return value
        return None

    def get_comment(self, key: str) -> str:
        return str(self.cards[key].comment) if self.get_text(key) else ""


def get_calibration_kind(header: Header) -> str:
    """Return the image type of a dark, bias or flat frame; empty for a science frame."""
    kinds = (
        header.get_text(key) for key in ("IMAGETYP", "OBSTYPE", "FRAME", "FRAMETYP", "EXPTYPE")
    )
    kind = next((kind for kind in kinds if kind), "")
    is_light = re.search("light|object|science", kind, re.IGNORECASE)
    return kind if _CALIBRATION.search(kind) and not is_light else ""


def read_zero_point_mag(header: Header, exposure_s: float | None) -> float | None:
    """Return the magnitude of one count, or None if `header` has no valid zero point."""
    for key in _ZERO_POINT_KEYS:
        if _MIN_ZERO_POINT_MAG < (value := header.get_number(key) or 0) < _MAX_ZERO_POINT_MAG:
            return value
    if (
        exposure_s
        and _MIN_ZERO_POINT_MAG
        < (per_second := header.get_number("MAGZPT") or 0)
        < _MAX_ZERO_POINT_MAG
    ):
        return per_second + 2.5 * math.log10(exposure_s)
    return None
