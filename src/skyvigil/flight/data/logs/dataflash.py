"""ArduPilot DataFlash logs, binary and text."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from skyvigil.flight.data.logs import ardupilot
from skyvigil.flight.data.logs.streams import Log, Stream, get_stick_channels, hold_between_events
from skyvigil.flight.data.logs.vehicles import build_hover_stream, flag_tailsitter_hover
from skyvigil.flight.variables import ATTITUDE, FORCE, GROUND, RATES

# The columns of each message type, with its byte or line offsets under "file_position".
Messages = dict[str, dict[str, NDArray[Any]]]
HEADER = b"\xa3\x95"
_ESTIMATOR_MESSAGES, _OUTPUT_MESSAGES = ("XKF1", "NKF1", "EKF1"), ("RCOU", "RCO2", "RCO3")
DECODED_MESSAGES = (
    *("PARM", "MSG", "MODE", "ATT", "IMU", "GPS", "ARSP", "AOA", "RCIN"),
    *_ESTIMATOR_MESSAGES,
    *_OUTPUT_MESSAGES,
)
_FMT, _FMT_BYTES, _MAX_FIELD_COUNT = 128, 89, 16
# Each FMT line that matches no row costs a pass over a text log.
_MAX_FMT_ATTEMPTS = 4
_TYPES = (
    {"a": "S64", "b": "i1", "B": "u1", "g": "<f2", "h": "<i2", "H": "<u2", "i": "<i4", "I": "<u4"}
    | {"f": "<f4", "d": "<f8", "n": "S4", "N": "S16", "Z": "S64", "M": "i1", "q": "<i8", "Q": "<u8"}
    | {"c": "<i2", "C": "<u2", "e": "<i4", "E": "<u4", "L": "<i4"}
)
_DIVISORS = {"c": 100, "C": 100, "e": 100, "E": 100, "L": 1e7}
_DEGREE = math.pi / 180
# Minimum values for a healthy sensor: a 3-D fix, and the gyro, accelerometer and pitot flags.
_MIN_HEALTH_VALUES = {"Status": 3, "GH": 1, "AH": 1, "H": 1, "Health": 1}


def _decode_string(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode("ascii", "replace")


def _parse_formats(
    raw: bytes, offsets: NDArray[np.int64]
) -> dict[int, tuple[str, str, np.dtype[Any]]]:
    """Return the name, type codes and record dtype by type id, from the valid FMT messages."""
    formats = {}
    for offset in offsets.tolist():
        body = raw[offset + 3 : offset + _FMT_BYTES]
        type_codes, names = _decode_string(body[6:22]), _decode_string(body[22:]).split(",")
        if type_codes and set(type_codes) <= set(_TYPES) and body[0] not in formats:
            # Older firmware cuts the list of names short.
            if len(set(names)) != len(type_codes) or len(names) != len(type_codes) or "" in names:
                names = [f"field{n}" for n in range(len(type_codes))]
            record = np.dtype([(n, _TYPES[c]) for n, c in zip(names, type_codes, strict=True)])
            if record.itemsize + 3 == body[1]:
                formats[body[0]] = _decode_string(body[2:6]), type_codes, record
    return formats


def decode_binary(raw: bytes) -> Messages:
    """Decode the `DECODED_MESSAGES` of a binary log.

    A message is accepted only if a header follows it, so corruption affects only adjacent messages.
    """
    data = np.frombuffer(raw, np.uint8)
    offsets = np.flatnonzero(data[:-2] == HEADER[0])
    offsets = offsets[data[offsets + 1] == HEADER[1]]
    type_ids = data[offsets + 2]
    formats = _parse_formats(raw, offsets[type_ids == _FMT])
    lengths = np.zeros(256, np.int64)
    lengths[list(formats)] = [record.itemsize + 3 for _, _, record in formats.values()]
    lengths[_FMT] = _FMT_BYTES
    ends = offsets + lengths[type_ids]
    precedes_header = data.take(ends, mode="clip") == HEADER[0]
    precedes_header &= data.take(ends + 1, mode="clip") == HEADER[1]
    is_complete = (
        (ends > offsets) & (ends <= len(data)) & (precedes_header | (ends >= len(data) - 1))
    )
    offsets, type_ids, ends = offsets[is_complete], type_ids[is_complete], ends[is_complete]
    # Bytes inside a message can mimic a header, but no message ends where they begin.
    overlapping = np.flatnonzero(offsets[1:] < np.maximum.accumulate(ends)[:-1]) + 1
    previous_ends = ends.take(overlapping[:, None] - [1, 2, 3], mode="clip")
    type_ids[overlapping[~np.isin(offsets[overlapping], previous_ends)]] = _FMT
    messages: Messages = {}
    for type_id, (name, type_codes, record) in formats.items():
        if name in DECODED_MESSAGES and len(type_offsets := offsets[type_ids == type_id]):
            rows = sliding_window_view(data, record.itemsize)[type_offsets + 3].view(record)[:, 0]
            messages[name] = {"file_position": type_offsets} | {
                field: rows[field] / _DIVISORS[type_code] if type_code in _DIVISORS else rows[field]
                for field, type_code in zip(record.names or (), type_codes, strict=True)
            }
    return messages


def decode_text(raw: bytes) -> Messages:
    """Decode Mission Planner's text format, whose values are already scaled."""
    lines = pl.read_lines(raw.decode("ascii", "ignore").encode() or b"\n").to_series()
    messages: Messages = {}
    attempts = Counter[str]()
    for line in lines.filter(lines.str.starts_with("FMT,")).unique(maintain_order=True):
        _, _, _, name, type_codes, *fields = [*re.split(r"\s*,\s*", line.strip()), "", "", "", ""]
        is_new = (
            name in DECODED_MESSAGES and name not in messages and attempts[name] < _MAX_FMT_ATTEMPTS
        )
        if not is_new or not 0 < len(type_codes) <= _MAX_FIELD_COUNT:
            continue
        attempts[name] += 1
        offsets = lines.str.starts_with(f"{name},").arg_true()
        offsets = offsets.filter(lines.gather(offsets).str.count_matches(",") == len(type_codes))
        if len(offsets):
            cells = lines.gather(offsets).str.split_exact(",", len(type_codes)).struct.unnest()
            columns = {}
            for field, type_code, column in zip(fields, type_codes, cells[:, 1:], strict=False):
                text = column.str.strip_chars()
                is_text = type_code in "nNZ"
                columns[field] = (text if is_text else text.cast(float, strict=False)).to_numpy()
            messages[name] = columns | {"file_position": offsets.to_numpy()}
    return messages


