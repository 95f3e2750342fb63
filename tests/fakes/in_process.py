"""A runtime whose actors are plain objects in the test's process, and roles for it that only wait.

Everything in the driver is real: the attempts, the loop, the team, dispatch, saving and the run folder.
"""

import asyncio
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from ray.exceptions import ActorDiedError, RayError, RayTaskError

from actors.clock import now
from actors.roles.environment import Played
from actors.roles.sync import Loaded
from actors.usage import Call
from cluster.hosts.reservation import Reservation
from learner.saves import MARKER
from learner.setup import Update
from policy.base.episodes import Episode, Group

HEAD = {"NodeID": "a" * 56, "NodeManagerHostname": "head", "Resources": {"CPU": 64, "memory": 1 << 40}, "Labels": {}}


class InProcessHosts(Reservation):
    async def reserve(self):
        """A test's process is all the hardware that there is."""

    def _staying_nodes(self):
        return [HEAD]

    def _describe_cluster(self):
        return "no more hosts"


class InProcessRuntime:
    """Each actor has a node of its own."""

    def __init__(self):
        self.actors = []
        """All that were ever launched."""
        self.notes = defaultdict(list)
        self.draining, self.gone = set(), set()

    def reservation(self, plan, config):
        return InProcessHosts(plan, config)

    def launch(self, actor_class, options):
        self.actors.append(actor_class(self, node=f"node-{len(self.actors)}"))
        return self.actors[-1]

    def send(self, actor, method, *arguments, **keywords):
        result = asyncio.get_running_loop().create_future()
        result.add_done_callback(lambda done: done.exception())

        async def run():
            try:
                value = await getattr(actor, method)(*arguments, **keywords)
                if not result.done():
                    result.set_result(value)
            except Exception as error:
                if not result.done():
                    result.set_exception(RayTaskError(method, "", error))
            del actor.calls[result]

        if actor.is_dead:
            result.set_exception(ActorDiedError())
        else:
            actor.calls[result] = asyncio.create_task(run())
        return SimpleNamespace(future=lambda: asyncio.shield(result))

    def kill(self, actor):
        actor.die()

    def put(self, value):
        return value

    async def wait_for_results(self, references):
        await asyncio.gather(*(reference.future() for reference in references), return_exceptions=True)

    async def any_is_gone(self, nodes):
        return bool(self.gone.intersection(nodes))

    def live_nodes(self):
        return [HEAD]

    def draining_nodes(self):
        return self.draining

    def own_node(self):
        return "head"

    def is_autoscaled(self):
        return False

    def alive(self, kind):
        return [actor for actor in self.actors if isinstance(actor, kind) and not actor.is_dead]


class Actor:
    def __init__(self, runtime, node):
        self.runtime, self.notes, self.node = runtime, runtime.notes, node
        self.index = sum(type(actor) is type(self) for actor in runtime.actors)
        """How many of its class were launched before it."""
        self.calls, self.is_dead = {}, False

    def die(self, with_its_node=False):
        self.is_dead = True
        if with_its_node:
            self.runtime.gone.add(self.node)
        for result, task in self.calls.items():
            task.cancel()
            if not result.done():
                result.set_exception(ActorDiedError())

    async def locate(self):
        return self.node, 1

    async def heartbeat(self):
        return 0

    async def open(self, grant, compiled, setup):
        await asyncio.sleep(0.1)


