"""Moves tickets through the samplers, any environments and the scorers, while the loop does other things.

One task hands out tickets and sampled groups each time that the team's `changed` is notified. Each ticket that is out
is a task of its own, which notifies `changed` when it ends. `collect` and `evaluate` wait on `changed` too.
"""

from collections.abc import Callable
from dataclasses import replace

from actors.background import BackgroundTasks
from actors.clock import now
from actors.environments import Environment, Environments
from actors.faults import Lost
from actors.ledger import Collected, Ledger, Ticket
from actors.load_balancer import LoadBalancer
from actors.notifier import Notifier
from actors.publisher import Publisher, Sampler
from actors.retry_budget import RetryBudget
from actors.roles.sampler import SamplerActor
from actors.scoring import Scoring
from actors.stop import Stop
from actors.teaching import Teaching
from actors.usage import Call, Draw, UsageMeter
from policy.base.episodes import Group
from rollout.setup import Order

type OrderFor = Callable[[Ticket, int], Order]
"""Returns what a sampler is told for a ticket and the number of its draw."""


class Dispatcher:
    def __init__(
        self,
        ledger: Ledger,
        order_for: OrderFor,
        publisher: Publisher,
        balancer: LoadBalancer[Sampler],
        scoring: Scoring,
        environments: Environments | None,
        teaching: Teaching | None,
        meter: UsageMeter,
        *,
        tasks: BackgroundTasks,
        changed: Notifier,
        budget: RetryBudget,
        stop: Stop,
    ) -> None:
        self._ledger = ledger
        self._order_for = order_for
        self._publisher = publisher
        self._balancer = balancer
        self._scoring = scoring
        self._environments = environments
        self._teaching = teaching
        self._meter = meter
        self._tasks = tasks
        self._changed = changed
        self._budget = budget
        self._stop = stop
        self._version: int | None = None
        """The newest version that tickets may start on."""
        self._offered_at: dict[int, float] = {}
        """Since when tickets may start on each of the versions that some still wait for. The oldest comes first."""
        self._group_size = 0
        """The number of episodes in the last order."""
        self._sampled_at: dict[Ticket, float] = {}
        self._busy = _BusyTime()
        tasks.start(self._dispatch())
        tasks.start(self._wake_all_at_a_stop())

    async def publish(self, version: int) -> None:
        """Publishes the learner's newest version, and lets the tickets start that were waiting for it.

        It waits for the samplers only if they cannot go on without this version.
        """
        try:
            await self._publisher.publish()
        except Lost:
            raise
        except Exception as error:
            # The step itself is good, so the loop may still record and save it.
            self._stop.request(error)
            return
        needed = version - self._ledger.max_lag

        def samplers_can_go_on() -> bool:
            return all(self._holds(sampler, needed) for sampler in self._publisher.samplers)

        await self._changed.until(lambda: self._stop.reason or samplers_can_go_on())
        self._version = version
        self._offered_at[version] = now()
        self._changed.notify()

    async def collect(self, step: int) -> Collected:
        """Waits for the step's scored groups. If a stop has been requested, it raises the reason instead."""
        tickets = self._ledger.tickets_of(step)
        collected = await self._wait_for(tickets)
        if self._teaching:
            began = now()
            taught = await self._teaching.add_logprobs(step, collected.groups)
            collected = replace(collected, groups=taught, teaching_s=now() - began)
        self._offered_at.pop(self._ledger.version_for(tickets[0]), None)
        return replace(collected, usage=self._meter.take(step))

    async def evaluate(self, prompts: int) -> Collected:
        """Returns a scored group for each of the first `prompts` held-out rows, from exactly the newest version."""
        assert self._version is not None
        tickets = self._ledger.open_evaluation(self._version, prompts)
        self._changed.notify()
        return await self._wait_for(tickets)

    async def _wait_for(self, tickets: list[Ticket]) -> Collected:
        began = now()
        for ticket in tickets:
            while not (self._stop.reason or self._ledger.is_done(ticket)):
                await self._changed.wait()
        self._stop.check()
        all_sampled_at = max(began, *(self._sampled_at.pop(ticket) for ticket in tickets))
        busy_s = self._busy.take()
        return Collected(
            self._ledger.take(tickets),
            sampling_s=all_sampled_at - began,
            scoring_s=now() - all_sampled_at,
            busy_s=None if self._publisher.is_fused else busy_s,
        )

    async def _wake_all_at_a_stop(self) -> None:
        await self._stop.wait()
        self._changed.notify()

    async def _dispatch(self) -> None:
        while not self._stop.reason:
            if self._version is not None:
                self._hand_out_tickets(self._version)
            self._scoring.hand_out()
            await self._changed.wait()

    def _hand_out_tickets(self, version: int) -> None:
        while actors := self._choose_actors(version):
            ticket = self._ledger.issue(version)
            if not ticket:
                return
            sampler, environment = actors
            order = self._order_for(ticket, self._ledger.draw_of(ticket))
            self._group_size = order.group_size
            rounds = self._balancer.assign(sampler, order.group_size)
            if self._environments and environment:
                self._environments.assign(environment, order.group_size)
            self._busy.begin()
            self._tasks.start(self._sample(ticket, order, sampler, environment, rounds))

    def _choose_actors(self, version: int) -> tuple[Sampler, Environment | None] | None:
        """Returns who would work on the next ticket, or None if it must wait."""
        samplers = [sampler for sampler in self._publisher.samplers if not sampler.is_leaving]
        if not self._environments:
            sampler = self._balancer.choose(samplers, self._ledger.due(version) * self._group_size)
            return (sampler, None) if sampler else None
        # An episode that waits for a tool holds no slot, so a sampler's slots do not limit how many it is given.
        environment = self._environments.choose(self._ledger.is_evaluation_next)
        if not (environment and samplers):
            return None
        return min(samplers, key=self._balancer.load_of), environment

    async def _sample(
        self, ticket: Ticket, order: Order, sampler: Sampler, environment: Environment | None, rounds: int
    ) -> None:
        issued_at = now()
        try:
            # A sampler gets tickets while it is still loading weights. Otherwise the first to finish would get all.
            await sampler.until(lambda: self._holds(sampler, self._ledger.version_for(ticket)))
            began = now()
            if self._environments and environment:
                played = await self._environments.play(environment, order, sampler, self._ledger.steps_before(ticket))
                group = played.group
                calls = [Call(began + one.began, began + one.ended, one.answers, one.tokens) for one in played.calls]
            else:
                group, calls = await self._sample_answers(order, sampler, rounds)
        except Lost as lost:
            await self._budget.charge(str(ticket), lost.fault)
            self._ledger.hand_back(ticket)
        else:
            self._sampled_at[ticket] = now()
            held_back_s = self._held_back_s(ticket, issued_at)
            self._measure(ticket, Draw(sampler.name, order.group_size, held_back_s, now() - began, calls))
            self._scoring.add(ticket, group)
        self._balancer.release(sampler, order.group_size)
        if self._environments and environment:
            self._environments.release(environment, order.group_size)
        self._busy.end()
        self._changed.notify()

    async def _sample_answers(self, order: Order, sampler: Sampler, rounds: int) -> tuple[Group, list[Call]]:
        began = now()
        group = await sampler.call(SamplerActor.sample, order)
        longest = max(len(episode.tokens) for episode in group.episodes)
        self._balancer.record_speed(sampler, (now() - began) / (rounds * longest))
        return group, [Call(began, now(), order.group_size, longest)]

    def _held_back_s(self, ticket: Ticket, issued_at: float) -> float:
        """Returns how long a ticket waited at the driver for a sampler with room."""
        # With environments, it is their room that a ticket waits for. A later draw goes ahead of all other tickets.
        if self._environments or self._ledger.draw_of(ticket):
            return 0.0
        oldest = next(iter(self._offered_at))
        return issued_at - self._offered_at[max(oldest, self._ledger.version_for(ticket))]

    def _measure(self, ticket: Ticket, draw: Draw) -> None:
        if ticket.evaluates is None:
            self._meter.add_draw(self._ledger.step_of(ticket), ticket.number, draw)
        else:
            self._meter.add_evaluation(draw)

    def _holds(self, sampler: Sampler, version: int) -> bool:
        """Returns whether the sampler holds this version or a newer one."""
        return self._publisher.versions[sampler] >= version


class _BusyTime:
    """Adds up the time during which at least one ticket was out with a sampler."""

    def __init__(self) -> None:
        self._tickets_out = 0
        self._seconds = 0.0
        self._counted_at = now()

    def begin(self) -> None:
        self._count()
        self._tickets_out += 1

    def end(self) -> None:
        self._count()
        self._tickets_out -= 1

    def take(self) -> float:
        """Returns the busy seconds since the last call."""
        self._count()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _count(self) -> None:
        counted_at, self._counted_at = self._counted_at, now()
        if self._tickets_out:
            self._seconds += self._counted_at - counted_at
