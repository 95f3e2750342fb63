"""Works out how long a step's tickets waited for slots, and how long they used them. It uses no Ray or clock.

An engine does not say when an answer gets its slot. But a sampler fills all its slots before it lets an answer wait,
and it serves the earlier step first. So both times follow from when each call to it began and ended.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Call:
    """One call to a sampler: for a whole group, or for one turn of an episode."""

    began: float
    ended: float
    answers: int
    tokens: int
    """The length of its longest answer. All of a call's slots count as in use until that one has ended."""


@dataclass(frozen=True)
class Draw:
    """What the driver saw of one draw of a ticket."""

    sampler: str
    episodes: int
    held_back_s: float
    """How long it waited at the driver for a sampler with room."""
    out_s: float
    """How long it was then with its sampler and any environment."""
    calls: Sequence[Call]


@dataclass(frozen=True)
class TicketUsage:
    slot_s: float
    """How long its group would be decoded for, if it had a sampler to itself."""
    environment_s: float = 0.0
    """How long its episodes were open and wanted no slot."""
    turns: float = 1.0
    """How often each of its episodes asked for a slot, on average."""


@dataclass(frozen=True)
class Usage:
    """What one step's tickets asked of the samplers and the scorers."""

    tickets: Sequence[TicketUsage]
    groups_at_once: float
    """How many groups one sampler's slots hold. It is at least 1, since a group never spans samplers."""
    wait_s: float
    """The time that the tickets waited for slots, at the driver and in the samplers, all added up."""
    token_s: float
    """The time that a token took in its slot."""
    scorers_s: float = 0.0
    """How long the scorers need for the step, if they all have work throughout."""
    score_latency_s: float = 0.0
    """How long a group takes to be scored, if the rewards are `async` and so score any number at once."""

    @property
    def sampler_s(self) -> float:
        """How long one sampler would need for the step, with all its slots in use."""
        return sum(ticket.slot_s for ticket in self.tickets) / self.groups_at_once


type _CallsBySampler = dict[str, list[Call]]


@dataclass
class _OpenStep:
    draws: dict[int, list[Draw]] = field(default_factory=lambda: defaultdict(list))
    scorers_s: float = 0.0
    score_latency_s: float = 0.0


class UsageMeter:
    def __init__(self, slots: int, max_lag: int) -> None:
        """`slots` is the number of answers that a sampler decodes at once."""
        self._slots = slots
        self._steps: dict[int, _OpenStep] = defaultdict(_OpenStep)
        self._evaluated: list[Draw] = []
        self._earlier: deque[_CallsBySampler] = deque(maxlen=2 * max_lag + 1)
        """The calls of the latest steps and of the evaluations between them, which the next step may have met."""

    def add_draw(self, step: int, ticket: int, draw: Draw) -> None:
        self._steps[step].draws[ticket].append(draw)

    def add_evaluation(self, draw: Draw) -> None:
        """Notes a draw that belongs to no step, but that may have kept a step's tickets from their slots."""
        self._evaluated.append(draw)

    def add_scoring(self, step: int, seconds: float, scorers: int, is_async: bool) -> None:
        """Notes how long one of `scorers` scorers took for a batch of the step's groups."""
        open_step = self._steps[step]
        if is_async:
            open_step.score_latency_s = max(open_step.score_latency_s, seconds)
        else:
            open_step.scorers_s += seconds / scorers

    def take(self, step: int) -> Usage:
        """Returns the usage of a step whose tickets are all done. Steps must be taken in order."""
        open_step = self._steps.pop(step)
        tickets = [draws for _, draws in sorted(open_step.draws.items())]
        draws = [draw for draws in tickets for draw in draws]
        episodes = draws[0].episodes
        slots_of_a_group = min(episodes, self._slots)

        in_slots_s = self._slot_seconds_of(draws)
        token_s = in_slots_s / max(1, sum(map(_tokens, draws)))
        queued_s = max(0.0, sum(map(_answer_seconds, draws)) - in_slots_s) / episodes
        return Usage(
            [
                TicketUsage(
                    slot_s=token_s * sum(map(_tokens, draws)) / slots_of_a_group,
                    environment_s=max(0.0, sum(draw.out_s - _answer_seconds(draw) / episodes for draw in draws)),
                    turns=max(1.0, sum(call.answers for draw in draws for call in draw.calls) / episodes),
                )
                for draws in tickets
            ],
            groups_at_once=self._slots / slots_of_a_group,
            wait_s=queued_s + sum(draw.held_back_s for draw in draws),
            token_s=token_s,
            scorers_s=open_step.scorers_s,
            score_latency_s=open_step.score_latency_s,
        )

    def _slot_seconds_of(self, draws: Sequence[Draw]) -> float:
        """Returns how much longer the slots were in use with these draws than with the earlier ones alone."""
        self._earlier.append(_by_sampler(self._evaluated))
        self._evaluated = []
        own = _by_sampler(draws)
        seconds = 0.0
        for sampler, calls in own.items():
            began = min(call.began for call in calls)
            ahead = [call for step in self._earlier for call in step.get(sampler, ()) if call.ended > began]
            seconds += _slot_seconds([*ahead, *calls], self._slots) - _slot_seconds(ahead, self._slots)
        self._earlier.append(own)
        return max(0.0, seconds)


def _by_sampler(draws: Iterable[Draw]) -> _CallsBySampler:
    calls: _CallsBySampler = defaultdict(list)
    for draw in draws:
        calls[draw.sampler] += draw.calls
    return calls


def _slot_seconds(calls: Sequence[Call], slots: int) -> float:
    """Adds up, over time, the number of one sampler's slots that these calls keep in use."""
    changes = [(call.began, call.answers) for call in calls] + [(call.ended, -call.answers) for call in calls]
    seconds, answers, counted_until = 0.0, 0, 0.0
    for at, change in sorted(changes):
        seconds += min(answers, slots) * (at - counted_until)
        answers += change
        counted_until = at
    return seconds


def _answer_seconds(draw: Draw) -> float:
    """Returns the time that the draw's answers spent with the sampler, in a slot or waiting for one, added up."""
    return sum(call.answers * (call.ended - call.began) for call in draw.calls)


def _tokens(draw: Draw) -> int:
    return sum(call.answers * call.tokens for call in draw.calls)
