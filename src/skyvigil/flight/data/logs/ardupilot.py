"""ArduPilot's parameters and conventions, shared by the DataFlash and MAVLink readers."""

import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from skyvigil.flight.data.logs.streams import (
    Array,
    Stream,
    get_stick_channels,
    number_duplicate_names,
)
from skyvigil.flight.data.logs.vehicles import (
    MULTIROTOR,
    VehicleTypeError,
    build_hover_stream,
    pitch_up_quarter_turn,
)
from skyvigil.flight.model.attitude import convert_euler_to_quaternion

Parameters = Mapping[str, float]
# Reads the PWM of output channels, given by name, as one stream for each message that has any.
OutputReader = Callable[[Mapping[str, int]], list[Stream]]

OUTPUT_CHANNELS = range(1, 33)
# SERVOn_FUNCTION values, from SRV_Channel.h.
_CONTROLS_BY_FUNCTION = (
    {2: "flap", 3: "flap", 4: "aileron", 18: "aileron", 19: "elevator", 20: "elevator"}
    | {21: "rudder", 24: "flaperon_left", 25: "flaperon_right", 70: "throttle"}
    | {16: "spoiler_left", 17: "spoiler_right", 86: "spoiler_left", 87: "spoiler_right"}
    | {73: "throttle_left", 74: "throttle_right", 77: "elevon_left", 78: "elevon_right"}
    | {79: "vtail_left", 80: "vtail_right", 110: "airbrake"}
)
# The index is the motor's bit in Q_TILT_MASK.
_MOTOR_FUNCTIONS = (*range(33, 41), *range(82, 86), *range(160, 180))
_TILT_FUNCTIONS = (41, 45, 46, 47, 75, 76)
_PASS_THROUGH_FUNCTION = 1
_RC_CHANNELS_BY_FUNCTION = {first + n: n + 1 for first in (51, 140) for n in range(16)}
_KINDS_BY_FIRMWARE = {
    "Copter": "a multirotor or helicopter",
    "Rover": "a rover or boat",
    "Sub": "a submarine",
    "Blimp": "an airship",
    "AntennaTracker": "an antenna tracker",
}
_FIRMWARE = re.compile(rf"(?:Ardu|APM:)?(Plane|{'|'.join(_KINDS_BY_FIRMWARE)}) V\d")
# Parameters that Plane does not have: its own frame class is Q_FRAME_CLASS.
_KINDS_BY_PARAMETER = {
    "CRUISE_SPEED": _KINDS_BY_FIRMWARE["Rover"],
    "FRAME_CONFIG": _KINDS_BY_FIRMWARE["Sub"],
    "H_COL_MAX": "a helicopter",
    "FRAME_CLASS": MULTIROTOR,
    "FRAME": MULTIROTOR,
}
# Plane's modes QSTABILIZE to QACRO.
HOVER_MODES = tuple(range(17, 24))
_TAILSITTER_FRAME_CLASS, _BICOPTER_TILT_TYPE = 10, 3
# Half of the default armed idle, Q_M_SPIN_ARM = 0.1 of a 1,000 us range.
_MOTOR_RUNNING_MARGIN_US = 50.0
# An output that never falls below this has not been seen stopped.
_MAX_STOPPED_PWM_US = 1200.0
# Vectoring in forward flight (Q_TILT_FIX_ANGLE, at most 30 degrees) stays above this travel.
_MIN_FORWARD_TILT_FRACTION = 0.6
# The switch of view is 90 degrees; the remainder allows for motion between slow samples.
_VIEW_SWITCH_TOLERANCE_RAD = np.radians(35)


def _get_output_functions(parameters: Parameters) -> dict[int, int]:
    """Map each assigned output channel to its function. Before Plane 3.8 it was RCn_FUNCTION."""
    functions = {
        n: int(parameters.get(f"SERVO{n}_FUNCTION", parameters.get(f"RC{n}_FUNCTION", 0)))
        for n in OUTPUT_CHANNELS
    }
    return {channel: function for channel, function in functions.items() if function > 0}


