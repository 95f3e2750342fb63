"""Suggests a change of settings for a plan that was refused, and checks that the change works by planning with it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cluster.chips import CHIPS, GIB, GPU_FRACTION, LISTED_TOPOLOGIES, slice_of
from cluster.plan.hardware import Hardware, declared_hardware
from cluster.plan.planner import Plan, check_fit, make_plan
from cluster.plan.workload import Workload
from policy.base.errors import PacelineError
from rollout.engines.registry import FALLBACK_ENGINE

type Changes = dict[str, Any]

# These are the defaults of the settings that can keep a plan from working. None of them is part of the objective.
DEFAULTS: Changes = {
    "rl.max_lag": 0,
    "model.dtype": "auto",
    "learner.remat": "auto",
    "learner.micro_batch_tokens": "auto",
    "learner.tensor_parallel": 1,
    "learner.expert_parallel": 1,
    "rollout.concurrent_episodes": "auto",
    "rollout.vllm_memory_fraction": None,
    "cluster.samplers": "auto",
    "cluster.max_samplers": None,
    "cluster.learner_hosts": "auto",
    "cluster.learner_chips": "auto",
    "cluster.sampler_topology": None,
    "cluster.chip_bounds": [],
}
# Each kind of hardware is tried with these layouts, in this order.
LAYOUTS: list[Changes] = [
    {"cluster.placement": placement, "rollout.tensor_parallel": devices}
    for placement, devices in itertools.product(("auto", "fused"), ("auto", 1, 2, 4, 8))
]
LARGEST_TPU = CHIPS["tpu7x"]
SHORTEST_PROMPT = 64
"""No lower `data.max_prompt_tokens` is suggested."""


def checked_plan(workload: Workload, hardware: Hardware) -> Plan:
    """Returns a plan that works. If there is none, the error says why, and suggests a change."""
    try:
        plan = make_plan(workload, hardware)
        if workload.cluster.check_memory:
            check_fit(workload, plan)
    except PacelineError as error:
        raise PacelineError(f"{error}{_advice(workload, hardware)}{_shorter_prompts(workload, hardware)}") from None
    return plan


def _advice(workload: Workload, hardware: Hardware) -> str:
    """Returns a line to add to the error message. On a CPU it may be empty."""
    # The fallback engine is slow on a TPU, so more chips are suggested first, if they help.
    for engine, moved, layout in itertools.product(("auto", FALLBACK_ENGINE), _hardware_to_try(hardware), LAYOUTS):
        tried = moved | {"rollout.engine": engine} | layout | DEFAULTS
        if _works(workload, hardware, tried):
            changes = _only_needed(workload, hardware, tried)
            words = (f"{key}={'null' if value is None else value}" for key, value in changes.items())
            return f"\nThis change works: {' '.join(words)}"
    if hardware.slice:
        return "\nNo other layout fits either. Use a smaller model, or shorter prompts and answers."
    return ""


def _shorter_prompts(workload: Workload, hardware: Hardware) -> str:
    """Returns a line to add to the error message, if the room that is kept for `reset` is what does not fit."""
    if not (workload.env and workload.env.factory):
        return ""
    tokens = workload.longest_prompt
    while (tokens := tokens // 2) >= SHORTEST_PROMPT:
        if _works(replace(workload, longest_prompt=tokens), hardware, {}):
            return (
                "\nWith env.factory, every prompt gets room for data.max_prompt_tokens. If yours are short enough, "
                f"this change alone works: data.max_prompt_tokens={tokens}"
            )
    return ""


def _hardware_to_try(hardware: Hardware) -> Iterator[Changes]:
    """Yields the present hardware first, then larger slices of its chip, and then slices of the largest TPU."""
    yield {}
    main = hardware.slice
    if not main:
        return
    for topology in main.chip.topologies[:LISTED_TOPOLOGIES]:
        if slice_of(main.chip, topology).chips > main.chips:
            yield {"cluster.accelerator": main.chip.name, "cluster.topology": topology}
    if main.chip.platform == "tpu" and main.chip != LARGEST_TPU:
        for topology in LARGEST_TPU.topologies[:LISTED_TOPOLOGIES]:
            yield {"cluster.accelerator": LARGEST_TPU.name, "cluster.topology": topology}


def _only_needed(workload: Workload, hardware: Hardware, changes: Changes) -> Changes:
    """Drops, one by one, the changes without which the plan still works."""
    changes = {key: value for key, value in changes.items() if workload.setting(key) != value}
    for key in list(changes):
        rest = {other: value for other, value in changes.items() if other != key}
        if _works(workload, hardware, rest):
            changes = rest
    return changes


def _works(workload: Workload, hardware: Hardware, changes: Changes) -> bool:
    """Returns whether the plan fits after the changes, on the hardware that they ask for."""
    changed = workload.changed(changes)
    before, after = workload.cluster, changed.cluster
    try:
        if (after.accelerator, after.topology) != (before.accelerator, before.topology):
            if hardware.chip.platform == "gpu" and hardware.device_bytes:
                after = after.model_copy(update={"gpu_memory_gib": hardware.device_bytes / GIB / GPU_FRACTION})
            chip = hardware.chip.name if after.accelerator == "auto" else after.accelerator
            hardware = declared_hardware(after.model_copy(update={"accelerator": chip}))
        elif after.sampler_topology != before.sampler_topology:
            hardware = replace(hardware, sampler_host=None)
        check_fit(changed, make_plan(changed, hardware))
    except PacelineError:
        return False
    return True
