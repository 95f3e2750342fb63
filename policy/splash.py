"""Runs JAX's splash attention, the TPU's kernel, on a packed row as it lies, with no second copy of any prompt.

Splash masks by one segment id for each token and one place for each query. That cannot say "my prompt, and my own
answer", so attention takes two passes, each of which it can express:

1. Within runs. A run is a prompt with the answer that directly follows it, or one of that prompt's later answers.
2. From each later answer to its prompt.

The two results are merged by their logsumexps. Splash cannot differentiate a logsumexp, and need not: its backward
kernels rebuild each attention weight from the logsumexp that they are given. With the merged output and logsumexp,
each pass therefore yields exactly its own keys' part of the gradient.

Splash reads which blocks to compute from a table. Here the tables are made on the device from the row's contents, so
one compiled program serves every row, and computes only the blocks in which some query sees some key.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Float

from policy.delta_rule import Lineage

BLOCK = 512
"""The number of queries, and of keys, that the kernel takes at once."""
LANES = 128
"""A block's size must be a multiple of this."""
NO_QUERY, NO_KEY = -1, -2
"""The segment ids of tokens that take no part in a pass. They match no other id, and not each other."""

type RowHeads = Float[Array, "tokens heads head_size"]
type ByHead = Float[Array, "heads tokens head_size"]


@dataclass(frozen=True)
class Limits:
    """Holds what is fixed when the kernels are compiled. The lengths are those of `RowShape`."""

    tokens: int
    longest: int
    longest_group: int
    window: int | None

    @property
    def block(self) -> int:
        return min(BLOCK, math.ceil(self.tokens / LANES) * LANES)

    @property
    def padded_tokens(self) -> int:
        return math.ceil(self.tokens / self.block) * self.block

    def blocks_touched(self, tokens: int) -> int:
        """Returns the most blocks over which this many consecutive tokens can lie."""
        return math.ceil((tokens - 1) / self.block) + 1

    def is_visible(self, query_place: jax.Array, key_place: jax.Array) -> jax.Array:
        """The kernel calls this for the tokens of each block, and also requires their segment ids to be equal."""
        if self.window:
            return (key_place <= query_place) & (key_place > query_place - self.window)
        return key_place <= query_place


class Pass(NamedTuple):
    """Tells the kernels what each query sees in one pass, and which blocks they have to compute for that."""

    segments: kernels.SegmentIds
    by_query: MaskInfo
    """The blocks of keys for each block of queries. The forward kernel and that for the queries' gradient read it."""
    by_key: MaskInfo
    """The blocks of queries for each block of keys. The kernel for the keys' and values' gradients reads it."""
    sees_any: Bool[Array, " tokens"]


def splash_attention(
    limits: Limits, interpret: bool, q: RowHeads, k: RowHeads, v: RowHeads, lineage: Lineage
) -> RowHeads:
    """Computes attention within one row."""
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    padding = ((0, 0), (0, limits.padded_tokens - limits.tokens), (0, 0))
    q, k, v = (jnp.pad(x.swapaxes(0, 1), padding) for x in (scaled, k, v))
    out = _attend(limits, interpret, q, k, v, plan_passes(limits, lineage))
    return out[:, : limits.tokens].swapaxes(0, 1)


def plan_passes(limits: Limits, lineage: Lineage) -> tuple[Pass, Pass]:
    """Returns the pass within runs, and the pass from later answers to their prompts."""
    at = jnp.arange(limits.padded_tokens)
    prompt_start, start = (jnp.append(column, at[limits.tokens :]) for column in lineage)
    in_prompt = start == prompt_start
    # No other prompt comes between a prompt and its answers.
    prompt_end = jax.lax.cummax(jnp.where(in_prompt, at + 1, 0))
    in_later_answer = start > prompt_end
    blocks_in_sight = limits.blocks_touched(limits.window or limits.longest)

    run_start = jnp.where(in_later_answer, start, prompt_start)
    within_runs = _plan_pass(
        limits,
        kernels.SegmentIds(q=run_start, kv=run_start),
        place=at,
        first_key=run_start,
        last_key=at,
        most_key_blocks=blocks_in_sight,
        most_query_blocks=blocks_in_sight,
    )
    to_prompts = _plan_pass(
        limits,
        kernels.SegmentIds(
            q=jnp.where(in_later_answer, prompt_start, NO_QUERY), kv=jnp.where(in_prompt, prompt_start, NO_KEY)
        ),
        # A window is measured from where the query would lie if its answer came directly after the prompt.
        place=prompt_end + at - start,
        first_key=prompt_start,
        last_key=jnp.where(in_later_answer, prompt_end - 1, -1),
        # Only one prompt from before a block can have answers in it. Any other prompts lie in the block itself.
        most_key_blocks=blocks_in_sight + 1,
        most_query_blocks=limits.blocks_touched(limits.longest_group),
    )
    return within_runs, to_prompts


