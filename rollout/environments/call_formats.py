"""The ways in which models write a call of a tool, and how to read each.

Each reader passes over the text once. It raises ValueError for a call that is malformed or has no end.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from policy.base.episodes import Message

type Call = dict[str, Any]
"""A call as the model wrote it: `name`, `arguments`, and in one of Mistral's formats `id`."""

GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = re.compile(r"(?<=[{,])\s*([\w-]+):")
SPACE = re.compile(r"\s*")
JSON = json.JSONDecoder()


@dataclass(frozen=True)
class CallFormat:
    opening: str
    """The text with which a call begins."""
    read_calls: Callable[[str, int], tuple[list[Call], int]]
    """Takes a turn's text and the place after `opening`. Returns the calls there, and the place where they end."""
    other_tags: tuple[str, ...] = ()
    thought: tuple[str, str] | None = ("<think>", "</think>")
    strips_content: bool = True

    @property
    def tags(self) -> set[str]:
        """The marks that the reader must see, even where the tokenizer calls them special."""
        return {self.opening, *self.other_tags, *(self.thought or ())}

    def read(self, text: str, before: str) -> Message:
        """Splits a turn into content, thought and calls. `before` is the end of its prompt."""
        openings = [self.opening]
        if self.thought:
            openings.append(self.thought[0])
            if before.rstrip().endswith(self.thought[0]):
                text = self.thought[0] + text
        next_opening = re.compile("|".join(map(re.escape, openings)))

        contents, thoughts, calls = [], [], []
        place = 0
        while found := next_opening.search(text, place):
            content = text[place : found.start()]
            if self.thought and found[0] == self.thought[0]:
                thought, place = _thought(text, found.end(), self.thought[1])
                thoughts.append(thought)
            else:
                content = content.removesuffix("\n")
                more_calls, place = self.read_calls(text, found.end())
                calls += more_calls
            contents.append(content)
            place = _after_space(text, place)
        content = "".join([*contents, text[place:]])
        return {
            "content": content.strip() if self.strips_content else content,
            "reasoning_content": "\n".join(thoughts).strip(),
            "tool_calls": calls,
        }


def _after_space(text: str, place: int) -> int:
    space = SPACE.match(text, place)
    return space.end() if space else place


def _until(text: str, start: int, closing: str) -> tuple[str, int]:
    """Returns the text up to `closing`, and the place after that. Raises ValueError if it never comes."""
    end = text.index(closing, start)
    return text[start:end], end + len(closing)


def _thought(text: str, start: int, closing: str) -> tuple[str, int]:
    try:
        return _until(text, start, closing)
    except ValueError:
        # A thought that is never closed takes up the rest of the turn.
        return text[start:], len(text)


def _hermes_calls(text: str, start: int) -> tuple[list[Call], int]:
    """Reads <tool_call>{"name": "f", "arguments": {"k": "v"}}</tool_call>."""
    body, end = _until(text, start, "</tool_call>")
    return [json.loads(body)], end


def _llama_calls(text: str, start: int) -> tuple[list[Call], int]:
    """Reads {"name": "f", "parameters": {"k": "v"}}. No tag closes it, so nothing may follow it."""
    call = json.loads(LLAMA.opening + text[start:])
    if "parameters" not in call:
        raise ValueError("This JSON has a name, but is not a call.")
    return [{"name": call["name"], "arguments": call["parameters"]}], len(text)


def _xml_calls(text: str, start: int) -> tuple[list[Call], int]:
    """Reads <tool_call><function=f><parameter=k>v</parameter></function></tool_call>. All values are text."""
    body, end = _until(text, start, "</tool_call>")
    _, place = _until(body, 0, "<function=")
    name, place = _until(body, place, ">")
    arguments = {}
    while (place := body.find("<parameter=", place)) >= 0:
        key, place = _until(body, place + len("<parameter="), ">")
        value, place = _until(body, place, "</parameter>")
        arguments[key] = value.strip()
    return [{"name": name, "arguments": arguments}], end


def _mistral_calls(text: str, start: int) -> tuple[list[Call], int]:
    """Reads [TOOL_CALLS]f[ARGS]{"k": "v"}, or the older [TOOL_CALLS][{"name": "f", "arguments": {"k": "v"}}]."""
    start = _after_space(text, start)
    if text.startswith("[", start):
        calls, end = JSON.raw_decode(text, start)
        if not calls:
            raise ValueError("The list of calls is empty.")
        return calls, end
    heading, place = _until(text, start, "[ARGS]")
    name, _, call_id = heading.partition("[CALL_ID]")
    arguments, end = JSON.raw_decode(text, _after_space(text, place))
    return [{"name": name, "arguments": arguments, "id": call_id}], end


def _gemma_calls(text: str, start: int) -> tuple[list[Call], int]:
    """Reads <|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>, which is JSON but for its bare keys and its quotes."""
    body, end = _until(text, start, "<tool_call|>")
    name, brace, arguments = body.removeprefix("call:").partition("{")
    pieces = (brace + arguments).split(GEMMA_QUOTE)
    pieces[0::2] = [GEMMA_KEY.sub(r'"\1":', unquoted) for unquoted in pieces[0::2]]
    pieces[1::2] = [json.dumps(quoted) for quoted in pieces[1::2]]
    return [{"name": name, "arguments": json.loads("".join(pieces))}], end


HERMES = CallFormat("<tool_call>", _hermes_calls, ("</tool_call>",), strips_content=False)
XML = CallFormat("<tool_call>", _xml_calls, ("</tool_call>",))
MISTRAL = CallFormat("[TOOL_CALLS]", _mistral_calls, ("[ARGS]", "[CALL_ID]"), ("[THINK]", "[/THINK]"))
GEMMA = CallFormat(
    "<|tool_call>", _gemma_calls, ("<tool_call|>", GEMMA_QUOTE, "<|channel>"), ("<|channel>thought", "<channel|>")
)
LLAMA = CallFormat('{"name":', _llama_calls, thought=None)
FORMATS = (HERMES, XML, MISTRAL, GEMMA, LLAMA)
