"""Resolves every `auto` into one frozen plan, and refuses what cannot work."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Literal

from cluster.chips import Chip, Hardware
from cluster.config import ClusterConfig
from learner.config import LearnerConfig, RLConfig
from policy.architecture import Architecture
from policy.config import Dtype, ModelConfig
from policy.errors import PacelineError
from rollout.config import RolloutConfig


@dataclass(frozen=True)
class Layout:
    placement: Literal["split", "fused"]
    learner_chips: int
    sampler_chips: int
    """Of each sampler. 0 if it shares the learner's."""
    sampler_devices: int
    samplers: int


@dataclass(frozen=True)
class Plan:
    chip: Chip
    layout: Layout
    scorers: int
    dtype: Dtype
    engine: Literal["jax", "vllm"]
    micro_batch_tokens: int
    concurrent_episodes: int
    vllm_memory_fraction: float

    @property
    def learner_devices(self) -> int:
        return self.layout.learner_chips * self.chip.devices


def make_plan(
    hardware: Hardware,
    arch: Architecture,
    *,
    model: ModelConfig,
    cluster: ClusterConfig,
    rl: RLConfig,
    learner: LearnerConfig,
    rollout: RolloutConfig,
) -> Plan:
    on_cpu = hardware.chip.platform == "cpu"
    one_chip = sum(hardware.hosts) == 1
    fused = cluster.placement == "fused" or (cluster.placement == "auto" and one_chip)
    layout = (_fused if fused else _split)(hardware, cluster, learner, rollout)
    episodes = rl.prompts_per_step * rl.group_size
    plan = Plan(
        chip=hardware.chip,
        layout=layout,
        scorers=cluster.scorers,
        dtype=_unless_auto(model.dtype, "float32" if on_cpu else "bfloat16"),
        engine=_unless_auto(rollout.engine, "vllm" if hardware.chip.platform == "tpu" else "jax"),
        micro_batch_tokens=_unless_auto(learner.micro_batch_tokens, 256 if on_cpu else 4096),
        # Not divided among the samplers: on a CPU the batch's size shows in the last bits of a logprob.
        concurrent_episodes=_unless_auto(rollout.concurrent_episodes, min(episodes, 32 if on_cpu else 256)),
        vllm_memory_fraction=rollout.vllm_memory_fraction or (0.9 if layout.sampler_chips else 0.3),
    )
    if fused and rl.max_lag:
        raise PacelineError(
            f"rl.max_lag={rl.max_lag} needs cluster.placement=split: in fused, which one chip implies, learner and "
            "sampler take turns. Use rl.max_lag=0."
        )
    _check_tensor_parallel("learner.tensor_parallel", learner.tensor_parallel, arch, may_repeat=False)
    if plan.learner_devices % learner.tensor_parallel:
        raise PacelineError(
            f"learner.tensor_parallel={learner.tensor_parallel} does not divide the learner's {plan.learner_devices} "
            "devices. Change it, or cluster.learner_chips."
        )
    # tpu-inference repeats KV heads across devices for Llama only.
    may_repeat = plan.engine == "jax" or arch.family == "llama"
    _check_tensor_parallel("rollout.tensor_parallel", layout.sampler_devices, arch, may_repeat)
    if plan.engine == "vllm":
        _check_vllm(plan, arch, model.name)
    elif rollout.vllm_memory_fraction:
        raise PacelineError("rollout.vllm_memory_fraction is set, but the engine is jax. Unset it.")
    return plan


