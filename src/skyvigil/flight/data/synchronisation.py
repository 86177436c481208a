"""One file's streams as a flight: uniform ticks, with those that must not be learned marked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from skyvigil.flight.data import clock
from skyvigil.flight.data.airborne import find_runs, is_airborne
from skyvigil.flight.data.checks.motion import Mask, Motion
from skyvigil.flight.data.checks.sensors import (
    MIN_COVERAGE,
    Fault,
    Selection,
    select_best_candidate,
    select_sensors,
)
from skyvigil.flight.data.filters import dilate_mask
from skyvigil.flight.data.logs.streams import Array, Log, Stream
from skyvigil.flight.data.logs.table import Columns
from skyvigil.flight.variables import ATTITUDE, GROUND, VELOCITY
from skyvigil.io.errors import UserError, format_name_list

# A boot's range of file offsets, and the times of its ticks.
Boots = Sequence[tuple[tuple[float, float], Array]]
# Rotors take time to stop, and a flag may be logged only once a second.
_HOVER_MARGIN_S = 0.5
_MAX_HOLD_S = 2.0
# Attitude this much slower than the ticks would be extrapolation, and could exhaust memory.
_MAX_TICKS_PER_ATTITUDE = 100


@dataclass
class Source:
    path: Path
    log: Log
    columns: Columns | None  # for a table

    @property
    def master(self) -> Stream:
        return next(stream for stream in self.log.streams if stream.names == ATTITUDE)


@dataclass
class Flight:
    """One file's ticks."""

    path: Path
    time_s: Array  # (T,)
    values: dict[str, Array]  # NaN where a stream has been silent for too long
    controls: list[str]
    joined: Mask  # whether a tick follows straight on from the one before
    measured: Mask  # false where a dropout is bridged
    airborne: Mask  # in wing-borne flight
    columns: Columns | None = None
    faults: list[Fault] = field(default_factory=list)
    # Variables too incomplete or faulty to learn. A trained model uses their valid ticks.
    withheld: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def find_faulty_ticks(self, names: Sequence[str]) -> Mask:
        """Flag the ticks that a model of the variables `names` must not use."""
        masks = [fault.ticks for fault in self.faults if set(fault.variables) & set(names)]
        return np.any([np.zeros_like(self.airborne), *masks], axis=0)  # type: ignore[no-any-return]


def _sample_streams(
    streams: Sequence[Stream], boots: Boots, tick_s: float, smooth: bool
) -> dict[str, list[Array]]:
    """Return each variable's candidate columns, in order of preference."""
    candidates: dict[str, list[Array]] = {}
    for stream in streams:
        if stream.names != ATTITUDE:
            parts = [
                clock.resample_stream(clock.select_boot_samples(stream, b), t, tick_s, smooth)[0]
                for b, t in boots
            ]
            for name, column in zip(stream.names, np.concatenate(parts).T, strict=True):
                candidates.setdefault(name, []).append(column)
    return candidates


def _find_hover(streams: Sequence[Stream], boots: Boots, tick_s: float) -> Mask:
    """Flag the ticks at which any of `streams` last showed hover."""
    parts = []
    for boot, time_s in boots:
        is_hovering = np.zeros(len(time_s), bool)
        for flags in (clock.select_boot_samples(stream, boot) for stream in streams):
            if len(flags.time_s):
                latest = np.searchsorted(flags.time_s, time_s, "right") - 1
                is_hovering |= flags.values[latest.clip(min=0), 0] > 0
        parts.append(dilate_mask(is_hovering, int(np.ceil(_HOVER_MARGIN_S / tick_s - 1e-6))))
    return np.concatenate(parts)


def _convert_to_body_axes(values: dict[str, Array], motion: Motion) -> dict[str, Array]:
    if not set(GROUND) <= set(values):
        return values
    ground = np.stack([values[name] for name in GROUND], 1)
    body = dict(zip(VELOCITY, motion.rotate_to_body(ground).T, strict=True))
    return {n: v for n, v in values.items() if n not in GROUND} | body | {"climb": -ground[:, 2]}


