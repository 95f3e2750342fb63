import pytest

from cluster.plan.memory import learner_memory
from learner.setup import rows_per_shard
from policy.base.config import Lora
from policy.base.errors import PacelineError
from policy.families.registry import read_architecture
from policy.flops import forward_flops
from policy.parameters import active_elements, adapters, elements
from tests.plans import LAPTOP, QWEN3, plan

pytestmark = pytest.mark.usefixtures("installed")

CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
A3B = read_architecture(CONFIG, "Qwen3-30B-A3B")
SMALL = read_architecture(CONFIG | {"num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 128}, "small")


def test_qwen3_30b_a3b_has_its_published_sizes_and_costs_what_its_chosen_experts_cost():
    assert elements(A3B) == 30_532_122_624
    assert active_elements(A3B) == pytest.approx(3.3e9, rel=0.02)
    dense = read_architecture(CONFIG | {"model_type": "qwen3"}, "dense")
    routers = 2 * 48 * 128 * 2048
    assert forward_flops(A3B, 10, [21]) == forward_flops(dense, 10, [21]) + 30 * routers


def test_lora_adapts_neither_the_router_nor_its_experts():
    assert {p.key for p in adapters(A3B, Lora(8, 8))} == {f"{key}_{part}" for key in "qkvo" for part in "ab"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mlp_only_layers": [0]}, r"mlp_only_layers=\[0\]"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"num_experts": 0}, "num_experts=0"),
        ({"num_experts": 40_000}, "num_experts=40000 .* up to 32768"),
        ({"num_experts_per_tok": 129}, "num_experts_per_tok=129 .* up to 128"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(change, message):
    with pytest.raises(PacelineError, match=message):
        read_architecture(CONFIG | change, "m")


@pytest.mark.parametrize(
    ("arch", "arguments", "message"),
    [
        (QWEN3, "learner.expert_parallel=2", "has no experts. Use 1."),
        (SMALL, "learner.expert_parallel=3", "Use 1 or 2 or 4."),
        (SMALL, "learner.expert_parallel=4 learner.tensor_parallel=2", "2 FSDP shards .* Use 1 or 2."),
    ],
)
def test_an_expert_axis_that_does_not_divide_is_refused(arch, arguments, message):
    with pytest.raises(PacelineError, match=message):
        plan(LAPTOP, "cluster.learner_chips=4", *arguments.split(), arch=arch)


def test_an_expert_axis_trades_gathered_weights_for_room_for_tokens():
    def peak(expert, tokens):
        options = {"fsdp": 16, "tensor": 1, "remat": True, "reference": False}
        return learner_memory(A3B, "tpu", "bfloat16", tokens=tokens, expert=expert, **options).peak

    assert peak(4, tokens=1024) < peak(1, tokens=1024)
    assert peak(4, tokens=32768) > peak(1, tokens=32768)


def test_a_cpu_gives_experts_many_short_rows_at_once():
    tokens = plan(LAPTOP, "rollout.max_new_tokens=64", arch=SMALL, longest_prompt=32).sizes.micro_batch_tokens
    assert tokens == 2048
    assert rows_per_shard(SMALL, "cpu", tokens, 96) == 8
    assert rows_per_shard(SMALL, "tpu", tokens, 96) == rows_per_shard(QWEN3, "cpu", tokens, 96) == 1


def test_the_object_store_has_room_for_the_choices_that_are_replayed():
    step = "rl.prompts_per_step=2", "rl.group_size=4", "rollout.max_new_tokens=64"
    on, off = (
        plan(LAPTOP, *step, f"learner.replay_routing={replays}", arch=SMALL, longest_prompt=32).needs[0].object_store
        for replays in (True, False)
    )
    assert on - off == 2 * (2 * 32 + 8 * 64) * 8
