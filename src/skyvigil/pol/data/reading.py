"""Reading TLE, OMM and SPLID files into histories of states on the two-hour grid."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from skyvigil.io.errors import UserError, format_name_list
from skyvigil.io.files import Paths, find_files, prefetch_files
from skyvigil.io.memory import require_memory
from skyvigil.io.progress import track_progress
from skyvigil.io.tables import table_reading
from skyvigil.io.tables.column_parsing import detect_decimal_comma, parse_number_column
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.io.timestamps import DAY_S
from skyvigil.pol.data import element_sets, omm, tle
from skyvigil.pol.data.object_identity import MAX_OBJECT_COUNT, normalize_designators, split_objects
from skyvigil.pol.data.resampling import (
    TURNS_PER_DAY,
    Array,
    compute_grid_times_s,
    detect_outliers,
    resample_sets,
)
from skyvigil.pol.model.orbit import compute_osculating_elements
from skyvigil.pol.model.validation import describe_unit_errors, detect_unit_errors
from skyvigil.pol.nodes import STATE_COLUMNS, STEP_S

MIN_HISTORY_DAYS = 14
_MIN_OBSERVED_DAYS = 5
_MAX_DRIFT_DEG_PER_DAY, _MAX_INCLINATION_DEG, _MAX_ECCENTRICITY = 20, 25, 0.1
_NOT_GEO = (
    f"not near geostationary (drift under {_MAX_DRIFT_DEG_PER_DAY}°/day, inclination under "
    f"{_MAX_INCLINATION_DEG}°, eccentricity under {_MAX_ECCENTRICITY})"
)
_TOO_SHORT = (
    f"too short a history (it needs {MIN_HISTORY_DAYS} days, with orbits on {_MIN_OBSERVED_DAYS})"
)
_ONE_EPOCH = "one epoch only, and a history is needed"
_NO_VALID_SET = "no valid and supported element set"
_BINARY_SUFFIXES = (*table_reading.WORKBOOKS, *table_reading.PARQUET)
SUFFIXES = (
    ".tle",
    ".tles",
    ".2le",
    ".3le",
    ".json",
    ".xml",
    ".omm",
    ".kvn",
    *table_reading.SUFFIXES,
)
_TLE = re.compile(rb'^[ \t"]*1\s+(\S{1,10}\s.{0,20})?[\d ]{4}\d\.\d[\d ]{5}', re.MULTILINE)
_KVN = re.compile(rb"(?i)(CCSDS_OMM_VERS|MEAN_ANOMALY)[ \t]*=")
# The lengths of a file's start that identify its format. A KVN message is under 4 kB.
_SNIFFED_BYTES, _SNIFFED_KVN_BYTES = 100_000, 10_000
# The memory estimate for one step; its seven float64 values take 56 bytes.
_BYTES_PER_STEP = 100
# A SPLID row further than this (144 s) from the two-hour grid is dropped.
_GRID_TOLERANCE_STEPS = 0.02


@dataclass
class History:
    object_id: str
    name: str
    start_s: float  # Unix time of step 0
    states: Array  # (T, 7), as `STATE_COLUMNS`; NaN where no orbit is known
    rejected_set_count: int = 0  # element sets that are outliers or not near geostationary


# Element sets; TLE text, which is parsed faster all at once; a SPLID history; or a skip reason.
FileContent = pl.DataFrame | bytes | History | str


def get_start_times_s(histories: list[History]) -> torch.Tensor:
    return torch.tensor([history.start_s for history in histories], dtype=torch.float64)


@dataclass
class HistoryCollection:
    """The usable histories, the skipped objects, and warnings about the input files."""

    histories: list[History] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by object ID
    notes: list[str] = field(default_factory=list)


def _is_near_geo(
    drift_deg_per_day: Array, inclination_deg: Array, eccentricity: Array
) -> NDArray[np.bool_]:
    return np.asarray(
        (np.abs(drift_deg_per_day) < _MAX_DRIFT_DEG_PER_DAY)
        & (inclination_deg < _MAX_INCLINATION_DEG)
        & (eccentricity < _MAX_ECCENTRICITY)
    )


def _is_long_enough(time_s: Array) -> bool:
    observed_day_count = len(np.unique(time_s // DAY_S))
    return observed_day_count >= _MIN_OBSERVED_DAYS and bool(
        np.ptp(time_s) >= MIN_HISTORY_DAYS * DAY_S - STEP_S
    )


def _require_history_memory(step_count: float) -> None:
    require_memory(
        step_count * _BYTES_PER_STEP, "These histories", "Give fewer objects or years at a time."
    )


def _build_splid_history(object_id: str, table: pl.DataFrame) -> History | str:
    """Convert a SPLID table to a history, or return the reason to skip the object."""
    required_columns = ("Timestamp", *STATE_COLUMNS)
    names = table_reading.match_names(required_columns, table.columns)
    if missing := [name for name in required_columns if name not in names]:
        raise UserError(f"it lacks SPLID's column '{missing[0]}'.")
    table = pl.DataFrame([table[name] for name in names.values()])
    if len(table) < 2:
        return _ONE_EPOCH
    has_decimal_comma = detect_decimal_comma(table)
    times = parse_time_column(table[:, 0], has_decimal_comma, expect_dates=True)
    time_s = times.values.to_numpy()
    is_in_range = (time_s > element_sets.FIRST_EPOCH_S) & (time_s < element_sets.LAST_EPOCH_S)
    if times.kind != "date" or not is_in_range.all():
        raise UserError("its Timestamp needs dates, such as 2026-03-09T02:00:00Z.")
    columns = [
        parse_number_column(column, has_decimal_comma, required=True) for column in table[:, 1:]
    ]
    rows = pl.DataFrame(columns).to_numpy()
    if (is_empty := np.isnan(rows).all(0)).any():
        raise UserError(f"its column '{STATE_COLUMNS[is_empty.argmax()]}' has no values.")
    steps = (time_s - time_s.min()) / STEP_S
    on_grid = np.abs(steps - steps.round()) < _GRID_TOLERANCE_STEPS
    grid_steps = np.unique(steps[on_grid].round().astype(int))
    if len(grid_steps) < 2 or np.median(np.diff(grid_steps)) > 1:
        raise UserError("its rows must be 2 hours apart, each with its time of day.")
    states = np.full((grid_steps[-1] + 1, 7), np.nan)
    states[steps[on_grid].round().astype(int)] = rows[on_grid]
    elements = compute_osculating_elements(torch.from_numpy(states)[None])[0].numpy()
    sine = np.radians(np.hypot(*elements[2:4]))
    inclination = np.degrees(np.arcsin(sine.clip(0, 1)))
    is_near = _is_near_geo(elements[1], inclination, np.hypot(*elements[4:])) & np.isfinite(
        elements[0]
    )
    if 4 * is_near.sum() <= np.isfinite(states).all(1).sum():
        return _NOT_GEO + ", or not in metres in an inertial frame"
    if not _is_long_enough(STEP_S * np.flatnonzero(is_near).astype(float)):
        return _TOO_SHORT
    states[~is_near] = np.nan
    unit_errors = detect_unit_errors(torch.from_numpy(states)[None])[0]
    if unit_errors.any():
        return describe_unit_errors()[int(unit_errors.byte().argmax())]
    return History(object_id, "", float(time_s.min()), states)


def _build_catalogued_history(object_id: str, name: str, sets: Array) -> History | str:
    """Resample `(K, 7)` time-ordered element sets to a history, or return the reason to skip."""
    sets = sets[np.concatenate([[True], np.diff(sets, axis=0).any(1)])]
    if np.ptp(sets[:, 0]) < 1:
        return _ONE_EPOCH
    geo_sets = sets[_is_near_geo(360 * (sets[:, 6] - TURNS_PER_DAY), sets[:, 1], sets[:, 3])]
    if not _is_long_enough(geo_sets[:, 0]):
        return _TOO_SHORT if 2 * len(geo_sets) > len(sets) else _NOT_GEO
    inlier_sets = geo_sets[~detect_outliers(geo_sets)]
    if not _is_long_enough(inlier_sets[:, 0]):
        return "element sets that do not agree with each other"
    time_s = compute_grid_times_s(inlier_sets[0, 0], inlier_sets[-1, 0])
    return History(
        object_id, name, time_s[0], resample_sets(inlier_sets, time_s), len(sets) - len(inlier_sets)
    )


def _get_stem(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def _parse_file(path: Path) -> FileContent:
    if path.suffix.lower() not in _BINARY_SUFFIXES:
        text = table_reading.read_text(path)
        prefix = text[:_SNIFFED_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip()
        if re.match(rb"\{|\[\s*[\[{\]]", prefix):
            return omm.parse_omm_json(path, text)
        is_markup = prefix.startswith(b"<")
        if is_markup and re.search(rb"(?i)<(\?xml|!ENTITY|(\w+:)?(ndm|omm))", prefix):
            return omm.parse_omm_xml(path, text)
        if _KVN.search(prefix, endpos=_SNIFFED_KVN_BYTES):
            return omm.parse_omm_kvn(path, text)
        if _TLE.search(prefix) and not re.search(rb"(?i)tle.line1", prefix):
            return text
    omm_columns = (*omm.REQUIRED_KEYWORDS, *omm.LINE_COLUMNS)
    unknown_format_error = UserError(f"{path} holds no TLE lines, OMM keywords or SPLID columns.")
    try:
        table = table_reading.read_table(path, (*omm_columns, "Timestamp", *STATE_COLUMNS))
    except table_reading.NoHeaderError:
        raise unknown_format_error from None
    if table_reading.match_names(STATE_COLUMNS, table.columns):
        return _build_splid_history(_get_stem(path), table)
    if table_reading.match_names(omm_columns[-4:], table.columns):
        return omm.parse_omm_table(path, table)
    raise unknown_format_error


def _read_file(path: Path) -> FileContent:
    """`_parse_file`, with the path in every error message."""
    try:
        return _parse_file(path)
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from error


def _build_shared_histories(
    number: str, sets: Array, labels: pl.DataFrame
) -> dict[str, History | str]:
    """The histories under one catalogue number whose sets have several designators or names.

    If several are usable, each ID gets a suffix; a single usable one keeps the plain number.
    """
    histories: dict[str, History | str] = {}
    for catalogued_object in split_objects(sets, labels):
        object_id = (
            f"{number}_{catalogued_object.get_label()}"
            if len(catalogued_object.rows) < len(sets)
            else number
        )
        if object_id in histories:
            object_id += f"_{min(catalogued_object.names, default=len(histories))}"
        names = labels["name"].gather(catalogued_object.rows).drop_nulls()
        name = names[-1] if len(names) else ""
        histories[object_id] = _build_catalogued_history(
            object_id, name, sets[catalogued_object.rows]
        )
    usable = [history for history in histories.values() if isinstance(history, History)]
    if len(usable) == 1:
        histories[number] = histories.pop(usable[0].object_id)
        usable[0].object_id = number
    return histories or {number: f"over {MAX_OBJECT_COUNT} objects share this catalogue number"}


def _build_catalogued_histories(
    set_tables: list[pl.DataFrame], notes: list[str]
) -> dict[str, History | str]:
    """Return each object's history or skip reason. Adds the rejected sets to `notes`."""
    sets, rejected = element_sets.validate_sets(set_tables)
    notes[:0] = element_sets.describe_rejected_sets(rejected)
    value_columns = ["epoch_s", *element_sets.ELEMENTS]
    sets = sets.with_columns(normalize_designators(sets["designator"]))
    sets = sets.sort("number", *value_columns, "name")
    has_several_labels = pl.col("designator", "name").drop_nulls().n_unique() > 1
    numbers = sets.group_by("number", maintain_order=True).agg(
        pl.col("name").drop_nulls().last(), pl.len(), shared=pl.any_horizontal(has_several_labels)
    )
    values = sets.select(value_columns).to_numpy(order="c")
    histories: dict[str, History | str] = {}
    offset = step_count = 0
    for number, name, count, is_shared in track_progress(
        numbers.rows(), "Propagating", len(numbers)
    ):
        object_id, object_sets = str(number), values[offset : offset + count]
        if is_shared:
            object_histories = _build_shared_histories(
                object_id, object_sets, sets.slice(offset, count)
            )
        else:
            object_histories = {
                object_id: _build_catalogued_history(object_id, name or "", object_sets)
            }
        if len(object_histories) > 1:
            notes.append(
                f"Catalogue number {number} has several objects: "
                f"{format_name_list(list(object_histories))}."
            )
        histories |= object_histories
        offset += count
        step_count += sum(
            len(history.states)
            for history in object_histories.values()
            if isinstance(history, History)
        )
        _require_history_memory(step_count)
    rejected_numbers = set(rejected["number"].drop_nulls().unique()) - set(numbers["number"])
    return histories | dict.fromkeys(map(str, rejected_numbers), _NO_VALID_SET)


