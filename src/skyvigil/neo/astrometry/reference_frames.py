"""The celestial reference frame that a header declares, and its conversion to ICRS."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skyvigil.io.errors import UserError
from skyvigil.neo.data.headers import Header
from skyvigil.neo.data.times.exposure_midpoint import read_mid_exposure

Floats = NDArray[np.float64]

# The standard's default system is FK4 for an equinox before this year, and FK5 from it on.
_FIRST_FK5_YEAR = 1984
_MIN_EQUINOX_YEAR, _MAX_EQUINOX_YEAR = 1750, 2200
# Placeholders. The second is wcslib's value for "undefined", which Siril writes into headers.
_UNDEFINED_EQUINOXES = (0.0, 9.87654321e107)
_YEAR = re.compile(r"([BJ]?) ?(\d{4}(?:[.,]\d*)?)")
_DEFAULT_EQUINOX_YEARS = {"ICRS": 2000.0, "FK5": 2000.0, "FK4": 1950.0, "FK4-NO-E": 1950.0}


class ReferenceFrame(NamedTuple):
    longitude_name: str = "RA"  # or GLON, SLON, ELON
    system: str = "ICRS"  # a value of RADESYS
    equinox_year: float = 2000.0
    mjd: float = 0.0  # of the observation, for apparent places

    @property
    def is_icrs(self) -> bool:
        """FK5 at J2000 counts: it is within 0.03 arcseconds."""
        is_j2000 = self.system in ("ICRS", "FK5") and self.equinox_year == 2000
        return self.longitude_name == "RA" and is_j2000

    def convert_to_icrs(self, longitude_deg: Floats, latitude_deg: Floats) -> tuple[Floats, Floats]:
        if self.is_icrs:
            return longitude_deg, latitude_deg
        # These imports are slow, and most headers do not need them.
        import erfa
        from astropy import coordinates
        from astropy.time import Time

        if self.system == "GAPPT":
            # astropy's TETE frame would need Earth-orientation tables. UTC is close enough to TT.
            date = erfa.DJM0, self.mjd
            intermediate_ra = np.radians(longitude_deg) + erfa.eo06a(*date)
            ra, dec, _ = erfa.atic13(intermediate_ra, np.radians(latitude_deg), *date)
            return np.degrees(ra), np.degrees(dec)
        frame_class = {
            "GLON": coordinates.Galactic,
            "SLON": coordinates.Supergalactic,
            "ELON": coordinates.BarycentricMeanEcliptic,
            "RA": {"FK4": coordinates.FK4, "FK4-NO-E": coordinates.FK4NoETerms}.get(
                self.system, coordinates.FK5
            ),
        }[self.longitude_name]
        equinox = Time(self.equinox_year, format="byear" if "FK4" in self.system else "jyear")
        has_equinox = "equinox" in frame_class.frame_attributes
        frame = frame_class(equinox=equinox) if has_equinox else frame_class()
        icrs = coordinates.SkyCoord(longitude_deg, latitude_deg, unit="deg", frame=frame).icrs
        return icrs.ra.deg, icrs.dec.deg


def _read_equinox(header: Header) -> tuple[str, float | None]:
    """The equinox's prefix (`B`, `J` or none) and year."""
    key = "EQUINOX" if header.get_text("EQUINOX") else "EPOCH"
    comment = header.get_comment(key).lower()
    # EPOCH is the old name of EQUINOX, but plate archives write the date of observation in it.
    is_date = key == "EPOCH" and "equinox" not in comment and re.search("plate|observ", comment)
    text = header.get_text(key).upper()
    if not text or is_date or header.get_number(key) in _UNDEFINED_EQUINOXES:
        return "", None
    parts = _YEAR.fullmatch(text)
    year = float(parts[2].replace(",", ".")) if parts else header.get_number(key)
    if year is None or not _MIN_EQUINOX_YEAR <= year <= _MAX_EQUINOX_YEAR:
        raise UserError(f"its {key}, '{text}', is not a year")
    return parts[1] if parts else "", year


def read_reference_frame(header: Header, longitude_name: str) -> ReferenceFrame:
    """The frame by RADESYS and EQUINOX, with the standard's defaults.

    Raises:
        UserError: the frame is unknown, or the cards contradict each other.
    """
    if longitude_name in ("GLON", "SLON"):
        return ReferenceFrame(longitude_name)
    system = header.get_text("RADESYS", "RADECSYS").upper().replace("ICRF", "ICRS")
    # ICRS has no equinox. One that is left beside it is the telescope's or the target's.
    if system == "ICRS" and longitude_name == "RA":
        return ReferenceFrame()
    prefix, year = _read_equinox(header)
    if system == "GAPPT" and longitude_name == "RA":
        # A plate solver adds its EQUINOX, and leaves the telescope's system in place.
        if year in _DEFAULT_EQUINOX_YEARS.values():
            raise UserError(f"its RADESYS, 'GAPPT', contradicts its equinox, {year:g}")
        return ReferenceFrame("RA", system, mjd=read_mid_exposure(header).mjd)
    if parts := _YEAR.fullmatch(system):  # such as RADESYS = 'J2000'
        system, prefix, year = "", parts[1], float(parts[2].replace(",", "."))
    if not system and year is not None:
        is_besselian = prefix == "B" or (not prefix and year < _FIRST_FK5_YEAR)
        system = "FK4" if is_besselian else "FK5"
    system = system or "ICRS"
    if system not in _DEFAULT_EQUINOX_YEARS or (longitude_name == "ELON" and "FK4" in system):
        raise UserError(f"its reference system, '{system}', cannot be converted to ICRS")
    if prefix and (prefix == "B") != ("FK4" in system):
        raise UserError(f"its RADESYS, '{system}', contradicts its equinox, {prefix}{year:g}")
    return ReferenceFrame(longitude_name, system, year or _DEFAULT_EQUINOX_YEARS[system])
