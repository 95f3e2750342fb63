"""Finds a model's tensors in its safetensors files, and checks them against its shape. It reads only headers."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.files.location import read_json
from policy.parameters import Parameter, by_tensor_name

log = logging.getLogger("paceline")

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ["model*.safetensors", INDEX_FILE]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WRAPPERS = re.compile(
    r"^(module\.|base_model\.|model\.|language_model\.|_orig_mod\.|_fsdp_wrapped_module\.)+"
    r"|(?<=\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""Matches what transformers, PEFT and PyTorch's wrappers put before a tensor's name, or into it."""
FLOATS = ("F64", "F32", "F16", "BF16")


class StoredTensor(NamedTuple):
    file: Path
    name: str
    """The name as the file spells it."""
    shape: tuple[int, ...]


def usual_name(stored: str) -> str:
    """Returns a tensor's name as transformers spells it for a causal language model."""
    name = WRAPPERS.sub("", stored)
    return f"model.{name}" if name.startswith(("embed_tokens", "layers.", "norm.", "per_layer_")) else name


def is_within(name: str, modules: tuple[str, ...]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def read_index(folder: Path, owner: str) -> dict[str, str]:
    """Returns the file of each tensor of a sharded model. `owner` is key=value, for messages."""
    files = read_json(folder / INDEX_FILE, owner).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise PacelineError(f"{owner}: {INDEX_FILE} has no weight_map from tensors to files. Copy it again.")
    return files


def list_tensors(files: Iterable[Path], owner: str, unchecked: tuple[str, ...] = ()) -> dict[str, StoredTensor]:
    """Returns all tensors in the files, by their usual names. Those of the `unchecked` modules may have any dtype."""
    found: dict[str, StoredTensor] = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as opened:
                names = opened.keys()
                headers = {name: opened.get_slice(name) for name in names}
        except (OSError, SafetensorError) as error:
            raise PacelineError(f"{owner}: cannot read {file.name} ({error}). Copy it again.") from None
        for name, header in headers.items():
            if header.get_dtype() not in FLOATS and not is_within(usual_name(name), unchecked):
                raise PacelineError(f"{owner} stores {name} as {header.get_dtype()}. Use unquantised weights.")
            if other := found.get(usual_name(name)):
                raise PacelineError(
                    f"{owner} holds one tensor twice: {other.name} in {other.file.name}, and {name} in {file.name}. "
                    "Save the weights again, into an empty folder."
                )
            found[usual_name(name)] = StoredTensor(file, name, tuple(header.get_shape()))
    return found


def list_model_tensors(folder: Path, arch: Architecture, owner: str) -> dict[str, StoredTensor]:
    """Returns all tensors in a model's folder, by their usual names."""
    if (folder / SINGLE_FILE).exists():
        files = [SINGLE_FILE]
    elif (folder / INDEX_FILE).exists():
        files = sorted(set(read_index(folder, owner).values()))
    else:
        raise PacelineError(f"{owner} has no {SINGLE_FILE}. Save the model's weights as safetensors.")
    return list_tensors((folder / file for file in files), owner, arch.other_modules)


def locate_tensors(folder: Path, arch: Architecture, owner: str) -> dict[str, StoredTensor]:
    """Returns where each of the language model's tensors is stored, and refuses a missing, misshapen or unknown one.

    Experts that are stored one by one are returned that way.
    """
    stored = list_model_tensors(folder, arch, owner)
    other_modules = arch.other_modules
    found = {name: tensor for name, tensor in stored.items() if not is_within(name, other_modules)}
    if arch.tied and HEAD in found:
        # A tied matrix may be stored under either name. If it is under both, `has_own_head` compares the two.
        found.setdefault(EMBEDDING, found.pop(HEAD))

    located = {}
    for whole_name, parameter in by_tensor_name(arch).items():
        for name, shape in _stored_shapes(parameter, whole_name, is_whole=whole_name in found):
            tensor = found.pop(name, None)
            if tensor is None or tensor.shape != shape:
                held = f"has shape {tensor.shape}" if tensor else "is missing"
                raise PacelineError(
                    f"{owner}: config.json calls for {name} of shape {shape}, which {held}. "
                    "Use the config.json that came with the weights."
                )
            located[name] = tensor
    if unknown := sorted(tensor.name for name, tensor in found.items() if "rotary_emb" not in name):
        raise PacelineError(
            f"{owner} holds {unknown[0]}, which its config.json does not call for. "
            "Use the config.json that came with the weights."
        )
    if found:
        log.info(f"{owner} stores RoPE's tables, such as {min(found)}. They are computed from config.json instead.")
    return located


def _stored_shapes(parameter: Parameter, name: str, is_whole: bool) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the names and shapes of the stored tensors that make up one of the parameter's tensors."""
    if is_whole or not parameter.row.per_expert:
        return [(name, parameter.shape)]
    _, outputs, inputs = parameter.shape
    part_shape = (outputs // len(parameter.row.per_expert), inputs)
    return [(part, part_shape) for of_expert in parameter.expert_names(name) for part in of_expert]
