"""The real roles, with the few extra calls that `paceline doctor` needs of them."""

from actors.roles.fused import FusedActor
from actors.roles.learner import LearnerActor
from actors.roles.on_devices import OnDevices
from actors.roles.sampler import SamplerActor
from actors.roles.teacher import TeacherActor
from cluster.hosts.versions import installed_versions
from learner.setup import LearnerSetup, TeacherSetup, Update
from policy.base.episodes import Group
from rollout.setup import Order


class ExaminedActor(OnDevices):
    async def versions(self) -> dict[str, str]:
        return installed_versions()

    async def describe_devices(self) -> tuple[int, str]:
        """Returns how many devices this process has opened, and their kind."""
        own = [device for device in self._devices if device.process_index == device.client.process_index()]
        return len(own), own[0].device_kind

    async def try_collectives(self, elements: int) -> float:
        def run() -> float:
            from policy.collectives import check_collectives

            return check_collectives(self._devices, elements)

        return await self._run(run)


class ExaminedLearnerActor(ExaminedActor, LearnerActor):
    async def try_attention(self, setup: LearnerSetup, devices: slice) -> tuple[str, float]:
        def run() -> tuple[str, float]:
            from learner.kernel_check import attention_error

            return attention_error(setup, self._devices[devices])

        return await self._run(run)

    async def try_experts(self, setup: LearnerSetup, devices: slice) -> float:
        def run() -> float:
            from learner.experts_check import experts_error

            return experts_error(setup, self._devices[devices])

        return await self._run(run)

    async def learn_and_compare(self, groups: list[Group]) -> tuple[Update, str | None]:
        """Learns, and also returns where the gap was over the limit. In a real run that would have stopped it."""
        return await self.learn(groups), self._examined.disagreement

    async def save_and_restore(self, folder: str) -> tuple[int, float, float]:
        return await self._run(self._examined.save_and_restore, folder)

    def _build_learner(self, setup: LearnerSetup) -> None:
        from learner.examined import ExaminedLearner

        self._examined = ExaminedLearner(setup, self._devices[setup.device_slice], compile_ahead=True)
        self._learner = self._examined


class ExaminedSamplerActor(ExaminedActor, SamplerActor):
    """The doctor steps the engine itself, so that it can swap or preempt at a known point in the answers."""

    async def begin(self, orders: list[Order], steps: int) -> None:
        """Begins the orders, and takes this many steps of the engine."""

        def run() -> None:
            for order in orders:
                self._sampler.add(order)
            for _ in range(steps):
                self._finished += (group for _, group in self._sampler.step())

        self._finished: list[Group] = []
        self._ordered = len(orders)
        await self._run(run)

    async def preempt(self) -> int:
        return await self._run(self._sampler.preempt)

    async def finish(self) -> tuple[list[Group], int]:
        """Returns the groups of the orders that were begun, and how many more steps of the engine they took."""

        def run() -> int:
            steps = 0
            while len(self._finished) < self._ordered:
                self._finished += (group for _, group in self._sampler.step())
                steps += 1
            return steps

        steps = await self._run(run)
        return self._finished, steps


class ExaminedTeacherActor(ExaminedActor, TeacherActor):
    async def try_packing(self, answer_tokens: int) -> float:
        return await self._run(self._examined.packing_gap, answer_tokens)

    def _build_teacher(self, setup: TeacherSetup) -> None:
        from learner.examined import ExaminedTeacher

        self._examined = ExaminedTeacher(setup, self._devices)


class ExaminedFusedActor(ExaminedLearnerActor, ExaminedSamplerActor, FusedActor):
    """Both roles in one actor."""
