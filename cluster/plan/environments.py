"""Decides how many environment actors a run has, and what each needs of its host. The model plays no part in it."""

import math

from cluster.chips import GIB
from cluster.config import ClusterConfig
from cluster.plan.layout import EPISODES_PER_ENVIRONMENT
from cluster.plan.needs import DISK_ALLOWANCE, STORE_ALLOWANCE, HostNeeds
from policy.base.config import unless_auto
from rollout.config import EnvConfig

ENVIRONMENT_CPUS = 4
"""The cores of an environment's pod. The sandbox starts a process for each."""
ACTOR_BYTES = GIB
"""The memory of the actor itself, and of the process that has imported the user's code."""
EPISODE_BYTES = 10 << 20
"""An open episode is a forked process, and this is what it does not share with the others."""
SANDBOX_PROCESS_BYTES = 460 << 20
RAY_NODE_BYTES = GIB // 2


def count_environments(cluster: ClusterConfig, open_episodes: int, platform: str) -> int:
    """Returns the number of environment actors in a run that has the role."""
    enough = 1 if platform == "cpu" else math.ceil(open_episodes / EPISODES_PER_ENVIRONMENT)
    return unless_auto(cluster.environments, enough)


def episodes_of_each(env: EnvConfig, open_episodes: int, actors: int) -> int:
    """Returns the most episodes that one of the actors has open."""
    if env.concurrent_episodes == "auto":
        return min(open_episodes, EPISODES_PER_ENVIRONMENT)
    return math.ceil(open_episodes / actors)


def environment_needs(episodes: int) -> HostNeeds:
    """Returns what a node needs for one actor with so many open episodes, if it uses the sandbox too."""
    memory = RAY_NODE_BYTES + ACTOR_BYTES + episodes * EPISODE_BYTES + ENVIRONMENT_CPUS * SANDBOX_PROCESS_BYTES
    # The allowance of disk covers the sandbox's temporary files, which take 60 MB for each process.
    return HostNeeds(memory, STORE_ALLOWANCE, DISK_ALLOWANCE)
