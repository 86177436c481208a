"""The exception for invalid input, and helpers for its messages."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """An input or an option is invalid. The message names the cause and the fix."""


def format_name_list(names: Sequence[str], max_count: int = 6) -> str:
    """Join the first `max_count` names for a message, and count the remainder."""
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count:,} more" * (
        len(names) > max_count
    )


def create_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> UserError:
    """Create an error for the unknown `name` that suggests the closest of `known_names`."""
    names = list(known_names)
    prefix_matches = [
        candidate for candidate in names if len(name) > 2 and candidate.startswith(name.lower())
    ]
    names_by_lowercase = {candidate.lower(): candidate for candidate in names}
    close_matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=0.0)
    suggestions = prefix_matches or [names_by_lowercase[close_matches[0]]]
    return UserError(f"There is no {kind} '{name}'. Did you mean '{suggestions[0]}'?")


def reject_paths(command: str, paths: Sequence[object]) -> None:
    """Raise `UserError` if `paths` were given to a command that reads no input."""
    if paths:
        raise UserError(
            f"{command} takes no path. To set its output directory, write out={paths[0]}."
        )
