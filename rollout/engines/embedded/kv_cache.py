"""The embedded engine's KV caches, and attention to them.

One cache holds prompts, each once for the answers that share it. Another has a slot for each answer. Whatever an
earlier owner left in a row is masked, so no row is ever cleared.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from policy.attention import masked_attention
from policy.base.config import Dtype
from policy.decoder_layer import Attend
from policy.families.architecture import Architecture
from policy.families.kinds import Attention, Mixer
from policy.layer import Heads
from policy.products import einsum
from policy.sharding import sharding

type Buffer = Float[Array, "rows kv_heads length head_size"]
type LayerCache = tuple[Buffer, Buffer]
type Cache = list[LayerCache | None]
"""A layer that has no attention has None."""

# The axes are rows (r), KV heads (k), the query heads of each KV head (g), keys (s) and head size (h).
SCORES = "rkgh,rksh->rkgs"
MIX = "rkgs,rksh->rkgh"


class Places(NamedTuple):
    """Where the keys and values of a tile's answers lie. An idle row points past the ends of the caches."""

    slot: Int[Any, " width"]
    prompt: Int[Any, " width"]
    member: Int[Any, " width"]
    """The answer's number among those that share its prompt."""
    prompt_length: Int[Any, " width"]
    """This leaves out the prompt's last token, which is cached as the first in the answer's slot."""


class Reading(NamedTuple):
    """How a tile gets at its keys and values. By default it gathers all its rows."""

    sharing: tuple[int, int] | None = None
    """The numbers of prompts and of members, for a tile that has every slot in order. Then no key or value is copied.
    The queries are grouped by prompt instead, and each prompt is read once for all its answers."""
    rows_at_once: int | None = None
    """If set, the tile gathers this many rows at a time, and skips the idle rows at its end."""


def cache_sharding(arch: Architecture, mesh: Mesh) -> list[NamedSharding | None]:
    """Returns the sharding of each layer's cache."""
    return [_layer_sharding(kind.mixer, mesh) for kind in arch.kinds]


def empty_cache(arch: Architecture, mesh: Mesh, dtype: Dtype, rows: int, length: int) -> Cache:
    return [_empty_layer_cache(kind.mixer, mesh, dtype, rows, length) for kind in arch.kinds]


def _layer_sharding(mixer: Mixer, mesh: Mesh) -> NamedSharding | None:
    if not isinstance(mixer, Attention):
        return None
    return sharding(mesh, (None, "kv_heads"), (1, mixer.kv_heads))


def _empty_layer_cache(mixer: Mixer, mesh: Mesh, dtype: Dtype, rows: int, length: int) -> LayerCache | None:
    if not isinstance(mixer, Attention):
        return None
    shape, where = (rows, mixer.kv_heads, length, mixer.head_size), _layer_sharding(mixer, mesh)
    return jnp.zeros(shape, dtype, device=where), jnp.zeros(shape, dtype, device=where)


def prefill_attention(positions: Int[Array, "1 tokens"]) -> Attend:
    """Returns attention for a cache of one row.

    It writes each token's key and value at its position, and then attends to all positions up to that one.
    """

    def attend(q: Heads, k: Heads, v: Heads, cache: LayerCache, window: int | None) -> tuple[Heads, LayerCache]:
        keys, values = _write(cache, k, v, jnp.zeros(1, jnp.int32), positions)
        visible = jnp.arange(keys.shape[2]) <= positions[..., None]
        if window:
            visible &= jnp.arange(keys.shape[2]) > positions[..., None] - window
        return masked_attention(q, keys, values, visible, kv_axes="rksh"), (keys, values)

    return attend


def keep(cache: Cache, prefilled: Cache, row: Int[Array, ""], start: Int[Array, ""]) -> Cache:
    """Copies what was prefilled, from position `start` on, into one row of the cache."""

    def fill(buffer: Buffer, one: Buffer) -> Buffer:
        part = jax.lax.dynamic_slice_in_dim(one, start, buffer.shape[2], axis=2)
        return jax.lax.dynamic_update_slice_in_dim(buffer, part, row, axis=0)

    return jax.tree.map(fill, cache, prefilled)


def read_page(size: int, cache: Cache, row: Int[Array, ""], start: Int[Array, ""]) -> Cache:
    """Returns a cache of one row, with `size` positions of this row from `start` on. Any beyond its end are junk."""
    positions = start + jnp.arange(size)
    return jax.tree.map(lambda buffer: jnp.take(buffer[row][None], positions, axis=2, mode="clip"), cache)


