"""Seeded faults at random moments, on real Ray nodes. `make chaos` runs many more of them."""

import random
import time
from collections import Counter
from contextlib import suppress
from itertools import groupby

import numpy as np
import psutil
import pytest

from policy.base.episodes import Episode, Group, Prompt, Segment
from tests.agents import lookup_task
from tests.hosts import Machines, finish, kill_with_descendants, status_when, tpu_variables
from tests.runs import assert_each_step_has_its_own_tickets, episodes, gate, metrics, toy_task, weights
from tests.tiny import make_learner

pytestmark = pytest.mark.faults

STEPS_PER_FAULT, RATE = 4, 1e-4
ONE_HOST = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1"
GANG = "cluster.accelerator=v5p", "cluster.topology=2x2x2", "cluster.sampler_topology=2x2x1"
WITH_TOOLS = *ONE_HOST, "cluster.environments=2"
FAULTS = {
    ONE_HOST: [("kill", "sampler"), ("kill", "scorer"), ("unplug", "learner"), ("freeze", "sampler")],
    GANG: [("kill", "learner"), ("unplug", "sampler"), ("freeze", "learner"), ("unplug", "learner")],
    WITH_TOOLS: [("kill", "environment"), ("kill", "sampler"), ("freeze", "environment"), ("kill", "environment")],
}
"""The first faults of each run. Later ones are drawn from all kinds."""
ALL = [*(("kill", role) for role in ("sampler", "scorer") * 3), *FAULTS[ONE_HOST], *FAULTS[GANG], ("freeze", "scorer")]


class Hosts:
    """A host that is unplugged comes back as a new node, and so do the others of its slice."""

    def __init__(self, machines, shape):
        self._machines, self._slices, self._count = machines, [], 0
        if shape != GANG:
            self._add("tpu7x", "2x2x1", 1)
        else:
            self._add("v5p", "2x2x2", 2)
            self._add("v5p", "2x2x1", 1)

    def unplug(self, actor):
        above = actor.parents()
        ((kind, nodes),) = [(kind, nodes) for kind, nodes in self._slices if any(node in above for node in nodes)]
        self._slices.remove((kind, nodes))
        for node in sorted(nodes, key=lambda node: node not in above):
            kill_with_descendants(node)
        self._add(*kind)

    def _add(self, accelerator, topology, hosts):
        self._count += 1
        variables = [tpu_variables(accelerator, topology, f"slice{self._count}", n) for n in range(hosts)]
        self._slices.append(((accelerator, topology, hosts), [self._machines.tpu_host(**one) for one in variables]))


def groups_of(run, step):
    def episode(e):
        segments = tuple(Segment(*segment) for segment in e["segments"])
        return Episode(e["tokens"], e["logprobs"], e["version"], e["finish"], reward=e["reward"], segments=segments)

    by_prompt = groupby(episodes(run, f"episodes/{step}"), lambda e: (e["ticket"], tuple(e["prompt_tokens"])))
    return [Group(ticket, Prompt(tokens, "", ""), tuple(map(episode, own))) for (ticket, tokens), own in by_prompt]


@pytest.mark.parametrize("shape", FAULTS, ids=["one host", "a gang and a sampler host", "tools"])
def test_chaos(shape, tiny, tmp_path, request):
    draw, count = random.Random(request.config.option.chaos_seed + len(shape)), request.config.option.faults // 2
    has_tools = shape == WITH_TOOLS
    kinds = ALL + 2 * FAULTS[WITH_TOOLS] if has_tools else ALL
    faults = [*draw.sample(FAULTS[shape], 4), *draw.choices(kinds, k=count)][:count]
    model = request.getfixturevalue("tool_caller") if has_tools else tiny()
    task = lookup_task(tmp_path, model) if has_tools else toy_task(tmp_path, model)
    run, steps, began = tmp_path / "run", STEPS_PER_FAULT * (count + 1) + 2, time.monotonic()
    settings = "rollout.engine=jax", "model.dtype=float32", "rl.max_lag=1", f"optimizer.learning_rate={RATE}"
    settings += "cluster.samplers=2", "cluster.scorers=2", "cluster.hang_minutes=1.5", "cluster.wait_minutes=5"
    settings += f"steps={steps}", "checkpoint.every=3", "eval.every=7", "eval.prompts=2"
    with Machines() as machines:
        machines.head()
        hosts, allowed, done = Hosts(machines, shape), STEPS_PER_FAULT, Counter()
        driver = machines.train(*task, *shape, *settings, *gate(tmp_path, allowed))
        while faults:
            # Each fault meets new work, since three on the same work rightly stop a run.
            status_when(driver, run, lambda status, allowed=allowed: status["step"] >= allowed - 1)
            how, role = faults[0]

            def victims(status, role=role):
                return [a["pid"] for a in status["actors"] if a["name"].startswith(role) and a["state"] == "ready"]

            victim = draw.choice(victims(status_when(driver, run, victims)))
            gate(tmp_path, allowed := min(allowed + STEPS_PER_FAULT, steps - 1))
            time.sleep(draw.uniform(0, 0.4))
            with suppress(psutil.NoSuchProcess):
                actions = {"kill": psutil.Process.kill, "freeze": psutil.Process.suspend, "unplug": hosts.unplug}
                actions[how](psutil.Process(victim))
                done[faults.pop(0)] += 1
            status_when(driver, run, lambda status, victim=victim: victim not in victims(status))
        gate(tmp_path, steps + 1)
        output = finish(driver)
        assert not (machines.folder / "outside-hosts").exists()
    seconds = time.monotonic() - began

    assert_each_step_has_its_own_tickets(run, steps, max_lag=1)
    assert [row["step"] for row in metrics(run) if "eval/reward" in row] == sorted({*range(0, steps, 7), steps})
    sizes = {"steps": steps, "longest_episode": 112 if has_tools else 32}
    fresh = make_learner(model, tmp_path / "replay", optimizer={"learning_rate": RATE}, temperature=1.0, **sizes)
    norms = [fresh.learn(groups_of(run, step)).metrics["grad_norm"] for step in range(1, steps + 1)]
    assert not has_tools or min(row["turns"] for row in metrics(run)[1:]) > 1.5
    np.testing.assert_allclose(norms, [row["grad_norm"] for row in metrics(run)[1:]], rtol=1e-2, atol=1e-6)
    replayed = fresh.snapshot().tensors
    gaps = np.concatenate([(value - replayed[name]).ravel() for name, value in weights(run).items()])
    # A step moves a weight by a good part of the rate, so one that was lost or repeated would show.
    gap = np.sqrt(np.mean(gaps**2))
    assert gap < RATE / 100
    print(
        f"\n{steps} steps in {seconds:.0f} s, {output.count('goes back to its last checkpoint')} restarts of the "
        f"learner, {output.count('Another takes its place')} other replacements. The replay differs by {gap:.1e} RMS. "
        f"Faults: {dict(done)}"
    )
