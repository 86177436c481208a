"""The mid-exposure time. `astropy.time` writes each spelling, and gives the expected value."""

from datetime import datetime, timedelta

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.time import Time
from hypothesis import given, settings
from hypothesis import strategies as st
from neo_helpers import create_header, rewrite_frames

from skyvigil.engine.settings import resolve_settings
from skyvigil.io.errors import UserError
from skyvigil.neo.data.reading import read_sequence
from skyvigil.neo.data.times.exposure_midpoint import MJD_ZERO, read_mid_exposure
from skyvigil.neo.data.times.frame_times import parse_time_cell

MIDDLE = Time("2019-03-26T05:13:20.11")
START, END = MIDDLE - 60 * u.s, MIDDLE + 60 * u.s
PLAIN = {"DATE-OBS": START.isot, "EXPTIME": 120}


def assert_time_equal(mjd, expected, tolerance_s=0.01):
    # Through the calendar, because astropy's MJD is stretched on a day with a leap second.
    actual = MJD_ZERO.replace(tzinfo=None) + timedelta(days=mjd)
    assert abs((actual - expected.utc.datetime).total_seconds()) < tolerance_s


def format_date(time, pattern):
    return datetime.fromisoformat(time.isot).strftime(pattern)


def compute_mjd(time):
    return (datetime.fromisoformat(time.isot) - MJD_ZERO.replace(tzinfo=None)) / timedelta(days=1)


# Each takes an instant and a comment, and returns the cards.
OBSERVATION_SPELLINGS = [
    lambda t, c: {"DATE-OBS": (t.isot, c)},
    lambda t, c: {"DATE_OBS": (t.iso, c)},
    lambda t, c: {"DATE-OBS": (t.isot, c), "MJD-OBS": compute_mjd(t)},
    lambda t, c: {"DATE-OBS": t.isot, "JD": (f"{compute_mjd(t) + 2400000.5:.8f}", c)},
    lambda t, c: {"DATE-OBS": t.isot[:10], "TIME-OBS": (t.isot[11:], c)},
    lambda t, c: {"DATE-OBS": t.isot[:10] + "T00:00:00", "TIME_OBS": (t.isot[11:], c)},
    lambda t, c: {"DATE-OBS": format_date(t, "%d/%m/%y"), "TIME-OBS": (t.isot[11:], c)},
    lambda t, c: {"DATE-OBS": t.isot[:10], "TIME-OBS": (t.isot[11:].replace(":", " "), c)},
    lambda t, c: {"MJD-OBS": (compute_mjd(t), c)},
    lambda t, c: {"OBSJD": (compute_mjd(t) + 2400000.5, c), "MJD-OBS": 0.0},
]
COMMENTS_BY_PHASE = {
    0.0: ["", "shutter open", "Start of exposure"],
    0.5: ["at mid-exposure", "centre of the exposure", "midpoint = start + exptime/2"],
    1.0: ["at end of exposure", "shutter closed"],
}
# Each takes the start, the middle and the end.
KEYWORD_SPELLINGS = [
    lambda s, m, e: {"DATE-BEG": s.isot},
    lambda s, m, e: {"DATE-END": e.isot},
    lambda s, m, e: {"MJD-END": compute_mjd(e)},
    lambda s, m, e: {"MJD-BEG": compute_mjd(s), "MJD-END": compute_mjd(e)},
    lambda s, m, e: {"DATE-OBS": s.isot, "DATE-AVG": m.isot, "DATE-END": e.isot},
    lambda s, m, e: {"DATE-OBS": m.isot, "DATE-BEG": s.isot, "DATE-END": e.isot},
    lambda s, m, e: {"DATE-OBS": s.isot, "MIDPOINT": m.isot},
    lambda s, m, e: {"DATE-OBS": s.isot, "JD": compute_mjd(m) + 2400000.5},
    lambda s, m, e: {"MJD-AVG": compute_mjd(m)},
    lambda s, m, e: {"MJD_OBS": compute_mjd(m), "DATE_OBS": m.isot},
    lambda s, m, e: {"EXPSTART": compute_mjd(s), "EXPEND": compute_mjd(e)},
    lambda s, m, e: {"SHUTOPEN": s.isot, "SHUTCLSD": e.isot, "OBSMJD": compute_mjd(s)},
    lambda s, m, e: {
        "MJDREFI": 40000,
        "MJDREFF": 0.5,
        "TSTART": (compute_mjd(s) - 40000.5) * 86400,
    },
    lambda s, m, e: {"DATEREF": "1970-01-01", "TSTOP": (compute_mjd(e) - 40587, "[d]")},
]
EXPOSURE_SPELLINGS = [
    lambda s: {"EXPTIME": s},
    lambda s: {"EXPOSURE": str(s), "EXPTIME": 0},
    lambda s: {"EXPTIME": f"{s} s"},
    lambda s: {"EXPTIME": (s * 1e3, "[ms] exposure time")},
    lambda s: {"EXPTIME": (s * 1e6, "exposure in microseconds")},
    lambda s: {"EXPOSURE": (s / 60, "Exposure time minutes")},
    lambda s: {"EXP_TIME": (s / 3600, "Integration (h)")},
    lambda s: {"XPOSURE": s},
    lambda s: {"TELAPSE": s, "XPOSURE": s / 2},
    lambda s: {"EXPTIME": s / 8, "STACKCNT": 8},
    lambda s: {"EXPTIME": s / 8, "NCOMBINE": 8, "TOTALEXP": s},
    lambda s: {"EXPTIME": s, "STACKCNT": 8, "LIVETIME": s},
    lambda s: {"EXPTIME": s, "SNAPSHOT": 8},
    lambda s: {"EXPTIME": s, "NCOMBINE": 8, "SUBEXP": s / 8},
    lambda s: {"EXPTIME": (s, "total exposure"), "NCOMBINE": 8},
    lambda s: {"EXPTIME": (s / 8, "exposure per frame"), "NCOMBINE": 8},
]


