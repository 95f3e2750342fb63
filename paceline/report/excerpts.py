"""The episodes that the report shows: as many as fit in a number of bytes."""

import heapq
import json
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from paceline.runs.stored import StoredRun

MOST_STEPS, MOST_GROUPS, MOST_ANSWERS, MOST_QUESTIONS = 24, 16, 16, 100
LONGEST_TEXT = 4000


def as_json(value: Any) -> str:
    """Safe inside a script element, which "</script" or "<!--" would disturb."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace("<", "\\u003c")


def training_steps(run: StoredRun, size: int) -> list[dict[str, Any]]:
    """The first, the last, and some between them."""
    steps = [row["step"] for row in run.metrics if "reward/mean" in row]
    chosen = sorted({steps[at * (len(steps) - 1) // (MOST_STEPS - 1)] for at in range(MOST_STEPS if steps else 0)})
    return [
        {"step": step, "groups": _fitting(islice(_groups(run, "episodes", step), MOST_GROUPS), size // len(chosen))}
        for step in chosen
    ]


def before_and_after(run: StoredRun, size: int) -> dict[str, Any] | None:
    versions = [row["step"] for row in run.metrics if "eval/reward" in row]
    if len(versions) < 2:
        return None
    # By the prompt, since the held-out rows may have changed between the two.
    first, last = (
        {g["prompt"]: g["episodes"][0] for g in islice(_groups(run, "eval", v), MOST_QUESTIONS)}
        for v in (versions[0], versions[-1])
    )
    pairs = ({"prompt": prompt, "episodes": [first[prompt], last[prompt]]} for prompt in first if prompt in last)
    return {"versions": [versions[0], versions[-1]], "groups": _fitting(pairs, size)}


def _groups(run: StoredRun, kind: str, number: int) -> Iterator[dict[str, Any]]:
    for (_, prompt), own in groupby(run.episodes(kind, number), lambda e: (e["ticket"], e["prompt"])):
        episodes = [
            {name: e[name] for name in ("text", "finish", "reward", "rewards", "advantage")}
            | {"tokens": len(e["tokens"])}
            for e in own
        ]
        # The one answer in 64 that was rewarded is the one to read.
        shown = heapq.nlargest(MOST_ANSWERS, enumerate(episodes), lambda pair: abs(pair[1]["advantage"] or 0))
        yield {"prompt": prompt, "size": len(episodes), "episodes": [episode for _, episode in sorted(shown)]}


def _fitting(groups: Iterator[dict[str, Any]], size: int) -> list[dict[str, Any]]:
    """The first group is shortened until it fits, and those after it by as much."""
    kept: list[dict[str, Any]] = []
    longest = LONGEST_TEXT
    for group in groups:
        while not kept and longest > 50 and _bytes(_shortened(group, longest)) > size:
            longest //= 2
        if (size := size - _bytes(short := _shortened(group, longest))) < 0:
            break
        kept.append(short)
    return kept


def _bytes(group: dict[str, Any]) -> int:
    return len(as_json(group).encode())


def _shortened(group: dict[str, Any], longest: int) -> dict[str, Any]:
    def cut(text: str) -> str:
        half = longest // 2
        return (
            text
            if len(text) <= longest
            else f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"
        )

    return group | {
        "prompt": cut(group["prompt"]),
        "episodes": [e | {"text": cut(e["text"])} for e in group["episodes"]],
    }
