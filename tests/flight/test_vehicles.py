"""Controls, VTOL phases and vehicle types in each autopilot's logs."""

import flight_helpers as formats
import numpy as np
import polars as pl
import pytest
from scipy.spatial.transform import Rotation

from skyvigil.flight.data.logs import mavlink
from skyvigil.flight.data.reading import read_sources, synchronise
from skyvigil.flight.predictor import parse_column_options
from skyvigil.io.errors import UserError

ROWS = np.arange(700)
IS_HOVERING = (ROWS >= 400) & (ROWS < 500)
ARDUPILOT, PX4 = 3, 12
TLOG_SURFACES = {f"SERVO{n}_FUNCTION": f for n, f in enumerate((4.0, 19.0, 70.0, 21.0), 1)}
LIFT_MOTORS = {f"SERVO{n}_FUNCTION": 28.0 + n for n in range(5, 9)}
DATAFLASH_WRITERS = {"a.bin": formats.encode_dataflash, "a.log": formats.encode_dataflash_text}


@pytest.fixture(scope="module")
def logged(table):
    return formats.prepend_standstill(table)


def read_flight(directory, name, content):
    [flight], notes = formats.read_flights(directory, {name: content})
    return flight, notes


def write_ardupilot(name, table, parameters, outputs=()):
    if name == "a.tlog":
        parameters = {key: float(value) for key, value in (TLOG_SURFACES | parameters).items()}
        return formats.encode_tlog(table, 2, parameters, outputs)
    messages = formats.add_parameters(formats.build_dataflash_messages(table), **parameters)
    return DATAFLASH_WRITERS[name](formats.add_outputs(messages, *outputs))


def send_heartbeats(mav_type, autopilot, modes=0 * ROWS):
    return lambda link, row: [link.heartbeat_encode(mav_type, autopilot, 0, int(modes[row]), 4)]


def simulate_lift_motors(stopped_us=1000):
    running_us = np.random.default_rng(0).integers(1400, 1700, (4, len(ROWS)))
    return np.where(IS_HOVERING, running_us, stopped_us)


def assert_only_hover_is_excluded(flight, notes):
    assert not flight.airborne[IS_HOVERING].any()
    assert flight.airborne[250:390].all() and flight.airborne[510:].all()
    assert "left out 11 s of hover" in notes


def rotate_to_hover_axes(table):
    hover = formats.build_rotations(table) * Rotation.from_euler("Y", -90, degrees=True)
    angles = dict(
        zip(("yaw", "pitch", "roll"), hover.as_euler("ZYX", suppress_warnings=True).T, strict=True)
    )
    return table.with_columns(**angles)


def test_px4_nan_thrust_is_a_stopped_motor_on_each_engine(tmp_path, logged):
    thrust = np.where(IS_HOVERING, np.nan, logged["throttle"])
    motors = {"actuator_motors": ("float[3] control;", np.c_[thrust, thrust / 2, thrust * np.nan])}
    parameters = {"CA_AIRFRAME": 1, "CA_ROTOR_COUNT": 2}
    flight, notes = read_flight(tmp_path, "a.ulg", formats.encode_ulog(logged, parameters, motors))
    np.testing.assert_allclose(flight.values["throttle_2"], np.nan_to_num(thrust) / 2, atol=1e-6)
    assert set(range(250, 700)) <= set(formats.get_used_rows(flight)) and not notes


@pytest.mark.parametrize(
    ("pusher_index", "parameters"),
    [
        (4, {"CA_AIRFRAME": 2}),
        (1, {"MAV_TYPE": 22, "CA_ROTOR_COUNT": 5, "CA_ROTOR1_AX": 1.0, "CA_ROTOR1_AZ": 0.0}),
        (2, {"CA_AIRFRAME": 3, "CA_ROTOR_COUNT": 5, "CA_ROTOR2_TILT": 1}),
    ],
)
def test_px4_vtol_forward_motor_is_the_throttle(tmp_path, logged, pusher_index, parameters):
    thrusts = np.where(IS_HOVERING, 0.5, np.nan)[:, None].repeat(5, 1)
    thrusts[:, pusher_index] = logged["throttle"]
    content = formats.encode_ulog(
        logged, parameters, {"actuator_motors": ("float[5] control;", thrusts)}
    )
    flight, notes = read_flight(tmp_path, "a.ulg", content)
    np.testing.assert_allclose(flight.values["throttle"], logged["throttle"], atol=1e-6)
    assert sorted(flight.controls) == formats.CONTROLS
    assert_only_hover_is_excluded(flight, notes)


