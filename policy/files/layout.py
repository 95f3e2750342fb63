"""Says under which names, and beside which other tensors, the export stores a snapshot's tensors.

A snapshot has the names of a text-only model, and stacks each layer's experts. The files of a multimodal model put a
prefix before those names, and most files hold each expert's matrices apart.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from policy.files.source import ModelSource
from policy.files.tensors import (
    INDEX_FILE,
    SINGLE_FILE,
    StoredTensor,
    is_within,
    list_model_tensors,
    list_tensors,
    read_index,
    usual_name,
)
from policy.parameters import Parameter, by_tensor_name

TRAINER_WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
"""Matches what PyTorch's wrappers put into a tensor's name. transformers would not load it with them."""
OLD_PREFIX = "language_model.model."


@dataclass(frozen=True)
class Layout:
    renamed: dict[str, str]
    """Maps the start of a snapshot's name to what the files have in its place."""
    split: dict[str, Parameter]
    """The tensors whose experts are stored one by one."""
    others: dict[str, StoredTensor]
    """The starting model's tensors that are copied as they are, by their names in the export."""

    def stored(self, name: str, tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yields what the files hold for one of a snapshot's tensors, with its names."""
        if name not in self.split:
            yield self._stored_name(name), tensor
            return
        for expert, names in zip(tensor, self.split[name].expert_names(name), strict=True):
            yield from zip(map(self._stored_name, names), np.split(expert, len(names)), strict=True)

    def _stored_name(self, name: str) -> str:
        for start, replacement in self.renamed.items():
            if name.startswith(start):
                return replacement + name.removeprefix(start)
        return name


def exported_layout(model: ModelSource) -> Layout:
    """Returns the export's layout. This downloads those of the starting model's files that have tensors to keep."""
    arch = model.architecture
    with_experts = {name: parameter for name, parameter in by_tensor_name(arch).items() if parameter.row.per_expert}
    if not arch.other_modules:
        return Layout(renamed={}, split=with_experts, others={})

    names, others = _stored_tensors(model)
    renamed = {}
    if arch.multimodal:
        # The language model's names must be of the same age as the others, or transformers cannot convert them.
        if any(OLD_PREFIX in name for name in names):
            renamed = {"model.": OLD_PREFIX, "lm_head.": "language_model.lm_head."}
        else:
            renamed = {"model.": "model.language_model."}
    stored = set(map(usual_name, names))
    return Layout(
        renamed=renamed,
        split={name: parameter for name, parameter in with_experts.items() if name not in stored},
        others={TRAINER_WRAPPERS.sub("", tensor.name): tensor for tensor in others},
    )


def _stored_tensors(model: ModelSource) -> tuple[list[str], list[StoredTensor]]:
    """Returns the names of all the starting model's tensors, and the tensors that are outside its language model."""
    arch, location = model.architecture, model.weights_location
    owner = str(location)
    if SINGLE_FILE in location.files():
        tensors = list_model_tensors(model.folder(weights=True), arch, owner)
        names = [tensor.name for tensor in tensors.values()]
    else:
        file_of = read_index(location.fetch([INDEX_FILE]), owner)
        names = list(file_of)
        files = sorted({file_of[name] for name in names if is_within(usual_name(name), arch.other_modules)})
        folder = location.fetch([INDEX_FILE, *files])
        tensors = list_tensors((folder / file for file in files), owner, arch.other_modules)
    return names, [tensor for name, tensor in tensors.items() if is_within(name, arch.other_modules)]
