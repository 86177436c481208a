"""Label parsing: class codes, the healthy class, and matching labels to telemetry rows."""

import math
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from skyvigil.health.data.keys import parse_times
from skyvigil.health.data.polarity import find_healthy_labels, is_flag
from skyvigil.health.data.reading import Schema, Telemetry
from skyvigil.health.data.sources import Part, concat_text
from skyvigil.io.errors import UserError, format_name_list
from skyvigil.io.tables import column_parsing, table_reading
from skyvigil.io.tables.fill_values import is_fill_text
from skyvigil.io.tables.time_columns import TimeKind

MAX_CLASSES = 100
# Spellings of one time differ by their rounding: a spreadsheet serial with 5 decimals by 0.43 s.
_TIME_TOLERANCE_S = 0.5
_TIME_TOLERANCE_STEPS = {"date": 0.25, "elapsed": 0.25, "number": 1e-3}


@dataclass
class Labels:
    classes: list[str]  # as spelled in training; the first is healthy
    codes: Tensor  # (N,) -1 for a row without a label


def _join_by_text(rows: pl.DataFrame, labels: pl.DataFrame) -> pl.Series:
    return rows.join(labels.with_row_index(), rows.columns, "left", maintain_order="left")["index"]


def _join_by_time(rows: pl.DataFrame, labels: pl.DataFrame, kind: TimeKind) -> pl.Series:
    """Return for each of `rows` the index in `labels` with its group and, nearly, its `time`."""
    groups = [name for name in rows.columns if name != "time"]
    # The finer of the two tables sets the tolerance, so that no label reaches a neighbouring row.
    steps = [
        side.select(pl.col("time").unique().sort().diff().median()).item() or math.inf
        for side in (rows, labels)
    ]
    joined = (
        rows.with_row_index("row")
        .sort("time")
        .join_asof(
            labels.with_row_index().sort("time"),
            on="time",
            by=groups or None,
            strategy="nearest",
            tolerance=min(_TIME_TOLERANCE_S, _TIME_TOLERANCE_STEPS[kind] * min(steps)),
            check_sortedness=False,
        )
    )
    return joined.sort("row")["index"]


def match_rows(
    labels: Part, telemetry: Telemetry, schema: Schema, rows: Tensor
) -> pl.Series | None:
    """Return for each of the telemetry's `rows` the row of `labels` with its group and time.

    Only the key columns that `labels` has are compared, and times are compared by value. An entry
    is null where no row matches; the result is None if those columns do not identify a row.
    """
    names = list(table_reading.match_names(schema.keys, labels.table.columns))
    label_keys, row_keys = (
        pl.DataFrame(
            {
                "time" if name == schema.time else "group": column_parsing.parse_category_column(
                    columns[name]
                )[0]
                for name in names
            }
        )
        for columns in (
            {name: concat_text([labels], name) for name in names},
            {name: concat_text(telemetry.parts, name).gather(rows.numpy()) for name in names},
        )
    )
    if not names or label_keys.is_duplicated().any():
        return None
    matches = _join_by_text(row_keys, label_keys)
    if schema.time in names and matches.drop_nulls().n_unique() < len(label_keys):
        assert telemetry.time is not None
        assert telemetry.time_kind is not None
        has_time = label_keys["time"].is_not_null()
        timed_labels = Part(labels.name, labels.table.filter(has_time))
        label_times = parse_times(timed_labels, schema.time, telemetry.time_kind).values
        by_time = _join_by_time(
            row_keys.with_columns(time=telemetry.time[rows].numpy()),
            label_keys.filter(has_time).with_columns(time=label_times),
            telemetry.time_kind,
        )
        matches = matches.fill_null(has_time.arg_true().gather(by_time))
    if not matches.count():
        raise UserError(
            f"{labels.name} matches no row by {' and '.join(names)}. "
            "Use the telemetry's values in those columns."
        )
    return matches


def read_label_column(telemetry: Telemetry, schema: Schema, labels: str | None) -> pl.Series:
    """Return the target column, from the telemetry or from the table at the path `labels`."""
    target = schema.target or ""
    if labels is None:
        return concat_text(telemetry.parts, target)
    path = Path(labels).expanduser()
    table = table_reading.read_table(path, [target, *schema.keys])
    matches = table_reading.match_names([target, *schema.keys], table.columns)
    if target not in matches:
        raise UserError(f"{path} has no column '{target}'. Set target= to its label column.")
    part = Part(str(path), table)
    column = concat_text([part], target)
    if (
        rows := match_rows(part, telemetry, schema, torch.arange(len(telemetry.group)))
    ) is not None:
        if unmatched_count := len(column) - rows.drop_nulls().n_unique():
            telemetry.notes.append(f"{unmatched_count:,} rows of {path} match no telemetry row.")
        return column.gather(rows)
    if len(column) != len(telemetry.values):
        raise UserError(
            f"{path} has {len(column)} rows, and the telemetry {len(telemetry.values)}. "
            "Provide one label for each row, or add the group and time columns."
        )
    return column