def test_px4_vtol_before_control_allocation_uses_control_group_1(tmp_path, logged):
    status = np.c_[1 + 0 * ROWS, np.where(IS_HOVERING, 1, 2)]
    topics = dict.fromkeys(["actuator_servos", "actuator_motors"]) | {
        "actuator_controls_0": ("float[4] control;", np.zeros((len(ROWS), 4))),
        "actuator_controls_1": ("float[4] control;", logged[formats.CONTROLS]),
        "vehicle_status": ("float is_vtol;float vehicle_type;", status),
    }
    content = formats.encode_ulog(logged, {"CA_AIRFRAME": 0, "VT_TYPE": 2}, topics)
    flight, notes = read_flight(tmp_path, "a.ulg", content)
    for name in formats.CONTROLS:
        np.testing.assert_allclose(flight.values[name], logged[name], atol=1e-6)
    assert_only_hover_is_excluded(flight, notes)


def test_px4_telemetry_finds_controls_by_output_function(tmp_path, logged):
    parameters = {"CA_AIRFRAME": 2, "CA_ROTOR_COUNT": 5, "CA_SV_CS_COUNT": 2}
    parameters |= {"CA_SV_CS0_TYPE": 3, "CA_SV_CS1_TYPE": 15}
    parameters |= {"PWM_MAIN_FUNC1": 202, "PWM_MAIN_FUNC2": 201, "PWM_MAIN_FUNC5": 105}

    def encode_more(link, row):
        state = link.extended_sys_state_encode(3 if IS_HOVERING[(row + 1) % len(ROWS)] else 4, 2)
        return [state, *send_heartbeats(22, PX4)(link, row)]

    content = formats.encode_tlog(logged, 2, parameters, [1200 + ROWS], encode_more)
    flight, notes = read_flight(tmp_path, "a.tlog", content)
    assert sorted(flight.controls) == ["aileron", "elevator", "throttle"]
    # The last output follows the last attitude, and so has no time.
    np.testing.assert_array_equal(flight.values["throttle"][:-1], 1200 + ROWS[:-1])
    np.testing.assert_array_equal(
        flight.values["elevator"][:-1], formats.convert_to_pwm(logged, "elevator")[:-1]
    )
    assert_only_hover_is_excluded(flight, notes)


def test_px4_tailsitter_is_converted_to_fixed_wing_axes(tmp_path, logged):
    hover = rotate_to_hover_axes(logged).with_columns(
        p=pl.col("r"), r=-pl.col("p"), ax=pl.col("az"), az=-pl.col("ax")
    )
    state = {"vtol_vehicle_status": ("float vehicle_vtol_state;", 4 - 3 * IS_HOVERING[:, None])}
    flight, notes = read_flight(
        tmp_path, "a.ulg", formats.encode_ulog(hover, {"CA_AIRFRAME": 4}, state)
    )
    for name in ("roll", "pitch", "p", "q", "r", "ax", "ay", "az", "u", "v", "w"):
        np.testing.assert_allclose(flight.values[name], logged[name], atol=1e-3)
    assert_only_hover_is_excluded(flight, notes)


