import gzip
import json
import random

import numpy as np
import pandas as pd
import pytest
from sgp4.api import Satrec
from sgp4.exporter import export_omm

from skyvigil import pol
from skyvigil.io.errors import UserError
from skyvigil.pol.data.labels import read_nodes

LONGITUDE = "Longitude (deg)"
LEO = """1 25544U 98067A   26001.50000000  .00016717  00000-0  10270-3 0  9005
2 25544  51.6400 208.9163 0006317  69.9862  25.2906 15.49560532    01
"""


@pytest.fixture(scope="module")
def pairs(tles):
    longest = max((file.read_text() for file in tles.glob("*.tle")), key=len)
    lines = [f"{line[:2]}00001{line[7:]}" for line in longest.splitlines()]
    return list(zip(lines[::2], lines[1::2], strict=True))


@pytest.fixture(scope="module")
def clean(pairs, tmp_path_factory):
    return read_content(tmp_path_factory.mktemp("clean"), "1.tle", format_pairs(pairs)).histories[0]


def format_pairs(pairs):
    return "".join(f"{first}\n{second}\n" for first, second in pairs)


def read_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return pol.read_histories(tmp_path / name)


def assert_same_history(collection, clean, object_id="1", tolerance_m=1.0):
    [history] = collection.histories
    assert (history.object_id, history.start_s) == (object_id, clean.start_s)
    np.testing.assert_allclose(history.states, clean.states, atol=tolerance_m, rtol=0)


def test_states_match_python_sgp4(pairs, clean):
    records = [Satrec.twoline2rv(*pair) for pair in pairs]
    days = clean.start_s / 86400 + np.arange(len(clean.states)) / 12
    errors_m = []
    for day, state in zip(days[::7], clean.states[::7], strict=True):
        record = min(records, key=lambda r: abs(r.jdsatepoch + r.jdsatepochF - 2440587.5 - day))
        errors_m.append(np.linalg.norm(1e3 * np.array(record.sgp4(2440587.5, day)[1]) - state[:3]))
    assert np.nanquantile(errors_m, 0.7) < 1


def test_tle_reader_handles_duplicates_shuffling_and_utf16_gzip(tmp_path, pairs, clean):
    irregular_pairs = [(f"0 SAT 1\n{a[:-1]}0  ", f"{b}   \n") for a, b in pairs + pairs[::3]]
    random.Random(0).shuffle(irregular_pairs)
    text = "Orbits of 2026\n" + format_pairs(irregular_pairs) + LEO + pairs[0][0]
    collection = read_content(
        tmp_path, "a.TLE.gz", gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))
    )
    assert_same_history(collection, clean)
    assert collection.histories[0].name == "SAT 1" and list(collection.skipped) == ["25544"]
    [note] = collection.notes
    assert "1 element set with a missing or damaged TLE line" in note
    assert f"a.TLE.gz line {len(text.splitlines())} (object 1)" in note


@pytest.mark.parametrize(("field", "number"), [("T0001", "270001"), ("123456", "123456")])
def test_reader_parses_large_catalogue_numbers(tmp_path, pairs, clean, field, number):
    text = format_pairs([[line[:2] + field + line[7:] for line in pair] for pair in pairs])
    assert_same_history(read_content(tmp_path, "a.txt", text), clean, number)


def make_omm_records(pairs):
    records = [Satrec.twoline2rv(a[:9] + "20001A  " + a[17:], b) for a, b in pairs]
    return [export_omm(record, "SAT 1") for record in records]


def test_omm_json_csv_and_xml_match_tle(tmp_path, pairs, clean):
    records = make_omm_records(pairs)
    as_text = [{key: str(value) for key, value in record.items()} for record in records]
    segments = "".join(
        "<omm><body><segment><data>"
        + "".join(f"<{key}>{value}</{key}>" for key, value in record.items())
        + "</data></segment></body></omm>"
        for record in records
    )
    table = pd.DataFrame(records)
    for name, content in {
        "numbers.json": json.dumps(records),
        "text.json": json.dumps(as_text).encode("utf-8-sig"),
        "a.xml": f'<?xml version="1.0"?><ndm xmlns="urn:ccsds:schema:ndmxml">{segments}</ndm>',
        "repeats.csv": table[:40].to_csv(index=False) + table[30:].to_csv(index=False),
        "european.csv": table.rename(columns=str.lower).to_csv(index=False, sep=";", decimal=","),
    }.items():
        assert_same_history(read_content(tmp_path, name, content), clean, tolerance_m=5)


