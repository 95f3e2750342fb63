"""Finds the starting model, on the hub, in a folder or in a bucket, and checks it without loading any weights."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from policy.base.config import Lora
from policy.base.corrections import note_correction
from policy.base.errors import PacelineError
from policy.base.storage import is_remote
from policy.families.architecture import Architecture
from policy.families.known import KNOWN
from policy.families.registry import read_architecture
from policy.files.adapter import ADAPTER_CONFIG, read_adapter, read_adapter_config
from policy.files.location import Location, find_location, read_json
from policy.files.maxtext import find_checkpoint, locate_leaves
from policy.files.stored_head import has_own_head
from policy.files.tensors import EMBEDDING, HEAD, INDEX_FILE, SINGLE_FILE, WEIGHT_FILES, StoredTensor, locate_tensors
from policy.parameters import elements

log = logging.getLogger("paceline")

MODEL_CONFIGS = ["config.json", "generation_config.json"]
TOKENIZER_FILES = [
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
SMALL_FILES = MODEL_CONFIGS + TOKENIZER_FILES
"""These are all of a model's files but its weights. The export copies them."""
VOCABULARY_FILES = {"tokenizer.json", "vocab.json", "tokenizer.model"}
EXPORT_FILE_BYTES = 4 << 30
"""The export starts a new file at this size. A larger tensor gets a file to itself."""
MOST_ADAPTERS = 8
"""An adapter's base may be another adapter. A longer chain than this is taken for a circle."""


@dataclass(frozen=True)
class SavedWeights:
    """The weights in another run's checkpoint. `learner/branch.py` loads them."""

    folder: str
    digest: str
    lora: Lora | None = None
    """If this is set, the checkpoint holds only adapters, which are merged into the weights before it."""
    base_digest: str | None = None
    """The digest of the model that those adapters were trained on."""
    is_first_format: bool = False
    """Whether the release that trained them wrote run folders of format 1."""


