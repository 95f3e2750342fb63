"""A sampler as an actor.

Each `sample` call waits on a future of its own. One task steps the engine while any is open, and wakes them
as their groups finish. `load` fetches meanwhile, and swaps the weights between two of the engine's steps.
"""

import asyncio
from collections import deque
from concurrent.futures import Future
from dataclasses import replace

from actors.roles.learner import SnapshotParts
from actors.roles.on_devices import OnDevices
from policy.base.episodes import Group
from rollout.engines.registry import make_engine, prepare_process
from rollout.setup import Order, SamplerSetup


class SamplerActor(OnDevices):
    def __init__(self) -> None:
        super().__init__()
        self._arrived: deque[Order] = deque()
        self._ended: deque[str] = deque()
        """The conversations that the engine has yet to be told to forget."""
        self._waiting: dict[int, asyncio.Future[Group]] = {}
        self._generating: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    async def start(self, setup: SamplerSetup, serial: int) -> None:
        await self._run(self._build_sampler, setup, serial)

    async def sample(self, order: Order) -> Group:
        self._arrived.append(order)
        future = self._waiting[id(order)] = asyncio.get_running_loop().create_future()
        if self._generating is None or self._generating.done():
            self._generating = asyncio.create_task(self._generate())
        return await future

    async def forget(self, conversation: str) -> None:
        """Notes that an episode with several turns has ended. The engine hears of it before its next step."""
        self._ended.append(conversation)

    async def check(self) -> None:
        """Raises the error with which the engine has failed, if it has. Environments pass on only that it did."""
        if self._error:
            raise self._error

    async def load(self, parts: SnapshotParts) -> None:
        """Swaps in a snapshot's weights. Ray does not fetch references that lie inside a list, so we do."""
        from policy.snapshot import ChunkedSnapshot

        fetching = [(manifest, [chunk.future() for chunk in chunks]) for manifest, chunks in parts]
        # A busy sampler goes on generating until all are here. An idle one uploads each as it arrives.
        for chunk in (chunk for _, chunks in fetching for chunk in chunks):
            if self._waiting:
                await asyncio.wrap_future(chunk)
        await self._run_watched(self._sampler.load, ChunkedSnapshot(fetching, Future.result))

    def _before_importing_jax(self, setup: SamplerSetup) -> None:
        prepare_process(setup)

    def _build_sampler(self, setup: SamplerSetup, serial: int) -> None:
        from rollout.sampler import Sampler

        # Two engines with the same seed would draw the same random numbers.
        setup = replace(setup, seed=setup.seed + serial)
        self._sampler = Sampler(make_engine(setup, self._devices[setup.device_slice]), setup.concurrent_episodes)

    async def _generate(self) -> None:
        try:
            while self._waiting:
                for order, group in await self._run_watched(self._keep_stepping):
                    self._waiting.pop(id(order)).set_result(group)
        except Exception as error:
            self._error = error
            while self._waiting:
                self._waiting.popitem()[1].set_exception(error)

    def _keep_stepping(self) -> list[tuple[Order, Group]]:
        """Steps the engine until a group ends or another call wants the thread.

        It stays on the thread in the meantime, because the chips idle during each trip to the event loop.
        """
        while not (finished := self._step()) and self._calls == 1:
            self._note_progress()
        return finished

    def _step(self) -> list[tuple[Order, Group]]:
        while self._ended:
            self._sampler.forget(self._ended.popleft())
        while self._arrived:
            self._sampler.add(self._arrived.popleft())
        return self._sampler.step()
