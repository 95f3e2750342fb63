"""Describes a plan for `paceline plan`, as text for people and as a record for `--json`."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from cluster.chips import GIB, counted
from cluster.plan.compile import Compiled
from cluster.plan.environments import environment_needs, episodes_of_each
from cluster.plan.growth import describe_growth
from cluster.plan.hardware import Hardware, asked
from cluster.plan.layout import Layout, Seat
from cluster.plan.memory import DeviceMemory
from cluster.plan.needs import usable_memory
from cluster.plan.planner import Plan, gib
from cluster.plan.workload import Workload
from policy.parameters import active_elements, elements

PARTS = {"earlier_versions": "earlier versions", "kv_cache": "KV cache", "sync": "weight sync"}
"""The labels of those fields of `DeviceMemory` whose names are not clear enough."""


def as_record(workload: Workload, plan: Plan, compiled: Compiled | None) -> dict[str, Any]:
    hardware, layout, sizes = plan.hardware, plan.layout, plan.sizes
    return {
        "model": {
            "name": workload.model.name,
            "parameters": elements(workload.arch),
            "active_parameters": active_elements(workload.arch),
            "dtype": plan.dtype,
            "trained_parameters": elements(workload.arch, lora=workload.model.lora),
        },
        "accelerator": plan.chip.name,
        "devices_per_chip": plan.chip.devices,
        "device_bytes": hardware.device_bytes,
        "placement": layout.placement,
        "hosts": [_host_record(plan, index) for index in range(layout.hosts)],
        "learner": {
            "ranks": _seat_records(layout.learner),
            "devices": plan.learner_devices,
            "tensor_parallel": workload.learner.tensor_parallel,
            "expert_parallel": workload.learner.expert_parallel,
            "micro_batch_tokens": max(sizes.micro_batch_tokens, workload.longest_episode),
            "remat": sizes.remat,
        },
        "samplers": {
            "seats": _seat_records(layout.samplers),
            "max_samplers": workload.cluster.max_samplers,
            "engine": plan.engine,
            "devices": layout.sampler_devices,
            "concurrent_episodes": sizes.concurrent_episodes,
            "cached_episodes": sizes.cache.episodes,
            "vllm_memory_fraction": sizes.vllm_memory_fraction,
        },
        "teacher": _teacher_record(workload, plan),
        "scorers": plan.scorers,
        "environments": _environments_record(workload, plan),
        "memory_bytes": {role: asdict(used) | {"peak": used.peak} for role, used in sizes.memory.items()},
        "step": {
            "prompts": workload.rl.prompts_per_step,
            "episodes": workload.episodes,
            "most_prompt_tokens": workload.rl.prompts_per_step * workload.longest_prompt,
            "most_generated_tokens": workload.episodes * workload.rollout.max_new_tokens,
        },
        "compiled": compiled and {"peak_bytes": compiled.peak, "programs": compiled.peaks, "splash": compiled.splash},
    }


def as_text(workload: Workload, plan: Plan) -> str:
    layout, sizes = plan.layout, plan.sizes
    tokens = max(sizes.micro_batch_tokens, workload.longest_episode)
    lines = [
        *_heading(workload, plan),
        f"\nPlacement: {layout.placement}",
        *seating(plan),
        *describe_growth(plan.hardware, layout, workload.cluster.max_samplers),
        "",
        *_memory_table(plan),
        "",
        *_host_table(plan),
        f"\nA step: {counted(workload.rl.prompts_per_step, 'prompt')} × {workload.rl.group_size} answers = "
        f"{workload.episodes:,} episodes, of at most {workload.longest_prompt:,} + {workload.rollout.max_new_tokens:,} "
        f"tokens; up to {workload.episodes * workload.rollout.max_new_tokens:,} are generated.",
        f"A micro-batch: {tokens:,} tokens on each of "
        f"{counted(plan.learner_devices // workload.learner.tensor_parallel, 'FSDP shard')}, "
        f"{'with' if sizes.remat else 'without'} remat.",
        f"A sampler decodes up to {counted(sizes.concurrent_episodes, 'episode')} at once, and its KV cache holds "
        f"{sizes.cache.episodes:,} of the greatest length.",
    ]
    if workload.teacher:
        lines.append(
            f"The teacher has {elements(workload.teacher) / 1e9:.2f}B parameters, and reads {sizes.teacher_tokens:,} "
            "tokens at once on each of its devices."
        )
    if environments := _environments_record(workload, plan):
        lines.append(
            f"Up to {counted(environments['open_episodes'], 'episode')} may be open at once. An environment actor "
            f"needs about {gib(environments['memory_bytes'])} of memory beyond the hosts' figures, with the sandbox."
        )
    return "\n".join(lines)


def compiled_text(plan: Plan, compiled: Compiled) -> str:
    estimate = plan.sizes.learner_device.peak
    programs = ", ".join(f"{name} {size / GIB:.1f}" for name, size in compiled.peaks.items())
    return (
        f"The compiler's peak on a learner device is {gib(compiled.peak)} ({programs}), "
        f"{'with' if compiled.splash else 'without'} splash attention. The estimate is "
        f"{estimate / compiled.peak - 1:+.1%} from it."
    )


def seating(plan: Plan) -> Iterator[str]:
    """Yields a line for each host that says who sits on it. Samplers that sit side by side are named together."""
    layout = plan.layout
    unit = "device" if plan.chip.platform == "cpu" else "chip"
    ranks = len(layout.learner)
    for host in range(layout.hosts):
        parts = []
        if host < ranks:
            rank = f" rank {host}" if ranks > 1 else ""
            parts.append(f"learner{rank} on {_span(unit, layout.learner[host].chips)}")
            if scorers := layout.scorers_on(host, plan.scorers):
                parts.append(counted(scorers, "scorer"))
        if here := [index for index, seat in enumerate(layout.samplers) if seat.host == host]:
            first, last = here[0], here[-1]
            chips = range(layout.samplers[first].chips.start, layout.samplers[last].chips.stop)
            each = " each" if len(here) > 1 else ""
            parts.append(
                f"{plan.engine} {_span('sampler', range(first, last + 1))} on {_span(unit, chips)}, with "
                f"{counted(layout.sampler_devices, 'device')}{each}"
            )
        if layout.teacher and layout.has_teacher_on(host):
            parts.append(f"teacher on {_span(unit, layout.teacher.chips)}")
        yield f"  host {host}: {'; '.join(parts)}"
    if plan.environments:
        yield f"  {counted(plan.environments, 'environment')} on CPUs, away from the chips if the cluster allows"
    if idle := idle_devices(plan.hardware, layout):
        yield f"  {idle}"


def idle_devices(hardware: Hardware, layout: Layout) -> str | None:
    """Returns a note on the devices that are rented but not used, or None if there are none."""
    rented = hardware.chips(layout.sampler_hosts) * hardware.chip.devices
    used = (layout.learner_chips + layout.teacher_chips) * hardware.chip.devices
    if not layout.shared:
        used += len(layout.samplers) * layout.sampler_devices
    return f"{rented - used} of the {rented} devices stay idle" if used < rented else None


def _seat_records(seats: tuple[Seat, ...]) -> list[dict[str, Any]]:
    return [{"host": seat.host, "chips": list(seat.chips)} for seat in seats]


def _teacher_record(workload: Workload, plan: Plan) -> dict[str, Any] | None:
    if not workload.teacher:
        return None
    return {
        "parameters": elements(workload.teacher),
        "seats": _seat_records(plan.roles["teacher"]),
        "devices": plan.layout.teacher_chips * plan.chip.devices,
        "micro_batch_tokens": plan.sizes.teacher_tokens,
    }


def _environments_record(workload: Workload, plan: Plan) -> dict[str, int] | None:
    if not workload.env:
        return None
    each = episodes_of_each(workload.env, workload.open_episodes, plan.environments)
    return {
        "actors": plan.environments,
        "open_episodes": min(workload.open_episodes, each * plan.environments),
        "memory_bytes": environment_needs(each).memory,
    }


def _host_record(plan: Plan, host: int) -> dict[str, Any]:
    main, whole, needs = plan.hardware.slice, plan.hardware.slice_of_host(host), plan.needs[host]
    return {
        "group": "samplers" if main and host >= main.hosts else "slice",
        "topology": whole.topology if whole else None,
        "chips": whole.chips_per_host if whole else None,
        "machine": whole.machine.name if whole and whole.machine else None,
        "memory_bytes": needs.memory,
        "object_store_bytes": needs.object_store,
        "disk_bytes": needs.disk,
    }


def _heading(workload: Workload, plan: Plan) -> Iterator[str]:
    hardware = plan.hardware
    where = asked(hardware.slice, hardware.sampler_host, plan.layout.sampler_hosts) if hardware.slice else "a CPU"
    active = f" ({active_elements(workload.arch) / 1e9:.2f}B active)" if workload.arch.experts else ""
    yield f"{workload.model.name}, {elements(workload.arch) / 1e9:.2f}B parameters{active}, in {plan.dtype} on {where}"
    if workload.cluster.accelerator == "auto":
        yield "(cluster.accelerator is auto: a run takes whatever its cluster has)"
    if lora := workload.model.lora:
        yield f"LoRA trains {elements(workload.arch, lora=lora) / 1e6:.1f}M; the frozen base is the learner's reference"


def _span(noun: str, numbers: range) -> str:
    return f"{noun} {numbers[0]}" if len(numbers) == 1 else f"{noun}s {numbers[0]}-{numbers[-1]}"


def _memory_table(plan: Plan) -> Iterator[str]:
    memory, capacity = plan.sizes.memory, plan.hardware.device_bytes
    yield _row("GiB on each device", *memory)
    for part in (*asdict(DeviceMemory()), "peak"):
        yield _row(f"  {PARTS.get(part, part)}", *(getattr(used, part) or "-" for used in memory.values()))
    if capacity:
        yield _row("  the device has", *[capacity] * len(memory))
    elif plan.chip.platform == "gpu":
        yield "  Set cluster.gpu_memory_gib to have this checked."


def _host_table(plan: Plan) -> Iterator[str]:
    """Yields the table of the hosts' needs. Neighbouring hosts of one kind with the same needs get one row."""
    yield _row("GiB on each host", "memory", "object store", "disk")
    kinds = itertools.groupby(enumerate(plan.needs), lambda item: (item[1], plan.hardware.slice_of_host(item[0])))
    for (needs, whole), members in kinds:
        hosts = [index for index, _ in members]
        row = _row(f"  {_span('host', range(hosts[0], hosts[-1] + 1))}", needs.memory, needs.object_store, needs.disk)
        if whole and whole.machine:
            row += f"   a {whole.machine.name} has {usable_memory(whole.machine) / GIB:.0f} for the first two"
        elif not whole and plan.hardware.host_bytes:
            row += f"   this machine has {plan.hardware.host_bytes / GIB:.0f}, for these and the devices' memory"
        yield row


def _row(name: str, *cells: int | str) -> str:
    """Returns a row of a table. A number is a size in bytes, and is shown in GiB."""
    texts = [cell if isinstance(cell, str) else f"{cell / GIB:.1f}" for cell in cells]
    return f"{name:<20}" + "".join(f"{text:>14}" for text in texts)
