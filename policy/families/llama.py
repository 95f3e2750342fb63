"""Llama 3.x and SmolLM2. Every layer has full attention and a SwiGLU MLP."""

from dataclasses import dataclass
from typing import Any, Self

from policy.families.architecture import Architecture, read_common
from policy.families.config_file import ConfigFile
from policy.families.kinds import Attention, LayerKind, Mlp
from policy.families.rope import read_rope, rope_section

FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "per_layer_config": {},
}
"""The decoder implements these options with one value only. A config.json that has another value is refused."""


@dataclass(frozen=True)
class Llama(Architecture):
    family = "llama"
    class_name = "LlamaForCausalLM"
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000}

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        return cls(**read_like_llama(config))

    def kind(self, layer: int) -> LayerKind:
        return LayerKind(self.attention(), Mlp(self.mlp))

    def attention(self) -> Attention:
        return Attention(self.heads, self.kv_heads, self.head_size, self.rope)


def read_like_llama(config: ConfigFile) -> dict[str, Any]:
    """Returns the common fields of a family whose config.json has Llama's options."""
    section = rope_section(config)
    config.require(FIXED)
    section.require(FIXED)
    return read_common(config, read_rope(section, config.size("max_position_embeddings")))
