"""Keeps up the actors of a role whose actors are independent of each other, such as the samplers.

Each seat has a task that starts an actor there, waits until it is lost, and starts another. The team's `changed` is
notified whenever an actor has started or has gone.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from actors.background import BackgroundTasks
from actors.clock import now
from actors.faults import Lost
from actors.launcher import Launcher
from actors.notifier import Notifier
from actors.retry_budget import RetryBudget
from actors.role_table import Role
from actors.roles.worker import Worker
from actors.supervised import SupervisedActor
from cluster.plan.layout import Seat

log = logging.getLogger("paceline")


class Pool[Actor: Worker]:
    def __init__(
        self, role: Role, tasks: BackgroundTasks, launcher: Launcher, budget: RetryBudget, changed: Notifier
    ) -> None:
        self.role = role
        self.actors: list[SupervisedActor[Actor]] = []
        """The newest actor of each seat."""
        self.start_s = 0.0
        """How long the latest actor to start took from its launch, with any wait for a host."""
        self._tasks = tasks
        self._launcher = launcher
        self._budget = budget
        self._changed = changed
        self._keepers: list[asyncio.Task[None]] = []

    @property
    def ready(self) -> list[SupervisedActor[Actor]]:
        return [actor for actor in self.actors if actor.is_ready]

    @property
    def staying(self) -> list[SupervisedActor[Actor]]:
        return [actor for actor in self.actors if not actor.is_leaving]

    def has_a_host(self) -> bool:
        """Returns whether any of the living actors has been given a host."""
        return any(actor.node and not actor.fault for actor in self.actors)

    def shrink_to(self, count: int) -> None:
        """Dismisses the actors on the last seats, until at most `count` are left."""
        while len(self.actors) > count:
            self._keepers.pop().cancel()
            self.actors.pop().end()
        self._changed.notify()

    def give_notice(self, count: int) -> None:
        """Marks all actors but the first `count` as leaving. Any of those that was leaving now stays."""
        for index, actor in enumerate(self.actors):
            actor.is_leaving = index >= count
        self._changed.notify()

    def dismiss_finished(self, has_work: Callable[[SupervisedActor[Actor]], object]) -> None:
        """Dismisses the leaving actors that have no work, from the last seat on."""
        while self.actors and self.actors[-1].is_leaving and not has_work(self.actors[-1]):
            self.shrink_to(len(self.actors) - 1)

    def grow_to(self, seats: Sequence[Seat]) -> None:
        """Launches an actor on each of the seats that has none yet."""
        for index in range(len(self.actors), len(seats)):
            self.actors.append(self._launcher.launch(self.role, index, seats[index]))
            self._keepers.append(self._tasks.start(self._keep_filled(index, seats[index])))
        self._changed.notify()

    async def _keep_filled(self, index: int, seat: Seat) -> None:
        while True:
            actor = self.actors[index]
            work = f"the start of {actor.name}"
            try:
                await self._start(actor, seat)
                await actor.watch()
            except Lost as lost:
                self._changed.notify()
                if lost.fault.was_dismissed:
                    return
                # One that was leaving needs no replacement, unless its seat is wanted again before it is dismissed.
                await self._changed.until(lambda: not self.actors[index].is_leaving)
                # Later faults are charged to the tickets that they undo.
                if not actor.has_been_ready and not await self._budget.charge(work, lost.fault):
                    return
                log.warning(f"{lost} Another takes its place.")
            finally:
                if actor.has_been_ready:
                    self._budget.clear(work)
            self.actors[index] = self._launcher.launch(self.role, index, seat)
            # The seat may have been given notice while the fault was being charged.
            self.actors[index].is_leaving = actor.is_leaving

    async def _start(self, actor: SupervisedActor[Any], seat: Seat) -> None:
        began = now()
        if seat.chips:
            await self._launcher.open_alone(actor, self.role, seat)
        await self._launcher.start(actor, self.role)
        self.start_s = now() - began
        if not self.role.needs_weights:
            actor.mark_ready()
        self._changed.notify()
