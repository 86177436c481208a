"""From voted pairs to one track per object, each with its expected number of chance rivals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .blobs import Blobs
from .index import Grid, build_grid, close_pairs, nearest
from .tracks import Fit, first_claims, fit_tracks


class Tracks(NamedTuple):
    blob: Tensor  # (K, T) the detection in each frame, or -1
    log_chance: Tensor  # (K,) natural log of the expected number of chance tracks as good


class Field(NamedTuple):
    """The detections, ready to be searched and counted."""

    blobs: Blobs
    grid: Grid
    corner: Tensor  # (2,) the greatest x and y; the least are the grid's origin
    time: Tensor  # (T,)
    ranked_flux: Tensor  # (T, M) each frame's fluxes, negated and sorted
    area_px2: float
    fwhm_px: float


def survey(blobs: Blobs, time: Tensor, area_px2: float, fwhm_px: float) -> Field:
    sizes = torch.bincount(blobs.frame, minlength=time.shape[0])
    rank = (
        torch.arange(blobs.frame.shape[0], device=time.device)
        - (sizes.cumsum(0) - sizes)[blobs.frame]
    )
    ranked = blobs.flux.new_full([time.shape[0], int(sizes.max())], float("inf"))
    ranked[blobs.frame, rank] = -blobs.flux
    grid = build_grid(blobs.xy, blobs.frame, time.shape[0], 3.0 * fwhm_px)
    return Field(blobs, grid, blobs.xy.amax(0), time, ranked.sort(1)[0], area_px2, fwhm_px)


def _faintest(field: Field, blob: Tensor) -> Tensor:
    return field.blobs.flux[blob].masked_fill(blob < 0, float("inf")).amin(1, keepdim=True)


def _density(field: Field, blob: Tensor) -> Tensor:
    """`(K, T)` detections per px^2 that are about as bright as each track's faintest."""
    limit = (-0.9 * _faintest(field, blob)).t().expand(field.time.shape[0], -1).contiguous()
    return (torch.searchsorted(field.ranked_flux, limit, right=True).t() + 1) / field.area_px2


def _local_density(field: Field, blob: Tensor) -> Tensor:
    """`(K, T)` density of comparable detections around each member, the track's own aside.

    Junk clusters: around bright stars in every frame, and along a satellite's streak in one.
    """
    track, frame = (blob >= 0).nonzero().unbind(1)
    centres = field.blobs.xy[blob[track, frame]]
    query, point, distance2 = close_pairs(field.blobs.xy, centres, 8.0 * field.fwhm_px)
    theirs = field.blobs.frame[point]
    rival = blob[track[query], theirs] != point
    rival = rival & (field.blobs.flux[point] > 0.7 * _faintest(field, blob)[track[query], 0])
    local = torch.zeros_like(centres[:, 0])
    for radius in [2.5 * field.fwhm_px, 8.0 * field.fwhm_px]:
        near = rival & (distance2 < radius**2)
        everywhere = torch.bincount(query[near], minlength=track.shape[0])
        here = torch.bincount(query[near & (theirs == frame[query])], minlength=track.shape[0])
        # A passing neighbour is no cluster.
        per_frame = torch.maximum((everywhere - 2) / blob.shape[1], here - 1.0)
        local = torch.maximum(local, per_frame / (math.pi * radius**2))
    return local.new_zeros(blob.shape).index_put_([track, frame], local)


def _independence(field: Field, blob: Tensor, fit: Fit) -> Tensor:
    """The `(K,)` share of a track's members that count as separate evidence.

    In a burst of frames one lasting artefact gives several detections at one place, so two bursts
    are little better than two points.
    """
    member = blob >= 0
    latest = torch.where(member, field.time, -9.0).cummax(1)[0]
    follows = member[:, 1:] & (latest[:, :-1] > -9.0)
    step_px = latest.diff(dim=1) * fit.velocity.norm(2, 1, keepdim=True)
    steps = follows.sum(1, keepdim=True).clamp_min(1)
    whole_px = (0.7 * fit.arc_px[:, None] / steps).clamp(1e-9, 1.5 * field.fwhm_px)
    whole_px = torch.minimum(whole_px, 6.0 * field.blobs.error_px[blob[:, 1:]])
    separate = (step_px / whole_px).clamp_max(1.0).square().masked_fill(~follows, 0.0).sum(1)
    # Lasting artefacts that are also bright and star-like are rare.
    least = ((field.blobs.snr[blob].masked_fill(~member, float("inf")).amin(1) - 7) / 20).clamp(
        0.05, 0.6
    )
    return torch.maximum((separate - 1) / (steps[:, 0] - 1).clamp_min(1), least)


