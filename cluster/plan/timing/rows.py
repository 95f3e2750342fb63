"""Estimates the rows into which the learner packs an update's episodes, and what attention costs in one of them.

`learner/packing.py` and `policy/splash.py` do the real work, with JAX. The tests compare these estimates with them.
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
SPLASH_BLOCK = 512
"""The TPU's kernel computes the scores of this many queries and keys at once, even if most of them are masked."""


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
    most_answers = tokens
    if platform == "gpu" and not is_dense:
        # cuDNN gives each answer a copy of the prompt, in a buffer of a fixed size.
        most_answers = math.ceil(ATTENTION_SPREAD[platform] * tokens / episode)
    prompts, answers = _mean_row(tokens, most_answers, groups, group_size, prompt, answer)
    count = math.ceil(round(groups * group_size / answers, ndigits=6))
    if is_dense:
        return Rows(count, answers, tokens * next_token_mixing_flops(arch, tokens, has_windows=False), DENSE_BACKWARD)
    if platform == "tpu":
        return Rows(count, answers, _splash_flops(arch, tokens, prompts, answers, prompt, answer), FUSED_BACKWARD)
    return Rows(count, answers, answers * mixing_flops(arch, episode), FUSED_BACKWARD)


def _splash_flops(arch: Architecture, tokens: int, prompts: float, answers: float, prompt: int, answer: int) -> float:
    """Returns the FLOPs of a row in which each prompt attends to itself, and each answer to its prompt and itself."""
    inputs = answer - 1
    of_prompt = mixing_flops(arch, prompt)
    of_answer = mixing_flops(arch, prompt + inputs) - of_prompt
    # In each pass, a query also gets about one block of masked keys. Only answers that share a prompt need the second.
    queries = tokens + (answers * inputs if answers > prompts else 0)
    of_masked_keys = next_token_mixing_flops(arch, min(SPLASH_BLOCK, tokens), has_windows=False)
    of_masked_keys -= next_token_mixing_flops(arch, 1)
    return prompts * of_prompt + answers * of_answer + queries * of_masked_keys


@lru_cache(maxsize=1024)
def _mean_row(tokens: int, most: int, groups: int, group_size: int, prompt: int, answer: int) -> tuple[float, float]:
    """Fills rows with up to `most` answers each, and returns their mean numbers of prompts and of answers."""
    # An answer's last token is only a target. A row has room for as many targets as tokens.
    inputs = answer - 1
    most = min(most, tokens // answer)
    total = groups * group_size
    prompts = packed = rows = 0
    while packed < total and rows < SAMPLED_ROWS:
        free, limit = tokens, min(total, packed + most)
        while packed < limit and free >= prompt + inputs:
            left_in_group = group_size - packed % group_size
            taken = min(left_in_group, limit - packed, (free - prompt) // inputs if inputs else group_size)
            prompts += 1
            packed += taken
            free -= prompt + taken * inputs
        rows += 1
    return prompts / rows, packed / rows
