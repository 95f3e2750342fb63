"""Has the teacher read each step's groups, and adds its logprobs to their episodes.

The teacher gets a step whole and in ticket order, so that even the last bits of a logprob do not depend on timing. With
`rl.max_lag`, it reads the next step while the learner learns from this one. Every wait here is on the team's `changed`.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from actors.background import BackgroundTasks
from actors.faults import Lost
from actors.ledger import Ledger, Ticket
from actors.notifier import Notifier
from actors.pool import Pool
from actors.retry_budget import RetryBudget
from actors.roles.teacher import TeacherActor
from actors.stop import Stop
from actors.supervised import SupervisedActor
from learner.setup import TeacherLogprobs
from policy.base.episodes import Group


class Teaching:
    def __init__(
        self,
        pool: Pool[TeacherActor],
        ledger: Ledger,
        check_teacher: Callable[[], None],
        *,
        tasks: BackgroundTasks,
        changed: Notifier,
        budget: RetryBudget,
        stop: Stop,
    ) -> None:
        """`check_teacher` is called before each teacher's first work, and may stop the run by raising."""
        self.loads: dict[SupervisedActor[Any], int] = {}
        """The teacher while it is busy, with the number of episodes that it reads."""
        self._pool = pool
        self._ledger = ledger
        self._check_teacher = check_teacher
        self._tasks = tasks
        self._changed = changed
        self._budget = budget
        self._stop = stop
        self._checked: SupervisedActor[TeacherActor] | None = None
        self._last_begun = 0
        """The last step that has been given to the teacher."""
        self._results: dict[int, TeacherLogprobs] = {}

    async def add_logprobs(self, step: int, groups: Sequence[Group]) -> list[Group]:
        """Returns the step's groups with the teacher's logprobs. If a stop is requested, it raises the reason."""
        if self._last_begun < step:
            self._begin(step, groups)
        await self._changed.until(lambda: self._stop.reason or step in self._results)
        self._stop.check()
        self._tasks.start(self._begin_once_scored(step + 1))
        return [_with_logprobs(*pair) for pair in zip(groups, self._results.pop(step), strict=True)]

    def _begin(self, step: int, groups: Sequence[Group]) -> None:
        self._last_begun = step
        self._tasks.start(self._read(step, [_without_routing(group) for group in groups]))

    async def _begin_once_scored(self, step: int) -> None:
        """Begins a step ahead of the loop, if all its groups are scored before the loop asks for them."""

        def is_scored_or_begun(ticket: Ticket) -> bool:
            return self._ledger.is_done(ticket) or self._last_begun >= step

        tickets = self._ledger.tickets_of(step)
        for ticket in tickets:
            await self._changed.until(partial(is_scored_or_begun, ticket))
        if self._last_begun < step:
            self._begin(step, self._ledger.peek(tickets))

    async def _read(self, step: int, groups: list[Group]) -> None:
        """Gives the groups to the teacher, and again to its replacement if it is lost."""
        work = f"the teacher's work on step {step}"
        while step not in self._results:
            teacher = await self._ready_teacher()
            self.loads[teacher] = sum(len(group.episodes) for group in groups)
            try:
                self._results[step] = await teacher.call(TeacherActor.logprobs, groups)
            except Lost as lost:
                if not await self._budget.charge(work, lost.fault):
                    return
            finally:
                del self.loads[teacher]
        self._budget.clear(work)
        self._changed.notify()

    async def _ready_teacher(self) -> SupervisedActor[TeacherActor]:
        await self._changed.until(lambda: self._pool.ready)
        (teacher,) = self._pool.ready
        if teacher is not self._checked:
            await asyncio.to_thread(self._check_teacher)
            self._checked = teacher
        return teacher


def _without_routing(group: Group) -> Group:
    """The sampler's choice of experts is most of a group's bytes, and a teacher makes its own."""
    return replace(group, episodes=tuple(replace(one, routing=None) if one.routing else one for one in group.episodes))


def _with_logprobs(group: Group, logprobs: Sequence[Sequence[float]]) -> Group:
    episodes = (replace(one, teacher_logprobs=own) for one, own in zip(group.episodes, logprobs, strict=True))
    return replace(group, episodes=tuple(episodes))
