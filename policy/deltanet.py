"""Computes gated DeltaNet, the mixer in three of every four layers of Qwen3.5.

Queries, keys and values pass through a short causal convolution, and then through the gated delta rule. Those two are
all that looks at earlier tokens, so the caller supplies them, as it supplies attention: the learner takes
`packed_recurrence`, and the engine goes on from what it has kept with `continue_from`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from policy.delta_rule import Lineage, Outputs, State, Steps, in_chunks, one_token
from policy.families.kinds import DeltaNet
from policy.layer import Hidden, LayerWeights, unit_rms
from policy.sharding import constrain

type Channels = Float[Array, "rows tokens channels"]
type Taps = Float[Array, "channels width"]


class Projected(NamedTuple):
    """What a layer hands to the convolution and the delta rule."""

    qkv: Channels
    """All queries, then all keys, then all values."""
    taps: Taps
    """The convolution's weights. The last is for the token itself."""
    log_decay: Float[Array, "rows tokens heads"]
    strength: Float[Array, "rows tokens heads"]


class Memory(NamedTuple):
    """All that a layer keeps of a sequence. Unlike keys and values, it cannot be taken back to an earlier token."""

    recent: Channels
    """The convolution's inputs for the last few tokens."""
    state: State


class Recur(Protocol):
    def __call__(self, kind: DeltaNet, projected: Projected, cache: Any, /) -> tuple[Outputs, Any]:
        """Applies the convolution and the delta rule, and returns their output and the layer's new cache."""


def deltanet(kind: DeltaNet, w: LayerWeights, x: Hidden, recur: Recur, cache: Any) -> tuple[Hidden, Any]:
    def project(key: str) -> jax.Array:
        return w.project(x, key, "delta_heads")

    rate = jnp.exp(w["delta_log_rate"].astype(jnp.float32))
    projected = Projected(
        qkv=project("delta_qkv"),
        taps=w["delta_taps"][:, 0],
        log_decay=-rate * jax.nn.softplus(project("delta_time").astype(jnp.float32) + w["delta_time_bias"]),
        strength=jax.nn.sigmoid(project("delta_strength").astype(jnp.float32)),
    )
    y, cache = recur(kind, projected, cache)
    # libtpu 0.0.48 aborts on v6e where it fuses a product with a norm over each head.
    gate = jax.lax.optimization_barrier(project("delta_gate")).reshape(y.shape)
    y = _gated_norm(y, gate, w["delta_norm"], w.arch.norm_eps)
    return w.project(y.reshape(*y.shape[:2], -1), "delta_out", None), cache


def packed_recurrence(lineage: Lineage, mesh: Mesh) -> Recur:
    """Returns the recurrence for packed rows. Each prompt starts afresh, and each answer goes on from its prompt."""
    rows, tokens = lineage.start.shape
    at = jnp.arange(tokens)
    # A prompt ends where its first answer begins, and no other prompt comes between it and its later answers.
    prompt_end = jax.lax.cummax(jnp.where(lineage.start == lineage.prompt_start, at, 0), axis=1)
    previous = jnp.where(at == lineage.start, prompt_end, at - 1)
    # A prompt's first token points past the row's end, where zeros are read.
    previous = jnp.where(at == lineage.prompt_start, tokens, previous)

    @jax.checkpoint
    def convolve(qkv: Channels, taps: Taps) -> Channels:
        inputs = [qkv]
        while len(inputs) < taps.shape[1]:
            inputs.insert(0, jnp.take_along_axis(inputs[0], previous[..., None], axis=1, mode="fill", fill_value=0))
        return _convolve(inputs, taps)

    def recur(kind: DeltaNet, projected: Projected, cache: Any) -> tuple[Outputs, Any]:
        steps = _steps(kind, mesh, convolve(projected.qkv, projected.taps), projected)
        zeros = constrain(jnp.zeros((rows, *kind.state_shape)), mesh, "rows", "delta_heads", None, None)
        return in_chunks(steps, lineage, zeros)[0], cache

    return recur


def continue_from(
    memory: Memory, kind: DeltaNet, mesh: Mesh, projected: Projected, is_real: Bool[Array, "rows tokens"]
) -> tuple[Outputs, Memory]:
    """Takes each row's sequence further. Its real tokens come first, and the others leave the memory as it is."""
    tokens = is_real.shape[1]
    window = jnp.concatenate([memory.recent, projected.qkv], axis=1)
    convolved = _convolve([window[:, tap : tap + tokens] for tap in range(kind.convolution_width)], projected.taps)
    last_real = is_real.sum(axis=1, keepdims=True) + jnp.arange(kind.convolution_width - 1)
    recent = jnp.take_along_axis(window, last_real[..., None], axis=1)

    steps = _steps(kind, mesh, convolved, projected)
    steps = Steps(*(jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0) for x in steps))
    if tokens == 1:
        outputs, state = one_token(steps, memory.state)
    else:
        before_the_row = jnp.full(is_real.shape, -1)
        outputs, state = in_chunks(steps, Lineage(before_the_row, before_the_row), memory.state)
    return outputs, Memory(recent, state)


# Without the checkpoint, the backward pass would keep seven float32 arrays of the output's size.
@partial(jax.checkpoint, static_argnums=3)
def _gated_norm(y: Outputs, gate: Outputs, weight: jax.Array, eps: float) -> Outputs:
    """Unlike the family's other norms, this one multiplies by its plain weight."""
    return (unit_rms(y, eps) * weight * jax.nn.silu(gate.astype(jnp.float32))).astype(y.dtype)


def _convolve(inputs: Sequence[Channels], taps: Taps) -> Channels:
    """Returns the activated convolution. `inputs` holds what each tap reads for each token, with the earliest first."""
    total = jnp.zeros(inputs[0].shape, jnp.float32)
    for tap, x in enumerate(inputs):
        total += x.astype(jnp.float32) * taps[:, tap]
    return jax.nn.silu(total).astype(taps.dtype)


def _steps(kind: DeltaNet, mesh: Mesh, convolved: Channels, projected: Projected) -> Steps:
    """Cuts the convolution's output into heads. From here on, a device computes its own heads and needs no others."""

    def heads(x: Channels, size: int) -> jax.Array:
        return constrain(x.reshape(*x.shape[:2], -1, size), mesh, "rows", None, "delta_heads", None)

    keys = kind.key_heads * kind.key_size
    q, k, v = jnp.split(convolved, [keys, 2 * keys], axis=-1)
    q, k, v = heads(q, kind.key_size), heads(k, kind.key_size), heads(v, kind.value_size)
    return Steps(q, k, v, projected.log_decay, projected.strength)
