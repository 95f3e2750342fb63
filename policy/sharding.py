"""Builds the device mesh, and maps each logical axis of an array onto it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from policy.families.architecture import Architecture
from policy.parameters import MESH_AXIS, Parameter, parameters

type MeshAxes = str | tuple[str, ...]


def make_mesh(devices: Sequence[jax.Device], tensor_parallel: int, expert_parallel: int = 1) -> Mesh:
    """Returns an FSDP × tensor mesh. Neighbours lie along the tensor axis, whose collectives are the most frequent.

    An expert axis, if there is one, is taken out of the FSDP axis. It splits a layer's experts, and for every other
    array it is more of the FSDP axis.
    """
    if expert_parallel == 1:
        return Mesh(np.array(devices).reshape(-1, tensor_parallel), ("fsdp", "tensor"))
    return Mesh(np.array(devices).reshape(-1, expert_parallel, tensor_parallel), ("fsdp", "expert", "tensor"))


def is_on_cpu(mesh: Mesh) -> bool:
    """The default backend would not tell, since that is the CPU when compiling for other hardware."""
    return mesh.devices.flat[0].platform == "cpu"


def row_axes(mesh: Mesh) -> MeshAxes:
    """Returns the axes of the mesh over which a micro-batch's rows are spread."""
    return ("fsdp", "expert") if "expert" in mesh.shape else "fsdp"


def row_shards(mesh: Mesh) -> int:
    """Returns the number of parts into which a micro-batch's rows are split."""
    return _ways(mesh, row_axes(mesh))


def sharding(mesh: Mesh, axes: Sequence[str | None] = (), shape: Sequence[int] = ()) -> NamedSharding:
    """Returns the sharding for these logical axes. One whose size does not divide among its devices is replicated."""
    wanted = [_mesh_axes(mesh, axis, has_experts="experts" in axes) for axis in axes]
    spec = [
        names if names and size % _ways(mesh, names) == 0 else None for names, size in zip(wanted, shape, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


def _mesh_axes(mesh: Mesh, axis: str | None, has_experts: bool) -> MeshAxes | None:
    """Returns the axes of the mesh that split one logical axis of an array."""
    name = MESH_AXIS.get(axis or "")
    if axis == "experts" and "expert" in mesh.shape:
        return "expert", "tensor"
    if name == "fsdp" and not has_experts:
        return row_axes(mesh)
    return name


def _ways(mesh: Mesh, names: MeshAxes) -> int:
    return mesh.shape[names] if isinstance(names, str) else math.prod(mesh.shape[name] for name in names)


def place(tree: Any, where: NamedSharding) -> Any:
    """Puts arrays that are equal in every process on the devices. `device_put` would first compare the copies."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, where, x.__getitem__), tree)


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding(mesh, axes, x.shape))


def stacked_shardings(table: list[Parameter], mesh: Mesh) -> dict[str, NamedSharding]:
    return {p.key: sharding(mesh, p.stacked_axes, p.stacked_shape) for p in table}


def tensor_shardings(arch: Architecture, mesh: Mesh) -> dict[str, NamedSharding]:
    return {name: sharding(mesh, p.axes, p.shape) for p in parameters(arch) for name in p.names}
