"""The learner and one sampler in one actor. They share its device thread, and so take turns."""

from actors.learner import LearnerActor
from actors.sampler import SamplerActor
from cluster.plan import Plan
from learner.setup import LearnerSetup
from rollout.setup import SamplerSetup


class FusedActor(LearnerActor, SamplerActor):
    async def start_both(self, plan: Plan, learner: LearnerSetup, sampler: SamplerSetup) -> None:
        layout = plan.layout
        devices = await self._run(self._open_sampler_devices, plan, layout.learner_chips + layout.sampler_chips)
        first = plan.learner_devices if layout.sampler_chips else 0
        # The sampler first: vLLM counts all memory in use on its devices against its own share.
        await self._run(self._build_sampler, sampler, devices[first : first + layout.sampler_devices])
        await self._run(self._build_learner, learner, devices[: plan.learner_devices])

    async def hand_over(self) -> None:
        """Gives the sampler the newest version, device to device."""
        await self._run(lambda: self._sampler.load(self._learner.snapshot()))
