"""Resolves every `auto` into one frozen plan, and refuses what cannot work."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass

from cluster.chips import GIB, Chip, Platform
from cluster.plan.environments import count_environments
from cluster.plan.growth import sampler_counts
from cluster.plan.hardware import Hardware
from cluster.plan.layout import (
    AWAY_FROM_CHIPS,
    Layout,
    Seat,
    lay_out,
    preferred_sampler_sizes,
)
from cluster.plan.memory import DeviceMemory
from cluster.plan.needs import HostNeeds, host_needs, paused_bytes, usable_memory
from cluster.plan.sizing import Sizes, choose_sizes, choose_teacher_chips
from cluster.plan.workload import Workload
from policy.base.config import Dtype, unless_auto
from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from rollout.engines.limits import EngineLimits
from rollout.engines.registry import default_engine, engine_limits

WHO_NEEDS = {
    "learner": "The learner needs",
    "sampler": "A sampler needs",
    "both": "Learner and sampler need",
    "teacher": "The teacher needs",
}


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    scorers: int
    dtype: Dtype
    engine: str
    """The engine's name in `rollout/engines/registry.py`."""
    sizes: Sizes
    needs: tuple[HostNeeds, ...]
    """What the run needs of each host, in the layout's order."""
    environments: int = 0
    """The number of environment actors."""

    @property
    def chip(self) -> Chip:
        return self.hardware.chip

    @property
    def learner_devices(self) -> int:
        return self.layout.learner_chips * self.chip.devices

    @property
    def roles(self) -> dict[str, tuple[Seat, ...]]:
        """The roles that are present, each with a seat for every one of its actors."""
        layout = self.layout
        # Scorers sit on the learner's hosts, which have cores to spare and are the last to be taken away.
        scorers = tuple(Seat(index % len(layout.learner), range(0)) for index in range(self.scorers))
        others = {"scorer": scorers}
        if self.environments:
            others["environment"] = (AWAY_FROM_CHIPS,) * self.environments
        if layout.teacher:
            others["teacher"] = (layout.teacher,)
        if layout.placement == "fused":
            return {"fused": (layout.both,)} | others
        return {"learner": layout.learner, "sampler": layout.samplers} | others

    @property
    def chips_held(self) -> int:
        """The number of chips that the run reserves. That includes idle TPU chips, as slices are reserved whole."""
        if self.chip.platform == "tpu":
            return self.hardware.chips(self.layout.sampler_hosts)
        return self.layout.teacher_chips + sum(self.layout.chips_used(host) for host in range(self.layout.hosts))


def make_plan(workload: Workload, hardware: Hardware) -> Plan:
    """Returns the plan, even if it does not fit in memory, so that it can still be shown. `check_fit` judges that."""
    for devices in preferred_sampler_sizes(workload.rollout):
        with suppress(PacelineError):
            return _make_plan(workload.changed({"rollout.tensor_parallel": devices}), hardware)
    return _make_plan(workload, hardware)


def _make_plan(workload: Workload, hardware: Hardware) -> Plan:
    platform = hardware.chip.platform
    dtype: Dtype = unless_auto(workload.model.dtype, "float32" if platform == "cpu" else "bfloat16")
    parallel = workload.learner.tensor_parallel, workload.rollout.tensor_parallel
    layout = lay_out(hardware, workload.cluster, *parallel, choose_teacher_chips(workload, hardware, dtype))
    engine: str = unless_auto(workload.rollout.engine, default_engine(platform))
    limits = engine_limits(engine)
    _check_learner(workload, hardware, layout)
    _check_samplers(workload, hardware, layout, limits)
    if workload.trains:
        # It refuses a `cluster.max_samplers` that this layout cannot grow to.
        sampler_counts(hardware, workload.cluster, layout)
    sizes = choose_sizes(workload, hardware, layout, limits, dtype)
    needs = _needs_of_hosts(workload, layout, limits, sizes.concurrent_episodes, dtype, platform)
    environments = count_environments(workload.cluster, workload.open_episodes, platform) if workload.env else 0
    return Plan(hardware, layout, workload.cluster.scorers, dtype, engine, sizes, needs, environments)


def _needs_of_hosts(
    workload: Workload, layout: Layout, engine: EngineLimits, slots: int, dtype: Dtype, platform: Platform
) -> tuple[HostNeeds, ...]:
    """Hosts with the same actors have the same needs, so each kind is worked out once. Only host 0 exports."""
    by_kind: dict[tuple[bool, bool, bool, int, int], HostNeeds] = {}
    needs = []
    for host in range(layout.hosts):
        samplers = layout.samplers_by_host[host]
        scorers = layout.scorers_on(host, workload.cluster.scorers)
        kind = host == 0, host < len(layout.learner), layout.has_teacher_on(host), scorers, samplers
        if kind not in by_kind:
            paused = paused_bytes(workload, samplers, engine, slots, dtype, platform)
            by_kind[kind] = host_needs(workload, layout, host, dtype, platform, paused)
        needs.append(by_kind[kind])
    return tuple(needs)


