"""Tune a bank-angle controller on a learned model, and then fly it in JSBSim.

skyvigil flight train out=cessna
python examples/roll_controller.py cessna
"""

import math
import sys

import numpy as np
import torch

from skyvigil import flight

BANK_RAD = math.radians(25)


def compute_aileron(gains, bank_rad, roll_rad, p_rad_s, error_integral_rad_s):
    """Return the command of a PI bank loop with roll-rate damping. Accepts tensors or floats."""
    return gains[0] * (bank_rad - roll_rad) + gains[1] * error_integral_rad_s - gains[2] * p_rad_s


def tune_gains(model: flight.Model, updates: int = 40) -> list[float]:
    """Return the gains that minimise the bank error, by gradient descent through `model.step`."""
    layout, trim = model.layout, model.trim()
    roll, p = layout.state.index("roll"), layout.state.index("p")
    aileron_mask = torch.eye(len(layout.controls))[layout.controls.index("aileron")]
    target_banks = torch.tensor([-1.0, -0.5, 0.5, 1.0]) * BANK_RAD
    log_gains = torch.tensor([0.3, 0.03, 0.03]).log().requires_grad_()
    optimiser = torch.optim.Adam([log_gains], 0.1)
    for _ in range(updates):
        state, controls = (part.expand(len(target_banks), -1, -1) for part in trim.held(layout))
        error_integral, cost = torch.zeros_like(target_banks), 0.0
        for step in range(round(6 / layout.step_s)):
            current = state[:, -1]
            error_integral = error_integral + (target_banks - current[:, roll]) * layout.step_s
            command = compute_aileron(
                log_gains.exp(), target_banks, current[:, roll], current[:, p], error_integral
            ).clamp(-0.5, 0.5)
            # The last command was held until now, and the new one begins at the present row.
            previous_controls = controls[:, -1:].expand(-1, layout.ticks - 1, -1)
            new_controls = (trim.controls + command[:, None] * aileron_mask)[:, None]
            controls = torch.cat([controls, previous_controls, new_controls], 1)[
                :, -layout.history :
            ]
            state = model.step(state, controls)
            cost = (
                cost + step * (state[:, -1, roll] - target_banks).square() + 0.5 * command.square()
            )
        optimiser.zero_grad()
        cost.mean().backward()
        optimiser.step()
    return log_gains.exp().tolist()


def simulate_controller(gains: list[float], step_s: float, seconds: float = 20.0) -> np.ndarray:
    """Return JSBSim's bank angle at 10 Hz under the controller."""
    aircraft, error_integral, rolls = flight.Aircraft("c172p"), 0.0, []
    controls = aircraft.trim.copy()
    for tick in range(round(10 * seconds)):
        roll, _, _, p, *_ = aircraft.state()
        if tick % round(10 * step_s) == 0:
            error_integral += (BANK_RAD - roll) * step_s
            command = np.clip(compute_aileron(gains, BANK_RAD, roll, p, error_integral), -0.5, 0.5)
            controls[0] = aircraft.trim[0] + command
        aircraft.tick(controls)
        rolls.append(roll)
    return np.array(rolls)


if __name__ == "__main__":
    trained_model = flight.Model.load(sys.argv[1], "cpu")
    tuned_gains = tune_gains(trained_model)
    error_deg = np.degrees(simulate_controller(tuned_gains, trained_model.layout.step_s) - BANK_RAD)
    print("Gains: P {:.2f}, I {:.3f}, D {:.3f}".format(*tuned_gains))
    print(f"In JSBSim, a 25° bank is held within {np.abs(error_deg[40:]).max():.1f}° after 4 s.")
