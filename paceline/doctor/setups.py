"""What the doctor tells the roles: the recipe's own settings, on a random model with only a few of its layers."""

import numpy as np

from actors.role_table import Setups
from cluster.plan.planner import Plan
from cluster.plan.workload import Workload
from learner.config import OptimizerConfig, RLConfig
from learner.setup import LearnerSetup
from paceline.driver.setups import teacher_setup
from paceline.settings.config import Config
from policy.base.episodes import Prompt
from policy.files.random_model import RandomModel, with_few_layers
from rollout.setup import Order, SamplerSetup, Sampling

LEAST_ANSWER_TOKENS = 64
"""An answer must last several steps of the engine, so that a swap or a preemption can come in the middle."""
LEAST_PROMPT_TOKENS = 8
GROUP_SIZE = 4
STEPS = 4
EXACT_LIMIT = 1e-3
"""The limit for a gap or a relative error in float32 on a CPU. Only that is sure not to be rounded to bfloat16."""
ROUNDED_LIMIT = 0.05
CHANGE = 0.5
"""About how far a step moves a layer's output, so that an engine that went on with old weights would show."""


def error_limit(plan: Plan) -> float:
    return EXACT_LIMIT if plan.chip.platform == "cpu" and plan.dtype == "float32" else ROUNDED_LIMIT


def setups_for(config: Config, workload: Workload, plan: Plan) -> Setups:
    arch = with_few_layers(workload.arch, config.model.name)
    lora = config.model.lora
    model = RandomModel(config.model.name, None, arch)
    answer = max(config.rollout.max_new_tokens, LEAST_ANSWER_TOKENS)
    prompt = max(workload.longest_episode - answer, LEAST_PROMPT_TOKENS)
    # Adam's first step moves every weight by the learning rate, and an output is a sum over so many weights.
    rate = CHANGE / (lora.alpha if lora else arch.hidden)
    learner = LearnerSetup(
        model=model,
        dtype=plan.dtype,
        lora=lora,
        tensor_parallel=config.learner.tensor_parallel,
        expert_parallel=config.learner.expert_parallel,
        steps=STEPS,
        rl=RLConfig(
            prompts_per_step=1,
            group_size=config.rl.group_size,
            max_lag=1,
            kl_weight=config.rl.kl_weight,
            max_policy_gap=error_limit(plan),
        ),
        optimizer=OptimizerConfig(learning_rate=rate),
        temperature=config.rollout.temperature,
        max_new_tokens=answer,
        longest_episode=prompt + answer,
        micro_batch_tokens=plan.sizes.micro_batch_tokens,
        remat=plan.sizes.remat,
        replay_routing=config.learner.replay_routing,
    )
    sampler = SamplerSetup(
        engine=plan.engine,
        model=model,
        dtype=plan.dtype,
        # Nothing ends an answer early, so each reaches the greatest length.
        stop_tokens=(),
        longest_prompt=prompt,
        max_new_tokens=max(answer, workload.longest_answer),
        group_size=config.rl.group_size,
        concurrent_episodes=plan.sizes.concurrent_episodes,
        vllm_memory_fraction=plan.sizes.vllm_memory_fraction,
        seed=config.seed,
        has_turns=config.env.has_turns,
        returns_routing=learner.replays,
    )
    teacher = None
    if workload.teacher and config.teacher.name:
        shortened = with_few_layers(workload.teacher, config.teacher.name)
        teacher = teacher_setup(RandomModel(config.teacher.name, None, shortened), learner, plan)
    return Setups(learner, sampler, scorer=None, teacher=teacher)


def random_order(ticket: int, learner: LearnerSetup, answers: int, new_tokens: int) -> Order:
    """Returns an order whose prompt has the greatest length."""
    length = learner.longest_episode - learner.max_new_tokens
    tokens = np.random.default_rng(ticket).integers(learner.model.architecture.vocab, size=length)
    return Order(
        ticket, Prompt(tuple(tokens.tolist()), "", ""), answers, Sampling(new_tokens, learner.temperature), (ticket,)
    )
