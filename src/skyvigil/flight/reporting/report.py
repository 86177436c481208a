"""The HTML report and the summary lines of `train`, `predict` and `evaluate`."""

import math
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from skyvigil.flight.linearisation import compute_step_responses
from skyvigil.flight.metrics import RolloutResult, Scores, select_headline_horizons
from skyvigil.flight.predictor import Model
from skyvigil.flight.variables import GRAVITY, UNITS
from skyvigil.reports.charts import COLOURS, GREY, Axis, Chart
from skyvigil.reports.pages import write_page

_CHART_SIZE = 280, 130
_PLOTTED_VARIABLES = ("gravity_x", "gravity_y", "p", "q", "az", "airspeed", "u", "climb")
_TRUTH_COLOUR = "#1c2430"
# One-step predictions are plotted for this long on each side of the selected start.
_EXAMPLE_HALF_SPAN_S = 8


def get_one_step_skill(scores: Scores) -> float | None:
    """Return the model's pooled one-step skill."""
    return next(
        (horizon_scores["skill"] for horizon_scores in next(iter(scores.values())).values()), None
    )


def format_summary(scores: Scores, with_coverage: bool) -> list[str]:
    lines = []
    for key in select_headline_horizons(scores):
        skills = ", ".join(f"{n} {s[key]['skill']:.2f}" for n, s in scores.items() if n != "dummy")
        coverage_text = (
            f" The 90% intervals cover {next(iter(scores.values()))[key]['coverage']:.0%}."
        )
        lines.append(
            f"  Skill at {key} s: {skills or 'dummy 1.00'}." + coverage_text * with_coverage
        )
    return lines


def _build_horizon_chart(scores: Scores) -> Chart:
    skills = {
        name: [horizon_scores["skill"] for horizon_scores in model_scores.values()]
        for name, model_scores in scores.items()
    }
    seconds = [float(key) for key in next(iter(scores.values()))]
    max_skill = max(max(model_skills) for model_skills in skills.values())
    chart = Chart(Axis("Seconds ahead", 0, seconds[-1]), Axis("Pooled skill", 0, 1.05 * max_skill))
    for colour, (name, values) in zip(cycle(COLOURS), skills.items()):
        chart.line(seconds[: len(values)], values, name, GREY if name == "dummy" else colour)
    return chart


def _format_label(name: str) -> str:
    return f"{name} ({UNITS[name]})" if name in UNITS else name


