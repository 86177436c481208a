"""Vetters: each gives K candidates their `(K,)` log odds of being a real mover."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyvigil.heads.machine import KernelMachine

from .background import noise_at
from .candidates import Candidates, select
from .filters import warp
from .maps import linearise, to_unit_square
from .pixels import spread_indices, stamps, working_pixels
from .scene import Matched, Scene


class ChanceVetter(nn.Module):
    """The odds against a chance alignment, for a search without learning."""

    def forward(self, scene: Scene, matched: Matched, found: Candidates) -> Tensor:
        return -found.log_chance


def _grid(scene: Scene, path: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's pixel at `(K, T, 2)` canvas places, and `warp`'s grid of `(K, P, 2)` offsets."""
    height, width = scene.images.shape[1], scene.images.shape[2]
    place, jacobian = linearise(scene.to_frame, path.transpose(0, 1))
    jacobian = (to_unit_square(jacobian, height, width) + 1).float()
    return place, to_unit_square(place, height, width).float()[:, :, None] + offsets @ jacobian


def _stamps(scene: Scene, matched: Matched, found: Candidates, fine: int) -> Tensor:
    count, device = scene.images.shape[0], scene.images.device
    speed = found.velocity.norm(2, 1, keepdim=True).clamp_min(1e-9)
    along = found.velocity / speed
    length = ((0.7 * speed * scene.exposure.median()).square() + scene.fwhm_px**2).sqrt()
    axes = torch.stack(
        [along * length, torch.stack([-along[:, 1], along[:, 0]], 1) * scene.fwhm_px], 1
    )
    steps = (torch.arange(15 * fine, device=device) - (15 * fine - 1) / 2) / (3 * fine)
    offsets = torch.cartesian_prod(steps, steps).flip(1) @ axes.float()
    place, own = _grid(scene, found.path, offsets)
    scale = matched.transparency[:, None, None]
    views = [warp(scene.images, own) / scale]
    lag = max(1, count // 3)
    for turn in [lag, -lag]:
        grid = _grid(scene, found.path.roll(turn, 1), offsets)[1]
        views.append((warp(scene.images, grid) / scale).roll(-turn, 0))
    views.append(warp(scene.images, own.roll(count // 2, 0)).roll(-(count // 2), 0) / scale)
    frames = torch.arange(count, device=device)[:, None]
    noise = (
        noise_at(scene.noise, frames, place) * (matched.correlation / matched.transparency)[:, None]
    )
    # The sky of a cloudy frame is no witness.
    trust = [
        (matched.sigma / matched.sigma.roll(-turn, 0)).clamp_max(1.0)[:, None, None]
        for turn in [lag, -lag, count // 2]
    ]
    valid = (views[0] == views[0]).float()
    skies = [views[1].nan_to_num(0.0) * trust[0], views[2].nan_to_num(0.0) * trust[1]]
    value = views[0].nan_to_num(0.0)
    layers = [
        value,
        value - (skies[0] + skies[1]) / 2,
        skies[0] - skies[1],
        views[3].nan_to_num(0.0) * trust[2],
    ]
    weight = noise.reciprocal().square()
    quarter = torch.arange(4, device=device)[:, None]
    member = (frames.t() * 4 // count == quarter) | (frames.t() == quarter * count // 4)
    member = torch.cat([member, member.any(0, keepdim=True)]).float()
    total = (member @ weight)[:, :, None, None]
    layers.append(torch.ones_like(valid))
    layered = torch.stack(layers, 2) * (valid * weight[:, :, None])[:, :, None]
    sums = (member @ layered.flatten(1)).view(5, -1, 5, 15 * fine, 15 * fine).transpose(0, 1)
    sums = F.avg_pool2d(sums.flatten(0, 1), fine).view(-1, 5, 5, 15, 15)
    total = total.transpose(0, 1)[..., None]
    # In these units a source of one signal-to-noise ratio is as bright whatever the seeing.
    sigmas = sums[:, :, :4] * total.rsqrt() * (scene.fwhm_px / 6)
    soft = (sigmas.abs() + 1).log().copysign(sigmas)
    return torch.cat([soft, 1 - sums[:, :, 4:] / total], 2).nan_to_num(0.0, 0.0, 0.0)


def track_stamps(scene: Scene, matched: Matched, found: Candidates) -> Tensor:
    """`(K, 5, 5, 15, 15)` stacks along each track, for each quarter of the frames and for all.

    The motion is along +x, and a cell is a third of the FWHM. The layers are the frames; those less
    the same sky at other times; how those times differ; the same pixels at another time; and holes.
    """
    fine = math.ceil(scene.fwhm_px / 4.5)
    batch = max(1, working_pixels(scene.images) // (scene.images.shape[0] * 225 * fine * fine))
    numbers = torch.arange(found.shape.shape[0], device=found.shape.device)
    return torch.cat(
        [_stamps(scene, matched, select([found], k), fine) for k in numbers.split(batch)]
    )


def track_facts(scene: Scene, found: Candidates) -> Tensor:
    """`(K, 17)` of what the search already knows. The last is a term of the log odds."""
    chance, count = found.log_chance.float(), found.seen.shape[1]
    travel = found.velocity.norm(2, 1).float() / scene.fwhm_px
    snr = found.values[..., 0].masked_fill(~found.seen, float("nan"))
    ones = torch.ones_like(chance)
    # A marginal track is likelier to be real where other movers are common.
    is_sure = found.plausible & (chance < -9.0)
    company = (is_sure.sum() - is_sure.long() + 1).clamp_max(100).log()
    is_marginal = found.plausible & (chance > -7.0) & (chance < -0.7)
    doubtful = (is_marginal.sum() - is_marginal.long()).clamp_max(100)
    facts = [
        chance.clamp(-12.0, 12.0) / 4,
        (-chance).clamp(0.0, 300.0).log1p() / 2,
        found.plausible.float(),
        found.follows_detector.float(),
        (found.shape == 1).float(),
        (found.shape == 2).float(),
        (found.shape == 3).float(),
        found.seen.float().mean(1),
        (travel.clamp(0.5, 60.0) / 10).log(),
        (travel * float(scene.exposure.median())).clamp_max(6.0).log1p(),
        snr.nanmedian(1)[0].clamp(0.0, 300.0).log1p() / 2,
        snr.nan_to_num(1e3).amin(1).clamp(0.0, 300.0).log1p() / 2,
        snr.nan_to_num(0.0).amax(1).clamp(0.0, 300.0).log1p() / 2,
        ones * math.log(min(count, 40) / 8),
        ones * math.log(min(scene.fwhm_px, 6.0) / 3),
        doubtful.log1p() / 2,
        company,
    ]
    return torch.stack(facts, 1).nan_to_num(0.0)


class Layer(nn.Module):
    """A convolution or a dense layer, by its weight's shape. A checkpoint of it holds no
    private state of torch's.
    """

    def __init__(self, shape: list[int], stride: int = 1, activated: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) / math.sqrt(math.prod(shape[1:])))
        self.bias = nn.Parameter(torch.zeros(shape[0]))
        self.stride, self.activated = stride, activated

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 4:
            x = F.conv2d(x, self.weight, self.bias, self.stride)
        else:
            x = F.linear(x.flatten(1), self.weight, self.bias)
        return F.silu(x) if self.activated else x


class NetworkVetter(nn.Module):
    """A small convolutional network on `track_stamps`, for any number of frames."""

    calibration: Tensor  # (2,) slope and offset

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            Layer([16, 5, 3, 3]),
            Layer([24, 16, 3, 3], stride=2),
            Layer([32, 24, 3, 3]),
            Layer([48, 512]),
        )
        self.head = nn.Sequential(
            Layer([96, 4 * 48 + 16]), Layer([48, 96]), Layer([1, 48], activated=False)
        )
        self.direct = Layer([1, 16], activated=False)
        # It starts from the odds against chance.
        self.direct.weight.data.zero_()[0, 0] = -0.7
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def log_odds(self, cutouts: Tensor, facts: Tensor) -> Tensor:
        codes = self.encoder(cutouts.flatten(0, 1)).view(cutouts.shape[0], 5, -1)
        quarters, known = codes[:, :4], facts[:, :-1]
        pooled = torch.cat(
            [codes[:, 4], quarters.mean(1), quarters.amax(1), quarters.amin(1), known], 1
        )
        odds: Tensor = (self.head(pooled) + 3 * self.direct(known))[:, 0] + facts[:, -1]
        return odds * self.calibration[0] + self.calibration[1]

    def steady_odds(self, cutouts: Tensor, facts: Tensor) -> Tensor:
        """The mean for the track and for its reverse."""
        return (self.log_odds(cutouts, facts) + self.log_odds(cutouts.flip(3, 4), facts)) / 2

    def forward(self, scene: Scene, matched: Matched, found: Candidates) -> Tensor:
        odds = self.steady_odds(track_stamps(scene, matched, found), track_facts(scene, found))
        # No simulated telescope follows its target, so the network would take one for a defect.
        return torch.where(found.follows_detector, -found.log_chance.float(), odds)


def track_windows(scene: Scene, found: Candidates, frames: int) -> Tensor:
    """`(K, 25 * frames)`: 5x5 pixels about each place, as logs of sigmas above a floor."""
    chosen = spread_indices(scene.images.shape[0], frames, found.xy.device)
    chosen = chosen.repeat(frames)[:frames]
    place = linearise(scene.to_frame, found.path.transpose(0, 1))[0].transpose(0, 1)[:, chosen]
    frame = chosen.expand(place.shape[0], -1)
    x, y = place.round().long().reshape(-1, 2).unbind(1)
    windows = stamps(scene.images, frame.reshape(-1), x, y, 2).view(place.shape[0], frames, 25)
    sigmas = (windows / noise_at(scene.noise, frame, place)[:, :, None]).nan_to_num(0.0)
    return (sigmas + 3).clamp_min(0).log1p().flatten(1)


class WindowVetter(nn.Module):
    """The SVM of Rajan et al., on `track_windows`."""

    def __init__(self, machine: KernelMachine, frames: int) -> None:
        super().__init__()
        self.machine = machine
        self.frames = frames

    def forward(self, scene: Scene, matched: Matched, found: Candidates) -> Tensor:
        decision: Tensor = self.machine(track_windows(scene, found, self.frames))[:, 0]
        return decision * self.machine.sigmoids[0, 0] + self.machine.sigmoids[0, 1]