def _find_airborne(
    candidates: dict[str, list[Array]], boots: Boots, tick_s: float, is_table: bool
) -> tuple[Mask, bool]:
    """Flag the airborne ticks by whichever sensor works at each, and tell if there was a speed."""
    merged, held_tick_count = {}, int(np.ceil(_MAX_HOLD_S / 2 / tick_s))
    for name, columns in candidates.items():
        merged[name] = columns[0]
        for column in columns[1:]:
            # An estimator that stops may go on logging its last value.
            is_held = ~dilate_mask(merged[name] != np.roll(merged[name], 1), held_tick_count)
            is_better = np.isnan(merged[name]) | (is_held & np.isfinite(column))
            is_better |= (name == "airspeed") & (column > merged[name])
            merged[name] = np.where(is_better, column, merged[name])
    if set(GROUND) <= set(merged):
        # Only the norm of the velocity is used, so its axes do not matter.
        merged |= {body: merged[world] for body, world in zip(VELOCITY, GROUND, strict=True)}
        merged["climb"] = -merged["vd"]
    edges = np.cumsum([0, *(len(time_s) for _, time_s in boots)])
    parts, has_speed = [], False
    for (_, time_s), (start, stop) in zip(boots, pairwise(edges), strict=True):
        flags = is_airborne(time_s, {name: column[start:stop] for name, column in merged.items()})
        parts.append(np.full(len(time_s), is_table) if flags is None else flags)
        has_speed |= flags is not None
    return np.concatenate(parts), has_speed


def _select_controls(candidates: dict[str, list[Array]], ticks: Mask) -> dict[str, Array]:
    controls: dict[str, Array] = {}
    for name, columns in candidates.items():
        best = select_best_candidate(
            [Selection({name: candidate_column}) for candidate_column in columns],
            lambda s: s,
            ticks,
        )
        if best.compute_coverage(ticks) >= MIN_COVERAGE:
            controls |= best.values
    return controls


def _describe_ticks(flight: Flight, ticks: Mask, tick_s: float) -> str:
    times = [f"{flight.time_s[start]:.1f}" for start, _ in find_runs(ticks)]
    return f"{ticks.sum() * tick_s:,.1f} s, from time {format_name_list(times, 4)} s"


def _withhold_failed_variables(flight: Flight, selection: Selection) -> None:
    """Move to `flight.withheld` the variables that would cost most of the flight, and note why."""
    names_by_cause: dict[str, list[str]] = {}
    for name in [name for name in flight.values if name not in (*ATTITUDE, *flight.controls)]:
        faults = [f for f in flight.faults if f.is_attributed and name in f.variables]
        is_valid = np.isfinite(flight.values[name])
        for fault in faults:
            is_valid &= ~fault.ticks
        causes = [cause for names, cause in selection.contradicted.items() if name in names]
        causes = [] if flight.columns else causes
        if not causes and (coverage := is_valid[flight.airborne].mean()) < MIN_COVERAGE:
            reason = " and ".join(fault.cause for fault in faults) or "the log lacks the remainder"
            causes = [f"only {coverage:.0%} of the flight is valid: {reason}"]
        if causes:
            flight.withheld[name] = flight.values.pop(name)
            names_by_cause.setdefault(causes[0], []).append(name)
    # A table's columns may follow conventions of their own, which the model can learn.
    for cause in selection.contradicted.values() if flight.columns else ():
        flight.notes.append(f"{flight.path}: {cause}. Check those columns' axes and units.")
    for cause, names in names_by_cause.items():
        flight.notes.append(f"{flight.path}: left out {', '.join(names)}, because {cause}.")


def _note_faults(flight: Flight, tick_s: float) -> None:
    for fault in flight.faults:
        ticks = fault.ticks & flight.airborne
        if ticks.any() and set(fault.variables) & set(flight.values):
            extent = _describe_ticks(flight, ticks, tick_s)
            flight.notes.append(f"{flight.path}: left out {extent}, because {fault.cause}.")


