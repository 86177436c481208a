"""The manifest of an output directory: which run wrote each file, and the file's digest."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from skyvigil.io.errors import UserError

MANIFEST_NAME = ".skyvigil.json"
CONFIG_NAME = "config.yaml"
_FORMAT_VERSION = 2


@dataclass(frozen=True)
class ManifestEntry:
    """One file that a run wrote."""

    label: str  # the run's task and verb, such as `flight-train`
    sha256: str | None  # None in a format 1 manifest, which lists names only


# Keys are POSIX paths relative to the manifest's directory.
Manifest = dict[str, ManifestEntry]


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_relative_files(root: Path) -> Iterator[str]:
    """The files at any depth below `root`, hidden ones included, as manifest keys."""
    for parent, _, names in os.walk(root):
        yield from (Path(parent, name).relative_to(root).as_posix() for name in names)


def _convert_format_1(directory: Path, names_by_label: dict[str, Any]) -> Manifest:
    manifest: Manifest = {}
    for label, names in names_by_label.items():
        for name in names:
            nested_names = [
                f"{name}/{file_name}" for file_name in list_relative_files(directory / name)
            ]
            manifest |= dict.fromkeys(nested_names or [name], ManifestEntry(label, None))
    return manifest


def read_manifest(directory: Path) -> Manifest:
    """The manifest of `directory`; empty if no run wrote there."""
    path = directory / MANIFEST_NAME
    if not path.is_file():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if "format" in stored:
            manifest = {name: ManifestEntry(**entry) for name, entry in stored["files"].items()}
        else:
            manifest = _convert_format_1(directory, stored)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(
            f"{path}, the list of an earlier run's files, is damaged. Delete it with those files."
        ) from error
    # An entry must not reach outside the directory.
    return {
        name: entry
        for name, entry in manifest.items()
        if not Path(name).anchor and ".." not in Path(name).parts
    }


def encode_manifest(manifest: Manifest) -> bytes:
    files = {name: asdict(entry) for name, entry in sorted(manifest.items())}
    return json.dumps({"format": _FORMAT_VERSION, "files": files}, indent=1).encode()


def is_unchanged(directory: Path, name: str, entry: ManifestEntry) -> bool:
    """Whether the file `name` in `directory` still holds what its run wrote."""
    path = directory / name
    if path.is_symlink() or not path.is_file():
        return False
    if entry.sha256 is not None:
        return compute_sha256(path) == entry.sha256
    # A format 1 run wrote its files, then the manifest, and then renamed them. An edit or a plain
    # copy breaks that order of timestamps. A nested file was not renamed itself.
    written_ns = (directory / MANIFEST_NAME).stat().st_mtime_ns
    renamed_ns = (directory / PurePosixPath(name).parts[0]).stat().st_ctime_ns
    return path.stat().st_mtime_ns <= written_ns <= renamed_ns


def is_result(name: str, entry: ManifestEntry) -> bool:
    """Whether a file is a run's result. What `simulate` writes is input data instead."""
    return name == CONFIG_NAME or not entry.label.endswith("simulate")
