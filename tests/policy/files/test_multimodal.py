"""Loads and exports checkpoints that hold more than the language model, in the forms in which they are published."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from policy.base.errors import PacelineError
from policy.files.source import find_model
from policy.files.tokenizer import load_tokenizer, stop_tokens
from tests.families import load_family, write_family
from tests.tiny import EOS, make_learner

pytestmark = pytest.mark.families


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def exported(folder, scratch, **options):
    make_learner(folder, scratch, **options).export(str(scratch / "export"))
    return stored_in(scratch / "export")


def stored_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("old_names", [True, False])
def test_the_export_loads_with_the_names_of_either_age(tmp_path, old_names):
    model = load_family(write_family(tmp_path / "start", "ministral3-multimodal"))
    model.save_pretrained(tmp_path / "start", save_original_format=old_names)
    tensors = exported(tmp_path / "start", tmp_path)
    assert ("language_model.lm_head.weight" if old_names else "lm_head.weight") in tensors
    torch.testing.assert_close(load_family(tmp_path / "export").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_unused_tensors_keep_their_dtype_and_the_processors_files_are_copied(tmp_path):
    folder = write_family(tmp_path / "start", "gemma4-small")
    others = {
        "model.language_model.layers.4.self_attn.k_proj.weight": np.full((64, 32), 1 / 3, np.float32),
        "model.vision_tower.position_ids": np.arange(4),
    }
    add_tensors(folder, others)
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    tensors = exported(folder, tmp_path, dtype="bfloat16")
    assert str(tensors["model.language_model.norm.weight"].dtype) == "bfloat16"
    for name, tensor in others.items():
        np.testing.assert_array_equal(tensors[name], tensor, strict=True)
    assert (tmp_path / "export" / "preprocessor_config.json").read_text() == '{"size": 8}'


def test_an_unknown_tensor_is_still_refused(tmp_path):
    folder = write_family(tmp_path, "gemma3-multimodal")
    add_tensors(folder, {"language_model.model.layers.0.self_attn.sinks": np.ones(4, np.float32)})
    with pytest.raises(PacelineError, match=r"holds language_model\.model\.layers\.0\.self_attn\.sinks"):
        find_model(str(folder))


def test_without_a_generation_config_the_language_models_end_ids_count(tmp_path):
    folder = write_family(tmp_path, "gemma3-multimodal", eos_token_id=[EOS, 9])
    (folder / "generation_config.json").unlink()
    assert "eos_token_id" not in json.loads((folder / "config.json").read_text())
    model = find_model(str(folder))
    assert stop_tokens(model, load_tokenizer(model)) == (EOS, 9)


def test_weight_decay_leaves_a_frozen_tensor_as_it_is(tmp_path):
    folder = write_family(tmp_path, "gemma4-experts", num_hidden_layers=1, layer_types=["full_attention"])
    learner = make_learner(folder, tmp_path, optimizer={"weight_decay": 0.5, "decay_all": True})
    before = {key: np.array(value) for key, value in learner.state["weights"].items()}
    state, _ = learner._programs.apply(learner.state, learner._programs.zeros(), 0.1)
    assert [key for key, value in state["weights"].items() if (value == before[key]).all()] == ["output_scale"]


def test_the_export_needs_only_the_starting_files_that_have_other_tensors(tmp_path):
    folder = write_family(tmp_path / "start", "gemma3-multimodal")
    whole = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    file_of = {name: f"model-{'text' if 'language_model' in name else 'vision'}.safetensors" for name in whole}
    for file in set(file_of.values()):
        save_file({name: whole[name] for name in whole if file_of[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    learner = make_learner(folder, tmp_path)
    (folder / "model-text.safetensors").unlink()
    learner.export(str(tmp_path / "export"))
    np.testing.assert_equal(stored_in(tmp_path / "export"), whole)
