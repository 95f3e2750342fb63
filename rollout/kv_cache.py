"""The embedded engine's KV cache: a fixed number of slots, each as long as the longest episode."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from policy.architecture import Architecture
from policy.attention import masked_attention
from policy.config import Dtype
from policy.decoder import Attend, Heads
from policy.sharding import sharding

type Buffer = Float[Array, "slots kv_heads length head_size"]
type LayerCache = tuple[Buffer, Buffer]
type Cache = list[LayerCache]


def cache_sharding(arch: Architecture, mesh: Mesh) -> NamedSharding:
    return sharding(mesh, (None, "kv_heads"), (1, arch.kv_heads))


def empty_cache(arch: Architecture, mesh: Mesh, dtype: Dtype, slots: int, length: int) -> Cache:
    shape, where = (slots, arch.kv_heads, length, arch.head_size), cache_sharding(arch, mesh)
    return [(jnp.zeros(shape, dtype, device=where), jnp.zeros(shape, dtype, device=where)) for _ in range(arch.layers)]


def cached_attention(positions: Int[Array, "slots tokens"]) -> Attend:
    """Writes each token's k and v at its position, then attends to all up to there.

    Whatever an earlier answer left beyond that position is masked, so a slot is never cleared.
    """

    def write(buffer: Buffer, new: Heads) -> Buffer:
        slots = jnp.arange(len(buffer))[:, None, None]
        heads = jnp.arange(buffer.shape[1])
        return buffer.at[slots, heads, positions[..., None]].set(new, mode="drop", unique_indices=True)

    def attend(q: Heads, k: Heads, v: Heads, cache: LayerCache) -> tuple[Heads, LayerCache]:
        keys, values = write(cache[0], k), write(cache[1], v)
        visible = jnp.arange(keys.shape[2]) <= positions[..., None]
        return masked_attention(q, keys, values, visible, kv_axes="rksh"), (keys, values)

    return attend


def copy_to_slot(cache: Cache, prefilled: Cache, slot: Int[Array, ""]) -> Cache:
    return jax.tree.map(
        lambda buffer, one: jax.lax.dynamic_update_slice(buffer, one, (slot, 0, 0, 0)), cache, prefilled
    )
