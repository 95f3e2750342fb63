from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from policy import delta_rule
from policy.delta_rule import Lineage, Steps, in_chunks, one_token

KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 8, 6
TOKENS = 45


def random_steps(rng, rows, tokens):
    q, k = rng.normal(size=(2, rows, tokens, KEY_HEADS, KEY_SIZE))
    # The heads range from one that hardly forgets to one that forgets all at once.
    log_decay = -rng.random((rows, tokens, HEADS)) * [0.01, 0.2, 2, 200]
    v, strength = rng.normal(size=(rows, tokens, HEADS, VALUE_SIZE)), rng.random((rows, tokens, HEADS))
    return Steps(*(x.astype(np.float32) for x in (q, k, v, log_decay, strength)))


def reference(steps, state=None):
    q, k = (x.repeat_interleave(HEADS // KEY_HEADS, dim=2) for x in steps[:2])
    return torch_recurrent_gated_delta_rule(
        q, k, *steps[2:], initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def random_row(rng):
    """Returns a row's lineage, and the places of each episode's tokens. Parts are from one token to over two chunks."""
    prompt_start, start, episodes = [], [], []
    while len(start) < TOKENS:
        first = len(start)
        for part in range(rng.integers(2, 6)):
            length = min(rng.choice([1, 2, 3, 8, 19]), TOKENS - len(start))
            places = list(range(len(start), len(start) + length))
            prompt_start += [first] * length
            start += [len(start)] * length
            if part == 0:
                prompt = places
            else:
                episodes.append(prompt + places)
    return (prompt_start, start), episodes


def test_packed_rows_give_each_episode_the_outputs_and_gradients_that_it_has_alone(monkeypatch):
    monkeypatch.setattr(delta_rule, "DELTA_CHUNK", 8)
    rng = np.random.default_rng(0)
    lineages, episodes = zip(*(random_row(rng) for _ in range(12)), strict=True)
    lineage = Lineage(*np.array(lineages).swapaxes(0, 1))
    steps = random_steps(rng, len(episodes), TOKENS)
    probe = rng.normal(size=steps.v.shape).astype(np.float32)
    # Every prompt begins in its row, so this state must have no effect.
    state = np.ones((len(episodes), HEADS, KEY_SIZE, VALUE_SIZE), np.float32)

    def loss(steps):
        outputs, _ = in_chunks(steps, lineage, state)
        return (outputs * probe).sum(), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(steps)

    leaves = [torch.tensor(x, requires_grad=True) for x in steps]
    expected = torch.zeros(probe.shape)
    for row, own in enumerate(episodes):
        for places in own:
            expected[row, places] = reference([x[row, places][None] for x in leaves])[0][0]
    (expected * torch.tensor(probe)).sum().backward()
    np.testing.assert_allclose(outputs, expected.detach(), atol=2e-6)
    for ours, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(ours, leaf.grad, atol=1e-5)


@pytest.mark.parametrize("repeated", [False, True])
def test_chunks_and_single_tokens_go_on_from_a_state(repeated):
    rng = np.random.default_rng(1)
    steps = random_steps(rng, 1, 150)
    if repeated:
        # One key, written at full strength and never forgotten, is the hardest case for the triangular system.
        same_key = np.broadcast_to(steps.k[:, :1], steps.k.shape).copy()
        steps = steps._replace(k=same_key, log_decay=0 * steps.log_decay, strength=np.ones_like(steps.strength))
    state = rng.normal(size=(1, HEADS, KEY_SIZE, VALUE_SIZE)).astype(np.float32)
    expected, expected_state = reference([torch.tensor(x) for x in steps], torch.tensor(state))

    earlier = np.full((1, 149), -1)
    outputs, state = jax.jit(in_chunks)(Steps(*(x[:, :-1] for x in steps)), Lineage(earlier, earlier), state)
    last, state = jax.jit(one_token)(Steps(*(x[:, -1:] for x in steps)), state)
    np.testing.assert_allclose(np.concatenate([outputs, last], axis=1), expected, atol=1e-5)
    np.testing.assert_allclose(state, expected_state, atol=1e-5)


def test_the_backward_pass_keeps_two_states_for_each_chunk_and_the_inputs():
    tokens = 8 * delta_rule.DELTA_CHUNK
    steps = random_steps(np.random.default_rng(0), 1, tokens)
    lineage = Lineage(*jnp.zeros((2, 1, tokens), jnp.int32))
    state = jnp.zeros((1, HEADS, KEY_SIZE, VALUE_SIZE))
    _, backward = jax.eval_shape(partial(jax.vjp, lambda steps: in_chunks(steps, lineage, state)[0]), steps)
    kept = sum(x.size for x in jax.tree.leaves(backward) if x.dtype == np.float32)
    assert kept <= sum(x.size for x in steps) + 2 * 8 * state.size + delta_rule.DELTA_CHUNK**2
