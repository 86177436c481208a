"""Shared by the tests of `neo`."""

import dataclasses
import warnings
from typing import NamedTuple

import torch
from astropy.io import fits

from skyvigil.neo import build_detector
from skyvigil.neo.data.headers import Header
from skyvigil.neo.metrics import match_tracklets
from skyvigil.neo.search import run_detector


class Score(NamedTuple):
    detected_names: list
    false_count: int
    errors_px: torch.Tensor
    findings: object


def score_detector(sequence, truth, **options):
    """Run the detector. `detected_names` lists a mover once for each of its tracklets."""
    findings = run_detector(build_detector(**options), sequence, torch.device("cpu"))
    mover_indices, errors = match_tracklets(
        findings.tracklet, findings.frame, findings.xy, truth, 3.0
    )
    detected_names = sorted(truth.names[index] for index in mover_indices.tolist() if index >= 0)
    return Score(detected_names, int((mover_indices < 0).sum()), errors, findings)


def replace_times(sequence, times):
    frames = zip(sequence.frames, times, strict=True)
    return dataclasses.replace(sequence, frames=[dataclasses.replace(f, mjd=t) for f, t in frames])


def rewrite_frames(source, target, transform):
    """Copy frames from `source` to `target`, with `transform(index, pixels, header)` as pixels."""
    target.mkdir(exist_ok=True)
    for index, path in enumerate(sorted(source.glob("*.fits"))):
        pixels, header = fits.getdata(path, header=True, memmap=False)
        fits.writeto(target / path.name, transform(index, pixels.astype("f4"), header), header)
    return target


def create_header(cards):
    """A `Header` as it is read from a file. A value may be a `(value, comment)` pair."""
    header = fits.Header()
    with warnings.catch_warnings(action="ignore"):
        header.update(cards)
        header = fits.Header.fromstring(header.tostring())
    return Header({card.keyword: card for card in header.cards})
