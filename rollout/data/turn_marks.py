"""Learns how a chat template marks the turns, to recognise those marks where a row has typed them itself."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from rollout.rewards.decoding import ABOUT_THE_ANSWER

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

QUESTION, ANSWER, NEXT_QUESTION = "(question)", "(answer)", "(next question)"
BEGINS_WITH_A_MARK = re.compile(r"\s*<[|｜]")
"""Matches the start of most chat formats, also those for which this model has no tokens."""
NOTHING = "(?!)"


class TurnMarks:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", render: Callable[[list[dict[str, Any]]], str]) -> None:
        """`render` applies the template to some messages, and returns an empty string if it cannot."""
        question = {"role": "user", "content": QUESTION}
        answer = {"role": "assistant", "content": ANSWER}
        one_turn = render([question])
        two_turns = render([question, answer, {"role": "user", "content": NEXT_QUESTION}])
        before, _, after = one_turn.partition(QUESTION)
        between = two_turns.partition(QUESTION)[2].partition(ANSWER)[0]

        self._bos = tokenizer.bos_token or ""
        self._opening = before.removeprefix(self._bos).strip()
        """What the template writes before the first message of a user."""
        # The last turn alone may go on to open a thought, and an earlier one alone may have a space.
        self._handover = common_start(after, between or after).strip()
        """What the template writes between a user's message and any answer."""

        added = tokenizer.added_tokens_decoder.values()
        # DeepSeek's marks are added tokens that are not called special.
        control = {token.content for token in added if token.special or token.content in two_turns}
        # Prompts spell tags such as <think> on purpose, to ask for them.
        control = {token for token in control if token.strip() and not ABOUT_THE_ANSWER.search(token)}
        self._control = re.compile("|".join(map(re.escape, sorted(control))) or NOTHING)

    def control_token_in(self, text: str) -> str | None:
        """Returns the first control token that the text spells, which the tokenizer will turn into the real one."""
        found = self._control.search(text)
        return found[0] if found else None

    def is_templated(self, text: str) -> bool:
        """Returns whether the text opens as the template does, and then hands over to the assistant."""
        if not self._handover or self._handover not in text:
            return False
        text = text.lstrip()
        has_opening = bool(self._opening) and text.removeprefix(self._bos).startswith(self._opening)
        return has_opening or self._control.match(text) is not None

    def is_ready(self, text: str) -> bool:
        """Returns whether the text is a whole prompt in this template's format, or plainly in another."""
        if self.is_templated(text) or BEGINS_WITH_A_MARK.match(text) or self._control.match(text):
            return True
        # Prompts for base models end with the assistant's cue, and perhaps the start of its thought.
        _, cue, prefill = text.rstrip().rpartition("\nAssistant:")
        return bool(cue) and (not prefill or prefill.endswith("<think>"))


def common_start(one: str, other: str) -> str:
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in alike)
