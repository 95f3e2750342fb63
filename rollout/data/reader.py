"""Checks every row once, before any chip is claimed, and says what was kept."""

import hashlib
import json
import logging
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from policy.base.episodes import Content
from policy.base.errors import PacelineError
from rollout.config import MOST_SOURCES, UNIT_TESTS, WITH_GOLD, DataConfig, RewardsConfig
from rollout.data.chat import Chat
from rollout.data.chat_report import ChatReport
from rollout.data.columns import (
    LONGEST_TEXT,
    SOURCE_COLUMN,
    answer_as_text,
    content_of,
    gold_of,
    how_to_give_gold,
    plain,
    reward_columns,
    source_of,
)
from rollout.data.formats import Row, size_of
from rollout.data.prompts import INDEX, Prompts, Spool
from rollout.data.tools import tools_column
from rollout.rewards.math_reward import is_readable
from rollout.rewards.unit_tests import check_row

log = logging.getLogger("paceline")

GOLD_SAMPLE = 100
"""The answers of this many rows are checked to be readable as mathematics."""
LISTED = 5
"""A warning names at most this many rows."""
ROWS_PER_BATCH = 1000
CHARACTERS_PER_BATCH = 1_000_000
"""A batch ends early once its rows have this many characters, since the tokenizer needs over 100 bytes for each."""
BYTES_PER_TOKEN = 128
"""No real text has more bytes to a token. So a prompt's size alone can show that it is too long."""
ALWAYS_TOKENISED = 1024 * BYTES_PER_TOKEN
"""A prompt of up to this many bytes is tokenised under any limit, so that a message can say which limit keeps it."""

type IndexEntry = tuple[int, int, int, int, int]
"""One element of an array of type `INDEX`."""


