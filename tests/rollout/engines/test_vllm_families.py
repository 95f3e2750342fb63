"""The families that vLLM runs through torchax, fed by a real learner on one device and on two."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from string import ascii_letters

import jax
import numpy as np
import pytest
import torch

from policy.base.episodes import Prompt
from policy.base.errors import PacelineError
from policy.base.routing import join_routing
from policy.snapshot import verify
from rollout.engines.limits import SamplerShape
from rollout.engines.registry import make_engine
from rollout.engines.stop_strings import StopStrings
from rollout.engines.vllm.cache_size import least_bytes
from rollout.engines.vllm.limits import VllmLimits
from rollout.sampler import Sampler
from rollout.setup import Order, SamplerSetup, Sampling, Turn
from tests.families import load_family, write_family
from tests.hooks import patches
from tests.tiny import make_learner, make_tokenizer, perturb, reference_logprobs, sampler_setup, snapshot_of
from tests.transfer import load_through_chunks

pytestmark = pytest.mark.vllm

# Longer than the models' windows and than two of vLLM's pages. The answers cross into a fourth page.
PROMPT = Prompt(tuple(range(10, 54)), "", "")
NEW_TOKENS, GROUP_SIZE, TEMPERATURE = 8, 4, 0.7

SLIDING, FULL = "sliding_attention", "full_attention"
# Each case names one of the tiny models, and changes its config.
CASES = {
    "qwen3-moe": (
        "qwen3-yarn",
        {
            "model_type": "qwen3_moe",
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
    ),
    # vLLM makes groups of two layers of these, and pads one group. As in Gemma 3 1B, two devices share one KV head.
    "gemma3": (
        "gemma3-multimodal",
        {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING], "num_key_value_heads": 1},
    ),
    # vLLM pads this vocabulary.
    "mistral": ("mistral", {"num_hidden_layers": 1, "vocab_size": 102}),
    "ministral3": ("ministral3-multimodal", {"num_hidden_layers": 1}),
    # As in the real models, the two kinds of layer have pages of different sizes.
    "gemma4-e4b": (
        "gemma4-small",
        {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2, "global_head_dim": 256},
    ),
    "gemma4-31b": (
        "gemma4-experts",
        {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "enable_moe_block": False, "num_experts": None},
    ),
    # vLLM makes two groups of the DeltaNet layers, as it makes three in the real models.
    "qwen3.5": ("qwen3.5-multimodal", {"num_hidden_layers": 3, "linear_value_head_dim": 8}),
    "qwen3.5-moe": ("qwen3.5-moe", {"linear_value_head_dim": 8}),
    "qwen2-yarn": ("qwen3-yarn", {"model_type": "qwen2", "num_hidden_layers": 1, "head_dim": 8}),
}
WITH_EXPERTS = ["qwen3-moe", "qwen3.5-moe"]


@dataclass
class Served:
    folder: Path
    setup: SamplerSetup
    learner: object
    engines: dict
    """An engine for each number of devices."""


def planned_shape(setup, devices):
    lengths = setup.longest_prompt, setup.max_new_tokens
    return SamplerShape(setup.model.architecture, 4, devices, setup.concurrent_episodes, setup.group_size, *lengths)


@pytest.fixture(
    scope="module",
)
def serve(tmp_path_factory):
    """Starts a case's engines and its learner, once."""
    patches.vllm_on_cpu()
    return cache(lambda case: start(case, tmp_path_factory.mktemp(case)))


@pytest.fixture(params=CASES)
def served(request, serve):
    return serve(request.param)


def start(case, scratch):
    from tpu_inference import utils
    from vllm.distributed import destroy_model_parallel

    name, changes = CASES[case]
    folder = write_family(scratch / "model", name, **changes)
    lengths = {"longest_prompt": len(PROMPT.tokens), "max_new_tokens": NEW_TOKENS}
    setup = sampler_setup(folder, "vllm", **lengths, concurrent_episodes=GROUP_SIZE, vllm_memory_fraction=1.0)
    setup = replace(setup, returns_routing=bool(setup.model.architecture.experts))
    if setup.returns_routing:
        # vLLM makes its process groups once, and those that a dense model has left have none for experts.
        destroy_model_parallel()
    engines = {}
    for count in (1, 2):
        # Each engine gets the least KV cache that the planner would allow, so its pages are soon used again.
        memory = [(0, least_bytes(planned_shape(setup, count)))] * count
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(utils, "hbm_usage_bytes", lambda devices, memory=memory: memory)
            engines[count] = make_engine(setup, jax.devices()[-count:])
    longest = len(PROMPT.tokens) + NEW_TOKENS
    learner = make_learner(folder, scratch / "checkpoints", longest_episode=longest, micro_batch_tokens=80, remat=False)
    return Served(folder, setup, learner, engines)


def finish(sampler):
    while not (done := sampler.step()):
        pass
    ((_, group),) = done
    return group


def sample(sampler, ticket):
    sampler.add(Order(ticket, PROMPT, GROUP_SIZE, Sampling(NEW_TOKENS, TEMPERATURE), (ticket,)))
    group = finish(sampler)
    return replace(group, episodes=tuple(replace(one, reward=index) for index, one in enumerate(group.episodes)))


