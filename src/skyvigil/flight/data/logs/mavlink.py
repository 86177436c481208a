"""MAVLink telemetry logs, on the autopilot's own clock."""

import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from skyvigil.flight.data.logs import ardupilot, px4, vehicles
from skyvigil.flight.data.logs.streams import (
    Array,
    Log,
    Stream,
    get_stick_channels,
    hold_between_events,
)
from skyvigil.flight.variables import ATTITUDE, FORCE, G_M_S2, GROUND, RATES

Messages = dict[str, list[tuple[int, Any]]]
_DECODED_MESSAGES = (
    *("PARAM_VALUE", "ATTITUDE", "GLOBAL_POSITION_INT", "VFR_HUD", "AOA_SSA", "RAW_IMU"),
    *("SCALED_IMU", "HIGHRES_IMU", "SERVO_OUTPUT_RAW", "RC_CHANNELS", "RC_CHANNELS_RAW"),
)
# These repeat one payload for minutes, so only its changes are decoded.
_STATE_MESSAGES = ("HEARTBEAT", "EXTENDED_SYS_STATE")
_MAX_STATE_PAYLOAD_BYTES = 9
_WRAP_S = 2**32 / 1e6
_AUTOPILOT_ARDUPILOT, _AUTOPILOT_PX4, _PARAM_TYPE_INT32 = 3, 12, 6
_OUTPUTS_PER_PORT = 16
# A `time_usec` that precedes the next attitude by more than this is on another clock.
_MAX_LAG_S = 5


def decode(raw: bytes) -> Messages:
    """Return `(file offset, message)` pairs by type, for the source with the most attitudes.

    Only the required types are decoded. Checksums reject corrupt frames and false frame markers.
    """
    from pymavlink.dialects.v20 import ardupilotmega as dialect

    ids = [
        getattr(dialect, f"MAVLINK_MSG_ID_{name}")
        for name in (*_DECODED_MESSAGES, *_STATE_MESSAGES)
    ]
    state_ids, last_payloads = ids[len(_DECODED_MESSAGES) :], dict[bytes, bytes]()
    version_1_ids = b"".join(re.escape(bytes([number])) for number in ids if number < 256)
    version_2_ids = b"|".join(re.escape(number.to_bytes(3, "little")) for number in ids)
    frames = re.compile(
        rb"\xfe(?=.{4}[%b])|\xfd(?=.{6}(?:%b))" % (version_1_ids, version_2_ids), re.DOTALL
    )
    link, by_source = dialect.MAVLink(None), defaultdict(lambda: defaultdict(list))  # type: ignore[var-annotated]
    for match in frames.finditer(raw):
        offset = match.start()
        is_version_1, length = raw[offset] == 0xFE, raw[offset + 1]
        payload_offset = offset + (6 if is_version_1 else 10)
        end = payload_offset + length + 2 + (0 if is_version_1 else 13 * (raw[offset + 2] & 1))
        # The system id, the component id and the message id.
        key = raw[offset + (3 if is_version_1 else 5) : payload_offset]
        payload = raw[payload_offset : payload_offset + length] if key[2] in state_ids else None
        if payload is not None and (
            length > _MAX_STATE_PAYLOAD_BYTES or last_payloads.get(key) == payload
        ):
            continue
        try:
            message = link.decode(bytearray(raw[offset:end]))
        except dialect.MAVError:
            continue
        if payload is not None:
            last_payloads[key] = payload
        source = message.get_srcSystem(), message.get_srcComponent()
        by_source[source][message.get_type()].append((offset, message))
    counts = Counter(
        {source: len(kinds.get("ATTITUDE", ())) for source, kinds in by_source.items()}
    )
    return dict(by_source[counts.most_common(1)[0][0]]) if counts else {}


def _extract_column(messages: list[tuple[int, Any]], field: str) -> Array:
    return np.array([getattr(message, field) for _, message in messages], float)


def _compute_times_s(messages: list[tuple[int, Any]], attitude: Stream | None) -> Array:
    """Return each message's time since boot.

    A message without a timestamp gets that of the next attitude, which is never earlier than its
    true time, so no future data leaks.
    """
    if attitude is None or hasattr(messages[0][1], "time_boot_ms"):
        return _extract_column(messages, "time_boot_ms") / 1e3
    next_attitude_index = np.searchsorted(
        attitude.file_position, [offset for offset, _ in messages]
    )
    next_attitude_s: Array = np.append(attitude.time_s, np.nan)[next_attitude_index]
    if not hasattr(messages[0][1], "time_usec"):
        return next_attitude_s
    # Some of these clocks wrap after 71 minutes, and some count from 1970.
    lag_s = (next_attitude_s - _extract_column(messages, "time_usec") / 1e6 + 1) % _WRAP_S - 1
    return np.where(lag_s < _MAX_LAG_S, next_attitude_s - lag_s, next_attitude_s)


def _read_stream(
    messages: list[tuple[int, Any]],
    fields: Mapping[str, str],
    attitude: Stream | None,
    scale: float = 1.0,
) -> list[Stream]:
    if not messages or not fields or not all(hasattr(messages[0][1], f) for f in fields.values()):
        return []
    columns = {name: _extract_column(messages, field) for name, field in fields.items()}
    return [
        Stream.from_columns(
            columns, _compute_times_s(messages, attitude), [offset for offset, _ in messages], scale
        )
    ]


def _select_instance(messages: Messages, kind: str, number: int = 0) -> list[tuple[int, Any]]:
    """Select the messages of one port or sensor id, if `kind` has such a field."""
    selected = messages.get(kind, [])
    field = next(
        (name for name in ("port", "id") if selected and name in selected[0][1].fieldnames), None
    )
    return [pair for pair in selected if getattr(pair[1], field) == number] if field else selected


