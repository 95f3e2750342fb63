"""Chooses each token's experts, and the weights with which their outputs are added up."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from policy.base.routing import UNKNOWN
from policy.sharding import sharding

type Chosen = Int[Array, "rows tokens chosen"]
type Shares = Float[Array, "rows tokens chosen"]


def route(
    logits: Float[Array, "rows tokens experts"],
    count: int,
    normalised: bool,
    mesh: Mesh,
    replayed: Chosen | None = None,
) -> tuple[Chosen, Shares, Bool[Array, "rows tokens"]]:
    """Returns each token's `count` experts, and their probabilities, which add up to 1 if they are `normalised`.

    Where `replayed` names a token's experts, they are taken instead of the likeliest. Their probabilities still come
    from `logits`, so the router gets a gradient. The third result says for which tokens that changed the choice.
    """
    # Outside a shard_map, XLA would gather the logits of all rows on every device for top_k.
    rows = sharding(mesh, ["rows"], [len(logits)]).spec
    top = jax.shard_map(lambda own: jax.lax.top_k(own, count)[1], mesh=mesh, in_specs=rows, out_specs=rows)
    likeliest = top(jax.lax.stop_gradient(logits))
    chosen = likeliest
    if replayed is not None:
        chosen = jnp.where((replayed != UNKNOWN).all(axis=-1, keepdims=True), replayed, likeliest)
    shares = jax.nn.softmax(_pick(logits, chosen)) if normalised else _pick(jax.nn.softmax(logits), chosen)
    is_among_likeliest = (chosen[..., None] == likeliest[..., None, :]).any(axis=-1)
    return chosen, shares, ~is_among_likeliest.all(axis=-1)


def _pick(values: Float[Array, "rows tokens experts"], chosen: Chosen) -> Shares:
    """Returns the chosen experts' values. The gradient of a look-up would be a scatter, which is slow on a TPU."""
    is_chosen = chosen[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_chosen, values[..., None, :], 0).sum(axis=-1)
