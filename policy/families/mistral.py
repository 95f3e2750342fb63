"""Mistral, which is Llama with an optional sliding window, and Ministral 3, which also scales queries by position."""

from dataclasses import dataclass, replace
from typing import Any, Self

from policy.families.architecture import Multimodal
from policy.families.config_file import ConfigFile
from policy.families.kinds import Attention, PositionScale
from policy.families.llama import Llama, read_like_llama
from policy.families.rope import rope_section

MINISTRAL_3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class Mistral(Llama):
    family = "mistral"
    class_name = "MistralForCausalLM"
    defaults = Llama.defaults | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    multimodal_form = Multimodal(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        tied=True,
        other_modules=("vision_tower", "multi_modal_projector"),
    )

    window: int | None

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        return cls(**_read_like_mistral(config))

    def attention(self) -> Attention:
        return replace(super().attention(), window=self.window)


@dataclass(frozen=True)
class Ministral3(Mistral):
    family = "ministral3"
    class_name = "Ministral3ForCausalLM"
    defaults = Mistral.defaults | {
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": MINISTRAL_3_ROPE,
    }

    position_scale: PositionScale

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        section = rope_section(config)
        position_scale = PositionScale(
            strength=section.number("llama_4_scaling_beta", default=0),
            period=section.size("original_max_position_embeddings"),
        )
        return cls(**_read_like_mistral(config), position_scale=position_scale)

    def attention(self) -> Attention:
        return replace(super().attention(), position_scale=self.position_scale)


def _read_like_mistral(config: ConfigFile) -> dict[str, Any]:
    # With layer_types, transformers takes the model for another family, in which only some layers have the window.
    config.require({"layer_types": None})
    return read_like_llama(config) | {"window": config.size("sliding_window", default=0) or None}
