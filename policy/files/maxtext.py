"""Reads a Llama from a MaxText Orbax checkpoint, scanned or not, in the layout that MaxText gives Llama 3.1.

MaxText keeps kernels as (in, out) with an axis for the heads, stacks layers on axis 1, folds the attention's scale
into the query, and interleaves RoPE's pairs in query and key.
"""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from policy.base.config import Dtype
from policy.base.errors import PacelineError
from policy.base.storage import check_bucket, is_remote, open_path
from policy.families.architecture import Architecture
from policy.parameters import Parameter, parameters

if TYPE_CHECKING:
    import jax
    from etils import epath

NAMES = {
    "embedding": "token_embedder/embedding",
    "final_norm": "decoder/decoder_norm/scale",
    "head": "decoder/logits_dense/kernel",
    "attention_norm": "pre_self_attention_layer_norm/scale",
    "mlp_norm": "post_self_attention_layer_norm/scale",
    "q": "self_attention/query/kernel",
    "k": "self_attention/key/kernel",
    "v": "self_attention/value/kernel",
    "o": "self_attention/out/kernel",
    "gate": "mlp/wi_0/kernel",
    "up": "mlp/wi_1/kernel",
    "down": "mlp/wo/kernel",
}
WRAPPERS = re.compile(r"^(params/|base/)+|/value$")
"""Matches what Linen, NNX and the RL trainer put around a parameter's name."""
INNER_FOLDERS = ("", "items", "0/items", "model_params")

type Leaf = tuple[tuple[str, ...], tuple[int, ...]]
"""An array's keys in the checkpoint's tree, and its shape."""


def find_checkpoint(name: str) -> "epath.Path | None":
    """Returns the Orbax checkpoint at this path or just below it, or None if there is none."""
    if is_remote(name):
        check_bucket("model.weights", name)
    folders = (open_path(name) / inner for inner in INNER_FOLDERS)
    return next((folder for folder in folders if (folder / "_METADATA").exists()), None)


def locate_leaves(folder: "epath.Path", arch: Architecture) -> dict[str, list[Leaf]]:
    """Returns each parameter's leaves: one, or one for each layer. It reads no array, and starts no JAX backend."""
    import orbax.checkpoint as ocp
    from flax.traverse_util import flatten_dict

    if arch.family != "llama":
        raise PacelineError(
            f"model.weights={folder} is a MaxText checkpoint, and only a Llama's can be read. This model is a "
            f"{arch.family}, so convert the checkpoint to a Hugging Face folder with MaxText."
        )
    try:
        tree = flatten_dict(ocp.PyTreeCheckpointHandler().metadata(folder).tree)
    except (OSError, ValueError, KeyError) as error:
        raise PacelineError(f"Cannot read model.weights={folder}: {str(error)[:200]}. Copy it again.") from None
    found = {
        WRAPPERS.sub("", "/".join(keys)): (keys, tuple(leaf.shape))
        for keys, leaf in tree.items()
        if getattr(leaf, "shape", None) and {"decoder", "token_embedder"} & set(keys) and "opt_state" not in keys
    }
    scanned = f"decoder/layers/{NAMES['q']}" in found
    leaves = {}
    for p in parameters(arch):
        shape = _shape(p, arch.head_size)
        if not p.layers:
            names = [NAMES[p.key]]
        elif scanned:
            names = [f"decoder/layers/{NAMES[p.key]}"]
            shape = (shape[0], p.layers, *shape[1:])
        else:
            names = [f"decoder/layers_{layer}/{NAMES[p.key]}" for layer in range(p.layers)]
        for name in names:
            if name not in found:
                raise _mismatch(folder, f"{name} is missing, and {shape} is needed")
            _, found_shape = found[name]
            if found_shape != shape:
                raise _mismatch(folder, f"{name} has shape {found_shape}, and {shape} is needed")
        leaves[p.key] = [found.pop(name) for name in names]
    if unused := sorted(name for name in found if "rngs" not in name):
        raise _mismatch(folder, f"{unused[0]} is left over")
    return leaves


def load_checkpoint(
    folder: "epath.Path", arch: Architecture, mesh: "jax.sharding.Mesh", dtype: Dtype
) -> dict[str, "jax.Array"]:
    """Returns stacked weights on the mesh. A host reads only its own devices' slices, one parameter at a time."""
    import jax
    import orbax.checkpoint as ocp
    from flax.traverse_util import flatten_dict, unflatten_dict

    from policy.sharding import sharding, stacked_shardings

    leaves = locate_leaves(folder, arch)
    shardings = stacked_shardings(parameters(arch), mesh)
    weights = {}
    with ocp.PyTreeCheckpointer() as checkpointer:
        for p in parameters(arch):
            wanted = {
                keys: jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(mesh, ["hidden"], shape[:1]))
                for keys, shape in leaves[p.key]
            }
            item = unflatten_dict(wanted)
            arguments = ocp.args.PyTreeRestore(
                item, ocp.checkpoint_utils.construct_restore_args(item), partial_restore=True
            )
            arrays = flatten_dict(checkpointer.restore(folder, args=arguments))
            convert = jax.jit(partial(_convert, p, arch.head_size, dtype), out_shardings=shardings[p.key])
            weights[p.key] = convert([arrays[keys] for keys in wanted]).block_until_ready()
    return weights


def _shape(p: Parameter, head_size: int) -> tuple[int, ...]:
    """Returns the shape that MaxText gives one layer's array: (in, out), with an axis for the heads."""
    if p.key == "embedding":
        return p.shape
    shape = []
    for axis, size in zip(p.axes[::-1], p.shape[::-1], strict=True):
        if "heads" in axis:
            shape += [size // head_size, head_size]
        else:
            shape.append(size)
    return tuple(shape)


def _convert(p: Parameter, head_size: int, dtype: Dtype, arrays: list[Any]) -> Any:
    """Returns one stacked parameter in Hugging Face's layout, made from MaxText's arrays for it."""
    import jax.numpy as jnp

    x = arrays[0]
    if p.layers:
        x = jnp.moveaxis(x, 1, 0) if x.shape != _shape(p, head_size) else jnp.stack(arrays)
    if p.key in ("q", "k"):
        x = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1) * (head_size**0.5 if p.key == "q" else 1)
    if len(p.shape) == 2 and p.key != "embedding":
        x = x.reshape(*p.stacked_shape[:-2], *p.shape[::-1]).swapaxes(-1, -2)
    return x.astype(dtype)


def _mismatch(folder: "epath.Path", detail: str) -> PacelineError:
    return PacelineError(
        f"model.weights={folder} is not the model that model.name describes: {detail}. Name the hub id or folder "
        "that the checkpoint was converted from."
    )
