"""Default settings from `conf/`, and validation of option values."""

import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from skyvigil.io.errors import UserError, create_unknown_name_error

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel contains conf/ inside the package; a checkout has it at the repository root.
CONF = (
    _PACKAGE_DIRECTORY / "conf"
    if (_PACKAGE_DIRECTORY / "conf").is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "conf"
)

Settings = dict[str, Any]


def _load_config(name: str) -> tuple[Settings, str]:
    text = (CONF / f"{name}.yaml").read_text(encoding="utf-8")
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), text


def _walk_configs(name: str, options: Mapping[str, Any]) -> Iterator[tuple[str, Settings, str]]:
    """Yield (key prefix, values, text) for a config and, recursively, its `defaults` entries."""
    values, text = _load_config(name)
    for entry in values.pop("defaults", []):
        if isinstance(entry, dict):
            [(group, choice)] = entry.items()
            choice = str(options.get(group.lstrip("/"), choice))
            choices = sorted(
                path.stem for path in (CONF / _resolve_config_name(name, group)).glob("*.yaml")
            )
            if choice not in choices:
                raise UserError(
                    f"{group.lstrip('/')}={choice} is unknown. Choose {' or '.join(choices)}."
                )
            entry = f"{group}/{choice}"
        if entry != "_self_":
            yield from _walk_configs(_resolve_config_name(name, entry), options)
    yield "" if "@package _global_" in text else Path(name).parent.name + ".", values, text


def _resolve_config_name(name: str, entry: str) -> str:
    return entry[1:] if entry.startswith("/") else (Path(name).parent / entry).as_posix()


def resolve_settings(name: str, options: Mapping[str, Any]) -> Settings:
    """Return the config `name`, overridden by `options`.

    The result equals Hydra's composition, without Hydra's start-up time.
    """
    settings: Settings = {}
    for prefix, values, _ in _walk_configs(name, options):
        settings |= {prefix[:-1]: settings.get(prefix[:-1], {}) | values} if prefix else values
    for key in options:
        if key not in settings:
            raise create_unknown_name_error("option", key, settings)
    # A group option has already selected a file, and must not replace that file's values.
    group_keys = [
        key
        for key, value in options.items()
        if isinstance(settings[key], dict) and isinstance(value, str)
    ]
    return settings | {key: value for key, value in options.items() if key not in group_keys}


def is_ranked(settings: Settings) -> bool:
    """Whether `trainer=` makes this process one of the ranks that srun or torchrun starts."""
    return bool(settings.get("trainer", {}).get("strategy") == "ddp")


def read_documented_keys(name: str) -> dict[str, tuple[str, str]]:
    """Return the default and the comment of each commented key of the config `name`."""
    return {
        prefix + key: (default, comment)
        for prefix, _, text in _walk_configs(name, {})
        for key, default, comment in re.findall(r"^(\w+): (.*?)  # (.*)$", text, re.MULTILINE)
    }


def read_description(name: str) -> str:
    """Return the description in the comment on the second line of the config `name`."""
    return _load_config(name)[1].splitlines()[1].removeprefix("# ")


@dataclass(frozen=True)
class Number:
    """Validation rule: a number from `low` to `high`; an integer if `whole`; None if `optional`."""

    low: float
    high: float = math.inf
    whole: bool = False
    optional: bool = False

    def check(self, key: str, value: object) -> None:
        if value is None and self.optional:
            return
        number_type = numbers.Integral if self.whole else numbers.Real
        is_number = isinstance(value, number_type) and not isinstance(value, bool)
        if not (is_number and self.low <= float(str(value)) <= self.high):
            range_text = f"of {self.low:g} or more"
            if self.high < math.inf:
                range_text = f"from {self.low:g} to {self.high:g}"
            raise UserError(f"{key}={value} must be a {'whole ' * self.whole}number {range_text}.")


@dataclass(frozen=True)
class Choice:
    """Validation rule: one of `values`, by default a boolean."""

    values: Iterable[object] = (True, False)

    def check(self, key: str, value: object) -> None:
        if value not in list(self.values):
            allowed_values = " or ".join(str(option).lower() for option in self.values)
            raise UserError(f"{key}={value} must be {allowed_values}.")


def validate_options(settings: Mapping[str, Any], rules: Mapping[str, Number | Choice]) -> None:
    """Raise `UserError` for the first of `settings` that violates its entry in `rules`."""
    for key, rule in rules.items():
        if key in settings:
            rule.check(key, settings[key])
