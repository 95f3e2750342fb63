"""Checks what is particular to Qwen3.5's configs and files. test_families.py compares its results with transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from etils import epath
from safetensors.numpy import load_file, save_file

from policy.base.errors import PacelineError
from policy.families.kinds import DeltaNet
from policy.families.registry import read_architecture
from policy.files.huggingface import export, load_weights
from policy.files.source import find_model
from policy.parameters import by_tensor_name
from policy.sharding import make_mesh
from policy.snapshot import DeviceSnapshot
from tests.families import QWEN_3_5_VISION, load_family, write_family

SIZES = {"num_hidden_layers": 8, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 100}
DENSE = SIZES | {"model_type": "qwen3_5_text", "intermediate_size": 96}
WITH_EXPERTS = SIZES | {"model_type": "qwen3_5_moe_text"}


@pytest.mark.parametrize("config", [DENSE, WITH_EXPERTS])
def test_what_a_config_leaves_out_is_what_transformers_assumes(config):
    theirs = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    arch = read_architecture(config, "m")
    assert arch == read_architecture(theirs.to_dict(), "m")
    shapes = {name: parameter.shape for name, parameter in by_tensor_name(arch).items()}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}


def test_the_options_of_released_models_are_accepted():
    options = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    arch = read_architecture({"model_type": "qwen3_5", "text_config": DENSE | options}, "m")
    assert [isinstance(kind.mixer, DeltaNet) for kind in arch.kinds] == [True, True, True, False] * 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("attention_bias", True),
        ("hidden_act", "gelu"),
        ("mlp_only_layers", [0]),
        ("norm_topk_prob", False),
        ("layer_types", ["sliding_attention"] * 8),
        ("linear_num_value_heads", 24),
        ("linear_conv_kernel_dim", 1000),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused_by_name(key, value):
    with pytest.raises(PacelineError, match=f"model.name=m has {key}="):
        read_architecture(WITH_EXPERTS | {key: value}, "m")


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen4_exp"])
def test_its_relatives_are_refused_by_name(model_type):
    with pytest.raises(PacelineError, match=model_type):
        read_architecture(DENSE | {"model_type": model_type}, "m")


def test_a_multimodal_model_with_experts_is_exported_with_its_multi_token_predictor(tmp_path):
    text = json.loads((write_family(tmp_path / "start", "qwen3.5-moe") / "config.json").read_text())
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=QWEN_3_5_VISION)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "start")
    file = tmp_path / "start" / "model.safetensors"
    # Its layers have the names of the language model's, but for their prefix.
    predictor = ["mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.input_layernorm.weight"]
    before = load_file(file) | {name: np.full(32, 7, np.float32) for name in predictor}
    save_file(before, file, metadata={"format": "pt"})

    model, mesh = find_model(str(tmp_path / "start")), make_mesh(jax.devices()[:1], 1)
    weights = load_weights(model, mesh, "float32")
    tensors = {
        name: weights[p.key][p.names.index(name)] if p.layers else weights[p.key]
        for name, p in by_tensor_name(model.architecture).items()
    }
    export(model, DeviceSnapshot(0, tensors, {}), epath.Path(tmp_path / "export"))

    after = {name: value for one in tmp_path.glob("export/*.safetensors") for name, value in load_file(one).items()}
    np.testing.assert_equal(after, before)
    load_family(tmp_path / "export")
