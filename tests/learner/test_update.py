from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from learner.gradient import accumulate, add_afterwards
from learner.update import Learner
from policy.base.config import Lora
from policy.base.episodes import Segment
from policy.base.errors import PacelineError
from tests.tiny import (
    assert_trees_close,
    by_name,
    gradient_of,
    make_learner,
    naive_loss,
    note_gradients,
    random_groups,
    reference_logprobs,
    reference_model,
)


def naive_gradient(model, groups, **kl):
    loss = naive_loss(model, groups, **kl)
    loss.backward()
    return loss.item(), {name: value.grad.numpy() for name, value in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "tied", "layout"),
    [
        ("llama", False, {"micro_batch_tokens": 5}),
        ("llama", False, {"micro_batch_tokens": 64}),
        ("llama", False, {"micro_batch_tokens": 200, "remat": False}),
        ("llama", False, {"devices": 4, "micro_batch_tokens": 30}),
        ("llama", False, {"devices": 3}),
        ("qwen2", True, {"devices": 4, "tensor_parallel": 2}),
        ("qwen3", True, {"devices": 2, "tensor_parallel": 2}),
    ],
    ids=str,
)
def test_the_gradient_is_the_naive_one_whatever_the_packing_or_mesh(tiny, tmp_path, family, tied, layout):
    learner, groups = make_learner(tiny(family, tied), tmp_path, **layout), random_groups(0)
    loss, expected = naive_gradient(reference_model(tiny(family, tied)), groups)
    gradient = gradient_of(learner, groups)
    assert min(np.abs(value).max() for value in expected.values()) > 1e-3
    assert_trees_close(by_name(learner, gradient.arrays), expected, 1e-5)
    assert gradient.sums.loss / sum(len(e.tokens) for group in groups for e in group.episodes) == pytest.approx(
        loss, abs=1e-5
    )


def test_an_accelerators_way_of_adding_up_micro_batches_gives_the_naive_gradient(tiny, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("learner.gradient.add_in_place", lambda *given: calls.append(1) or add_afterwards(*given))
    # No other test has this size, so the program is traced now.
    learner, groups = make_learner(tiny(), tmp_path, devices=2, micro_batch_tokens=31), random_groups(0)
    _, expected = naive_gradient(reference_model(tiny()), groups)
    assert_trees_close(by_name(learner, gradient_of(learner, groups).arrays), expected, 1e-5)
    assert calls


def test_the_whole_gradient_through_splash(tiny, tmp_path):
    learner, groups = make_learner(tiny(), tmp_path), random_groups(0)
    learner.kernel = "splash"
    _, expected = naive_gradient(reference_model(tiny()), groups)
    assert_trees_close(by_name(learner, gradient_of(learner, groups).arrays), expected, 1e-5)

    def with_a_reply(episode):
        if len(episode.tokens) < 4:
            return episode
        return replace(episode, segments=(Segment(1, 0), Segment(2, None), Segment(len(episode.tokens) - 3, 0)))

    talks = [replace(group, episodes=tuple(map(with_a_reply, group.episodes))) for group in groups]
    through_splash = by_name(learner, gradient_of(learner, talks).arrays)
    learner.kernel = "xla"
    assert_trees_close(through_splash, by_name(learner, gradient_of(learner, talks).arrays), 1e-5)


def test_the_kl_term_is_against_the_starting_model(tiny, tmp_path):
    learner, groups = make_learner(tiny(), tmp_path, rl={"kl_weight": 0.3}), random_groups(1, version=1)
    assert learner.learn(random_groups(0)).metrics["kl"] == pytest.approx(0, abs=1e-9)
    learner.export(str(tmp_path / "moved"))
    moved = reference_model(tmp_path / "moved")
    _, expected = naive_gradient(moved, groups, reference=reference_model(tiny()), kl_weight=0.3)
    assert_trees_close(by_name(learner, gradient_of(learner, groups).arrays), expected, 1e-5)
    assert learner.learn(groups).metrics["kl"] > 0.01


def test_bfloat16_compute_gives_nearly_the_same_gradient_in_float32(tiny, tmp_path):
    def flat_gradient(dtype):
        gradient = gradient_of(make_learner(tiny(), tmp_path, dtype=dtype), random_groups(0))
        return np.concatenate([np.asarray(array).ravel() for array in gradient.arrays.values()])

    wide, narrow = flat_gradient("float32"), flat_gradient("bfloat16")
    assert narrow.dtype == np.float32
    assert 1e-4 < np.linalg.norm(narrow - wide) / np.linalg.norm(wide) < 0.05


def test_three_updates_equal_pytorchs_adamw(tiny, tmp_path):
    settings = {"learning_rate": 1e-3, "max_grad_norm": 0.5, "weight_decay": 0.2, "warmup_steps": 2}
    learner, model = make_learner(tiny(), tmp_path, optimizer=settings), reference_model(tiny())
    by_decay = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.2 * (n - 1)} for n in (1, 2)
    ]
    adamw = torch.optim.AdamW(by_decay)
    for step, rate in enumerate([5e-4, 1e-3, 1e-3]):
        groups = random_groups(step, version=step)
        adamw.zero_grad()
        naive_loss(model, groups).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        for group in adamw.param_groups:
            group["lr"] = rate
        adamw.step()
        assert norm > 0.5
        assert learner.learn(groups).metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    expected = {name: value.detach().numpy() for name, value in model.named_parameters()}
    assert_trees_close(by_name(learner, learner.state["weights"]), expected, 2e-5)


