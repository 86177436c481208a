"""Made-up movers in the user's own frames."""

import dataclasses
import math
import re

import torch
from astropy.io import fits
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.neo.data.provenance import build_mark_cards
from skyvigil.neo.data.reading import Frame, Sequence
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.model.detector import Findings
from skyvigil.neo.model.maps import apply_maps, inside
from skyvigil.neo.simulation.rendering import MOFFAT_BETA, Dice, add_trails, trail_loss
from skyvigil.neo.simulation.sequences import START_MJD, Simulated

# A Gaussian fitted to a Moffat is this much wider.
_FITTED_WIDTH = 1.08


def inject(sequence: Sequence, findings: Findings, settings: Settings) -> tuple[Sequence, Truth]:
    """The registered frames with movers added, at each frame's own seeing and transparency.

    A mover's `snr` is that in a frame of median depth. Its own photon noise is left out.
    """
    used, dice = findings.used.nonzero()[:, 0], Dice(settings["seed"], torch.device("cpu"))
    frames = [sequence.frames[t] for t in used.tolist()]
    pixels, number = sequence.pixels[used], settings["movers"]
    height, width = pixels.shape[1:]
    mjd = torch.tensor([frame.mjd for frame in frames], dtype=torch.float64)
    span_days = mjd.max() - mjd.min()
    phase = ((mjd - mjd.min()) / span_days - 0.5)[:, None]
    exposure = torch.tensor([(frame.exposure_s or 0) / 86400 for frame in frames]) / span_days
    travel = dice.uniform(settings["min_travel_px"], settings["max_travel_px"], number)
    motion = travel * dice.directions(number)
    middle = dice.uniform(0.08, 0.92, number, 2) * torch.tensor([width, height])
    middle = apply_maps(findings.to_canvas[used[phase.abs().argmin()]], middle)

    def on_frames(when: Tensor) -> Tensor:
        canvas = middle + torch.view_as_real(motion * when)
        return torch.view_as_complex(apply_maps(findings.to_frame[used], canvas))

    place = on_frames(phase)
    trail = on_frames(phase + exposure.clamp_max(0.5)[:, None]) - place
    clearness, fwhm = findings.transparency[used], findings.fwhm_px[used, None] / _FITTED_WIDTH
    snr = dice.decades(settings["min_snr"], settings["max_snr"], number)
    loss = trail_loss(trail.abs().median(0)[0], float(fwhm.median()), MOFFAT_BETA)
    flux = snr / loss * (findings.depth_counts[used] / clearness).median() / 5
    # Drawn apart, so that the reach of the wings does not depend on the frames' unit.
    unit = float(findings.depth_counts[used].median()) / 1000
    light = torch.zeros_like(pixels)
    add_trails(light, place, trail, flux * clearness[:, None] / unit, fwhm.double(), MOFFAT_BETA)
    xy = torch.view_as_real(place).transpose(0, 1)
    x, y = xy.round().long().unbind(2)
    under = pixels[torch.arange(len(used)), y.clamp(0, height - 1), x.clamp(0, width - 1)]
    xy = xy.masked_fill(~(inside(xy, height, width) & under.isfinite())[:, :, None], math.nan)
    shown = xy[..., 0].isfinite().sum(1) >= 3
    names = [f"injected_{k + 1}" for k in range(int(shown.sum()))]
    truth = Truth(names, xy[shown], xy[shown, :, 0].isfinite(), {"snr": snr[shown]})
    return Sequence(frames, pixels.add_(light, alpha=unit)), truth


def _header(frame: Frame, has_wcs: bool) -> fits.Header:
    cards = {
        **build_mark_cards("injected"),
        "MJD-AVG": frame.mjd,
        "EXPTIME": frame.exposure_s,
        "SATURATE": frame.saturation,
        "MAGZP": frame.zero_point_mag if has_wcs else None,
    }
    header = (
        frame.solution.wcs.to_header(relax=True) if frame.solution and has_wcs else fits.Header()
    )
    header.update({key: value for key, value in cards.items() if value is not None})
    return header


def _inject_night(
    sequence: Sequence, findings: Findings, settings: Settings
) -> tuple[Sequence, Truth]:
    """`inject`, with the tracklets that were already in the frames appended to the truth."""
    injected, truth = inject(sequence, findings, settings)
    existing_xy = apply_maps(findings.to_frame, findings.path.transpose(0, 1))
    existing_xy = existing_xy[findings.used].transpose(0, 1)
    snr = torch.nn.functional.pad(truth.properties["snr"], (0, len(existing_xy)), value=math.nan)
    return injected, Truth(
        truth.names + [f"existing_{index + 1}" for index in range(len(existing_xy))],
        torch.cat([truth.xy, existing_xy]),
        torch.cat([truth.precise, existing_xy[..., 0].isfinite()]),
        {"snr": snr},
    )


def _join_nights(nights: list[tuple[Sequence, Truth]]) -> tuple[Sequence, Truth]:
    """Concatenate the nights. Each mover has positions in its own night only."""
    if len(nights) == 1:
        return nights[0]
    frames = [frame for sequence, _ in nights for frame in sequence.frames]
    names, xy_blocks, start = [], [], 0
    for night_number, (sequence, truth) in enumerate(nights, 1):
        stop = start + len(sequence.frames)
        padding = (0, 0, start, len(frames) - stop)
        xy_blocks.append(torch.nn.functional.pad(truth.xy, padding, value=math.nan))
        names += [f"{name}_night_{night_number}" for name in truth.names]
        start = stop
    xy = torch.cat(xy_blocks)
    snr = torch.cat([truth.properties["snr"] for _, truth in nights])
    pixels = torch.cat([sequence.pixels for sequence, _ in nights])
    return Sequence(frames, pixels), Truth(names, xy, xy[..., 0].isfinite(), {"snr": snr})


def inject_nights(nights: list[tuple[Sequence, Findings]], settings: Settings) -> Simulated:
    """Inject different movers into each night, and prepare the frames to be written."""
    injected, truth = _join_nights(
        [
            _inject_night(sequence, findings, settings | {"seed": settings["seed"] + index})
            for index, (sequence, findings) in enumerate(nights)
        ]
    )
    frames = injected.frames
    stems = [re.sub(r"(?i)(\.(fits?|fts|gz|bz2|fz))+$", "", frame.name) for frame in frames]
    # Times from a cadence count from 0, which no header can hold as a date.
    start = 0.0 if settings["cadence_s"] is None else START_MJD
    injected.frames = [
        dataclasses.replace(
            frame, name=f"{stem}{f'_{t}' * (stems.count(stem) > 1)}.fits", mjd=start + frame.mjd
        )
        for t, (frame, stem) in enumerate(zip(frames, stems, strict=True))
    ]
    has_wcs = nights[0][0].binning == 1
    return Simulated(injected, [_header(frame, has_wcs) for frame in injected.frames], truth)
