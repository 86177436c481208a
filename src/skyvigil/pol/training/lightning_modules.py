"""The Lightning module that trains the network, and its batch sampler."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skyvigil.engine.training import SteppedModule
from skyvigil.pol.model.network import Network
from skyvigil.pol.training.examples import Batch

# Loss weights of the event channels. Burns outnumber nodes about ten to one, so the two burn
# channels are down-weighted.
_EVENT_WEIGHTS = (1.0, 1.0, 1.5, 1.5, 1.2, 0.15, 0.15)
_MODE_WEIGHT_PER_CELL = 0.015
_NEARBY_WEIGHT = 0.3
# Shards that are read in rotation.
_STREAM_COUNT = 4


@dataclass
class ShardSampler:
    """Samples batches from indexed shards of examples, with `reuse` passes over each shard."""

    load_shard: Callable[[int], Batch]
    sizes: list[int]  # object count of each shard, indexed cyclically
    batch_size: int
    reuse: int

    def iterate_batches(self, shard_index: int, stride: int, skip_count: int) -> Iterator[Batch]:
        """Yield the batches of every `stride`th shard from `shard_index`, after `skip_count`."""
        while True:
            size = self.sizes[shard_index % len(self.sizes)]
            generator = torch.Generator().manual_seed(shard_index)
            orders = (torch.randperm(size, generator=generator) for _ in range(self.reuse))
            batch_rows = [rows for order in orders for rows in order.split(self.batch_size)]
            if skip_count < len(batch_rows):
                shard = self.load_shard(shard_index)
                yield from (
                    Batch(*(part[rows] for part in shard)) for rows in batch_rows[skip_count:]
                )
            shard_index, skip_count = shard_index + stride, max(0, skip_count - len(batch_rows))


class NetworkModule(SteppedModule):
    def __init__(
        self, network: Network, sampler: ShardSampler, steps: int, learning_rate: float
    ) -> None:
        super().__init__(steps)
        self.network, self.sampler, self.learning_rate = network, sampler, learning_rate

    def batches(self, steps: range, rank: int, ranks: int) -> Iterator[Batch]:
        """Interleave `_STREAM_COUNT` shards, so that history lengths vary between steps."""
        streams = [
            self.sampler.iterate_batches(
                n * ranks + rank, _STREAM_COUNT * ranks, len(range(n, steps.start, _STREAM_COUNT))
            )
            for n in range(_STREAM_COUNT)
        ]
        return (next(streams[step % _STREAM_COUNT]) for step in steps)

    def loss(self, batch: Batch, step: int) -> Tensor:
        modes, events, nearby_logits = self.network(batch.features, batch.valid_mask)
        mode_loss = -modes.log_softmax(3).gather(3, batch.modes[..., None])[..., 0]
        # Smooth the target over three steps, to tolerate a timing error of one step.
        target = F.avg_pool1d(batch.events, 3, 1, 1)
        event_loss = F.binary_cross_entropy_with_logits(events, target, reduction="none")
        target = F.avg_pool1d(batch.events, 66, 6, 30).mul(66).clamp_max(1)
        nearby_loss = F.binary_cross_entropy_with_logits(nearby_logits, target, reduction="none")
        cell_loss = event_loss.unflatten(2, (-1, 6)).sum(3) + _NEARBY_WEIGHT * nearby_loss
        cell_loss = (cell_loss * events.new_tensor(_EVENT_WEIGHTS)[:, None]).sum(1)
        cell_loss = cell_loss + _MODE_WEIGHT_PER_CELL * mode_loss.sum(1)
        loss: Tensor = (cell_loss * batch.valid_mask).sum() / len(cell_loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimiser = torch.optim.Muon(
            self.parameters(), self.learning_rate, 0.02, adjust_lr_fn="match_rms_adamw"
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / 30, 1.0, 1.4 * (1 - step / self.steps))
        )
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]
