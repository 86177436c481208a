"""TLE and OMM parsing against python-sgp4 and astropy, and the separation of objects."""

import csv
import io
import json
import math
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import sgp4
from astropy.time import Time
from hypothesis import given, settings
from hypothesis import strategies as st
from sgp4.api import Satrec

from skyvigil import pol
from skyvigil.io.errors import UserError
from skyvigil.pol.data.element_sets import ELEMENTS, validate_sets
from skyvigil.pol.data.resampling import build_sgp4_record
from skyvigil.pol.data.time_systems import convert_to_utc_s
from skyvigil.pol.data.tle import parse_tle_files

FORMS = ("json", "csv", "xml", "kvn")
# The sets span the leap second at the end of 2016.
START = datetime(2016, 12, 20, 3, 4, 5, 250000)
UNITS = dict.fromkeys(ELEMENTS, "deg") | {"MEAN_MOTION": "rev/day", "ECCENTRICITY": ""}


def make_records(days=range(30), longitude_deg=0.0, **keywords):
    """The OMM keywords of a geostationary object, once a day."""
    return [
        {
            "OBJECT_NAME": "SAT",
            "OBJECT_ID": "2010-001A",
            "CENTER_NAME": "EARTH",
            "REF_FRAME": "TEME",
            "TIME_SYSTEM": "UTC",
            "MEAN_ELEMENT_THEORY": "SGP4",
            "EPOCH": (START + timedelta(days=day)).isoformat(),
            "MEAN_MOTION": 1.00271,
            "ECCENTRICITY": 0.0003,
            "INCLINATION": 2.5,
            "RA_OF_ASC_NODE": 70.0,
            "ARG_OF_PERICENTER": 20.0,
            "MEAN_ANOMALY": round((longitude_deg + 360.98565 * day) % 360, 4),
            "EPHEMERIS_TYPE": 0,
            "NORAD_CAT_ID": 77,
        }
        | keywords
        for day in days
    ]


def format_xml_field(keyword, value):
    unit = f' units="{UNITS[keyword]}"' if UNITS.get(keyword) else ""
    return f"<{keyword}{unit}>{value}</{keyword}>"


def format_records(records, form):
    if form == "json":
        return json.dumps(records)
    if form == "csv":
        writer = csv.DictWriter(text := io.StringIO(), records[0])
        writer.writeheader()
        writer.writerows(records)
        return text.getvalue()
    if form == "xml":
        segments = ("".join(map(format_xml_field, each, each.values())) for each in records)
        return f"<ndm>{''.join(f'<omm><segment>{each}</segment></omm>' for each in segments)}</ndm>"
    lines = []
    for record in records:
        lines += ["CCSDS_OMM_VERS = 3.0", "COMMENT EPOCH = 1999-001T00:00:00", ""]
        for keyword, value in record.items():
            lines.append(
                f"{keyword:20}= {value}" + f" [{UNITS.get(keyword)}]" * bool(UNITS.get(keyword))
            )
    return "\r\n".join(lines)


@pytest.fixture
def read(tmp_path):
    def read_records(records, form="json"):
        path = tmp_path / f"sets.{form}"
        path.write_text(records if isinstance(records, str) else format_records(records, form))
        return pol.read_histories(path)

    return read_records


def assert_same_history(collection, expected, tolerance_m=0.01):
    [history], [expected_history] = collection.histories, expected.histories
    assert (history.object_id, history.start_s) == ("77", expected_history.start_s)
    np.testing.assert_allclose(history.states, expected_history.states, atol=tolerance_m, rtol=0)


def convert_epochs(records, scale):
    epochs = Time([record["EPOCH"] for record in records], precision=6)
    if scale == "GPS":
        texts = (epochs.tai - np.timedelta64(19, "s").item()).isot
    else:
        texts = getattr(epochs, scale.lower()).isot
    return [
        record | {"EPOCH": text, "TIME_SYSTEM": scale}
        for record, text in zip(records, texts.tolist(), strict=True)
    ]