def _build_example_charts(rollout: RolloutResult) -> tuple[list[Chart], list[Chart]]:
    """Return charts of one-step predictions over a dynamic segment, and of a rollout in it."""
    track, layout = rollout.track, rollout.track.layout
    names = [*GRAVITY, *layout.state[3:]]
    truth, dummy_state = rollout.truth, rollout.dummy_state
    varying_indices = [
        channel for channel in range(len(names)) if dummy_state[:, 0, channel].std() > 0
    ]
    plotted_indices = (
        [channel for channel in varying_indices if names[channel] in _PLOTTED_VARIABLES]
        or varying_indices
    )[:6]
    motion = (
        ((truth - dummy_state)[..., plotted_indices] / dummy_state[:, 0, plotted_indices].std(0))
        .square()
        .mean((1, 2))
    )
    # Select the start at the 80th percentile of motion.
    order = motion.nan_to_num(-1).argsort()
    start_index = int(order[len(order) - 1 - int((motion >= 0).sum()) // 5])
    offset = rollout.starts - rollout.starts[start_index]
    is_near = (offset >= -track.ticks_before[rollout.starts[start_index]]) & (
        offset <= track.ticks_after[rollout.starts[start_index]]
    )
    nearby_indices = (is_near & (offset.abs() * layout.tick_s < _EXAMPLE_HALF_SPAN_S)).nonzero()[
        :, 0
    ]
    nearby_indices, step_index = nearby_indices[offset[nearby_indices].argsort()], layout.ticks - 1
    time_s = (offset[nearby_indices] * layout.tick_s).numpy()
    horizons_s = layout.tick_s * np.arange(1, truth.shape[1] + 1)
    step_charts, rollout_charts = [], []
    for channel in plotted_indices:
        curves = (
            truth[nearby_indices, step_index, channel],
            dummy_state[nearby_indices, 0, channel],
            rollout.state[nearby_indices, step_index, channel],
        )
        y_axis = Axis.around(_format_label(names[channel]), torch.cat(curves).numpy())
        chart = Chart(Axis.around("Seconds", time_s), y_axis, *_CHART_SIZE)
        styles = ("true", _TRUTH_COLOUR), ("dummy", GREY), ("predicted", COLOURS[1])
        for line, (name, colour) in zip(curves, styles, strict=True):
            chart.line(time_s, line.numpy(), name, colour)
        step_charts.append(chart)
        mean, half_width = (
            rollout.state[start_index, :, channel].numpy(),
            rollout.half_width[start_index, :, max(0, channel - 2)].numpy(),
        )
        band, true_values = (
            np.r_[mean - half_width, (mean + half_width)[::-1]],
            truth[start_index, :, channel].numpy(),
        )
        y_axis = Axis.around(_format_label(names[channel]), np.r_[band, true_values])
        chart = Chart(Axis("Seconds ahead", 0, horizons_s[-1]), y_axis, *_CHART_SIZE)
        chart.line(np.r_[horizons_s, horizons_s[::-1]], band, "90% interval", COLOURS[1], "band")
        rollout_charts.append(
            chart.line(horizons_s, true_values, "true", _TRUTH_COLOUR).line(
                horizons_s, mean, "flown", COLOURS[1]
            )
        )
    return step_charts, rollout_charts


def _build_handling_context(model: Model) -> dict[str, Any]:
    """Return the template variables for the step responses and modes at level trim."""
    layout, statistics = model.layout, model.card["survey"]
    if statistics is None or model.card["model"] == "dummy":
        return {"responses": [], "modes": []}
    trim, amplitudes = model.trim(), torch.tensor(statistics["spread"][len(layout.state) :])
    effects = compute_step_responses(model.dynamics, layout, trim, amplitudes).numpy()
    seconds = layout.tick_s * np.arange(effects.shape[1] + 1)
    rates = [name for name in "pqr" if name in layout.state] or ["roll", "pitch"]
    speed_name = layout.state[statistics["classical"][0]]
    responses = []
    ranges = model.card["envelope"][len(layout.state) :]
    for control, amplitude, effect, (low, *_, high) in zip(
        layout.controls, amplitudes.tolist(), effects, ranges, strict=True
    ):
        if low == high:
            continue
        curves = {name: np.r_[0, effect[:, layout.state.index(name)]] for name in rates}
        y_axis = Axis.around(f"Change ({UNITS[rates[0]]})", np.concatenate(list(curves.values())))
        chart = Chart(Axis("Seconds", 0, seconds[-1]), y_axis, *_CHART_SIZE)
        for colour, (name, curve) in zip(COLOURS, curves.items(), strict=False):
            chart.line(seconds, curve, name, colour)
        speed_change = effect[-1, layout.state.index(speed_name)]
        responses.append((f"{control} +{amplitude:.3g}: {speed_name} {speed_change:+.1f}.", chart))
    modes = [
        (
            name,
            root,
            abs(root),
            -root.real / (abs(root) or 1),
            2 * math.pi / root.imag if root.imag else None,
        )
        for name, root in model.linearise(trim).modes.items()
    ]
    return {
        "responses": responses,
        "modes": modes,
        "speed": float(trim.state[statistics["classical"][0]]),
    }


def write_report(
    path: Path,
    title: str,
    lines: list[str],
    notes: list[str],
    model: Model,
    scores: Scores,
    rollout: RolloutResult | None,
) -> None:
    layout, horizons = model.layout, select_headline_horizons(scores)
    step_charts, rollout_charts = (
        _build_example_charts(rollout) if rollout and horizons else ([], [])
    )
    names = [*map(_format_label, layout.state), *layout.controls]
    envelope = [(n, row) for n, row in zip(names, model.card["envelope"], strict=True) if any(row)]
    write_page(
        path,
        "skyvigil.flight.reporting",
        "report.html",
        title=title,
        lines=lines,
        notes=notes,
        scores=scores,
        horizons=horizons,
        horizon_chart=_build_horizon_chart(scores) if horizons else None,
        steps=step_charts,
        rollouts=rollout_charts,
        envelope=envelope,
        card=model.card,
        **_build_handling_context(model),
    )
