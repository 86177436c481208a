"""Advice: merges alarms into events, each with its most deviating channels and an action."""

import fnmatch
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Card
from skyvigil.health.data.reading import Telemetry
from skyvigil.health.model.channels import find_last_rows
from skyvigil.health.model.diagnoser import Diagnosis, get_unseen_novelty
from skyvigil.health.model.windows import break_at_gaps, compute_order_and_age
from skyvigil.io.tables.column_parsing import normalize_category
from skyvigil.io.tables.table_reading import read_columns

UNRECOGNISED = "unrecognised"
DEFAULT_ACTIONS = Path(__file__).with_name("actions.csv")
# With times, an event continues across at most this many rows with the verdict unknown.
_MAX_BRIDGED_ROWS = 4
# With times, a new label starts a new event only if it persists for this many rows.
_MIN_STABLE_LABEL_ROWS = 8
# Rows over this multiple of the healthy limit form an unrecognised event, if less than this
# fraction of the rows in their run has an alarm.
_UNRECOGNISED_NOVELTY = 4.0
_MAX_UNRECOGNISED_ALARM_FRACTION = 0.2
_MAX_EVENT_CHANNELS = 3
_MAX_UNSEEN_CHANNELS = 20


def read_actions(path: Path, faults: list[str]) -> dict[str, str]:
    """Return each fault's action: from its exact row, or else from the first matching pattern."""
    table = read_columns(path, {"fault": ("fault", "label"), "action": ("action", "advice")})
    rows = [
        (normalize_category(name.removeprefix("'")) or "", action)
        for name, action in zip(table["fault"], table["action"], strict=True)
    ]
    actions = {}
    for fault in faults:
        key = normalize_category(fault) or ""
        matching_actions = (action for pattern, action in rows if fnmatch.fnmatchcase(key, pattern))
        actions[fault] = dict(rows).get(key, next(matching_actions, ""))
    return actions


def _number_runs(flag: pl.Expr) -> pl.Expr:
    return pl.struct("series", flag.alias("flag")).rle_id()


def _select_event_rows(rows: pl.DataFrame, timed: bool) -> pl.DataFrame:
    """Return the rows that belong to events, with an `event` id; `fault` is 0 if unrecognised."""
    alarm, fault, segment = pl.col("verdict") == 2, pl.col("fault"), pl.col("segment")
    rows = rows.with_columns(
        gap=_number_runs(alarm),
        novelty_run=_number_runs(alarm | pl.col("is_novel")),
        is_between=(alarm.shift(1) & (pl.col("series").diff() == 0)).fill_null(False),
        is_before=(alarm.shift(-1) & (pl.col("series").diff(-1) == 0)).fill_null(False),
    )
    is_bridge = (
        (pl.len() <= _MAX_BRIDGED_ROWS * timed)
        & (pl.col("verdict") == 1).all()
        & pl.col("is_between").first()
        & pl.col("is_before").last()
    ).over("gap")
    fault_rows = rows.with_columns(is_in_event=alarm | is_bridge).with_columns(
        segment=_number_runs(pl.col("is_in_event"))
    )
    fault_rows = fault_rows.filter("is_in_event").with_columns(
        label_run=pl.struct(segment, fault).rle_id()
    )
    # Debounce the labels: a short run takes the label of a stable run in its segment.
    stable_fault = pl.when(
        pl.len().over("label_run") >= (_MIN_STABLE_LABEL_ROWS if timed else 1)
    ).then(fault)
    fault_rows = fault_rows.with_columns(stable_fault=stable_fault).with_columns(
        fault=pl.col("stable_fault")
        .forward_fill()
        .backward_fill()
        .fill_null(fault.mode().min())
        .over(segment)
    )
    unrecognised_rows = rows.filter(
        pl.col("is_novel") & (alarm.mean().over("novelty_run") < _MAX_UNRECOGNISED_ALARM_FRACTION)
    )
    columns = "sorted_index", "row", "fault", "p_fault", "event"
    return pl.concat(
        [
            fault_rows.with_columns(event=2 * pl.struct(segment, fault).rle_id()).select(columns),
            unrecognised_rows.with_columns(
                fault=0 * fault, event=2 * pl.col("novelty_run") + 1
            ).select(columns),
        ]
    )


def _summarise_events(rows: pl.DataFrame, votes: pl.DataFrame, channel_count: int) -> pl.DataFrame:
    """Return one row for each event in `rows`, with the channels of highest weight in `votes`."""
    is_deviating = (pl.col("weight") > 0) | (pl.int_range(pl.len()) == 0)
    leading = (
        votes.group_by("event", "channel")
        .agg(pl.sum("weight"))
        .sort("weight", "channel", descending=[True, False])
        .group_by("event")
        .agg(pl.col("channel").filter(is_deviating).head(channel_count))
    )
    events = rows.group_by("event").agg(
        pl.first("sorted_index", "fault"),
        first=pl.first("row"),
        last=pl.last("row"),
        rows=pl.len(),
        p_fault=pl.max("p_fault"),
    )
    return events.join(leading, "event").drop("event")


