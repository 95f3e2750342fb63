"""Computes the gated delta rule (Yang et al. 2024), which is the recurrence in Qwen3.5's linear-attention layers.

Each head has a state S, a matrix that maps keys to values. A token first lets it decay, then corrects what it returns
for the token's key, and then reads it:

    S ← exp(g) S;    u = β (v - Sᵀk);    S ← S + k uᵀ;    output = Sᵀq

`one_token` does just that. `in_chunks` gives the same result with matrix products, a chunk of tokens at a time. It also
takes packed rows, in which several answers go on from one prompt's state. All arithmetic is in float32.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from policy.families.kinds import DELTA_CHUNK
from policy.products import einsum

type State = Float[Array, "rows heads key_size value_size"]
type Outputs = Float[Array, "rows tokens heads value_size"]

NORM_EPS = 1e-6


class Steps(NamedTuple):
    """What each token brings to the recurrence. A token whose `log_decay` and `strength` are 0 changes no state."""

    q: Float[Array, "rows tokens key_heads key_size"]
    k: Float[Array, "rows tokens key_heads key_size"]
    v: Float[Array, "rows tokens heads value_size"]
    log_decay: Float[Array, "rows tokens heads"]
    """This is g, which is never positive."""
    strength: Float[Array, "rows tokens heads"]
    """This is β, which lies between 0 and 1."""


class Lineage(NamedTuple):
    """Says which tokens come before each token in its episode. A prompt's answers follow it directly in the row."""

    prompt_start: Int[Array, "rows tokens"]
    """Where the token's prompt begins. It is negative if the row goes on from an earlier state."""
    start: Int[Array, "rows tokens"]
    """Where the token's own part of the episode begins, which is either its prompt or its answer."""


class _Carried(NamedTuple):
    """The only two states from which a later token can go on."""

    prompt: State
    """The state after the latest token that belongs to a prompt."""
    latest: State
    """The state after the latest token."""


def one_token(steps: Steps, state: State) -> tuple[Outputs, State]:
    """Returns the outputs for rows of one token, and the state after it."""
    q, k, v, log_decay, strength = (x[:, 0] for x in _prepared(steps))
    state = state * jnp.exp(log_decay)[..., None, None]
    correction = strength[..., None] * (v - (state * k[..., None]).sum(axis=-2))
    state = state + k[..., None] * correction[..., None, :]
    return (state * q[..., None]).sum(axis=-2)[:, None].astype(steps.v.dtype), state


def in_chunks(steps: Steps, lineage: Lineage, state: State) -> tuple[Outputs, State]:
    """Returns every token's output, and the state after the last. A prompt that begins in the row starts from zeros."""
    rows, tokens = lineage.start.shape
    size = min(DELTA_CHUNK, tokens)
    padding = -tokens % size

    def cut(x: jax.Array, mode: str) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2), mode=mode)
        return padded.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    # The padding goes on from the last token, and leaves its state as it is.
    chunks = (
        jnp.arange(tokens + padding).reshape(-1, size),
        jax.tree.map(partial(cut, mode="constant"), steps),
        jax.tree.map(partial(cut, mode="edge"), lineage),
    )
    carried, outputs = jax.lax.scan(jax.checkpoint(_chunk, prevent_cse=False), _Carried(state, state), chunks)
    return outputs.swapaxes(0, 1).reshape(rows, -1, *outputs.shape[3:])[:, :tokens], carried.latest