@dataclass(frozen=True)
class ModelSource:
    """Identifies the starting model so exactly that any host can get the same files."""

    name: str
    """The setting `model.name`, or if that is an adapter, its base model."""
    revision: str | None
    """The hub's commit, or None if `name` is a folder, here or in a bucket."""
    architecture: Architecture
    weights: str | None = None
    """The setting `model.weights`, which replaces the weights that `name` has."""
    token: str | None = field(default_factory=lambda: os.environ.get("HF_TOKEN"), repr=False, compare=False)
    """The driver's hub token, which other hosts may lack. It travels in calls, which Ray neither logs nor stores."""
    adapters: tuple[Location, ...] = ()
    """The adapters that are merged into the weights as they load, in that order."""
    copies_head: bool = False
    """Whether the head starts as a copy of the embedding, because an adapter changes one of a tied pair."""
    contradicts_tying: bool = False
    """Whether config.json says that the head is tied, although the weights hold another head."""
    edited_files: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """The text of the small files that the run uses and exports in place of the model's own, by name."""
    saved: tuple[SavedWeights, ...] = ()
    """The checkpoints that a branch starts from, in order. All but the first hold adapters."""

    @property
    def is_wholly_saved(self) -> bool:
        """Whether a checkpoint holds all of the language model's weights, so that the model's own are not read."""
        return bool(self.saved) and not self.saved[0].lora

    @property
    def location(self) -> Location:
        return Location("model.name", self.name, self.revision, self.token)

    @property
    def weights_location(self) -> Location:
        return Location("model.weights", self.weights) if self.weights else self.location

    @property
    def tokenizer_location(self) -> Location:
        """The folder with the tokenizer. An adapter that `model.name` names may bring its own."""
        for adapter in reversed(self.adapters):
            if adapter.setting == "model.name" and VOCABULARY_FILES & adapter.files():
                return adapter
        return self.location

    @property
    def is_local(self) -> bool:
        return self.location.is_local

    @property
    def commits(self) -> str | None:
        """The hub's commits of the adapters and the model, as the `revision` with which `find_model` finds them."""
        locations = [*reversed(self.adapters), self.location]
        return "+".join(location.revision for location in locations if location.revision) or None

    def folder(self, *, weights: bool) -> Path:
        """Returns a local folder with the model's weights, or with its small files. It downloads what is missing."""
        if weights and self.weights:
            return self.weights_location.fetch(WEIGHT_FILES)
        return self.location.fetch(SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES)

    def tensors(self) -> dict[str, StoredTensor]:
        """Downloads the weights if need be, checks them, and returns where each tensor of the base model lies."""
        folder = self.folder(weights=True)
        owner = str(self.weights_location)
        stored = replace(self.architecture, tied=True) if self.copies_head else self.architecture
        tensors = locate_tensors(folder, stored, owner)
        if (
            stored.tied
            and not self.contradicts_tying
            and has_own_head(Location(self.weights_location.setting, str(folder)))
        ):
            raise PacelineError(
                f"{owner} stores an {HEAD} that differs from its embedding, which could not be seen before the "
                "download. Copy the model to a folder, and set tie_word_embeddings to false in its config.json."
            )
        return {HEAD: tensors[EMBEDDING]} | tensors if self.copies_head else tensors

    def with_paths(self, convert: Callable[[str], str]) -> Self:
        """Returns the model with `convert` applied to the paths of its own and its adapters' local folders."""
        adapters = tuple(replace(one, name=convert(one.name)) if one.is_local else one for one in self.adapters)
        return replace(self, name=convert(self.name) if self.is_local else self.name, adapters=adapters)

    def with_head_of_run(self, trained_parameters: int) -> Self:
        """Returns the model with its head tied or untied, as a run that trains so many parameters has it.

        A checkpoint is read without the starting weights, which are what decides whether the head is tied.
        """
        other = replace(self.architecture, tied=not self.architecture.tied)
        return replace(self, architecture=other) if elements(other) == trained_parameters else self

    def as_first_released(self) -> Self:
        """Returns the model as the release of format 1 loaded it: tied if config.json says so, and with no adapter."""
        tied = self.architecture.tied or self.contradicts_tying
        return replace(self, architecture=replace(self.architecture, tied=tied), adapters=())


class _Base(NamedTuple):
    """A whole model, and the adapters that led to it."""

    location: Location
    architecture: Architecture
    adapters: tuple[Location, ...]


def find_architecture(name: str) -> Architecture:
    """Returns the shape that config.json gives. A known model needs no network, and no model's weights are read."""
    if name in KNOWN and not os.path.exists(name):
        return KNOWN[name]
    return _find_base(name, [], ["config.json"]).architecture


def find_model(
    name: str, revision: str | None = None, weights: str | None = None, has_weights: bool = True
) -> ModelSource:
    """Finds the model, fetches its small files, and checks its weights as far as it can without downloading them.

    `revision` is an earlier result's `commits`, and None takes the newest. If `has_weights` is false, `name` need not
    have any.
    """
    base = _find_base(name, revision.split("+") if revision else [], SMALL_FILES)
    model = ModelSource(base.location.name, base.location.revision, base.architecture, adapters=base.adapters)
    if weights:
        return with_weights(model, weights)
    return _fitted_to_weights(model) if has_weights else model


def with_weights(model: ModelSource, weights: str) -> ModelSource:
    """Returns the model with `model.weights`. It raises if those are no weights, or are another model's."""
    if model.adapters:
        raise PacelineError(
            f"model.name={model.adapters[-1].name} is an adapter, and model.weights is set too. Remove model.weights, "
            "or name the base model in model.name and the adapter in model.weights."
        )
    if checkpoint := find_checkpoint(weights):
        locate_leaves(checkpoint, model.architecture)
        return replace(model, weights=weights)
    location = Location("model.weights", weights)
    files = location.files()
    if ADAPTER_CONFIG in files:
        model = replace(model, adapters=(location,))
        if not _has_weights(location):
            return _fitted_to_weights(model)
        _note_adapter_beside_weights(location)
    elif not is_remote(weights) and not any(file.endswith(".safetensors") for file in files):
        raise PacelineError(
            f"model.weights={weights} holds neither safetensors nor an Orbax checkpoint. Check the path; a run's end "
            "in checkpoints/STEP, and MaxText's usually end in /0/items."
        )
    return _fitted_to_weights(replace(model, weights=weights))


