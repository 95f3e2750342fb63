"""A translation as text: a commented recipe, or the notice of a command that ran as typed."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from paceline.importers.table import Translation

HEADINGS = {"translated": "Translated:", "no effect": "Without effect here:", "unsupported": "Unsupported:"}
REQUIRED = {
    "model.name": "a hub id or folder",
    "data.train": "your rows",
    "rewards.functions": "file.py:function; unset, math",
}


def as_recipe(t: Translation) -> str:
    groups = defaultdict(list)
    for key in sorted(t.settings, key=lambda key: "." in key):
        group, _, name = key.rpartition(".")
        groups[group].append(
            f"{'  ' * bool(group)}{name}: {_value(t.settings[key])}  # {t.reasons[key]}".replace("\n", " ")
        )
    lines = [f"# Converted from {t.trainer}'s settings. Run it with: python run.py THIS_FILE"]
    lines += [f"# TO DO: set {key} ({what})." for key, what in REQUIRED.items() if key not in t.settings]
    for group, own in groups.items():
        lines += ["", *[f"{group}:"] * bool(group), *own]
    return "\n".join([*lines, "", *(f"# {line}" for line in _account(t, tuple(HEADINGS))), ""])


def as_notice(t: Translation) -> str:
    shown = (
        f"{key}={value if isinstance(value, str) else _value(value)}"
        for key, value in t.settings.items()
        if not key.startswith("compat.")
    )
    lines = [f"{t.trainer}'s settings became:", *_wrapped(" ".join(shown)), *_account(t, ("no effect", "unsupported"))]
    return "\n".join(lines)


def _account(t: Translation, fates: tuple[str, ...]) -> Iterator[str]:
    for fate in fates:
        by_note: dict[str, list[str]] = defaultdict(list)
        for key, rule in t.account.items():
            by_note[rule.note] += [key] * (rule.fate == fate)
        if lines := [f"{', '.join(keys)}: {note.replace('`', '')}" for note, keys in by_note.items() if keys]:
            yield HEADINGS[fate]
            yield from (part for line in lines for part in _wrapped(line))
    yield "Different on purpose:"
    yield from (part for line in t.differences for part in _wrapped(line))


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        text, 118, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def _value(value: Any) -> str:
    """JSON is YAML, and keeps any text on one line."""
    return json.dumps(value, ensure_ascii=False, default=str)
