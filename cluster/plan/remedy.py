"""Suggests a change of settings for a plan that was refused, and checks that the change works by planning with it.

The suggestion is the fastest layout that fits, on the present hardware if any does, or else on the next larger one.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cluster.chips import CHIPS, GIB, GPU_FRACTION, LISTED_TOPOLOGIES, slice_of
from cluster.plan.hardware import Hardware, declared_hardware
from cluster.plan.planner import Plan, check_fit, make_plan
from cluster.plan.search import AUTOMATIC_SIZES, NOTICEABLE, Changes, as_overrides, can_rank, faster_layouts
from cluster.plan.timing.step import step_time
from cluster.plan.workload import Workload
from policy.base.errors import PacelineError
from rollout.engines.registry import FALLBACK_ENGINE

# These are the defaults of the settings that can keep a plan from working. None of them is part of the objective.
DEFAULT_DTYPE: Changes = {"model.dtype": "auto"}
NO_GROWTH: Changes = {"cluster.max_samplers": None}
NO_SAMPLER_HOSTS: Changes = {"cluster.sampler_topology": None} | NO_GROWTH
DEFAULT_LAYOUT: Changes = {
    "rl.max_lag": 0,
    "learner.tensor_parallel": 1,
    "learner.expert_parallel": 1,
    "cluster.samplers": "auto",
    "cluster.learner_hosts": "auto",
    "cluster.learner_chips": "auto",
    "cluster.teacher_chips": "auto",
}
# Where a step's time cannot be estimated, these layouts are tried, in this order.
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
        advice = _advice(workload, hardware) + _shorter_prompts(workload, hardware)
        raise PacelineError(f"{error}{advice}{_shorter_evaluation(workload, hardware)}") from None
    return plan


def _advice(workload: Workload, hardware: Hardware) -> str:
    """Returns one or two lines to add to the error message. On a CPU there may be none."""
    # The fallback engine is slow on a TPU, so more chips are suggested first, if they help.
    for engine, moved in itertools.product(("auto", FALLBACK_ENGINE), _hardware_to_try(hardware)):
        start = moved | {"rollout.engine": engine}
        corrected = start | NO_GROWTH | DEFAULT_DTYPE | AUTOMATIC_SIZES
        if not moved and _works(workload, hardware, corrected):
            # The layout is not at fault, so the advice leaves it as it is.
            changes = _only_needed(workload, hardware, corrected)
            return f"{_faster_than(workload, hardware, changes)}{_suggestion(changes)}"
        if layout := _best_layout(workload, hardware, start):
            return _suggestion(layout)
    if hardware.slice:
        return "\nNo other layout fits either. Use a smaller model, or shorter prompts and answers."
    return ""


def _suggestion(changes: Changes) -> str:
    return f"\nThis change works: {' '.join(as_overrides(changes))}"


def _best_layout(workload: Workload, hardware: Hardware, start: Changes) -> Changes | None:
    """Returns `start` with the fastest layout that fits after it, or the first one where speed cannot be estimated."""
    if not can_rank(workload, hardware):
        defaults = DEFAULT_LAYOUT | DEFAULT_DTYPE | AUTOMATIC_SIZES | NO_SAMPLER_HOSTS
        for layout in LAYOUTS:
            if _works(workload, hardware, start | layout | defaults):
                return _only_needed(workload, hardware, start | layout | defaults)
        return None
    # What is no part of a layout is taken back only if no layout fits with it.
    tried = []
    for taken_back in ({}, NO_GROWTH, NO_SAMPLER_HOSTS, DEFAULT_DTYPE, NO_SAMPLER_HOSTS | DEFAULT_DTYPE):
        changes = {key: value for key, value in (start | taken_back).items() if workload.setting(key) != value}
        if changes in tried:
            continue
        tried.append(changes)
        with suppress(PacelineError):
            if fastest := faster_layouts(workload.changed(changes), _hardware_after(workload, hardware, changes)):
                return changes | fastest[0].changes
    return None


def _faster_than(workload: Workload, hardware: Hardware, changes: Changes) -> str:
    """Returns a line with the fastest layout, if that is faster than the run's own layout after the changes."""
    changed = workload.changed(changes)
    time = step_time(changed, make_plan(changed, hardware))
    if not time or not (faster := faster_layouts(changed, hardware, time.seconds / NOTICEABLE)):
        return ""
    settings = " ".join(as_overrides(changes | faster[0].changes))
    speedup = time.seconds / faster[0].step_seconds
    return f"\nBy estimate, this is {speedup:.1f} times as fast as the smaller change below: {settings}"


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


def _shorter_evaluation(workload: Workload, hardware: Hardware) -> str:
    """Returns a line to add to the error message, if the room for an evaluation's answers is what does not fit."""
    tokens = workload.longest_answer
    while tokens > workload.rollout.max_new_tokens:
        tokens = max(tokens // 2, workload.rollout.max_new_tokens)
        if _works(replace(workload, eval_new_tokens=tokens), hardware, {}):
            return f"\nThe samplers need room for an evaluation. This change alone works: eval.max_new_tokens={tokens}"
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
    try:
        check_fit(changed, make_plan(changed, _hardware_after(workload, hardware, changes)))
    except PacelineError:
        return False
    return True


def _hardware_after(workload: Workload, hardware: Hardware, changes: Changes) -> Hardware:
    before, after = workload.cluster, workload.changed(changes).cluster
    if (after.accelerator, after.topology) != (before.accelerator, before.topology):
        if hardware.chip.platform == "gpu" and hardware.device_bytes:
            after = after.model_copy(update={"gpu_memory_gib": hardware.device_bytes / GIB / GPU_FRACTION})
        chip = hardware.chip.name if after.accelerator == "auto" else after.accelerator
        return declared_hardware(after.model_copy(update={"accelerator": chip}))
    if after.sampler_topology != before.sampler_topology:
        return replace(hardware, sampler_host=None)
    return hardware
