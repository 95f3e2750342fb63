"""Reads the command line's `key=value` overrides, and lays them over a recipe's settings."""

from typing import Any

from paceline.settings.keys import BY_NAME, MAPPINGS, SETTINGS, TEXT_SETTINGS, check_keys, setting_of, takes_text
from paceline.settings.yaml_files import read_value
from policy.base.errors import PacelineError

ALTERNATIVES = ("steps", "epochs"), ("data.eval", "data.eval_fraction")
"""Each pair is two ways to say one thing. An override of either replaces the other in the recipe."""


def read_overrides(typed: dict[str, str]) -> dict[str, Any]:
    """Returns the overrides' values by dotted key. `typed` has the text that followed each `=`."""
    values = {key: read_value(key, text, takes_text) if _is_yaml(key, text) else text for key, text in typed.items()}
    return check_keys(values)


def apply_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` with the overrides in force. Both have dotted keys."""
    # A mapping that is given whole replaces the recipe's entries.
    kept = {
        key: value
        for key, value in values.items()
        if key.rpartition(".")[0] not in overrides and setting_of(key) not in overrides
    }
    given = {setting_of(key) for key, value in overrides.items() if value is not None}
    for one, other in (*ALTERNATIVES, *(pair[::-1] for pair in ALTERNATIVES)):
        if one in given:
            kept = {key: value for key, value in kept.items() if setting_of(key) != other}
    merged = kept | overrides
    if merged.get("epochs") is not None and "steps" in merged:
        raise PacelineError("steps and epochs both give the run's length. Leave one out.")
    return merged


def _is_yaml(key: str, text: str) -> bool:
    """Returns whether to parse the text. Otherwise the setting's type decides, so run_name=007 keeps its zeros."""
    if text == "null":
        return True
    if setting_of(key) in BY_NAME:
        return text.startswith(("[", "{"))
    if key.startswith(MAPPINGS):
        return True
    is_one_text = key in TEXT_SETTINGS and not isinstance(SETTINGS[key].default, list) and key != "rewards.correctness"
    return text.startswith(("[", "{")) and not is_one_text