def _find_alarm_events(
    rows: pl.DataFrame, diagnosis: Diagnosis, unseen_channels: Tensor, timed: bool
) -> pl.DataFrame:
    """Return the events of known faults, and of rows far over the healthy limit."""
    rows = _select_event_rows(rows, timed)
    indices = torch.tensor(rows["row"].to_numpy())
    channels = diagnosis.channels[indices]
    # Unseen values have events of their own.
    weights = diagnosis.deviations[indices] * ~torch.isin(channels, unseen_channels)
    votes = {
        "event": rows["event"].to_numpy().repeat(channels.shape[1]),
        "channel": channels.flatten().numpy(),
        "weight": weights.flatten().numpy(),
    }
    return _summarise_events(rows, pl.DataFrame(votes), _MAX_EVENT_CHANNELS)


def _find_unseen_events(
    rows: pl.DataFrame, channels: Tensor, is_unseen: Tensor, timed: bool
) -> pl.DataFrame:
    """Return an unrecognised event for each run of sorted rows in the `(N, U)` mask `is_unseen`."""
    has_unseen = is_unseen.any(1)
    is_start = (pl.col("sorted_index").diff() > 1 + _MAX_BRIDGED_ROWS * timed) | (
        pl.col("series").diff() != 0
    )
    rows = rows.filter(has_unseen.numpy()).with_columns(
        event=is_start.fill_null(True).cum_sum(), fault=0 * pl.col("fault")
    )
    row_indices, channel_indices = is_unseen[has_unseen].nonzero().t()
    votes = pl.DataFrame(
        {
            "event": rows["event"].gather(row_indices.numpy()),
            "channel": channels[channel_indices].numpy(),
            "weight": torch.ones(len(row_indices)).numpy(),
        }
    )
    return _summarise_events(rows, votes, _MAX_UNSEEN_CHANNELS)


def find_events(
    telemetry: Telemetry,
    diagnosis: Diagnosis,
    unseen: tuple[Tensor, Tensor],
    card: Card,
    actions: dict[str, str],
) -> pl.DataFrame:
    """Return one row for each event, by group and time. `first_row` and `last_row` count from 1.

    `unseen` is the result of `locate_unseen`.
    """
    classes, channels, time_column = (
        card["classes"],
        card["schema"]["channels"],
        card["schema"]["time"],
    )
    order, age = compute_order_and_age(telemetry.values, telemetry.group, telemetry.time)
    unseen_channels, is_unseen = unseen[0], unseen[1][order]
    if telemetry.time is not None:
        age = break_at_gaps(age, telemetry.time[order])
        # An unseen value persists until its channel's next reading.
        has_reading = telemetry.values[:, unseen_channels][order].isfinite()
        is_unseen = is_unseen.gather(0, find_last_rows(has_reading, age))
    # A changed constant sets the peak statistic, and must not raise a second event through it.
    is_peak_set = diagnosis.statistics[:, 2] == get_unseen_novelty()
    novelty = torch.where(
        is_peak_set, diagnosis.statistics[:, :2].amax(1), diagnosis.statistics.amax(1)
    )
    is_explained = is_peak_set & (novelty <= 1) & (not card["is_labelled"])
    series = {
        "sorted_index": torch.arange(len(order)),
        "row": order,
        "series": (age == 0).cumsum(0),
        "verdict": diagnosis.verdict.masked_fill(is_explained, 1)[order],
        "fault": diagnosis.fault[order],
        "p_fault": diagnosis.p_fault[order],
        "is_novel": novelty[order] > _UNRECOGNISED_NOVELTY,
    }
    rows = pl.DataFrame({name: column.numpy() for name, column in series.items()})
    timed = time_column is not None
    events = pl.concat(
        [
            _find_alarm_events(rows, diagnosis, unseen_channels, timed),
            _find_unseen_events(rows, unseen_channels, is_unseen, timed),
        ]
    ).sort("sorted_index", "fault", maintain_order=True)
    fault = pl.Series([UNRECOGNISED, *classes[1:]]).gather(events["fault"])
    first, last = events["first"], events["last"]
    keys = {key.name: key.alias("key") for key in telemetry.keys}
    times = keys.pop(time_column) if timed else pl.int_range(1, len(order) + 1, eager=True)
    columns = {
        "start": times.gather(first),
        "end": times.gather(last),
        "fault": fault,
        "channels": events["channel"]
        .list.eval(pl.element().replace_strict(dict(enumerate(channels)), return_dtype=pl.String))
        .list.join("; "),
        "action": fault.replace_strict(actions, return_dtype=pl.String),
        "p_fault": events["p_fault"],
        "rows": events["rows"],
        "first_row": first + 1,
        "last_row": last + 1,
    }
    return prepend_keys(
        pl.DataFrame([key.gather(first).alias(name) for name, key in keys.items()]),
        columns,
    )


def prepend_keys(keys: pl.DataFrame, columns: dict[str, pl.Series]) -> pl.DataFrame:
    """Return `keys` followed by `columns`. A key whose name is in `columns` gets `input_` first."""
    key_columns = [
        key.alias(f"input_{key.name}" if key.name in columns else key.name) for key in keys
    ]
    return pl.DataFrame([*key_columns, *(column.alias(name) for name, column in columns.items())])
