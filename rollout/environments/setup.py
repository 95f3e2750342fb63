"""What the driver tells an environment actor, and what start-up has learned of the user's tools and environments."""

from dataclasses import dataclass

from rollout.config import CompatConfig, EnvConfig, RewardsConfig
from rollout.environments.dialect import Dialect
from rollout.environments.kinds import EnvironmentCode, Kinds


@dataclass(frozen=True)
class EnvironmentSetup:
    env: EnvConfig
    rewards: RewardsConfig
    compat: CompatConfig | None
    code: EnvironmentCode
    kinds: Kinds
    dialect: Dialect | None
    """How turns are read and replies written. It is None if episodes have one turn, and come only for `unit_tests`."""
    tokenizer: str
    """The tokenizer as JSON."""
    longest_prompt: int
    """The most tokens that a prompt may have, with what `reset` adds to it."""
    steps: int
    group_size: int
    eval_samples: int
    open_episodes: int
    """The most episodes that may be open at once, in the whole run."""