def test_groups_without_variance_are_skipped_but_the_gap_is_still_measured(tiny, tmp_path):
    learner = make_learner(tiny(), tmp_path)
    groups = random_groups(0, rewards=[(1, 1, 1, 1), (0, 0, 0, 0)] * 4)
    update = learner.learn(groups)
    assert update.advantages == [[0] * 4] * 8
    assert update.metrics["loss"] == update.metrics["grad_norm"] == 0
    assert update.metrics["policy_gap"] > 0
    assert 0 < update.metrics["tokens/trained"] <= 64
    assert learner.state["count"] == 1
    assert learner.reference is None


def test_a_step_without_tokens_has_a_loss_of_zero(tiny, tmp_path):
    group = random_groups(0)[0]
    empty = replace(group, episodes=tuple(replace(e, tokens=(), logprobs=()) for e in group.episodes))
    assert make_learner(tiny(), tmp_path).learn([empty]).metrics["loss"] == 0


def test_a_large_policy_gap_stops_before_the_update(tiny, tmp_path):
    learner = make_learner(tiny(), tmp_path, rl={"max_policy_gap": 0.1})
    with pytest.raises(
        PacelineError, match=r"Step 1 stopped before its update: policy_gap is .* rl.max_policy_gap=0.1"
    ):
        learner.learn(random_groups(0))
    assert learner.version == learner.state["count"] == 0


def test_a_gradient_that_is_not_finite_changes_nothing(tiny, tmp_path):
    learner, (group, *_) = make_learner(tiny(), tmp_path), random_groups(0, version=-1)
    poisoned = replace(group.episodes[0], logprobs=(float("nan"),) * len(group.episodes[0].tokens))
    before = jax.tree.map(np.array, learner.state)
    assert learner.learn([replace(group, episodes=(poisoned, *group.episodes[1:]))]).metrics["update_skipped"] == 1
    jax.tree.map(np.testing.assert_array_equal, learner.state, before)


def test_fifty_steps_of_random_lengths_compile_once(tiny, tmp_path, own_programs):
    learner = make_learner(
        tiny(), tmp_path, devices=2, optimizer={"learning_rate": 1e-5, "schedule": "cosine"}, steps=50
    )
    before = accumulate._cache_size()
    for step in range(50):
        learner.learn(random_groups(step, version=step))
        learner.snapshot()
    assert accumulate._cache_size() - before <= 1
    assert learner._programs.apply._cache_size() == learner._programs.unstack._cache_size() == 1


