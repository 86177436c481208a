"""Each frame's time: from its header, from the user's table, or from a cadence."""

import re
import statistics
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from skyvigil.engine.settings import Settings
from skyvigil.io.errors import UserError
from skyvigil.neo.data.images import ImageFile
from skyvigil.neo.data.times.exposure import TOLERANCE_S, Exposure, read_exposure
from skyvigil.neo.data.times.exposure_midpoint import DAY_S, MidExposure, reconcile_cards
from skyvigil.neo.data.times.time_cards import (
    TimeCard,
    convert_day_count_to_mjd,
    parse_date_and_clock,
    read_time_cards,
)

_MJD_2000 = 51544
TIME_COLUMNS = ("time", "mjd", "jd", "utc", "date-avg", "timestamp", "datetime", "date")
# One camera's exposures cannot overlap. The factor allows for a mixture of exposure times.
_MAX_EXPOSURE_PER_INTERVAL = 2.0
_MIN_FRAME_COUNT = 3

TimedImages = list[tuple[ImageFile, MidExposure]]


def get_base_name(text: str) -> str:
    """Return the file name without its directory, normalised for case-insensitive lookup."""
    return text.replace("\\", "/").rpartition("/")[2].casefold()


def parse_time_cell(text: str) -> float | None:
    """The MJD of a table's cell, or None if it is no time or is ambiguous."""
    if re.fullmatch(r"\d{1,7}([.,]\d*)?", text):
        days = float(text.replace(",", "."))
        # A smaller number may be a spreadsheet's own count of days.
        return convert_day_count_to_mjd(days) if days > _MJD_2000 else None
    day, fraction = parse_date_and_clock(text)
    return None if day is None or fraction is None else day + fraction


def _read_times(path: Path) -> dict[str, float]:
    from skyvigil.io.tables.table_reading import (
        read_columns,
    )  # Polars is slow to import, and seldom needed.

    columns = read_columns(path, {"file": ("file", "filename", "name"), "time": TIME_COLUMNS})
    times: dict[str, float] = {}
    for name, text in zip(columns["file"], columns["time"], strict=True):
        if (mjd := parse_time_cell(text)) is None:
            raise UserError(
                f"{path}: the time of {name}, '{text}', is missing or can be read in two ways. "
                "Write a JD, or the UTC time like 2026-03-09T04:05:06."
            )
        if times.setdefault(get_base_name(name), mjd) != mjd:
            raise UserError(f"{path} gives {name} two different times.")
    return times


def _find_stale_keys(card_lists: list[list[TimeCard]]) -> set[str]:
    """Keywords with one value in all frames while another differs in each: the series' start."""
    values = defaultdict(list)
    for cards in card_lists:
        for card in cards:
            values[card.key].append(card.mjd)
    counts = {key: len(set(mjds)) for key, mjds in values.items() if len(mjds) == len(card_lists)}
    if len(card_lists) < _MIN_FRAME_COUNT or len(card_lists) not in counts.values():
        return set()
    return {key for key, count in counts.items() if count == 1}


def _compute_frame_interval_s(card_lists: list[list[TimeCard]]) -> float:
    """The median time between consecutive frames; infinite for too few frames."""
    mjds = sorted({cards[0].mjd for cards in card_lists})
    if len(mjds) < _MIN_FRAME_COUNT:
        return float("inf")
    return statistics.median(later - mjd for mjd, later in pairwise(mjds)) * DAY_S


def _reconcile_with_interval(
    cards: list[TimeCard], exposure: Exposure, interval_s: float
) -> MidExposure:
    """`reconcile_cards`, with the interval between frames as an upper bound on the exposure."""
    if (
        exposure.alternative
        and exposure.duration
        and exposure.duration.seconds > (interval_s + TOLERANCE_S)
    ):
        exposure = Exposure(exposure.stated_s, exposure.alternative, has_gaps=True)
    time = reconcile_cards(cards, exposure)
    # Stacks are exempt: a rolling stack shares its subframes with the next.
    if time.warning or not time.uses_duration or exposure.has_gaps or exposure.duration is None:
        return time
    seconds, source = exposure.duration
    if seconds <= _MAX_EXPOSURE_PER_INTERVAL * interval_s + TOLERANCE_S:
        return time
    return time._replace(
        warning=f"{source} ({seconds:g} s) contradicts the {interval_s:.3g} s between frames in "
        f"{cards[0].key}, so its unit may not be seconds"
    )


