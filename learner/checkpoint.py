"""The learner's state in Orbax checkpoints, one for each saved step."""

import orbax.checkpoint as ocp
from etils import epath

from learner.optimizer import State


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints are complete. Starts no JAX backend."""
    return sorted(ocp.utils.checkpoint_steps(folder)) if folder.exists() else []


class Checkpoints:
    def __init__(self, folder: epath.Path, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, state: State) -> None:
        """Returns once the state is off the devices; the files are written in the background."""
        self._manager.save(step, args=ocp.args.StandardSave(state), force=True)

    def restore(self, step: int, like: State) -> State:
        """`like` gives shapes and shardings, which need not be those that were saved."""
        return self._manager.restore(step, args=ocp.args.StandardRestore(like))

    def wait(self) -> None:
        self._manager.wait_until_finished()
