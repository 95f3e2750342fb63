"""Prepares the sampler's choice of experts for the learner to replay, and measures the load on the experts."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from learner.examples import Example
from policy.base.metric_names import Metric
from policy.experts.feed_forward import Routed
from policy.sharding import constrain


class Load(NamedTuple):
    """Counts what the layers with experts did with the tokens of one or more micro-batches."""

    tokens: Int[Any, "layers experts"]
    """How many tokens each expert computed."""
    overruled: Int[Any, ""]
    """How many times a token's replayed experts in a layer were others than the learner's router would have chosen."""


def routed_by(example: Example, version: int) -> Example:
    """Returns the example with only the choices that `version` made.

    The gap check needs this for an earlier version, whose tokens did not depend on how a later one routed them.
    """
    routing = example.episode.routing
    if routing is None:
        return example
    if routing.prompt_version != version:
        routing = replace(routing, prompt=routing.prompt[:0])
    if routing.version != version:
        routing = replace(routing, answer=routing.answer[:0])
    return replace(example, episode=replace(example.episode, routing=routing))


def count_load(routed: Routed, experts: int, mesh: Mesh) -> Load:
    """Counts one micro-batch. `routed` is stacked over the layers. Every device gets the counts of all rows."""
    tokens = (routed.chosen[..., None] == jnp.arange(experts)).sum(axis=(1, 2, 3))
    return Load(constrain(tokens, mesh, None, None), constrain(routed.overruled.sum(), mesh))


def load_metrics(loads: list[Load], chosen: int, replays: bool) -> dict[str, float]:
    """Returns a step's metrics from the loads of its micro-batches. Each token has `chosen` experts in a layer."""
    tokens = np.sum([load.tokens for load in loads], axis=0, dtype=np.int64)
    metrics: dict[str, float] = {
        Metric.EXPERTS_MAX_LOAD: float(np.mean(tokens.max(axis=1) / tokens.mean(axis=1))),
        Metric.EXPERTS_UNUSED: float(np.mean(tokens == 0)),
    }
    if replays:
        metrics[Metric.EXPERTS_OVERRULED] = sum(int(load.overruled) for load in loads) * chosen / int(tokens.sum())
    return metrics
