"""Scores of a model and its baselines on held-out flights."""

from pathlib import Path
from typing import Any

import numpy as np

from skyvigil.engine.settings import Settings
from skyvigil.flight.data.examples import Track
from skyvigil.flight.data.reading import Flight
from skyvigil.flight.metrics import RolloutResult, Scores, compute_rollout_result, count_steps
from skyvigil.flight.predictor import Model
from skyvigil.flight.training.fallback import describe_fallback
from skyvigil.io.errors import UserError

_MAX_HORIZON_S = 4.0
_MAX_FOLD_COUNT = 8


def score_model(
    model: Model, flights: list[Flight], max_starts: int = 20_000
) -> tuple[Scores, RolloutResult | None]:
    """Return the scores from about `max_starts` start ticks at most, and the model's forecasts."""
    track = Track.of(flights, model.layout)
    starts = track.starts(model.layout.ticks)
    if len(starts) < 2:
        return {model.card["model"]: {}}, None
    # Subsample in runs of consecutive starts, so that the report can plot a continuous segment.
    run_length = min(200, max_starts)
    starts = starts[np.arange(len(starts)) // run_length % (1 + len(starts) // max_starts) == 0]
    steps = count_steps(_MAX_HORIZON_S, model.layout)
    rollouts = {
        name: compute_rollout_result(dynamics, track, starts, steps)
        for name, dynamics in model.models.items()
    }
    return {name: rollout.compute_scores() for name, rollout in rollouts.items()}, rollouts[
        model.card["model"]
    ]


def _average_scores(parts: list[Any]) -> Any:
    if not isinstance(parts[0], dict):
        return float(np.mean(parts))
    return {
        k: _average_scores([p[k] for p in parts]) for k in parts[0] if all(k in p for p in parts)
    }


def cross_validate_by_flight(
    paths: list[Path], settings: Settings
) -> tuple[Model, Scores, RolloutResult | None, dict[str, Scores], list[str]]:
    """Train once per fold of flights, and score each model on its held-out fold.

    Returns the last model, the mean scores, the last forecasts, the scores of each fold, and notes.
    """
    from skyvigil.flight.training.workflow import read_training_data, train_models

    training_data = read_training_data(paths, settings)
    flights, fold_count = training_data.flights, min(len(training_data.flights), _MAX_FOLD_COUNT)
    if fold_count < 2:
        raise UserError(
            f"Cross-validation requires two flights or more; got {len(flights)}. "
            "Add a log, or set checkpoint=."
        )
    scores_by_flight: dict[str, Scores] = {}
    for fold in range(fold_count):
        training_flights = [
            flight for index, flight in enumerate(flights) if index % fold_count != fold
        ]
        model = train_models(training_data, training_flights, settings)[0]
        scores, rollout = score_model(model, flights[fold::fold_count])
        names = ", ".join(flight.path.name for flight in flights[fold::fold_count])
        training_data.notes += [
            f"Without {names}. {note}" for note in describe_fallback(model.card)
        ]
        if rollout:
            scores_by_flight[f"{fold + 1}: {names}"] = scores
    if not scores_by_flight:
        raise UserError(
            "The flights are too short or too broken by gaps to score: no gap-free segment "
            "covers the model's history plus one step. Use longer logs."
        )
    fold_scores = list(scores_by_flight.values())
    # Each fold's first model is the one that its training delivered.
    if len({next(iter(scores)) for scores in fold_scores}) > 1:
        fold_scores = [
            {"delivered": next(iter(scores.values()))} | scores for scores in fold_scores
        ]
    return model, _average_scores(fold_scores), rollout, scores_by_flight, training_data.notes
