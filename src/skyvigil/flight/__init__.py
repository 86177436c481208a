"""The flight dynamics of a fixed-wing aircraft, learned from its autopilot logs."""

import warnings
from typing import Any

from skyvigil.engine.settings import resolve_settings
from skyvigil.flight.predictor import Model, predict
from skyvigil.flight.simulation.flights import Aircraft
from skyvigil.flight.training.fallback import describe_fallback
from skyvigil.io.files import Paths

__all__ = ["Aircraft", "Model", "predict", "train"]


def train(paths: Paths | None = None, **options: Any) -> Model:
    """Train a flight dynamics model.

    If the model scores below the dummy on its validation data, issue a `RuntimeWarning` and return
    the best baseline; see `Model.fallback`.

    Args:
        paths: Log files or directories. If None, train on simulated flights.
        **options: The keys of `skyvigil flight train`.
    """
    # Lightning takes seconds to import, and prediction does not need it.
    from skyvigil.flight.training.workflow import read_training_data, train_models

    settings = resolve_settings("flight/train", options)
    training_data = read_training_data(paths, settings)
    model = train_models(training_data, training_data.flights, settings)[0]
    for note in describe_fallback(model.card):
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    return model
