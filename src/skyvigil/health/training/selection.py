"""Choosing heads, their scaling and their hyperparameters by cross-validation."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from hydra.utils import instantiate
from torch import Tensor, nn

from skyvigil.engine.settings import Settings
from skyvigil.engine.trainers import (
    SINGLE_PROCESS_OPTIONS,
    build_trainer,
    suppress_lightning_messages,
)
from skyvigil.engine.training import fit_module
from skyvigil.health.model.features import fit_scaler
from skyvigil.health.training.folds import Folds, subsample_classes
from skyvigil.health.training.lightning_modules import Learner, Network, TrainingSet
from skyvigil.io.progress import track_progress

_SEARCH_ROWS = 5000
_SEARCH_HELD_OUT = 1800
# With fewer faulty rows than this, the search uses every fold.
_MIN_FAULT_ROWS_TO_SKIP_FOLDS = 400
# A new option value or blend member must lower the loss to this fraction.
_MAX_IMPROVED_LOSS_RATIO = 0.99
# On a small table, every head within this factor of the lowest loss is blended.
_MAX_SIMILAR_LOSS_RATIO = 1.15
_MAX_GREEDY_BLEND_SIZE = 3


@dataclass(frozen=True)
class Candidate:
    head: str
    options: dict[str, Any]

    def __hash__(self) -> int:
        return hash(json.dumps([self.head, self.options], sort_keys=True))


@dataclass
class Design:
    """The design matrix of the training rows, with features selected for one fold."""

    x: Tensor  # (N, F)
    subsets: dict[str, Tensor]  # the columns under each choice of `features`


def fit_member(
    candidate: Candidate,
    design: Design,
    rows: Tensor,
    y: Tensor,
    folds: Tensor,
    settings: Settings,
    is_final: bool = False,
) -> tuple[nn.Module, list[str]]:
    """Fit `candidate` on `rows`; return a module from features to scores, and notes for the user.

    Only a final network uses the `trainer=` settings: a trial takes less time than starting ranks.
    """
    options = dict(candidate.options)
    columns, seed = design.subsets[options.pop("features")], settings["seed"]
    scaler = fit_scaler(design.x[rows[:: 1 + len(rows) // 20_000]], columns, options.pop("scaling"))
    x = design.x.new_empty(len(rows), len(columns))
    for block, block_rows in zip(x.split(2048), rows.split(2048), strict=True):
        block.copy_(scaler(design.x[block_rows]))
    data = TrainingSet(x, y[rows], folds[rows], seed, settings["time"] is not None)
    target = {"_target_": settings["heads"][candidate.head]["_target_"]}
    with torch.random.fork_rng([x.device] * x.is_cuda), torch.enable_grad():
        torch.manual_seed(seed)
        learner: Learner | Network = instantiate(target, _partial_=True)(data, **options)
        if isinstance(learner, Network):
            fit_module(learner, settings, x.device, candidate.head if is_final else None)
        else:
            with suppress_lightning_messages():
                build_trainer(settings, x.device, max_epochs=1, **SINGLE_PROCESS_OPTIONS).fit(
                    learner
                )
    return nn.Sequential(scaler, *learner.build_layers()).to(x.device).eval(), learner.notes


def fit_blend_weights(scores: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, float]:
    """Fit the blend of `(M, N, K)` scores; return its weights, class offsets and Brier score.

    The weights and offsets minimise the log loss. Models are compared by the Brier score, which is
    bounded, so that a few out-of-distribution rows cannot dominate the comparison.
    """
    member_count, _, class_count = scores.shape
    scores = (scores - scores.mean(2, keepdim=True)).double()
    score_rms = scores.square().mean((1, 2)).sqrt().clamp_min(1e-9)
    scores = scores / score_rms[:, None, None]
    row_weights = weights.double() / weights.sum()
    truth = nn.functional.one_hot(y, class_count).double()
    # The L2 penalty keeps logits finite for separable classes, and balances similar members.
    penalty = torch.cat([torch.full_like(score_rms, 0.1), torch.full_like(truth[0], 0.1)]) / len(y)
    parameters, is_free = torch.zeros_like(penalty), torch.ones_like(penalty)

    def compute_loss(point: Tensor) -> tuple[Tensor, Tensor]:
        log_probabilities = (
            torch.tensordot(point[:member_count], scores, 1) + point[member_count:]
        ).log_softmax(1)
        return -row_weights @ (log_probabilities * truth).sum(
            1
        ) + penalty @ point.square() / 2, log_probabilities.exp()

    loss_value, probabilities = compute_loss(parameters)
    for _ in range(40):
        error, weighted = (
            (probabilities - truth) * row_weights[:, None],
            probabilities * row_weights[:, None],
        )
        gradient = (
            torch.cat([scores.flatten(1) @ error.flatten(), error.sum(0)]) + penalty * parameters
        )
        centred = scores - (scores * probabilities).sum(2, keepdim=True)
        cross = (centred * weighted).sum(1)
        top = torch.cat([(centred * weighted).flatten(1) @ centred.flatten(1).t(), cross], 1)
        bottom = torch.cat([cross.t(), weighted.sum(0).diag() - weighted.t() @ probabilities], 1)
        is_free[:member_count] = (parameters[:member_count] > 0) | (gradient[:member_count] < 0)
        hessian = torch.cat([top, bottom]) * is_free * is_free[:, None] + penalty.diag()
        step = torch.linalg.solve(hessian, gradient * is_free)
        previous_loss = loss_value
        for halving in range(12):
            trial = parameters - step / 2**halving
            trial[:member_count].clamp_min_(0)
            if (result := compute_loss(trial))[0] < previous_loss:
                parameters, (loss_value, probabilities) = trial, result
                break
        if previous_loss - loss_value < 1e-5 * loss_value:
            break
    brier = float(row_weights @ (probabilities - truth).square().sum(1))
    return (parameters[:member_count] / score_rms).float(), parameters[member_count:].float(), brier


@dataclass
class Validator:
    """Computes and caches the out-of-fold scores of candidates."""

    design: Callable[[int], Design]  # for a fold
    y: Tensor
    weights: Tensor
    folds: Folds
    settings: Settings
    cache: dict[tuple[Candidate, int, int], Tensor] = field(default_factory=dict)

    def score_fold(self, candidate: Candidate, fold: int, rows: Tensor) -> Tensor:
        """Return the scores of the `rows` that `fold` holds out, from a fit without them."""
        key = candidate, fold, len(rows)
        if key not in self.cache:
            design, folds = self.design(fold), self.folds
            training = folds.training[fold]
            # If subsampling left a class no training rows in this fold, use its unsampled rows.
            is_class_absent = (
                torch.bincount(self.y[rows[training[rows]]], minlength=int(self.y.max()) + 1) == 0
            )
            is_training = training & (
                is_class_absent[self.y] | torch.zeros_like(training).index_fill(0, rows, 1)
            )
            member = fit_member(
                candidate, design, is_training.nonzero()[:, 0], self.y, folds.fold, self.settings
            )[0]
            held_out_rows = rows[folds.fold[rows] == fold]
            self.cache[key] = torch.cat(
                [member(design.x[block_rows]) for block_rows in held_out_rows.split(8192)]
            )
        return self.cache[key]

    def score_candidates(
        self, candidates: list[Candidate], folds: list[int], rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the `(M, n, K)` out-of-fold scores, and their `(n,)` row indices."""
        held_out_rows = {fold: rows[self.folds.fold[rows] == fold] for fold in folds}
        folds = [fold for fold in folds if len(held_out_rows[fold])]
        parts = [
            torch.stack([self.score_fold(c, fold, rows) for c in candidates]) for fold in folds
        ]
        return torch.cat(parts, 1), torch.cat([held_out_rows[fold] for fold in folds])


