"""Simulated flights in the formats of real autopilots."""

import struct

import numpy as np
import polars as pl
from pymavlink.dialects.v10 import ardupilotmega as mavlink_1
from pymavlink.dialects.v20 import ardupilotmega as mavlink_2
from scipy.spatial.transform import Rotation

from skyvigil.flight.data.examples import Layout, Track
from skyvigil.flight.data.reading import read_sources, synchronise_all
from skyvigil.flight.predictor import parse_column_options

CONTROLS = ["aileron", "elevator", "rudder", "throttle"]
BOOT_S = 50.0
# Letters of DataFlash formats, as NumPy types and multipliers.
LETTERS = {"Q": ("<u8", 1), "I": ("<u4", 1), "H": ("<u2", 1), "B": ("u1", 1), "f": ("<f4", 1)}
LETTERS |= {"c": ("<i2", 100), "C": ("<u2", 100), "N": ("S16", None)}


def prepend_standstill(flight: pl.DataFrame) -> pl.DataFrame:
    """Prepend 10 s at rest to `flight`, and add ground velocity and the time since boot."""
    standstill = flight[:100].with_columns(pl.all() * 0)
    table = pl.concat([standstill, flight]).with_columns(time=BOOT_S + pl.int_range(pl.len()) / 10)
    ground = build_rotations(table).apply(table["u", "v", "w"].to_numpy(writable=True))
    return table.hstack(pl.DataFrame(ground, ["vn", "ve", "vd"]))


def build_rotations(table):
    return Rotation.from_euler("ZYX", table["yaw", "pitch", "roll"].to_numpy(writable=True))


def convert_to_pwm(table, name):
    return (1500 + 500 * table[name].to_numpy()).round()


def build_dataflash_messages(table, legacy=False):
    """Return each message's type codes, field names and columns. `legacy` is 2014 firmware."""
    clock = ("I", "TimeMS", table["time"] * 1e3) if legacy else ("Q", "TimeUS", table["time"] * 1e6)
    angles = [np.degrees(table[name].to_numpy()) for name in ("roll", "pitch", "yaw")]
    angles[2] %= 360
    imu = list(table["p", "q", "r", "ax", "ay", "az"])
    outputs = ["aileron", "elevator", "throttle", "rudder"] if legacy else CONTROLS[::-1]
    messages = {
        "ATT": ("ccC", "Roll,Pitch,Yaw", angles),
        "IMU": ("ffffff", "GyrX,GyrY,GyrZ,AccX,AccY,AccZ", imu),
        "EKF1" if legacy else "XKF1": ("fff", "VN,VE,VD", list(table["vn", "ve", "vd"])),
        "ARSP": ("f", "Airspeed", [table["airspeed"]]),
        "RCOU": (
            "HHHH",
            ",".join(f"{'Ch' if legacy else 'C'}{n}" for n in range(1, 5)),
            [convert_to_pwm(table, name) for name in outputs],
        ),
    }
    timestamped = {
        name: (clock[0] + letters, f"{clock[1]},{fields}", [clock[2].round(), *columns])
        for name, (letters, fields, columns) in messages.items()
    }
    if not legacy:
        # A second, broken sensor, logged first.
        letters, fields, columns = timestamped["IMU"]
        interleaved = [np.repeat(np.asarray(column), 2) for column in columns]
        interleaved[1][::2] = 9.0
        timestamped["IMU"] = (
            letters + "B",
            fields + ",I",
            [*interleaved, np.arange(len(interleaved[0])) % 2 == 0],
        )
        names = [f"SERVO{n}_FUNCTION" for n in range(1, 5)]
        timestamped["PARM"] = "QNf", "TimeUS,Name,Value", [[0] * 4, names, [70, 21, 19, 4]]
    return timestamped


def add_parameters(messages, **parameters):
    """Return DataFlash `messages` with more parameters. A later value replaces an earlier one."""
    letters, fields, (_, names, values) = messages["PARM"]
    names, values = [*names, *parameters], [*values, *parameters.values()]
    return messages | {"PARM": (letters, fields, [[0] * len(names), names, values])}


