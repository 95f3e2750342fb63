from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from learner.examples import Example
from learner.packing import pack
from policy.attention import packed_attention, row_shape
from policy.sharding import make_mesh
from tests.tiny import random_groups


def attention_and_gradients(kernel, mesh, dtype=jnp.float32, window=None):
    """Returns a jitted function and its inputs: rows with shared prompts, answers of one token, and padding."""
    shape = row_shape(kernel, 64, 24, 24)
    examples = [Example(group, episode, 1.0) for group in random_groups(0) for episode in group.episodes]
    batch = next(pack(examples, replace(shape, episodes=5), rows=2))
    padding = ((0, 0), (0, shape.episodes - 5))
    spans = jax.tree.map(lambda column: jnp.pad(column, padding), batch.spans)
    real = np.arange(64) < (batch.spans.answer_start + batch.spans.answer_length).max(axis=1, keepdims=True)
    keys = jax.random.split(jax.random.key(0), 4)
    q, k, v, probe = (jax.random.normal(key, (2, 64, n, 64), dtype) for key, n in zip(keys, (4, 2, 2, 4), strict=True))

    def run(q, k, v):
        out = packed_attention(spans, shape, mesh)(q, k, v, None, window)[0]
        out = jnp.where(real[..., None, None], out, 0)
        return (out * probe).sum(), out

    return jax.jit(jax.grad(run, argnums=(0, 1, 2), has_aux=True)), (q, k, v)


@cache
def dense_result(window):
    function, inputs = attention_and_gradients("xla", make_mesh(jax.devices()[:1], 1), window=window)
    return function(*inputs)


@pytest.mark.parametrize("window", [None, pytest.param(5, marks=pytest.mark.families)])
@pytest.mark.parametrize("kernel", ["splash", "cudnn"])
def test_each_kernel_agrees_with_the_dense_mask(kernel, window, monkeypatch):
    # Splash runs in Pallas's interpreter. cuDNN's path runs as it is, with XLA in place of the library call.
    attention = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation, **k: attention(*a, **k))
    function, inputs = attention_and_gradients(kernel, make_mesh(jax.devices(), 2), window=window)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-5), function(*inputs), dense_result(window))


@pytest.mark.parametrize("window", [None, 5])
def test_the_cudnn_path_lowers_for_cuda(monkeypatch, window):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda _: True)
    function, inputs = attention_and_gradients("cudnn", make_mesh(jax.devices()[:1], 1), jnp.bfloat16, window)
    text = function.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax" in text
    assert "__cudnn$fmhaSoftmaxBackward" in text
    assert f"sliding_window_length\\22: {window or 0}" in text


def test_shapes_are_few():
    for kernel, most in (("xla", 1), ("splash", 1), ("cudnn", 5)):
        shapes = {length: row_shape(kernel, 4096, 1500, length) for length in range(1, 1501)}
        assert len(set(shapes.values())) == most
        assert all(length <= shape.longest <= shape.tokens for length, shape in shapes.items())
