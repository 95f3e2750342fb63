"""Every family's state, with its stacks of layers and of experts, comes back from a checkpoint as it was."""

import jax
import numpy as np
import pytest

from learner.fingerprint import AXIS_FACTORS
from policy.parameters import parameters
from tests.families import MODELS, family_shape, write_family
from tests.tiny import make_learner


@pytest.mark.parametrize("name", MODELS)
def test_the_checksum_has_a_factor_for_every_axis(name):
    assert max(len(parameter.stacked_shape) for parameter in parameters(family_shape(name))) <= len(AXIS_FACTORS)


@pytest.mark.families
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small"])
def test_saved_on_four_devices_and_restored_on_one(name, tmp_path):
    folder = write_family(tmp_path / "start", name)
    saved = make_learner(folder, tmp_path / "checkpoints", devices=4, tensor_parallel=2)
    saved.version = 1
    saved.save()
    saved.checkpoints.wait()
    restored = make_learner(folder, tmp_path / "checkpoints", start=1)
    jax.tree.map(np.testing.assert_array_equal, restored.state, saved.state)
