"""Each frame's evidence for a faint moving source, at every place on the canvas."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .background import noise_at
from .differencing import resample
from .maps import apply_maps, warp_grid
from .pixels import working_pixels
from .scene import Matched, Scene, square_offsets, static_sky, template_weights


def blank(cube: Tensor, xy: Tensor, radius: Tensor, value: float) -> None:
    """Fill discs of `(K,)` radii about `(K, T, 2)` places in `(T, C, h, w)`, in cells."""
    if xy.shape[0] == 0:
        return
    offsets = square_offsets(math.ceil(float(radius.max())), xy.device)
    batch = max(1, (1 << 21) // (xy.shape[1] * offsets.shape[0]))
    for k in torch.arange(xy.shape[0], device=xy.device).split(batch):
        track, spot = (offsets.norm(2, 1) <= radius[k, None]).nonzero().unbind(1)
        x, y = (xy[k[track]] + offsets[spot, None]).round().long().unbind(2)
        inside = (x >= 0) & (x < cube.shape[3]) & (y >= 0) & (y < cube.shape[2])
        frame = torch.arange(xy.shape[1], device=xy.device).expand_as(x)
        cube[frame[inside], :, y[inside], x[inside]] = value


def filtered_cube(scene: Scene, matched: Matched, bounds: list[int], stride: int) -> Tensor:
    """`(T, 2, h, w)`: the filtered frames, and their noise over its usual value.

    `bounds` are left, top, right and bottom in cells, which are `stride` samples wide.
    """
    left, top, right, bottom = bounds
    count, device = scene.images.shape[0], scene.images.device
    cube = scene.images.new_empty([count, 2, bottom - top, right - left])
    side = max(96, int(math.sqrt(working_pixels(cube) / count))) // stride + 1
    for y in range(top, bottom, side):
        for x in range(left, right, side):
            edges = [x, y, min(x + side, right), min(y + side, bottom)]
            tile = resample(scene, matched, [edge * stride for edge in edges] + [0, count], True)
            values = tile.values.view(count, tile.height, tile.width)[:, ::stride, ::stride]
            cube[:, 0, y - top : edges[3] - top, x - left : edges[2] - left] = values
    xs = torch.linspace(left, right - 1, 2 + (right - left) // 48, device=device)
    ys = torch.linspace(top, bottom - 1, 2 + (bottom - top) // 48, device=device)
    xy = torch.cartesian_prod(ys, xs).flip(1).double() * stride * scene.step_px
    frames = torch.arange(count, device=device)[:, None]
    noise = noise_at(scene.noise, frames, apply_maps(scene.to_frame, xy))
    noise = (noise * (matched.noise_gain / matched.sigma)[:, None]).view(count, 1, -1, xs.shape[0])
    noise = F.avg_pool2d(noise, 3, 1, 1, count_include_pad=False)
    for t in range(count):
        cube[t, 1] = F.interpolate(
            noise[t : t + 1], [bottom - top, right - left], mode="bilinear", align_corners=True
        )[0, 0]
    return cube


def _confusion(values: Tensor, mix: Tensor, pool: Tensor, sigma: Tensor) -> Tensor:
    """The variance of what is static and too faint to see: what blank `(T, P)` samples share."""
    template, variance = static_sky(values, mix, pool, sigma)
    is_blank = (template.square() < 9.0 * variance) & (values.abs() < 4.0 * sigma[:, None])
    weight = is_blank / (variance * sigma[:, None].square()).nan_to_num(1.0)
    shared = (values * template * weight).nansum() / weight.sum()
    return shared.nan_to_num(0.0).clamp_min(0.0)


def weigh(cube: Tensor, time: Tensor, matched: Matched) -> None:
    """Turn `filtered_cube` into score times weight, and the weight squared, in place.

    A score has unit noise. The weight is 1 on blank sky, less on stars, and 0 where masked.
    """
    count, sigma = cube.shape[0], matched.sigma
    mix, pool = template_weights(time, sigma)
    confusion = _confusion(cube[:, 0, ::5, ::5].flatten(1), mix, pool, sigma)
    for strip in cube.split(max(1, working_pixels(cube) // (2 * count * cube.shape[3])), 2):
        values, local = strip[:, 0].flatten(1), strip[:, 1].flatten(1).square()
        template, variance = static_sky(values, mix, pool, sigma)
        # A template adds its own noise, so it is subtracted only as far as it shows something.
        star = (template * (local * variance).rsqrt_()).abs_().sub_(2.9).mul_(2.2).sigmoid_()
        share = star + (1 - star) * (confusion / (confusion + variance))
        doubt = (star * (1 - star)).mul_(0.5).add_(matched.mismatch[:, None].square() * 2)
        total = (share * variance).add_(sigma[:, None].square()).mul_(local)
        inverse = total.addcmul_(doubt.mul_(template), template).reciprocal_()
        excess = values - share.mul_(template)
        if count >= 8:
            # Where most frames stray, as on a ghost's edge, they show their own error.
            scatter = (excess.square() * inverse).clamp_max_(9.0).nanmean(0)
            inverse = inverse / (scatter - 3.0 * math.sqrt(2.0 / count)).clamp_min_(1.0).square_()
        inverse = inverse.mul_(sigma[:, None]).add_(0 * excess)
        strip[:, 0] = (excess * inverse).nan_to_num_(0.0, 0.0, 0.0).view_as(strip[:, 0])
        strip[:, 1] = (inverse * sigma[:, None]).nan_to_num_(0.0, 0.0, 0.0).view_as(strip[:, 0])


def _to_cube(
    cube: Tensor, maps: Tensor, x: Tensor, y: Tensor, corner: Tensor, cell_px: float
) -> Tensor:
    """`(B, C, h, w)` sampled where `maps` put the columns `x` and rows `y`, in pixels."""
    in_cells = torch.cat([maps[:, :2], (maps[:, 2:3] - corner) / cell_px, maps[:, 3:] / cell_px], 1)
    return F.grid_sample(
        cube, warp_grid(in_cells, x, y, cube.shape[2], cube.shape[3]), align_corners=True
    )


def remove_pattern(cube: Tensor, scene: Scene, bounds: list[int], cell_px: float) -> None:
    """Subtract from weighed frames what they share on the detector's pixels, where they share any.

    Warm pixels and dust too faint for one frame add up when the telescope drifts.
    """
    count, device = cube.shape[0], cube.device
    edges = torch.tensor(bounds, dtype=torch.float64, device=device).view(2, 2) * cell_px
    outline = apply_maps(scene.to_frame, torch.cartesian_prod(edges[:, 0], edges[:, 1])).flatten(
        0, 1
    )
    low = outline.amin(0).clamp_min(0)
    high = torch.minimum(
        outline.amax(0), torch.tensor([scene.images.shape[2], scene.images.shape[1]], device=device)
    )
    x, y = [
        torch.arange(max(2, int((high[k] - low[k]) / cell_px)), device=device) * cell_px + low[k]
        for k in range(2)
    ]
    sparse = max(3, x.shape[0] // 100)
    trial = _to_cube(
        cube[:, :1], scene.to_canvas, x[::sparse], y[::sparse], edges[0], cell_px
    ).clamp(-4.0, 4.0)
    if float(trial.sum(0).square().sum()) <= 1.12 * float(trial.square().sum()):
        return

    total = cube.new_zeros([1, 2, y.shape[0], x.shape[0]])
    for t in range(count):
        total += _to_cube(
            cube[t : t + 1].clamp(-4.0, 4.0), scene.to_canvas[t : t + 1], x, y, edges[0], cell_px
        )
    columns = torch.arange(bounds[0], bounds[2], device=device).double() * cell_px
    rows = torch.arange(bounds[1], bounds[3], device=device).double() * cell_px
    for t in range(count):
        own = _to_cube(
            cube[t : t + 1].clamp(-4.0, 4.0), scene.to_canvas[t : t + 1], x, y, edges[0], cell_px
        )
        others = _to_cube(total - own, scene.to_frame[t : t + 1], columns, rows, low, cell_px)[0]
        pattern = others[0] / (others[1] + 1) * cube[t, 1]
        gain = (pattern * cube[t, 0].clamp(-4.0, 4.0)).sum() / pattern.square().sum().clamp_min(
            1e-9
        )
        cube[t, 0] -= gain.clamp(0.0, 2.0) * pattern


def settle(cube: Tensor) -> None:
    """Level each weighed frame, and distrust places where a run of frames strays together."""
    for frame in cube.unbind(0):
        _level(frame[0], frame[1])
    for run in cube.chunk(4):
        sums = run[:, :, ::2, ::2].sum(0)
        stray = torch.stack([torch.minimum(sums[0].square(), 9.0 * sums[1]), sums[1]])[None]
        stray = F.avg_pool2d(
            F.avg_pool2d(stray, min(3, sums.shape[1], sums.shape[2]), ceil_mode=True), 3, 1, 1
        )
        trust = (stray[:, :1] / (stray[:, 1:] + 1e-3) - 0.4).clamp_min(1.0).pow(-2.0)
        run *= F.interpolate(trust, [cube.shape[2], cube.shape[3]], mode="bilinear")


def _level(score: Tensor, weight2: Tensor) -> None:
    """Take one frame's remaining sky out, and bring its noise to what the weights claim."""
    sums = torch.stack([score[::2, ::2].clamp(-3.0, 3.0), weight2[::2, ::2]])[None]
    sums = F.avg_pool2d(sums, min(14, sums.shape[2], sums.shape[3]), ceil_mode=True)
    sky = sums[:, :1] / (sums[:, 1:] + 0.05)
    sky = F.interpolate(sky, [score.shape[0], score.shape[1]], mode="bilinear")[0, 0]
    score.addcmul_(sky, weight2, value=-1)
    claimed = weight2[::2, ::2]
    # Clipped at 3 sigma, Gaussian noise keeps 0.995 of its variance.
    measured = torch.minimum(score[::2, ::2].square(), 9.0 * claimed).sum() / 0.995
    ratio = ((claimed.sum() + 100) / (measured + 100)).clamp(0.25, 2.0)
    score.mul_(ratio)
    weight2.mul_(ratio)


def neighbour_correlation(cube: Tensor) -> float:
    """Of the noise in cells side by side."""
    rows = cube[:, 0, :: 1 + cube.shape[0] * cube.shape[2] // 500].clamp(-3.0, 3.0)
    correlation = (rows[..., 1:] * rows[..., :-1]).sum() / rows.square().sum()
    return float(correlation.nan_to_num(0.75).clamp(0.3, 0.97))
