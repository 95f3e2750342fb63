"""Takes each new version of the weights from the learner to the samplers. Each placement has its own way."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

from actors.background import BackgroundTasks
from actors.faults import Lost
from actors.gang import Gang
from actors.notifier import Notifier
from actors.pool import Pool
from actors.roles.fused import FusedActor
from actors.roles.sampler import SamplerActor
from actors.roles.sync import Loaded, SnapshotPart
from actors.supervised import SupervisedActor
from policy.base.errors import PacelineError

type Sampler = SupervisedActor[SamplerActor]


class Publisher(ABC):
    is_fused: bool
    """Whether the only sampler lives in the learner's actor."""

    def __init__(self, learner: Gang) -> None:
        self.versions: WeakKeyDictionary[Sampler, int] = WeakKeyDictionary()
        """The version that each sampler holds. One that has not yet loaded any is not listed."""
        self.last_loads: WeakKeyDictionary[Sampler, Loaded] = WeakKeyDictionary()
        """What it cost each sampler to load that version."""
        self._learner = learner

    @property
    def costliest_load(self) -> Loaded:
        """The most bytes and the longest swap among the last loads of the samplers that are ready."""
        loads = [self.last_loads[sampler] for sampler in self.samplers]
        fetched_bytes = max((load.fetched_bytes for load in loads), default=0)
        return Loaded(fetched_bytes, max((load.swap_s for load in loads), default=0.0))

    @property
    @abstractmethod
    def samplers(self) -> list[Sampler]:
        """The samplers that are ready for tickets."""

    @abstractmethod
    async def publish(self) -> None:
        """Offers the learner's newest version to the samplers, and returns once the learner is free again."""


class FusedPublisher(Publisher):
    """The weights go from device to device within one actor."""

    is_fused = True

    def __init__(self, learner: Gang) -> None:
        super().__init__(learner)
        self._actor = cast(SupervisedActor[FusedActor], learner.actors[0])

    @property
    def samplers(self) -> list[Sampler]:
        return [self._actor] if self._actor.is_ready else []

    async def publish(self) -> None:
        self.last_loads[self._actor] = await self._actor.call(FusedActor.hand_over)
        self.versions[self._actor] = self._learner.version


@dataclass(frozen=True)
class _Offer:
    version: int
    parts: list[SnapshotPart]
    changes_since: int | None = None
    """If the parts have changes, this is the version to which they apply."""


class SplitPublisher(Publisher):
    """The weights pass through Ray's object store.

    Whenever `changed` is notified, one task looks for samplers that do not hold the version on offer, and starts a load
    on each. So a sampler that is slow, new or a replacement catches up by itself, and holds nobody up.

    A sampler that holds the last version fetches only the changes from a learner rank on another host. Every other
    sampler fetches whole chunks, which on the rank's own host it reads where they lie.
    """

    is_fused = False

    def __init__(self, learner: Gang, pool: Pool[SamplerActor], tasks: BackgroundTasks, changed: Notifier) -> None:
        super().__init__(learner)
        self._pool = pool
        self._tasks = tasks
        self._changed = changed
        self._offer: _Offer | None = None
        self._loading: dict[Sampler, int] = {}
        """The samplers that are loading weights, each with the version that it loads."""
        tasks.start(self._keep_samplers_current())

    @property
    def samplers(self) -> list[Sampler]:
        return self._pool.ready

    async def publish(self) -> None:
        version = self._learner.version
        # At most two snapshots may be alive, so a sampler that still loads an older one is waited for.
        await self._changed.until(lambda: all(loading >= version - 1 for loading in self._loading.values()))
        is_first = self._offer is None
        if not self._crosses_hosts():
            # The object store can free the last snapshot before the next one is made.
            self._offer = None
        self._offer = self._new_offer(version, await self._learner.open_snapshot())
        self._changed.notify()
        await self._learner.close_snapshot(self._offer.parts)
        if is_first:
            await self._changed.until(self._all_with_a_host_are_ready)

    def _crosses_hosts(self) -> bool:
        return any(sampler.node != rank.node for sampler in self.samplers for rank in self._learner.actors)

    def _new_offer(self, version: int, parts: list[SnapshotPart]) -> _Offer:
        if last := self._offer:
            return _Offer(version, self._learner.with_changes(parts, last.parts), changes_since=last.version)
        return _Offer(version, parts)

    def _parts_for(self, sampler: Sampler, offer: _Offer) -> list[SnapshotPart]:
        """Returns the offer's parts, without the changes that this sampler cannot use or would gain nothing from."""
        holds_the_last = self.versions.get(sampler) == offer.changes_since
        return [
            part if holds_the_last and rank.node != sampler.node else part._replace(changes=None)
            for rank, part in zip(self._learner.actors, offer.parts, strict=True)
        ]

    def _all_with_a_host_are_ready(self) -> bool:
        return bool(self.samplers) and all(sampler.is_ready for sampler in self._pool.actors if sampler.node)

    async def _keep_samplers_current(self) -> None:
        while True:
            self._start_loads()
            await self._changed.wait()

    def _start_loads(self) -> None:
        if not self._offer:
            return
        for sampler in self._pool.actors:
            is_free = sampler.has_started and not sampler.fault and sampler not in self._loading
            if is_free and self.versions.get(sampler) != self._offer.version:
                self._loading[sampler] = self._offer.version
                self._tasks.start(self._load(sampler, self._offer))

    async def _load(self, sampler: Sampler, offer: _Offer) -> None:
        try:
            # The pool replaces a sampler that is lost.
            with suppress(Lost):
                self.last_loads[sampler] = await sampler.call(SamplerActor.load, self._parts_for(sampler, offer))
                self.versions[sampler] = offer.version
                sampler.mark_ready()
        except PacelineError:
            # Its weights may be wrong, and loading them again would end the same way.
            sampler.end()
            raise
        finally:
            del self._loading[sampler]
            sampler.changed.notify()
            self._changed.notify()
