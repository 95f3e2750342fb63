import jax
import numpy as np
from etils import epath

from learner.checkpoint import saved_steps
from tests.tiny import make_learner, random_groups


def assert_same_state(a, b):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(a.state), jax.device_get(b.state))


def test_a_resume_after_any_step_equals_the_unbroken_run(tiny, tmp_path):
    settings = {"rl": {"kl_weight": 0.3}, "optimizer": {"schedule": "cosine", "warmup_steps": 2}, "keep": 6}
    unbroken, metrics = make_learner(tiny(), tmp_path, **settings), []
    for step in range(6):
        metrics.append(unbroken.learn(random_groups(step, version=step)).metrics)
        # Not waited for: the next update donates the arrays that are being saved.
        unbroken.save()
    unbroken.checkpoints.wait()
    assert metrics[1]["kl"] > 0

    for start in range(1, 6):
        resumed = make_learner(tiny(), tmp_path, start=start, **settings)
        assert resumed.snapshot().version == start
        assert [resumed.learn(random_groups(step, version=step)).metrics for step in range(start, 6)] == metrics[start:]
        assert_same_state(resumed, unbroken)


def test_saved_on_four_devices_and_restored_on_two_and_one(tiny, tmp_path):
    saved = make_learner(tiny("qwen2", True), tmp_path, devices=4, tensor_parallel=2)
    saved.learn(random_groups(0))
    saved.save()
    saved.checkpoints.wait()
    for devices in (2, 1):
        restored = make_learner(tiny("qwen2", True), tmp_path, devices=devices, start=1)
        assert len(restored.state["mu"]["gate"].devices()) == devices
        assert_same_state(restored, saved)


def test_only_the_newest_whole_checkpoints_count(tiny, tmp_path):
    learner = make_learner(tiny(), tmp_path, keep=2)
    for learner.version in (1, 2, 3):
        learner.save()
    learner.checkpoints.wait()
    (tmp_path / "4.orbax-checkpoint-tmp").mkdir()
    assert saved_steps(epath.Path(tmp_path)) == [2, 3]
