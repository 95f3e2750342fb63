"""Carries PEFT's `target_modules` over, which both TRL and verl take."""

import re

from paceline.importers.table import Translation
from policy.base.config import ALL_LINEAR, as_list

PROJECTION = re.compile(r"([A-Za-z_]\w*\.)*[A-Za-z_]\w*")
NO_PROJECTIONS = ("lm_head", "embed_tokens")


def translate_targets(translation: Translation, key: str, default: list[str]) -> None:
    """Sets `model.lora_targets` to the modules that `key` names, or else to the other trainer's `default`."""
    listed = as_list(translation[key] or default)
    targets = list(map(str, listed)) if isinstance(listed, list | tuple | set) else [str(listed)]
    for target in targets:
        if target != ALL_LINEAR and (not PROJECTION.fullmatch(target) or target.endswith(NO_PROJECTIONS)):
            translation.refuse_job(
                f"{target} in {key}",
                "paceline adapts only the layers' projections, alike in every layer, and takes them by names such as "
                "q_proj and not by a regular expression",
            )
            return
    translation.set("model.lora_targets", sorted(targets), key)
    if ALL_LINEAR in targets:
        translation.differences.append("LoRA adapts no router or routed expert.")
