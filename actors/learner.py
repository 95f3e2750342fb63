"""The learner as an actor. JAX is imported only here, once the actor knows its chips."""

from typing import TYPE_CHECKING

from actors.device_thread import OnDeviceThread
from cluster.placement import open_devices
from cluster.plan import Plan
from learner.setup import LearnerSetup, Update
from policy.episodes import Group

if TYPE_CHECKING:
    import jax

    from policy.snapshot import Chunk, ChunkWriter


class LearnerActor(OnDeviceThread):
    _writer: "ChunkWriter"

    async def start_learner(self, plan: Plan, setup: LearnerSetup) -> None:
        await self._run(self._build_learner, setup, await self._run(open_devices, plan.chip, plan.layout.learner_chips))

    async def learn(self, groups: list[Group]) -> Update:
        return await self._run(self._learner.learn, groups)

    async def open_snapshot(self) -> tuple[bytes, int]:
        """The newest version's manifest, and its number of chunks."""
        from policy.snapshot import ChunkWriter

        self._writer = await self._run(lambda: ChunkWriter(self._learner.snapshot()))
        return self._writer.manifest, len(self._writer)

    async def chunk(self, index: int) -> "Chunk":
        """Returned, not put: an object belongs to the caller, and so outlives this actor."""
        return await self._run(self._writer.chunk, index)

    async def close_snapshot(self) -> None:
        del self._writer

    async def save(self) -> None:
        await self._run(self._learner.save)

    async def finish_saving(self) -> None:
        await self._run(self._learner.checkpoints.wait)

    async def export(self, folder: str) -> None:
        await self._run(self._learner.export, folder)

    def _build_learner(self, setup: LearnerSetup, devices: "list[jax.Device]") -> None:
        from learner.update import Learner

        self._learner = Learner(setup, devices)
