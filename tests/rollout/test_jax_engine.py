import jax
import pytest

from rollout import jax_engine
from rollout.jax_engine import JaxEngine
from rollout.setup import Sampling
from tests.rollout.test_engines import PROMPT, STOP, gap, generate
from tests.tiny import reference_model, sampler_setup, snapshot_of


def loaded(folder, **changes):
    engine = JaxEngine(sampler_setup(folder, **changes), jax.devices()[:1])
    engine.load_weights(snapshot_of(reference_model(folder)))
    return engine


@pytest.fixture(scope="module")
def engine(tiny):
    return loaded(tiny(), stop_tokens=STOP)


def test_an_answer_depends_on_its_seed_alone(engine):
    sampling = Sampling(32, 1.0)
    among_its_own = generate(engine, sampling, [PROMPT] * 12)
    among_others = generate(engine, sampling, [PROMPT[:n] for n in range(1, 12)] + [PROMPT])
    assert among_its_own[-1] == among_others[-1]
    assert among_its_own != generate(engine, sampling, [PROMPT] * 12, seed=1)


def test_a_group_is_prefilled_once_even_if_it_waits_for_slots(engine, monkeypatch):
    calls, prefill = [], engine._prefill
    monkeypatch.setattr(engine, "_prefill", lambda *arguments: calls.append(1) or prefill(*arguments))
    generate(engine, Sampling(8, 1.0), [PROMPT[1:]] * 12 + [PROMPT[2:]] * 12)
    assert len(calls) == 2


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
