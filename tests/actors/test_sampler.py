import asyncio
import threading

import jax
import msgpack
import numpy as np
from jax.sharding import SingleDeviceSharding

from actors.roles.sampler import SamplerActor
from actors.roles.sync import SnapshotPart
from policy.snapshot import DeviceSnapshot
from tests.transfer import cut


class Endless:
    """Its groups end only once there are two of them, and new weights."""

    def __init__(self):
        self.orders, self.steps, self.loaded, self.stepping = [], 0, False, threading.Event()
        self.add = self.orders.append

    def load(self, snapshot):
        self.loaded = True

    def step(self):
        self.steps += 1
        if self.steps == 100:
            self.stepping.set()
        return [(order, f"group {order}") for order in self.orders] if self.loaded and len(self.orders) == 2 else []


def test_the_engine_steps_without_the_event_loop_and_yet_takes_orders_and_weights():
    async def main():
        actor = SamplerActor()
        actor._sampler = Endless()
        first = asyncio.create_task(actor.sample("a"))
        while not actor._calls:
            await asyncio.sleep(0)
        # This blocks the loop.
        assert actor._sampler.stepping.wait(30)
        return await asyncio.gather(first, actor.sample("b"), actor._run(actor._sampler.load, None))

    assert asyncio.run(main()) == ["group a", "group b", None]


def test_a_busy_sampler_generates_until_its_weights_are_here_and_a_late_empty_chunk_does_not_freeze_it():
    manifest, (chunk,) = cut(DeviceSnapshot(1, {"x": jax.device_put(np.ones(8, np.float32))}, {"x": 0}))
    # The second rank holds only a copy of the first one's shard, and so lists no piece.
    of_copies = msgpack.unpackb(manifest)
    of_copies["tensors"]["x"]["pieces"] = []

    async def main():
        actor = SamplerActor()
        actor._sampler = Endless()
        actor._sampler.shardings = {"x": SingleDeviceSharding(jax.devices()[0])}
        full, empty = asyncio.Future(), asyncio.Future()
        sampling = asyncio.gather(actor.sample("a"), actor.sample("b"))
        parts = [SnapshotPart(manifest, [full]), SnapshotPart(msgpack.packb(of_copies), [empty])]
        loading = asyncio.create_task(actor.load(parts))
        while actor._snapshot is None:
            await asyncio.sleep(0.001)
        steps = actor._sampler.steps
        while actor._sampler.steps < steps + 100 and not actor._sampler.loaded:
            await asyncio.sleep(0.001)
        assert not actor._sampler.loaded

        full.set_result(chunk)
        assert await sampling == ["group a", "group b"]
        empty.set_result([])
        return await loading

    assert asyncio.run(main()).fetched_bytes == 8 * 4
