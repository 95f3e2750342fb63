"""Computes one layer of any kind: its mixer and its feed-forward, each between a norm and a residual connection."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int

from policy.deltanet import Recur, deltanet
from policy.experts.feed_forward import IsReal, experts, experts_beside_mlp
from policy.families.architecture import Architecture
from policy.families.kinds import Attention, DeltaNet, Experts, ExpertsBesideMlp, LayerKind, Mlp
from policy.layer import Heads, Hidden, LayerWeights, Weights, mlp, unit_rms
from policy.layer_inputs import read_layer_input
from policy.rotation import Rotation, rotate

type Lent = dict[int, tuple[Heads, Heads]]
"""Keys and values for later layers, by the window of the layers that they are for. 0 stands for no window."""


class Attend(Protocol):
    def __call__(self, q: Heads, k: Heads, v: Heads, cache: Any, window: int | None, /) -> tuple[Heads, Any]:
        """Returns attention's output and the layer's new cache. It divides the scores by sqrt(head size)."""


@dataclass(frozen=True)
class Context:
    """Holds what is the same for all layers in one call of the decoder."""

    attend: Attend
    recur: Recur | None
    positions: Int[Array, "rows tokens"]
    rotations: dict[Attention, Rotation]
    is_real: IsReal | None
    lent: Lent = field(default_factory=dict, kw_only=True)
    """The keys and values that the layers so far have lent."""


class LayerInputs(NamedTuple):
    """Holds what one layer is given beside the hidden states."""

    cache: Any = None
    routing: Any = None
    """The experts that the layer must use, or None if it chooses them."""
    embedding: Any = None
    """The layer's own input for each token, if its kind has one."""


class LayerOutputs(NamedTuple):
    cache: Any = None
    routing: Any = None
    """What the feed-forward reports about its choice of experts, or None if it has none."""
    lent: Lent | None = None


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, kind: LayerKind, mesh: Mesh, weights: Weights) -> None:
        self.arch, self.kind, self.mesh = arch, kind, mesh
        self.weights = nnx.Dict({key: nnx.Param(value) for key, value in weights.items()})

    def __call__(self, x: Hidden, context: Context, given: LayerInputs) -> tuple[Hidden, LayerOutputs]:
        # The weights are cast here, a layer at a time, so that no second copy of the whole model exists.
        cast = {key: value.get_value().astype(x.dtype) for key, value in self.weights.items()}
        w = LayerWeights(self.arch, self.mesh, cast)

        y, mixed = self._mix(w, w.norm(x, "attention_norm"), context, given.cache)
        x = x + (w.norm(y, "attention_output_norm") if self.kind.output_norms else y)
        y, routing = self._feed_forward(w, x, context, given.routing)
        x = x + (w.norm(y, "mlp_output_norm") if self.kind.output_norms else y)
        if self.kind.input_size:
            x = x + read_layer_input(w, x, given.embedding)
        if self.kind.output_scale:
            x = x * jax.lax.stop_gradient(w["output_scale"])
        return x, mixed._replace(routing=routing)

    def _mix(self, w: LayerWeights, x: Hidden, context: Context, cache: Any) -> tuple[Hidden, LayerOutputs]:
        match self.kind.mixer:
            case Attention() as kind:
                return attention(kind, w, x, context, cache)
            case DeltaNet() as kind:
                assert context.recur, "A model with DeltaNet's layers needs `recur`."
                y, cache = deltanet(kind, w, x, context.recur, cache)
                return y, LayerOutputs(cache)
        raise NotImplementedError(self.kind.mixer)

    def _feed_forward(self, w: LayerWeights, x: Hidden, context: Context, routing: Any) -> tuple[Hidden, Any]:
        match self.kind.feed_forward:
            case Mlp() as kind:
                return mlp(kind, w, w.norm(x, "mlp_norm")), None
            case ExpertsBesideMlp() as kind:
                return experts_beside_mlp(kind, w, x, context.is_real, routing)
            case Experts() as kind:
                return experts(kind, w, w.norm(x, "mlp_norm"), context.is_real, routing)
        raise NotImplementedError(self.kind.feed_forward)


def attention(kind: Attention, w: LayerWeights, x: Hidden, context: Context, cache: Any) -> tuple[Hidden, LayerOutputs]:
    def heads(key: str, axis: str) -> Heads:
        y = w.project(x, key, axis)
        y = y + w[f"{key}_bias"] if kind.qkv_bias else y
        # libtpu 0.0.48 aborts on v6e where it fuses the product with the norm over each head.
        y = jax.lax.optimization_barrier(y) if kind.qk_norm else y
        return y.reshape(*y.shape[:2], -1, kind.head_size)

    q, gate = heads("q", "heads"), None
    if kind.output_gate:
        q, gate = q[:, :, 0::2], q[:, :, 1::2]
    by, factor = context.rotations[kind], _query_factor(kind, context.positions)
    if kind.kv_sharing == "borrows":
        q = rotate(w.norm(q, "q_norm") if kind.qk_norm else q, by, factor)
        k, v = context.lent[kind.window or 0]
    else:
        k = heads("k", "kv_heads")
        v = k if kind.key_as_value else heads("v", "kv_heads")
        if kind.qk_norm:
            q, k = w.norm(q, "q_norm"), w.norm(k, "k_norm")
        if kind.value_norm:
            v = unit_rms(v, w.arch.norm_eps).astype(v.dtype)
        q, k = rotate(q, by, factor), rotate(k, by)
    y, cache = context.attend(q, k, v, cache, kind.window)
    if gate is not None:
        y *= jax.nn.sigmoid(gate)
    lent = {kind.window or 0: (k, v)} if kind.kv_sharing == "lends" else None
    return w.project(y.reshape(*y.shape[:2], -1), "o", None), LayerOutputs(cache, lent=lent)


def _query_factor(kind: Attention, positions: Int[Array, "rows tokens"]) -> jax.Array | float | None:
    """`attend` divides the scores by sqrt(head size). This returns what the queries need for any other scale."""
    factor = None if kind.scale is None else kind.scale * kind.head_size**0.5
    if late := kind.position_scale:
        return (factor or 1) * (1 + late.strength * jnp.log1p(positions // late.period))[..., None, None]
    return factor
