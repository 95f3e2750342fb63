import subprocess
import sys
from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.chips import CHIPS, slice_of
from cluster.plan.hardware import declared_hardware, find_hardware
from cluster.plan.planner import make_plan
from cluster.plan.remedy import checked_plan
from policy.base.errors import PacelineError
from policy.families.known import KNOWN
from policy.parameters import elements
from rollout.config import RolloutConfig
from rollout.engines.embedded.limits import EmbeddedLimits
from rollout.engines.registry import ENGINES
from tests.plans import LAPTOP, LLAMA, QWEN2, QWEN3, SMOL, gpus, plan, tpus, workload

pytestmark = pytest.mark.usefixtures("installed")

ONE_GPU = gpus(1)
V7X = LAPTOP + tpus("tpu7x", "2x2x1")
EIGHT_B = KNOWN["meta-llama/Llama-3.1-8B-Instruct"]


def seats(role):
    """Writes each seat as "host:first chip-last chip"."""
    return " ".join(f"{seat.host}:{seat.chips[0]}-{seat.chips[-1]}" for seat in role)


@pytest.mark.parametrize(
    ("nodes", "arguments", "layout"),
    [
        # placement, the learner's seats, the samplers' seats, a sampler's devices
        (LAPTOP, "", ("split", "0:0-0", "0:1-1", 1)),
        (LAPTOP, "learner_chips=4 rollout.tensor_parallel=2 samplers=2", ("split", "0:0-3", "0:4-5 0:6-7", 2)),
        (LAPTOP, "placement=fused learner.tensor_parallel=2", ("fused", "0:0-1", "0:0-1", 2)),
        (LAPTOP, "learner_hosts=2", ("split", "0:0-0 1:0-0", "0:1-1", 1)),
        (ONE_GPU, "", ("fused", "0:0-0", "0:0-0", 1)),
        (ONE_GPU, "accelerator=cpu", ("split", "0:0-0", "0:1-1", 1)),
        (gpus(3), "", ("split", "0:0-0", "0:1-1 0:2-2", 1)),
        (gpus(2, 2, 2), "learner_hosts=2", ("split", "0:0-1 1:0-1", "2:0-0 2:1-1", 1)),
        (tpus("v6e", "1x1"), "", ("fused", "0:0-0", "0:0-0", 1)),
        (tpus("v6e", "2x4", chips=4), "samplers=1", ("split", "0:0-3", "1:0-0", 1)),
        (
            tpus("v5e", "2x2") + tpus("v5e", "2x2", "b"),
            "rollout.tensor_parallel=2",
            ("split", "0:0-3", "1:0-1 1:2-3", 2),
        ),
        (V7X, "", ("split", "0:0-1", "0:2-2 0:3-3", 2)),
        (V7X, "learner_chips=1 rollout.tensor_parallel=4", ("split", "0:0-0", "0:2-3", 4)),
        (V7X, "placement=fused", ("fused", "0:0-3", "0:0-3", 8)),
        (V7X, "placement=fused learner_chips=2 rollout.tensor_parallel=4", ("fused", "0:0-1", "0:2-3", 4)),
        (
            V7X,
            "sampler_topology=2x2x1 samplers=3 rollout.tensor_parallel=4",
            ("split", "0:0-3", "1:0-1 1:2-3 2:0-1", 4),
        ),
        (tpus("tpu7x", "2x2x2"), "rollout.tensor_parallel=8", ("split", "0:0-3", "1:0-3", 8)),
        (tpus("v5p", "2x2x4"), "rollout.tensor_parallel=4", ("split", "0:0-3 1:0-3", "2:0-3 3:0-3", 4)),
        (tpus("v5p", "2x2x2") + tpus("v5p", "2x2x1", "b"), "samplers=1", ("split", "0:0-3 1:0-3", "2:0-0", 1)),
        (LAPTOP, "accelerator=v7x topology=2x2x1", ("split", "0:0-1", "0:2-2 0:3-3", 2)),
    ],
)
def test_layouts(nodes, arguments, layout):
    made = plan(nodes, *(a if "." in a else f"cluster.{a}" for a in arguments.split())).layout
    assert (made.placement, seats(made.learner), seats(made.samplers), made.sampler_devices) == layout


