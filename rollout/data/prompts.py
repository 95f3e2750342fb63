"""The prompts of a run, and which one a ticket gets. They lie in a temporary file, and are tokenised when asked for."""

import hashlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from policy.base.episodes import Content, Prompt
from policy.base.errors import PacelineError
from policy.base.random_streams import Stream
from rollout.data.chat import Chat
from rollout.data.formats import Row

INDEX = np.dtype([("start", "i8"), ("size", "i8"), ("key", "u8"), ("tokens", "i4"), ("source", "i2")])
"""All that memory holds of a prompt.

`start` and `size` locate it in the file, `key` is a hash of its content, and `tokens` is its length. `source` is
the position of its source in `Prompts.sources`.
"""


class Spool:
    """The temporary file that holds the checked rows."""

    def __init__(self) -> None:
        # With a buffer, a full disk might show only when a row is drawn.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def write(self, content: Content, gold: str | None, answer: str | None, row: Row) -> tuple[int, int]:
        """Appends a row, and returns its start and its size in the file."""
        start = self._size
        record = pickle.dumps((content, gold, answer, *row))
        try:
            while self._size < start + len(record):
                self._size += self._file.write(record[self._size - start :])
        except OSError as error:
            raise PacelineError(
                f"The rows cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Free some space there, or "
                "name another folder in TMPDIR."
            ) from None
        return start, self._size - start

    def read(self, start: int, size: int) -> tuple[Content, str | None, str | None, Row]:
        content, gold, answer, *row = pickle.loads(os.pread(self._file.fileno(), size, start))
        return content, gold, answer, Row(*row)


@dataclass(frozen=True, eq=False)
class Prompts(Sequence[Prompt]):
    chat: Chat
    spool: Spool
    entries: np.ndarray = field(repr=False)
    sources: dict[str | None, list[str]]
    """The names of the columns that each source's rows have for reward functions. Unnamed rows are under None."""
    digest: str
    """A digest of the prompts and their other columns, in order."""

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, position: int) -> Prompt:  # type: ignore[override]
        start, size, _, _, source = self.entries[position].item()
        content, gold, answer, row = self.spool.read(start, size)
        text = self.chat.render(content, row)
        (tokens,) = self.chat.encode([content], [text])
        columns = dict.fromkeys(self.columns) | row.columns
        return Prompt(tokens, text, content, gold, columns, list(self.sources)[source], answer)

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns that reward functions get. A row that lacks one has None there."""
        return list(dict.fromkeys(column for columns in self.sources.values() for column in columns))

    @cached_property
    def counts(self) -> dict[str | None, int]:
        """The number of prompts of each source that has any."""
        counts = np.bincount(self.entries["source"], minlength=len(self.sources)).tolist()
        return {source: count for source, count in zip(self.sources, counts, strict=True) if count}

    @property
    def names(self) -> list[str]:
        """The names of the sources that have any prompts, sorted."""
        return sorted(source for source in self.counts if source is not None)

    @property
    def longest(self) -> int:
        return int(self.entries["tokens"].max())

    @property
    def unique(self) -> int:
        return len(np.unique(self.entries["key"]))

    def for_ticket(self, ticket: int, seed: int, draw: int = 0) -> Prompt:
        """Returns a ticket's prompt. The arguments alone decide it, so a resume needs no position in the data.

        Each epoch is a new shuffle. A redraw takes any prompt at random.
        """
        if draw:
            return self[int(np.random.default_rng([seed, Stream.REDRAWN_PROMPTS, ticket, draw]).integers(len(self)))]
        epoch, position = divmod(ticket, len(self))
        return self[_shuffle(len(self), seed, epoch)[position]]

    def where(self, chosen: np.ndarray | slice) -> Self:
        """Returns the prompts that a mask, an array of positions or a slice selects."""
        return replace(self, entries=self.entries[chosen])

    def of_source(self, *sources: str | None) -> Self:
        """Returns the prompts of these sources."""
        numbers = [number for number, source in enumerate(self.sources) if source in sources]
        return self.where(np.isin(self.entries["source"], numbers))

    def first_of_each_source(self, count: int) -> Self:
        chosen = np.zeros(len(self), bool)
        for number in range(len(self.sources)):
            chosen[np.flatnonzero(self.entries["source"] == number)[:count]] = True
        return self.where(chosen)

    def without(self, other: "Prompts") -> Self:
        """Returns the prompts that are not also in `other`."""
        return self.where(~np.isin(self.entries["key"], other.entries["key"]))

    def without_duplicates(self) -> Self:
        _, first = np.unique(self.entries["key"], return_index=True)
        return self.where(np.sort(first))

    def hold_out(self, fraction: float, setting: str = "data.train") -> tuple[Self, Self]:
        """Splits the prompts into those to train on and those held out.

        Their hashes decide, so neither the seed nor the order counts, and no copy of a held-out prompt is trained on.
        """
        keys, first = np.unique(self.entries["key"], return_index=True)
        count = round(fraction * len(keys))
        if not 0 < count < len(keys):
            raise PacelineError(
                f"data.eval_fraction={fraction:g} of {len(keys)} different prompts in {setting} is {count}, which "
                f"leaves none to {'train' if count else 'evaluate'} on. Change it, or add rows."
            )
        return self.where(self.entries["key"] >= keys[count]), self.where(first[:count])

    def random_subset(self, count: int, seed: int) -> Self:
        shuffled = np.random.default_rng([seed, Stream.ROW_SUBSET]).permutation(len(self))
        return self.where(np.sort(shuffled[:count]))

    def count_in(self, other: "Prompts") -> int:
        """Returns how many of these prompts are also in `other`."""
        return int(np.isin(self.entries["key"], other.entries["key"]).sum())


def joined(parts: Sequence[Prompts]) -> Prompts:
    """Returns the prompts of all parts, in order. The parts share their spool, and no source is in two of them."""
    if len(parts) == 1:
        return parts[0]
    sources: dict[str | None, list[str]] = {}
    entries = []
    for part in parts:
        entries.append(part.entries.copy())
        entries[-1]["source"] += len(sources)
        sources |= part.sources
    digest = hashlib.sha256(" ".join(part.digest for part in parts).encode()).hexdigest()
    return replace(parts[0], entries=np.concatenate(entries), sources=sources, digest=digest)


@lru_cache(maxsize=2)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
