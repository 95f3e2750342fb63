"""The embedded engine's programs. One prefills a chunk of a prompt, and one decodes a few tokens for many answers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from policy.base.routing import choice_dtype
from policy.decoder import Decoder
from policy.experts.feed_forward import Routed, unknown_choices
from policy.sharding import constrain
from rollout.engines.embedded.kv_cache import Cache, Places, Reading, decode_attention, prefill_attention
from rollout.engines.embedded.memories import Memories, join_layers, recurrence, split_layers

type Logits = Float[Array, "width vocab"]
type Kept = tuple[Cache, Memories]
"""What a program changes: the keys and values of the attention layers, and the memories of the recurrent ones."""

VOCAB_BLOCK = 256
"""The number of tokens in each block of the vocabulary. See `draw`."""


class Tile(NamedTuple):
    """A batch of answers to decode, with one row for each."""

    places: Places
    token: Int[Any, " width"]
    """The newest token, whose key and value are not in the cache yet."""
    length: Int[Any, " width"]
    """The number of tokens in the answer so far."""
    left: Int[Any, " width"]
    """How many more tokens may be drawn. It is 0 in an idle row."""
    temperature: Float[Any, " width"]
    top_k: Int[Any, " width"]
    top_p: Float[Any, " width"]
    uniforms: Float[Any, "width burst 2"]
    """These are the only source of randomness, so an answer does not depend on its slot or its neighbours."""


class Drawn(NamedTuple):
    tokens: Int[Any, "width burst"]
    logprobs: Float[Any, "width burst"]
    count: Int[Any, " width"]
    """How many of each row's tokens belong to its answer. The rest were drawn after it had ended."""
    routing: Int[Any, "width burst layers chosen"] | None
    """The experts that were used in drawing each token, if they were asked for."""


def prefill(
    decoder: Decoder,
    kept: Kept,
    tokens: Int[Array, " chunk"],
    start: Int[Array, ""],
    count: Int[Array, ""],
    row: Int[Array, ""],
) -> tuple[Kept, Int[Array, "chunk layers chosen"] | None]:
    """Returns the new cache and memories, and the experts of each token if the model has any.

    `count` tokens precede the padding. They go on from this `row` of the memories.
    """
    positions = (start + jnp.arange(len(tokens)))[None]
    is_real = positions < start + count
    attend, recur = prefill_attention(positions), recurrence(decoder.mesh, row[None], is_real)
    _, caches, routed = decoder(tokens[None], positions, attend, join_layers(*kept), is_real=is_real, recur=recur)
    return split_layers(caches), None if routed is None else _choices(decoder, routed)[0]


def decode(
    decoder: Decoder,
    kept: Kept,
    prompts: Cache,
    tile: Tile,
    stop_tokens: tuple[int, ...],
    span: int,
    reading: Reading,
    returns_routing: bool,
) -> tuple[Kept, Drawn]:
    """Draws up to `burst` tokens for each answer, without returning to the host."""
    type Carry = tuple[jax.Array, Kept, jax.Array, Bool[Array, " width"], Drawn]
    width, burst, _ = tile.uniforms.shape
    # A tile that has every slot in order changes their memories where they lie.
    memory_rows = slice(width) if reading.sharing else tile.places.slot

    def one_token(carry: Carry) -> Carry:
        i, (answers, memories), token, live, drawn = carry
        at = tile.length + i
        attend = decode_attention(tile.places, at, span, reading)
        positions = tile.places.prompt_length + at
        is_real = live[:, None]
        recur = recurrence(decoder.mesh, memory_rows, is_real)
        caches = join_layers(zip(prompts, answers, strict=True), memories)
        hidden, caches, routed = decoder(
            token[:, None], positions[:, None], attend, caches, is_real=is_real, recur=recur
        )
        logits = constrain(decoder.logits(hidden)[:, 0], decoder.mesh, None, None)
        token, logprob = draw(logits, tile, tile.uniforms[:, i])
        routing = None if drawn.routing is None else drawn.routing.at[:, i].set(_choices(decoder, routed)[:, 0])
        drawn = Drawn(
            drawn.tokens.at[:, i].set(token), drawn.logprobs.at[:, i].set(logprob), drawn.count + live, routing
        )
        live &= (drawn.count < tile.left) & ~jnp.isin(token, jnp.array(stop_tokens, jnp.int32))
        return i + 1, split_layers(caches), token, live, drawn

    def has_more(carry: Carry) -> jax.Array:
        i, _, _, live, _ = carry
        return (i < burst) & live.any()

    routing = jnp.asarray(unknown_choices(decoder.arch, width, burst)) if returns_routing else None
    nothing = Drawn(
        jnp.zeros((width, burst), jnp.int32), jnp.zeros((width, burst)), jnp.zeros(width, jnp.int32), routing
    )
    start = (jnp.int32(0), kept, tile.token, tile.left > 0, nothing)
    _, kept, _, _, drawn = jax.lax.while_loop(has_more, one_token, start)
    return kept, drawn


