"""Drawing sources on all the frames of a sequence at once. Places are complex: x + iy."""

import math

import torch
from torch import Tensor

MOFFAT_BETA = 3.5


class Dice:
    """Seeded random numbers on one device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator, self.device = torch.Generator(device).manual_seed(seed), device

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        draws = torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.device)
        return draws * (high - low) + low

    def decades(self, low: float, high: float, *shape: int) -> Tensor:
        """Uniform in the logarithm."""
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def places(self, half_side: float, *shape: int) -> Tensor:
        return torch.view_as_complex(self.uniform(-half_side, half_side, *shape, 2))

    def directions(self, *shape: int) -> Tensor:
        return torch.exp(1j * self.uniform(0, 2 * math.pi, *shape))

    def count(self, expected: float) -> int:
        return int(expected + self.uniform(0, 1))


def profile(radius2: Tensor, fwhm_px: Tensor | float, beta: float) -> Tensor:
    """A Moffat of unit flux at squared distances, or a Gaussian if `beta` is infinite."""
    if math.isinf(beta):
        width2 = fwhm_px**2 / (4 * math.log(2))
        return (radius2 / -width2).clamp_min_(-40).exp_().div_(math.pi * width2)
    core2 = fwhm_px**2 / (4 * (2 ** (1 / beta) - 1))
    return (radius2 / core2).add_(1).log_().mul_(-beta).exp_().mul_((beta - 1) / (math.pi * core2))


def flux_per_snr(fwhm_px: float, noise: float, beta: float = MOFFAT_BETA) -> float:
    """The flux of a point source whose matched-filter signal-to-noise ratio is 1."""
    steps = (torch.arange(-60.0, 61.0, device="cpu") + 0.25).square()
    return noise / float(profile(steps + steps[:, None], fwhm_px, beta).norm())


def trail_loss(trail_px: Tensor, fwhm_px: float, beta: float) -> Tensor:
    """`(N,)` matched-filter signal-to-noise ratios of trails, over that of a point."""
    variance = flux_per_snr(fwhm_px, 1.0, beta) ** 2 / (4 * math.pi)
    length = (trail_px / (2 * math.sqrt(variance))).clamp_min(1e-3)
    overlap = math.sqrt(math.pi) * length * length.erf() + (-length.square()).expm1()
    return overlap.sqrt() / length


def add_sources(
    images: Tensor,
    place: Tensor,
    flux: Tensor,
    fwhm_px: Tensor | float,
    beta: float = MOFFAT_BETA,
    shear: Tensor | complex = 0j,
) -> None:
    """Add sources at `(T, N)` places to `(T, H, W)` images. The other arguments broadcast.

    `shear` stretches a source by 1 + |shear| along half its angle, and squeezes it across.
    """
    count, height, width = images.shape
    frame = torch.arange(count, device=images.device)[:, None]
    given = [torch.as_tensor(v, device=images.device) for v in (place, flux, fwhm_px, shear, frame)]
    place, flux, fwhm, skew, frame = (each.flatten() for each in torch.broadcast_tensors(*given))
    # Wings are drawn out to about a count, which for most stars is a small stamp.
    heights = 2 * flux.clamp_min(1) / fwhm**2
    wings = 0.6 * heights.log().clamp_min(0).sqrt() if beta > 8 else 1.1 * heights ** (0.5 / beta)
    reach = (fwhm * wings.clamp_min(2.5) / (1 - skew.abs())).clamp_max(max(height, width) / 2)
    radii = (4 * 1.5 ** ((reach / 4).log() / math.log(1.5)).ceil()).ceil().long()
    outside = torch.maximum(
        (place.real - width / 2).abs() - width / 2, (place.imag - height / 2).abs() - height / 2
    )
    radii = radii * (outside < radii)
    for radius in radii[radii > 0].unique().tolist():
        steps = torch.arange(-radius, radius + 1, device=images.device)
        batch = max(1, (2**19 if images.is_cpu else 2**26) // len(steps) ** 2)
        for part in (radii == radius).nonzero()[:, 0].split(batch):
            centre = torch.view_as_real(place[part])[:, :, None]
            x, y = (centre.round().long() + steps).unbind(1)
            dx, dy = (x - centre[:, 0]).float()[:, None], (y - centre[:, 1]).float()[:, :, None]
            size, amount, plus, cross = (
                each[part, None, None].float() for each in (fwhm, flux, skew.real, skew.imag)
            )
            squeeze = plus.square() + cross.square()
            # Pixels off the frame are put out of the profile's reach.
            across = (1 + squeeze - 2 * plus) * dx * dx + 1e12 * ((x < 0) | (x >= width))[:, None]
            down = (1 + squeeze + 2 * plus) * dy * dy + 1e12 * ((y < 0) | (y >= height))[:, :, None]
            radius2 = (across + down).addcmul_(cross * dx, dy, value=-4)
            values = profile(radius2, size * (1 - squeeze).sqrt(), beta).mul_(
                amount * (1 - squeeze)
            )
            rows = frame[part, None] * height + y.clamp(0, height - 1)
            index = rows[:, :, None] * width + x.clamp(0, width - 1)[:, None]
            images.view(-1).index_add_(0, index.flatten(), values.flatten())


def add_trails(
    images: Tensor,
    place: Tensor,
    trail: Tensor,
    flux: Tensor,
    fwhm_px: Tensor,
    beta: float,
    shear: Tensor | complex = 0j,
) -> None:
    """`add_sources`, each smeared along its `(T, N)` `trail`."""
    place, trail, flux, fwhm_px = torch.broadcast_tensors(place, trail, flux, fwhm_px)
    slices = (2.5 * trail.abs() / fwhm_px).amax(0).clamp_max(400).long() + 1
    owner = torch.repeat_interleave(slices)
    step = torch.arange(len(owner), device=owner.device) - (slices.cumsum(0) - slices)[owner]
    along = (step + 0.5) / slices[owner] - 0.5
    smeared = place[:, owner] + trail[:, owner] * along
    add_sources(images, smeared, (flux / slices)[:, owner], fwhm_px[:, owner], beta, shear)


def add_points(images: Tensor, place: Tensor, counts: Tensor) -> None:
    """Add to the single pixels nearest `(T, ...)` places."""
    count, height, width = images.shape
    place, counts = (each.reshape(count, -1) for each in torch.broadcast_tensors(place, counts))
    x, y = torch.view_as_real(place).round().long().unbind(2)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    images.view(count, -1).scatter_add_(1, (y * width + x) * inside, (counts * inside).float())
