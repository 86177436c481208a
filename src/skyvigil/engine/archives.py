"""torch's zip archives: written atomically, and verified before they are loaded."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from skyvigil.io.decompression import check_zip_size
from skyvigil.io.output import write_bytes_atomically


class CorruptArchiveError(Exception):
    """The file is not an archive of the expected type, or fails its checksums."""


def save_tensors(path: Path, value: object) -> None:
    # Serialize in memory, since torch's file writer reports a full disk as a RuntimeError.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    write_bytes_atomically(path, buffer.getbuffer())


def read_verified_archive(path: Path, is_code: bool) -> io.BytesIO:
    """Read the archive and verify its checksums, which torch ignores.

    `is_code` is True if a TorchScript archive is expected, and False for a data-only one.
    """
    buffer = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(buffer) as archive:
            check_zip_size(path, archive)
            # `torch.load` would pass a TorchScript archive on to its code loader.
            has_code = any(name.endswith("/constants.pkl") for name in archive.namelist())
            if has_code != is_code or archive.testzip():
                raise CorruptArchiveError
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise CorruptArchiveError from error
    buffer.seek(0)
    return buffer


def load_tensors(path: Path, device: torch.device | str = "cpu") -> Any:
    return torch.load(
        read_verified_archive(path, is_code=False), map_location=device, weights_only=True
    )
