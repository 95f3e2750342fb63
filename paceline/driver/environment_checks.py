"""The start-up checks of tools and environments. Their code runs in processes of its own, and never in the driver."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from paceline.driver.script_objects import ScriptObjects
from paceline.settings.config import Config
from policy.base.episodes import Episode, Failure, Group, Prompt
from policy.base.errors import PacelineError, Unreachable
from rollout.config import UNIT_TESTS
from rollout.data.tools import Tools
from rollout.environments.kinds import EnvironmentCode, Kinds, check_built_in, describe_kind
from rollout.environments.player import Player
from rollout.environments.processes import EpisodeProcesses, NoReply, StillComputing
from rollout.environments.setup import EnvironmentSetup
from rollout.rewards.functions import takes_environments
from rollout.rewards.trial import NETWORK_ERRORS, is_excused, judge_trial, trial_groups
from rollout.sandbox.pool import check_installed
from rollout.setup import Order, Sampling
from rollout.user_code import UserCode

log = logging.getLogger("paceline")

DESCRIBE_S = 120
"""Describing the tools imports transformers, which gets this long on top of `env.timeout_s`."""


@dataclass(frozen=True)
class CheckedEnvironments:
    code: EnvironmentCode
    """Each record has the text or the pickle that was checked."""
    kinds: Kinds

    @property
    def offered(self) -> dict[str | None, Tools]:
        """The schemas of the tools that each kind of environment offers."""
        return {name: kind.tools for name, kind in self.kinds.items()}


def check_environments(config: Config, objects: ScriptObjects, rewards: Sequence[UserCode]) -> CheckedEnvironments:
    """Loads `env.tools` and `env.factory`, and finds out what they offer. `rewards` are the run's reward functions."""
    for tool in config.env.parsed_tools:
        check_built_in(tool)
    factory = config.env.parsed_factory
    code = EnvironmentCode(
        tools=tuple(objects.fill_in(tool).pinned() for tool in config.env.parsed_tools),
        factory=objects.fill_in(factory).pinned() if factory else None,
        rewards=tuple(filter(takes_environments, rewards)) if factory else (),
    )
    if code.has_python:
        check_installed("env.tools")
    if UNIT_TESTS in config.rewards.functions:
        check_installed("rewards.functions")
    if code.rewards and config.rewards.per_call == "group":
        raise PacelineError(
            f"The reward {code.rewards[0]} takes `environments`, and each environment lives in a process of its own. "
            "So it gets one episode in a call, and rewards.per_call=group cannot hold. Leave that setting out."
        )
    if not code.needs_processes:
        return CheckedEnvironments(code, {None: describe_kind(code, None)})
    with closing(EpisodeProcesses(code)) as processes:
        kinds = asyncio.run(_describe(processes, config.env.timeout_s + DESCRIBE_S))
    _check_rewards(config, kinds)
    _announce(kinds)
    return CheckedEnvironments(code, kinds)


def try_environment(setup: EnvironmentSetup, prompts: Sequence[Prompt], missing_packages: bool = False) -> None:
    """Plays each prompt once on a made-up answer, which resets an environment and calls the rewards that need it."""
    if not setup.code.factory:
        return
    once = replace(
        setup,
        env=setup.env.model_copy(update={"max_turns": 1, "retries": 0}),
        rewards=setup.rewards.model_copy(update={"retries": 0, "functions": []}),
    )
    with closing(Player(once)) as player:
        for group in asyncio.run(_play_each(player, prompts, setup.tokenizer)):
            _judge_episode(group, missing_packages)


async def _play_each(player: Player, prompts: Sequence[Prompt], tokenizer: str) -> list[Group]:
    groups = []
    for trial in trial_groups(prompts, tokenizer):
        turn = trial.episodes[0]
        order = Order(0, trial.prompt, 1, Sampling(len(turn.tokens) + 1, 1.0), seed=(0,))
        groups.append(await player.play(order, _SameTurn(turn), step=0))
    return groups


def _judge_episode(group: Group, missing_packages: bool) -> None:
    row = f"the first row of {group.prompt.source}" if group.prompt.source else "the first row"
    for failure in group.failures:
        if failure.kind != "environment":
            judge_trial(group, real_row=True, missing_packages=missing_packages)
        elif is_excused(failure, real_row=True, missing_packages=missing_packages):
            log.warning(f"env.factory is unchecked. In a trial episode, {failure.function} failed: {failure.summary}")
        else:
            raise PacelineError(
                f"env.factory: {failure.function} failed in a trial episode on {row}: {failure.summary}"
            )


class _SameTurn:
    """Stands in for a sampler, and always draws the same turn."""

    def __init__(self, turn: Episode) -> None:
        self._turn = turn

    async def take_turn(self, order: Order) -> Episode:
        return self._turn

    def forget(self, conversation: str) -> None:
        """It keeps nothing."""


async def _describe(processes: EpisodeProcesses, timeout_s: float) -> Kinds:
    try:
        async with processes.borrow() as process:
            process.spoil()
            described: Kinds | Failure = await process.ask("describe", timeout_s=timeout_s)
    except (NoReply, StillComputing) as error:
        raise Unreachable(f"env.factory gave no environment: {error or 'it took too long'}. Check it.") from None
    if isinstance(described, Failure):
        kind = Unreachable if NETWORK_ERRORS.intersection(described.raised) else PacelineError
        raise kind(f"env.factory failed when it was called without arguments: {described.summary} Correct it.")
    return described


def _check_rewards(config: Config, kinds: Kinds) -> None:
    own = [kind.reward_name for kind in kinds.values() if kind.reward_name]
    names = config.rewards.names
    if not (names or config.teacher.name) and len(own) < len(kinds):
        raise PacelineError(
            "The run has no reward. Give the environment a method get_reward, or name a function in rewards.functions."
        )
    if twice := set(own) & set(names):
        raise PacelineError(f"An environment and a reward function are both named {min(twice)}. Rename one.")
    if unknown := [name for name in config.rewards.chosen_correctness if name not in (*names, *own)]:
        choices = " or ".join(dict.fromkeys(names + own))
        advice = f"Use {choices}" if choices else "Add it to rewards.functions, with rewards.weights=0"
        raise PacelineError(f"rewards.correctness={unknown[0]} names no reward. {advice}.")


def _announce(kinds: Kinds) -> None:
    for name, kind in kinds.items():
        offers = []
        if kind.tools:
            offers.append(f"The model may call {', '.join(kind.tool_names)}.")
        if kind.takes_text:
            offers.append(f"Its turns go to {kind.reward_name}.step.")
        if not offers:
            offers.append("The environment has no tool and no step(text), so every episode has one turn.")
        log.info(" ".join(offers if name is None else [f"In {name}:", *offers]))