def _split(hardware: Hardware, cluster: ClusterConfig, learner: LearnerConfig, rollout: RolloutConfig) -> Layout:
    chip, hosts = hardware.chip, hardware.hosts
    devices = _unless_auto(rollout.tensor_parallel, chip.devices)
    each = math.ceil(devices / chip.devices)
    if not hosts:
        chips = _unless_auto(cluster.learner_chips, learner.tensor_parallel)
        return Layout("split", chips, each, devices, _unless_auto(cluster.samplers, 1))
    chips = _unless_auto(cluster.learner_chips, hosts[0] if hosts[1:] else max(1, hosts[0] // 2))
    room = sum(free // each for free in (hosts[0] - chips, *hosts[1:])) if chips <= hosts[0] else 0
    samplers = _unless_auto(cluster.samplers, max(1, room))
    if samplers > room:
        raise PacelineError(
            f"A learner on {chips} chips and {samplers} samplers on {each} each do not fit hosts with "
            f"{', '.join(map(str, hosts))} {chip.name} chips. Lower cluster.learner_chips, cluster.samplers or "
            "rollout.tensor_parallel, or use cluster.placement=fused."
        )
    _check_claims(chip, chips, each)
    return Layout("split", chips, each, devices, samplers)


def _fused(hardware: Hardware, cluster: ClusterConfig, learner: LearnerConfig, rollout: RolloutConfig) -> Layout:
    chip, hosts = hardware.chip, hardware.hosts
    if cluster.samplers not in ("auto", 1):
        raise PacelineError(
            f"cluster.samplers={cluster.samplers} needs cluster.placement=split and a chip for each: fused, which one "
            "chip implies, has one sampler. Use 1."
        )
    if cluster.learner_chips == "auto":
        chips = hosts[0] if hosts else math.lcm(learner.tensor_parallel, _unless_auto(rollout.tensor_parallel, 1))
        devices, own = _unless_auto(rollout.tensor_parallel, chips * chip.devices), 0
        needed = max(chips, math.ceil(devices / chip.devices))
    else:
        chips, devices = cluster.learner_chips, _unless_auto(rollout.tensor_parallel, chip.devices)
        own = math.ceil(devices / chip.devices)
        needed = chips + own
    if hosts and needed > hosts[0]:
        raise PacelineError(
            f"The fused learner and sampler ask for {needed} {chip.name} chips, and the largest host has {hosts[0]}. "
            "Lower rollout.tensor_parallel, or use cluster.learner_chips=auto to share the chips."
        )
    _check_claims(chip, needed)
    return Layout("fused", chips, own, devices, samplers=1)


def _check_claims(chip: Chip, *claims: int) -> None:
    for chips in claims:
        if chip.platform == "tpu" and chips not in (1, 2, 4, 8):
            raise PacelineError(
                f"An actor would hold {chips} TPU chips, and Ray gives out only 1, 2, 4 or 8. "
                "Change cluster.learner_chips or rollout.tensor_parallel."
            )


def _check_tensor_parallel(setting: str, size: int, arch: Architecture, may_repeat: bool) -> None:
    def works(n: int) -> bool:
        return arch.heads % n == 0 and (arch.kv_heads % n == 0 or (may_repeat and n % arch.kv_heads == 0))

    if not works(size):
        heads = f"{arch.heads} attention heads" if arch.heads % size else f"{arch.kv_heads} KV heads"
        sizes = " or ".join(str(n) for n in range(1, arch.heads + 1) if works(n))
        raise PacelineError(f"{setting}={size} does not divide the model's {heads}. Use {sizes}.")


def _check_vllm(plan: Plan, arch: Architecture, name: str) -> None:
    if arch.family == "qwen2" and not arch.tied:
        raise PacelineError(f"tpu-inference cannot load {name}, a Qwen2 with an untied head. Use rollout.engine=jax.")
    if arch.family != "llama" and arch.head_size != 64 and arch.head_size % 128:
        raise PacelineError(
            f"tpu-inference cannot load {name}, a Qwen with heads of size {arch.head_size}. Use rollout.engine=jax."
        )
    if plan.chip.platform == "gpu":
        raise PacelineError(
            "rollout.engine=vllm is vLLM for TPUs, and the accelerator is a GPU. Use rollout.engine=jax."
        )
    if not importlib.util.find_spec("tpu_inference"):
        raise PacelineError(
            "The vllm engine is not installed. Install the tpu extra (pip install '.[tpu]'), or use rollout.engine=jax."
        )


def _unless_auto[T](value: T | Literal["auto"], default: T) -> T:
    return default if value == "auto" else value
