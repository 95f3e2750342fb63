"""Applies AdamW (Loshchilov and Hutter 2019) to float32 master weights, and schedules its learning rate."""

import math
from typing import TypedDict

import jax
import jax.numpy as jnp
import optax

from learner.config import OptimizerConfig
from policy.decoder import Weights
from policy.parameters import Parameter


class State(TypedDict):
    """The learner's state. It is plain dictionaries, so that a checkpoint does not depend on Optax's nesting."""

    weights: Weights
    mu: Weights
    nu: Weights
    count: jax.Array


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Returns the rate of `step`, which counts from 1 to `steps`. It is never 0, so no step's episodes are wasted."""
    exact_warmup = config.warmup_steps * steps if config.warmup_steps < 1 else config.warmup_steps
    # Without the rounding, 0.07 × 100 would be a little over 7, and would come to 8 steps.
    warmup = math.ceil(round(exact_warmup, ndigits=6))
    if step <= warmup:
        return config.learning_rate * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * left[config.schedule]


def apply_gradient(
    table: list[Parameter], config: OptimizerConfig, state: State, gradient: Weights, rate: jax.Array | float
) -> tuple[State, jax.Array]:
    """Returns the next state and the gradient's norm before clipping. If the norm is not finite, nothing changes."""
    norm = optax.tree.norm(gradient)
    most = config.max_grad_norm
    clipped = optax.tree.scale(most / jnp.maximum(norm, most), gradient) if most else gradient
    decayed = {p.key: (config.decay_all or len(p.shape) > 1) and not p.row.frozen for p in table}
    adamw = optax.adamw(
        rate, config.beta1, config.beta2, config.epsilon, weight_decay=config.weight_decay, mask=decayed
    )
    moments = optax.tree.set(adamw.init(state["weights"]), mu=state["mu"], nu=state["nu"], count=state["count"])
    updates, moments = adamw.update(clipped, moments, state["weights"])
    updated = State(
        weights=optax.apply_updates(state["weights"], updates),
        mu=optax.tree.get(moments, "mu"),
        nu=optax.tree.get(moments, "nu"),
        count=optax.tree.get(moments, "count"),
    )
    return optax.tree.where(jnp.isfinite(norm), updated, state), norm
