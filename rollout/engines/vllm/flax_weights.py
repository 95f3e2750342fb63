"""Puts snapshots into one of tpu-inference's own Flax models, and takes checksums of what it executes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from policy.families.architecture import Architecture
from policy.parameters import Parameter, by_tensor_name
from policy.snapshot import Snapshot, checksums
from rollout.engines.vllm.upload_window import window_for

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# tpu-inference's Qwen models keep Hugging Face's names. Its Llama does not.
LLAMA_NAMES = {"model.embed.embedding": EMBEDDING, "model.lm_head": HEAD}
LLAMA_SUFFIXES = {"kernel": "weight", "scale": "weight"}


class FlaxWeights:
    def __init__(self, runner: Any, arch: Architecture, shardings: Mapping[str, Sharding]) -> None:
        self._runner = runner
        self._arch = arch
        self._parameters = by_tensor_name(arch)
        self._shardings = shardings

    def load(self, snapshot: Snapshot) -> None:
        self._runner.state_leaves = ()
        variables = self._variables()
        # Started without weights, a tied Llama has a second variable for its head.
        twin = variables.pop(HEAD, None) if self._arch.tied else None
        window = window_for([variable.get_value() for variable in variables.values()])
        # Tensors are taken in the snapshot's order, because its chunks arrive in that order.
        for name, parameter in self._parameters.items():
            variable = variables[name]
            old = variable.get_value()
            window.make_room_for(old)
            new = snapshot.tensor(name, self._shardings[name])
            new = _to_engine_layout(new, parameter, self._arch.head_size, old.shape)
            variable.set_value(jax.device_put(new, old.sharding))
            window.add(variable.get_value())
        if twin is not None:
            window.make_room_for(twin.get_value())
            twin.set_value(jax.device_put(variables[EMBEDDING].get_value(), twin.get_value().sharding))

    def checksums(self) -> dict[str, int]:
        executed = jax.tree.unflatten(jax.tree.structure(self._runner.state), self._runner.state_leaves)
        tensors = {name: variable.get_value() for name, variable in self._variables(executed).items()}
        for name, tensor in tensors.items():
            if name in self._parameters and "kv_heads" in self._parameters[name].axes:
                # A KV head that is repeated across devices counts once.
                copies = tensor.shape[-2] // self._arch.kv_heads
                tensors[name] = tensor[..., ::copies, :] if copies > 1 else tensor
        sums = checksums(tensors)
        if self._arch.tied and sums.get(HEAD) == sums[EMBEDDING]:
            del sums[HEAD]
        return sums

    def _variables(self, state: Any = None) -> dict[str, Any]:
        """Returns the variables of `state`, or else of the runner's own state, by their Hugging Face names."""
        found = {}
        for path, variable in (self._runner.state if state is None else state).flat_state():
            if path[0] != "rng":
                name = ".".join(map(str, (*path[:-1], LLAMA_SUFFIXES.get(path[-1], path[-1]))))
                found[LLAMA_NAMES.get(name, name)] = variable
        return found


@jax.jit(static_argnums=(1, 2, 3))
def _to_engine_layout(tensor: jax.Array, parameter: Parameter, head_size: int, shape: tuple[int, ...]) -> jax.Array:
    """Converts a tensor from Hugging Face's layout, (out, in), to tpu-inference's `shape`.

    That is (in, out), with an axis of its own for the heads. Heads are padded, and KV heads may be repeated.
    """
    if parameter.key == "embedding":
        return tensor
    tensor = tensor.T
    for axis, name in enumerate(reversed(parameter.axes)):
        if name in ("heads", "kv_heads"):
            tensor = tensor.reshape(*tensor.shape[:axis], -1, head_size, *tensor.shape[axis + 1 :])
            # With more devices than KV heads, each device holds a copy of its head.
            tensor = jnp.repeat(tensor, shape[axis] // tensor.shape[axis], axis=axis)
    return jnp.pad(tensor, [(0, wanted - held) for wanted, held in zip(shape, tensor.shape, strict=True)])
