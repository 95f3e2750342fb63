"""Whole runs in simulated time, whose samplers come and go by themselves."""

import asyncio
from itertools import groupby

import pytest

from paceline import PacelineError
from paceline.commands import status as status_commands
from policy.base.episodes import Episode, Group
from tests.fakes.in_process import Environment, Learner, Sampler, Scorer
from tests.runs import assert_each_step_has_its_own_tickets

PROMPTS, TOKEN_S, SHORT, LONG = 8, 0.0125, 4, 16
# A sampler decodes one group at a time, so a step of short answers takes it 0.4 s. The learner takes 0.5 s.
RUN = f"rl.prompts_per_step={PROMPTS}", "rollout.concurrent_episodes=8"


def decoding(length_at, start_s=1.0):
    """Returns a class of samplers whose answers in each step are as long as `length_at` says."""

    class Decoding(Sampler):
        token_s = TOKEN_S

        async def open(self, *arguments):
            await asyncio.sleep(start_s)

        async def sample(self, order):
            length = length_at(order.ticket // PROMPTS + 1)
            self.notes["begun"].append(order.ticket)
            async with self.slots:
                episode = Episode((5,) * length, (-1.0,) * length, self.version, "stop")
                await asyncio.sleep(length * self.token_s)
            return Group(order.ticket, order.prompt, (episode,) * order.group_size)

    return Decoding


def long_between(first, last):
    return lambda step: LONG if first <= step <= last else SHORT


def counts(simulation):
    """Returns the numbers of ready samplers that the run went through."""
    return [count for count, _ in groupby(row["samplers"] for row in simulation.steps)]


def test_samplers_follow_the_answers_length_and_throw_nothing_away(simulation, capsys):
    settings = "steps=34", "rl.max_lag=1", "cluster.max_samplers=8", "eval.prompts=4", "eval.every=9"
    simulation.run(*RUN, *settings, sampler=decoding(long_between(6, 20)))
    assert counts(simulation) == [1, 4, 1]
    assert simulation.steps[15]["time/step"] == pytest.approx(0.5, abs=0.03)
    assert len(simulation.notes["begun"]) == 34 * PROMPTS + 5 * 4
    assert_each_step_has_its_own_tickets(simulation.folder, 34, max_lag=1, prompts=PROMPTS)
    output = capsys.readouterr().out
    assert "The samplers scale by themselves, from 1 to 8" in output
    assert "Scaling from 1 to 4 samplers after step 7: prompts waited" in output
    assert "Scaling from 4 to 1 sampler after step 25: 20% of the slots are in use" in output


def test_the_metrics_say_how_long_prompts_waited_and_slots_were_in_use(simulation):
    simulation.run(*RUN, "steps=2", "cluster.samplers=2", sampler=decoding(lambda _: LONG))
    # Eight groups of 0.2 s go through two slots, in four rounds.
    assert simulation.steps[1]["time/slots_busy"] == pytest.approx(8 * 0.2)
    assert simulation.steps[1]["time/slot_wait"] == pytest.approx((0 + 0.2 + 0.4 + 0.6) / 4)


class SlowLearner(Learner):
    learn_s = 20


class SlowScorer(Scorer):
    group_s = 0.25


class SlowTools(Environment):
    tool_s = 30


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        (["rl.max_lag=1"], {"learner": SlowLearner}),
        (["rl.max_lag=0"], {"learner": SlowLearner}),
        (["rl.max_lag=1"], {"scorer": SlowScorer}),
        (["rl.max_lag=0"], {"scorer": SlowScorer}),
        (["rl.max_lag=0", "rollout.concurrent_episodes=64"], {}),
        (["rl.max_lag=1", "env.tools=python"], {"environment": SlowTools}),
        (["rl.max_lag=1", "env.tools=python", "env.concurrent_episodes=8"], {}),
    ],
    ids=["learner", "learner without lag", "scorer", "scorer without lag", "lag bound", "tools", "open episodes"],
)
def test_no_sampler_is_added_if_something_else_holds_the_run_up(simulation, settings, roles):
    simulation.run(*RUN, "steps=7", "cluster.max_samplers=8", *settings, sampler=decoding(lambda _: LONG), **roles)
    assert len(simulation.notes["seeds"]) == 1


def test_a_slow_async_reward_does_not_hide_slow_sampling(simulation):
    class Judge(Scorer):
        async def score(self, *arguments):
            await asyncio.sleep(0.3)
            return await super().score(*arguments)

    simulation.has_async = True
    simulation.run(*RUN, "steps=6", "cluster.max_samplers=4", sampler=decoding(lambda _: LONG), scorer=Judge)
    assert counts(simulation) == [1, 4]


def test_without_lag_it_stops_where_every_group_has_a_slot(simulation):
    simulation.run(*RUN, "steps=14", "cluster.max_samplers=32", sampler=decoding(lambda _: LONG))
    assert counts(simulation) == [1, PROMPTS]


