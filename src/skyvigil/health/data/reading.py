"""Data acquisition: tables to tensors."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.health.data import keys as key_columns
from skyvigil.health.data.missing_values import (
    Profile,
    build_fill_mask,
    profile_channel,
    remove_fill_categories,
    remove_fill_values,
)
from skyvigil.health.data.sources import Part, Source, convert_to_text, load_parts
from skyvigil.health.model.channels import MAX_INDICATORS_PER_CHANNEL, STATE_CODE_COUNT
from skyvigil.health.model.fill_mask import FillMask
from skyvigil.io.errors import UserError, create_unknown_name_error, format_name_list
from skyvigil.io.name_lists import parse_name_list
from skyvigil.io.tables import column_parsing, table_reading
from skyvigil.io.tables.fill_values import parse_missing_option
from skyvigil.io.tables.time_columns import TimeKind

MAX_CHANNELS = 5000
# The levels stored for each categorical channel, to distinguish rare levels from unseen ones.
MAX_LEVELS = 1024
# A channel of small integers with a value rarer than this fraction is treated as a count.
_MIN_STATE_CODE_FRACTION = 0.01
_DATE_OR_CLOCK = (
    r"^(19|20)\d\d[-/.]\d\d?[-/.]\d|^\d\d?[-/. ]\w{1,9}[-/. ](19|20)\d\d\b|\d:\d\d:\d\d"
)
# A column with fewer steps than this is never classified as a counter.
_MIN_COUNTER_STEP_COUNT = 30
# In a clock, over this fraction of the steps is within this relative tolerance of the median.
_MIN_REGULAR_STEP_FRACTION = 0.8
_CLOCK_STEP_TOLERANCE = 0.1


@dataclass
class Schema:
    """The mapping from a table's columns to a model's input. It is stored in the model card."""

    target: str | None = None
    group: str | None = None
    time: str | None = None
    columns: list[str] | None = None
    channels: list[str] = field(default_factory=list)
    levels: dict[str, list[str]] = field(default_factory=dict)  # the most frequent first
    time_kind: TimeKind | None = None
    missing: list[float] | None = None  # the fill values; None to detect them
    profiles: dict[str, Profile] = field(default_factory=dict)  # of the numeric channels
    state_codes: dict[str, list[int]] = field(default_factory=dict)  # of flags and numbered modes

    def build_fill_mask(self) -> FillMask:
        return build_fill_mask([self.profiles.get(name) for name in self.channels], self.missing)

    @property
    def keys(self) -> list[str]:
        return [name for name in (self.group, self.time) if name]


@dataclass
class Telemetry:
    values: Tensor  # (N, C) float64; NaN where missing; a category's level, or -1 for another
    group: Tensor  # (N,) int64
    time: Tensor | None  # (N,) float64
    keys: pl.DataFrame  # each row's file (if several), group and time, as the user wrote them
    parts: list[Part]
    time_kind: TimeKind | None
    notes: list[str]

    def to(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        time = None if self.time is None else self.time.to(device)
        return self.values.to(device), self.group.to(device), time


def _resolve_column_name(name: str, key: str, part: Part) -> str:
    if matches := table_reading.match_names([name], part.table.columns):
        return matches[name]
    raise part.create_error(
        f"{key}: {create_unknown_name_error('column', name, part.table.columns)}"
    )


def _parse_numbers(part: Part, names: list[str], required: bool) -> dict[str, pl.Series]:
    """Return those of the columns `names` that hold numbers, as float64."""
    columns = part.get_columns(names)
    texts = [column.alias(str(index)) for index, column in enumerate(columns.values())]
    # One cast of all text columns runs in parallel, and suffices for most tables.
    cast_columns = (
        pl.DataFrame(texts).select(pl.col(pl.String).cast(pl.Float64, strict=False)).to_dict()
    )
    numbers = {}
    for index, (name, column) in enumerate(columns.items()):
        parsed = None if part.decimal_comma else cast_columns.get(str(index))
        try:
            if parsed is None or parsed.null_count() != column.null_count():
                column = convert_to_text(column) if column.dtype == pl.Duration else column
                parsed = column_parsing.parse_number_column(column, part.decimal_comma, required)
        except UserError as error:
            raise part.create_error(error) from error
        if parsed is not None:
            numbers[name] = parsed
    return numbers


def _parse_state_codes(part: Part, name: str) -> pl.Series:
    """Return a flag or a numbered mode as float64, with -1 for a word such as STANDBY."""
    column = part.get_column(name)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    text = convert_to_text(column)
    try:
        numbers = column_parsing.parse_number_text(text, part.decimal_comma)
    except UserError as error:
        raise part.create_error(error) from error
    if numbers.null_count() == text.null_count():
        return numbers
    keys = column_parsing.parse_category_column(text)[0]
    is_word = (
        numbers.is_null() & ~keys.is_in(table_reading.PLACEHOLDERS) & ~keys.str.starts_with("#")
    )
    return numbers.set(is_word.fill_null(False), -1.0)


def _find_state_codes(readings: NDArray[np.float64], profile: Profile) -> list[int]:
    """Return the values of a flag or of a mode numbered from 0 or 1; none for another channel."""
    if profile["low"] not in (0, 1) or profile["high"] >= STATE_CODE_COUNT or (readings % 1).any():
        return []
    row_counts = np.bincount(readings.astype(np.int64))
    codes = row_counts.nonzero()[0]
    has_tail = row_counts[codes].min() < _MIN_STATE_CODE_FRACTION * len(readings)
    is_count = profile["continuous"] or has_tail or (np.diff(readings) >= 0).all()
    return [] if profile["high"] > 1 and is_count else codes.tolist()


def _read_categories(parts: list[Part], names: list[str]) -> dict[str, pl.Series]:
    """Return each row's normalized category in the columns `names`."""
    by_part = [part.get_columns(names) for part in parts]
    return {
        name: column_parsing.parse_category_column(
            pl.concat([convert_to_text(columns[name]) for columns in by_part])
        )[0]
        for name in names
    }


