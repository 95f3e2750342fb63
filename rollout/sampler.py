"""The sampler turns orders into groups of episodes on one engine, and takes new weights between the engine's steps."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from jax.sharding import Sharding

from policy.base.episodes import Episode, Group, Segment
from policy.base.routing import split_routing
from policy.snapshot import Snapshot, verify
from rollout.engines.interface import Engine, Output, Request
from rollout.setup import Order


@dataclass
class _OpenGroup:
    """An order that is not complete yet, with its finished episodes by their index in the group."""

    order: Order
    episodes: dict[int, Episode] = field(default_factory=dict)


@dataclass
class _OpenEpisode:
    """An answer that is still being sampled. Its tokens so far are in `request.sampled`."""

    group: _OpenGroup
    index: int
    request: Request
    logprobs: tuple[float, ...] = ()
    segments: tuple[Segment, ...] = ()

    def extend(self, output: Output, version: int) -> None:
        self.request = replace(self.request, sampled=self.request.sampled + output.tokens)
        self.logprobs += output.logprobs
        if output.tokens:
            self.segments += (Segment(len(output.tokens), version),)

    def finished(self, output: Output, version: int) -> Episode:
        """Returns the episode that ends with this output, which `version` sampled."""
        self.extend(output, version)
        request = self.request
        first_version = self.segments[0].version
        assert first_version is not None and output.finish is not None
        routing = None
        if output.routing is not None:
            routing = split_routing(output.routing, len(request.prompt), len(request.sampled), version)
        tokens = request.sampled[request.turn_start :]
        return Episode(tokens, self.logprobs, first_version, output.finish, segments=self.segments, routing=routing)


class Sampler:
    def __init__(self, engine: Engine, slots: int | None = None) -> None:
        """`slots` is the number of answers that the engine decodes at once."""
        self._engine = engine
        self._slots = slots
        self._turns: list[tuple[int, int, _OpenEpisode]] = []
        """A heap of the turns that wait for a slot, by ticket. In order of arrival, the next step's episodes would
        hold up this step's at each turn. Both steps would then end together, and the samplers would idle."""
        self._open: dict[int, _OpenEpisode] = {}
        self._ids = count()
        self.version = -1
        """The version of the weights that the engine holds, or -1 before the first snapshot."""

    @property
    def shardings(self) -> Mapping[str, Sharding]:
        """The shardings in which the engine asks a snapshot for its tensors."""
        return self._engine.shardings

    def add(self, order: Order) -> None:
        group = _OpenGroup(order)
        for index in range(order.group_size):
            request = Request(next(self._ids), order.prompt.tokens, order.sampling, (*order.seed, index))
            if turn := order.turn:
                request = replace(
                    request, sampled=turn.history, conversation=turn.conversation, turn_start=len(turn.history)
                )
                heapq.heappush(self._turns, (order.ticket, request.id, _OpenEpisode(group, index, request)))
            else:
                self._submit(_OpenEpisode(group, index, request))

    def forget(self, conversation: str) -> None:
        """Frees what the engine has kept for the next turn of a conversation that has ended."""
        self._engine.forget(conversation)

    def step(self) -> list[tuple[Order, Group]]:
        """Runs one step of the engine, and returns the groups that it completed."""
        while self._turns and (self._slots is None or len(self._open) < self._slots):
            self._submit(heapq.heappop(self._turns)[-1])
        completed = []
        for output in self._engine.step():
            episode = self._open.pop(output.id)
            order = episode.group.order
            done = episode.group.episodes
            done[episode.index] = episode.finished(output, self.version)
            if len(done) == order.group_size:
                completed.append((order, Group(order.ticket, order.prompt, tuple(done[i] for i in sorted(done)))))
        return completed

    def load(self, snapshot: Snapshot) -> None:
        """Swaps in the new weights. Unfinished answers keep their tokens, and go on from them with those weights."""
        for output in self._engine.abort():
            self._open[output.id].extend(output, self.version)
        self._engine.load_weights(snapshot)
        verify(snapshot, self._engine.checksums())
        self.version = snapshot.version
        interrupted = self._open
        self._open = {}
        for episode in interrupted.values():
            episode.request = replace(episode.request, id=next(self._ids))
            self._submit(episode)

    def preempt(self) -> int:
        """Has the engine preempt its running answers, as it would if its KV cache were full. Returns how many."""
        return self._engine.preempt()

    def _submit(self, episode: _OpenEpisode) -> None:
        self._open[episode.request.id] = episode
        self._engine.add(episode.request)
