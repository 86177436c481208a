"""Simulated sequences with known movers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from astropy.io import fits

from skyvigil.engine.settings import Settings, resolve_settings
from skyvigil.io.memory import require_memory
from skyvigil.neo.astrometry.wcs import read_solution
from skyvigil.neo.data.headers import Header
from skyvigil.neo.data.provenance import build_mark_cards
from skyvigil.neo.data.reading import Frame, Sequence
from skyvigil.neo.data.times.exposure_midpoint import DAY_S, convert_to_datetime
from skyvigil.neo.data.truth import Truth, write_truth
from skyvigil.neo.simulation import physics
from skyvigil.neo.simulation.observing import Run
from skyvigil.neo.simulation.scenarios import check_simulator, varied_settings

START_MJD = 61000.25


@dataclass(frozen=True)
class Simulated:
    sequence: Sequence
    headers: list[fits.Header]
    truth: Truth


def _header(settings: Settings, mjd: float, turn: complex, shift: complex) -> fits.Header:
    start = convert_to_datetime(mjd - settings["exposure_s"] / 2 / DAY_S)
    cards: dict[str, object] = {
        **build_mark_cards("simulated"),
        "IMAGETYP": "LIGHT",
        "DATE-OBS": start.replace(tzinfo=None).isoformat(timespec="milliseconds"),
        "EXPTIME": float(settings["exposure_s"]),
    }
    if settings["wcs"]:
        centre, turn = (settings["size_px"] + 1) / 2, turn * settings["pixel_arcsec"] / 3600
        cards |= {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "RADESYS": "ICRS"}
        cards |= {"CRVAL1": 150.0, "CRVAL2": 12.0}
        cards |= {"CRPIX1": centre + shift.real, "CRPIX2": centre + shift.imag}
        cards |= {"CD1_1": -turn.real, "CD1_2": -turn.imag, "CD2_1": -turn.imag, "CD2_2": turn.real}
        if settings["aperture_m"] is None or settings["band"] == "visible":
            cards["MAGZP"] = physics.zero_point_mag(settings) if settings["aperture_m"] else 27.0
    return fits.Header(cards)


def simulate(**options: Any) -> Simulated:
    """One sequence, from the keys of `conf/neo/simulator.yaml`, `seed` and `device` (the CPU)."""
    settings = resolve_settings("neo/simulate", {"device": "cpu"} | options)
    check_simulator(settings)
    count, size = settings["frames"], settings["size_px"]
    require_memory(5 * count * size**2, f"{count} frames of {size} pixels a side", "Ask for fewer.")
    settings = varied_settings(settings) if settings["varied"] else settings
    run = Run(settings)
    pixels, truth = run.expose()
    frames, headers = [], []
    for t, (seconds, turn, shift) in enumerate(
        zip(run.seconds.tolist(), run.turns[:, 0].tolist(), run.shifts[:, 0].tolist(), strict=True)
    ):
        mjd = START_MJD + seconds / DAY_S
        header = _header(settings, mjd, turn, shift)
        solution = read_solution(Header({card.keyword: card for card in header.cards}))
        name = f"frame_{t:04d}.fits"
        frames.append(Frame(name, mjd, settings["exposure_s"], None, header.get("MAGZP"), solution))
        headers.append(header)
    return Simulated(Sequence(frames, pixels), headers, truth)


def write_simulated(simulated: Simulated, folder: Path) -> None:
    """Write FITS frames, in 16 bits where that loses nothing, and `truth.csv`."""
    sequence = simulated.sequence
    for frame, image, header in zip(
        sequence.frames, sequence.pixels, simulated.headers, strict=True
    ):
        is_whole = bool((image == image.round().clamp(0, 65535)).all())
        fits.writeto(
            folder / frame.name, image.cpu().numpy().astype("u2" if is_whole else "f4"), header
        )
    write_truth(folder / "truth.csv", simulated.truth, sequence)
