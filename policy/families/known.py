"""Lists the shapes of the models in the shipped recipes and the docs, to plan them with no network or hub token.

Training never uses these: it reads the model's own config.json. A model needs no entry here to be trained.
"""

from typing import Any

from policy.families.registry import read_architecture


def _sizes(layers: int, hidden: int, heads: int, mlp: int) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": mlp}


_LLAMA_3_1 = {
    "model_type": "llama",
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN_3 = {
    "model_type": "qwen3",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
_QWEN_3_MOE = _QWEN_3 | {
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN_3_5_TEXT = {
    "model_type": "qwen3_5_text",
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_GEMMA_3_TEXT = {
    "model_type": "gemma3_text",
    "num_key_value_heads": 4,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_SMOLLM_2 = {
    "model_type": "llama",
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_3_1 | _sizes(layers=32, hidden=4096, heads=32, mlp=14336),
    "meta-llama/Llama-3.1-70B-Instruct": _LLAMA_3_1 | _sizes(layers=80, hidden=8192, heads=64, mlp=28672),
    "Qwen/Qwen3-0.6B": _QWEN_3 | _sizes(layers=28, hidden=1024, heads=16, mlp=3072),
    "Qwen/Qwen3-1.7B": _QWEN_3 | _sizes(layers=28, hidden=2048, heads=16, mlp=6144),
    "Qwen/Qwen3-4B": _QWEN_3 | _sizes(layers=36, hidden=2560, heads=32, mlp=9728),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOLLM_2 | _sizes(layers=30, hidden=576, heads=9, mlp=1536),
    "Qwen/Qwen3-30B-A3B": _QWEN_3_MOE | _sizes(layers=48, hidden=2048, heads=32, mlp=6144),
    "Qwen/Qwen3.5-4B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _QWEN_3_5_TEXT | _sizes(layers=32, hidden=2560, heads=16, mlp=9216),
    },
    "google/gemma-3-4b-it": {
        "model_type": "gemma3",
        "text_config": _GEMMA_3_TEXT | _sizes(layers=34, hidden=2560, heads=8, mlp=10240),
    },
    "Qwen/Qwen3-8B": _QWEN_3 | {"tie_word_embeddings": False} | _sizes(layers=36, hidden=4096, heads=32, mlp=12288),
}
KNOWN = {name: read_architecture(config, name) for name, config in _CONFIGS.items()}
