"""Actors that are lost, replaced, added and dismissed."""

import asyncio
import random

import pytest

from actors.retry_budget import MAX_PREEMPTIONS
from paceline import PacelineError
from tests.fakes.in_process import Actor, InProcessHosts, Sampler
from tests.runs import assert_each_step_has_its_own_tickets


def test_a_lost_samplers_tickets_are_sampled_again_by_a_replacement_with_another_seed(simulation, capsys):
    async def kill_the_sampler():
        await simulation.until_step(1)
        await asyncio.sleep(0.5)
        simulation.runtime.alive(Sampler)[0].die()

    simulation.run("steps=3", beside=kill_the_sampler)
    assert [order.ticket for order in simulation.notes["orders"]] == [0, 1, 2, 3, 2, 3, 4, 5]
    assert len(set(simulation.notes["seeds"])) == 2 and "Another takes its place" in capsys.readouterr().out
    assert_each_step_has_its_own_tickets(simulation.folder, 3, max_lag=0)


@pytest.mark.parametrize(("with_its_node", "deaths"), [(False, 3), (True, MAX_PREEMPTIONS)])
def test_a_ticket_that_kills_its_samplers_stops_the_run_but_preemptions_get_more_tries(
    simulation, with_its_node, deaths
):
    class DiesOfTicketOne(Sampler):
        async def sample(self, order):
            if order.ticket == 1:
                self.die(with_its_node)
            return await super().sample(order)

    with pytest.raises(PacelineError, match=f"Ticket 1 failed {deaths} times"):
        simulation.run("steps=3", "rl.prompts_per_step=1", sampler=DiesOfTicketOne)
    assert simulation.notes["saves"] == [1]


@pytest.mark.parametrize("method", ["open", "start", "load"])
def test_a_sampler_that_cannot_become_ready_stops_the_run_with_its_cause(simulation, capsys, method):
    async def fail(self, *arguments):
        raise MemoryError("RESOURCE_EXHAUSTED")

    with pytest.raises(PacelineError, match=r"The start of sampler 0 failed 3 times.*RESOURCE_EXHAUSTED"):
        simulation.run(sampler=type("Failing", (Sampler,), {method: fail}))
    assert capsys.readouterr().out.count("Another takes its place") == 2


def test_an_error_that_would_come_again_is_not_retried(simulation):
    class Refuses(Sampler):
        async def load(self, parts):
            raise PacelineError("The checksums differ.")

    with pytest.raises(PacelineError, match=r"^The checksums differ\.$"):
        simulation.run(sampler=Refuses)
    assert len(simulation.notes["seeds"]) == 1


@pytest.mark.parametrize(("heartbeat_s", "message"), [(None, "gave no sign of life"), (999, "made no progress")])
def test_a_sampler_that_hangs_is_replaced(simulation, capsys, heartbeat_s, message):
    class FirstHangs(Sampler):
        has_hung = False

        async def sample(self, order):
            self.has_hung = self.index == 0
            return await (asyncio.Event().wait() if self.has_hung else super().sample(order))

        async def heartbeat(self):
            if not self.has_hung:
                return 0
            return heartbeat_s or await asyncio.Event().wait()

    simulation.run("steps=2", "cluster.hang_minutes=1", sampler=FirstHangs)
    assert f"sampler 0 {message}" in capsys.readouterr().out
    assert_each_step_has_its_own_tickets(simulation.folder, 2, max_lag=0)


def test_a_run_whose_samplers_get_no_host_saves_and_gives_up(simulation):
    class OnlyTheFirstGetsAHost(Sampler):
        async def locate(self):
            return await (asyncio.Event().wait() if self.index else super().locate())

        async def sample(self, order):
            if order.ticket == 2:
                self.die(with_its_node=True)
            return await super().sample(order)

    with pytest.raises(PacelineError, match="Waited 11 minutes for a host for a sampler"):
        simulation.run("steps=3", "cluster.wait_minutes=11", sampler=OnlyTheFirstGetsAHost)
    assert simulation.notes["saves"] == [1]


