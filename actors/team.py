"""The driver's handles on a run's actors, and the way of a snapshot between them."""

import asyncio
from dataclasses import replace
from typing import Any

import ray

from actors.fused import FusedActor
from actors.learner import LearnerActor
from actors.sampler import SamplerActor
from actors.scorer import ScorerActor
from cluster.placement import claim
from cluster.plan import Plan
from learner.setup import LearnerSetup, Update
from policy.episodes import Group
from rollout.setup import SamplerSetup, ScorerSetup

# Each ticket on a sampler is an open call, and a weight swap must never queue behind them.
OPEN_CALLS = 100_000


class Team:
    def __init__(self, plan: Plan) -> None:
        self._plan, layout = plan, plan.layout
        self._saving = False
        if layout.placement == "fused":
            self._learner = self._create(FusedActor, layout.learner_chips + layout.sampler_chips)
            self.samplers = [self._learner]
        else:
            self._learner = self._create(LearnerActor, layout.learner_chips)
            self.samplers = [self._create(SamplerActor, layout.sampler_chips) for _ in range(layout.samplers)]
        self.scorers = [_remote(ScorerActor, num_cpus=0) for _ in range(plan.scorers)]

    async def start(self, learner: LearnerSetup, sampler: SamplerSetup, scorer: ScorerSetup) -> None:
        """All at once. Not in the actors' constructors, whose errors Ray would report as mere deaths."""
        plan = self._plan
        calls = [actor.start.remote(scorer) for actor in self.scorers]
        if plan.layout.placement == "fused":
            calls.append(self._learner.start_both.remote(plan, learner, sampler))
        else:
            calls.append(self._learner.start_learner.remote(plan, learner))
            for index, actor in enumerate(self.samplers):
                calls.append(actor.start_sampler.remote(plan, replace(sampler, seed=sampler.seed + index)))
        await asyncio.gather(*calls)

    async def learn(self, groups: list[Group]) -> Update:
        return await self._learner.learn.remote(groups)

    async def publish(self) -> None:
        """Returns once every sampler runs the learner's newest version, and has checked that it does."""
        if self._plan.layout.placement == "fused":
            await self._learner.hand_over.remote()
            return
        manifest, count = await self._learner.open_snapshot.remote()
        # The driver owns the chunks and never fetches them. They are freed when this returns.
        chunks = [self._learner.chunk.remote(index) for index in range(count)]
        await asyncio.gather(*(sampler.load.remote(manifest, chunks) for sampler in self.samplers))
        await self._learner.close_snapshot.remote()

    async def save(self) -> None:
        self._saving = True
        await self._learner.save.remote()

    async def finish_saving(self) -> None:
        if self._saving:
            await self._learner.finish_saving.remote()

    async def export(self, folder: str) -> None:
        await self._learner.export.remote(folder)
        await self.finish_saving()

    async def close_scorers(self) -> None:
        await asyncio.gather(*(actor.close.remote() for actor in self.scorers))

    def stop(self) -> None:
        for actor in (self._learner, *self.samplers, *self.scorers):
            ray.kill(actor)

    def _create(self, role: type, chips: int) -> Any:
        return _remote(role, max_concurrency=OPEN_CALLS, **claim(self._plan.chip, chips))


def _remote(role: type, **options: Any) -> Any:
    # A restarted actor would come back without its weights, so Ray's own restarts and retries stay off.
    return ray.remote(role).options(max_restarts=0, max_task_retries=0, **options).remote()
