"""Reads a MaxText command. Its keys come from config files, then `M_` variables, then arguments, and the later win.

paceline's own settings may be mixed in, and win over what MaxText's keys become. `maxtext.py` does the translation.
"""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from paceline.importers.maxtext import is_prompt_template, translate
from paceline.importers.maxtext_keys import KEYS, PREFIXES, RENAMED
from paceline.importers.output import as_notice
from paceline.importers.table import AS_GIVEN, Translation
from paceline.settings.config import Config
from paceline.settings.detect_maxtext import read_with_ancestors
from paceline.settings.keys import GROUPS, SETTINGS, config_from, takes_text
from paceline.settings.overrides import apply_overrides, read_overrides
from paceline.settings.yaml_files import read_value
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")

LISTS_OF_TEXT = "stop_strings", "reward_functions"


def load_maxtext_command(file: str | None, typed: Mapping[str, str]) -> Config:
    """Returns the settings that the command becomes, and logs them. `typed` has the text that followed each `=`."""
    native_typed = {key: text for key, text in typed.items() if _is_native(key)}
    maxtext_typed = {key: text for key, text in typed.items() if not _is_native(key)}
    translation = _translate(file, maxtext_typed)
    overrides: dict[str, Any] = {}
    for key, text in native_typed.items():
        with translation.collecting_errors():
            overrides |= read_overrides({key: text})
    _apply_native(translation, overrides)
    if "model.name" not in translation.settings and not translation["model_name"]:
        translation.objections.append(
            "A MaxText command needs model_name, such as model_name=llama3.1-8b-Instruct. Add it."
        )
    translation.check()
    config = config_from(translation.settings)
    log.warning(as_notice(translation))
    return config


def translate_file(file: str) -> Translation:
    """Translates a MaxText config file, which need not name a model. The result's `check` raises its objections."""
    return _translate(file, {})


def _translate(file: str | None, typed: Mapping[str, str]) -> Translation:
    """Translates MaxText's keys from all three sources, and lays the files' paceline settings over the result."""
    given, native = _read_files(file)
    unreadable = []
    for key, text in _typed_texts(typed).items():
        try:
            is_one_text = key in KEYS and KEYS[key].takes_text
            given[key] = text if is_one_text else read_value(key, text, _takes_text)
        except PacelineError as error:
            unreadable.append(str(error))
    given = {key: None if str(value).lower() in ("none", "null") else value for key, value in given.items()}
    _export_token(given)
    _update_deprecated_values(given)
    _nest_generation_configs(given)

    translation = translate(given)
    translation.objections += unreadable
    _apply_native(translation, native)
    return translation


def _takes_text(path: tuple[str, ...]) -> bool:
    """Returns whether the keys lead to a value that is text, either for MaxText or for paceline."""
    keys = path[1:] if path[:1] == ("rl",) else path
    key = keys[0].removeprefix("rl.") if len(keys) == 1 else None
    if key in KEYS:
        return key in LISTS_OF_TEXT or KEYS[key].takes_text
    return takes_text(path)


def _is_native(key: str) -> bool:
    """Returns whether the key is paceline's alone. Both trainers have a group called `rl`."""
    if key in KEYS:
        return False
    group = key.partition(".")[0]
    return key in SETTINGS or (group in GROUPS and group != "rl")


def _apply_native(translation: Translation, native: dict[str, Any]) -> None:
    """Lays paceline's own settings over the translated ones."""
    translated = dict(translation.settings)
    if "rewards.functions" in native:
        # These two refer to the functions that are being replaced.
        translated.pop("rewards.weights", None)
        translated.pop("rewards.correctness", None)
    with translation.collecting_errors():
        translation.settings = apply_overrides(translated, native)
    translation.reasons |= dict.fromkeys(native, AS_GIVEN)


def _read_files(file: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns MaxText's keys and paceline's own, from the file and from those that it inherits from."""
    given: dict[str, Any] = {}
    native: dict[str, Any] = {}
    for tree in reversed(list(read_with_ancestors(file, _takes_text))):
        for key, value in _flatten(tree).items():
            if _is_native(key):
                native[key] = value
            else:
                given[_table_key(key)] = value
    return given, native


def _typed_texts(typed: Mapping[str, str]) -> dict[str, str]:
    """Returns the text that the command line or an `M_` variable gives for each key, by its name in `KEYS`."""
    texts = {key: os.environ[name] for key in KEYS if (name := f"M_{key.upper()}") in os.environ}
    # As in MaxText, a flat key wins over the same key under `rl.`, so those are applied first.
    for key in sorted(typed, key=lambda key: not key.startswith("rl.")):
        texts[_table_key(key)] = typed[key]
    return texts


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values by dotted key. A mapping that is the value of one of MaxText's keys stays whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        # `debug` is a key today, and was a group in earlier releases.
        is_group = name == "debug" or (not prefix and name not in KEYS)
        if is_group and isinstance(value, dict):
            flat |= _flatten(value, f"{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _table_key(key: str) -> str:
    """Returns the name under which `KEYS` lists the key, and warns if it was given by an old name."""
    if key in RENAMED:
        _warn_deprecated(key, RENAMED[key])
        key = RENAMED[key]
    key = key.removeprefix("rl.")
    for prefix in PREFIXES:
        if key.startswith(prefix) and key not in KEYS:
            return f"{prefix}*"
    return key


def _export_token(given: dict[str, Any]) -> None:
    """Sets HF_TOKEN to `hf_access_token`, which may be `${oc.env:NAME}`.

    No other value is expanded, because the others are saved.
    """
    token = str(given.get("hf_access_token") or "")
    if variable := re.fullmatch(r"\$\{oc\.env:(\w++).*\}", token):
        token = os.environ.get(variable[1], "")
    token = token.strip()
    if not token.isprintable():
        raise PacelineError("hf_access_token has a control character. Copy it again.")
    if token:
        os.environ["HF_TOKEN"] = token


def _update_deprecated_values(given: dict[str, Any]) -> None:
    for key in ("dataset_name", "eval_dataset_name"):
        old = str(given.get(key))
        if old == "gsm8k" or old.startswith("huggingface:"):
            given[key] = "openai/gsm8k" if old == "gsm8k" else old.removeprefix("huggingface:")
            _warn_deprecated(f"{key}={old}", f"{key}={given[key]}")
    if is_prompt_template(str(given.get("chat_template_path"))):
        _warn_deprecated("chat_template_path, for the prompt's template,", "data_template_path")
        given["data_template_path"] = given.pop("chat_template_path")


def _nest_generation_configs(given: dict[str, Any]) -> None:
    """Moves keys such as `generation_configs.standard.eval_top_k` into the mapping `generation_configs`."""
    for key in list(given):
        if key.startswith("generation_configs.") and key.count(".") == 2:
            _, strategy, name = key.split(".")
            value = given.pop(key)
            strategies = given["generation_configs"] = given.get("generation_configs") or {}
            # The translation objects to a generation_configs of any other shape.
            if isinstance(strategies, dict) and isinstance(strategies.setdefault(strategy, {}), dict):
                strategies[strategy][name] = value


def _warn_deprecated(old: str, new: str) -> None:
    log.warning(f"{old} is deprecated in MaxText. It works here; today's form is {new}.")
