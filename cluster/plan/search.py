"""Searches the layouts of a run's hardware for those that fit, and ranks them by the estimate of a step's time.

A layout keeps the chips, the model, the engine and all that decides what is learned. The one exception is that
`rl.max_lag` may fall to 0, which the fused placement needs and which frees the learner's earlier versions.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cluster.plan.hardware import Hardware
from cluster.plan.memory import ADAM_MOMENTS, BYTES, MASTER_BYTES
from cluster.plan.planner import Plan, check_fit, make_plan
from cluster.plan.sizing import MOST_EPISODES, ROW_STEP, USABLE_FRACTION, USABLE_WITHOUT_REMAT, teacher_sizes
from cluster.plan.timing.step import StepTime, step_time
from cluster.plan.workload import Workload
from policy.base.config import unless_auto
from policy.base.errors import PacelineError
from policy.flops import layer_flops
from policy.parameters import elements

type Changes = dict[str, Any]

AUTOMATIC_SIZES: Changes = {
    "learner.remat": "auto",
    "learner.micro_batch_tokens": "auto",
    "rollout.concurrent_episodes": "auto",
    "rollout.vllm_memory_fraction": None,
    "cluster.chip_bounds": [],
}
"""Each layout starts with these, since values that suit one layout may not suit another."""
MICRO_BATCH_TOKENS = (1024, 2048, 4096, 8192, 16384)
CONCURRENT_EPISODES = (2 * MOST_EPISODES, 4 * MOST_EPISODES)
"""These two are the sizes that are tried beside `auto`."""
TUNED_LAYOUTS = 12
"""Other sizes are tried for this many of the fastest layouts."""
LISTED_LAYOUTS = 3
NOTICEABLE = 1.05
"""A layout counts as faster if it is at least this many times as fast."""
NEGLIGIBLE = 1.02
"""Changes that together gain less than this factor are left out of a suggestion."""
NARROW_MARGIN_USABLE = 0.95
"""The share of a device that `with_larger_cache` fills. The memory's estimate has been up to 4% too low."""
MARGIN_ROUNDING = 0.002
"""vLLM's share of a device is rounded up, so automatic sizes may pass their own margin by this much."""


@dataclass(frozen=True)
class Option:
    """Changes of settings with which the run fits."""

    changes: Changes
    plan: Plan
    time: StepTime

    @property
    def step_seconds(self) -> float:
        return self.time.seconds

    @property
    def settings(self) -> list[str]:
        return as_overrides(self.changes)


def as_overrides(changes: Changes) -> list[str]:
    """Returns the changes as they are typed on the command line."""
    words = []
    for key, value in changes.items():
        text = str(value).lower() if isinstance(value, bool) else value
        words.append(f"{key}={'null' if value is None else text}")
    return words


def can_rank(workload: Workload, hardware: Hardware) -> bool:
    """Returns whether layouts can be compared. That takes a run that trains, on chips of known speed and memory."""
    return bool(workload.trains and hardware.slice and hardware.rates and hardware.device_bytes)


def faster_layouts(workload: Workload, hardware: Hardware, most_seconds: float = math.inf) -> list[Option]:
    """Returns the few fastest layouts that fit and take at most this long over a step. The fastest comes first."""
    if not can_rank(workload, hardware):
        return []
    fitting = _fitting_layouts(workload, hardware, most_seconds)
    tuned = _by_speed([_with_best_sizes(workload, option) for option in _by_speed(fitting)[:TUNED_LAYOUTS]])
    simplified = [
        _simplified(workload, option, min(NEGLIGIBLE * option.step_seconds, most_seconds))
        for option in tuned
        if option.step_seconds <= most_seconds
    ]
    listed: list[Option] = []
    for option in _by_speed(simplified):
        # Adding changes to a faster option makes no new choice.
        if not any(faster.changes.items() <= option.changes.items() for faster in listed):
            listed.append(option)
    return listed[:LISTED_LAYOUTS]


def with_larger_cache(workload: Workload, plan: Plan) -> Option | None:
    """Returns the option in which vLLM's cache takes most of the safety margin, if vLLM shares the learner's chips."""
    fraction, capacity = plan.sizes.vllm_memory_fraction, plan.hardware.device_bytes
    if not (plan.layout.shared and fraction and capacity):
        return None
    larger = round(fraction + NARROW_MARGIN_USABLE - plan.sizes.learner_device.peak / capacity, ndigits=2)
    return _try(workload, plan.hardware, {"rollout.vllm_memory_fraction": larger}) if larger > fraction else None


