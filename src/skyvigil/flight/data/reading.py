"""Reading of logs in any supported format, and their synchronisation to one tick period."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from skyvigil.flight.data import clock, timestamps
from skyvigil.flight.data.duplicates import exclude_duplicates
from skyvigil.flight.data.logs import dataflash, mavlink, table, ulog
from skyvigil.flight.data.logs.streams import Log, Stream
from skyvigil.flight.data.logs.table import Columns
from skyvigil.flight.data.logs.vehicles import VehicleTypeError
from skyvigil.flight.data.synchronisation import Flight, Source, synchronise
from skyvigil.flight.variables import ATTITUDE, GROUND, RATES, UNITS
from skyvigil.io import decompression
from skyvigil.io.errors import UserError
from skyvigil.io.files import Paths, find_files
from skyvigil.io.memory import require_memory
from skyvigil.io.progress import track_progress
from skyvigil.io.tables import table_reading

__all__ = ["Flight", "ReadResult", "Source", "read_sources", "synchronise", "synchronise_all"]

SUFFIXES = (".bin", ".log", ".tlog", ".ulg", *table_reading.SUFFIXES)
_BYTES_PER_FILE_BYTE = 8
# Larger values in an autopilot log are treated as corrupt.
_MAX_MAGNITUDES = (
    dict.fromkeys((*UNITS, *GROUND), 400.0)
    | dict.fromkeys((*ATTITUDE, "alpha", "beta"), 7.0)
    | dict.fromkeys(RATES, 60.0)
)
_MAX_PWM_US = 3000.0
# The preferred attitude stream is replaced if it covers less than this fraction of the longest.
_MIN_ATTITUDE_COVERAGE = 0.8


@dataclass
class ReadResult:
    sources: list[Source] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _filter_valid_streams(
    streams: list[Stream], is_table: bool, limit: float = np.inf, min_sample_count: int = 3
) -> list[Stream]:
    filtered = []
    for stream in streams:
        limits = np.inf if is_table else [_MAX_MAGNITUDES.get(name, limit) for name in stream.names]
        filtered.append(clock.remove_invalid_samples(stream, limits))
    return [stream for stream in filtered if len(stream.time_s) >= min_sample_count]


def _decode_autopilot_log(path: Path) -> Log | None:
    """Decode `path`, which may be gzipped, or return None if it is not an autopilot's log."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if name.endswith((".csv.gz", ".tsv.gz")):
        return None
    raw = decompression.read_bytes(path)
    require_memory(len(raw) * _BYTES_PER_FILE_BYTE, str(path), "Cut the log in parts.")
    # Corrupt messages hold NaN and infinity, which `_filter_valid_streams` removes afterwards.
    with np.errstate(all="ignore"):
        if raw.startswith(ulog.HEADER) or suffix == ".ulg":
            return ulog.read_log(path, raw)
        if raw.startswith(dataflash.HEADER) or suffix == ".bin":
            return dataflash.convert_to_log(dataflash.decode_binary(raw))
        if suffix == ".tlog":
            return mavlink.convert_to_log(mavlink.decode(raw))
        if re.search(rb"(?m)^\W{0,3}FMT, ?\d", raw[:10_000]):
            return dataflash.convert_to_log(dataflash.decode_text(raw))
    return None


def _select_attitude(path: Path, log: Log) -> Stream:
    """Remove from `log` every attitude stream but the first that runs for most of the log."""
    attitudes = [stream for stream in log.streams if stream.names == ATTITUDE]
    if not attitudes:
        missing_description = "no attitude" + " and no controls" * (not log.controls)
        raise UserError(
            f"{path} has {missing_description}. It is damaged, or these were not logged."
        )
    durations_s = np.array([np.diff(attitude.time_s).clip(0, 1).sum() for attitude in attitudes])
    master = attitudes[int(np.argmax(durations_s >= _MIN_ATTITUDE_COVERAGE * durations_s.max()))]
    log.streams = [master, *(stream for stream in log.streams if stream.names != ATTITUDE)]
    return master


def _read_file(
    path: Path,
    requested_columns: dict[str, list[str]],
    training_columns: Columns | None,
    missing: list[float] | None,
) -> Source:
    try:
        log, columns = _decode_autopilot_log(path), None
    except VehicleTypeError as error:
        raise UserError(f"{path} {error}") from error
    if log is None:
        log, columns = table.read_table_log(path, requested_columns, training_columns, missing)
    is_table = columns is not None
    log.streams = _filter_valid_streams(log.streams, is_table)
    log.controls = _filter_valid_streams(log.controls, is_table, _MAX_PWM_US)
    log.hover = _filter_valid_streams(log.hover, is_table, min_sample_count=1)
    master = _select_attitude(path, log)
    if (repeated_s := timestamps.remove_repeated_blocks(log, master)) >= 1:
        log.notes.append(f"{path}: left out {repeated_s:,.0f} s of blocks that were written twice.")
    if not is_table and (shifts_s := timestamps.align_clocks(log, master)):
        log.notes.append(
            f"{path}: moved {', '.join(shifts_s)} from another clock to the attitude's, by "
            f"{max(shifts_s.values(), key=abs):,.1f} s."
        )
    return Source(path, log, columns)


def read_sources(
    paths: Paths,
    requested_columns: dict[str, list[str]],
    training_columns: Columns | None = None,
    missing: list[float] | None = None,
) -> ReadResult:
    """Read each file's streams. An unusable file is skipped with a note, unless all are."""
    files, read_result = find_files(paths, SUFFIXES, "flight log"), ReadResult()
    for path in track_progress(files, "Reading", len(files)):
        try:
            read_result.sources.append(
                _read_file(path, requested_columns, training_columns, missing)
            )
        except UserError as error:
            read_result.notes.append(str(error))
            continue
        read_result.notes += read_result.sources[-1].log.notes
        training_columns = training_columns or read_result.sources[-1].columns
    if not read_result.sources:
        raise UserError(" ".join(read_result.notes[:3]))
    return read_result


def synchronise_all(
    read_result: ReadResult, tick_s: float, keep_duplicates: bool = False
) -> list[Flight]:
    """Synchronise each source. One without usable flight is reported in `read_result.notes`.

    Flight time that occurs twice is used once, unless `keep_duplicates`.
    """
    flights, errors = [], []
    for source in read_result.sources:
        try:
            flights.append(synchronise(source, tick_s))
        except UserError as error:
            errors.append(str(error))
    if not flights:
        raise UserError(" ".join([*errors, *read_result.notes][:3]))
    read_result.notes += errors
    if not keep_duplicates:
        flights = exclude_duplicates(flights, tick_s, read_result.notes)
    read_result.notes += [note for flight in flights for note in flight.notes]
    return flights
