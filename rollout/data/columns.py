"""Finds the prompt and the answer among a row's columns. It looks at each row anew, so sources may differ in layout."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from policy.base.corrections import note_correction
from policy.base.episodes import Content
from policy.base.errors import PacelineError
from policy.base.metric_names import can_name_a_source
from rollout.config import PLACEHOLDER, DataConfig, RewardsConfig
from rollout.data.formats import Row
from rollout.data.gold import check_spreadsheet_number, is_stand_in, out_of_list
from rollout.rewards.answers import gold_answer
from rollout.rewards.json_reward import gold_json

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
ANSWER_COLUMNS = ("answer", "solution", "expected_answer", "ground_truth", "reward_model")
# TRL keeps these from reward functions, whose own arguments they resemble.
HIDDEN_COLUMNS = ("prompt", "completion", "completion_ids")
NO_PROMPT: Content = [{"role": "user", "content": ""}]
"""The content of a row whose environment is to write the whole prompt."""
LONGEST_TEXT = 2_000_000
"""A prompt or a worked solution of more characters than this is dropped unread."""
SOURCE_COLUMN = "data_source"
"""As in verl, this column names a row's source."""
LONGEST_SOURCE_NAME = 200
SHOWN_ANSWER = 2000
"""The episode files keep this many characters of a row's answer."""


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Spells a column's name as a function's argument would: 'Expected Answer' becomes expected_answer."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def content_of(row: Row, config: DataConfig, may_be_empty: bool = False) -> Content:
    """Returns the row's prompt as a string or as messages, after `data.template`.

    `may_be_empty` says that an environment's `reset` may write the whole prompt. As in TRL, only a column that is
    called `prompt` is then taken for one, since `reset` may itself return the `question` or keep the `problem` hidden.
    """
    template = config.template
    if may_be_empty and not (template or config.prompt_column or _has_a_prompt(row)):
        return NO_PROMPT
    if template and not any(plain(name) == "prompt" for name in PLACEHOLDER.findall(template)):
        # The template is made of other columns alone, so the row needs no prompt column.
        return _fill(template, row, "")
    content = _find(row, config.prompt_column, PROMPT_COLUMNS, "data.prompt_column")
    if type(content) in (int, float):
        content = str(content)
    if isinstance(content, list) and content and all(map(_is_message, content)):
        return _conversation(content, row, template)
    if not (isinstance(content, str) and content.strip()):
        raise PacelineError(
            f"{row}: the prompt is {content!r:.60}. Give it text, or a list of messages with role and content."
        )
    return _fill(template, row, content) if template else content


def _has_a_prompt(row: Row) -> bool:
    values = [value for name, value in row.columns.items() if plain(name) == "prompt"]
    return any(value.strip() if isinstance(value, str) else value is not None for value in values)


def _conversation(messages: list[dict[str, Any]], row: Row, template: str | None) -> Content:
    """Returns a cleaned copy of the messages, with the template applied to the last."""
    if messages[-1]["role"] == "assistant":
        raise PacelineError(f"{row}: the prompt ends with the assistant's message. Remove that message.")
    cleaned = []
    for message in messages:
        # Parquet gives each message every key that any message has.
        filled = {key: value for key, value in message.items() if value is not None}
        content = message.get("content")
        cleaned.append(filled | {"content": None if content is None else _text(content, row)})
    if template:
        cleaned[-1]["content"] = _fill(template, row, cleaned[-1]["content"])
    return cleaned


def answer_of(row: Row, config: DataConfig) -> Any:
    """Returns the value of the row's answer column. verl keeps it in a map, under `ground_truth`."""
    answer = _find(row, config.answer_column, ANSWER_COLUMNS, "data.answer_column")
    return answer.get("ground_truth", answer) if isinstance(answer, dict) else answer


def answer_as_text(row: Row, config: DataConfig) -> str | None:
    """Returns the row's answer for people to read, or None if it has none."""
    try:
        answer = answer_of(row, config)
        if answer is None:
            return None
        text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
    except (PacelineError, TypeError, ValueError):
        # No reward needs this text, so a row without the column, or with a value that JSON cannot hold, is no error.
        return None
    return text[:SHOWN_ANSWER].encode(errors="replace").decode()


def source_of(row: Row) -> str | None:
    """Returns the row's `data_source`, if it has one that can be a part of a metric's name."""
    value = row.columns.get(SOURCE_COLUMN)
    name = str(value).strip() if isinstance(value, str | int) else ""
    is_usable = 0 < len(name) <= LONGEST_SOURCE_NAME and name.isprintable() and can_name_a_source(name)
    return name if is_usable else None


