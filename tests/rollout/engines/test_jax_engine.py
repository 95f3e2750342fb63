from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from policy.products import linear
from rollout.engines.embedded import engine as jax_engine
from rollout.engines.embedded import tiling
from rollout.engines.embedded.decoding import draw
from rollout.engines.embedded.engine import JaxEngine
from rollout.engines.embedded.slots import Slots
from rollout.engines.interface import Request
from rollout.setup import Sampling
from tests.rollout.engines.test_engines import PROMPT, STOP, gap, generate
from tests.tiny import reference_model, sampler_setup, snapshot_of


def loaded(folder, devices=1, **changes):
    engine = JaxEngine(sampler_setup(folder, **changes), jax.devices()[:devices])
    engine.load_weights(snapshot_of(reference_model(folder)))
    return engine


@contextmanager
def compiled_as_in_a_run():
    """Tests that compare logprobs bit for bit need XLA's optimizations. The others compile faster without them."""
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module")
def engine(tiny):
    with compiled_as_in_a_run():
        return loaded(tiny(), stop_tokens=STOP)


def test_an_answer_depends_on_its_seed_alone(engine):
    sampling = Sampling(32, 1.0)
    among_its_own = generate(engine, sampling, [PROMPT] * 12)
    among_others = generate(engine, sampling, [PROMPT[:n] for n in range(1, 12)] + [PROMPT])
    assert among_its_own[-1] == among_others[-1]
    assert among_its_own != generate(engine, sampling, [PROMPT] * 12, seed=1)


def test_a_group_is_prefilled_once_even_if_it_waits_for_slots(engine):
    before = engine.prefilled_tokens
    generate(engine, Sampling(8, 1.0), [PROMPT[1:]] * 12 + [PROMPT[2:]] * 12)
    # A prompt's last token is left to the first step of decoding.
    assert engine.prefilled_tokens - before == len(PROMPT[1:-1]) + len(PROMPT[2:-1])


def test_nothing_compiles_after_the_start(engine, caplog):
    with jax.log_compiles():
        generate(engine, Sampling(9, 0.5, top_k=4), [PROMPT[:n] for n in range(1, 40)])
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text


def test_a_prompt_of_several_chunks_in_a_single_slot(tiny, monkeypatch):
    monkeypatch.setattr(jax_engine, "PREFILL_CHUNK", 16)
    engine = loaded(tiny(), longest_prompt=40, max_new_tokens=2, concurrent_episodes=1)
    for output in generate(engine, Sampling(2, 1.0), [PROMPT] * 2):
        assert gap(reference_model(tiny()), output) < 1e-4


