"""Runs the experts' MLPs on a CPU or a GPU, where XLA's grouped product would pass every token through every expert.

A loop walks over the sorted pairs of a token and an expert, one block at a time, and skips the experts that no token
chose. A block belongs to one expert. If it reaches past that expert's pairs, the next block overwrites the excess.
Every block has the same shape, so a token's result does not depend on the other tokens, even in its last bit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from policy.products import FEW_TOKENS, einsum, product_of_few

type Pairs = Float[Array, "pairs features"]
type Stacked = Float[Array, "experts out in"]
type Sizes = Int[Array, " experts"]
type Activation = Callable[[jax.Array], jax.Array]
type Residuals = tuple[Pairs, Sizes, Stacked, Stacked, Pairs]

SMALLEST_BLOCK = 8
LARGEST_BLOCK = 128
"""A larger block wastes more at the end of each expert's pairs. A smaller one reads the expert's weights more often."""


class _Block(NamedTuple):
    expert: Int[Array, ""]
    start: Int[Array, ""]
    is_used: Bool[Array, " size"]
    """Whether each of the block's rows is one of the expert's pairs."""

    def read(self, array: Pairs) -> Pairs:
        return jax.lax.dynamic_slice_in_dim(array, self.start, len(self.is_used))

    def write(self, array: Pairs, rows: Pairs) -> Pairs:
        return jax.lax.dynamic_update_slice_in_dim(array, rows, self.start, axis=0)


def block_size(pairs: int, experts: int) -> int:
    """Returns the largest power of two, within the limits, that an expert with the mean load fills twice."""
    half_load = max(SMALLEST_BLOCK, pairs // experts // 2)
    return min(1 << (half_load.bit_length() - 1), LARGEST_BLOCK)


def gated(activation: Activation, projected: Pairs) -> Pairs:
    """Returns an MLP's inner values. The first half of `projected` is its gate."""
    gate, up = jnp.split(projected, 2, axis=-1)
    return activation(gate) * up


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def mlps_in_blocks(
    activation: Activation, size: int, pairs: Pairs, sizes: Sizes, gate_up: Stacked, down: Stacked
) -> Pairs:
    """Runs each expert on its stretch of the pairs. `sizes` are their lengths, and a spare block must follow them."""
    return _forward(activation, size, pairs, sizes, gate_up, down)[0]


def _forward(
    activation: Activation, size: int, pairs: Pairs, sizes: Sizes, gate_up: Stacked, down: Stacked
) -> tuple[Pairs, Residuals]:
    def one_block(block: _Block, results: tuple[Pairs, Pairs]) -> tuple[Pairs, Pairs]:
        outputs, projections = results
        projected = _linear(block.read(pairs), gate_up[block.expert])
        output = _linear(gated(activation, projected), down[block.expert])
        return block.write(outputs, output), block.write(projections, projected)

    empty = jnp.zeros_like(pairs), jnp.zeros((len(pairs), gate_up.shape[1]), pairs.dtype)
    outputs, projections = _for_each_block(sizes, size, one_block, empty)
    return outputs, (pairs, sizes, gate_up, down, projections)


def _backward(
    activation: Activation, size: int, residuals: Residuals, slope: Pairs
) -> tuple[Pairs, None, Stacked, Stacked]:
    pairs, sizes, gate_up, down, projections = residuals

    def one_block(block: _Block, gradients: tuple[Pairs, Stacked, Stacked]) -> tuple[Pairs, Stacked, Stacked]:
        d_pairs, d_gate_up, d_down = gradients
        d_output = jnp.where(block.is_used[:, None], block.read(slope), 0)
        inner, through_gate = jax.vjp(partial(gated, activation), block.read(projections))
        (d_projected,) = through_gate(einsum("to,oi->ti", d_output, down[block.expert]))
        return (
            block.write(d_pairs, einsum("to,oi->ti", d_projected, gate_up[block.expert])),
            _add_to_gradient(d_gate_up, block.expert, d_projected, block.read(pairs)),
            _add_to_gradient(d_down, block.expert, d_output, inner),
        )

    zeros = jnp.zeros_like(pairs), jnp.zeros(gate_up.shape, jnp.float32), jnp.zeros(down.shape, jnp.float32)
    d_pairs, d_gate_up, d_down = _for_each_block(sizes, size, one_block, zeros)
    return d_pairs, None, d_gate_up.astype(gate_up.dtype), d_down.astype(down.dtype)


mlps_in_blocks.defvjp(_forward, _backward)


def _for_each_block[Carry](sizes: Sizes, size: int, visit: Callable[[_Block, Carry], Carry], carry: Carry) -> Carry:
    ends = jnp.cumsum(sizes)

    def visit_next(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        start, carry = state
        expert = (ends <= start).sum()
        stop = jnp.minimum(start + size, ends[expert])
        return stop, visit(_Block(expert, start, start + jnp.arange(size) < stop), carry)

    return jax.lax.while_loop(lambda state: state[0] < ends[-1], visit_next, (jnp.int32(0), carry))[1]


def _linear(x: Pairs, weight: Float[Array, "out in"]) -> Pairs:
    return product_of_few(x, weight) if len(x) <= FEW_TOKENS else einsum("ti,oi->to", x, weight)


def _add_to_gradient(gradient: Stacked, expert: jax.Array, slope: Pairs, x: Pairs) -> Stacked:
    """Adds a block's part to one expert's gradient. The barrier is there for the same reason as in `linear`."""
    addition = einsum("ot,ti->oi", jax.lax.optimization_barrier(slope.T), x, jnp.float32)
    return jax.lax.dynamic_update_index_in_dim(gradient, gradient[expert] + addition, expert, axis=0)
