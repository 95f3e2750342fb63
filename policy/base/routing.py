"""Records which experts the sampler chose for each token, so that the learner can choose the same ones.

Where two experts' scores are nearly equal, rounding decides between them, and a token's logprob jumps. Replaying the
sampler's choice keeps that noise out of the update (Ma et al. 2025, arXiv 2510.11370).

After a weight swap, an engine computes an unfinished episode again from its start, and the new weights route it anew.
The tokens that follow depend on that routing, so it replaces the earlier one. All of an answer's routing is thus from
the last version that sampled any of it.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

type Choices = Int[np.ndarray, "tokens layers chosen"]
"""The experts that each token passed through, in each layer that has experts."""

UNKNOWN = -1
"""Where this stands in place of an expert's number, the learner lets its own router choose."""


def choice_dtype(experts: int) -> np.dtype:
    """Returns the smallest integer type that holds `UNKNOWN` and the numbers of this many experts."""
    return np.min_scalar_type(-experts)


@dataclass(frozen=True, eq=False)
class Routing:
    """The experts that were chosen for an episode, or for one turn of it."""

    prompt: Choices
    prompt_version: int
    """The version that routed the prompt. A group's episodes share their newest `prompt`, so it may be above theirs."""
    answer: Choices
    """These are for the tokens after the prompt. The last token has none, since it never passes through the model."""
    version: int
    start: int = 0
    """The place after the prompt at which `answer` begins. A later turn may leave out `prompt`, and begin above 0."""


def split_routing(choices: Choices, prompt_length: int, answer_length: int, version: int) -> Routing:
    """Returns the routing of an engine's output. `answer_length` counts all tokens after the prompt, in all turns."""
    left_out = prompt_length + answer_length - 1 - len(choices)
    if left_out == 0:
        # The copies let the engine's array go, with its prompt, once the group shares a single one.
        return Routing(choices[:prompt_length].copy(), version, choices[prompt_length:].copy(), version)
    if left_out < prompt_length:
        raise ValueError(
            f"An engine routed {len(choices)} tokens for a prompt of {prompt_length} and an answer of {answer_length}."
        )
    return Routing(choices[:0], version, choices, version, start=left_out - prompt_length)


def join_routing(earlier: Routing | None, turn: Routing | None) -> Routing | None:
    """Returns an episode's routing after one more turn. A turn's routing covers the environment's tokens before it."""
    if earlier is None or turn is None or len(turn.prompt):
        return turn
    return replace(earlier, answer=np.concatenate([earlier.answer[: turn.start], turn.answer]), version=turn.version)
