"""Decides which of a step's episodes each update learns from, and how much each one counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from learner.objective import Objective
from policy.base.episodes import Episode, Group, Tokens


@dataclass(frozen=True)
class Example:
    """An episode as the loss sees it."""

    group: Group
    episode: Episode
    advantage: float
    factor: float = 1.0
    """The factor by which each of its sampled tokens counts in the loss. 0 masks the episode."""
    measured: Float[np.ndarray, " tokens"] | None = None
    """The learner's logprobs of its sampled tokens, once they are known. The loss takes them as log π_old."""
    teacher_weight: float = 0.0
    """`teacher.weight`, or 0 in a run without a teacher."""

    @property
    def token_advantages(self) -> float | Float[np.ndarray, " tokens"]:
        """The advantage of each sampled token. Without a teacher they are all the episode's."""
        if not self.teacher_weight:
            return self.advantage
        episode = self.episode
        assert episode.teacher_logprobs is not None
        log_ratios = np.asarray(episode.teacher_logprobs) - np.asarray(episode.logprobs)
        return self.advantage + self.teacher_weight * log_ratios[episode.mask]

    @property
    def prompt(self) -> Tokens:
        return self.group.prompt_of(self.episode).tokens


@dataclass(frozen=True)
class MiniBatch:
    """The examples that one update learns from."""

    examples: list[Example]
    useful: list[Example]
    """The examples that add to the gradient. The learner skips the others."""
    total: int
    """N, the number by which the summed loss is divided. It counts the skipped examples too."""


def mini_batch(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[float]],
    objective: Objective,
    longest: int,
    teacher_weight: float = 0.0,
) -> MiniBatch:
    """Returns the mini-batch of these groups. `longest` is `rollout.max_new_tokens`."""

    def factor(episode: Episode) -> float:
        if objective.mask_cut_off and episode.finish == "length":
            return 0
        return 1 / episode.sampled_length if objective.aggregation == "sequence_mean" else 1

    examples = [
        Example(group, episode, advantage, factor(episode), teacher_weight=teacher_weight)
        for group, own in zip(groups, advantages, strict=True)
        for episode, advantage in zip(group.episodes, own, strict=True)
        if episode.tokens
    ]
    totals = {
        "token_mean": sum(example.episode.sampled_length for example in examples if example.factor),
        "sequence_mean": len(examples),
        "fixed_length": len(examples) * longest,
    }
    # These two terms have a gradient even where the rewards give no advantage.
    learns_from_all = objective.kl_weight or teacher_weight
    useful = [example for example in examples if example.factor and (example.advantage or learns_from_all)]
    return MiniBatch(examples, useful, max(1, totals[objective.aggregation]))
