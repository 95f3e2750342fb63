"""Keeps the learner's state in Orbax checkpoints, one for each saved step. Each rank writes and reads its own shards.

A checkpoint is whole once it holds Orbax's marker file. By default Orbax would commit a local one by renaming its
folder instead. Then the same files would mean different things on a disk and in a bucket, and a mounted bucket, which
looks local, would copy every file once more.

Before the marker is written, the first rank adds the checksums, and sees that every file is on the disk. Each restore
is checked against them.
"""

import asyncio
import re
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from learner.checksums import (
    HAS_CHECKSUMS,
    ITEM,
    TREE_FILE,
    check_arrays,
    read_checksums,
    write_checksums,
)
from learner.fingerprint import fingerprints
from learner.optimizer import State
from learner.orbax_noise import quieten_orbax
from learner.saves import MARKER, METADATA, damage_in
from policy.base.errors import PacelineError
from policy.base.storage import make_all_durable, make_durable
from policy.decoder import Weights

UNREADABLE = re.compile(
    r'(?:DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT|NOT_FOUND): .*?(gs://[^"]+?(?=:? |")|"[^"]+")'
)
"""Matches TensorStore's errors about what a file holds, and the file's name. A failing network has other codes."""


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        quieten_orbax()
        by_marker = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
        options = ocp.CheckpointManagerOptions(atomicity_options=by_marker)
        # Otherwise Orbax would read a file of every checkpoint now, and fail on an old one that is damaged.
        options.lightweight_initialize = True
        options.async_options = ocp.AsyncOptions(post_finalization_callback=self._seal)
        # Stacked weights are few, so a file for each shard is enough. OCDBT would write one index again and again,
        # which a bucket allows only once a second.
        handler = ocp.StandardCheckpointHandler(use_ocdbt=False)
        self._manager = ocp.CheckpointManager(folder, options=options, item_handlers=handler)
        self._folder = folder
        self._last_save: tuple[epath.Path, dict[str, int]] | None = None
        """The checkpoint that was begun last, and its arrays' checksums."""

    def save(self, step: int, state: State) -> None:
        """Starts a save, and returns once the state is off the devices. The files are written in the background."""
        self._manager.wait_until_finished()
        self._last_save = self._folder / str(step), fingerprints(state)
        self._manager.save(step, args=ocp.args.StandardSave(state, custom_metadata={HAS_CHECKSUMS: True}), force=True)

    def restore(self, step: int, like: State) -> State:
        """Returns a saved state with the shapes and shardings of `like`. It may have been saved on another mesh."""
        return self._restore(step, like, is_part=False)

    def restore_weights(self, step: int, like: Weights) -> Weights:
        """Returns the weights of a checkpoint, without reading the optimizer's moments."""
        return self._restore(step, {"weights": like}, is_part=True)["weights"]

    def wait(self) -> None:
        """Waits until the files of the last save are written, and would survive a loss of power."""
        self._manager.wait_until_finished()
        if self._last_save and jax.process_index() == 0:
            checkpoint, _ = self._last_save
            make_durable(checkpoint / METADATA, checkpoint / MARKER, checkpoint, self._folder.parent)

    def _seal(self) -> None:
        """Orbax calls this on the first rank, after all ranks have written their files and before the marker."""
        assert self._last_save
        checkpoint, arrays = self._last_save
        write_checksums(checkpoint, arrays)
        # TensorStore has done this for the arrays on each host, so only Orbax's small files take any time.
        make_all_durable(checkpoint)

    def _restore(self, step: int, like: Any, is_part: bool) -> Any:
        self._manager.wait_until_finished()
        return restore(self._folder / str(step), like, is_part)


def restore(checkpoint: epath.Path, like: Any, is_part: bool) -> Any:
    """Returns the parts of the state that `like` has. Raises `DamagedCheckpoint` unless they are as saved."""
    quieten_orbax()
    checksums = read_checksums(checkpoint)
    # Without this file, Orbax would guess at an older layout.
    if not (checkpoint / TREE_FILE).exists():
        raise damage_in(checkpoint, f"{checkpoint / TREE_FILE} is missing")
    readers = ocp.type_handlers.create_type_handler_registry((jax.Array, _ArrayReader()))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=readers)
    arguments = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like), partial_restore=is_part)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            restored = checkpointer.restore(checkpoint / ITEM, args=arguments)
    except Exception as error:
        if what := _describe_damage(error):
            raise damage_in(checkpoint, what) from error
        raise
    # Where a partial restore finds no array, Orbax hands back the description that it was given.
    if absent := [key for key, array in restored["weights"].items() if not isinstance(array, jax.Array)]:
        raise PacelineError(
            f"{checkpoint} has no weights for the model's {absent[0]}. Name the model that the run was trained "
            "with, and use the release of paceline that trained it."
        )
    if checksums:
        check_arrays(checkpoint, checksums, fingerprints(restored))
    return restored


class _ArrayReader(ocp.type_handlers.ArrayHandler):
    """Lets the other reads end when one has failed. Orbax would abandon them, and each would print a traceback."""

    async def deserialize(self, *arguments: Any, **keywords: Any) -> Any:
        callers = asyncio.all_tasks()
        try:
            return await super().deserialize(*arguments, **keywords)
        finally:
            while reads := asyncio.all_tasks() - callers:
                await asyncio.gather(*reads, return_exceptions=True)


def _describe_damage(error: BaseException) -> str | None:
    """Says which file a failed restore could not use. It returns None for an error that is not the files' fault."""
    if isinstance(error, FileNotFoundError):
        return str(error).partition(". ")[0].rstrip(".")
    if match := UNREADABLE.match(str(error.__cause__ or error)):
        return f"{match[1].strip('"')} is missing, cut short or garbled"
    return None
