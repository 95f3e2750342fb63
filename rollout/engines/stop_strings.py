"""Finds where an answer first spells a stop string. Both engines use this, so they stop at the same token."""

from collections.abc import Sequence
from itertools import chain, islice

from tokenizers import Tokenizer

from rollout.engines.interface import Request


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: str) -> None:
        self._strings = strings
        self._tokenizer = Tokenizer.from_str(tokenizer)
        # A token has at least one byte, so a string spans at most as many tokens as it has bytes. One more token is
        # decoded, because a tokenizer may drop the space at the start of a text.
        self._reach = max(len(string.encode()) for string in strings) + 1

    def end(self, request: Request, drawn: Sequence[int], checked: int) -> int | None:
        """Returns how many of the request's `drawn` tokens it takes to spell a stop string, or None if they spell none.

        The first `checked` of them are known to spell none. Only the last few of those are read, so a call takes the
        same time however long the answer is.
        """
        before = self._last_tokens(request, drawn, checked)
        if not self._spells_one([*before, *drawn[checked:]]):
            return None
        for end in range(checked + 1, len(drawn) + 1):
            if self._spells_one([*before, *drawn[checked:end]]):
                return end
        return None

    def _last_tokens(self, request: Request, drawn: Sequence[int], checked: int) -> list[int]:
        """Returns the last `_reach` tokens of the present turn that have been checked."""
        newest_first = chain(
            (drawn[at] for at in reversed(range(checked))),
            (request.sampled[at] for at in reversed(range(request.turn_start, len(request.sampled)))),
        )
        # Ids beyond the tokenizer's vocabulary spell nothing, and do not count.
        return list(islice(filter(self._is_known, newest_first), self._reach))[::-1]

    def _is_known(self, token: int) -> bool:
        return self._tokenizer.id_to_token(token) is not None

    def _spells_one(self, tokens: Sequence[int]) -> bool:
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return any(string in text for string in self._strings)
