"""Decides after each step how many samplers a run should have. It uses no Ray or clock.

It aims at the fewest samplers with which a step is nearly as short as with the most that are allowed. It grows soon
and shrinks late, and a run between the two thresholds is left alone.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from actors.step_estimate import MeasuredStep, estimate_seconds

TOO_SLOW = 1.10
"""Samplers are added once a step takes this many times as long as it could."""
FAST_ENOUGH = 1.05
HEADROOM = 1.2
"""A number of samplers is enough if a step is `FAST_ENOUGH` with it, even with answers `HEADROOM` times as long."""
STEPS_TO_GROW = 2
STEPS_TO_SHRINK = 5
"""This many steps in a row must agree. The first step compiles, and any one step may have unusual prompts."""
MOST_STEPS_TO_SHRINK = 160
REGRET_STEPS = 20
"""If samplers are needed again within this many steps after some have left, it takes twice as many steps to shrink."""
LEAST_GAIN = 0.25
SLOWER_TOKENS = 1.25
"""New samplers share something with the old ones, such as a machine's cores, if a token takes `SLOWER_TOKENS` times as
long as before, and they add less than the fraction `LEAST_GAIN` of what they should."""
STEPS_TO_RETRY = 100
"""After samplers have added nothing, no more are tried for this many steps."""


@dataclass(frozen=True)
class Situation:
    samplers: int
    """How many the run has asked for."""
    ready: int
    start_s: float
    """How long the latest sampler took to get its host and start."""
    steps_left: int


@dataclass(frozen=True)
class Decision:
    samplers: int
    reason: str


@dataclass(frozen=True)
class _Judged:
    step: MeasuredStep
    enough: int
    """The fewest samplers that would have been enough for it."""


@dataclass
class _Trial:
    """A growth whose effect has yet to be measured."""

    samplers_before: int
    token_s_before: float
    steps_with_all: int = 0


class ScalingPolicy:
    def __init__(self, counts: Sequence[int]) -> None:
        """`counts` are the numbers of samplers that the run may have, in ascending order."""
        self._counts = counts
        self._latest: deque[_Judged] = deque(maxlen=STEPS_TO_GROW)
        self._spare: deque[tuple[float, int]] = deque()
        """The latest steps in a row for which fewer samplers were enough, each with its time and that number."""
        self._steps_to_shrink = STEPS_TO_SHRINK
        self._steps_seen = 0
        self._shrank_at: int | None = None
        self._may_grow_from = 0
        self._trial: _Trial | None = None

    def decide(self, step: MeasuredStep, situation: Situation) -> Decision | None:
        """Takes in the step that has just ended. Returns None if the number of samplers should stay as it is."""
        self._steps_seen += 1
        self._latest.append(_Judged(step, self._enough_for(step)))
        decision = self._undo_useless_growth(situation) or self._grow(situation) or self._shrink(situation)
        if decision:
            self._spare.clear()
        return decision

    def _enough_for(self, step: MeasuredStep) -> int:
        limits = {length: FAST_ENOUGH * estimate_seconds(step, self._counts[-1], length) for length in (1, HEADROOM)}

        def is_enough(samplers: int) -> bool:
            return all(estimate_seconds(step, samplers, length) <= limit for length, limit in limits.items())

        return self._counts[bisect_left(self._counts, True, key=is_enough)]

    def _grow(self, situation: Situation) -> Decision | None:
        if len(self._latest) < STEPS_TO_GROW or self._steps_seen < self._may_grow_from:
            return None
        steps = [judged.step for judged in self._latest]
        wanted = min(judged.enough for judged in self._latest)
        if wanted <= situation.samplers:
            return None
        savings = []
        for step in steps:
            present_s, best_s = (estimate_seconds(step, count) for count in (situation.samplers, self._counts[-1]))
            if present_s < TOO_SLOW * best_s:
                return None
            savings.append(present_s - best_s)

        # Whatever the estimate says, samplers save no more than tickets waited for them, or the loop for the tickets.
        seconds = sum(step.seconds for step in steps)
        sampling_s, wait_s = sum(step.sampling_s for step in steps), sum(step.usage.wait_s for step in steps)
        if seconds < TOO_SLOW * (seconds - min(sum(savings), sampling_s, wait_s)):
            return None
        if situation.steps_left * seconds / len(steps) <= situation.start_s:
            return None

        if self._shrank_at is not None and self._steps_seen - self._shrank_at <= REGRET_STEPS:
            self._steps_to_shrink = min(2 * self._steps_to_shrink, MOST_STEPS_TO_SHRINK)
        self._shrank_at = None
        self._trial = self._trial or _Trial(situation.samplers, max(step.usage.token_s for step in steps))
        self._trial.steps_with_all = 0
        mean_wait_s = wait_s / sum(len(step.usage.tickets) for step in steps)
        return Decision(
            wanted,
            f"prompts waited {mean_wait_s:.1f} s for a slot, and the learner waited for answers for "
            f"{sampling_s / seconds:.0%} of a step",
        )

    def _shrink(self, situation: Situation) -> Decision | None:
        step, enough = self._latest[-1].step, self._latest[-1].enough
        if enough >= situation.samplers:
            self._spare.clear()
            return None
        self._spare.append((step.seconds, enough))
        # Samplers are kept for at least as long as it would take to get them back.
        if len(self._spare) < self._steps_to_shrink or sum(seconds for seconds, _ in self._spare) < situation.start_s:
            return None
        self._shrank_at = self._steps_seen
        self._trial = None
        in_use = min(1, step.usage.sampler_s / (max(1, situation.ready) * step.seconds))
        return Decision(
            max(enough for _, enough in self._spare),
            f"{in_use:.0%} of the slots are in use, and fewer samplers would have done for {len(self._spare)} steps",
        )

    def _undo_useless_growth(self, situation: Situation) -> Decision | None:
        trial = self._trial
        if not trial or situation.ready < situation.samplers:
            return None
        trial.steps_with_all += 1
        # The samplers came during the first of these steps, and the next `max_lag` may have begun without them.
        if trial.steps_with_all <= self._latest[-1].step.max_lag + STEPS_TO_GROW:
            return None
        self._trial = None
        token_s = min(judged.step.usage.token_s for judged in self._latest)
        if token_s <= SLOWER_TOKENS * trial.token_s_before:
            return None
        growth = situation.samplers / trial.samplers_before
        if growth * trial.token_s_before / token_s - 1 >= LEAST_GAIN * (growth - 1):
            return None
        self._may_grow_from = self._steps_seen + STEPS_TO_RETRY
        return Decision(
            trial.samplers_before,
            f"the new samplers added little, because a token now takes {1000 * token_s:.1f} ms where it took "
            f"{1000 * trial.token_s_before:.1f}. No more are tried for {STEPS_TO_RETRY} steps",
        )
