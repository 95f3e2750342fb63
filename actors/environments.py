"""Hands tickets to the environment actors, and keeps the number of open episodes within its limits."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from actors.faults import Fault, Lost
from actors.pool import Pool
from actors.publisher import Sampler
from actors.roles.environment import EnvironmentActor, Played
from actors.roles.sampler import SamplerActor
from actors.supervised import SupervisedActor
from cluster.plan.layout import EPISODES_PER_ENVIRONMENT
from rollout.environments.setup import EnvironmentSetup
from rollout.setup import Order

type Environment = SupervisedActor[EnvironmentActor]


@dataclass(frozen=True)
class _Limits:
    actors: int
    """How many of the actors may have episodes."""
    each: int
    """How many episodes one of them may have open."""


class Environments:
    def __init__(self, pool: Pool[EnvironmentActor]) -> None:
        self.loads: WeakKeyDictionary[Environment, int] = WeakKeyDictionary()
        """The number of episodes that each actor has open."""
        self._allowed: WeakKeyDictionary[Environment, int] = WeakKeyDictionary()
        """How many instances each actor has been told that it may keep."""
        self._pool = pool
        self._setup: EnvironmentSetup = pool.role.setup

    @property
    def most_open_groups(self) -> int:
        """How many groups of a training step the actors may have open at once."""
        limits, group_size = self._limits(), self._setup.group_size
        return min(self._setup.open_episodes // group_size, limits.actors * max(1, limits.each // group_size))

    def choose(self, is_evaluation: bool) -> Environment | None:
        """Returns the actor for the next group, or None if the group must wait until others have ended."""
        episodes = self._setup.eval_samples if is_evaluation else self._setup.group_size
        if sum(self.loads.values()) + episodes > self._setup.open_episodes:
            return None
        limits = self._limits()
        ready = [actor for actor in self._pool.actors[: limits.actors] if actor.is_ready]
        best = min(ready, key=self.load_of, default=None)
        if best and self.load_of(best) and self.load_of(best) + episodes > limits.each:
            return None
        return best

    def load_of(self, actor: Environment) -> int:
        return self.loads.get(actor, 0)

    def assign(self, actor: Environment, episodes: int) -> None:
        self.loads[actor] = self.load_of(actor) + episodes

    def release(self, actor: Environment, episodes: int) -> None:
        self.loads[actor] -= episodes

    async def play(self, actor: Environment, order: Order, sampler: Sampler, steps_done: int) -> Played:
        """Has the actor play the order's episodes against the sampler. It raises `Lost` if either of them is."""
        if self._setup.env.concurrent_episodes != "auto":
            await self._divide_instances()
        played = await actor.call(EnvironmentActor.play, order, sampler.handle, steps_done)
        if played is None:
            await sampler.call(SamplerActor.check)
            nodes = [one.node for one in (actor, sampler) if one.node]
            raise Lost(Fault(f"{actor.name} could not reach {sampler.name}.", nodes))
        return played

    async def close(self) -> None:
        """Lets the idle actors end their processes. A busy one is not waited for, and is killed later."""
        idle = [actor for actor in self._pool.ready if not self.load_of(actor)]
        await asyncio.gather(*(actor.call(EnvironmentActor.close) for actor in idle), return_exceptions=True)

    async def _divide_instances(self) -> None:
        """After scaling up, has the older actors give up instances before a new actor makes any."""
        each = self._limits().each
        for actor in self._pool.ready:
            if self._allowed.get(actor) != each:
                # A lost actor keeps no instances.
                with suppress(Lost):
                    await actor.call(EnvironmentActor.keep_at_most, each)
                self._allowed[actor] = each

    def _limits(self) -> _Limits:
        """An actor keeps each instance that it has made, and an instance may hold one of a server's few sessions.

        So `env.concurrent_episodes` is divided among the actors, and bounds the run's instances too.
        """
        setup, actors = self._setup, len(self._pool.actors)
        if setup.env.concurrent_episodes == "auto":
            return _Limits(actors, EPISODES_PER_ENVIRONMENT)
        groups = setup.open_episodes // setup.group_size
        actors = min(actors, groups)
        return _Limits(actors, groups // actors * setup.group_size)
