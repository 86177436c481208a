"""A one-dimensional U-Net over cells of 12 hours, with a receptive field of about ±8 months."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Affine(nn.Module):
    """A linear layer with its bias as the weight's last row, so that Muon can train all of it."""

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs + 1, outputs) * scale / inputs**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight[:-1].t(), self.weight[-1])


class Block(nn.Module):
    """A residual convolution of three taps. Channels come last, which is faster on a CPU."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.taps, self.mix = Affine(3 * width, width, 1.4), Affine(width, width, 0.3)

    def forward(self, x: Tensor, live: Tensor) -> Tensor:
        dilation = self.dilation
        # Padding is zeroed, so that a history's result does not depend on its batch.
        y = F.layer_norm(x, [x.shape[2]]) * live
        padded = F.pad(y, [0, 0, dilation, dilation])
        y = torch.cat([padded[:, : -2 * dilation], y, padded[:, 2 * dilation :]], 2)
        return x + self.mix(self.taps(y).relu())  # type: ignore[no-any-return]


class Bottom(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dilation) for dilation in (1, 2, 4, 6))

    def forward(self, x: Tensor, live: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, live)
        return x


class Level(nn.Module):
    """One resolution level of the U-Net, which contains all coarser levels."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        width, wider = widths[:2]
        self.before, self.after = Block(width, 1), Block(width, 1)
        self.down, self.up = Affine(2 * width, wider), Affine(wider, 2 * width, 0.5)
        self.inner = Level(widths[1:]) if len(widths) > 2 else Bottom(wider)

    def forward(self, x: Tensor, live: Tensor) -> Tensor:
        x = self.before(x, live)
        pairs = F.pad(x * live, [0, 0, 0, x.shape[1] % 2]).view(x.shape[0], -1, 2 * x.shape[2])
        coarse = self.up(self.inner(self.down(pairs), live[:, ::2]))
        x = x + coarse.view(x.shape[0], -1, x.shape[2])[:, : x.shape[1]]
        return self.after(x, live)  # type: ignore[no-any-return]


class Network(nn.Module):
    """Features to logits: `(B, 2, N, 4)` of each direction's mode, `(B, 7, 6 N)` of an event at
    each step, and `(B, 7, N)` of one within five cells.

    The events are EW ID, EW IK, NS ID, NS IK, EW AD, an EW burn and an NS burn.
    """

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embed, self.first = Affine(61, width), Block(width, 1)
        self.levels = Level([width * sixths // 6 for sixths in (6, 7, 8, 9, 10, 12)])
        self.last, self.out = Block(width, 2), Affine(width, 8 + 7 * 7, 0.1)

    def forward(self, features: Tensor, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.embed(features)
        mask = live[..., None].to(x.dtype)
        y = self.out(self.last(self.levels(self.first(x, mask), mask), mask)).float()
        modes = y[..., :8].unflatten(2, [2, 4]).transpose(1, 2)
        events = y[..., 8:].unflatten(2, [7, 7]).transpose(1, 2)
        return modes, events[..., :6].flatten(2) - 7, events[..., 6] - 3
