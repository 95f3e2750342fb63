"""Lists every parameter once. Shapes, sharding and Hugging Face names all come from this table.

The rows come from the model's family. A tensor keeps Hugging Face's layout, (out, in). The learner joins a parameter's
tensors in one stack of layers along a new first axis; files, snapshots and engines hold one tensor for each layer.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

from policy.base.config import ALL_LINEAR, Lora
from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.families.kinds import Row
from policy.families.pattern import stacks

# Logical axes that are not listed are replicated.
MESH_AXIS = {
    "rows": "fsdp",
    "hidden": "fsdp",
    "vocab": "tensor",
    "heads": "tensor",
    "kv_heads": "tensor",
    "delta_heads": "tensor",
    "mlp": "tensor",
    "experts": "tensor",
}
LAYER_NAME = "model.layers.{}."


@dataclass(frozen=True)
class Parameter:
    """Describes one of the learner's arrays, such as the query projections of one stack of layers."""

    key: str
    template: str
    """The Hugging Face name, with {} for the layer's number."""
    row: Row
    layer_numbers: tuple[int, ...] = ()
    """The layers whose tensors it stacks. There are none if it lies outside the layers."""

    @property
    def layers(self) -> int:
        return len(self.layer_numbers)

    @cached_property
    def axes(self) -> tuple[str, ...]:
        return tuple(self.row.axes.split())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.row.shape

    @property
    def names(self) -> list[str]:
        return [self.template.format(layer) for layer in self.layer_numbers] or [self.template]

    @property
    def stacked_axes(self) -> tuple[str, ...]:
        return ("layer", *self.axes) if self.layers else self.axes

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        return (self.layers, *self.shape) if self.layers else self.shape

    @property
    def module(self) -> str:
        """The name of its module in transformers. For a layer's tensor, it is what follows `model.layers.<number>.`."""
        return self.row.name.removesuffix(".weight")

    def expert_names(self, name: str) -> list[list[str]]:
        """Returns, for each expert, the names of the parts in which files may hold the tensor with this name."""
        layer = name.removesuffix(self.row.name)
        experts = range(self.shape[0] if self.row.per_expert else 0)
        return [[layer + part.format(expert=expert) for part in self.row.per_expert] for expert in experts]

    def elements(self, fsdp: int = 1, tensor: int = 1) -> int:
        """Returns how many elements of one tensor lie on each device of an `fsdp` × `tensor` mesh."""
        ways = [{"fsdp": fsdp, "tensor": tensor}.get(MESH_AXIS.get(axis, ""), 1) for axis in self.axes]
        return math.prod(size if size % n else size // n for size, n in zip(self.shape, ways, strict=True))


def parameters(arch: Architecture) -> list[Parameter]:
    """Returns the parameters that this model has."""
    return list(_table(arch))


@cache
def _table(arch: Architecture) -> tuple[Parameter, ...]:
    in_layers = [
        Parameter(stack.prefix + row.key, LAYER_NAME + row.name, row, stack.layers)
        for stack in stacks(arch)
        for row in arch.layer_rows(stack.kind)
    ]
    before, after = (
        [Parameter(row.key, row.name, row) for row in rows] for rows in (arch.input_rows(), arch.output_rows())
    )
    return (*before, *in_layers, *after)


def adapters(arch: Architecture, lora: Lora) -> list[Parameter]:
    """Returns LoRA's A and B for each projection that is a target, under PEFT's names."""
    rank = lora.rank
    table = []
    for p in _projections(arch):
        if any(_is_target(p, target) for target in lora.targets):
            module = f"base_model.model.{p.template.removesuffix('.weight')}"
            a = Row(f"{p.key}_a", f"{module}.lora_A.weight", f"rank {p.axes[1]}", (rank, p.shape[1]))
            b = Row(f"{p.key}_b", f"{module}.lora_B.weight", f"{p.axes[0]} rank", (p.shape[0], rank))
            table += [Parameter(row.key, row.name, row, p.layer_numbers) for row in (a, b)]
    return table


def check_lora_targets(arch: Architecture, lora: Lora | None) -> None:
    """Refuses a name in `model.lora_targets` that would put an adapter on nothing."""
    projections = _projections(arch)
    for target in lora.targets if lora else ():
        if not any(_is_target(p, target) for p in projections):
            names = dict.fromkeys(p.module.rpartition(".")[2] for p in projections)
            raise PacelineError(
                f"model.lora_targets has {target:.100}, which names no projection that takes an adapter in this "
                f"{arch.family} model. Use {ALL_LINEAR}, or some of: {', '.join(names)}."
            )


def _projections(arch: Architecture) -> list[Parameter]:
    """Returns the parameters that can take an adapter."""
    return [p for p in parameters(arch) if p.layers and len(p.shape) == 2 and p.row.takes_lora]


def _is_target(projection: Parameter, target: str) -> bool:
    """As in PEFT, a target is the last part or parts of a module's dotted name."""
    return target == ALL_LINEAR or f".{projection.module}".endswith(f".{target}")


def trained(arch: Architecture, lora: Lora | None) -> list[Parameter]:
    """Returns the parameters that training changes."""
    return adapters(arch, lora) if lora else parameters(arch)


@cache
def elements(arch: Architecture, fsdp: int = 1, tensor: int = 1, lora: Lora | None = None) -> int:
    """Returns how many elements of the model, or with `lora` of its adapters, lie on each device of such a mesh."""
    return sum(p.elements(fsdp, tensor) * (p.layers or 1) for p in trained(arch, lora))


@cache
def largest_tensor(arch: Architecture, tensor: int = 1) -> int:
    """Returns how many elements of the model's largest tensor lie on each of `tensor` devices."""
    return max(p.elements(tensor=tensor) for p in parameters(arch))


@cache
def looked_up_elements(arch: Architecture, tensor: int) -> int:
    """Returns a device's share of the tables from which a token takes only its own row. A tied embedding is not one."""
    head = "embedding" if arch.tied else "head"
    return sum(p.elements(tensor=tensor) for p in parameters(arch) if "vocab" in p.axes and p.key != head)


def active_elements(arch: Architecture) -> int:
    """Returns the number of the model's elements without the experts that a token does not pass through."""
    return sum(round(p.elements() * p.row.used_share) * (p.layers or 1) for p in parameters(arch))


def by_tensor_name(arch: Architecture) -> dict[str, Parameter]:
    return {name: parameter for parameter in parameters(arch) for name in parameter.names}
