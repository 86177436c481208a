"""Progress bars, shown on a terminal only."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


def track_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Wrap `items` in a progress bar that advances as they are consumed."""
    if not sys.stderr.isatty():
        return items
    from rich import console, progress

    terminal = console.Console(stderr=True)
    return progress.track(items, description, total=total, console=terminal, transient=True)


@contextmanager
def show_indeterminate_progress(description: str) -> Iterator[None]:
    """Show an animated bar and the elapsed time, for a step of unknown length."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import console, progress

    columns = description, progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        bar.add_task(description, total=None)
        yield
