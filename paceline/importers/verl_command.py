"""Reads verl's keys from a launch script, a command or a YAML file. `verl.py` does the translation."""

import os
import re
from collections.abc import Sequence
from typing import Any

from paceline.importers import hydra
from paceline.importers.shell import gaps
from paceline.importers.table import Translation
from paceline.importers.verl import translate
from paceline.importers.verl_keys import KEYS, MAPPINGS, RENAMED, rule_for
from paceline.importers.verl_launch import Launch, find_launch
from paceline.settings.yaml_files import read_yaml
from policy.base.redaction import known_secrets

STOCK_CONFIGS: dict[str, dict[str, Any]] = {"ppo_trainer": {}, "ppo_megatron_trainer": {"model_engine": "megatron"}}
STOCK_CONFIGS |= {name.replace("ppo", "dapo"): keys for name, keys in STOCK_CONFIGS.items()}
CONFIG_FLAG = re.compile(r"(?s)(--config-(?:name|path|dir)|-c[npd])(?:=(.*))?")
LABELS = ("trainer.project_name", "trainer.experiment_name", "trainer.default_local_dir")
"""These only name the run, so they may do without a part that is not known, such as the date."""
DATE = gaps.unknown("the output of date")


def translate_command(words: Sequence[str]) -> Translation:
    """Translates what follows `convert --from verl`. The result may hold objections, which its `check` raises."""
    reader = _Reader()
    if words[0].endswith((".yaml", ".yml")) and "=" not in words[0]:
        reader.read_file(words[0])
        launch = Launch(list(words[1:]))
    else:
        launch = find_launch(words)
    reader.read_arguments(launch.arguments)
    verl = translate(reader.resolved())
    verl.objections[:0] = reader.objections
    verl.differences += launch.notes + reader.notes
    _refuse_secrets(verl)
    return verl


