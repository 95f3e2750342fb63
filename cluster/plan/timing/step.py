"""Puts sampling, any teacher, learning and the weight sync together into a step's time, in the middle of a long run.

It counts no rewards, tools, evaluations or checkpoints. docs/plan.md says how far the estimate has been checked.
"""

from dataclasses import dataclass, replace

from cluster.plan.layout import lay_out
from cluster.plan.planner import Plan
from cluster.plan.timing.learning import LearningTime
from cluster.plan.timing.sampling import SamplingTime
from cluster.plan.timing.sync import sync_time
from cluster.plan.timing.teaching import teaching_seconds
from cluster.plan.workload import Workload

SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class StepTime:
    seconds: float
    """The time from one step's end to the next one's. Where the parts overlap, it is less than their sum."""
    sampling: float
    learning: float
    sync: float
    answers_at_once: int
    """The number of answers that a sampler decodes side by side, which its KV cache may limit."""
    samplers: int
    chips: int
    """These two are what the run holds during such a step."""
    teaching: float = 0.0

    def chip_hours(self, steps: int) -> float:
        return steps * self.seconds * self.chips / SECONDS_PER_HOUR


def step_time(workload: Workload, plan: Plan) -> StepTime | None:
    """Returns the estimate for a plan that trains, or None if the hardware's speed is unknown.

    A run that scales by itself is taken to have `cluster.max_samplers`, since it grows to that if its prompts wait.
    """
    if not plan.hardware.rates or not workload.trains:
        return None
    most = workload.cluster.max_samplers
    if most and most > len(plan.layout.samplers):
        grown = workload.cluster.model_copy(update={"samplers": most})
        parallel = workload.learner.tensor_parallel, plan.layout.sampler_devices
        plan = replace(plan, layout=lay_out(plan.hardware, grown, *parallel, plan.layout.teacher_chips))
    sampler, sync = SamplingTime(workload, plan), sync_time(workload, plan)
    sampling, learning = sampler.seconds(), LearningTime(workload, plan).seconds()
    teaching = teaching_seconds(workload, plan)
    seconds = sampling + teaching + learning + sync.total
    open_steps = workload.rl.max_lag + 1
    # On a CPU, the learner and the samplers take their time from the same cores.
    if open_steps > 1 and plan.chip.platform != "cpu":
        of_samplers = sampler.seconds(open_steps) / open_steps + sync.sampler + sampler.swap_seconds(open_steps)
        of_learner = learning + sync.learner
        # A step's prompts also wait for the weights of the step that came `open_steps` before it.
        seconds = max(of_samplers, teaching, of_learner, sync.background + sync.sampler, seconds / open_steps)
    answers = sampler.answers_at_once(open_steps)
    return StepTime(
        seconds, sampling, learning, sync.total, answers, len(plan.layout.samplers), plan.chips_held, teaching
    )
