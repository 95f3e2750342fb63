"""The policy by itself, on random runs. Their steps are played through by a rule that the policy does not share."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest

from actors.scaling_policy import STEPS_TO_SHRINK, ScalingPolicy, Situation
from actors.step_estimate import MeasuredStep
from actors.usage import TicketUsage, Usage

SEEDS = range(12)


@dataclass(frozen=True)
class Run:
    counts: tuple[int, ...]
    prompts: int
    groups_at_once: int
    learner_s: float
    max_lag: int
    steps_to_start: int = 0
    noise: float = 0.0
    seed: int = 0

    def play(self, answer_seconds):
        """Returns how many samplers each step had asked for, and how long each took."""
        draw, policy = random.Random(self.seed), ScalingPolicy(self.counts)
        free_at, published, asked, times = [], [0.0], [self.counts[0]], []
        for step, answer_s in enumerate(answer_seconds):
            ready = min(asked[-1 - self.steps_to_start :])
            began, may_start = published[-1], published[max(0, step - self.max_lag)]
            slots = ready * self.groups_at_once
            free_at = (free_at + [began] * slots)[:slots]
            decoding = [answer_s * draw.uniform(1 - self.noise, 1 + self.noise) for _ in range(self.prompts)]
            wait_s, sampled_at = 0.0, began
            for seconds in decoding:
                slot = free_at.index(min(free_at))
                start = max(free_at[slot], may_start)
                free_at[slot] = start + seconds
                wait_s, sampled_at = wait_s + start - may_start, max(sampled_at, start + seconds)
            published.append(sampled_at + self.learner_s)
            times.append(published[-1] - began)
            usage = Usage([TicketUsage(seconds) for seconds in decoding], self.groups_at_once, wait_s, token_s=0.01)
            measured = MeasuredStep(usage, times[-1], sampled_at - began, 0, self.max_lag)
            situation = Situation(asked[-1], ready, self.steps_to_start * times[-1], len(answer_seconds) - step - 1)
            decision = policy.decide(measured, situation)
            asked.append(decision.samplers if decision else asked[-1])
        return asked[:-1], times


def random_run(seed):
    draw = random.Random(seed)
    per_host = draw.choice([1, 2, 4])
    return Run(
        counts=tuple(range(per_host, per_host * draw.randint(3, 12), per_host)),
        prompts=draw.choice([8, 16, 24]),
        groups_at_once=draw.choice([1, 2]),
        learner_s=draw.uniform(0.3, 3),
        max_lag=seed % 3,
        steps_to_start=draw.randint(0, 4),
        noise=draw.choice([0, 0.2, 0.5]),
        seed=seed,
    )


def changes(asked):
    return [after - before for before, after in pairwise(asked) if after != before]


@pytest.mark.parametrize("seed", SEEDS)
def test_on_steady_answers_it_settles_near_the_speed_of_the_maximum(seed):
    run = random_run(seed)
    asked, times = run.play([1.0] * 100)
    _, fastest = replace(run, counts=run.counts[-1:]).play([1.0] * 100)
    assert set(asked) <= set(run.counts)
    assert len(changes(asked)) <= 3
    assert sum(times[40:]) <= 1.15 * sum(fastest[40:])


@pytest.mark.parametrize("seed", SEEDS)
def test_it_keeps_no_samplers_that_half_as_many_could_replace(seed):
    run = random_run(seed)
    asked, times = run.play([4.0] * 20 + [0.5] * 60)
    if fewer := [count for count in run.counts if count <= asked[-1] / 2]:
        _, slower = replace(run, counts=tuple(fewer[-1:])).play([0.5] * 80)
        assert sum(slower[-30:]) > 1.03 * sum(times[-30:])


@pytest.mark.parametrize("seed", SEEDS)
def test_it_never_grows_while_the_learner_is_the_bottleneck(seed):
    run = random_run(seed)
    run = replace(run, max_lag=max(1, run.max_lag), learner_s=1.5 * run.prompts)
    assert not changes(run.play([1.0] * 30)[0])


RUN = Run(counts=tuple(range(1, 9)), prompts=16, groups_at_once=2, learner_s=1, max_lag=1)
SHORT, LONG = 0.1, 0.4


@pytest.mark.parametrize("period", [3, 6, 10, 15])
def test_answers_that_swing_back_and_forth_soon_stop_moving_it(period):
    asked, _ = RUN.play(([LONG] * period + [SHORT] * period) * (150 // period))
    assert 1 <= len(changes(asked)) <= 5 and not changes(asked[100:])


def test_one_slow_step_adds_no_sampler():
    assert not changes(RUN.play([10 * LONG, *[SHORT] * 5, 10 * LONG, *[SHORT] * 5])[0])


@pytest.mark.parametrize(("steps_to_start", "spare_steps"), [(0, STEPS_TO_SHRINK), (12, 12)])
def test_samplers_are_kept_for_as_long_as_new_ones_take_to_start(steps_to_start, spare_steps):
    asked, _ = replace(RUN, steps_to_start=steps_to_start).play([LONG] * 30 + [SHORT] * 30)
    assert asked[30:].index(1) == pytest.approx(spare_steps, abs=1)


@pytest.mark.parametrize(("steps", "most"), [(6, 1), (12, 4)])
def test_no_sampler_is_asked_for_that_would_come_after_the_last_step(steps, most):
    assert max(replace(RUN, steps_to_start=5).play([LONG] * steps)[0]) == most


@pytest.mark.parametrize("measured", [{"wait_s": 0}, {"sampling_s": 0.1, "scoring_s": 6.9}])
def test_an_estimate_alone_adds_no_sampler_unless_tickets_and_the_loop_have_waited(measured):
    def decision(wait_s=28, sampling_s=7, scoring_s=0):
        step = MeasuredStep(Usage([TicketUsage(1)] * 8, 1, wait_s, 0.01), 8, sampling_s, scoring_s, max_lag=1)
        policy = ScalingPolicy(range(1, 9))
        return [policy.decide(step, Situation(1, 1, 0, 100)) for _ in range(2)][-1]

    assert decision().samplers == 8
    assert decision(**measured) is None