def _sample_attitude(source: Source, tick_s: float) -> tuple[Boots, Array, Array, Mask]:
    """Return the boots, and for each tick the attitude, its age, and whether it is joined."""
    boots, attitudes, starts = [], [], [0]
    for boot in clock.split_at_clock_resets(source.master):
        master = clock.select_boot_samples(source.master, boot)
        if clock.compute_period_s(master) > _MAX_TICKS_PER_ATTITUDE * tick_s:
            continue
        if segments := list(clock.generate_tick_times(master, tick_s)):
            boots.append((boot, np.concatenate(segments)))
            attitudes.append(clock.resample_attitude(master, boots[-1][1], tick_s))
            starts += (starts[-1] + np.cumsum([len(segment) for segment in segments])).tolist()
    if not boots:
        raise UserError(
            f"{source.path} has no two attitudes in time order and within "
            f"{_MAX_TICKS_PER_ATTITUDE * tick_s:g} s of each other."
        )
    angles, age_s = (np.concatenate(part) for part in zip(*attitudes, strict=True))
    return boots, angles, age_s, ~np.isin(np.arange(len(angles)), starts)


def synchronise(source: Source, tick_s: float) -> Flight:
    """The source on ticks `tick_s` apart; an error if it has no flight or no controls."""
    boots, angles, age_s, joined = _sample_attitude(source, tick_s)
    is_table = source.columns is not None
    candidates = _sample_streams(source.log.streams, boots, tick_s, not is_table)
    period_s, hover = (
        clock.compute_period_s(source.master),
        _find_hover(source.log.hover, boots, tick_s),
    )
    is_flying, has_speed = _find_airborne(candidates, boots, tick_s, is_table)
    motion = Motion(tick_s, period_s, angles, age_s, is_flying & ~hover, joined)
    selection = (
        select_sensors(candidates, motion, is_table) if motion.is_checked.any() else Selection()
    )
    has_ground_speed = {"gps_speed", GROUND[0], VELOCITY[0]} & candidates.keys()
    airspeed_faults = [fault.ticks for fault in selection.faults if "airspeed" in fault.variables]
    if has_ground_speed and airspeed_faults:
        # A pitot that is stuck high must not make time on the ground count as flight.
        airspeed = np.where(np.any(airspeed_faults, 0), np.nan, selection.values["airspeed"])
        checked_candidates = candidates | {"airspeed": [airspeed]}
        is_flying &= _find_airborne(checked_candidates, boots, tick_s, is_table)[0]
    is_hovering = is_flying & hover
    airborne, missing_description = is_flying & ~is_hovering, []
    if is_flying.any() and not airborne.any():
        missing_description.append(
            "no wing-borne flight (it is a VTOL aircraft that only hovers or transitions)"
        )
    elif not airborne.any():
        explanation = "it never leaves the ground" if has_speed else "it has no speed to show one"
        missing_description.append(f"no flight ({explanation})")
    controls = _select_controls(
        _sample_streams(source.log.controls, boots, tick_s, False),
        airborne if airborne.any() else ~airborne,
    )
    missing_description += ["no controls (neither servo outputs nor radio channels)"] * (
        not controls
    )
    if missing_description:
        raise UserError(f"{source.path} has {' and '.join(missing_description)}.")
    state = _convert_to_body_axes(selection.values, motion)
    flight = Flight(
        source.path,
        np.concatenate([time_s for _, time_s in boots]),
        dict(zip(ATTITUDE, angles.T, strict=True)) | state | controls,
        list(controls),
        joined,
        age_s < 0.9 * max(tick_s, 1.2 * period_s - tick_s / 5),
        airborne,
        source.columns,
        selection.faults,
    )
    if is_hovering.any():
        flight.notes.append(
            f"{source.path}: left out {is_hovering.sum() * tick_s:,.0f} s of hover and transition; "
            f"{airborne.sum() * tick_s:,.0f} s are wing-borne."
        )
    _withhold_failed_variables(flight, selection)
    _note_faults(flight, tick_s)
    return flight
