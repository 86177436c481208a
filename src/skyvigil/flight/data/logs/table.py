"""A flight table as streams. `skyvigil.flight.data.tables` interprets its columns."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from skyvigil.flight.data.logs.streams import Array, Log, Stream
from skyvigil.flight.data.tables.columns import CURRENT_VERSION, decode_variables
from skyvigil.flight.data.tables.columns import Columns as Columns
from skyvigil.flight.data.tables.conventions import (
    MIN_FLIGHT_SPEED_M_S,
    get_table_style,
    infer_conventions,
)
from skyvigil.flight.data.tables.headers import (
    HEADER_HINTS,
    NANOSECONDS,
    QUATERNION,
    find_stated_scale,
)
from skyvigil.flight.data.tables.motion import compute_magnitude
from skyvigil.flight.data.tables.scales import exceeds_radians, infer_angle_scale
from skyvigil.flight.data.tables.selection import (
    TIME_VARIABLES,
    ColumnSelection,
    select_columns,
    select_known_columns,
)
from skyvigil.flight.data.tables.timing import infer_time_scale, parse_times
from skyvigil.flight.data.tables.units import format_unit
from skyvigil.flight.variables import ATTITUDE, GROUND, MIN_UNSIGNED_ANGLE_RAD, UNITS
from skyvigil.io.errors import UserError, format_name_list
from skyvigil.io.tables.column_parsing import detect_decimal_comma, parse_number_column
from skyvigil.io.tables.fill_values import find_fill_values
from skyvigil.io.tables.table_reading import read_table_with_units

# A unit is checked on these first rows, so that later ones cannot change an earlier prediction.
_OPENING_ROWS = 100
# A table in which more steps go backwards is not in time order; fewer are clock resets.
_MAX_BACKWARD_FRACTION = 0.2
# Larger readings are damage, and would overflow the inference of units.
_MAX_MAGNITUDE = 1e15


def _read_times(
    table: pl.DataFrame,
    units: Mapping[str, str],
    selection: ColumnSelection,
    decimal_comma: bool | None,
    missing: list[float] | None,
) -> tuple[NDArray[np.intp], Array, float]:
    """Return the indices of the rows to use in time order, their seconds, and the time's unit."""
    column = table[selection.names["time"]]
    has_text = np.ones(len(column), bool)
    if column.dtype == pl.String:
        has_text = (column.alias("cells").str.strip_chars().fill_null("") != "").to_numpy()
    rows = np.flatnonzero(has_text & column.is_not_null().to_numpy())
    times, is_seconds = parse_times(column.gather(rows), decimal_comma)
    scale = find_stated_scale("time", column.name, units.get(column.name, ""))
    if NANOSECONDS in selection.names:
        fraction_ns = _read_numbers(table[selection.names[NANOSECONDS]], decimal_comma)
        times, is_seconds = times + 1e-9 * fraction_ns[rows], True
    if scale is None and any(name.lower() == "loopiteration" for name in table.columns):
        scale = 1e-6 if get_table_style(selection.headers) == "blackbox" else None
    is_valid = np.isfinite(times)
    is_valid &= ~np.isin(times, find_fill_values(times) if missing is None else missing)
    if not is_valid.all():
        selection.notes.append(f"rows without a valid time were left out: {(~is_valid).sum():,}.")
    rows, times = rows[is_valid], times[is_valid]
    scale = infer_time_scale(column.name, times, 1.0 if is_seconds else scale)
    if (np.diff(times) < 0).mean() > _MAX_BACKWARD_FRACTION:
        order = np.argsort(times, kind="stable")
        rows, times = rows[order], times[order]
    return rows, times * scale, scale


def _read_numbers(column: pl.Series, decimal_comma: bool | None) -> Array:
    return pl.Series(parse_number_column(column, decimal_comma, required=True)).to_numpy()


def _mask_fill_values(
    cells: dict[str, Array], missing: list[float] | None, notes: list[str]
) -> dict[str, Array]:
    """Return each column's `cells` with NaN for fill values, which are `missing` if given."""
    masked, descriptions = {}, []
    for name, numbers in cells.items():
        is_fill = np.zeros(len(numbers), bool)
        for value in find_fill_values(numbers) if missing is None else missing:
            is_equal = np.isclose(numbers, value, rtol=1e-7, atol=0)
            is_fill |= is_equal
            if is_equal.any():
                descriptions.append(f"{value:.10g} in {name} ({is_equal.sum():,} rows)")
        masked[name] = np.where(is_fill | (np.abs(numbers) > _MAX_MAGNITUDE), np.nan, numbers)
    if descriptions:
        hint = " To choose the fill values, use missing=." * (missing is None)
        notes.append(
            f"fill values were treated as missing: {format_name_list(descriptions)}.{hint}"
        )
    return masked


