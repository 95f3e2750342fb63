"""Loads weights from a Hugging Face folder, and exports them to one."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from huggingface_hub import split_state_dict_into_shards_factory
from huggingface_hub.constants import SAFETENSORS_WEIGHTS_FILE_PATTERN
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open
from safetensors.numpy import save_file

from policy.base.config import Dtype
from policy.base.storage import copy_file, using
from policy.decoder import Weights
from policy.files.adapter import Index, read_adapter
from policy.files.layout import exported_layout
from policy.files.location import read_json
from policy.files.maxtext import find_checkpoint, load_checkpoint
from policy.files.source import EXPORT_FILE_BYTES, TOKENIZER_FILES, ModelSource
from policy.files.tensors import INDEX_FILE, SINGLE_FILE, StoredTensor
from policy.parameters import Parameter, parameters
from policy.sharding import stacked_shardings
from policy.snapshot import DeviceSnapshot

PROCESSOR_FILES = "*processor_config.json"
"""These say how a multimodal model's images and sounds are prepared."""


def load_weights(model: ModelSource, mesh: Mesh, dtype: Dtype) -> Weights:
    """Returns stacked weights on the mesh. A host reads only its own devices' slices, one parameter at a time."""
    arch = model.architecture
    if checkpoint := model.weights and find_checkpoint(model.weights):
        return load_checkpoint(checkpoint, arch, mesh, dtype)
    tensors = model.tensors()
    adapters = [read_adapter(location, arch) for location in model.adapters]
    shardings = stacked_shardings(parameters(arch), mesh)
    with ExitStack() as stack:

        @cache
        def opened(file: Path) -> Any:
            return stack.enter_context(safe_open(file, "numpy"))

        def read_stored(tensor: StoredTensor, index: Index) -> np.ndarray:
            return opened(tensor.file).get_slice(tensor.name)[index]

        def read_merged(name: str, index: Index) -> np.ndarray:
            read_part: Callable[[Index], np.ndarray] = partial(read_stored, tensors[name])
            for adapter in adapters:
                read_part = partial(adapter.merged, name, read_part, read_stored)
            return read_part(index).astype(jnp.dtype(dtype), copy=False)

        def read_tensor(parameter: Parameter, name: str, index: Index) -> np.ndarray:
            if name in tensors:
                return read_merged(name, index)
            experts, outputs, inputs = index
            return np.stack([read_expert(parts, outputs, inputs) for parts in parameter.expert_names(name)[experts]])

        def read_expert(parts: Sequence[str], outputs: slice, inputs: slice) -> np.ndarray:
            if len(parts) == 1:
                return read_merged(parts[0], (outputs, inputs))
            # Only the gate and up matrices are joined, and no mesh divides their outputs.
            return np.concatenate([read_merged(part, (slice(None), inputs)) for part in parts])[outputs]

        def read(parameter: Parameter, index: Index) -> np.ndarray:
            inner = index[1:] if parameter.layers else index
            slices = [read_tensor(parameter, name, inner) for name in parameter.names]
            return np.stack(slices) if parameter.layers else slices[0]

        return {
            p.key: jax.make_array_from_callback(p.stacked_shape, shardings[p.key], partial(read, p))
            for p in parameters(arch)
        }


def export(
    model: ModelSource, snapshot: DeviceSnapshot, folder: epath.Path | None, moved: Callable[[], None] = lambda: None
) -> None:
    """Writes a folder that transformers and vLLM load. The host holds one file's tensors at a time.

    Every process that holds shards must call this, and all but one must pass no folder. `moved` reports progress, and
    is called at least once for each file.
    """
    tensors = snapshot.tensors
    files = _split_into_files({name: tensor.nbytes for name, tensor in tensors.items()})
    if folder is None:
        # All processes must gather in the same order. That is the files' order, in which a large tensor may move up.
        for names in files:
            for name in names:
                gather(tensors[name]).block_until_ready()
                moved()
        return

    layout = exported_layout(model)
    # At four bytes an element, no file of these is larger than the limit.
    other_files = _split_into_files({name: 4 * math.prod(tensor.shape) for name, tensor in layout.others.items()})

    def contents() -> Iterator[dict[str, np.ndarray]]:
        for names in files:
            yield dict(chain.from_iterable(layout.stored(name, np.asarray(gather(tensors[name]))) for name in names))
        for names in other_files:
            yield {name: _read_whole(layout.others[name]) for name in names}

    with using(folder):
        _remove_earlier_export(folder)
        _write_weights(contents(), len(files) + len(other_files), folder, moved)
        _write_small_files(model, str(next(iter(tensors.values())).dtype), folder)


def _split_into_files(sizes: dict[str, int]) -> list[list[str]]:
    """Returns the names of each file's tensors, given their sizes in bytes."""
    split = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=lambda size: size,
        filename_pattern=SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=EXPORT_FILE_BYTES,
    )
    return [names for names in split.filename_to_tensors.values() if names]


def _read_whole(tensor: StoredTensor) -> np.ndarray:
    with safe_open(tensor.file, "numpy") as opened:
        return opened.get_tensor(tensor.name)


def _write_weights(
    contents: Iterator[dict[str, np.ndarray]], count: int, folder: epath.Path, moved: Callable[[], None]
) -> None:
    """Writes `count` files, each with the next of `contents`, and an index if there are several."""
    file_of: dict[str, str] = {}
    total_size = 0
    for number in range(1, count + 1):
        file = SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        arrays = next(contents)
        _write_tensors(arrays, folder / file)
        file_of |= dict.fromkeys(arrays, file)
        total_size += sum(array.nbytes for array in arrays.values())
        # Otherwise the host would hold this file's tensors while it gathers the next file's.
        del arrays
        moved()
    if count > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": file_of}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _remove_earlier_export(folder: epath.Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # In a bucket, a folder does not exist until it holds a file.
    if not folder.exists():
        return
    for stale in list(folder.iterdir()):
        if stale.name.endswith(".safetensors") or stale.name in (INDEX_FILE, "config.json"):
            stale.unlink()


def _write_tensors(arrays: dict[str, np.ndarray], file: epath.Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        local_file = Path(scratch, file.name)
        save_file(arrays, local_file, metadata={"format": "pt"})
        copy_file(local_file, file)


def _write_small_files(model: ModelSource, dtype: str, folder: epath.Path) -> None:
    """Copies the starting model's tokenizer and configs, and makes them describe the model as it was trained."""
    original = model.folder(weights=False)
    tokenizer = model.tokenizer_location.fetch(TOKENIZER_FILES)
    files = [*original.glob("generation_config.json"), *(f for kind in TOKENIZER_FILES for f in tokenizer.glob(kind))]
    if model.architecture.multimodal:
        processors = model.location.fetch([PROCESSOR_FILES])
        files += processors.glob(PROCESSOR_FILES)
    contents = {file.name: file.read_bytes() for file in files if file.is_file()}
    contents |= {name: text.encode() for name, text in model.edited_files.items()}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    # config.json is written last, so that an export that was cut short does not load.
    config = read_json(original / "config.json", str(model.location)) | model.architecture.config_overrides
    config |= {"dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def gather(tensor: jax.Array) -> jax.Array:
    """Returns a whole copy of the tensor on every device.

    JAX caches an array's host view on the array. It is always a copy, so that this cache is freed together with it.
    """
    assert isinstance(tensor.sharding, NamedSharding)
    return jax.jit(jnp.copy, out_shardings=NamedSharding(tensor.sharding.mesh, PartitionSpec()))(tensor)
