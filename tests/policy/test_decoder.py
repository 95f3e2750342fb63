import json
import shutil

import jax
import numpy as np
import pytest
import torch

from policy.attention import masked_attention
from policy.decoder import Decoder
from policy.files.huggingface import load_weights
from policy.files.source import find_model
from policy.sharding import make_mesh
from tests.tiny import VOCAB, reference_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}


def logits_gap(folder, first_position=0, devices=1, tensor_parallel=1):
    tokens = np.random.default_rng(0).integers(0, VOCAB, (2, 20))
    positions = np.broadcast_to(first_position + 7 * np.arange(20), tokens.shape).copy()
    model, mesh = find_model(str(folder)), make_mesh(jax.devices()[:devices], tensor_parallel)

    @jax.jit
    def logits(weights):
        decoder = Decoder(model.architecture, mesh, "float32", weights)
        causal = np.tril(np.ones((1, 20, 20), bool))
        hidden = decoder(tokens, positions, lambda q, k, v, *_: (masked_attention(q, k, v, causal), None)).hidden
        return hidden @ decoder.head.T

    inputs = {"position_ids": torch.tensor(positions), "attention_mask": torch.ones(tokens.shape)}
    expected = reference_model(folder)(torch.tensor(tokens), **inputs).logits.detach().numpy()
    assert expected.std() > 0.5
    return np.abs(logits(load_weights(model, mesh, "float32")) - expected).max()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits_match_transformers(tiny, family, tied):
    assert logits_gap(tiny(family, tied)) < 1e-4


def test_smollm2s_shape_of_nine_heads_on_three_devices(tiny):
    folder = tiny("llama", True, hidden_size=72, num_attention_heads=9, num_key_value_heads=3)
    assert logits_gap(folder, devices=3, tensor_parallel=3) < 1e-4


def test_bfloat16_files_in_several_shards_load_onto_a_mesh(tiny):
    folder = tiny("qwen2", shard_size="20KB", saved_as="bfloat16")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert logits_gap(folder, devices=4, tensor_parallel=2) < 1e-4
    weights = load_weights(find_model(str(folder)), make_mesh(jax.devices(), 2), "float32")
    assert weights["gate"].addressable_shards[0].data.shape == (2, 24, 16)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_theta": 500_000.0, "rope_scaling": LLAMA3}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500_000.0}}),
        ("qwen3", {"rope_theta": 1_000_000, "rope_scaling": None}),
        ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000}}),
    ],
)
def test_old_and_new_rope_settings_at_long_positions(tiny, tmp_path, family, rope):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | rope))
    assert logits_gap(folder, first_position=3900) < 1e-4
