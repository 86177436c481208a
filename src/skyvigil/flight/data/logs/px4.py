"""PX4's parameters and conventions, shared by the ULog and MAVLink readers."""

from collections.abc import Mapping
from dataclasses import dataclass

from skyvigil.flight.data.logs.streams import Log, number_duplicate_names
from skyvigil.flight.data.logs.vehicles import (
    MULTIROTOR,
    VTOL_MAV_TYPES,
    VehicleTypeError,
    check_mav_type,
    flag_tailsitter_hover,
    pitch_up_quarter_turn,
    rotate_to_wing_axes,
)
from skyvigil.flight.variables import ATTITUDE, FORCE, RATES

MAX_MOTOR_COUNT, _MAX_SERVO_COUNT = 12, 8
# The values of CA_SV_CSn_TYPE.
_SURFACES = (
    {1: "aileron", 2: "aileron", 3: "elevator", 4: "rudder", 5: "elevon_left", 6: "elevon_right"}
    | {7: "vtail_left", 8: "vtail_right", 9: "flap", 10: "flap", 11: "airbrake", 12: "surface"}
    | {13: "atail_left", 14: "atail_right", 15: "aileron", 17: "spoiler_left", 18: "spoiler_right"}
)
# The values of CA_AIRFRAME.
_FIXED_WING_AIRFRAME = 1
_VTOL_TYPES_BY_AIRFRAME = {2: "standard", 3: "tiltrotor", 4: "tailsitter"}
_KINDS_BY_AIRFRAME = (
    dict.fromkeys((0, 7, 8), MULTIROTOR)
    | dict.fromkeys((5, 6), "a rover")
    | dict.fromkeys((10, 11, 12), "a helicopter")
)
_VTOL_TYPES_BY_VT_TYPE = {0: "tailsitter", 1: "tiltrotor", 2: "standard"}
_VTOL_TYPES_BY_MAV_TYPE = dict.fromkeys((19, 20, 23), "tailsitter") | {21: "tiltrotor"}


@dataclass
class Airframe:
    """The roles of the actuators. Indices are those of `actuator_servos` and `actuator_motors`."""

    vtol_type: str | None  # "standard", "tiltrotor" or "tailsitter"
    surfaces: dict[str, int]
    throttles: dict[str, int]
    lift_motors: list[int]


def _get_vtol_type(parameters: Mapping[str, float], is_vtol: bool) -> str | None:
    mav_type, airframe = int(parameters.get("MAV_TYPE", 0)), int(parameters.get("CA_AIRFRAME", -1))
    if airframe in _VTOL_TYPES_BY_AIRFRAME:
        return _VTOL_TYPES_BY_AIRFRAME[airframe]
    if is_vtol or mav_type in VTOL_MAV_TYPES:
        by_mav_type = _VTOL_TYPES_BY_MAV_TYPE.get(mav_type, "standard")
        return _VTOL_TYPES_BY_VT_TYPE.get(int(parameters.get("VT_TYPE", -1)), by_mav_type)
    check_mav_type(mav_type)
    # CA_AIRFRAME is 0 by default, also where v1.13 does not use it, so MAV_TYPE takes precedence.
    if not mav_type and airframe in _KINDS_BY_AIRFRAME:
        raise VehicleTypeError(_KINDS_BY_AIRFRAME[airframe], f"CA_AIRFRAME is {airframe}")
    return None


def _is_forward_motor(parameters: Mapping[str, float], index: int) -> bool:
    """Whether the rotor tilts, or its thrust axis (by default upward) is mostly forward."""
    prefix = f"CA_ROTOR{index}_"
    forward, down = parameters.get(prefix + "AX", 0), parameters.get(prefix + "AZ", -1)
    return parameters.get(prefix + "TILT", 0) > 0 or forward >= max(abs(down), 1e-3)


def describe_airframe(
    parameters: Mapping[str, float], logged_motor_count: int = 1, is_vtol: bool = False
) -> Airframe:
    """Read the airframe from `parameters`; the other arguments stand in for missing ones.

    Raises:
        VehicleTypeError: the vehicle is not an aeroplane.
    """
    vtol_type = _get_vtol_type(parameters, is_vtol)
    motor_count = int(parameters.get("CA_ROTOR_COUNT", 0)) or logged_motor_count
    motors = list(range(min(motor_count, MAX_MOTOR_COUNT)))
    forward_motors = motors
    if vtol_type != "tailsitter" and parameters.get("CA_AIRFRAME") != _FIXED_WING_AIRFRAME:
        # PX4's standard VTOL airframes list the pusher after the lift motors.
        default_motors = motors[-1:] if vtol_type == "standard" else motors
        forward_motors = [n for n in motors if _is_forward_motor(parameters, n)] or default_motors
    servo_count = min(int(parameters.get("CA_SV_CS_COUNT", 0)), _MAX_SERVO_COUNT)
    types = {n: int(parameters.get(f"CA_SV_CS{n}_TYPE", 0)) for n in range(servo_count)}
    surfaces = {n: _SURFACES[value] for n, value in types.items() if value in _SURFACES}
    return Airframe(
        vtol_type,
        dict(zip(number_duplicate_names(surfaces.values()), surfaces, strict=True)),
        dict(
            zip(
                number_duplicate_names(["throttle"] * len(forward_motors)),
                forward_motors,
                strict=True,
            )
        ),
        [n for n in motors if n not in forward_motors],
    )


def get_control_channels(parameters: Mapping[str, float], airframe: Airframe) -> dict[str, int]:
    """Map each control to its PWM output: MAIN is 1 to 16 and AUX 17 to 32, as MAVLink's ports."""
    channels_by_function = {
        parameters.get(f"PWM_{bus}_FUNC{n}"): offset + n
        for bus, offset in (("AUX", 16), ("MAIN", 0))
        for n in range(16, 0, -1)
    }
    # Output functions 101 and 201 are the first motor and the first servo.
    functions = {name: 201 + n for name, n in airframe.surfaces.items()}
    functions |= {name: 101 + n for name, n in airframe.throttles.items()}
    return {n: channels_by_function[f] for n, f in functions.items() if f in channels_by_function}


def convert_tailsitter(log: Log) -> None:
    """Convert `log` from the hover axes, which PX4 uses in every phase, to fixed-wing axes."""
    for stream in log.streams:
        if stream.names == ATTITUDE:
            stream.values = pitch_up_quarter_turn(stream.values)
        elif stream.names in (RATES, FORCE):
            stream.values = rotate_to_wing_axes(stream.values)
    flag_tailsitter_hover(log)
