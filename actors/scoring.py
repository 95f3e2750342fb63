"""Hands sampled groups to the scorers, and enters the scored groups in the ledger.

The dispatcher's task calls `hand_out`. Each batch that is out is a task of its own, which notifies `changed` when it
ends.
"""

import asyncio
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from actors.background import BackgroundTasks
from actors.clock import now
from actors.faults import Lost
from actors.ledger import Ledger, Ticket
from actors.notifier import Notifier
from actors.pool import Pool
from actors.retry_budget import RetryBudget
from actors.roles.scorer import ScorerActor
from actors.stop import Stop
from actors.supervised import SupervisedActor
from actors.usage import UsageMeter
from policy.base.episodes import Group
from policy.base.errors import GivenUp
from rollout.setup import ScorerSetup

BATCH_S = 0.2
"""A batch holds about as many groups as take this long. With a quick reward, a trip costs more than one group does."""
MAX_BATCH_GROWTH = 2
"""A batch at most doubles from one call to the next, because one quick call proves little."""

type Scorer = SupervisedActor[ScorerActor]


@dataclass(frozen=True, order=True)
class _Sampled:
    """A group that waits for a scorer. They sort in the order in which the loop will need them."""

    is_for_training: bool
    steps_done: int
    number: int
    ticket: Ticket = field(compare=False)
    group: Group = field(compare=False)


class Scoring:
    def __init__(
        self,
        pool: Pool[ScorerActor],
        ledger: Ledger,
        check_group: Callable[[Group], None],
        meter: UsageMeter,
        *,
        tasks: BackgroundTasks,
        changed: Notifier,
        budget: RetryBudget,
        stop: Stop,
    ) -> None:
        """`check_group` sees each group as it is scored, and may stop the run by raising `GivenUp`."""
        self.loads: dict[Scorer, int] = {}
        """The scorers that are busy, each with the number of episodes in its batch."""
        self._pool = pool
        self._setup: ScorerSetup = pool.role.setup
        self._ledger = ledger
        self._check_group = check_group
        self._meter = meter
        self._tasks = tasks
        self._changed = changed
        self._budget = budget
        self._stop = stop
        self._queue: list[_Sampled] = []
        self._batch_size = 1
        """The number of groups that a scorer has lately done in `BATCH_S`."""
        self._suspects: set[Ticket] = set()
        """Tickets whose scorer was lost. Each then goes alone, so the one that kills scorers is the one blamed."""
        self._calls_granted = 0
        """How much of `rewards.max_concurrency` the busy scorers have been given."""

    def add(self, ticket: Ticket, group: Group) -> None:
        is_for_training = ticket.evaluates is None
        steps_done = self._ledger.steps_before(ticket)
        heapq.heappush(self._queue, _Sampled(is_for_training, steps_done, ticket.number, ticket, group))

    def hand_out(self) -> None:
        """Gives each idle scorer a batch, for as long as groups wait and `rewards.max_concurrency` allows."""
        scorers = self._pool.ready
        idle = [scorer for scorer in scorers if scorer not in self.loads]
        limit = self._setup.rewards.max_concurrency
        while idle and self._queue and self._calls_granted != limit:
            # `async` functions gain from many groups at once. Slow plain ones would keep them from a free scorer.
            if self._setup.has_async:
                batch = self._take(math.ceil(len(self._queue) / len(idle)))
            else:
                batch = self._take(min(self._batch_size, math.ceil(len(self._queue) / len(scorers))))
            calls = None
            if limit:
                calls = min(math.ceil(limit / len(scorers)), limit - self._calls_granted)
                self._calls_granted += calls
            scorer = idle.pop(0)
            self.loads[scorer] = sum(len(sampled.group.episodes) for sampled in batch)
            self._tasks.start(self._score(scorer, batch, calls))

    async def close_scorers(self) -> None:
        """Lets the idle scorers end their reward processes. A busy one is not waited for, and is killed later."""
        idle = [scorer for scorer in self._pool.ready if scorer not in self.loads]
        await asyncio.gather(*(scorer.call(ScorerActor.close) for scorer in idle), return_exceptions=True)

    def _take(self, count: int) -> list[_Sampled]:
        """Takes up to `count` of the most urgent groups off the queue, as far as they can be scored in one call."""
        batch = [heapq.heappop(self._queue)]
        while len(batch) < count and self._go_together(batch[0], self._queue[0]):
            batch.append(heapq.heappop(self._queue))
        return batch

    def _go_together(self, first: _Sampled, other: _Sampled) -> bool:
        if first.ticket in self._suspects or other.ticket in self._suspects:
            return False
        return first.is_for_training == other.is_for_training and first.steps_done == other.steps_done

    async def _score(self, scorer: Scorer, batch: list[_Sampled], calls: int | None) -> None:
        began = now()
        try:
            groups = await scorer.call(ScorerActor.score, [one.group for one in batch], batch[0].steps_done, calls)
        except Lost as lost:
            for sampled in batch:
                await self._budget.charge(str(sampled.ticket), lost.fault)
                self._suspects.add(sampled.ticket)
                heapq.heappush(self._queue, sampled)
        else:
            if batch[0].is_for_training:
                step = self._ledger.step_of(batch[0].ticket)
                self._meter.add_scoring(step, now() - began, max(1, len(self._pool.ready)), self._setup.has_async)
            growth = BATCH_S / max(now() - began, BATCH_S / MAX_BATCH_GROWTH)
            self._batch_size = max(1, int(len(batch) * growth))
            for sampled, group in zip(batch, groups, strict=True):
                self._accept(sampled.ticket, group)
        finally:
            self._calls_granted -= calls or 0
            del self.loads[scorer]
            self._changed.notify()

    def _accept(self, ticket: Ticket, group: Group) -> None:
        self._budget.clear(str(ticket))
        self._suspects.discard(ticket)
        self._ledger.accept(ticket, group)
        try:
            self._check_group(group)
        except GivenUp as error:
            self._stop.request(error)
