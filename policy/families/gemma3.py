"""Gemma 3. Five layers in six have a sliding window and a RoPE of their own, and each layer has four norms."""

from dataclasses import dataclass
from typing import Any, Self

from policy.families.architecture import MOST_LAYERS, Architecture, Multimodal, read_common
from policy.families.config_file import ConfigFile
from policy.families.kinds import Attention, LayerKind, Mlp, Row, norm_row
from policy.families.rope import Rope, read_rope

SLIDING, FULL = "sliding_attention", "full_attention"
FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "partial_rotary_factor": 1.0,
    "per_layer_config": {},
}


@dataclass(frozen=True)
class Gemma(Architecture):
    """Holds what Gemma 3 and Gemma 4 have in common. `rope` is that of the layers with full attention."""

    scales_embedding = True

    layer_types: tuple[str, ...]
    window: int
    sliding_rope: Rope

    def layer_rows(self, kind: LayerKind) -> list[Row]:
        return [
            norm_row("attention_norm", "input_layernorm", self.hidden),
            *kind.mixer.rows(self.hidden),
            norm_row("attention_output_norm", "post_attention_layernorm", self.hidden),
            norm_row("mlp_norm", "pre_feedforward_layernorm", self.hidden),
            *kind.feed_forward.rows(self.hidden),
            norm_row("mlp_output_norm", "post_feedforward_layernorm", self.hidden),
        ]

    def config_with_layers(self, config: dict[str, Any], layers: list[int]) -> dict[str, Any]:
        return config | {"num_hidden_layers": len(layers), "layer_types": [self.layer_types[one] for one in layers]}


@dataclass(frozen=True)
class Gemma3(Gemma):
    family = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    # The published multimodal configs leave out most of these.
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    multimodal_form = Multimodal(
        "gemma3", "Gemma3ForConditionalGeneration", tied=True, other_modules=("vision_tower", "multi_modal_projector")
    )
    norm_adds_one = True

    attention_scale: float

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        config.require(FIXED)
        context = config.size("max_position_embeddings")
        # transformers 5 writes rope_parameters; earlier releases wrote rope_scaling and a key for each theta.
        by_type = ropes_by_type(config)
        full = config.section("rope_scaling").with_defaults(by_type.section(FULL).values)
        full = full.with_defaults({"rope_theta": config.get("rope_theta")})
        sliding = by_type.section(SLIDING).with_defaults({"rope_theta": config.get("rope_local_base_freq")})
        return cls(
            **read_common(config, read_rope(full, context)),
            layer_types=read_layer_types(config, period=config.size("sliding_window_pattern", default=6)),
            window=config.size("sliding_window"),
            sliding_rope=read_rope(sliding, context),
            attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        )

    def kind(self, layer: int) -> LayerKind:
        slides = self.layer_types[layer] == SLIDING
        attention = Attention(
            self.heads,
            self.kv_heads,
            self.head_size,
            rope=self.sliding_rope if slides else self.rope,
            window=self.window if slides else None,
            scale=self.attention_scale,
            qk_norm=True,
        )
        return LayerKind(attention, Mlp(self.mlp, "gelu_tanh"), output_norms=True)


def ropes_by_type(config: ConfigFile) -> ConfigFile:
    """Returns `rope_parameters`, which has a section for each type of layer."""
    by_type = config.section("rope_parameters")
    if by_type.values and not by_type.values.keys() & {SLIDING, FULL}:
        raise config.bad_value("rope_parameters", f"an object with one entry for {SLIDING} and one for {FULL}")
    return by_type


def read_layer_types(config: ConfigFile, period: int) -> tuple[str, ...]:
    """Returns each layer's type. Unless config.json lists them, the last of every `period` has full attention."""
    layers = config.size("num_hidden_layers", most=MOST_LAYERS)
    usual = [SLIDING if (layer + 1) % period else FULL for layer in range(layers)]
    return config.layer_types(layers, (SLIDING, FULL), usual)
