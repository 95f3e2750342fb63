"""Reads the tools that a row offers the model, and the calls that its messages have made, for the chat template."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from policy.base.errors import PacelineError
from rollout.data.formats import Row

BEGINS_TOOLS = re.compile(r"\s*\[\s*\{")
DEEPEST_SCHEMA = 50

ENVIRONMENT_COLUMN = "environment"
"""With a dict of factories, this column names each row's, as in TRL."""

type Tools = list[dict[str, Any]]


def environment_of(columns: Mapping[str, Any], names: Collection[str | None]) -> str | None:
    """Returns which of the run's kinds of environment a row is for. It raises `ValueError` if the row names none."""
    if None in names:
        return None
    name = next((value for column, value in columns.items() if column.strip().lower() == ENVIRONMENT_COLUMN), None)
    if not isinstance(name, str) or name not in names:
        choices = " or ".join(map(str, names))
        raise ValueError(f"its column {ENVIRONMENT_COLUMN} is {name!r:.60}, and env.factory has only {choices}")
    return name


def tools_column(row: Row) -> dict[str, Any]:
    """Returns the row's column of tools under its own name, or nothing if it has none or it is empty."""
    for name, value in row.columns.items():
        if name.strip().lower() == "tools" and isinstance(value, str | list | dict) and value not in ("", "[]", []):
            return {name: value}
    return {}


def tools_of(row: Row) -> Tools | None:
    """Returns the row's tool schemas, which it may hold as JSON text. A column of anything else gives None."""
    tools = next(iter(tools_column(row).values()), None)
    if isinstance(tools, str) and BEGINS_TOOLS.match(tools):
        tools = _parsed(tools, row)
    elif isinstance(tools, list):
        tools = [_parsed(tool, row) if _is_json_object(tool) else as_written(tool, row) for tool in tools]
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return tools
    return None


def as_written(value: Any, row: Row, depth: int = 0) -> Any:
    """Removes the nulls with which Parquet and Arrow give each object every key that any object in its column has."""
    if ".json" in row.file.lower():
        return value
    if depth > DEEPEST_SCHEMA:
        raise PacelineError(f"{row}: its tools or calls are nested more than {DEEPEST_SCHEMA} deep. Correct the row.")
    if isinstance(value, dict):
        return {key: as_written(item, row, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_written(item, row, depth + 1) for item in value]
    return value


def _is_json_object(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{")


def _parsed(text: str, row: Row) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise PacelineError(f"{row}: the column tools is not valid JSON. Correct it, or rename the column.") from None
