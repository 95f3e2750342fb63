"""Gives `paceline doctor` a model of any shape without a download. Its weights are drawn on the devices."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from policy.base.config import Dtype
from policy.families.architecture import Architecture
from policy.families.kinds import Attention
from policy.families.registry import read_architecture
from policy.files.source import ModelSource
from policy.parameters import Parameter, parameters

if TYPE_CHECKING:
    import jax

SHARPNESS = 2.5
"""The standard deviation of attention's scores. With flat scores, a wrong mask would hardly change a logprob."""


@dataclass(frozen=True)
class RandomModel(ModelSource):
    def folder(self, *, weights: bool) -> Path:
        """Returns a folder on the calling host that holds only config.json, which is all that vLLM reads."""
        return Path(_config_folder(self.architecture).name)


def with_few_layers(arch: Architecture, name: str) -> Architecture:
    """Returns the shape with one layer of each kind. If all are of one kind, it keeps two. `name` is for messages."""
    # The last of each kind is kept, since a family may have a rule for its last layer.
    last_of_kind = {kind: layer for layer, kind in enumerate(arch.kinds)}
    layers = sorted(last_of_kind.values())
    if len(layers) == 1 and arch.layers > 1:
        layers.insert(0, 0)
    if not arch.multimodal:
        return read_architecture(arch.config_with_layers(arch.config, layers), name)
    language_model = arch.config_with_layers(arch.config.get("text_config") or {}, layers)
    return read_architecture(arch.config | {"text_config": language_model}, name)


def random_weights(arch: Architecture, mesh: "jax.sharding.Mesh", dtype: Dtype) -> dict[str, "jax.Array"]:
    """Returns stacked weights, the same at each call. Activations and logits get a standard deviation of about 1."""
    import jax

    from policy.sharding import stacked_shardings

    table = parameters(arch)
    sharpened_key = "q_norm" if any(parameter.row.key == "q_norm" for parameter in table) else "q"

    def draw(parameter: Parameter, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, parameter.stacked_shape)
        if len(parameter.shape) > 1:
            value = noise * parameter.shape[-1] ** -0.5
        elif parameter.key.endswith(("norm", "scale", "scales")):
            value = 1 + 0.1 * noise
        else:
            value = 0.1 * noise
        if parameter.row.key == sharpened_key:
            mixer = arch.kind(parameter.layer_numbers[0]).mixer
            assert isinstance(mixer, Attention)
            value *= SHARPNESS / (mixer.scale * mixer.head_size**0.5) if mixer.scale else SHARPNESS
        # DeltaNet's norm never adds 1.
        if parameter.key.endswith("norm") and arch.norm_adds_one and parameter.row.key != "delta_norm":
            value -= 1
        return value.astype(dtype)

    def draw_all() -> dict[str, jax.Array]:
        keys = jax.random.split(jax.random.key(0), len(table))
        return {parameter.key: draw(parameter, key) for parameter, key in zip(table, keys, strict=True)}

    return jax.jit(draw_all, out_shardings=stacked_shardings(table, mesh))()


@cache
def _config_folder(arch: Architecture) -> tempfile.TemporaryDirectory[str]:
    """Writes config.json to a temporary folder, which the cache keeps for as long as the process lives."""
    folder = tempfile.TemporaryDirectory(prefix="paceline-")
    Path(folder.name, "config.json").write_text(json.dumps(arch.config | arch.config_overrides))
    return folder
