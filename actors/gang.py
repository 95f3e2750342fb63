"""Lets the driver treat the learner's ranks as one learner.

Every call goes to all ranks before any is awaited, since they wait for each other in their collectives.
"""

import asyncio
import uuid

from actors.launcher import Launcher
from actors.role_table import Role
from actors.roles.learner import LearnerActor
from actors.roles.sync import SnapshotPart
from actors.supervised import SupervisedActor, call_all
from cluster.hosts.devices import Rank
from cluster.hosts.reservation import joined
from learner.setup import Update
from policy.base.episodes import Group
from policy.base.errors import PacelineError
from policy.base.storage import open_path


class Gang:
    def __init__(self, role: Role, launcher: Launcher, version: int) -> None:
        """Launches an actor on each of the role's seats. `version` is that of the weights that they will load."""
        self.role = role
        self.actors: list[SupervisedActor[LearnerActor]] = [
            launcher.launch(role, index, seat) for index, seat in enumerate(role.seats)
        ]
        self.version = version
        self.episodes = 0
        """The number of episodes that the learner is learning from right now."""
        self._launcher = launcher

    @property
    def nodes(self) -> list[str]:
        return [actor.node for actor in self.actors if actor.node]

    def has_all_hosts(self) -> bool:
        return all(actor.node for actor in self.actors)

    async def watch(self) -> None:
        """Raises `Lost` as soon as a rank is lost, whatever the loop is waiting for."""
        await asyncio.gather(*(actor.watch() for actor in self.actors))

    async def check_shared(self, folder: str) -> None:
        """Raises unless the driver and every rank see each other's files in the folder.

        Otherwise each host would keep its part of a checkpoint to itself, and the loss would show only at a resume.
        """
        name = f"{folder}/.probe-{uuid.uuid4().hex}"
        probe = open_path(name)
        replies = [open_path(f"{name}-{rank}") for rank in range(len(self.actors))]
        probe.write_text("seen?")
        try:
            calls = [
                actor.call(LearnerActor.reply_to_probe, name, str(reply))
                for actor, reply in zip(self.actors, replies, strict=True)
            ]
            for rank, has_replied in enumerate(await asyncio.gather(*calls)):
                if not (has_replied and replies[rank].exists()):
                    raise PacelineError(
                        f"The driver and learner rank {rank} do not see each other's files in {folder}. Set output_dir "
                        "to a gs:// path, or to a volume that every host mounts at the same place."
                    )
        finally:
            for file in (probe, *replies):
                file.unlink(missing_ok=True)

    async def open(self) -> None:
        """Has every rank open its chips, and find the other ranks."""
        first = self.actors[0]
        if len(self.actors) == 1:
            await self._launcher.open_alone(first, self.role, self.role.seats[0])
            return
        coordinator = await first.call(LearnerActor.free_address)
        opening = [
            self._launcher.open(actor, self.role, seat, Rank(index, len(self.actors), coordinator))
            for index, (actor, seat) in enumerate(zip(self.actors, self.role.seats, strict=True))
        ]
        await joined(opening, "The learner's ranks")

    async def start(self) -> None:
        """Has every rank load its shards of the weights."""
        await asyncio.gather(*(self._launcher.start(actor, self.role) for actor in self.actors))
        for actor in self.actors:
            actor.mark_ready()

    async def learn(self, groups: list[Group]) -> Update:
        self.episodes = sum(len(group.episodes) for group in groups)
        updates = await call_all(self.actors, LearnerActor.learn, self._launcher.runtime.put(groups))
        self.episodes = 0
        self.version += 1
        return updates[0]

    async def open_snapshot(self) -> list[SnapshotPart]:
        """Has each rank begin to copy the newest version off its devices, and returns references to the chunks."""
        opened = await call_all(self.actors, LearnerActor.open_snapshot)
        parts = []
        for actor, (manifest, chunk_count) in zip(self.actors, opened, strict=True):
            chunks = [actor.send(LearnerActor.chunk, index) for index in range(chunk_count)]
            parts.append(SnapshotPart(manifest, chunks))
        return parts

    def with_changes(self, parts: list[SnapshotPart], last: list[SnapshotPart]) -> list[SnapshotPart]:
        """Has each rank compare its chunks with those of the `last` snapshot, and adds references to the changes."""
        compared = []
        for actor, part, last_part in zip(self.actors, parts, last, strict=True):
            pairs = zip(last_part.chunks, part.chunks, strict=True)
            compared.append(part._replace(changes=[actor.send(LearnerActor.changes, old, new) for old, new in pairs]))
        return compared

    async def close_snapshot(self, parts: list[SnapshotPart]) -> None:
        """Waits until the chunks have left the devices, and frees their memory there."""
        await self._launcher.runtime.wait_for_results([chunk for part in parts for chunk in part.chunks])
        await call_all(self.actors, LearnerActor.close_snapshot)

    async def save(self) -> None:
        """Returns once the state has been copied to the hosts. The files are written in the background."""
        await call_all(self.actors, LearnerActor.save)

    async def finish_saving(self) -> None:
        await call_all(self.actors, LearnerActor.finish_saving)

    async def export(self, folder: str) -> None:
        """The first rank writes the folder, and the others hand it their shards."""
        first, *others = self.actors
        await asyncio.gather(first.call(LearnerActor.export, folder), call_all(others, LearnerActor.export, None))
