import numpy as np
import pytest

from policy.base.errors import PacelineError
from policy.snapshot import DeviceSnapshot, checksums, verify
from tests.tiny import make_learner, random_groups


def test_a_snapshot_outlives_the_update_that_donates_the_weights(tiny, tmp_path):
    learner = make_learner(tiny(), tmp_path)
    snapshot, master = learner.snapshot(), learner.state["weights"]["embedding"]
    learner.learn(random_groups(0))
    assert master.is_deleted()
    verify(snapshot, checksums(snapshot.tensors))
    assert all(value != snapshot.checksums[name] for name, value in learner.snapshot().checksums.items())


def test_a_checksum_ignores_layout_and_sees_one_bit():
    x = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    nudged = x.copy()
    nudged[3, 1] = np.nextafter(nudged[3, 1], np.float32(9))
    sums = checksums({"x": x, "moved": np.pad(x.T, 3), "nudged": nudged})
    assert sums["x"] == sums["moved"] == int(x.view(np.uint32).sum(dtype=np.uint64)) % 2**32
    assert sums["nudged"] != sums["x"]


@pytest.mark.parametrize(
    ("executed", "message"),
    [({"a": 1, "b": 5}, "b is stale"), ({"a": 1}, "b is missing"), ({"a": 1, "b": 2, "c": 3}, "c is unknown")],
)
def test_verify_names_the_tensor(executed, message):
    snapshot = DeviceSnapshot(version=0, tensors={}, checksums={"a": 1, "b": 2})
    with pytest.raises(PacelineError, match=message):
        verify(snapshot, executed)
