"""Puts the driver's parts together around a team. Training and `paceline eval` both run on this one wiring.

Each part is handed the parts that it uses, and none refers back to this one.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from actors.background import BackgroundTasks
from actors.dispatch import Dispatcher, OrderFor
from actors.environments import Environments
from actors.faults import Lost
from actors.launcher import Launcher
from actors.ledger import Ledger
from actors.load_balancer import LoadBalancer
from actors.publisher import FusedPublisher, Publisher, Sampler, SplitPublisher
from actors.retry_budget import RetryBudget
from actors.role_table import Role
from actors.scoring import Scoring
from actors.stop import Stop
from actors.supervised import SupervisedActor
from actors.teaching import Teaching
from actors.team import Team
from actors.tracer import Tracer
from actors.usage import UsageMeter
from cluster.plan.planner import Plan
from policy.base.episodes import Group


@dataclass(frozen=True)
class Work:
    """What a pipeline is to do."""

    version: int
    """The version of the weights that the learner starts with."""
    ledger: Ledger
    order_for: OrderFor
    check_group: Callable[[Group], None]
    """It sees each group as it is scored, and may stop the run by raising `GivenUp`."""
    check_teacher: Callable[[], None] = lambda: None
    """It is called for each teacher that has loaded its weights, and raises if they are no longer the run's."""


class Pipeline:
    def __init__(
        self,
        plan: Plan,
        roles: Sequence[Role],
        work: Work,
        tasks: BackgroundTasks,
        launcher: Launcher,
        budget: RetryBudget,
        stop: Stop,
    ) -> None:
        self.tasks = tasks
        self.stop = stop
        self._balancer = LoadBalancer[Sampler](plan.sizes.concurrent_episodes)
        meter = UsageMeter(plan.sizes.concurrent_episodes, work.ledger.max_lag)
        self.team = Team(roles, work.version, tasks, launcher, budget, self._balancer.load_of)
        self.learner = self.team.learner
        changed = self.team.changed
        self.publisher: Publisher
        if plan.layout.placement == "fused":
            self.publisher = FusedPublisher(self.learner)
        else:
            self.publisher = SplitPublisher(self.learner, self.team.pools["sampler"], tasks, changed)
        self.tracer = Tracer(self.learner, self.publisher)
        self.scoring = Scoring(
            self.team.pools["scorer"],
            work.ledger,
            work.check_group,
            meter,
            tasks=tasks,
            changed=changed,
            budget=budget,
            stop=stop,
        )
        environment_pool = self.team.pools.get("environment")
        self.environments = Environments(environment_pool) if environment_pool else None
        self._teaching = None
        if teacher_pool := self.team.pools.get("teacher"):
            self._teaching = Teaching(
                teacher_pool, work.ledger, work.check_teacher, tasks=tasks, changed=changed, budget=budget, stop=stop
            )
        self.dispatcher = Dispatcher(
            work.ledger,
            work.order_for,
            self.publisher,
            self._balancer,
            self.scoring,
            self.environments,
            self._teaching,
            meter,
            tasks=tasks,
            changed=changed,
            budget=budget,
            stop=stop,
        )

    async def start(self, plan: Plan, shared_folder: str | None = None) -> None:
        """Starts the roles, and returns once the samplers have the learner's first version."""
        await self.team.start(plan, shared_folder)
        await self.dispatcher.publish(self.learner.version)
        self.stop.check()

    async def end_users_code(self) -> None:
        """Lets the actors that run users' code end its processes, and pass on the last of what it has printed."""
        await self.scoring.close_scorers()
        if self.environments:
            await self.environments.close()

    def version_of(self, actor: SupervisedActor[Any]) -> int | None:
        """Returns the version of the weights that the actor holds, if it holds any."""
        if actor in self.learner.actors and actor.has_started:
            return self.learner.version
        return self.publisher.versions.get(actor)

    def load_of(self, actor: SupervisedActor[Any]) -> int:
        """Returns the number of episodes that the actor is sampling, playing, scoring, reading or learning from."""
        episodes = self._balancer.load_of(actor) + self.scoring.loads.get(actor, 0)
        if self.environments:
            episodes += self.environments.load_of(actor)
        if self._teaching:
            episodes += self._teaching.loads.get(actor, 0)
        if actor in self.learner.actors:
            episodes += self.learner.episodes
        return episodes


class _Finished(Exception):
    """Ends the task group, whose other tasks never end by themselves."""


@asynccontextmanager
async def open_pipeline(
    plan: Plan, roles: Sequence[Role], work: Work, launcher: Launcher, budget: RetryBudget, stop: Stop
) -> AsyncIterator[Pipeline]:
    """Yields a pipeline, and raises `Lost` as soon as its learner is. The actors live until the launcher closes."""
    pipeline = None
    try:
        async with asyncio.TaskGroup() as group:
            pipeline = Pipeline(plan, roles, work, BackgroundTasks(group, stop), launcher, budget, stop)
            try:
                yield pipeline
            finally:
                pipeline.team.stop_resizing()
            raise _Finished
    except ExceptionGroup as errors:
        if errors.subgroup(_Finished):
            return
        error = errors.exceptions[0]
        if isinstance(error, Lost) and pipeline:
            # The rank that fails first need not be the one whose host went away.
            error.fault.nodes = pipeline.learner.nodes
        raise error from error.__cause__
