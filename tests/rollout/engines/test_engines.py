"""One suite for both engines, judged by transformers."""

import shutil
from collections import Counter
from functools import cache

import jax
import numpy as np
import pytest
import torch

from policy.base.errors import PacelineError
from policy.snapshot import verify
from rollout.engines.interface import Request
from rollout.engines.registry import make_engine
from rollout.sampler import Sampler
from rollout.setup import Order, Sampling
from tests.hooks import patches
from tests.policy.files.folders import edit_json
from tests.tiny import (
    VOCAB,
    make_learner,
    make_tokenizer,
    perturb,
    random_groups,
    reference_logprobs,
    reference_model,
    sampler_setup,
    snapshot_of,
)
from tests.transfer import load_through_chunks

# Longer than two of vLLM's cache pages, so that its prefix cache gets hits.
PROMPT = tuple(range(10, 50))
STOP = tuple(range(0, VOCAB, 8))


@pytest.fixture(scope="module", params=["jax", pytest.param("vllm", marks=pytest.mark.vllm)])
def kind(request):
    if request.param == "vllm":
        patches.vllm_on_cpu()
    return request.param


@pytest.fixture(scope="module")
def build(kind, tiny):
    @cache
    def engine(**changes):
        return make_engine(sampler_setup(tiny(), kind, **changes), jax.devices()[:1])

    def loaded(**changes):
        engine(**changes).abort()
        engine(**changes).load_weights(snapshot_of(reference_model(tiny())))
        return engine(**changes)

    return loaded


@pytest.fixture
def model(tiny):
    return reference_model(tiny())


def generate(engine, sampling, prompts=(PROMPT,), seed=0, sampled=()):
    for index, prompt in enumerate(prompts):
        engine.add(Request(index, prompt, sampling, (seed, index), sampled))
    outputs = []
    while len(outputs) < len(prompts):
        outputs += engine.step()
    return sorted(outputs, key=lambda output: output.id)


def gap(model, output, prompt=PROMPT, temperature=1.0):
    expected = reference_logprobs(model, prompt, output.tokens, temperature).detach().numpy()
    return np.abs(expected - output.logprobs).max()


def next_logits(model, prompt=PROMPT):
    return model(torch.tensor([prompt])).logits[0, -1].detach()


def test_greedy_answers_are_those_of_transformers(build, model):
    (output,) = generate(build(), Sampling(12, 0.0))
    for at, token in enumerate(output.tokens):
        assert token == next_logits(model, PROMPT + output.tokens[:at]).argmax()
    assert (len(output.tokens), output.finish) == (12, "length")


def test_logprobs_include_the_temperature_and_nothing_of_the_models_own_defaults(build, model):
    # More requests than slots, from a prompt of one token to the longest.
    prompts = [tuple(range(60, 60 + length)) for length in (1, 2, 9, 48, 48, 17, 33, 8, 5, 21, 48)]
    for prompt, output in zip(prompts, generate(build(), Sampling(32, 0.7), prompts), strict=True):
        assert len(output.tokens) == 32
        assert gap(model, output, prompt, 0.7) < 1e-4


def test_tokens_are_drawn_from_the_whole_distribution(build, model):
    drawn = Counter(output.tokens[0] for output in generate(build(), Sampling(1, 0.7), [PROMPT[:3]] * 600))
    probabilities, ranked = (next_logits(model, PROMPT[:3]) / 0.7).softmax(-1).sort(descending=True)
    # The model's generation_config.json says top_k=20.
    for band in (slice(0, 3), slice(3, 20), slice(20, VOCAB)):
        share, expected = sum(drawn[token] for token in ranked[band].tolist()) / 600, probabilities[band].sum().item()
        assert abs(share - expected) < 4 * (expected * (1 - expected) / 600) ** 0.5


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.1}, {"top_k": 6, "top_p": 0.4}], ids=str)
def test_top_k_and_top_p_for_evaluation(build, model, limit):
    logits, ranked = next_logits(model).sort(descending=True)
    probabilities = logits[: limit.get("top_k")].softmax(-1)
    kept = int((probabilities.cumsum(0) - probabilities < limit.get("top_p", 2)).sum())
    assert 1 < kept < 6
    drawn = {output.tokens[0] for output in generate(build(), Sampling(1, 1.0, **limit), [PROMPT] * 60)}
    assert drawn == set(ranked[:kept].tolist())


