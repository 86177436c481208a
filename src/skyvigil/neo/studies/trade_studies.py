"""Trade studies on the simulator. Each returns its figures and the sections of its page."""

import itertools
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Settings
from skyvigil.io.errors import UserError
from skyvigil.io.progress import track_progress
from skyvigil.neo.data.reading import read_sequence
from skyvigil.neo.detectors import build_detector, load_vetter, select_method_settings
from skyvigil.neo.metrics import (
    compute_completeness,
    compute_rajan_snr,
    match_tracklets,
    score_vetting,
)
from skyvigil.neo.model.detector import Detector
from skyvigil.neo.model.vetting import NetworkVetter
from skyvigil.neo.reporting.charts import Section, build_vetting_sections, create_line_chart
from skyvigil.neo.search import run_detector
from skyvigil.neo.simulation.scenarios import simulator_settings
from skyvigil.neo.simulation.sequences import Simulated, simulate
from skyvigil.neo.training.examples import (
    Examples,
    collect_batches,
    concatenate_batches,
    predict_log_odds,
    register_user_frames,
)
from skyvigil.reports.charts import Axis

Study = tuple[dict[str, Any], list[Section]]
METHODS = ("classic", "default")
# Stop the classic search early: reaching these limits already shows that noise dominates.
CLASSIC_LIMITS = {"max_tracks": 3000, "max_pairs": 1_000_000}
# Outside the ranges that `varied=true` draws from, and so outside the shipped vetter's training.
_OUT_OF_DISTRIBUTION_CASES: list[Settings] = [
    {"frames": 7, "fwhm_px": 6.5, "moffat_beta": 2.1, "stars": 60, "ghosts": 6, "gradient": 0.4},
    {"frames": 24, "fwhm_px": 1.45, "sky_counts": 20, "hot_pixel_fraction": 0.02, "drift_px": 80},
    {"frames": 4, "stars": 2000, "variable_share": 0.2, "ellipticity": 0.28, "seeing_change": 0.4},
    {"frames": 9, "cosmic_rays_per_megapixel": 2000, "satellites": 1.0, "rotation_deg": 20},
]


def simulate_sequences(settings: Settings, key: object, **overrides: Any) -> Iterator[Simulated]:
    """Yield `settings["sequences"]` simulations, seeded independently per `key` and of training."""
    rng = random.Random(f"{settings['seed']} {key}")
    for _ in range(settings["sequences"]):
        yield simulate(
            **simulator_settings(settings) | {"seed": rng.getrandbits(32), "wcs": False} | overrides
        )


def _build_study_detector(method: str, settings: Settings, **overrides: Any) -> Detector:
    options = (
        select_method_settings(settings) if method == settings["method"] else {"method": method}
    )
    if method == "classic":
        options |= {"threshold_sigma": settings["classic_sigma"], **CLASSIC_LIMITS}
    return build_detector(**options | overrides)


def _detect_movers(
    detector: Detector, simulation: Simulated, settings: Settings
) -> tuple[Tensor, int]:
    """Return the mask of detected movers, and the number of false tracklets."""
    is_detected = torch.zeros(len(simulation.truth.names), dtype=torch.bool)
    try:
        findings = run_detector(detector, simulation.sequence, choose_device(settings["device"]))
    except UserError:  # Too few stars to register: nothing is found.
        return is_detected, 0
    mover_index = match_tracklets(
        findings.tracklet, findings.frame, findings.xy, simulation.truth, settings["match_px"]
    ).mover_index
    return is_detected.index_fill(0, mover_index[mover_index >= 0], True), int(
        (mover_index < 0).sum()
    )


def _get_population_settings(
    distance_au: float, min_radius_m: float, max_radius_m: float
) -> Settings:
    return {"min_distance_au": distance_au, "max_distance_au": distance_au} | {
        "min_radius_m": min_radius_m,
        "max_radius_m": max_radius_m,
    }