def gold_of(row: Row, config: DataConfig, rewards: RewardsConfig, setting: str = "data.train") -> str | None:
    """Returns the row's final answer as the built-in rewards compare it, or None if it has none or none is needed.

    `setting` is the one that named the row's source.
    """
    if not rewards.needs_gold:
        return None
    if "json" in rewards.functions:
        return _json_gold_of(row, config)
    as_mathematics = "math" in rewards.functions
    given = answer_of(row, config)
    if isinstance(given, str) and len(given) > LONGEST_TEXT:
        return None
    answer = out_of_list(given, as_mathematics)
    if is_stand_in(answer, as_mathematics):
        if isinstance(given, str):
            note_correction(setting, "A row whose answer is a stand-in, such as NaN, n/a or proof, is now dropped.")
        return None
    gold = gold_answer(answer, prose=not as_mathematics)
    # A list always had no answer, but the text of one was taken for the answer itself.
    if answer is not given and (gold is not None or not isinstance(given, list)):
        note_correction(setting, "An answer that is a list now counts as its one item, and as none if it has several.")
    if as_mathematics and gold:
        check_spreadsheet_number(gold, row)
    return gold


def how_to_give_gold(rewards: RewardsConfig) -> str:
    """Returns the advice for a row in which `gold_of` finds no answer."""
    if "json" in rewards.functions:
        return "Give the answer as a JSON object or array."
    return (
        "Give one answer alone, or mark it with #### or \\boxed{}. If it is an object, or a list of several items, "
        "set rewards.functions=json."
    )


def reward_columns(row: Row, config: DataConfig, may_lack_answer: bool = False) -> dict[str, Any]:
    """Returns the columns that a user's reward gets, each under its own name and under its plain one.

    `may_lack_answer` says that `data.answer_column` may be meant for other sources than this row's.
    """
    visible = {name: value for name, value in row.columns.items() if plain(name) not in HIDDEN_COLUMNS}
    columns = {plain(name): value for name, value in visible.items()} | visible
    if config.answer_column:
        try:
            columns["answer"] = answer_of(row, config)
        except PacelineError:
            if not may_lack_answer:
                raise
    return columns


def _json_gold_of(row: Row, config: DataConfig) -> str | None:
    answer = answer_of(row, config)
    if is_stand_in(answer, as_mathematics=False):
        return None
    gold = gold_json(answer)
    if gold is None and answer is not None:
        raise PacelineError(
            f"{row}: the answer is {answer!r:.60}, and the json reward needs a JSON object or array. Correct the row. "
            "For answers that are numbers or text, set rewards.functions=math or rewards.functions=exact."
        )
    return gold


def _find(row: Row, named: str | None, usual: tuple[str, ...], setting: str) -> Any:
    """Returns the value of the column that `setting` has `named`, or else of the first `usual` one that is filled."""
    by_name = {plain(name): value for name, value in row.columns.items()}
    if named and plain(named) not in by_name and "." in named:
        outer, _, inner = named.partition(".")
        if isinstance(nested := by_name.get(plain(outer)), dict):
            return _find(row._replace(columns=nested), inner, (), setting)
    if named and named in row.columns:
        # Of columns with the same plain name, the one that is spelled as in the setting wins.
        by_name[plain(named)] = row.columns[named]
    names = (plain(named),) if named else usual
    present = [by_name[name] for name in names if name in by_name]
    if not present:
        raise _no_column(row, [named] if named else usual, setting)
    # A row of a pandas frame holds its lists as arrays.
    values = (value.tolist() if isinstance(value, np.ndarray) else value for value in present)
    # pandas writes a missing value as NaN, which differs from itself.
    return next((value for value in values if value is not None and value == value), None)


def _no_column(row: Row, wanted: Sequence[str], setting: str) -> PacelineError:
    names = " ".join(", ".join(row.columns)[:200].split())
    message = f"{row} has no column called {' or '.join(wanted)}: it has {names}. Name the right one in {setting}."
    if row.separator:
        message += " The file's first line must name the columns, so remove any title above their names."
    return PacelineError(message)


def _fill(template: str, row: Row, prompt: Any) -> str:
    """Replaces each placeholder in `data.template` by the prompt or by a column of the row."""

    def value(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        text = prompt if plain(name) == "prompt" else _find(row, name, (), "data.template")
        if text is None:
            raise PacelineError(f"{row}: '{name}' is empty, and data.template uses it. Fill in or remove the row.")
        return str(text)

    return PLACEHOLDER.sub(value, template)


def _text(content: Any, row: Row) -> str:
    """Returns a message's content as one string. It may be given as a list of text parts."""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise PacelineError(f"{row}: a message's content is {content!r:.60}. Give it text only.")
    return "".join(part["text"] for part in parts)


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    # A message that calls tools needs no text.
    return message.get("content") is not None or bool(message.get("tool_calls"))
