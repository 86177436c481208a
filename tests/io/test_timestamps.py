from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from astropy.time import Time
from hypothesis import given
from hypothesis import strategies as st

from skyvigil.io.errors import UserError
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.io.timestamps import TimestampError, parse_timestamp

DATE_TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S.%f",
    "%Y-%m-%d %H:%M:%S.%fZ",
    "%Y-%m-%dt%H:%M:%S,%f UTC",
    "%Y/%m/%d %H:%M:%S.%f",
    "%Y:%m:%d %H:%M:%S.%f",
    "%Y%m%dT%H%M%S.%f",
    "%Y-%m-%d_%H-%M-%S.%f",
    "%Y-%jT%H:%M:%S.%f",
    "%Y:%j:%H:%M:%S.%f",
    "%Y/%j %H:%M:%S.%f",
    "%d.%m.%Y %H:%M:%S.%f",
    "%d %B %Y %H:%M:%S.%f",
    "%d-%b-%Y %I:%M:%S.%f %p",
    "%Y-%b-%d %H:%M:%S.%f",
    "%b %d, %Y %I:%M:%S.%f%p",
    "%a %b %d %H:%M:%S.%f %Y",
    "%d/%b/%Y:%H:%M:%S.%f +0000",
]
INSTANTS = st.datetimes(datetime(1958, 1, 1), datetime(2099, 1, 1), timezones=st.just(UTC))
INSTANT_LISTS = st.lists(INSTANTS, min_size=1, max_size=4).map(sorted)


def parse_cells(cells, name="t", **options):
    times = parse_time_column(pl.Series(name, cells), None, **options)
    return times.values.to_list(), times.kind


def assert_dates_equal(cells, instants, tolerance_s=1e-5, **options):
    expected = [instant.timestamp() for instant in instants]
    assert parse_cells(cells, **options) == (pytest.approx(expected, abs=tolerance_s), "date")


@given(INSTANT_LISTS, st.sampled_from(DATE_TIME_FORMATS))
def test_an_instant_reads_back_from_every_spelling(instants, pattern):
    cells = [instant.strftime(pattern) for instant in instants]
    assert_dates_equal(cells, instants)
    assert sum(parse_timestamp(cells[0])) == pytest.approx(instants[0].timestamp(), abs=1e-5)


@given(
    st.lists(st.datetimes(datetime(2000, 1, 1), datetime(2036, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["America/New_York", "America/Denver", "Europe/Berlin", "Australia/Adelaide"]),
    st.sampled_from(["%Y-%m-%d %H:%M:%S.%f %Z", "%Y-%m-%dT%H:%M:%S.%f%z"]),
)
def test_zone_names_and_offsets_agree_with_zoneinfo(naive_times, zone, pattern):
    instants = [time.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)) for time in naive_times]
    assert_dates_equal([instant.strftime(pattern) for instant in instants], instants)


@given(
    INSTANT_LISTS,
    st.sampled_from(["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"]),
    st.booleans(),
)
def test_compact_dates_read_back_as_text_and_as_integers(instants, pattern, is_integer):
    cells = [instant.strftime(pattern) for instant in instants]
    expected = [datetime.strptime(cell, pattern).replace(tzinfo=UTC) for cell in cells]
    assert_dates_equal([int(cell) for cell in cells] if is_integer else cells, expected)