def _encode_labels(keys: pl.Series, order: list[str]) -> Tensor:
    codes = keys.replace_strict(order, range(len(order)), default=-1, return_dtype=pl.Int64)
    return torch.from_numpy(codes.to_numpy(writable=True))


def _get_natural_sort_key(key: str) -> tuple[float, str]:
    return (int(key) if key.removeprefix("-").isdecimal() else float("inf")), key


def _parse_labels(column: pl.Series) -> tuple[pl.Series, dict[str, list[str]]]:
    """Parse `column` with `parse_category_column`; a fill value such as -999 becomes null."""
    keys, spellings = column_parsing.parse_category_column(column)
    labels = {key: texts for key, texts in spellings.items() if not is_fill_text(key)}
    return keys.set(~keys.is_in(list(labels)).fill_null(False), None), labels


def find_classes(column: pl.Series, healthy: object, notes: list[str]) -> Labels:
    """Encode training labels. Spellings that differ only in case or whitespace are one class."""
    keys, spellings = _parse_labels(column)
    names = {key: spellings[key][0].strip() for key in sorted(spellings, key=_get_natural_sort_key)}
    label_list = format_name_list(list(names.values()), 10)
    if not names:
        raise UserError(
            f"Column '{column.name}' holds no labels. Remove target= to train without labels."
        )
    if (
        healthy is not None
        and column_parsing.normalize_category(str(healthy)) is None
        and keys.null_count()
    ):
        # Some tables name the faults only, and leave the other rows empty or NA.
        keys, names[""], spellings[""] = keys.fill_null(""), str(healthy) or "NA", []
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"Column '{column.name}' has {len(names):,} different labels ({label_list}); "
            f"the limit is {MAX_CLASSES}. For remaining life, use experiment=rul."
        )
    if healthy is None:
        healthy_keys = find_healthy_labels(
            column.name, dict(keys.drop_nulls().value_counts().rows())
        )
    else:
        healthy_keys = [
            key for key in names if key == (column_parsing.normalize_category(str(healthy)) or "")
        ]
    if len(healthy_keys) != 1:
        cause = f"No row is '{healthy}'"
        if healthy is None:
            cause = f"Neither the name nor the values of '{column.name}' say which label is healthy"
        missing_label_hint = ", or to NA if the rows without a label are healthy" * bool(
            keys.null_count()
        )
        raise UserError(f"{cause}: set healthy= to one of {label_list}{missing_label_hint}.")
    if healthy is None and is_flag(set(names)):
        notes.append(
            f"Rows in which '{column.name}' is {names[healthy_keys[0]]} are the healthy ones."
        )
    for key, name in names.items():
        if other_spellings := [repr(other) for other in spellings[key] if other != name]:
            notes.append(f"Read {format_name_list(other_spellings)} as the label '{name}'.")
    if keys.null_count():
        notes.append(f"{keys.null_count():,} rows have no label, and are not learned from.")
    order = healthy_keys + [key for key in names if key != healthy_keys[0]]
    return Labels([names[key] for key in order], _encode_labels(keys, order))


def is_flag_column(column: pl.Series) -> bool:
    return is_flag(set(column_parsing.parse_category_column(column)[1]))


def match_classes(column: pl.Series, classes: list[str]) -> Labels:
    """Encode evaluation labels. Classes unseen in training are appended to `classes`."""
    keys, spellings = _parse_labels(column)
    known_keys = [column_parsing.normalize_category(name) or "" for name in classes]
    new_keys = sorted(set(spellings) - set(known_keys), key=_get_natural_sort_key)
    if "" in known_keys:
        keys = keys.fill_null("")
    if len(new_keys) > MAX_CLASSES or not keys.count():
        raise UserError(
            f"Column '{column.name}' does not hold the model's labels: it is empty, or has over "
            f"{MAX_CLASSES} other values. Set target= to the label column."
        )
    return Labels(
        classes + [spellings[key][0].strip() for key in new_keys],
        _encode_labels(keys, known_keys + new_keys),
    )
