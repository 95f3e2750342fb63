"""The teacher's place in a step, and what happens when it is lost."""

import asyncio
import shutil

import pytest

from paceline import PacelineError, load_config
from paceline.driver.inputs import load_inputs
from tests.fakes.in_process import Learner, Scorer, Teacher
from tests.fakes.simulation import Simulation
from tests.runs import assert_each_step_has_its_own_tickets, episodes, toy_task


@pytest.fixture
def simulation(tiny, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path / "teacher")
    task = *toy_task(tmp_path, tiny()), f"teacher.name={tmp_path / 'teacher'}"
    return Simulation(task, load_inputs(load_config(*task)), tmp_path)


def kills_the_teacher_in_step_two(simulation, first=lambda: None):
    async def kill():
        while len(simulation.notes["taught"]) < 2:
            await asyncio.sleep(0.05)
        assert [actor["episodes"] for actor in simulation.ask()["actors"] if actor["name"] == "teacher"] == [16]
        first()
        simulation.runtime.alive(Teacher)[0].die()

    return kill


def test_it_reads_each_step_once_and_no_evaluation(simulation):
    simulation.run("steps=3", "eval.prompts=4")
    assert simulation.notes["taught"] == [[0, 1], [2, 3], [4, 5]]
    for row in simulation.steps:
        assert row["teacher_kl"] == pytest.approx(-1 - Teacher.logprob)
        assert row["time/teacher"] == pytest.approx(Teacher.read_s)
        assert row["flops/teacher"] > row["flops/sample"] and row["chips"] == 3
    assert episodes(simulation.folder, "episodes/3")[0]["teacher_logprobs"] == [Teacher.logprob] * 2


def test_with_lag_it_reads_the_next_step_while_the_learner_learns(simulation):
    slow = {"learner": type("Slow", (Learner,), {"learn_s": 5}), "teacher": type("Slow", (Teacher,), {"read_s": 3})}
    simulation.run("steps=5", "rl.max_lag=1", **slow)
    assert [row["time/teacher"] for row in simulation.steps] == pytest.approx([3, 0, 0, 0, 0], abs=0.01)
    assert simulation.notes["taught"] == [[2 * step, 2 * step + 1] for step in range(5)]


def test_a_lost_teachers_step_goes_to_its_replacement(simulation, capsys):
    simulation.run("steps=3", beside=kills_the_teacher_in_step_two(simulation))
    assert simulation.notes["taught"] == [[0, 1], [2, 3], [2, 3], [4, 5]]
    assert simulation.notes["learned"] == [1, 2, 3] and "Another takes its place" in capsys.readouterr().out
    assert_each_step_has_its_own_tickets(simulation.folder, 3, max_lag=0)


def test_a_replacement_whose_files_have_changed_stops_the_run(simulation, tmp_path):
    def train_it_further():
        file = tmp_path / "teacher" / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))

    with pytest.raises(PacelineError, match="teacher has changed since the run began"):
        simulation.run("steps=3", beside=kills_the_teacher_in_step_two(simulation, train_it_further))
    assert simulation.notes["saves"] == [1]


def test_a_step_that_kills_every_teacher_stops_the_run(simulation):
    class DiesOfStepTwo(Teacher):
        async def logprobs(self, groups):
            if groups[0].ticket == 2:
                self.die()
            return await super().logprobs(groups)

    with pytest.raises(PacelineError, match="The teacher's work on step 2 failed 3 times"):
        simulation.run("steps=3", teacher=DiesOfStepTwo)
    assert simulation.notes["saves"] == [1]


@pytest.mark.parametrize(("setting", "draws"), [("rl.algorithm=dapo", 1), ("rl.max_draws=3", 3)])
def test_groups_with_equal_rewards_are_kept_unless_the_user_asks_for_draws(simulation, capsys, setting, draws):
    flat = type("Flat", (Scorer,), {"rewarded": lambda self, group: Scorer.rewarded(self, group)[:1] * 8})
    simulation.run("steps=2", setting, scorer=flat)
    assert len(simulation.notes["orders"]) == 4 * draws
    assert simulation.notes["taught"] == [[0, 1], [2, 3]]