def _by_speed(options: list[Option]) -> list[Option]:
    return sorted(options, key=lambda option: option.step_seconds)


def _try(workload: Workload, hardware: Hardware, changes: Changes) -> Option | None:
    """Returns the option of these changes, or None if the run does not fit with them."""
    changed = workload.changed(changes)
    try:
        plan = make_plan(changed, hardware)
        check_fit(changed, plan)
    except PacelineError:
        return None
    time = step_time(changed, plan)
    assert time
    return Option(changes, plan, time)


def _fitting_layouts(workload: Workload, hardware: Hardware, most_seconds: float) -> list[Option]:
    """Returns the layouts that fit with automatic sizes, without those whose learner is plainly too small."""
    fitting: list[Option] = []
    worth_trying = most_seconds
    for placed, chips in sorted(_placements(hardware), key=lambda placement: -placement[1]):
        devices = chips * hardware.chip.devices
        if not _could_learn(workload, hardware, devices, worth_trying):
            break
        choices = _meshes(workload, devices), _sampler_sizes(workload, hardware), _teachers(workload, hardware)
        for mesh, samplers, teacher in itertools.product(*choices):
            changes = placed | {"rl.max_lag": workload.rl.max_lag} | mesh | AUTOMATIC_SIZES | samplers | teacher
            option = _try(workload, hardware, changes)
            if not option and workload.rl.max_lag:
                option = _try(workload, hardware, changes | {"rl.max_lag": 0})
            if option:
                fitting.append(option)
                worth_trying = min(worth_trying, option.step_seconds)
    return fitting


def _could_learn(workload: Workload, hardware: Hardware, devices: int, seconds: float) -> bool:
    """Returns whether so many devices pass two quick tests: room for the learner's state, and time for its products."""
    assert hardware.rates and hardware.device_bytes
    arch = workload.arch
    # The weights and the sum of their gradients lie beside the optimizer's moments.
    state = elements(arch, lora=workload.model.lora) * MASTER_BYTES * (2 + ADAM_MOMENTS)
    # Even with LoRA, each of an answer's inputs goes forwards and backwards through the layers.
    flops = 2 * layer_flops(arch) * workload.episodes * (workload.rollout.max_new_tokens - 1)
    return state <= devices * hardware.device_bytes and flops / (devices * hardware.rates.product_flops) <= seconds


def _sampler_sizes(workload: Workload, hardware: Hardware) -> Iterator[Changes]:
    """Yields the sizes of sampler that a host has, and whose devices have room for the weights."""
    host = hardware.sampler_host or hardware.slice
    assert host and hardware.device_bytes
    fewest = elements(workload.arch) * BYTES["bfloat16"] / hardware.device_bytes
    for devices in _divisors(workload.arch.heads):
        if fewest <= devices <= host.chips_per_host * hardware.chip.devices:
            yield _sampler_counts(workload, hardware, devices) | {"rollout.tensor_parallel": devices}


def _teachers(workload: Workload, hardware: Hardware) -> list[Changes]:
    """Returns the sizes to try for the teacher. If it takes a host of the samplers' group, it gets all of it."""
    if not workload.teacher:
        return [{}]
    if hardware.sampler_host:
        return [{"cluster.teacher_chips": "auto"}]
    return [{"cluster.teacher_chips": chips} for chips in teacher_sizes(hardware)]


def _placements(hardware: Hardware) -> Iterator[tuple[Changes, int]]:
    """Yields the places that the learner could have, each with its number of chips."""
    main = hardware.slice
    assert main

    def place(placement: str, hosts: int | str, chips: int | str) -> Changes:
        return {"cluster.placement": placement, "cluster.learner_hosts": hosts, "cluster.learner_chips": chips}

    if hardware.sampler_host:
        yield place("split", "auto", "auto"), main.chips
        return
    yield place("fused", "auto", "auto"), main.chips_per_host
    for hosts in main.parts():
        is_whole_hosts = hosts > 1 and hardware.chip.platform == "tpu"
        for chips in [main.chips_per_host] if is_whole_hosts else range(1, main.chips_per_host + 1):
            if hosts * chips < main.chips:
                yield place("split", hosts, chips), hosts * chips


