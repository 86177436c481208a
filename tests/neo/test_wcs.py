"""Sky positions from WCS cards, against astropy or a direct evaluation of the convention."""

import numpy as np
import pytest
from astropy import coordinates
from astropy.time import Time
from astropy.utils import iers
from neo_helpers import create_header, rewrite_frames
from numpy.polynomial import chebyshev, legendre, polynomial

from skyvigil.io.errors import UserError
from skyvigil.neo.astrometry.wcs import convert_to_ra_dec_deg, parse_solution
from skyvigil.neo.data.images import suppress_fits_warnings

PIXEL_DEG = 4e-4
TAN = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150.0, "CRVAL2": 12.0}
TAN |= {"CRPIX1": 501.0, "CRPIX2": 501.0, "CD1_1": -PIXEL_DEG, "CD2_2": PIXEL_DEG}
XY = np.array([[0.0, 0.0], [900.0, 100.0], [300.0, 950.0]])
XI, ETA = ((XY - 500) * [-PIXEL_DEG, PIXEL_DEG]).T
SIP = {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 2e-5, "B_1_1": -1e-5}
SIP_XI = XI - PIXEL_DEG * 2e-5 * (XY[:, 0] - 500) ** 2
SIP_ETA = ETA - PIXEL_DEG * 1e-5 * (XY - 500).prod(1)
PV = {"PV1_1": 1.0, "PV2_1": 1.0, "PV1_4": 0.02, "PV2_0": 1e-3, "PV2_5": -0.03}
PV_XI, PV_ETA = XI + 0.02 * XI**2, ETA + 1e-3 - 0.03 * XI * ETA


def name_axes(projection, longitude="RA--", latitude="DEC-"):
    return {"CTYPE1": f"{longitude}-{projection}", "CTYPE2": f"{latitude}-{projection}"}


def deproject(xi_deg, eta_deg, frame="icrs", cubic=None):
    """The points at gnomonic coordinates, or at ZPN coordinates with the given cubic term."""
    radius = np.radians(np.hypot(xi_deg, eta_deg))
    angle = np.arctan(radius)
    for _ in range(0 if cubic is None else 50):
        angle = radius - cubic * angle**3
    centre = coordinates.SkyCoord(150, 12, unit="deg", frame=frame)
    position_angle = coordinates.Angle(np.arctan2(xi_deg, eta_deg), "rad")
    points = centre.directional_offset_by(position_angle, coordinates.Angle(angle, "rad"))
    return coordinates.SkyCoord(points.data, frame=frame)


def assert_positions_equal(cards, expected, tolerance_arcsec=1e-3):
    """Also after astropy has written the solution, as it does for frames with injected movers."""
    with suppress_fits_warnings():
        solution = parse_solution(create_header(TAN | cards))
        written = solution.wcs.to_header(relax=True)
    written.update({key: cards[key] for key in ("MJD-AVG",) if key in cards})
    for item in (solution, parse_solution(create_header(written))):
        actual = coordinates.SkyCoord(
            *convert_to_ra_dec_deg(item.compute_directions(XY)), unit="deg"
        )
        assert actual.separation(expected.icrs).arcsec.max() < tolerance_arcsec


