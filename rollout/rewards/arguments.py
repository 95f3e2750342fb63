"""Builds the arguments of a user's reward function, as TRL would pass them."""

from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from policy.base.episodes import Group
from rollout.rewards.calls import Arguments


def own_arguments(group: Group, indices: Sequence[int], texts: Sequence[str], step: int, steps: int) -> Arguments:
    """Returns the arguments for the episodes at `indices`. `texts` has the answer of each of the group's episodes."""

    def completion(index: int) -> Any:
        if messages := group.episodes[index].messages:
            return deepcopy(list(messages))
        if isinstance(group.prompt.content, str):
            return texts[index]
        return [{"role": "assistant", "content": texts[index]}]

    # Each episode gets a copy, since a function may change its arguments, as by adding the answer to the messages.
    arguments: Arguments = {name: [deepcopy(value) for _ in indices] for name, value in group.prompt.columns.items()}
    arguments["prompts"] = [deepcopy(group.prompt_of(group.episodes[index]).content) for index in indices]
    arguments["completions"] = [completion(index) for index in indices]
    arguments["completion_ids"] = [list(group.episodes[index].tokens) for index in indices]
    arguments["trainer_state"] = SimpleNamespace(global_step=step, max_steps=steps)
    return arguments
