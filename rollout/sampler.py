"""A sampler: turns orders into groups on one engine, and takes new weights between two of its steps."""

from dataclasses import dataclass, field, replace
from itertools import count

from policy.episodes import Episode, Group
from policy.snapshot import Snapshot, verify
from rollout.engine import Engine, Output, Request
from rollout.setup import Order


@dataclass
class _OpenGroup:
    order: Order
    episodes: dict[int, Episode] = field(default_factory=dict)


@dataclass
class _OpenEpisode:
    group: _OpenGroup
    index: int
    request: Request
    version: int
    logprobs: tuple[float, ...] = ()

    def extend(self, output: Output) -> None:
        self.request = replace(self.request, sampled=self.request.sampled + output.tokens)
        self.logprobs += output.logprobs


class Sampler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[int, _OpenEpisode] = {}
        self._ids = count()
        self.version = -1

    def add(self, order: Order) -> None:
        group = _OpenGroup(order)
        for index in range(order.group_size):
            request = Request(next(self._ids), order.prompt.tokens, order.sampling, (*order.seed, index))
            self._submit(_OpenEpisode(group, index, request, self.version))

    def step(self) -> list[tuple[Order, Group]]:
        """The groups that this step completed."""
        completed = []
        for output in self._engine.step():
            assert output.finish is not None
            episode = self._open.pop(output.id)
            episode.extend(output)
            order, done = episode.group.order, episode.group.episodes
            done[episode.index] = Episode(episode.request.sampled, episode.logprobs, episode.version, output.finish)
            if len(done) == order.group_size:
                completed.append((order, Group(order.ticket, order.prompt, tuple(done[i] for i in sorted(done)))))
        return completed

    def load(self, snapshot: Snapshot) -> None:
        """Unfinished answers keep their tokens, and go on from them with the new weights."""
        for output in self._engine.abort():
            self._open[output.id].extend(output)
        self._engine.load_weights(snapshot)
        verify(snapshot, self._engine.checksums())
        self.version = snapshot.version
        interrupted, self._open = self._open, {}
        for episode in interrupted.values():
            if not episode.request.sampled:
                episode.version = self.version
            episode.request = replace(episode.request, id=next(self._ids))
            self._submit(episode)

    def _submit(self, episode: _OpenEpisode) -> None:
        self._open[episode.request.id] = episode
        self._engine.add(episode.request)
