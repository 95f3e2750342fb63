"""Shortens groups of episodes, so that they fit in a number of bytes."""

import json
from collections.abc import Iterable
from typing import Any

from paceline.report.shown import ShownGroup

LONGEST_TEXT = 4000
"""A text with more characters than this always loses its middle."""
SHORT_TEXT = 50
"""The limit on a text's length is not lowered any further once it is this low."""
TEXTS = "question", "prompt", "answer", "text"
"""The keys of groups, episodes and their parts that may hold a long text."""


def as_json(value: Any) -> str:
    """Returns JSON that is safe inside a script element, where "</script" or "<!--" would be read as HTML."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace("<", "\\u003c")


def fitting(groups: Iterable[ShownGroup], size: int, at_least: int = 1) -> list[ShownGroup]:
    """Returns as many of the first groups as fit in `size` bytes, and takes no more than that from `groups`.

    The texts of the first group are shortened until `at_least` such groups would fit, and the later groups get the
    same limit.
    """
    kept: list[ShownGroup] = []
    longest = LONGEST_TEXT
    for group in groups:
        if not kept:
            while longest > SHORT_TEXT and _bytes(shortened(group, longest)) * at_least > size:
                longest //= 2
        short = shortened(group, longest)
        size -= _bytes(short)
        if size < 0:
            break
        kept.append(short)
    return kept


def shortened(shown: dict[str, Any], longest: int) -> dict[str, Any]:
    """Cuts the middle out of the long texts of a group, of an episode or of a part of one."""
    shorter = shown | {key: _without_middle(shown[key], longest) for key in TEXTS if isinstance(shown.get(key), str)}
    for key in ("episodes", "parts"):
        if key in shown:
            shorter[key] = [shortened(inner, longest) for inner in shown[key]]
    return shorter


def _bytes(group: ShownGroup) -> int:
    return len(as_json(group).encode(errors="replace"))


def _without_middle(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"
