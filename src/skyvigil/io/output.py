"""Output directories: written atomically, and never over a user's file."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from skyvigil.io.errors import UserError
from skyvigil.io.manifest import (
    MANIFEST_NAME,
    Manifest,
    ManifestEntry,
    compute_sha256,
    encode_manifest,
    is_result,
    is_unchanged,
    list_relative_files,
    read_manifest,
)

# The directory in which a training keeps its state until it ends, and the file that marks it.
PROGRESS, PROGRESS_MARKER = "progress", "run.yaml"
_LOCK_NAME = ".skyvigil.lock"
_STAGING_PREFIX = ".partial-skyvigil-"


@dataclass
class Outcome:
    """The result of a verb: its summary lines, its metric and its finding counts."""

    summary: list[str] = field(default_factory=list)
    metric: float | None = None
    is_loss: bool = False  # whether a lower metric is better
    findings: dict[str, int] = field(default_factory=dict)  # counts that fail_on= can name


def create_dated_directory(label: str) -> Path:
    """Create a dated directory under `outputs/`, which reserves its name against parallel runs."""
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}"
    for attempt in itertools.count(1):
        directory = Path("outputs", stem if attempt == 1 else f"{stem}_{attempt}")
        try:
            directory.mkdir(parents=True)
            break
        except FileExistsError:
            if not directory.exists():
                raise
    return directory


def create_earlier_run_error(directory: Path, contents: str) -> UserError:
    return UserError(
        f"{directory} already holds {contents}. Choose another out=, or add overwrite=true."
    )


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and refuse other processes until the block ends. Reentrant.

    A directory that this call created is removed again if it stays empty.
    """
    if directory.exists() and not directory.is_dir():
        raise UserError(f"out={directory} is a file. Name a directory.")
    is_new = not directory.exists()
    # `mkdir(parents=True)` recurses, and exceeds the recursion limit on a deep path.
    for ancestor in [*reversed(directory.parents), directory]:
        if not ancestor.is_dir():
            ancestor.mkdir(exist_ok=True)
    lock = filelock.FileLock(directory.absolute() / _LOCK_NAME, is_singleton=True)
    try:
        # A cluster's file system may have no locks.
        with suppress(NotImplementedError):
            lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"out={directory} is locked by another skyvigil process. Wait for it to exit, or "
            "change out=."
        ) from None
    try:
        if lock.lock_counter == 1:
            # With the lock held, a staging directory can only be that of a killed run.
            for abandoned in directory.glob(f"{_STAGING_PREFIX}*/"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield
    finally:
        lock.release()
        if not lock.is_locked:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def _get_file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _select_inputs(
    directory: Path, names: Collection[str], manifest: Manifest, inputs: Sequence[Path]
) -> set[str]:
    """Those of `names` that a path of `inputs` names, or that are data in such a directory."""
    identities = {
        name: _get_file_identity(directory / name) for name in names if (directory / name).is_file()
    }
    if not identities:
        return set()
    named = {_get_file_identity(path) for path in inputs if path.is_file()}
    entries = (entry for path in inputs if path.is_dir() for entry in path.iterdir())
    contained = {_get_file_identity(entry) for entry in entries if entry.is_file()}
    return {
        name
        for name, identity in identities.items()
        if identity in named
        or (identity in contained and name in manifest and not is_result(name, manifest[name]))
    }


def check_replaceable(
    directory: Path, names: Collection[str], overwrite: bool, inputs: Sequence[Path] = ()
) -> None:
    """Raise `UserError` unless each of `names` is absent or may be replaced.

    With `overwrite`, a file may be replaced if an earlier run wrote it, it is unchanged since, and
    it is not among `inputs`.
    """
    manifest = read_manifest(directory)
    input_names = _select_inputs(directory, names, manifest, inputs)
    for name in sorted(names):
        for parent in Path(name).parents:
            if os.path.lexists(directory / parent) and not (directory / parent).is_dir():
                name = parent.as_posix()
        if not os.path.lexists(directory / name):
            continue
        if name in input_names:
            cause = "is an input of this run"
        elif name not in manifest:
            cause = "no skyvigil run wrote"
        elif not is_unchanged(directory, name, manifest[name]):
            cause = "has changed since an earlier run wrote it"
        elif not overwrite:
            raise create_earlier_run_error(directory, name)
        else:
            continue
        raise UserError(
            f"{directory} already holds {name}, which {cause}, so it is never overwritten. "
            "Choose another out=, or move the file."
        )


def _remove_files(directory: Path, names: Iterable[str]) -> None:
    """Remove files, and the subdirectories that this leaves empty."""
    for name in names:
        (directory / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (directory / parent).rmdir()


def _replace_manifest(directory: Path, retained_entries: Manifest, new_entries: Manifest) -> None:
    for name, entry in retained_entries.items():
        if entry.sha256 is None:
            # An empty digest matches no file, so an edited one stays protected.
            is_intact = is_unchanged(directory, name, entry)
            digest = compute_sha256(directory / name) if is_intact else ""
            retained_entries[name] = ManifestEntry(entry.label, digest)
    if retained_entries or new_entries:
        write_bytes_atomically(
            directory / MANIFEST_NAME, encode_manifest(retained_entries | new_entries)
        )
    else:
        (directory / MANIFEST_NAME).unlink(missing_ok=True)


def _replace_run(
    directory: Path, label: str, new_entries: Manifest, inputs: Sequence[Path] = ()
) -> None:
    """Record `new_entries`, and remove the stale files of the earlier run with this `label`."""
    manifest = read_manifest(directory)
    stale_names = {
        name
        for name, entry in manifest.items()
        if entry.label == label and name not in new_entries and is_unchanged(directory, name, entry)
    }
    stale_names -= _select_inputs(directory, stale_names, manifest, inputs)
    retained_entries = {
        name: entry
        for name, entry in manifest.items()
        if name not in stale_names and name not in new_entries and (directory / name).exists()
    }
    _replace_manifest(directory, retained_entries, new_entries)
    _remove_files(directory, stale_names)


def remove_results(directory: Path, label: str, inputs: Sequence[Path]) -> None:
    """Remove the unchanged files that a run of `label` wrote, and `directory` if that was all."""
    _replace_run(directory, label, {}, inputs)
    if not any(directory.iterdir()):
        directory.rmdir()


@contextmanager
def stage_results(
    directory: Path,
    label: str,
    overwrite: bool,
    inputs: Sequence[Path] = (),
    expected_names: Collection[str] = (),
) -> Iterator[Path]:
    """Yield a staging directory, whose files move into `directory` if the block succeeds.

    Args:
        label: the run's task and verb. What an earlier run with this label wrote is removed, so
            that no stale file passes for a new result.
        overwrite: allow a directory that holds an earlier run; see `check_replaceable`.
        inputs: the files and directories that the run reads.
        expected_names: files that the run will write, to refuse a conflict before the work starts.
    """
    with lock_output_directory(directory):
        if not overwrite and (directory / MANIFEST_NAME).exists():
            raise create_earlier_run_error(directory, "an earlier run's results")
        check_replaceable(directory, expected_names, overwrite, inputs)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as temporary:
            staging_directory = Path(temporary)
            yield staging_directory
            new_entries = {
                name: ManifestEntry(label, compute_sha256(staging_directory / name))
                for name in list_relative_files(staging_directory)
            }
            check_replaceable(directory, new_entries, overwrite, inputs)
            _replace_run(directory, label, new_entries, inputs)
            for name in new_entries:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / name).replace(directory / name)


def write_bytes_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replace the file at `path` atomically, so that a failure leaves it unchanged."""
    temporary_path = path.with_name(f".partial-{path.name}.{os.getpid()}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_bytes_atomically(path, (json.dumps(values, indent=2, allow_nan=False) + "\n").encode())