def draw(logits: Logits, tile: Tile, uniforms: Float[Array, "width 2"]) -> tuple[jax.Array, jax.Array]:
    """Returns a token for each answer, and its logprob in the distribution that it came from.

    It draws a block of the vocabulary first, and then a token of that block. That avoids a cumulative sum over the
    whole vocabulary.
    """
    greedy = tile.temperature == 0
    rows = jnp.arange(len(logits))
    logits /= jnp.where(greedy, 1, tile.temperature)[:, None]
    filtered = ((tile.top_k > 0) | (tile.top_p < 1)).any()
    logits = jax.lax.cond(filtered, _keep_likeliest, lambda logits, _: logits, logits, tile)
    blocks = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % VOCAB_BLOCK)), constant_values=-jnp.inf)
    blocks = blocks.reshape(len(logits), -1, VOCAB_BLOCK)
    peaks = blocks.max(axis=-1)
    peak = peaks.max(axis=-1, keepdims=True)
    masses = jnp.exp(blocks - peak[..., None]).sum(axis=-1)
    block = jnp.where(greedy, peaks.argmax(axis=-1), _pick(masses, uniforms[:, 0]))
    chosen = blocks[rows, block] - peak
    within = jnp.where(greedy, chosen.argmax(axis=-1), _pick(jnp.exp(chosen), uniforms[:, 1]))
    return block * VOCAB_BLOCK + within, chosen[rows, within] - jnp.log(masses.sum(axis=-1))


def _choices(decoder: Decoder, routed: Routed) -> Int[Array, "rows tokens layers chosen"]:
    """Returns the decoder's choice of experts in the form that episodes have it."""
    assert decoder.arch.experts
    return jnp.moveaxis(routed.chosen, 0, 2).astype(choice_dtype(decoder.arch.experts.count))


def _pick(masses: Float[Array, "width choices"], uniform: Float[Array, " width"]) -> jax.Array:
    """Returns the index of one choice in each row, drawn in proportion to the masses."""
    # A parallel cumulative sum is not quite monotonic, so choices of probability 0 are masked to keep them out.
    cumulative = jnp.where(masses > 0, jnp.cumsum(masses, axis=-1), -1)
    return jnp.argmax(cumulative >= uniform[:, None] * cumulative.max(axis=-1, keepdims=True), axis=-1)


def _keep_likeliest(logits: Logits, tile: Tile) -> Logits:
    """Masks the tokens outside the top k, and then those outside the top p of what is left, as vLLM does."""
    ranked = jnp.sort(logits, axis=-1, descending=True)
    top_k, top_p = tile.top_k[:, None], tile.top_p[:, None]
    kept = (top_k == 0) | (jnp.arange(logits.shape[-1]) < top_k)
    probabilities = jax.nn.softmax(ranked, where=kept)
    kept &= (top_p == 1) | (jnp.cumsum(probabilities, axis=-1) - probabilities < top_p)
    return jnp.where(logits >= ranked.min(axis=-1, keepdims=True, where=kept, initial=jnp.inf), logits, -jnp.inf)
