"""Chooses the steps whose answers the report keeps: those at which the reward moved, and others at even distances."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from paceline.report.series import Rows, rows_with
from policy.base.metric_names import Metric

MOST_EVEN_STEPS = 32
MOST_MOVES = 8
"""The runs in a comparison divide this between them, since each of them keeps the steps of all their moves."""
NOISE_FACTOR = 4
"""A move counts if it explains more squared error than this many times the noise's variance × log(steps).

The Bayesian information criterion would have 2 here, with which noise alone often gives a move.
"""


@dataclass(frozen=True)
class Move:
    """A change in the level of the reward, between two neighbouring steps."""

    before: int
    after: int
    has_risen: bool


def kept_steps(runs: Sequence[Rows]) -> list[dict[int, str]]:
    """Returns the steps to keep of each run, in order, each with a few words if its reward moved there."""
    moves = [reward_moves(rows, max(1, MOST_MOVES // len(runs))) for rows in runs]
    around_moves = {step for of_run in moves for move in of_run for step in (move.before, move.after)}
    kept = []
    for rows, own_moves in zip(runs, moves, strict=True):
        steps = [row["step"] for row in rows if Metric.REWARD in row or Metric.STEP_TIME in row]
        chosen = _evenly_spaced(steps) | around_moves.intersection(steps)
        notes = {move.after: "reward rose" if move.has_risen else "reward fell" for move in own_moves}
        kept.append({step: notes.get(step, "") for step in sorted(chosen)})
    return kept


def _evenly_spaced(steps: Sequence[int]) -> set[int]:
    """The distance is a power of two, so a shorter run has all the steps that a longer one keeps in its range."""
    distance = 1
    while len(steps) > distance * MOST_EVEN_STEPS:
        distance *= 2
    return {*steps[:1], *steps[distance - 1 :: distance], *steps[-1:]}


def reward_moves(rows: Rows, most: int) -> list[Move]:
    """Returns up to `most` of the largest changes in the reward's level, leaving out those that noise explains."""
    rows = rows_with(rows, Metric.REWARD)
    rewards = [row[Metric.REWARD] for row in rows]
    if len(rewards) < 2:
        return []
    # Differences between neighbours measure the noise, and hardly notice a trend or a few jumps (von Neumann 1941).
    variance = fmean((after - before) * (after - before) for before, after in pairwise(rewards)) / 2
    noise = NOISE_FACTOR * variance * math.log(len(rewards))
    starts = _starts_of_levels(rewards, most + 1, noise)
    means = [fmean(rewards[start:end]) for start, end in pairwise([*starts, len(rewards)])]
    return [
        Move(rows[start - 1]["step"], rows[start]["step"], has_risen=after > before)
        for start, (before, after) in zip(starts[1:], pairwise(means), strict=True)
    ]


def _starts_of_levels(values: Sequence[float], most: int, noise: float) -> list[int]:
    """Cuts the values into at most `most` stretches of about one level each, and returns where they start.

    Each value begins as a stretch of its own. The two neighbours whose merging adds the least squared error are merged
    (Ward's criterion), until few enough are left and any merge would add more than `noise`. So a spike of one step
    stands out as well as a lasting change does.
    """
    end_of = {start: start + 1 for start in range(len(values))}
    start_of = {end: start for start, end in end_of.items()}
    mean_of = dict(enumerate(values))

    def merge_at(middle: int) -> tuple[float, int, int, int]:
        start, end = start_of[middle], end_of[middle]
        difference = mean_of[start] - mean_of[middle]
        return difference * difference * (middle - start) * (end - middle) / (end - start), start, middle, end

    merges = sorted(merge_at(middle) for middle in range(1, len(values)))
    while merges:
        error, start, middle, end = heapq.heappop(merges)
        is_outdated = end_of.get(start) != middle or end_of.get(middle) != end
        if is_outdated:
            continue
        if len(end_of) <= most and error > noise:
            break
        mean_of[start] += (mean_of[middle] - mean_of[start]) * (end - middle) / (end - start)
        del end_of[middle], start_of[middle]
        end_of[start], start_of[end] = end, start
        for edge in (start, end):
            if 0 < edge < len(values):
                heapq.heappush(merges, merge_at(edge))
    return sorted(end_of)
