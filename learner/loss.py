"""The objective, token by token.

    loss = Σ [ -w · min(ρA, clip(ρ, 0.8, 1.2) · A) + kl_weight · k3 ] / N

The sum and N both run over all of the step's completion tokens (Yu et al. 2025, DAPO), so the caller
divides, and no micro-batch ever normalises by its own size.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type PerToken = Float[Array, "*tokens"]

CLIP_RANGE = (0.8, 1.2)
MAX_SAMPLER_WEIGHT = 2.0
MAX_LOG_RATIO = 20.0


def policy_loss(logprobs: PerToken, old: PerToken, sampler: PerToken, advantages: PerToken) -> PerToken:
    """ρ = π / π_old, and w = min(π_old / π_sampler, 2) corrects for what the sampler really drew from."""
    ratio = jnp.exp(_bounded(logprobs - old))
    weight = jax.lax.stop_gradient(jnp.minimum(jnp.exp(_bounded(old - sampler)), MAX_SAMPLER_WEIGHT))
    return -weight * jnp.minimum(ratio * advantages, jnp.clip(ratio, *CLIP_RANGE) * advantages)


def k3(logprobs: PerToken, reference: PerToken) -> PerToken:
    """Schulman's estimator of KL(π ‖ reference): exp(y) - y - 1, with y = log reference - log π."""
    log_ratio = _bounded(reference - logprobs)
    return jnp.expm1(log_ratio) - log_ratio


def _bounded(log_ratio: PerToken) -> PerToken:
    # Before exp, not after: a masked infinity still makes the gradient 0 × inf.
    return jnp.minimum(log_ratio, MAX_LOG_RATIO)
