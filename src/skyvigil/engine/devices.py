"""Device selection."""

import torch

from skyvigil.engine.settings import Choice
from skyvigil.io.errors import UserError


def choose_device(name: str) -> torch.device:
    """Return the device for `name`, which is `auto`, `cpu` or `cuda`."""
    Choice(("auto", "cpu", "cuda")).check("device", name)
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda, but PyTorch detects no GPU. Use device=cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
