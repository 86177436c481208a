"""The whole detector on simulated sequences."""

import dataclasses
import math

import pytest
import torch
from neo_helpers import replace_times, score_detector

from skyvigil.io.errors import UserError
from skyvigil.neo import build_detector
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.simulation.rendering import add_sources, flux_per_snr
from skyvigil.neo.simulation.sequences import simulate

BASE = {"size_px": 384, "stars": 150, "movers": 4, "min_snr": 15, "seed": 11}
CASES = {
    "three frames": {"frames": 3},
    "hundred frames": {"frames": 100, "size_px": 160, "stars": 40, "movers": 2},
    "slow": {"min_travel_px": 4, "max_travel_px": 7, "frames": 12, "max_snr": 300},
    "fast": {"min_travel_px": 150, "max_travel_px": 250, "exposure_s": 5},
    "trailed": {
        "min_travel_px": 150,
        "max_travel_px": 200,
        "exposure_s": 300,
        "min_snr": 60,
        "max_snr": 100,
    },
    "undersampled": {"fwhm_px": 1.4},
    "oversampled": {"fwhm_px": 8, "stars": 50, "min_travel_px": 40},
    "any rotation": {"rotation_deg": 180, "dither_px": 40, "wcs": False, "movers": 3},
    "no dither": {"dither_px": 0, "rotation_deg": 0},
    "defects": {"hot_pixel_fraction": 0.02, "cosmic_rays_per_megapixel": 300},
    "crowded": {"stars": 2000, "min_snr": 30},
    "saturated": {"min_snr": 3000, "max_snr": 9000, "min_travel_px": 40, "movers": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_every_mover_is_found_once(case):
    made = simulate(**BASE | CASES[case])
    result = score_detector(made.sequence, made.truth)
    assert (result.detected_names, result.false_count) == (made.truth.names, 0)
    assert result.errors_px.median() < 0.5


def with_mover(made, draw, **motion):
    """Draw one object on a sequence without dither, and return its truth."""
    times = torch.tensor([frame.mjd for frame in made.sequence.frames], dtype=torch.float64)
    phase = ((times - times[0]) / (times[-1] - times[0]))[:, None]
    xy = (
        90
        + phase * torch.tensor(motion["travel"])
        + motion.get("bow", 0) * 4 * phase * (1 - phase) * torch.tensor([0, 1])
    )
    for t, image in enumerate(made.sequence.pixels):
        draw(t, image, xy[t : t + 1])
    return Truth(["it"], xy[None], torch.ones(1, len(xy), dtype=torch.bool))


def still(**options):
    return simulate(
        **BASE | {"movers": 0, "dither_px": 0, "rotation_deg": 0, "exposure_s": 1} | options
    )


def source(image, xy, snr, fwhm_px=3.0):
    place = torch.view_as_complex(xy.contiguous())[None]
    add_sources(image[None], place, snr * flux_per_snr(fwhm_px, 33.0), fwhm_px)


def test_a_comet_is_found_and_called_fuzzy():
    made = still()
    truth = with_mover(made, lambda t, image, xy: source(image, xy, 60, 8.0), travel=[50, 30])
    result = score_detector(made.sequence, truth)
    assert (result.detected_names, result.false_count, result.findings.shape.tolist()) == (
        ["it"],
        0,
        [2],
    )


def test_a_mover_may_miss_a_frame_and_cross_a_star():
    made = still(frames=6)
    truth = with_mover(made, lambda t, image, xy: source(image, xy, 20 * (t != 1)), travel=[80, 10])
    for image in made.sequence.pixels:
        source(image, truth.xy[0, 3:4] + 1, 100)
    result = score_detector(made.sequence, truth)
    assert (result.detected_names, result.false_count) == (["it"], 0)
    assert 1 not in result.findings.frame


def test_a_bent_track_keeps_all_its_detections():
    made = still(frames=10)
    truth = with_mover(made, lambda t, image, xy: source(image, xy, 80), travel=[260, 0], bow=1.2)
    result = score_detector(made.sequence, truth)
    assert (result.detected_names, len(result.findings.frame)) == (["it"], 10)


def drifting(made, step_px):
    """Slide the sky across the detector at a steady rate."""
    pixels = torch.stack(
        [
            image[:300, step_px * t : 300 + step_px * t]
            for t, image in enumerate(made.sequence.pixels)
        ]
    )
    frames = [
        dataclasses.replace(frame, solution=None, mjd=61000 + t / 100)
        for t, frame in enumerate(made.sequence.frames)
    ]
    return dataclasses.replace(made.sequence, pixels=pixels, frames=frames)


def test_hot_clusters_are_not_movers_when_the_telescope_drifts():
    made = still(frames=8)
    sequence = drifting(made, 5)
    for k in range(12):
        sequence.pixels[:, 20 + 20 * k : 22 + 20 * k, 30 + 19 * k : 32 + 19 * k] += 100 * (k + 1)
    assert score_detector(sequence, made.truth).false_count == 0


@pytest.mark.parametrize("trail_px", [1, 5])
def test_a_target_that_the_telescope_follows_is_found(trail_px):
    sequence = drifting(still(frames=8), 5)
    sequence.pixels = sum(sequence.pixels.roll(k, 2) for k in range(trail_px)) / trail_px
    sequence.pixels += 30 * torch.randn(8, 300, 300, generator=torch.Generator().manual_seed(0))
    xy = torch.tensor([[140.3, 151.6]], dtype=torch.float64)
    for image in sequence.pixels:
        source(image, xy, 100)
    assert score_detector(
        sequence, Truth(["it"], xy.expand(1, 8, 2), torch.ones(1, 8, dtype=torch.bool))
    ).detected_names == ["it"]


@pytest.mark.parametrize(
    "options", [{"frames": 3}, {"frames": 4, "stars": 4000}, {"frames": 30, "size_px": 200}]
)
def test_chance_makes_almost_no_tracklets(options):
    runs = [
        simulate(**BASE | {"movers": 0, "cosmic_rays_per_megapixel": 200, "seed": seed} | options)
        for seed in range(5)
    ]
    assert sum(score_detector(made.sequence, made.truth).false_count for made in runs) <= 1


def test_a_frame_of_another_field_or_of_cloud_is_dropped():
    made = simulate(**BASE | {"frames": 6, "wcs": False})
    made.sequence.pixels[2] = simulate(**BASE | {"stars": 900, "seed": 5}).sequence.pixels[0]
    made.sequence.pixels[4] = simulate(**BASE | {"stars": 0, "movers": 0}).sequence.pixels[0]
    result = score_detector(made.sequence, made.truth)
    assert result.findings.used.tolist() == [True, True, False, True, False, True]
    assert result.detected_names == made.truth.names and not result.false_count


@pytest.mark.parametrize("seconds", [[0, 40, 80, 3000], [0, 30, 60, 90, 120, 3000, 3030, 3060]])
def test_a_bright_mover_is_found_from_bursts(seconds):
    made = still(frames=len(seconds))
    made = dataclasses.replace(
        made, sequence=replace_times(made.sequence, [61000 + s / 86400 for s in seconds])
    )
    truth = with_mover(made, lambda t, image, xy: source(image, xy, 60), travel=[35, 12])
    result = score_detector(made.sequence, truth)
    assert (result.detected_names, result.false_count, len(result.findings.frame)) == (
        ["it"],
        0,
        len(seconds),
    )


def test_wide_bad_columns_do_not_capture_the_registration():
    made = simulate(**BASE | {"stars": 60, "wcs": False})
    made.sequence.pixels[:, :, 20:23] += 3000
    made.sequence.pixels[:, 360:362, :150] += 3000
    result = score_detector(made.sequence, made.truth)
    assert (result.detected_names, result.false_count) == (made.truth.names, 0)


def test_starless_frames_need_align_false():
    made = still(stars=0, movers=2, wcs=False)
    with pytest.raises(UserError, match="align=false"):
        score_detector(made.sequence, made.truth)
    assert score_detector(made.sequence, made.truth, align=False).detected_names == made.truth.names


@pytest.mark.parametrize("scale", [1e-19, 1e15])
def test_the_unit_of_the_pixels_does_not_matter(scale):
    made = simulate(**BASE)
    plain = score_detector(made.sequence, made.truth).findings
    scaled = score_detector(
        dataclasses.replace(made.sequence, pixels=made.sequence.pixels * scale), made.truth
    ).findings
    torch.testing.assert_close(scaled.xy, plain.xy, atol=0.02, rtol=0)
    torch.testing.assert_close(scaled.counts / scale, plain.counts, atol=0, rtol=0.02)


def test_reversed_time_reverses_the_motion():
    made = simulate(**BASE | {"movers": 1})
    backward = replace_times(made.sequence, [122000 - frame.mjd for frame in made.sequence.frames])
    velocities = [
        score_detector(s, made.truth).findings.velocity_px_per_hour
        for s in (made.sequence, backward)
    ]
    torch.testing.assert_close(velocities[0], -velocities[1], atol=0.5, rtol=0)


def test_rate_limits_hold():
    made = simulate(**BASE | {"min_travel_px": 40, "max_travel_px": 40})
    assert score_detector(
        made.sequence, made.truth, min_rate_px_per_hour=30, max_rate_px_per_hour=90
    ).detected_names
    assert not score_detector(made.sequence, made.truth, max_rate_px_per_hour=30).detected_names
    assert not score_detector(made.sequence, made.truth, min_rate_px_per_hour=90).detected_names


def test_classic_finds_bright_movers():
    made = still(stars=0, movers=4, frames=4)
    assert (
        score_detector(
            made.sequence, made.truth, method="classic", align=False, threshold_sigma=3
        ).detected_names
        == made.truth.names
    )


def test_classic_stops_at_its_limit_on_noise():
    made = still(stars=0, frames=4)
    findings = score_detector(
        made.sequence, made.truth, method="classic", align=False, max_tracks=2000
    ).findings
    assert (bool(findings.complete), int(findings.voted_tracks)) == (False, 2000)


@pytest.mark.parametrize("value", [0.0, 7.0, math.nan])
@pytest.mark.parametrize("align", [True, False])
def test_featureless_frames_give_nothing(value, align):
    findings = build_detector(align=align)(
        torch.full((3, 16, 40), value), torch.arange(3.0).double()
    )
    assert len(findings.tracklet) == 0


def test_float32_times_are_refused():
    with pytest.raises(ValueError, match="float64"):
        build_detector()(torch.zeros(3, 32, 32), torch.arange(3.0))


@pytest.mark.parametrize("method", ["default", "classic"])
def test_every_tensor_is_made_on_the_inputs_device(method):
    inputs = simulate(
        **BASE | {"frames": 12, "hot_pixel_fraction": 0.01, "rotation_deg": 90, "size_px": 200}
    ).sequence.detector_inputs(torch.device("cpu"))
    detector = build_detector(method=method)
    with torch.device("meta"):
        findings = detector(*inputs[:4])
    assert torch.equal(findings.xy, detector(*inputs[:4]).xy)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    sequence = simulate(**BASE).sequence
    cpu, cuda = (
        build_detector()(*sequence.detector_inputs(torch.device(name))) for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(cuda.xy.cpu(), cpu.xy, atol=0.05, rtol=0)
