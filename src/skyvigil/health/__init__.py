"""Fault diagnosis and remaining useful life (RUL) estimation from telemetry tables."""

from typing import Any

from skyvigil.engine.settings import resolve_settings
from skyvigil.health.data.sources import Source
from skyvigil.health.predictor import Model, predict
from skyvigil.health.simulation.simulator import simulate

__all__ = ["Model", "predict", "simulate", "train"]


def train(source: Source | None = None, **options: Any) -> Model:
    """Train a model and return it; `model.card["validation"]` holds its cross-validation scores.

    Args:
        source: a path, a data frame, a dict of columns, or a list of these. With None, the model is
            trained on simulated runs.
        **options: the keys of `skyvigil health train`, such as `target`, `group` and `time`.
    """
    # Lightning takes seconds to import, and prediction does not need it.
    from skyvigil.health.training.workflow import train_model

    return train_model(source, resolve_settings("health/train", options)).model
