"""Two-body heliocentric ephemerides of minor planets. Positions are in AU, in ICRS."""

from dataclasses import dataclass
from pathlib import Path

import erfa
import numpy as np
import polars as pl

from skyvigil.io.errors import UserError
from skyvigil.neo.astrometry.mpc_codes import EARTH_RADIUS_M
from skyvigil.neo.astrometry.wcs import Floats

_GAUSS_RAD_PER_DAY = 0.01720209895
_OBLIQUITY_RAD = np.radians(84381.448 / 3600)
EARTH_RADIUS_AU = EARTH_RADIUS_M / erfa.DAU
# From the Sun's surface to beyond the Oort cloud.
_AXIS_RANGE_AU = 0.005, 1e6
_EPOCH = r"^.{20}[IJK]\d\d[1-9A-C][1-9A-V] "
# The start and the length of each field of an MPCORB line.
_FIELDS = {"mean_anomaly": (26, 9), "perihelion": (37, 9), "node": (48, 9), "inclination": (59, 9)}
_FIELDS |= {"eccentricity": (70, 9), "axis_au": (92, 11), "absolute_mag": (8, 5), "slope": (14, 5)}


@dataclass(frozen=True)
class Observer:
    """The observer's state at T times."""

    tt_mjd: Floats  # (T,)
    position: Floats  # (T, 3) from the Sun
    has_site: bool  # false if the site is unknown and the geocentre is used


def locate_observer(site_position_m: Floats | None, utc_mjd: Floats) -> Observer:
    """Return the observer at an Earth-fixed position, or at the Earth's centre for None."""
    # These raw functions do not warn of years beyond their table of leap seconds.
    tt = erfa.taitt(*erfa.ufunc.utctai(erfa.DJM0, utc_mjd)[:2])
    position = erfa.ufunc.epv00(*tt)[0]["p"]
    if site_position_m is not None:
        celestial_to_terrestrial = erfa.c2t00b(*tt, erfa.DJM0, utc_mjd, 0, 0)
        position = position + site_position_m / erfa.DAU @ celestial_to_terrestrial
    return Observer(tt[0] - erfa.DJM0 + tt[1], position, site_position_m is not None)


def read_orbits(path: Path, text: bytes) -> pl.DataFrame | None:
    """Parse the MPCORB lines in `text`, the content of `path`; return None if it has none."""
    lines = pl.Series("line", text.decode().split("\n")).to_frame().with_row_index("number", 1)
    line = pl.col("line")
    is_orbit = line.str.contains(_EPOCH)
    if not lines.select(is_orbit.any()).item():
        return None

    def decode_packed_digit(offset: int) -> pl.Expr:
        return line.str.slice(offset, 1).str.to_integer(base=36, strict=False)

    year = 100 * decode_packed_digit(20) + 10 * decode_packed_digit(21) + decode_packed_digit(22)
    name = line.str.slice(166, 28).str.strip_chars()
    packed_designation = line.str.slice(0, 7).str.strip_chars()
    orbits = lines.filter(is_orbit.cum_max() & line.str.contains(r"\S")).select(
        "number",
        *(
            line.str.slice(*columns).str.strip_chars().cast(pl.Float64, strict=False).alias(key)
            for key, columns in _FIELDS.items()
        ),
        name=pl.when(name != "").then(name).otherwise(packed_designation),
        packed_designation=packed_designation,
        epoch_mjd=pl.when(is_orbit).then(
            pl.date(year, decode_packed_digit(23), 1).dt.epoch("d")
            + decode_packed_digit(24)
            + 40586.0
        ),
    )
    is_complete = pl.all_horizontal(
        pl.col("epoch_mjd", *list(_FIELDS)[:6]).is_finite().fill_null(False)
    )
    is_bound = pl.col("eccentricity").is_between(0, 1, "left") & pl.col("axis_au").is_between(
        *_AXIS_RANGE_AU
    )
    if len(invalid_rows := orbits.filter(~(is_complete & is_bound))):
        raise UserError(
            f"{path}, line {invalid_rows['number'][0]}: the MPCORB record is incomplete, or its "
            "elements are not those of a bound orbit. Correct or remove the line."
        )
    return orbits.with_columns(pl.col("slope").fill_null(0.15))


def compute_heliocentric_positions(orbits: pl.DataFrame, tt_mjd: Floats) -> Floats:
    """Return the `(N, T, 3)` positions of `orbits` at `(T,)` or `(N, T)` times `tt_mjd`."""
    angles = ("mean_anomaly", "perihelion", "node", "inclination")
    epoch_anomaly, perihelion, node, inclination = (
        np.radians(orbits[key].to_numpy())[:, None] for key in angles
    )
    e, a, epoch = (
        orbits[key].to_numpy()[:, None] for key in ("eccentricity", "axis_au", "epoch_mjd")
    )
    mean_anomaly = (epoch_anomaly + _GAUSS_RAD_PER_DAY * a**-1.5 * (tt_mjd - epoch) + np.pi) % (
        2 * np.pi
    ) - np.pi
    # From Danby's first guess, Newton's method converges for every ellipse.
    anomaly = mean_anomaly + 0.85 * e * np.sign(mean_anomaly)
    unconverged_rows = np.arange(len(orbits))
    for _ in range(50):
        estimate, eccentricity = anomaly[unconverged_rows], e[unconverged_rows]
        step = (estimate - eccentricity * np.sin(estimate) - mean_anomaly[unconverged_rows]) / (
            1 - eccentricity * np.cos(estimate)
        )
        anomaly[unconverged_rows] -= step
        unconverged_rows = unconverged_rows[np.abs(step).max(1, initial=0) > 1e-9]
    orbital_plane = (
        a
        * (np.cos(anomaly) - e + 1j * np.sqrt(1 - e * e) * np.sin(anomaly))
        * np.exp(1j * perihelion)
    )
    ecliptic = (orbital_plane.real + 1j * orbital_plane.imag * np.cos(inclination)) * np.exp(
        1j * node
    )
    equatorial = (ecliptic.imag + 1j * orbital_plane.imag * np.sin(inclination)) * np.exp(
        1j * _OBLIQUITY_RAD
    )
    return np.stack([ecliptic.real, equatorial.real, equatorial.imag], -1)


def compute_astrometric_positions(orbits: pl.DataFrame, observer: Observer) -> Floats:
    """Return the `(N, T, 3)` positions relative to `observer`, corrected for light time."""
    delay_days: Floats = np.zeros(1)
    for _ in range(3):
        offset = (
            compute_heliocentric_positions(orbits, observer.tt_mjd - delay_days) - observer.position
        )
        delay_days = np.linalg.norm(offset, axis=2) / erfa.DC
    return offset
