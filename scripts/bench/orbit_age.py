"""Position errors of two-body propagation against planetary perturbations, for random orbits."""

import erfa
import numpy as np
import polars as pl
from scipy.integrate import solve_ivp

from skyvigil.neo.astrometry import orbits

EPOCH_MJD, DAYS, COUNT = 60000.0, np.array([30.0, 100, 365, 1096]), 300
SUN_GM = 0.01720209895**2
PLANETS_GM = SUN_GM / np.array([6023600, 408524, 328901, 3098708, 1047.35, 3497.9, 22903, 19412])


def compute_state_derivative(days, state):
    position, velocity = state.reshape(2, -1, 3)
    planets = erfa.plan94(erfa.DJM0, EPOCH_MJD + days, np.arange(1, 9))["p"]

    def compute_unit_gravity(offset):
        return offset / np.linalg.norm(offset, axis=-1, keepdims=True) ** 3

    perturbation = PLANETS_GM @ (
        compute_unit_gravity(planets - position[:, None]) - compute_unit_gravity(planets)
    )
    return np.stack([velocity, perturbation - SUN_GM * compute_unit_gravity(position)]).ravel()


rng = np.random.default_rng(0)
earth = orbits.locate_observer(None, EPOCH_MJD + DAYS).position
for name, axis_au, eccentricity in [
    ("main belt", (2.2, 3.2), (0, 0.25)),
    ("near-Earth", (1.1, 2.2), (0.3, 0.6)),
]:
    table = pl.DataFrame(
        {key: rng.uniform(0, 360, COUNT) for key in ("mean_anomaly", "perihelion", "node")}
        | {"inclination": rng.uniform(0, 20, COUNT), "axis_au": rng.uniform(*axis_au, COUNT)}
        | {"eccentricity": rng.uniform(*eccentricity, COUNT), "epoch_mjd": EPOCH_MJD}
    )
    before, now, after = orbits.compute_heliocentric_positions(
        table, EPOCH_MJD + np.array([-0.01, 0, 0.01])
    ).swapaxes(0, 1)
    start = np.stack([now, (after - before) / 0.02]).ravel()
    path = solve_ivp(
        compute_state_derivative, (0, DAYS[-1]), start, "DOP853", DAYS, rtol=1e-10, atol=1e-12
    ).y
    perturbed = path.reshape(2, COUNT, 3, -1)[0].swapaxes(1, 2) - earth
    two_body = orbits.compute_heliocentric_positions(table, EPOCH_MJD + DAYS) - earth
    arcsec = (
        np.degrees(
            np.linalg.norm(np.cross(perturbed, two_body), axis=2) / (perturbed * two_body).sum(2)
        )
        * 3600
    )
    cells = (f"{a:.2g}, {b:.2g}" for a, b in np.quantile(arcsec, [0.5, 0.95], axis=0).T)
    print(f"| {name} |", " | ".join(cells), "|")
