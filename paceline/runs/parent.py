"""Finds the starting model of a branch, which is a run whose `model.weights` is a checkpoint of another, its parent.

All of this is checked before any chip is claimed, and no array is read.
"""

import hashlib
import json
import logging
import os
import re
from dataclasses import replace
from typing import Any

import yaml
from etils import epath

from cluster.hosts.connect import for_actors
from learner.checksums import ITEM, TREE_FILE, check_files, read_checksums
from learner.saves import MARKER, METADATA, STEP, DamagedCheckpoint, whole_steps
from paceline.runs.first_release import FIRST_FORMAT
from paceline.runs.identity import model_digest
from paceline.runs.start import Start, read_start
from paceline.runs.stored import StoredRun
from policy.base.config import ALL_LINEAR, Lora
from policy.base.errors import PacelineError
from policy.base.storage import check_bucket, file_sizes, is_remote, open_path, using
from policy.families.architecture import Architecture
from policy.files.source import ModelSource, SavedWeights, find_model, with_weights
from policy.parameters import trained

log = logging.getLogger("paceline")

ARRAY_DESCRIPTION = re.compile(r"weights\.(?P<key>[^/]+)/\.zarray")
EXPORT_IT = "Or write the checkpoint out with `paceline export`, and name that folder."


def with_starting_weights(
    model: ModelSource, weights: str, run: epath.Path | None, *, is_pinned: bool, any_base: bool = False
) -> ModelSource:
    """Returns the model with `model.weights`, whatever kind they are. `run` is the folder of the run that has them.

    `is_pinned` says that the model's commit on the hub has been chosen already. With `any_base`, adapters are merged
    even into a model that they were not trained on.
    """
    start = _find_start(weights, run)
    if not start:
        return with_weights(model, for_actors(weights))

    name = model.adapters[-1].name if model.adapters else model.name
    revision = model.commits
    if name == start.model_name and not is_pinned:
        revision = start.revision
    # A vision encoder is in no checkpoint, and the export copies it from the weights that the parent began with.
    if start.saved[0].lora or model.architecture.other_modules:
        model = find_model(name, revision, start.base_weights)
    elif revision != model.commits:
        model = find_model(name, revision, has_weights=False)

    # Once a run has a checkpoint, a resume compares the whole model with the run's own digest.
    checks_base = not (any_base or _has_checkpoint(run))
    for saved in start.saved:
        if saved.lora and checks_base:
            _check_base(model, saved, start)
        model = replace(model, architecture=_fitted(model.architecture, saved, start), saved=(*model.saved, saved))
    if start.model_name and start.model_name != name and checks_base and not start.saved[0].lora:
        log.warning(
            f"model.weights={weights} was trained with model.name={start.model_name}. It has the shape of {name}, "
            "whose tokenizer, chat template and config.json are used with it."
        )
    return model


def refuse_checkpoint_as_name(name: str) -> None:
    if not is_remote(name) and os.path.isfile(os.path.join(os.path.expanduser(name), TREE_FILE)):
        raise PacelineError(
            f"model.name={name} is a run's checkpoint, which has no tokenizer. Name it in model.weights, and the model "
            "that it was trained from in model.name. To score it, use `paceline eval RUN_FOLDER --step STEP`."
        )


def _find_start(weights: str, run: epath.Path | None) -> Start | None:
    """Returns None if `weights` are not a run's checkpoint."""
    own = _own_copy(weights, run) if run else None
    if is_remote(weights) and not (own and _has_checkpoint(run)):
        check_bucket("model.weights", weights)
    checkpoint = open_path(for_actors(weights))
    with using(checkpoint):
        # Until the run has saved, it starts over each time, and so takes what lies at that path now.
        if own and (_has_checkpoint(run) or not (checkpoint / MARKER).exists()):
            return own
        parent = _parent_of(checkpoint, weights)
        if not (parent or (checkpoint / TREE_FILE).exists()):
            return None
        if parent and run and for_actors(str(run)) == str(parent.path):
            raise PacelineError(
                f"model.weights={weights} is this run's own checkpoint. Give the branch another run_name, or leave "
                "model.weights out to resume."
            )
        _check_whole(checkpoint, weights)
        return _start_at(checkpoint, weights, parent)


def _own_copy(weights: str, run: epath.Path) -> Start | None:
    """Returns the run's copy of the checkpoint with this name, if it has one."""
    name = weights.rstrip("/")
    if not STEP.fullmatch(os.path.basename(name)):
        return None
    if is_remote(str(run)):
        check_bucket("output_dir", str(run))
    own = read_start(run)
    return own if own and own.named.rstrip("/") == name else None


def _has_checkpoint(run: epath.Path | None) -> bool:
    if not run:
        return False
    with using(run):
        return bool(whole_steps(run / "checkpoints"))


def _parent_of(checkpoint: epath.Path, weights: str) -> StoredRun | None:
    """Returns the run that the checkpoint lies in. It raises if the path leads to a run, and to none of its steps."""
    if (checkpoint / "run.json").exists():
        raise PacelineError(f"model.weights={weights} is a run's folder. {_choices(checkpoint / 'checkpoints')}")
    if checkpoint.name == "checkpoints" and (checkpoint.parent / "run.json").exists():
        raise PacelineError(f"model.weights={weights} names no step. {_choices(checkpoint)}")
    folder = checkpoint.parent.parent
    if checkpoint.parent.name == "checkpoints" and (folder / "run.json").exists():
        return StoredRun(folder)
    return None


