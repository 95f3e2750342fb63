"""Defines a snapshot, which is one version's weights as samplers take them, and the checksums that judge it.

A snapshot holds tensors under Hugging Face's names, in the sampling dtype. Within one process it stays on the devices.
Between processes, `policy/transfer/` carries it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from policy.base.errors import PacelineError

CPU_CHECKSUM_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
"""That pass cuts a long sum into short ones, which floats need and integers do not. It also makes a CPU copy the tensor
first, so that a checksum takes about ten times as long."""


class Snapshot(Protocol):
    """An engine loads its weights through this interface, wherever they come from."""

    @property
    def version(self) -> int: ...

    @property
    def checksums(self) -> Mapping[str, int]: ...

    def tensor(self, name: str, sharding: Sharding) -> jax.Array: ...


def checksum(x: jax.Array, keep_first_axis: bool = False) -> jax.Array:
    """Returns the wrapping sum of the bit patterns, which sharding, transposes and zero padding do not change."""
    bits = jax.lax.bitcast_convert_type(x, unsigned(x.dtype)).astype(jnp.uint32)
    first_summed_axis = 1 if keep_first_axis else 0
    return bits.sum(axis=range(first_summed_axis, x.ndim), dtype=jnp.uint32)


# One small program for each distinct shape compiles faster than one for the whole model.
_checksum = jax.jit(checksum)
_checksum_on_cpu = jax.jit(checksum, compiler_options=CPU_CHECKSUM_OPTIONS)


def checksums(tensors: Mapping[str, jax.Array]) -> dict[str, int]:
    """Returns each tensor's checksum, by name."""
    if jax.default_backend() == "cpu":
        # On the CPU backend, many collectives in flight at once can deadlock, so each sum is awaited.
        return {name: int(_checksum_on_cpu(tensor)) for name, tensor in tensors.items()}
    sums = jax.device_get([_checksum(tensor) for tensor in tensors.values()])
    return dict(zip(tensors, map(int, sums), strict=True))


def verify(snapshot: Snapshot, executed: Mapping[str, int]) -> None:
    """Raises unless `executed`, the checksums of the arrays that an engine really runs, equal the snapshot's."""
    expected = snapshot.checksums
    if wrong := sorted(name for name in expected.keys() | executed.keys() if expected.get(name) != executed.get(name)):
        if wrong[0] not in executed:
            state = "missing"
        elif wrong[0] not in expected:
            state = "unknown"
        else:
            state = "stale or altered"
        raise PacelineError(
            f"The weight swap to version {snapshot.version} failed: the checksums of {len(wrong)} of the "
            f"{len(expected)} tensors in the sampler's engine differ from the learner's ({wrong[0]} is {state}). "
            "Nothing was sampled from them. Check that the engine's packages are those in constraints.txt."
        )


@dataclass(frozen=True)
class DeviceSnapshot:
    """Holds a version on the devices. Its arrays are copies, which outlive the update that donates the weights."""

    version: int
    tensors: dict[str, jax.Array]
    checksums: dict[str, int]

    def tensor(self, name: str, sharding: Sharding) -> jax.Array:
        return jax.device_put(self.tensors[name], sharding)


def unsigned(dtype: np.dtype) -> np.dtype:
    """Returns the unsigned integer type that has as many bits as `dtype`."""
    return np.dtype(f"uint{8 * dtype.itemsize}")
