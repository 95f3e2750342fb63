"""Chooses the episodes that the report shows, and shortens them to fit in a number of bytes."""

import heapq
import json
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from paceline.runs.stored import StoredRun
from policy.base.metric_names import Metric

type ShownEpisode = dict[str, Any]
type ShownGroup = dict[str, Any]
"""A prompt with some of its episodes, in the form that page.js reads."""

MOST_STEPS = 24
MOST_GROUPS_OF_STEP = 16
MOST_ANSWERS_OF_GROUP = 16
MOST_HELD_OUT_PROMPTS = 100
MOST_PARTS = 40
"""A conversation with more messages and calls than this loses its middle."""
LONGEST_TEXT = 4000
"""A text with more characters than this always loses its middle."""
SHORT_TEXT = 50
"""The limit on a text's length is not lowered any further once it is this low."""


def as_json(value: Any) -> str:
    """Returns JSON that is safe inside a script element, where "</script" or "<!--" would be read as HTML."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace("<", "\\u003c")


def training_steps(run: StoredRun, size: int) -> list[dict[str, Any]]:
    """Returns groups from the first step, the last step and some between them, in at most `size` bytes."""
    chosen = _spread_evenly([row["step"] for row in run.metrics if Metric.REWARD in row])
    excerpts = []
    for step in chosen:
        groups = islice(_groups(run, "episodes", step), MOST_GROUPS_OF_STEP)
        excerpts.append({"step": step, "groups": _fitting(groups, size // len(chosen))})
    return excerpts


def before_and_after(run: StoredRun, size: int) -> dict[str, Any] | None:
    """Returns held-out prompts with an answer from the first and from the last evaluation, in at most `size` bytes.

    It returns None for a run that has had fewer than two evaluations.
    """
    versions = [row["step"] for row in run.metrics if Metric.EVAL_REWARD in row]
    if len(versions) < 2:
        return None
    # Answers are paired by their prompt, since the held-out rows may have changed between the two evaluations.
    first, last = _answers_by_prompt(run, versions[0]), _answers_by_prompt(run, versions[-1])
    pairs = ({"prompt": prompt, "episodes": [first[prompt], last[prompt]]} for prompt in first if prompt in last)
    return {"versions": [versions[0], versions[-1]], "groups": _fitting(pairs, size)}


def _spread_evenly(steps: list[int]) -> list[int]:
    if not steps:
        return []
    last = len(steps) - 1
    return sorted({steps[index * last // (MOST_STEPS - 1)] for index in range(MOST_STEPS)})


def _answers_by_prompt(run: StoredRun, version: int) -> dict[str, ShownEpisode]:
    groups = islice(_groups(run, "eval", version), MOST_HELD_OUT_PROMPTS)
    return {group["prompt"]: group["episodes"][0] for group in groups}


def _groups(run: StoredRun, kind: str, number: int) -> Iterator[ShownGroup]:
    """Yields the groups of an episode file. Of a large group it keeps the answers with the strongest advantages."""
    for (_, prompt), records in groupby(run.episodes(kind, number), lambda one: (one["ticket"], one["prompt"])):
        episodes = [_shown_episode(record) for record in records]
        # If only one answer in 64 was rewarded, that is the one to read.
        strongest = heapq.nlargest(
            MOST_ANSWERS_OF_GROUP, range(len(episodes)), key=lambda index: abs(episodes[index]["advantage"] or 0)
        )
        yield {"prompt": prompt, "size": len(episodes), "episodes": [episodes[index] for index in sorted(strongest)]}


def _shown_episode(record: dict[str, Any]) -> ShownEpisode:
    shown = {key: record[key] for key in ("text", "finish", "reward", "rewards", "advantage")}
    shown["tokens"] = sum(record["mask"]) if "mask" in record else len(record["tokens"])
    if record.get("messages"):
        shown["text"] = ""
        shown["parts"] = _without_middle_parts([part for message in record["messages"] for part in _parts(message)])
    elif record.get("fault"):
        shown["text"] = record["fault"]
    return shown


def _parts(message: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Yields what the page shows of one message of a conversation, each part with its kind, its label and its text."""
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    if message["role"] != "assistant":
        yield {"kind": "reply", "label": message.get("name", "environment")[:SHORT_TEXT], "text": content}
        return
    if thought := message.get("reasoning_content"):
        yield {"kind": "thought", "label": "thought", "text": thought}
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if content or not calls:
        yield {"kind": "model", "label": "model", "text": content}
    for call in calls:
        # A text is shown with its own line breaks, since it may well be a program.
        arguments = [
            f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for name, value in call["arguments"].items()
        ]
        label = f"call {call['name'][:SHORT_TEXT]}"
        yield {"kind": "call", "label": label, "text": "\n".join(arguments)}


def _without_middle_parts(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    if len(parts) <= MOST_PARTS:
        return parts
    half = MOST_PARTS // 2
    gap = {"kind": "thought", "label": "…", "text": f"{len(parts) - 2 * half:,} more messages and calls"}
    return [*parts[:half], gap, *parts[-half:]]


def _fitting(groups: Iterator[ShownGroup], size: int) -> list[ShownGroup]:
    """Returns as many groups as fit in `size` bytes.

    The texts of the first group are shortened until it fits, and the later groups get the same limit.
    """
    kept: list[ShownGroup] = []
    longest = LONGEST_TEXT
    for group in groups:
        if not kept:
            while longest > SHORT_TEXT and _bytes(_shortened(group, longest)) > size:
                longest //= 2
        short = _shortened(group, longest)
        size -= _bytes(short)
        if size < 0:
            break
        kept.append(short)
    return kept


def _bytes(group: ShownGroup) -> int:
    return len(as_json(group).encode())


def _shortened(group: ShownGroup, longest: int) -> ShownGroup:
    return group | {
        "prompt": _without_middle(group["prompt"], longest),
        "episodes": [_with_shorter_texts(episode, longest) for episode in group["episodes"]],
    }


def _with_shorter_texts(episode: ShownEpisode, longest: int) -> ShownEpisode:
    shorter = episode | {"text": _without_middle(episode["text"], longest)}
    if "parts" in episode:
        shorter["parts"] = [part | {"text": _without_middle(part["text"], longest)} for part in episode["parts"]]
    return shorter


def _without_middle(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"