def check_vehicle(parameters: Parameters, texts: Iterable[str] = ()) -> None:
    """Raise `VehicleTypeError` unless the firmware banner in `texts`, or else `parameters`, are
    consistent with Plane."""
    if banner := next(filter(None, map(_FIRMWARE.match, texts)), None):
        if banner[1] != "Plane":
            raise VehicleTypeError(_KINDS_BY_FIRMWARE[banner[1]], f"its firmware is {banner[1]}")
        return
    if "Q_ENABLE" in parameters:
        return
    for name, kind in _KINDS_BY_PARAMETER.items():
        if name in parameters:
            raise VehicleTypeError(kind, f"it has the parameter {name}")
    functions = set(_get_output_functions(parameters).values())
    has_only_motors = functions & {*_MOTOR_FUNCTIONS} and not functions & {*_CONTROLS_BY_FUNCTION}
    # Before Plane 3.8, the first four outputs had no function parameter.
    if has_only_motors and "SERVO1_FUNCTION" in parameters:
        raise VehicleTypeError(MULTIROTOR, "its outputs drive motors and no control surface")


def is_tailsitter(parameters: Parameters) -> bool:
    if "Q_TAILSIT_ENABLE" in parameters:
        return parameters["Q_TAILSIT_ENABLE"] > 0 and parameters.get("Q_ENABLE", 1) > 0
    return parameters.get("Q_TILT_TYPE") != _BICOPTER_TILT_TYPE and (
        parameters.get("Q_FRAME_CLASS") == _TAILSITTER_FRAME_CLASS
        or parameters.get("Q_TAILSIT_MOTMX", 0) > 0
    )


def _split_motor_channels(parameters: Parameters) -> tuple[list[int], list[int]]:
    """Return the channels of the VTOL motors that also propel, and of those that only lift."""
    tilt_mask = -1 if is_tailsitter(parameters) else int(parameters.get("Q_TILT_MASK", 0))
    forward_channels: list[int] = []
    lift_channels: list[int] = []
    for channel, function in _get_output_functions(parameters).items():
        if function in _MOTOR_FUNCTIONS:
            propels = tilt_mask >> _MOTOR_FUNCTIONS.index(function) & 1
            (forward_channels if propels else lift_channels).append(channel)
    return forward_channels, lift_channels


def get_control_channels(parameters: Parameters) -> dict[str, int]:
    """Map each control's name to its output channel.

    A pass-through output is named after the stick on its radio channel, or else `channel_N`.
    """
    functions = _get_output_functions(parameters)
    sticks = {channel: name for name, channel in get_stick_channels(parameters, "RCMAP_").items()}
    names = {
        n: _CONTROLS_BY_FUNCTION[f] for n, f in functions.items() if f in _CONTROLS_BY_FUNCTION
    }
    names |= dict.fromkeys(_split_motor_channels(parameters)[0], "throttle")
    for channel, function in functions.items():
        passes_own_channel = function == _PASS_THROUGH_FUNCTION
        if rc_channel := channel if passes_own_channel else _RC_CHANNELS_BY_FUNCTION.get(function):
            names.setdefault(channel, sticks.get(rc_channel, f"channel_{rc_channel}"))
    if not any(parameters.get(f"SERVO{n}_FUNCTION") for n in names):
        # Before Plane 3.8, the sticks' channels were also the outputs'.
        names = {n: name for n, name in sticks.items() if n not in functions} | names
    return dict(zip(number_duplicate_names(names.values()), names, strict=True))


