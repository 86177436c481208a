"""Build the detector. The default and classic methods configure the same modules differently."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skyvigil.engine.checkpoint import Card, is_export, load_model
from skyvigil.engine.export import load_export
from skyvigil.engine.settings import Choice, Number, Settings, resolve_settings, validate_options
from skyvigil.heads.kernels import Kernel
from skyvigil.heads.machine import KernelMachine
from skyvigil.io.errors import UserError
from skyvigil.neo.model.blobs import BlobFinder
from skyvigil.neo.model.cleaning import Cleaner
from skyvigil.neo.model.confirming import Confirmer
from skyvigil.neo.model.detector import Detector
from skyvigil.neo.model.differencing import Differencer
from skyvigil.neo.model.linking import Linker
from skyvigil.neo.model.registration import Registrar
from skyvigil.neo.model.stacking import Stacker
from skyvigil.neo.model.vetting import ChanceVetter, Layer, NetworkVetter, WindowVetter
from skyvigil.neo.model.voting import Voter

# Maximum factor by which forced photometry in frames without a detection may improve a track's
# odds.
FORCED_EVIDENCE = 100.0
SHIPPED_VETTER = Path(__file__).with_name("vetter.ckpt")
_CHECKPOINT_CLASSES = NetworkVetter, Layer, WindowVetter, KernelMachine, Kernel
METHOD_RULES: dict[str, Number | Choice] = {
    "method": Choice(("default", "classic")),
    "search": Choice(("auto", "vote", "stack")),
    "vet": Choice(),
    "min_score": Number(0, 1),
    "align": Choice(),
    "threshold_sigma": Number(0.1, 1e6),
    "max_false": Number(1e-30, 1e6),
    "min_votes": Number(0, 5000, whole=True, optional=True),
    "min_motion_fwhm": Number(0),
    "min_rate_px_per_hour": Number(0),
    "max_rate_px_per_hour": Number(1e-6, optional=True),
    "bend": Number(0, 0.1),
    "min_area_px": Number(1, whole=True),
    "max_width_fwhm": Number(0.1),
    "max_elongation": Number(1),
    "max_detections": Number(1, 1e6, whole=True),
    "max_tracks": Number(1, 1e8, whole=True),
    "max_pairs": Number(1, 1e15, whole=True),
}


def load_vetter(checkpoint: str | Path | None) -> tuple[nn.Module, Card]:
    """Return the vetter and model card in `checkpoint`, or the shipped ones if it is None."""
    path = Path(checkpoint or SHIPPED_VETTER).expanduser()
    return load_model(path, "neo", _CHECKPOINT_CLASSES, torch.device("cpu"))


def build_detector(**options: Any) -> Detector:
    """Build the detector module, which is called as `detector(pixels, mjd)`.

    Args:
        options: the keys of `conf/neo/method`, such as `threshold_sigma=5`. `checkpoint` is the
            path of a vetter from `neo train`, which replaces the shipped one.

    Raises:
        UserError: an option is unknown or invalid.
    """
    settings = resolve_settings("neo/export", options)
    validate_options(settings, METHOD_RULES)
    if settings["method"] == "classic" and settings["search"] != "vote":
        raise UserError(
            f"method=classic only votes, but search={settings['search']}. Set search=vote, "
            "or use method=default."
        )
    min_rate, max_rate = settings["min_rate_px_per_hour"], settings["max_rate_px_per_hour"]
    if max_rate is not None and min_rate > max_rate:
        raise UserError(
            f"min_rate_px_per_hour={min_rate} is above max_rate_px_per_hour={max_rate}."
        )
    is_classic = settings["method"] == "classic"
    threshold, bend = float(settings["threshold_sigma"]), float(settings["bend"])
    max_false = float(settings["max_false"])
    # `Detector.accept` allows up to ten times as many, and the vetter counts the marginal ones.
    max_false_proposals = max(10 * max_false, 0.5)
    box_px = 5 if is_classic else 0
    min_votes = -1 if settings["min_votes"] is None else int(settings["min_votes"])
    vetter: nn.Module = ChanceVetter()
    if settings["checkpoint"] or settings["vet"]:
        vetter = load_vetter(settings["checkpoint"])[0]
    return Detector(
        Cleaner(median_filter=is_classic),
        Registrar(bool(settings["align"])),
        # Segment blobs below the peak threshold, so that their centroids are well defined.
        Differencer(
            not is_classic, threshold if is_classic else max(0.75 * threshold, min(threshold, 2.5))
        ),
        BlobFinder(
            0.0 if is_classic else threshold,
            int(settings["min_area_px"]),
            float(settings["max_width_fwhm"]),
            float(settings["max_elongation"]),
            int(settings["max_detections"]),
        ),
        Voter(min_votes, box_px, int(settings["max_tracks"]), int(settings["max_pairs"])),
        Linker(math.inf if is_classic else max_false_proposals * FORCED_EVIDENCE, bend, box_px),
        Confirmer(max_false_proposals, FORCED_EVIDENCE, bend, float(settings["min_motion_fwhm"])),
        Stacker(settings["search"], max_false_proposals),
        vetter,
        confirm=not is_classic,
        max_false=math.inf if is_classic else max_false,
        min_score=settings["min_score"] * (not is_classic or not isinstance(vetter, ChanceVetter)),
        min_rate_px_per_hour=settings["min_rate_px_per_hour"],
        max_rate_px_per_hour=settings["max_rate_px_per_hour"] or math.inf,
    ).eval()


def select_method_settings(settings: Settings) -> Settings:
    """Return the subset of `settings` that `build_detector` takes."""
    return {key: settings[key] for key in (*METHOD_RULES, "checkpoint")}


def load_or_build_detector(settings: Settings, device: torch.device) -> nn.Module:
    """Load the export that `checkpoint=` names; otherwise build the detector from `settings`."""
    if settings["checkpoint"] is not None and is_export(Path(settings["checkpoint"])):
        detector, card = load_export(Path(settings["checkpoint"]).expanduser(), "neo", device)
        defaults = resolve_settings("neo/export", {})
        for key, exported_value in card["settings"].items():
            if settings[key] not in (defaults[key], exported_value):
                raise UserError(
                    f"{settings['checkpoint']} was exported with {key}={exported_value}. Remove "
                    f"{key}=, or export it anew."
                )
        return detector
    return build_detector(**select_method_settings(settings))
