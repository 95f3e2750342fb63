"""Computes matrix products, in the precision that was asked for and in the form that the platform runs fastest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from policy.sharding import is_on_cpu

type Inputs = Float[Array, "rows tokens in"]
type Outputs = Float[Array, "rows tokens out"]
type Weight = Float[Array, "out in"]

FEW_TOKENS = 32
"""Up to this many tokens, a CPU computes a product with the weight on the left."""


def precision_for(x: jax.Array) -> jax.lax.Precision | None:
    """Returns full precision for float32 inputs, which accelerators would otherwise round."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def einsum(formula: str, a: jax.Array, b: jax.Array, out: Any = None) -> jax.Array:
    return jnp.einsum(formula, a, b, precision=precision_for(a), preferred_element_type=out)


def linear(x: Inputs, weight: Weight, mesh: Mesh, out: Any = None) -> Outputs:
    """Returns `x @ weight.T`. `out` is the result's dtype, if that is not the inputs'."""
    if not is_on_cpu(mesh):
        return einsum("rti,oi->rto", x, weight, out)
    if x.shape[0] * x.shape[1] <= FEW_TOKENS:
        return product_of_few(x.reshape(-1, x.shape[-1]), weight, out).reshape(*x.shape[:2], -1)
    return _linear_on_cpu(x, weight, out)


def product_of_few(x: Float[Array, "tokens in"], weight: Weight, out: Any = None) -> Float[Array, "tokens out"]:
    """Returns `x @ weight.T` for up to `FEW_TOKENS` tokens on a CPU."""
    # A CPU's kernels repack their right side at each call, which for a few tokens costs more than the product.
    columns = jax.lax.optimization_barrier(x.T)
    return jax.lax.optimization_barrier(einsum("oi,it->ot", weight, columns, out)).T


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _linear_on_cpu(x: Inputs, weight: Weight, out: Any) -> Outputs:
    return einsum("rti,oi->rto", x, weight, out)


def _backward(_: Any, saved: tuple[Inputs, Weight], slope: Outputs) -> tuple[Inputs, Weight]:
    x, weight = saved
    # Left to itself, XLA computes the weight's gradient transposed and then transposes it back. Transposing the
    # output's gradient instead moves less data.
    by_output = jax.lax.optimization_barrier(slope.reshape(-1, len(weight)).T)
    d_weight = einsum("ot,ti->oi", by_output, x.reshape(-1, x.shape[-1]))
    return einsum("rto,oi->rti", slope, weight).astype(x.dtype), d_weight.astype(weight.dtype)


_linear_on_cpu.defvjp(lambda x, weight, out: (_linear_on_cpu(x, weight, out), (x, weight)), _backward)
