"""Qwen3.5 and the later models of its type, both dense and with experts.

Most layers mix tokens with gated DeltaNet. The others have Qwen3's attention with an output gate, and rotate only part
of each head. The multimodal RoPE gives text the same position on all three of its axes, which makes it plain RoPE.
"""

from dataclasses import dataclass
from typing import Any, Self

from policy.families.architecture import Architecture, Multimodal, read_common
from policy.families.config_file import ConfigFile
from policy.families.kinds import Attention, DeltaNet, Experts, LayerKind, Mixer, Mlp, read_experts
from policy.families.rope import read_rope, rope_section

FIXED = {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True, "mlp_only_layers": []}
"""The decoder implements these options with one value only. A config.json that has another value is refused."""
LINEAR, FULL = "linear_attention", "full_attention"
WIDEST_CONVOLUTION = 16


@dataclass(frozen=True)
class Qwen35(Architecture):
    family = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    multimodal_form = Multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", tied=False, other_modules=("visual",))
    unused_modules = ("mtp",)
    norm_adds_one = True

    layer_types: tuple[str, ...]
    deltanet: DeltaNet

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        return cls(**_read_fields(config, mlp_key="intermediate_size"))

    def kind(self, layer: int) -> LayerKind:
        return LayerKind(self.mixer(layer), Mlp(self.mlp))

    def mixer(self, layer: int) -> Mixer:
        if self.layer_types[layer] == LINEAR:
            return self.deltanet
        return Attention(self.heads, self.kv_heads, self.head_size, self.rope, qk_norm=True, output_gate=True)

    def config_with_layers(self, config: dict[str, Any], layers: list[int]) -> dict[str, Any]:
        return config | {"num_hidden_layers": len(layers), "layer_types": [self.layer_types[one] for one in layers]}


@dataclass(frozen=True)
class Qwen35Moe(Qwen35):
    family = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    defaults = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    multimodal_form = Multimodal(
        "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", tied=False, other_modules=("visual",)
    )

    mixture: Experts

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        # transformers always normalises the chosen experts' probabilities, while vLLM follows this option.
        config.require({"norm_topk_prob": True})
        mixture = read_experts(config, shared_width=config.size("shared_expert_intermediate_size"))
        fields = _read_fields(config, mlp_key="moe_intermediate_size")
        fields["mlp"] = mixture.active_width
        return cls(**fields, mixture=mixture)

    def kind(self, layer: int) -> LayerKind:
        return LayerKind(self.mixer(layer), self.mixture)


def _read_fields(config: ConfigFile, mlp_key: str) -> dict[str, Any]:
    """Returns the fields that the dense models and those with experts both have."""
    config.require(FIXED)
    # This names the activation of DeltaNet's gate. Swish is another name for SiLU.
    if config.get("output_gate_type") != "swish":
        config.require({"output_gate_type": "silu"})
    rope = read_rope(rope_section(config), config.size("max_position_embeddings"), may_be_partial=True)
    common = read_common(config, rope, mlp_key)
    interval = config.size("full_attention_interval")
    usual_types = [LINEAR if number % interval else FULL for number in range(1, common["layers"] + 1)]
    layer_types = config.layer_types(common["layers"], (LINEAR, FULL), usual_types)
    return common | {"layer_types": layer_types, "deltanet": _read_deltanet(config)}


def _read_deltanet(config: ConfigFile) -> DeltaNet:
    deltanet = DeltaNet(
        key_heads=config.size("linear_num_key_heads"),
        heads=config.size("linear_num_value_heads"),
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        convolution_width=config.size("linear_conv_kernel_dim", most=WIDEST_CONVOLUTION),
    )
    if deltanet.heads % deltanet.key_heads:
        raise config.bad_value("linear_num_value_heads", f"a multiple of linear_num_key_heads={deltanet.key_heads}")
    return deltanet
