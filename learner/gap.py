"""Checks that the sampler's logprobs are the learner's, for the same version of the weights.

A wrong layout of the weights shows in the mean over all tokens. A wrong attention kernel may show only at late
positions, and a fault in resuming an answer only in the few answers that were resumed. So the check also looks at the
tokens that follow a weight swap, at every range of positions, and at every stretch of each answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from learner.examples import Example
from policy.base.metric_names import Metric

OUTLIER = 10
"""In a part of the step, a token counts for at most this many times the limit. In bfloat16 a few are always far off."""
ALLOWANCE = 32
"""A part of the step is over the limit only if its gaps exceed it by this many times the limit in all. That keeps the
rounding errors of a handful of tokens from stopping a run."""
ONE_ANSWER = 3
"""The limit is this many times as high within a single answer, since some texts magnify rounding errors."""


@dataclass(frozen=True)
class Compared:
    """Tokens of one episode, on which the sampler and the learner used the same version."""

    ticket: int
    positions: Int[np.ndarray, " tokens"]
    """The position of each token, counted from the start of the prompt."""
    gaps: Float[np.ndarray, " tokens"]
    """The absolute difference between the two logprobs."""
    after_swap: Bool[np.ndarray, " tokens"]
    """Whether the answer had begun on an earlier version."""


class Excess(NamedTuple):
    """The range of a sequence whose sum is the largest."""

    total: float
    start: int
    stop: int


def compare(example: Example, version: int) -> Compared:
    """Compares the tokens that `version` sampled. The learner must have measured the example with that version."""
    episode = example.episode
    sampled = [segment for segment in episode.segments if segment.version is not None]
    (chosen,) = np.nonzero(np.repeat([one.version == version for one in sampled], [one.length for one in sampled]))
    return Compared(
        ticket=example.group.ticket,
        positions=len(example.prompt) + np.flatnonzero(episode.mask)[chosen],
        gaps=_gaps(example)[chosen],
        after_swap=np.full(len(chosen), version != episode.version),
    )


def suspicion(example: Example, limit: float) -> float:
    """Returns how far the worst stretch of an answer is over the limit, whichever version measured it."""
    gaps = np.nan_to_num(_gaps(example), nan=np.inf, posinf=np.inf)
    return _largest_sum(_over(gaps, limit)).total


def gap_metrics(compared: Sequence[Compared]) -> dict[str, float]:
    tokens = sum(len(one.gaps) for one in compared)
    total = sum(float(one.gaps.sum()) for one in compared)
    return {Metric.CHECKED_GAP: total / max(1, tokens), Metric.CHECKED_TOKENS: tokens}


def find_disagreement(compared: Sequence[Compared], limit: float) -> str | None:
    """Says where the gap is over the limit, as in "0.7 at positions 600 to 639". Returns None if it is nowhere."""
    compared = [one for one in compared if len(one.gaps)]
    if not compared:
        return None
    gaps = np.concatenate([one.gaps for one in compared])
    # The comparison is negated so that NaN fails too.
    if not gaps.mean() <= limit:
        return f"{gaps.mean():.3g} over the {len(gaps):,} tokens that were checked"

    resumed = gaps[np.concatenate([one.after_swap for one in compared])]
    if _over(resumed, limit).sum() > ALLOWANCE:
        return f"{resumed.mean():.3g} over the {len(resumed):,} tokens that followed a weight swap"

    positions = np.concatenate([one.positions for one in compared])
    worst = _largest_sum(np.bincount(positions, weights=_over(gaps, limit)))
    if worst.total > ALLOWANCE:
        within = (positions >= worst.start) & (positions < worst.stop)
        return f"{gaps[within].mean():.3g} at positions {positions[within].min():,} to {positions[within].max():,}"

    for one in compared:
        worst = _largest_sum(_over(one.gaps, ONE_ANSWER * limit))
        if worst.total > ALLOWANCE:
            first, last = one.positions[worst.start], one.positions[worst.stop - 1]
            mean = one.gaps[worst.start : worst.stop].mean()
            return f"{mean:.3g} at positions {first:,} to {last:,} of an answer to ticket {one.ticket}"
    return None


def _gaps(example: Example) -> Float[np.ndarray, " tokens"]:
    assert example.measured is not None
    return np.abs(example.measured - np.asarray(example.episode.logprobs, np.float64)[example.episode.mask])


def _over(gaps: Float[np.ndarray, " tokens"], limit: float) -> Float[np.ndarray, " tokens"]:
    """Returns how far each gap is over the limit, in multiples of the limit. It is negative for a gap under it."""
    return np.minimum(gaps / limit, OUTLIER) - 1


def _largest_sum(values: Float[np.ndarray, " count"]) -> Excess:
    """Returns the range with the largest sum.

    As in Page's cumulative sum (1954), that range ends where the running total is furthest above its earlier low.
    """
    running = np.concatenate([[0], np.cumsum(values)])
    stop = int(np.argmax(running - np.minimum.accumulate(running)))
    start = int(np.argmin(running[: stop + 1]))
    return Excess(float(running[stop] - running[start]), start, stop)
