"""Compares the planner's advice with a search that tries every layout, as a user would type it."""

import itertools
import logging
import math
import random
from contextlib import suppress

import pytest

from cluster.plan.hardware import declared_hardware, find_hardware
from cluster.plan.planner import check_fit, make_plan
from cluster.plan.remedy import checked_plan
from cluster.plan.search import faster_layouts, with_larger_cache
from cluster.plan.timing.step import step_time
from paceline import load_config
from paceline.driver.planning import paper_workload, warn_if_slow
from policy.base.errors import PacelineError
from policy.families.known import KNOWN
from tests.plans import LAPTOP, LLAMA, tpus
from tests.plans import workload as workload_of

V6E_8 = "cluster.accelerator=v6e", "cluster.topology=2x4"
LONG_ANSWERS = "gsm8k", "model.name=Qwen/Qwen3-8B", "rollout.max_new_tokens=8192", *V6E_8


def planned(*arguments):
    workload = paper_workload(load_config(*arguments))
    return workload, checked_plan(workload, declared_hardware(workload.cluster))


def seconds(*arguments):
    return step_time(*planned(*arguments)).seconds


def advice_for(*arguments):
    with pytest.raises(PacelineError, match="This change works") as refusal:
        planned(*arguments)
    return str(refusal.value).rpartition("works: ")[2].split()


def best_of_all(arguments, grid):
    """Returns the least estimate among all combinations of the grid's values that fit."""
    workload = paper_workload(load_config(*arguments))
    hardware = declared_hardware(workload.cluster)
    times = []
    for values in itertools.product(*grid.values()):
        changed = workload.changed(dict(zip(grid, values, strict=True)))
        with suppress(PacelineError):
            plan = make_plan(changed, hardware)
            check_fit(changed, plan)
            times.append(step_time(changed, plan).seconds)
    return min(times)


LAYOUTS = {
    "cluster.placement": ["split", "fused"],
    "cluster.learner_chips": ["auto", 1, 2, 4, 8],
    "rollout.tensor_parallel": [1, 2, 4, 8],
    "learner.tensor_parallel": [1, 2, 4, 8],
}


def test_the_advice_for_long_answers_is_as_fast_as_an_exhaustive_search_finds():
    sizes = {
        "cluster.samplers": ["auto", 1, 2],
        "learner.remat": ["auto", True, False],
        "learner.micro_batch_tokens": ["auto", 2 * 8448],
        "rollout.concurrent_episodes": ["auto", 8, 512],
    }
    advice = advice_for(*LONG_ANSWERS)
    assert seconds(*LONG_ANSWERS, *advice) <= 1.1 * best_of_all(LONG_ANSWERS, LAYOUTS | sizes)
    # The first layout that fits has room for one answer.
    assert planned(*LONG_ANSWERS, "cluster.placement=fused")[1].sizes.cache.episodes == 1
    assert planned(*LONG_ANSWERS, *advice)[1].sizes.cache.episodes >= 8


