"""Computes a checksum of each array on the devices that hold it, for a checkpoint to be verified against.

A snapshot's checksum is a plain sum, which stays the same if two shards change places. This one mixes each element
with its position in the whole array first. The results are then added, so the mesh still makes no difference.

Checkpoints store these values, so any change to them is a change to the run folder's format.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

AXIS_FACTORS = 0x9E3779B1, 0x7FEB352D, 0x846CA68B, 0x27D4EB2F
"""A large odd number for each axis. A flat index would not do, since an array may have over 2³² elements."""


def fingerprints(state: Mapping[str, Any]) -> dict[str, int]:
    """Returns a checksum for each array of the learner's state, under the name of the array's folder in a checkpoint.

    Every rank must call this, and all get the same values.
    """
    # The weights and both moments have the same shapes, so part by part they share one compiled program.
    sums = {name: jax.device_get(_of_each_array(state[name])) for name in sorted(state)}
    leaves = jax.tree.leaves_with_path(sums)
    return {jax.tree_util.keystr(path, simple=True, separator="."): int(value) for path, value in leaves}


@jax.jit
def _of_each_array(arrays: Any) -> Any:
    return jax.tree.map(_fingerprint, arrays)


def _fingerprint(array: jax.Array) -> jax.Array:
    """Returns the wrapping sum of the scrambled elements, which must have 32 bits. A change to one always shows."""
    bits = jax.lax.bitcast_convert_type(array, jnp.uint32)
    for axis in range(array.ndim):
        bits += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * np.uint32(AXIS_FACTORS[axis])
    return _scramble(bits).sum(dtype=jnp.uint32)


def _scramble(bits: jax.Array) -> jax.Array:
    """Applies MurmurHash3's finaliser. It maps no two values to one, and each bit of a value affects all the others."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