@pytest.mark.parametrize(
    ("accelerator", "topology", "hosts", "devices"),
    [
        ("tpu7x", "2x2x1", 1, 8),
        ("tpu7x", "2x2x4", 4, 32),
        ("tpu7x", "4x4x4", 16, 128),
        ("v5p", "2x2x2", 2, 8),
        ("v6e", "2x4", 1, 8),
        ("v6e", "4x4", 4, 16),
        ("v5e", "1x1", 1, 1),
    ],
)
def test_hosts_and_devices_of_a_slice(accelerator, topology, hosts, devices):
    whole = slice_of(CHIPS[accelerator], topology)
    assert (whole.hosts, whole.chips * whole.chip.devices) == (hosts, devices)
    assert whole.machine.chips == whole.chips_per_host


def test_auto_follows_the_hardware_and_settings_win():
    def resolved(p):
        return p.dtype, p.engine, p.sizes.micro_batch_tokens, p.sizes.concurrent_episodes

    assert resolved(plan(LAPTOP)) == ("float32", "jax", 256, 32)
    assert resolved(plan(ONE_GPU)) == ("bfloat16", "jax", 8192, 64)
    assert resolved(plan(V7X, "rl.prompts_per_step=3")) == ("bfloat16", "vllm", 2048, 24)
    chosen = (
        "model.dtype=float32",
        "rollout.engine=jax",
        "learner.micro_batch_tokens=9",
        "rollout.concurrent_episodes=3",
    )
    assert resolved(plan(V7X, *chosen)) == ("float32", "jax", 9, 3)
    assert plan(V7X, "cluster.scorers=5").scorers == 5
    assert [plan(V7X, s).sizes.vllm_memory_fraction for s in ("seed=0", "rollout.vllm_memory_fraction=0.5")] == [
        0.9,
        0.5,
    ]


def test_auto_sizes_shrink_with_the_device():
    def sizes(gib):
        made = plan(
            ONE_GPU,
            f"cluster.gpu_memory_gib={gib}",
            "rl.prompts_per_step=32",
            "learner.remat=true",
            arch=KNOWN["Qwen/Qwen3-0.6B"],
        )
        return made.sizes.micro_batch_tokens, made.sizes.concurrent_episodes

    assert [sizes(gib) for gib in (80, 40, 22, 18)] == [(8192, 256), (8192, 128), (8192, 32), (4096, 8)]
    assert plan(gpus(1, kind="L4")).hardware == plan(ONE_GPU, "cluster.gpu_memory_gib=22").hardware


def test_remat_only_where_memory_demands_it():
    small = KNOWN["Qwen/Qwen3-0.6B"]
    assert [plan(V7X, arch=arch).sizes.remat for arch in (small, EIGHT_B)] == [False, True]
    assert plan(V7X, "learner.remat=true", arch=small).sizes.remat
    assert plan(ONE_GPU, arch=small).sizes.remat, "The size of this GPU is unknown."
    assert plan(V7X, "learner.micro_batch_tokens=65536", arch=small).sizes.remat


def test_a_run_holds_whole_tpu_slices_and_only_the_gpus_that_it_uses():
    assert plan(tpus("v5p", "2x2x4"), "cluster.samplers=1").chips_held == 16
    assert plan(V7X, "cluster.sampler_topology=2x2x1", "cluster.samplers=5").chips_held == 12
    assert plan(gpus(8), "cluster.samplers=1").chips_held == 5


def test_vllm_leaves_room_for_a_learner_on_the_same_chips():
    fused = plan(V7X, "cluster.placement=fused", arch=EIGHT_B)
    assert fused.sizes.cache.episodes >= fused.sizes.concurrent_episodes
    assert fused.sizes.vllm_memory_fraction < 0.1


