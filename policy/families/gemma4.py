"""Gemma 4. It is Gemma 3 with plain norms, unscaled attention, capped logits, and wider heads in its full layers.

Its sizes add different things. E2B and E4B give each layer an input of its own, and their last layers reuse earlier
layers' keys and values. The larger ones take their full layers' values from the keys. 26B-A4B has experts beside
the MLP.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from policy.families import gemma3
from policy.families.architecture import Multimodal, read_common
from policy.families.config_file import ConfigFile
from policy.families.gemma3 import FULL, SLIDING, Gemma, read_layer_types, ropes_by_type
from policy.families.kinds import (
    Attention,
    Experts,
    ExpertsBesideMlp,
    FeedForward,
    LayerKind,
    Mlp,
    Row,
    norm_row,
    read_experts,
)
from policy.families.rope import read_rope

FIXED = {key: gemma3.FIXED[key] for key in ("hidden_activation", "attention_bias", "partial_rotary_factor")} | {
    "rope_scaling": None,
    # This value changes attention between an image's tokens only.
    "use_bidirectional_attention": "vision",
}
OTHER_MODULES = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")


@dataclass(frozen=True)
class Gemma4(Gemma):
    family = "gemma4_text"
    class_name = "Gemma4ForCausalLM"
    defaults = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    multimodal_form = Multimodal("gemma4", "Gemma4ForConditionalGeneration", tied=True, other_modules=OTHER_MODULES)

    full_head_size: int
    full_kv_heads: int
    key_as_value: bool
    """Whether the layers with full attention have no projection for their values."""
    first_borrower: int
    """From this layer on, each reuses the keys and values of the last layer of its type that has its own."""
    borrowers_mlp: int
    """The width of those layers' MLP."""
    layer_input_size: int
    mixture: Experts | None

    @classmethod
    def read(cls, config: ConfigFile) -> Self:
        config.require(FIXED)
        context, ropes = config.size("max_position_embeddings"), ropes_by_type(config)
        common = read_common(config, read_rope(ropes.section(FULL), context))
        # transformers gives the last layer full attention, whatever config.json says.
        layer_types = (*read_layer_types(config, period=6)[:-1], FULL)
        first_borrower = len(layer_types) - config.size("num_kv_shared_layers", default=0, most=len(layer_types) - 1)
        if set(layer_types[:first_borrower]) != set(layer_types):
            raise config.bad_value("num_kv_shared_layers", "so small that a layer of each type has its own keys")
        layer_input_size = config.size("hidden_size_per_layer_input", default=0)
        if layer_input_size:
            config.require({"vocab_size_per_layer_input": common["vocab"]})
        full = _full_layers_config(config, layer_types)
        return cls(
            **common,
            logit_cap=config.number("final_logit_softcapping", default=0) or None,
            layer_types=layer_types,
            window=config.size("sliding_window"),
            sliding_rope=read_rope(ropes.section(SLIDING), context),
            full_head_size=full.size("head_dim", default=common["head_size"]),
            full_kv_heads=full.size("num_key_value_heads", default=common["kv_heads"]),
            key_as_value=config.flag("attention_k_eq_v"),
            first_borrower=first_borrower,
            borrowers_mlp=common["mlp"] * (2 if config.flag("use_double_wide_mlp") else 1),
            layer_input_size=layer_input_size,
            mixture=read_experts(config, "top_k_experts") if config.flag("enable_moe_block") else None,
        )

    def kind(self, layer: int) -> LayerKind:
        width = self.mlp if layer < self.first_borrower else self.borrowers_mlp
        feed_forward: FeedForward = Mlp(width, "gelu_tanh")
        if mixture := self.mixture:
            feed_forward = ExpertsBesideMlp(
                mixture.count, mixture.chosen, mixture.width, shared_width=width, activation="gelu_tanh"
            )
        return LayerKind(
            self._attention(layer), feed_forward, output_norms=True, input_size=self.layer_input_size, output_scale=True
        )

    def _attention(self, layer: int) -> Attention:
        if self.layer_types[layer] == SLIDING:
            attention = Attention(self.heads, self.kv_heads, self.head_size, self.sliding_rope, self.window)
        else:
            attention = Attention(
                self.heads, self.full_kv_heads, self.full_head_size, self.rope, key_as_value=self.key_as_value
            )
        attention = replace(attention, scale=1, qk_norm=True, value_norm=True)
        if layer >= self.first_borrower:
            return replace(attention, kv_sharing="borrows")
        later = [other for other in range(layer + 1, self.layers) if self.layer_types[other] == self.layer_types[layer]]
        if later and later[0] >= self.first_borrower:
            return replace(attention, kv_sharing="lends")
        return attention

    def layer_rows(self, kind: LayerKind) -> list[Row]:
        rows = super().layer_rows(kind)
        if size := kind.input_size:
            rows += [
                Row("input_gate", "per_layer_input_gate.weight", "layer_input hidden", (size, self.hidden)),
                Row("input_out", "per_layer_projection.weight", "hidden layer_input", (self.hidden, size)),
                norm_row("input_output_norm", "post_per_layer_input_norm", self.hidden),
            ]
        return [*rows, Row("output_scale", "layer_scalar", "single", (1,), frozen=True)]

    def input_rows(self) -> list[Row]:
        if not self.layer_input_size:
            return super().input_rows()
        width = self.layers * self.layer_input_size
        return [
            *super().input_rows(),
            Row("layer_embedding", "model.embed_tokens_per_layer.weight", "vocab hidden", (self.vocab, width)),
            Row(
                "layer_projection",
                "model.per_layer_model_projection.weight",
                "layer_input hidden",
                (width, self.hidden),
            ),
            norm_row("layer_projection_norm", "model.per_layer_projection_norm", self.layer_input_size),
        ]

    def config_with_layers(self, config: dict[str, Any], layers: list[int]) -> dict[str, Any]:
        config = super().config_with_layers(config, layers)
        config["num_kv_shared_layers"] = sum(layer >= self.first_borrower for layer in layers)
        if config.get("per_layer_config"):
            full = next(sizes for sizes in config["per_layer_config"].values() if sizes)
            types = enumerate(config["layer_types"])
            config["per_layer_config"] = {str(layer): full for layer, layer_type in types if layer_type == FULL}
        return config

    @property
    def other_modules(self) -> tuple[str, ...]:
        """The published files have keys and values for every layer, even those that borrow theirs."""
        borrowers = range(self.first_borrower, self.layers)
        unused = (
            f"model.layers.{layer}.self_attn.{part}" for layer in borrowers for part in ("k_proj", "v_proj", "k_norm")
        )
        return (*super().other_modules, *unused)


def _full_layers_config(config: ConfigFile, layer_types: tuple[str, ...]) -> ConfigFile:
    """Returns the `head_dim` and `num_key_value_heads` that the layers with full attention have, where they differ."""
    if "per_layer_config" not in config.values:
        kv_heads = config.size("num_global_key_value_heads", default=0) if config.flag("attention_k_eq_v") else 0
        return ConfigFile({"head_dim": config.size("global_head_dim"), "num_key_value_heads": kv_heads}, config.name)
    # This is how transformers saves the two keys above. Its keys are the layers' numbers, padded with zeros.
    section = config.section("per_layer_config")
    by_layer = {key.lstrip("0") or "0": section.section(key).values for key in section.values}
    full = by_layer.get(str(len(layer_types) - 1), {})
    implemented = {str(layer): full for layer, layer_type in enumerate(layer_types) if layer_type == FULL and full}
    if by_layer != implemented or not full.keys() <= {"head_dim", "num_key_value_heads"}:
        raise config.bad_value(
            "per_layer_config", "give all full layers one head_dim and num_key_value_heads, and no more"
        )
    return ConfigFile(full, config.name)
