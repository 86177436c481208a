"""Checking linked tracks against the pixels, and refitting them to measured centroids."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .candidates import Candidates, merge, select
from .maps import apply_maps
from .photometry import Measures, cut_out, measure
from .scene import Matched, Scene
from .tracks import Fit, fit_tracks


class Linked(NamedTuple):
    """K tracks to confirm, best first."""

    path: Tensor  # (K, T, 2)
    velocity: Tensor  # (K, 2)
    member: Tensor  # (K, T) bool
    log_chance: Tensor  # (K,)


def _median(values: Tensor, member: Tensor) -> Tensor:
    return values.masked_fill(~member, float("nan")).nanmedian(1, keepdim=True)[0]


def _total_error(measures: Measures, matched: Matched) -> Tensor:
    return torch.hypot(measures.flux_error, measures.static_flux * matched.mismatch)


def _presence(
    measures: Measures, matched: Matched, member: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the object shows in most deep frames; the others' log evidence; how many could.

    A chance alignment of real things is bright in its members and absent from the rest.
    """
    expected = _median(measures.forced_flux / matched.transparency, member) * matched.transparency
    error = _total_error(measures, matched)
    telling = (expected > 3.0 * error) | (member & error.isfinite())
    shown = telling & (measures.forced_flux > 0.3 * expected)
    # Members were picked for being bright, so the others are held to less. The limits allow for
    # a frame that misses the object, or has something else in its place.
    needed, got = 0.7 * expected / error, measures.forced_flux / error
    evidence = (needed * (got - needed / 2)).clamp(-2.0, 4.5).masked_fill(member, 0.0)
    return shown.sum(1) >= 0.6 * telling.sum(1), evidence.nansum(1), (expected > 2.0 * error).sum(1)


def _misfit(
    scene: Scene, fit: Fit, xy: Tensor, error_px: Tensor, seen: Tensor
) -> tuple[Tensor, Tensor]:
    """Each centroid's squared miss in units of its error, and whether their sum is acceptable."""
    # Passing cloud moves a centroid along its trail, and clocks are only so good.
    trail_px = fit.velocity.norm(2, 1, keepdim=True) * scene.exposure
    variance = error_px.square() + (0.1 * scene.fwhm_px) ** 2 + (0.2 * trail_px).square()
    variance = variance + (0.002 * fit.arc_px[:, None]).square()
    miss2 = ((xy - fit.path).square().sum(2) / variance).masked_fill(~seen, 0.0)
    freedom = (2 * seen.sum(1) - 4).clamp_min(1)
    return miss2, miss2.sum(1) < 1.4 * freedom + 3.0 * (2.0 * freedom).sqrt()


def _is_ordered(fit: Fit, measures: Measures, seen: Tensor, chances: Tensor) -> Tensor:
    """Whether the detections' order along the arc is beyond luck, given `(K,)` frames to pick from.

    Something that flickers along a short line will fit steady motion in a few of many frames.
    """
    count = seen.sum(1).double()
    frames = torch.maximum(chances.double(), count)
    ways = (frames + 1).lgamma() - (count + 1).lgamma() - (frames - count + 1).lgamma()
    scatter = (fit.chi2 / (2 * count - 4).clamp_min(1)).clamp_min(1.0).sqrt() * _median(
        measures.error_px, seen
    )[:, 0]
    log_luck = ways + (count - 2) * (3.0 * scatter / fit.arc_px).log()
    # The more so if in the other frames it is not just faint, but close by and out of step.
    astray = (~seen & (measures.flux > 3.0 * measures.flux_error)).any(1)
    return (ways < 1.7) | (log_luck < -0.5 - 5.0 * astray)


