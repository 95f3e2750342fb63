"""Computes Gemma 4's per-layer embeddings: a small input of its own that each layer gets for each token."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from policy.layer import ACTIVATIONS, Hidden, LayerWeights
from policy.sharding import constrain


def embed_for_layers(
    w: LayerWeights, table: Float[Array, "vocab layers*size"], tokens: Int[Array, "rows tokens"], x: Hidden
) -> Float[Array, "layers rows tokens size"]:
    """Returns each layer's input: a row of a second embedding, plus a projection of `x`, the usual one."""
    by_layer = (*tokens.shape, w.arch.layers, -1)
    looked_up = constrain(table[tokens].astype(x.dtype), w.mesh, "rows", None, None).reshape(by_layer)
    projected = w.project(x, "layer_projection", None).reshape(by_layer) * w.arch.hidden**-0.5
    summed = w.norm(projected, "layer_projection_norm") + looked_up * looked_up.shape[-1] ** 0.5
    return jnp.moveaxis(summed * 2**-0.5, 2, 0)


def read_layer_input(w: LayerWeights, x: Hidden, layer_input: Float[Array, "rows tokens size"]) -> Hidden:
    """Returns what a layer's input adds to the hidden states, which gate it."""
    gate = ACTIVATIONS["gelu_tanh"](w.project(x, "input_gate", None))
    return w.norm(w.project(gate * layer_input, "input_out", None), "input_output_norm")
