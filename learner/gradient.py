"""Computes one micro-batch's part of an update's gradient."""

from collections.abc import Callable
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
from learner.replay import Load, count_load
from learner.setup import head_chunk, keeps_logits
from policy.attention import RowShape, packed_attention, packed_lineage
from policy.base.config import Dtype, Lora
from policy.base.routing import Choices
from policy.decoder import Decoder, Weights
from policy.deltanet import packed_recurrence
from policy.experts.feed_forward import unknown_choices
from policy.families.architecture import Architecture
from policy.parameters import trained
from policy.sharding import constrain, is_on_cpu, row_shards, stacked_shardings

type Loss[T] = Callable[[Weights], tuple[jax.Array, T]]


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
    replays: bool = False
    """Whether a micro-batch says which experts the policy must use."""
    rows_per_shard: int = 1
    has_teacher: bool = False
    """Whether the tokens of one episode may differ in their advantages."""

    @property
    def rows(self) -> int:
        """The number of rows in a micro-batch."""
        return self.rows_per_shard * row_shards(self.mesh)

    @property
    def unrouted(self) -> Choices | None:
        """The routing of an empty row, if rows have any."""
        return unknown_choices(self.arch, self.shape.tokens) if self.replays else None


class Sums(NamedTuple):
    """Sums over the completion tokens of a micro-batch."""

    loss: jax.Array
    kl: jax.Array
    clipped: jax.Array
    gap: jax.Array
    tokens: jax.Array


def target_logprobs(program: Program, weights: Weights, batch: MicroBatch) -> tuple[jax.Array, Load | None]:
    """Runs the decoder on a micro-batch, and returns the logprob of each target and the load on any experts."""
    decoder = Decoder(program.arch, program.mesh, program.dtype, weights)
    attend = packed_attention(batch.spans, program.shape, program.mesh)
    recur = packed_recurrence(packed_lineage(batch.spans, program.shape.tokens), program.mesh)
    # A row is filled from its start.
    filled = (batch.spans.answer_start + batch.spans.answer_length).max(axis=1, keepdims=True)
    is_real = jnp.arange(program.shape.tokens) < filled
    routing = None if batch.routing is None else jnp.moveaxis(batch.routing, 2, 0)
    hidden, _, routed = decoder(
        batch.tokens, batch.positions, attend, remat=program.remat, routing=routing, is_real=is_real, recur=recur
    )
    targets = batch.targets
    platform = program.mesh.devices.flat[0].platform
    logprobs = token_logprobs(
        jnp.take_along_axis(hidden, targets.source[..., None], axis=1),
        decoder.head,
        targets.token,
        targets.real.sum(axis=1).max(),
        mesh=program.mesh,
        temperature=program.temperature,
        logit_cap=program.arch.logit_cap,
        chunk=head_chunk(platform),
        keeps_logits=keeps_logits(program.arch, platform, program.rows_per_shard * program.shape.tokens),
    )
    experts = program.arch.experts
    load = count_load(routed, experts.count, program.mesh) if experts else None
    return constrain(logprobs, program.mesh, "rows", None), load


def policy_logprobs(
    program: Program, weights: Weights, reference: Weights | None, batch: MicroBatch
) -> tuple[jax.Array, Load | None]:
    """Returns the logprobs under the policy. With LoRA, `weights` are the adapters and `reference` is their base."""
    if reference and program.lora:
        weights = beside(reference, weights, program.lora)
    return target_logprobs(program, weights, batch)


@jax.jit(static_argnums=0)
def measure(program: Program, weights: Weights, reference: Weights | None, batch: MicroBatch) -> jax.Array:
    """Returns the policy's logprobs. Every device gets those of all rows, so that each rank can read them."""
    logprobs, _ = policy_logprobs(program, weights, reference, batch)
    return constrain(logprobs, program.mesh, None, None)


@jax.jit(static_argnums=0, donate_argnums=1)
def accumulate(
    program: Program, gradient: Weights, weights: Weights, reference: Weights | None, batch: MicroBatch, total: float
) -> tuple[Weights, Sums, jax.Array, Load | None]:
    """Adds a micro-batch's gradient to `gradient`. `total` is the N of the whole update.

    It returns the new gradient, the micro-batch's sums, log π_old in the form that `measure` gives, and the load on
    any experts.
    """
    targets, objective = batch.targets, program.objective

    def loss_of(weights: Weights) -> tuple[jax.Array, tuple[Sums, jax.Array, Load | None]]:
        logprobs, load = policy_logprobs(program, weights, reference, batch)
        old = jnp.where(jnp.isnan(targets.old), jax.lax.stop_gradient(logprobs), targets.old)
        ratio = ratios(objective.ratio_level, logprobs - old, targets.episode, targets.real, program.has_teacher)
        loss, clipped = policy_loss(objective, logprobs, ratio, targets.advantage)
        loss = loss * sampler_weight(old, targets.sampler_logprob)
        kl = jnp.zeros_like(old)
        if reference and objective.kl_weight:
            # The reference is another model, and chooses its own experts.
            reference_logprobs, _ = target_logprobs(program, reference, batch._replace(routing=None))
            kl = k3(logprobs, reference_logprobs)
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
        return sums.loss / total, (sums, constrain(old, program.mesh, None, None), load)

    add_gradient = add_in_place if is_on_cpu(program.mesh) else add_afterwards
    gradient, (sums, old, load) = add_gradient(gradient, loss_of, weights)
    where = stacked_shardings(trained(program.arch, program.lora), program.mesh)
    return jax.lax.with_sharding_constraint(gradient, where), sums, old, load


def add_afterwards[T](gradient: Weights, loss_of: Loss[T], weights: Weights) -> tuple[Weights, T]:
    """Returns `gradient` plus the loss's gradient, and what the loss returns beside its value."""
    addition, others = jax.grad(loss_of, has_aux=True)(weights)
    return jax.tree.map(jnp.add, gradient, addition), others


def add_in_place[T](gradient: Weights, loss_of: Loss[T], weights: Weights) -> tuple[Weights, T]:
    """Returns the same as `add_afterwards`, but each layer adds to `gradient` as the backward pass reaches it.

    On a CPU, XLA maps a program's buffers anew for each call, so a second gradient costs time as well as memory.
    """
    loss, backward, others = jax.vjp(loss_of, weights, has_aux=True)
    sums = jax.tree.map(jax.new_ref, gradient)
    backward.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), others