@pytest.mark.parametrize(
    ("nodes", "arguments", "arch", "message"),
    [
        (LAPTOP, "rollout.tensor_parallel=2", SMOL, "=2 does not divide the model's 9 attention heads. Use 1 or 3 or"),
        (LAPTOP, "learner.tensor_parallel=9", SMOL, "=9 does not divide the model's 3 KV heads. Use 1 or 3."),
        (LAPTOP, "learner.tensor_parallel=2 learner_chips=3", LLAMA, "the learner's 3 devices"),
        (LAPTOP, "accelerator=v6e", LLAMA, "the cluster has no TPU or GPU"),
        (LAPTOP, "topology=2x2", LLAMA, "describes TPUs"),
        (LAPTOP, "samplers=99999999999", LLAMA, "at most 4,096"),
        (LAPTOP, "accelerator=tpu7x topology=2x2x3", LLAMA, "not a shape that tpu7x comes in. Use 2x2x1, 2x2x2"),
        (LAPTOP, "accelerator=tpu7x topology=96x96x96", LLAMA, "not a shape that tpu7x comes in"),
        (LAPTOP, "accelerator=v6e topology=2x2x1", LLAMA, "not a shape that v6e comes in"),
        (ONE_GPU, "rl.max_lag=1", LLAMA, "rl.max_lag=1 needs cluster.placement=split"),
        (ONE_GPU, "samplers=2", LLAMA, "has one sampler"),
        (ONE_GPU, "placement=split", LLAMA, "do not fit 1 host of 1 GPU"),
        (ONE_GPU, "rollout.engine=vllm", LLAMA, "vLLM for TPUs"),
        (ONE_GPU, "rollout.vllm_memory_fraction=0.5", LLAMA, "the engine is jax"),
        (ONE_GPU, "sampler_topology=2x2", LLAMA, "describes TPU hosts"),
        (V7X, "gpu_memory_gib=80", LLAMA, "the accelerator is tpu7x"),
        (V7X, "samplers=3", LLAMA, "2 chips and 3 samplers on 1 each do not fit"),
        (V7X, "learner_chips=3", LLAMA, "only 1, 2, 4 or 8"),
        (V7X, "learner_hosts=2", LLAMA, "a learner can span 1"),
        (V7X, "topology=2x2x4 learner_hosts=3", LLAMA, "a learner can span 1 or 2 or 4"),
        (V7X, "topology=2x2x2 learner_hosts=2", LLAMA, "samplers need hosts of their own"),
        (V7X, "sampler_topology=2x2x2", LLAMA, "a sampler stays on one. Use 2x2x1"),
        (V7X, "sampler_topology=2x2x1 placement=fused", LLAMA, "needs cluster.placement=split"),
        (V7X, "sampler_topology=2x2x1 rollout.tensor_parallel=16", LLAMA, "sampler hosts of 4"),
        (V7X, "placement=fused learner_chips=4", LLAMA, "ask for 5 tpu7x chips"),
        (V7X, "", QWEN2, "(?s)a Qwen2 with an untied head.*works: rollout.engine=jax$"),
        (
            V7X,
            "",
            replace(QWEN3, kv_heads=1, head_size=64),
            "(?s)1 KV heads.*rollout.tensor_parallel=1$",
        ),
        (V7X, "", QWEN3, "a Qwen with heads of size 2"),
        (V7X, "rollout.vllm_memory_fraction=0.05", EIGHT_B, "(?s)no KV cache.*vllm_memory_fraction=null$"),
        (
            V7X,
            "learner.micro_batch_tokens=200000",
            EIGHT_B,
            "(?s)learner needs.*works: learner.micro_batch_tokens=auto$",
        ),
        (V7X, "scorers=2000", LLAMA, "Host 0 needs .* of memory"),
        ([{"Resources": {"TPU": 4}, "Labels": {"ray.io/accelerator-type": "TPU-V4"}}], "", LLAMA, "TPU-V4"),
    ],
)
def test_what_cannot_work_is_refused(nodes, arguments, arch, message):
    with pytest.raises(PacelineError, match=message):
        plan(nodes, *(a if "." in a.partition("=")[0] else f"cluster.{a}" for a in arguments.split()), arch=arch)


