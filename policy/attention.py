"""Computes attention within packed rows, on each platform's own kernel.

A row holds each prompt once, followed by the answers that share it. `Spans` says where they lie, and
is the only description of the mask. XLA turns it into a dense mask. Splash and cuDNN cannot express a
shared prompt, so for them q, k and v are spread into one plain causal sequence for each episode, and
the result is gathered back. Merging prompt and answer attention by their logsumexp would avoid that
copy, but cuDNN's backward pass silently drops the logsumexp's gradient.
"""

import math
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

SPLASH_BLOCK = 512
SPLASH_SPREAD = 2
CUDNN_SPREAD = 4
"""These two say how many times longer a row may get when each of its episodes is given its own copy of the prompt."""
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
    spread: int
    """The most tokens in all episodes, each counted with its prompt."""


def choose_kernel(mesh: Mesh, arch: Architecture, dtype: Dtype) -> Kernel:
    """Returns the attention kernel for the mesh's platform.

    It does not ask for the default backend, which is the CPU when compiling for other hardware.
    """
    platform = mesh.devices.flat[0].platform
    if platform == "tpu":
        return "splash"
    return "cudnn" if platform == "gpu" and fits_cudnn(arch, dtype) else "xla"


def row_shape(kernel: Kernel, tokens: int, longest_possible: int, longest_present: int) -> RowShape:
    """Returns the shape of a row of `tokens`, or of a longer row if the run's longest possible episode needs it."""
    tokens = max(tokens, longest_possible)
    if kernel == "splash":
        return RowShape(kernel, tokens, tokens, longest_possible, _round_up(SPLASH_SPREAD * tokens, SPLASH_BLOCK))
    if kernel == "cudnn":
        # Every episode is padded to `longest`, so it follows the step's real lengths, in powers of two.
        power_of_two = 1 << (longest_present - 1).bit_length()
        longest = min(max(CUDNN_SHORTEST_SEQUENCE, power_of_two), _round_up(longest_possible, CUDNN_ALIGNMENT))
        episodes = math.ceil(CUDNN_SPREAD * tokens / longest)
        return RowShape(kernel, tokens, episodes, longest, episodes * longest)
    return RowShape(kernel, tokens, tokens, longest_possible, tokens * longest_possible)


def packed_attention(spans: Spans, shape: RowShape, mesh: Mesh) -> Attend:
    """Returns the attention function for these rows. What depends on `spans` alone is computed once for all layers."""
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

    lengths = spans.prompt_length + spans.answer_length
    if shape.kernel == "splash":
        starts = jnp.cumsum(lengths, axis=1) - lengths
        kernel = partial(_splash, shape, mesh.devices.flat[0].platform != "tpu")
    else:
        starts = jnp.broadcast_to(jnp.arange(shape.episodes) * shape.longest, lengths.shape)
        kernel = partial(_cudnn, shape)
    source, episode, back = jax.vmap(partial(_spread, shape.spread))(spans, starts, owner, in_prompt, in_answer)

    rows, by_head = PartitionSpec(row_axes(mesh)), PartitionSpec(row_axes(mesh), None, "tensor")

    def attend(q: Heads, k: Heads, v: Heads, cache: Any, window: int | None) -> tuple[Heads, Any]:
        # A window that holds the longest episode hides nothing.
        window = window if window and window < shape.longest else None

        @partial(jax.shard_map, mesh=mesh, in_specs=(by_head, rows), out_specs=by_head, check_vma=False)
        def on_each_device(qkv: tuple[Heads, Heads, Heads], indices: tuple[jax.Array, ...]) -> Heads:
            source, episode, back, lengths = indices
            q, k, v = (_take(x, source) for x in qkv)
            return _take(kernel(q, k, v, episode, lengths, window), back)

        return on_each_device((q, k, v), (source, episode, back, lengths)), cache

    return attend


def packed_lineage(spans: Spans, tokens: int) -> Lineage:
    """Returns what recurrent layers need to know of rows of this many tokens. A padding token is a prompt by itself."""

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
    grouped = q.reshape(rows, queries, k.shape[kv_axes.index("k")], -1, head_size)
    scores = einsum(f"rtkgh,{kv_axes}->rkgts", grouped, k, jnp.float32) * head_size**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min))
    return einsum(f"rkgts,{kv_axes}->rtkgh", weights.astype(v.dtype), v).reshape(q.shape)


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


def _spread(
    size: int, spans: Spans, starts: jax.Array, owner: jax.Array, in_prompt: jax.Array, in_answer: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the indices that spread a row into one sequence for each episode, and that gather it back.

    Episode e is laid out from place `starts[e]`. The results are each place's token, each place's episode, and each
    token's place. Padding points past the end, where `_take` reads zeros and drops the gradient.
    """
    tokens, place = len(owner), jnp.arange(size)
    episode = jnp.searchsorted(starts, place, side="right") - 1
    own, offset = Spans(*(column[episode] for column in spans)), place - starts[episode]
    used = offset < own.prompt_length + own.answer_length
    source = offset + jnp.where(offset < own.prompt_length, own.prompt_start, own.answer_start - own.prompt_length)

    position = _positions(spans, owner, in_prompt)
    back = jnp.where(in_prompt | in_answer, starts[owner] + position, size)
    return jnp.where(used, source, tokens), jnp.where(used, episode, -1), back


def _splash(
    shape: RowShape, interpret: bool, q: Heads, k: Heads, v: Heads, episode: Any, lengths: Any, window: int | None
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    # Segment ids mask blocks but still compute them. A band as wide as the longest episode lets the kernel skip the
    # blocks outside it, and hides no key that an episode needs. A sliding window is a narrower band.
    earlier_keys = window - 1 if window else shape.longest
    band = splash.LocalMask((shape.spread, shape.spread), window_size=(earlier_keys, 0), offset=0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": SPLASH_BLOCK for name in names}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([band] * q.shape[2]), block_sizes=splash.BlockSizes(**blocks), interpret=interpret
    )
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    by_head = (x.swapaxes(1, 2) for x in (scaled, k, v))
    return jax.vmap(kernel)(*by_head, splash.SegmentIds(episode, episode)).swapaxes(1, 2)


def _cudnn(shape: RowShape, q: Heads, k: Heads, v: Heads, episode: Any, lengths: Any, window: int | None) -> Heads:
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
    return out.reshape(q.shape)


def _take(x: Heads, index: Int[Array, "rows places"]) -> Heads:
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, index)


def _within(at: jax.Array, start: jax.Array, length: jax.Array) -> jax.Array:
    return (at >= start) & (at < start + length)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
