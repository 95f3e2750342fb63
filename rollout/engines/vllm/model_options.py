"""Tells vLLM which model to build. The first snapshot replaces every tensor, so no sampler downloads any weights."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from policy.families.architecture import Architecture
from policy.files.source import ModelSource
from rollout.engines.vllm.cache_size import attention_layers, keeps_every_token
from rollout.engines.vllm.limits import runs_on_torchax


@contextmanager
def model_options(model: ModelSource) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `vllm.LLM` that describe the model, and sets the environment to match."""
    arch = model.architecture
    if not runs_on_torchax(arch):
        os.environ["MODEL_IMPL_TYPE"] = "flax_nnx"
        yield {"model": str(model.folder(weights=False)), "load_format": "dummy", "hf_overrides": arch.config_overrides}
        return

    from rollout.engines.vllm.blank_loader import LOAD_FORMAT

    os.environ["MODEL_IMPL_TYPE"] = "vllm"
    # RoPE's table would otherwise cover the model's whole context, which takes 512 MiB of each device for Gemma 3.
    os.environ["SLICE_ROPE_CACHE"] = "1"
    # In a folder of its own, vLLM finds no vision encoder to build, and no params.json to prefer to config.json.
    with tempfile.TemporaryDirectory(prefix="paceline-vllm-") as folder:
        Path(folder, "config.json").write_text(json.dumps(language_model_config(arch)))
        yield {
            "model": folder,
            "load_format": LOAD_FORMAT,
            "disable_hybrid_kv_cache_manager": keeps_every_token(arch),
            # The learner holds DeltaNet's state in float32 too.
            "mamba_ssm_cache_dtype": "float32",
        }


def language_model_config(arch: Architecture) -> dict[str, Any]:
    """Returns a config.json for the language model alone."""
    config = (arch.config.get("text_config") or {}) if arch.multimodal else arch.config
    if scale := attention_layers(arch)[0].position_scale:
        # vLLM looks for Ministral 3's scaling only where Mistral's own format has it, and otherwise leaves it out.
        config = config | {
            "llama_4_scaling": {"beta": scale.strength, "original_max_position_embeddings": scale.period}
        }
    return config | {"model_type": arch.family, "architectures": [arch.class_name], "tie_word_embeddings": arch.tied}
