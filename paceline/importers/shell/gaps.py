"""Marks the places in a text whose content only a real run of the script could tell.

A gap stands in the text itself, between null characters, which no word of a script can hold. So it is carried through
every variable and every concatenation, and matters only if it ends up in an argument that matters.
"""

import re

GAP = re.compile("\0([?!])([^\0]*)\0")
UNSET = re.compile("\0\\?[^\0]*\0")
SPACE = "\N{NO-BREAK SPACE}"
"""A gap's description has this in place of spaces, so that splitting a text into words leaves the gap whole."""


def unknown(description: str) -> str:
    """Returns a gap that could hold anything. The description is a phrase such as `the output of date`."""
    return f"\0!{SPACE.join(without_gaps(description).split())}\0"


def unset(name: str) -> str:
    """Returns the gap for a variable that is not set here. A test sees it as empty, as Bash would."""
    return f"\0?${name}\0"


def without_gaps(text: str) -> str:
    return GAP.sub("", text)


def as_tested(text: str) -> str | None:
    """Returns the text as a test or a pattern sees it, or None if that is not known."""
    text = UNSET.sub("", text)
    return None if "\0" in text else text


def first_gap(text: str) -> str | None:
    """Describes the first gap in the text, if it has one."""
    found = GAP.search(text)
    if not found:
        return None
    return f"{found[2]}, which is not set" if found[1] == "?" else found[2].replace(SPACE, " ")
