"""Puts snapshots into a model that tpu-inference runs through torchax, and takes checksums of what it executes.

Such a model is vLLM's own PyTorch model, traced into JAX. Its weights are a flat dictionary of JAX arrays, under the
names of vLLM's modules. Each array's layout is read from its module, so it is the one that the forward pass assumes.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from policy.base.config import Dtype
from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.snapshot import Snapshot
from rollout.engines.vllm.torchax_layout import Layout, Part, checksums_in, to_array
from rollout.engines.vllm.upload_window import window_for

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
EXPERTS = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}
"""Maps vLLM's names for the stacked experts to Hugging Face's."""
CACHE_SCALES = ("._q_scale", "._k_scale", "._v_scale", "._prob_scale")
"""vLLM counts these among a layer's weights, but only a quantised KV cache uses them."""
COPIES_DIFFER = -1
"""This stands for the checksum of a tensor whose copies in the engine are not all the same. No tensor has it."""

_checksums_in = jax.jit(checksums_in, static_argnums=(1, 2))


@dataclass(frozen=True)
class _Source:
    """Says how one of the engine's arrays is made from a snapshot."""

    names: tuple[str, ...]
    layout: Layout


class TorchaxWeights:
    def __init__(self, runner: Any, arch: Architecture, dtype: Dtype, shardings: Mapping[str, Sharding]) -> None:
        """`shardings` has each tensor of a snapshot, in the snapshot's order."""
        self._runner = runner
        self._arch = arch
        self._dtype = jnp.dtype(dtype)
        self._shardings = shardings
        # The other arrays are constants, such as RoPE's table.
        weights = runner.model.model.state_dict(keep_vars=True)
        keys = [key for key in runner.state if key in weights and not key.endswith(CACHE_SCALES)]
        sources = {key: self._find_source(key) for key in keys}
        if lacking := [key for key in keys if not set(sources[key].names) <= shardings.keys()]:
            raise PacelineError(
                f"vLLM's model has {lacking[0].removeprefix(KEY_PREFIX)}, for which the learner has no tensor. Check "
                "that the engine's packages are those in constraints.txt, or use rollout.engine=jax."
            )
        # A snapshot's chunks arrive in its order, so each array is made as soon as its last part is there.
        place = {name: index for index, name in enumerate(shardings)}
        keys.sort(key=lambda key: max(place[name] for name in sources[key].names))
        self._sources = {key: sources[key] for key in keys}

    def load(self, snapshot: Snapshot) -> None:
        state = self._runner.state
        window = window_for([state[key] for key in self._sources])
        for key, source in self._sources.items():
            window.make_room_for(state[key])
            tensors = [snapshot.tensor(name, self._shardings[name]) for name in source.names]
            new = _converter(source.layout, state[key].sharding)(tensors)
            # Experts have a layout in memory that is not the default, and the compiled steps expect it.
            state[key] = jax.device_put(new, state[key].format)
            window.add(state[key])

    def checksums(self) -> dict[str, int]:
        pending = {}
        for key, source in self._sources.items():
            pending[key] = _checksums_in(self._runner.state_leaves[key], source.layout, self._dtype)
            if jax.default_backend() == "cpu":
                # On the CPU backend, many collectives in flight at once can deadlock.
                jax.block_until_ready(pending[key])
        found: dict[str, set[int]] = defaultdict(set)
        for key, parts in jax.device_get(pending).items():
            for name, copies in zip(self._sources[key].names, parts, strict=True):
                found[name].update(map(int, copies))
        return {name: sums.pop() if len(sums) == 1 else COPIES_DIFFER for name, sums in found.items()}

    def _find_source(self, key: str) -> _Source:
        array = self._runner.state[key]
        layout = partial(Layout, array.shape, array.dtype)
        name = key.removeprefix(KEY_PREFIX)
        path, _, leaf = name.rpartition(".")
        parent, _, module_name = path.rpartition(".")
        module = self._runner.model.model.vllm_model.get_submodule(path)

        if leaf in EXPERTS:
            names = (f"{parent}.{EXPERTS[leaf]}",)
            outputs = array.shape[-1]
            if leaf == "w2_weight":
                return _Source(names, layout((Part((outputs,)),)))
            return _Source(names, layout((Part((outputs // 2, outputs // 2)),), shards=self._runner.mesh.size))

        # tpu-inference lays out only the projections that have this. It leaves routers and convolutions as they are.
        linear = getattr(getattr(module, "quant_method", None), "linear_config", None)
        if linear is None:
            return _Source((EMBEDDING if name == HEAD and self._arch.tied else name,), layout())

        part_names = [f"{parent}.{part}.{leaf}" for part in JOINED.get(module_name, (module_name,))]
        parts = [Part((width,)) for width in linear.output_sizes]
        if module_name == "qkv_proj":
            parts[1:] = [Part(part.widths, copies=module.num_kv_head_replicas) for part in parts[1:]]
            if part_names[2] not in self._shardings:
                # In some of Gemma 4's layers, the keys' projection gives the values too.
                part_names[2] = part_names[1]
        elif module_name == "in_proj_qkvz":
            parts[:3] = [Part(tuple(linear.output_sizes[:3]))]
        return _Source(tuple(part_names), layout(tuple(parts), linear.n_shards))


@cache
def _converter(layout: Layout, sharding: Sharding) -> Any:
    return jax.jit(partial(to_array, layout=layout), out_shardings=sharding)
