"""How attempts end: by a signal, a host's notice or a lost learner. And what is saved before they do."""

import asyncio
import signal

import pytest

from actors.clock import now
from actors.stop import Stalled, Stop
from paceline import PacelineError
from tests.fakes.in_process import Fused, Learner, Sampler
from tests.fakes.simulated_time import run_simulated
from tests.runs import assert_each_step_has_its_own_tickets


def signals_in_step_three(*numbers, **attributes):
    """Returns a learner during whose third step the signals arrive."""

    async def learn(self, groups):
        if self.learned == 2:
            for number in numbers:
                signal.raise_signal(number)
                await asyncio.sleep(0.01)
        return await Learner.learn(self, groups)

    return type("Signalling", (Learner,), {"learn": learn, **attributes})


@pytest.mark.parametrize("numbers", [[signal.SIGINT], [signal.SIGTERM], [signal.SIGTERM, signal.SIGTERM]], ids=str)
def test_a_signal_lets_the_step_finish_and_saves_it(simulation, capsys, numbers):
    assert simulation.run("steps=6", learner=signals_in_step_three(*numbers)) == numbers[0]
    assert simulation.notes["saves"] == [3] and len(simulation.steps) == 3
    assert "Step 3 is saved" in capsys.readouterr().out
    assert max(order.ticket for order in simulation.notes["orders"]) == 5

    assert simulation.run("steps=6") is None
    assert_each_step_has_its_own_tickets(simulation.folder, 6, max_lag=0)


def test_a_second_ctrl_c_does_not_wait_for_the_save(simulation):
    assert simulation.run("steps=6", learner=signals_in_step_three(signal.SIGINT, signal.SIGINT)) == signal.SIGINT
    assert simulation.notes["learned"] == [1, 2] and not simulation.notes["saves"]


def test_a_signal_does_not_wait_for_a_slow_start(simulation):
    class NeverStarts(Learner):
        async def start(self, setup, serial):
            signal.raise_signal(signal.SIGTERM)
            await asyncio.Event().wait()

    assert simulation.run(learner=NeverStarts) == signal.SIGTERM


def test_a_signal_does_not_wait_for_a_sampler_that_is_loading(simulation):
    class HangsAtVersionThree(Sampler):
        async def load(self, parts):
            if parts[0].manifest == 3:
                await asyncio.Event().wait()
            return await super().load(parts)

    simulation.run("steps=6", learner=signals_in_step_three(signal.SIGTERM), sampler=HangsAtVersionThree)
    assert simulation.notes["saves"] == [3]


def test_a_learner_that_is_lost_after_a_signal_is_not_started_again(simulation, capsys):
    async def save(self):
        self.die(with_its_node=True)

    assert simulation.run("steps=6", learner=signals_in_step_three(signal.SIGTERM, save=save)) == signal.SIGTERM
    assert "There was no time to save" in capsys.readouterr().out and len(simulation.notes["seeds"]) == 1


def test_notice_to_the_drivers_host_stops_the_run_as_sigterm_would(simulation):
    async def give_notice():
        await simulation.until_step(2)
        simulation.runtime.draining.add("head")

    assert simulation.run("steps=6", beside=give_notice) == signal.SIGTERM
    assert simulation.notes["saves"] == [2]


def test_notices_to_the_learners_host_lose_no_step_however_many_meet_the_same_one(simulation):
    async def give_notices():
        await simulation.until_step(2)
        while len(simulation.runtime.draining) < 7:
            simulation.runtime.draining.update(learner.node for learner in simulation.runtime.alive(Learner))
            await asyncio.sleep(0.05)

    assert simulation.run("steps=4", beside=give_notices) is None
    assert simulation.notes["learned"] == [1, 2, 3, 4] and simulation.notes["saves"] == [2, 4]
    assert_each_step_has_its_own_tickets(simulation.folder, 4, max_lag=0)


def test_a_lost_rank_sends_the_run_back_to_its_checkpoint_with_the_counts_that_it_was_scaled_to(simulation):
    class FirstDiesInStepFour(Learner):
        async def learn(self, groups):
            if self.index == 0 and self.learned == 3:
                simulation.ask(samplers=2)
                self.die()
            return await super().learn(groups)

    simulation.run("steps=5", "checkpoint.every=2", learner=FirstDiesInStepFour)
    assert simulation.notes["learned"] == [1, 2, 3, 3, 4, 5]
    assert [row["samplers"] for row in simulation.steps] == [1, 1, 2, 2, 2]


@pytest.mark.parametrize(("role", "actor_class"), [("fused", Fused), ("sampler", Sampler)])
def test_an_actor_without_peers_that_never_opens_its_chips_is_tried_again(simulation, capsys, role, actor_class):
    class FirstNeverOpens(actor_class):
        async def open(self, *arguments):
            await (super().open(*arguments) if self.index else asyncio.Event().wait())

    placement = "fused" if role == "fused" else "split"
    simulation.run("steps=1", f"cluster.placement={placement}", **{role: FirstNeverOpens})
    assert "did not open its chips within 600 seconds" in capsys.readouterr().out and len(simulation.steps) == 1


def test_a_rank_that_fails_because_anothers_host_went_counts_as_a_preemption(simulation):
    class FirstRankFails(Learner):
        async def learn(self, groups):
            ranks = self.runtime.alive(Learner)
            if self.index < 10 and self is ranks[0]:
                self.runtime.gone.add(ranks[1].node)
                raise ConnectionError("The collective has failed.")
            return await super().learn(groups)

    simulation.run("steps=1", "cluster.learner_hosts=2", "cluster.learner_chips=2", learner=FirstRankFails)
    assert len(simulation.runtime.gone) == 5 and len(simulation.steps) == 1


def test_a_checkpoint_that_is_being_written_is_finished_after_an_error(simulation):
    class RefusesStepThree(Learner):
        save_s = 30

        async def learn(self, groups):
            if self.learned == 2:
                raise PacelineError("The gap is too large.")
            return await super().learn(groups)

    with pytest.raises(PacelineError, match="The gap is too large"):
        simulation.run("steps=4", "checkpoint.every=2", learner=RefusesStepThree)
    assert simulation.notes["saves"] == [2]


def test_saves_by_the_clock_do_not_hold_the_learner_up(simulation):
    simulation.run("steps=8", "checkpoint.every_minutes=0.0001", learner=type("Slow", (Learner,), {"save_s": 4}))
    assert simulation.notes["saves"] == [1, 4, 7, 8]
    assert max(row["time/step"] for row in simulation.steps) < 1.6


def test_a_stall_breaks_off_the_loop_and_not_the_save_that_follows_it():
    async def main():
        stop = Stop()
        asyncio.get_running_loop().call_later(5, stop.request, PacelineError("This one waits."))
        asyncio.get_running_loop().call_later(9, stop.break_off, Stalled())
        asyncio.get_running_loop().call_later(9.5, stop.break_off, Stalled())
        async with stop.scope():
            stop.defer()
            with pytest.raises(Stalled):
                async with stop.scope():
                    await asyncio.Event().wait()
            await asyncio.sleep(1)
        return now()

    assert run_simulated(main()) == pytest.approx(10)
