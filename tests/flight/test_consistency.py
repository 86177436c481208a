"""Estimator resets, failed sensors, other clocks and repeated data."""

import gzip

import flight_helpers as formats
import numpy as np
import polars as pl
import pytest

from skyvigil.flight.data import clock
from skyvigil.flight.data.examples import Track
from skyvigil.flight.data.reading import read_sources, synchronise_all
from skyvigil.flight.predictor import parse_column_options

ROWS = np.arange(700)
IS_FAULTY = (ROWS >= 400) & (ROWS < 520)
AIRBORNE_ROWS = set(range(250, 700))
NOISE = np.random.default_rng(0).normal(size=len(ROWS))


@pytest.fixture(scope="module")
def logged(table):
    return formats.prepend_standstill(table)


def replace_rows(table, flags=IS_FAULTY, **columns):
    return table.with_columns(**{n: np.where(flags, v, table[n]) for n, v in columns.items()})


def read_flight(directory, name, table):
    [flight], notes = formats.read_flights(directory, {name: formats.WRITERS[name](table)})
    return flight, notes


def get_excluded_rows(flight):
    return AIRBORNE_ROWS - set(formats.get_used_rows(flight))


def assert_equal_flights(flight, expected):
    np.testing.assert_allclose(flight.time_s, expected.time_s, atol=1e-6)
    np.testing.assert_array_equal(flight.joined, expected.joined)
    np.testing.assert_array_equal(flight.airborne, expected.airborne)
    assert flight.values.keys() == expected.values.keys()
    for name, values in expected.values.items():
        np.testing.assert_allclose(flight.values[name], values, atol=1e-6)


@pytest.mark.parametrize("name", formats.WRITERS)
def test_healthy_flight_in_strong_wind_loses_nothing(tmp_path, logged, name):
    windy = logged.with_columns(vn=pl.col("vn") + 18 * (ROWS >= 100))
    flight, notes = read_flight(tmp_path, name, windy[100:])
    assert not notes and not get_excluded_rows(flight)


@pytest.mark.parametrize("name", formats.WRITERS)
@pytest.mark.parametrize(("angle", "step_rad"), [("roll", 0.2), ("pitch", -0.15), ("yaw", 0.2)])
def test_no_window_spans_an_attitude_jump(tmp_path, logged, name, angle, step_rad):
    reset = replace_rows(logged, ROWS >= 600, **{angle: logged[angle] + step_rad})
    flight, notes = read_flight(tmp_path, name, reset)
    track = formats.build_track([flight])
    start_s = track.time_s[track.starts(2)].numpy()
    assert not ((start_s - 0.6 < 109.95) & (start_s + 0.2 > 109.95)).any()
    assert "from time 109.8 s, because the attitude jumps" in notes
    assert min(get_excluded_rows(flight)) == 598


@pytest.mark.parametrize("name", ["a.bin", "a.tlog"])
def test_wrong_heading_before_a_reset_is_excluded(tmp_path, logged, name):
    flight, notes = read_flight(
        tmp_path, name, replace_rows(logged, ROWS < 400, yaw=logged["yaw"] - 1)
    )
    assert get_excluded_rows(flight) == set(range(250, 403)) and "heading is wrong" in notes


def test_heading_reset_is_found_in_a_table_without_rates(tmp_path, logged):
    reset = replace_rows(logged, ROWS >= 600, yaw=logged["yaw"] - 0.8)
    content = reset["time", "roll", "pitch", "yaw", "airspeed", "aileron"].write_csv().encode()
    [flight], _ = formats.read_flights(tmp_path, {"a.csv": content})
    assert get_excluded_rows(flight) == set(range(598, 603))


@pytest.mark.parametrize(
    ("name", "build_columns", "cause"),
    [
        ("a.csv", lambda t: {"airspeed": 2 + NOISE / 4}, "ground speed contradicts the airspeed"),
        ("a.tlog", lambda t: {"airspeed": 1.8 * t["airspeed"]}, "contradicts the airspeed"),
        ("a.ulg", lambda t: {"airspeed": t["airspeed"][400]}, "airspeed reading is frozen"),
        ("a.log", lambda t: {"q": t["q"][400]}, "gyro reading is frozen"),
        ("a.ulg", lambda t: {"r": t["r"] + 0.5}, "attitude and the gyros disagree"),
        ("a.csv", lambda t: {"p": 3 * NOISE}, "attitude and the gyros disagree"),
        ("a.ulg", lambda t: {"az": t["az"] + 9}, "velocity and the accelerometers disagree"),
        ("a.bin", lambda t: {n: t[n][400] for n in ("vn", "ve", "vd")}, "velocity reading is"),
        ("a.ulg", lambda t: {n: t[n][400] for n in ("roll", "pitch", "yaw")}, "attitude is frozen"),
    ],
)
def test_failed_sensor_is_excluded_and_named(tmp_path, logged, name, build_columns, cause):
    flight, notes = read_flight(tmp_path, name, replace_rows(logged, **build_columns(logged)))
    assert set(range(403, 517)) <= get_excluded_rows(flight) <= set(range(385, 535))
    assert cause in notes


