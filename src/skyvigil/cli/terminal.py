"""The standard streams of the command."""

import io
import sys


def escape_unencodable_output() -> None:
    """Make stdout escape the characters that its encoding lacks, instead of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
