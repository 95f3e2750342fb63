"""Shortens groups of episodes, so that they fit in a number of bytes."""

import heapq
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from paceline.report.shown import ShownGroup


class Limits(NamedTuple):
    answers: int
    """The most answers of one group."""
    characters: int
    """A longer text loses its middle."""


LIMITS = [
    *(Limits(16, characters) for characters in (4000, 2000, 1000)),
    *(Limits(answers, 1000) for answers in (8, 4)),
    *(Limits(2, characters) for characters in (1000, 500, 250, 100, 50)),
]
"""These are tried in order. A few answers that can be read are worth more than many that cannot."""
TEXTS = "question", "prompt", "answer", "text"
"""The keys of groups, episodes and their parts that may hold a long text."""


def as_json(value: Any) -> str:
    """Returns JSON that is safe inside a script element, where "</script" or "<!--" would be read as HTML."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace("<", "\\u003c")


def fitting(groups: Iterable[ShownGroup], size: int, at_least: int = 1) -> list[ShownGroup]:
    """Returns as many of the first groups as fit in `size` bytes, and reads no further in `groups`.

    The first group is shortened until `at_least` such groups would fit, and the later groups get the same limits.
    """
    kept: list[ShownGroup] = []
    for group in groups:
        if not kept:
            limits = next((one for one in LIMITS if _bytes(_within(group, one)) * at_least <= size), LIMITS[-1])
        short = _within(group, limits)
        size -= _bytes(short)
        if size < 0:
            break
        kept.append(short)
    return kept


def _within(group: ShownGroup, limits: Limits) -> ShownGroup:
    """Keeps the answers with the strongest advantages. If only one in 64 was rewarded, that is the one to read."""
    episodes = group["episodes"]
    strongest = heapq.nlargest(limits.answers, range(len(episodes)), key=lambda at: abs(episodes[at]["advantage"] or 0))
    return _shortened(group | {"episodes": [episodes[at] for at in sorted(strongest)]}, limits.characters)


def _shortened(shown: dict[str, Any], longest: int) -> dict[str, Any]:
    """Cuts the middle out of the long texts of a group, of an episode or of a part of one."""
    shorter = shown | {key: _without_middle(shown[key], longest) for key in TEXTS if isinstance(shown.get(key), str)}
    for key in ("episodes", "parts"):
        if key in shown:
            shorter[key] = [_shortened(inner, longest) for inner in shown[key]]
    return shorter


def _bytes(group: ShownGroup) -> int:
    return len(as_json(group).encode(errors="replace"))


def _without_middle(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"
