"""The TPU's kernels run in Pallas's interpreter, on rows of several blocks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cluster.plan.memory import ATTENTION_SPREAD, BYTES, HEAD_BUFFERS
from learner.examples import Example
from learner.packing import pack
from policy import splash
from policy.attention import packed_attention, packed_lineage, row_shape
from policy.base.episodes import Episode, Group, Prompt
from policy.sharding import make_mesh


def examples_of(groups):
    """Each group is a prompt's length, and its answers' lengths."""
    examples = []
    for prompt, answers in groups:
        episodes = tuple(Episode([0] * length, [0.0] * length, 0, "length") for length in answers)
        group = Group(0, Prompt((0,) * prompt, "", ""), episodes)
        examples += [Example(group, episode, 1.0) for episode in episodes]
    return examples


def episodes_in(spans, row):
    """Yields the places of each episode's tokens in the row, with those of its prompt first."""
    for prompt_start, prompt_length, answer_start, answer_length in zip(*(x[row] for x in spans), strict=True):
        if prompt_length:
            yield np.r_[prompt_start : prompt_start + prompt_length, answer_start : answer_start + answer_length]


def causal(length, window):
    distance = np.arange(length)[:, None] - np.arange(length)
    return (distance >= 0) & (distance < (window or length))


def passes_of(shape, window, spans):
    limits = splash.Limits(shape.tokens, shape.longest, shape.longest_group, window)
    return jax.jit(lambda spans: jax.vmap(partial(splash.plan_passes, limits))(packed_lineage(spans, shape.tokens)))(
        spans
    )


@pytest.mark.parametrize("window", [None, pytest.param(150, marks=pytest.mark.families)])
def test_outputs_and_gradients_are_those_of_each_episode_alone(monkeypatch, window):
    monkeypatch.setattr(splash, "BLOCK", 128)
    # The first row is one group. The second has several, and ends in blocks of padding. Neither is a whole of blocks.
    groups = [(270, [30, 1, 100, 170, 2, 130]), (5, [1, 9, 4]), (130, [3, 140, 20]), (3, [40])]
    shape = row_shape("splash", 700, 440, 440)
    (batch,) = pack(examples_of(groups), shape, rows=2)
    episodes = [(row, places) for row in range(2) for places in episodes_in(batch.spans, row)]
    random = np.random.default_rng(0)
    q, k, v, slope = (random.standard_normal((2, 700, heads, 16), np.float32) for heads in (4, 2, 2, 4))

    # Each episode is copied into a sequence of its own, where zeros pad it at its end.
    rows = np.array([row for row, _ in episodes])[:, None]
    places = np.array([np.pad(own, (0, 440 - len(own)), constant_values=700) for _, own in episodes])

    def unpacked(x):
        return x.at[rows, places].get(mode="fill", fill_value=0)

    def naive(q, k, v):
        return jax.nn.dot_product_attention(*map(unpacked, (q, k, v)), mask=causal(440, window)[None, None])

    def ours(q, k, v):
        attend = packed_attention(jax.tree.map(jnp.asarray, batch.spans), shape, make_mesh(jax.devices(), 2))
        return unpacked(attend(q, k, v, None, window)[0])

    @partial(jax.jit, static_argnums=0)
    def with_gradients(attention, q, k, v, slope):
        out, backward = jax.vjp(attention, q, k, v)
        return jnp.where(places[..., None, None] < 700, out, 0), backward(unpacked(slope))

    actual, expected = (with_gradients(attention, q, k, v, slope) for attention in (ours, naive))
    jax.tree.map(partial(np.testing.assert_allclose, atol=5e-5, equal_nan=False), actual, expected)


