"""Reads Hydra's overrides, such as `+data.files="[a, 'b c']"`, and OmegaConf's references, such as `${data.seed}`."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.importers.shell import gaps
from paceline.settings.yaml_limits import MAX_CHARACTERS, MAX_DEPTH

OVERRIDE = re.compile(r"(?s)(?P<sign>~|\+{0,2})(?P<key>[A-Za-z_][\w./@-]*)(?:=(?P<text>.*))?")
TOKEN = re.compile(
    r"""(?sx) \s* (?: (?P<mark> [\[\]{},] )
                    | (?P<quoted> '(?:\\.|[^'\\])*+' | "(?:\\.|[^"\\])*+" )
                    | (?P<plain> (?: \$\{[^}]*\} | \\. | [^\[\]{},'"] )++ ) )"""
)
ENTRY_NAME = re.compile(r"\s*([\w.-]+)\s*:")
CONSTANTS = {"null": None, "true": True, "false": False}
INTEGER = re.compile(r"[-+]?(0|[1-9](_?\d){0,40})")
FLOAT = re.compile(r"(?i)[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+)")
REFERENCE = re.compile(r"\$\{([^${}]*)\}")
"""Matches a reference that holds no other."""
MOST_REFERENCES = 100
"""A value that takes more replacements than this refers to itself."""


class Override(NamedTuple):
    key: str
    text: str | None
    """What follows the `=`. It is None for `~key`, which deletes the key."""


def as_override(word: str) -> Override | None:
    """Returns the override that a word spells, if it is one. `+` and `++` only tell Hydra that the key may be new."""
    found = OVERRIDE.fullmatch(word)
    if found and found["sign"] == "~":
        return Override(found["key"], None)
    if found and found["text"] is not None:
        return Override(found["key"], found["text"])
    return None


def read_value(text: str, is_text: bool) -> Any:
    """Returns an override's value, or raises `ValueError`. With `is_text`, only quotes and `null` mean anything."""
    text = text.strip()
    if is_text and not text.startswith(("'", '"')):
        return None if text.lower() == "null" else text
    if not text.startswith(("'", '"', "[", "{")):
        return _plain(text)
    value, end = _value(text, 0, depth=0)
    if end != len(text):
        raise ValueError
    return value


def resolve(value: Any, look_up: Callable[[str], Any]) -> Any:
    """Replaces the references in a value. One that leads nowhere becomes a gap. `look_up` gives a key's value."""
    if isinstance(value, list):
        return [resolve(item, look_up) for item in value]
    for _ in range(MOST_REFERENCES):
        found = REFERENCE.search(value) if isinstance(value, str) else None
        if not found:
            return value
        target = _target(found[1].strip(), look_up)
        if found[0] == value:
            value = target
        elif len(value) < MAX_CHARACTERS:
            value = f"{value[: found.start()]}{target}{value[found.end() :]}"
    return gaps.unknown("a reference to itself")


def _target(reference: str, look_up: Callable[[str], Any]) -> Any:
    resolver, _, arguments = reference.partition(":")
    name, has_default, default = map(str.strip, arguments.partition(","))
    key = name if resolver == "oc.select" else reference
    value = os.environ.get(name) if resolver == "oc.env" else look_up(key)
    if value is not None:
        return value
    if has_default and resolver in ("oc.env", "oc.select"):
        return _plain(default.strip("'\""))
    return gaps.unknown(f"the reference to {name or reference}")


def _value(text: str, position: int, depth: int) -> tuple[Any, int]:
    """Reads the value that begins at `position`, and returns it with the position of its end."""
    token = TOKEN.match(text, position)
    if not token or depth > MAX_DEPTH:
        raise ValueError
    if quoted := token["quoted"]:
        return quoted[1:-1].replace(f"\\{quoted[0]}", quoted[0]), token.end()
    if token["plain"]:
        return _plain(token["plain"].strip()), token.end()
    if token["mark"] not in "[{":
        raise ValueError
    is_list = token["mark"] == "["
    closing = "]" if is_list else "}"
    entries: dict[Any, Any] = {}
    position = token.end()
    while (token := TOKEN.match(text, position)) is None or token["mark"] != closing:
        if entries:
            if not token or token["mark"] != ",":
                raise ValueError
            position = token.end()
        name: Any = len(entries)
        if not is_list:
            if not (named := ENTRY_NAME.match(text, position)):
                raise ValueError
            name, position = named[1], named.end()
        entries[name], position = _value(text, position, depth + 1)
    return list(entries.values()) if is_list else entries, token.end()


def _plain(text: str) -> Any:
    if text.lower() in CONSTANTS:
        return CONSTANTS[text.lower()]
    if INTEGER.fullmatch(text):
        return int(text)
    if FLOAT.fullmatch(text):
        return float(text)
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)
