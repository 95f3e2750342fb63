"""The families that vLLM runs through torchax, fed by a real learner on one device and on two."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest

from policy.base.episodes import Prompt
from policy.base.errors import PacelineError
from policy.snapshot import ChunkedSnapshot, ChunkWriter, verify
from rollout.engines.limits import SamplerShape
from rollout.engines.registry import make_engine
from rollout.engines.vllm.cache_size import least_bytes
from rollout.engines.vllm.limits import VllmLimits
from rollout.sampler import Sampler
from rollout.setup import Order, SamplerSetup, Sampling
from tests.families import MODELS, load_family, write_family
from tests.hooks import patches
from tests.tiny import make_learner, reference_logprobs, sampler_setup

pytestmark = pytest.mark.vllm

# Longer than the models' windows and than two of vLLM's pages. The answers cross into a fourth page.
PROMPT = Prompt(tuple(range(10, 54)), "", "")
NEW_TOKENS, GROUP_SIZE, TEMPERATURE = 8, 4, 0.7


@dataclass
class Served:
    folder: Path
    setup: SamplerSetup
    learner: object
    engines: dict
    """An engine for each number of devices."""


def planned_shape(setup, devices):
    lengths = setup.longest_prompt, setup.max_new_tokens
    return SamplerShape(setup.model.architecture, 4, devices, setup.concurrent_episodes, setup.group_size, *lengths)


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    patches.vllm_on_cpu()
    from tpu_inference import utils

    folder = write_family(tmp_path_factory.mktemp("model"), request.param)
    lengths = {"longest_prompt": len(PROMPT.tokens), "max_new_tokens": NEW_TOKENS}
    setup = sampler_setup(folder, "vllm", **lengths, concurrent_episodes=GROUP_SIZE, vllm_memory_fraction=1.0)
    setup = replace(setup, returns_routing=bool(setup.model.architecture.experts))
    engines = {}
    for count in (1, 2):
        # Each engine gets the least KV cache that the planner would allow, so its pages are soon used again.
        memory = [(0, least_bytes(planned_shape(setup, count)))] * count
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(utils, "hbm_usage_bytes", lambda devices, memory=memory: memory)
            engines[count] = make_engine(setup, jax.devices()[-count:])
    longest = len(PROMPT.tokens) + NEW_TOKENS
    learner = make_learner(
        folder, tmp_path_factory.mktemp("checkpoints"), longest_episode=longest, micro_batch_tokens=80, remat=False
    )
    return Served(folder, setup, learner, engines)


def chunked(snapshot):
    writer = ChunkWriter(snapshot, 4096)
    return ChunkedSnapshot([(writer.manifest, [writer.chunk(index) for index in range(len(writer))])])


def finish(sampler):
    while not (done := sampler.step()):
        pass
    ((_, group),) = done
    return group


def sample(sampler, ticket):
    sampler.add(Order(ticket, PROMPT, GROUP_SIZE, Sampling(NEW_TOKENS, TEMPERATURE), (ticket,)))
    group = finish(sampler)
    return replace(group, episodes=tuple(replace(one, reward=index) for index, one in enumerate(group.episodes)))


def test_the_loop_agrees_with_the_learner_after_the_weights_have_moved(served):
    samplers = {count: Sampler(engine) for count, engine in served.engines.items()}
    original = load_family(served.folder)
    for ticket, count in enumerate([1, 2, 1, 2]):
        samplers[count].load(chunked(served.learner.snapshot()))
        group = sample(samplers[count], ticket)
        metrics = served.learner.learn([group]).metrics
        assert metrics["policy_gap/tokens"] == GROUP_SIZE * NEW_TOKENS
        assert metrics["policy_gap"] < 1e-4, f"on {count} devices"

        episode = group.episodes[0]
        at_the_start = reference_logprobs(original, PROMPT.tokens, episode.tokens, TEMPERATURE).detach().numpy()
        moved = np.abs(at_the_start - episode.logprobs).max()
        assert moved < 1e-4 if ticket == 0 else moved > 0.1


def test_the_checksums_see_a_change_to_any_array_on_either_device(served):
    engine, snapshot = served.engines[2], served.learner.snapshot()
    engine.load_weights(snapshot)
    verify(snapshot, engine.checksums())
    executed = engine._runner.state_leaves
    spoiled = [key for key, array in executed.items() if array.ndim and not key.endswith("cos_sin_cache")]
    assert len(spoiled) > 10
    for key in spoiled:
        array = executed[key]
        changed = np.array(array)
        changed.flat[-1] += 1
        executed[key] = jax.device_put(changed, array.sharding)
        with pytest.raises(PacelineError, match="stale or altered"):
            verify(snapshot, engine.checksums())
        executed[key] = array


def test_the_planner_counts_the_weights_that_a_device_holds(served):
    for count, engine in served.engines.items():
        weights = [array for key, array in engine._runner.state.items() if array.ndim and "cos_sin" not in key]
        held = sum(array.addressable_shards[0].data.nbytes for array in weights)
        assert VllmLimits().memory(planned_shape(served.setup, count)).weights == pytest.approx(held, rel=0.02)
