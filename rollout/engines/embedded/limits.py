"""What the embedded engine can do and how much memory it needs. The planner reads this, so it must not import JAX."""

import math

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.families.kinds import Attention, DeltaNet
from policy.parameters import elements, parameters
from rollout.config import RolloutConfig
from rollout.engines.embedded.tiling import PAGE_SIZE, PAUSED_CACHES, PREFILL_CHUNK, Tiling, choose_tiling
from rollout.engines.limits import CacheBudget, EngineMemory, KvCache, SamplerShape

BYTES_PER_SCORE = 2 * 4
"""Attention holds each score and its softmax, both in float32."""
BYTES_PER_STATE_ELEMENT = 4
"""DeltaNet's state is float32, whatever `model.dtype` is."""


class EmbeddedLimits:
    def caches_every_episode(self, arch: Architecture) -> bool:
        return True

    def check_installed(self) -> None:
        """The engine needs only JAX, which the learner needs too."""

    def check_platform(self, platform: str) -> None:
        """The engine runs wherever JAX does."""

    def check_model(self, arch: Architecture, name: str, devices: int) -> None:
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
        prompts = math.ceil(conversations / shape.group_size)
        answer_pages = conversations * math.ceil(shape.max_new_tokens / page)
        tokens = page * (answer_pages + prompts * math.ceil(shape.longest_prompt / page))
        sequences = conversations + prompts
        if not on_cpu:
            tokens = min(tokens, samplers * PAUSED_CACHES * shape.episodes * shape.max_new_tokens)
            sequences = min(sequences, samplers * PAUSED_CACHES * _tiling(shape).memory_rows)
        return _held_bytes(shape, tokens, sequences)

    def choose_cache(self, shape: SamplerShape, budget: CacheBudget, settings: RolloutConfig) -> KvCache:
        return KvCache(_cache_bytes(shape), shape.episodes)


def _tiling(shape: SamplerShape) -> Tiling:
    """Returns an accelerator's tiling. Its numbers of slots and of prompts are the same on every platform."""
    return choose_tiling(
        False, shape.episodes, shape.group_size, shape.longest_prompt, shape.max_new_tokens, shape.has_turns
    )


def _cache_bytes(shape: SamplerShape) -> int:
    tiling = _tiling(shape)
    prompt_tokens = tiling.prompts * shape.longest_prompt
    answer_tokens = tiling.slots * shape.max_new_tokens
    # The engine has one more row, as long as an episode, in which it prefills.
    return _held_bytes(shape, prompt_tokens + answer_tokens + shape.longest_episode, tiling.memory_rows)


def _held_bytes(shape: SamplerShape, tokens: int, sequences: int) -> int:
    """Returns a device's share of the keys and values of so many tokens, and of the memories of so many sequences."""
    mixers = [kind.mixer for kind in shape.arch.kinds]
    per_token = sum(_key_elements(mixer, shape.devices) for mixer in mixers if isinstance(mixer, Attention))
    per_sequence = sum(_memory_bytes(mixer, shape) for mixer in mixers if isinstance(mixer, DeltaNet))
    # The values are as large as the keys.
    return 2 * tokens * per_token * shape.element_bytes + sequences * per_sequence


def _memory_bytes(deltanet: DeltaNet, shape: SamplerShape) -> int:
    """Returns how many bytes of one sequence's memory in one layer a device holds."""
    recent = math.prod(deltanet.recent_shape) * shape.element_bytes
    state = math.prod(deltanet.state_shape) * BYTES_PER_STATE_ELEMENT
    # What the devices do not divide, every device keeps whole.
    if deltanet.channels % shape.devices == 0:
        recent //= shape.devices
    if deltanet.heads % shape.devices == 0:
        state //= shape.devices
    return recent + state


def _key_elements(attention: Attention, devices: int) -> int:
    """Returns how many elements of one token's key a device holds."""
    # If the devices do not divide the KV heads, every device keeps all of them.
    kv_heads = attention.kv_heads // devices if attention.kv_heads % devices == 0 else attention.kv_heads
    return kv_heads * attention.head_size
