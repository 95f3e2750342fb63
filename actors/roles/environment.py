"""An environment actor. It plays each episode as a coroutine, and asks the ticket's sampler for the model's turns."""

from ray.exceptions import RayError

from actors.roles.worker import Worker
from actors.runtime import ActorHandle
from policy.base.environment import keep_off_accelerators
from policy.base.episodes import Episode, Group
from rollout.environments.player import Player
from rollout.environments.setup import EnvironmentSetup
from rollout.setup import Order


class _RemoteSampler:
    def __init__(self, handle: ActorHandle) -> None:
        self._handle = handle

    async def take_turn(self, order: Order) -> Episode:
        group: Group = await self._handle.sample.remote(order)
        return group.episodes[0]

    def forget(self, conversation: str) -> None:
        self._handle.forget.remote(conversation)


class EnvironmentActor(Worker):
    async def start(self, setup: EnvironmentSetup, serial: int) -> None:
        keep_off_accelerators()
        self._player = await self._run(Player, setup)
        await self._player.warm()

    async def play(self, order: Order, sampler: ActorHandle, steps_done: int) -> Group | None:
        """Returns the order's group, or None if the sampler has failed. That is no fault of this actor's."""
        # The heartbeat need not watch this work: env.timeout_s bounds each call, and the sampler has its own.
        try:
            return await self._player.play(order, _RemoteSampler(sampler), steps_done)
        except RayError:
            return None

    async def keep_at_most(self, instances: int) -> None:
        """Ends idle instances of the user's environment, now and as episodes end, until so many are left."""
        self._player.keep_at_most(instances)

    async def close(self) -> None:
        """Ends the processes of the user's code, and passes on the last of what they have printed."""
        self._player.close()
