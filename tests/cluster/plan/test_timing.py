"""Compares the estimate of a step's time with bounds that are worked out here, and with the code that it describes."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from cluster.chips import BANDWIDTHS, CHIPS, GPU_TFLOPS
from cluster.plan.hardware import declared_hardware, find_hardware
from cluster.plan.planner import make_plan
from cluster.plan.rates import Rates
from cluster.plan.timing.device import learner_device
from cluster.plan.timing.rows import rows_of_update
from cluster.plan.timing.step import step_time
from paceline.metrics.utilisation import forward_passes
from policy.families.known import KNOWN
from policy.flops import forward_flops
from policy.parameters import active_elements, elements
from policy.transfer.changes import MOST_CHANGES_SHARE
from tests.plans import LLAMA, gpus, workload

EIGHT_B, MIXTURE = KNOWN["meta-llama/Llama-3.1-8B-Instruct"], KNOWN["Qwen/Qwen3-30B-A3B"]
V7X = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1"
ENDLESS = 1e30
UNLIMITED = Rates("test", *[ENDLESS] * 7)
"""A test lowers one of these rates, so that this one alone decides the time."""


def planned(*arguments, arch=EIGHT_B, longest_prompt=256, **rates):
    asked = workload(*V7X, *arguments, arch=arch, longest_prompt=longest_prompt)
    hardware = declared_hardware(asked.cluster)
    if rates:
        hardware = replace(hardware, rates=replace(UNLIMITED, **rates))
    return asked, make_plan(asked, hardware)


def estimate(*arguments, **options):
    return step_time(*planned(*arguments, **options))


def test_every_chip_with_a_peak_has_bandwidths():
    assert set(BANDWIDTHS) == {name for name, chip in CHIPS.items() if chip.tflops} | set(GPU_TFLOPS)


@pytest.mark.parametrize(
    "settings", ["", "learner.remat=true", "rl.kl_weight=0.1", "model.lora_rank=8", "rl.passes=2 rl.mini_batches=2"]
)
def test_a_learner_that_is_bound_by_arithmetic_does_the_flops_that_mfu_counts(settings):
    # A row holds just one group, so there is no padding, and no prompt is computed twice.
    sizes = "rl.group_size=4", "rollout.max_new_tokens=513", "learner.micro_batch_tokens=2304", "learner.remat=false"
    asked, plan = planned(*sizes, *settings.split(), product_flops=1e9)
    passes = forward_passes(asked.rl, bool(asked.model.lora)) + plan.sizes.remat
    needed = passes * asked.rl.prompts_per_step * forward_flops(EIGHT_B, 256, [513] * 4)
    # The learner computes the logits twice, and in whole chunks.
    assert needed < step_time(asked, plan).learning * 1e9 * plan.learner_devices < 1.15 * needed


def test_slow_new_memory_costs_a_learner_its_gradients_and_activations_once_a_step():
    asked, plan = planned("rl.passes=2", new_memory=1e9)
    used = plan.sizes.memory["learner"]
    mapped = plan.learner_devices * (used.gradients + used.activations)
    assert step_time(asked, plan).learning == pytest.approx(mapped / 1e9, rel=0.01)


@pytest.mark.parametrize("engine", ["vllm", "jax"])
def test_a_sampler_that_is_bound_by_arithmetic_does_the_flops_that_mfu_counts(engine):
    time = estimate(
        f"rollout.engine={engine}", "rollout.concurrent_episodes=32", product_flops=1e9, attention_flops=1e9
    )
    devices = 4
    assert time.sampling * 1e9 * devices == pytest.approx(8 * forward_flops(EIGHT_B, 256, [512] * 8), rel=0.03)


@pytest.mark.parametrize(("arch", "read"), [(EIGHT_B, elements), (MIXTURE, active_elements)], ids=["dense", "experts"])
def test_one_answer_at_a_time_reads_the_weights_that_it_uses_for_each_token(arch, read):
    settings = "rollout.concurrent_episodes=1", "rollout.engine=jax", "rollout.tensor_parallel=1"
    time = estimate(*settings, arch=arch, memory=1e6)
    tokens_of_a_sampler = 32 * 512
    without_embedding = read(arch) - arch.vocab * arch.hidden
    assert time.sampling * 1e6 == pytest.approx(tokens_of_a_sampler * 2 * without_embedding, rel=0.1)


def test_sampling_takes_as_many_rounds_as_the_cache_demands():
    long = "rollout.max_new_tokens=8192", "rollout.tensor_parallel=2"
    asked, small = planned(*long, "rollout.vllm_memory_fraction=0.092")
    one, all_at_once = step_time(asked, small), estimate(*long)
    assert (small.sizes.cache.episodes, one.answers_at_once, all_at_once.answers_at_once) == (2, 2, 32)
    assert 5 * all_at_once.sampling < one.sampling < 16 * all_at_once.sampling


def test_a_long_prompt_takes_room_in_vllms_cache_once_for_its_group():
    settings = "rollout.max_new_tokens=256", "rl.group_size=16", "rollout.vllm_memory_fraction=0.09"
    asked, plan = planned(*settings, longest_prompt=4096)
    token_bytes = 2 * 2 * EIGHT_B.layers * EIGHT_B.kv_heads * EIGHT_B.head_size // 2
    groups = plan.sizes.cache.size_bytes // token_bytes // (4096 + 16 * 256)
    assert plan.sizes.cache.episodes < 16 * groups <= step_time(asked, plan).answers_at_once < 16 * (groups + 1)


def test_fsdp_sends_the_weights_and_tensor_parallelism_the_activations():
    pair = "cluster.accelerator=v5p", "rl.prompts_per_step=2", "learner.micro_batch_tokens=8192", "learner.remat=false"
    # Each of two chips takes one micro-batch, and gets half of the weights twice: to use, and as gradients.
    assert estimate(*pair, link=1e6).learning * 1e6 == pytest.approx(2 * elements(EIGHT_B), rel=0.05)
    # Both chips take both rows. Each layer sums twice in each direction.
    sums = 2 * EIGHT_B.layers * 4 * (8192 * EIGHT_B.hidden * 2)
    assert estimate(*pair, "learner.tensor_parallel=2", link=1e6).learning * 1e6 == pytest.approx(sums, rel=0.01)


def test_expert_parallelism_sends_tokens_in_place_of_experts():
    def on_slow_links(tokens, expert):
        settings = "cluster.topology=2x2x2", "rl.prompts_per_step=1", f"learner.micro_batch_tokens={tokens}"
        return estimate(*settings, f"learner.expert_parallel={expert}", arch=MIXTURE, link=1e6).learning

    assert on_slow_links(1024, expert=8) < on_slow_links(1024, expert=1) / 4
    assert on_slow_links(32768, expert=8) > on_slow_links(32768, expert=1)


def test_the_two_devices_of_a_chip_do_not_need_its_links():
    device = learner_device(planned()[1])
    assert device.gather(1e9, devices=2) < device.gather(1e9, devices=4) / 5
    # Two groups that each have one device of both chips share the link.
    assert device.gather(1e9, devices=2, stride=2) == pytest.approx(2 * device.gather(1e9, devices=4), rel=0.01)


def test_only_other_hosts_need_the_network_and_in_bfloat16_they_get_the_changes():
    assert estimate(network=1e6).sync < 1e-6
    apart = "cluster.sampler_topology=2x2x1"
    assert estimate(apart, "model.dtype=float32", network=1e6).sync * 1e6 == pytest.approx(4 * elements(EIGHT_B))
    assert 0 < estimate(apart, network=1e6).sync * 1e6 < MOST_CHANGES_SHARE * 2 * elements(EIGHT_B)
    assert estimate("cluster.placement=fused", host_copy=1e6, host_link=1e6).sync < 1e-6


def test_an_idle_sampler_uploads_while_the_snapshot_arrives_and_a_busy_one_afterwards():
    # The learner's four devices each give a quarter of the snapshot, and a sampler's two each take a half.
    quarter = 2 * elements(EIGHT_B) / 4
    assert estimate(host_link=1e6).sync * 1e6 == pytest.approx(2 * quarter, rel=0.01)
    assert estimate("rl.max_lag=1", host_link=1e6).sync * 1e6 == pytest.approx(3 * quarter, rel=0.01)


def test_a_lag_overlaps_the_parts_but_none_gets_shorter():
    batch = "rl.prompts_per_step=256", "learner.remat=true", "learner.micro_batch_tokens=8192"
    on_policy, lagging = estimate(*batch), estimate(*batch, "rl.max_lag=1")
    assert on_policy.seconds == pytest.approx(on_policy.sampling + on_policy.learning + on_policy.sync)
    assert max(on_policy.sampling, on_policy.learning) < lagging.seconds < 0.7 * on_policy.seconds


@pytest.mark.parametrize("rate", ["network", "host_link"])
def test_no_lag_hides_a_sync_that_is_slower_than_the_work(rate):
    time = estimate("cluster.sampler_topology=2x2x1", "rl.max_lag=8", **{rate: 1e6})
    assert time.seconds > time.sync / 2


def test_chip_hours_count_the_idle_chips_of_a_slice():
    asked, plan = planned("cluster.samplers=1")
    time = step_time(asked, plan)
    assert time.chip_hours(steps=3600) == pytest.approx(4 * time.seconds)


def test_float32_is_slower():
    assert estimate("model.dtype=float32").learning > 3 * estimate().learning


@pytest.mark.usefixtures("installed")
def test_a_gpus_kind_comes_from_ray_or_else_from_its_memory():
    def kind(nodes, *settings):
        rates = find_hardware(workload(*settings).cluster, nodes).rates
        return rates and rates.name

    assert kind(gpus(1, kind="A100"), "cluster.gpu_memory_gib=80") == "A100"
    assert kind(gpus(1, kind="new"), "cluster.gpu_memory_gib=80") == "H100"
    assert kind(gpus(1, kind="new")) is None


@pytest.mark.parametrize(("platform", "kernel"), [("cpu", "xla"), ("tpu", "splash"), ("gpu", "cudnn")])
@pytest.mark.parametrize(
    ("tokens", "group_size", "prompt", "answer"),
    [
        (256, 8, 53, 24),
        (1024, 8, 256, 768),
        (4096, 8, 256, 768),
        (8192, 16, 4096, 256),
        (512, 3, 100, 28),
        (256, 4, 9, 1),
    ],
)
def test_the_rows_are_those_that_the_learner_packs(platform, kernel, tokens, group_size, prompt, answer):
    from learner.packing import _Room
    from policy.attention import row_shape

    shape = row_shape(kernel, tokens, prompt + answer, prompt + answer)
    episode = SimpleNamespace(tokens=range(answer), sampled_length=answer)
    rooms = [_Room(shape)]
    for _ in range(8):
        example = SimpleNamespace(group=object(), prompt=range(prompt), episode=episode)
        for _ in range(group_size):
            if not rooms[-1].fits(example):
                rooms.append(_Room(shape))
            rooms[-1].add(example)
    sizes = {"tokens": tokens, "groups": 8, "group_size": group_size, "prompt": prompt, "answer": answer}
    assert rows_of_update(replace(LLAMA, head_size=64), platform, "bfloat16", **sizes).count == len(rooms)


@pytest.mark.parametrize(
    ("group_size", "prompt", "answer"), [(16, 4096, 256), (8, 256, 768), (8, 100, 256), (4, 1000, 3000)]
)
def test_attention_on_a_tpu_costs_about_the_blocks_that_splash_is_told_to_compute(group_size, prompt, answer):
    import jax

    from learner.examples import Example
    from learner.packing import pack
    from policy.attention import packed_lineage, row_shape
    from policy.base.episodes import Episode, Group, Prompt
    from policy.splash import BLOCK, Limits, plan_passes

    tokens, longest = 8192, prompt + answer
    shape = row_shape("splash", tokens, longest, longest, prompt + group_size * answer)
    episodes = (Episode((0,) * answer, [0.0] * answer, 0, "length"),) * group_size
    groups = [Group(ticket, Prompt((0,) * prompt, "", ""), episodes) for ticket in range(8)]
    (batch,) = pack([Example(group, episode, 1.0) for group in groups for episode in episodes], shape, rows=16)
    plan_row = partial(plan_passes, Limits(tokens, shape.longest, shape.longest_group, window=None))
    passes = jax.jit(lambda spans: jax.vmap(plan_row)(packed_lineage(spans, tokens)))(batch.spans)
    is_filled = batch.targets.real.any(axis=1)
    blocks = sum(int(one.by_query.block_mask[is_filled].sum()) for one in passes)

    sizes = {"tokens": tokens, "groups": 8, "group_size": group_size, "prompt": prompt, "answer": answer}
    rows = rows_of_update(EIGHT_B, "tpu", "bfloat16", **sizes)
    # A score takes one product with a key and one with a value.
    block_flops = 4 * BLOCK**2 * EIGHT_B.head_size * EIGHT_B.heads * EIGHT_B.layers
    assert rows.count * rows.mixing_flops == pytest.approx(blocks * block_flops, rel=0.3)
