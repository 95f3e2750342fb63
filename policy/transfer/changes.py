"""Finds the elements of a chunk whose bits differ from the last version's.

An update at a usual learning rate is too small to move most weights to their next bfloat16 value, so these are few.
"""

from typing import NamedTuple

import numpy as np

LONGEST_GAP = np.iinfo(np.uint16).max
MOST_CHANGES_SHARE = 0.25
"""A chunk is sent whole if its changes would take more than this share of its bytes. Writing one changed element
costs a sampler as much time as copying dozens."""


class Changes(NamedTuple):
    """The new bits of some of a piece's elements."""

    gaps: np.ndarray
    """How far each element lies after the one before it, in the flattened piece."""
    values: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.gaps.nbytes + self.values.nbytes

    @property
    def positions(self) -> np.ndarray:
        return np.cumsum(self.gaps, dtype=np.intp)


def find_changes(old: list[np.ndarray], new: list[np.ndarray]) -> list[Changes] | None:
    """Returns the changes to each of a chunk's pieces, or None if they are so many that the whole chunk is better."""
    room = MOST_CHANGES_SHARE * sum(piece.nbytes for piece in new)
    found = []
    for before, after in zip(old, new, strict=True):
        is_sent = (before != after).reshape(-1)
        # These are sent even if they are unchanged, so that every gap fits in 16 bits.
        is_sent[::LONGEST_GAP] = True
        room -= np.count_nonzero(is_sent) * (np.uint16().itemsize + after.itemsize)
        if room < 0:
            return None
        positions = np.flatnonzero(is_sent)
        found.append(Changes(np.diff(positions, prepend=0).astype(np.uint16), after.reshape(-1)[positions]))
    return found