def _choices(checkpoints: epath.Path) -> str:
    steps = whole_steps(checkpoints)
    if not steps:
        return f"{checkpoints} has no whole checkpoint yet. Wait for one: see checkpoint.every."
    return f"Name {checkpoints}/STEP, where STEP is {' or '.join(map(str, steps))}."


def _check_whole(checkpoint: epath.Path, weights: str) -> None:
    if not checkpoint.exists():
        raise PacelineError(
            f"model.weights={weights} does not exist: that step was not saved, or checkpoint.keep has removed it. "
            f"{_choices(checkpoint.parent)}"
        )
    if not STEP.fullmatch(checkpoint.name):
        raise PacelineError(f"model.weights={weights} must have the number of its step as its name. Rename it.")
    if not (checkpoint / MARKER).exists():
        raise PacelineError(f"model.weights={weights} is unfinished: it has no {MARKER}. {_choices(checkpoint.parent)}")
    try:
        check_files(checkpoint, only_weights=True)
    except DamagedCheckpoint as damage:
        raise PacelineError(f"model.weights={weights}: {damage.finding} Copy it again, or name another.") from None


def _start_at(checkpoint: epath.Path, weights: str, parent: StoredRun | None) -> Start:
    saved = SavedWeights(str(checkpoint), _digest(checkpoint))
    has_adapters = all(key.endswith(("_a", "_b")) for key in _shapes(checkpoint))
    if not parent:
        if has_adapters:
            raise PacelineError(
                f"model.weights={weights} holds only LoRA's adapters, and their scale and base model are in the run's "
                "run.json and config.yaml. Name the checkpoint within its run folder."
            )
        return Start(weights, (saved,))

    record, settings = parent.record, parent.record["settings"]
    parents_weights = _weights_setting(parent)
    # The parent may be a branch itself. Only its adapters need the checkpoints that it started from.
    earlier = read_start(parent.path) if parents_weights else None
    if has_adapters and parents_weights and not earlier:
        earlier = _find_start(parents_weights, None)
    base_weights = earlier.base_weights if earlier else parents_weights
    start = Start(weights, (saved,), settings["model.name"], record["model_revision"], base_weights)
    if not has_adapters:
        return start

    targets = tuple(settings.get("model.lora_targets", [ALL_LINEAR]))
    saved = replace(
        saved,
        lora=Lora(settings["model.lora_rank"], settings["model.lora_alpha"], targets),
        base_digest=record["contents"]["model.name"],
        is_first_format=record["format"] == FIRST_FORMAT,
    )
    return replace(start, saved=(*(earlier.saved if earlier else ()), saved))


def _weights_setting(run: StoredRun) -> str | None:
    text = run.record.get("config") or open_path(run.settings_file()).read_text()
    weights = yaml.safe_load(text)["model"].get("weights")
    return for_actors(weights) if weights else None


def _digest(checkpoint: epath.Path) -> str:
    """A checkpoint of format 1 has no checksums, so the time at which it was saved identifies it."""
    checksums = read_checksums(checkpoint)
    content = json.dumps(checksums["arrays"]).encode() if checksums else (checkpoint / METADATA).read_bytes()
    return hashlib.sha256(content).hexdigest()


def _shapes(checkpoint: epath.Path) -> dict[str, Any]:
    """Returns the shape of each of the checkpoint's weights, by its parameter's key."""
    matches = filter(None, map(ARRAY_DESCRIPTION.fullmatch, file_sizes(checkpoint / ITEM)))
    with using(checkpoint):
        return {
            match["key"]: tuple(json.loads((checkpoint / ITEM / match[0]).read_bytes())["shape"]) for match in matches
        }


def _fitted(arch: Architecture, saved: SavedWeights, start: Start) -> Architecture:
    """Returns the shape with its head tied or untied as the checkpoint has it, and refuses any other difference."""
    held = _shapes(open_path(saved.folder))
    if not saved.lora:
        arch = replace(arch, tied="head" not in held)
    wanted = {p.key: p.stacked_shape for p in trained(arch, saved.lora)}
    for key in wanted | held:
        if held.get(key) != wanted.get(key):
            raise PacelineError(
                f"model.weights={start.named} does not fit model.name: the parameter {key} is "
                f"{held.get(key, 'absent')} in the checkpoint, and {wanted.get(key, 'absent')} in the model. "
                f"{_name_the_model(start)}"
            )
    return arch


def _check_base(model: ModelSource, saved: SavedWeights, start: Start) -> None:
    # The release that wrote format 1 misread some models, and its adapters were trained on what it read.
    is_read_otherwise = saved.is_first_format and model.as_first_released() != model
    if is_read_otherwise or model_digest(model) != saved.base_digest:
        raise PacelineError(
            f"model.weights={start.named} holds LoRA's adapters, which were trained on other weights than model.name "
            f"has. {_name_the_model(start)} If it has only moved to or from a bucket, add allow_changes=model.name. "
            f"{EXPORT_IT}"
        )


def _name_the_model(start: Start) -> str:
    if start.model_name:
        return f"Its run had model.name={start.model_name}, so name that model."
    return "Name the model that it was trained from in model.name."
