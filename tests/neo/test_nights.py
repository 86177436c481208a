"""Searching each night of one pointing separately."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from astropy.io import fits
from astropy.time import Time, TimeDelta

from skyvigil.neo import detect
from skyvigil.neo.data.nights import find_searchable_groups
from skyvigil.neo.data.survey import find_fields

DATES = ["2025-11-21", "2025-11-22"]


def create_burst(start_h, frame_count=4, cadence_h=0.2):
    return list(start_h + cadence_h * np.arange(frame_count))


@pytest.mark.parametrize(
    ("hours", "expected_sizes"),
    [
        (create_burst(0) + create_burst(24, 5), [4, 5]),
        (create_burst(0, 60) + create_burst(21, 60), [60, 60]),
        (create_burst(0) + create_burst(13), [4, 4]),
        (create_burst(0, 9) + create_burst(11.5, 9), [18]),
        (create_burst(0) + create_burst(9) + create_burst(24), [8, 4]),
        ([0, 3.14, 6.28, 7.85, 9.42, 20.42, 22.0, 25.14, 28.28], [9]),
        (create_burst(0, 100, 0.5), [100]),
        ([0, 0.5, 24, 24.5, 48], [5]),
        ([*create_burst(24), 0, np.nan], [4]),
        ([*create_burst(0), 24, 48, 72], [4, 3]),
        ([0, 0, 0, 24, 24, 24], [3, 3]),
    ],
    ids=[
        "two nights",
        "two winter nights",
        "dawn and dusk",
        "cloud in a winter night",
        "cloud and a second night",
        "low orbit",
        "continuous",
        "distant object",
        "stray frame",
        "single frames on later nights",
        "one timestamp per series",
    ],
)
def test_times_are_grouped_by_night(hours, expected_sizes):
    groups = find_searchable_groups([60000 + hour / 24 for hour in hours])
    assert [len(group) for group in groups] == expected_sizes


@pytest.fixture(scope="module")
def two_nights(frames, tmp_path_factory):
    """A survey tree whose one field, `north`, has the same three movers on two nights."""
    directory = tmp_path_factory.mktemp("nights") / "north"
    directory.mkdir()
    for path in frames.glob("*.fits"):
        shutil.copy(path, directory / f"a_{path.name}")
        later = shutil.copy(path, directory / f"b_{path.name}")
        start = Time(fits.getval(path, "DATE-OBS")) + TimeDelta(0.98, format="jd")
        fits.setval(later, "DATE-OBS", value=start.isot)
    return directory


def test_nights_are_found_in_a_directory_in_named_files_and_in_a_tree(two_nights):
    files = sorted(two_nights.iterdir())
    expected = dict(zip(DATES, [files[:5], files[5:]], strict=True))
    assert find_fields([two_nights]) == find_fields(files) == expected
    assert find_fields([two_nights.parent]) == {f"north - {d}": expected[d] for d in DATES}


def test_command_and_detect_report_both_nights(run, two_nights):
    run("neo", "predict", two_nights, "search=vote", "out=o")
    written = pl.read_csv("o/tracklets.csv")
    assert written.select("tracklet", "field", "field_tracklet").unique().sort(
        "tracklet"
    ).rows() == [(index + 1, DATES[index // 3], index % 3 + 1) for index in range(6)]
    table = detect(sorted(two_nights.iterdir()), search="vote")
    assert {name: table[name].tolist() for name in table.colnames} == written.to_dict(
        as_series=False
    )
    assert table.meta["summary"]["tracklet"].tolist() == [1, 2, 3, 4, 5, 6]


def test_simulate_and_evaluate_treat_each_night_separately(run, two_nights):
    options = ["movers=4", "min_snr=30", "max_snr=40", "min_travel_px=15", "max_travel_px=30"]
    run("neo", "simulate", two_nights, *options, "out=injected")
    truth = pl.read_csv("injected/truth.csv")
    assert truth.group_by("object").len()["len"].max() == 5
    output = run("neo", "evaluate", "injected", "baselines=false", "search=vote", "out=o")
    assert "in 2 nights" in output and "14 of 14 movers, 0 false" in output


def test_stray_frames_of_another_night_are_named(two_nights):
    table = detect(sorted(two_nights.iterdir())[3:], search="vote")
    assert len(table.meta["summary"]) == 3
    assert list(table.meta["left_out"]) == ["a_frame_0003.fits", "a_frame_0004.fits"]


def test_detect_keeps_the_other_night_when_one_fails(two_nights, tmp_path):
    shutil.copytree(two_nights, tmp_path / "in")
    for path in (tmp_path / "in").glob("a_*"):
        path.write_bytes(path.read_bytes()[:9000])
    table = detect(tmp_path / "in", search="vote")
    assert set(table["field"]) == {DATES[1]} and len(table.meta["left_out"]) == 5


def test_times_and_cadence_replace_the_headers_nights(run, two_nights):
    files = sorted(two_nights.iterdir())[2:8]
    rows = [f"{path.name},{61000 + 0.01 * index}" for index, path in enumerate(files)]
    Path("times.csv").write_text("\n".join(["file,time", *rows]))
    for index, option in enumerate(["times=times.csv", "cadence_s=600"]):
        assert " in 6 frames" in run(
            "neo", "predict", *files, option, "search=vote", f"out=o{index}"
        )


@pytest.mark.parametrize("name", ["neowise", "neossat/comet", "neossat/survey_a", "triplet"])
def test_real_sequences_are_one_night(real_data, name):
    assert find_fields([real_data / "neo" / name]) == {}