def test_any_stop_token_ends_an_answer_even_at_the_cap(build):
    outputs = generate(build(stop_tokens=STOP), Sampling(4, 1.0), [PROMPT] * 80)
    for output in outputs:
        assert not set(output.tokens[:-1]) & set(STOP)
        assert output.finish == ("stop" if output.tokens[-1] in STOP else "length")
        assert output.finish == "stop" or len(output.tokens) == 4
    assert {(output.finish, len(output.tokens)) for output in outputs} >= {("stop", 1), ("stop", 4), ("length", 4)}
    assert len({output.tokens[-1] for output in outputs if output.finish == "stop"}) > 1


def test_a_stop_string_ends_an_answer_with_the_token_that_completes_it(build, model):
    tokenizer = make_tokenizer()
    # Of two tokens each, and one that ends inside the token "ab".
    strings = (*(first + second for first in "0123456789XYZ" for second in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"), "a")
    engine = build(stop_strings=strings, tokenizer=tokenizer.backend_tokenizer.to_str())
    for sampled in (), tuple(tokenizer.encode("7", add_special_tokens=False)):
        outputs = generate(engine, Sampling(32, 1.0), [PROMPT] * 40, sampled=sampled)
        for output in outputs:
            whole, before = (tokenizer.decode(sampled + tokens) for tokens in (output.tokens, output.tokens[:-1]))
            assert not any(string in before for string in strings)
            assert output.finish == ("stop" if any(string in whole for string in strings) else "length")
            assert gap(model, output, PROMPT + sampled) < 1e-4
        assert {output.finish for output in outputs} == {"stop", "length"}
    assert any(len(output.tokens) == 1 and "a" not in tokenizer.decode(output.tokens) for output in outputs)
    assert engine.abort() == []


def test_answers_differ_within_a_group_between_steps_and_between_samplers(build):
    one, another = build(), build(stop_tokens=STOP, seed=1)
    outputs = [
        generate(engine, Sampling(32, 1.0), [PROMPT] * 4, seed) for seed, engine in enumerate([one, one, another])
    ]
    assert len({output.tokens for group in outputs for output in group}) == 12


def test_a_request_goes_on_from_tokens_already_sampled(build, model):
    (output,) = generate(build(), Sampling(10, 1.0), sampled=(5, 6, 7))
    assert len(output.tokens) == 7
    assert gap(model, output, (*PROMPT, 5, 6, 7)) < 1e-4


def test_nothing_of_the_old_weights_survives_a_swap(build, model):
    engine = build()
    (before,) = generate(engine, Sampling(8, 1.0))
    snapshot = snapshot_of(perturb(model), 1)
    assert gap(model, before) > 0.1
    with pytest.raises(PacelineError, match="stale"):
        verify(snapshot, engine.checksums())
    engine.load_weights(snapshot)
    verify(snapshot, engine.checksums())
    assert gap(model, *generate(engine, Sampling(8, 1.0))) < 1e-4


def test_a_swap_in_mid_answer_keeps_the_tokens_so_far(build, model, tiny):
    sampler, old = Sampler(build()), reference_model(tiny())
    sampler.load(snapshot_of(old, 4))
    prompt = random_groups(0)[0].prompt
    # Half of the answers wait for a slot, and so begin on the new version.
    sampler.add(Order(7, prompt, 16, Sampling(32, 1.0), (0,)))
    for _ in range(4):
        assert not sampler.step()
    sampler.load(snapshot_of(perturb(model), 5))
    while not (done := sampler.step()):
        pass
    ((_, group),) = done
    assert [episode.version for episode in group.episodes] == [4] * 8 + [5] * 8
    for episode in group.episodes:
        by_old, by_new = (
            np.isclose(reference_logprobs(m, prompt.tokens, episode.tokens).detach(), episode.logprobs, atol=1e-4)
            for m in (old, model)
        )
        switch = by_old.argmin()
        assert len(episode.tokens) == 32
        assert (switch > 0) == (episode.version == 4)
        assert by_new[switch:].all()


def spoil_kv_cache(kind, engine):
    def spoiled(cache):
        return jax.tree.map(lambda array: jax.device_put(np.full(array.shape, 7, array.dtype), array.sharding), cache)

    if kind == "vllm":
        engine._runner.kv_caches[:] = spoiled(engine._runner.kv_caches)
    else:
        engine._prompts, engine._answers, engine._scratch = spoiled((engine._prompts, engine._answers, engine._scratch))


def test_preempted_answers_are_computed_again_and_finish_whole(kind, build, model):
    engine, sampled = build(), (5, 6, 7)
    assert engine.preempt() == 0
    # Eight answers run, and two wait for a slot.
    for index in range(10):
        engine.add(Request(index, PROMPT, Sampling(32, 1.0), (index,), sampled))
    for _ in range(2):
        assert not engine.step() + engine.step()
        assert engine.preempt() == 8
        # An engine that used any of the old keys and values again would now give wrong logprobs.
        spoil_kv_cache(kind, engine)
    outputs = []
    while len(outputs) < 10:
        outputs += engine.step()
    assert sorted(output.id for output in outputs) == list(range(10))
    for output in outputs:
        assert (len(output.tokens), output.finish) == (29, "length")
        assert gap(model, output, PROMPT + sampled) < 1e-4
    assert engine.abort() == []


def test_an_abort_after_a_preemption_returns_the_tokens_so_far(build, model):
    engine = build()
    engine.add(Request(0, PROMPT, Sampling(32, 1.0), (0,)))
    for _ in range(3):
        assert not engine.step()
    assert engine.preempt() == 1
    (output,) = engine.abort()
    assert output.tokens and output.finish is None
    assert gap(model, output) < 1e-4
    # The id can be used again, and nothing of the aborted answer comes with it.
    assert gap(model, *generate(engine, Sampling(8, 1.0))) < 1e-4


@pytest.mark.parametrize(
    ("family", "tied", "devices", "shape"),
    [
        ("llama", True, 1, {"head_dim": 64}),
        ("llama", False, 4, {}),
        ("qwen2", True, 2, {"hidden_size": 256}),
        ("qwen3", False, 2, {"head_dim": 128}),
        ("qwen3", True, 1, {"head_dim": 64}),
    ],
    ids=str,
)
def test_a_learner_on_four_devices_feeds_each_family(kind, tiny, tmp_path, family, tied, devices, shape):
    folder = tiny(family, tied, **shape)
    learner = make_learner(folder, tmp_path, devices=4, tensor_parallel=2)
    learner.learn(random_groups(0))
    learner.export(str(tmp_path / "model"))
    engine = make_engine(sampler_setup(folder, kind), jax.devices()[-devices:])
    load_through_chunks(Sampler(engine), learner.snapshot())
    (output,) = generate(engine, Sampling(8, 1.0))
    assert gap(reference_model(tmp_path / "model"), output) < 1e-4
    assert gap(reference_model(folder), output) > 0.05


@pytest.mark.parametrize("kind", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_a_config_with_a_wrappers_class_and_a_wrongly_tied_head_gives_the_stored_model(kind, tiny, tmp_path):
    original = tiny("qwen3", False, head_dim=128)
    folder = shutil.copytree(original, tmp_path / "model")
    edit_json(folder / "config.json", architectures=["FSDPQwen3ForCausalLM"], tie_word_embeddings=True)
    engine = make_engine(sampler_setup(folder, kind), jax.devices()[:1])
    Sampler(engine).load(make_learner(folder, tmp_path).snapshot())
    assert gap(reference_model(original), *generate(engine, Sampling(8, 1.0))) < 1e-4


def test_bfloat16_stays_within_the_default_policy_gap(kind, tiny, tmp_path, model):
    engine = make_engine(sampler_setup(tiny(), kind, dtype="bfloat16"), jax.devices()[:1])
    Sampler(engine).load(make_learner(tiny(), tmp_path, dtype="bfloat16").snapshot())
    assert 1e-4 < gap(model, *generate(engine, Sampling(32, 1.0))) < 0.1


@pytest.mark.parametrize("kind", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_a_prefix_cache_that_will_not_reset_is_an_error(build, model, monkeypatch):
    engine = build()
    monkeypatch.setattr(engine._llm, "reset_prefix_cache", lambda: False)
    with pytest.raises(PacelineError, match="prefix cache"):
        engine.load_weights(snapshot_of(model))


def test_evaluation_and_training_requests_share_a_batch(build, model):
    engine, outputs = build(), []
    temperatures = [0.0] * 5 + [0.5] * 9 + [0.0] * 2 + [2.0] * 4
    for index, temperature in enumerate(temperatures):
        engine.add(Request(index, PROMPT[: 9 + index // 4], Sampling(3 + index % 5, temperature), (index,)))
    while len(outputs) < len(temperatures):
        outputs += engine.step()
    gaps = {o.id: gap(model, o, PROMPT[: 9 + o.id // 4], temperatures[o.id] or 1.0) for o in outputs}
    assert {index: value for index, value in gaps.items() if value > 1e-4} == {}


@pytest.mark.parametrize("kind", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_answers_that_vllm_preempts_stay_right(build, model, monkeypatch):
    engine = build(longest_prompt=15, max_new_tokens=8, concurrent_episodes=16, vllm_memory_fraction=0.3)
    scheduler, preempted = engine._engine.engine_core.engine_core.scheduler, []
    preempt = scheduler._preempt_request
    monkeypatch.setattr(scheduler, "_preempt_request", lambda *a, **k: preempted.append(1) or preempt(*a, **k))
    outputs = generate(engine, Sampling(8, 0.8), [PROMPT[:14]] * 16)
    assert preempted
    assert max(gap(model, output, PROMPT[:14], 0.8) for output in outputs) < 1e-4


@pytest.mark.parametrize("kind", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_a_group_is_one_request_to_vllm_and_an_abort_leaves_nothing_of_it(build):
    engine = build()
    processor = engine._engine.output_processor
    for index in range(8):
        engine.add(Request(index, PROMPT[index // 4 :], Sampling(32, 1.0), (index,)))
    assert not engine.step()
    assert [parent.n for parent in processor.parent_requests.values()] == [4, 4]
    assert sorted(output.id for output in engine.abort()) == list(range(8))
    assert not (processor.parent_requests or processor.request_states or processor.external_req_ids)


@pytest.mark.parametrize("kind", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_vllm_fetches_two_logprobs_for_a_token_and_makes_no_object_of_them(build, model, monkeypatch):
    from vllm.v1.engine import logprobs

    widths, append = [], logprobs.append_logprobs_for_next_position

    def note_width(kept, token_ids, *rest):
        widths.append(len(token_ids))
        append(kept, token_ids, *rest)

    monkeypatch.setattr(logprobs, "append_logprobs_for_next_position", note_width)
    monkeypatch.setattr("vllm.logprobs.Logprob", None)
    assert gap(model, *generate(build(), Sampling(8, 1.0))) < 1e-4
    # The token that was drawn and the likeliest one. vLLM's default would fetch 21.
    assert widths == [2] * 8
