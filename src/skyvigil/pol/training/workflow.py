"""`pol train`: the network or the forest, from the simulator or from labelled histories."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skyvigil.engine.checkpoint import reject_export, save_checkpoint
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.engine.trainers import describe_single_process_step
from skyvigil.engine.training import fit_module
from skyvigil.heads.calibration import fit_sigmoids
from skyvigil.heads.trees import convert_forest
from skyvigil.io.errors import UserError
from skyvigil.io.output import Outcome, write_json
from skyvigil.io.progress import show_indeterminate_progress
from skyvigil.pol.data.labels import OTHER, read_truth
from skyvigil.pol.data.reading import describe_skipped_objects, read_histories
from skyvigil.pol.metrics import SplidScores, compute_correct_mask, compute_scores
from skyvigil.pol.model.baselines import Forest, compute_lag_features
from skyvigil.pol.model.marker import Learned, Marker
from skyvigil.pol.model.network import Network
from skyvigil.pol.nodes import SS
from skyvigil.pol.predictor import load_marker
from skyvigil.pol.training.evaluation import format_scores, resolve_labels_path
from skyvigil.pol.training.examples import (
    Batch,
    Observed,
    build_batch,
    expand_nodes_to_steps,
    iterate_labelled_histories,
    simulate_observations,
    simulated_lot,
)
from skyvigil.pol.training.lightning_modules import NetworkModule, ShardSampler
from skyvigil.reports.charts import COLOURS, GREY, Axis, Chart
from skyvigil.reports.pages import write_page

_RULES: dict[str, Number | Choice] = {
    "model": Choice(("network", "forest")),
    "steps": Number(1, 1e9, whole=True),
    "batch_size": Number(1, 65_536, whole=True),
    "learning_rate": Number(1e-9, 1),
    "reuse": Number(1, 1000, whole=True),
    "width": Number(6, 1024, whole=True),
    "fine_tune": Choice(),
    "clean_share": Number(0, 1),
    "changes": Number(0, 1),
    "satellites": Number(8, 1e5, whole=True),
    "validation_share": Number(0.01, 0.9),
    "trees": Number(1, 10_000, whole=True),
}
_SIX_MONTH_STEPS = 2172
# Above this row count, the forest's training rows are subsampled.
_MAX_FOREST_ROWS = 200_000
# Calibration requires this many correct nodes, and as many incorrect ones.
_MIN_CALIBRATION_COUNT = 20
# The reliability chart omits bins with fewer nodes.
_MIN_CHARTED_BIN_COUNT = 5


def _load_labelled_examples(
    paths: list[Path], settings: Settings, device: torch.device
) -> tuple[list[Observed], list[Observed], list[str]]:
    """Return training and validation batches, split by object, and notes for the summary."""
    path = resolve_labels_path(paths, settings)
    collection = read_histories(paths, path)
    truth = read_truth(path, collection.histories)
    if truth.is_windowed:
        raise UserError(f"{path} has windows but no modes. Training needs SPLID's label columns.")
    nodes = truth.rows[(truth.rows[:, 3:] != OTHER).all(1)]
    lengths = torch.tensor([len(history.states) for history in collection.histories])
    nodes = nodes[(nodes[:, 1] >= 0) & (nodes[:, 1] < lengths[nodes[:, 0]])]
    object_indices = nodes[:, 0].unique()
    start_counts = (
        nodes[nodes[:, 1] == 0][:, [0, 2]].unique(dim=0)[:, 0].bincount(minlength=len(lengths))
    )
    for index in object_indices[start_counts[object_indices] < 2]:
        name = collection.histories[index].object_id
        raise UserError(f"{path}: object {name} needs an SS row at index 0 in each direction.")
    if len(object_indices) < 2:
        raise UserError(
            f"{path} labels {len(object_indices)} of the objects; at least 2 are required, "
            "to train and to validate."
        )
    generator = torch.Generator().manual_seed(settings["seed"])
    object_indices = object_indices[torch.randperm(len(object_indices), generator=generator)]
    validation_count = min(
        len(object_indices) - 1, max(1, round(settings["validation_share"] * len(object_indices)))
    )
    teacher = load_marker(device=device.type)[0].get_submodule("method.network")
    training, validation = (
        list(
            iterate_labelled_histories(collection.histories, part.tolist(), nodes, teacher, device)
        )
        for part in (object_indices[validation_count:], object_indices[:validation_count])
    )
    unlabelled_count = len(collection.histories) - len(object_indices)
    notes = [f"{unlabelled_count:,} objects have no labels and are left out."] * bool(
        unlabelled_count
    )
    return training, validation, [*describe_skipped_objects(collection), *collection.notes, *notes]


def _simulate_examples(settings: Settings, stream_id: int, device: torch.device) -> list[Observed]:
    seed = int(np.random.default_rng([stream_id, 0, settings["seed"]]).integers(2**31, 2**32))
    simulator_options = settings["clean_share"], settings["changes"]
    return list(
        simulate_observations(
            settings["satellites"], _SIX_MONTH_STEPS, seed, device, *simulator_options
        )
    )


def _get_shard(shards: list[Batch], index: int) -> Batch:
    return shards[index % len(shards)]


def _train_network(
    labelled_examples: list[Observed], settings: Settings, device: torch.device
) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(settings["seed"])
    network, learning_rate = Network(settings["width"]), settings["learning_rate"]
    if settings["checkpoint"] or (labelled_examples and settings["fine_tune"]):
        reject_export(settings["checkpoint"])
        initial_method = load_marker(checkpoint=settings["checkpoint"])[0].method
        if not isinstance(initial_method, Learned):
            raise UserError(f"{settings['checkpoint']} contains no network to fine-tune.")
        network, learning_rate = initial_method.network.train(), learning_rate / 10
    if labelled_examples:
        shards = [build_batch(observed) for observed in labelled_examples]
        sampler = ShardSampler(
            partial(_get_shard, shards),
            [len(shard.valid_mask) for shard in shards],
            settings["batch_size"],
            1,
        )
    else:
        shard_size = min(32, settings["steps"] // 4 + 1) * settings["batch_size"]
        simulator_options = {key: settings[key] for key in ("seed", "clean_share", "changes")}
        # A CUDA device without an index resolves to each process's current GPU.
        simulate_shard = partial(
            simulated_lot, count=shard_size, device=device, **simulator_options
        )
        sampler = ShardSampler(
            simulate_shard, [shard_size], settings["batch_size"], settings["reuse"]
        )
    module = NetworkModule(network, sampler, settings["steps"], learning_rate)
    fit_module(module, settings, device, "network", gradient_clip_val=20)
    return Learned(network), module.losses.cpu()


def _train_forest(examples: list[Observed], settings: Settings) -> nn.Module:
    from sklearn.ensemble import RandomForestClassifier

    stride = 1 + sum(int(observed.known.sum()) for observed in examples) // _MAX_FOREST_ROWS
    rows, labels = [], []
    for observed in examples:
        kind, mode = expand_nodes_to_steps(observed.nodes, *observed.known.shape)
        rows.append(compute_lag_features(observed.elements)[observed.known][::stride].cpu())
        labels.append((4 * kind + mode).mT[observed.known][::stride].cpu())
    options = {"max_leaf_nodes": 200, "min_samples_leaf": 20, "random_state": settings["seed"]}
    classes, forests = torch.zeros(2, 16, dtype=torch.long), []
    for direction, label in enumerate(torch.cat(labels).t()):
        forest = RandomForestClassifier(
            settings["trees"], n_jobs=torch.get_num_threads(), **options
        )
        with show_indeterminate_progress("Growing trees"):
            forest.fit(torch.cat(rows).numpy(), label.numpy())
        classes[direction, : len(forest.classes_)] = torch.from_numpy(forest.classes_)
        forests.append(convert_forest(forest))
    return Forest(east_west=forests[0], north_south=forests[1], classes=classes)


@torch.no_grad()
def _validate_and_calibrate(
    method: nn.Module, examples: list[Observed]
) -> tuple[dict[str, Any], Chart]:
    """Score all objects. Calibrate a network on the odd-indexed ones, and chart the others."""
    scores, parts = SplidScores(), []
    for observed in examples:
        nodes, confidence = (part.cpu() for part in method(*observed[:3])[:2])
        scores.update(nodes, observed.nodes.cpu())
        parts.append((nodes, confidence, compute_correct_mask(nodes, observed.nodes)))
    nodes, confidence, is_right = (torch.cat(part) for part in zip(*parts, strict=True))
    is_test = nodes[:, 0] % 2 == 0
    for row, is_kind in enumerate([nodes[:, 3] == SS, nodes[:, 3] != SS]):
        is_calibration = is_kind & ~is_test
        has_enough_nodes = (
            is_right[is_calibration].long().bincount(minlength=2).min() >= _MIN_CALIBRATION_COUNT
        )
        if isinstance(method, Learned) and has_enough_nodes:
            logits = confidence.double().logit()
            sigmoid = fit_sigmoids(
                logits[is_calibration][None], 2 * is_right[is_calibration].double()[None] - 1
            )[0]
            method.calibration[row] = sigmoid
            confidence[is_kind] = (sigmoid[0] * logits + sigmoid[1]).sigmoid()[is_kind].float()
    bin_index = (confidence[is_test] * 10).long().clamp_max(9)
    bin_counts = bin_index.bincount()
    mean_confidence, accuracy = (
        bin_index.bincount(x[is_test].double()) / bin_counts for x in (confidence, is_right)
    )
    chart = Chart(Axis("Confidence", 0, 1), Axis("Share that is right", 0, 1))
    chart.line([0, 1], [0, 1], colour=GREY, kind="dashed")
    is_charted = bin_counts >= _MIN_CHARTED_BIN_COUNT
    chart.dots(mean_confidence[is_charted].numpy(), accuracy[is_charted].numpy(), colour=COLOURS[0])
    error = float(((mean_confidence - accuracy).abs() * bin_counts).nansum() / bin_counts.sum())
    return compute_scores(scores) | {"calibration_error": round(error, 4)}, chart


def train(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    validate_options(settings, _RULES)
    device, start_time = choose_device(settings["device"]), time.perf_counter()
    if settings["model"] == "forest" and settings["checkpoint"]:
        raise UserError("model=forest cannot fine-tune. Remove checkpoint=, or use model=network.")
    if settings["labels"] and not paths:
        raise UserError("labels= requires the PATH of the labelled histories.")
    labelled_examples, validation, notes = (
        _load_labelled_examples(paths, settings, device) if paths else ([], [], [])
    )
    charts = []
    if settings["model"] == "forest":
        notes += describe_single_process_step(settings, "A forest is grown")
        method = _train_forest(
            labelled_examples or _simulate_examples(settings, 1, device), settings
        )
    else:
        method, losses = _train_network(labelled_examples, settings, device)
        means = [float(part.mean()) for part in losses.chunk(60)]
        curve = Chart(Axis("Step", 0, len(losses)), Axis("Loss", 0, 1.05 * max(means)))
        charts.append(("Training loss", curve.line(np.linspace(0, len(losses), len(means)), means)))
    validation = validation or _simulate_examples(settings, 2, device)
    scores, reliability = _validate_and_calibrate(method.to(device).eval(), validation)
    source = "labelled histories" if paths else "simulated satellites"
    validation_count = sum(len(observed.known) for observed in validation)
    card = {"model": settings["model"], "source": source, "validation": scores}
    save_checkpoint(output_directory / "model.ckpt", Marker(method), "pol", card)
    write_json(
        output_directory / "metrics.json", {"source": source, "objects": validation_count, **scores}
    )
    summary = [
        f"Trained the {settings['model']} on {source} "
        f"in {time.perf_counter() - start_time:,.0f} s.",
        f"SPLID's scores on {validation_count:,} objects that were held out:",
    ]
    table = {settings["model"]: scores}
    write_page(
        output_directory / "report.html",
        "skyvigil.pol.reporting",
        "scores.html",
        title=f"A {settings['model']} trained on {source}",
        lines=summary,
        notes=notes,
        scores=table,
        charts=[*charts, ("Calibration, by tenths with five nodes or more", reliability)],
        errors=[],
    )
    return Outcome([*notes, *summary, *format_scores(table)], scores["f2"])
