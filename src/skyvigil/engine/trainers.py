"""The Lightning trainer that the `trainer` group configures, and the ranks that it runs on."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import lightning
import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning

from skyvigil.engine.settings import Choice, Settings, is_ranked
from skyvigil.io.errors import UserError

Value = TypeVar("Value")
# Trainer options for a run in the current process, at full precision.
SINGLE_PROCESS_OPTIONS: dict[str, Any] = {
    "devices": 1,
    "num_nodes": 1,
    "strategy": "auto",
    "precision": "32-true",
}
_RULES = {
    "strategy": Choice(("auto", "ddp_spawn", "ddp")),
    "precision": Choice(("32-true", 32, "bf16-mixed", "16-mixed")),
}


def _get_lightning_loggers() -> list[logging.Logger]:
    names = "lightning.pytorch", "lightning.fabric", "torch.multiprocessing.spawn"
    return [logging.getLogger(name) for name in names]


def silence_lightning() -> None:
    for logger in _get_lightning_loggers():
        logger.setLevel(logging.ERROR)
    warnings.simplefilter("ignore", PossibleUserWarning)
    ignored_messages = "LeafSpec|with no optimizer|returned `None`|exists and is not empty"
    warnings.filterwarnings("ignore", message=f".*({ignored_messages})")


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Suppress Lightning's banner and its data loader warnings, which users cannot act on."""
    levels = [logger.level for logger in _get_lightning_loggers()]
    try:
        with warnings.catch_warnings():
            silence_lightning()
            yield
    except SystemExit as system_exit:
        # Lightning turns an interrupt into an exit.
        raise KeyboardInterrupt from system_exit
    finally:
        for logger, level in zip(_get_lightning_loggers(), levels, strict=True):
            logger.setLevel(level)


def build_trainer(
    settings: Settings, device: torch.device, plugins: Sequence[object] = (), **options: object
) -> lightning.Trainer:
    config = settings["trainer"] | options
    if config.get("accelerator", device.type) != device.type:
        raise UserError("This trainer= needs a GPU, but the device is the CPU. Omit trainer=.")
    for key, rule in _RULES.items():
        rule.check(f"trainer.{key}", config[key])
    if not is_ranked({"trainer": config}):
        if config["num_nodes"] != 1:
            raise UserError(
                f"trainer.num_nodes={config['num_nodes']} requires trainer=nodes, "
                "under srun or torchrun."
            )
        # Lightning's default strategy would rerun the entire command in each process.
        options |= {"strategy": "ddp_spawn"} if config["devices"] != 1 else {}
        # With SLURM's environment, each process that Lightning spawns would assume rank 0.
        plugins = [*plugins, LightningEnvironment()]
    try:
        create_trainer = instantiate(settings["trainer"], _partial_=True, _convert_="all")
        trainer = create_trainer(accelerator=device.type, plugins=list(plugins), **options)
    except (InstantiationException, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The trainer's settings are invalid: {error}") from error
    return cast(lightning.Trainer, trainer)


def describe_single_process_step(settings: Settings, step_description: str) -> list[str]:
    """Return a note that a step runs in one process, if `trainer=` requests several."""
    is_multiprocess = settings["trainer"]["devices"] != 1 or settings["trainer"]["num_nodes"] != 1
    return [f"{step_description} in one process, whatever trainer= says."] * is_multiprocess


def join_process_group(settings: Settings, device: torch.device) -> None:
    """Join the process group that srun or torchrun started, and select this rank's GPU."""
    with suppress_lightning_messages():
        strategy: Any = build_trainer(settings, device).strategy
        if not strategy.cluster_environment.creates_processes_externally:
            raise UserError("trainer=nodes needs srun or torchrun. Otherwise, use trainer=ddp.")
        strategy.setup_environment()


def broadcast_from_rank_zero(value: Value, settings: Settings) -> Value:
    """Return rank 0's `value`. GPU rounding could otherwise make the ranks diverge."""
    values = [value]
    if is_ranked(settings) and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(values)
    return values[0]
