import contextlib
import gzip
import io
import struct

import flight_helpers as formats
import numpy as np
import polars as pl
import pytest
from pymavlink import DFReader, mavutil
from pyulog import ULog

from skyvigil.flight.data.logs import dataflash, mavlink
from skyvigil.flight.data.reading import read_sources, synchronise
from skyvigil.flight.predictor import parse_column_options
from skyvigil.io.errors import UserError

WRITERS = {
    "new.bin": lambda t: formats.encode_dataflash(formats.build_dataflash_messages(t)),
    "old.BIN": lambda t: formats.encode_dataflash(formats.build_dataflash_messages(t, legacy=True)),
    "text.log": lambda t: formats.encode_dataflash_text(formats.build_dataflash_messages(t)),
    "one.tlog": lambda t: formats.encode_tlog(t, 1),
    "two.tlog": formats.encode_tlog,
    "px4.ulg": formats.encode_ulog,
}


@pytest.fixture(scope="module")
def logged(table):
    return formats.prepend_standstill(table)


def read_flight(tmp_path, name, content, tick_s=0.1):
    (tmp_path / name).write_bytes(content)
    return synchronise(read_sources(tmp_path / name, parse_column_options({})).sources[0], tick_s)


def assert_decoded_as_pymavlink(path):
    actual, expected = dataflash.decode_binary(path.read_bytes()), {}
    with DFReader.DFReader_binary(str(path)) as reader:
        while message := reader.recv_match(type=list(dataflash.DECODED_MESSAGES)):
            expected.setdefault(message.get_type(), []).append(message.to_dict())
    assert actual.keys() == expected.keys()
    for name, rows in expected.items():
        for field in rows[0].keys() - {"mavpackettype", "Name", "Message"}:
            np.testing.assert_allclose(
                actual[name][field], [row[field] for row in rows], rtol=1e-12
            )


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_decodes_to_si_units(tmp_path, logged, name):
    flight = read_flight(tmp_path, name, WRITERS[name](logged))
    np.testing.assert_allclose(flight.time_s, logged["time"], atol=1e-6)
    assert sorted(flight.controls) == formats.CONTROLS
    assert not flight.airborne[:100].any() and flight.airborne[250:].all()
    for variable in ("roll", "pitch", "p", "q", "r", "u", "v", "w", "airspeed"):
        np.testing.assert_allclose(flight.values[variable], logged[variable], atol=0.02)
    np.testing.assert_allclose(flight.values["climb"], logged["climb"], atol=0.3)
    for control in formats.CONTROLS:
        assert np.corrcoef(flight.values[control], logged[control])[0, 1] > 0.999


def test_encoded_logs_match_reference_decoders(tmp_path, logged):
    for name in ("new.bin", "old.BIN"):
        (tmp_path / name).write_bytes(WRITERS[name](logged))
        assert_decoded_as_pymavlink(tmp_path / name)
    log = ULog(io.BytesIO(formats.encode_ulog(logged)))
    rates = log.get_dataset("vehicle_angular_velocity").data["xyz[1]"]
    assert not log.file_corruption
    np.testing.assert_array_equal(
        read_flight(tmp_path, "a.ulg", formats.encode_ulog(logged)).values["q"].round(5),
        rates.astype(float).round(5),
    )


@pytest.mark.parametrize("name", ["ground_4.0.8.BIN", "ground_4.2.3.BIN"])
def test_real_dataflash_decodes_as_in_pymavlink(real_data, name):
    assert_decoded_as_pymavlink(real_data / "flight/logs" / name)


@pytest.mark.parametrize("name", ["plane_2012.tlog", "plane_3.6.tlog"])
def test_real_telemetry_decodes_as_in_pymavlink(real_data, name):
    path, expected = real_data / "flight/logs" / name, []
    actual = mavlink.decode(path.read_bytes())
    link = mavutil.mavlogfile(str(path))
    while message := link.recv_match(type=["ATTITUDE", "VFR_HUD"]):
        expected.append(message.to_dict())
    link.close()
    merged = sorted(actual["ATTITUDE"] + actual["VFR_HUD"], key=lambda pair: pair[0])
    assert [message.to_dict() for _, message in merged] == expected


