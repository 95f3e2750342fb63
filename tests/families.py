"""Has a tiny random model of each family, with the options that its real models' configs switch on."""

import copy
import json

import torch
import transformers

from policy.families.registry import read_architecture
from tests.tiny import BOS, END_OF_TURN, EOS, VOCAB, make_tokenizer

WINDOW = 5
"""Shorter than most of the tests' prompts and answers."""
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 16}

GEMMA_3 = SHAPE | {
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
GEMMA_4 = SHAPE | {
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "final_logit_softcapping": 10.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
MINISTRAL_3 = SHAPE | {
    "model_type": "ministral3",
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    "max_position_embeddings": 128,
}
QWEN_3_5 = SHAPE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN_3_5_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}

# Each entry holds the arguments of transformers' `AutoConfig.for_model`.
MODELS = {
    # As in the real models, the pattern does not divide the number of layers: 7 = 2 × 3 + 1.
    "gemma3": GEMMA_3 | {"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window_pattern": 3},
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": GEMMA_3 | {"sliding_window_pattern": 2},
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    # This has the options of E2B and E4B.
    "gemma4-small": {
        "model_type": "gemma4",
        "text_config": GEMMA_4
        | {
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": VOCAB,
        },
        "vision_config": VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "use_clipped_linears": True},
    },
    # This has those of 26B-A4B. 31B has the same, without the experts.
    "gemma4-experts": GEMMA_4
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_key_value_heads": 4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "mistral": SHAPE | {"model_type": "mistral", "sliding_window": WINDOW},
    "ministral3-multimodal": {
        "model_type": "mistral3",
        "text_config": MINISTRAL_3,
        "vision_config": VISION | {"image_size": 8, "patch_size": 4, "head_dim": 8},
        "tie_word_embeddings": False,
        "image_token_index": VOCAB,
    },
    "qwen3-moe": SHAPE | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3.5-multimodal": {
        "model_type": "qwen3_5",
        "text_config": QWEN_3_5 | {"num_hidden_layers": 4, "layer_types": None, "full_attention_interval": 2},
        "vision_config": QWEN_3_5_VISION | {"patch_size": 2, "num_position_embeddings": 4},
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": QWEN_3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 24,
    },
    "qwen3-yarn": SHAPE | {"model_type": "qwen3", "rope_parameters": YARN},
}


def family_shape(name):
    """Returns the named model's shape, read from the config.json that transformers would save."""
    return read_architecture(json.loads(_config(name).to_json_string()), name)


def write_family(folder, name, **changes):
    """Saves the named model. `changes` apply to its language model's config."""
    transformers.logging.disable_progress_bar()
    config = _config(name, **changes)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    deviation = 0.8 * config.get_text_config().hidden_size ** -0.5
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            # With its initial rates DeltaNet would forget a token at once, which would hide a wrong state.
            tensor.copy_(torch.linspace(-4, 0, len(tensor)))
        if tensor.is_floating_point():
            # Norms, biases and scales get noise too, since their initial ones and zeros would hide a mistake.
            start = tensor if tensor.ndim < 2 else 0
            tensor.copy_(start + deviation * torch.randn_like(tensor))
    model.generation_config = transformers.GenerationConfig(eos_token_id=[EOS, END_OF_TURN])
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_family(folder):
    """Returns the folder's whole model in transformers, and fails if a tensor is missing or left over."""
    auto_class = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            # PyTorch would give the padding token's embedding no gradient. In paceline it is a token like any other.
            module.padding_idx = None
    return model


def text_name(name):
    """Returns a snapshot's name for one of transformers' tensors."""
    return name.replace("language_model.", "")


def _config(name, **changes):
    arguments = copy.deepcopy(MODELS[name])
    arguments.get("text_config", arguments).update(changes)
    return transformers.AutoConfig.for_model(**arguments)


def _auto_class(config):
    is_multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