def _chunk(carried: _Carried, chunk: tuple[Int[Array, " tokens"], Steps, Lineage]) -> tuple[_Carried, Outputs]:
    """Takes the recurrence through one chunk.

    The state after token i is the decayed state from before the chunk, plus a decayed k uᵀ for each token j that i
    sees. So each correction u depends linearly on the earlier ones, and one triangular system gives them all.

    The axes are rows (r), heads (h), tokens (i, j and m), key size (k) and value size (v).
    """
    at, steps, (prompt_start, start) = chunk
    q, k, v, log_decay, strength = (x.swapaxes(1, 2) for x in _prepared(steps))
    is_later = at[:, None] > at
    in_prompt = start == prompt_start
    # A token sees its own part of the episode and its prompt, up to itself.
    same_episode = (start[:, None, :] == start[:, :, None]) | (start[:, None, :] == prompt_start[:, :, None])
    sees = (same_episode & ~is_later.T)[:, None]

    # The decay from j to i is summed over the tokens between them. A difference of running sums would lose digits.
    seen_log_decay = jnp.where(sees, log_decay[:, :, None, :], 0)
    decay = jnp.where(sees, jnp.exp(einsum("rhim,mj->rhij", seen_log_decay, is_later.astype(jnp.float32))), 0)
    decay_in_chunk = jnp.exp(seen_log_decay.sum(axis=-1))

    # A token goes on from one of the carried states, or from neither if its prompt begins in this chunk.
    from_latest = ~in_prompt & (start < at[0])
    from_prompt = ~from_latest & (prompt_start < at[0])
    share_of_latest = jnp.where(from_latest[:, None], decay_in_chunk, 0)
    share_of_prompt = jnp.where(from_prompt[:, None], decay_in_chunk, 0)

    def read_carried(x: jax.Array) -> jax.Array:
        of_latest = share_of_latest[..., None] * einsum("rhik,rhkv->rhiv", x, carried.latest)
        return of_latest + share_of_prompt[..., None] * einsum("rhik,rhkv->rhiv", x, carried.prompt)

    overlap = jnp.where(is_later, strength[..., None] * decay * einsum("rhik,rhjk->rhij", k, k), 0)
    corrections = _product(_inverse_of_one_plus(overlap), strength[..., None] * (v - read_carried(k)))
    outputs = read_carried(q) + _product(decay * einsum("rhik,rhjk->rhij", q, k), corrections)

    def state_after(is_chosen: Bool[Array, "rows tokens"]) -> State:
        """Returns the state after the one token that is chosen in each row."""
        of_latest = share_of_latest.sum(axis=2, where=is_chosen[:, None])[..., None, None]
        of_prompt = share_of_prompt.sum(axis=2, where=is_chosen[:, None])[..., None, None]
        decayed_keys = k * decay.sum(axis=2, where=is_chosen[:, None, :, None])[..., None]
        written = einsum("rhjk,rhjv->rhkv", decayed_keys, corrections)
        return of_latest * carried.latest + of_prompt * carried.prompt + written

    last_of_prompt = jnp.where(in_prompt, at, -1).max(axis=1, keepdims=True)
    prompt = jnp.where(last_of_prompt[..., None, None] >= 0, state_after(at == last_of_prompt), carried.prompt)
    latest = state_after((at == at[-1])[None])
    return _Carried(prompt, latest), outputs.swapaxes(1, 2).astype(steps.v.dtype)


def _prepared(steps: Steps) -> Steps:
    """Returns the steps in float32, with a query and a key of fixed length for each head."""
    q, k, v, log_decay, strength = (x.astype(jnp.float32) for x in steps)

    def unit(x: jax.Array) -> jax.Array:
        x = x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + NORM_EPS)
        return jnp.repeat(x, v.shape[2] // x.shape[2], axis=2)

    return Steps(unit(q) * q.shape[-1] ** -0.5, unit(k), v, log_decay, strength)


@jax.custom_jvp
def _inverse_of_one_plus(lower: Float[Array, "rows heads size size"]) -> jax.Array:
    """Returns the inverse of I + `lower`, which is strictly lower triangular.

    It inverts ever larger blocks on the diagonal, each from its two halves. `solve_triangular` would go row by row on
    a TPU, and the series I - L + L² - … loses all its digits when a token is repeated.
    """
    at = jnp.arange(lower.shape[-1])

    def join_halves(level: jax.Array, inverse: jax.Array) -> jax.Array:
        half = at >> level
        between_halves = (half[:, None] ^ half) == 1
        return inverse - _product(_product(inverse, jnp.where(between_halves, lower, 0)), inverse)

    identity = jnp.broadcast_to(jnp.eye(len(at)), lower.shape)
    return jax.lax.fori_loop(0, (len(at) - 1).bit_length(), join_halves, identity)


@_inverse_of_one_plus.defjvp
def _inverse_and_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse_of_one_plus(*primals)
    return inverse, -_product(_product(inverse, tangents[0]), inverse)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("rhij,rhjm->rhim", a, b)
