"""Computes attention within packed rows, on each platform's own kernel.

A row holds each prompt once, followed by the answers that share it. `Spans` says where they lie, and
is the only description of the mask. XLA turns it into a dense mask, and `policy/splash.py` into two
passes of the TPU's kernel. cuDNN cannot express a shared prompt, so for it q, k and v are spread into
one plain causal sequence for each episode, and the result is gathered back. Merging prompt and answer
attention by their logsumexp would avoid that copy, but cuDNN's backward pass silently drops the
logsumexp's gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int

from policy.base.config import Dtype
from policy.cudnn import CUDNN_ALIGNMENT, fits_cudnn
from policy.decoder_layer import Attend
from policy.delta_rule import Lineage
from policy.families.architecture import Architecture
from policy.layer import Heads
from policy.products import einsum
from policy.sharding import row_axes

type Kernel = Literal["xla", "splash", "cudnn"]

CUDNN_SPREAD = 4
"""How many times longer a row may get when each of its episodes is given its own copy of the prompt."""
CUDNN_SHORTEST_SEQUENCE = 128


class Spans(NamedTuple):
    """Says where each episode lies in its row. Episodes are in their tokens' order; unused slots have lengths of 0."""

    prompt_start: Int[Any, "rows episodes"]
    prompt_length: Int[Any, "rows episodes"]
    answer_start: Int[Any, "rows episodes"]
    answer_length: Int[Any, "rows episodes"]


@dataclass(frozen=True)
class RowShape:
    """Says how much one packed row may hold. Each distinct shape is one compilation."""

    kernel: Kernel
    tokens: int
    episodes: int
    longest: int
    """The most tokens in one episode, with its prompt."""
    longest_group: int
    """The most tokens in one prompt and the answers that share it."""


def choose_kernel(mesh: Mesh, arch: Architecture, dtype: Dtype) -> Kernel:
    """Returns the attention kernel for the mesh's platform.

    It does not ask for the default backend, which is the CPU when compiling for other hardware.
    """
    platform = mesh.devices.flat[0].platform
    if platform == "tpu":
        return "splash"
    return "cudnn" if platform == "gpu" and fits_cudnn(arch, dtype) else "xla"


def row_shape(
    kernel: Kernel, tokens: int, longest_possible: int, longest_present: int, longest_group: int | None = None
) -> RowShape:
    """Returns the shape of a row of `tokens`, or of a longer row if the run's longest possible episode needs it.

    `longest_group` is the most tokens that a prompt and all its answers can have. It spares splash some idle steps.
    """
    tokens = max(tokens, longest_possible)
    if kernel == "splash":
        return RowShape(kernel, tokens, tokens, longest_possible, min(longest_group or tokens, tokens))
    if kernel == "cudnn":
        # Every episode is padded to `longest`, so it follows the step's real lengths, in powers of two.
        power_of_two = 1 << (longest_present - 1).bit_length()
        longest = min(max(CUDNN_SHORTEST_SEQUENCE, power_of_two), _round_up(longest_possible, CUDNN_ALIGNMENT))
        episodes = math.ceil(CUDNN_SPREAD * tokens / longest)
        return RowShape(kernel, tokens, episodes, longest, tokens)
    return RowShape(kernel, tokens, tokens, longest_possible, tokens)


def packed_attention(spans: Spans, shape: RowShape, mesh: Mesh) -> Attend:
    """Returns the attention function for these rows. What depends on `spans` alone is computed once for all layers."""
    if shape.kernel == "splash":
        return _packed_splash(spans, shape, mesh)
    owner, in_prompt, in_answer = jax.vmap(partial(_locate, shape.tokens))(spans)
    if shape.kernel == "xla":
        visible = jax.vmap(_dense_mask)(spans, owner, in_prompt, in_answer)

        def attend_densely(q: Heads, k: Heads, v: Heads, cache: Any, window: int | None) -> tuple[Heads, Any]:
            if not window or window >= shape.longest:
                return masked_attention(q, k, v, visible), cache
            position = jax.vmap(_positions)(spans, owner, in_prompt)
            is_near = position[:, :, None] - position[:, None, :] < window
            return masked_attention(q, k, v, visible & is_near), cache

        return attend_densely

    source, back = jax.vmap(partial(_spread, shape))(spans, owner, in_prompt, in_answer)
    return _on_each_device(
        partial(_cudnn, shape), (source, back, spans.prompt_length + spans.answer_length), shape, mesh
    )


def packed_lineage(spans: Spans, tokens: int) -> Lineage:
    """Returns where each token's prompt and answer begin, in rows this long. A padding token is a prompt by itself."""

    def of_row(spans: Spans) -> Lineage:
        owner, in_prompt, in_answer = _locate(tokens, spans)
        prompt_start = jnp.where(in_prompt | in_answer, spans.prompt_start[owner], jnp.arange(tokens))
        return Lineage(prompt_start, jnp.where(in_answer, spans.answer_start[owner], prompt_start))

    return jax.vmap(of_row)(spans)