def test_the_estimate_can_be_overruled():
    made = plan(V7X, "learner.micro_batch_tokens=200000", "cluster.check_memory=false", arch=EIGHT_B)
    assert made.sizes.memory["learner"].peak > made.hardware.device_bytes


def test_a_model_that_overfills_a_laptop_is_refused():
    asked = workload(arch=EIGHT_B)
    with pytest.raises(PacelineError, match=r"this machine has 16\.0 GiB"):
        checked_plan(asked, replace(declared_hardware(asked.cluster), host_bytes=16 << 30))


def test_the_setting_offers_the_registrys_engines():
    assert get_args(RolloutConfig.model_fields["engine"].annotation) == ("auto", *ENGINES)


def test_the_planner_asks_the_engines_without_importing_jax():
    program = "import sys, cluster.plan.remedy; assert not {'jax', 'vllm', 'tpu_inference'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_row_in_the_registry_is_all_that_the_planner_needs_of_a_new_engine(monkeypatch):
    class HeavyLimits(EmbeddedLimits):
        def can_repeat_kv_heads(self, arch):
            return False

        def memory(self, shape):
            return replace(super().memory(shape), weights=shape.episodes << 32)

    monkeypatch.setitem(ENGINES, "heavy", replace(ENGINES["jax"], limits=HeavyLimits(), default_on=()))
    asked = workload("cluster.accelerator=tpu7x", "cluster.topology=2x2x1", arch=replace(LLAMA, kv_heads=2))
    asked = asked.changed({"rollout.engine": "heavy"})
    hardware = declared_hardware(asked.cluster)
    made = checked_plan(asked, hardware)
    assert (made.engine, made.sizes.concurrent_episodes) == ("heavy", 16)
    with pytest.raises(PacelineError, match="does not divide the model's 2 KV heads"):
        checked_plan(asked.changed({"rollout.tensor_parallel": 4}), hardware)


def plan_holding(learner_holds, accelerator, topology, *arguments):
    asked = workload(f"cluster.accelerator={accelerator}", f"cluster.topology={topology}", *arguments, arch=EIGHT_B)
    return checked_plan(replace(asked, learner_holds=learner_holds), declared_hardware(asked.cluster))


@pytest.mark.parametrize(
    ("holds", "rank", "parts"),
    [
        ("model", 0, {"weights", "sync"}),
        ("checkpoint", 0, {"weights", "sync"}),
        ("checkpoint", 8, {"weights", "reference", "sync"}),
    ],
)
def test_an_evaluation_plans_for_no_training_state(holds, rank, parts):
    training = "rl.kl_weight=0.1", "rl.max_lag=2", "learner.micro_batch_tokens=200000"
    made = plan_holding(holds, "tpu7x", "2x2x1", f"model.lora_rank={rank}", *training)
    assert {name for name, size in vars(made.sizes.memory["learner"]).items() if size} == parts
    assert made == plan_holding(holds, "tpu7x", "2x2x1", f"model.lora_rank={rank}")


def test_an_evaluations_host_stages_no_optimizer_and_downloads_only_what_it_reads():
    training, checkpoint, model = (
        plan_holding(holds, "tpu7x", "2x2x1").needs[0] for holds in ("training state", "checkpoint", "model")
    )
    adapters = plan_holding("checkpoint", "tpu7x", "2x2x1", "model.lora_rank=8").needs[0]
    download, moments = 2 * elements(EIGHT_B), 8 * elements(EIGHT_B)
    assert model.memory < checkpoint.memory < training.memory - moments
    assert checkpoint.disk + download == model.disk == adapters.disk < training.disk
    assert training.object_store == checkpoint.object_store == model.object_store