def _check_angle_unit(angles: Mapping[str, Array], was_degrees: bool) -> None:
    """Refuse angles that contradict the unit of training."""
    if was_degrees:
        is_small = all(
            compute_magnitude(angle) < (1.6 if variable == "pitch" else 6.3)
            for variable, angle in angles.items()
        )
        is_different = is_small and infer_angle_scale(angles) == 1
        is_different &= len(angles["pitch"]) > _OPENING_ROWS
    else:
        is_different = exceeds_radians({n: angle[:_OPENING_ROWS] for n, angle in angles.items()})
    if is_different:
        current_unit, training_unit = (
            ("radians", "degrees") if was_degrees else ("degrees", "radians")
        )
        raise UserError(
            f"its angles seem to be in {current_unit}, but the first training flight's were in "
            f"{training_unit}. Put each angle's and rate's unit in its header, "
            f"like 'pitch ({current_unit[:3]})'."
        )


def _describe_inferences(columns: Columns, stated_scales: Mapping[str, float]) -> list[str]:
    """Return a sentence on the units and axes that the headers do not state, if any."""
    conversions: dict[str, list[str]] = {}
    for variable, name in columns.names.items():
        scale = columns.scales[variable]
        if variable in (*UNITS, *GROUND):
            is_inferred = abs(scale) != stated_scales.get(name, 1.0)
            unit = f" in {format_unit(variable, scale)}" * is_inferred
            if is_inferred or scale < 0 or variable in GROUND:
                conversions.setdefault(unit, []).append(f"{name} as {'-' * (scale < 0)}{variable}")
    parts = [", ".join(names) + unit for unit, names in conversions.items()]
    if columns.has_quaternion:
        scalar = columns.names.get(QUATERNION[0], "an implied one")
        world = "NED" if columns.scales["yaw"] > 0 else "ENU" if columns.offsets else "NWU"
        parts.insert(0, f"the quaternion in {world} axes, with the scalar part {scalar}")
    return [f"read {'; '.join(parts)}."] if parts else []


def _handle_omitted_columns(
    selection: ColumnSelection, columns: Columns, names: Iterable[str]
) -> None:
    """Note the `names` that `columns` lacks, and restore them as plain numbers for `state=`."""
    if omitted := [name for name in names if name not in columns.names.values()]:
        outcome = "modelled as plain numbers" if selection.has_given_state else "left out"
        selection.notes.append(
            f"{format_name_list(omitted)} are {outcome}: in no known axes does the aircraft "
            "move along its nose. Give the velocity as vn, ve and vd, or as u, v and w."
        )
        if selection.has_given_state:
            columns.names |= {name: name for name in omitted}
            columns.scales |= dict.fromkeys(omitted, 1.0)


def _resolve_columns(
    selection: ColumnSelection,
    units: Mapping[str, str],
    training_columns: Columns,
    time_s: Array,
    cells: Mapping[str, Array],
) -> Columns:
    """Return the conversion of each column: as stated, as in training, or else inferred."""
    excluded = {*TIME_VARIABLES, *selection.controls}
    names = {n: column for n, column in selection.names.items() if n not in excluded}
    stated_scales = {
        n: find_stated_scale(n, name, units.get(name, "")) for n, name in names.items()
    }
    training_scales = {
        n: training_columns.scales.get(n, 1.0) for n in selection.known_variables & set(names)
    }
    is_legacy = training_columns.version < CURRENT_VERSION
    applied_scales = {
        n: scale
        for n, scale in stated_scales.items()
        if scale and not (is_legacy and n in training_scales)
    }
    if "pitch" in training_scales and not stated_scales["pitch"]:
        angles = {variable: cells[names[variable]] for variable in ATTITUDE if variable in names}
        if abs(training_scales["pitch"]) < 1 or abs(training_scales.get("yaw", 1.0)) == 1:
            _check_angle_unit(angles, was_degrees=abs(training_scales["pitch"]) < 1)
    training_scales = {
        n: math.copysign(applied_scales.get(n, scale), scale)
        for n, scale in training_scales.items()
    }
    if len(training_scales) == len(names):
        columns = Columns(
            names, training_columns.scales | training_scales, offsets=dict(training_columns.offsets)
        )
    else:
        scales = {
            variable: abs(scale) for variable, scale in training_scales.items()
        } | applied_scales
        state_cells = {variable: cells[name] for variable, name in names.items()}
        columns = infer_conventions(names, selection.headers, scales, time_s, state_cells)
        columns.names |= {variable: names[variable] for variable in training_scales}
        columns.scales |= training_scales
        _handle_omitted_columns(selection, columns, names.values())
        if {"yaw", QUATERNION[1]} & set(training_scales):
            columns.offsets = dict(training_columns.offsets)
        if QUATERNION[1] in training_scales:
            columns.scales |= {angle: training_columns.scales[angle] for angle in ATTITUDE}
        else:
            given_by_name = {names[variable]: scale for variable, scale in scales.items()}
            selection.notes += _describe_inferences(columns, given_by_name)
    columns.controls = selection.controls
    columns.names |= {n: column for n, column in selection.names.items() if n in excluded}
    columns.version = training_columns.version if training_scales else CURRENT_VERSION
    return columns