def _read_parameters(messages: Messages, is_px4: bool) -> dict[str, float]:
    parameters = {}
    for _, message in messages.get("PARAM_VALUE", ()):
        value = message.param_value
        # PX4 sends an integer's bytes in the float field; ArduPilot converts its value.
        if is_px4 and message.param_type == _PARAM_TYPE_INT32:
            (value,) = struct.unpack("<i", struct.pack("<f", value))
        if math.isfinite(value):
            parameters[message.param_id] = value
    return parameters


def _read_state_streams(messages: Messages, attitude: Stream) -> list[Stream]:
    def read_fields(
        kind: str, names: Sequence[str], fields: Sequence[str], scale: float = 1.0
    ) -> list[Stream]:
        fields_by_name = dict(zip(names, fields, strict=True))
        return _read_stream(_select_instance(messages, kind), fields_by_name, attitude, scale)

    ground = read_fields("GLOBAL_POSITION_INT", (*GROUND, "up"), ("vx", "vy", "vz", "alt"), 0.01)
    for fix in ground:
        # Old ArduPlane sent the vertical speed upward.
        if (fix.values[1:, 2] * np.diff(fix.values[:, 3]).clip(-1, 1)).sum() > 0:
            fix.values[:, 2] *= -1
        fix.names, fix.values = GROUND, fix.values[:, :3]
    forces = "xacc", "yacc", "zacc"
    return [
        attitude,
        *read_fields("ATTITUDE", RATES, ("rollspeed", "pitchspeed", "yawspeed")),
        *read_fields("HIGHRES_IMU", FORCE, forces),
        *read_fields("SCALED_IMU", FORCE, forces, G_M_S2 / 1e3),
        *read_fields("RAW_IMU", FORCE, forces, G_M_S2 / 1e3),
        *read_fields("VFR_HUD", ("airspeed", "gps_speed"), ("airspeed", "groundspeed")),
        *read_fields("AOA_SSA", ("alpha", "beta"), ("AOA", "SSA"), np.pi / 180),
        *ground,
    ]


def _find_reported_hover(messages: Messages, attitude: Stream, autopilot: int) -> list[Stream]:
    """Flag the attitude samples that follow a VTOL state or an ArduPlane mode of hover."""
    sources = [("EXTENDED_SYS_STATE", "vtol_state", vehicles.HOVER_VTOL_STATES)]
    if autopilot == _AUTOPILOT_ARDUPILOT:
        sources.append(("HEARTBEAT", "custom_mode", ardupilot.HOVER_MODES))
    hover = []
    for kind, field, hover_values in sources:
        events = messages.get(kind, [])
        if (is_hovering := np.isin(_extract_column(events, field), hover_values)).any():
            flags = hold_between_events([offset for offset, _ in events], is_hovering, attitude)
            hover.append(vehicles.build_hover_stream(flags, attitude))
    return hover


def convert_to_log(messages: Messages) -> Log:
    if "ATTITUDE" not in messages:
        return Log([])
    [attitude] = _read_stream(messages["ATTITUDE"], {name: name for name in ATTITUDE}, None)
    heartbeat = messages["HEARTBEAT"][-1][1] if "HEARTBEAT" in messages else None
    autopilot, mav_type = (heartbeat.autopilot, heartbeat.type) if heartbeat else (0, 0)
    parameters = _read_parameters(messages, autopilot == _AUTOPILOT_PX4)
    log = Log(_read_state_streams(messages, attitude))
    log.hover = _find_reported_hover(messages, attitude, autopilot)

    def read_outputs(channels: Mapping[str, int]) -> list[Stream]:
        fields_by_port = defaultdict[int, dict[str, str]](dict)
        for name, channel in channels.items():
            port, index = divmod(channel - 1, _OUTPUTS_PER_PORT)
            fields_by_port[port][name] = f"servo{index + 1}_raw"
        streams = []
        for port, fields in fields_by_port.items():
            selected = _select_instance(messages, "SERVO_OUTPUT_RAW", port)
            streams += _read_stream(selected, fields, attitude)
        return streams

    if autopilot == _AUTOPILOT_PX4:
        airframe = px4.describe_airframe({"MAV_TYPE": mav_type} | parameters)
        log.controls = read_outputs(px4.get_control_channels(parameters, airframe))
        if not log.controls:
            # Without output functions, a VTOL's surfaces may be on either port.
            all_channels = {f"output_{n}": n for n in (*range(1, 9), *range(17, 25))}
            default_channels = get_stick_channels({}, "RC_MAP_")
            log.controls = read_outputs(all_channels if airframe.vtol_type else default_channels)
        if airframe.vtol_type == "tailsitter":
            px4.convert_tailsitter(log)
    else:
        # Q_MAV_TYPE lets a quadplane report itself as a multirotor.
        if not parameters.get("Q_ENABLE"):
            vehicles.check_mav_type(mav_type)
        ardupilot.check_vehicle(parameters)
        log.controls = read_outputs(ardupilot.get_control_channels(parameters))
        log.hover += ardupilot.find_output_hover(parameters, read_outputs)
        if ardupilot.is_tailsitter(parameters):
            ardupilot.undo_hover_view(attitude)
            vehicles.flag_tailsitter_hover(log)
    sticks = get_stick_channels(parameters, "RC_MAP_" if autopilot == _AUTOPILOT_PX4 else "RCMAP_")
    for kind in ("RC_CHANNELS", "RC_CHANNELS_RAW"):
        fields = {name: f"chan{n}_raw" for name, n in sticks.items()}
        log.controls += _read_stream(_select_instance(messages, kind), fields, attitude)
    return log
