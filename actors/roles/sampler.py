"""A sampler as an actor.

Each `sample` call waits on a future of its own. One task steps the engine while any is open, and wakes them
as their groups finish. `load` fetches and assembles a snapshot meanwhile, and swaps the weights between two of the
engine's steps.
"""

import asyncio
import time
from collections import deque
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from actors.roles.on_devices import OnDevices
from actors.roles.sync import Loaded, SnapshotPart
from policy.base.episodes import Group
from rollout.engines.registry import make_engine, prepare_process
from rollout.setup import Order, SamplerSetup

if TYPE_CHECKING:
    from policy.snapshot import Snapshot
    from policy.transfer.assembly import Arrival, HostSnapshot


class SamplerActor(OnDevices):
    def __init__(self) -> None:
        super().__init__()
        self._arrived: deque[Order] = deque()
        self._ended: deque[str] = deque()
        """The conversations that the engine has yet to be told to forget."""
        self._waiting: dict[int, asyncio.Future[Group]] = {}
        self._generating: asyncio.Task[None] | None = None
        self._error: Exception | None = None
        self._snapshot: HostSnapshot | None = None
        """The host's copy of the engine's weights, to which the next version's changes apply."""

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

    async def load(self, parts: list[SnapshotPart]) -> Loaded:
        """Swaps in a snapshot's weights. Ray does not fetch references that lie inside a list, so we do."""
        from policy.transfer.assembly import HostSnapshot

        arrivals = [(part.manifest, _start_fetching(part)) for part in parts]
        # Reading a large model's manifests takes a while, in which the event loop must still take orders.
        snapshot = await asyncio.to_thread(HostSnapshot, arrivals, self._sampler.shardings, self._snapshot)
        self._snapshot = snapshot
        # A busy sampler goes on generating until every tensor is ready. An idle one uploads each as soon as it is.
        for tensor in snapshot.assembling:
            if self._waiting:
                await asyncio.wrap_future(tensor)
        swap_s = await self._run_watched(self._swap, snapshot)
        # No tensor has waited for the empty chunk of a rank that holds only copies of other ranks' shards.
        fetched = [await asyncio.wrap_future(chunk) for _, chunks in arrivals for chunk in chunks]
        return Loaded(sum(piece.nbytes for chunk in fetched for piece in chunk), swap_s)

    def _swap(self, snapshot: "Snapshot") -> float:
        """Gives the engine the weights, and returns the seconds that it took."""
        began = time.monotonic()
        self._sampler.load(snapshot)
        return time.monotonic() - began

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


def _start_fetching(part: SnapshotPart) -> "list[Arrival]":
    async def fetch(chunk: Any, changes: Any) -> Any:
        # The learner finds no changes to send for a chunk in which too much has changed.
        if changes is not None and (found := await changes) is not None:
            return found
        return await chunk

    loop = asyncio.get_running_loop()
    pairs = zip_longest(part.chunks, part.changes or [])
    return [asyncio.run_coroutine_threadsafe(fetch(chunk, changes), loop) for chunk, changes in pairs]