def test_no_row_of_a_stuck_or_spiking_pitot_is_used(tmp_path, logged):
    failed = replace_rows(logged, (ROWS == 300) | (ROWS >= 600), airspeed=112)
    flight, _ = read_flight(tmp_path, "a.ulg", failed)
    assert get_excluded_rows(flight) == {300, *range(600, 700)}


def test_velocity_reset_costs_only_its_ticks(tmp_path, logged):
    flight, notes = read_flight(
        tmp_path, "a.ulg", replace_rows(logged, ROWS >= 600, ve=logged["ve"] + 5)
    )
    assert get_excluded_rows(flight) == set(range(598, 603)) and "velocity jumps" in notes


def test_sensor_that_fails_for_most_of_the_flight_is_left_out_as_a_variable(tmp_path, logged):
    healthy, _ = read_flight(tmp_path, "a.bin", logged)
    flight, notes = read_flight(tmp_path, "a.bin", replace_rows(logged, ROWS >= 300, airspeed=90))
    assert "airspeed" not in flight.values and "left out airspeed" in notes
    assert not get_excluded_rows(flight)
    # A model that needs the airspeed is given the ticks before the failure.
    track = Track.of([flight], formats.build_track([healthy]).layout)
    assert 79.5 < track.time_s.max() < 80.05


def test_pitot_stuck_from_boot_does_not_make_the_ground_count_as_flight(tmp_path, logged):
    flight, notes = read_flight(tmp_path, "a.ulg", logged.with_columns(airspeed=60.0))
    assert "left out airspeed" in notes
    np.testing.assert_array_equal(
        flight.airborne, read_flight(tmp_path, "a.ulg", logged)[0].airborne
    )


@pytest.mark.parametrize("name", ["a.bin", "a.csv"])
def test_flight_without_a_gps_fix_keeps_its_airspeed(tmp_path, logged, name):
    unaided = logged.with_columns(**dict.fromkeys(["vn", "ve", "u", "v", "w"], NOISE / 5))
    flight, _ = read_flight(tmp_path, name, unaided)
    assert {"airspeed", "az"} <= flight.values.keys() and not get_excluded_rows(flight)
    assert name == "a.csv" or "u" not in flight.values


def test_failed_gyro_yields_to_the_second_imu(tmp_path, logged):
    messages = formats.build_dataflash_messages(logged)
    columns = messages["IMU"][2]
    columns[1][::2], columns[1][1::2] = logged["p"], np.where(IS_FAULTY, 2 * NOISE, logged["p"])
    [flight], notes = formats.read_flights(tmp_path, {"a.bin": formats.encode_dataflash(messages)})
    np.testing.assert_allclose(flight.values["p"], logged["p"], atol=1e-6)
    assert not notes


def test_prediction_keeps_every_row_of_a_table(tmp_path, logged):
    flight, _ = read_flight(tmp_path, "a.csv", replace_rows(logged, airspeed=110))
    assert get_excluded_rows(flight)
    assert len(formats.get_used_rows(flight, whole_tables=True)) == len(logged)


@pytest.mark.parametrize("failure", ["silent", "frozen", "invalid"])
def test_gps_replaces_an_estimator_that_stops(tmp_path, logged, failure):
    velocity = logged["vn", "ve", "vd"].to_numpy()
    estimate = np.c_[velocity, np.ones(len(ROWS))]
    estimate[50:] = {"silent": np.nan, "frozen": [0, 0, 0, 1], "invalid": [3, 0, 0, 0]}[failure]
    topics = {
        "vehicle_local_position": ("float vx;float vy;float vz;float v_xy_valid;", estimate),
        "vehicle_gps_position": ("float vel_n_m_s;float vel_e_m_s;float vel_d_m_s;", velocity),
    }
    [flight], _ = formats.read_flights(
        tmp_path, {"a.ulg": formats.encode_ulog(logged, None, topics)}
    )
    assert_equal_flights(flight, read_flight(tmp_path, "a.ulg", logged)[0])


def test_estimator_attitude_replaces_an_att_message_that_stops(tmp_path, logged):
    messages = formats.build_dataflash_messages(logged)
    letters, fields, columns = messages["ATT"]
    messages["NKF1"] = messages["ATT"]
    messages["ATT"] = letters, fields, [column[:80] for column in columns]
    [flight], _ = formats.read_flights(tmp_path, {"a.bin": formats.encode_dataflash(messages)})
    assert_equal_flights(flight, read_flight(tmp_path, "a.bin", logged)[0])


@pytest.mark.parametrize(
    ("topic", "offset_s"),
    [("actuator_servos", 1.7e9), ("sensor_combined", -30.0), ("vehicle_local_position", 12.0)],
)
def test_ulog_topic_on_another_clock_is_aligned(tmp_path, logged, topic, offset_s):
    content = formats.encode_ulog(logged, clock_offsets_s={topic: offset_s})
    [flight], notes = formats.read_flights(tmp_path, {"a.ulg": content})
    assert_equal_flights(flight, read_flight(tmp_path, "a.ulg", logged)[0])
    assert f"another clock to the attitude's, by {-offset_s:,.1f} s" in notes