@settings(max_examples=400)
@given(
    # From 2017 there is no leap second, which could fall inside the exposure.
    instant=st.datetimes(datetime(2017, 1, 2), datetime(2026, 1, 1)),
    exposure_s=st.integers(1, 36000).map(lambda tenths: tenths / 10),
    scale=st.sampled_from(["utc", "utc", "tai", "tt", "tdb"]),
    data=st.data(),
)
def test_every_spelling_reads_back_equal(instant, exposure_s, scale, data):
    middle = Time(instant)
    times = getattr(middle + np.array([-0.5, 0, 0.5]) * exposure_s * u.s, scale)
    if data.draw(st.booleans()):
        cards = data.draw(st.sampled_from(KEYWORD_SPELLINGS))(*times)
    else:
        phase = data.draw(st.sampled_from(list(COMMENTS_BY_PHASE)))
        comment = data.draw(st.sampled_from(COMMENTS_BY_PHASE[phase]))
        cards = data.draw(st.sampled_from(OBSERVATION_SPELLINGS))(times[int(2 * phase)], comment)
    cards |= data.draw(st.sampled_from(EXPOSURE_SPELLINGS))(exposure_s)
    cards |= {"DATE": "2026-06-01T01:02:03"} | ({} if scale == "utc" else {"TIMESYS": scale})
    time = read_mid_exposure(create_header(cards))
    assert_time_equal(time.mjd, middle)
    assert not time.warning


