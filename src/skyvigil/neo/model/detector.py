"""The whole search, from raw frames to tracklets."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .blobs import BlobFinder, fixed_on_detector, select_blobs
from .candidates import Candidates, merge, no_candidates, select
from .cleaning import Cleaned, Cleaner
from .confirming import Confirmer, Linked
from .differencing import Differencer
from .input_validation import check_inputs
from .linking import Field, Linker, Tracks, survey
from .maps import apply_maps
from .pixels import spread_indices
from .registration import Alignment, Registrar
from .scene import Matched, Scene, match_frames, point_area_px2, typical_fwhm
from .stacking import Stacker
from .stars import Stars, fwhm_of
from .voting import Voter


class Findings(NamedTuple):
    """N detections of K tracklets (best first) in T frames (in the order given)."""

    tracklet: Tensor  # (N,) from 0
    frame: Tensor  # (N,)
    xy: Tensor  # (N, 2) zero-based pixels of that frame
    snr: Tensor  # (N,)
    counts: Tensor  # (N,) whole flux above the sky; 0 if saturated
    residual_px: Tensor  # (N, 2) from the fit, on the canvas
    score: Tensor  # (K,) probability that it is real
    log10_chance: Tensor  # (K,)
    path: Tensor  # (K, T, 2) the fit on the canvas at each used frame's time
    velocity_px_per_hour: Tensor  # (K, 2) on the canvas
    shape: Tensor  # (K,) 0 point, 1 trail, 2 fuzzy, 3 seen only in the stack
    used: Tensor  # (T,) whether the frame was registered
    stars: Tensor  # (T,) stars found
    matched_stars: Tensor  # (T,) 0 if the frame was placed without stars
    registration_error_px: Tensor  # (T,)
    fwhm_px: Tensor  # (T,)
    depth_counts: Tensor  # (T,) flux of a 5-sigma point source
    transparency: Tensor  # (T,) relative to the median frame
    candidates: Tensor  # (T,) detections before linking
    to_canvas: Tensor  # (T, 27, 2) maps for `apply_maps`
    to_frame: Tensor  # (T, 27, 2)
    voted_tracks: Tensor  # () tracks that had enough votes
    complete: Tensor  # () false if a limit on tracks or pairs cut the search short
    stack: Tensor  # (4,) least and greatest px per hour, tracks, SNR limit; zeros if not searched


class Registered(NamedTuple):
    """A sequence made ready to search. All but `order` is in time order."""

    order: Tensor  # (T,) the frames as given, by time
    cleaned: Cleaned
    stars: Tensor  # (T,) stars found
    alignment: Alignment
    scene: Scene | None  # of the registered frames; None if there are under three
    matched: Matched | None
    span_hours: float


class Proposed(NamedTuple):
    candidates: Candidates
    blobs: Tensor  # (T,) detections in each frame of the scene
    voted: int
    complete: bool
    stack: list[float]  # as in `Findings`


def _calibration_stars(stars: list[Stars], alignment: Alignment, used: Tensor) -> Tensor:
    """About 240 bright stars on the canvas, from frames spread through the sequence."""
    chosen: list[int] = used[spread_indices(used.shape[0], 4, used.device)].tolist()
    places = []
    for turn, t in enumerate(chosen):
        bright = stars[t].xy[: max(20, stars[t].xy.shape[0] // 2)]
        places.append(
            apply_maps(alignment.to_canvas[t], bright[turn :: max(2, bright.shape[0] // 60)])
        )
    return torch.cat(places)


def _scene(
    cleaned: Cleaned,
    alignment: Alignment,
    used: Tensor,
    hours: Tensor,
    exposure_s: Tensor,
    max_step_px: float,
) -> Scene:
    """The registered frames alone. `cleaned.images` is compacted in place, to spare a copy."""
    sources: list[int] = used.tolist()
    for target, source in enumerate(sources):
        if target != source:
            cleaned.images[target] = cleaned.images[source]
    span = (hours[-1] - hours[0]).clamp_min(1e-9)
    time = (hours - hours[0]) / span - 0.5
    fwhm_px = typical_fwhm(cleaned.psf[used])
    return Scene(
        cleaned.images[: len(sources)],
        cleaned.noise[used],
        cleaned.psf[used],
        alignment.to_frame[used],
        alignment.to_canvas[used],
        time,
        (exposure_s / 3600 / span).clamp(0.0, 0.5),
        fwhm_px,
        cleaned.peakiness,
        min(max(fwhm_px / 2.2, 1.0), max_step_px),
    )


class Detector(nn.Module):
    """Finds objects that move across a sequence of frames of one star field.

    `skyvigil.neo.build_detector` makes one from the settings in `conf/neo/method`.

    Args:
        confirm: remeasure and vet each track on the pixels. Without it a tracklet is its
            voted centres of gravity.
        vetter: gives candidates their log odds of being real.
        max_false, min_score: what a tracklet must meet.
        min_rate_px_per_hour, max_rate_px_per_hour: limits on the motion.
    """

    def __init__(
        self,
        cleaner: Cleaner,
        registrar: Registrar,
        differencer: Differencer,
        blob_finder: BlobFinder,
        voter: Voter,
        linker: Linker,
        confirmer: Confirmer,
        stacker: Stacker,
        vetter: nn.Module,
        confirm: bool,
        max_false: float,
        min_score: float,
        min_rate_px_per_hour: float,
        max_rate_px_per_hour: float,
    ) -> None:
        super().__init__()
        self.cleaner = cleaner
        self.registrar = registrar
        self.differencer = differencer
        self.blob_finder = blob_finder
        self.voter = voter
        self.linker = linker
        self.confirmer = confirmer
        self.stacker = stacker
        self.vetter = vetter
        self.confirm = confirm
        self.log_limit = math.log(max_false)
        self.min_score = float(min_score)
        self.min_rate_px_per_hour = float(min_rate_px_per_hour)
        self.max_rate_px_per_hour = float(max_rate_px_per_hour)

    def tracklets(self, scene: Scene, matched: Matched, field: Field, tracks: Tracks) -> Candidates:
        """The linked blobs as measured tracklets."""
        blob = tracks.blob
        fit = self.linker.fit(field, blob)
        if self.confirm:
            confirmed: Candidates = self.confirmer(
                scene, matched, Linked(fit.path, fit.velocity, blob >= 0, tracks.log_chance)
            )
            return confirmed
        xy = apply_maps(scene.to_frame, field.blobs.xy[blob.t()].double()).transpose(0, 1)
        snr = field.blobs.snr[blob]
        points = torch.zeros_like(blob[:, 0])
        values = torch.stack([snr, 0 * snr, 0 * snr], 2)
        return Candidates(
            tracks.log_chance,
            blob >= 0,
            xy,
            values,
            fit.path,
            fit.velocity,
            points,
            points > 0,
            points == 0,
        )

    def vote(
        self, scene: Scene, matched: Matched, slowest_px: float, fastest_px: float
    ) -> Proposed:
        """Candidates from the detections in single frames."""
        count = scene.time.shape[0]
        blobs = self.blob_finder(
            self.differencer(scene, matched), count, scene.fwhm_px, scene.step_px
        )
        if self.confirm and blobs.frame.shape[0] > 0:
            # Bright ones wait for `Confirmer`: the telescope may be following its target.
            blobs = select_blobs(blobs, ~fixed_on_detector(blobs, scene, matched) | (blobs.snr > 8))
        area_px2 = float(scene.images.shape[1] * scene.images.shape[2])
        voted = self.voter(blobs, scene.time, slowest_px, fastest_px, area_px2, scene.fwhm_px)
        found = no_candidates(scene.time)
        if voted.votes.shape[0] > 0:
            field = survey(blobs, scene.time, area_px2, scene.fwhm_px)
            tracks = self.linker(field, voted.pairs, voted.votes)
            if tracks.blob.shape[0] > 0:
                found = self.tracklets(scene, matched, field, tracks)
        sizes = torch.bincount(blobs.frame, minlength=count)
        return Proposed(found, sizes, voted.votes.shape[0], voted.complete, [0.0] * 4)

    def propose(self, scene: Scene, matched: Matched, span_hours: float) -> Proposed:
        """The candidates of voting and of the stack."""
        slowest_px = self.min_rate_px_per_hour * span_hours
        fastest_px = self.max_rate_px_per_hour * span_hours
        search = self.stacker.prepare(scene, matched, slowest_px, fastest_px)
        proposed = self.vote(scene, matched, slowest_px, fastest_px)
        if search is None:
            return proposed
        voted = proposed.candidates
        known = select([voted], voted.plausible & (voted.log_chance < -9.0))
        if known.shape.shape[0] > 0:
            known = select([known], self.vetter(scene, matched, known) > 0)
        stacked, depth = self.stacker(scene, matched, search, known)
        rate = search.cell_px / span_hours
        tracks = search.area * search.plan.blocks.shape[0] * search.plan.within.shape[0]
        stack = [search.slowest * rate, search.fastest * rate, tracks, depth]
        return Proposed(
            merge([voted, stacked], scene), proposed.blobs, proposed.voted, proposed.complete, stack
        )

    def accept(
        self, scene: Scene, matched: Matched, found: Candidates
    ) -> tuple[Candidates, Tensor]:
        """The tracklets among the candidates, best first, and their scores."""
        # Among many real tracklets, one more false one does less harm.
        sure = int((found.plausible & (found.log_chance < -7.0)).sum())
        limit = self.log_limit + math.log(min(1 + sure / 10, 10.0))
        found = select([found], found.plausible & (found.log_chance <= max(limit, -0.7)))
        score = torch.zeros_like(found.log_chance)
        if score.shape[0] > 0:
            score = self.vetter(scene, matched, found).double().sigmoid()
        # Sure tracklets stay in the order of their chances, which rounding cannot upset.
        order = score.clamp_max(0.99).argsort(descending=True, stable=True)
        order = order[(score[order] >= self.min_score) & (found.log_chance[order] <= limit)]
        return select([found], order), score[order]

    def register(
        self,
        frames: Tensor,
        mjd: Tensor,
        exposure_s: Tensor | None = None,
        saturation: Tensor | None = None,
        sky: Tensor | None = None,
    ) -> Registered:
        """Clean, align and match the frames, given as for `forward`."""
        check_inputs(frames, mjd, exposure_s, saturation, sky)
        # Most operators lack unsigned kernels, and differences would wrap around.
        is_float = frames.dtype in [torch.float32, torch.float64]
        frames = (frames if is_float else frames.float()).contiguous()
        unknown = torch.full_like(mjd, float("nan"))
        order = mjd.argsort(stable=True)
        exposures = unknown if exposure_s is None else exposure_s
        cleaned, stars = self.cleaner(frames, unknown if saturation is None else saturation, order)
        directions = unknown[:, None, None].expand(-1, 81, 3) if sky is None else sky[order]
        alignment = self.registrar(stars, directions, frames.shape[1], frames.shape[2])
        counts = torch.tensor([frame.xy.shape[0] for frame in stars], device=mjd.device)
        used = alignment.used.nonzero()[:, 0]
        if used.shape[0] < 3:
            return Registered(order, cleaned, counts, alignment, None, None, 1.0)
        hours = (mjd[order[used]] - mjd.min()) * 24
        # Well-sampled frames are differenced on fewer samples. Up to 4/3 px apart, bilinear
        # samples still draw evenly on all pixels, and under 2% of the signal-to-noise is lost.
        max_step_px = 4 / 3 if self.differencer.matched_filter else 1.0
        exposures = exposures[order[used]].double().nan_to_num(0.0)
        scene = _scene(cleaned, alignment, used, hours, exposures, max_step_px)
        matched = match_frames(scene, _calibration_stars(stars, alignment, used))
        span_hours = max(float(hours[-1] - hours[0]), 1e-9)
        return Registered(order, cleaned, counts, alignment, scene, matched, span_hours)

    def forward(
        self,
        frames: Tensor,
        mjd: Tensor,
        exposure_s: Tensor | None = None,
        saturation: Tensor | None = None,
        sky: Tensor | None = None,
    ) -> Findings:
        """Search a sequence.

        Args:
            frames: `(T, H, W)` raw counts of any integer or floating-point dtype, NaN where there
                are none, in any order.
            mjd: `(T,)` float64 mid-exposure times in days.
            exposure_s: `(T,)`; it predicts the length of trails.
            saturation: `(T,)` counts, NaN where unknown.
            sky: `(T, 81, 3)` float64 unit vectors toward the pixels of `frame_lattice`, NaN for a
                frame without a WCS.
        """
        order, cleaned, stars, alignment, scene, matched, span_hours = self.register(
            frames, mjd, exposure_s, saturation, sky
        )
        count, used = frames.shape[0], alignment.used.nonzero()[:, 0]
        given, per_frame = order[used], mjd.new_zeros([3, count])
        found, score = no_candidates(mjd), mjd[:0]
        proposed = Proposed(found, used, 0, True, [0.0] * 4)
        if scene is not None and matched is not None:
            proposed = self.propose(scene, matched, span_hours)
            found, score = self.accept(scene, matched, proposed.candidates)
            noise = matched.sigma * matched.transparency * point_area_px2(scene.psf)
            depth = 5 * noise * cleaned.growth / cleaned.gain
            per_frame[:, given] = torch.stack(
                [depth, matched.transparency, proposed.blobs.float()]
            ).double()

        tracklet, column = found.seen.nonzero().unbind(1)
        xy, values, at = found.xy[tracklet, column], found.values[tracklet, column], used[column]
        canvas = apply_maps(alignment.to_canvas[at], xy[:, None])[:, 0]
        path = mjd.new_zeros([found.shape.shape[0], count, 2])
        if found.shape.shape[0] > 0:
            path[:, given] = found.path
        back = order.argsort()
        return Findings(
            tracklet,
            given[column],
            xy,
            values[:, 0],
            values[:, 1] / cleaned.gain * cleaned.growth * (values[:, 2] < cleaned.saturation[at]),
            canvas - found.path[tracklet, column],
            score,
            (found.log_chance / math.log(10.0)).clamp_max(99.0),
            path,
            found.velocity / span_hours,
            found.shape,
            alignment.used[back],
            stars[back],
            alignment.matched[back],
            alignment.error_px[back],
            fwhm_of(cleaned.psf)[back],
            per_frame[0],
            per_frame[1],
            per_frame[2].long(),
            alignment.to_canvas[back],
            alignment.to_frame[back],
            torch.tensor(proposed.voted, device=mjd.device),
            torch.tensor(proposed.complete, device=mjd.device),
            torch.tensor(proposed.stack, device=mjd.device),
        )
