"""Computes one micro-batch's part of an update's gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from learner.logprobs import token_logprobs
from learner.lora import beside
from learner.loss import k3, policy_loss, ratios, sampler_weight
from learner.objective import Objective
from learner.packing import MicroBatch
from policy.attention import RowShape, packed_attention
from policy.base.config import Dtype, Lora
from policy.decoder import Decoder, Weights
from policy.families.architecture import Architecture
from policy.parameters import trained
from policy.sharding import constrain, stacked_shardings

# The output head takes this many tokens of a row at once. Accelerators need large products to stay busy, while a CPU
# gains more from skipping padding.
CPU_HEAD_CHUNK = 64
ACCELERATOR_HEAD_CHUNK = 1024


@dataclass(frozen=True)
class Program:
    """Everything that is fixed when the gradient is compiled."""

    arch: Architecture
    mesh: Mesh
    dtype: Dtype
    shape: RowShape
    temperature: float
    objective: Objective
    remat: bool
    lora: Lora | None = None


class Sums(NamedTuple):
    """Sums over the completion tokens of a micro-batch."""

    loss: jax.Array
    kl: jax.Array
    clipped: jax.Array
    gap: jax.Array
    tokens: jax.Array


def target_logprobs(program: Program, weights: Weights, batch: MicroBatch) -> jax.Array:
    """Runs the decoder on a micro-batch, and returns the logprob of each target."""
    decoder = Decoder(program.arch, program.mesh, program.dtype, weights)
    attend = packed_attention(batch.spans, program.shape, program.mesh)
    hidden = decoder(batch.tokens, batch.positions, attend, remat=program.remat).hidden
    targets = batch.targets
    on_cpu = program.mesh.devices.flat[0].platform == "cpu"
    logprobs = token_logprobs(
        jnp.take_along_axis(hidden, targets.source[..., None], axis=1),
        decoder.head,
        targets.token,
        targets.real.sum(axis=1).max(),
        mesh=program.mesh,
        temperature=program.temperature,
        logit_cap=program.arch.logit_cap,
        chunk=CPU_HEAD_CHUNK if on_cpu else ACCELERATOR_HEAD_CHUNK,
    )
    return constrain(logprobs, program.mesh, "rows", None)


def policy_logprobs(program: Program, weights: Weights, reference: Weights | None, batch: MicroBatch) -> jax.Array:
    """Returns the logprobs under the policy. With LoRA, `weights` are the adapters and `reference` is their base."""
    if reference and program.lora:
        weights = beside(reference, weights, program.lora)
    return target_logprobs(program, weights, batch)


@jax.jit(static_argnums=0)
def measure(program: Program, weights: Weights, reference: Weights | None, batch: MicroBatch) -> jax.Array:
    """Returns the policy's logprobs. Every device gets those of all rows, so that each rank can read them."""
    return constrain(policy_logprobs(program, weights, reference, batch), program.mesh, None, None)


@jax.jit(static_argnums=0, donate_argnums=1)
def accumulate(
    program: Program, gradient: Weights, weights: Weights, reference: Weights | None, batch: MicroBatch, total: float
) -> tuple[Weights, Sums, jax.Array]:
    """Adds a micro-batch's gradient to `gradient`. `total` is the N of the whole update.

    It returns the new gradient, the micro-batch's sums, and log π_old in the form that `measure` gives.
    """
    targets, objective = batch.targets, program.objective

    def loss_of(weights: Weights) -> tuple[jax.Array, tuple[Sums, jax.Array]]:
        logprobs = policy_logprobs(program, weights, reference, batch)
        old = jnp.where(jnp.isnan(targets.old), jax.lax.stop_gradient(logprobs), targets.old)
        ratio = ratios(objective.ratio_level, logprobs - old, targets.episode, targets.real)
        loss, clipped = policy_loss(objective, logprobs, ratio, targets.advantage)
        loss = loss * sampler_weight(old, targets.sampler_logprob)
        kl = jnp.zeros_like(old)
        if reference and objective.kl_weight:
            kl = k3(logprobs, target_logprobs(program, reference, batch))
            weight = ratios("token", logprobs - old, targets.episode, targets.real) if objective.kl_times_ratio else 1
            loss += objective.kl_weight * kl * weight
        gap = jnp.abs(old - targets.sampler_logprob)
        sums = Sums(
            loss=(loss * targets.factor).sum(where=targets.real),
            kl=kl.sum(where=targets.real),
            clipped=clipped.sum(where=targets.real),
            gap=gap.sum(where=targets.real),
            tokens=targets.real.sum(),
        )
        return sums.loss / total, (sums, constrain(old, program.mesh, None, None))

    addition, (sums, old) = jax.grad(loss_of, has_aux=True)(weights)
    where = stacked_shardings(trained(program.arch, program.lora), program.mesh)
    return jax.lax.with_sharding_constraint(jax.tree.map(jnp.add, gradient, addition), where), sums, old
