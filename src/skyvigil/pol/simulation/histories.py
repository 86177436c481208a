"""Simulated satellites, written as SPLID files or as TLE histories."""

from pathlib import Path

import numpy as np
import polars as pl
import torch
from sgp4.exporter import export_tle
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.io.csv_writing import write_table
from skyvigil.io.errors import UserError
from skyvigil.io.progress import track_progress
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.pol.data.reading import MIN_HISTORY_DAYS
from skyvigil.pol.data.resampling import TURNS_PER_DAY, Array, build_sgp4_record, build_states
from skyvigil.pol.model.orbit import (
    compute_osculating_elements,
    compute_sidereal_deg,
    convert_to_states,
    wrap_angle_deg,
)
from skyvigil.pol.nodes import STATE_COLUMNS, STEP_S, STEPS_PER_DAY
from skyvigil.pol.predictor import build_node_table, format_timestamps
from skyvigil.pol.simulation import observing
from skyvigil.pol.simulation.dynamics import Draws, Flight, fly

RULES: dict[str, Number | Choice] = {
    "satellites": Number(1, 99_999, whole=True),
    "days": Number(MIN_HISTORY_DAYS, 3660),
    "changes": Number(0, 1),
    "observe": Choice(("states", "elements")),
}
_STEPS_AT_A_TIME = 1 << 20
_EQUATOR_M, _FLATTENING = 6378137.0, 1 / 298.257223563


def _classical(elements: Array, time_s: Array) -> Array:
    """`(6, K)` elements in the order and units of `element_sets.ELEMENTS`."""
    longitude, drift, ix, iy, ex, ey = elements
    node, perigee = np.degrees(np.arctan2(iy, ix)), np.degrees(np.arctan2(ey, ex))
    tilt = np.degrees(np.arcsin(np.radians(np.hypot(ix, iy))))
    anomaly = longitude + compute_sidereal_deg(torch.from_numpy(time_s)).numpy() - perigee
    angles = node % 360, (perigee - node) % 360, anomaly % 360
    return np.stack([tilt, angles[0], np.hypot(ex, ey), *angles[1:], TURNS_PER_DAY + drift / 360])


def _splid_table(elements: Tensor, time_s: Tensor) -> pl.DataFrame:
    """`(6, T)` osculating elements in SPLID's columns."""
    states = convert_to_states(elements[None], time_s[None])[0].numpy()
    tilt, node, e, perigee, mean, _ = _classical(elements.double().numpy(), time_s.numpy())
    radius, speed = (np.linalg.norm(part, axis=1) for part in (states[:, :3], states[:, 3:6]))
    latitude = np.arcsin(states[:, 2] / radius)
    centre = 2 * e * np.sin(np.radians(mean)) + 1.25 * e**2 * np.sin(np.radians(2 * mean))
    return pl.DataFrame(
        {
            "Timestamp": format_timestamps(time_s),
            "Eccentricity": e,
            "Semimajor Axis (m)": 1 / (2 / radius - speed**2 / 3.986004418e14),
            "Inclination (deg)": tilt,
            "RAAN (deg)": node,
            "Argument of Periapsis (deg)": perigee,
            "True Anomaly (deg)": (mean + np.degrees(centre)) % 360,
            "Latitude (deg)": np.degrees(latitude),
            "Longitude (deg)": states[:, 6],
            "Altitude (m)": radius - _EQUATOR_M * (1 - _FLATTENING * np.sin(latitude) ** 2),
            **dict(zip(STATE_COLUMNS[:6], states.T, strict=False)),
        }
    )


def _tle_text(wanted: Tensor, epoch_s: Array, number: int) -> str:
    """Lines whose SGP4 states at their epochs have the `(6, K)` `wanted` elements."""
    guess = wanted.double()
    for _ in range(3):
        rows = zip(epoch_s.tolist(), _classical(guess.numpy(), epoch_s).T.tolist(), strict=True)
        records = [build_sgp4_record(epoch, elements, number) for epoch, elements in rows]
        vectors = np.array([record.sgp4_tsince(0.0)[1:] for record in records])
        states = torch.from_numpy(build_states(vectors[:, 0], vectors[:, 1], epoch_s))
        miss = wanted - compute_osculating_elements(states[None])[0]
        miss[0] = wrap_angle_deg(miss[0])
        guess = guess + miss
    return "".join(f"{line}\n" for record in records for line in export_tle(record))


def _write_element_sets(flight: Flight, draws: Draws, numbers: range, folder: Path) -> None:
    sets = observing.catalogue(flight, draws)
    step = sets.epoch.clamp_max(flight.elements.shape[2] - 1).long()
    every = torch.arange(step.shape[1], device=step.device).expand_as(step)
    elements = observing.propagated(flight, sets, every, step).cpu()
    epoch_s = (flight.start_s[:, None] + STEP_S * step).cpu()
    for row, (number, exists) in enumerate(zip(numbers, sets.epoch.isfinite().cpu(), strict=True)):
        text = _tle_text(elements[row][:, exists], epoch_s[row, exists].numpy(), number)
        (folder / f"{number}.tle").write_text(text, encoding="ascii")


def write_simulated(settings: Settings, folder: Path) -> pl.DataFrame:
    """A file for each satellite and `truth.csv`, whose nodes are returned."""
    validate_options(settings, RULES)
    start = parse_time_column(pl.Series("start", [str(settings["start"])]), None, expect_dates=True)
    start_s = start.values[0] // STEP_S * STEP_S
    if start.kind != "date" or not 3.2e8 < start_s < 2.4e9:
        raise UserError(f"start={settings['start']} must be a date from 1981 to 2045.")
    steps = round(settings["days"] * STEPS_PER_DAY) + 1
    everyone, size = range(1, settings["satellites"] + 1), max(1, _STEPS_AT_A_TIME // steps)
    draws, truth = Draws(settings["seed"], 0, choose_device(settings["device"])), []
    firsts = range(0, len(everyone), size)
    for first in track_progress(firsts, "Simulating", len(firsts)):
        numbers = everyone[first : first + size]
        draws.count = len(numbers)
        starts = torch.full([len(numbers)], start_s, dtype=torch.float64)
        flight = fly(steps, settings["changes"], draws, starts.to(draws.device))
        if settings["observe"] == "elements":
            _write_element_sets(flight, draws, numbers, folder)
        else:
            time_s = observing.step_times(flight)[0].cpu()
            for number, elements in zip(numbers, observing.clean(flight, draws).cpu(), strict=True):
                write_table(folder / f"{number}.csv", _splid_table(elements, time_s))
        truth.append(build_node_table(flight.nodes.cpu(), list(map(str, numbers)), starts))
    write_table(folder / "truth.csv", pl.concat(truth))
    return pl.concat(truth)