@pytest.mark.parametrize(
    ("arguments", "more"),
    [
        (["llama3.1-8b-v7x", "rl.max_lag=0"], {"rollout.concurrent_episodes": ["auto", 64, 512]}),
        (["qwen3.5-4b-v6e"], {"rl.max_lag": [0, 1]}),
        (["qwen3-4b-v6e", "cluster.topology=4x4", "rollout.max_new_tokens=4096"], {"cluster.learner_hosts": [1, 2]}),
        (["qwen3-30b-a3b-v7x", "learner.expert_parallel=1"], {"learner.expert_parallel": [1, 2, 4, 8, 16]}),
        (["qwen3-1.7b-gpu", "cluster.topology=1x4"], {"cluster.learner_chips": ["auto", 1, 2, 3]}),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_no_layout_is_much_faster_than_the_first_that_is_listed(arguments, more):
    workload, plan = planned(*arguments)
    listed = faster_layouts(workload, plan.hardware)
    assert listed[0].step_seconds <= 1.1 * best_of_all(arguments, LAYOUTS | more)
    for option in listed:
        assert seconds(*arguments, *option.settings) == option.step_seconds
    for faster, slower in itertools.combinations(listed, 2):
        assert not set(faster.settings) <= set(slower.settings)


def test_a_faster_layout_keeps_the_chips_and_what_is_learned():
    arguments = "llama3.1-8b-v7x", "cluster.sampler_topology=2x2x1", "cluster.samplers=2", "rollout.tensor_parallel=8"
    workload, plan = planned(*arguments, "model.dtype=float32", "rl.max_lag=0")
    listed = faster_layouts(workload, plan.hardware)
    assert any(option.plan.layout.sampler_devices < 8 for option in listed)
    for option in listed:
        assert (option.plan.chips_held, option.plan.dtype) == (12, "float32")
        assert not any(key.startswith("rl.") for key in option.changes)


@pytest.mark.parametrize(
    "arguments",
    [
        ["llama3.1-8b-v7x", "cluster.sampler_topology=2x2x1", "rollout.tensor_parallel=8", "cluster.max_samplers=3"],
        ["llama3.1-8b-v7x", "cluster.sampler_topology=2x2x1", "rollout.tensor_parallel=1", "cluster.max_samplers=12"],
        ["qwen3-1.7b-gpu", "cluster.topology=1x8", "cluster.learner_chips=4", "cluster.max_samplers=4"],
    ],
    ids=["large samplers", "small samplers", "GPUs"],
)
def test_a_run_that_scales_is_compared_at_its_largest_and_keeps_its_range(arguments):
    arguments = *arguments, "cluster.samplers=1", "rollout.max_new_tokens=4096", "rollout.concurrent_episodes=4"
    workload, plan = planned(*arguments)
    time, most = step_time(workload, plan), workload.cluster.max_samplers
    assert time == step_time(*planned(*arguments, f"cluster.samplers={most}", "cluster.max_samplers=null"))
    listed = faster_layouts(workload, plan.hardware, time.seconds)
    assert listed
    for option in listed:
        changed, changed_plan = planned(*arguments, *option.settings)
        assert step_time(changed, changed_plan) == option.time
        assert changed.cluster.max_samplers
        assert option.time.chips <= time.chips


def test_sizes_that_the_search_chooses_leave_the_safety_margin():
    """Without remat this learner would be faster, and would still pass the check, with too little to spare."""
    arguments = "llama3.1-8b-v7x", "rl.kl_weight=0.1", "cluster.sampler_topology=2x2x1"
    _, tight = planned(*arguments, "learner.remat=false", "learner.micro_batch_tokens=8192")
    assert tight.sizes.learner_device.peak > 0.85 * tight.hardware.device_bytes
    workload, plan = planned(*arguments)
    for option in faster_layouts(workload, plan.hardware):
        assert option.plan.sizes.learner_device.peak <= 0.85 * plan.hardware.device_bytes


def test_a_larger_cache_beside_the_learner_is_faster_and_leaves_a_narrow_margin():
    arguments = *LONG_ANSWERS, *advice_for(*LONG_ANSWERS)
    larger = with_larger_cache(*planned(*arguments))
    workload, plan = planned(*arguments, *larger.settings)
    assert step_time(workload, plan).seconds == larger.step_seconds < seconds(*arguments) / 1.5
    assert 0.94 < plan.sizes.learner_device.peak / plan.hardware.device_bytes < 0.96
    assert with_larger_cache(*planned("llama3.1-8b-v7x")) is None


def test_every_plan_of_odd_settings_has_an_estimate():
    """`train` makes the estimate, so a fault in it would stop a run."""
    draw = random.Random(0)
    hardware = [
        V6E_8,
        ("cluster.accelerator=v5p", "cluster.topology=2x2x4"),
        ("cluster.accelerator=tpu7x", "cluster.topology=2x2x1", "cluster.sampler_topology=2x2x1"),
        ("cluster.accelerator=gpu", "cluster.topology=2x3", "cluster.gpu_memory_gib=80"),
    ]
    choices = {
        "cluster.placement": ["split", "split", "fused"],
        "cluster.max_samplers": ["null", "null", 8],
        "rollout.engine": ["auto", "jax"],
        "rollout.max_new_tokens": [1, 2, 77, 3000],
        "rollout.concurrent_episodes": ["auto", 1, 5],
        "rl.prompts_per_step": [2, 6, 1000],
        "rl.group_size": [2, 3, 64],
        "rl.mini_batches": [1, 2],
        "rl.max_lag": [0, 0, 3],
        "learner.micro_batch_tokens": ["auto", 128, 8192],
        "model.lora_rank": ["null", 4],
        "model.dtype": ["auto", "float32"],
    }
    estimated = 0
    for _ in range(300):
        settings = [*draw.choice(hardware), *(f"{key}={draw.choice(values)}" for key, values in choices.items())]
        arch = draw.choice([LLAMA, *KNOWN.values()])
        with suppress(PacelineError):
            asked = workload_of(*settings, arch=arch, longest_prompt=draw.choice([1, 100, 1000]))
            time = step_time(asked, make_plan(asked, declared_hardware(asked.cluster)))
            assert 0 < min(time.sampling, time.learning, time.sync) <= time.seconds < math.inf, settings
            estimated += 1
    assert estimated > 50


def test_a_mistaken_size_is_taken_back_and_the_fastest_layout_is_named_too():
    arguments = *LONG_ANSWERS, "cluster.placement=fused", "learner.remat=false"
    with pytest.raises(PacelineError, match="times as fast as the smaller change") as refusal:
        planned(*arguments)
    *_, fastest, smallest = (line.rpartition(": ")[2].split() for line in str(refusal.value).splitlines())
    assert smallest == ["learner.remat=auto"]
    assert 5 * seconds(*arguments, *fastest) < seconds(*arguments, *smallest)


@pytest.mark.usefixtures("installed")
def test_a_run_is_warned_only_of_a_layout_that_is_twice_as_fast(caplog):
    def warning_for(*arguments, nodes):
        workload = paper_workload(load_config(*arguments))
        caplog.clear()
        with caplog.at_level(logging.WARNING, "paceline"):
            warn_if_slow(workload, checked_plan(workload, find_hardware(workload.cluster, nodes)))
        return caplog.text

    host, slow = tpus("v6e", "2x4"), (*LONG_ANSWERS, "cluster.placement=fused")
    settings = warning_for(*slow, nodes=host).rpartition("with: ")[2].split()
    assert settings and 2 * seconds(*slow, *settings) <= seconds(*slow)
    workload, plan = planned(*slow, "learner.tensor_parallel=4")
    assert 1.1 < step_time(workload, plan).seconds / faster_layouts(workload, plan.hardware)[0].step_seconds < 2
    assert not warning_for(*slow, "learner.tensor_parallel=4", nodes=host)
    assert not warning_for("quickstart", nodes=LAPTOP)
