"""Training of a `Diagnoser` on labelled or unlabelled telemetry."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skyvigil.engine.settings import Settings
from skyvigil.engine.trainers import broadcast_from_rank_zero
from skyvigil.heads import PLSDAClassifier
from skyvigil.health.data.reading import Schema, Telemetry
from skyvigil.health.model import monitor as monitoring
from skyvigil.health.model.assessment import Blend, Dense
from skyvigil.health.model.diagnoser import Diagnoser, compute_novelty_logits, decide_verdicts
from skyvigil.health.model.features import Features, fit_scaler
from skyvigil.health.training import verdicts
from skyvigil.health.training.designs import DesignBuilder
from skyvigil.health.training.folds import subsample_classes
from skyvigil.health.training.lightning_modules import build_pls_score_layer
from skyvigil.health.training.preparation import SortedRows, detect_state, sort_rows, split_rows
from skyvigil.health.training.selection import (
    Design,
    Validator,
    build_initial_candidate,
    fit_blend_weights,
    fit_member,
    select_candidates,
)
from skyvigil.io.errors import UserError
from skyvigil.io.progress import show_indeterminate_progress, track_progress

_MIN_HEALTHY_ROWS = 10
# An indistinct class is merged into healthy if it is predicted for over this fraction of healthy
# rows, and less than this fraction of its own rows exceeds a state detection limit.
_MAX_MISLABELLED_HEALTHY_FRACTION = 0.02
_MIN_NOVEL_FRACTION = 0.2


@dataclass
class Validation:
    """Out-of-fold predictions on a subset of the input rows, and model selection metadata."""

    rows: Tensor
    weights: Tensor  # the number of input rows that each row represents
    label: Tensor
    p_fault: Tensor
    verdict: Tensor
    scores: Tensor
    metadata: dict[str, Any]


def _merge_into_healthy(y: Tensor, merged_codes: list[int]) -> tuple[Tensor, Tensor]:
    """Return `y` with the `merged_codes` mapped to healthy, and each new class's original code."""
    original_codes = y.new_tensor(
        [code for code in range(int(y.max()) + 1) if code not in merged_codes]
    )
    code_map = y.new_zeros(int(y.max()) + 1).index_copy(
        0, original_codes, torch.arange(len(original_codes), device=y.device)
    )
    return code_map[y].where(y >= 0, -1), original_codes


def _find_classes_to_merge(designs: DesignBuilder, settings: Settings) -> list[int]:
    """Return the fault classes to merge into healthy.

    These are the classes that are predicted for many healthy rows, and that neither a forest nor
    the state detection limits separate from healthy.
    """
    y, folds = designs.y, designs.folds
    validator = Validator(designs, y, designs.weights, folds, settings)
    probe = build_initial_candidate("forest", settings | {"trees": 60, "features": None})
    rows, sample_weights = subsample_classes(y, 6000, 0)
    [scores], held_out_rows = validator.score_candidates([probe], list(range(folds.count)), rows)
    indistinct_codes = verdicts.find_indistinct_classes(
        scores, y[held_out_rows], settings["min_separation"]
    )
    priors = scores.new_zeros(scores.shape[1]).index_copy(
        0, y[rows], sample_weights * designs.weights[rows]
    )
    predicted = (scores[y[held_out_rows] == 0] + priors.log()).argmax(1)
    is_novel = (designs.state.statistics[designs.row_indices] > 1).any(1).float()
    merged_codes = [
        code
        for code in indistinct_codes
        if (predicted == code).float().mean() > _MAX_MISLABELLED_HEALTHY_FRACTION
        and is_novel[y == code].mean() < _MIN_NOVEL_FRACTION
    ]
    return merged_codes if len(merged_codes) < int(y.max()) else []


