"""TorchScript exports. Every call to `torch.jit` that writes or loads a file is here."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skyvigil import __version__
from skyvigil.engine.archives import CorruptArchiveError, read_verified_archive, save_tensors
from skyvigil.io.errors import UserError

FORMAT_VERSION = 1
CARD_NAME = "card.json"
# The relative and absolute tolerance between the outputs of an export and of its module.
_OUTPUT_TOLERANCE = 1e-3


@contextmanager
def _suppress_jit_deprecation() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="`torch.jit.*deprecated")
        yield


def write_export(
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    task: str,
    card: Mapping[str, Any],
    output_directory: Path,
) -> None:
    """Write `model.pt` and `example.pt`. The example's outputs come from the reloaded file."""
    header = {"task": task, "format": FORMAT_VERSION, "skyvigil": __version__}
    card_json = json.dumps({**header, "torch": str(torch.__version__), **card}, indent=2)
    with torch.no_grad():
        expected_outputs = module.cpu().eval()(*inputs)
    with _suppress_jit_deprecation():
        scripted = torch.jit.script(module)
    (output_directory / "model.pt").write_bytes(scripted.save_to_buffer({CARD_NAME: card_json}))
    reloaded, _ = load_export(output_directory / "model.pt", task, torch.device("cpu"))
    with torch.no_grad():
        outputs = tuple(reloaded(*inputs))
        for output, expected in zip(outputs, expected_outputs, strict=True):
            if output.shape != expected.shape or not torch.allclose(
                output, expected, rtol=_OUTPUT_TOLERANCE, atol=_OUTPUT_TOLERANCE
            ):
                raise RuntimeError("The export's results differ from those of its model.")
    save_tensors(output_directory / "example.pt", {"inputs": inputs, "outputs": outputs})


def load_export(path: Path, task: str, device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """Load an export and its card. This runs the file's code: pass only a user-named path."""
    if not path.is_file():
        raise UserError(f"checkpoint={path} is not a file.")
    extra_files = {CARD_NAME: ""}
    try:
        with _suppress_jit_deprecation():
            module = torch.jit.load(read_verified_archive(path, is_code=True), device, extra_files)
        card = json.loads(extra_files[CARD_NAME])
        origin = {key: card[key] for key in ("task", "format", "skyvigil")}
    except (CorruptArchiveError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{path} is damaged or is not a skyvigil export. "
            f"Create one with `skyvigil {task} export`."
        ) from error
    check_origin(path, origin, task, FORMAT_VERSION)
    return module, card


def check_origin(path: Path, header: Mapping[str, Any], task: str, newest_format: int) -> None:
    """Raise `UserError` if `header` names another task, or a format after `newest_format`."""
    if header["task"] != task:
        raise UserError(f"{path} holds a {header['task']} model, not a {task} one.")
    if header["format"] > newest_format:
        raise UserError(f"{path} was written by skyvigil {header['skyvigil']}. Upgrade to open it.")
