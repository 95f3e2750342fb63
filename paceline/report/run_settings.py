"""Reads the settings that a stored run was trained with, and finds those in which runs differ."""

import json
from collections.abc import Sequence
from typing import Any

from paceline.runs.stored import StoredRun
from paceline.settings.keys import RENAMED, SETTINGS, flatten, takes_text
from paceline.settings.yaml_files import parse_yaml, read_text
from policy.base.errors import PacelineError
from rollout.config import RewardsConfig

type Settings = dict[str, Any]

PLACE_OF_RUN = "run_name", "output_dir"
"""These differ between any two runs, and the runs' names show them."""
LONGEST_VALUE = 2000


def read_settings(run: StoredRun) -> Settings:
    """Returns every setting by its dotted key. One that is newer than the run has its default.

    The values are not validated, since an earlier release may have accepted what this one refuses.
    """
    file = str(run.path / "config.yaml")
    try:
        # The owner may edit config.yaml, so it is read only in format 1, whose run.json has no copy of it.
        saved = flatten(parse_yaml(run.record.get("config") or read_text(file), file, takes_text))
    except PacelineError:
        saved = {}
    saved = {RENAMED.get(key, key): value for key, value in (run.record["settings"] | saved).items()}
    defaults = {key: None if field.is_required() else field.default for key, field in SETTINGS.items()}
    return defaults | saved


def judges_of(settings: Settings) -> list[str]:
    """Returns the names of the rewards that may decide whether an answer is right, in their order of precedence."""
    rewards = RewardsConfig.model_construct(
        functions=settings["rewards.functions"] or [], correctness=settings["rewards.correctness"]
    )
    return rewards.correctness_names


def differences(runs: Sequence[Settings]) -> dict[str, list[str]]:
    """Returns each setting that is not the same in all the runs, with its value in each."""
    keys = dict.fromkeys(key for settings in runs for key in settings if key not in PLACE_OF_RUN)
    values = {key: [settings.get(key) for settings in runs] for key in keys}
    return {key: list(map(as_text, row)) for key, row in values.items() if any(value != row[0] for value in row)}


def changed_from_defaults(settings: Settings) -> dict[str, list[str]]:
    """Returns the settings that a run has changed, in the form that `differences` has."""
    changed = (key for key in settings if key not in SETTINGS or settings[key] != SETTINGS[key].default)
    return {key: [as_text(settings[key])] for key in changed if settings[key] is not None}


def as_text(value: Any) -> str:
    """Writes a setting's value for people to read."""
    if isinstance(value, str):
        text = value
    elif value and isinstance(value, list):
        text = ", ".join(map(as_text, value))
    elif value and isinstance(value, dict):
        text = "; ".join(f"{name}: {as_text(inner)}" for name, inner in value.items())
    else:
        text = json.dumps(value, default=str)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"
