"""The study of true against false positives after each stage of the pipeline."""

import itertools
from typing import Any

import torch
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Settings, resolve_settings
from skyvigil.heads import SVMClassifier
from skyvigil.io.progress import track_progress
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.detectors import build_detector, select_method_settings
from skyvigil.neo.metrics import compute_rajan_snr
from skyvigil.neo.model.candidates import select
from skyvigil.neo.model.detector import Detector, Registered
from skyvigil.neo.model.maps import apply_maps
from skyvigil.neo.model.vetting import WindowVetter
from skyvigil.neo.reporting.charts import create_line_chart
from skyvigil.neo.studies.trade_studies import CLASSIC_LIMITS, METHODS, Study, simulate_sequences
from skyvigil.neo.training.examples import (
    Examples,
    collect_batches,
    concatenate_batches,
    match_candidates,
)
from skyvigil.reports.charts import Axis, Chart

STAGES = ("thresholding", "differencing", "voting", "vetting")
_DETECTION_CRITERIA = ((4, 3), (5, 4))
_GROUPING_LABELS = {
    "radius_m": "radius (m)",
    "distance_au": "distance (AU)",
    "snr": "matched-filter SNR",
}
_GROUPING_LABELS["rajan_snr"] = "Rajan et al.'s SNR"


def _score_stages(
    detector: Detector, registered: Registered, truth: Truth, min_detections: int, match_px: float
) -> tuple[Tensor, Tensor]:
    """Return the `(4, movers)` detection mask and `(4,)` false positive counts after each stage."""
    is_detected, false_counts = torch.zeros(4, len(truth.xy), dtype=torch.bool), torch.zeros(4)
    scene, matched, used = (
        registered.scene,
        registered.matched,
        registered.alignment.used.nonzero()[:, 0],
    )
    if scene is None or matched is None:
        return is_detected, false_counts
    truth_xy = apply_maps(scene.to_canvas, truth.xy.to(used.device)[:, used].transpose(0, 1))
    for stage in (0, 1):
        detector.differencer.subtract = bool(stage)
        blobs = detector.blob_finder(
            detector.differencer(scene, matched), len(used), scene.fwhm_px, scene.step_px
        )
        is_near = (truth_xy[blobs.frame] - blobs.xy[:, None]).norm(dim=2) < match_px
        hit_counts = is_near.new_zeros(truth_xy.shape[:2], dtype=torch.long).index_add_(
            0, blobs.frame, is_near.long()
        )
        is_detected[stage], false_counts[stage] = (
            (hit_counts > 0).sum(0).cpu() >= min_detections,
            int((~is_near.any(1)).sum()),
        )
    voted = detector.propose(scene, matched, registered.span_hours).candidates
    voted = select([voted], voted.seen.sum(1) >= min_detections)
    for stage, tracks in [(2, voted), (3, detector.accept(scene, matched, voted)[0])]:
        mover_index = match_candidates(tracks, used, truth, match_px).cpu()
        is_detected[stage, mover_index[mover_index >= 0]], false_counts[stage] = (
            True,
            int((mover_index < 0).sum()),
        )
    return is_detected, false_counts


def _train_classic_vetter(settings: Settings, frames: int) -> WindowVetter | None:
    """Fit an RBF SVM to separate classic candidates; return None if either class has under 5."""
    classic = {"method": "classic", "threshold_sigma": min(settings["classic_thresholds"])}
    options = settings | select_method_settings(
        resolve_settings("neo/export", classic | CLASSIC_LIMITS)
    )
    options |= {"frames": frames, "diverse": False, "workers": None}
    batch = concatenate_batches(
        collect_batches(Examples(options, 0, settings["sequences"]), "Training the SVM")
    )
    if not 5 <= batch.is_real.sum() <= len(batch.is_real) - 5:
        return None
    model = SVMClassifier(10.0, probability=True).fit(batch.windows, batch.is_real.long())
    return WindowVetter(model.module_, frames)


