"""The checks that need the hosts: the real actors are started in the plan's layout, and put through a few steps.

Nothing is replaced or tried again here, since a failure is what the doctor is looking for.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from actors.gang import Gang
from actors.launcher import Launcher
from actors.role_table import ActorClasses, Role, roles_for
from actors.roles.examined import (
    ExaminedActor,
    ExaminedFusedActor,
    ExaminedLearnerActor,
    ExaminedSamplerActor,
    ExaminedTeacherActor,
)
from actors.runtime import Runtime
from actors.supervised import SupervisedActor, call_all
from cluster.chips import counted
from cluster.hosts.connect import live_nodes
from cluster.hosts.object_store import find_shortage, snapshot_bytes
from cluster.hosts.reservation import Reservation
from cluster.hosts.versions import installed_versions
from cluster.plan.layout import Seat
from cluster.plan.planner import Plan, gib
from cluster.plan.workload import Workload
from paceline.doctor.findings import Finding, Findings
from paceline.doctor.setups import error_limit, setups_for
from paceline.doctor.steps import TrialSteps
from paceline.settings.config import Config
from policy.base.errors import PacelineError

COLLECTIVE_ELEMENTS = 1 << 22
LEAST_WAIT_FOR_ACTORS_S = 60
EXAMINED_CLASSES = {
    "learner": ExaminedLearnerActor,
    "sampler": ExaminedSamplerActor,
    "fused": ExaminedFusedActor,
    "teacher": ExaminedTeacherActor,
}


class Examination:
    def __init__(
        self,
        config: Config,
        workload: Workload,
        plan: Plan,
        findings: Findings,
        scratch: str | None,
        compiled: str,
        actor_classes: ActorClasses,
    ) -> None:
        """`scratch` is a folder within `output_dir`, or None if that cannot be written."""
        self._plan = plan
        self._findings = findings
        self._scratch = scratch
        self._setups = setups_for(config, workload, plan)
        self._roles = roles_for(plan, self._setups, {**EXAMINED_CLASSES, **actor_classes})
        self._limit_s = config.cluster.hang_s
        # The object store has a check of its own here.
        self._hosts = Reservation(plan, config.cluster.model_copy(update={"check_memory": False}))
        self._launcher = Launcher(Runtime(), self._hosts, compiled, self._limit_s)
        self._separate: list[tuple[SupervisedActor[Any], Role, Seat]] = []
        """The actors outside the learner's gang: any teacher, and the samplers unless the placement is fused."""
        findings.about["layers_tried"] = self._setups.learner.model.architecture.layers

    @property
    def _ranks(self) -> list[SupervisedActor[ExaminedLearnerActor]]:
        return cast(list[SupervisedActor[ExaminedLearnerActor]], self._learner.actors)

    @property
    def _actors(self) -> list[SupervisedActor[ExaminedActor]]:
        return [*self._ranks, *(actor for actor, _, _ in self._separate)]

    @property
    def _samplers(self) -> list[SupervisedActor[Any]]:
        return self._of_role("sampler") or list(self._ranks)

    def _of_role(self, name: str) -> list[SupervisedActor[Any]]:
        return [actor for actor, role, _ in self._separate if role.name == name]

    async def run(self) -> None:
        try:
            with self._findings.check("hosts", needed=True) as finding:
                await self._take_hosts(finding)
            async with self._check("object store") as finding:
                self._check_object_store(finding)
            async with self._check("host versions") as finding:
                await self._compare_versions(finding)
            async with self._check("chips", needed=True) as finding:
                await self._open_chips(finding)
            async with self._check("collectives") as finding:
                await self._try_collectives(finding)
            async with self._check("attention kernel") as finding:
                await self._try_attention(finding)
            if self._setups.learner.model.architecture.experts:
                async with self._check("experts") as finding:
                    await self._try_experts(finding)
            async with self._check("start", needed=True) as finding:
                await self._start_roles(finding)
            if self._setups.teacher:
                async with self._check("teacher") as finding:
                    await self._try_teacher(finding)
            await self._try_steps()
            if self._scratch:
                async with self._check("checkpoint") as finding:
                    await self._try_checkpoint(finding, self._scratch)
        finally:
            self._launcher.close()
            self._hosts.release()

    @asynccontextmanager
    async def _check(self, name: str, *, needed: bool = False) -> AsyncIterator[Finding]:
        with self._findings.check(name, needed=needed) as finding:
            try:
                async with asyncio.timeout(self._limit_s):
                    yield finding
            except TimeoutError:
                raise TimeoutError(f"no result in {self._limit_s:.0f} seconds (see cluster.hang_minutes).") from None

    async def _take_hosts(self, finding: Finding) -> None:
        began = time.monotonic()
        await self._hosts.reserve()
        for role in self._roles:
            if role.is_gang:
                self._learner = Gang(role, self._launcher, version=0)
            else:
                for index, seat in enumerate(role.seats):
                    self._separate.append((self._launcher.launch(role, index, seat), role, seat))
        actors = self._actors
        await self._hosts.wait(
            lambda: all(actor.node or actor.fault for actor in actors),
            "every process to have a host",
            LEAST_WAIT_FOR_ACTORS_S,
        )
        for actor in actors:
            actor.check()
        hosts = counted(len({actor.node for actor in actors}), "host")
        finding.figure = f"{counted(len(actors), 'actor')} on {hosts}, after {time.monotonic() - began:.0f} s"

    def _check_object_store(self, finding: Finding) -> None:
        used = {actor.node for actor in self._actors}
        if shortage := find_shortage(self._plan, [node for node in live_nodes() if node["NodeID"] in used]):
            raise PacelineError(shortage)
        most = max(snapshot_bytes(self._plan, host) for host in range(self._plan.layout.hosts))
        finding.figure = f"every host has room for the whole model's snapshots, which take up to {gib(most)}"

    async def _compare_versions(self, finding: Finding) -> None:
        ours = installed_versions()
        for actor, theirs in zip(self._actors, await call_all(self._actors, ExaminedActor.versions), strict=True):
            # A head needs no accelerator's packages, so only what both have is compared.
            if differing := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
                name = differing[0]
                raise PacelineError(f"{actor.name} has {name} {theirs[name]}, and the driver has {ours[name]}.")
            self._findings.about["versions"] |= theirs
        finding.figure = "every actor has the driver's"

    async def _open_chips(self, finding: Finding) -> None:
        began = time.monotonic()
        others = [self._launcher.open(actor, role, seat) for actor, role, seat in self._separate]
        await asyncio.gather(self._learner.open(), *others)
        counts, kinds = zip(*await call_all(self._actors, ExaminedActor.describe_devices), strict=True)
        finding.figure = (
            f"{' + '.join(map(str, counts))} devices of the kind {kinds[0]}, in {time.monotonic() - began:.0f} s"
        )

    async def _try_collectives(self, finding: Finding) -> None:
        first_rank, *_ = await call_all(self._actors, ExaminedActor.try_collectives, COLLECTIVE_ELEMENTS)
        devices = counted(self._plan.learner_devices, "device")
        finding.figure = f"sums are right, at {first_rank / 1e9:.2g} GB a second over the learner's {devices}"

    async def _try_attention(self, finding: Finding) -> None:
        setup, limit = self._setups.learner, error_limit(self._plan)
        devices = slice(self._plan.learner_devices)
        (kernel, error), *_ = await call_all(self._ranks, ExaminedLearnerActor.try_attention, setup, devices)
        finding.figure = (
            f"{kernel} is {error:.1e} from plain attention at {setup.longest_episode:,} tokens (limit {limit:g})"
        )
        if not error <= limit:
            raise PacelineError(finding.figure)

    async def _try_experts(self, finding: Finding) -> None:
        setup, limit = self._setups.learner, error_limit(self._plan)
        devices = slice(self._plan.learner_devices)
        error, *_ = await call_all(self._ranks, ExaminedLearnerActor.try_experts, setup, devices)
        finding.figure = f"the grouped products and their gradients are {error:.1e} from plain ones (limit {limit:g})"
        if not error <= limit:
            raise PacelineError(finding.figure)

    async def _start_roles(self, finding: Finding) -> None:
        began = time.monotonic()
        others = [self._launcher.start(actor, role) for actor, role, _ in self._separate]
        await asyncio.gather(self._learner.start(), *others)
        engines = counted(len(self._samplers), f"{self._plan.engine} engine")
        finding.figure = f"the learner and {engines}, in {self._plan.dtype}, in {time.monotonic() - began:.0f} s"

    async def _try_teacher(self, finding: Finding) -> None:
        (teacher,), limit = self._of_role("teacher"), error_limit(self._plan)
        gap = await teacher.call(ExaminedTeacherActor.try_packing, self._setups.learner.max_new_tokens)
        finding.figure = (
            f"its logprobs of answers that share a row are {gap:.1e} from those of each alone (limit {limit:g})"
        )
        if not gap <= limit:
            raise PacelineError(finding.figure)

    async def _try_steps(self) -> None:
        steps = TrialSteps(self._learner, self._samplers, self._plan, self._setups)
        async with self._check("weight sync", needed=True) as finding:
            await steps.sync()
            finding.figure = "every engine executes weights with the learner's checksums"
        async with self._check("engine") as finding:
            finding.figure = await steps.undisturbed()
        async with self._check("engine after a swap") as finding:
            finding.figure = await steps.with_a_swap()
        async with self._check("engine after a preemption") as finding:
            finding.figure = await steps.with_a_preemption()
        async with self._check("full batches") as finding:
            self._findings.rates = await steps.measure_rates()
            finding.figure = (
                f"{counted(self._setups.sampler.concurrent_episodes, 'answer')} at once on each sampler, and "
                f"micro-batches of {max(self._plan.sizes.micro_batch_tokens, self._setups.learner.longest_episode):,} "
                "tokens"
            )

    async def _try_checkpoint(self, finding: Finding, scratch: str) -> None:
        await self._learner.check_shared(scratch)
        (size, save_s, restore_s), *_ = await call_all(
            self._ranks, ExaminedLearnerActor.save_and_restore, f"{scratch}/checkpoints"
        )
        finding.figure = (
            f"{size / 1e6:,.1f} MB came back unchanged; saved in {save_s:.1f} s, restored in {restore_s:.1f} s"
        )
