"""Computes the one loss that all algorithms use, token by token.

    loss = Σ factor · [ -w · min(ρA, clip(ρ)·A) + kl_weight · k3 ] / N

With `clipping=weight`, the first term is -w · clip(ρ) · A · log π instead, and ρ is held constant. N and each token's
factor belong to a whole update (see `examples.py`), so no micro-batch ever normalises by its own size.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from learner.objective import Objective, RatioLevel

type PerToken = Float[Array, "*tokens"]

MAX_SAMPLER_WEIGHT = 2.0
MAX_LOG_RATIO = 20.0


def ratios(
    level: RatioLevel,
    log_ratio: Float[Array, "rows tokens"],
    episode: Int[Array, "rows tokens"],
    real: Bool[Array, "rows tokens"],
    own_gradient: bool = False,
) -> Float[Array, "rows tokens"]:
    """Returns ρ = π / π_old for each token.

    By `level`, that is the token's own ratio, or the geometric mean or the product of the ratios in its episode.
    `episode` gives the number of each token's episode.

    An episode's ratio would give each of its tokens the mean of their advantages. With `own_gradient`, the ratio keeps
    its value, but each token's copy has a gradient only through that token (GSPO-token, Zheng et al. 2025, section
    4.3). Where the advantages are equal, the gradient is the same either way.
    """

    def over_episode(values: jax.Array) -> jax.Array:
        return jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, len(ids))[ids])(jnp.where(real, values, 0), episode)

    if level != "token":
        length = jnp.maximum(over_episode(jnp.ones_like(log_ratio)), 1)
        total = over_episode(log_ratio)
        if own_gradient:
            total = jax.lax.stop_gradient(total) + length * (log_ratio - jax.lax.stop_gradient(log_ratio))
        log_ratio = total / length if level == "sequence" else total
    return jnp.exp(_bounded(log_ratio))


def policy_loss(
    objective: Objective, logprobs: PerToken, ratio: PerToken, advantages: PerToken
) -> tuple[PerToken, Bool[Array, "*tokens"]]:
    """Returns each token's loss before the factor w, and whether the clip took effect on it."""
    clipped = jnp.clip(ratio, 1 - objective.clip_low, 1 + objective.clip_high)
    if objective.clipping == "weight":
        return -jax.lax.stop_gradient(clipped) * advantages * logprobs, clipped != ratio
    takes_effect = clipped * advantages < ratio * advantages
    if objective.dual_clip:
        # Ye et al. 2020. Without this bound, a negative advantage times a large ratio could swamp the update.
        too_large = (advantages < 0) & (ratio > objective.dual_clip)
        clipped = jnp.where(too_large, objective.dual_clip, clipped)
        takes_effect |= too_large
    return -jnp.where(takes_effect, clipped, ratio) * advantages, takes_effect


def sampler_weight(old: PerToken, sampler: PerToken) -> PerToken:
    """Returns w = min(π_old / π_sampler, 2), which corrects for the distribution that the sampler really drew from."""
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(_bounded(old - sampler)), MAX_SAMPLER_WEIGHT))


def k3(logprobs: PerToken, reference: PerToken) -> PerToken:
    """Returns Schulman's estimate of KL(π ‖ reference): exp(y) - y - 1, with y = log reference - log π."""
    log_ratio = _bounded(reference - logprobs)
    return jnp.expm1(log_ratio) - log_ratio


def _bounded(log_ratio: PerToken) -> PerToken:
    # The bound must come before exp, because even a masked infinity makes the gradient 0 × inf.
    return jnp.minimum(log_ratio, MAX_LOG_RATIO)
