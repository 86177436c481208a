"""Preparation of training rows: sorting, numeric columns, folds and state detection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.health.data.reading import Schema, Telemetry
from skyvigil.health.model import monitor as monitoring
from skyvigil.health.model.baseline import Baseline, fit_baselines
from skyvigil.health.model.channels import Channels, fit_channels
from skyvigil.health.model.windows import (
    break_after_outages,
    break_at_gaps,
    compute_order_and_age,
    split_row_blocks,
)
from skyvigil.health.training.folds import Folds, build_folds
from skyvigil.io.errors import UserError
from skyvigil.io.memory import require_memory

_MAX_COLUMNS = 8192
_BASELINE_ROWS = 40_000


@dataclass
class SortedRows:
    """Training rows sorted by group and time, as numeric columns."""

    channels: Channels
    columns: Tensor  # (N, D)
    is_context: Tensor  # (D,)
    is_incomplete: Tensor  # (N,) rows that lack a required channel
    has_gap: Tensor  # (N,) the same, with lost samples that are not yet overdue
    outages: Tensor  # (N, D)
    order: Tensor
    age: Tensor
    group: Tensor


@dataclass
class StateDetection:
    """The fitted baseline and monitor, and their out-of-fold outputs for each sorted row."""

    baseline: Baseline
    monitor: monitoring.Monitor
    signals: Tensor  # (N, 2D)
    statistics: Tensor  # (N, 3)
    summary: Tensor  # (N, P)


def _find_context_columns(channels: Channels, is_category: Tensor) -> Tensor:
    """Return the `(D,)` mask of columns that may predict others, but get no limits of their own.

    These are the gap flags, and the categories if they outnumber the numeric columns: they are far
    from Gaussian, and would then set the limits.
    """
    is_context = is_category[channels.source]
    numeric_count = int((~is_category).sum())
    if not 0 < numeric_count < is_context.sum():
        is_context[:] = False
    is_context[len(is_context) - len(channels.gappy) :] = True
    return is_context


def sort_rows(
    telemetry: Telemetry, schema: Schema, device: torch.device, split_at_gaps: bool
) -> SortedRows:
    values, group, time = telemetry.to(device)
    levels = [len(schema.levels.get(name, ())) for name in schema.channels]
    order, age = compute_order_and_age(values, group, time)
    state_codes = [schema.state_codes.get(name, []) for name in schema.channels]
    channels = fit_channels(values, levels, state_codes, None if time is None else order)
    if len(channels.source) > _MAX_COLUMNS:
        raise UserError(
            f"With their categories and gaps the channels make {len(channels.source):,} columns, "
            f"over the limit of {_MAX_COLUMNS:,}. Exclude some with ignore=."
        )
    require_memory(24 * len(values) * len(channels.source), "Training", "Use fewer rows.")
    if split_at_gaps and time is not None:
        age = break_at_gaps(age, time[order])
    held = channels.hold(values[:, channels.held][order], age)
    columns = torch.empty(len(values), len(channels.source), device=device)
    for _, start, end in split_row_blocks(len(values), values.shape[1], 0, values):
        columns[start:end] = channels(values[order[start:end]], held[start:end])
    is_missing = channels.find_missing(values, order, held)
    missing_fraction = channels.compute_missing_fraction(is_missing, age)
    is_incomplete, has_gap = missing_fraction > 0, is_missing[:, channels.required].any(1)
    if split_at_gaps:
        age = break_after_outages(age, missing_fraction)
    is_context = _find_context_columns(channels, order.new_tensor(levels) > 0)
    outages = monitoring.find_outages(columns, age)
    return SortedRows(
        channels, columns, is_context, is_incomplete, has_gap, outages, order, age, group[order]
    )


def _is_serial(rows: SortedRows, y: Tensor) -> bool:
    """Return whether untimed rows form a series: labels persist, and adjacent rows are close."""
    sample = rows.columns[:5000, : len(rows.channels.numeric)].nan_to_num()
    short_lag_distance, long_lag_distance = (
        (sample[lag:] - sample[:-lag]).abs().mean(0) for lag in (1, 32)
    )
    return bool(
        (y > 0).sum() >= 5 * (y[y >= 0].diff() != 0).sum()
        and (short_lag_distance / long_lag_distance).nanmedian() < 0.5
    )


def split_rows(rows: SortedRows, y: Tensor, settings: Settings) -> Folds:
    timed = settings["time"] is not None
    folds = build_folds(
        y.cpu(),
        rows.group.cpu(),
        timed or _is_serial(rows, y),
        settings["folds"] or (5 if len(y) <= 20_000 else 3),
        max(settings["windows"], default=16),
        settings["seed"],
    )
    return Folds(folds.count, folds.fold.to(y.device), folds.training.to(y.device), folds.method)


def detect_state(
    rows: SortedRows, is_healthy: Tensor, folds: Folds, settings: Settings
) -> StateDetection:
    healthy_rows = is_healthy.nonzero()[:, 0]
    healthy_rows = healthy_rows[:: 1 + len(healthy_rows) // _BASELINE_ROWS]
    full_baseline, by_fold = fit_baselines(
        rows.columns[healthy_rows], folds.fold[healthy_rows], folds.count, rows.is_context
    )
    signals = rows.columns.new_empty(len(rows.columns), 2 * rows.columns.shape[1])
    distances = rows.columns.new_empty(len(rows.columns), 2)
    for fold, baseline in enumerate([full_baseline, *by_fold], -1):
        for block_rows in (folds.fold == fold).nonzero()[:, 0].split(2048):
            signals[block_rows], distances[block_rows] = baseline(
                baseline.standardise(rows.columns[block_rows])
            )
    healthy_folds, timed = folds.fold.where(is_healthy, -1), settings["time"] is not None
    monitor, statistics, summary = monitoring.fit_monitor(
        signals,
        distances,
        rows.age,
        rows.outages,
        full_baseline.monitored,
        healthy_folds,
        timed,
        settings["max_false_alarm_rate"],
    )
    return StateDetection(full_baseline, monitor, signals, statistics, summary)
