"""Tokenises a rendered conversation so that the text of an environment in it never becomes the template's markup.

That text goes through the chat template between two fences, which tell afterwards where it ended up. The fences are
removed and the whole is tokenised at once, so ordinary text gets the ids that it would have had anyway.
"""

import hashlib
import re
from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING

from policy.base.episodes import Tokens
from policy.base.errors import PacelineError
from rollout.environments.call_formats import FORMATS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].*>|<.*[|｜]>|</?tool_response>")


class Fence:
    def __init__(self, contents: object) -> None:
        """`contents` is all that will be rendered. The mark is its digest, which it therefore cannot contain."""
        self.mark = hashlib.sha256(ascii(contents).encode()).hexdigest()[:32]

    def around(self, text: str) -> str:
        """Leaves white space at either end outside, so that a template can still trim it."""
        # A tokenizer refuses half of a surrogate pair.
        text = text.encode(errors="replace").decode()
        inner = text.strip()
        if not inner:
            return text
        start = len(text) - len(text.lstrip())
        return text[:start] + self.mark + inner + self.mark + text[start + len(inner) :]


class FencedEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        template = str(tokenizer.chat_template)
        tags = {tag for call_format in FORMATS for tag in call_format.tags}
        self.markup: dict[int, str] = {}
        """The tokens that give a conversation its structure. Other added tokens, such as Gemma's <table>, are text."""
        for token_id, token in tokenizer.added_tokens_decoder.items():
            text = token.content
            is_in_template = text.startswith(("<", "[")) and text in template
            if token.special or is_in_template or text in tags or LOOKS_LIKE_CONTROL.fullmatch(text):
                self.markup[token_id] = text
        # tokenizer.json may have been saved with either switched on.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()

    def markup_in(self, text: str) -> list[int]:
        """Returns the tokens of markup in a text that the template alone has written."""
        return [token for token in self.plain(text) if token in self.markup]

    def plain(self, text: str) -> list[int]:
        return list(self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    def encode(self, rendered: str, fence: Fence) -> tuple[str, Tokens]:
        """Returns the text without its fences, and its ids."""
        pieces = rendered.split(fence.mark)
        if len(pieces) % 2 == 0:
            raise PacelineError("The chat template cuts a part out of an environment's text. Set data.chat_template.")
        text = "".join(pieces)
        # Every second piece is inside a fence.
        piece_ends = list(accumulate(map(len, pieces)))
        encoding = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)

        tokens: list[int] = []
        spellings: dict[str, list[int]] = {}
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token not in self.markup or not _touches_fenced_text(start, end, piece_ends):
                tokens.append(token)
                continue
            written = text[start:end]
            if written not in spellings:
                spellings[written] = self._spelled_out(written)
            tokens += spellings[written]
        return text, tuple(tokens)

    def _spelled_out(self, text: str) -> list[int]:
        """Returns ordinary tokens for a text, by cutting it until no part is markup."""
        tokens = self.plain(text)
        # A single character is markup only if the vocabulary lacks it, and then no other token can stand for it.
        if len(text) <= 1 or self.markup.keys().isdisjoint(tokens):
            return tokens
        middle = len(text) // 2
        return self._spelled_out(text[:middle]) + self._spelled_out(text[middle:])


def _touches_fenced_text(start: int, end: int, piece_ends: list[int]) -> bool:
    first_piece = bisect_right(piece_ends, start)
    last_piece = bisect_right(piece_ends, end - 1)
    return first_piece % 2 == 1 or first_piece != last_piece