def test_dataflash_message_that_changes_clock_in_flight_is_aligned(tmp_path, logged):
    lines = formats.WRITERS["a.log"](logged).decode().splitlines()
    for index, line in enumerate(lines):
        name, time_us, remainder = line.split(", ", 2)
        if name == "XKF1" and int(time_us) > 80e6:
            lines[index] = f"{name}, {int(time_us) + 4_000_000_000}, {remainder}"
    [flight], _ = formats.read_flights(tmp_path, {"a.log": "\n".join(lines).encode()})
    assert_equal_flights(flight, read_flight(tmp_path, "a.log", logged)[0])


@pytest.mark.parametrize("name", formats.WRITERS)
def test_repeated_blocks_give_the_clean_flight(tmp_path, logged, name):
    # A tlog's altitude is the writer's running sum of `climb`, which would differ in the repeats.
    logged = logged.with_columns(climb=pl.col("climb") * (name != "a.tlog"))
    write, parts = formats.WRITERS[name], [logged[:400], logged[150:600], logged[300:]]
    # The DataFlash writers sort by time, so their parts are written separately.
    separator = {"a.bin": b"", "a.log": b"\n"}.get(name)
    content = write(pl.concat(parts)) if separator is None else separator.join(map(write, parts))
    [flight], notes = formats.read_flights(tmp_path, {name: content})
    assert_equal_flights(flight, read_flight(tmp_path, name, logged)[0])
    assert "left out 55 s of blocks that were written twice" in notes


def test_block_pasted_with_new_times_is_used_once(tmp_path, logged):
    pasted = pl.concat([logged, logged[300:500]]).with_columns(time=50 + pl.int_range(900) / 10)
    flight, notes = read_flight(tmp_path, "a.csv", pasted)
    assert formats.get_used_rows(flight).max() < 700 and "20 s that repeat part of itself" in notes


def test_same_flight_in_other_formats_and_clocks_is_used_once(tmp_path, logged):
    contents = {
        "b.tlog": formats.encode_tlog(logged[::3].with_columns(pitch=pl.col("pitch") - 0.04)),
        "a.bin": formats.WRITERS["a.bin"](logged),
        "c.bin.gz": gzip.compress(formats.WRITERS["a.bin"](logged)),
        "d.csv": formats.WRITERS["a.csv"](logged[333:555].with_columns(time=pl.col("time") + 900)),
    }
    [flight], notes = formats.read_flights(tmp_path, contents)
    assert flight.path.name == "a.bin" and notes.count("is left out: it is the same flight") == 3
    assert len(formats.read_flights(tmp_path, contents, keep_duplicates=True)[0]) == 4


def test_copy_of_a_table_without_attitude_is_used_once(tmp_path, logged):
    for name, rows in (("a.csv", logged[100:]), ("b.csv", logged[100:400])):
        rows["time", "p", "az", "aileron"].write_csv(tmp_path / name)
    read = read_sources(tmp_path, parse_column_options({"state": ["p", "az"]}))
    assert [flight.path.name for flight in synchronise_all(read, 0.1)] == ["a.csv"]


def test_two_runs_of_one_mission_are_different_flights(tmp_path, logged):
    rerun = logged.with_columns(roll=pl.col("roll") + 0.03 * np.sin(ROWS / 9))
    contents = {"a.ulg": formats.encode_ulog(logged), "b.ulg": formats.encode_ulog(rerun)}
    flights, notes = formats.read_flights(tmp_path, contents)
    assert len(flights) == 2 and not notes


def test_overlap_of_two_parts_is_used_once(tmp_path, logged):
    write = formats.WRITERS["a.ulg"]
    flights, notes = formats.read_flights(
        tmp_path, {"a.ulg": write(logged[100:520]), "b.ulg": write(logged[380:])}
    )
    rows = np.concatenate([formats.get_used_rows(flight) for flight in flights])
    assert sorted(rows) == list(range(100, 700)) and "14 s that repeat part of" in notes


def test_simulated_flights_lose_nothing(flights):
    read = read_sources(flights, parse_column_options({}))
    assert len(formats.build_track(synchronise_all(read, 0.1)).time_s) == 4 * 2000
    assert not read.notes


@pytest.mark.parametrize(
    "name", ["f3a", "logs/plane_2012.tlog", "logs/plane_3.6.tlog", "logs/inav_blackbox.csv.gz"]
)
def test_real_flights_pass_the_checks(real_data, name):
    read = read_sources(real_data / "flight" / name, parse_column_options({}))
    flights = synchronise_all(
        read, max(0.1, round(clock.compute_period_s(read.sources[0].master), 2))
    )
    assert len(flights) == len(read.sources) and "repeat" not in " ".join(read.notes)
    for flight in flights:
        # One f3a flight has a step of 4 m/s in its vertical speed, which costs 5 ticks.
        assert flight.find_faulty_ticks(list(flight.values)).sum() <= 5 and not flight.withheld
