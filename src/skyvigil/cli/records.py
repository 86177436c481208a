"""The record that a sweep or survey job stores in its directory, so that it is not run twice."""

import hashlib
import importlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from skyvigil.cli.arguments import Command
from skyvigil.io.files import get_data_suffix, list_data_files
from skyvigil.io.manifest import compute_sha256
from skyvigil.io.output import Outcome, write_json

RECORD_NAME = ".job.json"
_SAMPLED_BYTES = 1 << 17
# About a second of hashing; larger files beside the data are videos or archives.
_MAX_HASHED_BYTES = 1 << 30
_DEEP_SEARCH_TASKS = ("pol", "flight")
_FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fz", ".bz2")
_IGNORED_OPTION = re.compile(r"\W*hydra[./]launcher|(out|fail_on|device|overwrite)=")


def _sample_file(path: Path) -> bytes:
    """Return the file's size, head and tail, which include FITS headers and zip checksums."""
    with path.open("rb") as file:
        head, size_bytes = file.read(_SAMPLED_BYTES), path.stat().st_size
        file.seek(max(0, size_bytes - _SAMPLED_BYTES))
        return b"%d" % size_bytes + head + file.read()


def _identify_file(task: str, path: Path) -> bytes:
    if not path.is_file():
        return b""
    # Frames are large, and any processing changes their ends; a table may be edited anywhere.
    is_sampled = task == "neo" or path.stat().st_size > _MAX_HASHED_BYTES
    return _sample_file(path) if is_sampled else compute_sha256(path).encode()


def _is_redirected_output(path: Path) -> bool:
    """Whether this process's standard output or standard error is written to `path`."""
    with suppress(OSError):
        status = path.stat()
        return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def _list_input_files(task: str, directory: Path) -> list[Path]:
    """The files that `task` may read. Others, such as a job's log, change while it runs."""
    from skyvigil.io.tables import table_reading

    is_deep = task in _DEEP_SEARCH_TASKS
    if is_deep:
        suffixes = importlib.import_module(f"skyvigil.{task}.data.reading").SUFFIXES
    else:
        suffixes = table_reading.SUFFIXES + (_FITS_SUFFIXES if task == "neo" else ())
    return [
        path
        for path in list_data_files(directory, is_deep)
        if get_data_suffix(path) in suffixes and not _is_redirected_output(path)
    ]


def _identify_inputs(task: str, inputs: list[Path]) -> Iterator[bytes]:
    for path in inputs:
        if not path.is_dir():
            yield _identify_file(task, path)
            continue
        for file in _list_input_files(task, path):
            yield os.fsencode(file.relative_to(path)) + _identify_file(task, file)


def fingerprint_inputs(command: Command, prefix: bytes = b"") -> str:
    """A digest of `prefix` and of the files that `command` reads."""
    digest = hashlib.sha256(prefix)
    for identity in _identify_inputs(command.task, command.inputs):
        digest.update(identity)
    return digest.hexdigest()


def fingerprint_job(command: Command) -> str:
    """A digest of the files and the options of `command`."""
    options = [*command.overrides, *(f"{key}={value}" for key, value in command.verbatim.items())]
    effective_options = sorted(option for option in options if not _IGNORED_OPTION.match(option))
    path_names = [path.name for path in command.paths]
    return fingerprint_inputs(
        command, repr([command.label, effective_options, path_names]).encode()
    )


@dataclass
class Record:
    """The result of one job."""

    name: str  # the name of the job's output directory
    what: str  # the job's swept overrides, or its field name
    inputs: str = ""  # from `fingerprint_job`
    outcome: Outcome = field(default_factory=Outcome)
    error: str = ""

    @classmethod
    def read_file(cls, path: Path) -> "Record":
        stored = json.loads(path.read_text(encoding="utf-8"))
        return cls(**stored | {"outcome": Outcome(**stored["outcome"])})

    def write_file(self, path: Path) -> None:
        write_json(path, asdict(self))

    @property
    def score(self) -> float:
        """The metric, negated if it is a loss, so that higher is better; -inf without one."""
        if self.outcome.metric is None:
            return -math.inf
        return -self.outcome.metric if self.outcome.is_loss else self.outcome.metric
