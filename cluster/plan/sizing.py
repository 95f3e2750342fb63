"""Chooses the settings that trade memory for speed. Each one that is `auto` gets the largest value that fits.

The sampler chooses first, beside the smallest learner, because small micro-batches cost less speed than decoding few
answers at once. The learner then takes what is left.
"""

import math
from dataclasses import dataclass, replace

from cluster.plan.hardware import Hardware
from cluster.plan.layout import TPU_CLAIMS, Layout
from cluster.plan.memory import (
    BYTES,
    DeviceMemory,
    checkpoint_memory,
    learner_memory,
    model_memory,
    sampler_memory,
    teacher_memory,
)
from cluster.plan.workload import Workload
from learner.setup import CPU_ROW_TOKENS, rows_per_shard
from policy.base.config import Dtype, unless_auto
from policy.families.architecture import Architecture
from rollout.engines.limits import CacheBudget, EngineLimits, KvCache, SamplerShape

USABLE_FRACTION = 0.85
"""The fraction of device memory that automatic sizing may fill. The estimate is not exact, and memory fragments."""
USABLE_WITHOUT_REMAT = 0.75
"""Without remat the margin is wider, because most of the peak is then activations, which are the least exact part."""
USABLE_BY_SAMPLER_ALONE = 0.97
"""On a sampler's own devices the margin is narrow, because nearly all is weights and KV cache, which are exact."""
CPU_MEMORY_PARTS = 3
"""On a CPU the learner counts on a third of the machine's memory. Samplers, Ray and other programs need the rest."""

MOST_EPISODES = 256
"""The most answers that automatic sizing lets a sampler decode at once on an accelerator."""
MOST_EPISODES_ON_CPU = 32
"""The same on a CPU, which decodes only a few answers in one call however many there are."""

MOST_TOKENS = 8192
"""The largest micro-batch that automatic sizing chooses for each FSDP shard, unless prompts are long."""
EFFICIENT_TOKENS = 4096
"""Leaving remat out is worth a smaller micro-batch, but below this size the chips would wait for each other."""
LEAST_MICRO_BATCHES = 4
"""The longest possible update is cut into about this many, so that an update of short answers is not mostly padding."""
ROW_STEP = 128
"""On an accelerator, the smallest micro-batch is the longest episode, rounded up to a multiple of this."""
LONG_PROMPT_TOKENS = 1024
ROW_PER_LONG_PROMPT = 4
"""Each row repeats the prompt. If that is long, a TPU's row aims at this many times its length, or at one group."""

CPU_TOKENS_PER_EXPERT = 128
"""A CPU's micro-batch aims to give each expert this many tokens. With fewer, most time goes on moving weights."""
CPU_GROUP_TOKENS = range(128, 512 + 1)
"""If a whole group's length lies in this range, a CPU's row holds just one group, with no padding and one prompt."""
CPU_ROW_STEP = 8
"""Such a row is rounded up to a multiple of this."""


@dataclass(frozen=True)
class Sizes:
    micro_batch_tokens: int
    remat: bool
    concurrent_episodes: int
    cache: KvCache
    """The KV cache on each of a sampler's devices."""
    memory: dict[str, DeviceMemory]
    """The memory of a device of the `learner` and of a `sampler`, or of `both` if they run on the same devices. A
    `teacher` has an entry too."""
    teacher_tokens: int = 0
    """The number of tokens that each of the teacher's devices takes at once."""

    @property
    def learner_device(self) -> DeviceMemory:
        """The memory of one of the learner's devices, with the sampler if that runs there too."""
        return self.memory["both"] if "both" in self.memory else self.memory["learner"]

    @property
    def vllm_memory_fraction(self) -> float | None:
        """The value of `rollout.vllm_memory_fraction`, or None if the engine has no use for it."""
        return self.cache.memory_fraction


