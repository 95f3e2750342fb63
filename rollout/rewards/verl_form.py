"""Calls a reward function that was written for verl, and reads what it returns. This runs in the reward process.

Such a function takes one answer as `solution_str`, or several as `solution_strs`. For each answer it returns a number,
or a dict whose `score` is the reward.
"""

from collections.abc import Callable, Mapping
from typing import Any

from policy.base.errors import PacelineError
from policy.base.redaction import excerpt
from rollout.user_code import UserCode

FOR_ONE = ("data_source", "solution_str", "ground_truth", "extra_info")
FOR_SEVERAL = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
"""verl's `batch` reward manager passes a list under each of these names."""
TRUTH_COLUMNS = ("reward_model", "ground_truth", "answer", "solution", "expected_answer")
"""The first of these columns that a row has filled gives its `ground_truth`."""
SHOWN_CHARACTERS = 80


def verl_arguments(arguments: Mapping[str, Any], takes_several: bool) -> dict[str, Any]:
    """Returns verl's arguments, given TRL's. Unless the function takes several answers, those hold exactly one."""
    answers = [_about_answer(arguments, index) for index in range(len(arguments["completions"]))]
    if takes_several:
        return dict(zip(FOR_SEVERAL, map(list, zip(*answers, strict=True)), strict=True))
    (answer,) = answers
    return dict(zip(FOR_ONE, answer, strict=True))


def take_scores(
    code: UserCode,
    results: list[Any],
    log_metric: Callable[[str, float], None],
    log_extra: Callable[[str, list[Any]], None],
) -> list[Any]:
    """Returns the score in each answer's result. A dict's other entries are saved, and its numbers are also logged."""
    scores = []
    others: dict[str, list[Any]] = {}
    for index, result in enumerate(results):
        if not isinstance(result, Mapping):
            scores.append(result)
            continue
        if "score" not in result:
            raise PacelineError(
                f"The reward {code} returned {excerpt(result, SHOWN_CHARACTERS)}. Put the reward under the key 'score'."
            )
        scores.append(result["score"])
        for name, value in result.items():
            if name != "score":
                others.setdefault(name, [None] * len(results))[index] = _unwrapped(value)
    for name, values in others.items():
        log_extra(name, values)
        for value in values:
            if isinstance(value, int | float):
                log_metric(name, value)
    return scores


def _about_answer(arguments: Mapping[str, Any], index: int) -> tuple[Any, str, Any, Any]:
    """Returns the values of `FOR_ONE` for one answer."""

    def column(name: str) -> Any:
        return arguments[name][index] if name in arguments else None

    completion = column("completions")
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    turns = [message for message in messages if message["role"] == "assistant"]
    text = (turns[-1].get("content") or "") if turns else ""

    truth = next((value for value in map(column, TRUTH_COLUMNS) if value is not None), None)
    if column("reward_model") is not None and isinstance(truth, dict):
        truth = truth.get("ground_truth")

    extra_info = column("extra_info")
    if isinstance(extra_info, dict | None):
        # verl adds these two, and counts the prompt as a turn.
        extra_info = (extra_info or {}) | {"num_turns": len(messages) + 1, "rollout_reward_scores": {}}
    return column("data_source"), text, truth, extra_info


def _unwrapped(value: Any) -> Any:
    """Returns the plain number in a scalar of NumPy or PyTorch. Other values stay as they are."""
    return value.item() if getattr(value, "shape", None) == () else value