@pytest.mark.parametrize("scale", ["TAI", "TT", "TDB", "TCG", "TCB"])
def test_time_scales_match_astropy(scale):
    utc = Time(["1985-03-01", "2016-12-31T23:59:50", "2017-01-01T00:00:05", "2024-07-01"])
    reading_s, expected_s = (
        np.array(times.isot, "datetime64[ms]").astype(float) / 1e3
        for times in (getattr(utc, scale.lower()), utc)
    )
    np.testing.assert_allclose(convert_to_utc_s(reading_s, scale), expected_s, atol=3e-3, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_time_system_applies_to_each_set_in_every_form(read, form):
    records = make_records()
    converted = convert_epochs(records[:15], "GPS") + convert_epochs(records[15:25], "TT")
    assert_same_history(read(converted + records[25:], form), read(records))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("REF_FRAME", "ITRF2000"),
        ("MEAN_ELEMENT_THEORY", "SGP4-XP"),
        ("CENTER_NAME", "MARS"),
        ("TIME_SYSTEM", "SCLK"),
        ("EPHEMERIS_TYPE", 4),
    ],
)
def test_unsupported_metadata_is_named_and_left_out(read, form, keyword, value):
    collection = read(make_records() + make_records([4.5, 30.5], **{keyword: value}), form)
    assert_same_history(collection, read(make_records()))
    assert f"2 element sets with unsupported {keyword} = {value}" in collection.notes[0]
    with pytest.raises(UserError, match=f"{keyword} = {value}"):
        read(make_records(**{keyword: value}), form)


def test_other_theory_is_named_before_the_keywords_that_it_lacks(read):
    records = make_records(REF_FRAME="GCRF", MEAN_ELEMENT_THEORY="USM", SEMI_MAJOR_AXIS=42164)
    for record in records:
        del record["MEAN_MOTION"], record["NORAD_CAT_ID"]
    with pytest.raises(UserError, match="REF_FRAME = GCRF, MEAN_ELEMENT_THEORY = USM"):
        read(records, "kvn")


def test_metadata_synonyms_and_blanks_are_supported(read):
    records = make_records(REF_FRAME="teme of date", MEAN_ELEMENT_THEORY="SGP/SGP4", TIME_SYSTEM="")
    assert_same_history(read(records, "csv"), read(make_records()))


def test_kvn_with_ordinal_epochs_and_no_version_lines(read):
    records = make_records()
    for record in records[::2]:
        record["EPOCH"] = datetime.fromisoformat(record["EPOCH"]).strftime("%Y-%jT%H:%M:%S.%fZ")
    text = format_records(records, "kvn").replace("CCSDS_OMM_VERS = 3.0", "")
    assert_same_history(read(text, "kvn"), read(make_records()))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("EPOCH", "2017-02-30T01:02:03"),
        ("EPOCH", ""),
        ("MEAN_MOTION", "1.0O271"),
        ("ECCENTRICITY", 1.3),
        ("INCLINATION", "0.04 [rad]"),
        ("MEAN_ANOMALY", [1, 2]),
        ("NORAD_CAT_ID", "none yet"),
    ],
)
def test_invalid_set_is_named_and_costs_only_itself(read, form, keyword, value):
    collection = read(make_records([0.5], **{keyword: value}) + make_records(), form)
    assert_same_history(collection, read(make_records()))
    [note] = collection.notes
    assert "1 element set with" in note and keyword in note
    assert f"sets.{form} {'row' if form == 'csv' else 'set'} 1 (" in note


def test_column_named_like_a_regular_expression(read):
    assert_same_history(read(make_records(**{"^g$": 1, "*": 2}), "csv"), read(make_records()))


@pytest.mark.parametrize(
    ("form", "text", "message"),
    [
        ("json", "[" * 200_000 + "]" * 200_000, "nested too deeply"),
        ("xml", '<!DOCTYPE ndm [<!ENTITY a "x"><!ENTITY b "&a;&a;">]><ndm>&b;</ndm>', "entities"),
        ("xml", '<!DOCTYPE ndm [<!ATTLIST a b CDATA "x">]><ndm><a/></ndm>', "attribute defaults"),
        ("xml", f"<ndm>{'<segment>' * 50_000}{'</segment>' * 50_000}</ndm>", "element keywords"),
    ],
    ids=["nested_json", "entities", "attribute_defaults", "nested_xml"],
)
def test_expanding_or_deeply_nested_documents_are_refused(read, form, text, message):
    with pytest.raises(UserError, match=message):
        read(text, form)


def format_tle(record, ephemeris_type="0"):
    epoch = datetime.fromisoformat(record["EPOCH"])
    day = (epoch - datetime(epoch.year, 1, 1)) / timedelta(days=1) + 1
    return (
        f"1 00077U 10001A   {epoch:%y}{day:012.8f}  .00000000  00000-0  00000-0 {ephemeris_type}"
        f"  9990\n2 00077   2.5000  70.0000 0003000  20.0000 {record['MEAN_ANOMALY']:8.4f}"
        "  1.00271000    10\n"
    )


@pytest.mark.parametrize("collapse_spaces", [False, True])
def test_sgp4_xp_tle_is_named_and_left_out(read, collapse_spaces):
    text = "".join(map(format_tle, make_records())) + format_tle(make_records([31])[0], "4")
    if collapse_spaces:
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    collection = read(text, "tle")
    assert_same_history(collection, read(make_records()), tolerance_m=5)
    assert (
        "EPHEMERIS_TYPE = 4 (SGP4-XP)" in collection.notes[0]
        and "tle line 61 " in collection.notes[0]
    )


