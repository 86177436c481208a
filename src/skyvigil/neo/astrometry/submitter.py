"""The keys of `conf/neo/submission.yaml`, validated against the MPC's lists."""

import re
from dataclasses import dataclass

import erfa
import numpy as np

from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.io.errors import UserError
from skyvigil.neo.astrometry import mpc_codes
from skyvigil.neo.astrometry.wcs import Floats

_REQUIRED_KEYS = ("observatory", "submitter", "measurers", "telescope")
_SITE_RULES = {
    "site_longitude_deg": Number(-180, 360, optional=True),
    "site_latitude_deg": Number(-90, 90, optional=True),
    "site_altitude_m": Number(-500, 9000, optional=True),
}
_NEW_SITE_KEYS = (*_SITE_RULES, "site_source")
# The location's COM line has this many of its 80 columns left for the source.
_MAX_SITE_SOURCE_LENGTH = 20
_METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254, "inch": 0.0254}
# The first match decides: a "CMOS video camera" delivers video frames.
_DETECTOR_MODES = {"VIDEO": "VID", "TDI": "TDI", "CMOS": "CMO", "CCD": "CCD"}
_EXTRA_OPTICS = re.compile(r"reducer|corrector", re.IGNORECASE)


@dataclass(frozen=True)
class Telescope:
    design: str
    aperture_m: float
    focal_ratio: float | None
    detector: str
    mode: str  # a key of `mpc_codes.MODE_LETTERS`
    extra_optics: list[str]  # such as "f/6.3 focal reducer"


@dataclass(frozen=True)
class NewSite:
    """The location that accompanies the code XXX."""

    longitude_deg: float  # east
    latitude_deg: float
    altitude_m: float
    source: str


@dataclass(frozen=True)
class Submitter:
    """The header of a submission."""

    observatory: str
    name: str
    measurers: list[str]
    observers: list[str]
    telescope: Telescope
    band: str  # empty if no magnitudes are submitted
    catalog: str
    new_site: NewSite | None


def _is_set(value: object) -> bool:
    return value is not None and bool(str(value).strip(" ,;[]'\""))


def _parse_text(key: str, value: object, max_length: int = 100) -> str:
    text = " ".join(str(value).strip(" '\"").split())
    if "|" in text or not text.isprintable() or not 0 < len(text) <= max_length:
        raise UserError(f"{key}={value} must have 1 to {max_length} characters, without '|'.")
    return text


def _parse_names(key: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        value = re.split("[,;]", str(value or "").strip("[]"))
    return [_parse_text(key, name) for name in value if _is_set(name)]


def _parse_telescope(value: object) -> Telescope:
    """Parse the MPC's description, such as `0.4-m f/8 reflector + CCD`."""
    optics, *parts = (part.strip() for part in _parse_text("telescope", value).split("+"))
    extra_optics = [part for part in parts if _EXTRA_OPTICS.search(part)]
    detectors = [part for part in parts if part and part not in extra_optics]
    # The plus sign before the detector is often omitted.
    optics, *inline_detector = re.split(rf"(?i)\b(\w*(?:{'|'.join(_DETECTOR_MODES)}).*)", optics)
    detector = " + ".join(inline_detector[:1] + detectors) or "CCD"
    mode = next((mode for name, mode in _DETECTOR_MODES.items() if name in detector.upper()), None)
    size = re.search(r"(?<![\w/.])(\d*[.,]?\d+)[- ]?(m|cm|mm|in|inch)\b", optics)
    ratio = re.search(r"\bf/(\d*[.,]?\d+)", optics, re.IGNORECASE)
    for match in filter(None, (size, ratio)):
        optics = optics.replace(match[0], "", 1)
    aperture_m = float(size[1].replace(",", ".")) * _METRES_PER_UNIT[size[2]] if size else 0.0
    focal_ratio = round(float(ratio[1].replace(",", ".")), 2) if ratio else None
    is_valid_ratio = focal_ratio is None or 0 < focal_ratio < 1000
    if not (optics.strip(" ,") and 0.001 <= aperture_m < 100 and is_valid_ratio):
        raise UserError(
            f"telescope={value} must give the aperture and the design, and optionally a positive "
            "focal ratio, like '0.4-m f/8 reflector + CCD'."
        )
    if mode is None:
        raise UserError(
            f"telescope={value}: the detector '{detector}' matches none of the MPC's modes. "
            "Write CCD, CMOS, TDI or video after the '+', and not the camera's make."
        )
    return Telescope(
        _parse_text("telescope", optics.strip(" ,"), max_length=35),
        round(aperture_m, 3),
        focal_ratio,
        _parse_text("telescope", detector, max_length=25),
        mode,
        extra_optics,
    )


def _read_observatory_code(settings: Settings) -> str | None:
    validate_options(settings, _SITE_RULES)
    code = None
    if _is_set(settings["observatory"]):
        code = mpc_codes.parse_observatory_code(settings["observatory"])
    site_keys = [key for key in _NEW_SITE_KEYS if _is_set(settings[key])]
    if site_keys and code != mpc_codes.NEW_SITE_CODE:
        raise UserError(
            f"{site_keys[0]}= applies only to observatory={mpc_codes.NEW_SITE_CODE}, a site "
            "without a code. Remove it, or set that code."
        )
    return code


def read_site_position_m(settings: Settings) -> Floats | None:
    """Return the observer's Earth-fixed position, or None if `settings` give no ground site."""
    code = _read_observatory_code(settings)
    longitude_deg, latitude_deg, altitude_m = (settings[key] for key in _SITE_RULES)
    if longitude_deg is None or latitude_deg is None:
        return mpc_codes.get_site_position_m(code or "")
    angles_rad = np.radians([longitude_deg, latitude_deg])
    return np.asarray(erfa.gd2gc(erfa.WGS84, *angles_rad, altitude_m or 0.0))


def read_submitter(settings: Settings) -> tuple[Submitter | None, list[str]]:
    """Return the submission's header, or None and the reasons why there can be no submission.

    Raises:
        UserError: a value is malformed or is not in the MPC's lists.
    """
    Choice().check("times_exact", settings["times_exact"])
    code = _read_observatory_code(settings)
    band = mpc_codes.parse_band(settings["band"]) if _is_set(settings["band"]) else ""
    catalog = mpc_codes.parse_catalog(settings["catalog"] or "UNK")
    is_new_site = code == mpc_codes.NEW_SITE_CODE
    required_keys = _REQUIRED_KEYS + (_NEW_SITE_KEYS if is_new_site else ())
    missing = [f"{key}=" for key in required_keys if not _is_set(settings[key])]
    if code is None or missing:
        return None, [f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set"]
    new_site = None
    if is_new_site:
        longitude_deg, latitude_deg, altitude_m = (settings[key] for key in _SITE_RULES)
        source = _parse_text("site_source", settings["site_source"], _MAX_SITE_SOURCE_LENGTH)
        new_site = NewSite(longitude_deg, latitude_deg, altitude_m, source)
    submitter = Submitter(
        code,
        _parse_text("submitter", settings["submitter"]),
        _parse_names("measurers", settings["measurers"]),
        _parse_names("observers", settings["observers"]),
        _parse_telescope(settings["telescope"]),
        band,
        catalog,
        new_site,
    )
    if not is_new_site and mpc_codes.get_site_position_m(code) is None:
        return None, [
            f"observatory={code} is not a fixed ground site (it is a spacecraft, a roving "
            "observer or the geocentre), and the observer's position is not available"
        ]
    return submitter, []
