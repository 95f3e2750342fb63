"""An environment actor. It plays each episode as a coroutine, and asks the ticket's sampler for the model's turns."""

from dataclasses import dataclass

from ray.exceptions import RayError

from actors.clock import now
from actors.roles.worker import Worker
from actors.runtime import ActorHandle
from actors.usage import Call
from policy.base.environment import keep_off_accelerators
from policy.base.episodes import Episode, Group
from rollout.environments.player import Player
from rollout.environments.setup import EnvironmentSetup
from rollout.setup import Order


@dataclass(frozen=True)
class Played:
    group: Group
    calls: list[Call]
    """The calls to the sampler. Their times count from the start of the play, since each host has its own clock."""


class _RemoteSampler:
    def __init__(self, handle: ActorHandle) -> None:
        self.calls: list[Call] = []
        self._handle = handle
        self._began = now()

    async def take_turn(self, order: Order) -> Episode:
        began = now() - self._began
        group: Group = await self._handle.sample.remote(order)
        (turn,) = group.episodes
        self.calls.append(Call(began, now() - self._began, answers=1, tokens=len(turn.tokens)))
        return turn

    def forget(self, conversation: str) -> None:
        self._handle.forget.remote(conversation)


class EnvironmentActor(Worker):
    async def start(self, setup: EnvironmentSetup, serial: int) -> None:
        keep_off_accelerators()
        self._player = await self._run(Player, setup)
        await self._player.warm()

    async def play(self, order: Order, sampler: ActorHandle, steps_done: int) -> Played | None:
        """Returns the order's group, or None if the sampler has failed. That is no fault of this actor's."""
        # The heartbeat need not watch this work: env.timeout_s bounds each call, and the sampler has its own.
        remote = _RemoteSampler(sampler)
        try:
            return Played(await self._player.play(order, remote, steps_done), remote.calls)
        except RayError:
            return None

    async def keep_at_most(self, instances: int) -> None:
        """Ends idle instances of the user's environment, now and as episodes end, until so many are left."""
        self._player.keep_at_most(instances)

    async def close(self) -> None:
        """Ends the processes of the user's code, and passes on the last of what they have printed."""
        self._player.close()
