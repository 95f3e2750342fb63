"""Assigns the rows of the embedded engine's caches to answers, and chooses which answers are decoded next.

This is bookkeeping on the host. Nothing here runs on a device.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from policy.base.episodes import Finish, Tokens
from policy.base.routing import Choices
from rollout.engines.embedded.decoding import Tile
from rollout.engines.embedded.kv_cache import Places
from rollout.engines.embedded.tiling import Tiling
from rollout.engines.interface import Output, Request


@dataclass
class Answer:
    """A request that is being decoded."""

    request: Request
    slot: int
    """Its row in the cache of answers."""
    prompt: int
    """Its prompt's row in the cache of prompts."""
    member: int
    """Its number among the answers that share that row."""
    uniforms: np.ndarray
    """The random numbers for all its draws, two for each token."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routing: list[Choices] = field(default_factory=list)
    """The experts of the tokens that have been computed, in pieces. It is empty if they were not asked for."""

    @property
    def length(self) -> int:
        return len(self.request.sampled) + len(self.tokens)

    def output(self, finish: Finish | None) -> Output:
        routing = np.concatenate(self.routing) if finish and self.routing else None
        return Output(self.request.id, tuple(self.tokens), tuple(self.logprobs), finish, routing)


class Slots:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self.live: dict[int, Answer] = {}
        """The answers that are being decoded, by their slots. The oldest comes first."""
        self._prompts: list[Tokens | None] = [None] * tiling.prompts
        self._members_of: list[set[int]] = [set() for _ in self._prompts]

    def admit(self, request: Request) -> tuple[Answer, bool] | None:
        """Gives the request a slot, and returns its answer and whether its prompt has yet to be cached.

        It returns None if there is no room.
        """
        tiling = self._tiling
        if len(self.live) == tiling.slots:
            return None
        rows = range(tiling.prompts)
        with_this_prompt = [
            row for row in rows if self._prompts[row] == request.prompt and len(self._members_of[row]) < tiling.members
        ]
        usable = with_this_prompt or [row for row in rows if not self._members_of[row]]
        if not usable:
            return None
        row = usable[0]
        slot = next(slot for slot in range(tiling.slots) if slot not in self.live)
        member = min(set(range(tiling.members)) - self._members_of[row])
        self._prompts[row] = request.prompt
        self._members_of[row].add(member)
        # The last burst may read past the answer's end.
        draws = (request.sampling.max_new_tokens + tiling.burst, 2)
        uniforms = np.random.default_rng(request.seed).random(draws, np.float32)
        self.live[slot] = Answer(request, slot, row, member, uniforms)
        return self.live[slot], not with_this_prompt

    def release(self, answer: Answer) -> None:
        del self.live[answer.slot]
        self._members_of[answer.prompt].remove(answer.member)

    def next_tile(self) -> tuple[dict[int, Answer], int, int]:
        """Returns the answers to decode next, by their rows in the tile, and the tile's width and span."""
        tiling = self._tiling
        by_span = defaultdict(list)
        for answer in self.live.values():
            by_span[self._span_for(answer)].append(answer)
        if tiling.repeatable:
            # The fullest tile goes first. Among equals it is the shortest, whose answers then catch up with the others.
            (width,) = tiling.widths
            span = max(sorted(by_span), key=lambda span: min(width, len(by_span[span])))
            # The shortest answers go first, so that all end together and no tile runs half empty for long.
            chosen = sorted(by_span[span], key=lambda answer: answer.length)[:width]
            return dict(enumerate(chosen)), width, span
        width = next(width for width in tiling.widths if width >= len(self.live))
        by_row = dict(self.live) if tiling.in_place(width) else dict(enumerate(self.live.values()))
        return by_row, width, max(by_span)

    def describe(self, answers: dict[int, Answer], width: int) -> Tile:
        """Returns the arrays that the decoding program takes for these answers. The tile's other rows are idle."""
        tile = self._idle_tile(width)
        for row, answer in answers.items():
            request, done = answer.request, answer.length
            tile.places.slot[row] = answer.slot
            tile.places.prompt[row] = answer.prompt
            tile.places.member[row] = answer.member
            tile.places.prompt_length[row] = len(request.prompt) - 1
            tile.token[row] = (answer.tokens or request.sampled or request.prompt)[-1]
            tile.length[row] = done
            tile.left[row] = request.sampling.max_new_tokens - done
            tile.temperature[row] = request.sampling.temperature
            tile.top_k[row] = request.sampling.top_k
            tile.top_p[row] = request.sampling.top_p
            tile.uniforms[row] = answer.uniforms[done : done + self._tiling.burst]
        return tile

    def _span_for(self, answer: Answer) -> int:
        """Returns the shortest span that covers the answer's prompt, and the answer itself after one more burst."""
        after_burst = min(answer.length + self._tiling.burst, answer.request.sampling.max_new_tokens)
        needed = max(after_burst, len(answer.request.prompt) - 1)
        return next(span for span in self._tiling.spans if span >= needed)

    def _idle_tile(self, width: int) -> Tile:
        tiling = self._tiling
        # Idle rows point past the ends of the caches, so that what they write is dropped.
        places = Places(
            slot=np.arange(width, dtype=np.int32) + tiling.slots,
            prompt=np.full(width, tiling.prompts, np.int32),
            member=np.zeros(width, np.int32),
            prompt_length=np.zeros(width, np.int32),
        )
        return Tile(
            places=places,
            token=np.zeros(width, np.int32),
            length=np.zeros(width, np.int32),
            left=np.zeros(width, np.int32),
            temperature=np.ones(width, np.float32),
            top_k=np.zeros(width, np.int32),
            top_p=np.ones(width, np.float32),
            uniforms=np.zeros((width, tiling.burst, 2), np.float32),
        )