DISTORTIONS = {
    "zero PV2": ({"PV2_1": 0.0, "PV2_2": 0.0}, XI, ETA),
    "zero PV on both axes": ({f"PV{i}_{n}": 0.0 for i in (1, 2) for n in range(7)}, XI, ETA),
    "zero PV with SIP": (name_axes("TAN-SIP") | SIP | {"PV2_1": 0.0}, SIP_XI, SIP_ETA),
    "standard PV": ({"PV1_1": 0.0, "PV1_2": 90.0, "PV1_3": 180.0}, XI, ETA),
    "TPV": (name_axes("TPV") | PV, PV_XI, PV_ETA),
    "TPV without terms": (name_axes("TPV"), XI, ETA),
    "TPV with default scale": (name_axes("TPV") | {"PV1_4": 0.02}, PV_XI, ETA),
    "TAN with PV": (PV, PV_XI, PV_ETA),
    "TAN with SIP": (SIP, SIP_XI, SIP_ETA),
    "SIP named, with PV": (name_axes("TAN-SIP") | SIP | PV, SIP_XI, SIP_ETA),
    "SIP named, with linear PV": (
        name_axes("TAN-SIP") | SIP | {"PV1_1": 1.0, "PV2_1": 1.0},
        SIP_XI,
        SIP_ETA,
    ),
    "TPV named, with SIP": (name_axes("TPV") | SIP | PV, PV_XI, PV_ETA),
    "neither named": (SIP | PV, PV_XI, PV_ETA),
    "drizzled": (SIP | {"NDRIZIM": 4}, XI, ETA),
    "arcseconds": (
        {key: 3600 * TAN[key] for key in ("CRVAL1", "CRVAL2", "CD1_1", "CD2_2")}
        | {"CUNIT1": "arcsec", "CUNIT2": "arcsec"},
        XI,
        ETA,
    ),
    "swapped axes": (
        {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": 12.0, "CRVAL2": 150.0},
        ETA,
        XI,
    ),
}


@pytest.mark.parametrize("name", DISTORTIONS)
def test_distortion_matches_direct_evaluation(name):
    cards, xi_deg, eta_deg = DISTORTIONS[name]
    assert_positions_equal(cards, deproject(xi_deg, eta_deg))


def create_wat_cards(axis, text):
    return {f"WAT{axis}_{k // 68 + 1:03}": text[k : k + 68] for k in range(0, len(text), 68)}


@pytest.mark.parametrize("projection", ["TNX", "ZPX"])
@pytest.mark.parametrize("function_type", [1, 2, 3])
@pytest.mark.parametrize("cross_terms", [0, 1, 2])
def test_iraf_surface_matches_direct_evaluation(projection, function_type, cross_terms):
    rng = np.random.default_rng(function_type + 3 * cross_terms)
    n, m = np.indices((3, 4))
    is_used = [m * n == 0, m >= 0, m + n < 4][cross_terms]
    evaluate = [chebyshev.chebval2d, legendre.legval2d, polynomial.polyval2d][function_type - 1]
    arguments = (XI, ETA) if function_type == 3 else ((XI - 0.05) / 0.25, ETA / 0.3)
    cubic = 337.74 if projection == "ZPX" else None
    cards, corrected = name_axes(projection), []
    for axis, name, plane_deg in [(1, "lngcor", XI), (2, "latcor", ETA)]:
        coefficients = rng.normal(0, 1e-3, m.shape).round(9) * is_used
        corrected.append(plane_deg + evaluate(*arguments, coefficients.T))
        text = f"wtype={projection.lower()} axtype={('ra', 'dec')[axis - 1]} "
        text += f"projp0=0.0 projp1=1.0 projp2=0.0 projp3={cubic} " * bool(cubic)
        text += f'{name} = "{function_type}. 4. 3. {cross_terms}. -0.2 0.3 -0.3 0.3 '
        cards |= create_wat_cards(axis, text + " ".join(map(str, coefficients[is_used])) + ' "')
    assert_positions_equal(cards, deproject(*corrected, cubic=cubic))


def test_zpn_with_projp_cards():
    cards = name_axes("ZPN") | {"PROJP1": 1.0, "PROJP3": 220.0}
    assert_positions_equal(cards, deproject(XI, ETA, cubic=220.0))


@pytest.mark.parametrize(
    ("cards", "frame"),
    [
        ({"RADESYS": "FK4"}, coordinates.FK4()),
        ({"EQUINOX": "B1950"}, coordinates.FK4()),
        ({"EQUINOX": "1950.0"}, coordinates.FK4()),
        ({"EPOCH": 1950}, coordinates.FK4()),
        ({"RADECSYS": "B1950"}, coordinates.FK4()),
        ({"RADESYS": "FK4", "EQUINOX": 1900}, coordinates.FK4(equinox="B1900")),
        ({"RADESYS": "FK4-NO-E"}, coordinates.FK4NoETerms()),
        ({"EQUINOX": 2024.3}, coordinates.FK5(equinox="J2024.3")),
        ({"EQUINOX": 9.87654321e107}, coordinates.ICRS()),
        ({"EQUINOX": "J1975"}, coordinates.FK5(equinox="J1975")),
        ({"EQUINOX": "J2000", "EPOCH": 1984.3}, coordinates.ICRS()),
        ({"EPOCH": (1984.3, "Epoch of plate")}, coordinates.ICRS()),
        ({"RADESYS": "ICRS", "EQUINOX": 2024.3}, coordinates.ICRS()),
        (name_axes("TAN", "GLON", "GLAT"), coordinates.Galactic()),
        (name_axes("TAN", "ELON", "ELAT"), coordinates.BarycentricMeanEcliptic()),
        (
            {"RADESYS": "GAPPT", "MJD-AVG": 60000.2},
            coordinates.TETE(obstime=Time(60000.2, format="mjd")),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_reference_frame_is_converted_to_icrs(cards, frame):
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        assert_positions_equal(cards, deproject(XI, ETA, frame))


@pytest.mark.parametrize(
    ("cards", "cause"),
    [
        (name_axes("TNX"), "lngcor"),
        (name_axes("TNX") | create_wat_cards(1, 'wtype=tnx lngcor = "3. 4. 4. 2. 0 1 0"'), "WAT1"),
        (name_axes("XYZ"), "projection"),
        (name_axes("TAN-ABC"), "projection"),
        ({"CTYPE1": "RA", "CTYPE2": "DEC"}, "projection"),
        ({"A_2_0": 1e-5, "A_ORDER": 10**9, "B_ORDER": 2}, "A_ORDER"),
        (PV | {"PV2_1": 0.0}, "pixels measure"),
        ({"EQUINOX": "JNOW"}, "EQUINOX"),
        ({"RADESYS": "FK5", "EQUINOX": "B1950"}, "contradicts"),
        ({"RADECSYS": "GAPPT", "EQUINOX": 2000, "MJD-AVG": 60000.2}, "contradicts"),
        ({"RADESYS": "GAPPT"}, "no time"),
        ({"RADESYS": "TOPOCENTRIC"}, "reference system"),
    ],
    ids=str,
)
def test_unusable_solution_raises_with_the_cause(cards, cause):
    with pytest.raises(UserError, match=cause), suppress_fits_warnings():
        parse_solution(create_header(TAN | cards))


def test_predict_names_an_unusable_solution_and_gives_no_positions(run, frames, tmp_path):
    rewrite_frames(
        frames, tmp_path / "in", lambda _, pixels, h: h.update(name_axes("TNX")) or pixels
    )
    assert "no complete lngcor surface" in run("neo", "predict", "in", "out=out")
    table = np.genfromtxt(tmp_path / "out" / "tracklets.csv", delimiter=",", names=True)
    assert len(table) > 0 and np.isnan(table["ra"]).all()