class _Reader:
    """Collects the values by dotted key. A later value replaces an earlier one, as in Hydra."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self.objections: list[str] = []
        self.notes: list[str] = []

    def read_arguments(self, arguments: Sequence[str]) -> None:
        overrides = []
        flags = {}
        remaining = iter(arguments)
        for word in remaining:
            if flag := CONFIG_FLAG.fullmatch(word):
                flags["name" if flag[1] in ("--config-name", "-cn") else "folder"] = flag[2] or next(remaining, "")
            elif override := hydra.as_override(word):
                overrides.append(override)
            else:
                self._object_to_word(word)
        if "name" in flags:
            self._read_config(flags["name"], flags.get("folder", ""))
        for key, text in overrides:
            self._override(key, text)

    def read_file(self, file: str) -> None:
        """Reads a whole config, as Hydra saves it, or one that builds on verl's own through `defaults`."""
        tree = read_yaml(file)
        parents = tree.pop("defaults", None) or []
        for parent in parents if isinstance(parents, list) else [parents]:
            if isinstance(parent, str) and parent in STOCK_CONFIGS:
                self._values |= STOCK_CONFIGS[parent]
            elif parent != "_self_":
                self._object_to_config(f"{parent}, in the defaults of {file},")
        for key, value in tree.items():
            self._set(str(key), value)

    def resolved(self) -> dict[str, Any]:
        """Returns the keys without references or gaps, and with the entries of each mapping gathered under its key."""
        given: dict[str, Any] = {}
        for key, value in self._values.items():
            rule = rule_for(key)
            mapping = next((name for name in MAPPINGS if key.startswith(f"{name}.")), None)
            if mapping or (rule and rule.fate != "no effect"):
                value = self._without_gaps(key, hydra.resolve(value, self._look_up))
            if not mapping:
                given[key] = given.get(key) or value
                continue
            branch = given
            *parents, name = mapping, *key.removeprefix(f"{mapping}.").split(".")
            for parent in parents:
                if not isinstance(branch.get(parent), dict):
                    branch[parent] = {}
                branch = branch[parent]
            branch[name] = value
        return given

    def _read_config(self, name: str, folder: str) -> None:
        stem = name.removesuffix(".yaml")
        file = os.path.join(folder, f"{stem}.yaml")
        if stem in STOCK_CONFIGS:
            self._values |= STOCK_CONFIGS[stem]
        elif os.path.isfile(file):
            self.read_file(file)
        else:
            self._object_to_config(f"--config-name={gaps.without_gaps(name)}")

    def _override(self, key: str, text: str | None) -> None:
        if text is None:
            self._values = {own: value for own, value in self._values.items() if not f"{own}.".startswith(f"{key}.")}
            return
        rule = rule_for(_present_name(key))
        # A mapping is always read, since a group without effect may hold a key that is refused.
        is_ignored = rule and rule.fate == "no effect" and not text.startswith("{")
        if is_ignored or gaps.first_gap(text):
            self._set(key, text.strip("'\""))
            return
        try:
            self._set(key, hydra.read_value(text, is_text=bool(rule and rule.takes_text)))
        except ValueError:
            self.objections.append(f"The value of {key} cannot be read as Hydra's. Check its quotes and brackets.")

    def _set(self, key: str, value: Any) -> None:
        present = _present_name(key)
        if isinstance(value, dict) and (present not in KEYS or present in MAPPINGS):
            for name, inner in value.items():
                self._set(f"{key}.{name}", inner)
        # Hydra's `_target_` names a class, and `???` a missing value. An old key is null unless it is used.
        elif not key.endswith("._target_") and value != "???" and (present == key or value is not None):
            self._values[present] = value

    def _look_up(self, key: str) -> Any:
        if key in self._values:
            return self._values[key]
        return KEYS[key].default_value if key in KEYS else None

    def _without_gaps(self, key: str, value: Any) -> Any:
        """Returns the value if it is known. If it is not, it objects and returns None, for the default to stand in."""
        if isinstance(value, list):
            objections_before = len(self.objections)
            items = [self._without_gaps(key, item) for item in value]
            return items if len(self.objections) == objections_before else None
        if key in LABELS and isinstance(value, str) and DATE in value:
            self.notes.append(f"{key} is without its date, so the same command resumes the run.")
            value = re.sub(rf"([-_.]?{re.escape(DATE)})+", "", value).lstrip("-_") or None
        if gap := gaps.first_gap(value) if isinstance(value, str) else None:
            self.objections.append(
                f"{key} depends on {gap}. paceline runs nothing in a script, so export what it needs, or add {key}=... "
                "after the script's name."
            )
            return None
        return value

    def _object_to_word(self, word: str) -> None:
        gap = gaps.first_gap(word)
        if gaps.as_tested(word) == "":
            if gap:
                self.notes.append(f"The command also passes {gap} here, and so adds nothing.")
        elif gap:
            self.objections.append(
                f"Some of verl's arguments depend on {gap}. paceline runs nothing in a script, so give the command "
                "that `bash -x` prints for it."
            )
        else:
            self.objections.append(
                f"verl's argument {word.partition('=')[0]} is not of the form key=value. Check the quotes around it."
            )

    def _object_to_config(self, what: str) -> None:
        self.objections.append(
            f"{what} is not one of verl's own configs, and paceline cannot find it. Add `--cfg job` to verl's command, "
            "which then only prints the whole config, and convert that as a .yaml file."
        )


def _present_name(key: str) -> str:
    for old, new in RENAMED.items():
        if f"{key}.".startswith(f"{old}."):
            return new + key.removeprefix(old)
    return key


def _refuse_secrets(verl: Translation) -> None:
    """A script may put any variable into any value, and a recipe is saved with the run."""
    secrets = known_secrets()
    for setting, value in list(verl.settings.items()):
        if secrets.redact_within(value) != value:
            verl.objections.append(
                f"{verl.reasons[setting]} holds a secret from the environment, which would be saved with the run. Let "
                "your code read the variable itself."
            )
            del verl.settings[setting]