def build_option_grid(head: str, settings: Settings) -> dict[str, list[Any]]:
    """Return each option's values, the initial one first. A value in `settings` replaces them."""
    grid = {}
    for key, values in settings["heads"][head].items():
        if key != "_target_":
            values = values if settings.get(key) is None else settings[key]
            grid[key] = values if isinstance(values, list) else [values]
    return grid


def build_initial_candidate(head: str, settings: Settings) -> Candidate:
    return Candidate(
        head, {key: values[0] for key, values in build_option_grid(head, settings).items()}
    )


def select_candidates(validator: Validator) -> tuple[list[Candidate], list[dict[str, Any]]]:
    """Return the candidates to blend, and a record of each head's best trial.

    Options are tuned one at a time, on at most `_SEARCH_ROWS` rows. Heads are then added to the
    blend greedily, while each lowers the loss by at least 1%.
    """
    settings, y, fold_count = validator.settings, validator.y, validator.folds.count
    rows, sample_weights = subsample_classes(y, _SEARCH_ROWS, settings["seed"])
    weights = torch.zeros_like(validator.weights).index_copy(0, rows, sample_weights)
    # The square root partly restores the class frequencies, so that rare faults still count.
    weights = (weights * validator.weights).sqrt()
    has_few_faults = int((y[rows] > 0).sum()) < _MIN_FAULT_ROWS_TO_SKIP_FOLDS
    search_fold_count = (
        fold_count
        if has_few_faults
        else min(fold_count, -(-_SEARCH_HELD_OUT * fold_count // len(rows)))
    )
    folds = [
        (1 + 2 * index) % fold_count if fold_count % 2 else index for index in range(fold_count)
    ]
    folds = [fold for fold in folds if (validator.folds.fold[rows] == fold).any()][
        :search_fold_count
    ]

    def compute_loss(candidates: list[Candidate], max_folds: int = fold_count) -> float:
        scores, held_out_rows = validator.score_candidates(candidates, folds[:max_folds], rows)
        return fit_blend_weights(scores, y[held_out_rows], weights[held_out_rows])[2]

    tuned_losses: dict[Candidate, float] = {}
    heads, subsets = settings["candidates"], validator.design(folds[0]).subsets
    if len(heads) > 1:
        initial_candidates = [
            build_initial_candidate(head, settings)
            for head in heads
            if _is_head_eligible(head, validator)
        ]
        initial_losses = {
            c: compute_loss([c])
            for c in track_progress(initial_candidates, "Trying each head", len(initial_candidates))
        }
    else:
        initial_losses = {build_initial_candidate(heads[0], settings): 0.0}
    prior_loss = float(1 - (torch.bincount(y, weights) / weights.sum()).square().sum())
    min_initial_loss = min(initial_losses.values())
    max_tuned_loss = max(
        min_initial_loss, min(1.5 * min_initial_loss + 0.002, (min_initial_loss + prior_loss) / 2)
    )
    max_tuned_loss = min(max_tuned_loss, sorted(initial_losses.values())[:3][-1])
    for candidate in track_progress(initial_losses, "Tuning", len(initial_losses)):
        grid = build_option_grid(candidate.head, settings)
        # Tuning rarely compensates for a much higher initial loss.
        if initial_losses[candidate] <= max_tuned_loss:
            for key, values in grid.items():
                for value in values[1:]:
                    trial_candidate = Candidate(candidate.head, candidate.options | {key: value})
                    if key == "features" and len(subsets[value]) == len(
                        subsets[candidate.options[key]]
                    ):
                        continue
                    # Prune a trial that has not lowered the loss after two folds.
                    pruning_stages = (2, 1.0), (fold_count, _MAX_IMPROVED_LOSS_RATIO)
                    if all(
                        compute_loss([trial_candidate], n)
                        < max_ratio * compute_loss([candidate], n)
                        for n, max_ratio in pruning_stages
                    ):
                        candidate = trial_candidate
        tuned_losses[candidate] = compute_loss([candidate])
    chosen = [min(tuned_losses, key=tuned_losses.__getitem__)]
    if len(y) <= _SEARCH_ROWS:
        # Few rows cannot rank similar candidates, and their blend has a lower variance than each.
        chosen = [
            c
            for c in tuned_losses
            if tuned_losses[c] <= _MAX_SIMILAR_LOSS_RATIO * min(tuned_losses.values())
        ]
    # A head with a loss near that of the class priors would only fit noise in the folds.
    informative = [
        c
        for c in tuned_losses
        if c in chosen or tuned_losses[c] < (min(tuned_losses.values()) + prior_loss) / 2
    ]
    while len(chosen) < min(len(informative), _MAX_GREEDY_BLEND_SIZE):
        losses = {c: compute_loss([*chosen, c]) for c in informative if c not in chosen}
        if min(losses.values()) > _MAX_IMPROVED_LOSS_RATIO * compute_loss(chosen):
            break
        chosen.append(min(losses, key=losses.__getitem__))
    trials = [
        {"head": c.head, "options": c.options, "loss": value, "chosen": c in chosen}
        for c, value in sorted(tuned_losses.items(), key=lambda item: item[1])
    ]
    return chosen, trials


def _is_head_eligible(head: str, validator: Validator) -> bool:
    """Return whether `model=auto` tries `head`, given the row, feature and class counts."""
    row_count, feature_count = validator.design(-1).x.shape
    class_count = int(validator.y.max()) + 1
    if head == "deep_svm":
        return row_count > 3000
    if head in ("svm", "pls_svm"):
        return row_count * class_count**2 < 2e6 and row_count <= 40_000
    return head != "boosting" or feature_count * (class_count if class_count > 2 else 1) < 4000
