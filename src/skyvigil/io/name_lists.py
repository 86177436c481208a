"""Option values that list names."""

from typing import Any


def parse_name_list(value: Any) -> list[str] | None:
    """Parse the value of a key such as `ignore=`: one name, a list, or the text `[a,b]`."""
    if isinstance(value, str):
        is_list = value.startswith("[") and value.endswith("]")
        items = value[1:-1].split(",") if is_list else [value]
        return [item.strip().strip("'\"") for item in items if item.strip()]
    return None if value is None else [str(name) for name in value]