def _assemble_telemetry(
    parts: list[Part],
    numbers: list[dict[str, pl.Series]],
    categories: dict[str, pl.Series],
    schema: Schema,
) -> Telemetry:
    group, time, time_kind = key_columns.read_groups(parts, schema.group), None, None
    if schema.time:
        time, time_kind = key_columns.read_times(parts, schema.time, schema.time_kind)
        group = key_columns.separate_histories(parts, group, time, schema.time)
    by_channel = np.empty((len(schema.channels), len(group)))
    for row, name in zip(by_channel, schema.channels, strict=True):
        if name in schema.levels:
            text = categories[name]
            codes = {level: float(code) for code, level in enumerate(schema.levels[name])}
            column = text.replace_strict(codes, default=-1.0).set(text.is_null(), None)
            row[:] = column.to_numpy()
        else:
            np.concatenate([part[name].to_numpy() for part in numbers], out=row)
    values = torch.from_numpy(by_channel).t().contiguous()
    notes = remove_fill_values(values, schema.channels, schema.build_fill_mask())
    keys = key_columns.read_key_text(parts, schema.keys)
    return Telemetry(values, group, time, keys, parts, time_kind, notes)


def _is_counter(readings: NDArray[np.float64], group: NDArray[np.int64]) -> bool:
    """Return whether a column increases strictly within groups, like an index or a clock."""
    steps = np.diff(readings)[np.diff(group) == 0]
    if len(steps) < _MIN_COUNTER_STEP_COUNT or not (steps > 0).all():
        return False
    # A clock has a nearly constant step, unlike a channel that the rows are sorted by.
    relative_steps = steps / np.median(steps)
    is_regular = abs(relative_steps - 1) < _CLOCK_STEP_TOLERANCE
    return bool((readings % 1 == 0).all() or np.mean(is_regular) > _MIN_REGULAR_STEP_FRACTION)


def _find_levels(text: pl.Series) -> tuple[list[str], str]:
    """Return a text column's levels, the most frequent first, and any reason to leave it out."""
    counts = text.drop_nulls().value_counts().sort("count", "text", descending=True)
    repeated_counts = counts["count"].filter(counts["count"] > 1)
    reason = "empty" * counts.is_empty()
    # Dates as categories would make every later row a new category.
    if len(counts) and counts["text"].str.contains(_DATE_OR_CLOCK).all():
        reason = "a counter or clock"
    elif 2 * repeated_counts.head(MAX_INDICATORS_PER_CHANNEL).sum() < counts["count"].sum():
        reason = "an id or free text"
    return counts["text"].head(MAX_LEVELS).to_list(), reason


