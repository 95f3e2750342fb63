"""Conversations on both engines, judged by transformers and by the learner."""

from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

from policy.base.episodes import Prompt
from rollout.engines.embedded.paused import PausedConversations
from rollout.engines.registry import make_engine
from rollout.sampler import Sampler
from rollout.setup import Order, Sampling, Turn
from tests.hooks import patches
from tests.rollout.engines.turns import converse
from tests.tiny import (
    VOCAB,
    make_learner,
    make_tokenizer,
    reference_logprobs,
    reference_model,
    sampler_setup,
    snapshot_of,
)

PROMPTS = [tuple(range(10, 50)), (7,), tuple(range(60, 83)), tuple(range(20, 68)), (5, 6, 9)]
SLOTS, BUDGET = 4, 320
STOP_STRING = "Z"


@pytest.fixture(scope="module", params=["jax", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request, tiny):
    if request.param == "vllm":
        patches.vllm_on_cpu()
    setup = sampler_setup(
        tiny(),
        request.param,
        stop_tokens=tuple(range(0, VOCAB, 16)),
        max_new_tokens=BUDGET,
        concurrent_episodes=SLOTS,
        group_size=2,
        has_turns=True,
        stop_strings=(STOP_STRING,),
        tokenizer=make_tokenizer().backend_tokenizer.to_str(),
    )
    # vLLM's prefix cache serves a history only if it has room for all open conversations.
    with mock.patch.object(patches, "VLLM_BYTES", 12 << 20):
        return make_engine(setup, jax.devices()[:1])


@pytest.fixture
def sampler(engine, tiny):
    sampler = Sampler(engine, SLOTS)
    sampler.load(snapshot_of(reference_model(tiny())))
    return sampler


def largest_gap(model, groups):
    gaps = []
    for group in groups:
        for episode in group.episodes:
            expected = reference_logprobs(model, group.prompt.tokens, episode.tokens, 0.7).detach().numpy()
            gaps.append(np.abs(expected - episode.logprobs)[episode.mask].max())
    return max(gaps)


def test_eight_turns_have_transformers_logprobs_and_do_not_compute_their_history_again(sampler, engine, tiny):
    before = engine.prefilled_tokens
    groups = converse(sampler, PROMPTS, group_size=2, turns=8, budget=BUDGET)
    assert largest_gap(reference_model(tiny()), groups) < 1e-4
    episodes = [(group, episode) for group in groups for episode in group.episodes]
    assert max(len(episode.segments) for _, episode in episodes) == 15
    finished = sum(len(group.prompt.tokens) + len(episode.tokens) for group, episode in episodes)
    assert 0.2 * finished < engine.prefilled_tokens - before < 1.3 * finished


def test_the_gap_is_small_on_later_turns_across_a_swap(sampler, tiny, tmp_path):
    limits = {"max_lag": 1, "max_policy_gap": 1e-3}
    learner = make_learner(tiny(), tmp_path, rl=limits, longest_episode=48 + BUDGET, max_new_tokens=BUDGET)

    def rewarded(groups):
        return [
            replace(group, episodes=tuple(replace(one, reward=n) for n, one in enumerate(group.episodes)))
            for group in groups
        ]

    learner.learn(rewarded(converse(sampler, PROMPTS[:2], group_size=2, turns=2, budget=BUDGET)))

    def swap_in_the_middle(count):
        if count == 14:
            sampler.load(learner.snapshot())

    groups = converse(sampler, PROMPTS[:4], group_size=2, turns=4, budget=BUDGET, after_turn=swap_in_the_middle)
    assert any({0, None, 1} == {one.version for one in e.segments} for group in groups for e in group.episodes)
    metrics = learner.learn(rewarded(groups)).metrics
    assert metrics["policy_gap/checked"] < 1e-4 < 1e-2 < metrics["policy_gap"]


def test_a_stop_string_in_the_history_does_not_end_the_next_turn(sampler):
    history = tuple(make_tokenizer().encode(f"a{STOP_STRING}", add_special_tokens=False))
    for seed in range(6):
        sampler.add(Order(0, Prompt(PROMPTS[0], "", ""), 1, Sampling(BUDGET, 1.0), (seed,), Turn(str(seed), history)))
    done = []
    while len(done) < 6:
        done += sampler.step()
    assert max(len(group.episodes[0].tokens) for _, group in done) > 8


def test_the_turns_of_an_earlier_ticket_get_the_free_slots_first(sampler):
    for ticket in [9] * 2 * SLOTS + [1] * SLOTS:
        sampler.add(Order(ticket, Prompt(PROMPTS[0], "", ""), 1, Sampling(1, 1.0), (0,), Turn("any")))
    done = []
    while len(done) < 3 * SLOTS:
        done += sampler.step()
    assert [order.ticket for order, _ in done[:SLOTS]] == [1] * SLOTS


@pytest.mark.parametrize("engine", ["jax"], indirect=True)
def test_on_a_cpu_an_episode_does_not_depend_on_when_its_replies_come(sampler, engine):
    early, late = (converse(sampler, PROMPTS, 2, turns=4, budget=BUDGET, wait=wait) for wait in (0, 9))
    assert early == late
    assert not engine._paused._by_name and not engine._paused._prompts


@pytest.mark.parametrize("engine", ["jax"], indirect=True)
def test_a_history_for_which_the_host_has_no_room_is_computed_again(sampler, engine, tiny, monkeypatch):
    # As on an accelerator, with room for two pages.
    monkeypatch.setattr(engine, "_paused", PausedConversations(replace(engine._tiling, repeatable=False, slots=1), 128))
    before = engine.prefilled_tokens
    groups = converse(sampler, PROMPTS, group_size=2, turns=8, budget=BUDGET)
    assert largest_gap(reference_model(tiny()), groups) < 1e-4
    assert engine.prefilled_tokens - before > 1.3 * sum(len(e.tokens) for group in groups for e in group.episodes)