def write_page(cache: Cache, page: Cache, start: Int[Array, ""]) -> Cache:
    """Writes a page into a cache of one row, from position `start` on."""

    def write(buffer: Buffer, part: Buffer) -> Buffer:
        return buffer.at[:, :, start + jnp.arange(part.shape[2])].set(part, mode="drop", unique_indices=True)

    return jax.tree.map(write, cache, page)


def decode_attention(places: Places, at: Int[Array, " width"], span: int, reading: Reading) -> Attend:
    """Returns attention for one token of each answer, which is cached at position `at` of the answer's slot.

    It reads only the first `span` tokens of any row.
    """

    def attend(
        q: Heads, k: Heads, v: Heads, cache: tuple[LayerCache, LayerCache], window: int | None
    ) -> tuple[Heads, LayerCache]:
        prompts, answers = cache
        answers = _write(answers, k, v, places.slot, at[:, None])
        caches = (prompts, answers)
        grouped = q.reshape(len(q), k.shape[2], -1, q.shape[-1])
        size = reading.rows_at_once
        if not size:
            return _attend(grouped, places, at, caches, span, reading.sharing, window).reshape(q.shape), answers

        def some_rows(index: jax.Array, out: jax.Array) -> jax.Array:
            cut = partial(jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
            some = _attend(cut(grouped), jax.tree.map(cut, places), cut(at), caches, span, None, window)
            return jax.lax.dynamic_update_slice_in_dim(out, some, index * size, 0)

        busy = (places.slot < len(answers[0])).sum()
        # This divides and rounds up.
        passes = -(-busy // size)
        return jax.lax.fori_loop(0, passes, some_rows, jnp.zeros_like(grouped)).reshape(q.shape), answers

    return attend


def _attend(
    q: Float[Array, "rows kv_heads group head_size"],
    places: Places,
    at: Int[Array, " rows"],
    caches: tuple[LayerCache, LayerCache],
    span: int,
    sharing: tuple[int, int] | None,
    window: int | None,
) -> jax.Array:
    """Attends to each row's prompt and to its answer so far, with one softmax over both."""
    if sharing:
        # For each prompt and member, this holds the answer's row in the tile.
        answer_in = jnp.zeros(sharing, jnp.int32).at[places.prompt, places.member].set(jnp.arange(len(at)), mode="drop")

    def read(cache: LayerCache, rows: jax.Array) -> list[Buffer]:
        return [buffer[:, :, :span] if sharing else buffer.at[rows, :, :span].get(mode="clip") for buffer in cache]

    def product(formula: str, x: jax.Array, buffer: Buffer, of_prompts: bool = False) -> jax.Array:
        if not (sharing and of_prompts):
            return einsum(formula, x, buffer, jnp.float32)
        by_member = jax.vmap(lambda queries: einsum(formula, queries, buffer, jnp.float32), 1, 1)(x[answer_in])
        return by_member.at[places.prompt, places.member].get(mode="clip")

    prompts, answers = caches
    prompt_keys, prompt_values = read(prompts, places.prompt)
    keys, values = read(answers, places.slot)
    split = prompt_keys.shape[2]
    scores = product(SCORES, q, prompt_keys, of_prompts=True), product(SCORES, q, keys)
    visible = jnp.arange(split) < places.prompt_length[:, None], jnp.arange(keys.shape[2]) <= at[:, None]
    if window:
        # This is the first visible position, counted from the start of the answer's slot. It may lie in the prompt.
        first = at[:, None] - window + 1
        in_prompt = jnp.arange(split) - places.prompt_length[:, None]
        visible = visible[0] & (in_prompt >= first), visible[1] & (jnp.arange(keys.shape[2]) >= first)
    masked = jnp.where(jnp.concatenate(visible, -1)[:, None, None], jnp.concatenate(scores, -1), -jnp.inf)
    weights = jax.nn.softmax(masked * q.shape[-1] ** -0.5).astype(values.dtype)
    out = product(MIX, weights[..., :split], prompt_values, of_prompts=True)
    return (out + product(MIX, weights[..., split:], values)).astype(q.dtype)


def _write(cache: LayerCache, k: Heads, v: Heads, rows: Int[Array, " rows"], at: jax.Array) -> LayerCache:
    index = rows[:, None, None], jnp.arange(k.shape[2]), at[..., None]
    keys, values = (
        buffer.at[index].set(new, mode="drop", unique_indices=True) for buffer, new in zip(cache, (k, v), strict=True)
    )
    return keys, values
