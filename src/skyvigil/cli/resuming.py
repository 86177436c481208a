"""The training state in `out/progress`, which persists if the process is killed."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import yaml

from skyvigil.cli.arguments import PATH_KEYS, Command
from skyvigil.cli.records import fingerprint_inputs
from skyvigil.engine.settings import Settings
from skyvigil.io.errors import UserError
from skyvigil.io.output import PROGRESS, PROGRESS_MARKER

_STATE_PATTERN = "*/last.ckpt"


def read_unfinished_run(directory: Path) -> Settings | None:
    """Read the command, paths and settings of the unfinished training in `directory`, if any."""
    path = directory / PROGRESS / PROGRESS_MARKER
    return yaml.safe_load(path.read_text(encoding="utf-8")) if path.is_file() else None


def restore_command(command: Command) -> tuple[Command, Settings]:
    """Return the command and the settings of the run that `resume=` names."""
    directory = Path(str(command.verbatim["resume"])).expanduser()
    if command.paths or command.overrides or command.multirun or len(command.verbatim) > 1:
        raise UserError(
            "resume= uses the stored paths and options of the run. Remove all other arguments."
        )
    if not (stored_run := read_unfinished_run(directory)):
        raise UserError(f"{directory} holds no unfinished run to resume.")
    if stored_run["command"] != command.config_name:
        raise UserError(
            f"{directory} holds an unfinished run of another task: {stored_run['command']}, not "
            f"{command.config_name}."
        )
    paths = [Path(path) for path in stored_run["paths"]]
    keyed_paths = {
        key: stored_run["settings"][key] for key in PATH_KEYS if stored_run["settings"].get(key)
    }
    command = replace(command, paths=paths, verbatim=command.verbatim | keyed_paths)
    if "inputs" in stored_run and stored_run["inputs"] != fingerprint_inputs(command):
        raise UserError(
            f"The input files of the run in {directory} have changed since it started. "
            "Restore them, or train again with overwrite=true."
        )
    return command, stored_run["settings"] | {"resume": str(directory)}


def _back_up_earlier_state(
    settings: Settings, state_directory: Path, backup_directory: Path
) -> None:
    """Move an earlier training state to `backup_directory`, or raise if it must be kept."""
    if any(state_directory.glob(_STATE_PATTERN)) and not settings["overwrite"]:
        raise UserError(
            f"{state_directory.parent} holds an unfinished run. Continue it with "
            f"resume={state_directory.parent}, choose another out=, or add overwrite=true."
        )
    if (state_directory / PROGRESS_MARKER).exists():
        state_directory.rename(backup_directory)
    elif state_directory.exists():
        raise UserError(
            f"{state_directory} exists and is not a skyvigil "
            "training state. Remove it, or change out=."
        )


def _create_state_directory(command: Command, settings: Settings, state_directory: Path) -> None:
    def make_absolute(path: str | Path) -> str:
        return str(Path(path).expanduser().absolute())

    keyed_paths = {key: make_absolute(settings[key]) for key in PATH_KEYS if settings.get(key)}
    paths = list(map(make_absolute, command.paths))
    stored_run = {
        "command": command.config_name,
        "paths": paths,
        "settings": settings | keyed_paths,
    }
    stored_run["inputs"] = fingerprint_inputs(command)
    state_directory.mkdir()
    (state_directory / PROGRESS_MARKER).write_text(
        yaml.safe_dump(stored_run, sort_keys=False), encoding="utf-8"
    )


@contextmanager
def manage_training_state(
    command: Command, settings: Settings, staging_directory: Path
) -> Iterator[None]:
    """Keep the training state if the block fails; otherwise move its logs to the results."""
    state_directory, backup_directory = (
        Path(settings["out"], PROGRESS),
        staging_directory / ".earlier",
    )
    if not settings["resume"]:
        _back_up_earlier_state(settings, state_directory, backup_directory)
    try:
        if not settings["resume"]:
            _create_state_directory(command, settings, state_directory)
        yield
    except BaseException:
        if any(state_directory.glob(_STATE_PATTERN)):
            print(f"skyvigil: continue with resume={state_directory.parent}", file=sys.stderr)
        else:
            shutil.rmtree(state_directory, ignore_errors=True)
            # Restore the state that overwrite=true would have replaced.
            if backup_directory.exists():
                backup_directory.rename(state_directory)
        raise
    shutil.rmtree(backup_directory, ignore_errors=True)
    for path in [state_directory / PROGRESS_MARKER, *state_directory.glob("*/*.ckpt")]:
        path.unlink()
    if any(state_directory.iterdir()):
        state_directory.replace(staging_directory / "training_logs")
    else:
        state_directory.rmdir()
