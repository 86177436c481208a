"""The sections of the pages of `neo train` and of the studies."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skyvigil.reports.charts import COLOURS, GREY, Axis, Chart
from skyvigil.reports.pages import write_page

# A title, and any of: text, a table (its first row the header), and (caption, chart) pairs.
Section = dict[str, Any]


def write_study(path: Path, title: str, sections: list[Section]) -> None:
    write_page(path, "skyvigil.neo.reporting", "study.html", title=title, sections=sections)


def create_line_chart(x_axis: Axis, y_axis: Axis, series: dict[str, Any]) -> Chart:
    """Return a chart with a line for each named pair of x and y values in `series`."""
    chart = Chart(x_axis, y_axis)
    for index, (name, (xs, ys)) in enumerate(series.items()):
        colour = COLOURS[index % len(COLOURS)]
        chart.line(xs, ys, name, colour)
        if len(xs) < 40:
            chart.dots(xs, ys, "", colour)
    return chart


def create_completeness_chart(curves: dict[str, dict[str, Any]]) -> Chart:
    snr = [value for curve in curves.values() for value in curve["snr"]]
    x_axis = Axis.around("matched-filter SNR in one frame", snr)
    if max(snr) > 12 * min(snr):
        x_axis = Axis(x_axis.label, 0.9 * min(snr), 1.1 * max(snr), log=True)
    series = {name: (curve["snr"], curve["found"]) for name, curve in curves.items()}
    return create_line_chart(x_axis, Axis("share of movers found", 0, 1.02), series)


def build_vetting_sections(
    log_odds: Tensor, is_real: Tensor, scores: dict[str, Any]
) -> list[Section]:
    order = log_odds.argsort(descending=True)
    real_counts, false_counts = (
        labels[order].cumsum(0).numpy() for labels in (is_real, 1 - is_real)
    )
    lost_percent = 100 * (1 - real_counts / max(real_counts[-1], 1))
    tradeoff_chart = Chart(
        Axis("% of real candidates lost", 0.01, 100, log=True),
        Axis("% of false ones removed", 0, 101),
    )
    tradeoff_chart.line(lost_percent, 100 * (1 - false_counts / max(false_counts[-1], 1)))
    bins = (5 * log_odds.sigmoid()).long().clamp_max(4)
    bin_counts = torch.bincount(bins)
    mean_score, real_fraction = (
        (torch.bincount(bins, v) / bin_counts)[bin_counts > 0].numpy()
        for v in (log_odds.sigmoid(), is_real)
    )
    calibration_chart = create_line_chart(
        Axis("score", 0, 1), Axis("share that is real", 0, 1), {"": (mean_score, real_fraction)}
    )
    calibration_chart.line(np.array([0, 1]), np.array([0, 1]), "", GREY, "dashed")
    text = (
        "Of {real:,} real and {false:,} false candidates that it has not seen, a score of 0.5 "
        "keeps {real_kept:.2%} and removes {false_removed:.1%}. Keeping 99.5% removes "
        "{false_removed_keeping_995:.1%}."
    ).format(**scores)
    return [
        {
            "title": "Vetting",
            "text": text,
            "charts": [
                ("As the threshold moves.", tradeoff_chart),
                ("Calibration.", calibration_chart),
            ],
        }
    ]
