"""Ground truth files: SPLID labels, time windows around events, and per-object flags."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from skyvigil.io.errors import UserError
from skyvigil.io.tables.column_parsing import parse_number_column
from skyvigil.io.tables.table_reading import match_names, read_columns, read_table
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.pol.data.element_sets import parse_catalogue_numbers
from skyvigil.pol.data.reading import History, get_start_times_s
from skyvigil.pol.nodes import DIRECTIONS, KINDS, MODES, STEP_S

_OBJECT_COLUMNS = ("ObjectID", "Object ID", "norad", "NORAD_CAT_ID", "object")
# The code of `ES` (end of study) cells. It equals no direction, kind or mode code.
OTHER = 9


@dataclass
class Truth:
    rows: Tensor  # (N, 5) nodes, or (W, 7) windows as `match_windows` takes them
    missing_objects: list[str]  # the objects that have truth and no history

    @property
    def is_windowed(self) -> bool:
        return self.rows.shape[1] == 7


def _normalize_object_ids(names: list[str]) -> list[str]:
    numbers = parse_catalogue_numbers(pl.Series(names, dtype=pl.String))
    return [name if n is None else str(n) for name, n in zip(names, numbers, strict=True)]


def _find_object_indices(names: list[str], object_ids: list[str]) -> Tensor:
    index_by_key = {key: index for index, key in enumerate(_normalize_object_ids(object_ids))}
    return torch.tensor(
        [index_by_key.get(key, -1) for key in _normalize_object_ids(names)], dtype=torch.long
    )


def _encode_names(path: Path, cells: list[str], names: tuple[str, ...]) -> Tensor:
    codes = {name: code for code, name in enumerate(names)} | {"ES": OTHER}
    for cell in cells:
        if cell.upper() not in codes:
            raise UserError(f"{path}: '{cell}' is not one of {', '.join(codes)}.")
    return torch.tensor([codes[cell.upper()] for cell in cells], dtype=torch.long)


def _parse_numbers(path: Path, name: str, cells: list[str]) -> Tensor:
    try:
        values = parse_number_column(pl.Series(name, cells, pl.String), None, required=True)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    numbers = torch.tensor(pl.Series(values).to_numpy())
    for index in (~numbers.isfinite()).nonzero()[:1, 0].tolist():
        raise UserError(
            f"{path}: column '{name}', row {index + 1}: '{cells[index]}' is not a number."
        )
    return numbers


def _parse_dates_s(path: Path, name: str, cells: list[str]) -> Tensor:
    try:
        times = parse_time_column(pl.Series(name, cells, pl.String), None, expect_dates=True)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if cells and times.kind != "date":
        raise UserError(f"{path}: {name} needs dates, such as 2026-03-09T02:00:00Z.")
    return torch.tensor(times.values.to_numpy())


def read_object_ids(path: Path) -> list[str]:
    """Return the distinct object IDs of a label file, in order of first appearance."""
    return list(
        dict.fromkeys(
            _normalize_object_ids(read_columns(path, {"ObjectID": _OBJECT_COLUMNS})["ObjectID"])
        )
    )


def read_nodes(path: Path, object_ids: list[str], start_s: Tensor | None = None) -> Truth:
    """Read a SPLID label file without its `ES` rows. Objects become indices into `object_ids`.

    If `start_s` is given, a `Timestamp` column with no empty cell overrides `TimeIndex`.
    """
    required_columns = {"ObjectID": _OBJECT_COLUMNS, "TimeIndex": ("TimeIndex", "Time Index")}
    required_columns |= {key: (key,) for key in ("Direction", "Node", "Type")}
    cells = read_columns(path, required_columns, ["Timestamp"])
    object_index = _find_object_indices(cells["ObjectID"], object_ids)
    time_index = _parse_numbers(path, "TimeIndex", cells["TimeIndex"])
    for row in ((time_index % 1 != 0) | (time_index < 0)).nonzero()[:1]:
        raise UserError(
            f"{path}: TimeIndex '{cells['TimeIndex'][row]}' is not a step index. Use "
            "non-negative integers without thousands separators."
        )
    step = time_index.long()
    direction = _encode_names(path, cells["Direction"], DIRECTIONS)
    kind, mode = (
        _encode_names(path, cells["Node"], KINDS),
        _encode_names(path, cells["Type"], MODES),
    )
    if start_s is not None and all(cells["Timestamp"]):
        time_s = _parse_dates_s(path, "Timestamp", cells["Timestamp"])
        step = ((time_s - start_s[object_index]) / STEP_S).round().long() * (kind > 0)
    rows = torch.stack([object_index, step, direction, kind, mode], 1)
    return _build_truth(rows, cells["ObjectID"], direction != OTHER)


def _build_truth(rows: Tensor, names: list[str], is_scored: Tensor) -> Truth:
    missing_objects = [
        name
        for name, object_index in zip(names, rows[:, 0].tolist(), strict=True)
        if object_index < 0
    ]
    return Truth(rows[(rows[:, 0] >= 0) & is_scored], list(dict.fromkeys(missing_objects)))


def _read_windows(path: Path, object_ids: list[str], start_s: Tensor) -> Truth:
    required_columns = {key: (key,) for key in ("direction", "node", "earliest", "latest")}
    cells = read_columns(path, {"ObjectID": _OBJECT_COLUMNS} | required_columns, ["utc", "grade"])
    object_index = _find_object_indices(cells["ObjectID"], object_ids)

    def parse_steps(key: str) -> Tensor:
        return (_parse_dates_s(path, key, cells[key]) - start_s[object_index]) / STEP_S

    first, last = parse_steps("earliest"), parse_steps("latest")
    middle = parse_steps("utc") if all(cells["utc"]) else (first + last) / 2
    grades = [grade or "clear" for grade in cells["grade"]]
    is_clear = _encode_names(path, grades, ("AMBIGUOUS", "CLEAR"))
    direction, kind = (
        _encode_names(path, cells["direction"], DIRECTIONS),
        _encode_names(path, cells["node"], KINDS),
    )
    columns = [object_index, middle.round(), direction, kind, first.ceil(), last.floor(), is_clear]
    rows = torch.stack([column.long() for column in columns], 1)
    return _build_truth(rows, cells["ObjectID"], (direction != OTHER) & (kind > 0))


def read_truth(path: Path, histories: list[History]) -> Truth:
    """Read windows if the file has an `earliest` column, and otherwise SPLID labels."""
    object_ids = [history.object_id for history in histories]
    header = read_table(path, [*_OBJECT_COLUMNS, "earliest", "TimeIndex"]).columns
    reader = _read_windows if match_names(["earliest"], header) else read_nodes
    truth = reader(path, object_ids, get_start_times_s(histories))
    if truth.missing_objects and not len(truth.rows):
        raise UserError(
            f"{path} names none of the objects that were read: it has "
            f"{truth.missing_objects[0]}, and they have IDs like {object_ids[0]}."
        )
    return truth


def read_object_flags(path: Path, histories: list[History]) -> Tensor:
    """Return `(B, 3)` flags in the order of `keys`, with -1 where the file has no value."""
    keys = ["ew_kept_at_start", "ns_kept_at_start", "ns_scorable"]
    cells = read_columns(path, {"ObjectID": _OBJECT_COLUMNS}, keys)
    object_index = _find_object_indices(
        cells["ObjectID"], [history.object_id for history in histories]
    )
    object_flags = torch.full((len(histories), len(keys)), -1)
    for column, key in enumerate(keys):
        is_present = torch.tensor([bool(cell) for cell in cells[key]], dtype=torch.bool)
        values = _parse_numbers(path, key, [cell or "0" for cell in cells[key]]).long()
        object_flags[object_index[is_present & (object_index >= 0)], column] = values[
            is_present & (object_index >= 0)
        ]
    return object_flags
