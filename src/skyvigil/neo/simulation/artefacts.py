"""What a real frame holds beside stars and movers. `noise` is that of one pixel of sky."""

import math

import torch
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.neo.simulation.rendering import Dice, add_points, add_trails


def _pixels(images: Tensor) -> tuple[Tensor, Tensor]:
    steps = torch.arange(images.shape[1], device=images.device).float()
    return steps, steps[:, None]


def add_sky(images: Tensor, dice: Dice, level: Tensor, settings: Settings) -> None:
    """`(T,)` levels, with a slope that differs from frame to frame."""
    x, y = (axis / images.shape[1] - 0.5 for axis in _pixels(images))
    tilt = settings["gradient"] * (0.7 * dice.directions(1) + 0.3 * dice.directions(len(images)))
    level, across, down = (each.float()[:, None, None] for each in (level, tilt.real, tilt.imag))
    images.add_(level * (1 + across * x)).add_(level * down * y)


def add_spikes(
    images: Tensor, dice: Dice, stars: Tensor, peaks: Tensor, fwhm: Tensor, noise: float
) -> None:
    """Diffraction spikes on `(T, N)` stars with high `(N,)` peaks, fixed in the detector's axes."""
    bright = (peaks > 300 * noise).nonzero()[:, 0]
    bright = bright[peaks[bright].argsort(descending=True)[:300]]
    edges = 3 * 1.5 ** torch.arange(9, device=images.device).double()
    middles, lengths = (edges[1:] + edges[:-1]) / 2, edges.diff()
    arms = (dice.directions(1) * stars.new_tensor([1, 1j, -1, -1j]))[:, None]
    place = stars[:, bright, None, None] + arms * middles
    flux = (0.03 * peaks[bright, None, None] * lengths / middles**2).expand(-1, 4, -1)
    seen = flux > 0.3 * noise * lengths
    trail = (arms * lengths).expand(len(bright), -1, -1)
    add_trails(images, place[:, seen], trail[seen], flux[seen], fwhm, math.inf)


def add_ghosts(images: Tensor, dice: Dice, count: int, shifts: Tensor, noise: float) -> None:
    """Rings of reflected starlight, which move against the pointing."""
    x, y = _pixels(images)
    for _ in range(count):
        radius, height = float(dice.decades(5, 70)), noise * float(dice.decades(0.5, 12))
        centre = dice.places(len(x) / 2, 1) + len(x) / 2 * (1 + 1j) - dice.uniform(0.3, 2) * shifts
        low = torch.view_as_real(centre).amin(0).sub(radius + 6).clamp(0, len(x)).long().tolist()
        high = torch.view_as_real(centre).amax(0).add(radius + 6).clamp(0, len(x)).long().tolist()
        across, down = (axis.float()[:, None, None] for axis in (centre.real, centre.imag))
        distance = torch.hypot(x[low[0] : high[0]] - across, y[low[1] : high[1]] - down)
        ring = (radius - distance).sigmoid() * (distance - 0.4 * radius).sigmoid()
        images[:, low[1] : high[1], low[0] : high[0]] += height * ring


def add_satellites(images: Tensor, dice: Dice, count: int, fwhm: Tensor, noise: float) -> None:
    """Streaks across single frames. A tumbling satellite's flickers."""
    size = images.shape[1]
    along = torch.arange(-size, size, 6.0, device=images.device)
    for t in dice.uniform(0, len(images), count).long().tolist():
        heading = dice.directions(1)
        place = dice.places(size / 2, 1) + size / 2 * (1 + 1j) + heading * along
        glint = 1 + dice.uniform(0, 1) * (along / dice.decades(2, 40)).sin()
        flux = 6 * noise * fwhm[t] * dice.decades(0.5, 40) * glint
        add_trails(images[t, None], place[None], 6 * heading, flux, fwhm[t], math.inf)


def add_hot_pixels(images: Tensor, dice: Dice, noise: float, settings: Settings) -> None:
    """Hot pixels and columns. A share of them flicker, or spill into a neighbour."""
    count, size, _ = images.shape
    hot = round(settings["hot_pixel_fraction"] * size**2)
    place, counts = (
        dice.places(size / 2, hot) + size / 2 * (1 + 1j),
        noise * dice.decades(3, 300, hot),
    )
    is_unruly = dice.uniform(0, 1, hot) < settings["unruly_share"]
    counts = counts * torch.where(is_unruly, dice.uniform(0, 1, count, hot), 1.0)
    add_points(images, place.expand(count, -1), counts)
    add_points(images, (place + dice.directions(hot)).expand(count, -1), 0.6 * counts * is_unruly)
    for _ in range(settings["hot_columns"]):
        column, first = dice.uniform(0, size, 2).long().tolist()
        images[:, max(0, 2 * first - size) :, column] += noise * float(dice.decades(1, 60))


def add_pattern(images: Tensor, dice: Dice, noise: float, settings: Settings) -> None:
    """What calibration would have removed: warm pixels and banding, and the shadows of dust."""
    count, size, _ = images.shape
    if settings["pattern_noise"]:
        pattern = 0.6 * dice.normal(size, size) + 0.5 * dice.normal(size, size).square()
        pattern += 0.1 * dice.normal(size) + 0.1 * dice.normal(size, 1)
        images.add_(pattern, alpha=noise * settings["pattern_noise"])
    x, y = _pixels(images)
    first, last = (noise * dice.uniform(-0.5, 1.5, 2)).tolist()
    depth = torch.linspace(first, last, count, device=images.device)[:, None, None]
    radius = float(dice.decades(4, 25))
    for left, top in dice.uniform(0, size, settings["dust"], 2).tolist():
        columns, rows = (
            slice(max(0, int(at - 2 * radius)), int(at + 2 * radius)) for at in (left, top)
        )
        distance = torch.hypot(x[columns] - left, y[rows] - top) / radius
        images[:, rows, columns] -= depth * (-12 * (distance - 1).square()).exp()


def add_cosmic_rays(images: Tensor, dice: Dice, noise: float, settings: Settings) -> None:
    count, size, _ = images.shape
    hits = round(settings["cosmic_rays_per_megapixel"] * size**2 / 1e6)
    start = dice.places(size / 2, count, hits, 1) + size / 2 * (1 + 1j)
    step = dice.uniform(0, 1, count, hits, 1) * dice.directions(count, hits, 1)
    ray = start + step * torch.arange(6, device=images.device)
    add_points(images, ray, noise * dice.uniform(5, 60, count, hits, 6))
