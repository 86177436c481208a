"""Composing configs with Hydra."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skyvigil.cli.arguments import Command
from skyvigil.engine.settings import CONF, Settings, resolve_settings
from skyvigil.io.errors import UserError


@contextmanager
def translate_hydra_errors(overrides: list[str]) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"Cannot read the options {' '.join(overrides)}: {cause}") from error


def select_sweep_overrides(overrides: list[str]) -> list[str]:
    """Return the overrides that specify several values."""
    with translate_hydra_errors(overrides):
        parsed = OverridesParser.create().parse_overrides(overrides)
    return [
        line
        for line, override in zip(overrides, parsed, strict=True)
        if override.is_sweep_override()
    ]


def qualify_overrides(command: Command, overrides: list[str]) -> list[str]:
    """Return `overrides` with task config groups, such as `model=`, in Hydra's qualified form."""
    qualified_overrides, sweep_overrides = [], select_sweep_overrides(overrides)
    for override in overrides:
        key, _, value = override.partition("=")
        is_task_group = (CONF / command.task / key).is_dir()
        if is_task_group or key == "trainer":
            for choice in (
                value.split(",") if "(" not in value or override not in sweep_overrides else ()
            ):
                resolve_settings(command.config_name, {key: choice})
        qualified_overrides.append(
            f"{command.task}/{key}@{key}={value}" if is_task_group else override
        )
    return qualified_overrides


def convert_to_settings(command: Command, config: DictConfig) -> Settings:
    return cast(Settings, OmegaConf.to_container(config, resolve=True)) | command.verbatim


def compose_job(command: Command) -> Settings:
    overrides = command.overrides
    if sweep_overrides := select_sweep_overrides(overrides):
        raise UserError(
            f"{sweep_overrides[0]} gives several values. Add -m to run each, or quote them."
        )
    with translate_hydra_errors(overrides), initialize_config_dir(str(CONF), version_base="1.3"):
        return convert_to_settings(
            command, compose(command.config_name, qualify_overrides(command, overrides))
        )
