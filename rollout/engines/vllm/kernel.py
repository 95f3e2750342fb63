"""Chooses the length and the block sizes at which tpu-inference's attention kernel is right and fits on this chip.

The kernel copies keys and values into the chip's vector memory (VMEM) in blocks, and computes on each block in tiles.
It derives both sizes from vLLM's `max_model_len`, and does not check that its tile divides its block. Where it does
not, the last tile reads past the block, and attention is wrong with no error. So this module asks tpu-inference which
sizes it would choose, and lengthens `max_model_len` until they divide.

`cache_size.py` tells the planner how long that can become. The process must have called `prepare_for_vllm`.
"""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

from jax.experimental.pallas import tpu as pltpu
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel
from tpu_inference.layers.vllm.backends.flash_attn import PallasAttentionBackend

from policy.base.config import Dtype
from rollout.engines.vllm.cache_size import UNPADDED_HEAD_SIZE, attention_layers, kv_heads_on_device
from rollout.engines.vllm.limits import MOST_BATCHED_TOKENS
from rollout.setup import SamplerSetup

# The engine runs the kernel for requests that decode one token, and for all others as "mixed". It never uses the third
# case, a prefill of fixed size. Each variable holds the four numbers of `Blocks`.
OVERRIDES = {kernel.RpaCase.DECODE: "RPA_V3_DECODE_BLOCK_SIZES", kernel.RpaCase.MIXED: "RPA_V3_MIXED_BLOCK_SIZES"}
VMEM_SHARE = 2 / 3
"""The share of VMEM that the kernel's own estimate may fill.

The estimate leaves out what the compiler spills from registers. For Llama 3.1 8B on one v7x device it is 44 to 58 MiB
at lengths from 1,024 up, and the compiler has been reported to need just over the 64 MiB that there are.
"""


class Blocks(NamedTuple):
    """The kernel's block sizes in tokens, in the order in which it takes them."""

    queries: int
    keys: int
    query_tile: int
    key_tile: int


@dataclass(frozen=True)
class KernelShape:
    """The sizes that decide the kernel's block sizes, for one device."""

    dtype: Dtype
    heads: int
    kv_heads: int
    head_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def page_size(self) -> int:
        """The tokens in a page of the KV cache, as tpu-inference's platform sets it when vLLM starts."""
        config = SimpleNamespace(model_config=self, scheduler_config=self)
        return max(PallasAttentionBackend.get_page_size(config), PallasAttentionBackend.get_min_page_size(config))

    @property
    def pages(self) -> int:
        """The pages that a request of the greatest length fills."""
        return math.ceil(self.max_model_len / self.page_size)

    def default_blocks(self, case: kernel.RpaCase) -> Blocks:
        """Returns the kernel's own choice for a full batch. A smaller batch only has fewer queries in a block."""
        sizes = kernel.get_default_block_sizes(
            self.dtype,
            self.dtype,
            self.heads,
            self.kv_heads,
            self.head_size,
            self.page_size,
            self.max_num_batched_tokens,
            self.max_num_seqs,
            self.pages,
            case=case,
        )
        return Blocks(sizes["bq_sz"], sizes["bkv_sz"], sizes["bq_csz"], sizes["bkv_csz"])

    def tiles_divide_blocks(self) -> bool:
        return all(blocks.keys % blocks.key_tile == 0 for blocks in map(self.default_blocks, OVERRIDES))

    def vmem_bytes(self, blocks: Blocks) -> int:
        group = self.heads // self.kv_heads
        return kernel.get_vmem_estimate_bytes(
            self.kv_heads, group, self.head_size, blocks.queries, blocks.keys, self.dtype, self.dtype
        )


def unrounded_shapes(setup: SamplerSetup, devices: int) -> list[KernelShape]:
    """Returns each shape that the model's attention layers have, with just the length of the longest episode."""
    length = setup.longest_prompt + setup.max_new_tokens
    episodes = setup.concurrent_episodes
    shapes = (
        KernelShape(
            dtype=setup.dtype,
            heads=attention.heads // devices,
            kv_heads=kv_heads_on_device(attention, devices),
            head_size=attention.head_size,
            max_model_len=length,
            max_num_seqs=episodes,
            max_num_batched_tokens=max(episodes, min(MOST_BATCHED_TOKENS, episodes * length)),
        )
        for attention in attention_layers(setup.model.architecture)
    )
    return list(dict.fromkeys(shapes))


def round_lengths(shapes: list[KernelShape]) -> list[KernelShape]:
    """Returns the shapes with one `max_model_len`, at which the kernel is right for all of them."""
    # Whether a length is right does not depend on the heads, but for those that have a kernel without tiles.
    length = max(round_length(shape).max_model_len for shape in shapes)
    return [replace(shape, max_model_len=length) for shape in shapes]


def round_length(shape: KernelShape) -> KernelShape:
    """Returns the shape with the least `max_model_len`, from its own upwards, at which the kernel is right."""
    if not _has_tiles(shape):
        return shape
    while not shape.tiles_divide_blocks():
        # Lengths with the same number of pages have the same blocks, so the next to try is the first with one more.
        shape = replace(shape, max_model_len=shape.pages * shape.page_size + 1)
    return shape


def block_overrides(*shapes: KernelShape) -> dict[str, str]:
    """Returns the environment variables that shrink those of the kernel's blocks that would not fit in VMEM.

    A variable holds for all of the model's layers, so its blocks have to fit with each of their shapes.
    """
    tiled = [shape for shape in shapes if _has_tiles(shape)]
    if not tiled:
        return {}
    room = VMEM_SHARE * pltpu.get_tpu_info().vmem_capacity_bytes

    def vmem_bytes(blocks: Blocks) -> int:
        return max(shape.vmem_bytes(blocks) for shape in tiled)

    overrides = {}
    for case, variable in OVERRIDES.items():
        defaults = {shape: shape.default_blocks(case) for shape in tiled}
        if all(shape.vmem_bytes(blocks) <= room for shape, blocks in defaults.items()):
            continue
        blocks = min(defaults.values(), key=vmem_bytes)
        while vmem_bytes(blocks) > room and (smaller := _smaller_blocks(blocks, tiled[0].page_size)):
            blocks = min(smaller, key=vmem_bytes)
        overrides[variable] = ",".join(map(str, blocks))
    return overrides


def _has_tiles(shape: KernelShape) -> bool:
    """Returns whether the kernel computes in tiles.

    Heads of size 64 have a kernel of their own, which computes on whole blocks. Off a TPU, neither kernel runs.
    """
    return shape.head_size != UNPADDED_HEAD_SIZE and kernel.get_tpu_version() > 0


def _smaller_blocks(blocks: Blocks, page_size: int) -> list[Blocks]:
    """Returns the blocks with half the queries, and those with about half the keys. Their tiles still divide them."""
    smaller = []
    if blocks.queries > 1:
        queries = blocks.queries // 2
        smaller.append(blocks._replace(queries=queries, query_tile=min(blocks.query_tile, queries)))
    if blocks.keys > blocks.key_tile:
        tiles = blocks.keys // blocks.key_tile
        smaller.append(blocks._replace(keys=tiles // 2 * blocks.key_tile))
    elif blocks.keys > page_size:
        keys = blocks.keys // page_size // 2 * page_size
        smaller.append(blocks._replace(keys=keys, key_tile=keys))
    return smaller
