"""Computes the log-probabilities of chosen tokens, without having to hold the logits of a whole row.

Both passes walk over the row in chunks, and stop after the last real target. The backward pass
computes each chunk's logits again, unless the forward pass was told to keep them.
"""

from dataclasses import dataclass, replace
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
type Residuals = tuple[Hidden, Head, jax.Array, jax.Array, jax.Array, jax.Array | None]


@dataclass(frozen=True)
class _Static:
    mesh: Mesh
    temperature: float
    chunk: int
    logit_cap: float | None
    keeps_logits: bool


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
    keeps_logits: bool = False,
) -> Float[Array, "rows tokens"]:
    """Returns log softmax(hidden · head / temperature) at `tokens`. Only the first `count` of a row are valid."""
    width = tokens.shape[1]
    chunk = min(chunk, width)
    padding = ((0, 0), (0, -width % chunk))
    head = constrain(head, mesh, "vocab", None)
    hidden = jnp.pad(hidden, (*padding, (0, 0)))
    tokens = jnp.pad(tokens, padding)
    chunks = (count + chunk - 1) // chunk
    static = _Static(mesh, temperature, chunk, logit_cap, keeps_logits)
    return _logprobs(static, hidden, head, tokens, chunks)[:, :width]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logprobs(static: _Static, hidden: Hidden, head: Head, tokens: jax.Array, chunks: jax.Array) -> jax.Array:
    # This runs only where no backward pass follows.
    return _forward(replace(static, keeps_logits=False), hidden, head, tokens, chunks)[0]


def _forward(
    static: _Static, hidden: Hidden, head: Head, tokens: jax.Array, chunks: jax.Array
) -> tuple[jax.Array, Residuals]:
    type Results = tuple[jax.Array, jax.Array, jax.Array | None]

    def one_chunk(i: jax.Array, results: Results) -> Results:
        logprobs, normalisers, kept = results
        logits = _logits(static, i, hidden, head)
        picked = jnp.where(_chosen(static, i, tokens, head), logits, 0).sum(-1)
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        if kept is not None:
            kept = _put(static, i, kept, logits)
        return _put(static, i, logprobs, picked - normaliser), _put(static, i, normalisers, normaliser), kept

    zeros = jnp.zeros(tokens.shape, jnp.float32)
    kept = jnp.zeros((*tokens.shape, len(head)), jnp.float32) if static.keeps_logits else None
    logprobs, normalisers, kept = jax.lax.fori_loop(0, chunks, one_chunk, (zeros, zeros, kept))
    return logprobs, (hidden, head, tokens, chunks, normalisers, kept)


def _backward(static: _Static, residuals: Residuals, cotangent: jax.Array) -> tuple[Hidden, Head, None, None]:
    hidden, head, tokens, chunks, normalisers, kept = residuals
    shards = row_shards(static.mesh)

    def join_rows(x: jax.Array) -> jax.Array:
        return x.reshape(shards, -1, x.shape[-1])

    def one_chunk(i: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits = _logits(static, i, hidden, head) if kept is None else _get(static, i, kept)
        slope = _chosen(static, i, tokens, head) - jnp.exp(logits - _get(static, i, normalisers)[..., None])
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


def _logits(static: _Static, i: jax.Array, hidden: Hidden, head: Head) -> jax.Array:
    """Returns the logits of chunk `i`."""
    logits = einsum("rtd,vd->rtv", _get(static, i, hidden), head, jnp.float32)
    logits = cap_logits(logits, static.logit_cap) / static.temperature
    return constrain(logits, static.mesh, "rows", None, "vocab")


def _chosen(static: _Static, i: jax.Array, tokens: jax.Array, head: Head) -> jax.Array:
    """Returns a one-hot mask of the chosen tokens of chunk `i`."""
    return _get(static, i, tokens)[..., None] == jnp.arange(len(head))


def _get(static: _Static, i: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, i * static.chunk, static.chunk, axis=1)


def _put(static: _Static, i: jax.Array, x: jax.Array, chunk: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, chunk, i * static.chunk, axis=1)
