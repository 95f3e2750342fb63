"""Defines `Architecture`, which holds all that paceline knows about a model's shape. Each family extends it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from policy.families.config_file import LARGEST_SIZE, ConfigFile
from policy.families.kinds import Attention, Experts, LayerKind, Row, norm_row
from policy.families.rope import Rope, YarnScaling

MOST_LAYERS = 1000


@dataclass(frozen=True)
class Multimodal:
    """Describes a checkpoint in which the language model lies beside others, such as a vision encoder."""

    model_type: str
    class_name: str
    tied: bool
    """What transformers assumes when config.json leaves out `tie_word_embeddings`."""
    other_modules: tuple[str, ...]
    """The modules that are no part of the language model. Training ignores their tensors, and the export keeps them."""


@dataclass(frozen=True)
class Architecture(ABC):
    family: ClassVar[str]
    """The language model's `model_type` in config.json."""
    class_name: ClassVar[str]
    """The language model's class in transformers."""
    defaults: ClassVar[dict[str, Any]]
    """The values that transformers assumes when config.json leaves a key out."""
    multimodal_form: ClassVar[Multimodal | None] = None
    """The multimodal checkpoint that may hold this family's language model."""
    unused_modules: ClassVar[tuple[str, ...]] = ()
    """Modules that the files may hold, and that transformers ignores too. The export keeps their tensors."""
    norm_adds_one: ClassVar[bool] = False
    """Whether an RMS norm multiplies by 1 + weight."""
    scales_embedding: ClassVar[bool] = False
    """Whether embeddings are multiplied by sqrt(hidden)."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    """The width of the MLP's inner layer. Where layers differ in this or the three sizes above, `kind` has theirs."""
    vocab: int
    context: int
    """The most tokens that one sequence may have."""
    tied: bool
    """Whether the output head is the embedding matrix."""
    norm_eps: float
    rope: Rope
    logit_cap: float | None = field(default=None, kw_only=True)
    """If set, the logits become cap · tanh(logits / cap)."""
    multimodal: Multimodal | None = field(default=None, kw_only=True)
    """The checkpoint's form, if it holds more than the language model."""
    config: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    """The content of the config.json that this was read from."""

    @classmethod
    @abstractmethod
    def read(cls, config: ConfigFile) -> Self:
        """Returns the shape that the language model's config describes, or refuses what would be computed wrongly."""

    @abstractmethod
    def kind(self, layer: int) -> LayerKind:
        """Returns the kind of the layer with this number, which counts from 0."""

    @cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(self.kind(layer) for layer in range(self.layers))

    @cached_property
    def experts(self) -> Experts | None:
        """The mixture that the layers with experts have, or None if the model is dense."""
        return next((kind.feed_forward for kind in self.kinds if isinstance(kind.feed_forward, Experts)), None)

    @cached_property
    def attentions(self) -> list[Attention]:
        """Each distinct kind of attention that the layers have."""
        return list(dict.fromkeys(kind.mixer for kind in self.kinds if isinstance(kind.mixer, Attention)))

    def layer_rows(self, kind: LayerKind) -> list[Row]:
        """Returns the parameters of one layer of this kind."""
        return [
            norm_row("attention_norm", "input_layernorm", self.hidden),
            *kind.mixer.rows(self.hidden),
            norm_row("mlp_norm", "post_attention_layernorm", self.hidden),
            *kind.feed_forward.rows(self.hidden),
        ]

    def input_rows(self) -> list[Row]:
        """Returns the parameters that come before the layers. The embedding is the first."""
        return [Row("embedding", "model.embed_tokens.weight", "vocab hidden", (self.vocab, self.hidden))]

    def output_rows(self) -> list[Row]:
        """Returns the parameters that come after the layers."""
        rows = [norm_row("final_norm", "model.norm", self.hidden)]
        if not self.tied:
            rows.append(Row("head", "lm_head.weight", "vocab hidden", (self.vocab, self.hidden)))
        return rows

    def config_with_layers(self, config: dict[str, Any], layers: list[int]) -> dict[str, Any]:
        """Returns the language model's `config`, changed so that it has only these layers, each of the kind it was."""
        config = config | {"num_hidden_layers": len(layers)}
        if config.get("layer_types"):
            config["layer_types"] = config["layer_types"][: len(layers)]
        return config

    @property
    def other_modules(self) -> tuple[str, ...]:
        """The modules whose tensors the files may hold, although the language model does not use them."""
        return self.unused_modules + (self.multimodal.other_modules if self.multimodal else ())

    @property
    def config_overrides(self) -> dict[str, Any]:
        """The keys that a model's config.json may have wrong, with the values that vLLM and transformers need."""
        class_name = self.multimodal.class_name if self.multimodal else self.class_name
        return {"architectures": [class_name], "tie_word_embeddings": self.tied}


def read_common(config: ConfigFile, rope: Rope, mlp_key: str = "intermediate_size") -> dict[str, Any]:
    """Returns the fields that every family has, which every config.json spells alike."""
    heads = config.size("num_attention_heads")
    hidden = config.size("hidden_size")
    context = config.size("max_position_embeddings")
    if isinstance(rope.scaling, YarnScaling):
        # Qwen's instructions add YaRN to config.json, and leave max_position_embeddings as it was.
        context = max(context, int(min(rope.scaling.factor * rope.scaling.original_context, LARGEST_SIZE)))
    return {
        "layers": config.size("num_hidden_layers", most=MOST_LAYERS),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", default=heads),
        "head_size": config.size("head_dim", default=hidden // heads),
        "mlp": config.size(mlp_key),
        "vocab": config.size("vocab_size"),
        "context": context,
        "tied": config.flag("tie_word_embeddings"),
        "norm_eps": config.number("rms_norm_eps"),
        "rope": rope,
    }
