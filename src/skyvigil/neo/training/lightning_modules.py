"""The Lightning modules that train a vetter and score detectors."""

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from skyvigil.engine.archives import save_tensors
from skyvigil.engine.training import SteppedModule, create_step_generator, load_training_state
from skyvigil.neo.data.reading import Sequence
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.metrics import TrackletScores, compute_completeness, match_tracklets
from skyvigil.neo.model.vetting import NetworkVetter
from skyvigil.neo.search import run_detector
from skyvigil.neo.training.examples import Batch, Examples, get_worker_count

Case = tuple[Sequence, Truth]


class Cases(Dataset[Case]):
    """Sequences with their ground truth, created on demand by `create_case(index)`."""

    def __init__(self, create_case: Callable[[int], Case], count: int) -> None:
        self.create_case = create_case
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Case:
        return self.create_case(index)

    def create_loader(self) -> DataLoader[Case]:
        return DataLoader(self, batch_size=None, collate_fn=tuple)


class DetectorModule(lightning.LightningModule):
    """Runs each named detector on every test sequence and scores it."""

    def __init__(self, detectors: Mapping[str, nn.Module], match_px: float) -> None:
        super().__init__()
        self.match_px = match_px
        self.detectors = nn.ModuleDict(detectors)
        self.scores = {name: TrackletScores(match_px) for name in detectors}
        self.metrics = nn.ModuleList(self.scores.values())
        self.seconds = dict.fromkeys(detectors, 0.0)
        self.incomplete = dict.fromkeys(detectors, 0)
        self.movers: list[dict[str, Any]] = []

    def transfer_batch_to_device(self, batch: Case, device: Any, dataloader_idx: int) -> Case:
        return batch  # `run_detector` moves what the detector needs.

    def test_step(self, batch: Case, batch_idx: int) -> None:
        sequence, truth = batch
        snr = truth.properties.get("snr", torch.full([len(truth.names)], torch.nan)).tolist()
        movers: list[dict[str, Any]] = [
            {"sequence": batch_idx + 1, "object": name, "snr": mover_snr}
            for name, mover_snr in zip(truth.names, snr, strict=True)
        ]
        for name, detector in self.detectors.items():
            start_time = time.perf_counter()
            findings = run_detector(detector, sequence, self.device)
            self.seconds[name] += time.perf_counter() - start_time
            self.incomplete[name] += not findings.complete
            xy = findings.xy.new_tensor(sequence.convert_to_file_pixels(findings.xy.numpy()))
            detections = [
                value.to(self.device) for value in (findings.tracklet, findings.frame, xy)
            ]
            self.scores[name].update(detections[0], detections[1], detections[2], truth)
            detected_indices = set(
                match_tracklets(
                    findings.tracklet, findings.frame, xy, truth, self.match_px
                ).mover_index.tolist()
            )
            for index, mover in enumerate(movers):
                mover[name] = index in detected_indices
        self.movers += movers

    def compute_results(self) -> dict[str, dict[str, Any]]:
        """Return each detector's scores, with None for undefined values."""
        snr = torch.tensor([mover["snr"] for mover in self.movers])
        return {
            name: {
                key: None if value.isnan() else round(value.item(), 4)
                for key, value in metric.compute().items()
            }
            | {
                "seconds": round(self.seconds[name], 3),
                "incomplete_searches": self.incomplete[name],
                "by_snr": compute_completeness(
                    snr, torch.tensor([mover[name] for mover in self.movers])
                )
                if snr.isfinite().sum() >= 10
                else None,
            }
            for name, metric in self.scores.items()
        }


class VetterModule(SteppedModule):
    """Takes one step after each new sequence, on candidates drawn from the latest `replay`."""

    seconds: Tensor  # spent simulating, and searching
    ranks: Tensor

    def __init__(
        self,
        vetter: NetworkVetter,
        examples: Examples,
        batch_size: int,
        replay: int,
        learning_rate: float,
    ) -> None:
        super().__init__(len(examples))
        self.vetter, self.examples, self.batch_size = vetter, examples, batch_size
        self.replay, self.learning_rate = replay, learning_rate
        self.memory: list[Tensor] = []
        self.seen, self.turn, self.is_resumed = 0, 0, False
        self.register_buffer("seconds", torch.zeros(2))
        self.register_buffer("ranks", torch.tensor(1))

    def batches(self, steps: range, rank: int, ranks: int) -> DataLoader[Batch]:
        self.ranks.fill_(ranks)
        indices = range(steps.start * ranks + rank, steps.stop * ranks, ranks)
        return self.examples.create_loader(
            get_worker_count(self.examples.settings) // ranks, indices
        )

    def _append_to_replay(self, candidates: Iterable[Tensor], seen_count: int) -> None:
        """Append `candidates` to the replay ring buffer. `seen_count` includes them."""
        parts = [part.to(self.device) for part in candidates]
        self.memory = self.memory or [
            part.new_empty(self.replay, *part.shape[1:]) for part in parts
        ]
        slots = (
            torch.arange(seen_count - len(parts[0]), seen_count, device=self.device) % self.replay
        )
        for buffer, part in zip(self.memory, parts, strict=True):
            buffer[slots] = part
        self.seen = seen_count

    def loss(self, batch: Batch, step: int) -> Tensor:
        self._append_to_replay(
            (batch.stamps, batch.track_features, batch.is_real), self.seen + len(batch.is_real)
        )
        self.seconds += batch.seconds
        if not self.seen:
            # Every rank must take every step.
            return 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        generator = create_step_generator(self.examples.settings["seed"], step, self.global_rank)
        draws = torch.rand(self.batch_size, generator=generator, device="cpu")
        # The power favours the newer candidates, which have been drawn less often.
        age = draws.to(self.device) ** 1.5 * min(self.seen, self.replay)
        stamps, track_features, is_real = (
            buffer[(self.seen - 1 - age.long()) % self.replay] for buffer in self.memory
        )
        stamps = stamps.flip([axis for axis in (3, 4) if step >> (axis - 3) & 1]).float()
        return nn.functional.binary_cross_entropy_with_logits(
            self.vetter.log_odds(stamps, track_features), is_real
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Save this rank's replay buffer, alternating between two files to keep the last intact."""
        checkpoint["turn"] = self.turn = 1 - self.turn
        slots = torch.arange(max(0, self.seen - self.replay), self.seen) % self.replay
        self.progress.mkdir(parents=True, exist_ok=True)
        save_tensors(
            self._get_replay_path(), ([buffer[slots].cpu() for buffer in self.memory], self.seen)
        )
        self.trainer.strategy.barrier()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.turn, self.is_resumed = checkpoint["turn"], True

    def on_train_start(self) -> None:
        if self.is_resumed:
            self._append_to_replay(*load_training_state(self._get_replay_path()))

    def _get_replay_path(self) -> Path:
        return self.progress / f"candidates_{self.global_rank}_{self.turn}.ckpt"

    def configure_optimizers(self) -> Any:
        optimiser = torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, self.learning_rate, self.steps, pct_start=0.25
        )
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]
