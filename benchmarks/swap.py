"""Times a weight swap of Llama-8B's layers, from four learner devices to two sampler devices, through real Ray.

The sampler and its engine are real, and are generating when the weights come. The learner only holds random weights.
"""

import asyncio
import os
import runpy
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from actors.roles.learner import LearnerActor
from actors.roles.sampler import SamplerActor
from actors.roles.sync import Loaded, SnapshotPart
from actors.runtime import Runtime
from benchmarks.release import FIRST_RELEASE, ROOT, unpack_first_release
from cluster.chips import CHIPS
from cluster.hosts.connect import connect
from cluster.hosts.devices import Grant
from cluster.hosts.reservation import HUGE_PAGES
from policy.base import errors
from policy.base.episodes import Prompt
from policy.families.registry import read_architecture
from policy.files.random_model import RandomModel
from policy.parameters import by_tensor_name, elements
from rollout.setup import Order, SamplerSetup, Sampling

LLAMA_8B_LAYERS = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 5,
    "vocab_size": 256,
}
LEARNER_DEVICES, SAMPLER_DEVICES = 4, 2
ROUNDS = 3
ANSWER_TOKENS = 4096
"""The answer is so long that it outlasts the benchmark."""


class HoldingLearner(LearnerActor):
    async def start(self, setup: Any, serial: int) -> None:
        import jax
        import jax.numpy as jnp
        import numpy as np

        from policy.sharding import make_mesh, tensor_shardings
        from policy.snapshot import DeviceSnapshot, checksums

        arch = setup.model.architecture
        shardings = tensor_shardings(arch, make_mesh(self._devices, tensor_parallel=1))
        values = (0.01 * np.random.default_rng(0).standard_normal(1_000_003)).astype(jnp.bfloat16)
        tensors = {
            name: jax.device_put(np.resize(values, parameter.shape), shardings[name])
            for name, parameter in by_tensor_name(arch).items()
        }
        snapshot = DeviceSnapshot(0, tensors, checksums(tensors))
        holder: Any = SimpleNamespace(snapshot=lambda: snapshot)
        self._learner = holder


class TimedSampler(SamplerActor):
    async def load_as_released(self, parts: list[SnapshotPart], release: str) -> Loaded:
        """Loads with the first release's code, which put the tensors together while the engine stood still."""
        sys.modules["policy.errors"] = errors
        released_snapshot = runpy.run_path(f"{release}/policy/snapshot.py")["ChunkedSnapshot"]
        fetching = [(part.manifest, [chunk.future() for chunk in part.chunks]) for part in parts]
        await asyncio.gather(*(asyncio.wrap_future(chunk) for _, chunks in fetching for chunk in chunks))
        return Loaded(0, await self._run(self._swap, released_snapshot(fetching, Future.result)))

    async def copy_and_check(self, parts: list[SnapshotPart]) -> tuple[float, float]:
        """Returns the seconds for one plain copy of the chunks, and for the checksums of the engine's weights."""
        chunks = await asyncio.gather(*(chunk for part in parts for chunk in part.chunks))

        def work() -> tuple[float, float]:
            began = time.monotonic()
            for chunk in chunks:
                for piece in chunk:
                    piece.copy()
            copied = time.monotonic()
            self._sampler._engine.checksums()
            return copied - began, time.monotonic() - copied

        return await self._run(work)


async def measure(folder: Path) -> None:
    arch = read_architecture(LLAMA_8B_LAYERS, "Llama-8B's layers")
    setup = SamplerSetup(
        engine="jax",
        model=RandomModel("random", None, arch),
        dtype="bfloat16",
        stop_tokens=(),
        longest_prompt=8,
        max_new_tokens=ANSWER_TOKENS,
        group_size=1,
        concurrent_episodes=1,
        vllm_memory_fraction=0.9,
        seed=0,
    )
    release = str(unpack_first_release(folder))
    options = {"runtime_env": {"env_vars": {"GLIBC_TUNABLES": HUGE_PAGES}}}
    learner, sampler = (Runtime().launch(actor_class, options) for actor_class in (HoldingLearner, TimedSampler))
    for actor, devices in (learner, LEARNER_DEVICES), (sampler, SAMPLER_DEVICES):
        await actor.open.remote(Grant(CHIPS["cpu"], devices), str(folder / "compiled"), setup)
    await asyncio.gather(learner.start.remote(setup, 0), sampler.start.remote(setup, 0))
    manifest, count = await learner.open_snapshot.remote()
    parts = [SnapshotPart(manifest, [learner.chunk.remote(index) for index in range(count)])]
    await sampler.load.remote(parts)

    sampler.sample.remote(Order(0, Prompt((1, 2), "", ""), 1, Sampling(ANSWER_TOKENS, 1.0), (0,)))
    rounds = []
    for _ in range(ROUNDS):
        released = await sampler.load_as_released.remote(parts, release)
        today = await sampler.load.remote(parts)
        rounds.append((today.swap_s, released.swap_s, *await sampler.copy_and_check.remote(parts)))
    today_s, released_s, copy_s, checksums_s = map(median, zip(*rounds, strict=True))
    print(f"Medians of {ROUNDS} swaps of {2 * elements(arch) / 1e9:.2f} GB")
    print(f"The sampler stands still for {today_s:.2f} s.")
    print(f"One plain copy takes {copy_s:.2f} s and the checksums {checksums_s:.2f} s.")
    print(f"The swap takes {today_s / (copy_s + checksums_s):.2f} times as long as those two.")
    print(f"It takes {today_s / released_s:.2f} times as long as at {FIRST_RELEASE}, which took {released_s:.2f} s.")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as scratch, connect():
        asyncio.run(measure(Path(scratch)))
