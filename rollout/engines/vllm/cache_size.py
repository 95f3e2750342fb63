"""Computes the size of vLLM's KV cache on one device. The planner reads this, so it imports neither JAX nor vLLM.

The engine itself asks tpu-inference for its lengths and page sizes, in `kernel.py`. The tests compare the figures here
with those answers.
"""

import math
from collections import Counter
from functools import cache, lru_cache

from policy.families.architecture import Architecture
from policy.families.kinds import Attention, DeltaNet
from rollout.engines.limits import SamplerShape

HEAD_SIZE_STEP = 128
"""tpu-inference pads each attention head to a multiple of this size."""
UNPADDED_HEAD_SIZE = 64
"""Heads of this size are not padded, because they have a kernel of their own."""
WORD_BYTES = 4

SMALLEST_PAGE = 16
LARGEST_PAGE = 256
PAGES_PER_REQUEST = 16
LONGEST_WITH_LARGE_PAGES = 8192
PAGE_TABLE_ENTRIES = 128 * 1024
"""The pages that all running requests may have together. tpu-inference makes pages larger to stay within it."""
LENGTH_STEP = 1024
LONGEST_ROUNDED = 4096
"""On every chip, the attention kernel is right at each multiple of `LENGTH_STEP` and at every length above this."""
SIMILAR_COUNTS = 1.5
"""If no kind of layer is this many times as common as another, vLLM makes one group of each kind."""

SMALLEST_BATCH = 8
"""tpu-inference makes room for at least this many running requests."""
STATES_PER_EPISODE = 2
"""The recurrent states that vLLM holds for each running episode, which is the least that it allows.

An episode needs the second only while it passes from one page to the next. Otherwise that one serves the prefix cache.
tpu-inference's default is 8, which would leave little room for keys and values.
"""


def episode_bytes(shape: SamplerShape) -> int:
    """Returns the size of the keys and values of one episode of the greatest length."""
    length = shape.longest_episode
    total = 0
    for attention, layers in _cached_layers(shape.arch).items():
        tokens = length
        if attention.window and not keeps_every_token(shape.arch):
            # vLLM frees a page once all of it has left the window.
            tokens = min(length, attention.window + 2 * _page_size(length, shape.episodes))
        total += layers * tokens * _token_bytes(attention, shape)
    return total


def state_bytes(shape: SamplerShape) -> int:
    """Returns the size of DeltaNet's states, which vLLM sets aside for all the episodes that it may run at once."""
    # As with its pages, vLLM keeps one more empty.
    return (STATES_PER_EPISODE * max(shape.episodes, SMALLEST_BATCH) + 1) * one_state_bytes(shape)


@lru_cache(maxsize=1024)
def one_state_bytes(shape: SamplerShape) -> int:
    """Returns the size of one episode's DeltaNet states, in all layers."""
    whole = sum(
        math.prod(deltanet.recent_shape) * shape.element_bytes + math.prod(deltanet.state_shape) * WORD_BYTES
        for deltanet in recurrent_layers(shape.arch)
    )
    return whole // shape.devices


def least_bytes(shape: SamplerShape) -> int:
    """Returns a size of KV cache with which vLLM starts on every chip."""
    tokens = least_cached_tokens(shape.longest_episode, shape.episodes)
    page = _page_size(shape.longest_episode, shape.episodes)
    layers = _cached_layers(shape.arch)
    if any(attention.window for attention in layers):
        # A window need not begin where a page does.
        tokens += page
    # vLLM's check counts an episode's recurrent states as pages, although tpu-inference holds them apart.
    recurrent_groups = math.ceil(len(recurrent_layers(shape.arch)) / sum(layers.values()))
    tokens += recurrent_groups * STATES_PER_EPISODE * page
    token_bytes = sum(count * _token_bytes(attention, shape) for attention, count in layers.items())
    return tokens * token_bytes + state_bytes(shape)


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


@cache
def attention_layers(arch: Architecture) -> tuple[Attention, ...]:
    return tuple(kind.mixer for kind in arch.kinds if isinstance(kind.mixer, Attention))


@cache
def recurrent_layers(arch: Architecture) -> tuple[DeltaNet, ...]:
    return tuple(kind.mixer for kind in arch.kinds if isinstance(kind.mixer, DeltaNet))


@cache
def keeps_every_token(arch: Architecture) -> bool:
    """Returns whether the layers with a window keep the keys and values of the tokens before it too, as Gemma 4's do.

    tpu-inference frees those only if all layers' pages have one shape, and no layer reads another's.
    """
    layers = attention_layers(arch)
    shapes = {(attention.kv_heads, attention.head_size) for attention in layers}
    return len(shapes) > 1 or any(attention.kv_sharing for attention in layers)


def kv_heads_on_device(attention: Attention, devices: int) -> int:
    """With more devices than KV heads, tpu-inference repeats the heads until each device has one."""
    return max(1, attention.kv_heads // devices)


def padded_head_size(head_size: int) -> int:
    if head_size == UNPADDED_HEAD_SIZE:
        return head_size
    return math.ceil(head_size / HEAD_SIZE_STEP) * HEAD_SIZE_STEP


@cache
def _cached_layers(arch: Architecture) -> dict[Attention, int]:
    """Returns the number of layers of each kind for which an episode takes pages."""
    counts = Counter(attention for attention in attention_layers(arch) if attention.kv_sharing != "borrows")
    if keeps_every_token(arch):
        return counts
    # vLLM puts the layers in groups of one kind and one size, and fills up a kind's last group.
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < SIMILAR_COUNTS * fewest else fewest
    return {attention: math.ceil(count / group) * group for attention, count in counts.items()}


def _token_bytes(attention: Attention, shape: SamplerShape) -> int:
    heads = kv_heads_on_device(attention, shape.devices)
    if attention.head_size == UNPADDED_HEAD_SIZE:
        # The cache for heads of this size fills whole 32-bit words, and in bfloat16 a word packs two heads.
        heads_per_word = WORD_BYTES // shape.element_bytes
        heads = math.ceil(heads / heads_per_word) * heads_per_word
    keys = heads * padded_head_size(attention.head_size) * shape.element_bytes
    # The values are as large as the keys.
    return 2 * keys


def _page_size(length: int, episodes: int) -> int:
    """Returns the number of tokens in a page of the KV cache, as tpu-inference chooses it."""
    page = SMALLEST_PAGE
    if length <= LONGEST_WITH_LARGE_PAGES:
        page = min(max(_next_power_of_two(length) // PAGES_PER_REQUEST, SMALLEST_PAGE), LARGEST_PAGE)
    pages_for_each = max(1, PAGE_TABLE_ENTRIES // episodes)
    return max(page, _next_power_of_two(math.ceil(length / pages_for_each)))


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
