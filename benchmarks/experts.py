"""Measures what a mixture of experts costs on this machine's CPU, and what replaying the sampler's experts gains.

The model has random weights, and 64 experts of width 256, of which each token passes through 4. It is compared with the
dense model of the same active size, on a step of 4,096 tokens. Each takes the micro-batch that a run would choose.
"""

import time
from dataclasses import replace
from statistics import median
from typing import Annotated, Any

import jax
import numpy as np
import typer

from cluster.plan.sizing import cpu_micro_batch_tokens
from learner.config import RLConfig
from learner.examined import ExaminedLearner
from learner.setup import LearnerSetup
from policy.base.episodes import Episode, Group, Prompt
from policy.base.metric_names import Metric
from policy.families.registry import read_architecture
from policy.files.random_model import RandomModel
from rollout.engines.embedded.engine import JaxEngine
from rollout.sampler import Sampler
from rollout.setup import Order, SamplerSetup, Sampling

VOCAB = 1024
SHAPE = {"hidden_size": 512, "vocab_size": VOCAB, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "intermediate_size": 4 * 256},
    "experts": {
        "model_type": "qwen3_moe",
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
}
GROUPS, GROUP_SIZE, PROMPT_TOKENS, ANSWER_TOKENS = 16, 4, 32, 56
SAMPLED_GROUPS = 4


def main(
    layers: Annotated[int, typer.Option(min=1)] = 4,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to time, after one that compiles.")] = 3,
    micro_batch_tokens: Annotated[int | None, typer.Option(min=1, help="Use this for both models.")] = None,
    gap: Annotated[bool, typer.Option(help="Also sample in bfloat16, and measure policy_gap.")] = True,
) -> None:
    setups = {name: _setup(name, layers, micro_batch_tokens) for name in MODELS}
    print(f"{'float32':<10}{'micro-batch':>14}{'learning, s':>14}{'× dense':>10}{'CPU time, s':>14}{'× dense':>10}")
    times = {}
    for name, setup in setups.items():
        times[name] = _learning_time(setup, steps)
        cells = (f"{own:>14.2f}{own / dense:>10.2f}" for own, dense in zip(times[name], times["dense"], strict=True))
        print(f"{name:<10}{setup.micro_batch_tokens:>14}{''.join(cells)}", flush=True)
    if gap:
        print(f"\n{'bfloat16':<26}{'policy_gap':>12}{'experts/overruled':>20}{'sampling, CPU s':>18}")
        for name, setup in setups.items():
            _print_gaps(name, setup)


def _setup(name: str, layers: int, micro_batch_tokens: int | None) -> LearnerSetup:
    arch = read_architecture(SHAPE | MODELS[name] | {"num_hidden_layers": layers}, name)
    longest = PROMPT_TOKENS + ANSWER_TOKENS
    group = PROMPT_TOKENS + GROUP_SIZE * (ANSWER_TOKENS - 1)
    chosen = cpu_micro_batch_tokens(arch, group, longest, GROUPS * GROUP_SIZE * longest)
    return LearnerSetup(
        model=RandomModel(name, None, arch),
        dtype="float32",
        steps=1,
        rl=RLConfig(prompts_per_step=GROUPS, group_size=GROUP_SIZE),
        max_new_tokens=ANSWER_TOKENS,
        longest_episode=longest,
        micro_batch_tokens=micro_batch_tokens or chosen,
    )


def _learning_time(setup: LearnerSetup, steps: int) -> tuple[float, float]:
    """Returns the median seconds that a step's gradient takes, by the clock and summed over the cores."""
    learner = ExaminedLearner(setup, jax.devices()[:1])
    rng = np.random.default_rng(0)
    groups = []
    for ticket in range(GROUPS):
        answers = rng.integers(VOCAB, size=(GROUP_SIZE, ANSWER_TOKENS)).tolist()
        episodes = tuple(Episode(answer, [-7.0] * ANSWER_TOKENS, 0, "length") for answer in answers)
        groups.append(Group(ticket, _prompt(ticket), episodes))
    (whole,) = learner.mini_batches(groups, rng.standard_normal((GROUPS, GROUP_SIZE)).tolist())
    by_clock, of_cores = [], []
    for _ in range(1 + steps):
        began, began_on_cores = time.perf_counter(), time.process_time()
        jax.block_until_ready(learner.gradient(whole).arrays)
        by_clock.append(time.perf_counter() - began)
        of_cores.append(time.process_time() - began_on_cores)
    return median(by_clock[1:]), median(of_cores[1:])


def _print_gaps(name: str, setup: LearnerSetup) -> None:
    """Samples once, and learns from the same answers with and without replay."""
    setup = replace(setup, dtype="bfloat16")
    groups: list[Group] = []
    for replay_routing in (True, False) if setup.replays else (False,):
        learner = ExaminedLearner(replace(setup, replay_routing=replay_routing), jax.devices()[:1])
        sampling = ""
        if not groups:
            groups, seconds = _sample(learner)
            sampling = f"{seconds:.2f}"
        metrics = learner.learn(groups).metrics
        title = f"{name}, {'with' if replay_routing else 'without'} replay" if setup.replays else name
        overruled = f"{metrics[Metric.EXPERTS_OVERRULED]:.1%}" if replay_routing else ""
        print(f"{title:<26}{metrics[Metric.POLICY_GAP]:>12.4f}{overruled:>20}{sampling:>18}", flush=True)
        del learner


def _sample(learner: ExaminedLearner) -> tuple[list[Group], float]:
    """Returns scored groups from the learner's weights, and the CPU time that sampling them took."""
    setup = SamplerSetup(
        engine="jax",
        model=learner.setup.model,
        dtype=learner.setup.dtype,
        stop_tokens=(),
        longest_prompt=PROMPT_TOKENS,
        max_new_tokens=ANSWER_TOKENS,
        group_size=GROUP_SIZE,
        concurrent_episodes=SAMPLED_GROUPS * GROUP_SIZE,
        vllm_memory_fraction=None,
        seed=0,
        returns_routing=learner.setup.replays,
    )
    sampler = Sampler(JaxEngine(setup, jax.devices()[:1]))
    sampler.load(learner.snapshot())
    for ticket in range(SAMPLED_GROUPS):
        sampler.add(Order(ticket, _prompt(ticket), GROUP_SIZE, Sampling(ANSWER_TOKENS, 1.0), (ticket,)))
    groups: list[Group] = []
    began = time.process_time()
    while len(groups) < SAMPLED_GROUPS:
        for _, group in sampler.step():
            episodes = tuple(replace(episode, reward=float(n % 2)) for n, episode in enumerate(group.episodes))
            groups.append(replace(group, episodes=episodes))
    return groups, time.process_time() - began


def _prompt(ticket: int) -> Prompt:
    return Prompt(tuple(np.random.default_rng([1, ticket]).integers(VOCAB, size=PROMPT_TOKENS).tolist()), "", "")


typer.run(main)
