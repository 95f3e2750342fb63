"""Holds one tensor on a sampler's host, laid out so that each device can upload its shard as it lies."""

import math
from collections.abc import Sequence
from itertools import product

import jax
import numpy as np
from jax.sharding import Sharding

from policy.snapshot import unsigned
from policy.transfer.changes import Changes

ALIGNMENT = 64
"""On a CPU, JAX uses memory that starts at a multiple of this many bytes without copying it."""


class HostTensor:
    """Write to it only before `upload`. A transfer reads it in the background, and a CPU goes on computing with it."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, sharding: Sharding) -> None:
        self._shape = tuple(shape)
        self._dtype = dtype
        self._shard_shape = sharding.shard_shape(self._shape)
        grid = [size // shard for size, shard in zip(shape, self._shard_shape, strict=True)]
        self._shards = _aligned_empty((*grid, *self._shard_shape), unsigned(dtype))
        """Its first axes choose a shard, and its last axes an element of that shard."""

    def copy_from(self, other: "HostTensor") -> None:
        np.copyto(self._shards, other._shards)

    def write(self, start: Sequence[int], piece: np.ndarray) -> None:
        """Copies a piece, whose first element lies at `start` in the tensor, into each shard that it overlaps."""
        for overlap in product(*map(_overlaps, start, piece.shape, self._shard_shape)):
            shard, in_shard, in_piece = zip(*overlap, strict=True)
            self._shards[shard][in_shard] = piece[in_piece]

    def change(self, start: Sequence[int], shape: Sequence[int], changes: Changes) -> None:
        """Writes the changed elements of the piece that has this start and shape."""
        in_piece = np.unravel_index(changes.positions, shape)
        in_tensor = map(np.add, in_piece, start)
        shard, in_shard = zip(*map(np.divmod, in_tensor, self._shard_shape), strict=True)
        self._shards[shard + in_shard] = changes.values

    def upload(self, sharding: Sharding) -> jax.Array:
        """Starts the transfer to the devices, and returns without waiting for it."""
        return jax.make_array_from_callback(self._shape, sharding, self._shard_at)

    def _shard_at(self, index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        shard = tuple((axis.start or 0) // size for axis, size in zip(index, self._shard_shape, strict=True))
        return self._shards[shard].view(self._dtype)


def _overlaps(start: int, length: int, shard_length: int) -> list[tuple[int, slice, slice]]:
    """Along one axis, returns each shard that a piece overlaps, and where the overlap lies in the shard and piece."""
    end = start + length
    found = []
    for shard in range(start // shard_length, math.ceil(end / shard_length)):
        shard_start = shard * shard_length
        first, last = max(start, shard_start), min(end, shard_start + shard_length)
        found.append((shard, slice(first - shard_start, last - shard_start), slice(first - start, last - start)))
    return found


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)
