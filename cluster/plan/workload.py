"""Everything that a plan depends on, apart from the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from cluster.config import ClusterConfig
from learner.config import LearnerConfig, RLConfig
from policy.base.config import ModelConfig, unless_auto
from policy.families.architecture import Architecture
from rollout.config import EnvConfig, RolloutConfig


def episodes_within_lag(rl: RLConfig) -> int:
    """Returns how many training episodes `rl.max_lag` allows to be under way at once."""
    return rl.prompts_per_step * rl.group_size * (rl.max_lag + 1)


def most_open_episodes(env: EnvConfig, rl: RLConfig, group_size: int) -> int:
    """Returns `env.concurrent_episodes` as a number. `group_size` is an evaluation's, if the work is one."""
    return unless_auto(env.concurrent_episodes, max(episodes_within_lag(rl), group_size))


@dataclass(frozen=True)
class Workload:
    arch: Architecture
    longest_prompt: int
    model: ModelConfig
    cluster: ClusterConfig
    rl: RLConfig
    learner: LearnerConfig
    rollout: RolloutConfig
    learner_holds: Literal["training state", "checkpoint", "model"] = "training state"
    """In an evaluation the learner holds only weights: either a checkpoint's, or the starting model's."""
    evaluated_prompts: int = 0
    evaluated_samples: int = 0
    """An evaluation samples this many answers to each of its prompts, whatever the training batch is."""
    env: EnvConfig | None = None
    """It is None in a run that has no environment role."""
    eval_new_tokens: int | None = None
    """`eval.max_new_tokens`, if it is set and the run evaluates."""
    teacher: Architecture | None = None
    """It is None in a run without a teacher, and in an evaluation."""

    @property
    def trains(self) -> bool:
        return self.learner_holds == "training state"

    @property
    def longest_episode(self) -> int:
        return self.longest_prompt + self.rollout.max_new_tokens

    @property
    def longest_answer(self) -> int:
        """The most tokens that a sampler may be asked for. The learner never sees an evaluation's answers."""
        if not self.trains:
            return self.eval_new_tokens or self.rollout.max_new_tokens
        return max(self.eval_new_tokens or 0, self.rollout.max_new_tokens)

    @property
    def longest_group(self) -> int:
        """The most tokens that a prompt and all its answers can have."""
        return self.longest_prompt + self.group_size * self.rollout.max_new_tokens

    @property
    def episodes(self) -> int:
        """The number of episodes in one step, or in the whole of an evaluation."""
        return (self.evaluated_prompts or self.rl.prompts_per_step) * self.group_size

    @property
    def open_episodes(self) -> int:
        """The most episodes that the run would have open in its environments at once, if they had the room."""
        return most_open_episodes(self.env, self.rl, self.group_size) if self.env else 0

    @property
    def group_size(self) -> int:
        return self.evaluated_samples or self.rl.group_size

    def setting(self, key: str) -> Any:
        """Returns the value of a setting, by a key such as `rl.max_lag`."""
        section, name = key.split(".")
        return getattr(getattr(self, section), name)

    def changed(self, changes: Mapping[str, Any]) -> "Workload":
        """Returns a copy in which the settings with these keys have these values. They are not validated."""
        updates: dict[str, dict[str, Any]] = {}
        for key, value in changes.items():
            section, name = key.split(".")
            updates.setdefault(section, {})[name] = value
        sections = {section: getattr(self, section).model_copy(update=values) for section, values in updates.items()}
        return replace(self, **sections)
