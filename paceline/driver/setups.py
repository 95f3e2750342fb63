"""Works out what each role is told at its start, from the checked inputs and the plan."""

from dataclasses import replace

import numpy as np

from actors.role_table import Setups
from cluster.plan.planner import Plan
from learner.setup import LearnerSetup, TeacherSetup
from paceline.driver.inputs import Inputs
from policy.base.random_streams import Stream
from policy.files.source import ModelSource
from rollout.setup import SamplerSetup

ENGINE_SEEDS = 1 << 30
"""An engine's seed is drawn below this. Each sampler adds its serial number, and the sum must fit in 31 bits."""


def training_setups(inputs: Inputs, plan: Plan, checkpoints: str, start: int, attempt: int) -> Setups:
    """`start` is the step of the checkpoint to begin from, or 0. Each attempt's engines get other seeds."""
    config = inputs.config
    learner = replace(
        _weights_only_setup(inputs, plan, checkpoints, start),
        steps=config.steps,
        rl=config.rl,
        optimizer=config.optimizer,
        temperature=config.rollout.temperature,
        max_new_tokens=config.rollout.max_new_tokens,
        longest_episode=inputs.longest_episode,
        micro_batch_tokens=plan.sizes.micro_batch_tokens,
        remat=plan.sizes.remat,
        seed=config.seed,
        replay_routing=config.learner.replay_routing,
        teacher_weight=config.teacher.weight if inputs.teacher else 0,
    )
    sampler = replace(_sampler_setup(inputs, plan, attempt), returns_routing=learner.replays)
    teacher = teacher_setup(inputs.teacher, learner, plan) if inputs.teacher else None
    return Setups(learner, sampler, inputs.scorer_setup, inputs.environment_setup, teacher)


def teacher_setup(teacher: ModelSource, learner: LearnerSetup, plan: Plan) -> TeacherSetup:
    """Returns the setup of a teacher that reads this learner's episodes."""
    return TeacherSetup(
        model=teacher,
        dtype=plan.dtype,
        temperature=learner.temperature,
        longest_episode=learner.longest_episode,
        longest_group=learner.longest_group,
        micro_batch_tokens=plan.sizes.teacher_tokens,
    )


def evaluation_setups(inputs: Inputs, plan: Plan, checkpoints: str | None, version: int) -> Setups:
    """The learner only loads the weights of that version, and passes them on to the samplers."""
    learner = _weights_only_setup(inputs, plan, checkpoints, version)
    sampler = replace(_sampler_setup(inputs, plan, attempt=0, training=False), group_size=inputs.config.eval.samples)
    return Setups(learner, sampler, inputs.scorer_setup, inputs.environment_setup)


def _weights_only_setup(inputs: Inputs, plan: Plan, checkpoints: str | None, version: int) -> LearnerSetup:
    return LearnerSetup(
        model=inputs.model,
        dtype=plan.dtype,
        checkpoints=checkpoints,
        lora=inputs.config.model.lora,
        tensor_parallel=inputs.config.learner.tensor_parallel,
        expert_parallel=inputs.config.learner.expert_parallel,
        start=version,
    )


def _sampler_setup(inputs: Inputs, plan: Plan, attempt: int, training: bool = True) -> SamplerSetup:
    config = inputs.config
    _, longest_answer = config.longest_answer(training)
    return SamplerSetup(
        engine=plan.engine,
        model=inputs.model,
        dtype=plan.dtype,
        stop_tokens=inputs.stop_tokens,
        longest_prompt=inputs.longest_prompt,
        max_new_tokens=longest_answer,
        group_size=config.rl.group_size,
        concurrent_episodes=plan.sizes.concurrent_episodes,
        vllm_memory_fraction=plan.sizes.vllm_memory_fraction,
        seed=int(np.random.default_rng([config.seed, Stream.ENGINE, attempt]).integers(ENGINE_SEEDS)),
        stop_strings=tuple(config.rollout.stop_strings),
        tokenizer=inputs.tokenizer if config.rollout.stop_strings else "",
        has_turns=config.env.has_turns,
    )
