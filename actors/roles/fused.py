"""The learner and one sampler in one actor. They use the same thread, so only one of them works at a time."""

from dataclasses import dataclass

from actors.roles.learner import LearnerActor
from actors.roles.sampler import SamplerActor
from actors.roles.sync import Loaded
from learner.setup import LearnerSetup
from rollout.setup import SamplerSetup


@dataclass(frozen=True)
class FusedSetup:
    learner: LearnerSetup
    sampler: SamplerSetup


class FusedActor(LearnerActor, SamplerActor):
    async def start(self, setup: FusedSetup, serial: int) -> None:  # type: ignore[override]
        # The sampler goes first: vLLM counts all memory in use on its devices against its own allowance.
        await self._run(self._build_sampler, setup.sampler, serial)
        await self._run(self._build_learner, setup.learner)

    async def hand_over(self) -> Loaded:
        """Gives the sampler the newest version, from device to device."""
        swap_s = await self._run_watched(lambda: self._swap(self._learner.snapshot()))
        return Loaded(fetched_bytes=0, swap_s=swap_s)

    def _before_importing_jax(self, setup: FusedSetup) -> None:  # type: ignore[override]
        super()._before_importing_jax(setup.sampler)