def uneven_groups():
    """Returns ten groups of four, of which the last goes on from tokens already sampled."""
    return [
        Request(n, PROMPT[: 1 + 3 * (n // 4)], Sampling(4 + n * n % 57, 0.8), (n,), (5, 6, n) if n >= 36 else ())
        for n in range(40)
    ]


def run(engine, requests):
    """Returns the outputs by id, and the width and span of each tile."""
    outputs, shapes, programs = {}, set(), engine._decode

    class Watched:
        def __getitem__(self, shape):
            shapes.add(shape)
            return programs[shape]

    engine._decode = Watched()
    for request in requests:
        engine.add(request)
    while len(outputs) < len(requests):
        outputs |= {output.id: output for output in engine.step()}
    engine._decode = programs
    return outputs, shapes


@pytest.mark.parametrize(("on_cpu", "devices"), [(True, 1), (False, 1), (False, 2)])
def test_tiles_follow_the_live_answers_and_all_give_the_right_logprobs(tiny, monkeypatch, on_cpu, devices):
    monkeypatch.setattr(tiling, "SHORTEST_SPAN", 32)
    monkeypatch.setattr(tiling, "CPU_LONG_SPAN", 32)
    monkeypatch.setattr(jax_engine, "choose_tiling", lambda _, *sizes: tiling.choose_tiling(on_cpu, *sizes))
    with compiled_as_in_a_run() if on_cpu else nullcontext():
        engine = loaded(tiny(), devices, concurrent_episodes=32, max_new_tokens=64)
    model = reference_model(tiny())
    outputs, shapes = run(engine, uneven_groups())
    assert shapes == {(16, 32), (16, 64)} if on_cpu else shapes >= {(32, 32), (32, 64), (8, 64)}
    for request in uneven_groups():
        assert len(request.sampled + outputs[request.id].tokens) == request.sampling.max_new_tokens
        assert gap(model, outputs[request.id], request.prompt + request.sampled, 0.8) < 1e-4
    if on_cpu:
        others = [replace(request, id=100 + request.id, seed=(9, request.id)) for request in uneven_groups()]
        again, _ = run(engine, others[:13] + uneven_groups()[::-3])
        assert all(again[n] == outputs[n] for n in range(39, -1, -3))


def test_a_gpus_programs_lower_for_cuda(tiny, monkeypatch):
    jit, texts = jax.jit, []

    def jit_and_lower_for_cuda(function, **options):
        def lower(*arguments):
            traced = jit(function, **options).trace(*arguments)
            texts.append(traced.lower(lowering_platforms=("cuda",)).as_text())
            return SimpleNamespace(compile=lambda: None)

        return SimpleNamespace(lower=lower)

    monkeypatch.setattr(jax_engine, "jax", SimpleNamespace(**vars(jax) | {"jit": jit_and_lower_for_cuda}))
    monkeypatch.setattr(jax_engine, "choose_tiling", lambda _, *sizes: tiling.choose_tiling(False, *sizes))
    gpu = SimpleNamespace(devices=np.array([SimpleNamespace(platform="gpu")]))
    for module in ("policy.decoder", "policy.layer"):
        monkeypatch.setattr(f"{module}.linear", lambda x, weight, _, *out: linear(x, weight, gpu, *out))
    JaxEngine(sampler_setup(tiny(), dtype="bfloat16", concurrent_episodes=32), jax.devices()[:1])
    assert sum("@jit_run_decode" in text for text in texts) == 2
    assert len(texts) == 5 and all("bf16" in text for text in texts)


def test_a_vocabulary_of_several_blocks_is_drawn_from_evenly():
    logits = np.full((4000, 700), -np.inf, np.float32)
    chances = {3: 0.1, 255: 0.2, 256: 0.05, 600: 0.4, 699: 0.25}
    logits[:, list(chances)] = np.log(list(chances.values())) + 50
    tile = Slots(tiling.choose_tiling(True, 8, 4, 8, 8)).describe({}, 4000)
    tile.temperature[:10] = 0
    tokens, logprobs = draw(jax.numpy.array(logits), tile, np.random.default_rng(0).random((4000, 2), "f4"))
    assert tokens[:10].tolist() == [600] * 10
    assert {token: n / 4000 for token, n in Counter(tokens.tolist()).items()} == pytest.approx(chances, abs=0.025)
    np.testing.assert_allclose(np.exp(logprobs), [chances[token] for token in tokens.tolist()], rtol=1e-4)


def test_with_several_turns_every_slot_may_have_another_prompt():
    slots = Slots(tiling.choose_tiling(False, 64, 16, 8, 8, has_turns=True))
    assert all(slots.admit(Request(n, (n,), Sampling(8, 1.0), (n,))) for n in range(64))


def test_a_group_shares_one_row_and_waits_while_every_row_is_taken():
    slots, sampling = Slots(tiling.choose_tiling(False, 64, 16, 8, 8)), Sampling(8, 1.0)
    group = [slots.admit(Request(n, (1, 2), sampling, (n,))) for n in range(16)]
    assert [(answer.prompt, new) for answer, new in group] == [(0, True)] + [(0, False)] * 15
    alone = [slots.admit(Request(n, (n,), sampling, (n,))) for n in range(16)]
    assert alone.pop() is None
    slots.release(alone[4][0])
    answer, new = slots.admit(Request(99, (99,), sampling, (0,)))
    assert (answer.prompt, answer.slot, new) == (5, 20, True)
