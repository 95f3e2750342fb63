"""The records of a weight sync that pass between the driver and the actors."""

from typing import Any, NamedTuple


class SnapshotPart(NamedTuple):
    """One learner rank's part of a snapshot. The driver owns what it refers to, and never fetches any of it."""

    manifest: bytes
    chunks: list[Any]
    """References to the chunks."""
    changes: list[Any] | None = None
    """References to each chunk's changes since the version that the sampler holds, if it should fetch those instead."""


class Loaded(NamedTuple):
    """What it cost one sampler to load a version."""

    fetched_bytes: int
    swap_s: float
    """For how long the engine could not generate."""