def _create_tradeoff_chart(series: dict[str, tuple[Tensor, Tensor]]) -> Chart:
    """Plot the detected fraction against false positives. A count of zero is drawn on the axis."""
    x_axis = Axis("false positives per sequence", 0.01, 1e4, log=True)
    return create_line_chart(
        x_axis,
        Axis("share of movers found", 0, 1.02),
        {k: (a.numpy(), b.numpy()) for k, (a, b) in series.items()},
    )


@torch.no_grad()
def run_stages_study(settings: Settings) -> Study:
    device, scores, sections = choose_device(settings["device"]), {}, []
    for (frames, min_detections), method in itertools.product(_DETECTION_CRITERIA, METHODS):
        thresholds = settings[f"{method}_thresholds"]
        options = {"method": method, "search": "vote", "min_votes": min_detections - 3}
        options |= CLASSIC_LIMITS if method == "classic" else {}
        detectors = [
            build_detector(**options, threshold_sigma=level).to(device) for level in thresholds
        ]
        if method == "classic" and (vetter := _train_classic_vetter(settings, frames)):
            for detector in detectors:
                detector.vetter, detector.min_score = vetter, 0.5
        outcomes, mover_properties = [], []
        for simulation in track_progress(
            simulate_sequences(settings, frames, frames=frames),
            f"{method}, {frames} frames",
            settings["sequences"],
        ):
            registered = detectors[0].register(*simulation.sequence.detector_inputs(device))
            outcomes.append(
                [
                    _score_stages(
                        d, registered, simulation.truth, min_detections, settings["match_px"]
                    )
                    for d in detectors
                ]
            )
            mover_properties.append(
                simulation.truth.properties
                | {
                    "rajan_snr": compute_rajan_snr(
                        simulation.sequence.pixels.cpu(), simulation.truth.xy
                    )
                }
            )
        is_detected = torch.cat(
            [torch.stack([f for f, _ in entry]) for entry in outcomes], 2
        ).float()
        false_counts = torch.stack([torch.stack([f for _, f in entry]) for entry in outcomes]).mean(
            0
        )
        by_stage = {
            stage: (false_counts[:, stage_index], is_detected[:, stage_index].mean(1))
            for stage_index, stage in enumerate(STAGES)
        }
        result: dict[str, Any] = {
            "thresholds": thresholds,
            "movers_per_sequence": settings["movers"],
            **{
                stage: {"false": a.tolist(), "found": b.tolist()}
                for stage, (a, b) in by_stage.items()
            },
        }
        charts = [
            (
                "After each stage. Before voting, a false positive is one detection.",
                _create_tradeoff_chart(by_stage),
            )
        ]
        for key in [key for key in _GROUPING_LABELS if key in mover_properties[0]]:
            values = torch.cat([entry[key] for entry in mover_properties])
            quartiles = values.argsort()[: int(values.isfinite().sum())].chunk(4)
            fractions = {
                f"{values[p].min():.3g} to {values[p].max():.3g}": is_detected[:, :, p].mean(2)
                for p in quartiles
            }
            result[key] = {
                name: dict(zip(STAGES, fraction.t().tolist(), strict=True))
                for name, fraction in fractions.items()
            }
            for stage_index in (1, 3):
                chart = _create_tradeoff_chart(
                    {
                        name: (false_counts[:, stage_index], y[:, stage_index])
                        for name, y in fractions.items()
                    }
                )
                charts.append((f"After {STAGES[stage_index]}, by {_GROUPING_LABELS[key]}.", chart))
        title = f"{method}, {min_detections} of {frames} frames"
        scores[title] = result
        text = f"Thresholds of {', '.join(map(str, thresholds))}. A count of zero is drawn at 0.01."
        sections.append({"title": title.capitalize(), "text": text, "charts": charts})
    return scores, sections
