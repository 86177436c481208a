import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from astropy.coordinates import SkyCoord
from astropy.table import Table
from lxml import html
from regions import Regions

from skyvigil.cli.main import main
from skyvigil.neo import build_detector, detect
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.metrics import TrackletScores
from skyvigil.neo.simulation.rendering import flux_per_snr
from skyvigil.neo.simulation.sequences import simulate

HEADER = "tracklet,file,mjd,x,y,ra,dec,snr,score"


def test_predict_writes_what_detect_returns(run, frames):
    assert "3 tracklets in 5 frames" in run("neo", "predict", frames, "out=o")
    written, table = Table.read("o/tracklets.csv"), detect(frames)
    assert written.colnames == table.colnames == HEADER.split(",")
    assert written.as_array().tolist() == table.as_array().tolist()
    regions = Regions.read("o/tracklets.reg")
    np.testing.assert_allclose(
        [region.center.dec.deg for region in regions], table["dec"], atol=1e-6, rtol=0
    )


def test_rate_angle_snr_and_magnitude_match_ground_truth(frames):
    table, truth = detect(frames), Table.read(frames / "truth.csv")
    for row in table.meta["summary"]:
        rows = table[table["tracklet"] == row["tracklet"]]
        first, last = (SkyCoord(rows["ra"][k], rows["dec"][k], unit="deg") for k in (0, -1))
        assert row["position_angle_deg"] == pytest.approx(first.position_angle(last).deg, abs=1.5)
        assert row["rate_arcsec_per_min"] == pytest.approx(
            first.separation(last).arcsec / np.ptp(rows["mjd"]) / 1440, rel=0.03
        )
        snr = truth["snr"][np.hypot(truth["x"] - row["x"], truth["y"] - row["y"]).argmin()]
        assert row["snr"] == pytest.approx(snr, rel=0.2)
        assert row["mag"] == pytest.approx(
            27 - 2.5 * np.log10(snr * flux_per_snr(3.0, 1064**0.5)), abs=0.15
        )


def test_predict_without_tracklets_exits_0_and_writes_header(run, tmp_path):
    run("neo", "simulate", "out=in", "movers=0", "size_px=128", "stars=40", "wcs=false")
    assert "No tracklets" in run("neo", "predict", "in", "out=o")
    assert (tmp_path / "o/tracklets.csv").read_text() == HEADER + "\n"
    assert (tmp_path / "o/report.html").exists()


def test_regions_without_a_wcs_count_pixels_from_one(run):
    run(
        "neo",
        "simulate",
        "out=in",
        "movers=1",
        "size_px=200",
        "stars=60",
        "min_snr=30",
        "wcs=false",
    )
    run("neo", "predict", "in", "out=o")
    first, centre = Table.read("o/tracklets.csv")[0], Regions.read("o/tracklets.reg")[0].center
    assert (centre.x, centre.y) == pytest.approx((first["x"], first["y"]), abs=0.01)


def test_file_names_are_escaped_in_html_and_csv(run, frames, tmp_path):
    shutil.copytree(frames, "in")
    (tmp_path / "in/frame_0000.fits").rename(tmp_path / "in/=1+1 <script>.fits")
    run("neo", "predict", "in", "out=o")
    page = html.parse("o/report.html")
    assert "=1+1 <script>.fits" in page.getroot().text_content() and not page.xpath("//script")
    assert all(link.startswith(("data:", "#")) for link in page.xpath("//@src | //@href"))
    assert len(page.xpath("//section")) == 3
    assert ",'=1+1" in (tmp_path / "o/tracklets.csv").read_text()


@pytest.mark.parametrize("simulated", [True, False])
def test_evaluate_scores_both_methods(run, frames, tmp_path, simulated):
    arguments = (
        ["sequences=1", "size_px=256", "stars=90", "movers=3", "min_snr=15"]
        if simulated
        else [frames]
    )
    run("neo", "evaluate", *arguments, "out=o")
    scores = json.loads((tmp_path / "o/metrics.json").read_text())
    assert (scores["default"]["found"], scores["default"]["false_tracklets"]) == (3, 0)
    assert scores["default"]["median_error_px"] < 0.3 and scores["classic"]["movers"] == 3


def test_tracklet_scores_match_expected_counts():
    xy = torch.tensor([[[10.0, 10], [20, 10], [30, 10]], [[50, 50], [50, 60], [50, 70]]]).double()
    metric = TrackletScores(3.0)
    detected_xy = torch.cat([xy[0] + torch.tensor([0.3, 0.4]), xy[0], xy[1] + 9])
    metric.update(
        torch.arange(9) // 3,
        torch.arange(9) % 3,
        detected_xy,
        Truth(["a", "b"], xy, xy[..., 0] > 0),
    )
    scores = {key: float(value) for key, value in metric.compute().items()}
    assert scores == {
        "movers": 2,
        "found": 1,
        "false_tracklets": 1,
        "repeated_tracklets": 1,
        "completeness": 0.5,
        "median_error_px": 0,
    }


@pytest.fixture(scope="module", params=["default", "classic"])
def exported(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert main(["neo", "export", f"out={directory}", f"method={request.param}"]) == 0
    return directory, request.param


def test_an_export_refuses_other_settings(run, frames, exported):
    checkpoint_argument = f"checkpoint={exported[0]}/model.pt"
    assert "export it anew" in run(
        "neo", "predict", frames, checkpoint_argument, "threshold_sigma=50", code=2
    )


def test_the_export_runs_without_skyvigil_at_another_size(exported, tmp_path):
    directory, method = exported
    simulation = simulate(
        frames=13,
        size_px=300,
        stars=100,
        rotation_deg=180,
        hot_pixel_fraction=0.01,
        min_snr=200,
        max_snr=400,
    )
    frames, mjd = simulation.sequence.detector_inputs(torch.device("cpu"))[:2]
    inputs = frames[:, :270].clone(), mjd.clone()
    inputs[0][:, 100:103, 50:90] = torch.nan
    outputs = tuple(build_detector(method=method)(*inputs))
    assert len(outputs[0]) > 10
    torch.save({"inputs": inputs, "outputs": outputs}, tmp_path / "other.pt")
    program = """
import sys, torch
sys.modules["skyvigil"] = sys.modules["kornia"] = None
model = torch.jit.load(sys.argv[1])
for path in sys.argv[2:] * 2:
    example = torch.load(path, weights_only=True)
    outputs = tuple(model(*example["inputs"]))
    torch.testing.assert_close(outputs, example["outputs"], atol=1e-3, rtol=1e-3)
"""
    subprocess.run(
        [
            sys.executable,
            "-c",
            program,
            directory / "model.pt",
            directory / "example.pt",
            tmp_path / "other.pt",
        ],
        check=True,
    )


def test_predict_runs_an_export(exported, frames):
    directory, method = exported
    expected, actual = (
        detect(frames, method=method),
        detect(frames, checkpoint=directory / "model.pt"),
    )
    np.testing.assert_allclose(actual["x"], expected["x"], atol=2e-3)