def test_samplers_that_share_their_cores_are_let_go_again(simulation, capsys):
    class Sharing(decoding(lambda _: LONG)):
        token_s = property(lambda self: TOKEN_S * len(self.runtime.alive(Sampler)))

    simulation.run(*RUN, "steps=20", "rl.max_lag=1", "cluster.max_samplers=4", sampler=Sharing)
    assert counts(simulation) == [1, 4, 1]
    assert "added little, because a token now takes 50.0 ms" in capsys.readouterr().out


def test_turns_that_wait_for_slots_bring_samplers_and_none_is_cut_short_when_they_leave(simulation):
    class QuickTools(Environment):
        tool_s = 0.05

    sampler = decoding(lambda step: LONG if step <= 10 else 1)
    settings = "steps=24", "rl.max_lag=1", "cluster.max_samplers=4", "env.tools=python"
    simulation.run(*RUN, *settings, sampler=sampler, environment=QuickTools)
    assert counts(simulation) == [1, 4, 1]
    assert len(simulation.notes["begun"]) == 2 * 24 * PROMPTS


def test_hosts_that_never_come_hold_nothing_up_and_are_asked_for_once(simulation, capsys):
    class OnlyTheFirstGetsAHost(decoding(long_between(1, 10))):
        async def locate(self):
            return await (asyncio.Event().wait() if self.index else super().locate())

    async def look():
        for step in 9, 20:
            await simulation.until_step(step)
            simulation.notes["pending"].append(
                [actor["state"] for actor in simulation.ask()["actors"]].count("pending")
            )

    settings = "steps=22", "rl.max_lag=1", "cluster.max_samplers=16", "cluster.wait_minutes=0.1"
    simulation.run(*RUN, *settings, sampler=OnlyTheFirstGetsAHost, beside=look)
    assert counts(simulation) == [1] and simulation.notes["pending"] == [3, 0]
    assert sum(isinstance(actor, Sampler) for actor in simulation.runtime.actors) == 4
    assert capsys.readouterr().out.count("After 0.1 minutes, 3 of the 4 samplers still have no host") == 1


def test_the_last_samplers_with_hosts_are_not_let_go(simulation):
    class NoHostForAReplacement(decoding(long_between(1, 6))):
        async def locate(self):
            return await (asyncio.Event().wait() if self.index >= 4 else super().locate())

    async def preempt_the_first():
        await simulation.until_step(7)
        simulation.runtime.alive(Sampler)[0].die(with_its_node=True)

    settings = "steps=20", "rl.max_lag=1", "cluster.max_samplers=4"
    simulation.run(*RUN, *settings, sampler=NoHostForAReplacement, beside=preempt_the_first)
    assert counts(simulation) == [1, 4, 3]


def test_a_number_given_by_hand_takes_effect_at_once_and_is_the_new_floor(simulation, capsys, monkeypatch):
    monkeypatch.setattr(status_commands, "ask", lambda run, counts, address: simulation.ask(**counts))

    async def scale():
        await simulation.until_step(3)
        # The run began without a maximum.
        status_commands.scale("run", ["max_samplers=4"], None)
        await simulation.until_step(9)
        status_commands.show_status("run", None)
        assert simulation.ask(scorers=2)["samplers"] == 4
        with pytest.raises(PacelineError, match="To raise both, add max_samplers=5"):
            simulation.ask(samplers=5)
        assert simulation.ask(max_samplers=3)["samplers"] == 3
        await simulation.until_step(12)
        assert "Allow more samplers: paceline scale run max_samplers=6" in simulation.ask()["bottleneck"]
        assert simulation.ask(samplers=2)["samplers"] == 2

    simulation.run(*RUN, "steps=24", "rl.max_lag=0", sampler=decoding(lambda s: LONG if s <= 12 else 1), beside=scale)
    assert counts(simulation) == [1, 4, 3, 2]
    output = capsys.readouterr().out
    assert "The samplers scale by themselves, from 1 to 4.\nScaling from 1 to 4 samplers after step" in output


def test_the_maximum_may_change_in_a_resume_which_starts_from_the_floor(simulation):
    for settings in ["steps=2"], ["steps=8", "cluster.max_samplers=3"], ["steps=14", "cluster.max_samplers=2"]:
        simulation.run(*RUN, *settings, sampler=decoding(lambda _: LONG))
    assert counts(simulation) == [1, 3, 1, 2]


def test_a_maximum_that_the_cluster_cannot_hold_is_refused_before_any_actor_starts(simulation):
    with pytest.raises(PacelineError, match=r"cluster\.max_samplers=4096 is out of reach.*Ask for fewer"):
        simulation.run("cluster.max_samplers=4096")
    assert not simulation.runtime.actors


def test_a_cluster_that_has_shrunk_since_the_start_brings_one_warning(simulation, capsys):
    async def lose_the_memory():
        await simulation.until_step(1)
        (head,) = simulation.runtime.live_nodes()
        simulation.runtime.live_nodes = lambda: [head | {"Resources": {"CPU": 1, "memory": 1}}]

    simulation.run(*RUN, "steps=6", "cluster.max_samplers=4", sampler=decoding(lambda _: LONG), beside=lose_the_memory)
    assert counts(simulation) == [1]
    assert capsys.readouterr().out.count("The run cannot scale from 1 to 4 samplers") == 1
