"""A sampler and a learner that sleep instead of computing, so that many fit on few cores. All around them is real."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from actors.roles.learner import LearnerActor
from actors.roles.sampler import SamplerActor
from actors.roles.sync import Loaded, SnapshotPart
from learner.setup import LearnerSetup, Update
from policy.base.episodes import Episode, Group
from rollout.setup import Order, SamplerSetup

SNAPSHOT_BYTES = 1 << 20


class _Decoder:
    """Has as many slots as a real engine, and gives each answer in them one token a step."""

    def __init__(self, slots: int, token_s: Callable[[], float]) -> None:
        self._slots, self._token_s, self.version = slots, token_s, 0
        self.tokens_drawn = 0
        self._orders: list[Order] = []
        self._begun: dict[int, tuple[int, list[int]]] = {}

    def add(self, order: Order) -> None:
        self._orders.append(order)

    def step(self) -> list[tuple[Order, Group]]:
        time.sleep(self._token_s())
        done = []
        for order in self._orders[: self._slots // self._orders[0].group_size]:
            version, tokens = self._begun.setdefault(id(order), (self.version, []))
            tokens.append(4 + len(tokens) % 32)
            self.tokens_drawn += order.group_size
            if len(tokens) == order.sampling.max_new_tokens:
                answers = (
                    Episode(tuple(tokens), tuple(-1.0 for _ in tokens), version, "length")
                    for _ in range(order.group_size)
                )
                done.append((order, Group(order.ticket, order.prompt, tuple(answers))))
                del self._begun[id(order)]
        ended = {id(order) for order, _ in done}
        if ended:
            self._orders = [order for order in self._orders if id(order) not in ended]
        return done


class SleepingSampler(SamplerActor):
    token_s = 0.0
    _sampler: Any

    async def open(self, *_: Any, **__: Any) -> None:
        """It needs no device."""

    async def start(self, setup: SamplerSetup, serial: int) -> None:
        self._sampler = _Decoder(setup.concurrent_episodes, lambda: self.token_s)

    async def load(self, parts: list[SnapshotPart]) -> Loaded:
        await asyncio.gather(*(chunk for part in parts for chunk in part.chunks))
        await self._run_watched(setattr, self._sampler, "version", int(parts[0].manifest))
        return Loaded(SNAPSHOT_BYTES, swap_s=0.0)


class SleepingLearner(LearnerActor):
    learn_s = 0.0

    async def open(self, *_: Any, **__: Any) -> None:
        """It needs no device."""

    async def start(self, setup: LearnerSetup, serial: int) -> None:
        self._version = setup.start

    async def learn(self, groups: list[Group]) -> Update:
        await self._run_watched(time.sleep, self.learn_s)
        self._version += 1
        metrics = dict.fromkeys(("loss", "grad_norm", "policy_gap", "update_skipped"), 0.0)
        return Update(metrics, [[1.0] * len(group.episodes) for group in groups], [[] for _ in groups], 0)

    async def open_snapshot(self) -> tuple[bytes, int]:
        return str(self._version).encode(), 1

    async def chunk(self, index: int) -> Any:
        return bytes(SNAPSHOT_BYTES)

    async def changes(self, old: Any, new: Any) -> None:
        """Its chunks are always sent whole."""

    async def close_snapshot(self) -> None:
        """It holds none."""

    async def save(self) -> None:
        """It has no state."""

    async def finish_saving(self) -> None:
        """It has no state."""

    async def export(self, folder: str | None) -> None:
        """It has no weights."""


def fixed_latency(
    token_s: float, learn_s: float, sampler: type = SleepingSampler, learner: type = SleepingLearner
) -> dict[str, type]:
    """Returns the actor classes for a run that takes these times for a token and for a step of the learner."""
    return {
        "sampler": type("Sampler", (sampler,), {"token_s": token_s}),
        "learner": type("Learner", (learner,), {"learn_s": learn_s}),
    }
