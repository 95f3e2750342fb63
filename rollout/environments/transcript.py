"""The record of one episode as it is played. Ids are only ever appended, so none is tokenised a second time."""

from dataclasses import dataclass, field

from policy.base.episodes import Episode, Finish, Message, Prompt, Segment, Tokens
from policy.base.routing import Routing, join_routing


@dataclass
class Transcript:
    prompt: Prompt
    has_tools: bool
    tokens: Tokens = ()
    """All that has followed the prompt."""
    logprobs: list[float] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    text: str = ""
    """The model's last turn."""
    turns: int = 0
    tool_calls: int = 0
    failed_calls: int = 0
    routing: Routing | None = None

    def add_turn(self, turn: Episode, text: str) -> None:
        """Appends what the sampler has drawn."""
        self.tokens += tuple(turn.tokens)
        self.logprobs += turn.logprobs
        self.segments += turn.segments
        self.routing = join_routing(self.routing, turn.routing)
        self.text = text
        self.turns += 1

    def add_replies(self, tokens: Tokens, replies: list[Message]) -> None:
        """Appends what the environment has written, with the template's markup around it."""
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.segments.append(Segment(len(tokens), None))
        self.messages += replies

    def as_episode(self, finish: Finish) -> Episode:
        version = self.segments[0].version
        assert version is not None
        return Episode(
            self.tokens,
            self.logprobs,
            version,
            finish,
            self.text,
            segments=tuple(self.segments),
            messages=tuple(self.messages),
            prompt=self.prompt,
            tool_calls=self.tool_calls if self.has_tools else None,
            failed_calls=self.failed_calls,
            routing=self.routing,
        )
