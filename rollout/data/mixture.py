"""Draws prompts from named sources in the ratio of `data.weights`. The seed and the ticket alone decide each prompt."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from policy.base.episodes import Prompt
from policy.base.random_streams import Stream
from rollout.data.prompts import Prompts


@dataclass(frozen=True)
class _Fork:
    """Divides a sequence of tickets between two schedules. A schedule is another fork, or one source's name."""

    left: "Schedule"
    right: "Schedule"
    left_share: Fraction


type Schedule = _Fork | str


def schedule_for(weights: Mapping[str, float]) -> Schedule:
    """Returns the schedule that interleaves the sources evenly. The weights must be above 0."""
    # As a decimal, 0.3 is exactly three times 0.1.
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    heaviest_first = sorted(exact, key=lambda name: (-exact[name], name))
    if len(heaviest_first) == 1:
        return heaviest_first[0]
    # Two halves of nearly equal weight keep the heavy sources near the root, where their spacing is most even.
    left: dict[str, float] = {}
    right: dict[str, float] = {}
    left_weight = right_weight = Fraction(0)
    for name in heaviest_first:
        if left_weight <= right_weight:
            left[name] = weights[name]
            left_weight += exact[name]
        else:
            right[name] = weights[name]
            right_weight += exact[name]
    return _Fork(schedule_for(left), schedule_for(right), left_weight / (left_weight + right_weight))


def locate(schedule: Schedule, ticket: int) -> tuple[str, int]:
    """Returns the ticket's source, and how many earlier tickets that source has had.

    Of the first n tickets that reach a fork, n × `left_share` go left, rounded to the nearest whole number. So the
    ratio holds in every stretch of tickets, and no earlier ticket has to be looked at.
    """
    while isinstance(schedule, _Fork):
        went_left = _nearest(ticket * schedule.left_share)
        if _nearest((ticket + 1) * schedule.left_share) > went_left:
            schedule, ticket = schedule.left, went_left
        else:
            schedule, ticket = schedule.right, ticket - went_left
    return schedule, ticket


def _nearest(number: Fraction) -> int:
    """Rounds halves up. `round` takes them to the even number, which would space the tickets unevenly."""
    return int(number + Fraction(1, 2))


class Mixture:
    """The training prompts of a run with `data.weights`. Each source goes through its own rows at its own pace."""

    def __init__(self, prompts: Prompts, weights: Mapping[str, float]) -> None:
        """`weights` has an entry for each source to draw from."""
        self._schedule = schedule_for(weights)
        self._sources = {name: prompts.of_source(name) for name in weights}
        self._shuffles: dict[str, tuple[list[int], np.ndarray]] = {}
        """Each source's latest shuffle, with what it was seeded with."""

    def for_ticket(self, ticket: int, seed: int, draw: int = 0) -> Prompt:
        """Returns a ticket's prompt. A redraw stays within the ticket's source, so that it keeps the ratio."""
        name, earlier_tickets = locate(self._schedule, ticket)
        prompts = self._sources[name]
        if draw:
            return prompts.for_ticket(ticket, seed, draw)
        epoch, position = divmod(earlier_tickets, len(prompts))
        return prompts[self._shuffle(name, seed, epoch)[position]]

    def _shuffle(self, name: str, seed: int, epoch: int) -> np.ndarray:
        entropy = [seed, Stream.SOURCE_SHUFFLE, zlib.crc32(name.encode()), epoch]
        if name not in self._shuffles or self._shuffles[name][0] != entropy:
            self._shuffles[name] = entropy, np.random.default_rng(entropy).permutation(len(self._sources[name]))
        return self._shuffles[name][1]