def test_scaling_takes_effect_at_once_and_blames_no_ticket(simulation, capsys):
    async def scale():
        await simulation.until_step(2)
        status = simulation.ask(samplers=3, scorers=2)
        assert [actor["state"] for actor in status["actors"]].count("pending") == 3
        await simulation.until_step(5)
        # A sampler that is wanted again before it has left stays.
        for _ in range(4):
            await asyncio.sleep(0.2)
            simulation.ask(samplers=1)
            simulation.ask(samplers=3)
        simulation.ask(samplers=1, scorers=1)

    simulation.run("steps=8", "rl.prompts_per_step=6", "rollout.concurrent_episodes=16", beside=scale)
    assert [row["samplers"] for row in simulation.steps] == [1, 1, 3, 3, 3, 1, 1, 1]
    assert "takes its place" not in capsys.readouterr().out
    assert len(simulation.notes["seeds"]) == 3 and len(simulation.notes["orders"]) == 8 * 6
    assert_each_step_has_its_own_tickets(simulation.folder, 8, max_lag=0, prompts=6)


@pytest.mark.parametrize("turns", [1, 2])
def test_a_leaving_sampler_finishes_its_work_and_keeps_its_host_until_then(simulation, monkeypatch, turns):
    def states():
        return [(one["state"], one["episodes"]) for one in simulation.ask()["actors"] if "sampler" in one["name"]]

    async def scale():
        await simulation.until_step(1)
        # With two turns, this is in the tool call between them, when no sampler is decoding.
        await asyncio.sleep(turns - 0.5)
        alive = simulation.notes["samplers when hosts were given back"]
        monkeypatch.setattr(InProcessHosts, "resize", lambda *_: alive.append(len(simulation.runtime.alive(Sampler))))
        simulation.ask(samplers=1)
        assert states() == [("ready", 8), ("leaving", 8)]
        await simulation.until_step(2)
        assert len(states()) == 1 and set(alive) == {1}

    simulation.run("steps=3", "cluster.samplers=2", *["env.tools=python"] * (turns - 1), beside=scale)
    assert sorted(order.ticket for order in simulation.notes["orders"]) == sorted([*range(6)] * turns)


def test_a_sampler_that_is_lost_while_it_leaves_is_not_replaced(simulation, capsys):
    async def scale_and_preempt():
        await simulation.until_step(1)
        await asyncio.sleep(0.5)
        simulation.ask(samplers=1)
        simulation.runtime.alive(Sampler)[1].die(with_its_node=True)

    simulation.run("steps=3", "cluster.samplers=3", "rl.prompts_per_step=3", beside=scale_and_preempt)
    assert len(simulation.notes["seeds"]) == 3 and "takes its place" not in capsys.readouterr().out
    assert_each_step_has_its_own_tickets(simulation.folder, 3, max_lag=0, prompts=3)


def test_a_sampler_that_is_given_notice_while_its_fault_is_looked_into_still_leaves(simulation):
    class ReplacementsArePreempted(Sampler):
        answer_s = 20

        async def start(self, setup, serial):
            if self.index in (3, 4, 5):
                self.die(with_its_node=True)
            await super().start(setup, serial)

    async def scale_during_the_probe(nodes):
        """Nodes are probed after the third failed start. The last seat is still at work then."""
        simulation.ask(samplers=1)
        return True

    async def preempt_the_middle_seat():
        await asyncio.sleep(5)
        simulation.runtime.alive(Sampler)[1].die(with_its_node=True)

    simulation.runtime.any_is_gone = scale_during_the_probe
    settings = "steps=2", "cluster.samplers=3", "rl.prompts_per_step=3"
    simulation.run(*settings, sampler=ReplacementsArePreempted, beside=preempt_the_middle_seat)
    assert simulation.steps[-1]["samplers"] == 1


@pytest.mark.parametrize("seed", range(8))
def test_no_ticket_is_lost_or_trained_twice_whichever_actors_are_preempted(simulation, seed):
    draw = random.Random(seed)

    async def preempt():
        for _ in range(12):
            await asyncio.sleep(draw.uniform(0, 2))
            if living := simulation.runtime.alive(Actor):
                draw.choice(living).die(with_its_node=True)

    settings = "steps=20", "cluster.samplers=3", "cluster.scorers=2", "checkpoint.every=2", "eval.every=4"
    simulation.run(*settings, "eval.prompts=2", f"rl.max_lag={seed % 3}", "rl.prompts_per_step=2", beside=preempt)
    assert len(simulation.runtime.gone) >= 6
    assert_each_step_has_its_own_tickets(simulation.folder, 20, max_lag=seed % 3)
    assert [row["step"] for row in simulation.steps if "eval/reward" in row] == [4, 8, 12, 16, 20]
