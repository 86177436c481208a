"""Training of a `Prognoser` on run-to-failure histories."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from skyvigil.engine.settings import Settings
from skyvigil.engine.trainers import broadcast_from_rank_zero
from skyvigil.heads.latent import fit_latent
from skyvigil.health.data.reading import Schema, Telemetry
from skyvigil.health.model.assessment import Blend
from skyvigil.health.model.imputation import WearImputer, build_wear_imputer, find_blind_rows
from skyvigil.health.model.prognoser import (
    Prognoser,
    Prognosis,
    Regimes,
    Wear,
    compute_elapsed_time,
    find_late_rows,
)
from skyvigil.health.model.windows import (
    compute_differences,
    compute_remaining_time,
    compute_window_sums,
    count_window_rows,
)
from skyvigil.health.training.folds import assign_stratified_group_folds
from skyvigil.health.training.preparation import sort_rows
from skyvigil.health.training.selection import (
    Candidate,
    Design,
    build_initial_candidate,
    build_option_grid,
    fit_member,
)
from skyvigil.io.errors import UserError
from skyvigil.io.progress import track_progress

COVERAGE = 0.9
# Rows above this multiple of max_life are not scored: they are trivial, and would inflate scores.
_MAX_SCORED_LIFE_RATIO = 1.25
_MIN_HISTORIES = 3
_MAX_REGIMES = 12
_MAX_ROWS = 60_000
_HEALTH_INDEX_COUNT = 4
# A first reading shows wear if it is this far beyond the early rows, and this far towards failure.
_WORN_START_SIGMAS = 3.5
_MIN_WORN_START_FRACTION = 0.2
# Rows in this first fraction of a life define the operating regimes and the unworn level.
_EARLY_LIFE_FRACTION = 0.3


def _find_nearest(x: Tensor, centres: Tensor) -> Tensor:
    return (centres.square().sum(1) - 2 * x @ centres.t()).argmin(1)


def _fit_regimes(early_rows: Tensor, all_rows: Tensor) -> Regimes:
    """Cluster `early_rows` into operating regimes; use one if no clusters are well separated."""
    sample = early_rows[:: 1 + len(early_rows) // 10_000]
    # A row with imputed columns lies between the clusters.
    if (is_complete := ~sample.isnan().any(1)).float().mean() > 0.2:
        sample = sample[is_complete]
    mean = sample.nanmean(0).nan_to_num()
    overall_std = (all_rows - mean).square().nanmean(0).nan_to_num().sqrt()
    metric = torch.where(overall_std > 0, 1 / overall_std, 0)
    x = (sample.where(~sample.isnan(), mean) * metric).double()
    centres, best_assignment = (
        x.mean(0, keepdim=True),
        torch.zeros(len(x), dtype=torch.long, device=x.device),
    )
    max_variance = 0.25 * (x - centres).square().sum(1).mean()
    for _ in range(_MAX_REGIMES - 1):
        distance = (x - centres[_find_nearest(x, centres)]).square().sum(1)
        centres = torch.cat([centres, x[distance.argsort()[int(0.99 * (len(x) - 1))], None]])
        for _ in range(5):
            membership = nn.functional.one_hot(_find_nearest(x, centres), len(centres)).double()
            centres = membership.t() @ x / membership.sum(0).clamp_min(1)[:, None]
        residuals = x - membership @ centres
        centre_differences = (centres[:, None] - centres).flatten(0, 1)
        scatter = (residuals @ centre_differences.t()).square().mean(0)
        # Splitting one cluster also lowers the variance, but leaves no gap of 8 sigma.
        is_separated = (centre_differences.square().sum(1).square() >= 64 * scatter).all()
        variance = residuals.square().sum(1).mean()
        if is_separated and variance < max_variance and membership.sum(0).min() >= 20:
            best_assignment, max_variance = membership.argmax(1), 0.7 * variance
    parts = [sample[best_assignment == regime] for regime in range(int(best_assignment.max()) + 1)]
    centres = torch.stack([part.nanmean(0).nan_to_num() for part in parts])
    stds = [
        (part - centre).square().nanmean(0).nan_to_num().sqrt()
        for part, centre in zip(parts, centres, strict=True)
    ]
    # A column that is constant but for rounding, in this regime, must not become noise.
    min_std = torch.where(overall_std > 0, 1e-4 * overall_std, torch.inf)
    scales = torch.stack(stds)
    return Regimes(
        centres=centres, scales=scales.where(scales > min_std, 1e4 * min_std), metric=metric
    )


def _fit_imputer(columns: Tensor, y: Tensor) -> WearImputer:
    """Fit the moments of `(N, D)` columns with NaN, and their correlation with the `(N,)` life."""
    mean = columns.nanmean(0).nan_to_num()
    centred = torch.cat([columns - mean, (y - y.mean())[:, None]], 1).double()
    is_observed, centred = (~centred.isnan()).double(), centred.nan_to_num()
    covariance = centred.t() @ centred / (is_observed.t() @ is_observed).clamp_min(1)
    variances = covariance.diagonal().clamp_min(1e-12)
    explained = (covariance[-1, :-1].square() / (variances[:-1] * variances[-1])).clamp_max(0.99)
    # A covariance from pairwise complete rows can have negative eigenvalues.
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance[:-1, :-1])
    covariance = (eigenvectors * eigenvalues.abs()) @ eigenvectors.t()
    return build_wear_imputer(mean, covariance, explained / (1 - explained))


def _fit_indices(columns: Tensor, age: Tensor, y: Tensor, rows: Tensor, width: int) -> Tensor:
    """Return the `(D, 8)` health index projection: 4 slow feature directions, then 4 of PLS."""
    smooth = (compute_window_sums(columns, age, [width])[0] / count_window_rows(age, width))[
        rows
    ].double()
    change = compute_differences(columns, age)[rows].double()
    noise = change.t() @ change / (2 * len(change))
    noise.diagonal().mul_(1.01).add_(1e-3 * noise.diagonal().mean() + 1e-9)
    whiten = torch.linalg.inv(torch.linalg.cholesky(noise)).t()
    whitened = (smooth - smooth.mean(0)) @ whiten
    slow = torch.linalg.eigh(whitened.t() @ whitened)[1].flip(1)[:, :_HEALTH_INDEX_COUNT]
    latent, _ = fit_latent(smooth, y[rows, None].double(), _HEALTH_INDEX_COUNT)
    projections = whiten @ slow, latent.rotations / latent.scale[:, None]
    return torch.cat(
        [
            nn.functional.pad(matrix, (0, _HEALTH_INDEX_COUNT - matrix.shape[1]))
            for matrix in projections
        ],
        1,
    ).float()


def _fit_margins(model: Prognoser, life_fraction: Tensor, truth: Tensor) -> None:
    """Set `model.margins` from local out-of-fold error quantiles, scaled to reach `COVERAGE`."""
    error, tails = truth - life_fraction, life_fraction.new_tensor([1 - COVERAGE, 1 + COVERAGE]) / 2
    neighbour_count = max(min(len(life_fraction), 50), len(life_fraction) // 12)
    points = torch.linspace(0, 1, 13, device=life_fraction.device)
    error_quantiles = torch.stack(
        [
            error[(life_fraction - point).abs().argsort()[:neighbour_count]].quantile(tails)
            for point in points
        ]
    )
    error_quantiles = torch.stack(
        [error_quantiles[:, 0].clamp_max(-0.005), error_quantiles[:, 1].clamp_min(0.005)], 1
    )
    for factor in torch.linspace(0.7, 3, 116).tolist():
        model.margins = factor * error_quantiles
        low, high = model.bounds(life_fraction).t()
        if ((low <= truth) & (truth <= high)).float().mean() >= COVERAGE:
            break


def _measure_steps(time: Tensor, age: Tensor, group: Tensor) -> tuple[float, float]:
    """Return the median step of sorted times, and the step above which rows have been skipped."""
    steps = time.diff(prepend=time[:1]) * (age > 0)
    # A pause that most training units have, such as a night, is part of normal operation.
    longest = steps.new_zeros(int(group.max()) + 1).scatter_reduce(0, group, steps, "amax")
    return float(steps[steps > 0].median()), 1.5 * float(longest[longest > 0].median())


def _fit_worn_direction(early: Tensor, failed: Tensor) -> Tensor:
    """Return the `(D,)` direction to the `failed` rows, scaled so that new units stay below 1."""
    direction = failed.mean(0) / failed.mean(0).square().sum().clamp_min(1e-12)
    std, mean = torch.std_mean(early @ direction, correction=0)
    return direction / (mean + _WORN_START_SIGMAS * std).clamp_min(_MIN_WORN_START_FRACTION)


@torch.no_grad()
def train_prognoser(
    telemetry: Telemetry, schema: Schema, settings: Settings, device: torch.device
) -> tuple[Prognoser, Tensor, Prognosis, dict[str, Any]]:
    """Return the model, the scored rows' indices, their out-of-fold estimates, and card entries."""
    rows = sort_rows(telemetry, schema, device, split_at_gaps=False)
    assert telemetry.time is not None
    time, age, unit_count = (
        telemetry.time.to(device)[rows.order],
        rows.age,
        int(rows.group.max()) + 1,
    )
    if unit_count < _MIN_HISTORIES:
        raise UserError(
            f"Remaining life needs {_MIN_HISTORIES} histories that end in failure, and there are "
            f"{unit_count}. Name their column with group=."
        )
    remaining_life, is_first = compute_remaining_time(rows.group, time), age == 0
    lives, start_times = remaining_life[is_first], time[is_first]
    max_life = float(settings["max_life"] or max(lives.min(), lives.median() / 2))
    if max_life <= 0:
        raise UserError(
            f"Most histories have one time only. Is '{schema.group}' the unit's column?"
        )
    # If all histories start near zero, the time column measures usage, not calendar time.
    is_usage_time = (start_times.max() - start_times.min() <= 0.05 * max_life) & (
        start_times.min().abs() <= lives.median()
    )
    origin = start_times.min().where(is_usage_time, torch.nan)
    elapsed, y = (
        compute_elapsed_time(time, age, origin),
        (remaining_life / max_life).clamp_max(1).float(),
    )
    min_width = 1 << max(0, (int(torch.bincount(rows.group).median()) // 48).bit_length() - 1)
    widths = [min_width << doubling for doubling in range(6)]
    is_early = elapsed - elapsed[is_first][rows.group] <= _EARLY_LIFE_FRACTION * lives[rows.group]
    regimes = _fit_regimes(rows.columns[is_early], rows.columns)
    # Whether a reading is missing must not count as a sign of wear, or of its absence.
    regimes.scales[:, rows.columns.shape[1] - len(rows.channels.gappy) :] = torch.inf
    columns, stride = regimes(rows.columns), 1 + len(y) // min(settings["max_rows"], _MAX_ROWS)
    imputer = _fit_imputer(columns[::stride], y[::stride])
    columns, missing_fraction = imputer(columns, age)
    fold_count = min(unit_count, settings["folds"] or 5)
    fold = assign_stratified_group_folds(
        torch.ones(unit_count, 1), fold_count, settings["seed"]
    ).to(device)[rows.group]
    training_rows = (~find_blind_rows(missing_fraction)).nonzero()[::stride, 0]
    scored_rows = training_rows[remaining_life[training_rows] <= _MAX_SCORED_LIFE_RATIO * max_life]
    if len(fold[scored_rows].unique()) < fold_count:
        raise UserError(
            f"Too few histories have readings within max_life={max_life:g} of their last row. "
            "Raise max_life=, or leave out the histories that have none."
        )

    @functools.cache
    def build_design(held_out: int) -> tuple[Wear, Design]:
        indices = _fit_indices(
            columns, age, y, training_rows[fold[training_rows] != held_out], widths[2]
        )
        wear = Wear(indices=indices, widths=widths)
        x = wear(columns @ indices, age, elapsed, find_late_rows(elapsed, age, max_life))
        column = torch.arange(x.shape[1], device=device)
        index = (column % (2 * _HEALTH_INDEX_COUNT)).where(column < x.shape[1] - 1, -1)
        index_subsets = {"slow2": [0, 1], "slow3": [0, 1, 2], "pls2": [4, 5], "all": list(range(8))}
        subsets = {
            name: column[torch.isin(index, index.new_tensor([-1, *selected]))]
            for name, selected in index_subsets.items()
        }
        return wear, Design(x, subsets)

    def fit_candidate(candidate: Candidate, held_out: int) -> nn.Module:
        fit_rows = training_rows[fold[training_rows] != held_out]
        return fit_member(
            candidate, build_design(held_out)[1], fit_rows, y, fold, settings, held_out < 0
        )[0]

    @functools.cache
    def compute_fold_errors(candidate: Candidate, held_out: int) -> Tensor:
        selected = scored_rows[fold[scored_rows] == held_out]
        estimate: Tensor = fit_candidate(candidate, held_out)(
            build_design(held_out)[1].x[selected]
        )[:, 0]
        return estimate.clamp(0, 1) - y[selected]

    def compute_errors(candidate: Candidate, folds: int = fold_count) -> Tensor:
        return torch.cat([compute_fold_errors(candidate, held_out) for held_out in range(folds)])

    chosen = []
    for head in settings["heads"]:
        best = build_initial_candidate(head, settings)
        trials = [
            (k, v) for k, values in build_option_grid(head, settings).items() for v in values[1:]
        ]
        for key, value in track_progress(trials, f"Tuning the {head}", len(trials)):
            trial_candidate = Candidate(head, best.options | {key: value})
            # Prune a trial early if its error is too high after one or two folds.
            if all(
                compute_errors(trial_candidate, n).norm() < margin * compute_errors(best, n).norm()
                for n, margin in [(1, 1.15), (2, 1.02), (fold_count, 0.99)]
            ):
                best = trial_candidate
        chosen.append(broadcast_from_rank_zero(best, settings))
    candidate_errors = torch.stack([compute_errors(candidate) for candidate in chosen])
    weight_grid = torch.linspace(0, 1, 6, device=device)[:, None]
    weight_grid = torch.cat([weight_grid, 1 - weight_grid], 1)
    blend_weights = weight_grid[
        broadcast_from_rank_zero(
            int((weight_grid @ candidate_errors).norm(dim=1).argmin()), settings
        )
    ]
    held_out = torch.cat(
        [scored_rows[fold[scored_rows] == fold_index] for fold_index in range(fold_count)]
    )
    members = nn.ModuleList(
        fit_candidate(c, -1) for c, weight in zip(chosen, blend_weights, strict=True) if weight > 0
    )
    step, max_step = _measure_steps(time, age, rows.group)
    model = Prognoser(
        channels=rows.channels,
        regimes=regimes,
        imputer=imputer,
        wear=build_design(-1)[0],
        blend=Blend(
            members=members,
            weights=blend_weights[blend_weights > 0],
            offset=blend_weights.new_zeros(1),
        ),
        origin=origin,
        cap=max_life,
        step=step,
        max_step=max_step,
        worn_direction=_fit_worn_direction(columns[is_early], columns[remaining_life == 0])
        * ~is_usage_time,
        margins=weight_grid,
    )
    life_fraction = (blend_weights @ candidate_errors + y[held_out]).clamp(0, 1)
    _fit_margins(model, life_fraction, y[held_out])
    life_correlations = torch.nn.functional.cosine_similarity(
        columns[training_rows] - columns[training_rows].mean(0),
        (y[training_rows] - y[training_rows].mean())[:, None],
        0,
    ).abs()
    metadata = {
        "folds": fold_count,
        "split": "group",
        "regimes": len(regimes.centres),
        "trials": [
            {
                "head": c.head,
                "options": c.options,
                "loss": max_life * float(candidate_error.square().mean().sqrt()),
                "chosen": bool(weight > 0),
            }
            for c, candidate_error, weight in zip(
                chosen, candidate_errors, blend_weights, strict=True
            )
        ],
        "importance": life_correlations.new_zeros(len(schema.channels))
        .scatter_reduce(0, rows.channels.source, life_correlations, "amax")
        .tolist(),
        "mean_life": float((elapsed + remaining_life)[is_first].mean()),
    }
    return (
        model,
        rows.order[held_out],
        Prognosis(max_life * life_fraction, *(max_life * model.bounds(life_fraction)).t()),
        metadata,
    )
