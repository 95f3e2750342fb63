"""Checks that the jax engine's recurrent layers take in every token of an episode once, and no other token."""

import jax
import pytest

from rollout.engines.embedded import engine as jax_engine
from rollout.engines.embedded import tiling
from rollout.engines.embedded.limits import EmbeddedLimits
from rollout.engines.interface import Request
from rollout.engines.limits import SamplerShape
from rollout.setup import Sampling
from tests.families import load_family, write_family
from tests.rollout.engines.test_engines import PROMPT, gap
from tests.rollout.engines.test_jax_engine import run
from tests.tiny import make_tokenizer, perturb, sampler_setup, snapshot_of

pytestmark = pytest.mark.families

STOP_TOKENS = tuple(range(100, 104))
STOP_STRINGS = tuple("ABCD")
SLOTS, LONGEST_PROMPT, MAX_NEW_TOKENS = 16, 40, 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen3.5"), "qwen3.5-moe", model_type="qwen3_5_text")


@pytest.fixture(scope="module")
def compiled(folder):
    """An accelerator's tiling, on two devices. It decodes a wide tile in place, and gathers a narrow one."""
    setup = sampler_setup(
        folder,
        concurrent_episodes=SLOTS,
        longest_prompt=LONGEST_PROMPT,
        max_new_tokens=MAX_NEW_TOKENS,
        stop_tokens=STOP_TOKENS,
        stop_strings=STOP_STRINGS,
        tokenizer=make_tokenizer().backend_tokenizer.to_str(),
        has_turns=True,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_engine, "PREFILL_CHUNK", 16)
        patch.setattr(tiling, "NARROWEST_WIDTH", 4)
        patch.setattr(jax_engine, "choose_tiling", lambda _, *sizes: tiling.choose_tiling(False, *sizes))
        return jax_engine.JaxEngine(setup, jax.devices()[:2])


@pytest.fixture
def model(folder):
    return load_family(folder)


@pytest.fixture
def engine(compiled, model):
    compiled.abort()
    compiled.load_weights(snapshot_of(model))
    return compiled


def request(number, prompt=PROMPT, sampled=(), **fields):
    return Request(number, prompt, Sampling(MAX_NEW_TOKENS, 1.0), (number, len(sampled)), sampled, **fields)


def assert_right(model, requests, outputs):
    for one in requests:
        assert gap(model, outputs[one.id], one.prompt + one.sampled) < 1e-4


def test_answers_go_on_from_their_prompt_which_is_computed_once(engine, model):
    # The prompts are shorter than the convolution, end on a chunk's border, or end within a chunk.
    prompts = [PROMPT[:length] for length in (1, 2, 17, 40)]
    # Each group needs two rows of the cache of prompts, and some of its answers have tokens already.
    requests = [request(n, prompts[n // 6], PROMPT[: n % 3]) for n in range(24)]
    before = engine.prefilled_tokens
    outputs, shapes = run(engine, requests)
    assert_right(model, requests, outputs)
    assert {width for width, _ in shapes} == {4, SLOTS}
    computed = sum(len(prompt) - 1 for prompt in prompts) + sum(len(one.sampled) for one in requests)
    assert engine.prefilled_tokens - before == computed


def test_a_later_turn_computes_only_its_result_and_at_most_the_turn_before(engine, model):
    result = (70, 71, 72)
    endings = set()
    for number in range(5):
        turn = request(number, conversation=f"talk {number}")
        last = run(engine, [turn])[0][number]
        while len(history := (*turn.sampled, *last.tokens, *result)) < MAX_NEW_TOKENS:
            by_string = last.tokens[-1] not in STOP_TOKENS
            # Other answers take over the slot and the scratch row. They also keep a burst going after the turn ends.
            others = [request(100 + n, (number + n,)) for n in range(3)]
            run(engine, others)
            turn = request(number, sampled=history, conversation=turn.conversation, turn_start=len(history))
            before = engine.prefilled_tokens
            outputs, _ = run(engine, [*others, turn])
            assert_right(model, [turn], outputs)
            again = engine.prefilled_tokens - before - len(result)
            assert again in ((0, len(last.tokens)) if by_string else (0,))
            endings.add((by_string, again > 0))
            last = outputs[number]
    assert endings >= {(False, False), (True, True)}


def test_preempted_answers_finish_as_they_would_have(engine, model):
    requests = [request(n, PROMPT[: 9 + n // 4]) for n in range(20)]
    unbroken, _ = run(engine, requests)
    for one in requests:
        engine.add(one)
    outputs, preempted = {}, 0
    while len(outputs) < len(requests):
        if finished := engine.step():
            outputs |= {output.id: output for output in finished}
            preempted += engine.preempt()
    assert preempted
    assert {n: output.tokens for n, output in outputs.items()} == {n: output.tokens for n, output in unbroken.items()}
    assert_right(model, requests, outputs)


def test_no_memory_outlives_the_weights_that_made_it(engine, model):
    first = run(engine, [request(0, conversation="talk")])[0][0]
    assert first.finish == "stop"
    engine.load_weights(snapshot_of(perturb(model)))
    history = (*first.tokens, 70)
    requests = [request(0, sampled=history, conversation="talk", turn_start=len(history)), request(1)]
    assert_right(model, requests, run(engine, requests)[0])


def test_the_host_keeps_a_limited_number_of_memories(engine):
    most = tiling.PAUSED_CACHES * engine._tiling.memory_rows
    # The limit on keys and values would be reached first.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._paused, "_most_tokens", 10**9)
        run(engine, [request(n, conversation=f"talk {n}") for n in range(most + 20)])
    # The conversations share one more memory, which is their prompt's.
    assert len(engine._paused._by_name) == most - 1


def test_the_planner_counts_the_bytes_that_a_device_holds(engine, folder):
    held = engine._prompts, engine._answers, engine._scratch, engine._memories.arrays
    shape = SamplerShape(
        arch=sampler_setup(folder).model.architecture,
        element_bytes=4,
        devices=2,
        episodes=SLOTS,
        group_size=4,
        longest_prompt=LONGEST_PROMPT,
        max_new_tokens=MAX_NEW_TOKENS,
    )
    on_one_device = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(held))
    assert EmbeddedLimits().memory(shape).kv_cache == on_one_device
