import gc
import threading
import weakref
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

from policy.base.errors import PacelineError
from policy.sharding import make_mesh, tensor_shardings
from policy.snapshot import DeviceSnapshot, checksums, verify
from policy.transfer.assembly import HostSnapshot
from policy.transfer.changes import find_changes
from tests.tiny import make_learner, random_groups, reference_model
from tests.transfer import assembled, cut


def sampler_shardings(learner, devices=1):
    return tensor_shardings(learner.arch, make_mesh(jax.devices()[-devices:], devices))


def uploaded(snapshot, shardings):
    return {name: snapshot.tensor(name, where) for name, where in shardings.items()}


def size_of(chunks):
    return sum(piece.nbytes for chunk in chunks for piece in chunk)


def changes_or_whole(old_chunks, new_chunks):
    return [find_changes(old, new) or new for old, new in zip(old_chunks, new_chunks, strict=True)]


def bits(tensor):
    return np.asarray(tensor).view(np.uint16)


@pytest.fixture(scope="module")
def untrained(tiny, tmp_path_factory):
    return make_learner(tiny(), tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_four_devices_feed_meshes_of_one_and_two(tiny, tmp_path, dtype):
    learner = make_learner(tiny("qwen2"), tmp_path, devices=4, tensor_parallel=2, dtype=dtype)
    manifest, chunks = cut(learner.snapshot(), limit=1000)
    expected = {
        k: v.detach().numpy().astype(jnp.dtype(dtype)) for k, v in reference_model(tiny("qwen2")).named_parameters()
    }
    assert max(size_of([chunk]) for chunk in chunks) <= 1000
    assert size_of(chunks) == sum(value.nbytes for value in expected.values())

    for devices in (1, 2):
        shardings = sampler_shardings(learner, devices)
        received = assembled(manifest, chunks, shardings)
        tensors = uploaded(received, shardings)
        verify(received, checksums(tensors))
        assert tensors.keys() == expected.keys()
        for name, tensor in tensors.items():
            assert len(tensor.devices()) == devices
            np.testing.assert_array_equal(tensor, expected[name])


def test_a_manifest_with_a_hole_is_refused(untrained):
    manifest, chunks = cut(untrained.snapshot(), limit=1000)
    content = msgpack.unpackb(manifest)
    content["tensors"]["lm_head.weight"]["pieces"].pop()
    shardings = sampler_shardings(untrained)
    with pytest.raises(ValueError, match=r"covers .* of lm_head\.weight"):
        uploaded(assembled(msgpack.packb(content), chunks, shardings), shardings)


def test_each_tensor_is_ready_once_the_chunks_up_to_its_own_are_here(untrained):
    snapshot, shardings = untrained.snapshot(), sampler_shardings(untrained)
    manifest, chunks = cut(snapshot, limit=5000)
    listed = msgpack.unpackb(manifest)["tensors"]
    arrivals = [Future() for _ in chunks]
    arriving = HostSnapshot([(manifest, arrivals)], shardings)
    sent = []
    for (name, where), assembling in zip(shardings.items(), arriving.assembling, strict=True):
        for index in range(listed[name]["pieces"][-1]["chunk"] + 1):
            if not arrivals[index].done():
                assert not assembling.done()
                arrivals[index].set_result(chunks[index])
        assembling.result(timeout=60)
        np.testing.assert_array_equal(arriving.tensor(name, where), snapshot.tensors[name])
        sent.append(sum(arrival.done() for arrival in arrivals))
    assert len(set(sent)) > 10


def test_an_assembled_snapshot_keeps_neither_its_chunks_nor_the_last_version(untrained):
    manifest, chunks = cut(untrained.snapshot())
    chunks = [[piece.copy() for piece in chunk] for chunk in chunks]
    shardings = sampler_shardings(untrained)
    last = assembled(manifest, chunks, shardings)
    watched = [weakref.ref(tensor.result()) for tensor in last.assembling] + [weakref.ref(chunks[0][0])]
    gc.disable()
    try:
        newest = assembled(manifest, chunks, shardings, last)
        del chunks
        uploaded(newest, shardings)
        for thread in threading.enumerate():
            if thread.name.startswith("assembly"):
                thread.join(60)
        assert not any(reference() is not None for reference in watched)
    finally:
        gc.enable()


def test_chunks_are_the_same_through_pinned_memory(tiny, tmp_path, monkeypatch):
    snapshot, kinds, get = make_learner(tiny(), tmp_path, devices=2).snapshot(), set(), jax.device_get
    plain = cut(snapshot, limit=5000)
    monkeypatch.setattr("policy.transfer.chunks.PINNED_ON", ("cpu",))
    monkeypatch.setattr(jax, "device_get", lambda xs: kinds.update(x.sharding.memory_kind for x in xs) or get(xs))
    jax.tree.map(np.testing.assert_array_equal, cut(snapshot, limit=5000), plain)
    assert kinds == {"pinned_host"}


def test_a_learners_small_steps_travel_as_changes_and_leave_the_running_weights_alone(tiny, tmp_path):
    learner = make_learner(tiny(), tmp_path, devices=4, dtype="bfloat16", optimizer={"learning_rate": 1e-6})
    shardings = sampler_shardings(learner, devices=2)
    snapshot = learner.snapshot()
    manifest, chunks = cut(snapshot, limit=20_000)
    held = assembled(manifest, chunks, shardings)
    for step in range(3):
        running, last_snapshot, last_chunks = uploaded(held, shardings), snapshot, chunks
        learner.learn(random_groups(step, version=step))
        snapshot = learner.snapshot()
        assert snapshot.checksums != last_snapshot.checksums
        manifest, chunks = cut(snapshot, limit=20_000)
        sent = changes_or_whole(last_chunks, chunks)
        assert size_of(sent) < 0.1 * size_of(chunks)
        held = assembled(manifest, sent, shardings, held)
        for name, tensor in uploaded(held, shardings).items():
            np.testing.assert_array_equal(bits(tensor), bits(snapshot.tensors[name]))
            np.testing.assert_array_equal(bits(running[name]), bits(last_snapshot.tensors[name]))


SPLITS = st.permutations(["fsdp", "tensor", None])


@given(
    st.integers(1, 3), SPLITS, SPLITS, st.sampled_from([0, 0.02, 0.1, 1]), st.integers(100, 5000), st.integers(0, 99)
)
def test_any_bits_arrive_between_any_two_meshes(dimensions, learners, samplers, changed_share, limit, seed):
    draw = np.random.default_rng(seed)
    shape = (12, 8, 20)[-dimensions:]
    # Random bits include NaNs, which are not equal to themselves as numbers.
    old = draw.integers(0, 2**16, shape, np.uint16)
    new = np.where(draw.random(shape) < changed_share, old ^ np.uint16(1 << seed % 16), old)
    source = NamedSharding(make_mesh(jax.devices(), 2), PartitionSpec(*learners[:dimensions]))
    shardings = {"x": NamedSharding(make_mesh(jax.devices(), 4), PartitionSpec(*samplers[:dimensions]))}
    (manifest, old_chunks), (_, new_chunks) = (
        cut(DeviceSnapshot(0, {"x": jax.device_put(x.view(jnp.bfloat16), source)}, {"x": 0}), limit) for x in (old, new)
    )
    sent = changes_or_whole(old_chunks, new_chunks)
    received = assembled(manifest, sent, shardings, assembled(manifest, old_chunks, shardings))
    np.testing.assert_array_equal(bits(uploaded(received, shardings)["x"]), new)
    assert size_of(sent) <= size_of(new_chunks)


def test_changes_that_lie_far_apart_keep_their_places():
    old = np.zeros((5, 70_000), np.uint16)
    new = old.copy()
    new[0, 3], new[4, -1] = 1, 2
    (changes,) = find_changes([old], [new])
    old.reshape(-1)[changes.positions] = changes.values
    np.testing.assert_array_equal(old, new)
    assert changes.nbytes < 50


@pytest.mark.parametrize(("every", "is_whole"), [(10, False), (5, True)])
def test_a_chunk_with_many_changes_goes_whole(every, is_whole):
    old = np.zeros(1000, np.uint16)
    new = old.copy()
    new[::every] = 1
    assert (find_changes([old], [new]) is None) == is_whole


def test_the_checksums_catch_changes_that_met_the_wrong_version():
    shardings = {"x": NamedSharding(make_mesh(jax.devices()[:1], 1), PartitionSpec())}
    versions = []
    for version in range(3):
        tensors = {"x": jnp.array(np.arange(1000) < 10 * version, jnp.bfloat16)}
        versions.append(cut(DeviceSnapshot(version, tensors, checksums(tensors))))
    manifest, chunks = versions[2]
    received = assembled(
        manifest, changes_or_whole(versions[1][1], chunks), shardings, assembled(*versions[0], shardings)
    )
    with pytest.raises(PacelineError, match="x is stale"):
        verify(received, checksums(uploaded(received, shardings)))
