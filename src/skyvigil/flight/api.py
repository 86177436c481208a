"""The verbs of `skyvigil flight`. Each writes its files to `output_directory`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from skyvigil.engine import export as torchscript
from skyvigil.engine.checkpoint import reject_export
from skyvigil.engine.settings import Settings
from skyvigil.flight.metrics import Scores
from skyvigil.flight.predictor import Model, build_synchronised_table
from skyvigil.flight.reporting import report
from skyvigil.flight.simulation.flights import write_simulated_flights
from skyvigil.flight.training import evaluation
from skyvigil.flight.training.fallback import describe_fallback
from skyvigil.io.csv_writing import write_table
from skyvigil.io.errors import UserError, format_name_list, reject_paths
from skyvigil.io.output import Outcome, write_json

_MAX_PREDICT_REPORT_STARTS = 1500


def _load_model(settings: Settings) -> Model:
    if settings["checkpoint"] is None:
        raise UserError(
            "checkpoint= is not set. Name a trained model, the output of `skyvigil flight train`."
        )
    return Model.load(settings["checkpoint"], settings["device"])


def _write_metrics(output_directory: Path, scores: Scores, **extra_fields: Any) -> float:
    """Write `metrics.json`, and return the model's pooled one-step skill."""
    skill = report.get_one_step_skill(scores)
    if skill is None:
        raise UserError(
            "The flights are too short or too broken by gaps to score: no gap-free segment "
            "covers the model's history plus one step. Use a longer log."
        )
    write_json(
        output_directory / "metrics.json", {"skill": skill, "models": scores, **extra_fields}
    )
    return skill


def simulate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    reject_paths("flight simulate", paths)
    write_simulated_flights(settings, output_directory)
    flight_count, seconds, aircraft = (settings[key] for key in ("flights", "seconds", "aircraft"))
    return Outcome([f"Simulated {flight_count} flights of {seconds:g} s in JSBSim's {aircraft}."])


def train(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    # Lightning takes seconds to import, and prediction does not need it.
    from skyvigil.flight.training.workflow import read_training_data, train_models

    training_data = read_training_data(paths, settings)
    model, rollouts = train_models(training_data, training_data.flights, settings)
    layout, scores = (
        training_data.layout,
        {name: rollout.compute_scores() for name, rollout in rollouts.items()},
    )
    model.save(output_directory / "model.ckpt")
    delivered_rollout, notes = (
        rollouts[model.card["model"]],
        [*training_data.notes, *describe_fallback(model.card)],
    )
    write_table(
        output_directory / "flights.csv",
        build_synchronised_table(training_data.flights, delivered_rollout.track),
    )
    skill = _write_metrics(
        output_directory,
        scores,
        **{key: model.card[key] for key in ("source", "seconds", "model", "fallback")},
    )
    lines = [
        f"Learned from {model.card['seconds']:,.0f} s in {training_data.source}, with the "
        f"controls {', '.join(layout.controls)}.",
        "Scores are of single members, on blocks of time that they did not see"
        + ("; the ensemble does better." if model.card["model"] == "network" else "."),
    ]
    report.write_report(
        output_directory / "report.html",
        "A flight model",
        lines,
        notes,
        model,
        scores,
        delivered_rollout,
    )
    return Outcome([*notes, *lines, *report.format_summary(scores, False)], skill)


def predict(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    model = _load_model(settings)
    steps = model.count_horizon_steps(settings["horizon"])
    flights, notes = model.read(paths, settings)
    notes += describe_fallback(model.card)
    table = model.build_predictions(flights, steps)
    write_table(output_directory / "predictions.csv", table)
    outside = int(table["outside_envelope"].sum())
    scores, rollout = evaluation.score_model(model, flights, _MAX_PREDICT_REPORT_STARTS)
    lines = [
        f"Predicted {len(table):,} instants, {steps * model.layout.step_s:.3g} s ahead; "
        f"{outside:,} were flown outside the envelope of training.",
        "Scores are of a sample of them.",
    ]
    report.write_report(
        output_directory / "report.html", "Flight predictions", lines, notes, model, scores, rollout
    )
    summary = [*notes, lines[0], *report.format_summary(scores, True)]
    return Outcome(summary, report.get_one_step_skill(scores), findings={"outside": outside})


def evaluate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    if settings["checkpoint"]:
        model = _load_model(settings)
        flights, notes = model.read(paths, settings)
        scores, rollout = evaluation.score_model(model, flights)
        notes += describe_fallback(model.card)
        skill = _write_metrics(
            output_directory, scores, model=model.card["model"], fallback=model.fallback
        )
        lines = [
            f"The checkpoint on {format_name_list([flight.path.name for flight in flights], 8)}:"
        ]
    else:
        model, scores, rollout, scores_by_flight, notes = evaluation.cross_validate_by_flight(
            paths, settings
        )
        skill = _write_metrics(output_directory, scores, flights=scores_by_flight)
        lines = [
            f"Means of {len(scores_by_flight)} trainings on {model.card['source']}, "
            "each scored on what it left out:"
        ]
    report.write_report(
        output_directory / "report.html",
        "Scores of a flight model",
        lines,
        notes,
        model,
        scores,
        rollout,
    )
    return Outcome([*notes, *lines, *report.format_summary(scores, True)], skill)


def export(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    reject_paths("flight export", paths)
    reject_export(settings["checkpoint"])
    model = _load_model(settings | {"device": "cpu"})
    layout = model.layout
    generator = torch.Generator().manual_seed(settings["seed"])
    _, low, median, high, _ = torch.tensor(model.card["envelope"]).t()
    rows = median + 0.02 * (high - low) * torch.randn(
        2, layout.history + 2 * layout.ticks, len(median), generator=generator
    )
    state, controls = rows.split([len(layout.state), len(layout.controls)], 2)
    card = model.card | {
        "inputs": {
            "state": "(B, history, S) in SI units, one tick apart",
            "controls": "(B, history + (K - 1) ticks, C) for K steps",
        },
        "outputs": {
            "state": "(B, K ticks, S)",
            "within": "(B, K ticks, S) half the 90% interval; for the angles, of the tilt",
            "outside": "(B, K ticks) whether flight has left the training envelope",
        },
    }
    inputs = state[:, : layout.history].clone(), controls.clone()
    torchscript.write_export(model.dynamics, inputs, "flight", card, output_directory)
    line = f"Exported the {card['model']} as model.pt, and checked it on example.pt."
    return Outcome([*describe_fallback(card), line])


def demo(run_verb: Callable[..., Path]) -> None:
    """Simulate, train and predict on a small data set.

    `run_verb(verb, name, paths, overrides, **path_options)` returns the verb's output directory.
    """
    flights_directory = run_verb("simulate", "flights", [], ["flights=3", "seconds=150"])
    training_paths, test_path = (
        [flights_directory / f"flight_{n}.csv" for n in (1, 2)],
        flights_directory / "flight_3.csv",
    )
    model_directory = run_verb("train", "train", training_paths, ["updates=200"])
    run_verb("predict", "predict", [test_path], ["horizon=1"], checkpoint=str(model_directory))
