import json
from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers
from etils import epath

from learner.examples import Example
from learner.gradient import Program, target_logprobs
from learner.objective import GRPO
from learner.packing import pack
from policy.attention import row_shape
from policy.files import huggingface
from policy.files.source import find_model
from tests.tiny import END_OF_TURN, EOS, TEMPLATE, make_learner, random_groups, reference_logprobs, reference_model


@pytest.mark.parametrize(("family", "tied", "file_bytes"), [("llama", False, 1 << 30), ("qwen3", True, 30_000)])
def test_the_export_loads_in_transformers_with_the_learners_logits(
    tiny, tmp_path, monkeypatch, family, tied, file_bytes
):
    monkeypatch.setattr(huggingface, "EXPORT_FILE_BYTES", file_bytes)
    learner, out = make_learner(tiny(family, tied), tmp_path, devices=2), tmp_path / "model"
    out.mkdir()
    (out / "model.safetensors").write_text("from an earlier export")
    learner.learn(random_groups(0))
    learner.export(str(out))
    assert (out / "model.safetensors.index.json").exists() == (file_bytes < 1 << 30)

    group = random_groups(1)[0]
    episode, shape = group.episodes[0], row_shape("xla", 24, 24, 24)
    (batch,) = pack([Example(group, episode, 1.0)], shape, rows=2)
    program = Program(learner.arch, learner.mesh, "float32", shape, 1.0, GRPO, False)
    logprobs, _ = jax.jit(partial(target_logprobs, program))(learner.state["weights"], batch)
    ours = np.asarray(logprobs)[0, : len(episode.tokens)]
    exported, base = (
        reference_logprobs(reference_model(folder), group.prompt.tokens, episode.tokens).detach().numpy()
        for folder in (out, tiny(family, tied))
    )
    assert np.abs(ours - exported).max() < 1e-4
    assert np.abs(ours - base).max() > 0.05

    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [EOS, END_OF_TURN]
    assert find_model(str(out)).architecture == learner.arch


def test_all_processes_gather_in_one_order_when_a_tensor_is_larger_than_a_file(tiny, tmp_path, monkeypatch):
    learner = make_learner(tiny(), tmp_path)
    snapshot = learner.snapshot()
    names = {id(tensor): name for name, tensor in snapshot.tensors.items()}
    gathered = []

    def gather(tensor):
        gathered.append(names[id(tensor)])
        return tensor

    monkeypatch.setattr(huggingface, "gather", gather)
    monkeypatch.setattr(huggingface, "EXPORT_FILE_BYTES", 5000)
    huggingface.export(learner.setup.model, snapshot, epath.Path(tmp_path / "model"))
    by_the_writer = gathered.copy()
    gathered.clear()
    huggingface.export(learner.setup.model, snapshot, None)
    assert gathered == by_the_writer != list(snapshot.tensors)

    index = json.loads((tmp_path / "model" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == snapshot.tensors.keys()
    assert index["metadata"] == {"total_size": sum(tensor.nbytes for tensor in snapshot.tensors.values())}
    assert find_model(str(tmp_path / "model")).architecture == learner.arch


@pytest.mark.parametrize(("saved_as", "dtype"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_the_export_declares_the_dtype_that_was_sampled_from(tiny, tmp_path, saved_as, dtype):
    make_learner(tiny(saved_as=saved_as), tmp_path, dtype=dtype).export(str(tmp_path / "model"))
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == getattr(torch, dtype)
