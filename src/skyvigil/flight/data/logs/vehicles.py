"""Vehicle types, hover flags and tailsitter axes, for any autopilot."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from skyvigil.flight.data import clock
from skyvigil.flight.data.filters import compute_moving_mean
from skyvigil.flight.data.logs.streams import Array, Log, Stream
from skyvigil.flight.model.attitude import (
    convert_euler_to_quaternion,
    convert_quaternion_to_euler,
    rotate_quaternion,
)
from skyvigil.flight.variables import ATTITUDE, FORCE, G_M_S2
from skyvigil.io.errors import UserError

MULTIROTOR = "a multirotor"
# MAV_TYPE values of vehicles that never fly on a wing.
_KINDS_BY_MAV_TYPE = (
    dict.fromkeys((2, 13, 14, 15, 29, 35, 43), MULTIROTOR)
    | dict.fromkeys((3, 4), "a helicopter")
    | {5: "an antenna tracker", 7: "an airship", 8: "a balloon", 9: "a rocket"}
    | {10: "a rover", 11: "a boat", 12: "a submarine", 45: "a spacecraft", 46: "a legged robot"}
)
VTOL_MAV_TYPES = range(19, 26)
# MAV_VTOL_STATE: the two transitions and multicopter flight. PX4's topics use the same values.
HOVER_VTOL_STATES: tuple[int, ...] = (1, 2, 3)
# ArduPilot ends a tailsitter's transition at Q_TAILSIT_ANGLE, by default 45 degrees.
_MAX_WING_BORNE_PITCH_RAD = np.radians(50)


class VehicleTypeError(UserError):
    """The log is not an aeroplane's. The message continues a sentence that starts with its path."""

    def __init__(self, kind: str, evidence: str):
        super().__init__(
            f"is the log of {kind} ({evidence}). Only aeroplanes are modelled, including VTOL "
            "aircraft in wing-borne flight."
        )


def check_mav_type(mav_type: float) -> None:
    """Raise `VehicleTypeError` if `mav_type` is a vehicle without wing-borne flight."""
    if kind := _KINDS_BY_MAV_TYPE.get(int(mav_type)):
        raise VehicleTypeError(kind, f"MAV_TYPE is {mav_type:g}")


def build_hover_stream(is_hovering: ArrayLike, samples: Stream) -> Stream:
    """Build an entry of `Log.hover` with the timestamps of `samples`."""
    return Stream.from_columns({"hover": is_hovering}, samples.time_s, samples.file_position)


def pitch_up_quarter_turn(angles: Array) -> Array:
    """Convert `(N, 3)` Euler angles from a tailsitter's hover axes to its fixed-wing axes."""
    # The Gibbs vector of +90 degrees about the body's y axis.
    quarter_turn = torch.tensor([[0.0], [1.0], [0.0]], dtype=torch.float64).expand(3, len(angles))
    return (
        convert_quaternion_to_euler(
            rotate_quaternion(convert_euler_to_quaternion(torch.from_numpy(angles.T)), quarter_turn)
        )
        .numpy()
        .T
    )


def rotate_to_wing_axes(vectors: Array) -> Array:
    """Convert `(N, 3)` body vectors from a tailsitter's hover axes to its fixed-wing axes."""
    return np.stack([-vectors[:, 2], vectors[:, 1], vectors[:, 0]], 1)


def flag_tailsitter_hover(log: Log) -> None:
    """Flag the samples in which a tailsitter, given in fixed-wing axes, stands on its thrust."""
    streams = [stream for stream in log.streams if len(stream.time_s)]
    for attitude in [stream for stream in streams if stream.names == ATTITUDE][:1]:
        is_nose_up = attitude.values[:, 1] > _MAX_WING_BORNE_PITCH_RAD
        log.hover.append(build_hover_stream(is_nose_up, attitude))
    # An ArduPilot log that never leaves the hover view looks level, but its accelerometers do not.
    for imu in [stream for stream in streams if stream.names[-3:] == FORCE][:1]:
        # Averaging over about a second removes vibration.
        count = round(1 / max(clock.compute_period_s(imu), 1e-3))
        force = np.nan_to_num(imu.values[:, -3:]).clip(-10 * G_M_S2, 10 * G_M_S2)
        forward, _, down = compute_moving_mean(force, max(1, count)).T
        is_on_thrust = (forward > 0.8 * G_M_S2) & (np.abs(down) < 0.5 * G_M_S2)
        log.hover.append(build_hover_stream(is_on_thrust, imu))