def test_epochs_without_seconds_require_tle_line_columns(tmp_path, pairs, clean):
    table = pd.DataFrame(make_omm_records(pairs))
    table["EPOCH"] = table["EPOCH"].str[:14] + "17"
    with pytest.raises(UserError, match="no seconds"):
        read_content(tmp_path, "a.csv", table.to_csv(index=False))
    table[["TLE_LINE1", "TLE_LINE2"]] = pairs
    assert_same_history(read_content(tmp_path, "a.csv", table.to_csv(index=False)), clean)


def test_outlier_and_isolated_sets_are_rejected(tmp_path, pairs, clean):
    def shift_anomaly(pair, degrees):
        anomaly = (float(pair[1][43:51]) + degrees) % 360
        return pair[0], f"{pair[1][:43]}{anomaly:8.4f}{pair[1][51:]}"

    outliers = [shift_anomaly(pair, 25) for pair in [pairs[0], *pairs[20:23]]]
    isolated_pair = pairs[5][0][:18] + "99" + pairs[5][0][20:], pairs[5][1]
    collection = read_content(tmp_path, "a.tle", format_pairs([*pairs, *outliers, isolated_pair]))
    assert_same_history(collection, clean)
    assert collection.histories[0].rejected_set_count == clean.rejected_set_count + 5


def test_spreadsheet_splid_formats_match_clean_file(tmp_path, splid):
    clean, table = pol.read_histories(splid / "1.csv").histories[0], pd.read_csv(splid / "1.csv")
    times = pd.to_datetime(table["Timestamp"]).dt.tz_localize(None)
    dotted = table.assign(Timestamp=times.dt.strftime("%d.%m.%Y %H:%M"))[::-1]
    text = "Object one\n\n" + dotted.to_csv(index=False, sep=";", decimal=",")
    assert_same_history(read_content(tmp_path, "1.csv", text.encode("utf-8-sig")), clean)
    serial = table.assign(Timestamp=(times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1))
    assert_same_history(read_content(tmp_path, "1.csv", serial.round(5).to_csv(index=False)), clean)
    clean.states[100:130] = np.nan
    assert_same_history(
        read_content(tmp_path, "1.csv", table.drop(range(100, 130)).to_csv(index=False)), clean
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="Vz (m/s)"), r"lacks SPLID's column 'Vz \(m/s\)'"),
        (lambda table: table[::12], "2 hours apart"),
        (lambda table: table[:100], "too short a history"),
        (lambda table: table.assign(Timestamp=range(len(table))), "needs dates"),
        (lambda table: table.assign(**{"X (m)": table["X (m)"] / 1e3}), "not near geostationary"),
        (lambda table: table.assign(**{LONGITUDE: np.radians(table[LONGITUDE])}), "not radians"),
        (lambda table: table[["Eccentricity", "RAAN (deg)"]], "holds no TLE lines"),
    ],
)
def test_unusable_splid_files_are_refused_with_the_cause(tmp_path, splid, change, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path, "1.csv", change(pd.read_csv(splid / "1.csv")).to_csv(index=False))


def test_daily_catalogues_join_and_an_unreadable_file_is_noted(tmp_path, pairs, clean):
    for number, pair in enumerate(pairs):
        (tmp_path / f"{number}.tle").write_text(format_pairs([pair]))
    (tmp_path / "broken.json").write_text('[{"EPOCH": ')
    collection = pol.read_histories(tmp_path)
    assert_same_history(collection, clean)
    assert "broken.json is damaged JSON" in collection.notes[0]
    with pytest.raises(UserError, match="a history is needed"):
        pol.read_histories(tmp_path / "0.tle")


def test_epoch_microseconds_column_is_applied(tmp_path, pairs, clean):
    table = pd.DataFrame(make_omm_records(pairs))
    table["EPOCH_MICROSECONDS"] = " " + table["EPOCH"].str[20:]
    table["EPOCH"] = table["EPOCH"].str[:19]
    assert_same_history(
        read_content(tmp_path, "a.csv", table.to_csv(index=False)), clean, tolerance_m=5
    )


def test_fractional_time_index_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("ObjectID;TimeIndex;Direction;Node;Type\n1;1.458;EW;ID;NK\n")
    with pytest.raises(UserError, match="not a step index"):
        read_nodes(tmp_path / "a.csv", ["1"])
