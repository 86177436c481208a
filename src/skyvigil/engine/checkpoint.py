"""Checkpoints: a tree of modules stored as data only, with a card that describes it."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skyvigil import __version__
from skyvigil.engine.archives import CorruptArchiveError, load_tensors, save_tensors
from skyvigil.engine.export import check_origin, load_export
from skyvigil.io.errors import UserError

FORMAT_VERSION = 1
_PARTS_KEY = "parts"
Card = dict[str, Any]


class Fitted(nn.Module):
    """A module built from fitted values: tensors become buffers, and the rest attributes."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, part in parts.items():
            if isinstance(part, Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)


def _pack_module(module: nn.Module) -> dict[str, Any]:
    def copy_to_cpu(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        # Clone, since saving a view stores the entire underlying storage.
        return {name: tensor.detach().cpu().clone() for name, tensor in tensors}

    values = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training"
    }
    return {
        "type": type(module).__name__,
        "values": values | copy_to_cpu(module.named_buffers(recurse=False, remove_duplicate=False)),
        "parameters": copy_to_cpu(module.named_parameters(recurse=False)),
        "modules": {
            name: _pack_module(child)
            for name, child in module._modules.items()
            if child is not None
        },
    }


def _unpack_module(packed: Mapping[str, Any], types: Mapping[str, type[nn.Module]]) -> nn.Module:
    parts = Fitted(
        **packed["values"],
        **{name: _unpack_module(child, types) for name, child in packed["modules"].items()},
    )
    for name, tensor in packed["parameters"].items():
        parts.register_parameter(name, nn.Parameter(tensor))
    module = object.__new__(types[packed["type"]])
    vars(module).update(vars(parts))
    return module


def _list_key_paths(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _list_key_paths(value, f"{prefix}{key}/")


def save_checkpoint(path: Path, module: nn.Module, task: str, card: Mapping[str, Any]) -> None:
    header = {"task": task, "format": FORMAT_VERSION, "skyvigil": __version__}
    stored = header | {"card": dict(card), "module": _pack_module(module)}
    save_tensors(path, stored | {_PARTS_KEY: list(_list_key_paths(stored))})


def _create_incomplete_error(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Restore it from a copy, or train it again.")


def _check_parts(path: Path, stored: Mapping[str, Any]) -> None:
    """Check for missing parts, which no constructor detects: modules are rebuilt without one."""
    present_parts = set(_list_key_paths(stored))
    for part in stored.get(_PARTS_KEY, ()):
        if part not in present_parts:
            raise _create_incomplete_error(path, f"it lacks the part '{part}'")
    # Without a list of parts, a missing layer still leaves a gap in its container's indices.
    for part in sorted(present_parts):
        container, _, index = part.rpartition("/")
        if not (container.endswith("/modules") and index.isdecimal() and int(index) > 0):
            continue
        if (previous := f"{container}/{int(index) - 1}") not in present_parts:
            raise _create_incomplete_error(path, f"it lacks the part '{previous}'")


@contextmanager
def report_incomplete_checkpoint(path: Path | None) -> Iterator[None]:
    """Turn a failed lookup into `UserError` if `path` has no list of parts to check on loading."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        if path is None or is_export(path) or _PARTS_KEY in load_tensors(path):
            raise
        cause = f"a part is missing ({type(error).__name__}: {error})"
        raise _create_incomplete_error(path, cause) from error


def is_export(path: Path) -> bool:
    """Whether `path` names a TorchScript export, which is code, rather than a checkpoint."""
    return path.suffix.lower() == ".pt"


def reject_export(checkpoint: str | None) -> None:
    """Raise `UserError` if `checkpoint` is an export, for a job that needs the Python modules."""
    if checkpoint and is_export(Path(checkpoint)):
        raise UserError(f"{checkpoint} is an export already. Name a model.ckpt.")


def load_model(
    path: Path, task: str, types: Iterable[type[nn.Module]], device: torch.device
) -> tuple[nn.Module, Card]:
    """Load the module and card from a checkpoint, a directory that contains one, or an export.

    A checkpoint may refer only to the classes in `types` and to torch's containers.
    """
    path = path / "model.ckpt" if path.is_dir() else path
    if is_export(path):
        return load_export(path, task, device)
    if not path.is_file():
        raise UserError(f"checkpoint={path} is not a file.")
    types_by_name = {
        module_type.__name__: module_type for module_type in (*types, nn.ModuleList, nn.Sequential)
    }
    try:
        stored = load_tensors(path, device)
        check_origin(path, stored, task, FORMAT_VERSION)
        _check_parts(path, stored)
        return _unpack_module(stored["module"], types_by_name).eval(), stored["card"]
    except torch.OutOfMemoryError:
        raise
    except (
        CorruptArchiveError,
        pickle.UnpicklingError,
        RuntimeError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise UserError(
            f"{path} is damaged or is not a model.ckpt from `skyvigil {task} train`."
        ) from error
