"""Flight time that occurs twice, which would put one motion in both training and validation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from skyvigil.flight.data.checks.motion import Mask
from skyvigil.flight.data.filters import compute_moving_mean, dilate_mask
from skyvigil.flight.data.logs.streams import Array
from skyvigil.flight.data.synchronisation import Flight

# Identical rows for this long are a copy; a few are a coincidence of quantisation.
_MIN_COPY_TICKS = 11
_MIN_OVERLAP_S = 10.0
# A search key is the direction of gravity at this many instants of `_MIN_OVERLAP_S`.
_KEY_SAMPLE_COUNT = 6
_MIN_KEY_STD, _MAX_QUERY_COUNT, _NEIGHBOUR_COUNT = 0.01, 40, 12
# Two logs of one flight differ by sampling alone: by this fraction of the motion, at most.
_MAX_RELATIVE_DIFFERENCE, _MAX_COMPARED_TICKS = 0.2, 300
_ROUNDING_ERROR = 0.002
# ArduPlane subtracts its pitch trim in telemetry, and not in its own log.
_MAX_MEAN_DIFFERENCE = 0.15


@dataclass
class _Boot:
    """The usable ticks of a flight between two clock resets."""

    flight_index: int
    tick_indices: NDArray[np.intp]
    time_s: Array
    features: Array  # (N, 4) gravity's x and y in body axes, and the heading's cosine and sine


def _split_boots(flight: Flight, flight_index: int) -> Iterator[_Boot]:
    roll, pitch, yaw = (flight.values[name] for name in ("roll", "pitch", "yaw"))
    features = np.stack([np.sin(pitch), np.sin(roll) * np.cos(pitch), np.cos(yaw), np.sin(yaw)], 1)
    usable = np.flatnonzero(flight.airborne & np.isfinite(features).all(1))
    for indices in np.split(usable, np.flatnonzero(np.diff(flight.time_s[usable]) <= 0) + 1):
        yield _Boot(flight_index, indices, flight.time_s[indices], features[indices])


def _build_keys(boot: _Boot, tick_s: float) -> tuple[Array, Array]:
    """Return the search keys of the windows that have motion, and their start times."""
    offsets_s = np.linspace(0, _MIN_OVERLAP_S, _KEY_SAMPLE_COUNT)
    start_s = boot.time_s[boot.time_s + _MIN_OVERLAP_S <= boot.time_s.max(initial=-np.inf) + tick_s]
    if not len(start_s):
        return np.zeros((0, 2 * _KEY_SAMPLE_COUNT)), start_s
    axes = [np.interp(start_s[:, None] + offsets_s, boot.time_s, f) for f in boot.features.T[:2]]
    keys = np.hstack([axis - axis.mean(1, keepdims=True) for axis in axes])
    has_motion = keys.std(1) > _MIN_KEY_STD
    return keys[has_motion], start_s[has_motion]


def _find_overlap(boot: _Boot, original: _Boot, lag_s: float, tick_s: float) -> Mask | None:
    """Flag the ticks of `boot` that `original` has `lag_s` later, if all that they share agree."""
    time_s = boot.time_s + lag_s
    following = np.searchsorted(original.time_s, time_s - 0.6 * tick_s)
    is_shared = np.append(original.time_s, np.inf)[following] - time_s < 0.6 * tick_s
    if is_shared.sum() * tick_s < 0.8 * _MIN_OVERLAP_S:
        return None
    indices = np.flatnonzero(is_shared)[:: 1 + is_shared.sum() // _MAX_COMPARED_TICKS]
    boot_features = boot.features[indices]
    other = np.stack([np.interp(time_s[indices], original.time_s, f) for f in original.features.T])
    difference = boot_features - other.T
    # The quantile spares the ticks around gaps, where interpolation is poor.
    sizes = np.linalg.norm(difference - np.median(difference, 0), axis=1)
    motion = np.linalg.norm(boot_features[:, :2].std(0))
    steps = np.linalg.norm(boot_features - boot.features[(indices - 1).clip(min=0)], axis=1)
    # Two runs of one autopilot mission are alike, but differ by more than a tick of timing.
    tolerance = min(_MAX_RELATIVE_DIFFERENCE * motion, np.quantile(steps, 0.8) + _ROUNDING_ERROR)
    is_same = np.quantile(sizes, 0.8) < tolerance
    is_same &= np.abs(np.median(difference, 0)).max() < _MAX_MEAN_DIFFERENCE
    return is_shared if is_same else None


def _propose_lags(boots: list[_Boot], tick_s: float) -> dict[tuple[int, int], list[float]]:
    """Map (later, earlier) indices of `boots` to the time lags at which they look alike."""
    from scipy.spatial import KDTree

    keys, starts_s = zip(*(_build_keys(boot, tick_s) for boot in boots), strict=True)
    owners = np.repeat(np.arange(len(boots)), [len(boot_keys) for boot_keys in keys])
    all_keys, all_starts_s = np.concatenate(keys), np.concatenate(starts_s)
    if len(all_keys) < _NEIGHBOUR_COUNT:
        return {}
    tree = KDTree(all_keys, balanced_tree=False)
    matches: dict[tuple[int, int], list[tuple[float, float]]] = {}
    for owner, (own_keys, own_starts_s) in enumerate(zip(keys, starts_s, strict=True)):
        # Every overlap holds an end of one boot, so the ends are always among the queries.
        queries = np.linspace(0, len(own_keys) - 1, min(len(own_keys), _MAX_QUERY_COUNT), dtype=int)
        for query in queries:
            norm = np.linalg.norm(own_keys[query])
            distances, neighbours = tree.query(
                own_keys[query], _NEIGHBOUR_COUNT, distance_upper_bound=0.3 * norm
            )
            for distance, neighbour in zip(distances, neighbours, strict=True):
                if np.isfinite(distance) and (other := int(owners[neighbour])) != owner:
                    lag_s = (all_starts_s[neighbour] - own_starts_s[query]) * np.sign(owner - other)
                    pair = max(owner, other), min(owner, other)
                    matches.setdefault(pair, []).append((distance / norm, lag_s))
    return {
        pair: [lag_s for _, lag_s in sorted(pair_matches)[:5]]
        for pair, pair_matches in matches.items()
    }


def _find_copied_rows(flights: list[Flight]) -> list[NDArray[np.intp]]:
    """For each tick in a run of identical earlier rows, give the flight that has them; else -1."""
    frames = [pl.DataFrame([f.values[name] for name in sorted(f.values)]) for f in flights]
    hashes = np.concatenate([frame.hash_rows().to_numpy() for frame in frames])
    owners = np.repeat(np.arange(len(flights)), [len(frame) for frame in frames])
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    is_copy = first_indices[inverse] != np.arange(len(hashes))
    is_copy &= np.concatenate([flight.airborne for flight in flights])
    # A row that only holds the previous one is steady flight or a bridged dropout.
    is_held = hashes == np.roll(hashes, 1)
    is_core = compute_moving_mean(is_copy & ~is_held, _MIN_COPY_TICKS) == 1
    sources = np.where(
        dilate_mask(is_core, _MIN_COPY_TICKS) & is_copy, owners[first_indices[inverse]], -1
    )
    return np.split(sources, np.cumsum([len(frame) for frame in frames])[:-1])


def exclude_duplicates(flights: list[Flight], tick_s: float, notes: list[str]) -> list[Flight]:
    """Clear `airborne` on repeated ticks, and return the flights that have any others.

    Of two logs of one flight, the one with more data is kept.
    """
    ranked = sorted(flights, key=lambda flight: -flight.airborne.sum() * len(flight.values))
    sources = _find_copied_rows(ranked)
    boots = [boot for index, flight in enumerate(ranked) for boot in _split_boots(flight, index)]
    proposals = _propose_lags(boots, tick_s) if len(boots) > 1 else {}
    for (later, earlier), lags_s in sorted(proposals.items(), reverse=True):
        boot, original = boots[later], boots[earlier]
        for lag_s in lags_s:
            if (is_shared := _find_overlap(boot, original, lag_s, tick_s)) is not None:
                sources[boot.flight_index][boot.tick_indices[is_shared]] = original.flight_index
                break
    redundant_paths = set()
    for flight, source_indices in zip(ranked, sources, strict=True):
        if not (is_repeat := source_indices >= 0).any():
            continue
        original_path = ranked[np.bincount(source_indices[is_repeat]).argmax()].path
        name = "itself" if original_path == flight.path else original_path
        flight.airborne = flight.airborne & ~is_repeat
        if original_path != flight.path and flight.airborne.sum() * tick_s < _MIN_OVERLAP_S:
            redundant_paths.add(flight.path)
            notes.append(f"{flight.path} is left out: it is the same flight as {name}.")
        else:
            repeated_s = is_repeat.sum() * tick_s
            notes.append(f"{flight.path}: left out {repeated_s:,.0f} s that repeat part of {name}.")
    return [flight for flight in flights if flight.path not in redundant_paths]