TESS_LIGHT_TIME = 310 * u.s
TESS = {
    "TIMESYS": "TDB",
    "TIMEREF": "SOLARSYSTEM",
    "TIMEUNIT": "d",
    "BJDREFI": 2457000,
    "BJDREFF": 0.0,
    "TSTART": ((START + TESS_LIGHT_TIME).tdb.jd - 2457000, "observation start time in BTJD"),
    "TSTOP": ((END + TESS_LIGHT_TIME).tdb.jd - 2457000, "observation stop time in BTJD"),
    "DATE-OBS": ((START + TESS_LIGHT_TIME).isot + "Z", "TSTART as UTC calendar date"),
    "DATE-END": ((END + TESS_LIGHT_TIME).isot + "Z", "TSTOP as UTC calendar date"),
    "EXPOSURE": (95 / 86400, "[d] time on source"),
}
CONVENTIONS = {
    "utc offset": PLAIN | {"DATE-OBS": "2019-03-26T07:12:20.11+02:00"},
    "Z overrides TIMESYS": PLAIN | {"DATE-OBS": START.isot + "Z", "TIMESYS": "TT"},
    "scale in a comment": PLAIN | {"DATE-OBS": (START.tai.isot, "[TAI] start")},
    "GPS scale": PLAIN | {"DATE-OBS": "2019-03-26T05:12:38.11", "TIMESYS": "GPS"},
    "GPS receiver": PLAIN | {"DATE-OBS": (START.isot, "GPS:Start Exposure")},
    "mean time": PLAIN | {"DATE-OBS": (START.isot, "Greenwich Mean Time, from MIDAS")},
    "day first": PLAIN | {"DATE-OBS": "26/03/2019", "UT": "5:12:20.11"},
    "decimal hours": PLAIN | {"DATE-OBS": "2019-03-26", "UTSTART": 5.205586},
    "date of the evening": PLAIN
    | {"DATE-OBS": "2019-03-25", "UT": "05:12:20.11", "MJD-OBS": START.mjd},
    "whole MJD": PLAIN | {"MJD": 58568},
    "rounded JD": PLAIN | {"JD": round(START.jd, 3)},
    "float32 MJD": PLAIN | {"MJD-OBS": float(np.float32(START.mjd))},
    "heliocentric JD": PLAIN | {"JD": (START.jd + 0.004, "Heliocentric Julian date")},
    "file time": PLAIN | {"MJD": (END.mjd + 0.01, "MJD that the file was written")},
    "local clock": PLAIN | {"TIME-OBS": ("22:12:20", "local time")},
    "end after readout": PLAIN | {"UTCEND": "05:15:07", "DATE-END": (END + 12 * u.s).isot},
    "exposure number": PLAIN | {"EXPOSURE": (4711, "exposure number")},
    "TIMEUNIT": {"DATE-OBS": START.isot, "XPOSURE": 2.0, "TIMEUNIT": "min"},
    "TIMEUNIT for EXPOSURE": {"DATE-OBS": START.isot, "EXPOSURE": 120 / 86400, "TIMEUNIT": "d"},
    "TIMEUNIT of a column": PLAIN | {"TIMEUNIT": "d"},
    "no exposure card": {"DATE-BEG": START.isot, "DATE-END": END.isot},
    "dead time": {"DATE-BEG": START.isot, "DATE-END": END.isot, "XPOSURE": 20},
    "Siril": PLAIN
    | {"EXPTIME": 10, "STACKCNT": 6, "LIVETIME": 60, "EXPSTART": START.jd, "EXPEND": END.jd},
    "NCOMBINE with an end": PLAIN | {"EXPTIME": 10, "NCOMBINE": 6, "DATE-END": END.isot},
    "subframe of a stack": PLAIN | {"STACKCNT": 1, "TOTALEXP": 2400},
    "MaxIm DL": {"DATE-OBS": START.isot, "EXPTIME": 60, "SNAPSHOT": 3, "MIDPOINT": MIDDLE.isot},
    "SharpCap live stack": PLAIN | {"EXPTIME": 40, "DATE-AVG": MIDDLE.isot, "DATE-END": END.isot},
    "SharpCap 3": PLAIN | {"DATE-OBS": (END.isot, "System Clock-Frame Grabbed")},
    "Seestar": PLAIN | {"DATE-OBS": (END.isot, "Image created time"), "STACKCNT": 1},
    "Seestar with DATE-EXP": PLAIN
    | {"DATE-OBS": (START.isot, "Image created time"), "DATE-EXP": END.isot},
    "start of readout": PLAIN | {"DATE-OBS": (END.isot, "UTC at start of readout")},
    "halfway": PLAIN | {"DATE-OBS": (MIDDLE.isot, "halfway through the exposure")},
    "converted local time": PLAIN | {"DATE-OBS": (START.isot, "local clock converted to UTC")},
    "MJD of a bare date": PLAIN | {"DATE-END": "2019-03-26", "MJD-END": 58568.0},
    "SDSS": PLAIN
    | {"DATE-OBS": "2019-03-26", "TAIHMS": START.tai.isot[11:], "TIMESYS": "TAI", "MJD": 58568},
    "Spitzer": {"DATE_OBS": (START.isot, "at DCE start"), "MJD_OBS": START.mjd, "EXPTIME": 120},
    "Pan-STARRS": {"MJD-OBS": START.tai.mjd, "EXPTIME": 120, "HIERARCH FPA.TELESCOPE": "PS2"},
    "Pan-STARRS cutout": {"MJD-OBS": START.tai.mjd, "EXPTIME": 120, "TIMESYS": "TAI"}
    | {"HIERARCH FPA.TELESCOPE": "PS1"},
    "TESS": TESS | {"BARYCORR": (TESS_LIGHT_TIME.to_value(u.d), "[d]")},
    "TESS with uncorrected dates": TESS
    | {"DATE-OBS": (START.isot, "UTC"), "DATE-END": (END.isot, "UTC")},
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_convention_gives_the_middle_without_a_warning(name):
    time = read_mid_exposure(create_header(CONVENTIONS[name]))
    assert_time_equal(time.mjd, MIDDLE)
    assert not time.warning


def test_end_clock_after_midnight_belongs_to_the_next_day():
    cards = {"DATE-OBS": "2019-03-25", "UTSTART": "23:59:30", "UTEND": "00:00:50"}
    time = read_mid_exposure(create_header(cards))
    assert_time_equal(time.mjd, Time("2019-03-26T00:00:10"))


def test_tai_on_a_day_with_a_leap_second():
    expected = Time("2016-12-31T22:00:00")
    time = read_mid_exposure(create_header({"MJD-AVG": expected.tai.mjd, "TIMESYS": "TAI"}))
    assert_time_equal(time.mjd, expected)


@pytest.mark.parametrize(
    ("cards", "names"),
    [
        (PLAIN | {"MJD-OBS": START.mjd + 1 / 24}, "DATE-OBS MJD-OBS"),
        (PLAIN | {"MJD-OBS": START.tai.mjd}, "DATE-OBS MJD-OBS"),
        (PLAIN | {"JD": START.jd + 1}, "DATE-OBS JD"),
        (PLAIN | {"TIME-OBS": "22:12:20"}, "DATE-OBS TIME-OBS"),
        (PLAIN | {"DATE-AVG": (MIDDLE + 300 * u.s).isot}, "DATE-OBS DATE-AVG"),
        (PLAIN | {"DATE-END": START.isot}, "DATE-OBS DATE-END EXPTIME"),
        (PLAIN | {"DATE-END": (END + 120 * u.s).isot}, "DATE-OBS DATE-END EXPTIME"),
        (PLAIN | {"EXPOSURE": 30}, "EXPTIME EXPOSURE"),
        (PLAIN | {"TELAPSE": 30}, "EXPTIME TELAPSE"),
        (PLAIN | {"NCOMBINE": 4}, "EXPTIME NCOMBINE"),
        ({"DATE-BEG": END.isot, "DATE-END": START.isot}, "DATE-BEG DATE-END"),
        ({"DATE-AVG": MIDDLE.isot, "MJD-AVG": END.mjd}, "DATE-AVG MJD-AVG"),
        ({"DATE-AVG": MIDDLE.isot, "DATE-OBS": "2019-03-26T00:13:20"}, "DATE-AVG DATE-OBS"),
        ({"MJD-OBS": START.mjd}, "EXPTIME"),
        (TESS, "BARYCORR"),
        (PLAIN | {"DATE-OBS": (START.isot, "local time"), "MJD-OBS": START.mjd}, "DATE-OBS LOCAL"),
        (PLAIN | {"TELESCOP": "DWARFIII"}, "DATE-OBS LOCAL"),
        (PLAIN | {"DATE-OBS": (START.isot, "Image created time"), "STACKCNT": 9}, "DATE-OBS stack"),
    ],
    ids=str,
)
def test_warning_names_the_contradictory_or_missing_cards(cards, names):
    warning = read_mid_exposure(create_header(cards)).warning
    assert [name for name in names.split() if name not in warning] == []


@pytest.mark.parametrize(
    "cards",
    [
        {"DATE": START.isot},
        {"DATE-OBS": "2019-03-26"},
        {"DATE-OBS": "2019-13-26T05:12:20"},
        {"DATE-OBS": "03/04/2019", "UT": "05:12:20"},
        {"UT": "05:12:20", "DATE": "2019-03-26"},
        {"DATE-OBS": START.isot, "TIMESYS": "LOCAL"},
        {"TSTART": 58568.2},
        {"DATE-OBS": "2019-03-26", "MJD": 58568},
    ],
    ids=str,
)
def test_unusable_time_raises(cards):
    with pytest.raises(UserError, match="time"):
        read_mid_exposure(create_header(cards))


@pytest.mark.parametrize(
    "text", [MIDDLE.isot, "26 Mar 2019 00:13:20.11 EST", f"{MIDDLE.jd}", "58568,21759387"]
)
def test_table_cell_gives_mjd(text):
    assert_time_equal(parse_time_cell(text), MIDDLE)


@pytest.mark.parametrize("text", ["03/04/2019 05:13", "43550.21", "2019-03-26", "05:13:20", ""])
def test_ambiguous_table_cell_gives_none(text):
    assert parse_time_cell(text) is None


def read_series(directory, create_cards):
    """Read four frames that start 130 s apart, from `START`."""
    for index in range(4):
        header = fits.Header(create_cards(START + 130 * index * u.s))
        fits.writeto(directory / f"{index}.fits", np.zeros((16, 16), "u2"), header)
    return read_sequence([directory], resolve_settings("neo/predict", {}))


@pytest.mark.parametrize(
    "create_cards",
    [
        # The start of the series in every frame
        lambda start: PLAIN | {"MJD-OBS": start.mjd},
        lambda start: PLAIN | {"UT": start.isot[11:]},
        lambda start: PLAIN | {"DATE-OBS": start.isot, "MJD-AVG": MIDDLE.mjd},
        # Twelve subframes of 120 s do not fit between the frames, so EXPTIME is the total.
        lambda start: PLAIN | {"DATE-OBS": start.isot, "NCOMBINE": 12},
    ],
)
def test_sequence_resolves_what_one_header_cannot(tmp_path, create_cards):
    sequence = read_series(tmp_path, create_cards)
    assert not sequence.time_warning
    assert_time_equal(sequence.frames[3].mjd, MIDDLE + 390 * u.s)


def test_exposure_longer_than_the_frame_interval_is_a_contradiction(tmp_path):
    sequence = read_series(tmp_path, lambda start: {"DATE-OBS": start.isot, "EXPTIME": 120000})
    assert "EXPTIME (120000 s) contradicts the 130 s between frames" in sequence.time_warning


def test_contradiction_blocks_the_submission_and_the_report_names_the_cards(run, frames, tmp_path):
    def add_late_mjd(index, pixels, header):
        if index == 2:
            header["MJD-OBS"] = Time(header["DATE-OBS"]).mjd + 1 / 24
        return pixels

    output = run("neo", "predict", rewrite_frames(frames, tmp_path / "in", add_late_mjd), "out=out")
    [refusal] = [line for line in output.splitlines() if "No Minor Planet Center" in line]
    assert "DATE-OBS" in refusal and "contradicts MJD-OBS" in refusal
    report = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "DATE-OBS (start), EXPTIME (60 s)" in report