def read_training_telemetry(source: Source, settings: Settings) -> tuple[Telemetry, Schema]:
    """Read the training rows, and infer the schema, including which columns are channels."""
    roles = {k: str(settings[k]) for k in ("target", "group", "time") if settings[k] is not None}
    ignore, columns = (
        parse_name_list(settings["ignore"]) or [],
        parse_name_list(settings["columns"]),
    )
    parts = load_parts(source, [*roles.values(), *ignore], columns, settings["sheet"])
    schema = Schema(columns=columns, missing=parse_missing_option(settings["missing"]))
    if settings["labels"] and "target" in roles:
        schema.target = roles.pop("target")
        ignore += list(table_reading.match_names([schema.target], parts[0].table.columns))
    for key, name in roles.items():
        setattr(schema, key, _resolve_column_name(name, f"{key}=", parts[0]))
    reserved_names = [getattr(schema, key) for key in roles]
    if len(set(reserved_names)) < len(reserved_names):
        raise UserError(
            f"target=, group= and time= must name different columns; got {reserved_names}."
        )
    reserved_names += [_resolve_column_name(name, "ignore=", parts[0]) for name in ignore]
    names = [name for name in parts[0].table.columns if name not in reserved_names]
    if len(names) > MAX_CHANNELS:
        raise parts[0].create_error(
            f"{len(names):,} channels are over the limit of {MAX_CHANNELS:,}. "
            "Exclude some with ignore=."
        )
    numbers = [_parse_numbers(part, names, False) for part in parts]
    text_names = [name for name in names if not all(name in part for part in numbers)]
    categories = _read_categories(parts, text_names)
    fill_notes = remove_fill_categories(categories, schema.missing)
    group = key_columns.read_groups(parts, schema.group).numpy()
    excluded_by_reason: dict[str, list[str]] = {}
    for name in names:
        if name in categories:
            levels, reason = _find_levels(categories[name])
            if not reason:
                schema.levels[name] = levels
        else:
            values = np.concatenate([part[name].to_numpy() for part in numbers])
            profile, is_reading = profile_channel(values, schema.missing)
            if profile is None:
                reason = "holding only fill values" if np.isfinite(values).any() else "empty"
            elif settings["experiment"] != "rul" and _is_counter(
                values[is_reading], group[is_reading]
            ):
                reason = "a counter or clock"
            else:
                schema.profiles[name], reason = profile, ""
                if codes := _find_state_codes(values[is_reading], profile):
                    schema.state_codes[name] = codes
        (excluded_by_reason.setdefault(reason, []) if reason else schema.channels).append(name)
    if not schema.channels:
        raise parts[0].create_error("no column is left to use as a channel.")
    telemetry = _assemble_telemetry(parts, numbers, categories, schema)
    schema.time_kind = telemetry.time_kind
    telemetry.notes += fill_notes
    telemetry.notes += [
        f"Left out as {cause}: {format_name_list(excluded_names)}."
        for cause, excluded_names in excluded_by_reason.items()
    ]
    return telemetry, schema


def read_telemetry_with_schema(source: Source, schema: Schema, settings: Settings) -> Telemetry:
    """Read rows for a trained model. Columns are matched by name, and extra ones are ignored."""
    expected, columns = schema.channels + schema.keys, parse_name_list(settings["columns"])
    layouts = []
    if schema.columns:
        # New rows of a headerless table often come without the column of labels.
        layouts = [schema.columns, [name for name in schema.columns if name != schema.target]]
    parts = load_parts(source, expected, columns, settings["sheet"], layouts)
    numeric = [name for name in schema.channels if name not in schema.levels | schema.state_codes]
    for part in parts:
        part.get_columns(expected)  # One error names all the absent columns.
    if (missing := parse_missing_option(settings["missing"])) is not None:
        schema = replace(schema, missing=missing)
    numbers = [
        _parse_numbers(part, numeric, True)
        | {name: _parse_state_codes(part, name) for name in schema.state_codes}
        for part in parts
    ]
    categories = _read_categories(parts, list(schema.levels))
    fill_notes = remove_fill_categories(categories, schema.missing)
    telemetry = _assemble_telemetry(parts, numbers, categories, schema)
    telemetry.notes += fill_notes
    return telemetry