@given(
    st.lists(st.integers(0, 900 * 86400), min_size=1, max_size=5).map(sorted),
    st.sampled_from(
        ["{d:03}:{h:02}", "{d:03}/{h:02}", "{d} days {h:02}", "T+{hours:02}", "{hours}"]
    ),
)
def test_elapsed_clocks_read_back(elapsed_s, prefix):
    cells = [
        prefix.format(d=value // 86400, h=value // 3600 % 24, hours=value // 3600)
        + f":{value // 60 % 60:02}:{value % 60:02}"
        for value in elapsed_s
    ]
    assert parse_cells(cells) == (elapsed_s, "elapsed")


@pytest.mark.parametrize("step_s", [0.1, 7, 60, 900, 3600])
def test_spreadsheet_serials_are_recognised_by_their_step(step_s):
    instants = [datetime(2026, 3, 9, tzinfo=UTC) + timedelta(seconds=step_s * n) for n in range(9)]
    spreadsheet_epoch = datetime(1899, 12, 30, tzinfo=UTC)
    serials = [(instant - spreadsheet_epoch) / timedelta(days=1) for instant in instants]
    assert_dates_equal(serials, instants)


@pytest.mark.parametrize(
    "step", [1 / 25600, 2e-4, 0.001, 0.01, 0.02, 1 / 12, 0.1, 0.125, 0.25, 1, 10]
)
def test_seconds_of_day_are_not_taken_for_serials(step):
    values = [40_000.0 + step * n for n in range(9)]
    assert parse_cells(values) == (values, "number")


@pytest.mark.parametrize("time_format", ["mjd", "jd", "unix"])
def test_expected_dates_agree_with_astropy(time_format):
    instants = [datetime(2026, 3, 9, tzinfo=UTC) + timedelta(hours=12 * n) for n in range(3)]
    values = Time(instants).to_value(time_format).tolist()
    assert_dates_equal(values, instants, 1e-3, expect_dates=True)


@pytest.mark.parametrize(
    ("cells", "expected_steps_s"),
    [
        (["23:59:58", "23:59:59", "00:00:01"], [1, 2]),
        (["00:00:01", "00:00:00", "23:59:58", "23:59:57"], [-1, -2, -1]),
        (["59:59.5", "00:00", "00:00.5"], [0.5, 0.5]),
        (["365/22:00:00", "365/23:00:00", "001/00:00:00"], [3600, 3600]),
        (["99:59:00", "100:00:00"], [60]),
        (["23:00 EST", "23:30 EST", "00:30 EST"], [1800, 3600]),
        (["22:00", "22:01", "22:02", "02:00"], [60, 60, 14280]),
        (["23:59:56", "23:59:58", "00:00:01", "23:59:59", "00:00:02"], [2, 3, -2, 3]),
        (["-00:00:10", "-00:00:04", "00:00:01"], [6, 5]),
        (["10/13/2026 11:59 PM", "10/14/2026 12:01 AM"], [120]),
        (["20260309T040506+05:30", "20260309T040506+05:00"], [1800]),
        (["2026-11-01 01:59 CDT", "2026-11-01 01:00 CST"], [60]),
    ],
)
def test_clocks_continue_across_their_boundaries(cells, expected_steps_s):
    assert pl.Series(parse_cells(cells)[0]).diff().to_list()[1:] == expected_steps_s


@pytest.mark.parametrize("step_min", [1, 30])
@pytest.mark.parametrize("order", [1, -1])
def test_the_repeated_autumn_hour_needs_a_zone(step_min, order):
    start = datetime(2026, 11, 1, 3, tzinfo=UTC)
    instants = [start + timedelta(minutes=step_min * n) for n in range(300 // step_min)][::order]
    local_times = [instant.astimezone(ZoneInfo("America/New_York")) for instant in instants]
    with pytest.raises(UserError, match="clock change"):
        parse_cells([f"{time:%Y-%m-%d %H:%M:%S}" for time in local_times])
    assert_dates_equal([f"{time:%Y-%m-%d %H:%M %Z}" for time in local_times], instants)
    assert_dates_equal([f"{instant:%Y-%m-%d %H:%M}" for instant in instants], instants)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["03/04/2026", "03/05/2026"], "day and month cannot be told apart"),
        (["13/04/2026", "04/14/2026"], "day and month cannot be told apart"),
        (["26-03-13", "26-03-14"], "day and year cannot be told apart"),
        (["2026-03-09 04:05 IST"], "row 1.*ambiguous time zone 'IST'"),
        (["2026-03-09 04:05", "04:06"], "row 2.*has no date"),
        (["2026-02-28 04:05", "2026-02-30 04:05"], "row 2.*not a valid time"),
        (["2026-366T04:05"], "not a valid time"),
        ([20260130, 20260131, 99999999, 20260202], "row 3.*Every row needs one"),
        (["1", None], "row 2.*Every row needs one"),
    ],
)
def test_invalid_or_ambiguous_times_are_refused_with_the_cause(cells, cause):
    with pytest.raises(UserError, match=cause):
        parse_cells(cells)


def test_an_invalid_cell_is_null_when_not_strict():
    assert parse_cells(["soon", "1970-01-02"], strict=False) == ([None, 86400.0], "date")


@given(st.text("0123456789:-/.,+ TZAPMarchUC", max_size=30) | st.text(max_size=10))
def test_any_text_parses_or_raises_timestamp_error(text):
    try:
        timestamp = parse_timestamp(text)
    except TimestampError:
        return
    assert timestamp != (None, None)


@pytest.mark.parametrize("name", ["time_s", "Time (sec)", "EngineHours"])
def test_a_unit_in_the_name_rules_out_serials(name):
    values = [45_000 + index / 24 for index in range(9)]
    assert parse_cells(values, name) == (values, "number")


@pytest.mark.parametrize("step_s", [1, 10, 30, 600])
def test_serials_rounded_to_five_decimals_are_dates(step_s):
    assert (
        parse_cells([round(45_000 + index * step_s / 86400, 5) for index in range(200)])[1]
        == "date"
    )


@pytest.mark.parametrize(
    ("pattern", "hours"),
    [
        ("{hour}:00:00", [*range(21)] * 3),
        ("{day:03}:{hour:02}:00:00", [*range(24, 8000, 12)] * 3),
        ("{total}:00:00", [*range(30, 8000, 10), *range(100, 500, 10)]),
        ("{hour}:00:00", [22, 1, 12, 5, 23, 2, 14, 9, 20, 0]),
    ],
)
def test_restarts_and_unordered_rows_are_not_unwrapped(pattern, hours):
    cells = [pattern.format(total=total, day=total // 24, hour=total % 24) for total in hours]
    assert parse_cells(cells) == ([3600 * total for total in hours], "elapsed")