def test_lines_of_different_files_form_no_set():
    first, second = format_tle(make_records()[0]).encode().splitlines()
    texts = {Path("a"): b"\n\n" + first, Path("b"): second + b"\n", Path("c"): b"NAME\n"}
    valid, rejected = validate_sets([parse_tle_files(texts | {Path("d"): first + b"\n" + second})])
    assert rejected["source", "position"].rows() == [("a line", 3), ("b line", 1)]
    assert valid["name"].to_list() == [None]


def assert_matches_sgp4(line_pairs):
    text = "".join(f"{first}\n{second}\n" for first, second in line_pairs).encode()
    parsed = parse_tle_files({Path("a.tle"): text})
    for row, pair in zip(parsed.iter_rows(named=True), line_pairs, strict=True):
        record = Satrec.twoline2rv(*pair)
        angles = np.degrees([record.inclo, record.nodeo, record.argpo, record.mo]).tolist()
        expected = [*angles[:2], record.ecco, *angles[2:], record.no_kozai * 720 / math.pi]
        assert [row[keyword] for keyword in ELEMENTS] == pytest.approx(expected, abs=1e-9), pair
        epoch_s = (record.jdsatepoch - 2440587.5 + record.jdsatepochF) * 86400
        assert (row["number"], row["epoch_s"]) == (record.satnum, pytest.approx(epoch_s, abs=1e-3))
    assert validate_sets([parsed])[1].is_empty()


@st.composite
def draw_line_pair(draw):
    def draw_decimal(low, high, width, decimal_count):
        value = draw(st.integers(low * 10**decimal_count, high * 10**decimal_count))
        style = draw(st.sampled_from(["", "0", "no leading zero", "trailing spaces"]))
        text = f"{value / 10**decimal_count:{'0' * (style == '0')}{width}.{decimal_count}f}"
        if style == "trailing spaces":
            return text[:-2] + "  "
        return text.replace(" 0.", "  .") if style == "no leading zero" else text

    number = draw(st.sampled_from(" 09AHIJOPZ")) + f"{draw(st.integers(0, 9999)):04}"
    number = draw(st.sampled_from([number, f"{int(number[1:]):5}"]))
    designator = draw(st.sampled_from(["U 98067A  ", "U         ", "  92 52  A", "S 85108ABC"]))
    drag = draw(st.sampled_from([" 00000-0  00000-0", "-30915-6 +18784-3", " 00000 0  00000 0"]))
    first = (
        f"1 {number}{designator} {draw(st.integers(0, 99)):02}{draw_decimal(100, 366, 12, 8)} "
        f"-.00000084 {drag} {draw(st.sampled_from(' 023'))}  999{draw(st.sampled_from(['', '7']))}"
    )
    if draw(st.booleans()):
        first = first[:20] + draw_decimal(1, 99, 12, 8) + first[32:]
    eccentricity = f"{draw(st.integers(0, 9_000_000)):{draw(st.sampled_from(['07', '7', '<7']))}}"
    node, perigee, anomaly = (draw_decimal(-99, 360, 8, 4) for _ in range(3))
    suffix = draw(st.sampled_from(["    1", "123456", "    10  0.0 9.0"]))
    second = (
        f"2 {number} {draw_decimal(-20, 180, 8, 4)} {node} {eccentricity} {perigee} {anomaly} "
        f"{draw_decimal(1, 16, 11, 8)}{suffix}"
    )
    return first, second


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(draw_line_pair(), min_size=3, max_size=6))
def test_tle_fields_match_python_sgp4(line_pairs):
    assert_matches_sgp4(line_pairs)


def test_sgp4_verification_sets_match_python_sgp4():
    lines = Path(sgp4.__file__).with_name("SGP4-VER.TLE").read_text().splitlines()
    lines = [line for line in lines if not line.startswith("#")]
    assert_matches_sgp4(list(zip(lines[::2], lines[1::2], strict=True)))


def test_negative_inclination_gives_python_sgp4s_position():
    # A low orbit: SGP4's deep-space branch loses the sign, and so mirrors the orbit's plane.
    text = format_tle(make_records()[0]).replace("  2.5000", " -7.2500").replace(" 1.002", "14.002")
    [row] = validate_sets([parse_tle_files({Path("a"): text.encode()})])[0].rows(named=True)
    record = build_sgp4_record(row["epoch_s"], [row[keyword] for keyword in ELEMENTS])
    expected_km = Satrec.twoline2rv(*text.splitlines()).sgp4_tsince(0)[1]
    assert row["INCLINATION"] == 7.25
    assert record.sgp4_tsince(0)[1] == pytest.approx(expected_km, abs=0.01)


