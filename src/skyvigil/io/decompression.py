"""A file's bytes, decompressed within a size limit."""

import gzip
import zipfile
import zlib
from pathlib import Path

from skyvigil.io.errors import UserError
from skyvigil.io.memory import get_memory_limit_bytes

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 24
# Parsing needs at least this multiple of the decompressed size in memory.
_MEMORY_BYTES_PER_CONTENT_BYTE = 4
# Tables and logs compress about 5 to 50 times; deflate's maximum is 1,032. Above the ratio and
# the size together the content is repetition, and is refused without unpacking the remainder.
_MAX_COMPRESSION_RATIO = 400
_RATIO_CHECK_MIN_BYTES = 1 << 28
# Bounds the time before a refusal on machines with a lot of memory.
_MAX_CONTENT_BYTES = 4 << 30


def check_content_size(path: Path, content_bytes: int, stored_bytes: int) -> None:
    """Raise `UserError` if `stored_bytes` of `path` unpack to more than can be parsed."""
    limit_bytes = get_memory_limit_bytes() // _MEMORY_BYTES_PER_CONTENT_BYTE
    if stored_bytes < content_bytes:
        limit_bytes = min(limit_bytes, _MAX_CONTENT_BYTES)
    if content_bytes > limit_bytes:
        raise UserError(
            f"{path} holds more than {limit_bytes / 1e9:.1f} GB of data, the limit for one file "
            "with this machine's memory. Split it into smaller files."
        )
    if content_bytes > max(_RATIO_CHECK_MIN_BYTES, _MAX_COMPRESSION_RATIO * stored_bytes):
        raise UserError(
            f"{path} unpacks to more than {_MAX_COMPRESSION_RATIO} times its size, and to more "
            f"than {_RATIO_CHECK_MIN_BYTES / 1e6:.0f} MB. If it is intact, unpack it first."
        )


def check_zip_size(path: Path, archive: zipfile.ZipFile) -> None:
    """Apply `check_content_size` to the sizes that a zip archive declares."""
    content_bytes = sum(member.file_size for member in archive.infolist())
    check_content_size(path, content_bytes, path.stat().st_size)


def read_bytes(path: Path) -> bytes:
    """Read `path`, and decompress it if it is gzip.

    Raises:
        UserError: the content exceeds the size limit, or the gzip stream is damaged.
    """
    size_bytes = path.stat().st_size
    check_content_size(path, size_bytes, size_bytes)
    with path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP_MAGIC):
            return file.read()
        chunks, content_bytes = [], 0
        try:
            with gzip.GzipFile(fileobj=file) as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    chunks.append(chunk)
                    content_bytes += len(chunk)
                    check_content_size(path, content_bytes, file.tell())
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is truncated or is not gzip. Copy it again.") from error
    return b"".join(chunks)
