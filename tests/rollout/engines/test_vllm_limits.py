"""What the planner says about vLLM and the families that it runs through torchax. This needs no vLLM."""

import pytest

from policy.base.errors import PacelineError
from policy.families.registry import read_architecture
from rollout.engines.limits import SamplerShape
from rollout.engines.vllm.limits import VllmLimits, runs_on_torchax
from tests.plans import plan, tpus

V6E = tpus("v6e", "2x4")
SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 32768,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}


def model(family, **changes):
    return read_architecture(SHAPE | {"model_type": family, "vocab_size_per_layer_input": 1024} | changes, "m")


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (model("gemma4_text", **GEMMA_4_EXPERTS), "without its experts' scales"),
        (model("gemma4_text", **SHARING, head_dim=64), "share keys and values"),
        (model("qwen3_5_text", num_hidden_layers=3), "no layer with attention"),
        (model("qwen3_5_text", linear_value_head_dim=64), "keys and values of different sizes"),
        (model("qwen2", rope_scaling=YARN), "would ignore the head_dim"),
        (model("qwen3", rope_scaling=YARN, max_position_embeddings=200000), "only 131072 of the 200000 positions"),
        (model("qwen3_moe", moe_intermediate_size=6), "its experts' width is 6"),
        (model("mistral", intermediate_size=1022), "its MLP's width is 1022"),
        (model("mistral", vocab_size=1025), "its vocabulary's size is 1025"),
        (model("qwen3_5_text", linear_num_key_heads=2), "number of key heads is 2"),
    ],
)
def test_what_vllm_cannot_run_is_refused_and_the_jax_engine_takes_it(arch, message):
    with pytest.raises(PacelineError, match=rf"{message}.*rollout\.engine=jax"):
        plan(V6E, "rollout.tensor_parallel=4", arch=arch)
    assert plan(V6E, "rollout.tensor_parallel=4", "rollout.engine=jax", arch=arch).engine == "jax"


def test_of_the_flax_families_only_a_rope_that_flax_would_get_wrong_goes_through_torchax():
    llama_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scalings = [None, llama_3, YARN, {"rope_type": "linear", "factor": 2.0}]
    for family in ("llama", "qwen2", "qwen3"):
        assert [runs_on_torchax(model(family, rope_scaling=one)) for one in scalings] == [False, False, True, True]


def cache_tokens_per_layer(arch, length):
    shape = SamplerShape(arch, 2, devices=1, episodes=1, group_size=1, longest_prompt=1, max_new_tokens=length - 1)
    return VllmLimits().memory(shape).kv_cache / (2 * 2 * arch.kv_heads * arch.head_size)


def test_a_layer_with_a_window_keeps_only_that_unless_the_layers_differ_in_shape():
    gemma_3 = model("gemma3_text", num_hidden_layers=12, sliding_window=1024)
    assert cache_tokens_per_layer(gemma_3, 512) == 12 * 512
    assert cache_tokens_per_layer(gemma_3, 16384) == pytest.approx(10 * 1024 + 2 * 16384, rel=0.01)
    # Only the first two layers have keys of their own, and the second's heads are four times as wide.
    assert cache_tokens_per_layer(model("gemma4_text", **SHARING), 16384) == (1 + 4) * 16384


def test_the_planner_runs_only_as_many_episodes_as_deltanets_states_leave_room_for():
    # As in Qwen3.5-9B, an episode's state takes 50 MB.
    arch = model("qwen3_5_text", num_hidden_layers=32)
    settings = "rollout.tensor_parallel=1", "rl.prompts_per_step=64", "rl.group_size=16"
    nodes = tpus("v5e", "2x4")
    sizes = plan(nodes, *settings, arch=arch).sizes
    assert sizes.concurrent_episodes < plan(nodes, *settings, arch=model("mistral")).sizes.concurrent_episodes
    with pytest.raises(PacelineError, match=r"recurrent states for rollout\.concurrent_episodes=256"):
        plan(nodes, *settings, "rollout.concurrent_episodes=256", "rollout.vllm_memory_fraction=0.9", arch=arch)
