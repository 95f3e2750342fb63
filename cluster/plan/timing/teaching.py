"""Estimates how long the teacher takes over a step, if every answer has the greatest length."""

from dataclasses import replace

from cluster.plan.planner import Plan
from cluster.plan.timing.learning import LearningTime
from cluster.plan.workload import Workload

AS_A_TEACHER = {"learner.tensor_parallel": 1, "learner.expert_parallel": 1, "rl.mini_batches": 1, "model.lora_rank": 0}
"""A teacher's devices form one FSDP axis, it takes a step's episodes all together, and it has no adapters."""


def teaching_seconds(workload: Workload, plan: Plan) -> float:
    """The teacher runs the learner's forward pass, so this asks what a learner of its shape would take in its seat."""
    if not (workload.teacher and plan.layout.teacher):
        return 0.0
    in_its_seat = replace(
        plan,
        layout=replace(plan.layout, learner=(plan.layout.teacher,)),
        sizes=replace(plan.sizes, micro_batch_tokens=plan.sizes.teacher_tokens),
    )
    of_its_shape = replace(workload, arch=workload.teacher).changed(AS_A_TEACHER)
    return LearningTime(of_its_shape, in_its_seat).forward_seconds()