def test_the_loop_agrees_with_the_learner_after_the_weights_have_moved(served):
    samplers = {count: Sampler(engine) for count, engine in served.engines.items()}
    original = load_family(served.folder)
    for ticket, count in enumerate([1, 2, 1, 2]):
        load_through_chunks(samplers[count], served.learner.snapshot())
        group = sample(samplers[count], ticket)
        metrics = served.learner.learn([group]).metrics
        assert metrics["policy_gap/tokens"] == GROUP_SIZE * NEW_TOKENS
        assert metrics["policy_gap"] < 1e-4, f"on {count} devices"

        episode = group.episodes[0]
        at_the_start = reference_logprobs(original, PROMPT.tokens, episode.tokens, TEMPERATURE).detach().numpy()
        moved = np.abs(at_the_start - episode.logprobs).max()
        assert moved < 1e-4 if ticket == 0 else moved > 0.1


def test_the_checksums_see_a_change_to_any_array_on_either_device(served):
    engine, snapshot = served.engines[2], served.learner.snapshot()
    engine.load_weights(snapshot)
    verify(snapshot, engine.checksums())
    executed = engine._runner.state_leaves
    spoiled = [key for key, array in executed.items() if array.ndim and not key.endswith("cos_sin_cache")]
    assert len(spoiled) > 8
    for key in spoiled:
        array = executed[key]
        changed = np.array(array)
        changed.flat[-1] += 1
        executed[key] = jax.device_put(changed, array.sharding)
        with pytest.raises(PacelineError, match="stale or altered"):
            verify(snapshot, engine.checksums())
        executed[key] = array


def test_the_planner_counts_the_weights_that_a_device_holds(served):
    for count, engine in served.engines.items():
        weights = [array for key, array in engine._runner.state.items() if array.ndim and "cos_sin" not in key]
        held = sum(array.addressable_shards[0].data.nbytes for array in weights)
        assert VllmLimits().memory(planned_shape(served.setup, count)).weights == pytest.approx(held, rel=0.02)


def test_bfloat16_stays_within_the_default_policy_gap(serve, tmp_path):
    """vLLM holds some of this model's tensors in float32 all the same."""
    served = serve("qwen3.5-moe")
    sampler = Sampler(make_engine(replace(served.setup, dtype="bfloat16"), jax.devices()[:1]))
    lengths = {"longest_episode": len(PROMPT.tokens) + NEW_TOKENS, "micro_batch_tokens": 80}
    learner = make_learner(served.folder, tmp_path, dtype="bfloat16", remat=False, **lengths)
    load_through_chunks(sampler, learner.snapshot())
    assert 1e-4 < learner.learn([sample(sampler, 0)]).metrics["policy_gap"] < 0.05


def transformers_choices(model, tokens):
    logits = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    return torch.stack(logits, dim=1).topk(model.config.num_experts_per_tok).indices.numpy()


def assert_routed_by(model, routing, answer):
    expected = transformers_choices(model, [*PROMPT.tokens, *answer[:-1]])
    np.testing.assert_array_equal(np.concatenate([routing.prompt, routing.answer]), expected)
    assert routing.answer.dtype == np.int8


@pytest.fixture(params=WITH_EXPERTS)
def routed(request, serve):
    """A sampler on two devices that holds a model's starting weights, with its engine and that model."""
    served = serve(request.param)
    engine, model = served.engines[2], load_family(served.folder)
    sampler = Sampler(engine)
    sampler.load(snapshot_of(model))
    return sampler, engine, model


def order(answers=GROUP_SIZE, new_tokens=NEW_TOKENS, turn=None):
    return Order(0, PROMPT, answers, Sampling(new_tokens, TEMPERATURE), (0,), turn)


def test_the_experts_are_those_that_transformers_chooses_also_from_the_prefix_cache(routed):
    sampler, engine, model = routed
    sampler.add(order(1))
    finish(sampler)
    before = engine.prefilled_tokens
    sampler.add(order())
    for episode in finish(sampler).episodes:
        assert_routed_by(model, episode.routing, episode.tokens)
    assert engine.prefilled_tokens - before < len(PROMPT.tokens) / 2


@pytest.mark.parametrize("interruption", ["swap", "preemption"])
def test_an_interrupted_answer_has_the_experts_of_the_weights_that_finished_it(routed, interruption):
    sampler, _, model = routed
    sampler.add(order())
    for _ in range(4):
        assert not sampler.step()
    if interruption == "swap":
        before = transformers_choices(model, PROMPT.tokens)
        sampler.load(snapshot_of(perturb(model), 1))
        assert (before != transformers_choices(model, PROMPT.tokens)).any()
    else:
        assert sampler.preempt()
    for episode in finish(sampler).episodes:
        assert_routed_by(model, episode.routing, episode.tokens)


def test_an_answer_that_a_stop_string_ends_has_its_experts(routed, monkeypatch):
    sampler, engine, model = routed
    monkeypatch.setattr(
        engine, "_stop_strings", StopStrings(tuple(ascii_letters), make_tokenizer().backend_tokenizer.to_str())
    )
    sampler.add(order())
    for episode in finish(sampler).episodes:
        assert episode.finish == "stop"
        assert_routed_by(model, episode.routing, episode.tokens)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_later_turn_brings_only_new_experts_unless_the_weights_have_changed(routed, swaps):
    sampler, engine, model = routed
    sampler.add(order(1, new_tokens=3, turn=Turn("talk")))
    (first,) = finish(sampler).episodes
    if swaps:
        sampler.load(snapshot_of(perturb(model), 1))
    history = (*first.tokens, 7, 8)
    sampler.add(order(1, turn=Turn("talk", history)))
    (second,) = finish(sampler).episodes
    assert len(second.routing.prompt) == (len(PROMPT.tokens) if swaps else 0)
    assert_routed_by(model, join_routing(first.routing, second.routing), (*history, *second.tokens))
    sampler.forget("talk")
    assert not engine._routed_tokens