def _get_numeric_fields(message: Mapping[str, NDArray[Any]] | None) -> dict[str, NDArray[Any]]:
    """Drop the text fields, as a corrupt FMT message can declare any field to be."""
    return {name: column for name, column in (message or {}).items() if column.dtype.kind in "iuf"}


def _get_texts(message: Mapping[str, NDArray[Any]], field: str) -> Iterator[str]:
    return (_decode_string(v) if isinstance(v, bytes) else str(v) for v in message.get(field, ()))


def _read_streams(
    message: Mapping[str, NDArray[Any]] | None,
    fields: Mapping[str, str],
    scale: float = 1.0,
) -> list[Stream]:
    """Return one stream of `fields` per sensor instance, in instance order."""
    message = _get_numeric_fields(message)
    if not fields or not set(fields.values()) <= set(message):
        return []
    # In old logs a GPS message's TimeMS is GPS time, and T is the autopilot's.
    clocks = {"TimeUS": 1e-6, "T": 1e-3 * ("Week" in message), "TimeMS": 1e-3}
    clock = next((name for name, unit in clocks.items() if name in message and unit), None)
    if clock is None:
        return []
    columns = {name: message[field] for name, field in fields.items()}
    stream = Stream.from_columns(
        columns, message[clock] * clocks[clock], message["file_position"], scale
    )
    instance = message.get("I", message.get("C", np.zeros(len(stream.file_position))))
    is_healthy = np.all(
        [message[f] >= minimum for f, minimum in _MIN_HEALTH_VALUES.items() if f in message], axis=0
    )
    return [stream.select_rows((instance == number) & is_healthy) for number in range(3)]


