"""Turns an answer's ids into the text that rewards get: without control tokens, but with tags such as <think>.

Fine-tuning often adds an answer's tags to the tokenizer as special tokens, which plain decoding would leave out.
"""

import re
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

CLOSING_TAG = re.compile(r"[<\[][|｜]?/(?!s>)")
"""Matches the start of </tool_call> and [/THINK], but not of </s>, which ends a sequence."""
ABOUT_THE_ANSWER = re.compile(r"think|thought|reason|working|answer|solution", re.IGNORECASE)


def tags_among(tokens: Collection[str]) -> set[str]:
    """Returns the tokens that mark a part of an answer, as opposed to those that control the conversation."""
    closing = {token for token in tokens if CLOSING_TAG.match(token)}
    opening = {token.replace("/", "", 1) for token in closing}
    return {token for token in tokens if token in closing or token in opening or ABOUT_THE_ANSWER.search(token)}


class AnswerDecoder:
    def __init__(self, tokenizer: str, format_pattern: str) -> None:
        """`tokenizer` is JSON. A special token that `format_pattern` spells out is kept too."""
        self._tokenizer = Tokenizer.from_str(tokenizer)
        added = self._tokenizer.get_added_tokens_decoder()
        special = {token.content: token_id for token_id, token in added.items() if token.special}
        spelled = format_pattern.replace("\\", "")
        kept = tags_among([token.content for token in added.values()])
        kept |= {text for text in special if text in spelled}
        self._left_out = {token_id for text, token_id in special.items() if text not in kept}

    def text_of(self, tokens: Sequence[int]) -> str:
        # Ids beyond the tokenizer's vocabulary, which a padded embedding can produce, decode to nothing.
        shown = [token for token in tokens if token not in self._left_out]
        return self._tokenizer.decode(shown, skip_special_tokens=False)
