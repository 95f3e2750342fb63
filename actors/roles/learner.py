"""One rank of the learner as an actor. JAX is imported only here, once the actor knows its chips."""

import asyncio
import socket
from typing import TYPE_CHECKING

from actors.roles.on_devices import OnDevices
from learner.setup import LearnerSetup, Update
from policy.base.episodes import Group
from policy.base.storage import open_path
from policy.transfer.changes import Changes, find_changes

if TYPE_CHECKING:
    from policy.transfer.chunks import Chunk, ChunkWriter

SAVE_S = 3600
"""The time limit for a save. Orbax limits the writing of the arrays, but not every request that it makes."""


class LearnerActor(OnDevices):
    _writer: "ChunkWriter"

    async def start(self, setup: LearnerSetup, serial: int) -> None:
        await self._run(self._build_learner, setup)

    async def free_address(self) -> str:
        """Returns an address on this host at which the gang's coordinator can listen."""
        from ray.util import get_node_ip_address

        with socket.create_server((get_node_ip_address(), 0)) as probe:
            return "{}:{}".format(*probe.getsockname())

    async def reply_to_probe(self, probe: str, reply: str) -> bool:
        """If this host sees the driver's file `probe`, writes the file `reply` for the driver to see."""

        def look_and_write() -> bool:
            return open_path(probe).exists() and open_path(reply).write_text("seen") > 0

        return await self._run(look_and_write)

    async def learn(self, groups: list[Group]) -> Update:
        return await self._run_watched(self._learner.learn, groups, self._note_progress)

    async def open_snapshot(self) -> tuple[bytes, int]:
        """Returns the manifest of this rank's part of the newest version, and its number of chunks."""
        from policy.transfer.chunks import ChunkWriter

        self._writer = await self._run_watched(lambda: ChunkWriter(self._learner.snapshot()))
        return self._writer.manifest, len(self._writer)

    async def chunk(self, index: int) -> "Chunk":
        """Returns one chunk. Unlike an object from `ray.put`, a result belongs to the caller and outlives the actor."""
        return await self._run_watched(self._writer.chunk, index)

    async def changes(self, old: "Chunk", new: "Chunk") -> list[Changes] | None:
        """Compares two versions of a chunk where they lie in the object store, beside the learner's next step."""
        return await asyncio.to_thread(find_changes, old, new)

    async def close_snapshot(self) -> None:
        del self._writer

    async def save(self) -> None:
        await self._run(self._learner.save)

    async def finish_saving(self) -> None:
        # This does not use the work thread, which may be stuck in a collective if another rank has failed.
        try:
            await asyncio.wait_for(asyncio.to_thread(self._learner.checkpoints.wait), SAVE_S)
        except TimeoutError as error:
            raise TimeoutError(f"The checkpoint was not written in time. {error}") from error

    async def export(self, folder: str | None) -> None:
        await self._run_watched(self._learner.export, folder, self._note_progress)

    def _build_learner(self, setup: LearnerSetup) -> None:
        from learner.update import Learner
        from policy.files.layout import exported_layout

        self._learner = Learner(setup, self._devices[setup.device_slice], compile_ahead=True)
        if (setup.start or setup.model.saved) and setup.steps:
            # This fetches the tensors that the export copies. During the export, a download would look like a hang.
            exported_layout(setup.model)
