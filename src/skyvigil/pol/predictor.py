"""Model loading, batched inference over histories, and the result tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from skyvigil.engine.checkpoint import Card, load_model
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Settings, resolve_settings
from skyvigil.heads.trees import Trees
from skyvigil.io.errors import UserError
from skyvigil.io.files import Paths
from skyvigil.io.progress import track_progress
from skyvigil.pol.data.reading import History, HistoryCollection, get_start_times_s, read_histories
from skyvigil.pol.model import network
from skyvigil.pol.model.baselines import Forest, Snict
from skyvigil.pol.model.marker import Learned, Marker, Pattern
from skyvigil.pol.nodes import DIRECTIONS, KINDS, MODES, STEP_S

MODELS = ("network", "snict", "forest")
_CHECKPOINT_CLASSES = (
    *(Marker, Learned, Forest, Trees, Snict),
    *(network.Network, network.Level, network.Bottom, network.Block, network.Affine),
)
# Padded steps (objects x length) per batch. The CPU limit keeps a batch in the cache.
_CPU_BATCH_STEPS, _CUDA_BATCH_STEPS = 1 << 17, 1 << 23


def load_marker(
    model: str = "network", checkpoint: str | Path | None = None, device: str = "cpu"
) -> tuple[nn.Module, Card]:
    """Load a model, and return its module and its model card.

    Args:
        model: `network`, `snict` or `forest`; selects the shipped model if `checkpoint` is None.
        checkpoint: a `model.ckpt`, a `model.pt` export, or a training output directory.
        device: `auto`, `cpu` or `cuda`.
    """
    Choice(MODELS).check("model", model)
    target_device = choose_device(device)
    if model == "snict" and not checkpoint:
        return Marker(Snict()), {"model": model, "source": "fixed thresholds"}
    path = Path(checkpoint or Path(__file__).with_name(f"{model}.ckpt")).expanduser()
    marker, card = load_model(path, "pol", _CHECKPOINT_CLASSES, target_device)
    if model not in ("network", card["model"]):
        raise UserError(f"{path} holds a {card['model']} model. Remove model={model}.")
    return marker, card


def padded(histories: list[History]) -> tuple[Tensor, Tensor]:
    """Return a marker's inputs: `(B, T, 7)` NaN-padded states and `(B,)` Unix start times."""
    states = np.full((len(histories), max(len(h.states) for h in histories), 7), np.nan)
    for row, history in zip(states, histories, strict=True):
        row[: len(history.states)] = history.states
    return torch.from_numpy(states), get_start_times_s(histories)


def batch_by_length(histories: list[History], device: torch.device) -> Iterator[list[int]]:
    """Yield the indices of `histories` in batches of similar length, longest first."""
    max_batch_steps = _CUDA_BATCH_STEPS if device.type == "cuda" else _CPU_BATCH_STEPS
    order = sorted(
        range(len(histories)), key=lambda object_index: -len(histories[object_index].states)
    )
    while order:
        batch_size = max(1, max_batch_steps // len(histories[order[0]].states))
        yield order[:batch_size]
        order = order[batch_size:]


@torch.no_grad()
def run_marker(marker: nn.Module, histories: list[History], device: torch.device) -> Pattern:
    """Run `marker` on all `histories`. The object column holds indices into `histories`."""
    patterns, groups = [], list(batch_by_length(histories, device))
    for indices in track_progress(groups, "Marking", len(groups)):
        inputs = (part.to(device) for part in padded([histories[n] for n in indices]))
        nodes, confidence, burns, delta_v = (part.cpu() for part in marker(*inputs))
        for rows in (nodes, burns):
            rows[:, 0] = torch.tensor(indices)[rows[:, 0]]
        patterns.append((nodes, confidence, burns, delta_v))
    nodes, confidence, burns, delta_v = (torch.cat(part) for part in zip(*patterns, strict=True))
    by_object = nodes[:, 0].argsort(stable=True)
    by_time = ((burns[:, 0] << 32) + burns[:, 2]).argsort(stable=True)
    return Pattern(nodes[by_object], confidence[by_object], burns[by_time], delta_v[by_time])


def _decode_names(codes: Tensor, names: tuple[str, ...] | list[str]) -> pl.Series:
    return pl.Series(names, dtype=pl.String).gather(codes.numpy())


def format_timestamps(time_s: Tensor) -> pl.Series:
    seconds = pl.Series(time_s.round().long().numpy())
    return pl.from_epoch(seconds, "s").dt.strftime("%Y-%m-%dT%H:%M:%SZ")


def build_node_table(nodes: Tensor, object_ids: list[str], start_s: Tensor) -> pl.DataFrame:
    """Convert `(N, 5)` nodes to SPLID's label columns and a `Timestamp` column."""
    object_index, step, direction, kind, mode = nodes.unbind(1)
    return pl.select(
        ObjectID=_decode_names(object_index, object_ids),
        TimeIndex=pl.Series(step.numpy()),
        Direction=_decode_names(direction, DIRECTIONS),
        Node=_decode_names(kind, KINDS),
        Type=_decode_names(mode, MODES),
        Timestamp=format_timestamps(start_s[object_index] + STEP_S * step),
    )


@dataclass
class Marked:
    """The result of `predict`: the histories, their nodes and burns, and the model card."""

    collection: HistoryCollection
    pattern: Pattern
    card: Card

    @property
    def _identities(self) -> tuple[list[str], Tensor]:
        histories = self.collection.histories
        return [history.object_id for history in histories], get_start_times_s(histories)

    @property
    def skipped(self) -> dict[str, str]:
        """The reason why each skipped object was not marked, by object ID."""
        return self.collection.skipped

    @cached_property
    def nodes(self) -> pl.DataFrame:
        """The rows of `nodes.csv`."""
        confidence = pl.Series(self.pattern.confidence.double().numpy()).round(3)
        return build_node_table(self.pattern.nodes, *self._identities).with_columns(
            Confidence=confidence
        )

    @cached_property
    def manoeuvres(self) -> pl.DataFrame:
        """The rows of `manoeuvres.csv`."""
        object_ids, start_s = self._identities
        object_index, direction, first, last = self.pattern.burns.unbind(1)
        return pl.select(
            ObjectID=_decode_names(object_index, object_ids),
            Start=format_timestamps(start_s[object_index] + STEP_S * first),
            End=format_timestamps(start_s[object_index] + STEP_S * last),
            Direction=_decode_names(direction, DIRECTIONS),
            DeltaV_m_s=pl.Series(self.pattern.delta_v_m_s.double().numpy()).round(4),
        )


def run_prediction(paths: Paths, settings: Settings) -> Marked:
    marker, card = load_marker(settings["model"], settings["checkpoint"], settings["device"])
    collection = read_histories(paths)
    return Marked(
        collection,
        run_marker(marker, collection.histories, choose_device(settings["device"])),
        card,
    )


def predict(paths: Paths, **options: Any) -> Marked:
    """Detect the nodes and manoeuvres of every object in `paths`.

    Args:
        paths: TLE, OMM or SPLID files, or directories of them.
        options: the keys of `skyvigil pol predict`: `model`, `checkpoint` and `device`.
    """
    return run_prediction(paths, resolve_settings("pol/predict", options))
