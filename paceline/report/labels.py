"""Names the runs in a report, so that a reader can tell them apart."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

SHORT_LABEL = 24
"""Names of up to this many characters stay whole in the legends and menus."""


def run_names(paths: Sequence[str]) -> list[str]:
    """Names each run after its folder, with as many of the folders above it as it takes to make the names differ."""
    parts = [path.rstrip("/").split("/") for path in paths]
    depth = 1
    while len({tuple(one[-depth:]) for one in parts}) < len(set(map(tuple, parts))):
        depth += 1
    return ["/".join(one[-depth:]) for one in parts]


def run_labels(names: Sequence[str]) -> list[str]:
    """Returns a label for each run in a comparison: a letter, and its name or the part of it that differs.

    The runs of a sweep have long names that begin alike, and a narrow menu shows only a label's beginning.
    """
    if len(names) == 1:
        return list(names)
    if max(map(len, names)) > SHORT_LABEL:
        names = _without_shared_ends(names)
    return [f"{letter}: {name}" for letter, name in zip(ascii_uppercase, names, strict=False)]


def _without_shared_ends(names: Sequence[str]) -> list[str]:
    # A hyphen before a digit does not end a word, so that 1e-5 stays whole.
    words = [re.split(r"(?<=[_/ ,])|(?<=-)(?!\d)", name) for name in names]

    def drop_shared(position: int) -> str:
        """Drops the words that all names have at one end, and returns what stands in their place."""
        mark = ""
        while all(len(one) > 1 and one[position] == words[0][position] for one in words):
            for one in words:
                del one[position]
            mark = "…"
        return mark

    before, after = drop_shared(0), drop_shared(-1)
    return [f"{before}{''.join(one).rstrip('-_/ ,')}{after}" for one in words]
