"""Names the independent streams of random numbers that a run derives from its one `seed`."""

from enum import IntEnum


class Stream(IntEnum):
    """A generator is seeded with the run's seed, then one of these, and then whatever else tells its uses apart.

    The numbers decide which prompts and answers a resumed run gets, so they must never change. The shuffle of an
    epoch has no entry: it is seeded with the run's seed and the epoch's number.
    """

    TRAINING_ANSWERS = 1
    EVALUATION_ANSWERS = 2
    ENGINE = 3
    """The seed of an engine that cannot seed each request."""
    REDRAWN_PROMPTS = 4
    REDRAWN_ANSWERS = 5
    ROW_SUBSET = 6
    """The rows that `data.max_rows` keeps."""
    SOURCE_SHUFFLE = 7
    """The order of a source's rows in one of its epochs, in a run with `data.weights`."""
