"""Implements the decoder of every family, for the learner and the embedded engine alike.

The caller supplies attention and DeltaNet's recurrence, which are all that differs between the two: the learner looks
back within packed rows, the engine to its caches.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from policy.base.config import Dtype
from policy.deltanet import Recur, deltanet
from policy.experts.feed_forward import IsReal, experts, experts_beside_mlp
from policy.families.architecture import Architecture
from policy.families.kinds import Attention, DeltaNet, Experts, ExpertsBesideMlp, LayerKind, Mlp
from policy.families.pattern import Block, Stack, blocks, stacks
from policy.layer import Heads, Hidden, LayerWeights, Weights, family_norm, mlp, unit_rms
from policy.layer_inputs import embed_for_layers, read_layer_input
from policy.parameters import LAYER_NAME, parameters
from policy.products import linear
from policy.rotation import Rotation, rotate, rotation
from policy.sharding import constrain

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


class Decoded(NamedTuple):
    hidden: Hidden
    """The final hidden states."""
    caches: list[Any]
    """Every layer's new cache. It is empty if the weights are stacked."""
    routing: Any
    """The reports of the layers that have experts, stacked along a first axis. It is None if there are no experts."""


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


class Decoder(nnx.Module):
    """Runs the whole model. Build it inside a jitted function, around weights that are that function's arguments.

    `weights` come in one of two forms. Stacked weights are named by parameter key, may include LoRA's adapters, and
    make the decoder scan its layers. Otherwise each layer has tensors of its own under their Hugging Face names, and
    the layers are unrolled, which spares decoding a copy of every layer.
    """

    def __init__(self, arch: Architecture, mesh: Mesh, dtype: Dtype, weights: Mapping[str, jax.Array]) -> None:
        self.arch, self.mesh, self.dtype = arch, mesh, dtype
        self.stacked = "embedding" in weights
        outer = {p.key: weights[p.key if self.stacked else p.template] for p in parameters(arch) if not p.layers}
        self.outer = nnx.Dict({key: nnx.Param(value) for key, value in outer.items()})
        if self.stacked:
            layers = [Layer(arch, stack.kind, mesh, _stack_weights(arch, stack, weights)) for stack in stacks(arch)]
        else:
            layers = [Layer(arch, arch.kind(i), mesh, _layer_weights(arch, i, weights)) for i in range(arch.layers)]
        self.layers = nnx.List(layers)
        """With stacked weights, each of these holds a whole stack of layers."""

    @property
    def head(self) -> Float[Array, "vocab hidden"]:
        return self.outer["embedding" if self.arch.tied else "head"].get_value().astype(self.dtype)

    def logits(self, hidden: Hidden) -> Float[Array, "rows tokens vocab"]:
        return cap_logits(linear(hidden, self.head, self.mesh, jnp.float32), self.arch.logit_cap)

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        positions: Int[Array, "rows tokens"],
        attend: Attend,
        caches: Iterable[Any] | None = None,
        remat: bool = False,
        routing: Any = None,
        is_real: IsReal | None = None,
        recur: Recur | None = None,
    ) -> Decoded:
        """Runs the tokens through all layers.

        `caches` has one for each layer, and needs weights that are not stacked. `routing` says which experts to use,
        and its first axis runs over the layers that have experts. Where `is_real` is false a token is padding, which
        no expert computes.
        """
        arch = self.arch
        rotations = {one: rotation(one.rope, one.head_size, positions) for one in arch.attentions}
        context = Context(attend, recur, positions, rotations, is_real)
        x = self._embed(tokens)
        given = LayerInputs(caches, routing, self._embed_for_layers(tokens, x))
        if self.stacked:
            x, outputs = self._scan_layers(x, context, given, remat)
        else:
            x, outputs = self._unroll_layers(x, context, given)
        hidden = family_norm(arch, x, self.outer["final_norm"].get_value().astype(self.dtype))
        return Decoded(hidden, outputs.cache, outputs.routing)

    def _embed(self, tokens: Int[Array, "rows tokens"]) -> Hidden:
        # The cast comes after the look-up, so that a frequent token's gradient is summed in float32.
        x = constrain(self.outer["embedding"].get_value()[tokens].astype(self.dtype), self.mesh, "rows", None, None)
        return x * self.arch.hidden**0.5 if self.arch.scales_embedding else x

    def _embed_for_layers(self, tokens: Int[Array, "rows tokens"], x: Hidden) -> jax.Array | None:
        if "layer_embedding" not in self.outer:
            return None
        keys = ("layer_projection", "layer_projection_norm")
        w = LayerWeights(self.arch, self.mesh, {key: self.outer[key].get_value().astype(self.dtype) for key in keys})
        return embed_for_layers(w, self.outer["layer_embedding"].get_value(), tokens, x)

    def _unroll_layers(self, x: Hidden, context: Context, given: LayerInputs) -> tuple[Hidden, LayerOutputs]:
        """Runs the layers one after the other. `given` and the outputs hold what belongs to all layers."""
        new_caches: list[Any] = []
        reports: list[Any] = []
        caches = given.cache or [None] * self.arch.layers
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            routes = layer.kind.feed_forward.routes
            routing = _take(given.routing, len(reports)) if routes else None
            x, outputs = layer(x, context, LayerInputs(cache, routing, _take(given.embedding, number)))
            new_caches.append(outputs.cache)
            if routes:
                reports.append(outputs.routing)
            if outputs.lent:
                context = replace(context, lent=context.lent | outputs.lent)
        return x, LayerOutputs(new_caches, jax.tree.map(lambda *each: jnp.stack(each), *reports) if reports else None)

    def _scan_layers(self, x: Hidden, context: Context, given: LayerInputs, remat: bool) -> tuple[Hidden, LayerOutputs]:
        """Scans each block of layers. `given` and the outputs hold what belongs to all layers."""
        routed_layers = [number for number, kind in enumerate(self.arch.kinds) if kind.feed_forward.routes]
        layers_of = dict(zip(stacks(self.arch), self.layers, strict=True))

        def inputs_of(stack: Stack) -> LayerInputs:
            routing = None
            if stack.kind.feed_forward.routes:
                routing = _take(given.routing, np.searchsorted(routed_layers, stack.layers))
            return LayerInputs(routing=routing, embedding=_take(given.embedding, np.array(stack.layers)))

        reports = []
        reporting_layers: list[int] = []
        for block in blocks(self.arch):
            stacked = [(layers_of[stack], inputs_of(stack)) for stack in block.stacks]
            x, outputs = _scan_block(block, x, stacked, context, remat)
            for stack, of_stack in zip(block.stacks, outputs, strict=True):
                if stack.kind.feed_forward.routes:
                    reports.append(of_stack.routing)
                    reporting_layers += stack.layers
                if of_stack.lent:
                    # No other layer has a lender's kind, so it is a block by itself.
                    context = replace(context, lent=context.lent | _take(of_stack.lent, 0))
        if not reports:
            return x, LayerOutputs([])
        by_stack = jax.tree.map(lambda *each: jnp.concatenate(each), *reports)
        return x, LayerOutputs([], _take(by_stack, np.argsort(reporting_layers)))


