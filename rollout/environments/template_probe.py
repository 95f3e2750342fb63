"""Learns how a chat template writes calls and replies, by having it render some.

The template's own text is not compared with known ones, because people edit templates.
"""

from collections.abc import Sequence

from policy.base.episodes import Message
from policy.base.errors import PacelineError
from rollout.data.chat import Chat
from rollout.data.tools import Tools
from rollout.data.turn_marks import common_start
from rollout.environments.call_formats import FORMATS, CallFormat
from rollout.environments.fences import FencedEncoder
from rollout.environments.replies import (
    ANSWER,
    QUESTION,
    TOOL,
    TOOL_NAME,
    ReplyStyle,
    after_answer,
    after_calls,
    render,
    tool_result,
)
from rollout.environments.turns import TurnReader

REPLY, SECOND_REPLY = "StandInReply", "StandInSecondReply"
RESULTS = [tool_result(TOOL_NAME, REPLY, 0), tool_result(TOOL_NAME, SECOND_REPLY, 1)]


class TemplateProbe:
    def __init__(self, chat: Chat, encoder: FencedEncoder, stop_tokens: Sequence[int]) -> None:
        """Raises PacelineError if the template cannot write a conversation of several turns."""
        self._chat = chat
        self._encoder = encoder
        self._stop_tokens = stop_tokens
        self._with_user_reply = render(chat, after_answer([{"role": "user", "content": REPLY}]), [])
        if not _has_in_order(self._with_user_reply, ANSWER, REPLY):
            raise PacelineError(
                "The chat template leaves out an assistant's turn or the reply to it, so an episode cannot go on. "
                "Set data.chat_template to one that writes each of `messages`."
            )
        self._answer_end = self._leading_markup(self._with_user_reply.rpartition(ANSWER)[2])
        self._with_result = self._rendered(after_calls(RESULTS[:1]), [TOOL])

    def shows_tools(self) -> bool:
        return TOOL_NAME in self._rendered([], [TOOL])

    def shows_calls(self) -> bool:
        return _has_in_order(self._with_result, ANSWER, REPLY)

    def user_style(self) -> ReplyStyle:
        return ReplyStyle("user", self._answer_end)

    def style_without_calls(self) -> ReplyStyle:
        """Returns how to write results after a turn whose calls are only text to the template."""
        if _has_in_order(self._rendered(after_answer(RESULTS), []), ANSWER, REPLY, SECOND_REPLY):
            ending = self._rendered(after_answer(RESULTS[:1]), []).rpartition(ANSWER)[2]
            return ReplyStyle("tool", self._leading_markup(ending))
        return self.user_style()

    def own_format(self) -> tuple[CallFormat | None, ReplyStyle] | None:
        """Returns how the template writes calls and results, or None if its calls cannot be read.

        A format of None stands for the tokenizer's response template. It is tried last, because the known formats are
        read in linear time.
        """
        if not self.shows_calls():
            return None
        call_formats: list[CallFormat | None] = [*FORMATS]
        if getattr(self._chat.tokenizer, "response_template", None):
            call_formats.append(None)
        for call_format in call_formats:
            if (end_token := self._end_of_call(call_format)) is not None:
                return call_format, self._style_after_calls(end_token)
        return None

    def _end_of_call(self, call_format: CallFormat | None) -> int | None:
        """Returns the first token at which the stand-in turn could stop and be read as its call."""
        conversation = self._with_result.partition(QUESTION)[2].partition(REPLY)[0]
        # What a call and an answer have in common is the heading of the assistant's turn.
        heading = common_start(conversation, self._with_user_reply.partition(QUESTION)[2])
        start, _, rest = conversation.removeprefix(heading).partition(ANSWER)
        for token in self._encoder.markup_in(rest):
            # A response template does not tell the tag that closes a call from the token that ends the turn.
            if call_format is None and token not in self._stop_tokens:
                continue
            text = start + ANSWER + rest.partition(self._encoder.markup[token])[0]
            reader = TurnReader(self._chat.tokenizer, call_format, [token])
            message = reader.read([*self._encoder.plain(text), token], [], [TOOL], is_cut_off=False)
            functions = [call["function"] for call in message.get("tool_calls", [])]
            if functions == [{"name": TOOL_NAME, "arguments": {"text": ANSWER}}]:
                return token
        return None

    def _style_after_calls(self, end_token: int) -> ReplyStyle:
        following = self._with_result.rpartition(ANSWER)[2].partition(self._encoder.markup[end_token])[2]
        return ReplyStyle(
            "tool",
            end_token,
            follows_calls=True,
            has_one_call=not self._rendered(after_calls(RESULTS), [TOOL]),
            end_opens_reply=end_token != self._answer_end and self._leading_markup(following) is None,
        )

    def _leading_markup(self, text: str) -> int | None:
        """Returns the token of markup with which the text begins, white space aside."""
        tokens = self._encoder.markup_in(text)
        if tokens and text.lstrip().startswith(self._encoder.markup[tokens[0]]):
            return tokens[0]
        return None

    def _rendered(self, after_question: list[Message], tools: Tools) -> str:
        """Returns an empty text if the template refuses the messages."""
        try:
            return render(self._chat, after_question, tools)
        except PacelineError:
            return ""


def _has_in_order(text: str, *parts: str) -> bool:
    places = [text.find(part) for part in parts]
    return -1 not in places and places == sorted(places)
