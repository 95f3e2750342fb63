"""Computes the log-probabilities of chosen tokens, without ever holding the logits of a whole row.

Both passes walk over the row in chunks, and stop after the last real target. The backward pass
computes each chunk's logits again.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from policy.decoder import cap_logits
from policy.layer import Hidden
from policy.products import einsum
from policy.sharding import constrain, row_shards

type Head = Float[Array, "vocab hidden"]
type Residuals = tuple[Hidden, Head, jax.Array, jax.Array, jax.Array]


@dataclass(frozen=True)
class _Static:
    mesh: Mesh
    temperature: float
    chunk: int
    logit_cap: float | None


def token_logprobs(
    hidden: Hidden,
    head: Head,
    tokens: Int[Array, "rows tokens"],
    count: Int[Array, ""],
    *,
    mesh: Mesh,
    temperature: float,
    chunk: int,
    logit_cap: float | None = None,
) -> Float[Array, "rows tokens"]:
    """Returns log softmax(hidden · head / temperature) at `tokens`. Only the first `count` of a row are valid."""
    width = tokens.shape[1]
    chunk = min(chunk, width)
    padding = ((0, 0), (0, -width % chunk))
    head = constrain(head, mesh, "vocab", None)
    hidden = jnp.pad(hidden, (*padding, (0, 0)))
    tokens = jnp.pad(tokens, padding)
    chunks = (count + chunk - 1) // chunk
    return _logprobs(_Static(mesh, temperature, chunk, logit_cap), hidden, head, tokens, chunks)[:, :width]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logprobs(static: _Static, hidden: Hidden, head: Head, tokens: jax.Array, chunks: jax.Array) -> jax.Array:
    return _forward(static, hidden, head, tokens, chunks)[0]


def _forward(
    static: _Static, hidden: Hidden, head: Head, tokens: jax.Array, chunks: jax.Array
) -> tuple[jax.Array, Residuals]:
    def one_chunk(i: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits, chosen = _logits(static, i, hidden, head, tokens)
        picked = jnp.where(chosen, logits, 0).sum(-1)
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        return _put(static, i, results[0], picked - normaliser), _put(static, i, results[1], normaliser)

    zeros = jnp.zeros(tokens.shape, jnp.float32)
    logprobs, normalisers = jax.lax.fori_loop(0, chunks, one_chunk, (zeros, zeros))
    return logprobs, (hidden, head, tokens, chunks, normalisers)


def _backward(static: _Static, residuals: Residuals, cotangent: jax.Array) -> tuple[Hidden, Head, None, None]:
    hidden, head, tokens, chunks, normalisers = residuals
    shards = row_shards(static.mesh)

    def join_rows(x: jax.Array) -> jax.Array:
        return x.reshape(shards, -1, x.shape[-1])

    def one_chunk(i: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits, chosen = _logits(static, i, hidden, head, tokens)
        slope = chosen - jnp.exp(logits - _get(static, i, normalisers)[..., None])
        if static.logit_cap:
            # The derivative of tanh is 1 - tanh².
            slope *= 1 - jnp.square(logits * static.temperature / static.logit_cap)
        slope = (slope * _get(static, i, cotangent)[..., None] / static.temperature).astype(hidden.dtype)
        by_shard = gradients[1] + einsum(
            "rtv,rtd->rvd", join_rows(slope), join_rows(_get(static, i, hidden)), jnp.float32
        )
        d_hidden = _put(static, i, gradients[0], einsum("rtv,vd->rtd", slope, head))
        return d_hidden, constrain(by_shard, static.mesh, "rows", "vocab", None)

    # Each FSDP shard has rows of its own. Summing the shards after the loop costs one collective, not one a chunk.
    zeros = jnp.zeros_like(hidden), jnp.zeros((shards, *head.shape), jnp.float32)
    d_hidden, by_shard = jax.lax.fori_loop(0, chunks, one_chunk, zeros)
    return d_hidden, by_shard.sum(0).astype(head.dtype), None, None


_logprobs.defvjp(_forward, _backward)


def _logits(
    static: _Static, i: jax.Array, hidden: Hidden, head: Head, tokens: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits of chunk `i`, and a one-hot mask of its chosen tokens."""
    logits = einsum("rtd,vd->rtv", _get(static, i, hidden), head, jnp.float32)
    logits = cap_logits(logits, static.logit_cap) / static.temperature
    chosen = _get(static, i, tokens)[..., None] == jnp.arange(len(head))
    return constrain(logits, static.mesh, "rows", None, "vocab"), chosen


def _get(static: _Static, i: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, i * static.chunk, static.chunk, axis=1)


def _put(static: _Static, i: jax.Array, x: jax.Array, chunk: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, chunk, i * static.chunk, axis=1)