def _fit_projection(
    design: Design, y: Tensor, source: Tensor, channel_count: int
) -> tuple[nn.Module, Tensor]:
    """Return the projection to two PLS scores, and each channel's maximum VIP over its features."""
    rows = subsample_classes(y, 20_000, 0)[0]
    scaler = fit_scaler(design.x[rows], design.subsets["all"], "standard")
    model = PLSDAClassifier(min(10, int(y.max()) + 2), scale=False, tol=1e-4, max_iter=30)
    scores = build_pls_score_layer(model.fit(scaler(design.x[rows]), y[rows]))
    padding = (0, 2 - scores.bias.numel())
    scores.weight = nn.functional.pad(scores.weight, padding)
    scores.bias = nn.functional.pad(scores.bias, padding)
    source = source.repeat(len(model.vip_) // len(source))
    vip = model.vip_.new_zeros(channel_count + 1).scatter_reduce(0, source, model.vip_, "amax")[
        :channel_count
    ]
    return nn.Sequential(scaler, scores), vip


def _train_unlabelled_diagnoser(
    rows: SortedRows, y: Tensor, settings: Settings
) -> tuple[Diagnoser, Validation]:
    """Train state detection only, assuming that all rows except outliers are healthy."""
    folds, is_healthy = split_rows(rows, y, settings), y == 0
    for _ in range(1 if settings["target"] is not None else 2):
        state = detect_state(rows, is_healthy, folds, settings)
        logs = state.statistics.clamp_min(1e-6).log()
        low, median, high = logs[:: 1 + len(logs) // 100_000].quantile(
            logs.new_tensor([0.1, 0.5, 0.9]), 0
        )
        is_healthy = is_healthy & (logs <= median + 2 * (high - low) + 1).all(1)
    column_count, device = rows.columns.shape[1], y.device
    # The first two principal components replace the PLS scores.
    projection_matrix = (state.baseline.components / state.baseline.variances.sqrt()).flip(1)
    projection_matrix = nn.functional.pad(
        projection_matrix, (0, 2 - projection_matrix.shape[1], 0, state.summary.shape[1])
    )
    diagnoser = Diagnoser(
        channels=rows.channels,
        baseline=state.baseline,
        monitor=state.monitor,
        features=Features(chosen=torch.arange(column_count, device=device), widths=[]),
        blend=Blend(
            members=nn.ModuleList(),
            weights=projection_matrix[:0, 0],
            offset=projection_matrix.new_zeros(2),
        ),
        projection=Dense(
            weight=projection_matrix, bias=projection_matrix.new_zeros(2), activated=False
        ),
        thresholds=projection_matrix.new_tensor([0.4, 0.5]),
        classes=torch.arange(2, device=device),
        reach=monitoring.LOOKBACK_ROWS * state.monitor.timed,
    )
    probabilities = compute_novelty_logits(state.statistics).softmax(1)
    return diagnoser, Validation(
        rows.order,
        torch.ones_like(probabilities[:, 1]),
        probabilities.argmax(1),
        probabilities[:, 1],
        decide_verdicts(probabilities[:, 1], rows.is_incomplete, diagnoser.thresholds),
        diagnoser.projection(diagnoser.features(state.signals, state.summary, rows.age)),
        {"folds": folds.count, "split": folds.method, "trials": [], "notes": [], "importance": []}
        | {"read_as_healthy": [], "indistinct": []},
    )


@torch.no_grad()
def train_diagnoser(
    telemetry: Telemetry, schema: Schema, codes: Tensor, settings: Settings, device: torch.device
) -> tuple[Diagnoser, Validation]:
    """Train a diagnoser. `codes` holds each row's class: 0 for healthy, and -1 for unlabelled."""
    if (codes == 0).sum() < _MIN_HEALTHY_ROWS:
        raise UserError(
            f"Training needs {_MIN_HEALTHY_ROWS} healthy rows, and has {int((codes == 0).sum())}."
        )
    with show_indeterminate_progress("Learning healthy operation"):
        rows = sort_rows(telemetry, schema, device, split_at_gaps=True)
        original_y = codes.to(device)[rows.order]
        if original_y.max() == 0:
            return _train_unlabelled_diagnoser(rows, original_y, settings)
        folds = split_rows(rows, original_y, settings)
        state = detect_state(rows, original_y == 0, folds, settings)
        designs = DesignBuilder(state, rows, original_y, folds, settings)
        merged_codes = broadcast_from_rank_zero(
            _find_classes_to_merge(designs, settings) if original_y.max() > 1 else [], settings
        )
        y, classes = _merge_into_healthy(original_y, merged_codes)
        if merged_codes:
            del designs, state
            state = detect_state(rows, y == 0, folds, settings)
            designs = DesignBuilder(state, rows, y, folds, settings)

    row_indices = designs.row_indices
    validator = Validator(designs, designs.y, designs.weights, designs.folds, settings)
    chosen, trials = broadcast_from_rank_zero(select_candidates(validator), settings)
    all_rows = torch.arange(len(row_indices), device=device)
    for fold in track_progress(range(folds.count), "Cross-validating", folds.count):
        if (validator.folds.fold == fold).any():
            validator.score_candidates(chosen, [fold], all_rows)
    scores, held_out_rows = validator.score_candidates(chosen, list(range(folds.count)), all_rows)
    y_held_out, weights = validator.y[held_out_rows], designs.weights[held_out_rows]
    blend_weights, offset, _ = fit_blend_weights(scores, y_held_out, weights)
    logits = torch.tensordot(blend_weights, scores, 1) + offset
    is_first = held_out_rows < len(designs.first_pass)
    logits, held_out_rows, y_held_out, weights = (
        tensor[is_first] for tensor in (logits, held_out_rows, y_held_out, weights)
    )
    healthy_offset = verdicts.compute_healthy_offset(logits, y_held_out, weights)
    offset[0], logits[:, 0] = offset[0] + healthy_offset, logits[:, 0] + healthy_offset
    p_fault = logits.softmax(1)[:, 1:].sum(1).clamp_max(1)
    rates = settings["max_miss_rate"], settings["max_false_alarm_rate"]
    # Gaps are handled separately, so faults inside a gap must not lower the global threshold.
    is_fault_in_gap = rows.has_gap[row_indices[held_out_rows]] & (y_held_out > 0)
    thresholds = verdicts.fit_thresholds(
        p_fault.masked_fill(is_fault_in_gap, 1), y_held_out > 0, weights, *rates
    )

    design, features = designs(-1), designs.select_features(-1)
    fitted = [
        fit_member(candidate, design, all_rows, validator.y, validator.folds.fold, settings, True)
        for candidate in chosen
    ]
    source = rows.channels.source.repeat(2)[features.chosen]
    source = nn.functional.pad(source, (0, state.summary.shape[1]), value=len(schema.channels))
    projection, vip = _fit_projection(design, validator.y, source, len(schema.channels))
    diagnoser = Diagnoser(
        channels=rows.channels,
        baseline=state.baseline,
        monitor=state.monitor,
        features=features,
        blend=Blend(
            members=nn.ModuleList(member for member, _ in fitted),
            weights=blend_weights,
            offset=offset,
        ),
        projection=projection,
        thresholds=thresholds,
        classes=classes,
        reach=(monitoring.LOOKBACK_ROWS + max(designs.widths, default=0)) * state.monitor.timed,
    )
    is_uncertain = ((state.statistics > 1).any(1) | rows.is_incomplete)[row_indices[held_out_rows]]
    notes = [note for _, member_notes in fitted for note in member_notes]
    if (training_row_count := len(designs.first_pass)) < (y >= 0).sum():
        notes.append(
            f"The heads learned from {training_row_count:,} rows (max_rows=); "
            "common classes were thinned."
        )
    if state.monitor.timed and (
        excluded_widths := sorted(set(settings["windows"]) - set(designs.widths))
    ):
        notes.append(
            f"Windows of {excluded_widths[0]} rows or more were left out: "
            "no healthy row has so long a past."
        )
    indistinct_codes = verdicts.find_indistinct_classes(
        logits, y_held_out, settings["min_separation"]
    )
    return diagnoser, Validation(
        rows.order[row_indices[held_out_rows]],
        weights,
        classes[logits.argmax(1)],
        p_fault,
        decide_verdicts(p_fault, is_uncertain, thresholds),
        projection(design.x)[held_out_rows],
        {"folds": folds.count, "split": folds.method, "trials": trials, "notes": notes}
        | {
            "importance": vip.tolist(),
            "read_as_healthy": merged_codes,
            "indistinct": classes[indistinct_codes].tolist(),
        },
    )
