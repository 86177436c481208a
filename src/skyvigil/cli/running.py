"""A command as one job, a sweep, or a survey of many fields."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skyvigil.cli.arguments import Command
from skyvigil.cli.jobs import compose_settings, is_nonzero_rank, parse_fail_on, run_job
from skyvigil.cli.resuming import restore_command
from skyvigil.io.errors import UserError
from skyvigil.io.output import Outcome, create_dated_directory

EXIT_JOB_FAILED, EXIT_FINDINGS = 2, 3


@contextmanager
def _reserve_output_directory(command: Command) -> Iterator[Path]:
    out = command.verbatim.get("out") or command.verbatim.get("resume")
    root = Path(out).expanduser() if out else create_dated_directory(command.label)
    existed_before = bool(out) and root.exists()
    try:
        yield root
    finally:
        if not existed_before and root.is_dir() and not any(root.iterdir()):
            root.rmdir()


def _find_survey_fields(command: Command) -> dict[str, list[Path]]:
    """Return the frames of each field of a survey; empty if the command is not a survey."""
    if (command.task, command.verb) != ("neo", "predict"):
        return {}
    from skyvigil.engine.settings import resolve_settings
    from skyvigil.neo.data.survey import find_fields

    # The overrides may be a sweep, which cannot be composed; only the key's presence matters.
    overrides = dict(override.lstrip("+").partition("=")[::2] for override in command.overrides)
    cadence_s = overrides.get("cadence_s", "null")
    settings = resolve_settings(command.config_name, command.verbatim)
    if cadence_s != "null":
        settings |= {"cadence_s": cadence_s, "times": None}
    return find_fields(command.paths, settings)


def _report_findings(outcomes: list[Outcome], fail_on_names: list[str]) -> int:
    counts = {
        name: sum(outcome.findings.get(name, 0) for outcome in outcomes) for name in fail_on_names
    }
    for name, count in counts.items():
        if count:
            print(f"skyvigil: fail_on={name}: {count:,} found.", file=sys.stderr)
    return EXIT_FINDINGS * any(counts.values())


def run_command(command: Command) -> int:
    """Run the command, print its summary, and return the exit code."""
    fail_on_names = parse_fail_on(command)
    with _reserve_output_directory(command) as root:
        if command.verbatim.get("resume"):
            command, settings = restore_command(command)
        elif (fields := _find_survey_fields(command)) or command.multirun:
            from skyvigil.cli.multirun.batch import run_batch  # Hydra is slow to import.

            records = run_batch(command, root, fields)
            findings_exit_code = _report_findings(
                [record.outcome for record in records], fail_on_names
            )
            return findings_exit_code or EXIT_JOB_FAILED * any(record.error for record in records)
        elif any(override.lstrip("+").startswith("hydra") for override in command.overrides):
            raise UserError("Hydra's sweepers and launchers need -m.")
        else:
            settings = compose_settings(command)
        outcome = run_job(command, settings, root)
    if not is_nonzero_rank(settings):
        print(*outcome.summary, f"Results are in {root}", sep="\n")
    return _report_findings([outcome], fail_on_names)
