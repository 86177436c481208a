"""Selection of a table's time, state and control columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from skyvigil.flight.data.tables.columns import Columns
from skyvigil.flight.data.tables.headers import (
    NANOSECONDS,
    QUATERNION,
    Header,
    generate_control_sets,
    is_propulsion,
    recognize_variables,
)
from skyvigil.flight.data.tables.units import strip_punctuation
from skyvigil.flight.variables import ATTITUDE, GROUND, RATES, STATE, VELOCITY
from skyvigil.io.errors import UserError, create_unknown_name_error, format_name_list
from skyvigil.io.tables.table_reading import match_names

TIME_VARIABLES = ("time", NANOSECONDS)
_RESERVED = frozenset((*TIME_VARIABLES, *STATE, *GROUND, *QUATERNION))
# A table may hold either form of each.
_EQUIVALENT_FORMS = (ATTITUDE, QUATERNION), (VELOCITY, GROUND)
_MIN_MULTIROTOR_MOTORS = 3


@dataclass
class ColumnSelection:
    names: dict[str, str]  # each variable's and control's column
    controls: list[str]
    headers: dict[str, Header]  # of the variables that were recognised by name
    known_variables: set[str] = field(default_factory=set)  # whose column is that of training
    notes: list[str] = field(default_factory=list)
    has_given_state: bool = False


def _match_given_names(names: Sequence[str], table: pl.DataFrame) -> list[str]:
    matches = match_names(names, table.columns)
    for name in names:
        if name not in matches:
            raise create_unknown_name_error("column", name, table.columns)
    return list(dict.fromkeys(matches.values()))


def _create_variable_name(column: str) -> str:
    """Return the name of a control or a plain state. A space keeps it apart from a variable."""
    return f"{column} " if column in _RESERVED else column


def _has_numbers(column: pl.Series) -> bool:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        return False
    return column.alias("cells").cast(pl.String).str.contains(r"(?i)^\W*(\d|true|false)").any()


def _is_varying(column: pl.Series) -> bool:
    return column.alias("cells").drop_nulls().n_unique() > 1


def _refuse_multirotor(table: pl.DataFrame, actuators: Sequence[str]) -> None:
    """Several motors without two servos cannot be an aeroplane. A tricopter has one servo."""
    moving = [name for name in actuators if _is_varying(table[name])]
    motors = [name for name in moving if re.fullmatch(r"motor\d+", strip_punctuation(name))]
    servo_count = sum(not is_propulsion(name) for name in moving)
    if len(motors) >= _MIN_MULTIROTOR_MOTORS and servo_count < 2:
        raise UserError(
            f"it is a multirotor's log, with {len(motors)} motors "
            f"({format_name_list(motors)}) and no control surfaces. "
            "Only fixed-wing aircraft can be learned."
        )


def _find_controls(table: pl.DataFrame, names: Sequence[str], notes: list[str]) -> list[str]:
    actuators, *substitutes = (
        [name for name in candidates if _has_numbers(table[name])]
        for candidates in generate_control_sets(names)
    )
    _refuse_multirotor(table, actuators)
    if all(map(is_propulsion, actuators)):
        for candidates in substitutes:
            if moving := [name for name in candidates if _is_varying(table[name])]:
                notes.append(
                    f"it has no control surface positions, so {format_name_list(moving)} are the "
                    "controls. The model includes any autopilot that acts between them and the "
                    "surfaces."
                )
                return [name for name in names if name in actuators or name in moving]
    if not actuators:
        raise UserError(
            "it has no controls: no column holds a control surface, stick or throttle position, "
            "which the model needs as its input. If one does, name it with controls=[...]."
        )
    return actuators


def _recognize_state(
    names: Sequence[str], units: Mapping[str, str], has_given_attitude: bool
) -> dict[str, Header]:
    headers = recognize_variables(names, units)
    unusable: list[str] = [*ATTITUDE, *QUATERNION] if has_given_attitude else []
    # Without a heading, world velocity cannot be turned into body axes.
    if not (has_given_attitude or QUATERNION[1] in headers or set(ATTITUDE) <= set(headers)):
        unusable += GROUND
    return {variable: header for variable, header in headers.items() if variable not in unusable}


def _parse_attitude_option(names: Sequence[str]) -> dict[str, Header]:
    if len(names) not in (0, 3, 4):
        raise UserError(
            "attitude= takes three columns (roll, pitch and yaw) or the four of a quaternion; "
            f"got {len(names)}."
        )
    variables = QUATERNION if len(names) == 4 else ATTITUDE
    headers = recognize_variables(names, {})
    if len(names) == 4 and set(headers) == set(QUATERNION):
        return headers
    return {
        variable: Header(name, "", variable, "indexed", (), (), None)
        for variable, name in zip(variables, names, strict=False)
    }


def select_columns(
    table: pl.DataFrame, units: Mapping[str, str], options: Mapping[str, Sequence[str]]
) -> ColumnSelection:
    """Select the columns that `options` name, and the others by their headers."""
    time, attitude, state, controls = (
        _match_given_names(options[key], table) for key in ("time", "attitude", "state", "controls")
    )
    if overlap := set(controls) & {*state, *attitude, *time}:
        raise UserError(f"'{overlap.pop()}' cannot be a control and also time or state.")
    remaining_names = [name for name in table.columns if name not in (*controls, *attitude, *time)]
    headers = _recognize_state(remaining_names, units, bool(attitude))
    time_headers = {name: headers.pop(name) for name in TIME_VARIABLES if name in headers}
    if state:
        headers = _recognize_state(
            [n for n in remaining_names if n in state], units, bool(attitude)
        )
        headers = {name: headers[name] for name in headers if name not in TIME_VARIABLES}
    headers |= _parse_attitude_option(attitude)
    names = {variable: header.column for variable, header in headers.items()}
    if time:
        names["time"] = time[0]
    elif "time" in time_headers:
        names |= {variable: header.column for variable, header in time_headers.items()}
    else:
        raise UserError("it has no time column. Name it with time=.")
    names |= {_create_variable_name(name): name for name in state if name not in names.values()}
    notes = []
    if not (state or QUATERNION[1] in names or {"roll", "pitch"} <= set(names)):
        hint = "Name its columns with attitude=[...] or state=[...]."
        if set(ATTITUDE[:2]) & set(names) or not set(RATES) <= set(names):
            raise UserError(f"it has no attitude: neither roll and pitch nor a quaternion. {hint}")
        notes.append(
            "it has no attitude, so the model has none. If it does, name it with attitude=[...]."
        )
    unused = [name for name in table.columns if name not in names.values()]
    controls = controls or _find_controls(table, unused, notes)
    control_names = {_create_variable_name(name): name for name in controls}
    return ColumnSelection(
        names | control_names,
        list(control_names),
        headers,
        notes=notes,
        has_given_state=bool(state),
    )


def select_known_columns(
    table: pl.DataFrame, units: Mapping[str, str], training_columns: Columns, has_options: bool
) -> ColumnSelection | None:
    """Select the columns of training, under their names then or recognised ones.

    Returns None if `table` is another kind of table, or lacks a column and `has_options`.
    """
    matches = match_names(training_columns.names.values(), table.columns)
    names = {
        variable: matches[name]
        for variable, name in training_columns.names.items()
        if name in matches
    }
    known_variables, required = set(names), dict(training_columns.names)
    if len(names) == len(required):
        return ColumnSelection(names, training_columns.controls, {}, known_variables)
    unused = [name for name in table.columns if name not in names.values()]
    headers = recognize_variables(unused, units)
    for forms in _EQUIVALENT_FORMS:
        for form, other in (forms, forms[::-1]):
            if form[1] in required and form[1] not in {*names, *headers} and other[1] in headers:
                required = {n: column for n, column in required.items() if n not in form}
                required |= {n: headers[n].column for n in other if n in headers}
    if "time" not in names:
        required.pop(NANOSECONDS, None)
        required |= {NANOSECONDS: ""} if NANOSECONDS in headers else {}
    headers = {n: header for n, header in headers.items() if n in required and n not in names}
    names |= {variable: header.column for variable, header in headers.items()}
    missing_names = [column for variable, column in required.items() if variable not in names]
    if missing_names and matches and not has_options:
        raise UserError(
            f"it lacks the column '{missing_names[0]}', which the model was trained on."
        )
    if missing_names:
        return None
    # The style of the columns that kept their names still informs the inference.
    retained = recognize_variables(list(matches.values()), units)
    headers = {n: header for n, header in retained.items() if n in names} | headers
    names = {variable: names[variable] for variable in required}
    return ColumnSelection(names, training_columns.controls, headers, known_variables & set(names))