LATER = range(30, 60)
NO_LABELS = {"OBJECT_NAME": "", "OBJECT_ID": "UNKNOWN"}


@pytest.mark.parametrize(
    ("days", "longitude_deg", "labels"),
    [
        (LATER, 0, {"OBJECT_NAME": "RENAMED"}),
        (range(90, 120), 40, {"OBJECT_NAME": "SOLD AND MOVED"}),
        (range(90, 120), 40, NO_LABELS),
        (LATER, 0, {"OBJECT_NAME": "RENAMED", "OBJECT_ID": ""}),
        (LATER, 0, {"OBJECT_ID": "2010-001B"}),
        (np.arange(0.5, 30), 0, {"OBJECT_NAME": "SAT (OTHER SOURCE)", "OBJECT_ID": "10  1  A"}),
        ([7.5], 0, {"OBJECT_NAME": "TYPO", "OBJECT_ID": "2010-007A"}),
    ],
)
def test_relabelled_object_stays_one(read, days, longitude_deg, labels):
    collection = read(make_records() + make_records(days, longitude_deg, **labels))
    assert_same_history(collection, read(make_records() + make_records(days, longitude_deg)))
    assert not collection.notes and not collection.skipped


@pytest.mark.parametrize(
    ("days", "longitude_deg", "labels", "suffixes"),
    [
        (LATER, 0, {"OBJECT_NAME": "B", "OBJECT_ID": "2016-020C"}, ["10001A", "16020C"]),
        (LATER, 50, {"OBJECT_ID": "2016-020C"}, ["10001A", "16020C"]),
        (np.arange(0.5, 30), 0.05, {"OBJECT_ID": "2010-001B"}, ["10001A", "10001B"]),
        (np.arange(0.5, 30), 50, {"OBJECT_NAME": "B"}, ["10001A", "10001A_B"]),
        (LATER, 50, {"OBJECT_NAME": "Sat B", "OBJECT_ID": ""}, ["10001A", "SATB"]),
    ],
)
def test_objects_under_one_number_stay_separate(read, days, longitude_deg, labels, suffixes):
    objects = make_records(), make_records(days, longitude_deg, **labels)
    collection = read(objects[0] + objects[1])
    assert [history.object_id for history in collection.histories] == [f"77_{s}" for s in suffixes]
    for history, records in zip(collection.histories, objects, strict=True):
        np.testing.assert_array_equal(history.states, read(records).histories[0].states)


def test_unlabelled_sets_join_the_object_whose_orbit_they_fit(read):
    second = make_records(longitude_deg=50, OBJECT_NAME="B", OBJECT_ID="2016-020C")
    unlabelled = make_records(range(30, 40), 50, **NO_LABELS)
    collection = read(make_records(range(35)) + second + unlabelled)
    expected = read(make_records(range(35))), read(make_records(range(40), 50))
    for history, each in zip(collection.histories, expected, strict=True):
        np.testing.assert_array_equal(history.states, each.histories[0].states)


def test_only_usable_object_keeps_the_plain_number(read):
    collection = read(make_records() + make_records(range(40, 45), 50, OBJECT_ID="2016-020C"))
    assert_same_history(collection, read(make_records()))
    assert list(collection.skipped) == ["77_16020C"]


def test_number_with_too_many_objects_is_skipped_alone(read):
    records = make_records()
    for index in range(1, 302):
        labels = {"OBJECT_NAME": f"SAT {index}", "OBJECT_ID": f"2016-{index:03}A"}
        records += make_records(range(4), NORAD_CAT_ID=99999, **labels)
    collection = read(records)
    assert_same_history(collection, read(make_records()))
    assert "over 300 objects" in collection.skipped["99999"]


def test_records_may_spell_their_keywords_differently(read):
    records = make_records()
    lower_case = [{key.lower(): value for key, value in record.items()} for record in records[10:]]
    assert_same_history(read(records[:10] + lower_case), read(records))


def test_a_blank_catalogue_number_is_zero_as_in_sgp4(read):
    line_pairs = [
        (
            f"1      U          26{60 + day:03}.00000000  .00000000  00000-0  00000+0 0    19",
            f"2         0.0500  80.0000 0002000  10.0000 {100 + 0.98565 * day:8.4f}  1.00271000",
        )
        for day in range(20)
    ]
    [history] = read("\n".join(map("\n".join, line_pairs)), "tle").histories
    assert history.object_id == str(Satrec.twoline2rv(*line_pairs[0]).satnum) == "0"
