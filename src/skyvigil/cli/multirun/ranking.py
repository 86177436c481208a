"""The ranking table and the index page of a sweep or a survey."""

import os
from pathlib import Path
from urllib.parse import quote

from skyvigil.cli.arguments import Command
from skyvigil.cli.records import Record
from skyvigil.io.csv_writing import write_columns
from skyvigil.reports.charts import Axis, Chart
from skyvigil.reports.pages import write_page

_MAX_PRINTED_JOBS = 10
# A swept key gets a logarithmic axis if its largest value exceeds its smallest by this factor.
_LOG_AXIS_MIN_RATIO = 30
_LOG_AXIS_MARGIN_FACTOR = 1.3


def _build_charts(records: list[Record]) -> list[Chart]:
    """Plot the metric against the job number, and against each swept numeric key."""
    scored_records = [record for record in records if record.outcome.metric is not None]
    metrics = [record.outcome.metric or 0.0 for record in scored_records]
    job_options = [
        dict(override.partition("=")[::2] for override in record.what.split(" "))
        | {"job": record.name}
        for record in scored_records
    ]
    charts = []
    for key in job_options[0] if job_options else ():
        try:
            values = [float(options[key]) for options in job_options]
        except (KeyError, ValueError):
            continue
        axis = Axis.around(key, values)
        if 0 < _LOG_AXIS_MIN_RATIO * min(values) < max(values):
            margin = _LOG_AXIS_MARGIN_FACTOR
            axis = Axis(key, min(values) / margin, max(values) * margin, log=True)
        charts.append(Chart(axis, Axis.around("Metric", metrics), 280, 170).dots(values, metrics))
    return charts


def write_summary(
    staging_directory: Path, root: Path, command: Command, records: list[Record], is_survey: bool
) -> list[str]:
    """Write the ranked table and `index.html` of the jobs in `root`; return what to print."""
    ranked_records = sorted(records, key=lambda record: (bool(record.error), -record.score))
    failure_count = sum(bool(record.error) for record in records)
    noun, metric = ("fields", "tracklets") if is_survey else ("jobs", "metric")
    lines = [f"{len(records) - failure_count:,} {noun} finished, and {failure_count:,} failed."]
    if (best_checkpoint := root / ranked_records[0].name / "model.ckpt").exists():
        lines.append(f"The best checkpoint is {best_checkpoint}")
    rows = [
        (rank, record.name, record.what, record.outcome.metric, record.error)
        for rank, record in enumerate(ranked_records, 1)
    ]
    header = "rank", "folder", "field" if is_survey else "overrides", metric, "error"
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    write_columns(staging_directory / ("fields.csv" if is_survey else "sweep.csv"), columns)
    has_page = [
        not record.error and (root / record.name / "report.html").exists()
        for record in ranked_records
    ]
    write_page(
        staging_directory / "index.html",
        "skyvigil.cli.multirun",
        "index.html",
        title="A survey" if is_survey else f"A sweep of {command.task} {command.verb}".strip(),
        lines=lines,
        metric=metric,
        is_survey=is_survey,
        jobs=[
            (record, quote(os.fsencode(record.name)) * has_link)
            for record, has_link in zip(ranked_records, has_page, strict=True)
        ],
        charts=[] if is_survey else _build_charts(records),
    )
    scored_rows = [row for row in rows if row[3] is not None][:_MAX_PRINTED_JOBS]
    ranking_lines = [
        f"  {rank}. {value:.4g}  {name if is_survey else f'job {name}: {description}'}"
        for rank, name, description, value, _ in scored_rows
    ]
    return [lines[0], *ranking_lines, *lines[1:]]
