"""One micro-batch's share of a step's gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from learner.logprobs import token_logprobs
from learner.loss import k3, policy_loss
from learner.packing import MicroBatch
from policy.architecture import Architecture
from policy.attention import RowShape, packed_attention
from policy.config import Dtype
from policy.decoder import Decoder, Weights
from policy.sharding import stacked_shardings


@dataclass(frozen=True)
class Program:
    """All that is fixed when the gradient is compiled."""

    arch: Architecture
    mesh: Mesh
    dtype: Dtype
    shape: RowShape
    temperature: float
    kl_weight: float
    remat: bool


class Sums(NamedTuple):
    """Over a micro-batch's completion tokens."""

    loss: jax.Array
    kl: jax.Array
    gap: jax.Array
    tokens: jax.Array
    on_policy_gap: jax.Array
    on_policy_tokens: jax.Array


def target_logprobs(program: Program, weights: Weights, batch: MicroBatch) -> jax.Array:
    decoder = Decoder(program.arch, program.mesh, program.dtype, weights)
    attend = packed_attention(batch.spans, program.shape, program.mesh)
    hidden, _ = decoder(batch.tokens, batch.positions, attend, remat=program.remat)
    targets = batch.targets
    return token_logprobs(
        jnp.take_along_axis(hidden, targets.source[..., None], axis=1),
        decoder.head,
        targets.token,
        targets.real.sum(axis=1).max(),
        mesh=program.mesh,
        temperature=program.temperature,
        # Accelerators need large products to stay busy; a CPU gains more from skipping padding.
        chunk=64 if program.mesh.devices.flat[0].platform == "cpu" else 1024,
    )


@jax.jit(static_argnums=0, donate_argnums=1)
def accumulate(
    program: Program, gradient: Weights, weights: Weights, reference: Weights | None, batch: MicroBatch, total: float
) -> tuple[Weights, Sums]:
    """Adds the batch's share to `gradient`. `total` is N, the completion tokens of the whole step."""
    targets = batch.targets

    def objective(weights: Weights) -> tuple[jax.Array, Sums]:
        logprobs = target_logprobs(program, weights, batch)
        # With one update a step, the learner at the start of the step is the learner now.
        old = jax.lax.stop_gradient(logprobs)
        kl = jnp.zeros_like(old) if reference is None else k3(logprobs, target_logprobs(program, reference, batch))
        loss = policy_loss(logprobs, old, targets.sampler_logprob, targets.advantage) + program.kl_weight * kl
        gap = jnp.abs(old - targets.sampler_logprob)
        sums = Sums(
            loss=loss.sum(where=targets.real),
            kl=kl.sum(where=targets.real),
            gap=gap.sum(where=targets.real),
            tokens=targets.real.sum(),
            on_policy_gap=gap.sum(where=targets.on_policy),
            on_policy_tokens=targets.on_policy.sum(),
        )
        return sums.loss / total, sums

    share, sums = jax.grad(objective, has_aux=True)(weights)
    gradient = jax.tree.map(jnp.add, gradient, share)
    return jax.lax.with_sharding_constraint(gradient, stacked_shardings(program.arch, program.mesh)), sums
