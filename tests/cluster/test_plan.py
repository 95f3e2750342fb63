import importlib.util
from dataclasses import astuple, replace

import pytest

from cluster.chips import CHIPS, find_hardware
from cluster.placement import claim
from cluster.plan import make_plan
from paceline import load_config
from policy.architecture import Architecture
from policy.errors import PacelineError

LLAMA = Architecture("llama", 2, 64, 32, 8, 2, 64, 128, 4096, False, 1e-6, 1e4, None)
SMOL = replace(LLAMA, heads=9, kv_heads=3)


def tpus(label, *hosts):
    return [{"Resources": {"TPU": chips}, "Labels": {"ray.io/accelerator-type": label}} for chips in hosts]


LAPTOP = [{"Resources": {"CPU": 2}}]
ONE_GPU = [{"Resources": {"GPU": 1}}]
V7X = LAPTOP + tpus("TPU-V7X", 4)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    packages = {"tpu_inference", "jax_plugins"}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in packages)
    return packages


def plan(nodes, *arguments, arch=LLAMA, can_grow=False):
    config = load_config("model.name=m", "data.train=d", *arguments)
    sections = {name: getattr(config, name) for name in ("model", "cluster", "rl", "learner", "rollout")}
    return make_plan(find_hardware(config.cluster, nodes, can_grow), arch, **sections)


@pytest.mark.parametrize(
    ("nodes", "arguments", "layout"),
    [
        # placement, the learner's chips, a sampler's own chips, a sampler's devices, samplers
        (LAPTOP, [], ("split", 1, 1, 1, 1)),
        (LAPTOP, ["cluster.learner_chips=4", "rollout.tensor_parallel=2", "cluster.samplers=3"], ("split", 4, 2, 2, 3)),
        (LAPTOP, ["cluster.placement=fused", "learner.tensor_parallel=2"], ("fused", 2, 0, 2, 1)),
        (ONE_GPU, [], ("fused", 1, 0, 1, 1)),
        (ONE_GPU, ["cluster.accelerator=cpu"], ("split", 1, 1, 1, 1)),
        (tpus("TPU-V6E", 1), [], ("fused", 1, 0, 1, 1)),
        (tpus("TPU-V5LITEPOD", 4, 4), [], ("split", 4, 1, 1, 4)),
        (V7X, [], ("split", 2, 1, 2, 2)),
        (V7X, ["rollout.tensor_parallel=4"], ("split", 2, 2, 4, 1)),
        (V7X, ["cluster.placement=fused"], ("fused", 4, 0, 8, 1)),
        (
            V7X,
            ["cluster.placement=fused", "cluster.learner_chips=2", "rollout.tensor_parallel=4"],
            ("fused", 2, 2, 4, 1),
        ),
        (V7X, ["cluster.topology=2x1x1"], ("split", 1, 1, 2, 1)),
    ],
)
def test_layouts(nodes, arguments, layout):
    assert astuple(plan(nodes, *arguments).layout) == layout


def test_auto_follows_the_hardware_and_settings_win():
    def resolved(p):
        return p.dtype, p.engine, p.micro_batch_tokens, p.concurrent_episodes

    assert resolved(plan(LAPTOP)) == ("float32", "jax", 256, 32)
    assert resolved(plan(ONE_GPU)) == ("bfloat16", "jax", 4096, 64)
    assert resolved(plan(V7X)) == ("bfloat16", "vllm", 4096, 64)
    chosen = (
        "model.dtype=float32",
        "rollout.engine=jax",
        "learner.micro_batch_tokens=9",
        "rollout.concurrent_episodes=3",
    )
    assert resolved(plan(V7X, *chosen)) == ("float32", "jax", 9, 3)
    assert plan(V7X, "cluster.scorers=5").scorers == 5
    fractions = [
        plan(V7X, s).vllm_memory_fraction
        for s in ("seed=0", "cluster.placement=fused", "rollout.vllm_memory_fraction=0.5")
    ]
    assert fractions == [0.9, 0.3, 0.5]


def test_a_cluster_that_can_grow_is_planned_for_before_it_has_chips():
    assert plan(LAPTOP, "cluster.accelerator=tpu7x", "cluster.topology=2x2x1", can_grow=True) == plan(V7X)


def test_what_is_not_installed_is_said(installed, caplog):
    installed.clear()
    assert plan(ONE_GPU).chip.name == "cpu"
    assert "cuda extra" in caplog.text
    with pytest.raises(PacelineError, match="Install the tpu extra"):
        plan(V7X)


@pytest.mark.parametrize(
    ("nodes", "arguments", "arch", "message"),
    [
        (
            LAPTOP,
            ["rollout.tensor_parallel=2"],
            SMOL,
            "=2 does not divide the model's 9 attention heads. Use 1 or 3 or 9",
        ),
        (LAPTOP, ["learner.tensor_parallel=9"], SMOL, "=9 does not divide the model's 3 KV heads. Use 1 or 3."),
        (LAPTOP, ["learner.tensor_parallel=2", "cluster.learner_chips=3"], LLAMA, "the learner's 3 devices"),
        (LAPTOP, ["cluster.accelerator=v6e"], LLAMA, "Ray sees no TPU"),
        (LAPTOP, ["cluster.accelerator=v6e", "cluster.topology=2x2"], LLAMA, "asks for 4 v6e chips.* has 0"),
        (LAPTOP, ["cluster.topology=2x2"], LLAMA, "describes TPUs"),
        (ONE_GPU, ["rl.max_lag=1"], LLAMA, "rl.max_lag=1 needs cluster.placement=split"),
        (ONE_GPU, ["cluster.samplers=2"], LLAMA, "has one sampler"),
        (ONE_GPU, ["cluster.placement=split"], LLAMA, "do not fit hosts with 1 gpu"),
        (ONE_GPU, ["rollout.engine=vllm"], LLAMA, "vLLM for TPUs"),
        (ONE_GPU, ["rollout.vllm_memory_fraction=0.5"], LLAMA, "the engine is jax"),
        (V7X, ["cluster.samplers=3"], LLAMA, "2 chips and 3 samplers on 1 each do not fit"),
        (V7X, ["cluster.learner_chips=3"], LLAMA, "only 1, 2, 4 or 8"),
        (V7X, ["cluster.topology=2x2x2"], LLAMA, "spans several hosts"),
        (V7X, ["cluster.placement=fused", "cluster.learner_chips=4"], LLAMA, "ask for 5 tpu7x chips"),
        (V7X, [], replace(LLAMA, family="qwen2"), "a Qwen2 with an untied head"),
        (V7X, [], replace(LLAMA, family="qwen3", kv_heads=1), "1 KV heads"),
        (V7X, [], replace(LLAMA, family="qwen3"), "a Qwen with heads of size 2"),
        (tpus("TPU-V4", 4), [], LLAMA, "TPU-V4"),
    ],
)
def test_what_cannot_work_is_refused(nodes, arguments, arch, message):
    with pytest.raises(PacelineError, match=message):
        plan(nodes, *arguments, arch=arch)


def test_actors_claim_their_chips_from_ray():
    assert claim(CHIPS["tpu7x"], 2)["resources"] == {"TPU": 2}
    assert claim(CHIPS["gpu"], 1)["num_gpus"] == 1
