"""Estimates how long a step that has been measured would have taken with another number of samplers."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from actors.usage import Usage


@dataclass(frozen=True)
class MeasuredStep:
    usage: Usage
    seconds: float
    sampling_s: float
    """How long the loop waited for the step's last group to be sampled."""
    scoring_s: float
    """How long it then waited for the scorers."""
    max_lag: int
    most_open_groups: int | None = None
    """How many groups the environments have room for, in a run that has any."""

    @property
    def learner_s(self) -> float:
        """The rest of the step: learning, the weight sync and saving. No number of samplers shortens it."""
        return max(0.0, self.seconds - self.sampling_s - self.scoring_s)


def estimate_seconds(step: MeasuredStep, samplers: int, length: float = 1.0) -> float:
    """Returns the time of such a step with this many samplers, if its answers were `length` times as long.

    It assumes that a token takes as long as it did, however many samplers there are and however full they are.
    """
    usage, tickets = step.usage, step.usage.tickets
    decoding = [length * ticket.slot_s for ticket in tickets]
    alone = [seconds + ticket.environment_s for seconds, ticket in zip(decoding, tickets, strict=True)]

    sampled_s = 0.0
    starts = _starts(decoding, round(samplers * usage.groups_at_once))
    for ticket, start, decoding_s, alone_s in zip(tickets, starts, decoding, alone, strict=True):
        # A first turn waits only for the first turns of those ahead of it, and the last turn for all of theirs.
        sampled_s = max(sampled_s, start / ticket.turns + alone_s, start + decoding_s)

    # No step is shorter than its work for any one role.
    work = [step.learner_s, length * usage.sampler_s / samplers, usage.scorers_s]
    if step.most_open_groups:
        work.append(sum(alone) / step.most_open_groups)
        openings = _starts(alone, step.most_open_groups)
        sampled_s = max(sampled_s, *(start + seconds for start, seconds in zip(openings, alone, strict=True)))

    # From its first ticket to its new weights, a step overlaps with at most `max_lag` others.
    scored_s = max(sampled_s + usage.score_latency_s, min(alone) + usage.scorers_s)
    return max(*work, (scored_s + step.learner_s) / (step.max_lag + 1))


def _starts(durations: Sequence[float], places: int) -> list[float]:
    """Returns when each piece of work would start, if each in turn took the first of the places to become free."""
    free_at = [0.0] * min(places, len(durations))
    return [heapq.heapreplace(free_at, free_at[0] + seconds) for seconds in durations]
