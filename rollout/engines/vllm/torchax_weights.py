"""Puts snapshots into a model that tpu-inference runs through torchax, and takes checksums of what it executes.

Such a model is vLLM's own PyTorch model, traced into JAX. Its weights are a flat dictionary of JAX arrays, under the
names of vLLM's modules. They differ from Hugging Face's tensors in these ways, whatever the family:

- A projection is transposed, to (in, out).
- Projections of the same input are joined, as `q_proj`, `k_proj` and `v_proj` are in `qkv_proj`. The joined outputs are
  ordered by device, so that each device holds its own share of every part.
- With more devices than KV heads, each KV head is repeated.
- The vocabulary, and each device's share of an expert's gate and up projections, are padded with zeros.

The sizes are read from vLLM's modules, so they are those that its forward pass uses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from policy.snapshot import Snapshot, checksum

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
KEY_PREFIX = "vllm_model."

JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""Maps each of vLLM's joined projections to its parts, under Hugging Face's names."""
