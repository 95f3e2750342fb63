"""Loads the rows that `data.train` or `data.eval` names, through `datasets`."""

import glob
import json
import re
from pathlib import Path

import datasets

from policy.errors import PacelineError

SHIPPED = "shipped:"
"""Before a path inside the package's recipes folder, which lies elsewhere on every machine."""
SHIPPED_FOLDER = Path(__file__).parents[1] / "paceline" / "recipes"
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def load_rows(setting: str, source: str, subset: str | None, split: str) -> datasets.Dataset:
    """`setting` is `data.train` or `data.eval`, for messages."""
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    # Otherwise each load also pings a host that counts downloads.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    path = Path(source).expanduser()
    if source.startswith(SHIPPED):
        path = SHIPPED_FOLDER / source.removeprefix(SHIPPED)
    if path.is_dir():
        return _load_repository(setting, source, str(path), subset, split)
    if files := [str(path)] if path.is_file() else sorted(glob.glob(str(path), recursive=True)):
        return _load_files(setting, files)
    if path.suffix.lower() in JSON_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise PacelineError(f"{setting}={source}: there is no such file or folder. Paths start from {Path.cwd()}.")
    return _load_repository(setting, source, source, subset, split)


def _load_files(setting: str, files: list[str]) -> datasets.Dataset:
    for file in files:
        if Path(file).suffix.lower() not in JSON_SUFFIXES:
            raise PacelineError(f"{setting}: {file} is not a .jsonl file. Save it with one JSON object on each line.")
    try:
        # Escaped, or datasets would take the brackets in a file's name for a pattern.
        return datasets.Dataset.from_json([glob.escape(file) for file in files])
    except (datasets.exceptions.DatasetsError, ValueError, TypeError, AttributeError, StopIteration) as error:
        fault = next(filter(None, map(_first_fault, files)), f"cannot read {', '.join(files)}: {_summary(error)}")
        raise PacelineError(f"{setting}: {fault}") from None


def _first_fault(file: str) -> str | None:
    """datasets names no line, so after it has failed, look for one."""
    rows = 0
    with open(file, "rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    rows += 1
                    if not isinstance(json.loads(text), dict):
                        return f"line {number} of {file} is not a JSON object. Write one object on each line."
            except UnicodeDecodeError:
                return f"line {number} of {file} is not UTF-8. Save the file as UTF-8."
            except json.JSONDecodeError as error:
                return f"line {number} of {file} is not valid JSON ({error.msg}). Write one object on each line."
    return None if rows else f"{file} is empty. Write one JSON object on each line."


def _load_repository(setting: str, source: str, path: str, subset: str | None, split: str) -> datasets.Dataset:
    # A folder of plain files has no subsets, and may stand in for a hub data set that has.
    if Path(path).is_dir() and not Path(path, "README.md").exists():
        subset = None
    try:
        return datasets.load_dataset(path, subset, split=split)
    except (datasets.exceptions.DatasetsError, OSError, ValueError, RuntimeError) as error:
        raise PacelineError(
            f"{setting}={source} could not be loaded: {_summary(error)} "
            f"Check the name or path, data.subset and {setting}_split; a gated data set needs HF_TOKEN."
        ) from None


def _summary(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
    return " ".join(str(cause or error).split())[:300].rstrip(".") + "."
