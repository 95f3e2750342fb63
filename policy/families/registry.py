"""Lists the families, and finds the one that a config.json belongs to."""

import re
from dataclasses import replace
from typing import Any

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.families.config_file import ConfigFile
from policy.families.gemma3 import Gemma3
from policy.families.gemma4 import Gemma4
from policy.families.llama import Llama
from policy.families.mistral import Ministral3, Mistral
from policy.families.qwen2 import Qwen2
from policy.families.qwen3 import Qwen3
from policy.families.qwen3_5 import Qwen35, Qwen35Moe
from policy.families.qwen3_moe import Qwen3Moe

FAMILIES: list[type[Architecture]] = [
    Gemma3,
    Gemma4,
    Llama,
    Mistral,
    Ministral3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
]

OTHER_TASK = re.compile(r"For(?!CausalLM)[A-Z]")
"""Matches the name of a class that is no language model, such as LlamaForSequenceClassification."""


def read_architecture(content: dict[str, Any], name: str) -> Architecture:
    """Returns the shape that the content of a config.json describes. `name` is for messages."""
    whole = ConfigFile(content, name)
    family = _find_family(whole)
    if whole.get("quantization_config") or whole.section("text_config").get("quantization_config"):
        raise PacelineError(f"model.name={name} is quantised. Use the unquantised model.")
    form = family.multimodal_form
    if not form or whole.get("model_type") != form.model_type:
        return replace(_read_language_model(family, whole), config=content)

    language_model = _read_language_model(family, whole.section("text_config"))
    # The output head belongs to the whole model, so transformers ties it by the outer config.
    tied = whole.with_defaults({"tie_word_embeddings": form.tied}).flag("tie_word_embeddings")
    return replace(language_model, tied=tied, multimodal=form, config=content)


def _read_language_model(family: type[Architecture], config: ConfigFile) -> Architecture:
    arch = family.read(config.with_defaults(family.defaults))
    for attention in arch.attentions:
        if attention.heads % attention.kv_heads:
            raise PacelineError(
                f"model.name={config.name} has num_key_value_heads={attention.kv_heads} in its config.json, which does "
                f"not divide its {attention.heads} attention heads. Use the config.json that came with the weights."
            )
    return arch


def _find_family(config: ConfigFile) -> type[Architecture]:
    """Goes by the `model_type`. As in transformers, that decides, since trainers save a wrapper's name as the class."""
    model_type = str(config.values.get("model_type", "unknown"))
    classes = config.get("architectures") or f"{model_type}ForCausalLM"
    class_name = str(classes[0] if isinstance(classes, list) else classes)
    inner_type = None
    for family in FAMILIES:
        form = family.multimodal_form
        if model_type == family.family:
            usual_class = family.class_name
        elif form and model_type == form.model_type:
            inner_type = config.section("text_config").get("model_type")
            if inner_type not in (None, family.family):
                continue
            usual_class = form.class_name
        else:
            continue
        has_usual_class = not config.get("architectures") or class_name.lower().endswith(usual_class.lower())
        if has_usual_class or not (OTHER_TASK.search(class_name) or "auto_map" in config.values):
            return family
    if inner_type:
        model_type += f" around {inner_type}"
    raise PacelineError(
        f"model.name={config.name} is a {class_name:.60} (model_type {model_type:.60}), which paceline cannot train. "
        f"Use a language model whose model_type is one of {', '.join(family.family for family in FAMILIES)}."
    )
