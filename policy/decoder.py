"""Implements the decoder of every family, for the learner and the embedded engine alike.

The caller supplies attention and DeltaNet's recurrence, which are all that differs between the two: the learner looks
back within packed rows, the engine to its caches.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from policy.base.config import Dtype
from policy.decoder_layer import Attend, Context, Layer, LayerInputs, LayerOutputs
from policy.deltanet import Recur
from policy.experts.feed_forward import IsReal
from policy.families.architecture import Architecture
from policy.families.pattern import Block, Stack, blocks, stacks
from policy.layer import Hidden, LayerWeights, Weights, family_norm
from policy.layer_inputs import embed_for_layers
from policy.parameters import LAYER_NAME, parameters
from policy.products import linear
from policy.rotation import rotation
from policy.sharding import constrain


class Decoded(NamedTuple):
    hidden: Hidden
    """The final hidden states."""
    caches: list[Any]
    """Every layer's new cache. It is empty if the weights are stacked."""
    routing: Any
    """The reports of the layers that have experts, stacked along a first axis. It is None if there are no experts."""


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
