"""Counts the rows that the model would not see as their author may expect, and warns of them once."""

import logging
from collections import Counter

from policy.base.corrections import note_correction
from policy.base.episodes import Content
from rollout.data.chat import Chat
from rollout.data.formats import Row
from rollout.data.tools import as_written, tools_column, tools_of

log = logging.getLogger("paceline")

CONTROL_TOKEN = (
    "The text spells a control token, and the model gets the real one. If that is not meant, remove it with "
    "data.transform."
)
NO_SCHEMAS = "The column tools holds no list of JSON schemas, so the model does not see it."
TOOLS_UNUSED = "The chat template has no place for the column tools. To show it, set data.chat_template."
CALLS_UNUSED = "The chat template has no place for a message's tool_calls. To show them, set data.chat_template."
TOOLS_REPLACED = "The model sees the tools of env.tools and env.factory, and not the column tools."
NOT_RAW = (
    "The prompt is a list of messages, which gets the chat template in spite of data.raw_prompts. To avoid that, "
    "give it as a string."
)


class ChatReport:
    def __init__(self, setting: str, chat: Chat) -> None:
        """`setting` is `data.train` or `data.eval`."""
        self._setting = setting
        self._chat = chat
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, row: Row, content: Content, text: str) -> None:
        """Looks at a row that is kept. `text` has all the text that it gives the template."""
        chat = self._chat
        if chat.raw_text(content) is not None:
            if not isinstance(content, str):
                note_correction(self._setting, "A message that is a ready prompt no longer gets the chat template.")
            return
        if token := chat.marks.control_token_in(text):
            self._count(CONTROL_TOKEN, f"{row}, with {token}")
        if tools_column(row):
            self._add_tools(row)
        if isinstance(content, str):
            return
        if chat.config.raw_prompts and not chat.offered:
            self._count(NOT_RAW, str(row))
        calls = [message["tool_calls"] for message in content if message.get("tool_calls")]
        if calls and not chat.template_uses("tool_calls"):
            self._count(CALLS_UNUSED, str(row))
        elif calls != as_written(calls, row):
            note_correction(self._setting, "The nulls that Parquet adds to tool_calls are now left out.")

    def log(self) -> None:
        for sentence, count in self._counts.items():
            rows = "1 row" if count == 1 else f"{count:,} rows"
            level = logging.INFO if sentence == NOT_RAW else logging.WARNING
            log.log(level, f"{self._setting}: {rows} (first {self._examples[sentence]}): {sentence}")

    def _add_tools(self, row: Row) -> None:
        if self._chat.offered:
            self._count(TOOLS_REPLACED, str(row))
        elif not self._chat.template_uses("tools"):
            self._count(TOOLS_UNUSED, str(row))
        elif tools_of(row) is None:
            self._count(NO_SCHEMAS, str(row))
        else:
            note_correction(self._setting, "The column tools now reaches the chat template.")

    def _count(self, sentence: str, example: str) -> None:
        self._counts[sentence] += 1
        self._examples.setdefault(sentence, example)