@dataclass
class _Tally:
    """Counts the rows that have some fault, and remembers the first few for a message."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.count += 1
        if self.count <= LISTED:
            self.first.append(str(row))

    def __str__(self) -> str:
        noun = "rows" if self.count > 1 else "row"
        more = ", …" if self.count > LISTED else ""
        return f"{self.count} {noun} ({', '.join(self.first)}{more})"


class PromptReader:
    """Turns the rows of one setting, or of one of its named entries, into `Prompts`."""

    def __init__(
        self,
        setting: str,
        chat: Chat,
        config: DataConfig,
        rewards: RewardsConfig,
        has_factory: bool = False,
        *,
        name: str | None = None,
        spool: Spool | None = None,
    ) -> None:
        """`setting` is for messages. With a factory, each row also goes to `reset`.

        `name` is the name of all the rows' source. Without it, each row's `data_source` names its own.
        """
        self._name = name
        self._has_factory = has_factory
        self._setting = setting
        self._chat = chat
        self._config = config
        self._rewards_for = cache(rewards.for_source)
        self._may_lack_answer = cache(rewards.needs_gold_only_elsewhere)
        self._keeps_columns = rewards.has_own or has_factory or UNIT_TESTS in rewards.functions
        self._spool = spool or Spool()
        self._digest = hashlib.sha256(f"{name}\n".encode() if name else b"")
        # With these settings a row's name changes the run, even where no reward gets its columns.
        self._digests_sources = bool(config.weights or rewards.sources) and not (name or self._keeps_columns)
        self._names: set[str] = set()
        """The names that the rows have had so far, whether they were kept or not."""
        self._numbers: dict[str | None, int] = {}
        """The sources of the rows that were kept, numbered as in `INDEX`."""
        self._columns: dict[str | None, dict[str, None]] = {}
        self._limit: int | None = None
        self._largest_prompt = min(max(config.max_prompt_tokens * BYTES_PER_TOKEN, ALWAYS_TOKENISED), LONGEST_TEXT)
        """A rendered prompt of more bytes than this is dropped untokenised."""
        self._kept: Counter[str | None] = Counter()
        self._too_long: list[int] = []
        """The lengths of the rows that were dropped for their length."""
        self._too_large = _Tally()
        self._no_gold = _Tally()
        self._first_without_gold: str | None = None
        """The source of the first row that had no final answer."""
        self._unnamed = _Tally()
        self._unreadable = _Tally()
        self._chat_report = ChatReport(setting, chat)

    def read(self, rows: Iterable[Row], limit: int | None = None) -> Prompts:
        """Checks the rows and returns the usable ones. With a `limit`, it returns only each source's first so many."""
        self._limit = limit
        entries = [np.zeros(0, INDEX)]
        try:
            for batch in _batches(rows, min(ROWS_PER_BATCH, limit or ROWS_PER_BATCH)):
                entries.append(np.array(self._read_batch(batch), INDEX))
                # Where the rows name their own sources, the very last may be the first of another.
                if not self._names and self._is_full(self._name):
                    break
        except PacelineError as error:
            raise PacelineError(f"{self._setting}: {error}") from error.__cause__
        sources = {source: list(columns) for source, columns in self._columns.items()}
        prompts = Prompts(self._chat, self._spool, np.concatenate(entries), sources, self._digest.hexdigest())
        self._report(prompts)
        self._chat_report.log()
        return prompts

    def _source_of(self, row: Row) -> str | None:
        if self._name or row.columns.get(SOURCE_COLUMN) is None:
            return self._name
        name = source_of(row)
        if name and (name in self._names or len(self._names) < MOST_SOURCES):
            self._names.add(name)
            return name
        self._unnamed.add(row)
        return None

    def _is_full(self, source: str | None) -> bool:
        return bool(self._limit and self._kept[source] >= self._limit)

    def _read_batch(self, batch: Sequence[Row]) -> list[IndexEntry]:
        """Renders and tokenises each row just as its draw will, so that no row can fail later."""
        wanted = [(row, source) for row in batch if not self._is_full(source := self._source_of(row))]
        if not wanted:
            return []
        rows = [row for row, _ in wanted]
        contents = [content_of(row, self._config, self._has_factory) for row in rows]
        lengths = self._lengths(rows, contents)
        entries = []
        for (row, source), content, tokens in zip(wanted, contents, lengths, strict=True):
            if self._is_full(source):
                continue
            if tokens is None:
                self._too_large.add(row)
            elif tokens > self._config.max_prompt_tokens:
                self._too_long.append(tokens)
            elif entry := self._keep_if_usable(row, source, content, tokens):
                entries.append(entry)
        return entries

    def _keep_if_usable(self, row: Row, source: str | None, content: Content, tokens: int) -> IndexEntry | None:
        """Keeps a row whose prompt fits, unless it lacks an answer that one of its source's rewards needs."""
        rewards = self._rewards_for(source)
        try:
            gold = gold_of(row, self._config, rewards, self._setting)
        except PacelineError as error:
            raise PacelineError(f"{error}{self._how_to_exempt(source)}") from None
        if gold is None and rewards.needs_gold:
            if not self._no_gold.count:
                self._first_without_gold = source
            self._no_gold.add(row)
            return None
        _in_utf8(gold or "", row)
        if UNIT_TESTS in rewards.functions:
            try:
                check_row(self._reward_columns(row, source))
            except ValueError as error:
                raise PacelineError(f"{row}: {error}{self._how_to_exempt(source, (UNIT_TESTS,))}") from None
        try:
            return self._keep(row, source, content, _as_bytes(content, row), gold, tokens)
        except (TypeError, ValueError, AttributeError, pickle.PicklingError) as error:
            # A script or a transform may put any object in a row, and JSON and pickle fail on it in all these ways.
            raise PacelineError(
                f"{row} has a value that cannot be sent to the rewards ({error}). Use text, numbers, lists and dicts."
            ) from None

    def _reward_columns(self, row: Row, source: str | None) -> dict[str, Any]:
        return reward_columns(row, self._config, self._may_lack_answer(source))

    def _how_to_exempt(self, source: str | None, functions: Sequence[str] = WITH_GOLD) -> str:
        """Returns a sentence to add to a message, if one of these rewards may be meant for other sources only."""
        rewards = self._rewards_for(source)
        for_all = [name for name in functions if name in rewards.functions and name not in rewards.sources]
        if not (source and for_all):
            return ""
        return f" If {for_all[0]} is not meant for {source}, list its own sources in rewards.sources.{for_all[0]}."

    def _keep(
        self, row: Row, source: str | None, content: Content, text: bytes, gold: str | None, tokens: int
    ) -> IndexEntry:
        """Adds a usable row to the temporary file and to the digest."""
        is_mathematics = "math" in self._rewards_for(source).functions
        if gold and is_mathematics and self._kept[source] < GOLD_SAMPLE and not is_readable(gold):
            self._unreadable.add(row)
        columns = self._reward_columns(row, source) if self._keeps_columns else {}
        self._columns.setdefault(source, {}).update(dict.fromkeys(columns))
        self._chat_report.add(row, content, text.decode())
        text += self._chat.beside_content(content, row)
        filled = {plain(name): value for name, value in columns.items() if value is not None}
        self._digest.update(text + json.dumps([gold, filled], default=str, sort_keys=True).encode())
        if self._digests_sources:
            self._digest.update(f"{source}\n".encode())
        if self._has_factory:
            # `reset` may make the task from any column, so rows with one prompt need not be the same task.
            if self._name and filled.get(SOURCE_COLUMN) == self._name:
                # A row is still the same task if it is listed again under another name, as to hold it out.
                del filled[SOURCE_COLUMN]
            text += json.dumps(filled, default=str, sort_keys=True).encode()
        key = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
        answer = gold or answer_as_text(row, self._config)
        start, size = self._spool.write(content, gold, answer, row._replace(columns=columns | tools_column(row)))
        self._kept[source] += 1
        return start, size, key, tokens, self._numbers.setdefault(source, len(self._numbers))

    def _lengths(self, rows: Sequence[Row], contents: list[Content]) -> list[int | None]:
        """Returns each prompt's length in tokens, or None for one that is too large to tokenise."""
        texts = {}
        for i, (row, content) in enumerate(zip(rows, contents, strict=True)):
            if size_of(content, row) <= LONGEST_TEXT:
                text = self._chat.render(content, row)
                if len(_in_utf8(text, row)) <= self._largest_prompt:
                    texts[i] = text
        lengths: list[int | None] = [None] * len(rows)
        for i, tokens in zip(texts, self._chat.encode([contents[i] for i in texts], list(texts.values())), strict=True):
            if not tokens:
                raise PacelineError(f"{rows[i]}: the prompt has no tokens. Fill in or remove the row.")
            lengths[i] = len(tokens)
        return lengths

    def _report(self, prompts: Prompts) -> None:
        """Logs what was kept and dropped, or raises if nothing was kept."""
        setting = self._setting
        limit = self._config.max_prompt_tokens
        too_long = self._too_long
        exempt = self._how_to_exempt(self._first_without_gold)
        if not prompts and self._no_gold.count:
            raise PacelineError(
                f"{setting}: no row has a final answer, beginning with {self._no_gold.first[0]}. "
                f"{how_to_give_gold(self._rewards_for(self._first_without_gold))}{exempt}"
            )
        if not prompts and too_long:
            raise PacelineError(
                f"data.max_prompt_tokens={limit} leaves none of the {len(too_long)} rows of {setting}. With the chat "
                f"template they have {min(too_long)} to {max(too_long)} tokens: use {max(too_long)} to keep them all."
            )
        too_large = f"{self._too_large} with a prompt of more than {self._largest_prompt:,} bytes"
        if not prompts and self._too_large.count:
            raise PacelineError(
                f"{setting} has only {too_large}, far more than data.max_prompt_tokens={limit}. Shorten the prompts."
            )
        if not prompts:
            raise PacelineError(f"{setting} is empty. Add some rows.")
        unique = prompts.unique
        count = len(too_long) + self._too_large.count
        dropped = f"dropped {count:,} longer than data.max_prompt_tokens={limit}" if count else "none too long"
        log.info(
            f"{setting}: kept {len(prompts):,} rows of up to {prompts.longest} tokens; {dropped}; "
            f"{unique:,} unique and {len(prompts) - unique:,} duplicates"
        )
        if self._too_large.count:
            log.warning(f"{setting}: dropped {too_large}.")
        if self._no_gold.count:
            log.warning(f"{setting}: dropped {self._no_gold} with no final answer.{exempt}")
        if self._unnamed.count:
            log.warning(
                f"{setting}: the {SOURCE_COLUMN} of {self._unnamed} is not used as a name. A name is a short text "
                f"without the words rewards and logged, and a setting's rows may have {MOST_SOURCES} different ones."
            )
        if self._unreadable.count:
            log.warning(
                f"{setting}: among the first {GOLD_SAMPLE}, {self._unreadable} have an answer that cannot be read "
                "as mathematics. Only the very same text will score 1."
            )


def _batches(rows: Iterable[Row], most_rows: int) -> Iterator[list[Row]]:
    """Yields the rows in batches that are small in number and in size, after checking each row's outline."""
    batch = []
    size = 0
    for count, row in enumerate(rows, 1):
        if odd_names := [name for name in row.columns if not isinstance(name, str)]:
            raise PacelineError(f"{row} has a column called {odd_names[0]!r:.60}. Name each column with text.")
        batch.append(row)
        size += size_of(row.columns, row)
        if count % most_rows == 0 or size >= CHARACTERS_PER_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _as_bytes(content: Content, row: Row) -> bytes:
    """Returns the bytes that identify a prompt. A string and one user message with that text are the same prompt."""
    if isinstance(content, list) and content == [{"role": "user", "content": content[0]["content"]}]:
        content = content[0]["content"]
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str, sort_keys=True)
    return _in_utf8(text, row)


def _in_utf8(text: str, row: Row) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise PacelineError(f"{row} holds half of a character, such as a cut-off emoji. Remove it.") from None
