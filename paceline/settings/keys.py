"""Lists the settings by dotted key, and turns values for those keys into a `Config` or a readable error."""

import logging
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from paceline.settings.config import Config
from paceline.settings.messages import all_at_once, one_line
from paceline.settings.text import objection_to_place
from paceline.settings.yaml_limits import MAX_DEPTH, TOO_DEEP
from policy.base.config import Section
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")

RENAMED: dict[str, str] = {}
"""Maps each old key to its present name. The old key keeps working, with a warning."""
ELSEWHERE = {
    "batch_size": "rl.prompts_per_step",
    "train_batch_size": "rl.prompts_per_step",
    "per_device_train_batch_size": "rl.prompts_per_step",
    "num_generations": "rl.group_size",
    "beta": "rl.kl_weight",
    "lr": "optimizer.learning_rate",
    "max_completion_length": "rollout.max_new_tokens",
    "num_train_epochs": "epochs",
    "dataset_name": "data.train",
    "model_name_or_path": "model.name",
    "reward_funcs": "rewards.functions",
}
"""Maps what other trainers call a setting to the one to suggest, where the spelling would not lead there."""
LONGEST_KEY = 100
"""Only this much of an unknown key is compared with the known ones."""


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _holds_text(kind: Any) -> bool:
    """Returns whether the type is text or a list of texts, either of which may be optional."""
    if isinstance(kind, TypeAliasType):
        return _holds_text(kind.__value__)
    if get_origin(kind) is Annotated:
        return _holds_text(get_args(kind)[0])
    return kind is str or (get_origin(kind) is not dict and any(map(_holds_text, get_args(kind))))


SETTINGS = dict(_fields(Config))
GROUPS = {key.partition(".")[0] for key in SETTINGS if "." in key}
MAPPINGS = tuple(f"{key}." for key, field in SETTINGS.items() if isinstance(field.default, dict))
"""The prefixes of the settings that hold a mapping, under which a user may set any entry."""
BY_NAME = "data.train", "data.eval", "data.weights", "rewards.sources"
"""These settings map names to values. In a key, all that follows one of them is a single name, even if it has dots."""
TEXT_SETTINGS = {key for key, field in SETTINGS.items() if _holds_text(field.annotation)} | set(BY_NAME)
"""YAML's numbers and truth values stay as they were typed in these settings, so a source may be called `no`."""


def config_from(values: dict[str, Any]) -> Config:
    """Returns the `Config` that has these values, which are given by dotted key."""
    return validate(check_keys(values))


def is_setting(key: str) -> bool:
    """Returns whether the key names a setting, or an entry of a setting that holds a mapping."""
    return setting_of(key) in SETTINGS or key.startswith(MAPPINGS)


def setting_of(key: str) -> str:
    """Returns `data.train` for `data.train.math`, and likewise for all of `BY_NAME`. Any other key stays as it is."""
    return next((setting for setting in BY_NAME if key.startswith(f"{setting}.")), key)


def takes_text(path: tuple[str, ...]) -> bool:
    """Returns whether the keys, such as `("model", "name")`, lead to a setting that holds text."""
    # No setting's name is long, so the keys are cut short: joining very long ones for many values would be slow.
    return setting_of(".".join(part[:LONGEST_KEY] for part in path)) in TEXT_SETTINGS


def flatten(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns a nested recipe's values by dotted key. A setting whose value is a mapping stays whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if name in GROUPS and isinstance(value, dict | None):
            flat |= {f"{name}.{key}": inner for key, inner in (value or {}).items()}
        else:
            flat[str(name)] = value
    return flat


def check_keys(values: dict[str, Any], file: str | None = None) -> dict[str, Any]:
    """Returns the values under their keys' present names, or raises for the first key that `objection_to` refuses.

    `file` is where they were read, for messages.
    """
    checked = {}
    for key, value in values.items():
        if key in RENAMED:
            log.warning(f"{key} is now called {RENAMED[key]}.")
            key = RENAMED[key]
        if objection := objection_to(key, value, file):
            raise PacelineError(one_line(objection))
        if (setting := setting_of(key)) != key and not isinstance(values.get(setting), dict | None):
            raise PacelineError(one_line(f"{key} would replace {setting}, which is set too. Give each source a name."))
        if isinstance(value, bool) and not _accepts_bool(key):
            # YAML reads `yes` as True, which pydantic would accept as the number 1.
            value = str(value)
        checked[key] = value
    return checked


def objection_to(key: str, value: Any, file: str | None = None) -> str | None:
    """Returns why the key cannot be set, or None if its value may go on to `validate`.

    No message shows a value, since one may be a token.
    """
    where = f" in {file}" if file else ""
    if key in GROUPS:
        example = next(setting for setting in SETTINGS if setting.startswith(f"{key}."))
        return f"{key}{where} is a group of settings. Set one of them, such as {example}."
    if not is_setting(key):
        # Where the space after a colon is missing, the value is part of the key.
        return f"Unknown setting {key.partition(':')[0]}{where}. {_suggest(key)}"
    # The saved config.yaml has a level for each part of the key, and must stay readable.
    if not _fits_in(value, levels=MAX_DEPTH - 1 - key.count(".")):
        return f"{'.'.join(key.split('.')[:2])}{where} {TOO_DEEP}. Simplify it."
    if objection := objection_to_place(setting_of(key), value):
        return f"{key}{where} {objection}"
    return None


def _fits_in(value: Any, levels: int) -> bool:
    """Returns whether the value has at most this many levels of lists and mappings."""
    if not isinstance(value, dict | list):
        return levels >= 0
    inner = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_fits_in(item, levels - 1) for item in inner)


