import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skyvigil.io.errors import UserError
from skyvigil.io.tables.fill_values import find_fill_values, parse_missing_option

FILL_VALUES = [-999, -9999, -32768, 65535, 9.97e36, -1e31, -999.25, 99999.9, 4294967295, -127]


def make_channel(*inserted, mean=20.0, std=1.0):
    readings = np.random.default_rng(0).normal(mean, std, 300)
    return np.concatenate([readings[:100], inserted, [np.nan, np.inf], readings[100:]])


@pytest.mark.parametrize("count", [1, 5, 1000])
@pytest.mark.parametrize("fill_value", [*FILL_VALUES, float(np.float32(-999.9))])
def test_sentinel_is_found_at_any_frequency(fill_value, count):
    assert find_fill_values(make_channel(*[fill_value] * count)) == [fill_value]


def test_several_fill_values_are_found_in_one_channel():
    channel = make_channel(-999, -9999, 9.97e36, *[123456] * 3)
    assert find_fill_values(channel) == [-9999, -999, 123456, 9.97e36]


@pytest.mark.parametrize(
    ("channel", "expected"),
    [
        ([-999] * 4, [-999]),
        ([3.3, 3.3, 65535], [65535]),
        ([0, 1, 1, -32768], [-32768]),
        ([*range(1000, 9000, 10), -999], [-999]),
        (make_channel(9999, 9999, mean=9050, std=20), [9999]),
        (make_channel(*[-5555] * 3), [-5555]),
        ([], []),
        ([np.nan], []),
    ],
)
def test_fill_value_is_found_in_short_discrete_and_large_valued_channels(channel, expected):
    assert find_fill_values(np.array(channel, float)) == expected


@pytest.mark.parametrize(
    "channel",
    [
        [0] * 300 + [1] * 3,
        [0, 1, 2] * 100 + [999] * 3,
        [0] * 300 + [3000] * 5,
        [1013, 1013, 999],
        [*range(0, 65535, 50), 65535, 65535],
        np.random.default_rng(0).normal(0, 15000, 300).round().clip(-32768, 32767),
        make_channel(0, 0, 0, mean=28, std=0.01),
        make_channel(100, 100, 100),
        make_channel(4095, 4095, 4095),
        make_channel(5000.3),
        make_channel(-99, mean=-90, std=3),
        make_channel(mean=2e30, std=1e28),
    ],
)
def test_states_zeros_spikes_and_saturation_are_not_fill_values(channel):
    assert find_fill_values(np.array(channel, float)) == []


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats() | st.sampled_from(FILL_VALUES), max_size=40))
def test_result_is_a_subset_of_the_input_and_independent_of_row_order(values):
    channel = np.array(values, float)
    fill_values = find_fill_values(channel)
    assert set(fill_values) <= set(channel)
    assert find_fill_values(channel[::-1]) == fill_values


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, None),
        ("null", None),
        ("[]", []),
        ([], []),
        (0, [0]),
        ("-999", [-999]),
        ("[65535, \N{MINUS SIGN}1]", [-1, 65535]),
        ((9.97e36, np.int16(-1)), [-1, 9.97e36]),
    ],
)
def test_missing_option_is_parsed(value, expected):
    assert parse_missing_option(value) == expected


@pytest.mark.parametrize("value", ["abc", "[1,nan]", True, [[1]], object()])
def test_invalid_missing_option_is_rejected(value):
    with pytest.raises(UserError, match="missing="):
        parse_missing_option(value)
