"""The detector's parts against scipy, sep and numpy."""

import numpy as np
import pytest
import sep
import torch
from scipy import ndimage
from scipy.spatial import cKDTree

from skyvigil.neo.model import index, maps, voting
from skyvigil.neo.model.blobs import label_pixels
from skyvigil.neo.model.cleaning import Cleaner
from skyvigil.neo.model.pixels import pixels_above
from skyvigil.neo.model.stars import fwhm_of
from skyvigil.neo.model.tracks import first_claims, fit_tracks
from skyvigil.neo.simulation.sequences import simulate


def clean(frames):
    return Cleaner(False)(frames, torch.full([len(frames)], torch.nan), torch.arange(len(frames)))


@pytest.mark.parametrize("seed", range(6))
def test_components_equal_scipy(seed):
    mask = np.random.default_rng(seed).random((40, 50)) < 0.1 + 0.1 * seed
    expected, count = ndimage.label(mask, np.ones((3, 3)))
    y, x = np.nonzero(mask)
    order = np.random.default_rng(seed).permutation(len(x))
    labels = label_pixels(torch.tensor(x[order] - 20), torch.tensor(y[order] - 7)).numpy()
    assert labels.max() + 1 == count == len(set(zip(labels, expected[y, x][order], strict=True)))


@pytest.mark.parametrize("radius", [0.5, 4.0, 300.0])
def test_index_equals_a_kd_tree(radius):
    rng = np.random.default_rng(0)
    points, queries = rng.uniform(0, 100, (300, 2)), rng.uniform(-20, 120, (200, 2))
    query, point, _ = index.close_pairs(torch.tensor(points), torch.tensor(queries), radius)
    expected = cKDTree(points).query_ball_point(queries, radius)
    assert set(zip(query.tolist(), point.tolist(), strict=True)) == {
        (q, p) for q, near in enumerate(expected) for p in near
    }


@pytest.mark.parametrize("length", [0, 31, 64, 1001])
def test_pixels_above_equals_nonzero(length):
    values = torch.randn(length, generator=torch.Generator().manual_seed(length))
    assert torch.equal(pixels_above(values, 1.0), (values > 1).nonzero()[:, 0])


def test_a_map_and_its_grid_follow_a_distortion():
    lattice = maps.frame_lattice(200, 300, torch.device("cpu"))

    def distort(xy):
        return xy.flip(-1) + 1e-7 * (xy - 100) ** 3 + 5

    fitted = maps.fit_maps(lattice, distort(lattice))
    x, y = torch.tensor([3.0, 150.5]).double(), torch.tensor([7.0, 20.0, 190.0]).double()
    points = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)
    torch.testing.assert_close(maps.apply_maps(fitted, points), distort(points), atol=1e-6, rtol=0)
    expected = maps.to_unit_square(distort(points), 200, 300).float()
    torch.testing.assert_close(maps.warp_grid(fitted[None], x, y, 200, 300)[0], expected)


@pytest.mark.parametrize(("bend", "degree"), [(0.0, 1), (1e4, 2)])
def test_track_fit_equals_polyfit(bend, degree):
    rng = np.random.default_rng(1)
    time, error = np.sort(rng.uniform(-0.5, 0.5, 8)), rng.uniform(0.1, 1, 8)
    xy, member = rng.normal(size=(8, 2)) + 30 * time[:, None], np.arange(8) != 2
    fit = fit_tracks(
        *(torch.tensor(a)[None] for a in (xy, error, member)), torch.tensor(time), bend
    )
    expected = np.vander(time, degree + 1) @ np.polyfit(
        time[member], xy[member], degree, w=1 / error[member]
    )
    np.testing.assert_allclose(fit.path[0], expected, atol=1e-6)


def test_crossing_tracks_both_stay_and_a_duplicate_goes():
    owned = torch.tensor([[0, 1, 2, 3], [0, 1, 9, -1], [4, 5, 2, 7], [-1, 8, 9, 10]])
    assert first_claims(owned).tolist() == [0, 2, 3]


def test_frame_pairs_grow_linearly_and_include_neighbours():
    pairs = voting.frame_pairs(1000, exhaustive=False)
    assert len(pairs) < 4000
    assert {(t, t + 1) for t in range(999)} <= set(pairs)


def test_sky_noise_and_stars_agree_with_sep():
    frames = simulate(
        frames=3, movers=0, hot_pixel_fraction=0, cosmic_rays_per_megapixel=0
    ).sequence.pixels
    cleaned, stars = clean(frames)
    image = frames[0].numpy()
    sky = sep.Background(image)
    assert float(cleaned.noise[0].median()) == pytest.approx(sky.globalrms, rel=0.05)
    assert (
        np.nanmedian(np.abs(image - sky.back() - cleaned.images[0].numpy())) < 0.1 * sky.globalrms
    )
    found = sep.extract(image - sky.back(), 5, err=sky.globalrms)
    distances = cKDTree(np.c_[found["x"], found["y"]]).query(stars[0].xy[:20])[0]
    assert np.median(distances) < 0.1
    assert float(fwhm_of(cleaned.psf).median()) == pytest.approx(3.0, rel=0.2)


def test_defects_are_repaired_or_masked():
    frames = simulate(frames=3, size_px=200, stars=30, movers=0).sequence.pixels
    frames[0, 20, 30] += 5000
    frames[0, 60:66, 150] += 3000
    frames[0, 100, 100] = torch.nan
    frames[0, 120:160, 20:60] = torch.inf
    frames[0, 40:120, 180:183] = 65535
    image = clean(frames)[0].images[0]
    assert max(image[20, 30].abs(), image[60:66, 150].abs().max(), image[100, 100].abs()) < 150
    assert image[125:155, 25:55].isnan().all()
    assert image[45:115, 181].isnan().all()
