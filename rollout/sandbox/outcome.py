"""What comes of running code in the sandbox, and the limits that it runs under."""

from dataclasses import dataclass
from typing import Literal

from policy.base.errors import PacelineError

MEMORY_MIB = 256
OUTPUT_BYTES = 2**20
"""The most that one run may print, on each of its two streams."""

type Ending = Literal["finished", "error", "timeout", "memory", "output", "crash"]


@dataclass(frozen=True)
class Tests:
    """Tests to run after the code, as `rollout.rewards.assertions` prepares them."""

    source: str
    names: list[str]
    """The names that the tests may take from the code."""
    imports: list[str]
    """The standard modules that the tests import, which the code must leave as they are."""


@dataclass(frozen=True)
class Outcome:
    """How one run ended. Every ending is the code's own doing. After a timeout or a crash, what it printed is lost."""

    ending: Ending
    """`finished` includes `sys.exit(0)`, unless there were tests: then it means that all of them ran and passed."""
    stdout: str = ""
    stderr: str = ""
    value: str = ""
    """The `repr` of the last statement's value, if that was asked for and is not None."""
    error: str = ""
    """What went wrong, in words for the model: a short traceback, or the limit that was reached."""


class SandboxFault(PacelineError):
    """The sandbox itself has failed, so nothing is known about the code. Another try may work."""


def out_of_time(timeout_s: float) -> Outcome:
    return Outcome("timeout", error=f"The code was stopped after {timeout_s:g} seconds.")


def crashed() -> Outcome:
    return Outcome("crash", error="The interpreter ended abruptly, as after os._exit or recursion that is too deep.")