def _meshes(workload: Workload, devices: int) -> Iterator[Changes]:
    arch = workload.arch
    for tensor in _divisors(math.gcd(devices, *(attention.kv_heads for attention in arch.attentions))):
        for expert in _divisors(math.gcd(devices // tensor, arch.experts.count if arch.experts else 1)):
            yield {"learner.tensor_parallel": tensor, "learner.expert_parallel": expert}


def _sampler_counts(workload: Workload, hardware: Hardware, devices: int) -> Changes:
    """Returns the numbers of samplers of this size.

    They fill what the learner leaves of a slice. But where they have hosts of their own, or scale by themselves, they
    take as many hosts or GPUs as they do now.
    """
    group, least, most = hardware.sampler_host, workload.cluster.samplers, workload.cluster.max_samplers
    if not group and (most is None or least in ("auto", most)):
        return {"cluster.samplers": "auto", "cluster.max_samplers": None}
    preferred = workload.rollout.preferred_tensor_parallel or hardware.chip.devices
    present: int = unless_auto(workload.rollout.tensor_parallel, preferred)

    def resized(samplers: int) -> int:
        if not group:
            return max(1, samplers * present // devices)
        before, after = (
            max(1, group.chips_per_host // math.ceil(size / hardware.chip.devices)) for size in (present, devices)
        )
        return math.ceil(samplers / before) * after

    return {
        "cluster.samplers": "auto" if least == "auto" else resized(least),
        "cluster.max_samplers": resized(most) if most else None,
    }


def _with_best_sizes(workload: Workload, automatic: Option) -> Option:
    """Returns the layout with the fastest sizes that leave the memory's safety margin, as the automatic ones do."""
    shortest = math.ceil(workload.longest_episode / ROW_STEP) * ROW_STEP
    tokens = [shortest, *(size for size in MICRO_BATCH_TOKENS if size > shortest)]
    episodes = dict.fromkeys((workload.rollout.concurrent_episodes, *CONCURRENT_EPISODES))
    of_sampler = [{"rollout.concurrent_episodes": count} for count in episodes]
    of_learner = [
        {"learner.remat": remat, "learner.micro_batch_tokens": size} for remat in (True, False) for size in tokens
    ]
    best = automatic
    for choices in (of_sampler, of_learner):
        tried = [_try(workload, automatic.plan.hardware, best.changes | sizes) for sizes in choices]
        best, *_ = _by_speed([best, *(option for option in tried if option and _keeps_margin(option, automatic))])
    return best


def _keeps_margin(option: Option, automatic: Option) -> bool:
    """Returns whether no device is fuller than automatic sizing allows, or than it is with the automatic sizes."""
    sizes, capacity = option.plan.sizes, option.plan.hardware.device_bytes
    assert capacity
    for role, used in sizes.memory.items():
        learns = role in ("learner", "both")
        usable = USABLE_FRACTION if sizes.remat or not learns else USABLE_WITHOUT_REMAT
        allowed = usable * capacity
        if not learns or sizes.remat == automatic.plan.sizes.remat:
            allowed = max(allowed, automatic.plan.sizes.memory[role].peak)
        if used.peak > allowed + MARGIN_ROUNDING * capacity:
            return False
    return True


def _simplified(workload: Workload, option: Option, most_seconds: float) -> Option:
    """Drops, one by one, the changes without which the run still fits and a step takes at most this long."""
    changes = {key: value for key, value in option.changes.items() if workload.setting(key) != value}
    simplest = Option(changes, option.plan, option.time)
    for key in changes:
        rest = {other: value for other, value in simplest.changes.items() if other != key}
        simpler = _try(workload, option.plan.hardware, rest)
        if simpler and simpler.step_seconds <= most_seconds and _is_as_safe(simpler, option):
            simplest = simpler
    return simplest


def _is_as_safe(simpler: Option, option: Option) -> bool:
    """Returns whether the simpler option has the same placement, no more chips, and as wide a margin of memory."""
    if simpler.plan.layout.shared != option.plan.layout.shared:
        return False
    if simpler.plan.chips_held > option.plan.chips_held or simpler.time.chips > option.time.chips:
        return False
    return _keeps_margin(simpler, option)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
