"""Defaults for the parts that a model stored by release 0.1 does not have."""

import torch
from torch import nn

from skyvigil.engine.checkpoint import Card
from skyvigil.health.model.channels import STATE_CODE_COUNT, Channels
from skyvigil.health.model.diagnoser import Diagnoser
from skyvigil.health.model.imputation import build_wear_imputer
from skyvigil.health.model.prognoser import Prognoser

# A channel's training range, in mean absolute deviations from its median.
_RANGE_SCALES = 8.0
# The variance of wear over a life, relative to that of the noise.
_WEAR_VARIANCE = 100.0


def load_channels(module: nn.Module) -> Channels:
    """Return the channels of a checkpoint's or an export's model, with all their buffers."""
    buffers = dict(module.channels.named_buffers(remove_duplicate=False))  # type: ignore[union-attr]
    if "steady" in buffers:
        held = buffers["held"]
        buffers |= {
            "required": buffers.pop("steady"),
            "max_hold_rows": torch.full_like(held, torch.iinfo(held.dtype).max),
            "constant": held[:0],
            "coded": held[:0],
            "known_codes": held.new_zeros(0, STATE_CODE_COUNT, dtype=torch.bool),
            "intermittent": held[:0],
            "constant_range": buffers["centre"].new_zeros(2, 0),
        }
    return Channels(**buffers)


def _estimate_profiles(channels: Channels, names: list[str]) -> dict[str, dict[str, object]]:
    limits = channels.centre + _RANGE_SCALES * torch.stack([-channels.scale, channels.scale])
    limits[:, channels.logged] = limits[:, channels.logged].sinh() * channels.knee
    return {
        names[index]: {"low": low, "high": high, "continuous": False, "fill_values": []}
        for index, low, high in zip(channels.numeric.tolist(), *limits.tolist(), strict=True)
    }


def upgrade_model(module: nn.Module, card: Card) -> None:
    """Add the absent parts in place. Complete rows get the same predictions as before."""
    schema = card["schema"]
    if "profiles" in schema:
        return
    channels = load_channels(module)
    # That release took every number in a time column as given.
    schema |= {"profiles": _estimate_profiles(channels, schema["channels"]), "time_kind": "number"}
    if isinstance(module, Diagnoser):
        module.channels = channels
        monitored = torch.ones_like(module.baseline.mean, dtype=torch.bool)
        module.baseline.register_buffer("monitored", monitored)
        module.baseline.constrain_imputation()
    elif isinstance(module, Prognoser):
        module.channels = channels
        module.step, module.max_step = card["step"] or 1.0, torch.inf
        # The first health index is the direction in which the columns wear.
        direction = nn.functional.normalize(module.wear.indices[:, 0], dim=0)
        module.register_buffer("worn_direction", 0 * direction)
        covariance = _WEAR_VARIANCE * direction.outer(direction) + torch.ones_like(direction).diag()
        module.imputer = build_wear_imputer(0 * direction, covariance, direction.square())