@pytest.mark.parametrize("name", ["a.bin", "a.log", "a.tlog"])
def test_pass_through_outputs_are_controls(tmp_path, logged, name):
    # Channel 5 passes the elevator stick, scaled; 6 its own channel; 7 radio channel 9.
    functions = {"SERVO5_FUNCTION": 141, "SERVO6_FUNCTION": 1, "SERVO7_FUNCTION": 59}
    functions[f"SERVO{2 if name == 'a.tlog' else 3}_FUNCTION"] = 0
    outputs = [formats.convert_to_pwm(logged, "elevator") + 7, 1000 + ROWS, 2000 - ROWS]
    flight, _ = read_flight(tmp_path, name, write_ardupilot(name, logged, functions, outputs))
    assert sorted(flight.controls) == sorted([*formats.CONTROLS, "channel_6", "channel_9"])
    for control, expected in zip(("elevator", "channel_6", "channel_9"), outputs, strict=True):
        np.testing.assert_array_equal(flight.values[control][:-1], expected[:-1])


def test_aircraft_with_only_pass_through_outputs_has_stick_names(tmp_path, logged):
    functions = {f"SERVO{n}_FUNCTION": f for n, f in enumerate((53, 54, 52, 0, 51), 1)}
    content = write_ardupilot(
        "a.bin", logged, functions, [formats.convert_to_pwm(logged, "aileron")]
    )
    flight, _ = read_flight(tmp_path, "a.bin", content)
    assert sorted(flight.controls) == formats.CONTROLS
    for name in formats.CONTROLS:
        np.testing.assert_array_equal(flight.values[name], formats.convert_to_pwm(logged, name))


@pytest.mark.parametrize("name", ["a.bin", "a.log", "a.tlog"])
def test_quadplane_excludes_ticks_with_lift_motors_running(tmp_path, logged, name):
    parameters = LIFT_MOTORS | {"Q_ENABLE": 1, "Q_M_PWM_MIN": 1100}
    content = write_ardupilot(name, logged, parameters, simulate_lift_motors(1100))
    assert_only_hover_is_excluded(*read_flight(tmp_path, name, content))


def test_lift_motors_are_inferred_without_parameters_and_flaps_are_not(tmp_path, logged):
    content = formats.encode_tlog(logged, outputs=simulate_lift_motors())
    assert_only_hover_is_excluded(*read_flight(tmp_path, "a.tlog", content))
    flaps = [np.where(IS_HOVERING, end_us, 1000) for end_us in (1900, 1800, 1700)]
    assert read_flight(tmp_path, "a.tlog", formats.encode_tlog(logged, outputs=flaps))[1] == ""


def test_tiltrotor_motor_is_the_throttle_while_tilted_forward(tmp_path, logged):
    parameters = {"Q_ENABLE": 1, "Q_TILT_MASK": 1, "SERVO1_FUNCTION": 33}
    parameters |= {"SERVO5_FUNCTION": 41, "SERVO5_REVERSED": 1}
    content = write_ardupilot("a.bin", logged, parameters, [np.where(IS_HOVERING, 1900, 1100)])
    flight, notes = read_flight(tmp_path, "a.bin", content)
    np.testing.assert_array_equal(
        flight.values["throttle"], formats.convert_to_pwm(logged, "throttle")
    )
    assert_only_hover_is_excluded(flight, notes)


def test_hover_modes_are_excluded(tmp_path, logged):
    times_us = [0, *(logged["time"].to_numpy()[[400, 500]] * 1e6 - 1)]
    messages = formats.build_dataflash_messages(logged)
    messages["MODE"] = "QB", "TimeUS,ModeNum", [times_us, [5, 19, 10]]
    assert_only_hover_is_excluded(
        *read_flight(tmp_path, "a.bin", formats.encode_dataflash(messages))
    )
    heartbeats = send_heartbeats(1, ARDUPILOT, np.where(np.roll(IS_HOVERING, -1), 21, 5))
    content = formats.encode_tlog(logged, encode_more=heartbeats)
    assert_only_hover_is_excluded(*read_flight(tmp_path, "a.tlog", content))


