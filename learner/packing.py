"""Packs episodes into rows of one fixed shape. A prompt is written once for all its answers in a row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, groupby
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from learner.examples import Example
from policy.attention import RowShape, Spans
from policy.base.routing import Choices


class Targets(NamedTuple):
    """The sampled tokens of each row, moved to its front so that the output head skips the rest."""

    source: Int[Any, "rows tokens"]
    """Where in the row the hidden state that predicts this token lies."""
    token: Int[Any, "rows tokens"]
    sampler_logprob: Float[Any, "rows tokens"]
    advantage: Float[Any, "rows tokens"]
    factor: Float[Any, "rows tokens"]
    episode: Int[Any, "rows tokens"]
    """The number of the token's episode within the row."""
    real: Bool[Any, "rows tokens"]
    old: Float[Any, "rows tokens"]
    """The token's log π_old. NaN means that π_old is the learner's current policy."""


class MicroBatch(NamedTuple):
    tokens: Int[Any, "rows tokens"]
    positions: Int[Any, "rows tokens"]
    spans: Spans
    targets: Targets
    routing: Int[Any, "rows tokens layers chosen"] | None = None
    """The experts that the sampler chose for each token, if they are replayed."""


def pack(
    examples: Iterable[Example], shape: RowShape, rows: int, unrouted: Choices | None = None
) -> Iterator[MicroBatch]:
    """Yields micro-batches of `rows` rows, which hold the examples in the order given.

    A group that does not fit goes on in the next row, with its prompt repeated. `unrouted` is the routing of an empty
    row. Without it, the examples' routing is left out.
    """
    for filled in batched(_fill_rows(examples, shape, unrouted), rows):
        padded = [*filled, *(_Row(shape, unrouted) for _ in range(rows - len(filled)))]
        yield jax.tree.map(lambda *columns: np.stack(columns), *(row.arrays for row in padded))


def unpack(examples: Iterable[Example], logprobs: Float[np.ndarray, " targets"]) -> list[Example]:
    """Returns the examples, each with its own part of `logprobs`, which are those of the rows' real targets.

    If only the first rows were computed, it returns only the examples in them.
    """
    unpacked = []
    start = 0
    for example in examples:
        if start == len(logprobs):
            break
        stop = start + example.episode.sampled_length
        unpacked.append(replace(example, measured=logprobs[start:stop]))
        start = stop
    return unpacked


def tighten(examples: Iterable[Example], shape: RowShape) -> Iterator[Example]:
    """Reorders the examples to leave less padding. Within each group, the longest answer that still fits is next."""
    room = _Room(shape)
    for _, group in groupby(examples, lambda example: id(example.group)):
        left = sorted(group, key=lambda example: -len(example.episode.tokens))
        while left:
            at = next((index for index, example in enumerate(left) if room.fits(example)), None)
            if at is None:
                room = _Room(shape)
                at = 0
            room.add(left[at])
            yield left.pop(at)


def empty_row(shape: RowShape, unrouted: Choices | None = None) -> MicroBatch:
    def per_token(dtype: type) -> np.ndarray:
        return np.zeros(shape.tokens, dtype)

    return MicroBatch(
        tokens=per_token(np.int32),
        positions=per_token(np.int32),
        spans=Spans(*np.zeros((len(Spans._fields), shape.episodes), np.int32)),
        targets=Targets(
            source=per_token(np.int32),
            token=per_token(np.int32),
            sampler_logprob=per_token(np.float32),
            advantage=per_token(np.float32),
            factor=per_token(np.float32),
            episode=per_token(np.int32),
            real=per_token(np.bool_),
            old=per_token(np.float32),
        ),
        routing=None if unrouted is None else unrouted.copy(),
    )


def _fill_rows(examples: Iterable[Example], shape: RowShape, unrouted: Choices | None) -> Iterator["_Row"]:
    row = _Row(shape, unrouted)
    for example in examples:
        if not row.fits(example):
            yield row
            row = _Row(shape, unrouted)
        row.add(example)
    if row.episodes:
        yield row


class _Room:
    """Counts how much of a row is taken."""

    def __init__(self, shape: RowShape) -> None:
        self.shape = shape
        self.tokens = self.targets = self.episodes = self.group_tokens = 0
        self.last: Example | None = None

    def fits(self, example: Example) -> bool:
        limits = self.shape.tokens, self.shape.tokens, self.shape.episodes, self.shape.longest_group
        return all(taken <= limit for taken, limit in zip(self._with(example), limits, strict=True))

    def add(self, example: Example) -> None:
        self.tokens, self.targets, self.episodes, self.group_tokens = self._with(example)
        self.last = example

    def has_prompt_of(self, example: Example) -> bool:
        """Returns whether the example can share the row's last prompt. A `reset` may give each episode its own."""
        return self.last is not None and example.group is self.last.group and example.prompt == self.last.prompt

    def _with(self, example: Example) -> tuple[int, int, int, int]:
        """Returns the row's counts with the example: its tokens, targets and episodes, and its last group's tokens."""
        prompt, answer = len(example.prompt), len(example.episode.tokens)
        new_prompt = 0 if self.has_prompt_of(example) else prompt
        # An answer's last token predicts nothing, so it is a target only.
        tokens = self.tokens + new_prompt + answer - 1
        targets = self.targets + example.episode.sampled_length
        group_tokens = (new_prompt or self.group_tokens) + answer - 1
        return tokens, targets, self.episodes + 1, group_tokens


class _Row(_Room):
    """Fills the arrays of one row."""

    def __init__(self, shape: RowShape, unrouted: Choices | None) -> None:
        super().__init__(shape)
        self.prompt_start = 0
        self.arrays = empty_row(shape, unrouted)

    def add(self, example: Example) -> None:
        prompt, answer = example.prompt, example.episode.tokens
        routing = example.episode.routing
        start = self.tokens
        length = len(answer) - 1
        if not self.has_prompt_of(example):
            self.prompt_start = start
            self._write(prompt, start, position=0, choices=routing.prompt if routing else None)
            start += len(prompt)
        self._write(answer[:-1], start, position=len(prompt), choices=routing.answer if routing else None)
        for column, value in zip(self.arrays.spans, (self.prompt_start, len(prompt), start, length), strict=True):
            column[self.episodes] = value

        # What the environment wrote is read like the prompt, and is no target.
        is_sampled = example.episode.mask
        targets = Targets(
            source=np.append(self.prompt_start + len(prompt) - 1, np.arange(start, start + length))[is_sampled],
            token=np.asarray(answer)[is_sampled],
            sampler_logprob=np.asarray(example.episode.logprobs)[is_sampled],
            advantage=example.token_advantages,
            factor=example.factor,
            episode=self.episodes,
            real=True,
            old=np.nan if example.measured is None else example.measured,
        )
        for column, values in zip(self.arrays.targets, targets, strict=True):
            column[self.targets : self.targets + len(targets.token)] = values
        super().add(example)

    def _write(self, tokens: Sequence[int], start: int, position: int, choices: Choices | None) -> None:
        self.arrays.tokens[start : start + len(tokens)] = tokens
        self.arrays.positions[start : start + len(tokens)] = np.arange(position, position + len(tokens))
        if choices is not None and self.arrays.routing is not None:
            # An episode that ends in a reply of its environment has no choices for that reply.
            known = choices[: len(tokens)]
            self.arrays.routing[start : start + len(known)] = known