def test_remat_lowers_the_compiled_memory(tiny, tmp_path):
    def temporaries(remat, tokens):
        learner = make_learner(tiny(num_hidden_layers=8), tmp_path, remat=remat, micro_batch_tokens=tokens)
        compiled = learner._programs.lower_gradient(learner._program(24)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    with_remat = temporaries(remat=True, tokens=256)
    assert 2 * temporaries(remat=True, tokens=64) < with_remat < temporaries(remat=False, tokens=256) / 2


def test_compiled_ahead_no_length_compiles_again(tiny, tmp_path, monkeypatch, caplog, own_programs):
    # cuDNN's path has several shapes. XLA stands in for the library call.
    attention = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation, **k: attention(*a, **k))
    monkeypatch.setattr("learner.update.choose_kernel", lambda *_: "cudnn")
    rl = {"kl_weight": 0.1, "passes": 2, "mini_batches": 2, "max_lag": 1}
    setup = make_learner(tiny(), tmp_path, longest_episode=144, rl=rl).setup
    learner = Learner(setup, jax.devices()[:2], compile_ahead=True)
    short = random_groups(0, [(1, 0, 2)] * 2)
    long = [replace(group, prompt=replace(group.prompt, tokens=(7,) * 130)) for group in short]
    assert learner._program(24).shape != learner._program(130).shape
    with jax.log_compiles():
        for groups in (short, long):
            assert learner.learn(groups).metrics["grad_norm"] > 0
        assert "XLA compilation" not in caplog.text
        jax.jit(lambda: 1)()
        assert "XLA compilation" in caplog.text


def test_every_mini_batch_is_compared_with_the_learner_at_the_start_of_the_step(tiny, tmp_path):
    groups = random_groups(0, rewards=[(1, 0), (0, 1)])
    model, at_start = reference_model(tiny()), reference_model(tiny())
    learner = make_learner(tiny(), tmp_path, rl={"mini_batches": 2, "passes": 2}, optimizer={"max_grad_norm": 1e6})
    gradients, adamw = note_gradients(learner), torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    assert learner.learn(groups).metrics["clipped"] > 0
    assert (learner.version, learner.state["count"]) == (1, 4)
    for group, gradient in zip(groups * 2, gradients, strict=True):
        adamw.zero_grad()
        for episode in group.episodes:
            now = reference_logprobs(model, group.prompt.tokens, episode.tokens, 0.7)
            old = reference_logprobs(at_start, group.prompt.tokens, episode.tokens, 0.7)
            ratio, advantage = (now - old.detach()).exp(), (episode.reward - 0.5) / (0.5**0.5 + 1e-4)
            weight = (old.detach() - torch.tensor(episode.logprobs)).exp().clamp(max=2)
            terms = -weight * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (terms.sum() / sum(len(e.tokens) for e in group.episodes)).backward()
        expected = {name: value.grad.numpy() for name, value in model.named_parameters()}
        assert_trees_close(by_name(learner, gradient), expected, 1e-3)
        adamw.step()


@pytest.mark.parametrize(("algorithm", "lora"), [("grpo", None), ("gspo", Lora(4, 8))])
def test_the_gradient_lowers_for_a_tpu_with_splash_attention(tiny, tmp_path, monkeypatch, algorithm, lora):
    learner = make_learner(
        tiny("qwen3", head_dim=128), tmp_path, 2, {"algorithm": algorithm}, dtype="bfloat16", lora=lora
    )
    learner.kernel = "splash"
    program, programs = learner._program(24), learner._programs
    with monkeypatch.context() as patch:
        # On any other platform the kernels are interpreted.
        patch.setattr(jax.Device, "platform", "tpu")
        traced = accumulate.trace(program, programs.state_like()["weights"], *programs._inputs(program), 1)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    for name in ("tpu_custom_call", "splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"):
        assert name in text