def _read_header_times(images: list[ImageFile], left_out: list[tuple[str, str]]) -> TimedImages:
    """Each header's time, checked against the other headers from the same camera."""
    cameras: dict[tuple[str, str], list[tuple[ImageFile, list[TimeCard]]]] = defaultdict(list)
    for image in images:
        try:
            cards = read_time_cards(image.header)
        except UserError as error:
            left_out.append((image.path.name, str(error)))
        else:
            camera = image.header.get_text("TELESCOP"), image.header.get_text("INSTRUME")
            cameras[camera].append((image, cards))
    timed = []
    for frames in cameras.values():
        stale_keys = _find_stale_keys([cards for _, cards in frames])
        card_lists = [[c for c in cards if c.key not in stale_keys] for _, cards in frames]
        interval_s = _compute_frame_interval_s(card_lists)
        timed += [
            (image, _reconcile_with_interval(cards, read_exposure(image.header), interval_s))
            for (image, _), cards in zip(frames, card_lists, strict=True)
        ]
    return timed


def _read_table_times(
    images: list[ImageFile], path: Path, left_out: list[tuple[str, str]]
) -> TimedImages:
    table = _read_times(path.expanduser())
    timed = []
    for image in images:
        if (mjd := table.get(get_base_name(image.path.name))) is None:
            left_out.append((image.path.name, f"{path} gives it no time"))
        else:
            timed.append((image, MidExposure(mjd, "times=")))
    return timed


def _remove_duplicates(timed: TimedImages, left_out: list[tuple[str, str]]) -> TimedImages:
    """Sort by time, and keep one frame of each: a copy would vote for each of its cosmic rays."""
    kept: dict[float, tuple[ImageFile, MidExposure]] = {}
    # Of two files with one time, the larger stays: the other may be a truncated copy.
    for image, time in sorted(timed, key=lambda pair: -pair[0].path.stat().st_size):
        first, _ = kept.setdefault(time.mjd, (image, time))
        if first is not image:
            left_out.append((image.path.name, f"it has the same time as {first.path.name}"))
    return [kept[mjd] for mjd in sorted(kept)]


def _summarize_warnings(timed: TimedImages) -> str:
    flagged = [(image.path.name, time.warning) for image, time in timed if time.warning]
    if not flagged:
        return ""
    name, warning = flagged[0]
    others = f" and {len(flagged) - 1} more" * (len(flagged) > 1)
    return (
        f"the time of {name}{others} is uncertain: {warning}; correct the cards, or give "
        "times=FILE and times_exact=true"
    )


def assign_times(
    images: list[ImageFile], settings: Settings, left_out: list[tuple[str, str]]
) -> tuple[TimedImages, str]:
    """Frames with their times, in time order, and why those times may not be submitted (or "")."""
    if settings["times"] is not None and settings["cadence_s"] is not None:
        raise UserError("Give times= or cadence_s=, not both.")
    if settings["cadence_s"] is not None:
        step_days = settings["cadence_s"] / DAY_S
        timed = [
            (image, MidExposure(index * step_days, "cadence_s="))
            for index, image in enumerate(images)
        ]
        return timed, "the times come from cadence_s=, so mjd counts days from the first frame"
    if settings["times"] is None:
        timed = _remove_duplicates(_read_header_times(images, left_out), left_out)
        return timed, _summarize_warnings(timed)
    timed = _read_table_times(images, Path(settings["times"]), left_out)
    warning = "the times come from times=; add times_exact=true if they were measured"
    return _remove_duplicates(timed, left_out), "" if settings.get("times_exact") else warning
