"""Group-relative advantages (Shao et al. 2024, DeepSeekMath, section 4.1)."""

import numpy as np
from jaxtyping import Float

from policy.episodes import Group

EPSILON = 1e-4


def group_advantages(rewards: Float[np.ndarray, " group"]) -> Float[np.ndarray, " group"]:
    """(reward - mean) / (standard deviation with ddof 1 + 1e-4). A NaN stays out of both, and gets 0."""
    scored = rewards[~np.isnan(rewards)]
    # Compared, not subtracted: the mean of equal numbers may be off by a rounding error.
    if len(scored) == 0 or (scored == scored[0]).all():
        return np.zeros_like(rewards)
    return np.nan_to_num((rewards - scored.mean()) / (scored.std(ddof=1) + EPSILON))


def advantages(group: Group) -> Float[np.ndarray, " group"]:
    """An episode with no reward, or with no token to train on, does not move its siblings."""
    return group_advantages(np.array([e.reward if e.tokens else None for e in group.episodes], dtype=np.float64))