def run_rajan_study(settings: Settings) -> Study:
    """Measure the detected fraction of asteroids at each radius and distance."""
    detectors, rows = {method: _build_study_detector(method, settings) for method in METHODS}, []
    cases = list(itertools.product(settings["radii_m"], settings["distances_au"]))
    for radius, distance in track_progress(cases, "Simulating", len(cases)):
        simulations = list(
            simulate_sequences(
                settings, (radius, distance), **_get_population_settings(distance, radius, radius)
            )
        )
        ratios = torch.cat(
            [
                compute_rajan_snr(simulation.sequence.pixels.cpu(), simulation.truth.xy)
                for simulation in simulations
            ]
        )
        # A near asteroid can cross the field between two frames.
        ratio = float(ratios.nanmedian()) if ratios.isfinite().any() else None
        row: dict[str, Any] = {"radius_m": radius, "distance_au": distance, "rajan_snr": ratio}
        row["snr"] = float(simulations[0].truth.properties["snr"].median())
        for method, detector in detectors.items():
            is_detected, false_counts = zip(
                *(_detect_movers(detector, simulation, settings) for simulation in simulations),
                strict=True,
            )
            row |= {
                method: float(torch.cat(is_detected).float().mean()),
                f"{method}_false": sum(false_counts) / len(simulations),
            }
        rows.append(row)
    table = [["Radius (m)", "Distance (AU)", "Matched-filter SNR", "Rajan et al.'s SNR"]]
    table[0] += [f"{method}: {column}" for method in METHODS for column in ("found", "false")]
    for row in rows:
        cells = [
            f"{row['radius_m']:g}",
            f"{row['distance_au']:g}",
            f"{row['snr']:.1f}",
            "\N{EN DASH}" if row["rajan_snr"] is None else f"{row['rajan_snr']:.2f}",
        ]
        table.append(
            cells
            + [text for m in METHODS for text in (f"{row[m]:.0%}", f"{row[m + '_false']:.1f}")]
        )
    text = f"{_describe_telescope(settings)} False tracklets are per sequence."
    return {"cases": rows}, [{"title": "Radius and distance", "text": text, "table": table}]


def _describe_telescope(settings: Settings) -> str:
    return (
        f"{settings['frames']} frames of {settings['exposure_s']:g} s in the "
        f"{settings['band']} band, with a {settings['aperture_m']:g} m aperture."
    )


def run_reach_study(settings: Settings) -> Study:
    """Find the radius at which half of the asteroids are detected, by aperture and distance."""
    detector, radii = _build_study_detector(settings["method"], settings), {}
    cases = list(itertools.product(settings["apertures_m"], settings["distances_au"]))
    for aperture, distance in track_progress(cases, "Simulating", len(cases)):
        telescope_settings = settings | {"aperture_m": aperture}
        probe = simulate(
            **simulator_settings(telescope_settings)
            | _get_population_settings(distance, 1.0, 1.0)
            | {"size_px": 32, "stars": 0}
        )
        # SNR grows with the square of the radius; 50% completeness lies well within this range.
        unit_radius_snr = float(probe.truth.properties["snr"][0]) * math.sqrt(settings["frames"])
        population = _get_population_settings(
            distance, math.sqrt(3 / unit_radius_snr), math.sqrt(40 / unit_radius_snr)
        )
        simulations = list(
            simulate_sequences(telescope_settings, (aperture, distance), **population)
        )
        is_detected = torch.cat(
            [_detect_movers(detector, simulation, settings)[0] for simulation in simulations]
        )
        radii_m = torch.cat([simulation.truth.properties["radius_m"] for simulation in simulations])
        radii[aperture, distance] = compute_completeness(radii_m, is_detected)["half_at_snr"]
    distances, apertures = settings["distances_au"], settings["apertures_m"]
    grid = [[radii[aperture, distance] for distance in distances] for aperture in apertures]
    log_radii = [math.log(radius) for row in grid for radius in row if radius] or [0.0]
    low, width = min(log_radii), max(log_radii) - min(log_radii) or 1.0
    section = {
        "title": "Smallest detectable radius (m)",
        "text": f"The radius at which half are found, in {settings['frames']} frames of "
        f"{settings['exposure_s']:g} s in the {settings['band']} band. "
        "A dash means that half never are.",
        "table": [["Aperture", *(f"{distance:g} AU" for distance in distances)]]
        + [
            [f"{a:g} m", *(f"{r:.0f}" if r else "\N{EN DASH}" for r in row)]
            for a, row in zip(apertures, grid, strict=True)
        ],
        "shades": [[]]
        + [
            [0, *(round(0.55 - 0.5 * (math.log(r) - low) / width, 2) if r else 0 for r in row)]
            for row in grid
        ],
    }
    return {"apertures_m": apertures, "distances_au": distances, "radius_m": grid}, [section]


_TELESCOPE_RANGES = {
    "aperture_m": (0.2, 1.0),
    "exposure_s": (20, 180),
    "pixel_arcsec": (0.6, 2.0),
    "fwhm_px": (1.8, 4.5),
    "read_noise": (3, 20),
    "stars": (20, 200),
}


