"""Reads the ids of a sampled turn into an assistant's message, in the form that TRL gives to rewards."""

import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from policy.base.episodes import Message
from rollout.data.tools import Tools
from rollout.environments.call_formats import Call, CallFormat
from rollout.rewards.decoding import tags_among

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LONGEST_GENERATION_PROMPT = 64
"""In tokens. No more than this is read of what comes before a turn, so a long history costs nothing."""
DEEPEST_ARGUMENTS = 50
STORABLE_INTEGERS = range(-(2**63), 2**64)
CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
"""The only form of id that Mistral's templates accept."""
ALREADY_PARSED = {"start_anchor": "\n", "fields": {"tool_calls": {"content": "json"}}}
"""A response template for a JSON list of calls. With it, transformers only casts their arguments."""
END_OF_TEXT = "\0"


class TurnReader:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", call_format: CallFormat | None, stop_tokens: Sequence[int]
    ) -> None:
        """Without a `call_format`, calls are read with the tokenizer's own response template."""
        self._tokenizer = tokenizer
        self._format = call_format
        added = tokenizer.added_tokens_decoder
        tags = tags_among([token.content for token in added.values()])
        if call_format:
            tags |= call_format.tags
        self._control = {token_id for token_id, token in added.items() if token.special and token.content not in tags}
        self._stop_tokens = set(stop_tokens)

    def as_text(self, turn: Sequence[int]) -> Message:
        """Returns a message whose content is the whole turn, with its tags but without control tokens."""
        shown = [token for token in turn if token not in self._control and token not in self._stop_tokens]
        return {"role": "assistant", "content": self._decode(shown)}

    def read(self, turn: Sequence[int], before: Sequence[int], tools: Tools, is_cut_off: bool) -> Message:
        """If any call is malformed, none counts, as in TRL. The whole turn is then the content."""
        whole = self.as_text(turn)
        prompt_ending = self._decode(before[-LONGEST_GENERATION_PROMPT:])
        try:
            if self._format:
                parts = self._format.read(whole["content"], prompt_ending)
            else:
                parts = self._read_with_response_template(self._decode(turn), prompt_ending)
            calls = _cast([_checked(call) for call in parts.pop("tool_calls", [])], tools)
            _check_storable([parts, calls])
        except (ValueError, TypeError, KeyError, RecursionError):
            return whole
        if calls and is_cut_off:
            return whole
        message = {"role": "assistant", "content": ""} | {name: part for name, part in parts.items() if part}
        if calls:
            message["tool_calls"] = calls
        return message

    def _read_with_response_template(self, text: str, prompt_ending: str) -> Message:
        # transformers closes a call that the model left open. Such a call swallows whatever is put after the turn.
        parser = self._tokenizer.get_response_parser(prefix=prompt_ending)
        events = parser.feed(text + END_OF_TEXT) + parser.finalize()[1]
        if any(event["field"] == "tool_calls" and event.get("text", "").endswith(END_OF_TEXT) for event in events):
            raise ValueError("A call has no end.")

        parser = self._tokenizer.get_response_parser(prefix=prompt_ending)
        parser.feed(text)
        message: Message = parser.finalize()[0]
        message["tool_calls"] = [call["function"] for call in message.get("tool_calls", [])]
        # A response template knows the usual end of a turn, but the model may stop at another.
        for token in self._stop_tokens:
            message["content"] = str(message.get("content", "")).removesuffix(self._decode([token]))
        return message

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False))


def _checked(call: Call) -> dict[str, Any]:
    """Returns the call in the form that messages have. Raises ValueError if what the model wrote is no call."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("A call must be an object with a name.")
    arguments = {} if call.get("arguments") is None else call["arguments"]
    if not isinstance(arguments, dict):
        raise ValueError("A call's arguments must be an object.")
    checked = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    if isinstance(call.get("id"), str) and CALL_ID.fullmatch(call["id"]):
        checked["id"] = call["id"]
    return checked


def _cast(calls: list[dict[str, Any]], tools: Tools) -> list[dict[str, Any]]:
    """Gives each argument that was written as text the type that its tool's schema declares."""
    from transformers.utils.chat_parsing import parse_response

    if not calls:
        return []
    return list(parse_response(json.dumps(calls), ALREADY_PARSED, prefix="", tools=[*tools])["tool_calls"])


def _check_storable(value: Any, depth: int = 0) -> None:
    """Raises ValueError for what Python reads as JSON, but msgpack or strict JSON cannot hold."""
    if depth > DEEPEST_ARGUMENTS:
        raise ValueError("The arguments are nested too deeply.")
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            _check_storable(item, depth + 1)
    elif isinstance(value, str):
        # This fails on half of a surrogate pair.
        value.encode()
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("A number is not finite.")
    elif isinstance(value, int) and value not in STORABLE_INTEGERS:
        raise ValueError("An integer has more than 64 bits.")
