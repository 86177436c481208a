"""Tables in other programs' names, units and axes. scipy's rotations write them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from skyvigil import flight
from skyvigil.flight.data.logs.table import Columns
from skyvigil.flight.data.reading import read_sources, synchronise
from skyvigil.flight.predictor import parse_column_options
from skyvigil.io.errors import UserError

G_M_S2, KNOT_M_S = 9.80665, 0.514444
ANGLES, RATES, FORCE, VELOCITY = (
    ["roll", "pitch", "yaw"],
    ["p", "q", "r"],
    ["ax", "ay", "az"],
    ["u", "v", "w"],
)
CONTROLS = ["aileron", "elevator", "rudder", "throttle"]
FLIP = np.diag([1.0, -1.0, -1.0])
# From north, east, down to the frame's world axes, and from forward, right, down to its body axes.
FRAMES = {
    "ned": (np.eye(3), np.eye(3)),
    "enu": (np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]]), FLIP),
    "nwu": (FLIP, FLIP),
}


@pytest.fixture(scope="module")
def truth(flights):
    return pd.read_csv(flights / "flight_4.csv")[:1200]


def read_flight(directory, table, known=None, missing=None, **options):
    path = directory / "a.csv"
    path.write_text(table if isinstance(table, str) else table.to_csv(index=False))
    read = read_sources(path, parse_column_options(options), known, missing)
    return synchronise(read.sources[0], 0.1), " ".join(read.notes)


def convert_frame(truth, frame):
    """Return the attitude and the `(N, 3)` rates, force, body velocity and world velocity."""
    world, body = FRAMES[frame]
    standard = Rotation.from_euler("ZYX", truth[ANGLES[::-1]].to_numpy(copy=True))
    attitude = Rotation.from_matrix(world @ standard.as_matrix() @ body)
    rates, force, velocity = (truth[names].to_numpy() @ body for names in (RATES, FORCE, VELOCITY))
    return attitude, rates, force, velocity, attitude.apply(velocity)


def create_table(truth, *vectors):
    """Each of `vectors` is a name pattern, its suffixes and the values."""
    table = truth[["time", *CONTROLS]].copy()
    for pattern, suffixes, values in vectors:
        table[[pattern.format(suffix) for suffix in suffixes]] = values
    return table


def create_ros_table(truth):
    attitude, rates, force, _, velocity = convert_frame(truth, "enu")
    # ROS nodes do not keep the scalar part positive.
    quaternion = -attitude.as_quat(canonical=True)
    return create_table(
        truth,
        ("field.pose.pose.orientation.{}", "xyzw", quaternion),
        ("/mavros/imu/data/angular_velocity/{}", "xyz", rates),
        ("/mavros/imu/data/linear_acceleration/{}", "xyz", force),
        ("field.twist.twist.linear.{}", "xyz", velocity),
    )


def create_blackbox_table(truth, firmware, counts_per_g=2048):
    attitude, rates, force, _, velocity = convert_frame(truth, "nwu")
    vectors = [
        ("gyroADC[{}]", "012", np.degrees(rates)),
        ("accSmooth[{}]", "012", np.rint(force / G_M_S2 * counts_per_g)),
        ("servo[{}]", "012", 1500 + 500 * truth[CONTROLS[:3]].to_numpy()),
        ("motor[{}]", "0", 1000 + 1000 * truth[["throttle"]].to_numpy()),
        ("rcCommand[{}]", "0123", 500 * truth[CONTROLS].to_numpy()),
    ]
    if firmware == "inav":
        angles = np.rint(10 * np.degrees(truth[ANGLES].to_numpy()) * [1, -1, 1])
        vectors += [
            ("attitude[{}]", "012", angles),
            ("navVel[{}]", "012", np.rint(100 * velocity * [1, -1, 1])),
            ("AirSpeed{}", [""], np.rint(100 * truth[["airspeed"]].to_numpy())),
        ]
    elif firmware == "betaflight":
        vector_part = np.rint(32767 * attitude.as_quat(canonical=True)[:, :3])
        vectors.append(("imuQuaternion[{}]", "012", vector_part))
    table = create_table(truth, *vectors).drop(columns=["time", *CONTROLS])
    table.insert(0, "time (us)", np.rint(1e6 * truth["time"]))
    return table


def assert_state_equal(flight, truth, names, has_north=True):
    for name in names:
        error = flight.values[name] - truth[name].to_numpy()
        if name in ANGLES:
            error = np.angle(np.exp(1j * (error - (name == "yaw" and not has_north) * error[0])))
        tolerance = 0.01 if name in (*ANGLES, *RATES) else 0.3
        assert np.abs(error).max() < tolerance, name


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    frame=st.sampled_from(list(FRAMES)),
    attitude_form=st.sampled_from(["euler", "degrees", "first", "last", "named", "conjugate"]),
    rate_scale=st.sampled_from([1.0, np.pi / 180]),
    force_scale=st.sampled_from([None, 1.0, G_M_S2, 0.3048, G_M_S2 / 1000]),
    velocity_form=st.sampled_from([None, "body", "world"]),
    speed_scale=st.sampled_from([1.0, 0.01, KNOT_M_S]),
)
def test_motion_settles_unstated_units_and_axes(
    tmp_path_factory,
    truth,
    frame,
    attitude_form,
    rate_scale,
    force_scale,
    velocity_form,
    speed_scale,
):
    attitude, rates, force, body_velocity, world_velocity = convert_frame(truth, frame)
    vectors = [
        {
            "euler": ("{}", ANGLES, attitude.as_euler("ZYX")[:, ::-1]),
            "degrees": ("{}", ANGLES, attitude.as_euler("ZYX", degrees=True)[:, ::-1]),
            "first": ("q{}", "0123", attitude.as_quat(scalar_first=True)),
            "last": ("quat_{}", "1234", attitude.as_quat()),
            "named": ("q_{}", "xyzw", attitude.as_quat()),
            "conjugate": ("q{}", "wxyz", attitude.inv().as_quat(scalar_first=True)),
        }[attitude_form],
        ("omega_{}", "xyz", rates / rate_scale),
    ]
    names = ANGLES + RATES
    if force_scale:
        vectors.append(("Acceleration{}", "XYZ", force / force_scale))
        names = names + FORCE
    if velocity_form:
        velocity = body_velocity if velocity_form == "body" else world_velocity
        vectors.append(("vel_{}", "xyz", velocity / speed_scale))
        names = names + VELOCITY
    result, _ = read_flight(tmp_path_factory.mktemp("table"), create_table(truth, *vectors))
    # Nothing in a table tells east-north-up from north-west-up.
    assert_state_equal(result, truth, names, has_north=frame == "ned")


def test_ros_names_are_read_as_enu_and_flu(tmp_path, truth):
    table = create_ros_table(truth)
    stamp_ns = 1_700_000_000 * 10**9 + np.rint(1e9 * table.pop("time")).astype(int)
    table["header.stamp.secs"], table["header.stamp.nsecs"] = np.divmod(stamp_ns, 10**9)
    table[["setpoint.roll", "field.wind.twist.linear.x", "mag_x"]] = 1.0
    result, notes = read_flight(tmp_path, table)
    assert_state_equal(result, truth, ANGLES + RATES + FORCE + VELOCITY)
    np.testing.assert_allclose(result.time_s - 1.7e9, truth["time"], atol=1e-5)
    assert "ENU" in notes


def test_named_world_axes_give_north_to_a_z_up_quaternion(tmp_path, truth):
    table = create_table(
        truth,
        ("q{}", "wxyz", convert_frame(truth, "nwu")[0].as_quat(scalar_first=True)),
        ("vel_{}", ["north", "east", "up"], convert_frame(truth, "ned")[4] * [1, 1, -1]),
    )
    assert_state_equal(read_flight(tmp_path, table)[0], truth, ANGLES + VELOCITY)


@pytest.mark.parametrize(
    ("firmware", "counts_per_g", "names"),
    [
        ("inav", 4096, [*ANGLES, *VELOCITY, "airspeed"]),
        ("betaflight", 2048, ANGLES),
        ("without attitude", 512, []),
    ],
)
def test_blackbox_logs_are_converted(tmp_path, truth, firmware, counts_per_g, names):
    result, notes = read_flight(tmp_path, create_blackbox_table(truth, firmware, counts_per_g))
    assert_state_equal(result, truth, RATES + FORCE + names)
    assert result.controls == ["servo[0]", "servo[1]", "servo[2]", "motor[0]"]
    assert ("no attitude" in notes) == (not names)


def test_blackbox_without_servos_uses_sticks_unless_it_is_a_multirotor(tmp_path, truth):
    table = create_blackbox_table(truth, "inav")
    result, notes = read_flight(tmp_path, table.drop(columns=table.filter(like="servo")))
    assert "rcCommand[0]" in result.controls and "no control surface" in notes
    motors = {f"servo[{index}]": f"motor[{index + 1}]" for index in range(3)}
    with pytest.raises(UserError, match="multirotor"):
        read_flight(tmp_path, table.rename(columns=motors))


@pytest.mark.parametrize("position", ["above", "below"])
def test_row_of_units_is_applied(tmp_path, truth, position):
    columns = {
        "Time": ("ms", 1e3 * truth["time"]),
        "Bank": ("deg", np.degrees(truth["roll"])),
        "Pitch": ("deg", np.degrees(truth["pitch"])),
        "HDG": ("deg", np.degrees(truth["yaw"])),
        "IAS": ("mph", truth["airspeed"] / 0.44704),
        "VSpd": ("fpm", truth["climb"] / 0.00508),
        "q": ("psf", 0.0128 * truth["airspeed"] ** 2),
        "Elevator": ("%", 100 * truth["elevator"]),
    }
    rows = [",".join(columns), ",".join(unit for unit, _ in columns.values())]
    body = pd.DataFrame({name: values for name, (_, values) in columns.items()})
    text = "\n".join(rows[:: 1 if position == "below" else -1]) + "\n"
    text += body.to_csv(index=False, header=False)
    result, _ = read_flight(tmp_path, text)
    assert_state_equal(result, truth, [*ANGLES, "airspeed", "climb"])
    assert "q" not in result.values
    # A checkpoint of format 1 was trained on these numbers without their row of units.
    names = result.columns.names
    scales = result.columns.scales | {"airspeed": 1.0}
    legacy, _ = read_flight(tmp_path, text, Columns(names, scales, ["Elevator"]))
    np.testing.assert_allclose(legacy.values["airspeed"], body["IAS"])


def test_unstated_knots_feet_per_minute_and_mixed_angle_units(tmp_path, truth):
    table = truth[["time", "roll", "pitch", *CONTROLS]].assign(
        heading=np.degrees(truth["yaw"]),
        airspeed=truth["airspeed"] / KNOT_M_S,
        climb=truth["climb"] / 0.00508,
    )
    result, notes = read_flight(tmp_path, table)
    assert_state_equal(result, truth, [*ANGLES, "airspeed", "climb"])
    assert "airspeed in kt" in notes


@pytest.mark.parametrize("start", range(0, 1200, 200))
def test_short_standard_tables_are_left_unchanged(tmp_path, truth, start):
    for names in (list(truth), ["time", *ANGLES, "airspeed", "climb", *CONTROLS]):
        result, notes = read_flight(tmp_path, truth[names][start : start + 120])
        assert set(result.columns.scales.values()) == {1} and not notes


def test_table_without_flight_does_not_set_the_axes_of_later_ones(tmp_path, truth):
    attitude, _, _, _, velocity = convert_frame(truth, "enu")
    quaternion = attitude.as_quat()
    for name, vectors in {"a": (quaternion[0], [0.0] * 3), "b": (quaternion, velocity)}.items():
        table = create_table(truth, ("q{}", "0123", vectors[0]), ("v{}", "xyz", vectors[1]))
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    source = read_sources(tmp_path, parse_column_options({})).sources[1]
    assert_state_equal(synchronise(source, 0.1), truth, ANGLES + VELOCITY)


def test_blackbox_explorer_export_has_settings_above_and_unitless_microseconds(tmp_path, truth):
    table = create_blackbox_table(truth, "betaflight").rename(columns={"time (us)": "time"})
    table = table.loc[table.index.repeat(2)].reset_index(drop=True)[:600]
    table["time"], table["loopIteration"] = 1000 * table.index, table.index
    settings_rows = "".join(f'"setting_{index}","{index},1"\n' for index in range(150))
    (tmp_path / "a.csv").write_text(settings_rows + table.to_csv(index=False))
    source = read_sources(tmp_path / "a.csv", parse_column_options({})).sources[0]
    assert source.columns.scales["time"] == 1e-6 and source.columns.has_quaternion


def test_fill_values_are_missing_named_and_overridable(tmp_path, truth):
    table = truth.copy()
    table.loc[100:130, "airspeed"], table.loc[300:320, "elevator"] = -999, 65535
    table.loc[500:520, "roll"], table.loc[700:720, "az"] = -9999, -1.0
    table.loc[900:919, "time"] = -999
    result, notes = read_flight(tmp_path, table)
    assert result.time_s.min() == 0 and "valid time were left out: 20" in notes
    assert all(text in notes for text in ("-999 in airspeed (31", "65535 in elevator", "-9999"))
    assert np.nanmin(result.values["airspeed"]) > 0 and np.nanmax(result.values["elevator"]) <= 1
    assert np.abs(result.values["roll"]).max() < 2
    result, notes = read_flight(tmp_path, table, missing=[-1.0, -9999.0])
    assert "-1 in az" in notes and np.nanmax(result.values["elevator"]) == 65535
    assert "-1 in az" in read_flight(tmp_path, table, result.columns)[1]


@pytest.mark.parametrize("form", ["ros", "inav", "betaflight"])
def test_predictions_have_the_names_units_and_axes_of_the_input(tmp_path, truth, form):
    table = create_ros_table(truth) if form == "ros" else create_blackbox_table(truth, form)
    table.to_csv(tmp_path / "a.csv", index=False)
    flight.train(tmp_path / "a.csv", model="arx", members=2).save(tmp_path / "model.ckpt")
    predicted = pd.DataFrame(flight.predict(tmp_path / "a.csv", tmp_path).to_dict(as_series=False))
    expected = table[8:].reset_index(drop=True)
    np.testing.assert_allclose(predicted["time"][:-2], expected.iloc[:, 0], rtol=1e-6)
    for name in table.columns[1:]:
        if not name.startswith((*CONTROLS, "servo", "motor", "rcCommand")):
            error = (predicted[name][:-2] - expected[name]).abs()
            assert error.quantile(0.9) < 0.7 * expected[name].std(), name
            if f"{name}_low" in predicted:
                interval = (predicted[f"{name}_{end}"][:-2] for end in ("low", "high"))
                assert expected[name].between(*interval).mean() > 0.75, name


def test_model_reads_another_form_of_its_variables(tmp_path, model, truth):
    others = ["airspeed", "gps_speed", "climb", "alpha", "beta"]
    pd.concat([create_ros_table(truth), truth[others]], axis=1).to_csv(tmp_path / "a.csv")
    assert_state_equal(model.read(tmp_path / "a.csv")[0][0], truth, model.layout.state)


def test_column_names_that_are_patterns_or_reserved(run, truth):
    names = {"aileron": "^g$", "alpha": "^.*$", "elevator": "flight", "rudder": "pitch"}
    truth.rename(columns={"pitch": "theta"}).rename(columns=names).to_csv("a.csv", index=False)
    options = 'controls=["^g$",flight,pitch]', 'state=[roll,theta,"^.*$"]', "model=arx"
    run("flight", "train", "a.csv", *options, "out=m")
    run("flight", "predict", "a.csv", "checkpoint=m", "out=o")
    predicted = pd.read_csv("o/predictions.csv")
    assert list(predicted)[:4] == ["time", "roll", "theta", "^.*$"]
    assert (predicted["theta"][:-2] - truth["pitch"][8:].to_numpy()).abs().median() < 0.005


@pytest.mark.parametrize(
    "name", ["logs/inav_blackbox.csv.gz", "forms/quaternions.csv.gz", "forms/alfa.csv.gz"]
)
def test_real_tables_train_without_column_options(real_data, name):
    model = flight.train(real_data / "flight" / name, model="arx")
    medians = dict(zip(model.layout.state, np.array(model.card["envelope"])[:, 2], strict=False))
    assert model.fallback is None and -12 < medians["az"] < -8
    assert 10 < medians.get("u", medians.get("airspeed")) < 20


def test_real_g1000_lacks_controls_and_has_knots(run, real_data):
    path = real_data / "flight/forms/g1000.csv.gz"
    assert "no controls" in run("flight", "train", path, code=2)
    source = read_sources(path, parse_column_options({"controls": ["E1 RPM"]})).sources[0]
    values = synchronise(source, 1.0).values
    # A Cessna 172 stays under 163 kt and climbs at under 10 m/s.
    assert 50 < np.nanmax(values["airspeed"]) < 84 and 2 < np.nanmax(values["climb"]) < 10


def assert_columns_close(values, truth, names):
    for name in names:
        np.testing.assert_allclose(values[name], truth[name], atol=0.01, err_msg=name)


def test_x_plane_data_file_is_read_with_its_vertical_y_axis(tmp_path, truth):
    north, east, down = convert_frame(truth, "ned")[4].T
    columns = {
        "_totl,_time": truth["time"],
        "Vtrue,_ktas": truth["airspeed"] / KNOT_M_S,
        "Vtrue,_ktgs": truth["gps_speed"] / KNOT_M_S,
        "ailrn,_surf": truth["aileron"],
        "_elev,_surf": truth["elevator"],
        "thro1,_part": truth["throttle"],
        "____Q,rad/s": truth["q"],
        "pitch,__deg": np.degrees(truth["pitch"]),
        "_roll,__deg": np.degrees(truth["roll"]),
        "hding,_true": np.degrees(truth["yaw"]),
        "___vX,__m/s": east,
        "___vY,__m/s": -down,
        "___vZ,__m/s": -north,
    }
    result, _ = read_flight(tmp_path, pd.DataFrame(columns).to_csv(index=False, sep="|"))
    assert len(result.controls) == 3
    assert_columns_close(result.values, truth, [*ANGLES, *VELOCITY, "q", "airspeed", "gps_speed"])


def test_bank_that_is_positive_to_the_left_does_not_mirror_the_flight(tmp_path, truth):
    angles_deg = np.degrees(truth[ANGLES]) * [-1, -1, 1]
    table = create_table(truth, ("PLANE {} DEGREES", ["BANK", "PITCH", "HEADING"], angles_deg))
    table["VERTICAL SPEED"] = truth["climb"] * 60 / 0.3048
    assert_columns_close(read_flight(tmp_path, table)[0].values, truth, [*ANGLES, "climb"])


def test_earth_centred_velocity_is_not_converted_to_body_axes(tmp_path, truth):
    to_earth = Rotation.from_euler("ZY", [11, -138], degrees=True)
    velocity = to_earth.apply(convert_frame(truth, "ned")[4])
    table = create_table(truth, ("{}", ANGLES, truth[ANGLES]), ("v{}", "xyz", velocity))
    result, notes = read_flight(tmp_path, table)
    assert list(result.values) == ANGLES + CONTROLS and "vx, vy, vz are left out" in notes
    result, _ = read_flight(tmp_path, table, state=[*ANGLES, "vx", "vy", "vz"])
    assert_columns_close(result.values, table, [*ANGLES, "vx", "vy", "vz"])


def test_knots_are_inferred_from_the_gyros_without_a_heading(tmp_path, truth):
    table = truth[["time", "roll", "pitch", *RATES, *CONTROLS]].assign(
        IAS=truth["airspeed"] / KNOT_M_S
    )
    assert_columns_close(read_flight(tmp_path, table)[0].values, truth, ["airspeed"])


def test_world_acceleration_and_percentages_are_not_state(tmp_path, truth):
    acceleration = np.gradient(convert_frame(truth, "ned")[4], 0.1, axis=0)
    table = create_table(
        truth,
        ("{}", ANGLES, truth[ANGLES]),
        ("{}", FORCE, acceleration),
        ("accelerometer_m_s2[{}]", "012", truth[FORCE]),
    )
    table["Angle of Attack (%)"] = 300 * truth["alpha"]
    values = read_flight(tmp_path, table)[0].values
    assert_columns_close(values, truth, FORCE)
    assert "alpha" not in values


@pytest.mark.parametrize("holds_values", [False, True])
def test_units_are_inferred_when_each_row_holds_one_message(tmp_path, truth, holds_values):
    messages = [
        ("SERVO_OUTPUT_RAW.servo{}_raw", "1234", truth[CONTROLS]),
        ("RAW_IMU.{}acc", "xyz", 1000 * truth[FORCE] / G_M_S2),
        ("GLOBAL_POSITION_INT.v{}", "xyz", 100 * convert_frame(truth, "ned")[4]),
        ("ATTITUDE.{}", ANGLES, truth[ANGLES]),
    ]
    parts = [
        create_table(truth, message).drop(columns=CONTROLS).assign(time=truth["time"] + 0.002 * n)
        for n, message in enumerate(messages)
    ]
    table = pd.concat(parts).sort_values("time")
    values = read_flight(tmp_path, table.ffill() if holds_values else table)[0].values
    for name in ("u", "az"):
        assert np.nanmean(values[name]) == pytest.approx(truth[name].mean(), rel=0.01)


def test_flow_angles_in_degrees_are_recognised_after_a_long_standstill(tmp_path, truth):
    table = pd.concat([0 * truth] * 10 + [truth], ignore_index=True)
    table = table.assign(time=table.index / 10, alpha=np.degrees(table["alpha"]))
    values = read_flight(tmp_path, table.drop(columns="beta"))[0].values
    np.testing.assert_allclose(values["alpha"][-len(truth) :], truth["alpha"], atol=1e-4)
