"""Compares the experts' grouped products and their gradients with plain products, on this machine's own devices.

The gap check sees only the forward pass, so nothing else would notice a fault in a kernel of the backward pass.

Every expert here has the same matrices, times a scale of its own. The plain version thus costs no more than the chosen
experts do, and a pair or a gradient that reaches the wrong expert still shows.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from learner.setup import LearnerSetup
from policy.base.routing import UNKNOWN
from policy.experts.mixture import mix
from policy.sharding import constrain, make_mesh, row_shards

PADDING_TOKENS = 3


def experts_error(setup: LearnerSetup, devices: Sequence[jax.Device]) -> float:
    """Returns the largest relative error in the output or a gradient, on one micro-batch with an uneven load."""
    return float(_largest_error(setup, make_mesh(devices, setup.tensor_parallel, setup.expert_parallel)))


@partial(jax.jit, static_argnums=(0, 1))
def _largest_error(setup: LearnerSetup, mesh: Mesh) -> jax.Array:
    arch = setup.model.architecture
    kind = arch.experts
    assert kind
    tokens = (row_shards(mesh), max(setup.micro_batch_tokens, setup.longest_episode))

    def noise(seed: int, *shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), shape)

    # Later experts are chosen more often, and the first is not chosen at all if there are enough others.
    liking = jnp.linspace(0, 2, kind.count).at[0].set(-jnp.inf)
    _, chosen = jax.lax.top_k(noise(0, *tokens, kind.count) + liking, kind.chosen)
    chosen = constrain(chosen.at[:, -PADDING_TOKENS:].set(UNKNOWN), mesh, "rows", None, None)

    def grouped(x: jax.Array, shares: jax.Array, scales: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
        gate_up = constrain((scales[:, None, None] * gate_up).astype(setup.dtype), mesh, "experts", None, "hidden")
        down = constrain((scales[:, None, None] * down).astype(setup.dtype), mesh, "experts", "hidden", None)
        return mix(x.astype(setup.dtype), chosen, shares, gate_up, down, jax.nn.silu, mesh).astype(jnp.float32)

    def plain(x: jax.Array, shares: jax.Array, scales: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
        scale = jnp.where(chosen == UNKNOWN, 0, scales[chosen])[..., None]
        projected = jnp.einsum("rti,oi->rto", x, gate_up, precision="highest")
        gate, up = jnp.split(scale * projected[:, :, None], 2, axis=-1)
        inner = (shares[..., None] * scale * jax.nn.silu(gate) * up).sum(axis=2)
        return jnp.einsum("rti,oi->rto", inner, down, precision="highest")

    inputs = (
        constrain(noise(1, *tokens, arch.hidden), mesh, "rows", None, None),
        jax.nn.softmax(noise(2, *chosen.shape)),
        jnp.linspace(0.5, 1.5, kind.count),
        noise(3, 2 * kind.width, arch.hidden) * arch.hidden**-0.5,
        noise(4, arch.hidden, kind.width) * kind.width**-0.5,
    )
    results = []
    for function in (grouped, plain):
        out, backward = jax.vjp(function, *inputs)
        results.append((out, *backward(noise(5, *out.shape))))
    return constrain(jnp.stack(list(map(_relative_error, *results))).max(), mesh)


def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Returns the error of the worst vector along the last axis. The mean size serves as a floor for a small one's."""
    error, size = (jnp.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
    return (error / jnp.maximum(size, size.mean())).max()
