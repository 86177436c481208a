"""The shape and dtype checks of `Detector`'s inputs. They are part of an export."""

import torch
from torch import Tensor


def _check_tensor(name: str, tensor: Tensor | None, expected: list[int], frames: Tensor) -> None:
    if tensor is not None:
        if list(tensor.shape) != expected:
            raise ValueError(
                f"{name} must have shape {expected} for frames of shape {list(frames.shape)}, "
                f"but has shape {list(tensor.shape)}"
            )
        if tensor.device != frames.device:
            raise ValueError(f"{name} must be on the same device as frames")
        if tensor.is_complex() or tensor.dtype == torch.bool:
            raise ValueError(f"{name} must have an integer or floating-point dtype")


def check_inputs(
    frames: Tensor,
    mjd: Tensor,
    exposure_s: Tensor | None,
    saturation: Tensor | None,
    sky: Tensor | None,
) -> None:
    """Raise `ValueError` unless the arguments are as `Detector.forward` describes them."""
    if frames.dim() != 3 or frames.shape[0] < 3 or min(frames.shape[1], frames.shape[2]) < 16:
        raise ValueError(
            "frames must be (T, H, W) with T >= 3 and sides of 16 pixels or more, "
            f"but has shape {list(frames.shape)}"
        )
    frame_count = frames.shape[0]
    _check_tensor("frames", frames, list(frames.shape), frames)
    _check_tensor("mjd", mjd, [frame_count], frames)
    _check_tensor("exposure_s", exposure_s, [frame_count], frames)
    _check_tensor("saturation", saturation, [frame_count], frames)
    _check_tensor("sky", sky, [frame_count, 81, 3], frames)
    if mjd.dtype != torch.float64:
        raise ValueError("mjd must be float64: float32 rounds an MJD to minutes")
    if sky is not None and sky.dtype != torch.float64:
        raise ValueError("sky must be float64: float32 rounds a direction to 0.01 arcseconds")
    if not bool(mjd.isfinite().all()):
        raise ValueError("mjd must be finite, but holds NaN or infinity")
