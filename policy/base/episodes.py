"""Defines the records that travel between samplers, scorers and the learner."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from policy.base.routing import Routing

type Tokens = tuple[int, ...]
type Message = dict[str, Any]
type Content = str | list[Message]
type Finish = Literal["stop", "length", "turns", "timeout", "fault"]
"""Why an episode ended: by itself, at `rollout.max_new_tokens`, at `env.max_turns`, because a call that it made was
still computing at `env.timeout_s`, or because its environment kept failing. An engine gives only the first two."""


@dataclass(frozen=True)
class Prompt:
    """One row of a data set."""

    tokens: Tokens
    text: str
    """The text that `tokens` encode, chat template included."""
    content: Content
    """The string or message list as the row has it, after `data.template`."""
    gold: str | None = None
    """The final answer, taken out of the row's answer column."""
    columns: dict[str, Any] = field(default_factory=dict)
    source: str | None = None
    """The name of the row's source: its key in `data.train` or `data.eval`, or else its `data_source` column."""
    answer: str | None = None
    """The answer to show beside the model's: `gold`, or else the row's answer column as text."""

    @property
    def question(self) -> str | None:
        """The user's last message, without the chat template. It is None if the prompt has no such message."""
        if isinstance(self.content, str):
            return self.content
        asked = next((one.get("content") for one in reversed(self.content) if one.get("role") == "user"), None)
        return asked if isinstance(asked, str) else None


class Segment(NamedTuple):
    """A stretch of an episode that one version of the weights sampled, or that the environment wrote."""

    length: int
    version: int | None
    """It is None for what the environment wrote, such as a tool's result."""


@dataclass(frozen=True)
class Episode:
    """All that follows a prompt: one answer, or several turns with the environment's replies between them.

    All of its sampled tokens are trained on, those that end a turn included. An episode that ended in a fault has no
    tokens, which leaves it out of the loss and the baseline.
    """

    tokens: Sequence[int]
    logprobs: Sequence[float]
    """The sampler's logprob of each token, at the sampling temperature. It is 0 where none was sampled."""
    version: int
    """The version of the weights that sampled its first token."""
    finish: Finish
    text: str = ""
    """The answer, or the last of the model's turns."""
    reward: float | None = None
    """The weighted sum of `rewards`. It is None until the episode is scored, and stays None if it cannot be."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """What reward functions passed to `log_extra`."""
    failed: bool = False
    """Whether a reward function or the environment gave no result for this episode, even after its retries."""
    segments: tuple[Segment, ...] = ()
    """Which version sampled each token, in order. If none are given, `version` sampled them all."""
    messages: tuple[Message, ...] = ()
    """The model's turns and the environment's replies. A run without tools or a factory leaves this empty."""
    prompt: Prompt | None = None
    """The episode's own prompt, if its environment's `reset` made one that differs from its group's."""
    tool_calls: int | None = None
    """The number of tool calls that it made, or None if it was offered no tools."""
    failed_calls: int = 0
    """The number of tool calls whose result was an error."""
    routing: Routing | None = field(default=None, compare=False, repr=False)
    """The experts that the sampler chose, if the model has any and the learner is to replay them."""
    teacher_logprobs: Sequence[float] | None = None
    """The same as `logprobs`, under the run's teacher. It is None until a teacher has read the episode."""

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.logprobs):
            raise ValueError(f"An episode has {len(self.tokens)} tokens but {len(self.logprobs)} logprobs.")
        if not self.segments:
            object.__setattr__(self, "segments", (Segment(len(self.tokens), self.version),))
        # A step has millions of tokens. As Python numbers they would take nine times the memory, and seconds to send.
        object.__setattr__(self, "tokens", array("i", self.tokens))
        object.__setattr__(self, "logprobs", array("f", self.logprobs))

    @property
    def mask(self) -> Bool[np.ndarray, " tokens"]:
        """Whether each token was sampled."""
        return np.repeat([one.version is not None for one in self.segments], [one.length for one in self.segments])

    @property
    def sampled_length(self) -> int:
        """The number of tokens that were sampled."""
        return sum(segment.length for segment in self.segments if segment.version is not None)

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages) if self.messages else 1

    @property
    def is_unfinished(self) -> bool:
        """Whether a limit ended the episode, so that its last words need not be an answer."""
        return self.finish != "stop"


@dataclass(frozen=True)
class Failure:
    """A call of a reward function that gave no result, or an episode whose environment kept failing."""

    function: str
    kind: Literal["timeout", "error", "environment"]
    summary: str
    traceback: str = ""
    raised: tuple[str, ...] = ()
    """The names of the exception's classes, and of those that led to it."""
    episodes: tuple[int, ...] = ()
    """The positions in their group of the episodes that the call was to score."""


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt."""

    ticket: int
    prompt: Prompt
    episodes: tuple[Episode, ...]
    failures: tuple[Failure, ...] = ()
    logged: tuple[tuple[str, float], ...] = ()
    """What reward functions passed to `log_metric`."""
    retries: int = 0
    """The number of failed reward calls that were made again."""
    discarded: tuple[float, ...] = ()
    """For each earlier draw of this ticket that dynamic sampling discarded, the reward that all its episodes got."""
    restarts: int = 0
    """The number of times that an episode began again after a fault of its environment."""

    def __post_init__(self) -> None:
        # The learner computes a prompt once for all its answers, so they share one routing of it, which is the newest.
        # Pickle then sends that array once.
        routed = [(self.prompt_of(one).tokens, one.routing) for one in self.episodes if one.routing]
        if routed:
            newest = dict(sorted(routed, key=lambda pair: pair[1].prompt_version))
            episodes = (_with_prompt_routing(one, newest.get(self.prompt_of(one).tokens)) for one in self.episodes)
            object.__setattr__(self, "episodes", tuple(episodes))

    def prompt_of(self, episode: Episode) -> Prompt:
        return episode.prompt or self.prompt


def _with_prompt_routing(episode: Episode, shared: Routing | None) -> Episode:
    if episode.routing is None or shared is None or episode.routing.prompt is shared.prompt:
        return episode
    routing = replace(episode.routing, prompt=shared.prompt, prompt_version=shared.prompt_version)
    return replace(episode, routing=routing)
