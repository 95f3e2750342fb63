"""What the embedded engine can do and how much memory it needs. The planner reads this, so it must not import JAX."""

import math
from functools import lru_cache

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.families.kinds import Attention, DeltaNet
from policy.flops import next_token_mixing_flops
from policy.parameters import elements, largest_tensor, looked_up_elements
from rollout.config import RolloutConfig
from rollout.engines.embedded.tiling import PAGE_SIZE, PAUSED_CACHES, PREFILL_CHUNK, Tiling, choose_tiling
from rollout.engines.limits import CacheBudget, EngineMemory, KvCache, Passes, SamplerShape

BYTES_PER_SCORE = 2 * 4
"""Attention holds each score and its softmax, both in float32."""
BYTES_PER_STATE_ELEMENT = 4
"""DeltaNet's state is float32, whatever `model.dtype` is."""
GATHERED_MOVES = 3
"""A tile that gathers its rows of the cache reads them, writes a copy, and reads that."""
ROUND_TRIP_S = 1e-3
"""The time that is assumed for one call of a program, with the bookkeeping around it."""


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
        return EngineMemory(
            weights=shape.element_bytes * elements(arch, tensor=shape.devices),
            kv_cache=_cache_bytes(shape),
            attention_scores=BYTES_PER_SCORE * queries * shape.longest_episode * arch.heads // shape.devices,
            # New tensors replace the old ones one by one.
            sync=shape.element_bytes * largest_tensor(arch, shape.devices),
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

    def answers_at_once(self, shape: SamplerShape, cache: KvCache, on_cpu: bool) -> int:
        return _tiling(shape, on_cpu).widths[-1]

    def decoding(self, shape: SamplerShape, answers: int, on_cpu: bool) -> Passes:
        tiling = _tiling(shape, on_cpu)
        width = next(width for width in tiling.widths if width >= answers)
        of_prompt, of_answer = shape.longest_prompt, _mean_span(tiling, shape)
        if tiling.in_place(width):
            read = tiling.prompts * of_prompt + width * of_answer
        else:
            read = GATHERED_MOVES * width * (of_prompt + of_answer)
        # A recurrent state is read and written.
        cache_bytes = _held_bytes(shape, read, sequences=2 * width)
        passes = shape.max_new_tokens
        return _passes(shape, passes, width, of_prompt + of_answer, cache_bytes, ROUND_TRIP_S / tiling.burst)

    def prefilling(self, shape: SamplerShape, sequences: int, length: int) -> Passes:
        chunk = min(PREFILL_CHUNK, shape.longest_prompt)
        # Every chunk attends to the whole row in which the engine prefills.
        row = shape.longest_episode
        passes = sequences * math.ceil(length / chunk)
        return _passes(shape, passes, chunk, row, _held_bytes(shape, row, sequences=2), ROUND_TRIP_S)


def _passes(shape: SamplerShape, count: int, tokens: int, context: int, cache_bytes: int, host_s: float) -> Passes:
    """Returns passes in which each token has scores for `context` tokens."""
    arch, devices = shape.arch, shape.devices
    heads = sum(kind.mixer.heads for kind in arch.kinds if isinstance(kind.mixer, Attention))
    # Scores are written, and then read.
    score_bytes = 2 * BYTES_PER_SCORE * tokens * context * heads // devices
    weights = elements(arch, tensor=devices) - looked_up_elements(arch, devices)
    mixing = tokens * next_token_mixing_flops(arch, context, has_windows=False)
    return Passes(count, tokens, mixing, weights * shape.element_bytes, cache_bytes + score_bytes, host_s)


def _mean_span(tiling: Tiling, shape: SamplerShape) -> int:
    """Returns how many tokens of its slot a tile reads, on average, while an answer grows to the greatest length."""
    longest = shape.max_new_tokens
    total = decoded = 0
    for span in tiling.spans:
        # A span must also cover the prompt.
        if span >= shape.longest_prompt:
            read = min(span, longest)
            total += (read - decoded) * read
            decoded = read
    return total // longest


def _tiling(shape: SamplerShape, on_cpu: bool = False) -> Tiling:
    """The numbers of slots and of prompts are the same on every platform."""
    return choose_tiling(
        on_cpu, shape.episodes, shape.group_size, shape.longest_prompt, shape.max_new_tokens, shape.has_turns
    )


def _cache_bytes(shape: SamplerShape) -> int:
    tiling = _tiling(shape)
    prompt_tokens = tiling.prompts * shape.longest_prompt
    answer_tokens = tiling.slots * shape.max_new_tokens
    # The engine has one more row, as long as an episode, in which it prefills.
    return _held_bytes(shape, prompt_tokens + answer_tokens + shape.longest_episode, tiling.memory_rows)


def _held_bytes(shape: SamplerShape, tokens: int, sequences: int) -> int:
    """Returns a device's share of the keys and values of so many tokens, and of the memories of so many sequences."""
    per_token, per_sequence = _unit_bytes(shape)
    return tokens * per_token + sequences * per_sequence


@lru_cache(maxsize=1024)
def _unit_bytes(shape: SamplerShape) -> tuple[int, int]:
    """Returns a device's share of one token's keys and values, and of one sequence's memories."""
    mixers = [kind.mixer for kind in shape.arch.kinds]
    keys = sum(_key_elements(mixer, shape.devices) for mixer in mixers if isinstance(mixer, Attention))
    memories = sum(_memory_bytes(mixer, shape) for mixer in mixers if isinstance(mixer, DeltaNet))
    # The values are as large as the keys.
    return 2 * keys * shape.element_bytes, memories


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
