"""Computes the feed-forward of a layer that has experts."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from policy.base.routing import UNKNOWN, choice_dtype
from policy.experts.mixture import mix
from policy.experts.router import Chosen, route
from policy.families.architecture import Architecture
from policy.families.kinds import Experts, ExpertsBesideMlp, Mlp
from policy.layer import ACTIVATIONS, Hidden, LayerWeights, mlp
from policy.products import linear

type IsReal = Bool[Array, "rows tokens"]


class Routed(NamedTuple):
    """What a layer reports about its choice of experts. The decoder stacks these along a first axis of layers."""

    chosen: Chosen
    """The experts that computed each token. Padding has `UNKNOWN`."""
    overruled: IsReal
    """Whether a token's replayed experts are others than the router would have chosen."""


def unknown_choices(arch: Architecture, *shape: int) -> Int[np.ndarray, "*shape layers chosen"]:
    """Returns room for the choices of an array of tokens with this shape."""
    assert arch.experts
    layers = sum(kind.feed_forward.routes for kind in arch.kinds)
    return np.full((*shape, layers, arch.experts.chosen), UNKNOWN, choice_dtype(arch.experts.count))


def experts(
    kind: Experts,
    w: LayerWeights,
    x: Hidden,
    is_real: IsReal | None,
    replayed: Chosen | None,
    router_input: Hidden | None = None,
    scales: Float[Array, " experts"] | None = None,
) -> tuple[Hidden, Routed]:
    """Returns the weighted sum of each token's experts. Padding, where `is_real` is false, passes through none.

    The router reads `router_input` if there is one, and `x` otherwise. `scales` multiply each expert's output.
    """
    # The logits are float32, since in bfloat16 many would be equal.
    logits = linear(x if router_input is None else router_input, w["router"], w.mesh, jnp.float32)
    chosen, shares, overruled = route(logits, kind.chosen, kind.normalised, w.mesh, replayed)
    if scales is not None:
        shares *= scales.astype(jnp.float32)[chosen]
    if is_real is not None:
        chosen = jnp.where(is_real[..., None], chosen, UNKNOWN)
    out = mix(x, chosen, shares, w["experts_gate_up"], w["experts_down"], ACTIVATIONS[kind.activation], w.mesh)
    if kind.shared_width:
        out += _shared_expert(kind, w, x)
    return out, Routed(chosen, overruled)


def experts_beside_mlp(
    kind: ExpertsBesideMlp, w: LayerWeights, x: Hidden, is_real: IsReal | None, replayed: Chosen | None
) -> tuple[Hidden, Routed]:
    """Computes Gemma 4's mixture. `x` is not normed yet, since the MLP, the router and the experts each have a norm."""
    shared = mlp(Mlp(kind.shared_width, kind.activation), w, w.norm(x, "mlp_norm"))
    router_input = w.norm(x, "router_norm") * w.arch.hidden**-0.5
    only_routed = replace(kind, shared_width=0)
    out, routed = experts(
        only_routed, w, w.norm(x, "experts_norm"), is_real, replayed, router_input, w["expert_scales"]
    )
    return w.norm(shared, "shared_output_norm") + w.norm(out, "experts_output_norm"), routed


def _shared_expert(kind: Experts, w: LayerWeights, x: Hidden) -> Hidden:
    inner = ACTIVATIONS[kind.activation](w.project(x, "shared_gate", "mlp")) * w.project(x, "shared_up", "mlp")
    return jax.nn.sigmoid(w.project(x, "shared_share", None)) * w.project(inner, "shared_down", None)
