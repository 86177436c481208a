"""Running the remaining jobs of a sweep or a survey, and summarising their results."""

import sys
from dataclasses import replace
from pathlib import Path

from skyvigil.cli.arguments import Command
from skyvigil.cli.composing import select_sweep_overrides
from skyvigil.cli.multirun import ranking
from skyvigil.cli.multirun.launching import launch_jobs
from skyvigil.cli.multirun.plugins import uses_plugin
from skyvigil.cli.records import RECORD_NAME, Record, fingerprint_job
from skyvigil.io.errors import UserError
from skyvigil.io.manifest import MANIFEST_NAME
from skyvigil.io.output import (
    PROGRESS,
    Outcome,
    check_replaceable,
    create_earlier_run_error,
    lock_output_directory,
    remove_results,
    stage_results,
    write_bytes_atomically,
)

_SWEEP_NAMES = ("index.html", "sweep.csv")
_SURVEY_NAMES = ("index.html", "fields.csv", "tracklets.csv")
# Holds a grid's fingerprint until all its jobs have finished.
_UNFINISHED_MARKER = ".unfinished"

Fields = dict[str, list[Path]]


def _read_finished_records(command: Command, root: Path, fields: Fields) -> list[Record]:
    record_paths = [root / name / RECORD_NAME for name in fields]
    records = [Record.read_file(path) for path in record_paths if path.exists()]
    for record in records:
        if record.inputs != fingerprint_job(replace(command, paths=fields[record.name])):
            raise UserError(
                f"{root / record.name} came from other frames or options. Delete it, choose "
                "another out=, or add overwrite=true to redo every field."
            )
    if records:
        print(f"{len(records):,} of the {len(fields):,} fields were finished earlier.")
    return records


def _refuse_other_results(command: Command, root: Path, is_survey: bool) -> None:
    marker_path = root / _UNFINISHED_MARKER
    if (
        not is_survey
        and marker_path.exists()
        and marker_path.read_text() == fingerprint_job(command)
    ):
        print("Resuming the unfinished sweep.")
        return
    if not is_survey and any(root.glob(f"*/{RECORD_NAME}")):
        raise create_earlier_run_error(root, "a sweep that is finished or had other files or keys")
    if (root / MANIFEST_NAME).exists():
        raise create_earlier_run_error(root, "an earlier run's results")


def _fail_outdated_jobs(command: Command, records: list[Record]) -> None:
    """Mark jobs whose inputs have since changed as failed, to exclude them from the ranking."""
    fingerprint = fingerprint_job(command)
    if len({record.inputs for record in records if not record.error}) > 1:
        for record in records:
            if not record.error and record.inputs != fingerprint:
                record.outcome = Outcome()
                record.error = "The input files changed during the sweep. Add overwrite=true."


def _write_batch_summary(
    command: Command, root: Path, records: list[Record], is_survey: bool
) -> None:
    names = sorted(record.name for record in records if not record.error)
    with stage_results(root, command.label, True, command.inputs) as staging_directory:
        lines = ranking.write_summary(staging_directory, root, command, records, is_survey)
        if is_survey:
            from skyvigil.neo.data.survey import join_tracklets

            join_tracklets(staging_directory / "tracklets.csv", [root / name for name in names])
    print(*lines, f"Results are in {root}", sep="\n")


def run_batch(command: Command, root: Path, fields: Fields) -> list[Record]:
    """Run the sweep, or each of `fields`; then write and print the ranking."""
    if fields and select_sweep_overrides(command.overrides):
        raise UserError("A survey takes one value of each key. Sweep on one of its fields.")
    with lock_output_directory(root):
        check_replaceable(root, _SURVEY_NAMES if fields else _SWEEP_NAMES, True, command.inputs)
        return _run_remaining_jobs(command, root, fields)


def _run_remaining_jobs(command: Command, root: Path, fields: Fields) -> list[Record]:
    is_overwriting = "overwrite=true" in map(str.lower, command.overrides)
    records = [] if is_overwriting else _read_finished_records(command, root, fields)
    if not is_overwriting and not records:
        _refuse_other_results(command, root, bool(fields))
    finished_names = {record.name for record in records}
    remaining_fields = {name: files for name, files in fields.items() if name not in finished_names}
    marker_path = root / _UNFINISHED_MARKER
    if not fields and not uses_plugin(command, "optuna"):
        write_bytes_atomically(marker_path, fingerprint_job(command).encode())
    try:
        if remaining_fields or not fields:
            launch_jobs(command, root, remaining_fields, records)
    except KeyboardInterrupt:
        if successful_records := [record for record in records if not record.error]:
            _write_batch_summary(command, root, successful_records, bool(fields))
        if uses_plugin(command, "submitit"):
            print("skyvigil: submitted jobs continue until you cancel them.", file=sys.stderr)
        if not uses_plugin(command, "optuna"):
            print("skyvigil: to resume, rerun without overwrite=true.", file=sys.stderr)
        raise
    except UserError:
        if not any(root.glob("*/")):
            marker_path.unlink(missing_ok=True)
        raise
    if not fields:
        _fail_outdated_jobs(command, records)
    successful_names = {record.name for record in records if not record.error}
    if len(successful_names) == len(records) or not (
        successful_names or any(root.glob(f"*/{PROGRESS}"))
    ):
        marker_path.unlink(missing_ok=True)
    if not successful_names:
        raise UserError(f"No job finished. First error: {records[0].error if records else 'none'}")
    for record_path in list(root.glob(f"*/{RECORD_NAME}")) if is_overwriting else ():
        if record_path.parent.name not in successful_names:
            remove_results(record_path.parent, command.label, command.inputs)
    _write_batch_summary(command, root, records, bool(fields))
    return records
