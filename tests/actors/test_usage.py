"""The times that the driver works out from its calls, against a sampler that is played through slot by slot."""

import heapq
import random

import pytest

from actors.usage import Call, Draw, UsageMeter

TOKEN_S, GROUP = 0.01, 4


@pytest.mark.parametrize("seed", range(5))
def test_the_times_are_those_of_a_sampler_that_serves_in_order(seed):
    draw = random.Random(seed)
    groups_at_once = draw.randint(1, 4)
    meter, free_at, asked_at = UsageMeter(groups_at_once * GROUP, max_lag=1), [0.0] * groups_at_once, 0.0
    decoding, waits = {1: [], 2: [], 3: []}, dict.fromkeys((1, 2, 3), 0.0)
    for ticket in range(18):
        step, tokens = ticket // 6 + 1, draw.randint(10, 100)
        asked_at += draw.uniform(0, 0.2)
        got_slots_at = max(asked_at, heapq.heappop(free_at))
        ended = got_slots_at + tokens * TOKEN_S
        heapq.heappush(free_at, ended)
        calls = [Call(asked_at, ended, GROUP, tokens)]
        meter.add_draw(step, ticket, Draw("sampler 0", GROUP, 0.5, ended - asked_at, calls))
        decoding[step].append(tokens * TOKEN_S)
        waits[step] += 0.5 + got_slots_at - asked_at
    for step in decoding:
        usage = meter.take(step)
        assert [ticket.slot_s for ticket in usage.tickets] == pytest.approx(decoding[step])
        assert (usage.wait_s, usage.token_s) == pytest.approx((waits[step], TOKEN_S))


def test_an_episode_holds_no_slot_between_its_turns():
    meter = UsageMeter(slots=1, max_lag=0)
    # Two episodes share one slot. Each has two turns of 1 s with a tool of 5 s between, and the second waits once.
    calls = [Call(began, ended, 1, 10) for began, ended in [(0, 1), (0, 2), (6, 7), (7, 8)]]
    meter.add_draw(1, 0, Draw("sampler 0", 2, 0, 8, calls))
    usage = meter.take(1)
    assert (usage.sampler_s, usage.wait_s, usage.tickets[0].turns) == (4, 0.5, 2)


def test_waiting_behind_an_evaluation_is_not_taken_for_decoding():
    meter = UsageMeter(GROUP, max_lag=1)
    meter.add_evaluation(Draw("sampler 0", GROUP, 0, 9, [Call(0, 9, GROUP, 90)]))
    meter.add_draw(1, 0, Draw("sampler 0", GROUP, 0, 10, [Call(0, 10, GROUP, 10)]))
    usage = meter.take(1)
    assert (usage.sampler_s, usage.wait_s) == (1, 9)
