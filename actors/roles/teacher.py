"""The teacher as an actor. JAX is imported only here, once the actor knows its chips."""

from actors.roles.on_devices import OnDevices
from learner.setup import TeacherLogprobs, TeacherSetup
from policy.base.episodes import Group


class TeacherActor(OnDevices):
    async def start(self, setup: TeacherSetup, serial: int) -> None:
        await self._run(self._build_teacher, setup)

    async def logprobs(self, groups: list[Group]) -> TeacherLogprobs:
        return await self._run_watched(self._teacher.logprobs, groups, self._note_progress)

    def _build_teacher(self, setup: TeacherSetup) -> None:
        from learner.teacher import Teacher

        self._teacher = Teacher(setup, self._devices)
        self._teacher.warm_up()
