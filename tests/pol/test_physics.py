import numpy as np
import pytest
import torch
from astropy import units
from astropy.coordinates import get_body
from astropy.time import Time
from astropy.utils import iers
from sgp4.ext import rv2coe

from skyvigil import pol
from skyvigil.pol.model import forces, orbit
from skyvigil.pol.model.features import compute_features
from skyvigil.pol.nodes import EW, NS, SS
from skyvigil.pol.predictor import padded
from skyvigil.pol.simulation.dynamics import Draws, fly

CPU = torch.device("cpu")


def make_random_states(count=200):
    generator = torch.Generator().manual_seed(0)
    scale = torch.tensor([180, 15, 15, 15, 0.05, 0.05], dtype=torch.float64)[:, None]
    elements = (2 * torch.rand(1, 6, count, generator=generator, dtype=torch.float64) - 1) * scale
    elements[:, 2:, :5] = 0
    return elements, orbit.convert_to_states(
        elements, 1.7e9 + 7200.0 * torch.arange(count).double()[None]
    )


def test_element_round_trip_includes_zero_inclination_and_eccentricity():
    elements, states = make_random_states()
    error = orbit.compute_osculating_elements(states) - elements
    error[:, 0] = orbit.wrap_angle_deg(error[:, 0])
    assert error.abs().max() < 1e-5


def test_elements_agree_with_vallado():
    elements, states = make_random_states(30)
    for (_, _, ix, iy, ex, ey), state in zip(elements[0].T[5:], states[0, 5:], strict=True):
        km = (state / 1e3).tolist()
        _, _, e, tilt, node, perigee, *_ = rv2coe(km[:3], km[3:6], 398600.4418)
        assert np.degrees(np.sin(tilt)) * np.exp(1j * node) == pytest.approx(complex(ix, iy))
        assert e * np.exp(1j * (node + perigee)) == pytest.approx(complex(ex, ey))


def test_longitude_is_unwrapped_across_the_date_line_and_a_gap_of_a_whole_turn():
    days = torch.arange(1800).double() / 12
    elements = torch.zeros(1, 6, len(days), dtype=torch.float64)
    elements[0, 0], elements[0, 1] = 170 + 6 * days, 6
    states = orbit.convert_to_states(elements, 1.7e9 + 86400 * days[None])
    states[:, 300:1300] = torch.nan
    recovered, known = orbit.convert_to_elements(states)
    torch.testing.assert_close(recovered, elements, atol=1e-5, rtol=0)
    assert known.sum() == 800


def test_triaxial_acceleration_has_four_equilibrium_longitudes():
    longitude = torch.arange(0, 360, 0.1)
    sign_changes = forces.compute_triaxial_deg_per_day2(longitude).sign().diff()
    assert longitude[:-1][sign_changes < 0].tolist() == pytest.approx([75.1, 254.7], abs=0.6)
    assert longitude[:-1][sign_changes > 0].tolist() == pytest.approx([161.9, 348.5], abs=0.6)


def test_sun_and_moon_positions_match_astropy():
    time_s = 1.5e9 + 4.1e6 * torch.arange(20).double()
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        times = Time(time_s.numpy(), format="unix")
        expected_positions = [
            get_body(name, times).cartesian.xyz.to_value(units.km) for name in ("sun", "moon")
        ]
    bodies = zip(
        expected_positions,
        forces.locate_sun_and_moon(time_s[None]),
        (1.32712e11, 4902.8),
        strict=True,
    )
    for xyz, (direction, tide), gravity in bodies:
        distance = np.linalg.norm(xyz, axis=0)
        assert (direction[0].numpy() * xyz / distance).sum(0).min() > np.cos(np.radians(3))
        np.testing.assert_allclose(tide[0], gravity / distance**3 * 86400**2, rtol=0.07)


def test_force_model_matches_debris_histories(real_data):
    histories = pol.read_histories(real_data / "pol/forms/spacetrack_history.csv").histories
    debris = [history for history in histories if "DEB" in history.name]
    assert len(debris) >= 8
    unexplained = []
    for history in debris:
        states, start_s = padded([history])
        elements, known = orbit.convert_to_elements(states)
        cumulative_thrust = compute_features(elements, known, start_s).cumulative_thrust
        daily_elements, residual = (
            torch.nn.functional.avg_pool1d(x[0], 12) for x in (elements[:, 1:4], cumulative_thrust)
        )
        tilt = (residual - residual[:, :1])[1:].norm(dim=0).max() / (
            daily_elements[1:, -1] - daily_elements[1:, 0]
        ).norm()
        unexplained.append([residual[0].std() / daily_elements[0].std(), tilt])
    assert (torch.tensor(unexplained).median(0)[0] < torch.tensor([0.3, 0.15])).all()


def test_simulated_motion_matches_mode_labels():
    flight = fly(2172, 0.0, Draws(0, 96, CPU), torch.full([96], 1.77e9, dtype=torch.float64))
    assert flight.elements.isfinite().all() and (flight.nodes[:, 3] == SS).all()
    kept_ew, kept_ns = (flight.nodes[flight.nodes[:, 2] == d, 4] > 0 for d in (EW, NS))
    longitude, tilt = flight.elements[:, 0], flight.elements[:, 2:4]
    span = longitude.amax(1) - longitude.amin(1)
    assert span[kept_ew].median() < 0.3 < 5 < span[~kept_ew].median()
    assert (flight.burnt[~kept_ew, 0].abs() < 0.01).all()
    # North-south keeping costs 40 to 55 m/s a year; without it, inclination grows 0.75° to 0.95°.
    cost_m_s = 53.66 * flight.burnt[kept_ns, 1:].sum(2).norm(dim=1) * 365 / 181
    assert 40 < cost_m_s.median() < 55
    is_young = ~kept_ns & (tilt[:, :, 0].norm(dim=1) < 2)
    assert 0.7 < (tilt[..., -1] - tilt[..., 0])[is_young].norm(dim=1).median() * 365 / 181 < 1