@pytest.mark.parametrize(("longest", "longest_group", "window"), [(9, 17, None), (26, 50, None), (26, 96, 10)])
def test_the_kernels_compute_exactly_the_blocks_in_which_a_query_sees_a_key(
    monkeypatch, longest, longest_group, window
):
    """A loop with too few steps would drop blocks without any error, so this tries many layouts, on small blocks."""
    monkeypatch.setattr(splash, "BLOCK", 8)
    random = np.random.default_rng(0)
    prompts = random.integers(1, longest, 600)
    groups = [(prompt, random.integers(1, longest - prompt + 1, random.integers(1, 12))) for prompt in prompts]
    shape = row_shape("splash", 96, longest, longest, longest_group)
    spans = next(pack(examples_of(groups), shape, rows=200)).spans

    # Padding sees itself.
    visible = np.tile(np.eye(96, dtype=bool), (200, 1, 1))
    for row in range(200):
        for places in episodes_in(spans, row):
            visible[row][np.ix_(places, places)] |= causal(len(places), window)
    needed = visible.reshape(200, 12, 8, 12, 8).any(axis=(2, 4))

    by_query, by_key = np.zeros((2, *needed.shape), bool)
    for one in jax.device_get(passes_of(shape, window, spans)):
        row, head, query, step = np.nonzero(one.by_query.block_mask)
        by_query[row, query, one.by_query.data_next[row, head, query, step]] = True
        row, head, step, key = np.nonzero(one.by_key.block_mask)
        by_key[row, one.by_key.data_next[row, head, step, key], key] = True
    np.testing.assert_array_equal(by_query, needed)
    np.testing.assert_array_equal(by_key, needed)


def test_a_long_prompt_lies_in_one_row_and_attends_to_itself_once():
    shape = row_shape("splash", 8192, 4096 + 256, 4096 + 256)
    (batch,) = pack(examples_of([(4096, [256] * 16)]), shape, rows=1)
    assert (batch.spans.answer_start + batch.spans.answer_length).max() == 4096 + 16 * 255

    within_runs, to_prompts = passes_of(shape, None, batch.spans)
    # The prompt fills eight blocks, and so do the answers. Each of those sees the prompt's eight.
    assert within_runs.by_query.block_mask[0, 0, :8].sum() == 8 * 9 // 2
    assert to_prompts.by_query.block_mask[0, 0].sum(axis=1).tolist() == [0] * 8 + [8] * 8


def test_the_backward_pass_keeps_one_copy_of_the_heads_as_the_planner_assumes():
    shape = row_shape("splash", 8192, 4096 + 256, 4096 + 256)
    (batch,) = pack(examples_of([(4096, [256] * 16)]), shape, rows=1)
    q, k, v = (jax.ShapeDtypeStruct((1, 8192, heads, 128), jnp.bfloat16) for heads in (32, 8, 8))

    def backward(spans, q, k, v):
        attend = packed_attention(spans, shape, make_mesh(jax.devices()[:1], 1))
        return jax.vjp(lambda q, k, v: attend(q, k, v, None, None)[0], q, k, v)[1]

    kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(backward, batch.spans, q, k, v)))
    planned = HEAD_BUFFERS * ATTENTION_SPREAD["tpu"] * BYTES["bfloat16"] * (q.size + k.size)
    assert kept == pytest.approx(planned, rel=0.02)


@pytest.mark.parametrize("window", [None, 1024])
def test_a_long_prompts_gradient_lowers_for_a_tpu(monkeypatch, window):
    shape = row_shape("splash", 8192, 4096 + 256, 4096 + 256)
    (batch,) = pack(examples_of([(4096, [256] * 16)]), shape, rows=1)
    q, k, v = (jax.ShapeDtypeStruct((1, 8192, heads, 128), jnp.bfloat16) for heads in (32, 8, 8))
    mesh = make_mesh(jax.devices()[:1], 1)

    def total(q, k, v, spans):
        return packed_attention(spans, shape, mesh)(q, k, v, None, window)[0].sum()

    with monkeypatch.context() as patch:
        patch.setattr(jax.Device, "platform", "tpu")
        traced = jax.jit(jax.grad(total, argnums=(0, 1, 2))).trace(q, k, v, batch.spans)
    # Each of the two passes has one forward kernel and two backward ones.
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 6
