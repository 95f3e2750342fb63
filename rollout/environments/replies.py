"""Writes what follows a sampled turn: the environment's replies, and the prompt for the next turn.

The real history is never rendered again, because templates rewrite it: Qwen3's drops earlier thoughts. Instead the
template renders the replies after a stand-in for the turn, and the text from the end of that stand-in is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from policy.base.episodes import Message, Tokens
from policy.base.errors import PacelineError
from rollout.data.chat import Chat, TemplateFailed
from rollout.data.tools import Tools
from rollout.environments.fences import Fence, FencedEncoder

QUESTION = "StandInQuestion"
ANSWER = "StandInAnswer"
"""The last text of the stand-in turn: its content, or the argument of its calls."""
TOOL_NAME = "stand_in_tool"
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Stands in for a tool.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "Any text."}},
            "required": ["text"],
        },
    },
}


def render(chat: Chat, after_question: list[Message], tools: Tools) -> str:
    """Renders a stand-in question, the given messages and the generation prompt."""
    messages = [{"role": "user", "content": QUESTION}, *after_question]
    try:
        return chat.apply_template(messages, tools)
    except TemplateFailed as reason:
        raise PacelineError(
            f"The chat template failed on an environment's tools or replies: {reason}. "
            "Check data.chat_template and data.chat_template_kwargs."
        ) from None


def after_answer(replies: list[Message]) -> list[Message]:
    """Returns the replies after a stand-in turn of plain text."""
    return [{"role": "assistant", "content": ANSWER}, *replies]


def after_calls(results: list[Message], has_one_call: bool = False) -> list[Message]:
    """Returns the results after a stand-in turn that calls their tools."""
    calls = []
    for result in results[:1] if has_one_call else results:
        function = {"name": result["name"], "arguments": {"text": ANSWER}}
        calls.append({"type": "function", "id": result["tool_call_id"], "function": function})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def tool_result(name: str, content: str, index: int, call_id: str | None = None) -> Message:
    """Templates match a result to its call by an id. Mistral's demand that it has nine characters."""
    return {"role": "tool", "name": name, "content": content, "tool_call_id": call_id or f"call{index:05}"}


@dataclass(frozen=True)
class ReplyStyle:
    """How a template takes one kind of reply."""

    role: str
    end_token: int | None
    """The token at which the turn before the replies ends. A template of plain words has none."""
    follows_calls: bool = False
    """Whether the stand-in turn has `tool_calls`, as opposed to plain content."""
    has_one_call: bool = False
    """Whether the template refuses a turn with several calls, as Llama's does."""
    end_opens_reply: bool = False
    """Whether `end_token` is the start of the reply, as in Gemma 4, so that no other stop token can stand for it."""


class ReplyWriter:
    def __init__(self, chat: Chat, encoder: FencedEncoder, style: ReplyStyle, stop_tokens: Sequence[int]) -> None:
        self._chat = chat
        self._encoder = encoder
        self._style = style
        self._stands_for_end = {style.end_token} if style.end_opens_reply else set(stop_tokens)

    def tokens(self, last_token: int, turn: Message, replies: Sequence[Message]) -> Tokens:
        style = self._style
        fence = Fence(replies)
        messages = self._messages(turn, replies, fence)
        if style.follows_calls:
            rendered = render(self._chat, after_calls(messages, style.has_one_call), [TOOL])
        else:
            rendered = render(self._chat, after_answer(messages), [])
        # A reply may spell the stand-in's text too, so only what the template wrote is searched.
        pieces = rendered.split(fence.mark)
        last = max(index for index in range(0, len(pieces), 2) if ANSWER in pieces[index])
        ending = fence.mark.join([pieces[last].rpartition(ANSWER)[2], *pieces[last + 1 :]])
        if style.end_token is None:
            return self._encoder.encode(ending, fence)[1]

        # The end token is tokenised with the rest, since some tokenizers put a space before the start of a text.
        ending = ending[ending.index(self._encoder.markup[style.end_token]) :]
        _, tokens = self._encoder.encode(ending, fence)
        return tokens[1:] if last_token in self._stands_for_end else tokens

    def _messages(self, turn: Message, replies: Sequence[Message], fence: Fence) -> list[Message]:
        texts = [fence.around(_text_of(reply["content"])) for reply in replies]
        if self._style.role == "user":
            # Many templates demand that the roles alternate.
            return [{"role": "user", "content": "\n\n".join(texts)}]
        call_ids = {index: call.get("id") for index, call in enumerate(turn.get("tool_calls", []))}
        # The model chose the name, and some templates repeat it in the result.
        return [
            tool_result(fence.around(reply["name"]), text, index, call_ids.get(index))
            for index, (reply, text) in enumerate(zip(replies, texts, strict=True))
        ]


def _text_of(content: Any) -> str:
    """Joins a list of text parts, which the templates of most text models would drop or fail on."""
    if isinstance(content, list) and content and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    return str(content)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
