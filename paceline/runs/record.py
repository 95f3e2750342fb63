"""Reads run.json, and names it if it is damaged."""

import json
from functools import partial
from typing import Any, NoReturn, TypedDict

from etils import epath
from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from policy.base.config import Dtype
from policy.base.errors import PacelineError

FILE = "run.json"
FORMAT = 2
"""The version of the run folder's format. docs/runs.md says how the versions differ."""

_Settings = TypedDict("_Settings", {"model.name": str, "rewards.functions": list[str]}, total=False)


class _Entries(TypedDict, total=False):
    format: PositiveInt
    first_format: PositiveInt
    id: str
    attempts: NonNegativeInt
    steps: PositiveInt
    dtype: Dtype
    saving: NonNegativeInt | None
    exported: NonNegativeInt | None
    model_files: dict[str, int]
    settings: _Settings
    config: str
    contents: dict[str, str]
    model_revision: str | None
    teacher_revision: str | None
    parameters: int


_ENTRIES = TypeAdapter(_Entries)


class _Record(dict[str, Any]):
    """An object of run.json. Each command needs other entries, so a missing one is an error only when it is read."""

    def __init__(self, file: epath.Path, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self._file = file

    def __missing__(self, key: str) -> NoReturn:
        raise _damaged(self._file, f"it lacks the entry {key}")


def read_record(folder: epath.Path) -> dict[str, Any]:
    """Returns the content of a run's run.json. It refuses a later format before it looks at any other entry."""
    file = folder / FILE
    try:
        record = json.loads(file.read_bytes(), object_hook=partial(_Record, file))
    except (ValueError, RecursionError):
        raise _damaged(file, "it is cut short, or is not JSON") from None
    if not isinstance(record, dict):
        raise _damaged(file, "it holds no JSON object")
    version = record["format"]
    if isinstance(version, int) and version > FORMAT:
        raise PacelineError(f"{folder} has format {version}, and this paceline reads up to {FORMAT}. Upgrade paceline.")
    try:
        _ENTRIES.validate_python(record, strict=True)
    except ValidationError as error:
        raise _damaged(
            file, f"its entry {error.errors()[0]['loc'][0]} has a value that paceline never writes"
        ) from None
    return record


def _damaged(file: epath.Path, finding: str) -> PacelineError:
    return PacelineError(f"{file} is damaged: {finding}. Copy it again, or start a new run under another run_name.")
