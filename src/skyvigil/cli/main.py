"""The `skyvigil` command."""

import gc
import signal
import sys

from skyvigil import __version__
from skyvigil.cli.arguments import parse_command
from skyvigil.cli.terminal import escape_unencodable_output
from skyvigil.cli.usage import format_usage
from skyvigil.io.errors import UserError

# Importing torch creates a million long-lived objects, which each full collection would traverse.
_GC_ALLOCATION_THRESHOLD = 2_000_000


def main(arguments: list[str]) -> int:
    """Run a command line and return its exit code."""
    escape_unencodable_output()
    try:
        if arguments == ["--version"]:
            print(__version__)
            return 0
        command = parse_command(arguments)
        if command.is_help_requested:
            print(format_usage(command))
            return 0
        from skyvigil.cli.running import run_command

        return run_command(command)
    except UserError as error:
        print(f"skyvigil: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        hint = "Check the path, its permissions, and the free space on its disk."
        print(f"skyvigil: {error}. {hint}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("skyvigil: interrupted; the unfinished job wrote no result.", file=sys.stderr)
        return 130


def run() -> None:
    """The entry point of the console script."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    # Handle SIGTERM as an interrupt, so that a cancelled CI or cluster job cleans up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    exit_code = main(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)
