"""The header cards that mark a frame as simulated, or as a real frame with injected movers."""

import re
from collections.abc import Iterable
from typing import Literal

from skyvigil.io.errors import format_name_list
from skyvigil.neo.data.headers import Header
from skyvigil.neo.data.reading import Frame

SyntheticKind = Literal["simulated", "injected"]

# Reduction software often overwrites ORIGIN, so the mark also has a keyword of its own.
_MARK_KEYWORD = "SKYVIGIL"
# Frames written by earlier releases have only ORIGIN.
_ORIGINS: dict[SyntheticKind, str] = {
    "simulated": "skyvigil simulator",
    "injected": "skyvigil: real frames with made-up movers",
}
# Camera drivers' simulators name themselves, as INDI's "CCD Simulator" does.
_SIMULATOR_NAME = re.compile(r"simulat(or|ed|ion)", re.IGNORECASE)


def build_mark_cards(kind: SyntheticKind) -> dict[str, object]:
    """Return the header cards that mark a frame as `kind`."""
    return {"ORIGIN": _ORIGINS[kind], _MARK_KEYWORD: kind}


def get_synthetic_kind(header: Header) -> SyntheticKind | None:
    """Return the kind that `header` is marked with, or None for an unaltered observation."""
    mark, origin = header.get_text(_MARK_KEYWORD), header.get_text("ORIGIN")
    if mark == "injected" or origin == _ORIGINS["injected"]:
        return "injected"
    return (
        "simulated"
        if mark or _SIMULATOR_NAME.search(origin + header.get_text("INSTRUME"))
        else None
    )


def describe_synthetic_frames(frames: Iterable[Frame]) -> list[str]:
    """Return a reason against a submission for each kind of marked frame among `frames`."""
    names: dict[SyntheticKind, list[str]] = {"simulated": [], "injected": []}
    for frame in frames:
        if frame.header and (kind := get_synthetic_kind(frame.header)):
            names[kind].append(frame.name)
    descriptions = {"simulated": "simulated", "injected": "containing injected, simulated movers"}
    return [
        f"the header marks {format_name_list(file_names, 2)} as {descriptions[kind]}"
        for kind, file_names in names.items()
        if file_names
    ]
