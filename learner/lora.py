"""Puts a low-rank adapter on each projection that `model.lora_targets` names, in every layer (Hu et al. 2021).

A projection becomes W + alpha / rank · B·A, where W is frozen and only A and B are trained.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from safetensors.numpy import save

from policy.base.config import Lora
from policy.decoder import Weights
from policy.families.architecture import Architecture
from policy.files.huggingface import gather
from policy.files.location import Location
from policy.files.source import ModelSource
from policy.parameters import adapters
from policy.products import einsum


def new_adapters(arch: Architecture, lora: Lora, seed: int) -> Weights:
    """Returns adapters that are initialised as in PEFT. B is 0, so version 0 is the base model."""
    table = adapters(arch, lora)
    keys = jax.random.split(jax.random.key(np.random.SeedSequence(seed).generate_state(1)[0]), len(table))
    weights: Weights = {}
    for p, key in zip(table, keys, strict=True):
        values = jax.random.uniform(key, p.stacked_shape, minval=-1) * p.shape[1] ** -0.5
        weights[p.key] = values if p.key.endswith("_a") else values * 0
    return weights


def beside(base: Weights, weights: Weights, lora: Lora) -> Weights:
    """Returns the base with the scaled adapters beside it. The decoder adds their outputs to the projections'."""
    return base | {key: value * lora.scale if key.endswith("_b") else value for key, value in weights.items()}


def merged(base: Weights, weights: Weights, lora: Lora) -> Weights:
    """Returns the base with the adapters added in. The sum is in float32, so the samplers' weights are rounded once."""
    return base | {
        key: base[key].astype(jnp.float32)
        + lora.scale * einsum("lor,lri->loi", weights[f"{key}_b"], weights[f"{key}_a"])
        for key in base
        if f"{key}_a" in weights
    }


def export_adapter(model: ModelSource, lora: Lora, weights: Weights, folder: epath.Path | None) -> None:
    """Writes the adapters in PEFT's format.

    Every process that holds shards must call this. One of them passes the folder, and the others pass None.
    """
    table = adapters(model.architecture, lora)
    stacked = {p.key: np.asarray(gather(weights[p.key])) for p in table}
    if folder is None:
        return
    tensors = {name: stacked[p.key][layer] for p in table for layer, name in enumerate(p.names)}
    targets: list[str] | str = sorted({name.split(".")[-3] for name in tensors})
    if model.architecture.multimodal:
        tensors = {name.replace(".layers.", ".language_model.layers.", 1): value for name, value in tensors.items()}
        # PEFT reads a string as a regular expression. A list would also match the vision encoder's projections.
        targets = rf".*\.language_model\..*\.({'|'.join(targets)})"
    # The new adapter belongs on top of any that was merged into the starting weights.
    base = model.adapters[-1] if model.adapters else model.weights_location
    if model.saved:
        base = Location("model.weights", model.saved[-1].folder)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": targets,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
