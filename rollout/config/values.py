"""What the values of several groups of settings have in common."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

type Text = Annotated[str, Field(min_length=1)]


def read_by_name(setting: str, mapping: Any, read_entry: Callable[[Any], Any]) -> Any:
    """Reads each entry of a setting that maps names to values. An entry that is null is left out."""
    if not isinstance(mapping, dict):
        return mapping
    for name, value in mapping.items():
        if value is None and ":" in str(name):
            raise ValueError(f"{setting} has a name with a colon and no value. Put a space after the colon.")
    return {str(name): read_entry(value) for name, value in mapping.items() if value is not None}