def log_chance(field: Field, blob: Tensor, fit: Fit, density: Tensor) -> Tensor:
    """Log of the expected number of chance tracks as short, bright, complete and straight.

    Returns `(K, 2)`: that, and the same if every member were separate evidence, which ranks tracks.

    Poisson detections make area * pi * arc^2 * density^2 pairs. Each further member must fall in
    the chi-squared ball around the fit, and the members can be chosen in C(T, n) ways.
    """
    member = blob >= 0
    count, frames = member.sum(1).double(), float(blob.shape[1])
    free = (count - 2).clamp_min(0.5)
    per_member = (density * field.blobs.error_px[blob].square()).log().masked_fill(~member, 0.0)
    pairs = (field.area_px2 * math.pi * fit.arc_px.clamp_min(5.0 * field.fwhm_px).square()).log()
    ball = free * (math.pi * (fit.chi2 + free)).log() - (free + 1).lgamma()
    in_view = ((fit.path >= field.grid.origin) & (fit.path <= field.corner)).all(2)
    offered = (member | in_view).sum(1).double()
    ways = (offered + 1).lgamma() - (count + 1).lgamma() - (offered - count + 1).lgamma()
    # Many lengths, brightnesses and member counts are each given a try.
    tries = math.log(1.5 * (frames - 2))
    total = pairs + per_member.sum(1) + fit.log_freedom + ball + ways
    ends = pairs + 2 * density.log().masked_fill(~member, 0.0).sum(1) / count
    # Chance members differ in brightness; so, within limits, do real ones.
    logs = field.blobs.flux[blob].clamp_min(1e-30).log().masked_fill(~member, float("nan"))
    unsteady = ((logs - logs.nanmean(1, keepdim=True)).square().nanmean(1) / 0.25**2).clamp_max(
        3.0
    ) - 1
    both = torch.stack([ends + (total - ends) * _independence(field, blob, fit), total], 1)
    return (both + (tries + unsteady)[:, None]).masked_fill(count[:, None] < 3, float("inf"))