def check_fit(workload: Workload, plan: Plan) -> None:
    """Raises if the plan needs more memory than its devices or its hosts have."""
    _check_devices(plan)
    if plan.sizes.cache.problem:
        raise PacelineError(plan.sizes.cache.problem)
    _check_cpu_memory(plan)
    _check_hosts(plan)


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _check_learner(workload: Workload, hardware: Hardware, layout: Layout) -> None:
    if layout.placement == "fused" and workload.trains and workload.rl.max_lag:
        raise PacelineError(
            f"rl.max_lag={workload.rl.max_lag} needs cluster.placement=split. With fused, which a single chip implies, "
            "the learner and the sampler never run at the same time. Use rl.max_lag=0."
        )
    tensor = workload.learner.tensor_parallel
    _check_tensor_parallel("learner.tensor_parallel", tensor, workload.arch, may_repeat=False)
    devices = layout.learner_chips * hardware.chip.devices
    if devices % tensor:
        raise PacelineError(
            f"learner.tensor_parallel={tensor} does not divide the learner's {devices} devices. "
            "Change it, or cluster.learner_chips."
        )
    _check_expert_parallel(workload, devices // tensor)


def _check_expert_parallel(workload: Workload, fsdp_shards: int) -> None:
    """Raises unless the learner's devices along the expert and tensor axes can each hold as many whole experts."""
    experts, wanted, tensor = workload.arch.experts, workload.learner.expert_parallel, workload.learner.tensor_parallel
    if not experts:
        if wanted > 1:
            raise PacelineError(f"learner.expert_parallel={wanted}, but {workload.model.name} has no experts. Use 1.")
        return
    if experts.count % tensor:
        raise PacelineError(
            f"learner.tensor_parallel={tensor} does not divide the model's {experts.count} experts. Lower it."
        )
    most = math.gcd(fsdp_shards, experts.count // tensor)
    if most % wanted:
        choices = " or ".join(str(count) for count in range(1, most + 1) if most % count == 0)
        raise PacelineError(
            f"learner.expert_parallel={wanted} must divide both the learner's {fsdp_shards} FSDP shards and the "
            f"model's {experts.count} experts ÷ learner.tensor_parallel={tensor}. Use {choices}."
        )


def _check_samplers(workload: Workload, hardware: Hardware, layout: Layout, engine: EngineLimits) -> None:
    arch = workload.arch
    _check_tensor_parallel("rollout.tensor_parallel", layout.sampler_devices, arch, engine.can_repeat_kv_heads(arch))
    engine.check_model(arch, workload.model.name, layout.sampler_devices)
    engine.check_platform(hardware.chip.platform)
    engine.check_settings(workload.rollout)


def _check_tensor_parallel(setting: str, devices: int, arch: Architecture, may_repeat: bool) -> None:
    """Raises unless the model's heads can be divided among the devices. `may_repeat` allows copies of KV heads."""
    possible = [count for count in range(1, arch.heads + 1) if _divides_heads(count, arch, may_repeat)]
    if devices not in possible:
        heads = f"{arch.heads} attention heads" if arch.heads % devices else f"{_kv_heads(arch)[0]} KV heads"
        choices = " or ".join(map(str, possible))
        raise PacelineError(f"{setting}={devices} does not divide the model's {heads}. Use {choices}.")


def _divides_heads(devices: int, arch: Architecture, may_repeat: bool) -> bool:
    if arch.heads % devices:
        return False
    return all(count % devices == 0 or (may_repeat and devices % count == 0) for count in _kv_heads(arch))


def _kv_heads(arch: Architecture) -> list[int]:
    """Returns each number of KV heads that a layer has, in ascending order."""
    return sorted({attention.kv_heads for attention in arch.attentions})


def _check_devices(plan: Plan) -> None:
    capacity = plan.hardware.device_bytes
    for role, used in plan.sizes.memory.items():
        if capacity and used.peak > capacity:
            raise PacelineError(
                f"{WHO_NEEDS[role]} {gib(used.peak)} on each device ({_list_parts(used)}), and a {plan.chip.name} "
                f"device has {gib(capacity)}."
            )


def _check_cpu_memory(plan: Plan) -> None:
    """A CPU's devices are virtual, so all of them together must fit in the machine's memory."""
    hardware, layout = plan.hardware, plan.layout
    if hardware.slice or not hardware.host_bytes:
        return
    devices = {"sampler": len(layout.samplers) * layout.sampler_devices, "teacher": layout.teacher_chips}
    total = sum(used.peak * devices.get(role, plan.learner_devices) for role, used in plan.sizes.memory.items())
    who = "learner, samplers and teacher" if layout.teacher else "learner and samplers"
    if total > hardware.host_bytes:
        raise PacelineError(
            f"On a CPU, {who} need {gib(total)} of memory, and this machine has "
            f"{gib(hardware.host_bytes)}. Use a smaller model, or set cluster.accelerator."
        )


def _check_hosts(plan: Plan) -> None:
    for host, needs in enumerate(plan.needs):
        whole = plan.hardware.slice_of_host(host)
        machine = whole.machine if whole else None
        if machine and needs.memory + needs.object_store > usable_memory(machine):
            raise PacelineError(
                f"Host {host} needs {gib(needs.memory)} of memory and {gib(needs.object_store)} of object store, and "
                f"a {machine.name} leaves {gib(usable_memory(machine))} for both."
            )


def _list_parts(used: DeviceMemory) -> str:
    parts = []
    for field, size in asdict(used).items():
        if size:
            name = field.replace("kv_", "KV ").replace("_", " ")
            parts.append(f"{name} {size / GIB:.1f}")
    return ", ".join(parts)
