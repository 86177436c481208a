import numpy as np
import pandas as pd
import pytest

from skyvigil.flight.data.reading import read_sources, synchronise
from skyvigil.flight.predictor import parse_column_options
from skyvigil.io.errors import UserError

ANGLES, RATES = ["roll", "pitch", "yaw"], ["p", "q", "r"]


@pytest.fixture
def sinusoid_table():
    """30 s of low-amplitude motion in SI units, crossing an hour boundary."""
    time = np.arange(35_900, 36_200) / 10
    wave, slope = 0.1 * np.sin(time), 0.1 * np.cos(time)
    return pd.DataFrame(
        {"time": time, "roll": wave, "pitch": wave, "yaw": 1 + wave}
        | dict.fromkeys(RATES, slope)
        | {"airspeed": 20 + wave, "aileron": slope}
    )


@pytest.fixture
def read_flight(tmp_path):
    def write_and_read(table, training_columns=None, **options):
        table.to_csv(tmp_path / "a.csv", index=False)
        source = read_sources(
            tmp_path / "a.csv", parse_column_options(options), training_columns
        ).sources[0]
        return synchronise(source, 0.1)

    return write_and_read


def convert_to_degrees(table, names):
    return table.assign(**{name: np.degrees(table[name]) for name in names})


def assert_flight_matches(flight, table):
    np.testing.assert_allclose(np.diff(flight.time_s), np.diff(table["time"]), atol=1e-4)
    assert sorted(flight.values) == sorted(table.columns[1:])
    for name, values in flight.values.items():
        np.testing.assert_allclose(values, table[name], atol=1e-4)


@pytest.mark.parametrize("names", [ANGLES, RATES, ANGLES + RATES])
def test_degrees_are_inferred_from_motion(read_flight, sinusoid_table, names):
    assert_flight_matches(read_flight(convert_to_degrees(sinusoid_table, names)), sinusoid_table)


def test_outlier_angle_does_not_change_inferred_unit(read_flight, sinusoid_table):
    sinusoid_table.loc[200, "pitch"] = -4321.5
    np.testing.assert_allclose(read_flight(sinusoid_table).values["roll"], sinusoid_table["roll"])


def test_header_units_are_applied(read_flight, sinusoid_table):
    names = {"time": "Time [min]", "p": "p (rad/sec)", "airspeed": "IAS (knots)"}
    converted = sinusoid_table.assign(
        time=sinusoid_table["time"] / 60, airspeed=sinusoid_table["airspeed"] / 0.514444
    )
    assert_flight_matches(read_flight(converted.rename(columns=names)), sinusoid_table)
    level = sinusoid_table.assign(**{name: sinusoid_table[name] / 100 for name in ANGLES + RATES})
    names = {name: f"angle {n} (deg)" for n, name in enumerate(ANGLES)}
    converted = convert_to_degrees(level, ANGLES).rename(columns=names)
    assert_flight_matches(read_flight(converted, attitude=list(names.values())), level)


@pytest.mark.parametrize(
    "clock",
    [
        lambda s: 1e6 * s,
        lambda s: 46_000 + s / 86_400,
        lambda s: pd.Timestamp("2026-03-09") + pd.to_timedelta(s, "s"),
        lambda s: [f"{t // 60 % 60:02.0f}:{t % 60:04.1f}" for t in s],
    ],
)
def test_time_unit_is_inferred_per_file(read_flight, sinusoid_table, clock):
    training_columns = read_flight(sinusoid_table.assign(time=1e3 * sinusoid_table["time"])).columns
    assert_flight_matches(
        read_flight(sinusoid_table.assign(time=clock(sinusoid_table["time"])), training_columns),
        sinusoid_table,
    )


def test_ambiguous_time_columns_are_rejected(read_flight, sinusoid_table):
    with pytest.raises(UserError, match="share each second"):
        read_flight(sinusoid_table.assign(time=sinusoid_table["time"] // 1))
    with pytest.raises(UserError, match="rises by 1 a row"):
        read_flight(sinusoid_table.assign(time=sinusoid_table.index))


def test_other_units_than_in_training_must_be_stated(read_flight, sinusoid_table):
    degrees = convert_to_degrees(sinusoid_table, ANGLES + RATES)
    with pytest.raises(UserError, match="seem to be in degrees"):
        read_flight(degrees, read_flight(sinusoid_table).columns)
    with pytest.raises(UserError, match="seem to be in radians"):
        read_flight(sinusoid_table, read_flight(degrees).columns)
    names = {name: f"{name} (deg{'/s' * (name in RATES)})" for name in ANGLES + RATES}
    assert_flight_matches(
        read_flight(degrees.rename(columns=names), read_flight(sinusoid_table).columns),
        sinusoid_table,
    )


def test_unrelated_columns_with_similar_names_are_ignored(read_flight, sinusoid_table):
    unrelated_columns = pd.DataFrame(
        {"T": 20 + sinusoid_table["p"], "P": 101_325, "V": 12.0, "flap_mode": "AUTO"}
    )
    assert_flight_matches(
        read_flight(pd.concat([unrelated_columns, sinusoid_table], axis=1)), sinusoid_table
    )


def test_absent_sensors_logged_as_zero_or_nan_are_accepted(read_flight, sinusoid_table):
    flight = read_flight(sinusoid_table.assign(airspeed=0.0, yaw=np.nan))
    assert flight.airborne.all() and not flight.values["yaw"].any()


def test_truncation_preserves_tick_times_under_jitter(read_flight, sinusoid_table):
    sinusoid_table["time"] += np.random.default_rng(0).uniform(-0.03, 0.03, len(sinusoid_table))
    full_times_s, truncated_times_s = (
        read_flight(sinusoid_table).time_s,
        read_flight(sinusoid_table[:200]).time_s,
    )
    np.testing.assert_array_equal(
        truncated_times_s[:-1], full_times_s[: len(truncated_times_s) - 1]
    )