def cap_logits(logits: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(logits / cap) if cap else logits


def _scan_block(
    block: Block, x: Hidden, stacked: list[tuple[Layer, LayerInputs]], context: Context, remat: bool
) -> tuple[Hidden, list[LayerOutputs]]:
    """Runs a block's layers. For each stack it takes the layers and their inputs, and returns their outputs."""

    def apply(x: Hidden, layer_and_inputs: tuple[Layer, LayerInputs]) -> tuple[Hidden, LayerOutputs]:
        layer, given = layer_and_inputs
        return layer(x, context, given)

    def one_repeat(x: Hidden, shares: list[tuple[Layer, LayerInputs]]) -> tuple[Hidden, list[LayerOutputs]]:
        outputs = []
        for share in shares:
            x, of_share = jax.lax.scan(jax.checkpoint(apply, prevent_cse=False) if remat else apply, x, share)
            outputs.append(of_share)
        return x, outputs

    if block.repeats == 1:
        return one_repeat(x, stacked)
    by_repeat = jax.tree.map(lambda array: array.reshape(block.repeats, -1, *array.shape[1:]), stacked)
    x, outputs = jax.lax.scan(one_repeat, x, by_repeat)
    return x, jax.tree.map(partial(jax.lax.collapse, start_dimension=0, stop_dimension=2), outputs)


def _stack_weights(arch: Architecture, stack: Stack, weights: Mapping[str, jax.Array]) -> Weights:
    """Returns a stack's weights and any adapters of theirs, without the stack's prefix."""
    keys = [row.key + suffix for row in arch.layer_rows(stack.kind) for suffix in ("", "_a", "_b")]
    return {key: weights[stack.prefix + key] for key in keys if stack.prefix + key in weights}


def _layer_weights(arch: Architecture, layer: int, weights: Mapping[str, jax.Array]) -> Weights:
    return {row.key: weights[LAYER_NAME.format(layer) + row.name] for row in arch.layer_rows(arch.kind(layer))}


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)
