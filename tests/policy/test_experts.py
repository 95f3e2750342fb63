import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from policy.experts import mixture
from policy.experts.mixture import mix
from policy.experts.router import route
from policy.sharding import make_mesh, sharding

ROWS, TOKENS, HIDDEN, WIDTH, EXPERTS, CHOSEN = 4, 96, 16, 12, 8, 3


@cache
def inputs():
    """Returns an uneven load: expert 0 gets nearly every token, expert 5 gets none, and each row ends in padding."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, TOKENS, HIDDEN), np.float32)
    logits = rng.standard_normal((ROWS, TOKENS, EXPERTS), np.float32) + np.array([3, 0, 0, 0, 0, -99, 0, 0])
    chosen = np.argsort(-logits)[..., :CHOSEN].astype(np.int32)
    chosen[:, -5:] = -1
    shares = rng.random(chosen.shape, np.float32)
    gate_up = rng.standard_normal((EXPERTS, 2 * WIDTH, HIDDEN), np.float32) / 4
    down = rng.standard_normal((EXPERTS, HIDDEN, WIDTH), np.float32) / 4
    return chosen, (x, shares, gate_up, down)


def through_every_expert(x, chosen, shares, gate_up, down):
    gate, up = jnp.split(jnp.einsum("rtd,efd->rtef", x, gate_up), 2, axis=-1)
    outputs = jnp.einsum("rtef,edf->rted", jax.nn.silu(gate) * up, down)
    return jnp.einsum("rted,rtke,rtk->rtd", outputs, jax.nn.one_hot(chosen, EXPERTS), shares)


def with_gradients(function):
    @jax.jit
    def run(chosen, x, *others):
        out, backward = jax.vjp(lambda x, *others: function(x, chosen, *others), x, *others)
        return out, backward(jnp.cos(x))

    return run


def on_mesh(mesh):
    return with_gradients(lambda *arguments: mix(*arguments, jax.nn.silu, mesh))


def placed(mesh):
    chosen, arrays = inputs()
    by_row = ("rows", None, None)
    axes = by_row, by_row, by_row, ("experts", None, "hidden"), ("experts", "hidden", None)
    return [jax.device_put(x, sharding(mesh, own, x.shape)) for x, own in zip((chosen, *arrays), axes, strict=True)]


@cache
def expected():
    chosen, arrays = inputs()
    return with_gradients(through_every_expert)(chosen, *arrays)


def assert_right(mesh):
    actual = on_mesh(mesh)(*placed(mesh))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected())


@pytest.mark.parametrize(("devices", "tensor", "expert"), [(1, 1, 1), (4, 2, 1), (4, 1, 2), (4, 2, 2)])
def test_the_result_and_its_gradients_are_those_of_running_every_expert(devices, tensor, expert):
    assert_right(make_mesh(jax.devices()[:devices], tensor, expert))


def test_a_tpus_grouped_product_may_leave_anything_after_the_last_expert(monkeypatch):
    ragged = mixture._ragged_mlps

    @jax.custom_vjp
    def spoil(rows, used):
        return jnp.where(jnp.arange(len(rows))[:, None] < used, rows, jnp.nan)

    spoil.defvjp(lambda rows, used: (spoil(rows, used), None), lambda _, slope: (slope, None))

    @jax.custom_vjp
    def spoil_gradient(rows, used):
        return rows

    spoil_gradient.defvjp(lambda rows, used: (rows, used), lambda used, slope: (spoil(slope, used), None))

    def spoiling(activation, pairs, sizes, *weights):
        return spoil(ragged(activation, spoil_gradient(pairs, sizes.sum()), sizes, *weights), sizes.sum())

    monkeypatch.setattr(mixture, "has_grouped_product", lambda _: True)
    monkeypatch.setattr(mixture, "_ragged_mlps", spoiling)
    assert_right(make_mesh(jax.devices(), 1, 2))


def test_a_tpu_gets_its_own_grouped_product_and_only_the_rows_of_its_expert_axis(monkeypatch):
    monkeypatch.setattr(mixture, "has_grouped_product", lambda _: True)
    mesh = make_mesh(jax.devices(), 1, 2)

    def routed(x, replayed, _, gate_up, down):
        chosen, shares, _ = route(x[..., :EXPERTS], CHOSEN, True, mesh, replayed)
        return mix(x, chosen, shares, gate_up, down, jax.nn.silu, mesh)

    traced = with_gradients(routed).trace(*placed(mesh))
    products = [
        line for line in traced.lower(lowering_platforms=("tpu",)).as_text().splitlines() if "ragged_dot" in line
    ]
    assert len(products) == 6
    assert all(f"tensor<{2 * TOKENS * CHOSEN}x" in line and f"tensor<{EXPERTS // 2}xi32>" in line for line in products)
    # The partitioner is the same for every platform.
    gathered = re.findall(rf"\[(\d+),{TOKENS},\d+\]\S* all-gather", traced.lower().compile().as_text())
    assert set(gathered) == {"2"}


@pytest.mark.parametrize(("tokens", "dtype"), [(16, "float32"), (16, "bfloat16"), (384, "float32")])
def test_on_a_cpu_a_tokens_bits_do_not_depend_on_its_neighbours(tokens, dtype):
    chosen, (x, shares, gate_up, down) = inputs()
    by_token = [array.reshape(1, -1, array.shape[-1])[:, :tokens] for array in (x.astype(dtype), chosen, shares)]
    mesh = make_mesh(jax.devices()[:1], 1)
    run = jax.jit(lambda *by_token: mix(*by_token, gate_up.astype(dtype), down.astype(dtype), jax.nn.silu, mesh))
    together = np.asarray(run(*by_token))
    order = np.random.default_rng(1).permutation(tokens)
    x, chosen, shares = (array[:, order] for array in by_token)
    chosen[:, ::2] = -1
    np.testing.assert_array_equal(np.asarray(run(x, chosen, shares))[:, 1::2], together[:, order[1::2]])


@pytest.mark.parametrize("normalised", [False, True])
def test_replay_fixes_the_experts_but_not_their_shares(normalised):
    logits = jnp.log(jnp.array([[[0.1, 0.2, 0.3, 0.4]] * 2]))
    replayed = jnp.array([[[0, 1], [-1, -1]]], jnp.int8)
    mesh = make_mesh(jax.devices()[:1], 1)
    chosen, shares, overruled = route(logits, 2, normalised, mesh, replayed)
    assert overruled.tolist() == [[True, False]]
    assert chosen.tolist() == [[[0, 1], [3, 2]]]
    wanted = [[1 / 3, 2 / 3], [4 / 7, 3 / 7]] if normalised else [[0.1, 0.2], [0.4, 0.3]]
    np.testing.assert_allclose(shares[0], wanted, rtol=1e-6)
    slope = jax.grad(lambda logits: route(logits, 2, normalised, mesh, replayed)[1][0, 0, 0])(logits)
    np.testing.assert_allclose(slope[0, 0, 0], wanted[0][0] * (1 - wanted[0][0]), rtol=1e-5)