def run_threshold_study(settings: Settings) -> Study:
    """Fit a linear regression from telescope parameters to the threshold with the best F1."""
    rng, count = random.Random(settings["seed"]), settings["telescopes"]
    log_parameters = torch.tensor(
        [
            [rng.uniform(*map(math.log, span)) for span in _TELESCOPE_RANGES.values()]
            for _ in range(count)
        ]
    )
    grids = {method: torch.tensor(settings[f"{method}_thresholds"]).float() for method in METHODS}
    detectors = {
        m: [
            _build_study_detector(m, settings, threshold_sigma=t, search="vote")
            for t in grids[m].tolist()
        ]
        for m in METHODS
    }
    f1 = {method: torch.zeros(count, len(grid)) for method, grid in grids.items()}
    for telescope_index in track_progress(range(count), "Simulating", count):
        telescope_settings = dict(
            zip(_TELESCOPE_RANGES, log_parameters[telescope_index].exp().tolist(), strict=True)
        )
        simulations = list(
            simulate_sequences(
                settings,
                telescope_index,
                **telescope_settings | {"stars": round(telescope_settings["stars"])},
            )
        )
        for method in METHODS:
            for threshold_index, detector in enumerate(detectors[method]):
                is_detected, false_counts = zip(
                    *(_detect_movers(detector, simulation, settings) for simulation in simulations),
                    strict=True,
                )
                hits = torch.cat(is_detected)
                f1[method][telescope_index, threshold_index] = (
                    2 * hits.sum() / (hits.sum() + len(hits) + sum(false_counts))
                )
    design, train_count = torch.nn.functional.pad(log_parameters, (1, 0), value=1.0), 2 * count // 3
    scores: dict[str, Any] = {}
    sections = []
    for method, grid in grids.items():
        is_best = (f1[method] >= f1[method].amax(1, keepdim=True) - 1e-6).float()
        best = is_best @ grid / is_best.sum(1)
        slopes = torch.linalg.lstsq(design[:train_count], best[:train_count, None]).solution[:, 0]
        predicted, test_f1 = design[train_count:] @ slopes, f1[method][train_count:]
        predicted_indices = (predicted[:, None] - grid).abs().argmin(1, keepdim=True)
        scores[method] = {
            "coefficients": dict(
                zip(
                    ["constant", *(f"ln {key}" for key in _TELESCOPE_RANGES)],
                    slopes.tolist(),
                    strict=True,
                )
            ),
            "rms_error": float((predicted - best[train_count:]).square().mean().sqrt()),
            "rms_error_of_a_constant": float(
                (best[:train_count].mean() - best[train_count:]).square().mean().sqrt()
            ),
            "f1_predicted": float(test_f1.gather(1, predicted_indices).mean()),
            "f1_constant": float(test_f1[:, f1[method][:train_count].mean(0).argmax()].mean()),
            "f1_best": float(test_f1.amax(1).mean()),
        }
        text = (
            "Fitted to {fitted} telescopes. On {others} others it is off by {rms_error:.2f}, "
            "against {rms_error_of_a_constant:.2f} for a constant. F1 is {f1_predicted:.3f} at the "
            "predicted threshold, {f1_constant:.3f} at the best constant one and {f1_best:.3f} at "
            "each one's best."
        ).format(fitted=train_count, others=count - train_count, **scores[method])
        axis_limits = grid[[0, -1]].tolist()
        chart = create_line_chart(
            Axis.around("best threshold", axis_limits),
            Axis.around("predicted", axis_limits),
            {"": (axis_limits, axis_limits)},
        )
        table = [
            ["Term", "Coefficient"],
            *([k, f"{v:.3f}"] for k, v in scores[method]["coefficients"].items()),
        ]
        charts = [
            (
                "Telescopes that it was not fitted to.",
                chart.dots(best[train_count:], predicted, "", "#d9730d"),
            )
        ]
        sections.append(
            {"title": f"The {method} method", "text": text, "table": table, "charts": charts}
        )
    return scores, sections


def run_vetting_study(settings: Settings, paths: list[Path]) -> Study:
    """Score the vetter on out-of-distribution settings, or on movers injected into `paths`."""
    vetter = load_vetter(settings["checkpoint"])[0]
    if not isinstance(vetter, NetworkVetter):
        raise UserError(
            "experiment=vetting scores a network. An SVM's scores come from its training."
        )
    user_frames = register_user_frames(read_sequence(paths, settings), settings) if paths else None
    cases = [{"frames": 4}, {"frames": 12}] if user_frames else _OUT_OF_DISTRIBUTION_CASES
    batches = []
    for case_index, case in enumerate(cases):
        frames = (
            min(case["frames"], int(user_frames[1].used.sum())) if user_frames else case["frames"]
        )
        # The SNR keys are for the whole stack here, so that every case spans the same depths.
        snr_limits = {key: settings[key] / math.sqrt(frames) for key in ("min_snr", "max_snr")}
        count = -(-settings["sequences"] // len(cases))
        options = settings | case | snr_limits | {"diverse": False, "workers": None}
        examples = Examples(options, 2**31 + case_index * count, count, user_frames, 1.0)
        batches += [
            b._replace(windows=b.windows[:, :0]) for b in collect_batches(examples, "Proposing")
        ]
    batch = concatenate_batches(batches)
    log_odds, is_real = (
        predict_log_odds(vetter.to(batch.track_features.device), batch).cpu(),
        batch.is_real.cpu(),
    )
    scores = score_vetting(log_odds, is_real, batch.track_features[:, 2].cpu() > 0)
    return scores, build_vetting_sections(log_odds, is_real, scores)