def masked_attention(
    q: Heads, k: Heads, v: Heads, visible: Bool[Array, "rows queries keys"], kv_axes: str = "rskh"
) -> Heads:
    """Computes plain attention. `kv_axes` orders the axes of `k` and `v`: rows, keys (s), KV heads and head size."""
    rows, queries, _, head_size = q.shape
    kv_heads = k.shape[kv_axes.index("k")]
    # The queries of all heads that share a KV head form one axis (q). XLA then never has to transpose the scores.
    by_head = q.swapaxes(1, 2).reshape(rows, kv_heads, -1, head_size)
    scores = einsum(f"rkqh,{kv_axes}->rkqs", by_head, k, jnp.float32) * head_size**-0.5
    is_visible = jnp.tile(visible, (1, q.shape[2] // kv_heads, 1))[:, None]
    scores = jnp.where(is_visible, scores, jnp.finfo(jnp.float32).min)
    # The softmax's division comes after the product, so the backward pass keeps one array of scores and not two.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    out = einsum(f"rkqs,{kv_axes}->rkqh", weights.astype(v.dtype), v, jnp.float32) / weights.sum(-1, keepdims=True)
    return out.astype(q.dtype).reshape(rows, -1, queries, head_size).swapaxes(1, 2)


def _locate(tokens: int, spans: Spans) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns, for each token of a row, the first episode that holds it, and whether it is in a prompt or an answer."""
    at = jnp.arange(tokens)
    ends = jnp.where(spans.prompt_length > 0, spans.answer_start + spans.answer_length, tokens)
    owner = jnp.minimum(jnp.searchsorted(ends, at, side="right"), len(ends) - 1)
    own = Spans(*(column[owner] for column in spans))
    return owner, _within(at, own.prompt_start, own.prompt_length), _within(at, own.answer_start, own.answer_length)


def _dense_mask(spans: Spans, owner: jax.Array, in_prompt: jax.Array, in_answer: jax.Array) -> jax.Array:
    """Returns which keys each query may see: its own episode's prompt and answer, up to the query itself."""
    at = jnp.arange(len(owner))
    own = Spans(*(column[owner, None] for column in spans))
    same_episode = _within(at, own.prompt_start, own.prompt_length) | _within(at, own.answer_start, own.answer_length)
    return same_episode & (at <= at[:, None]) & (in_prompt | in_answer)[:, None]


def _positions(spans: Spans, owner: jax.Array, in_prompt: jax.Array) -> jax.Array:
    """Returns each token's position in its episode."""
    own = Spans(*(column[owner] for column in spans))
    return jnp.arange(len(owner)) - jnp.where(in_prompt, own.prompt_start, own.answer_start - own.prompt_length)


def _on_each_device(kernel: Callable[..., Heads], layout: Any, shape: RowShape, mesh: Mesh) -> Attend:
    """Returns attention that calls `kernel(window, q, k, v, layout)` with each device's own rows and heads."""
    rows, by_head = PartitionSpec(row_axes(mesh)), PartitionSpec(row_axes(mesh), None, "tensor")

    def attend(q: Heads, k: Heads, v: Heads, cache: Any, window: int | None) -> tuple[Heads, Any]:
        # A window that holds the longest episode hides nothing.
        window = window if window and window < shape.longest else None
        in_specs = (by_head, by_head, by_head, rows)
        sharded = jax.shard_map(
            partial(kernel, window), mesh=mesh, in_specs=in_specs, out_specs=by_head, check_vma=False
        )
        return sharded(q, k, v, layout), cache

    return attend


def _packed_splash(spans: Spans, shape: RowShape, mesh: Mesh) -> Attend:
    # Pallas is slow to import, and only a TPU needs it.
    from policy.splash import Limits, splash_attention

    interpret = mesh.devices.flat[0].platform != "tpu"

    def kernel(window: int | None, q: Heads, k: Heads, v: Heads, lineage: Lineage) -> Heads:
        limits = Limits(shape.tokens, shape.longest, shape.longest_group, window)
        return jax.vmap(partial(splash_attention, limits, interpret))(q, k, v, lineage)

    return _on_each_device(kernel, packed_lineage(spans, shape.tokens), shape, mesh)


def _spread(
    shape: RowShape, spans: Spans, owner: jax.Array, in_prompt: jax.Array, in_answer: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the indices that spread a row into a sequence of `shape.longest` for each episode, and gather it back.

    The results are each place's token and each token's place. Padding points past the end, where `_take` reads zeros
    and drops the gradient.
    """
    places = shape.episodes * shape.longest
    episode, offset = jnp.divmod(jnp.arange(places), shape.longest)
    own = Spans(*(column[episode] for column in spans))
    used = offset < own.prompt_length + own.answer_length
    source = offset + jnp.where(offset < own.prompt_length, own.prompt_start, own.answer_start - own.prompt_length)

    back = owner * shape.longest + _positions(spans, owner, in_prompt)
    return jnp.where(used, source, shape.tokens), jnp.where(in_prompt | in_answer, back, places)


def _cudnn(shape: RowShape, window: int | None, q: Heads, k: Heads, v: Heads, layout: tuple[jax.Array, ...]) -> Heads:
    source, back, lengths = layout
    q, k, v = (_take(x, source) for x in (q, k, v))
    # An unused slot attends to one token of zeros, so that no sequence is empty.
    lengths = jnp.maximum(lengths.reshape(-1), 1)
    by_episode = (x.reshape(-1, shape.longest, *x.shape[2:]) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        *by_episode,
        is_causal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return _take(out.reshape(q.shape), back)


def _take(x: Heads, index: Int[Array, "rows places"]) -> Heads:
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, index)


def _within(at: jax.Array, start: jax.Array, length: jax.Array) -> jax.Array:
    return (at >= start) & (at < start + length)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
