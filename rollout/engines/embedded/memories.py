"""Holds what the embedded engine keeps for DeltaNet's layers, which have a memory in place of keys and values.

Keys and values that were written by mistake can be masked, but a memory has taken in every token that it was given. So
neither a prefill's padding nor a token that is drawn after its answer has ended may reach one.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from policy.base.config import Dtype
from policy.delta_rule import Outputs
from policy.deltanet import Memory, Projected, Recur, continue_from
from policy.families.architecture import Architecture
from policy.families.kinds import DeltaNet
from policy.sharding import sharding
from rollout.engines.embedded.tiling import Tiling

type Memories = dict[int, Memory]
"""The memory of each DeltaNet layer, by the layer's number. It is empty for a model that has only attention."""


class MemoryRows:
    """Has a row of memories for each slot and each cached prompt, one for the prompt in the scratch row, and a blank.

    A slot's row has the slot's number. If the model has no DeltaNet layer, the methods do nothing.
    """

    def __init__(self, arch: Architecture, mesh: Mesh, dtype: Dtype, tiling: Tiling) -> None:
        self._first_prompt = tiling.slots
        self.scratch = tiling.slots + tiling.prompts
        self.blank = self.scratch + 1
        """This row is never written. It is the memory of a sequence that has no token yet."""
        self.arrays: Memories = {
            layer: _zeros(kind.mixer, mesh, dtype, tiling.memory_rows)
            for layer, kind in enumerate(arch.kinds)
            if isinstance(kind.mixer, DeltaNet)
        }
        self.shardings = jax.tree.map(lambda array: array.sharding, self.arrays)
        if self.arrays:
            self._compile()

    def _compile(self) -> None:
        def copy(memories: Memories, source: jax.Array, target: jax.Array) -> Memories:
            return _write_row(memories, _read_row(memories, source), target)

        where, zero = self.shardings, np.int32(0)
        self._copy = jax.jit(copy, donate_argnums=0, out_shardings=where).lower(self.arrays, zero, zero).compile()
        self._read = jax.jit(_read_row, out_shardings=where).lower(self.arrays, zero).compile()
        write = jax.jit(_write_row, donate_argnums=0, in_shardings=(where, where, None), out_shardings=where)
        self._write = write.lower(self.arrays, self.read(self.blank), zero).compile()

    def of_prompt(self, prompt: int) -> int:
        """Returns the row that belongs to this row of the cache of prompts."""
        return self._first_prompt + prompt

    def copy(self, source: int, target: int) -> None:
        if self.arrays:
            self.arrays = self._copy(self.arrays, np.int32(source), np.int32(target))

    def read(self, row: int) -> Memories:
        """Returns a copy of one row in the host's memory."""
        return jax.device_get(self._read(self.arrays, np.int32(row))) if self.arrays else {}

    def write(self, memories: Memories, row: int) -> None:
        """Puts back what `read` has returned."""
        if self.arrays:
            self.arrays = self._write(self.arrays, memories, np.int32(row))


def join_layers(caches: Iterable[Any], memories: Memories) -> list[Any]:
    """Returns what the decoder takes for each layer, which is its memory if it has one and otherwise its KV cache."""
    return [memories.get(layer, cache) for layer, cache in enumerate(caches)]


def split_layers(joined: list[Any]) -> tuple[list[Any], Memories]:
    """Undoes `join_layers`."""
    memories = {layer: kept for layer, kept in enumerate(joined) if isinstance(kept, Memory)}
    return [None if layer in memories else kept for layer, kept in enumerate(joined)], memories


def recurrence(mesh: Mesh, rows: Int[Array, " batch"] | slice, is_real: Bool[Array, "batch tokens"]) -> Recur:
    """Returns the recurrence in which each sequence of a batch goes on from its row of the memories.

    A sequence without a real token changes nothing, so an idle one may name any row that no other does.
    """

    def recur(kind: DeltaNet, projected: Projected, memory: Memory) -> tuple[Outputs, Memory]:
        before = Memory(*(array.at[rows].get(mode="clip") for array in memory))
        outputs, after = continue_from(before, kind, mesh, projected, is_real)
        pairs = zip(memory, after, strict=True)
        return outputs, Memory(*(array.at[rows].set(new, mode="drop", unique_indices=True) for array, new in pairs))

    return recur


def _zeros(kind: DeltaNet, mesh: Mesh, dtype: Dtype, rows: int) -> Memory:
    recent, state = (rows, *kind.recent_shape), (rows, *kind.state_shape)
    return Memory(
        recent=jnp.zeros(recent, dtype, device=sharding(mesh, (None, None, "delta_heads"), recent)),
        state=jnp.zeros(state, jnp.float32, device=sharding(mesh, (None, "delta_heads", None, None), state)),
    )


def _read_row(memories: Memories, row: Int[Array, ""]) -> Memories:
    return jax.tree.map(lambda array: array[row][None], memories)


def _write_row(memories: Memories, one: Memories, row: Int[Array, ""]) -> Memories:
    return jax.tree.map(lambda array, new: jax.lax.dynamic_update_slice_in_dim(array, new, row, axis=0), memories, one)
