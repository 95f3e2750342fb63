"""Estimates the rows into which the learner packs an update's episodes, and what attention costs in one of them.

`learner/packing.py` and `policy/attention.py` do the real work, with JAX. The tests compare the rows with theirs.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from cluster.chips import Platform
from cluster.plan.memory import ATTENTION_SPREAD
from policy.base.config import Dtype
from policy.cudnn import fits_cudnn
from policy.families.architecture import Architecture
from policy.flops import mixing_flops, next_token_mixing_flops

SAMPLED_ROWS = 64
"""Only this many rows are filled. The others are taken to hold as many answers as these do on average."""
FUSED_BACKWARD = 2.5
"""A fused kernel computes its scores again in the backward pass, which so costs this many forward passes."""
DENSE_BACKWARD = 2


@dataclass(frozen=True)
class Rows:
    count: int
    answers_in_each: float
    mixing_flops: float
    """The FLOPs of attention and recurrence in one row's forward pass, with what the kernel spends on masked scores."""
    mixing_backward: float
    """The cost of their backward pass, in forward passes."""


def rows_of_update(
    arch: Architecture,
    platform: Platform,
    dtype: Dtype,
    *,
    tokens: int,
    groups: int,
    group_size: int,
    prompt: int,
    answer: int,
) -> Rows:
    """Returns the rows of `tokens` that hold so many groups, whose prompts and answers have these lengths."""
    episode = prompt + answer
    is_dense = platform == "cpu" or (platform == "gpu" and not fits_cudnn(arch, dtype))
    spread = ATTENTION_SPREAD[platform] * tokens
    if is_dense:
        most_answers = tokens
    elif platform == "tpu":
        most_answers = spread // (episode - 1)
    else:
        most_answers = math.ceil(spread / episode)
    answers = _answers_in_a_row(tokens, most_answers, groups, group_size, prompt, answer)
    count = math.ceil(round(groups * group_size / answers, ndigits=6))
    if is_dense:
        return Rows(count, answers, tokens * next_token_mixing_flops(arch, tokens, has_windows=False), DENSE_BACKWARD)
    if platform == "tpu":
        # Splash computes a band as wide as the longest episode, whatever the row holds.
        return Rows(count, answers, mixing_flops(arch, spread, reach=episode), FUSED_BACKWARD)
    return Rows(count, answers, answers * mixing_flops(arch, episode), FUSED_BACKWARD)


@lru_cache(maxsize=1024)
def _answers_in_a_row(tokens: int, most: int, groups: int, group_size: int, prompt: int, answer: int) -> float:
    """Fills rows with up to `most` answers each, and returns their mean number. A row has each of its prompts once."""
    # An answer's last token is only a target. A row has room for as many targets as tokens.
    inputs = answer - 1
    most = min(most, tokens // answer)
    total = groups * group_size
    packed = rows = 0
    while packed < total and rows < SAMPLED_ROWS:
        free, limit = tokens, min(total, packed + most)
        while packed < limit and free >= prompt + inputs:
            left_in_group = group_size - packed % group_size
            taken = min(left_in_group, limit - packed, (free - prompt) // inputs if inputs else group_size)
            packed += taken
            free -= prompt + taken * inputs
        rows += 1
    return packed / rows
