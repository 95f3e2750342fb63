"""The rewards that are given where an episode was played: those that need its environment, and `unit_tests`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from policy.base.episodes import Episode, Failure, Group
from rollout.config import UNIT_TESTS
from rollout.environments.episode import Play, fault
from rollout.environments.processes import EpisodeProcess, NoReply, StillComputing
from rollout.environments.setup import EnvironmentSetup
from rollout.rewards.arguments import own_arguments
from rollout.rewards.calls import Scores, timed_out
from rollout.rewards.scorer import pause_before_retry_s
from rollout.rewards.unit_tests import passes_tests
from rollout.sandbox.pool import Sandbox


@dataclass
class Given:
    """What the rewards of one episode have returned and logged."""

    rewards: dict[str, float | None]
    extra: dict[str, Any] = field(default_factory=dict)
    logged: list[tuple[str, float]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    retries: int = 0
    lost: list[str] = field(default_factory=list)
    """The rewards that could not be asked for, since a call computed until its environment had to be killed."""


def names_given_here(setup: EnvironmentSetup) -> list[str]:
    """Returns the names of the rewards that the environment role gives, and that scorers therefore do not."""
    names = [code.name for code in setup.code.rewards]
    if UNIT_TESTS in setup.rewards.functions:
        names.append(UNIT_TESTS)
    return names + list(dict.fromkeys(kind.reward_name for kind in setup.kinds.values() if kind.reward_name))


async def give_rewards(
    setup: EnvironmentSetup, play: Play, episode: Episode, process: EpisodeProcess | None, sandbox: Sandbox, step: int
) -> Given:
    """`step` is the number of finished steps, which functions see as `trainer_state.global_step`."""
    given = Given(dict.fromkeys(names_given_here(setup)))
    prompt, timeout_s = play.transcript.prompt, setup.rewards.timeout_s
    if UNIT_TESTS in given.rewards and setup.rewards.applies(UNIT_TESTS, prompt.source):
        given.rewards[UNIT_TESTS] = await passes_tests(sandbox, episode.text, prompt.columns, setup.env.timeout_s)
    if not process:
        return given

    calls: dict[str, Callable[[], Awaitable[Any]]] = {}
    for code in setup.code.rewards:
        if not setup.rewards.applies(code.name, prompt.source):
            continue
        arguments = own_arguments(Group(0, prompt, (episode,)), [0], [episode.text], step, setup.steps)
        request = "reward", code.name, arguments | setup.rewards.kwargs, timeout_s, setup.compat
        calls[code.name] = partial(process.ask, *request, timeout_s=timeout_s)
    if name := play.kind.reward_name:
        if play.kind.takes_text:
            given.rewards[name] = sum(play.step_rewards)
        if play.kind.has_get_reward:
            calls[name] = partial(process.ask, "own_reward", name, timeout_s=timeout_s)
    if calls and not process.is_alive:
        if episode.finish != "timeout":
            raise fault("the episode", "its process ended.")
        given.lost = list(calls)
        return given
    for name, call in calls.items():
        await _give(given, name, call, setup)
        if given.failures:
            break
    return given


async def _give(given: Given, name: str, call: Callable[[], Awaitable[Any]], setup: EnvironmentSetup) -> None:
    """Calls one reward, and calls it again after an error, as a scorer does. A timeout ends the environment."""
    for retries_made in range(setup.rewards.retries + 1):
        try:
            result: Scores | Failure = await call()
        except (StillComputing, NoReply) as error:
            is_timeout = isinstance(error, StillComputing) or error.is_timeout
            result = timed_out(name, setup.rewards.timeout_s) if is_timeout else Failure(name, "error", f"{error}.")
            break
        if isinstance(result, Scores):
            given.rewards[name] = result.values[0]
            given.extra |= {column: values[0] for column, values in result.extra.items()}
            given.logged += result.metrics
            return
        if retries_made < setup.rewards.retries:
            given.retries += 1
            await asyncio.sleep(pause_before_retry_s(retries_made))
    assert isinstance(result, Failure)
    given.failures.append(replace(result, function=name))