@dataclass(frozen=True)
class _Estimator:
    """Estimates the memory of one workload in one layout, at any sizes that the choices below try."""

    workload: Workload
    hardware: Hardware
    layout: Layout
    engine: EngineLimits
    dtype: Dtype

    @property
    def on_cpu(self) -> bool:
        return self.hardware.chip.platform == "cpu"

    @property
    def learner_devices(self) -> int:
        return self.layout.learner_chips * self.hardware.chip.devices

    @property
    def fsdp_shards(self) -> int:
        return self.learner_devices // self.workload.learner.tensor_parallel

    def learner(self, tokens: int, remat: bool) -> DeviceMemory:
        workload, tensor = self.workload, self.workload.learner.tensor_parallel
        if workload.learner_holds == "model":
            return model_memory(workload.arch, self.dtype, fsdp=self.fsdp_shards, tensor=tensor)
        if workload.learner_holds == "checkpoint":
            return checkpoint_memory(
                workload.arch, self.dtype, fsdp=self.fsdp_shards, tensor=tensor, lora=workload.model.lora
            )
        platform = self.hardware.chip.platform
        return learner_memory(
            workload.arch,
            platform,
            self.dtype,
            fsdp=self.fsdp_shards,
            tensor=tensor,
            # A row always has room for the longest episode.
            tokens=max(tokens, workload.longest_episode),
            remat=remat,
            reference=workload.rl.kl_weight > 0,
            lora=workload.model.lora,
            max_lag=workload.rl.max_lag,
            expert=workload.learner.expert_parallel,
            rows=rows_per_shard(workload.arch, platform, tokens, workload.longest_episode),
        )

    def sampler_shape(self, episodes: int) -> SamplerShape:
        return sampler_shape(self.workload, self.dtype, self.layout.sampler_devices, episodes)

    def sampler(self, episodes: int) -> DeviceMemory:
        return sampler_memory(self.engine, self.sampler_shape(episodes))

    def learner_device(self, tokens: int, remat: bool, sampler: DeviceMemory) -> DeviceMemory:
        """Returns all that one of the learner's devices holds. That includes the sampler if it runs there too."""
        learner = self.learner(tokens, remat)
        return learner.beside(sampler) if self.layout.shared else learner

    def sampler_device(self, sampler: DeviceMemory) -> DeviceMemory:
        """Returns all that one of a sampler's devices holds, beside the smallest learner if that runs there too."""
        if not self.layout.shared:
            return sampler
        settings = self.workload.learner
        tokens = unless_auto(settings.micro_batch_tokens, self.workload.longest_episode)
        return self.learner(tokens, remat=unless_auto(settings.remat, True)).beside(sampler)

    def fits(self, memory: DeviceMemory) -> bool:
        """Returns whether the memory leaves the safety margin free. On a device of unknown size, everything fits."""
        capacity = self.hardware.device_bytes
        return not capacity or memory.peak <= USABLE_FRACTION * capacity


def choose_sizes(workload: Workload, hardware: Hardware, layout: Layout, engine: EngineLimits, dtype: Dtype) -> Sizes:
    estimator = _Estimator(workload, hardware, layout, engine, dtype)
    episodes = _choose_concurrent_episodes(estimator)
    cache = _choose_cache(estimator, episodes)
    sampler = replace(estimator.sampler(episodes), kv_cache=cache.size_bytes)
    if workload.trains:
        remat = _choose_remat(estimator, sampler)
        tokens = _choose_micro_batch_tokens(estimator, remat, sampler)
    else:
        # An evaluation runs no micro-batch, so these values have no effect.
        remat = False
        tokens = workload.longest_episode
    learner = estimator.learner_device(tokens, remat, sampler)
    memory = {"both": learner} if layout.shared else {"learner": learner, "sampler": sampler}
    teacher_tokens = 0
    if layout.teacher:
        teacher_tokens = _choose_teacher_tokens(estimator)
        memory["teacher"] = _teacher_device(workload, hardware, dtype, layout.teacher_chips, teacher_tokens)
    return Sizes(tokens, remat, episodes, cache, memory, teacher_tokens)


