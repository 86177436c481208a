"""Splitting a command line into its task, verb, paths and overrides."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from skyvigil import TASKS
from skyvigil.engine.settings import CONF, read_documented_keys, resolve_settings
from skyvigil.io.errors import UserError, create_unknown_name_error

VERBS = ("simulate", "train", "predict", "evaluate", "export")
# The keys that name a file to read.
PATH_KEYS = (
    *("checkpoint", "labels", "dark", "flat", "times", "known"),
    *("actions", "objects", "predictions"),
)
# Paths and free text, which Hydra's grammar would split at commas or parse as numbers.
VERBATIM_KEYS = frozenset(
    {"out", "resume", *PATH_KEYS}
    | {"observatory", "submitter", "measurers", "observers", "telescope", "band", "catalog"}
    | {"site_source"}
    | {"target", "healthy", "group", "time", "ignore", "columns", "sheet", "missing"}
    | {"start", "fail_on", "state", "attitude", "controls"}
)


@dataclass
class Command:
    task: str = ""
    verb: str = ""
    paths: list[Path] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    verbatim: dict[str, str | None] = field(default_factory=dict)
    multirun: bool = False
    is_help_requested: bool = False

    @property
    def config_name(self) -> str:
        return f"{self.task}/{self.verb}" if self.verb else self.task

    @property
    def label(self) -> str:
        return self.config_name.replace("/", "-")

    def get_keyed_file(self, key: str) -> Path | None:
        """Return the file that the path key `key` names. A directory resolves to its checkpoint."""
        if not (text := self.verbatim.get(key)):
            return None
        path = Path(text).expanduser()
        return path / "model.ckpt" if path.is_dir() else path

    @property
    def inputs(self) -> list[Path]:
        return [*self.paths, *filter(None, map(self.get_keyed_file, PATH_KEYS))]


def list_verbs(task: str) -> list[str]:
    return [verb for verb in VERBS if (CONF / task / f"{verb}.yaml").exists()]


def _is_nested_key(key: str, command: Command) -> bool:
    """Whether `key` begins with a section of the config, as `trainer.devices` does."""
    return isinstance(resolve_settings(command.config_name, {}).get(key.partition(".")[0]), dict)


def parse_command(arguments: list[str]) -> Command:
    """Parse the arguments that follow `skyvigil`."""
    command = Command(
        multirun=bool({"-m", "--multirun"} & set(arguments)),
        is_help_requested=bool({"-h", "--help"} & set(arguments)) or not arguments,
    )
    positional_arguments = [
        argument for argument in arguments if argument not in ("-m", "--multirun", "-h", "--help")
    ]
    if positional_arguments:
        command.task = positional_arguments.pop(0)
        if command.task not in (*TASKS, "demo"):
            raise create_unknown_name_error("task", command.task, (*TASKS, "demo"))
    if positional_arguments and command.task != "demo":
        command.verb = positional_arguments.pop(0)
        if command.verb not in list_verbs(command.task):
            verbs = ", ".join(list_verbs(command.task))
            raise UserError(f"{command.task} has no verb '{command.verb}'. Its verbs are {verbs}.")
    if command.is_help_requested:
        return command
    if command.task != "demo" and not command.verb:
        raise UserError(f"Name a task and a verb; `skyvigil {command.task} --help` lists them.")
    keys = read_documented_keys(command.config_name)
    for argument in positional_arguments:
        assignment = re.fullmatch(r"([+~]{0,2})([A-Za-z_][\w.]*)=(.*)", argument, re.DOTALL)
        if re.match(r"[+~]{0,2}hydra[./][\w./]+=", argument):
            command.overrides.append(argument)
            continue
        if argument.startswith("--") and not Path(argument).exists():
            suggestion = create_unknown_name_error("option", argument[2:].partition("=")[0], keys)
            raise UserError(f"Options are written key=value, not {argument}. {suggestion}")
        if not assignment or (assignment[2] not in keys and Path(argument).exists()):
            command.paths.append(Path(argument).expanduser())
        elif assignment[2] in VERBATIM_KEYS and assignment[2] in keys:
            command.verbatim[assignment[2]] = (
                None if assignment[3] in ("", "null") else assignment[3]
            )
        elif assignment[2] in keys or _is_nested_key(assignment[2], command):
            command.overrides.append(argument)
        else:
            raise create_unknown_name_error("option", assignment[2], keys)
    return command