def _plan_pass(
    limits: Limits,
    segments: kernels.SegmentIds,
    *,
    place: jax.Array,
    first_key: jax.Array,
    last_key: jax.Array,
    most_key_blocks: int,
    most_query_blocks: int,
) -> Pass:
    """Returns a pass in which each query sees the keys from `first_key` to `last_key` that are within its window."""
    if limits.window:
        first_key = jnp.maximum(first_key, place - limits.window + 1)
    sees_any = first_key <= last_key
    blocks = limits.padded_tokens // limits.block
    block_start = jnp.arange(blocks) * limits.block
    sees_block = (
        sees_any[:, None] & (first_key[:, None] < block_start + limits.block) & (last_key[:, None] >= block_start)
    )
    is_needed = sees_block.reshape(blocks, limits.block, blocks).any(axis=1)

    def mask_info(block_to_load: jax.Array, is_computed: jax.Array) -> MaskInfo:
        # The tables go into the chip's small scalar memory. Their first axis says that all heads share them.
        return MaskInfo(
            data_next=block_to_load[None].astype(jnp.int16),
            mask_next=None,
            block_mask=is_computed[None].astype(jnp.int8),
            partial_mask_blocks=None,
            q_sequence=place,  # type: ignore[arg-type]
        )

    by_query = mask_info(*_list_steps(is_needed, most_key_blocks))
    by_key = mask_info(*(table.T for table in _list_steps(is_needed.T, most_query_blocks)))
    return Pass(segments, by_query, by_key, sees_any)


def _list_steps(is_needed: Bool[Array, "outer inner"], steps: int) -> tuple[jax.Array, jax.Array]:
    """Returns, for each step of a kernel's inner loop, the block that it loads and whether it computes that block.

    The number of steps is fixed, so some are idle. Those come first and name the first block that is needed, which is
    then loaded only once, while the kernel still computes the block before it.
    """
    needed = jnp.sort(jnp.where(is_needed, jnp.arange(len(is_needed)), -1), axis=1)[:, -steps:]
    is_computed = needed >= 0
    return jnp.where(is_computed, needed, is_needed.argmax(axis=1, keepdims=True)), is_computed


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(limits: Limits, interpret: bool, q: ByHead, k: ByHead, v: ByHead, passes: tuple[Pass, Pass]) -> ByHead:
    return _forward(limits, interpret, q, k, v, passes)[0]


def _forward(
    limits: Limits, interpret: bool, q: ByHead, k: ByHead, v: ByHead, passes: tuple[Pass, Pass]
) -> tuple[ByHead, Any]:
    def run(one: Pass) -> tuple[jax.Array, jax.Array]:
        out, (logsumexp,) = kernels._splash_attention_forward(
            one.by_query, q, k, v, one.segments, sinks=None, save_residuals=True, **_options(limits, interpret)
        )
        # For a query that sees no key, the kernel's results are arbitrary, and may be NaN.
        return jnp.where(one.sees_any[:, None], out, 0), jnp.where(one.sees_any, logsumexp, -jnp.inf)

    (of_run, run_logsumexp), (of_prompt, prompt_logsumexp) = map(run, passes)
    # Every token sees itself, so this is finite.
    logsumexp = jnp.logaddexp(run_logsumexp, prompt_logsumexp)
    run_share = jnp.exp(run_logsumexp - logsumexp)[..., None]
    prompt_share = jnp.exp(prompt_logsumexp - logsumexp)[..., None]
    out = (run_share * of_run + prompt_share * of_prompt).astype(q.dtype)
    return out, (q, k, v, out, logsumexp, passes)


def _backward(limits: Limits, interpret: bool, residuals: Any, d_out: ByHead) -> tuple[ByHead, ByHead, ByHead, None]:
    q, k, v, out, logsumexp, passes = residuals

    def run(one: Pass) -> tuple[jax.Array, jax.Array, jax.Array]:
        _, _, _, d_q, d_k, d_v, _, _ = kernels._splash_attention_bwd(
            res=(q, k, v, one.segments, None, out, logsumexp, one.by_query, one.by_key),
            do=d_out,
            save_residuals=False,
            **_options(limits, interpret),
        )
        return d_q, d_k, d_v

    d_q, d_k, d_v = map(jnp.add, *map(run, passes))
    return d_q, d_k, d_v, None


_attend.defvjp(_forward, _backward)


def _options(limits: Limits, interpret: bool) -> dict[str, Any]:
    """Returns the arguments that the forward and the backward kernels have in common."""
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": limits.block for name in names}
    return {
        "mask_value": kernels.DEFAULT_MASK_VALUE,
        "is_mqa": False,
        "block_sizes": kernels.BlockSizes(**sizes),
        "residual_checkpoint_name": None,
        "mask_function": limits.is_visible,
        "attn_logits_soft_cap": None,
        "interpret": interpret,
    }