def test_one_chip_evaluates_an_asynchronous_run_that_it_could_not_train():
    one_gpu = "gpu", "1x1", "cluster.gpu_memory_gib=140"
    with pytest.raises(PacelineError, match="Learner and sampler need"):
        plan_holding("training state", *one_gpu)
    assert plan_holding("checkpoint", *one_gpu, "rl.max_lag=1").layout.placement == "fused"


def test_a_refused_evaluation_is_told_a_change_that_is_enough_for_an_evaluation():
    small = "v5e", "2x2", "rl.max_lag=1", "learner.remat=false"
    with pytest.raises(PacelineError) as refusal:
        plan_holding("checkpoint", *small)
    message, _, change = str(refusal.value).partition("This change works: ")
    assert "optimizer" not in message and "max_lag" not in change and "remat" not in change
    plan_holding("checkpoint", *small, *change.split())
    with pytest.raises(PacelineError, match="optimizer"):
        plan_holding("training state", *small, *change.split(), "rl.max_lag=0")


SETTINGS = st.fixed_dictionaries(
    {"hardware": st.sampled_from([(c, t) for c in list(CHIPS)[1:] for t in CHIPS[c].topologies[:5]])},
    optional={
        "cluster.placement": st.sampled_from(["split", "fused"]),
        "cluster.samplers": st.integers(1, 6),
        "cluster.learner_hosts": st.integers(1, 4),
        "cluster.learner_chips": st.integers(1, 4),
        "rollout.tensor_parallel": st.sampled_from([1, 2, 4, 8]),
        "learner.remat": st.just("false"),
    },
)


def typed(drawn):
    accelerator, topology = drawn.pop("hardware")
    drawn |= {"cluster.accelerator": accelerator, "cluster.topology": topology}
    if accelerator == "gpu":
        drawn["cluster.gpu_memory_gib"] = 40
    return [f"{key}={value}" for key, value in drawn.items()]


@settings(max_examples=300)
@given(SETTINGS)
def test_no_two_processes_share_a_chip_and_every_seat_exists(drawn):
    asked = workload(*typed(drawn))
    try:
        made = make_plan(asked, declared_hardware(asked.cluster))
    except PacelineError:
        return
    layout, whole = made.layout, made.hardware.slice
    processes = [layout.both] if layout.placement == "fused" else [*layout.learner, *layout.samplers]
    taken = [(seat.host, chip) for seat in processes for chip in seat.chips]
    assert len(taken) == len(set(taken))
    assert all(host < whole.hosts and chip < whole.chips_per_host for host, chip in taken)
    assert made.chip.platform == "gpu" or all(seat.chips.start % len(seat.chips) == 0 for seat in processes)


@given(SETTINGS, st.sampled_from(sorted(KNOWN)))
def test_the_change_that_a_refusal_names_works_as_typed(drawn, model):
    def check(*arguments):
        asked = workload(*arguments, arch=KNOWN[model])
        checked_plan(asked, declared_hardware(asked.cluster))

    arguments = typed(drawn)
    try:
        check(*arguments)
    except PacelineError as error:
        _, found, change = str(error).partition("\nThis change works: ")
        assert found and change
        check(*arguments, *change.split())


def test_an_evaluation_of_an_8b_run_fits_one_gpu_and_is_not_held_to_the_training_batch(installed):
    asked = workload("rl.prompts_per_step=1", "rl.group_size=2", arch=KNOWN["meta-llama/Llama-3.1-8B-Instruct"])
    asked = replace(asked, learner_holds="checkpoint", evaluated_prompts=16, evaluated_samples=1)
    assert checked_plan(asked, find_hardware(asked.cluster, gpus(1, kind="H100"))).sizes.concurrent_episodes == 16
