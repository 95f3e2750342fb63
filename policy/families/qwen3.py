"""The dense Qwen3. It is Llama with a norm on each head's query and key."""

from dataclasses import dataclass, replace

from policy.families.kinds import Attention
from policy.families.llama import Llama


@dataclass(frozen=True)
class Qwen3(Llama):
    family = "qwen3"
    class_name = "Qwen3ForCausalLM"
    defaults = Llama.defaults | {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}

    def attention(self) -> Attention:
        return replace(super().attention(), qk_norm=True)