def _accepts_bool(key: str) -> bool:
    key = setting_of(key)
    if key not in SETTINGS:
        # An entry of a mapping may have any type.
        return True
    annotation = SETTINGS[key].annotation
    return annotation is bool or bool in get_args(annotation)


def _suggest(key: str) -> str:
    """Returns a sentence of advice for someone who gave this unknown key."""
    if key.startswith("-"):
        return "Write settings without dashes in front, as key=value."
    if ":" in key:
        return "Put a space after the colon."
    if not key.isascii():
        return "It has a character that is not ASCII, such as a no-break space or a curly quote. Type it again."
    if re.search(r"(^|_)(token|secret|password|api_key)$", key.lower()):
        return "Secrets come from the environment, such as HF_TOKEN."
    last = key.lower().rpartition(".")[2]
    if last in ELSEWHERE:
        return f"Did you mean {ELSEWHERE[last]}? `paceline convert` translates a whole config of TRL, verl or MaxText."
    near = [setting for setting in SETTINGS if setting.rpartition(".")[2] == last]
    near = near or get_close_matches(key.lower()[:LONGEST_KEY], SETTINGS, n=1)
    return f"Did you mean {' or '.join(near)}?" if near else "docs/settings.md lists them all."


def validate(values: dict[str, Any]) -> Config:
    """Returns the `Config` for values whose keys `check_keys` has passed, or raises with each value that is bad."""
    try:
        return Config.model_validate(_as_tree(values))
    except ValidationError as error:
        raise PacelineError(all_at_once(list(_explain(error).values()))) from None


def bad_values(values: dict[str, Any]) -> dict[str, str]:
    """Returns what `validate` would say, by the key of the setting or the group that each message is about."""
    try:
        Config.model_validate(_as_tree(values))
    except ValidationError as error:
        return _explain(error)
    return {}


def _as_tree(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {group: {} for group in GROUPS}
    # Shorter keys go first, so that a mapping is in place before single entries are added to it.
    for key in sorted(values, key=lambda key: key.count(".")):
        *parents, name = key.split(".", 2 if setting_of(key) in BY_NAME else -1)
        branch = tree
        for parent in parents:
            if not isinstance(branch.get(parent), dict):
                branch[parent] = {}
            branch = branch[parent]
        branch[name] = values[key]
    return tree


def _explain(error: ValidationError) -> dict[str, str]:
    """Returns a message for each setting that pydantic refused."""
    faults: dict[str, list[ErrorDetails]] = {}
    for fault in error.errors(include_url=False):
        place = fault["loc"]
        key = ".".join(map(str, place[: 2 if place and place[0] in GROUPS else 1]))
        if key in ("data.weights", "rewards.sources"):
            key = ".".join(map(str, place[:3]))
        faults.setdefault(key, []).append(fault)
    return {key: _explain_setting(key, own) for key, own in faults.items()}


def _explain_setting(key: str, faults: list[ErrorDetails]) -> str:
    first = faults[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    if first["type"] == "missing":
        return f"{key} is not set. Add {key}=... to the command, or set it in a recipe."
    if first["input"] is None:
        return f"{key} has no value. Give it one, or leave it out for its default."
    if first["type"] == "too_long":
        return f"{key} has too many entries. Give at most {first['ctx']['max_length']:,}."
    if first["type"] == "string_type" and isinstance(first["input"], dict | list):
        return f"{key} should be text, and YAML has read it as a mapping or a list. Put it in single quotes."
    # A setting that may be 'auto' fails once for each of its types, and a list once for each bad item.
    wanted = " or ".join(dict.fromkeys(map(_wanted, faults)))
    should = "It should be " if first["msg"].startswith("Input should be") else ""
    return f"{key}={first['input']} is not allowed. {should}{wanted}."


def _wanted(fault: ErrorDetails) -> str:
    """Returns the part of pydantic's message that says what the value should be."""
    if fault["type"] == "less_than_equal":
        most = fault["ctx"]["le"]
        return f"at most {most:,}" if isinstance(most, int) else f"at most {most:g}"
    return re.sub(r"^Input should be |, unable to parse.*", "", fault["msg"])