class Confirmer(nn.Module):
    """Remeasures each track in every frame and marks those that behave like one moving object.

    Args:
        max_false: keep tracks that chance would make fewer times than this per sequence.
        max_evidence: the most by which frames without a detection may improve a track's odds.
        bend: how far a track may bow from a line, as a fraction of its length.
        min_motion_fwhm: the least distance from first to last detection, in units of the seeing.
    """

    def __init__(
        self, max_false: float, max_evidence: float, bend: float, min_motion_fwhm: float
    ) -> None:
        super().__init__()
        self.log_limit = math.log(max_false)
        self.max_log_evidence = math.log(max_evidence)
        self.bend = bend
        self.min_motion_fwhm = min_motion_fwhm

    def refit(
        self, scene: Scene, matched: Matched, measures: Measures, path: Tensor, member: Tensor
    ) -> tuple[Fit, Tensor, Tensor]:
        """Fit the good centroids; returns the fit, its frames, and whether it is straight."""
        xy = apply_maps(scene.to_canvas, measures.xy.transpose(0, 1)).transpose(0, 1)
        snr = measures.flux / _total_error(measures, matched)
        error = measures.error_px.nan_to_num(1e3, 1e3)
        miss = (xy - path).norm(2, 2)
        usable = (snr > torch.where(member, 2.5, 3.5)) & (miss < 4.0 * error + 1.2 * scene.fwhm_px)
        seen = usable & (member | (miss < 3.0 * error + 0.3 * scene.fwhm_px))
        fit = fit_tracks(xy, error, seen, scene.time, self.bend)
        for _ in range(2):
            miss = (xy - fit.path).norm(2, 2)
            scatter = _median(miss / error, seen).clamp_min(1.0)
            seen = usable & (
                miss < torch.maximum(3.5 * scatter * error, 0 * error + 0.15 * scene.fwhm_px)
            )
            fit = fit_tracks(xy, error, seen, scene.time, self.bend)
        # Among four or five points, one that a cosmic ray has pulled drags the median with it.
        miss2, straight = _misfit(scene, fit, xy, error, seen)
        worst = miss2 / (1 - (fit.path_error_px / error).square()).clamp_min(0.05)
        spoiled = (worst == worst.amax(1, keepdim=True)) & (~straight & (seen.sum(1) > 3))[:, None]
        seen = seen & ~spoiled
        fit = fit_tracks(xy, error, seen, scene.time, self.bend)
        return fit, seen, _misfit(scene, fit, xy, error, seen)[1]

    def confirm(self, scene: Scene, matched: Matched, linked: Linked, radius: int) -> Candidates:
        cutouts = cut_out(scene, matched, linked.path, linked.velocity, radius)
        measures = measure(scene, matched, cutouts, linked.member)
        fit, seen, straight = self.refit(scene, matched, measures, linked.path, linked.member)
        present, evidence, chances = _presence(measures, matched, linked.member)
        # Ghosts, dust rings and haze are fuzzy, and much commoner than comets.
        fuzzy = measures.shape == 2
        log_chance = linked.log_chance - evidence.clamp_max(self.max_log_evidence) + 2.0 * fuzzy
        misfit = fit.chi2 / (2 * seen.sum(1) - 4).clamp_min(1)
        spread = (fit.path_error_px.masked_fill(~seen, 0.0).amax(1)) * misfit.clamp_min(1.0).sqrt()
        size_px = scene.fwhm_px * (1.0 + 3.0 * fuzzy)
        moves = (fit.arc_px > self.min_motion_fwhm * size_px) & (fit.arc_px > 8.0 * spread)
        # It may cross stars, but a source that is never clear of one is that star's residual.
        margin = (6.0 * matched.mismatch).clamp(0.5, 1.0) + 1.5 * fuzzy[:, None]
        clear = seen & (measures.flux > margin * measures.static_flux)
        snr = measures.flux / measures.flux_error
        place = torch.stack([_median(axis, seen) for axis in measures.xy.unbind(2)], 2)
        wander = (
            (measures.xy - place).norm(2, 2).masked_fill(~seen, float("nan")).nanquantile(0.75, 1)
        )
        error_px = _median(measures.error_px, seen)[:, 0]
        follows = (wander < 0.3 * scene.fwhm_px + 2.0 * error_px) & (wander < 0.2 * fit.arc_px)
        # Only a bright source of the right shape can be a target that the telescope follows.
        believed = (_median(snr, seen)[:, 0] > 10) & (measures.sharpness < 1.3)
        checks = [
            present,
            moves,
            straight,
            _is_ordered(fit, measures, seen, chances),
            measures.sharpness < 1.35,
            measures.clutter < 0.45,
            clear.sum(1) >= (0.35 * seen.sum(1)).clamp_min(2),
            believed | ~follows,
        ]
        values = torch.stack([snr, measures.flux, measures.peak], 2)
        plausible = torch.stack(checks).all(0)
        found = Candidates(
            log_chance,
            seen,
            measures.xy,
            values,
            fit.path,
            fit.velocity,
            measures.shape,
            follows,
            plausible,
        )
        return select(
            [found],
            (seen.sum(1) >= 3)
            & (log_chance <= self.log_limit)
            & fit.path.isfinite().flatten(1).all(1),
        )

    def forward(self, scene: Scene, matched: Matched, linked: Linked) -> Candidates:
        """Confirm K > 0 tracks."""
        path, velocity, member, log_chance = linked
        trail_px = (velocity.norm(2, 1) * scene.exposure.max()).clamp_max(120.0)
        # Tracks of like trail length share a cut-out size.
        radii = (trail_px / 6).round().long() * 4 + math.ceil(2.5 * scene.fwhm_px) + 2
        sizes: list[int] = torch.unique(radii).tolist()
        parts: list[Candidates] = []
        for radius in sizes:
            batch = max(1, (1 << 19) // (path.shape[1] * (2 * radius + 1) * (2 * radius + 1)))
            for k in (radii == radius).nonzero()[:, 0].split(batch):
                some = Linked(path[k], velocity[k], member[k], log_chance[k])
                parts.append(self.confirm(scene, matched, some, radius))
        found = merge(parts, scene)
        # A telescope follows one target; several sources fixed on the detector are defects.
        if int((found.follows_detector & found.plausible).sum()) > 1:
            found.plausible.logical_and_(~found.follows_detector)
        return found
