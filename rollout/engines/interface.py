"""What a sampler needs from an inference engine. Tokens go in and come out as ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from jax.sharding import Sharding

from policy.base.episodes import Finish, Tokens
from policy.base.routing import Choices
from policy.snapshot import Snapshot
from rollout.setup import Sampling


@dataclass(frozen=True)
class Request:
    """A request for one answer. A group's requests are added in a row, and share their prompt's prefill."""

    id: int
    prompt: Tokens
    sampling: Sampling
    seed: tuple[int, ...]
    """The seed of this answer's draws. vLLM on TPU refuses a seed for each request, and uses the engine's instead."""
    sampled: Tokens = ()
    """The answer so far, which the engine goes on from. It counts towards `max_new_tokens`."""
    conversation: str | None = None
    """If this is set, a later request of that name may go on from this one's tokens, and need not compute them."""
    turn_start: int = 0
    """Where in `sampled` the present turn begins. A stop string before that does not count."""


@dataclass(frozen=True)
class Output:
    """The tokens drawn since the request was added."""

    id: int
    tokens: Tokens
    logprobs: tuple[float, ...]
    finish: Finish | None
    """Why the answer ended, or None if it was aborted."""
    routing: Choices | None = field(default=None, compare=False)
    """If the setup has `returns_routing`, a finished request has the experts that the present weights chose.

    There is a row for each token of `prompt`, `sampled` and `tokens` but the very last, in `choice_dtype`. The engine
    may leave out the first rows, if it gave them for the conversation's last turn and has loaded no weights since.
    """


class Engine(Protocol):
    prefilled_tokens: int
    """How many tokens have had their keys and values computed, other than by drawing them."""

    @property
    def shardings(self) -> Mapping[str, Sharding]:
        """The sharding in which `load_weights` asks a snapshot for each tensor, in the order in which it asks."""

    def add(self, request: Request) -> None:
        """Queues the request for the next steps."""

    def step(self) -> list[Output]:
        """Does a short piece of work, and returns the requests that it finished."""

    def forget(self, conversation: str) -> None:
        """Frees what was kept for the next turn of a conversation that has ended."""

    def abort(self) -> list[Output]:
        """Ends every unfinished request, and returns what each has so far."""

    def preempt(self) -> int:
        """Drops the keys and values of every running answer, and returns how many answers that was.

        Later steps compute them again from the tokens so far. Each answer finishes under the same request id, with
        all its tokens and logprobs.
        """

    def load_weights(self, snapshot: Snapshot) -> None:
        """Replaces the weights. Nothing that was computed with the old ones is used again.

        Call it only while no request is unfinished.
        """

    def checksums(self) -> dict[str, int]:
        """Returns the checksums of the arrays that the next step would execute, by their Hugging Face names."""
