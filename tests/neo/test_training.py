import json
from pathlib import Path

import numpy as np
import pytest
import torch

from skyvigil.engine.settings import resolve_settings
from skyvigil.neo import detect
from skyvigil.neo.detectors import SHIPPED_VETTER, load_vetter
from skyvigil.neo.training.examples import Examples

TINY = ("size_px=128", "stars=40")


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def test_examples_depend_on_index_and_not_on_worker():
    examples = Examples(resolve_settings("neo/train", {"size_px": 192, "device": "cpu"}), 0, 4)
    expected_features = [examples[index].track_features for index in range(4)]
    assert len({float(features.sum()) for features in expected_features}) == 4
    for features, batch in zip(expected_features, examples.create_loader(2), strict=True):
        torch.testing.assert_close(batch.track_features, features, atol=0.02, rtol=0)


def test_network_trained_from_scratch_accepts_real_tracklets(run, frames):
    output = run("neo", "train", *TINY, "sequences=30", "batch_size=48", "out=model")
    assert "a second" in output
    assert read_metrics("model")["log_loss"] < 0.6
    assert read_metrics("model")["simulator_share_of_time"] < 0.5
    assert set(detect(frames, checkpoint="model")["tracklet"]) == {1, 2, 3}


def test_fine_tuning_on_user_frames_starts_from_shipped_weights(run, frames):
    run("neo", "train", frames, *TINY, "sequences=10", "batch_size=16", "out=model")
    tuned, shipped = (
        load_vetter(path)[0].direct.weight for path in (Path("model"), SHIPPED_VETTER)
    )
    assert 0 < (tuned - shipped).abs().max() < 0.01
    assert SHIPPED_VETTER.stat().st_size < 2e6


@pytest.mark.parametrize(("count", "features"), [(3, 75), (4, 100)])
def test_the_svm_tries_three_kernels_and_exports(run, frames, count, features):
    arguments = "min_snr=10", "max_false=30"
    run(
        "neo",
        "train",
        "model=svm",
        *TINY,
        *arguments,
        "sequences=12",
        f"frames={count}",
        "out=model",
    )
    kernels = read_metrics("model")["kernels"]
    assert list(kernels) == ["linear", "chi2", "rbf"]
    assert min(result["accuracy"] for result in kernels.values()) > 0.85
    assert load_vetter(Path("model"))[0].machine.vectors.shape[1] == features
    if count == 4:
        run("neo", "export", "checkpoint=model", "out=export")
        expected, actual = (
            detect(frames, checkpoint=path) for path in ("model", "export/model.pt")
        )
        assert len(expected) >= 10
        np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-3)


def test_shipped_vetter_classifies_out_of_distribution_candidates(run):
    run("neo", "evaluate", "experiment=vetting", "sequences=16", "min_snr=12", "out=study")
    assert read_metrics("study")["real_kept"] > 0.95
    assert read_metrics("study")["false_removed"] > 0.75


def test_the_stages_study_shows_false_positives_falling(run):
    thresholds = "default_thresholds=[3.5,6]", "classic_thresholds=[2,4]"
    run("neo", "evaluate", "experiment=stages", *TINY, *thresholds, "sequences=2", "out=study")
    result = read_metrics("study")["default, 3 of 4 frames"]
    false_counts = [
        result[stage]["false"][0] for stage in ("thresholding", "differencing", "vetting")
    ]
    assert false_counts[0] > false_counts[1] > false_counts[2]
    assert result["differencing"]["found"][0] >= result["differencing"]["found"][1] > 0.3
    assert {"radius_m", "distance_au", "snr", "rajan_snr"} <= set(result)


def test_detection_improves_with_aperture_and_proximity(run):
    cases = "distances_au=[0.1,0.5]", "sequences=1"
    run(
        "neo",
        "evaluate",
        "experiment=rajan",
        "sequences=2",
        "radii_m=[30]",
        "distances_au=[0.15,0.5]",
        "out=rajan",
    )
    near, far = read_metrics("rajan")["cases"]
    assert near["default"] > 0.7 > 0.1 > far["default"]
    run(
        "neo",
        "evaluate",
        "experiment=reach",
        *cases,
        "apertures_m=[0.2,1]",
        "movers=45",
        "out=reach",
    )
    small, large = read_metrics("reach")["radius_m"]
    assert large[0] < small[0] < small[1]
    assert large[1] < small[1]


def test_threshold_regression_is_scored_on_held_out_telescopes(run):
    thresholds = "default_thresholds=[4]", "classic_thresholds=[3,8]"
    sizes = "telescopes=15", "size_px=96", "movers=5"
    assert "On 5 others" in run(
        "neo", "evaluate", "experiment=threshold", *thresholds, *sizes, "out=o"
    )
    classic = read_metrics("o")["classic"]
    assert len(classic["coefficients"]) == 7
    # With one threshold to choose from, the regression must be that constant, with no error.
    default = read_metrics("o")["default"]
    assert list(default["coefficients"].values()) == pytest.approx([4, 0, 0, 0, 0, 0, 0], abs=1e-3)
    assert default["rms_error"] < 1e-3 and default["f1_predicted"] > 0.3
