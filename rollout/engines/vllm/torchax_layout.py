"""Converts Hugging Face's tensors into the arrays of a model that tpu-inference runs through torchax.

The arrays differ from the tensors in these ways, whatever the family:

- Most projections are transposed, to (in, out).
- Projections of the same input are joined, as `q_proj`, `k_proj` and `v_proj` are in `qkv_proj`. The joined outputs are
  ordered by device, so that each device holds its own share of every projection: q0 k0 v0 q1 k1 v1 on two devices.
- With more devices than KV heads, each KV head is repeated.
- The vocabulary is padded with zeros, and so is each device's share of an expert's gate and up projections.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp

from policy.snapshot import checksum


@dataclass(frozen=True)
class Part:
    """Describes where one of Hugging Face's tensors lies in an array."""

    widths: tuple[int, ...]
    """The outputs that each projection in the tensor has in the array, with its copies and padding.

    Most tensors hold one projection. DeltaNet's `in_proj_qkv` holds three, and the devices share each of them.
    """
    copies: int = 1
    """The number of neighbouring devices that hold the same share."""


@dataclass(frozen=True)
class Layout:
    """Describes one array. It has no names, so all layers with that layout share their compiled programs."""

    shape: tuple[int, ...]
    dtype: jnp.dtype
    parts: tuple[Part, ...] = ()
    """The tensors that are transposed and joined. If there are none, the array is one tensor in its own layout."""
    shards: int = 1
    """The number of devices by which the outputs are ordered."""


def to_array(tensors: Sequence[jax.Array], layout: Layout) -> jax.Array:
    """Returns the array that holds these tensors, which are in the order of `layout.parts`."""
    if not layout.parts:
        (tensor,) = tensors
        return _pad(tensor, layout.shape).astype(layout.dtype)
    inputs = layout.shape[:-1]
    shares = []
    for tensor, part in zip(tensors, layout.parts, strict=True):
        # A bias has only the axis of the outputs.
        transposed = tensor.mT if tensor.ndim > 1 else tensor
        outputs = transposed.shape[-1]
        ends = [outputs * end // sum(part.widths) for end in accumulate(part.widths)]
        projections = jnp.split(transposed, ends[:-1], axis=-1)
        for projection, width in zip(projections, part.widths, strict=True):
            by_device = projection.reshape(*inputs, layout.shards // part.copies, -1).repeat(part.copies, axis=-2)
            shares.append(_pad(by_device, (*inputs, layout.shards, width // layout.shards)))
    return jnp.concatenate(shares, axis=-1).reshape(layout.shape).astype(layout.dtype)


def checksums_in(array: jax.Array, layout: Layout, dtype: jnp.dtype) -> list[list[jax.Array]]:
    """Returns the checksum of each copy of each tensor in the array. `dtype` is that of the tensors."""
    array = array.astype(dtype)
    if not layout.parts:
        return [[checksum(array)]]
    by_device = array.reshape(*layout.shape[:-1], layout.shards, -1)
    ends = list(accumulate(sum(part.widths) // layout.shards for part in layout.parts))
    return [
        [checksum(held[..., copy :: part.copies, :]) for copy in range(part.copies)]
        for part, held in zip(layout.parts, jnp.split(by_device, ends[:-1], axis=-1), strict=True)
    ]


def _pad(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, wanted - held) for wanted, held in zip(shape, array.shape, strict=True)])
