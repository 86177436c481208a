"""PX4 ULog files."""

import contextlib
import io
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from skyvigil.flight.data.logs import px4
from skyvigil.flight.data.logs.streams import Log, Stream, get_stick_channels
from skyvigil.flight.data.logs.vehicles import (
    HOVER_VTOL_STATES,
    MULTIROTOR,
    VehicleTypeError,
    build_hover_stream,
)
from skyvigil.flight.model.attitude import convert_quaternion_to_euler
from skyvigil.flight.variables import ATTITUDE, FORCE, GROUND, RATES
from skyvigil.io.errors import UserError

# Each topic's first instance as columns, with the messages' file offsets under "file_position".
Topics = Mapping[str, Mapping[str, Any]]
HEADER = b"ULog\x01\x12\x35"


def _list_array_fields(field: str, count: int = 3) -> list[str]:
    return [f"{field}[{n}]" for n in range(count)]


_SOURCES: list[tuple[str, Sequence[str], Sequence[str]]] = [
    ("vehicle_angular_velocity", RATES, _list_array_fields("xyz")),
    ("vehicle_attitude", RATES, ["rollspeed", "pitchspeed", "yawspeed"]),
    ("sensor_combined", RATES, _list_array_fields("gyro_rad")),
    ("vehicle_acceleration", FORCE, _list_array_fields("xyz")),
    ("sensor_combined", FORCE, _list_array_fields("accelerometer_m_s2")),
    ("vehicle_local_position", GROUND, ["vx", "vy", "vz"]),
    ("vehicle_gps_position", GROUND, ["vel_n_m_s", "vel_e_m_s", "vel_d_m_s"]),
    ("vehicle_gps_position", ["gps_speed"], ["vel_m_s"]),
    ("airspeed_validated", ["airspeed"], ["true_airspeed_m_s"]),
    ("airspeed", ["airspeed"], ["true_airspeed_m_s"]),
]
_TOPICS = [
    *{topic for topic, _, _ in _SOURCES},
    *("actuator_servos", "actuator_motors", "actuator_controls_0", "actuator_controls_1"),
    *("actuator_outputs", "input_rc", "vehicle_status", "vtol_vehicle_status"),
]
# The minimum value of each validity field: the estimator's flag, and a 3-D fix.
_MIN_VALID_VALUES = {"v_xy_valid": 1, "fix_type": 3}
# Values of `vehicle_status.vehicle_type`.
_ROTARY_WING, _FIXED_WING = 1, 2
_MIN_RUNNING_THRUST = 0.02
# pyulog treats a message of more bytes than this as corrupt.
_MAX_FIELD_COUNT = 10_000


class _LoopGuardedBuffer(io.BytesIO):
    """Stops pyulog from rewinding for ever from the end of a truncated, corrupt file."""

    def __init__(self, raw: bytes):
        super().__init__(raw)
        self._size, self._rewind_counts = len(raw), Counter[int]()

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if whence == io.SEEK_CUR and self.tell() >= self._size:
            self._rewind_counts[offset] += 1
            if self._rewind_counts[offset] > 3:
                raise EOFError("the last message is incomplete")
        return super().seek(offset, whence)


def _count_fields(formats: Mapping[str, Any], name: str, counts: dict[str, int]) -> int:
    """Count a format's flattened fields, memoised in `counts`. A cycle raises RecursionError."""
    if name in formats and name not in counts:
        counts[name] = sum(
            max(1, size) * max(1, _count_fields(formats, type_name, counts))
            for type_name, size, _ in formats[name].fields
        )
    return counts.get(name, 1)


def _parse_ulog(path: Path, raw: bytes) -> Any:
    from pyulog import ULog
    from pyulog.exceptions import ULogException

    try:
        # The library reports damage on standard output, and reads on.
        with contextlib.redirect_stdout(io.StringIO()):
            # It expands nested arrays without a limit, so their sizes are checked first.
            formats = ULog(_LoopGuardedBuffer(raw), parse_header_only=True).message_formats
            counts: dict[str, int] = {}
            for name in formats:
                if _count_fields(formats, name, counts) > _MAX_FIELD_COUNT:
                    raise ValueError(f"a format has more than {_MAX_FIELD_COUNT:,} fields")
            return ULog(_LoopGuardedBuffer(raw), _TOPICS)
    except (
        *(ULogException, struct.error, RecursionError),
        *(TypeError, ValueError, LookupError, EOFError, OverflowError),
    ) as error:
        raise UserError(f"{path} is too damaged to read as a ULog ({error}).") from error


def _index_topics(raw: bytes, datasets: Sequence[Any]) -> Topics:
    """Add each sample's file offset, which pyulog discards and a topic on another clock needs.

    A data message is "D", a 16-bit topic id and the fields, the first of which is the timestamp.
    """
    data = np.frombuffer(raw, np.uint8)
    offsets = np.flatnonzero(data[:-10] == ord("D"))
    message_ids = data[offsets + 1] + 256 * data[offsets + 2].astype(np.uint16)
    topics = {}
    for dataset in sorted(datasets, key=lambda entry: -entry.multi_id):
        timestamps = dataset.data.get("timestamp")
        if timestamps is None or timestamps.dtype != np.uint64:
            continue
        topic_offsets = offsets[message_ids == dataset.msg_id]
        if len(topic_offsets) != len(timestamps):
            candidates = sliding_window_view(data, 8)[topic_offsets + 3].view("<u8")[:, 0]
            topic_offsets = topic_offsets[np.isin(candidates, timestamps)]
        # Resampling absorbs the few offsets of corrupt messages that pyulog skipped.
        indices = np.arange(len(timestamps)) * len(topic_offsets) // len(timestamps)
        file_position = topic_offsets[indices] if len(topic_offsets) else indices
        topics[dataset.name] = dataset.data | {"file_position": file_position}
    return topics


