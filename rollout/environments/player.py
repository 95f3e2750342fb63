"""Turns an order into a group: it plays the group's episodes side by side, and tries again those that meet a fault."""

import asyncio
import uuid
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

from policy.base.episodes import Episode, Group
from rollout.config import UNIT_TESTS, RewardsConfig
from rollout.environments.episode import Fault, Play, fault
from rollout.environments.processes import EpisodeProcess, EpisodeProcesses, NoReply
from rollout.environments.rewards import Given, give_rewards, names_given_here
from rollout.environments.setup import EnvironmentSetup
from rollout.rewards.decoding import AnswerDecoder
from rollout.rewards.scorer import pause_before_retry_s
from rollout.sandbox.pool import Sandbox, SandboxFault
from rollout.setup import Order


class TurnSampler(Protocol):
    """The ticket's sampler, as the episodes see it."""

    async def take_turn(self, order: Order) -> Episode:
        """Draws one turn."""

    def forget(self, conversation: str) -> None:
        """Says that an episode has ended, without waiting for the sampler to hear it."""


@dataclass
class _Played:
    episode: Episode
    given: Given
    restarts: int = 0
    summed_reward: str | None = None
    """In a game without `get_reward`, this names the reward that sums up its steps."""
    is_game_over: bool = False


class Player:
    def __init__(self, setup: EnvironmentSetup) -> None:
        """Imports the user's code in a process of its own, which may take any time."""
        self._setup = setup
        self._decoder = AnswerDecoder(setup.tokenizer, setup.rewards.format_pattern)
        self._sandbox = Sandbox()
        self._processes = EpisodeProcesses(setup.code) if setup.code.needs_processes else None

    async def warm(self) -> None:
        """Starts the sandbox if the run uses it, so that one which cannot start shows before the first episode."""
        if self._setup.code.has_python or UNIT_TESTS in self._setup.rewards.functions:
            await self._sandbox.warm()

    async def play(self, order: Order, sampler: TurnSampler, step: int) -> Group:
        """Returns the order's group, with the rewards that are given here. `step` is the number of finished steps."""
        tasks = [asyncio.create_task(self._play(order, index, sampler, step)) for index in range(order.group_size)]
        try:
            played = await asyncio.gather(*tasks)
        finally:
            # If the sampler is lost, or the user's code is wrong, the other episodes are of no use.
            for task in tasks:
                task.cancel()
        _cap_unfinished_games(played)
        _give_lost_rewards(played, self._setup.rewards)
        return _as_group(order, played)

    def keep_at_most(self, instances: int) -> None:
        if self._processes:
            self._processes.keep_at_most(instances)

    def close(self) -> None:
        self._sandbox.close()
        if self._processes:
            self._processes.close()

    async def _play(self, order: Order, index: int, sampler: TurnSampler, step: int) -> _Played:
        """An environment cannot be rewound, so after a fault the episode begins again, from `reset`."""
        restarts = 0
        while True:
            try:
                return replace(await self._try_once(order, index, sampler, step), restarts=restarts)
            except Fault as error:
                if restarts == self._setup.env.retries:
                    given = Given(dict.fromkeys(names_given_here(self._setup)), failures=[error.failure])
                    return _Played(Episode((), (), step, "fault"), given, restarts)
            await asyncio.sleep(pause_before_retry_s(restarts))
            restarts += 1

    async def _try_once(self, order: Order, index: int, sampler: TurnSampler, step: int) -> _Played:
        conversation = uuid.uuid4().hex
        try:
            async with self._borrow_process() as process:
                play = Play(self._setup, order, process, self._sandbox, self._decoder)
                await play.reset()
                try:
                    episode = play.transcript.as_episode(await play.run(conversation, index, sampler.take_turn))
                finally:
                    sampler.forget(conversation)
                given = await give_rewards(self._setup, play, episode, process, self._sandbox, step)
        except NoReply as error:
            raise fault("the episode", f"{error}.") from None
        except SandboxFault as error:
            raise fault("the sandbox", str(error)) from None
        sums_steps = play.kind.takes_text and not play.kind.has_get_reward
        summed_reward = play.kind.reward_name if sums_steps else None
        return _Played(episode, given, summed_reward=summed_reward, is_game_over=play.is_game_over)

    def _borrow_process(self) -> AbstractAsyncContextManager[EpisodeProcess | None]:
        return self._processes.borrow() if self._processes else nullcontext()


def _cap_unfinished_games(played: list[_Played]) -> None:
    """Gives an unfinished game no more than the worst of the group's finished games.

    Where losing or taking a step costs something, the model would otherwise learn to stall until a limit ends it.
    """
    for one in played:
        name = one.summed_reward
        if name and not one.is_game_over:
            rivals = [other for other in played if other is one or other.is_game_over]
            one.given.rewards[name] = min(other.given.rewards[name] or 0 for other in rivals)


def _give_lost_rewards(played: list[_Played], rewards: RewardsConfig) -> None:
    """Gives the group's worst score, or 0 if that is worse, where the model's own call has cost it the environment."""
    weights = dict(zip(rewards.names, rewards.weights or (), strict=False))
    for one in played:
        for name in one.given.lost:
            scores = [0, *(other.given.rewards[name] or 0 for other in played)]
            one.given.rewards[name] = min(scores) if weights.get(name, 1) >= 0 else max(scores)


def _as_group(order: Order, played: list[_Played]) -> Group:
    """The first episode's prompt becomes the group's. Another episode keeps its own only if that differs."""
    prompt = next((one.episode.prompt for one in played if one.episode.prompt), order.prompt)
    episodes = [
        replace(
            one.episode,
            prompt=None if one.episode.prompt and one.episode.prompt.tokens == prompt.tokens else one.episode.prompt,
            rewards=one.given.rewards,
            extra=one.given.extra,
            failed=bool(one.given.failures),
        )
        for one in played
    ]
    return Group(
        order.ticket,
        prompt,
        tuple(episodes),
        failures=tuple(
            replace(failure, episodes=(index,)) for index, one in enumerate(played) for failure in one.given.failures
        ),
        logged=tuple(logged for one in played for logged in one.given.logged),
        retries=sum(one.given.retries for one in played),
        restarts=sum(one.restarts for one in played),
    )
