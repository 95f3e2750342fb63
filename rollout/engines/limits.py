"""What the planner asks an engine: where it runs, which models it loads, and how much memory and work it needs.

Each engine answers in the `limits.py` of its own folder. The planner runs on machines that have no accelerator, so
those modules import neither JAX nor the engine's own packages.
"""

from dataclasses import dataclass
from typing import Protocol

from policy.families.architecture import Architecture
from rollout.config import RolloutConfig


@dataclass(frozen=True)
class SamplerShape:
    """The sizes that decide how much memory one sampler needs."""

    arch: Architecture
    element_bytes: int
    """The size of one number in `model.dtype`."""
    devices: int
    episodes: int
    """The number of answers that the sampler decodes at once."""
    group_size: int
    longest_prompt: int
    max_new_tokens: int
    has_turns: bool = False

    @property
    def longest_episode(self) -> int:
        return self.longest_prompt + self.max_new_tokens


@dataclass(frozen=True)
class EngineMemory:
    """What an engine needs on each of its devices. Sizes are in bytes."""

    weights: int
    kv_cache: int
    """The size of a cache that holds all the shape's episodes at their greatest length."""
    attention_scores: int
    """The buffers for attention's scores. A fused attention kernel needs none."""
    sync: int
    """What the engine needs beside its weights while new ones arrive."""
    prefill_tokens: int
    """The most tokens that one prefill passes through the model. The planner derives the activations from it."""


@dataclass(frozen=True)
class CacheBudget:
    """The memory that the planner can offer for an engine's KV cache."""

    device_bytes: int | None
    """The memory of one device, or None if that is unknown, as it is on a CPU."""
    free_bytes: float
    """What is left of it for the cache, after everything else on the device and a safety margin."""
    beside_learner: bool
    """Whether the learner runs on the same devices."""


@dataclass(frozen=True)
class KvCache:
    """The KV cache that an engine will allocate on each of its devices."""

    size_bytes: int
    episodes: int
    """The number of episodes of the greatest length that the cache holds."""
    memory_fraction: float | None = None
    """The fraction of the device for weights and cache together, if the engine is configured that way."""
    problem: str | None = None
    """If the engine would not start with this cache, this is the error message that says why."""


@dataclass(frozen=True)
class Passes:
    """A number of passes through the model, described by the mean one. Bytes are those that each device moves."""

    count: float
    tokens: int
    """The tokens in one pass, with its padding."""
    mixing_flops: float
    """The FLOPs of attention and recurrence in one pass, on all devices together."""
    weight_bytes: int
    """The weights that a pass reads if it uses every expert."""
    cache_bytes: float
    """The keys, values, scores and recurrent states that a pass reads and writes."""
    host_s: float
    """The time for which the devices wait for the engine's Python code, for each pass."""


class EngineLimits(Protocol):
    """The `check_` methods raise a `PacelineError` that names the way out."""

    def caches_every_episode(self, arch: Architecture) -> bool:
        """Returns whether the KV cache must hold all `rollout.concurrent_episodes` at their greatest length.

        If so, the planner lowers that number until the cache fits. If not, episodes wait while the cache is full.
        """

    def check_installed(self) -> None:
        """Raises if this machine lacks a package that the engine needs."""

    def check_platform(self, platform: str) -> None:
        """Raises if the engine does not run on this platform, which is `cpu`, `gpu` or `tpu`."""

    def check_model(self, arch: Architecture, name: str, devices: int) -> None:
        """Raises if the engine cannot load the model on this many devices."""

    def check_settings(self, settings: RolloutConfig) -> None:
        """Raises if a setting is given that would do nothing on this engine."""

    def can_repeat_kv_heads(self, arch: Architecture) -> bool:
        """Returns whether a sampler may have more devices than the model has KV heads."""

    def memory(self, shape: SamplerShape) -> EngineMemory:
        """Estimates what the engine needs on each device."""

    def paused_bytes(self, shape: SamplerShape, samplers: int, conversations: int, on_cpu: bool) -> int:
        """Returns the most host memory that so many samplers take together, for conversations between two turns."""

    def choose_cache(self, shape: SamplerShape, budget: CacheBudget, settings: RolloutConfig) -> KvCache:
        """Returns the cache that the engine will allocate. It may exceed the budget, and then the plan does not fit."""

    def answers_at_once(self, shape: SamplerShape, cache: KvCache, on_cpu: bool) -> int:
        """Returns how many answers of the greatest length one pass decodes, with this cache."""

    def decoding(self, shape: SamplerShape, answers: int, on_cpu: bool) -> Passes:
        """Returns the passes that take this many answers, side by side, from their prompts to the greatest length."""

    def prefilling(self, shape: SamplerShape, sequences: int, length: int) -> Passes:
        """Returns the passes that compute the keys and values of this many sequences."""
