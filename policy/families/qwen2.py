"""Qwen2 and Qwen2.5. They are Llama with a bias on the queries, keys and values."""

from dataclasses import dataclass, replace

from policy.families.kinds import Attention
from policy.families.llama import Llama


@dataclass(frozen=True)
class Qwen2(Llama):
    family = "qwen2"
    class_name = "Qwen2ForCausalLM"
    defaults = Llama.defaults | {"max_position_embeddings": 32768, "num_key_value_heads": 32}

    def attention(self) -> Attention:
        return replace(super().attention(), qkv_bias=True)
