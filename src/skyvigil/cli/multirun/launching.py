"""Launching jobs through Hydra's sweepers and launchers, each with its own output directory."""

import multiprocessing
import tempfile
import traceback
import warnings
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig

from skyvigil.cli.arguments import Command
from skyvigil.cli.composing import (
    convert_to_settings,
    qualify_overrides,
    select_sweep_overrides,
    translate_hydra_errors,
)
from skyvigil.cli.jobs import is_nonzero_rank, run_job
from skyvigil.cli.multirun.plugins import build_plugin_overrides, tolerate_lost_jobs, uses_plugin
from skyvigil.cli.records import RECORD_NAME, Record, fingerprint_job
from skyvigil.cli.resuming import read_unfinished_run
from skyvigil.cli.terminal import escape_unencodable_output
from skyvigil.engine.settings import CONF, Settings
from skyvigil.io.errors import UserError

_KILLED_MESSAGE = "The job was killed, possibly by a memory or time limit."
_MAX_ATTEMPTS = 2


@dataclass
class Job:
    """The callable that a launcher runs, possibly in another process. It writes a report file."""

    command: Command
    root: Path
    report_directory: Path
    swept_keys: list[str]
    fields: dict[str, list[Path]]

    def _run_or_resume(self, command: Command, settings: Settings, record: Record) -> Record:
        output_directory = self.root / record.name
        job_identity = {"name": record.name, "what": record.what, "inputs": record.inputs}
        settings = settings | {"job": job_identity}
        if not settings["overwrite"]:
            if (output_directory / RECORD_NAME).exists():
                stored_record = Record.read_file(output_directory / RECORD_NAME)
                if (stored_record.what, stored_record.inputs) == (record.what, record.inputs):
                    return stored_record
            stored_run = read_unfinished_run(output_directory)
            if stored_run and stored_run["settings"].get("job") == job_identity:
                settings["resume"] = str(output_directory)
        try:
            return replace(record, outcome=run_job(command, settings, output_directory))
        except (UserError, OSError) as error:
            return replace(record, error=str(error))
        except Exception as error:
            traceback.print_exc()
            return replace(record, error=f"{type(error).__name__}: {error}")

    def _claim_attempt(self, report_path: Path) -> bool:
        """Count an attempt and return True, unless the job has ended or reached `_MAX_ATTEMPTS`."""
        attempts_path = report_path.with_suffix(".tries")
        attempt_count = len(attempts_path.read_bytes()) if attempts_path.exists() else 0
        if attempt_count and (
            attempt_count >= _MAX_ATTEMPTS or Record.read_file(report_path).error != _KILLED_MESSAGE
        ):
            return False
        with suppress(FileNotFoundError):
            attempts_path.write_bytes(b"." * (attempt_count + 1))
        return True

    def count_attempts(self) -> int:
        return sum(path.stat().st_size for path in self.report_directory.glob("*.tries"))

    def __call__(self, config: DictConfig) -> float:
        escape_unencodable_output()
        start_methods = multiprocessing.get_all_start_methods()
        if multiprocessing.get_start_method() not in start_methods:
            # joblib's workers set a custom start method, which ranks and loaders do not support.
            multiprocessing.set_start_method(start_methods[0], force=True)
        hydra, command = HydraConfig.get(), self.command
        settings = convert_to_settings(command, config)
        task_overrides = [override.rpartition("@")[2] for override in hydra.overrides.task]
        description = " ".join(
            override for override in task_overrides if override.partition("=")[0] in self.swept_keys
        )
        record = Record(str(hydra.job.num), description)
        if self.fields:
            record.name = record.what = list(self.fields)[settings.pop("field_number")]
            command = replace(command, paths=self.fields[record.name])
        record.inputs = fingerprint_job(command)
        if is_nonzero_rank(settings):
            return self._run_or_resume(command, settings, record).score
        report_path = self.report_directory / f"{hydra.job.num}.json"
        if not self._claim_attempt(report_path):
            return Record.read_file(report_path).score
        # A cluster's job can outlive the command that waits for its report.
        with suppress(FileNotFoundError):
            replace(record, error=_KILLED_MESSAGE).write_file(report_path)
        record = self._run_or_resume(command, settings, record)
        with suppress(FileNotFoundError):
            record.write_file(report_path)
        summary_lines = [f"failed: {record.error}"] if record.error else record.outcome.summary
        title = record.name if self.fields else f"Job {record.name}: {description}"
        print(title, *(f"  {line}" for line in summary_lines), sep="\n", flush=True)
        return record.score


def _quote_path(path: Path) -> str:
    return QuotedString(str(path).replace("${", r"\${"), Quote.single).with_quotes()


def _run_multirun(job: Job, overrides: list[str]) -> None:
    """Run Hydra's multirun. A killed worker breaks joblib's pool, so relaunch the other jobs."""
    version.setbase("1.3")
    while True:
        initial_attempt_count = job.count_attempts()
        try:
            hydra = Hydra.create_main_hydra2("skyvigil", create_config_search_path(str(CONF)))
            with warnings.catch_warnings(), translate_hydra_errors(job.command.overrides):
                warnings.simplefilter("ignore", FutureWarning)
                hydra.multirun(job.command.config_name, job, overrides, False)
            return
        except BrokenExecutor:
            if job.count_attempts() == initial_attempt_count or uses_plugin(job.command, "optuna"):
                raise
        finally:
            GlobalHydra.instance().clear()


def launch_jobs(
    command: Command, root: Path, fields: dict[str, list[Path]], records: list[Record]
) -> None:
    """Run the command's sweep, or a job for each of `fields`. A failure ends only that job.

    The record of each job that ends is appended to `records`, even if the launch is interrupted.
    """
    overrides = command.overrides + build_plugin_overrides(command)
    swept_keys = [override.partition("=")[0] for override in select_sweep_overrides(overrides)]
    overrides = qualify_overrides(
        command, overrides + [f"+field_number=range({len(fields)})"] * bool(fields)
    )
    overrides += ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.job.name=skyvigil"]
    overrides += ["hydra.output_subdir=null", "hydra.job.chdir=false"]
    if uses_submitit := uses_plugin(command, "submitit"):
        log_directory = root.absolute() / ".submitit/%j"
        overrides.append(f"hydra.launcher.submitit_folder={_quote_path(log_directory)}")
    lost_job_ids: list[str] = []
    # Inside the output directory, which every node of a cluster can access.
    with tempfile.TemporaryDirectory(prefix=".launch-", dir=root) as report_directory:
        job = Job(command, root, Path(report_directory).absolute(), swept_keys, fields)
        failures = []
        try:
            with tolerate_lost_jobs(lost_job_ids) if uses_submitit else nullcontext():
                _run_multirun(
                    job, [*overrides, f"hydra.sweep.dir={_quote_path(job.report_directory)}"]
                )
        except UserError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            failures.append(f"The sweeper or the launcher stopped: {cause}")
        finally:
            report_paths = sorted(
                job.report_directory.glob("*.json"), key=lambda path: int(path.stem)
            )
            records += map(Record.read_file, report_paths)
    if len(lost_job_ids) > sum(record.error == _KILLED_MESSAGE for record in records):
        failures.append(
            f"Not all of the jobs {', '.join(lost_job_ids)} started. See {root / '.submitit'}."
        )
    records += [Record("", "the launcher", error=failure) for failure in failures]
