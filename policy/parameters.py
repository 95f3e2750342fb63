"""Declares every parameter once. Shapes, sharding and Hugging Face names all come from this table.

A tensor keeps Hugging Face's layout, (out, in). The learner stacks each per-layer parameter along a
new first axis; files, snapshots and engines hold one tensor for each layer.
"""

import math
from dataclasses import dataclass

from policy.base.config import Lora
from policy.families.architecture import Architecture

# Logical axes that are not listed are replicated.
MESH_AXIS = {
    "rows": "fsdp",
    "hidden": "fsdp",
    "vocab": "tensor",
    "heads": "tensor",
    "kv_heads": "tensor",
    "mlp": "tensor",
    "experts": "tensor",
}


@dataclass(frozen=True)
class Parameter:
    """Describes one kind of tensor, such as the query projection that every layer has."""

    key: str
    template: str
    """The Hugging Face name, with {} for the layer's number."""
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    layers: int | None
    """The number of layers that have this parameter, or None if it lies outside the layers."""

    @property
    def names(self) -> list[str]:
        return [self.template.format(layer) for layer in range(self.layers or 1)]

    @property
    def stacked_axes(self) -> tuple[str, ...]:
        return ("layer", *self.axes) if self.layers else self.axes

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        return (self.layers, *self.shape) if self.layers else self.shape

    def elements(self, fsdp: int = 1, tensor: int = 1) -> int:
        """Returns how many elements of one tensor lie on each device of an `fsdp` × `tensor` mesh."""
        ways = [{"fsdp": fsdp, "tensor": tensor}.get(MESH_AXIS.get(axis, ""), 1) for axis in self.axes]
        return math.prod(size if size % n else size // n for size, n in zip(self.shape, ways, strict=True))


def parameters(arch: Architecture) -> list[Parameter]:
    """Returns the parameters that this model has."""
    layer = "model.layers.{}."
    # The columns are the key, the Hugging Face name, the logical axes, and whether the model has the parameter.
    table = [
        ("embedding", "model.embed_tokens.weight", "vocab hidden", True),
        ("attention_norm", layer + "input_layernorm.weight", "scale", True),
        ("q", layer + "self_attn.q_proj.weight", "heads hidden", True),
        ("k", layer + "self_attn.k_proj.weight", "kv_heads hidden", True),
        ("v", layer + "self_attn.v_proj.weight", "kv_heads hidden", True),
        ("q_bias", layer + "self_attn.q_proj.bias", "heads", arch.qkv_bias),
        ("k_bias", layer + "self_attn.k_proj.bias", "kv_heads", arch.qkv_bias),
        ("v_bias", layer + "self_attn.v_proj.bias", "kv_heads", arch.qkv_bias),
        ("q_norm", layer + "self_attn.q_norm.weight", "head_scale", arch.qk_norm),
        ("k_norm", layer + "self_attn.k_norm.weight", "head_scale", arch.qk_norm),
        ("o", layer + "self_attn.o_proj.weight", "hidden heads", True),
        ("mlp_norm", layer + "post_attention_layernorm.weight", "scale", True),
        ("gate", layer + "mlp.gate_proj.weight", "mlp hidden", True),
        ("up", layer + "mlp.up_proj.weight", "mlp hidden", True),
        ("down", layer + "mlp.down_proj.weight", "hidden mlp", True),
        ("final_norm", "model.norm.weight", "scale", True),
        ("head", "lm_head.weight", "vocab hidden", not arch.tied),
    ]
    sizes = {
        "vocab": arch.vocab,
        "hidden": arch.hidden,
        "heads": arch.heads * arch.head_size,
        "kv_heads": arch.kv_heads * arch.head_size,
        "mlp": arch.mlp,
        "scale": arch.hidden,
        "head_scale": arch.head_size,
    }
    return [
        Parameter(
            key,
            template,
            axes=tuple(axes.split()),
            shape=tuple(sizes[axis] for axis in axes.split()),
            layers=arch.layers if template.startswith(layer) else None,
        )
        for key, template, axes, present in table
        if present
    ]


def adapters(arch: Architecture, rank: int) -> list[Parameter]:
    """Returns LoRA's A and B for each projection, under PEFT's names."""
    table = []
    for p in parameters(arch):
        if p.layers and len(p.shape) == 2:
            name = f"base_model.model.{p.template.removesuffix('.weight')}.lora_"
            table.append(Parameter(f"{p.key}_a", name + "A.weight", ("rank", p.axes[1]), (rank, p.shape[1]), p.layers))
            table.append(Parameter(f"{p.key}_b", name + "B.weight", (p.axes[0], "rank"), (p.shape[0], rank), p.layers))
    return table


def trained(arch: Architecture, lora: Lora | None) -> list[Parameter]:
    """Returns the parameters that training changes."""
    return adapters(arch, lora.rank) if lora else parameters(arch)


def elements(arch: Architecture, fsdp: int = 1, tensor: int = 1, lora: Lora | None = None) -> int:
    """Returns how many elements of the model, or with `lora` of its adapters, lie on each device of such a mesh."""
    return sum(p.elements(fsdp, tensor) * (p.layers or 1) for p in trained(arch, lora))


def by_tensor_name(arch: Architecture) -> dict[str, Parameter]:
    return {name: parameter for parameter in parameters(arch) for name in parameter.names}
