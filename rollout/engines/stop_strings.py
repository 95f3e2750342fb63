"""Finds where an answer first spells a stop string. Both engines use this, so they stop at the same token."""

from collections.abc import Sequence
from itertools import islice

from tokenizers import Tokenizer


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: str) -> None:
        self._strings = strings
        self._tokenizer = Tokenizer.from_str(tokenizer)
        # A token has at least one byte, so a string spans at most as many tokens as it has bytes. One more token is
        # decoded, because a tokenizer may drop the space at the start of a text.
        self._reach = max(len(string.encode()) for string in strings) + 1

    def end(self, tokens: Sequence[int], checked: int, turn_start: int = 0) -> int | None:
        """Returns the length of the shortest prefix of `tokens` that spells a stop string, or None if none does.

        The first `checked` tokens are known to spell none, and those before `turn_start` are not looked at.
        """
        # Decoding starts `_reach` tokens back. Ids beyond the tokenizer's vocabulary spell nothing, and do not count.
        earlier = (at for at in reversed(range(turn_start, checked)) if self._is_known(tokens[at]))
        start = next(islice(earlier, self._reach - 1, None), turn_start)
        if not self._spells_one(tokens[start:]):
            return None
        for end in range(checked + 1, len(tokens) + 1):
            if self._spells_one(tokens[start:end]):
                return end
        return None

    def _is_known(self, token: int) -> bool:
        return self._tokenizer.id_to_token(token) is not None

    def _spells_one(self, tokens: Sequence[int]) -> bool:
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return any(string in text for string in self._strings)
