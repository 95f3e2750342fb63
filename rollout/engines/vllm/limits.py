"""What vLLM can do and how much memory it needs. The planner reads this, so it must import neither JAX nor vLLM.

The engine itself asks tpu-inference for its lengths and page sizes, in `kernel.py`. The tests compare the figures here
with those answers.
"""

import importlib.util
import math

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.parameters import Parameter, parameters
from rollout.config import RolloutConfig
from rollout.engines.limits import CacheBudget, EngineMemory, KvCache, SamplerShape

MOST_BATCHED_TOKENS = 2048
"""The most tokens that vLLM prefills in one step."""

HEAD_SIZE_STEP = 128
"""tpu-inference pads each attention head to a multiple of this size."""
UNPADDED_HEAD_SIZE = 64
"""Heads of this size are not padded, because they have a kernel of their own."""
WORD_BYTES = 4

FRACTION_ALONE = 0.9
"""The fraction of a device that vLLM's weights and KV cache fill by default. The rest is for its activations."""
FRACTION_BESIDE_LEARNER = 0.3
"""The default on devices whose size is unknown, if the learner runs on them too."""
FRACTION_STEPS = 1000
"""A fraction that the planner chooses is rounded up to thousandths, so that a user can read it and type it."""
ROUNDING_SLACK = 1e-6
"""This keeps a floating-point error from rounding 0.9 up to 0.901."""

SMALLEST_PAGE = 16
LARGEST_PAGE = 256
PAGES_PER_REQUEST = 16
LONGEST_WITH_LARGE_PAGES = 8192
PAGE_TABLE_ENTRIES = 128 * 1024
"""The pages that all running requests may have together. tpu-inference makes pages larger to stay within it."""
LENGTH_STEP = 1024
LONGEST_ROUNDED = 4096
"""On every chip, the attention kernel is right at each multiple of `LENGTH_STEP` and at every length above this."""