@pytest.mark.parametrize("name", ["new.bin", "text.log", "two.tlog", "px4.ulg"])
@pytest.mark.parametrize("seed", range(3))
def test_corruption_removes_only_affected_ticks(tmp_path, logged, name, seed):
    raw, rng = bytearray(WRITERS[name](logged)), np.random.default_rng(seed)
    offset = rng.integers(len(raw) // 5, len(raw) // 4)
    raw[offset : offset + 2000] = rng.bytes(1777)
    flight = read_flight(tmp_path, name, bytes(raw[:-333]))
    rows = np.rint((flight.time_s - formats.BOOT_S) * 10).astype(int)
    is_correct = np.isclose(flight.values["q"], logged["q"].to_numpy()[rows], atol=1e-3)
    assert is_correct.sum() > len(logged) - 40 and (~flight.joined).sum() >= 2


def test_reboot_splits_segments(tmp_path, logged):
    raw = WRITERS["new.bin"]
    flight = read_flight(tmp_path, "a.bin", raw(logged) + raw(logged.with_columns(q=-pl.col("q"))))
    assert np.flatnonzero(~flight.joined).tolist() == [0, len(logged)]
    np.testing.assert_allclose(flight.values["q"], np.r_[logged["q"], -logged["q"]], atol=1e-6)


def test_short_dropouts_are_filled_and_long_dropouts_split_segments(tmp_path, table):
    rows = ~np.isin(np.arange(600), [100, 101, 102, 300, 301, 302, 303])
    flight = read_flight(tmp_path, "a.csv", table.filter(rows).write_csv().encode())
    assert flight.time_s[~flight.joined].tolist() == [0, 30.4]
    assert np.flatnonzero(~flight.measured).tolist() == [100, 101, 102]
    assert (flight.values["az"][100:103] == table["az"][99]).all()


def test_resampling_is_causal_at_any_tick_period(tmp_path, logged):
    changed = logged.with_columns(
        pl.when(pl.col("time") > 90).then(pl.col(name) / 2).otherwise(name).alias(name)
        for name in logged.columns[1:]
    )
    for tick_s in (0.07, 0.1, 0.3):
        original, modified = (
            read_flight(tmp_path, "a.bin", WRITERS["new.bin"](t), tick_s) for t in (logged, changed)
        )
        before = original.time_s < 90.099
        for name, values in original.values.items():
            np.testing.assert_array_equal(values[before], modified.values[name][before])
            assert (values != modified.values[name]).any()


def test_error_names_missing_log_data(tmp_path, logged):
    messages = formats.build_dataflash_messages(logged)
    for omitted_message, cause in [("ATT", "no attitude"), ("RCOU", "no controls")]:
        with pytest.raises(UserError, match=cause):
            read_flight(
                tmp_path,
                "a.bin",
                formats.encode_dataflash(
                    {k: v for k, v in messages.items() if k != omitted_message}
                ),
            )
    with pytest.raises(UserError, match="never leaves the ground"):
        read_flight(tmp_path, "a.ulg", formats.encode_ulog(logged[:100]))
    for name in WRITERS:
        for content in (b"", np.random.default_rng(0).bytes(5000)):
            with pytest.raises(UserError, match=name):
                read_flight(tmp_path, name, content)


def test_unhealthy_sensor_is_replaced_by_next_instance(tmp_path, logged):
    messages = formats.build_dataflash_messages(logged)
    letters, fields, columns = messages["ARSP"]
    time_us, airspeed = (np.repeat(np.asarray(column), 2) for column in columns)
    second = np.arange(len(time_us)) % 2
    messages["ARSP"] = letters + "BB", fields + ",I,H", [time_us, airspeed * second, second, second]
    flight = read_flight(tmp_path, "a.bin", formats.encode_dataflash(messages))
    np.testing.assert_allclose(flight.values["airspeed"], logged["airspeed"], atol=1e-4)


@pytest.mark.parametrize("name", ["new.bin", "text.log", "two.tlog", "px4.ulg"])
def test_gzipped_log_gives_the_same_flight(tmp_path, logged, name):
    content = WRITERS[name](logged)
    plain, compressed = (
        read_flight(tmp_path, name, content),
        read_flight(tmp_path, f"{name}.gz", gzip.compress(content)),
    )
    np.testing.assert_equal(compressed.values, plain.values)


@pytest.mark.parametrize("name", ["new.bin", "text.log", "two.tlog", "px4.ulg"])
def test_mutated_log_is_read_or_refused(tmp_path, logged, name):
    content, rng, read_count = WRITERS[name](logged[90:250]), np.random.default_rng(0), 0
    for _ in range(25):
        mutated = np.frombuffer(content, np.uint8).copy()
        # Half of the mutations are in the format definitions.
        mutated[rng.integers([700, len(content)], size=(2, 2))] = rng.integers(256, size=(2, 2))
        with contextlib.suppress(UserError):
            read_flight(
                tmp_path, name, mutated[: rng.integers(len(content) // 2, len(content))].tobytes()
            )
            read_count += 1
    assert read_count > 5


def test_ulog_that_would_exhaust_the_parser_is_refused(tmp_path):
    def pack_message(kind, body):
        return struct.pack("<HB", len(body), ord(kind)) + body

    header, subscription = (
        b"ULog\x01\x12\x35\x01" + bytes(8),
        pack_message("A", bytes(3) + b"input_rc"),
    )
    nested = (
        pack_message("F", b"input_rc:a[9999] x;")
        + pack_message("F", b"a:b[9999] x;")
        + pack_message("F", b"b:float x;")
    )
    for body in (
        nested + subscription,
        pack_message("F", b"input_rc:input_rc x;") + subscription,
        pack_message("F", b"a:float x;") * 3 + b"\x0b\x00\x00",
    ):
        with pytest.raises(UserError, match="too damaged"):
            read_flight(tmp_path, "a.ulg", header + body)