def add_outputs(messages, *outputs):
    """Return DataFlash `messages` with the PWM `outputs` on channels 5 and up."""
    letters, fields, columns = messages["RCOU"]
    fields += "".join(f",C{n}" for n in range(5, 5 + len(outputs)))
    return messages | {"RCOU": (letters + "H" * len(outputs), fields, [*columns, *outputs])}


def encode_dataflash(messages) -> bytes:
    formats, rows = [], []
    all_messages = {"FMT": ("BBnNZ", "Type,Length,Name,Format,Columns", None)} | messages
    for kind, (name, (letters, fields, columns)) in enumerate(all_messages.items(), 128):
        size = 89
        if columns:
            records = np.zeros(len(columns[0]), ",".join(["S3", *(LETTERS[c][0] for c in letters)]))
            records["f0"] = bytes([0xA3, 0x95, kind])
            for number, (letter, column) in enumerate(zip(letters, columns, strict=True), 1):
                is_scaled = LETTERS[letter][1] == 100
                records[f"f{number}"] = np.round(100 * np.asarray(column)) if is_scaled else column
            size = records.itemsize
            rows += zip(records["f1"].tolist(), records.view(f"V{size}").tolist(), strict=True)
        texts = (text.encode() for text in (name, letters, fields))
        formats.append(b"\xa3\x95\x80" + struct.pack("<BB4s16s64s", kind, size, *texts))
    return b"".join(formats + [row for _, row in sorted(rows, key=lambda row: row[0])])


def encode_dataflash_text(messages) -> bytes:
    formats, rows = ["FMT, 128, 89, FMT, BBnNZ, Type,Length,Name,Format,Columns"], []
    for kind, (name, (letters, fields, columns)) in enumerate(messages.items(), 129):
        formats.append(f"FMT, {kind}, 20, {name}, {letters}, {fields}")
        for row in zip(*columns, strict=True):
            cells = [
                value if letter == "N" else f"{value:.8f}" if letter in "fcC" else str(int(value))
                for letter, value in zip(letters, row, strict=True)
            ]
            rows.append((row[0], ", ".join([name, *cells])))
    return "\r\n".join(formats + [row for _, row in sorted(rows, key=lambda r: r[0])]).encode()


def encode_tlog(table, version=2, parameters=None, outputs=(), encode_more=None) -> bytes:
    """Encode `table` as a tlog, with ground station messages and a log clock that runs fast.

    `outputs` are the PWM of channels 5 to 8. An integer parameter is encoded as PX4 does it.
    `encode_more(link, row_index)` returns further messages for a row.
    """
    dialect = {1: mavlink_1, 2: mavlink_2}[version]
    plane, station, frames = dialect.MAVLink(None, 1, 1), dialect.MAVLink(None, 255, 190), []
    for number, row in enumerate(table.iter_rows(named=True)):
        ms = round(row["time"] * 1e3)
        servos = [round(1500 + 500 * row[n]) for n in ("aileron", "elevator", "throttle", "rudder")]
        servos += [int(output[number]) for output in outputs] + [0] * (4 - len(outputs))
        speeds = [round(100 * row[name]) for name in ("vn", "ve", "vd")]
        height_mm = round(100 * table["climb"][: number + 1].sum())
        messages = [
            plane.vfr_hud_encode(row["airspeed"], row["gps_speed"], 0, 0, 0, 0),
            plane.attitude_encode(ms, *(row[name] for name in ("roll", "pitch", "yaw", *"pqr"))),
            plane.global_position_int_encode(ms, 0, 0, height_mm, height_mm, *speeds, 0),
            plane.servo_output_raw_encode(1000 * ms, 0, *servos),
            *(encode_more(plane, number) if encode_more else ()),
        ]
        for name, value in (parameters or {}).items() if number == 0 else ():
            is_integer = isinstance(value, int)
            encoded = struct.unpack("<f", struct.pack("<i", value))[0] if is_integer else value
            messages.append(
                plane.param_value_encode(name.encode(), encoded, 6 if is_integer else 9, 1, 0)
            )
        packed = [message.pack(plane) for message in messages]
        if number % 10 == 0:
            packed.append(station.attitude_encode(5, 1, 1, 1, 1, 1, 1).pack(station))
        frames += [struct.pack(">Q", 1_700_000_000_000_000 + 1300 * ms) + p for p in packed]
    return b"".join(frames)


