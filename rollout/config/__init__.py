"""The settings of sampling and scoring. Each group of them has a file here, and is imported from this package."""

from rollout.config.compat import CompatConfig
from rollout.config.data import MOST_SOURCES, PLACEHOLDER, DataConfig, Sources
from rollout.config.env import EnvConfig
from rollout.config.rewards import THOUGHT_THEN_ANSWER, UNIT_TESTS, WITH_GOLD, RewardsConfig, parse_reward
from rollout.config.sampling import EvalConfig, RolloutConfig

__all__ = [
    "MOST_SOURCES",
    "PLACEHOLDER",
    "THOUGHT_THEN_ANSWER",
    "UNIT_TESTS",
    "WITH_GOLD",
    "CompatConfig",
    "DataConfig",
    "EnvConfig",
    "EvalConfig",
    "RewardsConfig",
    "RolloutConfig",
    "Sources",
    "parse_reward",
]
