"""Keeps track of which tickets may start, which are out and which are done. It uses no Ray or clock."""

import heapq
from collections import deque
from dataclasses import dataclass, replace

from actors.usage import Usage
from policy.base.episodes import Group


@dataclass(frozen=True)
class Ticket:
    number: int
    evaluates: int | None = None
    """The version that the ticket evaluates, or None if it is for training."""

    def __str__(self) -> str:
        if self.evaluates is None:
            return f"ticket {self.number}"
        return f"ticket {self.number} of evaluation {self.evaluates}"


@dataclass(frozen=True)
class Collected:
    groups: list[Group]
    """The scored groups, in ticket order."""
    sampling_s: float
    """How long the caller waited for the last group to be sampled."""
    scoring_s: float
    """How long it then waited for the last group to be scored."""
    busy_s: float | None
    """How long any sampler has had work since the last collection. It is None in the fused placement."""
    usage: Usage | None = None
    """How long a step's tickets waited for slots, and used them. It is None for an evaluation."""
    teaching_s: float | None = None
    """How long the caller waited for the teacher after the last group was scored. It is None without a teacher."""


class Ledger:
    def __init__(self, *, start: int, steps: int, prompts_per_step: int, max_lag: int, max_draws: int = 1) -> None:
        """`start` is the number of steps that are already learned."""
        self.max_lag = max_lag
        self._per_step = prompts_per_step
        self._next = start * prompts_per_step
        self._end = steps * prompts_per_step
        self._evaluation: deque[Ticket] = deque()
        self._returned: list[int] = []
        """A heap of the training tickets that have been handed back."""
        self._out: set[Ticket] = set()
        self._done: dict[Ticket, Group] = {}
        self._max_draws = max_draws
        self._discarded: dict[Ticket, tuple[float, ...]] = {}
        """For each ticket that is being drawn again, the one reward that each of its earlier groups had."""

    def tickets_of(self, step: int) -> list[Ticket]:
        return [Ticket(number) for number in range((step - 1) * self._per_step, step * self._per_step)]

    def step_of(self, ticket: Ticket) -> int:
        return ticket.number // self._per_step + 1

    def version_for(self, ticket: Ticket) -> int:
        """Returns the oldest version that the ticket may start on."""
        return self.step_of(ticket) - 1 - self.max_lag if ticket.evaluates is None else ticket.evaluates

    def draw_of(self, ticket: Ticket) -> int:
        """Returns the number of the ticket's current draw, from 0."""
        return len(self._discarded.get(ticket, ()))

    def open_evaluation(self, version: int, prompts: int) -> list[Ticket]:
        tickets = [Ticket(number, evaluates=version) for number in range(prompts)]
        self._evaluation += tickets
        return tickets

    @property
    def is_evaluation_next(self) -> bool:
        return bool(self._evaluation)

    def steps_before(self, ticket: Ticket) -> int:
        """Returns the number of steps that count as finished for the ticket's rewards."""
        return self.step_of(ticket) - 1 if ticket.evaluates is None else ticket.evaluates

    def due(self, version: int) -> int:
        """Returns how many tickets wait for a sampler, once this version is on offer."""
        allowed = min(self._end, (version + 1 + self.max_lag) * self._per_step)
        return len(self._evaluation) + len(self._returned) + max(0, allowed - self._next)

    def issue(self, version: int) -> Ticket | None:
        """Returns the next ticket that may start on this version. Evaluation goes first, as the loop waits for it."""
        if self._evaluation and self._evaluation[0].evaluates == version:
            ticket = self._evaluation.popleft()
        elif self._returned and version >= self.version_for(Ticket(self._returned[0])):
            ticket = Ticket(heapq.heappop(self._returned))
        elif self._next < self._end and version >= self.version_for(Ticket(self._next)):
            ticket = Ticket(self._next)
            self._next += 1
        else:
            return None
        self._out.add(ticket)
        return ticket

    def hand_back(self, ticket: Ticket) -> None:
        """Takes back a ticket that is out. It will be issued again before any new one."""
        self._out.remove(ticket)
        if ticket.evaluates is None:
            heapq.heappush(self._returned, ticket.number)
        else:
            self._evaluation.append(ticket)

    def accept(self, ticket: Ticket, group: Group) -> None:
        """Takes the result of a ticket that is out. A group with nothing to learn from may be drawn again."""
        discarded = self._discarded.pop(ticket, ())
        rewards = {episode.reward for episode in group.episodes if episode.reward is not None}
        # A group in which a reward failed is kept, because another draw would hide the failure.
        is_flat = len(rewards) == 1 and not group.failures
        if is_flat and ticket.evaluates is None and len(discarded) + 1 < self._max_draws:
            self.hand_back(ticket)
            self._discarded[ticket] = (*discarded, *rewards)
        else:
            self._out.remove(ticket)
            self._done[ticket] = replace(group, discarded=discarded)

    def is_done(self, ticket: Ticket) -> bool:
        return ticket in self._done

    def peek(self, tickets: list[Ticket]) -> list[Group]:
        """Returns the groups of tickets that are done, and leaves them to be taken later."""
        return [self._done[ticket] for ticket in tickets]

    def take(self, tickets: list[Ticket]) -> list[Group]:
        return [self._done.pop(ticket) for ticket in tickets]
