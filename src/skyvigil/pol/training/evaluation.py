"""`pol evaluate`: scores of a model and both baselines against ground truth."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Number, Settings, validate_options
from skyvigil.io.errors import UserError, format_name_list
from skyvigil.io.output import Outcome, write_json
from skyvigil.pol.data import labels
from skyvigil.pol.data.reading import History, describe_skipped_objects, read_histories
from skyvigil.pol.metrics import SplidScores, WindowScores, compute_scores, match_windows
from skyvigil.pol.nodes import DIRECTIONS, KINDS, NK, NS, SS
from skyvigil.pol.predictor import load_marker, run_marker
from skyvigil.pol.simulation.histories import write_simulated
from skyvigil.reports.pages import write_page

Scores = dict[str, dict[str, Any]]
_MAX_LISTED_ERRORS = 500


def resolve_labels_path(paths: list[Path], settings: Settings) -> Path:
    """Return the `labels=` path, or else the `truth.csv` in the one input directory."""
    if settings["labels"]:
        return Path(settings["labels"]).expanduser()
    if len(paths) == 1 and (paths[0] / "truth.csv").is_file():
        return paths[0] / "truth.csv"
    raise UserError("No ground truth was given. Set labels=FILE.")


def format_scores(scores: Scores) -> list[str]:
    return [
        f"  {name}: F2 {s['f2']:.3f}, precision {s['precision']:.3f}, recall {s['recall']:.3f}, "
        f"RMSE {s['rmse']:.1f} steps; {s['tp']:,} right, {s['fp']:,} false, {s['fn']:,} missed."
        + (f" {s['starts_right']} of {s['starts']} starts right." if "starts" in s else "")
        for name, s in scores.items()
    ]


def _score_start_modes(nodes: Tensor, object_flags: Tensor) -> dict[str, int]:
    object_index, _, direction, _, mode = nodes[nodes[:, 3] == SS].unbind(1)
    is_keeping = object_flags[object_index, direction]
    return {
        "starts": int((is_keeping >= 0).sum()),
        "starts_right": int((is_keeping == (mode != NK)).sum()),
    }


def _list_errors(
    nodes: Tensor, truth: labels.Truth, histories: list[History], tolerance: int
) -> list[list[Any]]:
    """Return the report's table rows of false positives and false negatives."""
    true_rows = truth.rows
    if truth.is_windowed:
        nodes = nodes[nodes[:, 3] != SS]
        windows, is_required = true_rows, true_rows[:, 6] > 0
    else:
        nodes, true_rows = (
            nodes[torch.isin(nodes[:, 0], true_rows[:, 0])],
            true_rows[true_rows[:, 3] < len(KINDS)],
        )
        bounds = true_rows[:, 1:2] + true_rows.new_tensor([-tolerance, tolerance])
        is_required = torch.ones(len(true_rows), dtype=torch.bool)
        windows = torch.cat([true_rows[:, :4], bounds, is_required[:, None]], 1)
    matched_rows = torch.tensor(match_windows(nodes, windows), dtype=torch.long)
    false_nodes = nodes[~torch.isin(torch.arange(len(nodes)), matched_rows)]
    errors = [(row[:4], "false") for row in false_nodes.tolist()]
    errors += [(row[:4], "missed") for row in true_rows[is_required & (matched_rows < 0)].tolist()]
    return [
        [histories[object_index].object_id, step, DIRECTIONS[direction], KINDS[kind], error_type]
        for (object_index, step, direction, kind), error_type in sorted(errors)[:_MAX_LISTED_ERRORS]
    ]


def _score_models(paths: list[Path], settings: Settings) -> tuple[Scores, dict[str, Any]]:
    path = resolve_labels_path(paths, settings)
    marker, card = load_marker(settings["model"], settings["checkpoint"], settings["device"])
    markers = {"checkpoint" if settings["checkpoint"] else card["model"]: marker}
    for name in ("snict", "forest"):
        markers.setdefault(name, load_marker(name, device=settings["device"])[0])
    collection = read_histories(paths, path)
    truth = labels.read_truth(path, collection.histories)
    object_flags = torch.full((len(collection.histories), 3), -1)
    if settings["objects"]:
        object_flags = labels.read_object_flags(
            Path(settings["objects"]).expanduser(), collection.histories
        )

    def select_scorable(rows: Tensor) -> Tensor:
        return rows[(rows[:, 2] != NS) | (object_flags[rows[:, 0], 2] != 0)]

    truth.rows = select_scorable(truth.rows)
    scores: Scores = {}
    page: dict[str, Any] = {}
    for name, marker in markers.items():
        nodes = run_marker(marker, collection.histories, choose_device(settings["device"])).nodes
        metric = WindowScores() if truth.is_windowed else SplidScores(settings["tolerance"])
        metric.update(select_scorable(nodes), truth.rows)
        scores[name] = compute_scores(metric) | (
            _score_start_modes(nodes, object_flags) if settings["objects"] else {}
        )
        if not page:
            page["errors"] = _list_errors(
                select_scorable(nodes), truth, collection.histories, settings["tolerance"]
            )
    rule = "windows" if truth.is_windowed else f"labels, within {settings['tolerance']} steps"
    scored_count = (
        len(collection.histories) if truth.is_windowed else len(truth.rows[:, 0].unique())
    )
    missing_note = (
        f"{len(truth.missing_objects):,} objects have truth but no history, and are not scored: "
    )
    return scores, page | {
        "lines": [f"{scored_count:,} objects against their {rule}:"],
        "notes": [*describe_skipped_objects(collection), *collection.notes]
        + [missing_note + format_name_list(truth.missing_objects, 8) + "."]
        * bool(truth.missing_objects),
    }


def _score_file(settings: Settings) -> tuple[Scores, dict[str, Any]]:
    truth, predicted = resolve_labels_path([], settings), Path(settings["predictions"]).expanduser()
    names = labels.read_object_ids(truth)
    metric = SplidScores(settings["tolerance"])
    metric.update(*(labels.read_nodes(path, names).rows for path in (predicted, truth)))
    lines = [f"{predicted.name} against the labels of {len(names):,} objects:"]
    return {"predictions": compute_scores(metric)}, {"lines": lines, "notes": [], "errors": []}


def evaluate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    validate_options(settings, {"tolerance": Number(0, 1e6, whole=True)})
    if settings["predictions"]:
        if paths:
            raise UserError("predictions= runs no model and takes no PATH. Remove the PATH.")
        scores, page = _score_file(settings)
    elif paths:
        scores, page = _score_models(paths, settings)
    elif settings["labels"]:
        raise UserError("labels= requires the PATH of the histories, or predictions=FILE.")
    else:
        with tempfile.TemporaryDirectory(dir=output_directory) as name:
            write_simulated(settings, Path(name))
            scores, page = _score_models([Path(name)], settings)
        page["notes"].append("These satellites are simulated. This is not SPLID's test set.")
    model_scores = next(iter(scores.values()))
    write_json(output_directory / "metrics.json", model_scores | {"models": scores})
    page |= {"title": "Scores of the pattern of life", "scores": scores, "charts": []}
    write_page(output_directory / "report.html", "skyvigil.pol.reporting", "scores.html", **page)
    return Outcome([*page["notes"], *page["lines"], *format_scores(scores)], model_scores["f2"])
