"""Reads configs in the forms in which models are published, and compares the result with what transformers reads."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from policy.base.errors import PacelineError
from policy.families.pattern import blocks, stacks
from policy.families.registry import read_architecture
from policy.flops import forward_flops
from policy.parameters import by_tensor_name
from policy.rotation import rotation
from tests.families import SHAPE, text_name

GEMMA_3 = {"model_type": "gemma3_text", "rope_local_base_freq": 5000, "rope_theta": 2e6, "sliding_window_pattern": 6}
GEMMA_3_MULTIMODAL = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}
GEMMA_4 = {"model_type": "gemma4_text"}
GEMMA_4_SHARING = GEMMA_4 | {"num_hidden_layers": 42, "num_kv_shared_layers": 18, "use_double_wide_mlp": True}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
MISTRAL = SHAPE | {"model_type": "mistral"}
QWEN_3 = SHAPE | {"model_type": "qwen3", "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6}
QWENS_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def in_transformers(content):
    return transformers.AutoConfig.for_model(**copy.deepcopy(content))


@pytest.mark.parametrize(
    "content",
    [
        GEMMA_3,
        GEMMA_3_MULTIMODAL,
        GEMMA_4 | {"num_hidden_layers": 8},
        GEMMA_4_SHARING,
        GEMMA_4_LARGE,
        {"model_type": "gemma4", "text_config": GEMMA_4_LARGE | {"attention_k_eq_v": False}},
        MISTRAL,
        MISTRAL | {"sliding_window": None},
        SHAPE | {"model_type": "ministral3"},
        {"model_type": "mistral3", "text_config": MISTRAL},
        QWEN_3 | {"rope_scaling": QWENS_YARN},
    ],
)
def test_a_config_means_the_same_once_transformers_has_filled_it_in(content):
    saved = json.loads(in_transformers(content).to_json_string(use_diff=False))
    assert read_architecture(content, "m") == read_architecture(saved, "m")


@pytest.mark.families
@pytest.mark.parametrize("content", [GEMMA_3, GEMMA_4_SHARING, GEMMA_4_LARGE])
def test_the_table_has_transformers_tensors_at_full_size(content):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(in_transformers(content))
    expected = {text_name(name): tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    del expected["lm_head.weight"]
    assert {name: p.shape for name, p in by_tensor_name(read_architecture(content, "m")).items()} == expected


@pytest.mark.parametrize(
    "scaling",
    [
        QWENS_YARN,
        QWENS_YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.5},
        QWENS_YARN | {"factor": None, "mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    ],
)
def test_rope_matches_transformers_far_into_the_context(scaling):
    content = QWEN_3 | {"rope_scaling": scaling}
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](in_transformers(content))
    positions = np.array([[1, 100, 3000]])
    _, sin = rotation(read_architecture(content, "m").rope, 128, positions)
    expected = amplitude * np.sin(positions[..., None, None].astype(np.float32) * frequencies.numpy())
    np.testing.assert_allclose(sin, expected, atol=5e-4)


def test_yarn_lengthens_the_context():
    assert read_architecture(QWEN_3 | {"rope_scaling": QWENS_YARN}, "m").context == 131072


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GEMMA_3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        (GEMMA_3 | {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        (GEMMA_3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        (GEMMA_3 | {"hidden_activation": "gelu"}, "hidden_activation=gelu"),
        (GEMMA_3 | {"layer_types": ["full_attention"]}, "for each of the 26 layers"),
        (GEMMA_3 | {"layer_types": ["chunked_attention"] * 26}, "layer_types=.'chunked_attention'"),
        (GEMMA_3 | {"rope_parameters": {"rope_type": "linear", "factor": 8}}, "rope_parameters=.'rope_type'"),
        (GEMMA_3_MULTIMODAL | {"text_config": {"quantization_config": {"bits": 4}}}, "is quantised"),
        (GEMMA_3_MULTIMODAL | {"text_config": "gemma3_text"}, "text_config='gemma3_text'"),
        (GEMMA_3_MULTIMODAL | {"architectures": ["Gemma3ForSequenceClassification"]}, "is a Gemma3ForSequence"),
        ({"model_type": "gemma3n"}, "model_type gemma3n"),
        ({"model_type": "gemma4_unified"}, "model_type gemma4_unified"),
        (GEMMA_4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention=all"),
        (GEMMA_4 | {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input=1000"),
        (GEMMA_4 | {"num_kv_shared_layers": 28}, "num_kv_shared_layers=28"),
        (GEMMA_4 | {"per_layer_config": {"00": {"head_dim": 64}}}, "per_layer_config="),
        (MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types="),
        (MISTRAL | {"sliding_window": -1}, "sliding_window=-1"),
        (MISTRAL | {"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral3 around mistral4"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused_by_name(content, message):
    with pytest.raises(PacelineError, match=message):
        read_architecture(content, "m")


@pytest.mark.parametrize(
    ("content", "sizes"),
    [(QWEN_3, [2]), (GEMMA_3, [20, 4, 2]), (GEMMA_4, [25, 5]), (GEMMA_4_SHARING, [15, 3, 4, 1, 1, 15, 3])],
)
def test_a_few_stacks_run_every_layer_once_and_in_order(content, sizes):
    arch = read_architecture(content, "m")
    assert [len(stack.layers) for stack in stacks(arch)] == sizes
    order = [
        (layer, stack.kind)
        for block in blocks(arch)
        for repeat in range(block.repeats)
        for stack in block.stacks
        for layer in np.reshape(stack.layers, (block.repeats, -1))[repeat]
    ]
    assert order == list(enumerate(arch.kinds))


def test_a_window_saves_the_flops_of_the_pairs_that_it_hides():
    full, sliding = (read_architecture(MISTRAL | {"sliding_window": window}, "m") for window in (None, 7))
    hidden_pairs = np.tril(np.ones((30, 30), int), -7).sum()
    per_pair = 4 * full.layers * full.heads * full.head_size
    assert forward_flops(full, 20, [11]) - forward_flops(sliding, 20, [11]) == hidden_pairs * per_pair
