"""How one model's conversations are written: it reads the model's turns, and writes the environment's replies."""

from collections.abc import Sequence
from typing import Literal

from policy.base.episodes import Message, Tokens
from policy.base.errors import PacelineError
from rollout.data.chat import Chat
from rollout.data.tools import Tools
from rollout.environments.call_formats import HERMES, CallFormat
from rollout.environments.fences import Fence, FencedEncoder
from rollout.environments.replies import ReplyStyle, ReplyWriter, render
from rollout.environments.template_probe import TemplateProbe
from rollout.environments.turns import TurnReader

WAYS_OUT = (
    "Set env.call_format=hermes and show the model in the prompt how to write JSON calls in <tool_call> tags, "
    "or set data.chat_template to a template for tools, such as Qwen3's."
)


class Dialect:
    def __init__(
        self, chat: Chat, call_format: Literal["auto", "hermes"], stop_tokens: tuple[int, ...], tools: Tools
    ) -> None:
        """`tools` has the schema of every tool that the run may offer. A text game has none."""
        if not chat.tokenizer.chat_template:
            raise PacelineError(
                "The model has no chat template, which an episode of several turns needs. "
                "Set data.chat_template to a Jinja file or to another model's name."
            )
        self._chat = chat
        self._encoder = FencedEncoder(chat.tokenizer)
        probe = TemplateProbe(chat, self._encoder, stop_tokens)
        self.shows_tools = probe.shows_tools()
        """Whether the template puts the tools' schemas in the prompt."""
        if tools and self.shows_tools:
            # A template that fails on one of the schemas should do so at start-up.
            render(chat, [], tools)

        user_style = probe.user_style()
        calls, result_style = _choose_format(probe, call_format) if tools else (None, user_style)
        ends = {style.end_token for style in (user_style, result_style) if style.end_token is not None}
        self.extra_stop_tokens = tuple(sorted(ends - set(stop_tokens)))
        """The tokens at which the template ends a turn, but which are not in `stop_tokens`. Samplers must add them."""

        stop_tokens = (*stop_tokens, *self.extra_stop_tokens)
        self._reader = TurnReader(chat.tokenizer, calls, stop_tokens)
        self._user_replies = ReplyWriter(chat, self._encoder, user_style, stop_tokens)
        self._results = ReplyWriter(chat, self._encoder, result_style, stop_tokens)

    def read_turn(self, turn: Sequence[int], before: Sequence[int], tools: Tools, is_cut_off: bool) -> Message:
        """Returns the assistant's message. It has `tool_calls` only if the turn is whole and every call is valid.

        `before` has all the ids before the turn. Whatever the model wrote, msgpack and JSON can store the message.
        """
        if not tools:
            return self._reader.as_text(turn)
        return self._reader.read(turn, before, tools, is_cut_off)

    def reply_tokens(self, last_token: int, turn: Message, replies: Sequence[Message]) -> Tokens:
        """Returns the ids to append to a sampled turn, up to and including the next generation prompt.

        `replies` are the results of the turn's calls in their order, or one message of a user. If the turn's
        `last_token` is not a stop token, the ids begin with the end of turn that the model did not write.
        """
        writer = self._results if replies[0]["role"] == "tool" else self._user_replies
        return writer.tokens(last_token, turn, replies)

    def encode_prompt(self, messages: list[Message], observation: str, tools: Tools) -> tuple[str, Tokens]:
        """Returns a prompt's text and ids, with the text from an environment's `reset` added to its last message."""
        *earlier, last = messages or [{"role": "user", "content": ""}]
        fence = Fence([messages, observation, tools])
        content = last.get("content") or ""
        if isinstance(content, list):
            content = [*content, {"type": "text", "text": fence.around(observation)}]
        else:
            content += fence.around(observation)
        shown_tools = tools if self.shows_tools else None
        rendered = self._chat.render_messages([*earlier, last | {"content": content}], shown_tools)
        return self._encoder.encode(rendered, fence)


def _choose_format(probe: TemplateProbe, setting: Literal["auto", "hermes"]) -> tuple[CallFormat | None, ReplyStyle]:
    own = probe.own_format()
    if setting == "hermes":
        if own and own[0] == HERMES:
            return own
        return HERMES, probe.style_without_calls()
    if not probe.shows_tools():
        raise PacelineError(f"The chat template does not show tools to the model. {WAYS_OUT}")
    if not probe.shows_calls():
        raise PacelineError(f"The chat template does not write calls of tools and their results. {WAYS_OUT}")
    if own is None:
        raise PacelineError(f"The chat template writes calls of tools in a form that paceline cannot read. {WAYS_OUT}")
    return own
