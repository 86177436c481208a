"""PyTorch framework for aerospace observations."""

import importlib
from types import ModuleType

__version__ = "0.1.0"

TASKS = ("neo", "health", "pol", "flight")


def __getattr__(name: str) -> ModuleType:
    # Tasks load on first use, so that `--help` never waits for torch.
    if name in (*TASKS, "heads"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
