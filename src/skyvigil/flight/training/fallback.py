"""Replacement of a model that predicts its validation data worse than the dummy does."""

import math
from typing import Any

from skyvigil.flight.metrics import Scores, select_headline_horizons


def _compute_validation_skill(skills: list[float]) -> float:
    """Return the geometric mean of `skills`, or the first (one step) if that is below 1."""
    if not all(map(math.isfinite, skills)):
        return 0.0
    return skills[0] if skills[0] < 1 else math.prod(skills) ** (1 / len(skills))


def select_model(scores: Scores) -> tuple[str, dict[str, Any] | None]:
    """Return the model to deliver and, if it is not the first in `scores`, the fallback record."""
    requested, horizons = next(iter(scores)), select_headline_horizons(scores)
    if requested == "dummy" or not horizons:
        return requested, None
    skills = {
        name: [model_values[key]["skill"] for key in horizons]
        for name, model_values in scores.items()
    }
    overall = {
        name: _compute_validation_skill(model_values) for name, model_values in skills.items()
    }
    if overall[requested] >= 1:
        return requested, None
    # Rounding can put the dummy's own skill just below 1.
    overall["dummy"] = 1.0
    finite_skills = [skill if math.isfinite(skill) else 0.0 for skill in skills[requested]]
    record = {"requested": requested, "skill": dict(zip(horizons, finite_skills, strict=True))}
    return max(overall, key=overall.__getitem__), record


def describe_fallback(card: dict[str, Any]) -> list[str]:
    """Return the note for a model `card` that records a fallback, or no note."""
    if not (record := card.get("fallback")):
        return []
    skills = " and ".join(f"{skill:.2f} at {key} s" for key, skill in record["skill"].items())
    extent = " in longer forecasts" if next(iter(record["skill"].values())) >= 1 else ""
    consequence = (
        "which predicts no change and ignores the controls"
        if card["model"] == "dummy"
        else "the best baseline"
    )
    return [
        f"Fallback: the delivered model is {card['model']}, {consequence}, because "
        f"model={record['requested']} was worse than the dummy on its validation data{extent}. Its "
        f"skill was {skills}; the dummy's is 1. Train on more flight, in which each control is "
        "moved."
    ]
