import itertools
import json
import math
from pathlib import Path

import astropy.units as u
import pytest
import sep
import torch
from astropy.modeling.models import BlackBody

from skyvigil.io.errors import UserError
from skyvigil.neo.metrics import compute_rajan_snr
from skyvigil.neo.simulation import physics
from skyvigil.neo.simulation.rendering import add_sources, add_trails, trail_loss
from skyvigil.neo.simulation.sequences import simulate

BLANK = {"stars": 0, "hot_pixel_fraction": 0, "cosmic_rays_per_megapixel": 0, "gradient": 0}


def create_tensors(*values):
    return [torch.tensor([value], dtype=torch.float64) for value in values]


def test_ceres_has_its_published_magnitudes():
    """JPL's figures for Ceres, and Horizons' for 1 January 2000."""
    assert physics.absolute_magnitude(*create_tensors(469.7e3), 0.09).item() == pytest.approx(
        3.34, abs=0.05
    )
    geometry = create_tensors(3.34, 0.12, 2.551099, 2.263151, math.radians(22.5698))
    assert physics.apparent_magnitude(*geometry).item() == pytest.approx(8.27, abs=0.01)


def test_photon_rates_match_astropy_and_v_band_zero_point():
    microns = torch.linspace(6, 10, 2001).numpy() * u.um
    per_micron = u.W / u.m**2 / u.um / u.sr
    energy = BlackBody(300 * u.K)(microns).to_value(per_micron, u.spectral_density(microns))
    expected = (energy / microns.to_value(u.J, u.spectral())).mean() * 4
    actual = physics.photon_radiance(*create_tensors(300.0), physics.BANDS_M["thermal"])
    assert actual.item() == pytest.approx(expected, rel=2e-3)
    # V = 0 is about 1,000 photons per second, square centimetre and angstrom at 550 nm.
    assert physics.reflected_photons(
        *create_tensors(0.0), (549.5e-9, 550.5e-9)
    ).item() == pytest.approx(1e8, rel=0.08)


def test_an_asteroid_radiates_the_sunlight_that_it_absorbs():
    phase = (torch.arange(60, dtype=torch.float64) + 0.5) * math.pi / 60
    one, edges_m = torch.ones_like(phase), torch.logspace(-6, -3.3, 41).tolist()
    watts = 0
    for band in itertools.pairwise(edges_m):
        photons = physics.thermal_photons(50 * one, 0.1, 1.0, 1.3 * one, one, phase, band)
        over_sphere = (photons * phase.sin()).sum() * 2 * math.pi**2 / 60 * physics.AU_M**2
        watts += over_sphere * 1.98645e-25 / math.sqrt(band[0] * band[1])
    assert float(watts) == pytest.approx(0.9 * 1361 / 1.3**2 * math.pi * 50**2, rel=0.02)


@pytest.mark.parametrize("beta", [2.8, math.inf])
def test_sources_have_their_flux_shape_and_trail_loss(beta):
    images, position_xy = (
        torch.zeros(3, 1, 201, 201),
        torch.tensor([[100.3 + 99.6j]], dtype=torch.cdouble),
    )
    width, flux = create_tensors(4.0, 1e6)
    add_sources(images[0], position_xy, flux, width, beta)
    add_sources(images[1], position_xy, flux, width, beta, 0.2j)
    add_trails(images[2], position_xy, 0 * position_xy + 12, flux, width, beta)
    assert images.sum((1, 2, 3)).tolist() == pytest.approx([1e6] * 3, rel=0.005)
    [sheared] = sep.extract(images[1, 0].numpy(), 1000.0, filter_kernel=None)
    assert (sheared["x"], sheared["y"]) == pytest.approx((100.3, 99.6), abs=0.05)
    assert (sheared["a"] / sheared["b"], sheared["theta"]) == pytest.approx(
        (1.5, math.pi / 4), rel=0.05
    )
    loss = trail_loss(*create_tensors(12.0), 4.0, beta).item()
    assert float(images[2].norm() / images[0].norm()) == pytest.approx(loss, rel=0.03)


def test_a_physical_mover_has_the_magnitude_and_noise_that_its_telescope_implies():
    population = {
        "min_radius_m": 200,
        "max_radius_m": 200,
        "min_distance_au": 0.2,
        "max_distance_au": 0.2,
    }
    simulation = simulate(**BLANK, **population, aperture_m=0.5, sun_au=1.1, movers=1, size_px=200)
    image = simulation.sequence.pixels[0].numpy()
    sky = sep.Background(image)
    counts = sep.sum_circle(image - sky.globalback, *simulation.truth.xy[0, :1].t().numpy(), 15)[0][
        0
    ]
    absolute = physics.absolute_magnitude(*create_tensors(200.0), 0.15)
    expected = physics.apparent_magnitude(
        absolute, 0.15, *create_tensors(1.1, 0.2, math.radians(30))
    )
    assert simulation.headers[0]["MAGZP"] - 2.5 * math.log10(counts) == pytest.approx(
        expected.item(), abs=0.1
    )
    assert sky.globalrms == pytest.approx(math.sqrt(sky.globalback - 100 + 64), rel=0.05)
    assert compute_rajan_snr(simulation.sequence.pixels, simulation.truth.xy).item() > 2
    with pytest.raises(UserError, match="saturate"):
        simulate(aperture_m=2, band="thermal")


def test_varied_sequences_are_seeded_finite_and_on_their_device():
    options = {"varied": True, "size_px": 96, "frames": 4, "device": "cpu"}
    with torch.device("meta"):
        runs = [simulate(**options, seed=seed).sequence.pixels for seed in range(12)]
    assert all(pixels.isfinite().all() for pixels in runs)
    assert len({float(pixels.median()) for pixels in runs}) == 12
    assert runs[3].equal(simulate(**options, seed=3).sequence.pixels)


def test_injected_movers_give_a_completeness_curve(run, frames):
    arguments = "movers=40", "min_snr=1", "max_snr=12"
    assert "the 3 found there before" in run("neo", "simulate", frames, *arguments, "out=in")
    run("neo", "evaluate", "in", "baselines=false", "out=scored")
    scores = json.loads(Path("scored/metrics.json").read_text())["default"]
    assert scores["false_tracklets"] <= 1
    assert 2 < scores["by_snr"]["half_at_snr"] < 5
    assert "Completeness" in Path("scored/report.html").read_text(encoding="utf-8")