class VllmLimits:
    caches_every_episode = False

    def check_installed(self) -> None:
        if not importlib.util.find_spec("tpu_inference"):
            raise PacelineError(
                "The vllm engine is not installed. Install the tpu extra (pip install '.[tpu]'), or use "
                "rollout.engine=jax."
            )

    def check_platform(self, platform: str) -> None:
        # A CPU is allowed, because the tests run tpu-inference there.
        if platform == "gpu":
            raise PacelineError(
                "rollout.engine=vllm is vLLM for TPUs, and the accelerator is a GPU. Use rollout.engine=jax."
            )

    def check_model(self, arch: Architecture, name: str) -> None:
        if arch.family == "qwen2" and not arch.tied:
            raise PacelineError(
                f"tpu-inference cannot load {name}, a Qwen2 with an untied head. Use rollout.engine=jax."
            )
        if arch.family != "llama" and _padded_head_size(arch) != arch.head_size:
            raise PacelineError(
                f"tpu-inference cannot load {name}, a Qwen with heads of size {arch.head_size}. Use rollout.engine=jax."
            )

    def check_settings(self, settings: RolloutConfig) -> None:
        """Every `rollout` setting applies to vLLM."""

    def can_repeat_kv_heads(self, arch: Architecture) -> bool:
        """tpu-inference repeats KV heads across devices for Llama only."""
        return arch.family == "llama"

    def memory(self, shape: SamplerShape) -> EngineMemory:
        weights = largest_tensor = 0
        for parameter in parameters(shape.arch):
            tensor = shape.element_bytes * _elements_on_device(parameter, shape)
            weights += tensor * (parameter.layers or 1)
            largest_tensor = max(largest_tensor, tensor)
        return EngineMemory(
            weights=weights,
            kv_cache=shape.episodes * shape.longest_episode * _bytes_per_cached_token(shape),
            attention_scores=0,
            # New tensors replace the old ones one by one. Each arrives, and is then copied into vLLM's layout.
            sync=2 * largest_tensor,
            prefill_tokens=MOST_BATCHED_TOKENS,
        )

    def paused_bytes(self, shape: SamplerShape, samplers: int, conversations: int, on_cpu: bool) -> int:
        """vLLM keeps a conversation's history in the KV cache on its devices."""
        return 0

    def choose_cache(self, shape: SamplerShape, budget: CacheBudget, settings: RolloutConfig) -> KvCache:
        """vLLM is given a fraction of the device, and fills all that its weights leave of that with KV cache."""
        needs = self.memory(shape)
        if not budget.device_bytes:
            default = FRACTION_BESIDE_LEARNER if budget.beside_learner else FRACTION_ALONE
            return KvCache(needs.kv_cache, shape.episodes, settings.vllm_memory_fraction or default)

        token_bytes = _bytes_per_cached_token(shape)
        least_tokens = least_cached_tokens(shape.longest_episode, shape.episodes)
        least_bytes = least_tokens * token_bytes
        fraction = settings.vllm_memory_fraction
        if not fraction:
            # Beside a learner, vLLM takes only what its episodes can fill, and leaves the rest for micro-batches.
            wanted = needs.kv_cache if budget.beside_learner else FRACTION_ALONE * budget.device_bytes - needs.weights
            chosen = max(least_bytes, min(budget.free_bytes, wanted))
            steps = math.ceil(FRACTION_STEPS * (needs.weights + chosen) / budget.device_bytes - ROUNDING_SLACK)
            fraction = steps / FRACTION_STEPS

        size = max(0, int(fraction * budget.device_bytes) - needs.weights)
        if size < least_bytes:
            problem = (
                f"With rollout.vllm_memory_fraction={fraction}, the weights leave vLLM no KV cache that it can start "
                f"with. For episodes of {shape.longest_episode} tokens, it may need room for {least_tokens} tokens."
            )
            return KvCache(size, episodes=0, memory_fraction=fraction, problem=problem)
        return KvCache(size, episodes=size // (shape.longest_episode * token_bytes), memory_fraction=fraction)


def least_cached_tokens(longest_episode: int, episodes: int) -> int:
    """Returns a size of KV cache with which vLLM starts on every chip, when it runs `episodes` at once.

    vLLM refuses to start unless whole pages hold one request of `max_model_len`, beside one page that it keeps empty.
    The engine may set `max_model_len` above the longest episode, to a length at which the attention kernel is right.
    """
    page = _page_size(longest_episode, episodes)
    length = longest_episode
    if length <= LONGEST_ROUNDED:
        length = min(_next_power_of_two(length), math.ceil(length / LENGTH_STEP) * LENGTH_STEP)
    return (math.ceil(length / page) + 1) * page


def _page_size(length: int, episodes: int) -> int:
    """Returns the number of tokens in a page of the KV cache, as tpu-inference chooses it."""
    page = SMALLEST_PAGE
    if length <= LONGEST_WITH_LARGE_PAGES:
        page = min(max(_next_power_of_two(length) // PAGES_PER_REQUEST, SMALLEST_PAGE), LARGEST_PAGE)
    pages_for_each = max(1, PAGE_TABLE_ENTRIES // episodes)
    return max(page, _next_power_of_two(math.ceil(length / pages_for_each)))


def _elements_on_device(parameter: Parameter, shape: SamplerShape) -> int:
    """Returns how many numbers of one tensor each device holds, with tpu-inference's padding and repeated heads."""
    arch = shape.arch
    if parameter.key == "head" and arch.family != "llama":
        # tpu-inference does not shard a Qwen's output head.
        return parameter.elements()
    if "kv_heads" in parameter.axes:
        held = parameter.elements() * _kv_heads_on_device(shape) // arch.kv_heads
    else:
        held = parameter.elements(tensor=shape.devices)
    if "heads" in parameter.axes or "kv_heads" in parameter.axes:
        return held * _padded_head_size(arch) // arch.head_size
    return held


def _bytes_per_cached_token(shape: SamplerShape) -> int:
    arch = shape.arch
    heads = _kv_heads_on_device(shape)
    if arch.head_size == UNPADDED_HEAD_SIZE:
        # The cache for heads of this size fills whole 32-bit words, and in bfloat16 a word packs two heads.
        heads_per_word = WORD_BYTES // shape.element_bytes
        heads = math.ceil(heads / heads_per_word) * heads_per_word
    keys = arch.layers * heads * _padded_head_size(arch) * shape.element_bytes
    # The values are as large as the keys.
    return 2 * keys


def _kv_heads_on_device(shape: SamplerShape) -> int:
    """With more devices than KV heads, tpu-inference repeats the heads until each device has one."""
    return max(1, shape.arch.kv_heads // shape.devices)


def _padded_head_size(arch: Architecture) -> int:
    if arch.head_size == UNPADDED_HEAD_SIZE:
        return arch.head_size
    return math.ceil(arch.head_size / HEAD_SIZE_STEP) * HEAD_SIZE_STEP


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
