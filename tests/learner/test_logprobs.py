from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from learner.logprobs import token_logprobs
from policy.sharding import make_mesh


def chunked(hidden, head, tokens, count, chunk, **options):
    mesh = make_mesh(jax.devices()[:1], 1)
    return token_logprobs(hidden, head, tokens, count, mesh=mesh, temperature=0.5, chunk=chunk, **options)


def test_logits_are_divided_by_the_temperature():
    logprob = chunked(jnp.ones((1, 1, 1)), jnp.array([[2.0], [0.0]]), jnp.zeros((1, 1), int), 1, 1)
    assert logprob.item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("keeps_logits", [False, True])
@pytest.mark.parametrize(("chunk", "count", "cap"), [(4, 10, None), (3, 7, None), (64, 10, None), (3, 5, 1.5)])
def test_values_and_gradients_equal_the_plain_ones(chunk, count, cap, keeps_logits):
    rng = np.random.default_rng(0)
    hidden, head = rng.normal(size=(2, 10, 8)).astype("f4") / 2, rng.normal(size=(50, 8)).astype("f4") / 2
    tokens, probe = rng.integers(0, 50, (2, 10)), rng.normal(size=(2, count)).astype("f4")

    def plain(hidden, head):
        logits = hidden @ head.T
        if cap:
            logits = cap * jnp.tanh(logits / cap)
        return jnp.take_along_axis(jax.nn.log_softmax(logits / 0.5), tokens[..., None], -1)[..., 0]

    def in_chunks(hidden, head):
        return chunked(hidden, head, tokens, count, chunk, logit_cap=cap, keeps_logits=keeps_logits)

    def measure(function):
        values, backward = jax.vjp(lambda *a: function(*a)[:, :count], hidden, head)
        return values, backward(probe)

    actual = jax.jit(lambda: measure(in_chunks))()
    expected = jax.jit(lambda: measure(plain))()
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_compiled_memory_follows_the_chunk_and_not_the_row():
    def temporaries(chunk):
        def total(hidden, head, tokens, count):
            return chunked(hidden, head, tokens, count, chunk).sum()

        shapes = ((8, 4096, 8), "f4"), ((151_936, 8), "f4"), ((8, 4096), "i4"), ((), "i4")
        lowered = jax.jit(jax.grad(total, (0, 1))).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    all_logits = 8 * 4096 * 151_936 * 4
    assert 2 * temporaries(32) < temporaries(128) < all_logits / 8


@pytest.mark.parametrize(("keeps_logits", "products"), [(False, 4), (True, 3)])
def test_kept_logits_spare_the_backward_pass_a_product(keeps_logits, products):
    def total(hidden, head):
        return chunked(hidden, head, jnp.zeros((1, 8), int), 8, 4, keeps_logits=keeps_logits).sum()

    program = jax.make_jaxpr(jax.grad(total, (0, 1)))(jnp.ones((1, 8, 2)), jnp.ones((5, 2)))
    assert str(program).count("dot_general") == products
