"""The embedded engine's two programs: prefill a chunk of a prompt, and decode a few tokens in every slot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from policy.decoder import Decoder, einsum
from policy.sharding import constrain
from rollout.kv_cache import Cache, cached_attention

type Logits = Float[Array, "slots vocab"]


class Slots(NamedTuple):
    token: Int[Any, " slots"]
    """The newest token, whose k and v are not in the cache yet."""
    position: Int[Any, " slots"]
    left: Int[Any, " slots"]
    """How many more tokens may be drawn; 0 in an idle slot."""
    temperature: Float[Any, " slots"]
    top_k: Int[Any, " slots"]
    top_p: Float[Any, " slots"]
    uniforms: Float[Any, "slots burst"]
    """The only randomness, one number for each token. So an answer does not depend on its slot or neighbours."""


class Drawn(NamedTuple):
    tokens: Int[Any, "slots burst"]
    logprobs: Float[Any, "slots burst"]
    count: Int[Any, " slots"]


def prefill(decoder: Decoder, cache: Cache, tokens: Int[Array, " chunk"], start: Int[Array, ""]) -> Cache:
    positions = (start + jnp.arange(len(tokens)))[None]
    return decoder(tokens[None], positions, cached_attention(positions), cache)[1]


def decode(decoder: Decoder, cache: Cache, slots: Slots, stop_tokens: tuple[int, ...]) -> tuple[Cache, Drawn]:
    """Up to `burst` tokens in each slot, without returning to the host."""
    type Carry = tuple[jax.Array, Cache, jax.Array, Bool[Array, " slots"], Drawn]
    size, burst = slots.uniforms.shape

    def one_token(carry: Carry) -> Carry:
        i, cache, token, live, drawn = carry
        positions = (slots.position + i)[:, None]
        hidden, cache = decoder(token[:, None], positions, cached_attention(positions), cache)
        logits = constrain(einsum("sd,vd->sv", hidden[:, 0], decoder.head, jnp.float32), decoder.mesh, None, None)
        token, logprob = draw(logits, slots, slots.uniforms[:, i])
        drawn = Drawn(drawn.tokens.at[:, i].set(token), drawn.logprobs.at[:, i].set(logprob), drawn.count + live)
        live &= (drawn.count < slots.left) & ~jnp.isin(token, jnp.array(stop_tokens, jnp.int32))
        return i + 1, cache, token, live, drawn

    nothing = Drawn(jnp.zeros((size, burst), jnp.int32), jnp.zeros((size, burst)), jnp.zeros(size, jnp.int32))
    start = (jnp.int32(0), cache, slots.token, slots.left > 0, nothing)
    _, cache, _, _, drawn = jax.lax.while_loop(lambda carry: (carry[0] < burst) & carry[3].any(), one_token, start)
    return cache, drawn


def draw(logits: Logits, slots: Slots, uniform: Float[Array, " slots"]) -> tuple[jax.Array, jax.Array]:
    """A token for each slot, by inverting the cumulative distribution, and its logprob in that distribution."""
    greedy = slots.temperature == 0
    logits /= jnp.where(greedy, 1, slots.temperature)[:, None]
    filtered = ((slots.top_k > 0) | (slots.top_p < 1)).any()
    logprobs = jax.nn.log_softmax(jax.lax.cond(filtered, _keep_likeliest, lambda logits, _: logits, logits, slots))
    probabilities = jnp.exp(logprobs)
    # A parallel sum is not quite monotonic, and must never pick a token of probability 0.
    cumulative = jnp.where(probabilities > 0, jnp.cumsum(probabilities, axis=-1), -1)
    sampled = jnp.argmax(cumulative >= uniform[:, None] * cumulative.max(axis=-1, keepdims=True), axis=-1)
    token = jnp.where(greedy, jnp.argmax(logits, axis=-1), sampled)
    return token, jnp.take_along_axis(logprobs, token[:, None], axis=-1)[:, 0]


def _keep_likeliest(logits: Logits, slots: Slots) -> Logits:
    """Top-k, and then top-p of what is left, as in vLLM."""
    ranked = jnp.sort(logits, axis=-1, descending=True)
    top_k, top_p = slots.top_k[:, None], slots.top_p[:, None]
    kept = (top_k == 0) | (jnp.arange(logits.shape[-1]) < top_k)
    probabilities = jax.nn.softmax(ranked, where=kept)
    kept &= (top_p == 1) | (jnp.cumsum(probabilities, axis=-1) - probabilities < top_p)
    return jnp.where(logits >= ranked.min(axis=-1, keepdims=True, where=kept, initial=jnp.inf), logits, -jnp.inf)
