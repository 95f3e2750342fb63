"""Turns the records of an episode file into what the page shows of them."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.report.series import rounded

type Record = dict[str, Any]
type ShownEpisode = dict[str, Any]
type ShownGroup = dict[str, Any]
"""A prompt with some of its episodes. It is `Group` in `web/types.d.ts`."""

MOST_PARTS = 40
"""A conversation with more messages and calls than this loses its middle."""
LONGEST_NAME = 50
USER_TURNS = {
    "<|im_start|>user\n": "<|im_end|>",
    "<|start_header_id|>user<|end_header_id|>": "<|eot_id|>",
    "<start_of_turn>user\n": "<end_of_turn>",
}
"""How the common chat templates begin and end a user's message. Older runs did not record the question by itself."""


def shown_group(record: Record, episodes: Sequence[ShownEpisode]) -> ShownGroup:
    """Returns the prompt of `record`, with these episodes. Its whole text is left out if the question is all of it."""
    question = record.get("question") or _question_in(record["prompt"])
    return {
        "question": question,
        "prompt": record["prompt"] if record["prompt"] != question else None,
        "source": record.get("source"),
        "answer": record.get("answer"),
        "episodes": list(episodes),
    }


def shown_episode(record: Record, judge: str | None) -> ShownEpisode:
    shown = {
        "text": record["text"],
        "finish": record["finish"],
        "reward": _number(record["reward"]),
        "rewards": {name: _number(value) for name, value in record["rewards"].items()},
        "advantage": _number(record["advantage"]),
        "isRight": is_right(record, judge),
        "tokens": sum(record["mask"]) if "mask" in record else len(record["tokens"]),
        "version": record.get("version"),
    }
    if record.get("failed") and not record.get("fault"):
        shown["failed"] = record["failed"]
    if record.get("teacher_logprobs") and shown["tokens"]:
        shown["teacherKl"] = _number((sum(record["logprobs"]) - sum(record["teacher_logprobs"])) / shown["tokens"])
    if record.get("messages"):
        shown["text"] = ""
        shown["parts"] = _without_middle_parts([part for message in record["messages"] for part in _parts(message)])
    elif record.get("fault"):
        shown["text"] = record["fault"]
    return shown


def judge_among(judges: Sequence[str], records: Sequence[Record]) -> str | None:
    """Returns the reward that says which of one prompt's answers are right, by the rule of the held-out accuracy.

    It is the first that scored one of them, or would have but for a failure. So a failed call counts as wrong.
    """
    for name in judges:
        for record in records:
            # Older runs did not record failures, and there an episode without any reward stands for one.
            has_failed = name in record["failed"] if "failed" in record else record["reward"] is None
            if record["rewards"].get(name) is not None or has_failed or record.get("fault"):
                return name
    return None


def is_right(record: Record, judge: str | None) -> bool | None:
    return record["rewards"].get(judge) == 1 if judge else None


def _question_in(prompt: str) -> str:
    for opening, closing in USER_TURNS.items():
        if opening in prompt:
            return prompt.rpartition(opening)[2].partition(closing)[0].strip()
    return prompt


def _number(value: float | None) -> float | None:
    """JSON has no NaN and no infinity, and one of them would leave the whole page empty."""
    return rounded(value) if value is not None and math.isfinite(value) else None


def _parts(message: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Yields what the page shows of one message of a conversation, each part with its kind, its label and its text."""
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    if message["role"] != "assistant":
        yield {"kind": "reply", "label": message.get("name", "environment")[:LONGEST_NAME], "text": content}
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
        label = f"call {call['name'][:LONGEST_NAME]}"
        yield {"kind": "call", "label": label, "text": "\n".join(arguments)}


def _without_middle_parts(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    if len(parts) <= MOST_PARTS:
        return parts
    half = MOST_PARTS // 2
    gap = {"kind": "thought", "label": "…", "text": f"{len(parts) - 2 * half:,} more messages and calls"}
    return [*parts[:half], gap, *parts[-half:]]