def _read_stream(topics: Topics, topic: str, fields: Mapping[str, str]) -> list[Stream]:
    data = topics.get(topic, {})
    if not fields or not set(fields.values()) <= set(data):
        return []
    columns = {name: data[field] for name, field in fields.items()}
    stream = Stream.from_columns(columns, data["timestamp"] / 1e6, data["file_position"])
    for field in _MIN_VALID_VALUES.keys() & data.keys():
        stream.values[data[field] < _MIN_VALID_VALUES[field]] = np.nan
    return [stream]


def _read_motors(topics: Topics, indices: Mapping[str, int]) -> list[Stream]:
    """Read normalised thrusts. PX4 logs a stopped motor as NaN."""
    fields = {name: f"control[{n}]" for name, n in indices.items()}
    streams = _read_stream(topics, "actuator_motors", fields)
    for stream in streams:
        stream.values[np.isnan(stream.values)] = 0
    return streams


def _read_controls(
    topics: Topics, parameters: Mapping[str, float], airframe: px4.Airframe
) -> list[Stream]:
    # A servo that is configured but never driven is NaN throughout.
    servos = topics.get("actuator_servos", {})
    surfaces = {name: f"control[{n}]" for name, n in airframe.surfaces.items()}
    surfaces = {n: f for n, f in surfaces.items() if np.isfinite(servos.get(f, np.nan)).any()}
    if by_function := _read_stream(topics, "actuator_servos", surfaces):
        return by_function + _read_motors(topics, airframe.throttles)
    # Before v1.14, a VTOL's surfaces and pusher are in control group 1, and its rotors in group 0.
    surface_topic = f"actuator_controls_{int(airframe.vtol_type is not None)}"
    throttle_topic = f"actuator_controls_{int(airframe.vtol_type == 'standard')}"
    torques = dict(
        zip(("aileron", "elevator", "rudder"), _list_array_fields("control"), strict=True)
    )
    if demands := _read_stream(topics, surface_topic, torques):
        return demands + _read_stream(topics, throttle_topic, {"throttle": "control[3]"})
    outputs = {f"output_{n + 1}": field for n, field in enumerate(_list_array_fields("output", 8))}
    sticks = {
        key: f"values[{n - 1}]" for key, n in get_stick_channels(parameters, "RC_MAP_").items()
    }
    return _read_stream(topics, "actuator_outputs", outputs) or _read_stream(
        topics, "input_rc", sticks
    )


def _find_hover(topics: Topics, airframe: px4.Airframe) -> list[Stream]:
    """Flag running lift motors and, for a VTOL, every phase that is not fixed-wing."""
    hover = [
        build_hover_stream((motors.values > _MIN_RUNNING_THRUST).any(1), motors)
        for motors in _read_motors(topics, {str(n): n for n in airframe.lift_motors})
    ]
    for topic, field, hover_values in (
        ("vtol_vehicle_status", "vehicle_vtol_state", HOVER_VTOL_STATES),
        ("vehicle_status", "vehicle_type", _ROTARY_WING),
        ("vehicle_status", "is_rotary_wing", 1),
        ("vehicle_status", "in_transition_mode", 1),
    ):
        for state in _read_stream(topics, topic, {field: field}) if airframe.vtol_type else ():
            hover.append(build_hover_stream(np.isin(state.values[:, 0], hover_values), state))
    return hover


def _describe_airframe(topics: Topics, parameters: Mapping[str, float]) -> px4.Airframe:
    """Describe the airframe from `parameters`, completed by what the topics show."""
    status, motors = topics.get("vehicle_status", {}), topics.get("actuator_motors", {})
    is_vtol = bool(np.any(status.get("is_vtol", False)))
    if np.any(status.get("is_vtol_tailsitter", False)):
        is_vtol, parameters = True, {"VT_TYPE": 0, **parameters}
    fields = _list_array_fields("control", px4.MAX_MOTOR_COUNT)
    driven = [n for n, field in enumerate(fields, 1) if np.any(motors.get(field, 0) > 0)]
    airframe = px4.describe_airframe(parameters, max(driven, default=1), is_vtol)
    is_declared = airframe.vtol_type or parameters.get("MAV_TYPE") or "CA_AIRFRAME" in parameters
    if not is_declared and np.all(status.get("vehicle_type", _FIXED_WING) == _ROTARY_WING):
        raise VehicleTypeError(MULTIROTOR, "vehicle_status.vehicle_type is rotary wing")
    return airframe


def read_log(path: Path, raw: bytes) -> Log:
    parsed = _parse_ulog(path, raw)
    topics = _index_topics(raw, parsed.data_list)
    parameters = {
        name: value
        for name, value in parsed.initial_parameters.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
    airframe = _describe_airframe(topics, parameters)
    streams = _read_stream(
        topics, "vehicle_attitude", dict(zip("wxyz", _list_array_fields("q", 4), strict=True))
    )
    for attitude in streams:
        attitude.names = ATTITUDE
        attitude.values = convert_quaternion_to_euler(torch.from_numpy(attitude.values.T)).numpy().T
    for topic, names, fields in _SOURCES:
        streams += _read_stream(topics, topic, dict(zip(names, fields, strict=True)))
    controls = _read_controls(topics, parameters, airframe)
    log = Log(streams, controls, hover=_find_hover(topics, airframe))
    if airframe.vtol_type == "tailsitter":
        px4.convert_tailsitter(log)
    return log