def choose_teacher_chips(workload: Workload, hardware: Hardware, dtype: Dtype) -> int:
    """Returns `cluster.teacher_chips` as a number, or 0 if there is no teacher. `auto` is the fewest that hold it."""
    if not workload.teacher:
        return 0
    if workload.cluster.teacher_chips != "auto" or not hardware.device_bytes:
        return unless_auto(workload.cluster.teacher_chips, 1)
    choices = teacher_sizes(hardware)
    for chips in choices:
        memory = _teacher_device(workload, hardware, dtype, chips, workload.longest_episode)
        if memory.peak <= USABLE_FRACTION * hardware.device_bytes:
            return chips
    return choices[-1]


def teacher_sizes(hardware: Hardware) -> list[int]:
    """Returns the numbers of chips that are tried for a teacher, in ascending order."""
    largest_host = max((kind.chips_per_host for kind in (hardware.slice, hardware.sampler_host) if kind), default=1)
    return [chips for chips in TPU_CLAIMS if chips <= largest_host]


def _choose_teacher_tokens(estimator: _Estimator) -> int:
    workload, hardware, chips = estimator.workload, estimator.hardware, estimator.layout.teacher_chips
    assert workload.teacher
    longest = workload.longest_episode
    of_device = workload.episodes * longest // (chips * hardware.chip.devices)
    if estimator.on_cpu:
        group = workload.longest_prompt + workload.rl.group_size * (workload.rollout.max_new_tokens - 1)
        return max(longest, cpu_micro_batch_tokens(workload.teacher, group, longest, of_device))
    least = _round_up(longest, ROW_STEP)
    tokens = max(min(MOST_TOKENS, _power_of_two_above(of_device // LEAST_MICRO_BATCHES)), _sharing_row(estimator))
    while tokens > least and not estimator.fits(_teacher_device(workload, hardware, estimator.dtype, chips, tokens)):
        tokens = tokens // 2 // ROW_STEP * ROW_STEP
    return max(tokens, least)


def _teacher_device(workload: Workload, hardware: Hardware, dtype: Dtype, chips: int, tokens: int) -> DeviceMemory:
    arch, chip = workload.teacher, hardware.chip
    assert arch
    rows = rows_per_shard(arch, chip.platform, tokens, workload.longest_episode)
    return teacher_memory(arch, chip.platform, dtype, devices=chips * chip.devices, tokens=tokens, rows=rows)


def sampler_shape(workload: Workload, dtype: Dtype, devices: int, episodes: int) -> SamplerShape:
    return SamplerShape(
        arch=workload.arch,
        element_bytes=BYTES[dtype],
        devices=devices,
        episodes=episodes,
        group_size=workload.group_size,
        longest_prompt=workload.longest_prompt,
        max_new_tokens=workload.longest_answer,
        has_turns=bool(workload.env and workload.env.has_turns),
    )


def _choose_concurrent_episodes(estimator: _Estimator) -> int:
    workload = estimator.workload
    if workload.rollout.concurrent_episodes != "auto":
        return workload.rollout.concurrent_episodes
    # The step's episodes are not divided by the number of samplers. On a CPU the size of a batch changes the last bits
    # of a logprob, and those must not depend on how many samplers there are.
    episodes = min(workload.episodes, MOST_EPISODES_ON_CPU if estimator.on_cpu else MOST_EPISODES)
    if estimator.engine.caches_every_episode(workload.arch):
        while episodes > 1 and not estimator.fits(estimator.sampler_device(estimator.sampler(episodes))):
            episodes //= 2
    return episodes


def _choose_cache(estimator: _Estimator, episodes: int) -> KvCache:
    """Offers the engine what is free on a sampler's device, and returns the KV cache that it will allocate."""
    capacity = estimator.hardware.device_bytes
    beside_learner = estimator.layout.shared
    usable = USABLE_FRACTION if beside_learner else USABLE_BY_SAMPLER_ALONE
    without_cache = estimator.sampler_device(replace(estimator.sampler(episodes), kv_cache=0))
    free = usable * capacity - without_cache.peak if capacity else math.inf
    budget = CacheBudget(capacity, free, beside_learner)
    return estimator.engine.choose_cache(estimator.sampler_shape(episodes), budget, estimator.workload.rollout)


def _choose_remat(estimator: _Estimator, sampler: DeviceMemory) -> bool:
    """Returns whether to recompute the layers in the backward pass. `auto` does so only if memory demands it."""
    settings, hardware = estimator.workload.learner, estimator.hardware
    if settings.remat != "auto":
        return settings.remat
    _, most = _micro_batch_bounds(estimator)
    tokens = unless_auto(settings.micro_batch_tokens, min(most, EFFICIENT_TOKENS))
    sharing_row = _sharing_row(estimator) if settings.micro_batch_tokens == "auto" else 0
    if sharing_row and not estimator.fits(estimator.learner_device(sharing_row, remat=False, sampler=sampler)):
        # Recomputing the layers costs less than repeating a long prompt in several short rows.
        return True
    # Where the size of the memory is unknown, there is taken to be no room.
    if estimator.on_cpu:
        room = (hardware.host_bytes or 0) / CPU_MEMORY_PARTS / estimator.learner_devices
    else:
        room = USABLE_WITHOUT_REMAT * (hardware.device_bytes or 0)
    return estimator.learner_device(tokens, remat=False, sampler=sampler).peak > room


def _choose_micro_batch_tokens(estimator: _Estimator, remat: bool, sampler: DeviceMemory) -> int:
    settings = estimator.workload.learner
    if settings.micro_batch_tokens != "auto":
        return settings.micro_batch_tokens
    least, tokens = _micro_batch_bounds(estimator)
    while tokens > least and not estimator.fits(estimator.learner_device(tokens, remat, sampler)):
        if _sharing_row(estimator):
            # Half the row might hold the prompt and only one answer, so the room for further answers is halved.
            tokens = least + (tokens - least) // 2 // ROW_STEP * ROW_STEP
        else:
            tokens //= 2
    return max(tokens, least)


def _sharing_row(estimator: _Estimator) -> int:
    """Returns the length of row in which a long prompt costs little beside its answers, or 0 if there is no need."""
    workload = estimator.workload
    if estimator.hardware.chip.platform != "tpu" or workload.longest_prompt <= LONG_PROMPT_TOKENS:
        return 0
    unshared = workload.episodes // workload.rl.mini_batches * workload.longest_episode // estimator.fsdp_shards
    return _round_up(min(ROW_PER_LONG_PROMPT * workload.longest_prompt, workload.longest_group, unshared), ROW_STEP)


def _micro_batch_bounds(estimator: _Estimator) -> tuple[int, int]:
    """Returns the smallest micro-batch that automatic sizing may choose, and the largest that is worth trying."""
    workload = estimator.workload
    longest_update = workload.episodes // workload.rl.mini_batches * workload.longest_episode
    if estimator.on_cpu:
        # An answer's last token is never an input, so it takes no place in the row.
        group = workload.longest_prompt + workload.rl.group_size * (workload.rollout.max_new_tokens - 1)
        most = cpu_micro_batch_tokens(
            workload.arch, group, workload.longest_episode, longest_update // estimator.fsdp_shards
        )
        return (CPU_ROW_TOKENS if workload.arch.experts else most), most
    per_micro_batch = longest_update // (LEAST_MICRO_BATCHES * estimator.fsdp_shards)
    most = max(min(MOST_TOKENS, _power_of_two_above(per_micro_batch)), _sharing_row(estimator))
    return _round_up(workload.longest_episode, ROW_STEP), most


def cpu_micro_batch_tokens(arch: Architecture, longest_group: int, longest_episode: int, longest_update: int) -> int:
    """Returns the micro-batch that is fastest on a CPU. `longest_update` counts one FSDP shard's tokens."""
    if arch.experts:
        row = max(CPU_ROW_TOKENS, longest_episode)
        wanted = min(CPU_TOKENS_PER_EXPERT * arch.experts.count // arch.experts.chosen, longest_update)
        return max(1, wanted // row) * row
    return _round_up(longest_group, CPU_ROW_STEP) if longest_group in CPU_GROUP_TOKENS else CPU_ROW_TOKENS


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step


def _power_of_two_above(number: int) -> int:
    return 1 << number.bit_length()