def _is_running(pwm_us: Array, parameters: Parameters) -> NDArray[np.bool_]:
    """Flag the `(N, motors)` outputs that are above the PWM of a stopped motor."""
    configured_us = parameters.get("Q_M_PWM_MIN") or parameters.get("Q_THR_MIN_PWM") or 1000
    # An output that is disabled, as before arming, is logged as 0.
    lowest_us = np.min(pwm_us, axis=0, initial=_MAX_STOPPED_PWM_US, where=pwm_us > 0)
    return pwm_us > np.maximum(configured_us, lowest_us) + _MOTOR_RUNNING_MARGIN_US  # type: ignore[no-any-return]


def _infer_lift_motor_hover(read_outputs: OutputReader) -> list[Stream]:
    """Find lift motors without parameters: three or more of outputs 5 to 16 that start and stop
    together and differ while they run, which flaps, gear and switches do not."""
    for outputs in read_outputs({str(n): n for n in range(5, 17)}):
        is_running = _is_running(outputs.values, {})
        switches = is_running.any(0) & ~is_running.all(0)
        for flags in is_running.T[switches]:
            disagreement = (is_running != flags[:, None]).sum(0) / flags.sum()
            pwm_us = outputs.values[flags][:, switches & (disagreement < 0.1)]
            if len({column.tobytes() for column in pwm_us.T if len(np.unique(column)) > 5}) >= 3:
                return [build_hover_stream(flags, outputs)]
    return []


def find_output_hover(parameters: Parameters, read_outputs: OutputReader) -> list[Stream]:
    """Flag the samples in which a lift motor runs or a tilt servo is not forward."""
    functions = _get_output_functions(parameters)
    if not functions and parameters.get("Q_ENABLE") != 0:
        return _infer_lift_motor_hover(read_outputs)
    if parameters.get("Q_ENABLE") == 0 or is_tailsitter(parameters):
        return []
    hover = [
        build_hover_stream(_is_running(motors.values, parameters).any(1), motors)
        for motors in read_outputs({str(n): n for n in _split_motor_channels(parameters)[1]})
    ]
    for channel in (n for n, function in functions.items() if function in _TILT_FUNCTIONS):
        low_us = parameters.get(f"SERVO{channel}_MIN", 1100)
        range_us = max(1, parameters.get(f"SERVO{channel}_MAX", 1900) - low_us)
        is_bicopter = parameters.get("Q_TILT_TYPE") == _BICOPTER_TILT_TYPE
        is_reversed = bool(parameters.get(f"SERVO{channel}_REVERSED")) != is_bicopter
        for tilt in read_outputs({"tilt": channel}) if parameters.get("Q_TILT_MASK") else ():
            travel = (tilt.values[:, 0] - low_us) / range_us
            forward_fraction = 1 - travel if is_reversed else travel
            hover.append(build_hover_stream(forward_fraction < _MIN_FORWARD_TILT_FRACTION, tilt))
    return hover


def undo_hover_view(attitude: Stream) -> None:
    """Convert to fixed-wing axes the samples that were logged in the hover view.

    In its VTOL phases a tailsitter reports attitude pitched down by 90 degrees, and gyros
    unchanged. No field marks the view, but each switch is a quarter turn between two samples.
    """
    quaternion = convert_euler_to_quaternion(torch.from_numpy(attitude.values.T)).numpy()
    (w0, x0, y0, z0), (w1, x1, y1, z1) = quaternion[:, :-1], quaternion[:, 1:]
    scalar, about_y = w0 * w1 + x0 * x1 + y0 * y1 + z0 * z1, w0 * y1 - y0 * w1 - z0 * x1 + x0 * z1
    threshold = np.sqrt(2) * np.cos(_VIEW_SWITCH_TOLERANCE_RAD / 2)
    enters, exits = np.abs(scalar - about_y) > threshold, np.abs(scalar + about_y) > threshold
    switch_indices = np.flatnonzero(enters | exits)
    if len(switch_indices):
        states = np.concatenate([exits[switch_indices[:1]], enters[switch_indices]])
        in_view = states[np.searchsorted(switch_indices, np.arange(len(attitude.time_s)))]
        attitude.values[in_view] = pitch_up_quarter_turn(attitude.values[in_view])