def _find_base(name: str, commits: list[str], patterns: list[str], depth: int = 0, branch: str | None = None) -> _Base:
    """Follows `name` to a whole model, and fetches the files that match a pattern on the way.

    `commits` has one for each hub id on that way, or none. `branch` is the revision that an adapter asks for.
    """
    revision = commits[0] if commits else branch
    location, folder = find_location("model.name", name, revision, [*patterns, ADAPTER_CONFIG])
    adapters = (location,) if (folder / ADAPTER_CONFIG).exists() else ()
    # Some trainers save the base model's config.json beside an adapter, without the weights.
    if not adapters or ((folder / "config.json").exists() and _has_weights(location)):
        if adapters:
            _note_adapter_beside_weights(location)
        architecture = read_architecture(read_json(folder / "config.json", str(location)), location.name)
        return _Base(location, architecture, adapters)

    config = read_adapter_config(location)
    with _explain_base_errors(location, is_outermost=depth == 0):
        if not config.base_model_name_or_path:
            raise PacelineError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path.")
        if depth >= MOST_ADAPTERS:
            raise PacelineError("each base_model_name_or_path leads to another adapter.")
        base_name = _beside_adapter(config.base_model_name_or_path, location)
        later_commits = commits[1:] if location.revision else commits
        base = _find_base(base_name, later_commits, patterns, depth + 1, config.revision)
    return base._replace(adapters=(*base.adapters, location))


def _beside_adapter(base_name: str, adapter: Location) -> str:
    """Returns the folder of that name beside the adapter's, if there is one, and none in the working folder."""
    beside = os.path.normpath(os.path.join(adapter.name, os.pardir, base_name))
    if adapter.is_local and not os.path.exists(base_name) and os.path.isdir(beside):
        return beside
    return base_name


@contextmanager
def _explain_base_errors(adapter: Location, is_outermost: bool) -> Iterator[None]:
    try:
        yield
    except PacelineError as error:
        if not is_outermost:
            raise
        reason = str(error).removeprefix("model.name=")
        raise type(error)(
            f"{adapter} is an adapter whose base model cannot be used: {reason} To choose the base yourself, name it "
            "in model.name, and the adapter's folder in model.weights."
        ) from None


def _has_weights(location: Location) -> bool:
    return bool({SINGLE_FILE, INDEX_FILE} & location.files())


def _note_adapter_beside_weights(location: Location) -> None:
    note_correction("model.name", f"The adapter that lies beside the weights in {location.name} is now merged.")


def _fitted_to_weights(model: ModelSource) -> ModelSource:
    """Checks the weights and the adapters, and unties the head if they call for it."""
    location = model.weights_location
    untied = replace(model.architecture, tied=False)
    if is_remote(location.name) and not _has_weights(location):
        raise PacelineError(f"{location} has no {SINGLE_FILE}. Save the model's weights as safetensors.")
    if model.architecture.tied and has_own_head(location):
        log.warning(
            f"{location} stores an {HEAD} that differs from its embedding, although config.json ties the two. "
            "As in transformers, the stored head is used."
        )
        note_correction("model.name", f"The model's own {HEAD} is now used in place of its embedding.")
        model = replace(model, architecture=untied, contradicts_tying=True)
    if location.is_local:
        locate_tensors(Path(location.name), model.architecture, str(location))
    for adapter in model.adapters:
        if read_adapter(adapter, model.architecture).unties_head and model.architecture.tied:
            model = replace(model, architecture=untied, copies_head=True)
        log.info(f"The adapter {adapter.name} is merged into the weights of {location.name}")
    return model
