"""Gives each part of a layer its weights, and the two operations that all parts use: projections and norms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from policy.families.architecture import Architecture
from policy.families.kinds import Activation, Mlp
from policy.products import linear
from policy.sharding import constrain, is_on_cpu

type Weights = dict[str, jax.Array]
type Heads = Float[Array, "rows tokens heads head_size"]
type Hidden = Float[Array, "rows tokens hidden"]

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


@dataclass(frozen=True)
class LayerWeights:
    """Holds one layer's weights in the dtype of the computation, under the keys of their rows."""

    arch: Architecture
    mesh: Mesh
    arrays: Weights

    def __getitem__(self, key: str) -> jax.Array:
        return self.arrays[key]

    def project(self, x: jax.Array, key: str, axis: str | None) -> jax.Array:
        """Multiplies by a matrix, and by its LoRA adapter if it has one. `axis` is the output's logical axis."""
        out = linear(x, self[key], self.mesh)
        if f"{key}_a" in self.arrays:
            out += linear(linear(x, self[f"{key}_a"], self.mesh), self[f"{key}_b"], self.mesh)
        return constrain(out, self.mesh, "rows", None, axis)

    def norm(self, x: jax.Array, key: str) -> jax.Array:
        """Applies the family's RMS norm with this weight."""
        return family_norm(self.arch, x, self[key])


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """Returns `x` in float32, scaled so that its last axis has a root mean square of 1."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


def family_norm(arch: Architecture, x: jax.Array, weight: jax.Array) -> jax.Array:
    if arch.norm_adds_one:
        # In bfloat16, adding 1 would round away most of a small weight.
        return (unit_rms(x, arch.norm_eps) * (1 + weight.astype(jnp.float32))).astype(x.dtype)
    return unit_rms(x, arch.norm_eps).astype(x.dtype) * weight


def mlp(kind: Mlp, w: LayerWeights, x: Hidden) -> Hidden:
    def project_down(gate: jax.Array, up: jax.Array) -> Hidden:
        return w.project(ACTIVATIONS[kind.activation](gate) * up, "down", None)

    gate, up = w.project(x, "gate", "mlp"), w.project(x, "up", "mlp")
    if is_on_cpu(w.mesh):
        # The backward pass computes the activation again. That costs less than keeping four more arrays of this width.
        return jax.checkpoint(project_down, prevent_cse=False)(gate, up)
    return project_down(gate, up)
