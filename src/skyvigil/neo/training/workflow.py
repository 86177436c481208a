"""`neo train`: train a vetter on the candidates that the detector proposes."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skyvigil.engine.checkpoint import save_checkpoint
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.engine.trainers import describe_single_process_step
from skyvigil.engine.training import fit_module
from skyvigil.heads import SVMClassifier, cross_validate_svm
from skyvigil.heads.calibration import fit_sigmoids
from skyvigil.io.errors import UserError
from skyvigil.io.output import Outcome, write_json
from skyvigil.io.progress import track_progress
from skyvigil.neo.data.reading import read_sequence
from skyvigil.neo.detectors import load_vetter
from skyvigil.neo.metrics import score_vetting
from skyvigil.neo.model.vetting import NetworkVetter, WindowVetter
from skyvigil.neo.reporting.charts import build_vetting_sections, write_study
from skyvigil.neo.simulation.scenarios import check_simulator
from skyvigil.neo.training.examples import (
    Examples,
    collect_batches,
    concatenate_batches,
    predict_log_odds,
    register_user_frames,
)
from skyvigil.neo.training.lightning_modules import VetterModule

_RULES: dict[str, Number | Choice] = {
    "sequences": Number(10, 1e9, whole=True),
    "batch_size": Number(2, 1e6, whole=True),
    "replay": Number(100, 1e8, whole=True),
    "learning_rate": Number(1e-9, 1),
    "workers": Number(0, 1024, whole=True, optional=True),
    "diverse": Choice(),
}
_KERNELS = ("linear", "chi2", "rbf")
_COSTS = (0.1, 1.0, 10.0, 100.0)
_FOLD_COUNT = 10
_MAX_SVM_ROWS = 20_000
# Calibration is skipped if either class has fewer held-out candidates than this.
_MIN_CALIBRATION_COUNT = 100


def _require_both_classes(is_real: Tensor) -> None:
    real_count = int(is_real.sum())
    if min(real_count, len(is_real) - real_count) < 2:
        raise UserError(
            f"The detector proposed {real_count} real and {len(is_real) - real_count} false "
            "candidates; at least 2 of each are required. Raise sequences= or max_false=."
        )


def _train_network(
    examples: Examples, settings: Settings
) -> tuple[nn.Module, dict[str, Any], list[Any]]:
    torch.manual_seed(settings["seed"])
    device, vetter = choose_device(settings["device"]), NetworkVetter()
    is_tuning = bool(settings["checkpoint"] or examples.user_frames)
    if is_tuning:
        pretrained = load_vetter(settings["checkpoint"])[0]
        if not isinstance(pretrained, NetworkVetter):
            raise UserError(
                f"checkpoint={settings['checkpoint']} is not a network vetter, so it cannot be "
                "fine-tuned. Pass a checkpoint trained with model=network."
            )
        vetter.load_state_dict(pretrained.state_dict())
    learning_rate = settings["learning_rate"] / (10 if is_tuning else 1)
    sizes = settings["batch_size"], settings["replay"]
    module = VetterModule(vetter, examples, *sizes, learning_rate)
    start_time = time.perf_counter()
    fit_module(module, settings, device, "vetter", gradient_clip_val=1.0)
    seconds = time.perf_counter() - start_time
    # Indices from `trained_count` on are held out: half for calibration, half for scoring.
    trained_count = len(examples) * int(module.ranks)
    validation_count = max(10, min(400, len(examples) // 5))
    validation_batches = collect_batches(
        Examples(settings, trained_count, validation_count, examples.user_frames), "Validating"
    )
    calibration_batch, test_batch = (
        concatenate_batches(validation_batches[::2]),
        concatenate_batches(validation_batches[1::2]),
    )
    log_odds = predict_log_odds(vetter.to(device).eval(), calibration_batch).double()
    if (
        min(calibration_batch.is_real.sum(), (1 - calibration_batch.is_real).sum())
        >= _MIN_CALIBRATION_COUNT
    ):
        slope, offset = fit_sigmoids(
            log_odds[None], 2 * calibration_batch.is_real.double()[None] - 1
        )[0].float()
        vetter.calibration = slope * vetter.calibration + offset * offset.new_tensor([0, 1])
    log_odds = predict_log_odds(vetter, test_batch).cpu()
    simulation_s, search_s = module.seconds.tolist()
    scores = score_vetting(
        log_odds, test_batch.is_real.cpu(), test_batch.track_features[:, 2].cpu() > 0
    ) | {
        "sequences_per_second": round(trained_count / seconds, 2),
        "simulator_share_of_time": round(simulation_s / (simulation_s + search_s), 3),
    }
    return vetter, scores, build_vetting_sections(log_odds, test_batch.is_real.cpu(), scores)


def _train_svm(
    examples: Examples, settings: Settings
) -> tuple[nn.Module, dict[str, Any], list[Any]]:
    start_time = time.perf_counter()
    batches = collect_batches(examples, "Proposing")
    sequences_per_second = round(len(examples) / (time.perf_counter() - start_time), 2)
    x, y = (torch.cat([getattr(batch, key) for batch in batches]) for key in ("windows", "is_real"))
    fold = torch.cat(
        [torch.full_like(b.is_real, n % _FOLD_COUNT) for n, b in enumerate(batches)]
    ).long()
    x, y, fold = (values[:: 1 + len(y) // _MAX_SVM_ROWS] for values in (x, y.long(), fold))
    _require_both_classes(y)
    scale, results = 1 / (x.shape[1] * float(x.var())), {}
    for kernel in track_progress(_KERNELS, "Cross-validating", len(_KERNELS)):
        gammas = {"linear": [1.0], "rbf": [0.3 * scale, scale]}.get(kernel, [scale, 3 * scale])
        costs = _COSTS[:2] if kernel == "linear" else _COSTS[1:]
        grid = cross_validate_svm(SVMClassifier(kernel=kernel), x, y, costs, gammas, fold)
        grid = grid @ torch.bincount(fold)[fold.unique()].to(grid) / len(y)
        best_index = divmod(int(grid.argmax()), len(costs))
        results[kernel] = {
            "accuracy": round(float(grid.max()), 5),
            "C": costs[best_index[1]],
            "gamma": gammas[best_index[0]],
        }
    kernel = max(results, key=lambda name: results[name]["accuracy"])
    model = SVMClassifier(results[kernel]["C"], kernel, results[kernel]["gamma"], probability=True)
    scores = {"candidates": len(y), "real": int(y.sum()), "kernel": kernel, "kernels": results}
    rows = [[name, f"{100 * r['accuracy']:.2f}", f"{r['C']:g}"] for name, r in results.items()]
    section = {
        "title": "Cross-validation",
        "text": f"{len(y):,} candidates, {int(y.sum()):,} of them real, with {x.shape[1]} "
        f"features, in {_FOLD_COUNT} folds by sequence. The checkpoint holds the {kernel} kernel.",
        "table": [["Kernel", "Accuracy (%)", "C"], *rows],
    }
    vetter = WindowVetter(model.fit(x, y).module_, settings["frames"])
    return vetter, scores | {"sequences_per_second": sequences_per_second}, [section]


def train(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    validate_options(settings, _RULES)
    check_simulator(settings)
    if settings["model"] == "svm" and settings["checkpoint"]:
        raise UserError("An SVM is fitted afresh. Leave out checkpoint=, or use model=network.")
    user_frames = register_user_frames(read_sequence(paths, settings), settings) if paths else None
    examples = Examples(settings, 0, settings["sequences"], user_frames)
    if settings["model"] == "svm":
        vetter, scores, sections = _train_svm(examples, settings)
        accuracies = ", ".join(f"{k} {r['accuracy']:.2%}" for k, r in scores["kernels"].items())
        line, metric = (
            f"Accuracy in {_FOLD_COUNT} folds: {accuracies}.",
            scores["kernels"][scores["kernel"]]["accuracy"],
        )
    else:
        vetter, scores, sections = _train_network(examples, settings)
        line, metric = sections[0]["text"], scores["log_loss"]
    source = "simulated sequences" + " and movers injected into the user's frames" * bool(
        user_frames
    )
    card = {
        "model": settings["model"],
        "source": source,
        "sequences": len(examples),
        "validation": scores,
    }
    save_checkpoint(output_directory / "model.ckpt", vetter, "neo", card)
    write_json(output_directory / "metrics.json", {"source": source, **scores})
    write_study(output_directory / "report.html", f"A vetter trained on {source}", sections)
    speed = f"Trained on {len(examples):,} sequences, at {scores['sequences_per_second']} a second."
    is_svm = settings["model"] == "svm"
    notes = describe_single_process_step(settings, "An SVM is fitted") * is_svm
    return Outcome([*notes, speed, line], metric, not is_svm)
