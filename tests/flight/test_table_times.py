import numpy as np
import polars as pl
import pytest

from skyvigil.flight.data.tables.timing import parse_times


@pytest.mark.parametrize("rate_hz", [24, 48, 96])
def test_seconds_of_day_are_not_read_as_spreadsheet_serials(rate_hz):
    time_s = 43_200 + np.arange(200) / rate_hz
    times, _ = parse_times(pl.Series("time", time_s).cast(pl.String), None)
    np.testing.assert_allclose(times, time_s, rtol=0, atol=1e-9)


def test_spreadsheet_serials_at_a_flight_rate_are_dates():
    times, is_seconds = parse_times(pl.Series("time", 46_000 + np.arange(200) / 864_000), None)
    assert is_seconds
    np.testing.assert_allclose(np.diff(times), 0.1, atol=1e-5)
