"""Orbit-averaged GEO perturbations: triaxiality, oblateness and lunisolar gravity."""

import torch
from torch import Tensor


def compute_triaxial_deg_per_day2(longitude_deg: Tensor) -> Tensor:
    """Eastward acceleration from the Earth's tesseral harmonics J22, J31 and J33."""
    longitude = longitude_deg.deg2rad()
    return (
        1.701e-3 * (2 * (longitude + 0.2606)).sin()
        - 7.83e-5 * (longitude - 0.1216).sin()
        + 2.353e-4 * (3 * (longitude - 0.3663)).sin()
    )


def _compute_phase(days: Tensor, at_j2000_deg: float, deg_per_day: float) -> Tensor:
    return ((at_j2000_deg + deg_per_day * days) % 360).float().deg2rad()


def _convert_to_equatorial(longitude: Tensor, latitude: Tensor) -> Tensor:
    y, z = latitude.cos() * longitude.sin(), latitude.sin()
    x = latitude.cos() * longitude.cos()
    return torch.stack([x, 0.91748 * y - 0.39778 * z, 0.39778 * y + 0.91748 * z], 1)


def locate_sun_and_moon(time_s: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each body's `(B, 3, T)` direction and `(B, T)` GM / r^3 (1/day^2) at Unix times."""
    days = (time_s - 946728000.0) / 86400
    anomaly = _compute_phase(days, 357.528, 0.9856003)
    longitude = _compute_phase(days, 280.460, 0.9856474) + 0.03342 * anomaly.sin()
    sun = _convert_to_equatorial(longitude, torch.zeros_like(days).float())
    sun_tide = 2.959e-4 * (1 + 0.0501 * anomaly.cos())
    anomaly = _compute_phase(days, 134.963, 13.064993)
    longitude = _compute_phase(days, 218.316, 13.176396) + 0.1098 * anomaly.sin()
    moon = _convert_to_equatorial(longitude, 0.0895 * _compute_phase(days, 93.272, 13.229350).sin())
    return [(sun, sun_tide), (moon, 6.44e-4 * (1 + 0.165 * anomaly.cos()))]


def compute_inclination_deg_per_day(inclination_deg: Tensor, time_s: Tensor) -> Tensor:
    """`(B, 2, T)` rate of the inclination vector under the Sun, the Moon and the Earth's J2."""
    ix, iy = inclination_deg.float().deg2rad().unbind(1)
    hz = (1 - ix * ix - iy * iy).clamp_min(0).sqrt()
    rate_x, rate_y = 2.341e-4 * hz * iy, -2.341e-4 * hz * ix
    for direction, tide in locate_sun_and_moon(time_s):
        x, y, z = direction.unbind(1)
        torque = 0.23808 * tide * (x * iy - y * ix + z * hz)
        rate_x = rate_x + torque * (x * hz - z * iy)
        rate_y = rate_y + torque * (y * hz + z * ix)
    return torch.stack([rate_x, rate_y], 1).rad2deg()