def _map_fields(names: Sequence[str], fields: str) -> dict[str, str]:
    return dict(zip(names, fields.split(), strict=True))


def _read_channels(
    message: Mapping[str, NDArray[Any]] | None, channels: Mapping[str, int]
) -> list[Stream]:
    """Read those of the named PWM `channels` that `message` has."""
    matches = (re.fullmatch(r"(?:C|Ch|Chan)(\d{1,2})", field) for field in message or ())
    fields = {int(match[1]): match[0] for match in matches if match}
    streams = _read_streams(
        message, {name: fields[n] for name, n in channels.items() if n in fields}
    )
    return streams[:1]


def _read_parameters(messages: Messages) -> dict[str, float]:
    parameter_columns = messages.get("PARM", {})
    pairs = zip(
        _get_texts(parameter_columns, "Name"),
        _get_numeric_fields(parameter_columns).get("Value", ()),
        strict=False,
    )
    return {name: float(value) for name, value in pairs if np.isfinite(value)}


def convert_to_log(messages: Messages) -> Log:
    get_message, parameters = messages.get, _read_parameters(messages)
    ardupilot.check_vehicle(parameters, _get_texts(get_message("MSG", {}), "Message"))
    gps = get_message("GPS", {})
    reported_attitudes = _read_streams(
        get_message("ATT"), _map_fields(ATTITUDE, "Roll Pitch Yaw"), _DEGREE
    )
    streams = [
        *_read_streams(
            get_message("IMU"), _map_fields(RATES + FORCE, "GyrX GyrY GyrZ AccX AccY AccZ")
        ),
        *_read_streams(get_message("ARSP"), {"airspeed": "Airspeed"}),
        *_read_streams(get_message("AOA"), {"alpha": "AOA", "beta": "SSA"}, _DEGREE),
        *_read_streams(gps, {"gps_speed": "Spd"}),
    ]
    for name in _ESTIMATOR_MESSAGES:
        streams += _read_streams(
            get_message(name), _map_fields(ATTITUDE, "Roll Pitch Yaw"), _DEGREE
        )
        streams += _read_streams(get_message(name), _map_fields(GROUND, "VN VE VD"))
    for fix in _read_streams(gps, _map_fields(GROUND, "Spd GCrs VZ")):
        course = fix.values[:, 1] * _DEGREE
        fix.values[:, :2] = fix.values[:, :1] * np.stack([np.cos(course), np.sin(course)], 1)
        streams.append(fix)

    def read_outputs(channels: Mapping[str, int]) -> list[Stream]:
        return [
            stream
            for name in _OUTPUT_MESSAGES
            for stream in _read_channels(get_message(name), channels)
        ]

    controls = read_outputs(ardupilot.get_control_channels(parameters))
    controls += _read_channels(get_message("RCIN"), get_stick_channels(parameters, "RCMAP_"))
    log = Log(reported_attitudes + streams, controls)
    log.hover = ardupilot.find_output_hover(parameters, read_outputs)
    modes = _get_numeric_fields(get_message("MODE"))
    if (is_hover_mode := np.isin(modes.get("ModeNum", ()), ardupilot.HOVER_MODES)).any():
        for attitude in [stream for stream in log.streams if stream.names == ATTITUDE][:1]:
            flags = hold_between_events(modes["file_position"], is_hover_mode, attitude)
            log.hover.append(build_hover_stream(flags, attitude))
    if ardupilot.is_tailsitter(parameters):
        for attitude in reported_attitudes:
            ardupilot.undo_hover_view(attitude)
        # The estimator's own attitude is never in the hover view, so it is preferred.
        log.streams = streams + reported_attitudes
        flag_tailsitter_hover(log)
    return log