class Sampler(Actor):
    """It decodes `rollout.concurrent_episodes` answers at once, and each takes `answer_s`."""

    answer_s, load_s = 1.0, 0.01

    async def start(self, setup, serial):
        self.notes["seeds"].append(setup.seed + serial)
        self.slots = asyncio.Semaphore(setup.concurrent_episodes // setup.group_size)
        self.held = 0

    async def load(self, parts):
        await asyncio.sleep(self.load_s)
        self.version = parts[0].manifest
        self.notes["loads"].append(SimpleNamespace(sampler=self.index, version=self.version, parts=parts))
        return Loaded(fetched_bytes=sum(1 if part.changes else 100 for part in parts), swap_s=self.load_s)

    async def check(self):
        """Its engine never fails."""

    async def sample(self, order):
        self.held += 1
        self.notes["orders"].append(SimpleNamespace(ticket=order.ticket, sampler=self.index, held=self.held, at=now()))
        async with self.slots:
            episode = Episode((5, 6), (-1.0, -1.0), self.version, "stop")
            await asyncio.sleep(self.answer_s)
        self.held -= 1
        return Group(order.ticket, order.prompt, (episode,) * order.group_size)


class Environment(Actor):
    """Each group takes two turns on its sampler, with a tool call of `tool_s` between them."""

    tool_s = 1.0

    async def start(self, setup, serial):
        self.open_episodes = self.instances = 0
        self.most_instances = float("inf")

    async def play(self, order, sampler, steps_done):
        self.open_episodes += order.group_size
        self.instances = max(self.instances, self.open_episodes)
        instances = sum(getattr(actor, "instances", 0) for actor in self.runtime.alive(Environment))
        in_all = sum(getattr(actor, "open_episodes", 0) for actor in self.runtime.alive(Environment))
        self.notes["plays"].append(
            SimpleNamespace(
                ticket=order.ticket,
                environment=self.index,
                episodes=order.group_size,
                open_here=self.open_episodes,
                open_in_all=in_all,
                instances=instances,
            )
        )
        began, calls = now(), []

        async def take_turn():
            asked_at = now()
            group = await self.runtime.send(sampler, "sample", order).future()
            calls.append(Call(asked_at - began, now() - began, order.group_size, len(group.episodes[0].tokens)))
            return group

        try:
            first = await take_turn()
            await asyncio.sleep(self.tool_s)
            await take_turn()
            return Played(first, calls)
        except RayError:
            return None
        finally:
            self.open_episodes -= order.group_size
            await self.keep_at_most(self.most_instances)

    async def keep_at_most(self, instances):
        self.most_instances = instances
        self.instances = max(self.open_episodes, min(self.instances, instances))

    async def close(self):
        """It has no processes."""


class Scorer(Actor):
    group_s = 0.001

    async def start(self, setup, serial):
        """It has no reward process."""

    async def score(self, groups, steps_done, max_calls):
        tickets = [group.ticket for group in groups]
        self.notes["batches"].append(SimpleNamespace(tickets=tickets, steps_done=steps_done, max_calls=max_calls))
        await asyncio.sleep(self.group_s * len(groups))
        return [replace(group, episodes=self.rewarded(group)) for group in groups]

    def rewarded(self, group):
        return tuple(replace(episode, reward=float(n % 2)) for n, episode in enumerate(group.episodes))

    async def close(self):
        self.notes["closed"].append(self.index)


class Teacher(Actor):
    read_s, logprob = 0.3, -1.5

    async def start(self, setup, serial):
        """It has no weights."""

    async def logprobs(self, groups):
        self.notes["taught"].append([group.ticket for group in groups])
        await asyncio.sleep(self.read_s)
        return [[[self.logprob] * len(episode.tokens) for episode in group.episodes] for group in groups]


class Learner(Actor):
    """Its checkpoints hold nothing but the marker that makes them count."""

    learn_s, save_s = 0.5, 0.1

    async def reply_to_probe(self, probe, reply):
        return Path(reply).write_text("seen") > 0

    async def free_address(self):
        return "127.0.0.1:1"

    async def start(self, setup, serial):
        self.learned, self.checkpoints = setup.start, Path(setup.checkpoints)

    async def learn(self, groups):
        await asyncio.sleep(self.learn_s)
        self.learned += 1
        self.notes["learned"].append(self.learned)
        metrics = dict.fromkeys(("loss", "grad_norm", "policy_gap", "update_skipped"), 0.0)
        return Update(metrics, [[1.0] * len(group.episodes) for group in groups], [[] for _ in groups], 0)

    async def open_snapshot(self):
        return self.learned, 1

    async def chunk(self, index):
        return self.learned

    async def changes(self, old, new):
        self.notes["compared"].append((await old.future(), await new.future()))

    async def close_snapshot(self):
        """It holds none."""

    async def save(self):
        self.saving = self.learned

    async def finish_saving(self):
        await asyncio.sleep(self.save_s)
        (self.checkpoints / str(self.saving)).mkdir(parents=True, exist_ok=True)
        (self.checkpoints / str(self.saving) / MARKER).touch()
        self.notes["saves"].append(self.saving)

    async def export(self, folder):
        self.notes["samplers at the export"].append(len(self.runtime.alive(Sampler)))


class Fused(Learner, Sampler):
    async def start(self, setup, serial):
        await Sampler.start(self, setup.sampler, serial)
        await Learner.start(self, setup.learner, serial)

    async def hand_over(self):
        self.version = self.learned
        return Loaded(fetched_bytes=0, swap_s=0.0)


ROLES = {
    "learner": Learner,
    "sampler": Sampler,
    "scorer": Scorer,
    "fused": Fused,
    "environment": Environment,
    "teacher": Teacher,
}
