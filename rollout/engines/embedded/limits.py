"""What the embedded engine can do and how much memory it needs. The planner reads this, so it must not import JAX."""

import math

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.parameters import elements, parameters
from rollout.config import RolloutConfig
from rollout.engines.embedded.tiling import PAGE_SIZE, PAUSED_CACHES, PREFILL_CHUNK, choose_tiling
from rollout.engines.limits import CacheBudget, EngineMemory, KvCache, SamplerShape

BYTES_PER_SCORE = 2 * 4
"""Attention holds each score and its softmax, both in float32."""


class EmbeddedLimits:
    caches_every_episode = True

    def check_installed(self) -> None:
        """The engine needs only JAX, which the learner needs too."""

    def check_platform(self, platform: str) -> None:
        """The engine runs wherever JAX does."""

    def check_model(self, arch: Architecture, name: str) -> None:
        """The engine runs the learner's own decoder, so it loads every model that can be trained."""

    def check_settings(self, settings: RolloutConfig) -> None:
        if settings.vllm_memory_fraction:
            raise PacelineError("rollout.vllm_memory_fraction is set, but the engine is jax. Unset it.")

    def can_repeat_kv_heads(self, arch: Architecture) -> bool:
        return True

    def memory(self, shape: SamplerShape) -> EngineMemory:
        arch = shape.arch
        prefill_tokens = min(PREFILL_CHUNK, shape.longest_episode)
        queries = max(shape.episodes, prefill_tokens)
        largest_tensor = max(parameter.elements(tensor=shape.devices) for parameter in parameters(arch))
        return EngineMemory(
            weights=shape.element_bytes * elements(arch, tensor=shape.devices),
            kv_cache=_cache_bytes(shape),
            attention_scores=BYTES_PER_SCORE * queries * shape.longest_episode * arch.heads // shape.devices,
            # New tensors replace the old ones one by one.
            sync=shape.element_bytes * largest_tensor,
            prefill_tokens=prefill_tokens,
        )

    def paused_bytes(self, shape: SamplerShape, samplers: int, conversations: int, on_cpu: bool) -> int:
        page = min(PAGE_SIZE, shape.max_new_tokens)
        answer_pages = conversations * math.ceil(shape.max_new_tokens / page)
        prompt_pages = math.ceil(conversations / shape.group_size) * math.ceil(shape.longest_prompt / page)
        tokens = page * (answer_pages + prompt_pages)
        if not on_cpu:
            tokens = min(tokens, samplers * PAUSED_CACHES * shape.episodes * shape.max_new_tokens)
        arch = shape.arch
        # The values are as large as the keys.
        return 2 * tokens * arch.layers * arch.kv_heads * arch.head_size * shape.element_bytes

    def choose_cache(self, shape: SamplerShape, budget: CacheBudget, settings: RolloutConfig) -> KvCache:
        return KvCache(_cache_bytes(shape), shape.episodes)


def _cache_bytes(shape: SamplerShape) -> int:
    arch = shape.arch
    # The number of prompts in the cache is the same on every platform.
    tiling = choose_tiling(False, shape.episodes, shape.group_size, shape.longest_prompt, shape.max_new_tokens)
    prompt_tokens = tiling.prompts * shape.longest_prompt
    answer_tokens = tiling.slots * shape.max_new_tokens
    # The engine has one more row, as long as an episode, in which it prefills.
    tokens = prompt_tokens + answer_tokens + shape.longest_episode
    # If the devices do not divide the KV heads, every device keeps all of them.
    kv_heads = arch.kv_heads // shape.devices if arch.kv_heads % shape.devices == 0 else arch.kv_heads
    keys = tokens * arch.layers * kv_heads * arch.head_size * shape.element_bytes
    # The values are as large as the keys.
    return 2 * keys