def _get_sort_key(object_id: str) -> tuple[int, str]:
    number = object_id.partition("_")[0]
    return (len(number) if number.isdecimal() else 99), object_id


def _read_files(
    files: dict[Path, bool], labels: Path | None, notes: list[str]
) -> dict[Path, FileContent]:
    """Return the content of each readable file. Appends the unreadable files to `notes`."""
    contents = {}
    for (path, is_named), task in zip(
        files.items(), prefetch_files(_read_file, list(files)), strict=True
    ):
        try:
            contents[path] = task.result()
        except UserError as error:
            if is_named or len(files) == 1:
                raise
            if not (labels and labels.exists() and path.samefile(labels)):
                notes.append(f"Not read: {error}")
    return contents


def read_histories(paths: Paths, labels: Path | None = None) -> HistoryCollection:
    """Read every object's history. Element sets of one object are joined across files.

    An unreadable file raises `UserError` if `paths` names it, and adds a note if it is only inside
    a named directory.

    Args:
        paths: TLE, OMM or SPLID files, or directories of them.
        labels: a label file that may be in those directories, and gets no note.
    """
    collection, catalogues, texts = HistoryCollection(), [], {}
    splid_histories: dict[str, History | str] = {}
    files = find_files(paths, SUFFIXES, "TLE, OMM or SPLID history")
    for path, content in _read_files(files, labels, collection.notes).items():
        if isinstance(content, pl.DataFrame):
            catalogues.append(content)
        elif isinstance(content, bytes):
            texts[path] = content
        elif (stem := _get_stem(path)) in splid_histories:
            raise UserError(
                f"{path} is the second SPLID file of object {stem}. Rename or omit one."
            )
        else:
            splid_histories[stem] = content
    if texts:
        catalogues.append(tle.parse_tle_files(texts))
    catalogued = _build_catalogued_histories(catalogues, collection.notes) if catalogues else {}
    for object_id in splid_histories.keys() & catalogued.keys():
        raise UserError(
            f"Object {object_id} has both a SPLID file and element sets. Omit one of them."
        )
    for object_id, history in sorted(
        (splid_histories | catalogued).items(), key=lambda p: _get_sort_key(p[0])
    ):
        if isinstance(history, History):
            collection.histories.append(history)
        else:
            collection.skipped[object_id] = history
    if not collection.histories:
        source = next(iter(files)) if len(files) == 1 else f"These {len(files):,} files"
        raise UserError(
            " ".join(
                [
                    f"{source}: no usable history.",
                    *describe_skipped_objects(collection),
                    *collection.notes[:3],
                ]
            )
        )
    return collection


def describe_skipped_objects(collection: HistoryCollection, max_name_count: int = 8) -> list[str]:
    """Return one line per skip reason, each naming at most `max_name_count` objects."""
    lines = []
    for reason in dict.fromkeys(collection.skipped.values()):
        names = [name for name, skip_reason in collection.skipped.items() if skip_reason == reason]
        lines.append(f"Skipped {format_name_list(names, max_name_count)}: {reason}.")
    return lines
