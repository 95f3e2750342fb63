"""Starts the roles of one attempt, and changes how many actors they have.

The learner's role becomes a gang, and every other role a pool. A pool replaces an actor that is lost. A lost learner
rank raises `Lost` in the attempt's task group, which ends the attempt.

A sampler that is no longer wanted finishes its tickets first. One task dismisses such samplers whenever `changed` is
notified, and gives back their hosts once all have gone.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from actors.background import BackgroundTasks
from actors.gang import Gang
from actors.launcher import Launcher
from actors.notifier import Notifier
from actors.pool import Pool
from actors.retry_budget import RetryBudget
from actors.role_table import Role
from actors.supervised import SupervisedActor
from cluster.hosts.reservation import JOIN_S, joined
from cluster.plan.planner import Plan


class Team:
    def __init__(
        self,
        roles: Sequence[Role],
        version: int,
        tasks: BackgroundTasks,
        launcher: Launcher,
        budget: RetryBudget,
        sampler_load: Callable[[SupervisedActor[Any]], int],
    ) -> None:
        """`version` is that of the learner's first weights, and `sampler_load` counts a sampler's open episodes."""
        self.changed = Notifier()
        """Notified whenever an actor comes, goes, gets new weights or finishes a piece of work."""
        (learner_role,) = (role for role in roles if role.is_gang)
        self.learner = Gang(learner_role, launcher, version)
        self.pools: dict[str, Pool[Any]] = {
            role.name: Pool(role, tasks, launcher, budget, self.changed) for role in roles if not role.is_gang
        }
        self._is_ending = False
        self._loop_task = asyncio.current_task()
        self._tasks = tasks
        self._hosts = launcher.hosts
        self._sampler_load = sampler_load
        self._sampler_hosts = 0
        """The number of hosts that the samplers' own group should have, once no sampler is leaving."""

    @property
    def actors(self) -> list[SupervisedActor[Any]]:
        return [*self.learner.actors, *(actor for pool in self.pools.values() for actor in pool.actors)]

    @property
    def is_waited_for(self) -> bool:
        """Whether an actor is at work, or a role that the run cannot do without is waiting for a host."""
        return (
            any(actor.is_working for actor in self.actors)
            or not self.learner.has_all_hosts()
            or any(pool.actors and not any(actor.node for actor in pool.actors) for pool in self.pools.values())
        )

    @property
    def chips_held(self) -> int:
        samplers = self.pools["sampler"].actors if "sampler" in self.pools else []
        return self._hosts.chips_held([actor.node for actor in samplers if actor.node])

    async def start(self, plan: Plan, shared_folder: str | None) -> None:
        """Starts all roles side by side, and returns once the learner has its weights.

        `shared_folder` is one that the driver and every learner rank must see.
        """
        self._tasks.start(self.learner.watch())
        self._tasks.start(self._hosts.watch(until=self.learner.has_all_hosts))
        self.resize(plan)
        self._tasks.start(self._keep_letting_samplers_go())
        if shared_folder:
            await joined([self.learner.check_shared(shared_folder)], "The learner's ranks")
        await self.learner.open()
        await self.learner.start()
        for pool in self._pools_with_chips():
            self._tasks.start(self._give_up_without_hosts(pool, f"a host for a {pool.role.name}"))
        if environments := self.pools.get("environment"):
            self._tasks.start(self._give_up_without_hosts(environments, "a CPU host for an environment"))

    def resize(self, plan: Plan) -> None:
        """Gives each pool the seats that it has in the plan. Actors leave before their hosts, and come after them."""
        # When one of its tasks fails, a task group cancels the task that owns it, and takes no new ones.
        if self._is_ending or (self._loop_task and self._loop_task.cancelling()):
            return
        seats = plan.roles
        for name, pool in self.pools.items():
            if name == "sampler":
                pool.give_notice(len(seats[name]))
            else:
                pool.shrink_to(len(seats[name]))
        self._sampler_hosts = plan.layout.sampler_hosts
        self._let_samplers_go()
        for name, pool in self.pools.items():
            pool.grow_to(seats[name])

    def stop_resizing(self) -> None:
        """Ignores all later calls of `resize`, because the attempt is coming to its end."""
        self._is_ending = True

    def keep_only_the_learners_chips(self) -> None:
        """Gives back the other roles' chips and hosts, while the learner goes on to save and export."""
        self.stop_resizing()
        for pool in self._pools_with_chips():
            pool.shrink_to(0)
        self._sampler_hosts = 0
        self._let_samplers_go()

    async def _keep_letting_samplers_go(self) -> None:
        while True:
            await self.changed.wait()
            self._let_samplers_go()

    def _let_samplers_go(self) -> None:
        if pool := self.pools.get("sampler"):
            pool.dismiss_finished(self._sampler_load)
            if not (pool.actors and pool.actors[-1].is_leaving):
                self._hosts.resize(self._sampler_hosts)

    def _pools_with_chips(self) -> list[Pool[Any]]:
        return [pool for pool in self.pools.values() if pool.role.seats[0].chips]

    async def _give_up_without_hosts(self, pool: Pool[Any], wanted: str) -> None:
        """Stops the run if none of the pool's actors has had a host for `cluster.wait_minutes`."""

        def needs_no_host() -> bool:
            return pool.has_a_host() or all(actor.fault and actor.fault.was_dismissed for actor in pool.actors)

        while True:
            await self.changed.until(lambda: not needs_no_host())
            await self._hosts.wait(needs_no_host, wanted, least_s=JOIN_S)
