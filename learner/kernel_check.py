"""Compares the learner's attention kernel with plain attention, forwards and backwards, for `paceline doctor`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from learner.examples import Example
from learner.packing import pack
from learner.setup import LearnerSetup
from policy.attention import Kernel, RowShape, Spans, choose_kernel, packed_attention, row_shape
from policy.base.episodes import Episode, Group, Prompt
from policy.families.kinds import Attention
from policy.layer import Heads
from policy.sharding import constrain, make_mesh, place, row_shards, sharding

QUERIES_AT_ONCE = 256
PROMPT, PADDING = -1, -2
"""These take the place of an answer's number for the tokens that belong to no answer."""


class Owners(NamedTuple):
    """Says for each token where its prompt starts, the number of its answer, and its position in its episode."""

    prompt: Int[Any, "rows tokens"]
    answer: Int[Any, "rows tokens"]
    position: Int[Any, "rows tokens"]


def attention_error(setup: LearnerSetup, devices: Sequence[jax.Device]) -> tuple[Kernel, float]:
    """Returns the kernel that a run would use, and its largest relative error in the output or a gradient.

    The error is that of the worst token. The kernel runs on a row with the longest episode and as much of its group
    as fits, and on a row with several groups of uneven answers. It does so for each size of head and each window that
    the model's layers have.
    """
    mesh = make_mesh(devices, setup.tensor_parallel, setup.expert_parallel)
    kernel = choose_kernel(mesh, setup.model.architecture, setup.dtype)
    longest, answer = setup.longest_episode, setup.max_new_tokens
    shape = row_shape(kernel, setup.micro_batch_tokens, longest, longest, setup.longest_group)
    rows = row_shards(mesh)
    prompt, group_size = longest - answer, setup.rl.group_size
    longest_group = _group(prompt, answers=[answer] * group_size)
    uneven_groups = [
        *_group(prompt=7, answers=[3, 9, 5]),
        *_group(prompt=4, answers=[6, 2]),
        *_group(math.ceil(prompt / 2), answers=[math.ceil(answer / part) for part in range(group_size, 0, -1)]),
    ]

    attentions = setup.model.architecture.attentions
    kinds = {(kind.heads, kind.kv_heads, kind.head_size, kind.window): kind for kind in attentions}

    errors = []
    for examples in (longest_group, uneven_groups):
        batch = next(pack(examples, shape, rows=1))
        # Every row is the same, so that every device is tried.
        inputs = jax.tree.map(lambda x: np.repeat(x, rows, axis=0), (batch.spans, _owners(batch.spans, shape)))
        inputs = place(inputs, sharding(mesh, ["rows"], [rows]))
        errors += [float(_largest_error(setup, kind, mesh, shape, *inputs)) for kind in kinds.values()]
    return kernel, float(np.max(errors, initial=0))


def _group(prompt: int, answers: list[int]) -> list[Example]:
    """Returns the examples of a group whose prompt and answers have these lengths."""
    episodes = tuple(Episode([0] * length, [0.0] * length, 0, "length") for length in answers)
    group = Group(0, Prompt((0,) * prompt, "", ""), episodes)
    return [Example(group, episode, advantage=1) for episode in episodes]


def _owners(spans: Spans, shape: RowShape) -> Owners:
    prompt, answer, position = np.full((3, 1, shape.tokens), PADDING, np.int32)
    for number, own in enumerate(zip(*(column[0] for column in spans), strict=True)):
        prompt_start, prompt_length, answer_start, answer_length = own
        for start, length, owner in (prompt_start, prompt_length, PROMPT), (answer_start, answer_length, number):
            prompt[0, start : start + length] = prompt_start
            answer[0, start : start + length] = owner
            position[0, start : start + length] = np.arange(length) + (0 if owner == PROMPT else prompt_length)
    return Owners(prompt, answer, position)


def _plain_attention(window: int | None, owners: Owners, q: Heads, k: Heads, v: Heads) -> jax.Array:
    """Computes attention on one row, in float32 and with an explicit mask."""
    prompt, answer, position = owners
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    at = jnp.arange(len(q))

    @jax.checkpoint
    def attend(query: jax.Array) -> jax.Array:
        visible = (at <= query) & (prompt == prompt[query]) & ((answer == PROMPT) | (answer == answer[query]))
        if window:
            visible &= position[query] - position < window
        scores = jnp.einsum("hd,shd->hs", q[query], k, precision="highest") * q.shape[-1] ** -0.5
        return jnp.einsum("hs,shd->hd", jax.nn.softmax(scores, where=visible), v, precision="highest")

    return jax.lax.map(attend, at, batch_size=QUERIES_AT_ONCE)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _largest_error(
    setup: LearnerSetup, kind: Attention, mesh: Mesh, shape: RowShape, spans: Spans, owners: Owners
) -> jax.Array:
    real = owners.answer != PADDING

    def noise(seed: int, heads: int) -> Heads:
        values = jax.random.normal(jax.random.key(seed), (*real.shape, heads, kind.head_size), setup.dtype)
        return constrain(jnp.where(real[..., None, None], values, 0), mesh, "rows", None, "heads", None)

    q, k, v, slope = map(noise, range(4), (kind.heads, kind.kv_heads, kind.kv_heads, kind.heads))
    attend = packed_attention(spans, shape, mesh)
    out, backward = jax.vjp(lambda q, k, v: attend(q, k, v, None, kind.window)[0], q, k, v)
    ours = out, *backward(slope)

    q, k, v, slope = (x.astype(jnp.float32) for x in (q, k, v, slope))
    out, backward = jax.vjp(partial(jax.vmap(partial(_plain_attention, kind.window)), owners), q, k, v)
    plain = out, *backward(slope)

    def relative_error(actual: Heads, expected: Heads) -> jax.Array:
        error, size = (jnp.sqrt(jnp.square(x).sum((2, 3))) for x in (actual - expected, expected))
        # A token's own size may be 0, as the first query's gradient is, so the mean size serves as a floor.
        return jnp.where(real, error / jnp.maximum(size, size.mean(where=real)), 0).max()

    return constrain(jnp.stack(list(map(relative_error, ours, plain))).max(), mesh)