def _record_attitude_form(columns: Columns, time_s: Array, cells: Mapping[str, Array]) -> None:
    """Record the range of the angles or the sign of the quaternion, for predictions."""
    if QUATERNION[0] in cells:
        order = np.argsort(time_s, kind="stable")
        samples = Stream.from_columns(
            {n: cells[n][order] for n in QUATERNION}, time_s[order], order
        )
        samples = samples.select_rows(np.isfinite(samples.values.sum(1)))
        columns.quaternion_samples = samples if len(samples.time_s) else None
    # A version 1 checkpoint predicts as it always has.
    for variable in {"roll", "yaw"} & set(cells) if columns.version > 1 else ():
        radians = cells[variable] * abs(columns.scales[variable])
        if (radians > MIN_UNSIGNED_ANGLE_RAD).any() and not (radians < -0.1).any():
            columns.unsigned_angles.append(variable)


def _create_log(columns: Columns, time_s: Array, cells: Mapping[str, Array]) -> Log:
    values, positions = decode_variables(columns, cells), np.arange(len(time_s))
    if "yaw" in values and np.isnan(values["yaw"]).all():
        del values["yaw"]
    vectors = [{name: values.pop(name, np.zeros(len(time_s))) for name in ATTITUDE}]
    controls = [{name: values.pop(name)} for name in columns.controls]
    if set(GROUND) <= set(values):
        vectors.append({name: values.pop(name) for name in GROUND})
    vectors += [{name: column} for name, column in values.items()]
    return Log(
        [Stream.from_columns(vector, time_s, positions) for vector in vectors],
        [Stream.from_columns(control, time_s, positions) for control in controls],
    )


def _is_stationary(log: Log) -> bool:
    speeds_m_s = [
        compute_magnitude(stream.values, 0.99)
        for stream in log.streams
        if stream.names[0] in (GROUND[0], "u", "gps_speed", "airspeed")
    ]
    return bool(speeds_m_s) and max(speeds_m_s) < MIN_FLIGHT_SPEED_M_S


def read_table_log(
    path: Path,
    requested_columns: dict[str, list[str]],
    training_columns: Columns | None,
    missing: list[float] | None = None,
) -> tuple[Log, Columns]:
    """Return a table's streams and columns.

    Columns are selected from `training_columns`, from `requested_columns`, or by name. `missing`
    lists the fill values. If it is None, they are those of `training_columns` or are detected.
    """
    hints = [
        *HEADER_HINTS,
        *(training_columns.names.values() if training_columns else ()),
        *chain(*requested_columns.values()),
    ]
    table, units = read_table_with_units(path, hints)
    training_columns = (
        None if training_columns and training_columns.is_provisional else training_columns
    )
    missing = training_columns.missing if training_columns and missing is None else missing
    try:
        if len(table) < 3:
            raise UserError(f"it has too few rows: {len(table)}; at least 3 are required.")
        selection = training_columns and select_known_columns(
            table, units, training_columns, any(requested_columns.values())
        )
        selection = selection or select_columns(table, units, requested_columns)
        decimal_comma = detect_decimal_comma(table)
        rows, time_s, time_scale = _read_times(table, units, selection, decimal_comma, missing)
        names = [name for n, name in selection.names.items() if n not in TIME_VARIABLES]
        cells = {name: _read_numbers(table[name], decimal_comma)[rows] for name in names}
        cells = _mask_fill_values(cells, missing, selection.notes)
        columns = _resolve_columns(selection, units, training_columns or Columns(), time_s, cells)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    columns.scales["time"], columns.missing = time_scale, missing
    cells = {n: cells[name] for n, name in columns.names.items() if n not in TIME_VARIABLES}
    _record_attitude_form(columns, time_s, cells)
    log = _create_log(columns, time_s, cells)
    columns.is_provisional = training_columns is None and _is_stationary(log)
    log.notes += [f"{path.name}: {note}" for note in selection.notes]
    return log, columns
