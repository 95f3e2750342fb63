"""Which samplers are sent changes, and which get whole chunks. Each fake actor has a host of its own."""

from tests.fakes.in_process import Sampler


def kinds_of_load(simulation, sampler):
    loads = [load for load in simulation.notes["loads"] if load.sampler == sampler]
    return {load.version: ["changes" if part.changes else "whole" for part in load.parts] for load in loads}


class BesideTheLearner(Sampler):
    async def locate(self):
        return "node-0", 1


def test_a_sampler_on_another_host_gets_the_whole_once_and_then_the_changes(simulation):
    simulation.run("steps=3")
    assert kinds_of_load(simulation, 0) == {0: ["whole"], 1: ["changes"], 2: ["changes"], 3: ["changes"]}
    assert simulation.notes["compared"] == [(0, 1), (1, 2), (2, 3)]
    assert [(row["sync/bytes"], row["time/swap"]) for row in simulation.steps] == [(1, Sampler.load_s)] * 3


def test_nothing_is_compared_for_a_sampler_on_the_learners_host(simulation):
    simulation.run("steps=2", sampler=BesideTheLearner)
    assert kinds_of_load(simulation, 0) == {0: ["whole"], 1: ["whole"], 2: ["whole"]}
    assert not simulation.notes["compared"]
    assert [row["sync/bytes"] for row in simulation.steps] == [100, 100]


def test_each_rank_sends_changes_only_to_the_other_hosts(simulation):
    simulation.run("steps=1", "cluster.learner_hosts=2", sampler=BesideTheLearner)
    assert kinds_of_load(simulation, 0)[1] == ["whole", "changes"]


def test_a_sampler_that_joins_late_gets_the_whole(simulation):
    async def add_a_sampler():
        await simulation.until_step(2)
        simulation.ask(samplers=2)

    simulation.run("steps=6", beside=add_a_sampler)
    first, *later = kinds_of_load(simulation, 1).values()
    assert first == ["whole"] and later and all(kinds == ["changes"] for kinds in later)


def test_a_slow_sampler_misses_no_version_and_so_never_needs_the_whole_again(simulation):
    class SlowOnce(Sampler):
        async def load(self, parts):
            self.load_s = 5 if self.index == 1 and parts[0].manifest == 1 else 0.01
            return await super().load(parts)

    simulation.run("steps=8", "cluster.samplers=2", "rl.max_lag=3", sampler=SlowOnce)
    kinds = kinds_of_load(simulation, 1)
    assert [kinds[version] for version in range(8)] == [["whole"]] + [["changes"]] * 7