class Linker(nn.Module):
    """Grows each voted pair into a track, scores it against chance, and merges duplicates.

    Args:
        max_false: keep tracks that chance would make fewer times than this per sequence.
            Infinity keeps every voted track.
        bend: how far a track may bow from a line, as a fraction of its length.
        box_px: if not 0, a track's members are just those that voted for it, in a square this wide.
    """

    def __init__(self, max_false: float, bend: float, box_px: int) -> None:
        super().__init__()
        self.box_px = box_px
        self.log_limit = math.log(max_false)
        self.bend = bend

    def fit(self, field: Field, blob: Tensor) -> Fit:
        blobs = field.blobs
        return fit_tracks(blobs.xy[blob], blobs.error_px[blob], blob >= 0, field.time, self.bend)

    def gather(self, field: Field, blob: Tensor) -> Tensor:
        """Each frame's nearest detection, where it agrees with the fit to the present members."""
        fit = self.fit(field, blob)
        reach = (4.0 * fit.path_error_px.float() + field.fwhm_px).clamp_max(3.0 * field.fwhm_px)
        if self.box_px > 0:
            reach.fill_(0.71 * self.box_px)
        frames = torch.arange(blob.shape[1], device=blob.device).repeat(blob.shape[0])
        found = nearest(field.grid, fit.path.float().view(-1, 2), frames, reach.view(-1)).view(
            blob.shape
        )
        if self.box_px > 0:
            offset = (field.blobs.xy[found].round() - fit.path.round()).abs().amax(2)
            return found.masked_fill(offset > self.box_px // 2, -1)
        miss2 = (field.blobs.xy[found] - fit.path).square().sum(2)
        variance = field.blobs.error_px[found].square() + fit.path_error_px.square()
        # Far along an uncertain line anything fits; such frames wait for a better fit.
        sure = fit.path_error_px < 2.0 * field.fwhm_px
        return found.masked_fill((miss2 > 14.0 * variance) | ~sure, -1)

    def trim(self, field: Field, blob: Tensor) -> tuple[Tensor, Tensor]:
        """The best-scoring of each track and its brighter parts, with that score."""
        flux = field.blobs.flux[blob].masked_fill(blob < 0, float("nan"))
        best = log_chance(field, blob, self.fit(field, blob), _density(field, blob))
        whole = blob
        for share in [0.3, 0.7][: 2 if self.box_px == 0 else 0]:
            part = whole.masked_fill(flux < share * flux.nanmedian(1, keepdim=True)[0], -1)
            changed = (part != whole).any(1).nonzero()[:, 0]
            part = part[changed]
            score = log_chance(field, part, self.fit(field, part), _density(field, part))
            better = score[:, 1] < best[changed, 1]
            blob = blob.index_copy(0, changed[better], part[better])
            best = best.index_copy(0, changed[better], score[better])
        return blob, best

    def grow(self, field: Field, pairs: Tensor) -> Tracks:
        """The tracks of some pairs that pass, with the scores that rank them."""
        blob = pairs.new_full([pairs.shape[0], field.time.shape[0]], -1)
        blob.scatter_(1, field.blobs.frame[pairs], pairs)
        for _ in range(3 if blob.shape[1] > 4 and self.box_px == 0 else 1):
            blob = self.gather(field, blob)
            blob = blob[(blob >= 0).sum(1) >= 3]
        blob, score = self.trim(field, blob)
        keep = score[:, 0] <= self.log_limit
        return Tracks(blob[keep], score[keep, 1])

    def forward(self, field: Field, pairs: Tensor, votes: Tensor) -> Tracks:
        """Link `(K, 2)` pairs of blobs with their `(K,)` votes."""
        frames = field.time.shape[0]
        pairs = pairs[votes.argsort(descending=True, stable=True)]
        if frames > 10 and self.box_px == 0:
            # In a long sequence a real track has many detections, so each proposes only its best.
            rank = torch.arange(pairs.shape[0], device=pairs.device)[:, None].expand(-1, 2)
            best = torch.zeros_like(field.blobs.frame)
            best.scatter_reduce_(0, pairs.flatten(), rank.flatten(), "amin", include_self=False)
            pairs = pairs[(best[pairs] == rank).any(1)]
        owner = torch.full_like(field.blobs.frame, -1)
        found, scores = [pairs.new_zeros([0, frames])], [field.time.new_zeros([0])]
        batch = max(64, (1 << 14) // frames)
        while pairs.shape[0] > 0:
            tracks = self.grow(field, pairs[:batch])
            order = tracks.log_chance.argsort()
            kept = order[first_claims(tracks.blob[order])]
            found.append(tracks.blob[kept])
            scores.append(tracks.log_chance[kept])
            # A long track is proposed by hundreds of its own pairs; one of them is enough.
            members = tracks.blob[kept]
            owner[members[members >= 0]] = members.amax(1, keepdim=True).expand_as(members)[
                members >= 0
            ]
            pairs = pairs[batch:]
            owners = owner[pairs]
            pairs = pairs[(owners[:, 0] < 0) | (owners[:, 0] != owners[:, 1])]
            batch = min(2 * batch, max(64, (1 << 19) // frames))
        order = torch.cat(scores).argsort()
        blob = torch.cat(found)[order]
        blob = blob[first_claims(blob)]
        density = torch.maximum(_density(field, blob), _local_density(field, blob))
        score, order = log_chance(field, blob, self.fit(field, blob), density)[:, 0].sort()
        keep = score <= self.log_limit
        return Tracks(blob[order][keep], score[keep])
