"""The built-in rewards. `math`, `json` and `unit_tests` each have a file of their own."""

import re
from collections.abc import Callable
from typing import Any

from rollout.rewards.answers import after_thought, first_marked, stated_answers
from rollout.rewards.json_reward import equal_json
from rollout.rewards.math_reward import math
from rollout.rewards.unit_tests import unit_tests


def exact(
    completions: list[str], gold: list[str], cut_off: list[bool] | None = None, marked_only: bool = False
) -> list[float]:
    """Gives 1 if the marked answers, or else all that follows the thought, are exactly the gold text."""
    cut_off = cut_off or [False] * len(completions)
    scores = []
    for completion, right, is_cut_off in zip(completions, gold, cut_off, strict=True):
        text = after_thought(completion)
        # A text that was cut off is only the beginning of an answer, so nothing but a finished mark counts in it.
        answers = first_marked(text, is_cut_off) if is_cut_off or marked_only else stated_answers(text)
        scores.append(float(set(answers) == {right}))
    return scores


def well_formed(completions: list[str], pattern: str) -> list[float]:
    """Gives 1 if the whole completion matches the pattern. This is the `format` reward."""
    return [float(bool(re.fullmatch(pattern, completion.strip(), re.DOTALL))) for completion in completions]


def length_penalty(completion_ids: list[list[int]], limit: int, buffer: int) -> list[float]:
    """Gives 0, then falls to -1 over the last `buffer` tokens. This is equation 13 of DAPO (Yu et al. 2025)."""
    return [max(-1, min(0, (limit - buffer - len(ids)) / buffer)) for ids in completion_ids]


BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": math,
    "format": well_formed,
    "exact": exact,
    "json": equal_json,
    "length_penalty": length_penalty,
    "unit_tests": unit_tests,
}
