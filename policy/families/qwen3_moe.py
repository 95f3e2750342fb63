"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B. They are Qwen3 with experts in place of every MLP."""

from dataclasses import dataclass
from typing import Self

from policy.families.config_file import ConfigFile
from policy.families.kinds import Experts, LayerKind, read_experts
from policy.families.llama import Llama, read_like_llama
from policy.families.qwen3 import Qwen3

FIXED = {"decoder_sparse_step": 1, "mlp_only_layers": []}
"""With other values, some layers would have a plain MLP. No released model does."""


@dataclass(frozen=True)
class Qwen3Moe(Qwen3):
    family = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    defaults = Llama.defaults | {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    mixture: Experts

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        config.require(FIXED)
        mixture = read_experts(config, normalised=config.flag("norm_topk_prob"))
        fields = read_like_llama(config)
        fields["mlp"] = mixture.active_width
        return cls(**fields, mixture=mixture)

    def kind(self, layer: int) -> LayerKind:
        return LayerKind(self.attention(), self.mixture)
