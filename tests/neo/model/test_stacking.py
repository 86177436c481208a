"""Shift-and-stack, and the sweep under it."""

import math

import pytest
import torch
from neo_helpers import replace_times, score_detector

from skyvigil.io.errors import UserError
from skyvigil.neo import build_detector
from skyvigil.neo.model.sweeping import make_plan, sweep
from skyvigil.neo.simulation.sequences import simulate

FIELD = {"size_px": 320, "stars": 100, "min_travel_px": 15, "max_travel_px": 55, "wcs": False}


def faint(frames, stacked_snr, **options):
    snr = stacked_snr / math.sqrt(frames)
    return simulate(**FIELD | {"frames": frames, "min_snr": snr, "max_snr": snr} | options)


@pytest.mark.parametrize("seed", range(6))
def test_the_sweep_finds_a_track_at_nearly_its_full_sum(seed):
    generator = torch.Generator().manual_seed(seed)
    count = [3, 4, 7, 16, 40, 90][seed]
    time = torch.rand(count, generator=generator, dtype=torch.float64).sort()[0]
    time = (time - time[0]) / (time[-1] - time[0]) - 0.5
    plan = make_plan(time, torch.rand(count, generator=generator) + 1, 2.2, 4.0, 40.0)
    velocity = 25 * (2 * torch.rand(2, generator=generator) - 1) + 2
    x, y = (torch.tensor([41.3, 35.6]) + velocity * plan.time.float()[:, None]).t()[
        :, :, None, None
    ]
    distance2 = (torch.arange(90) - x) ** 2 + (torch.arange(70)[:, None] - y) ** 2
    scores = 10 * plan.share[:, None, None] * (-distance2 / (4 * (2.2 / 2.355) ** 2)).exp()
    tracks = sweep(scores, plan, [0, 70], 5.0, 10.0)
    best = tracks[tracks[:, 4].argmax()]
    assert 7.5 < best[4] < 10.01
    assert best[:2].tolist() == pytest.approx([41.3, 35.6], abs=1.3)
    assert (best[2:4] - velocity).norm() < 3.5


@pytest.mark.parametrize("frames", [4, 32])
def test_movers_invisible_in_each_frame_are_found(frames):
    made = faint(frames, 8.5, movers=20, cadence_jitter=0.7, cosmic_rays_per_megapixel=200)
    stacked = score_detector(made.sequence, made.truth, search="stack")
    assert len(set(stacked.detected_names)) == len(stacked.detected_names) >= 14
    assert stacked.false_count <= 1
    assert stacked.errors_px.median() < 0.8
    assert (
        len(score_detector(made.sequence, made.truth, search="vote").detected_names)
        <= len(stacked.detected_names) - 5
    )


def test_the_flux_of_a_stacked_mover_is_right():
    made = faint(16, 12, movers=12, exposure_s=1)
    findings = score_detector(made.sequence, made.truth).findings
    counts = findings.counts[findings.shape[findings.tracklet] == 3]
    bright = simulate(**FIELD, frames=16, movers=12, exposure_s=1, min_snr=60, max_snr=60)
    reference = score_detector(bright.sequence, bright.truth).findings.counts.median() / 20
    assert counts.median().item() == pytest.approx(reference.item(), rel=0.15)


def test_the_stated_false_alarm_rate_holds_on_noise():
    options = {"search": "stack", "vet": False, "max_false": 3, "min_score": 0, "align": False}
    clean = {"movers": 0, "stars": 0, "dither_px": 0, "hot_pixel_fraction": 0, "rotation_deg": 0}
    runs = [faint(8, 1, seed=seed, cosmic_rays_per_megapixel=0, **clean) for seed in range(6)]
    assert (
        1
        <= sum(score_detector(made.sequence, made.truth, **options).false_count for made in runs)
        <= 27
    )


@pytest.mark.parametrize(
    "flaws",
    [
        {"pattern_noise": 1.0, "drift_px": 30, "dither_px": 0.5},
        {"stars": 2000, "seeing_change": 0.3, "variable_share": 0.2},
        {"satellites": 1.0, "ghosts": 4, "dust": 20, "spikes": True},
    ],
    ids=["drifting pattern", "crowded", "streaks and rings"],
)
def test_flaws_make_no_tracklets(flaws):
    runs = [faint(frames, 1, movers=0, seed=frames, **flaws) for frames in (4, 9, 20)]
    assert (
        sum(score_detector(made.sequence, made.truth, search="stack").false_count for made in runs)
        <= 1
    )


def test_a_bright_mover_is_reported_once_and_shuffled_times_give_nothing():
    made = simulate(**FIELD, frames=12, movers=6, min_snr=3, max_snr=2000)
    result = score_detector(made.sequence, made.truth, search="stack")
    assert (result.detected_names, result.false_count) == (made.truth.names, 0)
    times = [made.sequence.frames[5 * t % 12].mjd for t in range(12)]
    assert not len(score_detector(replace_times(made.sequence, times), made.truth).findings.score)


def test_tiles_give_what_the_whole_gives(monkeypatch):
    made = faint(8, 11, movers=25, size_px=600, stars=300)
    whole = score_detector(made.sequence, made.truth, search="stack")
    monkeypatch.setattr("skyvigil.neo.model.stacking.working_pixels", lambda like: 4096)
    tiled = score_detector(made.sequence, made.truth, search="stack")
    assert (
        len(set(tiled.detected_names))
        == len(tiled.detected_names)
        >= len(whole.detected_names) - 1
        >= 21
    )


def test_rate_limits_and_the_cost_decide_what_is_stacked():
    made = faint(8, 12, movers=4, min_travel_px=40, max_travel_px=40)
    limited = score_detector(made.sequence, made.truth, max_rate_px_per_hour=20)
    assert not limited.detected_names
    assert float(limited.findings.stack[1]) == pytest.approx(20)
    inputs = made.sequence.detector_inputs(torch.device("cpu"))
    for search, is_stacked in [("auto", False), ("stack", True)]:
        detector = build_detector(search=search)
        detector.stacker.auto_additions = 1e8
        assert bool(detector(*inputs).stack[2]) == is_stacked
    with pytest.raises(UserError, match="only votes"):
        build_detector(method="classic", search="stack")
