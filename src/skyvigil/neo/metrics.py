"""Scoring tracklets against truth."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from skyvigil.neo.data.truth import Truth
from skyvigil.neo.model.index import build_grid, within
from skyvigil.neo.model.pixels import stamps


class Matches(NamedTuple):
    mover_index: Tensor  # (K,) index of the mover that each tracklet matches, or -1
    errors_px: Tensor  # distances of the true tracklets' detections from precise truth


def match_tracklets(
    tracklet: Tensor, frame: Tensor, xy: Tensor, truth: Truth, match_px: float
) -> Matches:
    """Match each tracklet to a mover in `truth`.

    A match requires more than half of the tracklet's detections, and at least two, to lie within
    `match_px` of the mover.
    """
    tracklet_count = int(tracklet.max()) + 1 if len(tracklet) else 0
    mover_index = tracklet.new_full([tracklet_count], -1)
    truth_xy = truth.xy.to(xy.device)
    mover, truth_frame = truth_xy[..., 0].isfinite().nonzero().unbind(1)
    if not tracklet_count or not len(mover):
        return Matches(mover_index, xy.new_zeros(0))
    grid = build_grid(truth_xy[mover, truth_frame], truth_frame, truth_xy.shape[1], match_px)
    row, point, _ = within(grid, xy, frame, torch.full_like(xy[:, 0], match_px))
    pairs, hit_counts = (tracklet[row] * len(truth_xy) + mover[point]).unique(return_counts=True)
    pair_tracklet, pair_mover = pairs // len(truth_xy), pairs % len(truth_xy)
    # Ignore frames in which the mover's true position is unknown.
    has_detection = torch.zeros(
        tracklet_count, truth_xy.shape[1], dtype=torch.bool, device=xy.device
    )
    has_detection[tracklet, frame] = True
    comparable_counts = (has_detection[pair_tracklet] & truth_xy[pair_mover, :, 0].isfinite()).sum(
        1
    )
    is_match = (2 * hit_counts > comparable_counts) & (hit_counts >= 2)
    best_key = torch.full_like(mover_index, -1).scatter_reduce_(
        0, pair_tracklet[is_match], (hit_counts * len(truth_xy) + pair_mover)[is_match], "amax"
    )
    mover_index = torch.where(best_key >= 0, best_key % len(truth_xy), -1)
    detection_mover = mover_index[tracklet]
    is_scored = (detection_mover >= 0) & truth.precise.to(xy.device)[detection_mover, frame]
    return Matches(mover_index, (xy - truth_xy[detection_mover, frame]).norm(dim=1)[is_scored])


class TrackletScores(Metric):
    """Counts of detected movers, false and repeated tracklets, and the median position error."""

    full_state_update = False
    counts: Tensor
    errors_px: list[Tensor]

    def __init__(self, match_px: float) -> None:
        super().__init__()
        self.match_px = match_px
        self.add_state("counts", torch.zeros(4, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("errors_px", [], dist_reduce_fx="cat")

    def update(self, tracklet: Tensor, frame: Tensor, xy: Tensor, truth: Truth) -> None:
        mover_index, errors_px = match_tracklets(tracklet, frame, xy, truth, self.match_px)
        matched_movers = mover_index[mover_index >= 0]
        detected_count = len(matched_movers.unique())
        self.counts += self.counts.new_tensor(
            [
                len(truth.names),
                detected_count,
                len(mover_index) - len(matched_movers),
                len(matched_movers) - detected_count,
            ]
        )
        self.errors_px.append(errors_px)

    def compute(self) -> dict[str, Tensor]:
        names = "movers", "found", "false_tracklets", "repeated_tracklets"
        scores = dict(zip(names, self.counts, strict=True))
        scores["completeness"] = scores["found"] / scores["movers"]
        return scores | {"median_error_px": dim_zero_cat(self.errors_px).median()}


def score_vetting(log_odds: Tensor, is_real: Tensor, passes_rules: Tensor) -> dict[str, Any]:
    """Score `(K,)` `log_odds` against `is_real`, on all candidates and where `passes_rules`."""

    def compute_scores(real: Tensor, false: Tensor) -> dict[str, Any]:
        threshold = real.sort()[0][int(0.005 * len(real))] if len(real) else 0.0
        masks = {
            "real_kept": real >= 0,
            "false_removed": false < 0,
            "false_removed_keeping_995": false < threshold,
        }
        counts = {"real": len(real), "false": len(false)}
        return counts | {k: round(float(v.sum()) / max(1, len(v)), 4) for k, v in masks.items()}

    loss = torch.nn.functional.binary_cross_entropy_with_logits(log_odds, is_real).nan_to_num()
    real = is_real > 0
    return compute_scores(log_odds[real], log_odds[~real]) | {
        "log_loss": round(float(loss), 4),
        "passing_the_rules": compute_scores(
            log_odds[real & passes_rules], log_odds[~real & passes_rules]
        ),
    }


def compute_completeness(snr: Tensor, is_detected: Tensor) -> dict[str, Any]:
    """Return the detected fraction per bin of `(N,)` `snr`, and the SNR where it reaches 0.5."""
    order = snr.argsort()[: int(snr.isfinite().sum())]
    bins = order.tensor_split(max(2, min(10, len(order) // 15)))
    x, y = (
        [float(values[indices].double().mean()) for indices in bins]
        for values in (snr, is_detected)
    )
    half_snr = None
    for low_snr, high_snr, low_fraction, high_fraction in zip(x, x[1:], y, y[1:], strict=False):
        if half_snr is None and low_fraction < 0.5 <= high_fraction:
            half_snr = round(
                low_snr
                + (high_snr - low_snr) * (0.5 - low_fraction) / (high_fraction - low_fraction),
                3,
            )
    return {
        "snr": [round(v, 3) for v in x],
        "found": [round(v, 4) for v in y],
        "half_at_snr": half_snr,
    }


def compute_rajan_snr(pixels: Tensor, xy: Tensor) -> Tensor:
    """Compute Rajan et al.'s SNR at `(K, T, 2)` true positions `xy` in raw `(T, H, W)` `pixels`.

    It is the median 3x3 maximum divided by the median of the frame means, each without its
    brightest 10% of pixels. Pure noise therefore gives slightly more than 1.
    """
    frame = torch.arange(len(pixels)).repeat(len(xy))
    x, y = xy.nan_to_num().round().long().reshape(-1, 2).unbind(1)
    peaks = stamps(pixels, frame, x, y, 1).amax((1, 2)).view(xy.shape[:2])
    means = pixels.flatten(1).sort()[0][:, : int(0.9 * pixels[0].numel())].mean(1)
    return peaks.masked_fill(xy[..., 0].isnan(), torch.nan).nanquantile(0.5, 1) / means.quantile(
        0.5
    )
