"""JSBSim aircraft flown through doublets, turns, stalls and gusts, and logged with sensor noise."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.variables import STATE
from skyvigil.io.csv_writing import write_table
from skyvigil.io.memory import require_memory
from skyvigil.io.progress import track_progress

CONTROLS = ("aileron", "elevator", "rudder", "throttle")
TICK_S = 0.1
# Other aircraft files of JSBSim's open network sockets, or cannot be trimmed.
_CRUISE_KT = {"c172p": 95, "c182": 105, "J3Cub": 60}
_OPTION_RULES: dict[str, Number | Choice] = {
    "aircraft": Choice(_CRUISE_KT),
    "flights": Number(1, 10_000, whole=True),
    "seconds": Number(10, 3600),
    "noise": Number(0, 100),
    "gust_m_s": Number(0, 5),
}
_FOOT_M = 0.3048
_SUBSTEPS = 20
_BYTES_PER_ROW = 500
# Each variable's JSBSim property, its unit in SI, and its sensor's noise.
_SENSORS = {
    "roll": ("attitude/phi-rad", 1, 5e-4),
    "pitch": ("attitude/theta-rad", 1, 5e-4),
    "yaw": ("attitude/psi-rad", 1, 5e-4),
    **{rate: (f"velocities/{rate}-rad_sec", 1, 2e-3) for rate in "pqr"},
    **{f"a{axis}": (f"forces/fb{axis}-total-lbs", _FOOT_M, 0.06) for axis in "xyz"},
    **{axis: (f"velocities/{axis}-fps", _FOOT_M, 0.04) for axis in "uvw"},
    "climb": ("velocities/h-dot-fps", _FOOT_M, 0.04),
    "airspeed": ("velocities/vt-fps", _FOOT_M, 0.1),
    "gps_speed": ("velocities/vg-fps", _FOOT_M, 0.04),
    "alpha": ("aero/alpha-rad", 1, 8e-4),
    "beta": ("aero/beta-rad", 1, 8e-4),
}
# The angle of attack at which a stall manoeuvre switches to recovery.
_STALL_ALPHA_RAD = 0.27


class Aircraft:
    """A JSBSim aircraft that starts trimmed straight and level, and advances one tick at a time.

    Args:
        name: The JSBSim model: "c172p", "c182" or "J3Cub".
        speed_m_s: The true airspeed at trim. If None, the model's cruise speed.
    """

    def __init__(self, name: str = "c172p", speed_m_s: float | None = None) -> None:
        Choice(_CRUISE_KT).check("aircraft", name)
        os.environ.setdefault("JSBSIM_DEBUG", "0")
        import jsbsim

        self.fdm: Any = jsbsim.FGFDMExec(None)
        fdm = self.fdm
        fdm.load_model(name)
        fdm.disable_output()
        fdm.set_dt(TICK_S / _SUBSTEPS)
        fdm["ic/h-sl-ft"], fdm["ic/vc-kts"] = 5000, _CRUISE_KT[name]
        if speed_m_s:
            fdm["ic/vt-fps"] = speed_m_s / _FOOT_M
        fdm.run_ic()
        fdm["propulsion/set-running"], fdm["fcs/mixture-cmd-norm"] = -1, 0.85
        fdm.run()
        fdm.do_trim(1)
        self.trim = np.array([fdm[f"fcs/{name}-cmd-norm"] for name in CONTROLS])

    def state(self) -> Array:
        """Return the noise-free values of `STATE`."""
        values = np.array([self.fdm[_SENSORS[name][0]] * _SENSORS[name][1] for name in STATE])
        values[6:9] /= self.fdm["inertia/mass-slugs"]
        return values

    def tick(self, controls: Array) -> None:
        """Advance by `TICK_S` with the normalised `controls`, in the order of `CONTROLS`."""
        for name, value in zip(CONTROLS, controls.tolist(), strict=True):
            self.fdm[f"fcs/{name}-cmd-norm"] = value
        for _ in range(_SUBSTEPS):
            self.fdm.run()

    def set_gust(self, gust_m_s: Array) -> None:
        for axis, value in zip(("north", "east", "down"), gust_m_s.tolist(), strict=True):
            self.fdm[f"atmosphere/gust-{axis}-fps"] = value / _FOOT_M


@dataclass
class _Manoeuvre:
    inputs: Array  # (T, 4) added to the pilot's controls
    bank_rad: float = 0.0


def _generate_manoeuvre(name: str, rng: np.random.Generator) -> _Manoeuvre:
    inputs = np.zeros((220 if name == "stall" else rng.integers(70, 130), len(CONTROLS)))
    for axis, max_amplitude in enumerate((0.3, 0.16, 0.3, 0.2)):
        start = int(rng.integers(0, 15))
        while start < len(inputs) and name != "stall":
            pulse_ticks = int(rng.integers(3, 12)) * (4 if axis == 3 else 1)
            amplitude = rng.uniform(0.2, 1) * rng.choice((-max_amplitude, max_amplitude))
            inputs[start : start + pulse_ticks, axis] = amplitude
            inputs[start + pulse_ticks : start + 2 * pulse_ticks, axis] = -amplitude
            start += 2 * pulse_ticks + int(rng.integers(0, 25 if name == "doublets" else 70))
    return _Manoeuvre(inputs, rng.uniform(-0.7, 0.7) * (name == "turn"))


def simulate_flight(
    aircraft_name: str, seconds: float, gust_m_s: float, rng: np.random.Generator
) -> pl.DataFrame:
    """Return one flight's true states and controls. A row's controls hold until the next row."""
    aircraft = Aircraft(aircraft_name)
    trim_state, gust = dict(zip(STATE, aircraft.state(), strict=True)), np.zeros(3)
    rows: list[Array] = []
    manoeuvre_names: list[str] = []
    while len(rows) < seconds / TICK_S:
        for kind in rng.permutation(["doublets"] * 6 + ["turn"] * 4 + ["gusts", "stall"]):
            manoeuvre, has_stalled = _generate_manoeuvre(kind, rng), False
            for inputs in manoeuvre.inputs:
                state = aircraft.state()
                current = dict(zip(STATE, state, strict=True))
                has_stalled |= current["alpha"] > _STALL_ALPHA_RAD
                is_stalling = kind == "stall" and not has_stalled
                # Low-gain feedback, so that the aircraft's natural modes remain observable.
                relative_speed_error = current["airspeed"] / trim_state["airspeed"] - 1
                target_pitch = (
                    0.4
                    if is_stalling
                    else trim_state["pitch"] + np.clip(0.5 * relative_speed_error, -0.15, 0.15)
                )
                altitude_error = (5000 - aircraft.fdm["position/h-sl-ft"]) / 2000
                feedback = [
                    (1.2 if kind == "stall" else 0.6) * (manoeuvre.bank_rad - current["roll"]),
                    (3.0 if is_stalling else 0.7) * (current["pitch"] - target_pitch)
                    - 0.15 * current["roll"] ** 2,
                    -3.0 * current["beta"] * (kind == "stall"),
                    -1.0 if is_stalling else altitude_error,
                ]
                controls = (aircraft.trim + feedback + inputs).clip([-1, -1, -1, 0], 1)
                rows.append(np.concatenate([state, controls]))
                manoeuvre_names.append(kind)
                gust = 0.93 * gust + 0.37 * gust_m_s * (kind == "gusts") * rng.normal(size=3)
                aircraft.set_gust(gust)
                aircraft.tick(controls)
            if len(rows) >= seconds / TICK_S:
                break
    table = pl.DataFrame(np.stack(rows), [*STATE, *CONTROLS], orient="row")
    time_s = pl.Series("time", (TICK_S * np.arange(len(rows))).round(3))
    return table.insert_column(0, time_s).with_columns(manoeuvre=pl.Series(manoeuvre_names))[
        : math.ceil(seconds / TICK_S)
    ]


def add_sensor_noise(truth: pl.DataFrame, noise: float, rng: np.random.Generator) -> pl.DataFrame:
    """Return `truth` with Gaussian sensor noise, scaled by `noise`, and without its labels."""
    return truth.drop("manoeuvre").with_columns(
        truth[name] + noise * _SENSORS[name][2] * rng.normal(size=len(truth)) for name in STATE
    )


def write_simulated_flights(settings: Settings, output_directory: Path) -> None:
    """Write one table per flight, and `truth.csv` with the noise-free states."""
    validate_options(settings, _OPTION_RULES)
    row_count = round(settings["flights"] * settings["seconds"] / TICK_S)
    require_memory(row_count * _BYTES_PER_ROW, "truth.csv", "Lower flights= or seconds=.")
    truth_tables = []
    for number in track_progress(range(1, settings["flights"] + 1), "Flying", settings["flights"]):
        rng, name = np.random.default_rng([settings["seed"], number]), f"flight_{number}.csv"
        truth = simulate_flight(
            settings["aircraft"], settings["seconds"], settings["gust_m_s"], rng
        )
        write_table(
            output_directory / name,
            add_sensor_noise(truth, settings["noise"], rng),
            float_precision=6,
        )
        truth_tables.append(truth.with_columns(flight=pl.lit(name)))
    write_table(output_directory / "truth.csv", pl.concat(truth_tables), float_precision=6)
