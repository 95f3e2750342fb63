"""Keeps a branch's own copy of the checkpoints that it starts from, in `start/` in its run folder.

A resume needs those weights again for the KL term or as LoRA's base, and by then the parent may have removed them.
"""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from etils import epath
from pydantic import TypeAdapter, ValidationError

from cluster.hosts.connect import for_actors
from learner.checksums import MOMENTS, check_files
from learner.saves import MARKER, DamagedCheckpoint
from paceline.settings.config import Config
from policy.base.errors import PacelineError
from policy.base.storage import duplicate_file, file_sizes, make_all_durable, open_path, using, write_whole
from policy.files.source import ModelSource, SavedWeights

log = logging.getLogger("paceline")

FOLDER = "start"
FILE = "start.json"
"""This file is written last, so the copy is whole if it is there."""


@dataclass(frozen=True)
class Start:
    """Says what a branch's starting weights are made of."""

    named: str
    """The setting `model.weights`."""
    saved: tuple[SavedWeights, ...]
    model_name: str | None = None
    """The `model.name` that goes with them. It is unknown for a checkpoint that lies outside a run folder."""
    revision: str | None = None
    """That model's commit on the hub."""
    base_weights: str | None = None
    """The `model.weights` of the first run in the line, which was no branch."""


_START = TypeAdapter(Start)


def read_start(run: epath.Path) -> Start | None:
    """Returns the run's own copy, or None if it has no whole one."""
    file = run / FOLDER / FILE
    with using(run):
        if not file.exists():
            return None
        try:
            start = _START.validate_json(file.read_bytes())
            # The run folder may have moved since.
            start = replace(start, saved=_within(run, start.saved))
            for saved in start.saved:
                check_files(open_path(saved.folder), only_weights=True)
        except (ValidationError, DamagedCheckpoint) as error:
            log.warning(f"{file.parent} is damaged, and is not used. {getattr(error, 'finding', '')}")
            return None
    return start


def as_copied(model: ModelSource, run: epath.Path) -> ModelSource:
    """Returns the model as it is read once `copy_start` has run."""
    return replace(model, saved=_within(run, model.saved))


def copy_start(config: Config, model: ModelSource, run: epath.Path) -> None:
    """Gives the run its copy of the model's checkpoints, without the optimizer's moments, unless it has that copy."""
    assert config.model.weights
    copies = _within(run, model.saved)
    start = Start(config.model.weights, copies, config.model.name, model.commits, _base_weights(model))
    folder, held = run / FOLDER, read_start(run)
    if held == start:
        return
    with using(run):
        if not held or held.saved != copies:
            log.info(f"Copying the weights of {start.named} to {folder}, so that this run does not depend on that one")
            (folder / FILE).unlink(missing_ok=True)
            if folder.exists():
                folder.rmtree()
            for saved, copy in zip(model.saved, copies, strict=True):
                _copy_weights(open_path(saved.folder), open_path(copy.folder))
            make_all_durable(folder)
        write_whole(folder / FILE, _START.dump_json(start, indent=2))


def _base_weights(model: ModelSource) -> str | None:
    """Returns the `model.weights` that lie beneath the checkpoints. They may be an adapter for `model.name`."""
    adapters = (adapter.name for adapter in model.adapters if adapter.setting == "model.weights")
    return model.weights or next(adapters, None)


def _copy_weights(source: epath.Path, target: epath.Path) -> None:
    names = [name for name in file_sizes(source) if not name.startswith(MOMENTS)]
    try:
        # A checkpoint loses its marker first when it is removed, so with the marker the list of files is whole.
        if not (source / MARKER).exists():
            raise FileNotFoundError
        with ThreadPoolExecutor() as copiers:
            list(copiers.map(lambda name: duplicate_file(source / name, target / name), names))
    except FileNotFoundError:
        raise PacelineError(
            f"{source} was removed before it could be copied. Name a newer checkpoint in model.weights, or give its "
            "run a higher checkpoint.keep."
        ) from None


def _within(run: epath.Path, saved: tuple[SavedWeights, ...]) -> tuple[SavedWeights, ...]:
    """Each copy keeps its step as its name, since its checksums include that."""
    folders = (run / FOLDER / str(place) / open_path(one.folder).name for place, one in enumerate(saved))
    return tuple(replace(one, folder=for_actors(str(folder))) for one, folder in zip(saved, folders, strict=True))
