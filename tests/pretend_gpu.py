"""Simulates CUDA device constraints on a CPU.

Marked tensors report a CUDA device. Each source line that would fail on a GPU, because it mixes
devices or converts such a tensor to NumPy, is recorded as a violation.
"""

import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
# These operations accept their other tensor arguments on any device.
CROSS_DEVICE_OPERATIONS = {"copy_", "new_tensor", "expand_as", "view_as", "tensor_split", "__set__"}
CROSS_DEVICE_OPERATIONS |= {"_has_compatible_shallow_copy_type"}
FLOAT_ONLY_OPERATIONS = {
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "mv",
    "dot",
    "addmm",
    "einsum",
    "conv2d",
}
FLOAT_ONLY_OPERATIONS |= {f"{kind}_pool{n}d" for kind in ("avg", "max") for n in (1, 2)}


def list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark_as_cuda(value):
    for tensor in list_tensors(value):
        tensor.untyped_storage().on_gpu = True
    return value


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.requested_device = torch.device(device)
        return generator

    @property
    def device(self):
        return self.requested_device


class DeviceChecker(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.violations, self.call_count = set(), 0

    def record_violation(self, description):
        caller_frame = [
            frame for frame in traceback.extract_stack() if "skyvigil" in frame.filename
        ][-1]
        self.violations.add(f"{caller_frame.filename}:{caller_frame.lineno}: {description}")

    def move_tensor(self, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], Tensor):
            to_gpu, dtype = is_marked(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            to_gpu = is_marked(tensor) if device is None else is_cuda(device)
        result = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != is_marked(tensor))
        return mark_as_cuda(result) if to_gpu else result

    def check_operation(self, name, args, input_tensors, on_gpu):
        if name in ("__getitem__", "__setitem__"):
            is_advanced_index = any(index.ndim for index in list_tensors(args[1]))
            checked_tensors = list_tensors(args[::2] if is_advanced_index else args[0])
            input_tensors = checked_tensors if is_marked(args[0]) or is_advanced_index else []
        if name in ("numpy", "__array__"):
            self.record_violation("NumPy reads a GPU's tensor")
        elif name in FLOAT_ONLY_OPERATIONS and not (
            input_tensors[0].is_floating_point() or input_tensors[0].is_complex()
        ):
            self.record_violation(f"CUDA has no {name} for integers")
        elif name not in CROSS_DEVICE_OPERATIONS:
            mutates_host_tensor = (
                name.endswith("_") and name[-2] != "_" and not is_marked(input_tensors[0])
            )
            if mutates_host_tensor or any(
                tensor.ndim and is_marked(tensor) != on_gpu for tensor in input_tensors
            ):
                self.record_violation(f"{name} mixes devices")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            on_gpu = {"device": CUDA, "is_cuda": True, "is_cpu": False}[func.__self__.__name__]
            return on_gpu if is_marked(args[0]) else func(*args)
        if name in ("to", "cpu"):
            return (
                self.move_tensor(*args, **kwargs)
                if name == "to"
                else self.move_tensor(args[0], "cpu")
            )
        input_tensors = list_tensors((args, kwargs))
        on_gpu = any(map(is_marked, input_tensors))
        if (device := kwargs.get("device")) is not None:
            on_gpu, kwargs["device"] = is_cuda(device), "cpu"
            args = tree_map_only(Tensor, lambda tensor: self.move_tensor(tensor, device), args)
        elif on_gpu:
            self.call_count += 1
            self.check_operation(name, args, input_tensors, on_gpu)
            if name in CROSS_DEVICE_OPERATIONS or name.endswith("item__"):
                on_gpu = is_marked(args[0])
            on_gpu &= name != "tensor" or isinstance(args[0], Tensor)
        if kwargs.get("generator") and is_cuda(kwargs["generator"].device) != on_gpu:
            self.record_violation(f"{name} has another device's generator")
        result = func(*args, **kwargs)
        if on_gpu:
            host_storage_ids = {
                id(tensor.untyped_storage()) for tensor in input_tensors if not is_marked(tensor)
            }
            mark_as_cuda(
                [
                    tensor
                    for tensor in list_tensors(result)
                    if id(tensor.untyped_storage()) not in host_storage_ids
                ]
            )
        return result


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


@contextmanager
def simulate_cuda():
    """Simulate CUDA in the block. Yields the `DeviceChecker` that records violations."""
    initialize_original, load_original = lightning.Trainer.__init__, torch.load

    def initialize_trainer(self, **options):
        strategy = SingleDeviceStrategy(CUDA, SimulatedAccelerator())
        initialize_original(self, **options | {"accelerator": "auto", "strategy": strategy})

    def load_marked(file, map_location=None, **options):
        stored = load_original(file, "cpu", **options)
        return mark_as_cuda(stored) if is_cuda(map_location) else stored

    with pytest.MonkeyPatch.context() as patch, DeviceChecker() as checker:
        cuda = SimpleNamespace(is_available=lambda: True)
        patch.setattr(
            "skyvigil.engine.devices.torch", SimpleNamespace(cuda=cuda, device=torch.device)
        )
        patch.setattr(lightning.Trainer, "__init__", initialize_trainer)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch, "load", load_marked)
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (8e10, 8e10))
        patch.setattr(torch.cuda, "get_rng_state", lambda device: None)
        patch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
        yield checker