@pytest.mark.parametrize("name", ["a.log", "a.tlog"])
def test_ardupilot_tailsitter_hover_view_is_undone_and_hover_excluded(tmp_path, logged, name):
    # The view starts active. The aircraft hovers, nose up, during the view's second phase.
    pitch = logged["pitch"].to_numpy() + np.interp(ROWS, [450, 480, 520, 550], [0, 1.3, 1.3, 0])
    true = logged.with_columns(
        pitch=pitch, q=pl.col("q") + np.gradient(pitch - logged["pitch"].to_numpy(), 0.1)
    )
    in_view = pl.Series((ROWS < 300) | ((ROWS >= 440) & (ROWS < 560)))
    view = rotate_to_hover_axes(true)
    reported = true.with_columns(
        view[n].zip_with(in_view, true[n]) for n in ("roll", "pitch", "yaw")
    )
    content = write_ardupilot(name, reported, {"Q_ENABLE": 1, "Q_FRAME_CLASS": 10})
    flight, notes = read_flight(tmp_path, name, content)
    np.testing.assert_allclose(np.sin(flight.values["pitch"]), np.sin(pitch), atol=1e-5)
    assert not flight.airborne[480:520].any() and flight.airborne[250:450].all()
    assert "of hover" in notes


def test_vtol_that_only_hovers_is_refused(tmp_path, logged):
    content = write_ardupilot("a.bin", logged, LIFT_MOTORS, [1500 + ROWS % 50] * 4)
    with pytest.raises(UserError, match="no wing-borne flight"):
        read_flight(tmp_path, "a.bin", content)


def test_other_vehicles_exit_2_with_their_kind(run, tmp_path, logged):
    short = logged[90:200]
    messages = formats.build_dataflash_messages(short)
    motors = {f"SERVO{n}_FUNCTION": 32 + n for n in range(1, 5)}
    banner = b"FMT, 9, 75, MSG, QZ, TimeUS,Message\nMSG, 1, ArduRover V4.5.7 (2a3dc4b7)\n"
    status = {"vehicle_status": ("float vehicle_type;", np.ones((len(short), 1)))}
    for name, content, kind in [
        (
            "a.bin",
            formats.encode_dataflash(formats.add_parameters(messages, **motors)),
            "multirotor",
        ),
        ("b.bin", write_ardupilot("a.bin", short, {"H_COL_MAX": 1750}), "helicopter"),
        ("a.log", banner + formats.encode_dataflash_text(messages), "rover"),
        (
            "a.tlog",
            formats.encode_tlog(short, 1, encode_more=send_heartbeats(13, ARDUPILOT)),
            "multirotor",
        ),
        ("b.tlog", formats.encode_tlog(short, encode_more=send_heartbeats(11, PX4)), "boat"),
        ("a.ulg", formats.encode_ulog(short, {"MAV_TYPE": 2}), "multirotor"),
        ("b.ulg", formats.encode_ulog(short, {"CA_AIRFRAME": 10}), "helicopter"),
        ("c.ulg", formats.encode_ulog(short, more_topics=status), "multirotor"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert f"{name} is the log of a {kind}" in run("flight", "train", name, code=2)


def test_aeroplanes_with_multirotor_defaults_are_accepted(tmp_path, logged):
    content = formats.encode_ulog(logged, {"MAV_TYPE": 1, "CA_AIRFRAME": 0})
    assert read_flight(tmp_path, "a.ulg", content)[0].airborne[250:].all()
    parameters = TLOG_SURFACES | {"Q_ENABLE": 1.0}
    content = formats.encode_tlog(logged, 2, parameters, encode_more=send_heartbeats(2, ARDUPILOT))
    assert read_flight(tmp_path, "a.tlog", content)[0].airborne[250:].all()


def test_real_quadplane_hover_is_found_with_and_without_parameters(real_data):
    path = real_data / "flight/logs/plane_3.6.tlog"
    [source] = read_sources(path, parse_column_options({})).sources
    flight = synchronise(source, 0.52)
    # Its lift motors run from 582 s to 614 s.
    assert 614 < flight.time_s[flight.airborne].min() < 617 and flight.airborne.sum() > 80
    messages = mavlink.decode(path.read_bytes())
    del messages["PARAM_VALUE"]
    [inferred], [configured] = mavlink.convert_to_log(messages).hover, source.log.hover
    assert abs(inferred.values.sum() - configured.values.sum()) <= 2
