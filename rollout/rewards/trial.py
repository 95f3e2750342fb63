"""Tries each reward on a made-up answer, before any chip is claimed."""

import logging
from collections.abc import Sequence

from tokenizers import Tokenizer

from policy.base.episodes import Episode, Failure, Group, Prompt
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")

NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "gaierror", "URLError"}
TYPO_ERRORS = {"NameError", "ImportError", "SyntaxError"}


def trial_groups(prompts: Sequence[Prompt], tokenizer: str, has_turns: bool = False) -> list[Group]:
    """Returns for each prompt a group of two equal episodes, which give the gold answer if the prompt has one."""
    encoder = Tokenizer.from_str(tokenizer)
    groups = []
    for prompt in prompts:
        text = prompt.gold or "42"
        ids = tuple(encoder.encode(text, add_special_tokens=False).ids)
        messages = ({"role": "assistant", "content": text},) if has_turns else ()
        episode = Episode(ids, (0.0,) * len(ids), 0, "stop", text, messages=messages)
        groups.append(Group(0, prompt, (episode, episode)))
    return groups


def judge_trial(scored: Group, *, real_row: bool, missing_packages: bool = False) -> None:
    """Raises if a reward failed on the trial group, or only warns if the reward may not be to blame.

    `real_row` says that the prompt came from the data. `missing_packages` says that the run will have packages which
    this machine lacks.
    """
    source = scored.prompt.source or "data.train"
    last_failures = {failure.function: failure for failure in scored.failures}
    for failure in last_failures.values():
        if is_excused(failure, real_row, missing_packages):
            log.warning(f"The reward {failure.function} is unchecked. A trial call failed: {failure.summary}")
        else:
            raise PacelineError(
                f"The reward {failure.function} failed on a trial answer to the first row of {source}: "
                f"{failure.summary} Correct it; for an answer that it cannot score, it may return None."
            )


def is_excused(failure: Failure, real_row: bool, missing_packages: bool) -> bool:
    """Returns whether the cause may be the network, this machine's packages or a made-up row."""
    raised = set(failure.raised)
    if failure.kind == "timeout" or raised & NETWORK_ERRORS:
        return True
    if missing_packages and "ModuleNotFoundError" in raised:
        return True
    return not real_row and not raised & TYPO_ERRORS
