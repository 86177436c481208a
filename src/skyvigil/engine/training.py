"""The training loop of a network: distributed ranks, logging, and a resumable state."""

import atexit
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from skyvigil.engine.archives import CorruptArchiveError, load_tensors, save_tensors
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.engine.trainers import (
    SINGLE_PROCESS_OPTIONS,
    build_trainer,
    silence_lightning,
    suppress_lightning_messages,
)
from skyvigil.io.errors import UserError
from skyvigil.io.output import PROGRESS

_RULES: dict[str, Number | Choice] = {"save_every_s": Number(0, 1e6), "tensorboard": Choice()}
_LOGGED_STEPS = 1000
# Trainer options that users cannot set: each step is one batch, and the task sets the step count.
_RESERVED_TRAINER_OPTIONS = (
    "max_steps",
    "max_epochs",
    "limit_train_batches",
    "accumulate_grad_batches",
    "max_time",
    "fast_dev_run",
)
_USER_FACING_ERROR = re.compile(
    r"^[\w.]*(?:UserError|OSError|PermissionError|MemoryError): (.*)", re.M
)


def create_step_generator(seed: int, step: int, rank: int, device: Any = "cpu") -> torch.Generator:
    """Create the random generator for one step on one rank."""
    return torch.Generator(device).manual_seed(hash((seed, step, rank)) % 2**32)


def load_training_state(path: Path) -> Any:
    try:
        return load_tensors(path)
    except CorruptArchiveError as error:
        raise UserError(f"{path} is damaged. Train again with overwrite=true.") from error


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Writes states atomically. Lightning copies from a temporary file, which a kill truncates."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_tensors(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> Any:
        return load_training_state(Path(path))


class SteppedModule(lightning.LightningModule):
    """A module that trains for `steps` steps.

    A batch must depend only on its step and its rank, so that ranks receive different data and a
    resumed run equals an uninterrupted one.
    """

    losses: Tensor  # (steps,) means over the ranks

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.progress, self.creator_pid = steps, Path(), os.getpid()
        # A buffer is saved with a checkpoint, and is returned from spawned processes.
        self.register_buffer("losses", torch.zeros(steps))

    def batches(self, steps: range, rank: int, ranks: int) -> Iterable[Any]:
        raise NotImplementedError

    def loss(self, batch: Any, step: int) -> Tensor:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # A spawned rank begins by unpickling its module, outside any `suppress_lightning_messages`.
        if os.getpid() != self.creator_pid:
            silence_lightning()
            # If a rank has failed, Lightning's handler would contact ranks that have exited.
            atexit.register(signal.signal, signal.SIGTERM, signal.SIG_DFL)

    def train_dataloader(self) -> Iterable[Any]:
        steps = range(self.trainer.global_step, self.steps)
        return _UnsizedIterable(self.batches(steps, self.global_rank, self.trainer.world_size))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        step = self.global_step
        loss = self.loss(batch, step)
        self.losses[step] = self.trainer.strategy.reduce(loss.detach().clone(), reduce_op="mean")
        if step % (1 + self.steps // _LOGGED_STEPS) == 0:
            for logger in self.loggers:
                logger.log_metrics({"loss": float(self.losses[step])}, step)
        return loss


class _UnsizedIterable:
    """Hides a loader's length: Lightning would count a resumed loader's batches from step 0."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _build_persistence_options(state_directory: Path, settings: Settings) -> dict[str, object]:
    """Return the trainer options that write logs and the training state to `state_directory`."""
    # A resumed run logs to a new version, since the logger would erase an existing one.
    version = f"csv_{len(list(state_directory.glob('csv_*')))}"
    loggers: list[Logger] = [CSVLogger(state_directory, "", version, flush_logs_every_n_steps=1)]
    if settings["tensorboard"]:
        try:
            loggers.append(
                TensorBoardLogger(state_directory, "", "tensorboard", default_hp_metric=False)
            )
        except ModuleNotFoundError as error:
            raise UserError("tensorboard=true needs `pip install tensorboardX`.") from error
    save_interval = timedelta(seconds=settings["save_every_s"])
    checkpoint_callback = ModelCheckpoint(
        state_directory, "last", train_time_interval=save_interval, enable_version_counter=False
    )
    return {"logger": loggers, "callbacks": [checkpoint_callback], "enable_checkpointing": True}


def fit_module(
    module: SteppedModule,
    settings: Settings,
    device: torch.device,
    name: str | None,
    **options: object,
) -> None:
    """Train `module` as `trainer=` specifies, or in this process only if `name` is None.

    A `train` with an `out` writes its logs and state to `out/progress/name`, for `resume`.
    """
    validate_options(settings, _RULES)
    for key in settings["trainer"].keys() & _RESERVED_TRAINER_OPTIONS:
        raise UserError(
            f"trainer.{key} does not apply. --help lists the keys for length and batch."
        )
    resume_path = None
    options |= {"enable_progress_bar": sys.stderr.isatty()} if name else SINGLE_PROCESS_OPTIONS
    if name and settings["out"] and "resume" in settings:
        module.progress = Path(settings["out"], PROGRESS, name).absolute()
        options |= _build_persistence_options(module.progress, settings)
        last_state_path = module.progress / "last.ckpt"
        resume_path = last_state_path if settings["resume"] and last_state_path.exists() else None
    options |= {"max_steps": module.steps, "max_epochs": -1, "use_distributed_sampler": False}
    try:
        with suppress_lightning_messages():
            trainer = build_trainer(settings, device, [_AtomicCheckpointIO()], **options)
            try:
                trainer.fit(module, ckpt_path=resume_path)
            finally:
                # Only an interrupt from a terminal also reaches the spawned ranks.
                for process in getattr(trainer.strategy.launcher, "procs", ()):
                    process.kill()
                    process.join()
    except ProcessExitedException as error:
        raise UserError(f"Training stopped: {error}. It may have run out of memory.") from error
    except ProcessRaisedException as error:
        if causes := _USER_FACING_ERROR.findall(str(error)):
            raise UserError(f"Rank {error.error_index} failed: {causes[-1]}") from error
        raise
    module.to(device)
