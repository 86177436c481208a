"""Running one job, which writes to its output directory."""

import importlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import torch
import yaml

from skyvigil import TASKS
from skyvigil.cli.arguments import Command
from skyvigil.cli.records import RECORD_NAME, Record
from skyvigil.cli.resuming import manage_training_state
from skyvigil.engine.checkpoint import report_incomplete_checkpoint
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import (
    Choice,
    Number,
    Settings,
    is_ranked,
    resolve_settings,
    validate_options,
)
from skyvigil.io.errors import UserError, reject_paths
from skyvigil.io.manifest import CONFIG_NAME
from skyvigil.io.name_lists import parse_name_list
from skyvigil.io.output import Outcome, stage_results

_RULES: dict[str, Number | Choice] = {
    "overwrite": Choice(),
    "seed": Number(0, 2**32 - 1, whole=True),
}
FINDINGS = {
    "neo": ("tracklet", "new"),
    "health": ("fault", "unknown"),
    "pol": ("node", "burn"),
    "flight": ("outside",),
}
# By verb or label: the files of long jobs, whose conflicts are refused before the work starts.
_OUTPUT_NAMES = {
    "train": ("model.ckpt", "metrics.json", "report.html"),
    "evaluate": ("metrics.json", "report.html"),
    "predict": ("report.html",),
    "flight-train": ("flights.csv",),
    "health-train": ("actions.csv",),
}


def compose_settings(command: Command) -> Settings:
    """Compose the settings of a single job."""
    if command.verb == "predict" and not command.overrides:
        # The most common command has no overrides to compose, and Hydra takes 0.5 s to start.
        return resolve_settings(command.config_name, command.verbatim)
    from skyvigil.cli.composing import compose_job

    return compose_job(command)


def parse_fail_on(command: Command) -> list[str]:
    """Return the validated finding names in `fail_on=`."""
    names = parse_name_list(command.verbatim.get("fail_on")) or []
    for name in names:
        Choice(FINDINGS[command.task]).check("fail_on", name)
    return names


def _call_verb(command: Command, settings: Settings, output_directory: Path) -> Outcome:
    resolved_config = {"paths": [str(path) for path in command.paths], **settings}
    resolved_config.pop("job", None)
    text = yaml.safe_dump(resolved_config, sort_keys=False, allow_unicode=True)
    (output_directory / CONFIG_NAME).write_text(text, encoding="utf-8", errors="replace")
    if command.task == "demo":
        return _run_demo(command, settings, output_directory)
    verb_function = getattr(importlib.import_module(f"skyvigil.{command.task}.api"), command.verb)
    with report_incomplete_checkpoint(command.get_keyed_file("checkpoint")):
        return cast(Outcome, verb_function(command.paths, settings, output_directory))


def _run_demo(command: Command, settings: Settings, output_directory: Path) -> Outcome:
    reject_paths("The demo", command.paths)
    common_overrides = [f"{key}={settings[key]}" for key in ("device", "seed")]
    summary = []

    def run_step(
        task: str,
        verb: str,
        name: str,
        paths: list[Path],
        overrides: Sequence[str] = (),
        **verbatim: str,
    ) -> Path:
        job = Command(task, verb, paths, [*common_overrides, *overrides], dict(verbatim))
        step_directory = output_directory / task / name
        # Each step has a manifest, which distinguishes simulated data from results.
        with stage_results(step_directory, job.label, overwrite=False) as staging_directory:
            outcome = _call_verb(job, compose_settings(job), staging_directory)
        summary.append(f"{task} {verb}, in {Path(task, name)}:")
        summary.extend(f"  {line}" for line in outcome.summary)
        return step_directory

    for task in TASKS:
        importlib.import_module(f"skyvigil.{task}.api").demo(
            lambda *args, task=task, **kwargs: run_step(task, *args, **kwargs)
        )
    return Outcome(summary)


def is_nonzero_rank(settings: Settings) -> bool:
    """Whether torchrun or srun started this process as a training rank other than rank 0."""
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0"))
    return is_ranked(settings) and rank != "0"


def _run_staged_job(command: Command, settings: Settings, output_directory: Path) -> Outcome:
    if is_nonzero_rank(settings):
        with tempfile.TemporaryDirectory() as temporary_directory:
            _call_verb(command, settings, Path(temporary_directory))
        return Outcome()
    expected_names = [
        CONFIG_NAME,
        *_OUTPUT_NAMES.get(command.verb, ()),
        *_OUTPUT_NAMES.get(command.label, ()),
    ]
    overwrite = settings["overwrite"]
    with stage_results(
        output_directory, command.label, overwrite, command.inputs, expected_names
    ) as staging_directory:
        is_resumable = "resume" in settings
        with (
            manage_training_state(command, settings, staging_directory)
            if is_resumable
            else nullcontext()
        ):
            outcome = _call_verb(command, settings, staging_directory)
        if "job" in settings:
            Record(**settings["job"], outcome=outcome).write_file(staging_directory / RECORD_NAME)
    return outcome


def run_job(command: Command, settings: Settings, output_directory: Path) -> Outcome:
    validate_options(settings, _RULES)
    device = choose_device(settings["device"])
    if is_ranked(settings):
        # Lightning is slow to import.
        from skyvigil.engine.trainers import broadcast_from_rank_zero, join_process_group

        join_process_group(settings, device)
        # Without out=, each rank has created a different dated directory.
        output_directory = broadcast_from_rank_zero(output_directory, settings)
    try:
        return _run_staged_job(command, settings | {"out": str(output_directory)}, output_directory)
    except (RuntimeError, MemoryError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_out_of_memory and "DefaultCPUAllocator" not in str(error):
            raise
        hint = "Use smaller inputs or batches" + ", or device=cpu" * (device.type != "cpu")
        raise UserError(f"The job ran out of memory. {hint}.") from error
