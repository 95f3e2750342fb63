"""Chooses which of a step's lagging episodes are compared with the version that sampled them.

The learner keeps the last `rl.max_lag` versions for this. Checking every such episode would add a third to its work.
"""

import math
from collections.abc import Iterable
from itertools import accumulate

from learner.examples import Example
from learner.gap import suspicion

LEAST_RECHECKED = 2
"""A step checks at least this many episodes of each earlier version: the longest and the most suspicious."""
ROW_MULTIPLE = 128


def recheck_row_tokens(micro_batch_tokens: int, longest_episode: int) -> int:
    """Returns the length of a row for the check. It just holds the longest episode, which keeps the check cheap."""
    return min(micro_batch_tokens, math.ceil(longest_episode / ROW_MULTIPLE) * ROW_MULTIPLE)


def worth_rechecking(measured: Iterable[Example], version: int, limit: float) -> list[Example]:
    """Orders the episodes that have tokens from `version`, with those that are most worth checking first.

    The gradient has already compared every token with the newest weights. A large gap there may only be what the model
    has learned since, but a fault would cause one too. So after the episode that reaches the latest position come
    those with the largest such gaps.
    """
    candidates = [example for example in measured if any(one.version == version for one in example.episode.segments)]
    if not candidates:
        return []
    # An episode that went on after a swap has only the later version's experts, so rounding would add to its gap.
    candidates = [example for example in candidates if _has_experts_of(example, version)] or candidates
    longest = max(candidates, key=lambda example: _last_position(example, version))
    others = [example for example in candidates if example is not longest]
    others.sort(key=lambda example: (suspicion(example, limit), _last_position(example, version)), reverse=True)
    return [longest, *others]


def _has_experts_of(example: Example, version: int) -> bool:
    routing = example.episode.routing
    return routing is not None and routing.version == version


def _last_position(example: Example, version: int) -> int:
    """Returns the position at which the tokens that `version` sampled end."""
    segments = example.episode.segments
    ends = accumulate(segment.length for segment in segments)
    return len(example.prompt) + max(end for end, one in zip(ends, segments, strict=True) if one.version == version)
