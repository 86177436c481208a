"""Discovering and prefetching the input files in a user's paths."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from skyvigil.io.errors import UserError
from skyvigil.io.manifest import ManifestEntry, is_result, is_unchanged, read_manifest
from skyvigil.io.output import PROGRESS, PROGRESS_MARKER
from skyvigil.io.progress import track_progress

Content = TypeVar("Content")
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_LOGGER = logging.getLogger(__name__)
_MAX_READER_THREADS = 4
_MAX_LISTED_SUFFIXES = 8


def _is_searchable(directory: Path) -> bool:
    # `lost+found` on a memory card or disk is readable by root alone.
    is_training_state = directory.name == PROGRESS and os.path.lexists(directory / PROGRESS_MARKER)
    return not (
        directory.name.startswith(".") or directory.name == "lost+found" or is_training_state
    )


def walk_directories(root: Path) -> Iterator[Path]:
    """Yield `root` and its descendants in sorted order, except hidden ones and training states.

    Symbolic links are followed, and each directory is yielded once. The walk is iterative, since
    `os.walk` and `Path.rglob` exceed the recursion limit on deep trees.
    """
    pending, visited = [root], set()
    while pending:
        directory = pending.pop()
        try:
            status = directory.stat()
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            with os.scandir(directory) as entries:
                # Unlike `DirEntry.is_dir`, `Path.is_dir` is False for a loop of symbolic links.
                children = [
                    directory / entry.name
                    for entry in entries
                    if (Path(entry) if entry.is_symlink() else entry).is_dir()
                ]
        except PermissionError:
            if directory == root:
                raise
            # Such as `System Volume Information` on a memory card.
            _LOGGER.warning("Skipped the directory %s: no read permission.", directory)
            continue
        yield directory
        pending.extend(filter(_is_searchable, sorted(children, reverse=True)))


def get_data_suffix(path: Path) -> str:
    """The lower-case suffix of `path`, before a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_data_files(root: Path, is_deep: bool, suffixes: Sequence[str] | None = None) -> list[Path]:
    """List the sorted files in `root`, except hidden ones and the results of earlier runs.

    Args:
        is_deep: include subdirectories at any depth.
        suffixes: the lower-case suffixes to accept, also before `.gz`; None accepts all.
    """
    files = []
    # For each file that a manifest lists; a deeper manifest replaces the entry of a higher one.
    records: dict[Path, tuple[Path, str, ManifestEntry]] = {}
    for directory in walk_directories(root) if is_deep else [root]:
        manifest = read_manifest(directory)
        records |= {directory / name: (directory, name, entry) for name, entry in manifest.items()}
        for path in directory.iterdir():
            has_suffix = suffixes is None or get_data_suffix(path) in suffixes
            if path.name.startswith((".", "~$")) or not has_suffix:
                continue
            if path not in records or not is_result(*records[path][1:]):
                files += [path] if path.is_file() else []
            elif suffixes and not is_unchanged(*records[path]):
                _LOGGER.warning(
                    "%s is an edited result of an earlier run; name it to read it.", path
                )
    return sorted(files)


def find_files(
    paths: Paths, suffixes: Sequence[str], kind: str, is_deep: bool = True
) -> dict[Path, bool]:
    """Map each distinct input file to whether the user named it explicitly.

    Directories are searched with `list_data_files`, excluding a simulator's `truth.csv`.
    """
    files: dict[Path, bool] = {}
    first_paths: dict[Path, Path] = {}  # a link must not duplicate a file
    for input_path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(input_path).expanduser()
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        is_named = not path.is_dir()
        matches = [path] if is_named else list_data_files(path, is_deep, suffixes)
        matches = [file for file in matches if is_named or file.name != "truth.csv"]
        if not matches:
            raise UserError(
                f"{path} holds no {kind} ({', '.join(suffixes[:_MAX_LISTED_SUFFIXES])})."
            )
        for match in matches:
            file = first_paths.setdefault(match.resolve(), match)
            files[file] = is_named or files.get(file, False)
    if not files:
        raise UserError(f"Name a file or a directory that holds a {kind}.")
    return files


def prefetch_files(read: Callable[[Path], Content], files: list[Path]) -> Iterator[Future[Content]]:
    """Yield a future of `read(path)` for each of `files` in order, while threads read ahead."""
    thread_count = min(_MAX_READER_THREADS, torch.get_num_threads())
    pool = ThreadPoolExecutor(thread_count)
    try:
        pending_futures = deque(pool.submit(read, path) for path in files[:thread_count])
        for index in track_progress(range(len(files)), "Reading", len(files)):
            pending_futures.extend(
                pool.submit(read, path)
                for path in files[index + thread_count : index + thread_count + 1]
            )
            yield pending_futures.popleft()
    finally:
        # The garbage collector may close this generator in a worker thread, where a wait deadlocks.
        pool.shutdown(wait=False, cancel_futures=True)
