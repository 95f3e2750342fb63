"""Checkpoints that MaxText's own converter wrote: see maxtext/write.py."""

import tarfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch

from policy.base.errors import PacelineError
from policy.files.source import ModelSource, find_model, with_weights
from tests.families import MODELS, family_shape
from tests.storage import upload
from tests.tiny import make_learner, reference_model


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maxtext")
    with tarfile.open(Path(__file__).parent / "maxtext" / "checkpoints.tar.gz") as tar:
        tar.extractall(folder, filter="data")
    # As a folder that has the tokenizer, and no weights of its own.
    (folder / "described").mkdir()
    (folder / "described" / "config.json").write_bytes((folder / "original" / "config.json").read_bytes())
    return folder


def assert_gives_the_originals_logits(written, weights, tmp_path, **layout):
    model = find_model(str(written / "described"), weights=str(weights))
    make_learner(written / "original", tmp_path, model=model, **layout).export(str(tmp_path / "model"))
    ours, theirs = (
        reference_model(f)(torch.arange(40)[None]).logits.detach() for f in (tmp_path / "model", written / "original")
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "layout"),
    [("scanned/0/items", {"devices": 4, "tensor_parallel": 2}), ("unscanned", {"devices": 2}), ("original", {})],
)
def test_both_layouts_and_a_hugging_face_folder(written, tmp_path, weights, layout):
    assert_gives_the_originals_logits(written, written / weights, tmp_path, **layout)


def test_the_rl_trainers_own_tree_in_a_bucket(written, tmp_path, bucket):
    with ocp.PyTreeCheckpointer() as checkpointer:
        source = written / "scanned/0/items"
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), checkpointer.metadata(source).item_metadata.tree)
        tree = checkpointer.restore(source, restore_args=as_numpy)["params"]["params"]
        checkpointer.save(tmp_path / "50" / "model_params", {"base": jax.tree.map(lambda x: {"value": x}, tree)})
    assert_gives_the_originals_logits(written, upload(tmp_path / "50", f"{bucket}/actor/50"), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 4}, "layers_3/pre_self_attention_layer_norm/scale is missing"),
        ({"layers": 2}, "layers_2/.* is left over"),
        ({"mlp": 48}, r"wi_0/kernel has shape \(16, 24\), and \(16, 48\) is needed"),
    ],
)
def test_another_models_checkpoint_is_refused(written, change, message):
    model = find_model(str(written / "original"))
    with pytest.raises(PacelineError, match=message):
        with_weights(replace(model, architecture=replace(model.architecture, **change)), str(written / "unscanned"))


@pytest.mark.parametrize("name", MODELS)
def test_another_familys_checkpoint_is_refused_by_name(written, name):
    arch = family_shape(name)
    with pytest.raises(PacelineError, match=f"only a Llama's can be read. This model is a {arch.family},"):
        with_weights(ModelSource(name, None, arch), str(written / "unscanned"))
