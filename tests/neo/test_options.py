"""Options that contradict each other, or that leave nothing to search or to score."""

import json
from pathlib import Path

import polars as pl
import pytest

from skyvigil.io.errors import UserError
from skyvigil.neo import detect
from skyvigil.neo.astrometry.known_objects import read_known


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict FRAMES min_rate_px_per_hour=9 max_rate_px_per_hour=1", "is above"),
        ("simulate FRAMES min_snr=50", "is above"),
        ("simulate FRAMES aperture_m=1", "not aperture_m"),
        ("simulate band=thermal", "Set aperture_m"),
        ("train model=svm checkpoint=model.ckpt", "fitted afresh"),
        ("evaluate experiment=reach movers=0", "movers=0"),
        ("evaluate experiment=threshold default_thresholds=[a]", "default_thresholds=a"),
        ("evaluate experiment=vetting sequences=1 size_px=32", "no candidates"),
    ],
)
def test_invalid_options_exit_2_with_cause(run, frames, arguments, message):
    command = [frames if argument == "FRAMES" else argument for argument in arguments.split()]
    assert message in run("neo", *command, "out=o", code=2)


def test_rates_beyond_the_frame_are_not_stacked(frames):
    table = detect(frames, search="stack", min_rate_px_per_hour=1e5)
    assert "no tracks to stack" in table.meta["searched"]


def test_injected_copies_keep_times_from_a_cadence(run, frames):
    run("neo", "simulate", frames, "cadence_s=600", "movers=2", "out=made")
    times = sorted(set(detect("made", search="vote")["mjd"]))
    assert (times[-1] - times[0]) * 86400 == pytest.approx(2400)


def test_stacked_tracklet_has_null_rms_px(run):
    arguments = (
        "frames=12",
        "size_px=160",
        "stars=50",
        "min_snr=2.8",
        "max_snr=3",
        "max_travel_px=40",
    )
    run("neo", "simulate", *arguments, "out=faint")
    run("neo", "predict", "faint", "search=stack", "out=o")
    stacked = pl.read_csv("o/summary.csv").filter(shape="stack")
    assert stacked["rms_px"].null_count() == len(stacked) > 0


def test_rajan_snr_is_null_for_asteroids_that_leave_the_field(run):
    case = "radii_m=[30]", "distances_au=[0.001]", "size_px=96", "sequences=1"
    run("neo", "evaluate", "experiment=rajan", *case, "out=o")
    assert json.loads(Path("o/metrics.json").read_text())["cases"][0]["rajan_snr"] is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "no objects"),
        ("a,2461000.5,10,5\n,2461001.5,10,6\n", "no name"),
        ("a,2461000.5,10,5\na,2461000.5,10,6\na,2461001.5,10,7\n", "two different places"),
    ],
)
def test_ambiguous_ephemerides_are_refused(tmp_path, rows, message):
    (tmp_path / "e.csv").write_text("name,time,ra,dec\n" + rows)
    with pytest.raises(UserError, match=message):
        read_known(tmp_path / "e.csv")
