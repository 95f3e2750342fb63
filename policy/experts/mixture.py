"""Passes each token through its chosen experts, and adds up their outputs.

Each device holds some of the experts. It sorts the pairs of a token and one of those experts by expert, runs each
expert's MLP on its stretch of the pairs, and puts the results back in order. There is room for every pair, so no token
is dropped however uneven the load is.

The devices along the mesh's expert axis first exchange their rows, and those along the tensor axis have the same rows
already. Afterwards each row's results are summed over both axes. Rows never travel along the FSDP axis.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from policy.experts.in_blocks import Activation, block_size, gated, mlps_in_blocks
from policy.experts.router import Chosen, Shares
from policy.products import precision_for
from policy.sharding import sharding

type Hidden = Float[Array, "rows tokens hidden"]

# This contracts the last axis of the pairs with that of the weights, which are (experts, out, in).
BY_EXPERT = jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])


def has_grouped_product(mesh: Mesh) -> bool:
    """Returns whether the platform's compiler has a grouped product of its own."""
    return mesh.devices.flat[0].platform == "tpu"


def mix(
    x: Hidden,
    chosen: Chosen,
    shares: Shares,
    gate_up: Float[Array, "experts 2*width hidden"],
    down: Float[Array, "experts hidden width"],
    activation: Activation,
    mesh: Mesh,
) -> Hidden:
    """Returns the sum of the chosen experts' outputs, each times its share. A negative choice is skipped."""
    (row_axes,) = sharding(mesh, ["rows"], [len(x)]).spec
    expert_axes, hidden_axis = sharding(mesh, ["experts", "hidden"], down.shape[:2]).spec
    exchanges_rows = bool(row_axes and expert_axes) and "expert" in mesh.shape
    in_blocks = not has_grouped_product(mesh)

    def on_each_device(by_token: tuple[Hidden, Chosen, Shares], gate_up: jax.Array, down: jax.Array) -> Hidden:
        if hidden_axis and mesh.shape[hidden_axis] > 1:
            # Gathered here, the weights get their gradient by a reduce-scatter, and not by a whole all-reduce.
            gate_up = jax.lax.all_gather(gate_up, hidden_axis, axis=2, tiled=True)
            down = jax.lax.all_gather(down, hidden_axis, axis=1, tiled=True)
        if exchanges_rows:
            by_token = jax.lax.all_gather(by_token, "expert", tiled=True)
        x, chosen, shares = (array.reshape(-1, array.shape[-1]) for array in by_token)
        if expert_axes:
            chosen -= jax.lax.axis_index(expert_axes) * len(down)
        out = _mix_own_experts(x, chosen, shares, gate_up, down, activation, in_blocks).reshape(by_token[0].shape)
        if exchanges_rows:
            out = jax.lax.psum(jax.lax.psum_scatter(out, "expert", tiled=True), "tensor")
        elif expert_axes:
            out = jax.lax.psum(out, expert_axes)
        return out.astype(x.dtype)

    rows = PartitionSpec(row_axes)
    inputs = rows, PartitionSpec(expert_axes, None, hidden_axis), PartitionSpec(expert_axes, hidden_axis)
    spread = jax.shard_map(on_each_device, mesh=mesh, in_specs=inputs, out_specs=rows, check_vma=False)
    return spread((x, chosen, shares), gate_up, down)


def _mix_own_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    shares: Float[Array, "tokens chosen"],
    gate_up: jax.Array,
    down: jax.Array,
    activation: Activation,
    in_blocks: bool,
) -> Float[Array, "tokens hidden"]:
    """Returns, in float32, what the experts in `gate_up` and `down` add. `chosen` counts from the first of them."""
    experts = len(down)
    is_own = (chosen >= 0) & (chosen < experts)
    # The other pairs are sorted to the end, where no expert's stretch reaches.
    expert_of_pair = jnp.where(is_own, chosen, experts).reshape(-1)
    order = jnp.argsort(expert_of_pair)
    places = jnp.argsort(order).reshape(chosen.shape)
    sizes = (expert_of_pair[:, None] == jnp.arange(experts)).sum(axis=0, dtype=jnp.int32)
    if in_blocks:
        block = block_size(chosen.size, experts)
        # The last block may reach past the last pair.
        order = jnp.pad(order, (0, block))
        outputs = mlps_in_blocks(activation, block, _sort(x, order, places, is_own), sizes, gate_up, down)
    else:
        outputs = _ragged_mlps(activation, _sort(x, order, places, is_own), sizes, gate_up, down)
    return _unsort(outputs, shares, order, places, is_own)


def _ragged_mlps(
    activation: Activation, pairs: jax.Array, sizes: jax.Array, gate_up: jax.Array, down: jax.Array
) -> jax.Array:
    """Runs each expert on its stretch of the pairs, with the grouped product that the TPU's compiler has."""
    product = partial(
        jax.lax.ragged_dot_general,
        group_sizes=sizes,
        ragged_dot_dimension_numbers=BY_EXPERT,
        precision=precision_for(pairs),
    )
    return product(gated(activation, product(pairs, gate_up)), down)


# Sorting and unsorting are each other's gradient. JAX would derive a scatter for both, which is far slower than a
# look-up. `order` has the pair at each sorted place, and `places` has the sorted place of each pair. A grouped product
# may leave anything in the places beyond its last expert, so those are masked with `is_own` wherever they are read.


@jax.custom_vjp
def _sort(x: jax.Array, order: jax.Array, places: jax.Array, is_own: jax.Array) -> jax.Array:
    return x[order // places.shape[1]]


def _sort_backward(saved: tuple[jax.Array, jax.Array], slope: jax.Array) -> tuple[jax.Array, None, None, None]:
    return _sum_by_token(slope, *saved).astype(slope.dtype), None, None, None


_sort.defvjp(lambda x, order, places, is_own: (_sort(x, order, places, is_own), (places, is_own)), _sort_backward)


@jax.custom_vjp
def _unsort(outputs: jax.Array, shares: jax.Array, order: jax.Array, places: jax.Array, is_own: jax.Array) -> jax.Array:
    return _sum_by_token(outputs, places, is_own, shares)


def _unsort_backward(saved: tuple[jax.Array, ...], slope: jax.Array) -> tuple[jax.Array, jax.Array, None, None, None]:
    outputs, shares, order, places, is_own = saved
    by_pair = slope[order // places.shape[1]]
    d_outputs = by_pair * shares.reshape(-1)[order, None]
    d_shares = jnp.where(is_own, (by_pair * outputs).sum(axis=-1)[places], 0)
    return d_outputs.astype(outputs.dtype), d_shares, None, None, None


_unsort.defvjp(lambda *arguments: (_unsort(*arguments), arguments), _unsort_backward)


def _sum_by_token(
    by_pair: jax.Array, places: jax.Array, is_own: jax.Array, shares: jax.Array | None = None
) -> jax.Array:
    """Adds up each token's pairs in float32. The order is that of its choices, so other tokens cannot change a bit."""
    total = jnp.zeros((len(places), by_pair.shape[1]), jnp.float32)
    for choice in range(places.shape[1]):
        part = jnp.where(is_own[:, choice, None], by_pair[places[:, choice]], 0)
        total += part if shares is None else part * shares[:, choice, None]
    return total