def encode_ulog(table, parameters=None, more_topics=None, clock_offsets_s=None) -> bytes:
    """`more_topics` maps a name to its float fields and columns, or to None to omit the topic."""

    def pack_message(kind, body):
        return struct.pack("<HB", len(body), ord(kind)) + body

    topics = {
        "vehicle_attitude": ("float[4] q;", build_rotations(table).as_quat()[:, [3, 0, 1, 2]]),
        "vehicle_angular_velocity": ("float[3] xyz;", table["p", "q", "r"]),
        "sensor_combined": ("float[3] accelerometer_m_s2;", table["ax", "ay", "az"]),
        "vehicle_local_position": ("float vx;float vy;float vz;", table["vn", "ve", "vd"]),
        "airspeed_validated": ("float true_airspeed_m_s;", table[["airspeed"]]),
        "actuator_servos": ("float[3] control;", table["rudder", "aileron", "elevator"]),
        "actuator_motors": ("float[1] control;", table[["throttle"]]),
    }
    topics = {name: topic for name, topic in (topics | (more_topics or {})).items() if topic}
    offsets_s = [(clock_offsets_s or {}).get(name, 0) for name in topics]
    parts = [b"ULog\x01\x12\x35\x01" + bytes(8), pack_message("B", bytes(40))]
    parts += [
        pack_message("F", f"{n}:uint64_t timestamp;{f}".encode()) for n, (f, _) in topics.items()
    ]
    surfaces = {"CA_SV_CS_COUNT": 3, "CA_SV_CS0_TYPE": 4, "CA_SV_CS1_TYPE": 15, "CA_SV_CS2_TYPE": 3}
    for name, value in (surfaces | (parameters or {})).items():
        type_name, code = ("int32_t", "<i") if isinstance(value, int) else ("float", "<f")
        key = f"{type_name} {name}".encode()
        parts.append(pack_message("P", bytes([len(key)]) + key + struct.pack(code, value)))
    parts += [
        pack_message("A", struct.pack("<BH", 0, n) + t.encode()) for n, t in enumerate(topics)
    ]
    values = [np.asarray(columns, "<f4") for _, columns in topics.values()]
    for row, time_s in enumerate(table["time"]):
        if row % 5 == 0:
            parts.append(pack_message("S", bytes.fromhex("2f731320250cbb12")))
        for number, topic_values in enumerate(values):
            head = struct.pack("<HQ", number, round((time_s + offsets_s[number]) * 1e6))
            parts.append(pack_message("D", head + topic_values[row].tobytes()))
    return b"".join(parts)


WRITERS = {
    "a.bin": lambda table: encode_dataflash(build_dataflash_messages(table)),
    "a.log": lambda table: encode_dataflash_text(build_dataflash_messages(table)),
    "a.tlog": encode_tlog,
    "a.ulg": encode_ulog,
    "a.csv": lambda table: table.drop("vn", "ve", "vd").write_csv().encode(),
}


def read_flights(directory, contents, **options):
    """Write `contents` by file name, and return the flights and the notes as one text."""
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    read_result = read_sources([directory / name for name in contents], parse_column_options({}))
    return synchronise_all(read_result, 0.1, **options), " ".join(read_result.notes)


def build_track(flights, **options):
    """Build the track that training would use for the first flight's variables."""
    first = flights[0]
    state = [name for name in first.values if name not in first.controls]
    return Track.of(flights, Layout(state, first.controls, 0.1, 2, 7), **options)


def get_used_rows(flight, **options):
    """Return the indices, in a table from `prepend_standstill`, of the rows that training uses."""
    return np.rint((build_track([flight], **options).time_s.numpy() - BOOT_S) * 10).astype(int)
