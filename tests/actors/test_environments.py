"""How the driver hands groups to environment actors, and what it does as they come and go."""

import asyncio

import pytest

from paceline import PacelineError
from paceline.commands.mfu import Numbers, show_mfu
from tests.fakes.in_process import Environment, Sampler
from tests.runs import assert_each_step_has_its_own_tickets, episodes

TOOLS = "env.tools=python"


def names_of_environments(status):
    return [actor["name"] for actor in status["actors"] if actor["name"].startswith("environment")]


def test_environments_are_added_and_dismissed_and_no_ticket_is_blamed(simulation, capsys):
    async def scale():
        await simulation.until_step(1)
        assert simulation.ask()["environments"] == 1
        status = simulation.ask(environments=3)
        assert names_of_environments(status) == ["environment 0", "environment 1", "environment 2"]
        await simulation.until_step(3)
        await asyncio.sleep(0.5)
        loads = [actor["episodes"] for actor in simulation.ask()["actors"] if actor["name"].startswith("environment")]
        assert loads == [8, 8, 8]
        assert names_of_environments(simulation.ask(environments=1)) == ["environment 0"]

    simulation.run(TOOLS, "steps=5", "rl.prompts_per_step=3", beside=scale)
    plays = simulation.notes["plays"]
    assert {play.environment for play in plays if play.ticket in (6, 7, 8)} == {0, 1, 2}
    assert {play.environment for play in plays if play.ticket >= 12} == {0}
    output = capsys.readouterr().out
    assert "1 environment on CPUs" in output and "takes its place" not in output
    assert_each_step_has_its_own_tickets(simulation.folder, 5, max_lag=0, prompts=3)


def test_a_run_without_environments_cannot_be_given_any(simulation):
    async def scale():
        await simulation.until_step(1)
        with pytest.raises(PacelineError, match="This run has no environments"):
            simulation.ask(environments=2)
        assert simulation.ask(scorers=2)["environments"] == 0

    simulation.run("steps=2", beside=scale)


@pytest.mark.parametrize(("role", "name", "environments"), [(Environment, "environment", 2), (Sampler, "sampler", 1)])
def test_the_groups_of_a_lost_actor_are_played_again_and_only_it_is_replaced(
    simulation, capsys, role, name, environments
):
    async def kill_during_a_tool_call():
        await simulation.until_step(1)
        await asyncio.sleep(1.5)
        simulation.runtime.alive(role)[0].die()

    simulation.run(TOOLS, "steps=3", beside=kill_during_a_tool_call)
    assert [play.ticket for play in simulation.notes["plays"]] == [0, 1, 2, 3, 2, 3, 4, 5]
    assert sum(isinstance(actor, Environment) for actor in simulation.runtime.actors) == environments
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "Another takes its place" in line)
    assert f"{name} 0 failed" in warning
    assert_each_step_has_its_own_tickets(simulation.folder, 3, max_lag=0)


@pytest.mark.parametrize("max_lag", [0, 1, 2])
def test_slow_tools_fill_the_lag_bound_and_never_pass_it(simulation, max_lag):
    class Slow(Environment):
        tool_s = 20

    simulation.run(TOOLS, "steps=6", f"rl.max_lag={max_lag}", "cluster.environments=2", environment=Slow)
    assert max(play.open_in_all for play in simulation.notes["plays"]) == 16 * (max_lag + 1)
    lags = [
        step - 1 - one["version"] for step in range(1, 7) for one in episodes(simulation.folder, f"episodes/{step}")
    ]
    assert max(lags) == max_lag
    assert_each_step_has_its_own_tickets(simulation.folder, 6, max_lag)


@pytest.mark.parametrize(("actors", "limit", "most_on_one"), [(2, 32, 16), (3, 28, 8), (4, 16, 8)])
def test_the_limit_on_open_episodes_holds_across_actors_and_in_evaluations(simulation, actors, limit, most_on_one):
    training = "steps=4", "rl.prompts_per_step=6", "rl.max_lag=1", f"cluster.environments={actors}"
    evaluation = "eval.prompts=6", "eval.every=2", "eval.samples=7", "eval.temperature=1"
    simulation.run(TOOLS, f"env.concurrent_episodes={limit}", *training, *evaluation)
    plays = simulation.notes["plays"]
    assert sum(play.episodes == 7 for play in plays) == 3 * 6
    assert limit - 8 < max(play.open_in_all for play in plays) <= limit
    assert max(play.open_here for play in plays) == most_on_one
    assert_each_step_has_its_own_tickets(simulation.folder, 4, max_lag=1, prompts=6)


def test_scaling_up_makes_no_more_instances_than_the_limit(simulation):
    async def scale():
        await simulation.until_step(1)
        simulation.ask(environments=2)

    simulation.run(TOOLS, "steps=6", "rl.prompts_per_step=4", "env.concurrent_episodes=32", beside=scale)
    plays = simulation.notes["plays"]
    assert {play.environment for play in plays} == {0, 1}
    assert max(play.instances for play in plays) == 32


def test_a_run_whose_environments_get_no_host_gives_up(simulation):
    class Homeless(Environment):
        async def locate(self):
            await asyncio.Event().wait()

        async def start(self, setup, serial):
            await asyncio.Event().wait()

    with pytest.raises(PacelineError, match=r"Waited 11 minutes for a CPU host for an environment.*wait_minutes"):
        simulation.run(TOOLS, "cluster.wait_minutes=11", environment=Homeless)


def test_mfu_reads_a_run_with_tools(simulation, capsys):
    simulation.run(TOOLS, "steps=3")
    show_mfu(str(simulation.folder), Numbers(*[None] * 7), reference=False, accelerator="v6e", tflops=None)
    assert "The median of steps 2 to 3" in capsys.readouterr().out
