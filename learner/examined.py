"""The learner and the teacher that `paceline doctor` runs. They have random weights, and report what is wrong."""

import time
from collections.abc import Sequence

import jax
import numpy as np

from learner.checkpoint import Checkpoints
from learner.gap import Compared, find_disagreement
from learner.teacher import Teacher
from learner.update import Learner
from policy.base.config import Dtype
from policy.base.episodes import Episode, Group, Prompt
from policy.base.errors import PacelineError
from policy.base.storage import open_path
from policy.decoder import Weights
from policy.files.random_model import random_weights
from policy.snapshot import checksums


class ExaminedLearner(Learner):
    disagreement: str | None = None
    """Where the last step's gap was over the limit, or None if it was nowhere."""

    def save_and_restore(self, folder: str) -> tuple[int, float, float]:
        """Returns the state's bytes, and the seconds to save and to restore it. Raises if it comes back changed."""
        checkpoints = Checkpoints(open_path(folder))
        before = self._state_checksums()
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))
        began = time.monotonic()
        checkpoints.save(self.version, self.state)
        checkpoints.wait()
        saved = time.monotonic()
        # This frees the devices, which may have no room for two states.
        del self.state
        self.state = jax.block_until_ready(checkpoints.restore(self.version, self._programs.state_like()))
        restored = time.monotonic()
        if changed := [name for name, after in self._state_checksums().items() if after != before[name]]:
            raise PacelineError(f"{len(changed)} of {len(before)} arrays came back changed, such as {changed[0]}.")
        return size, saved - began, restored - saved

    def _state_checksums(self) -> dict[str, int]:
        return checksums({jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(self.state)})

    def _starting_weights(self, dtype: Dtype) -> Weights:
        return random_weights(self.arch, self.mesh, dtype)

    def _judge(self, compared: Sequence[Compared]) -> None:
        self.disagreement = find_disagreement(compared, self.setup.rl.max_policy_gap)


class ExaminedTeacher(Teacher):
    def packing_gap(self, answer_tokens: int) -> float:
        """Returns the mean gap between the logprobs of answers that are read together, and of each one alone.

        The prompt and one answer have the greatest length. Two more answers are short enough to share a row.
        """
        rng = np.random.default_rng(0)

        def random_ids(count: int) -> tuple[int, ...]:
            return tuple(rng.integers(self.arch.vocab, size=count).tolist())

        prompt = Prompt(random_ids(self.setup.longest_episode - answer_tokens), "", "")
        lengths = answer_tokens, answer_tokens // 2, answer_tokens // 2
        episodes = tuple(Episode(random_ids(length), (0.0,) * length, 0, "length") for length in lengths)
        (together,) = self.logprobs([Group(0, prompt, episodes)])
        alone = [self.logprobs([Group(0, prompt, (episode,))])[0][0] for episode in episodes]
        return float(np.abs(np.concatenate(together) - np.concatenate(alone)).mean())

    def _load_weights(self) -> Weights:
        return random_weights(self.arch, self.mesh, self.setup.dtype)
