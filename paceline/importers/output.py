"""Prints a translation, either as a commented recipe or as the notice that a translated command logs."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from paceline.importers.table import Fate, Translation
from paceline.settings.messages import escaped

HEADINGS: dict[Fate, str] = {
    "translated": "Translated:",
    "no effect": "Without effect here:",
    "unsupported": "Unsupported:",
}
REQUIRED = {
    "model.name": "a hub id or folder",
    "data.train": "your rows",
    "rewards.functions": "file.py:function; unset, math",
}
"""A recipe reminds the user of each of these settings that the translation lacks."""
GIVEN_BY_ENVIRONMENTS = "data.train", "rewards.functions"
"""A run with `env.factory` needs neither."""
LINE_WIDTH = 118
NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
"""JSON may hold these characters as they are. YAML refuses them, or takes them for the end of a line."""


def as_recipe(translation: Translation) -> str:
    """Returns YAML whose comments say where each value came from, and what became of every key."""
    lines = [f"# Converted from {translation.trainer}'s settings. Run it with: python run.py THIS_FILE"]
    missing = [key for key in REQUIRED if key not in translation.settings]
    if "env.factory" in translation.settings:
        missing = [key for key in missing if key not in GIVEN_BY_ENVIRONMENTS]
    lines += [f"# TO DO: set {key} ({REQUIRED[key]})." for key in missing]

    entries_by_group = defaultdict(list)
    # The settings that belong to no group come first.
    for key in sorted(translation.settings, key=lambda key: "." in key):
        group, _, name = key.rpartition(".")
        entry = f"{name}: {_as_yaml_value(translation.settings[key])}  # {translation.reasons[key]}"
        entries_by_group[group].append(entry.replace("\n", " "))
    for group, entries in entries_by_group.items():
        lines.append("")
        if group:
            lines.append(f"{group}:")
            lines += [f"  {entry}" for entry in entries]
        else:
            lines += entries

    lines.append("")
    lines += [f"# {line}" for line in _explanation(translation, HEADINGS)]
    return "\n".join(lines) + "\n"


def as_notice(translation: Translation) -> str:
    """Returns a message that lists the resulting settings, the keys that were not translated, and the differences."""
    shown = [
        f"{key}={value if isinstance(value, str) else _as_yaml_value(value)}"
        for key, value in translation.settings.items()
        if not key.startswith("compat.")
    ]
    lines = [f"{translation.trainer}'s settings became:"]
    lines += _wrapped(" ".join(shown))
    lines += _explanation(translation, ("no effect", "unsupported"))
    return "\n".join(lines)


def _explanation(translation: Translation, fates: Iterable[Fate]) -> list[str]:
    """Returns lines that list the given keys of each fate with their notes, and then the deliberate differences."""
    lines = []
    for fate in fates:
        keys_by_note = defaultdict(list)
        for key, rule in translation.applied_rules.items():
            if rule.fate == fate:
                keys_by_note[rule.note].append(key)
        if keys_by_note:
            lines.append(HEADINGS[fate])
        for note, keys in keys_by_note.items():
            lines += _wrapped(f"{', '.join(keys)}: {note.replace('`', '')}")
    lines.append("Different on purpose:")
    for difference in translation.differences:
        lines += _wrapped(difference)
    return lines


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        escaped(text),
        LINE_WIDTH,
        initial_indent="  ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _as_yaml_value(value: Any) -> str:
    """Returns the value as JSON, which is valid YAML and keeps any text on one line."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
