"""Default overrides and workarounds for Hydra's sweeper and launcher plugins."""

import importlib.util
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.core.utils import JobReturn, JobStatus

from skyvigil.cli.arguments import Command
from skyvigil.cli.composing import select_sweep_overrides
from skyvigil.engine.settings import CONF
from skyvigil.io.errors import UserError

_PLUGIN_MODULES = {
    "optuna": "hydra_optuna_sweeper",
    "joblib": "hydra_joblib_launcher",
    "submitit": "hydra_submitit_launcher",
}
# Each job holds torch and its data, so one job per core would exhaust the memory.
_MAX_PARALLEL_JOBS = 4


def uses_plugin(command: Command, plugin: str) -> bool:
    prefixes = ("hydra/sweeper=", "hydra/launcher=")
    return any(
        override.startswith(prefixes) and plugin in override for override in command.overrides
    )


def _read_search_space(command: Command) -> dict[str, str]:
    spaces = yaml.safe_load((CONF / command.task / "space.yaml").read_text("utf-8"))
    # With a checkpoint, `evaluate` does not train, so training parameters cannot be searched.
    is_trained = command.verb == "evaluate" and command.verbatim.get("checkpoint")
    if command.verb not in spaces or (is_trained and spaces[command.verb] == spaces["train"]):
        raise UserError("Optuna has no search space. Specify one, as in 'key=interval(1,2)'.")
    return dict(spaces[command.verb])


def build_plugin_overrides(command: Command) -> list[str]:
    """Return the overrides that the selected plugins require and the user has not given."""
    user_overrides = dict(override.partition("=")[::2] for override in command.overrides)
    for name, module in _PLUGIN_MODULES.items():
        if uses_plugin(command, name) and not (
            importlib.util.find_spec("hydra_plugins")
            and importlib.util.find_spec(f"hydra_plugins.{module}")
        ):
            raise UserError(f"Hydra's {name} plugin is not installed. Install skyvigil[sweeps].")
    defaults: dict[str, Any] = {}
    if uses_plugin(command, "optuna"):
        importlib.import_module("optuna.logging").set_verbosity(logging.WARNING)
        if not command.verb or command.verb in ("simulate", "export"):
            raise UserError("This verb gives no metric for Optuna to search on.")
        defaults = {"hydra.sweeper.direction": "maximize", "hydra.sweeper.sampler.seed": 0}
        if not select_sweep_overrides(command.overrides) and not any(
            "hydra.sweeper.params" in key for key in user_overrides
        ):
            defaults |= _read_search_space(command)
        if "hydra/sweeper/sampler" in user_overrides:
            del defaults["hydra.sweeper.sampler.seed"]
    if uses_plugin(command, "joblib"):
        defaults["hydra.launcher.n_jobs"] = min(_MAX_PARALLEL_JOBS, os.cpu_count() or 1)
    return [f"{key}={value}" for key, value in defaults.items() if key not in user_overrides]


@contextmanager
def tolerate_lost_jobs(lost_job_ids: list[str]) -> Iterator[None]:
    """Append killed or cancelled submitit jobs to `lost_job_ids`, and wait for the others.

    Hydra's submitit launcher stops waiting at the first such job, and has no hook to change that.
    """
    from submitit.core.core import Job
    from submitit.core.utils import UncompletedJobError

    get_original_results = Job.results

    def get_results(job: Any) -> list[Any]:
        try:
            return get_original_results(job)
        except UncompletedJobError:
            lost_job_ids.append(job.job_id)
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=-math.inf)]

    setattr(Job, "results", get_results)  # noqa: B010
    try:
        yield
    finally:
        setattr(Job, "results", get_original_results)  # noqa: B010
