"""Turns the `data` settings into the prompts to train on and to evaluate on."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from paceline.settings.config import Config
from policy.base.errors import PacelineError
from policy.base.output import redacting
from policy.base.redaction import excerpt, redact
from rollout.data.chat import Chat, template_variables
from rollout.data.formats import Row
from rollout.data.prompts import Prompts
from rollout.data.reader import PromptReader
from rollout.data.sources import numbered, open_source
from rollout.rewards.functions import ENVIRONMENTS, check_arguments, check_keywords
from rollout.user_code import UserCode

log = logging.getLogger("paceline")

SHOWN_CHARACTERS = 1000
"""How much of the first prompt the log shows."""


def sources(config: Config, training: bool = True) -> dict[str, list[str]]:
    """Returns the sources that the run reads, by setting."""
    data = config.data
    if config.eval.every and not (data.eval or data.eval_fraction):
        raise PacelineError(f"eval.every={config.eval.every} needs held-out rows. Set data.eval or data.eval_fraction.")
    found = {}
    if training or data.eval_fraction:
        if not data.train and (config.epochs or data.eval_fraction or not config.env.factory):
            raise PacelineError("data.train is not set. Add data.train=... to the command, or set it in a recipe.")
        found["data.train"] = data.train
    if data.eval and config.eval.prompts:
        found["data.eval"] = data.eval
    return found


def open_rows(config: Config, setting: str) -> Iterator[Row]:
    """Returns the rows of all sources in `setting`, which is `data.train` or `data.eval`."""
    data = config.data
    if setting == "data.train" and not data.train:
        # The environment makes each task by itself, from its seed.
        return numbered([{}], "a run without data.train")
    if setting == "data.train":
        return chain(*[open_source(setting, source, data.subset, data.train_split) for source in data.train])
    opened = [open_source(setting, source, data.subset, data.eval_split) for source in data.eval]
    # Held-out sources are interleaved, so that the first `eval.prompts` rows have some of each.
    return (row for row in chain.from_iterable(zip_longest(*opened)) if row is not None)


def read_prompts(
    config: Config, rows: dict[str, Iterator[Row]], chat: Chat, functions: Sequence[UserCode]
) -> dict[str, Prompts]:
    """Checks each setting's rows, also against the reward `functions`, and returns its prompts under the same key."""
    data = config.data
    with redacting() if data.parsed_transform else nullcontext():
        found = {setting: _read_setting(config, setting, rows[setting], chat, functions) for setting in rows}
    train = found.get("data.train")
    if not train:
        return found

    if data.eval_fraction:
        train, rest = train.hold_out(data.eval_fraction)
        log.info(f"data.eval_fraction holds out {len(rest):,} prompts, and leaves {len(train):,} rows to train on")
        if config.eval.prompts:
            found["data.eval"] = rest.where(slice(config.eval.prompts))
    if data.max_rows and data.max_rows < len(train):
        train = train.random_subset(data.max_rows, config.seed)
        log.info(f"data.max_rows keeps {len(train):,} rows")
    found["data.train"] = train
    if held_out := found.get("data.eval"):
        overlap = held_out.count_in(train)
        log.log(
            logging.WARNING if overlap else logging.INFO,
            f"{overlap:,} of the {len(held_out):,} held-out prompts are also in data.train",
        )
    return found


def show_first_prompt(prompts: dict[str, Prompts]) -> None:
    """Logs a prompt as it is decoded from its ids, so that the log shows whatever the tokenizer does to it."""
    first = prompts.get("data.train") or prompts["data.eval"]
    text = first.chat.tokenizer.backend_tokenizer.decode(first[0].tokens, skip_special_tokens=False)
    log.info(f"The first prompt: {_shortened(text)!r}")


def check_columns(config: Config, functions: Sequence[UserCode], columns: Collection[str], setting: str) -> None:
    """Refuses a reward function that needs a column which the rows of `setting` lack."""
    if config.compat.module:
        # Another trainer's wrapper adds arguments of its own.
        return
    if config.env.factory:
        columns = [*columns, ENVIRONMENTS]
    for code in functions:
        check_arguments(code, columns, setting, config.rewards.kwargs)
    # `manifests` skips a function that this machine cannot import, and that one may take the keyword.
    if len(functions) == len(config.rewards.functions):
        check_keywords(functions, config.rewards.kwargs)


def _read_setting(
    config: Config, setting: str, rows: Iterator[Row], chat: Chat, functions: Sequence[UserCode]
) -> Prompts:
    if transform := config.data.parsed_transform:
        rows = _transformed(config, transform, setting, rows, chat)
    limit = config.eval.prompts if setting == "data.eval" else None
    prompts = PromptReader(setting, chat, config.data, config.rewards, bool(config.env.factory)).read(rows, limit)
    check_columns(config, functions, prompts.columns, setting)
    if not config.data.drop_duplicates:
        return prompts
    unique = prompts.without_duplicates()
    if dropped := len(prompts) - len(unique):
        log.info(f"{setting}: dropped the {dropped:,} duplicates")
    return unique


def _transformed(config: Config, transform: UserCode, setting: str, rows: Iterator[Row], chat: Chat) -> Iterator[Row]:
    """Yields the rows as `data.transform` returns them, without those that it drops."""
    tokenizer: Any = copy(chat.tokenizer)
    tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, **template_variables(config.data))
    function = config.compat.wrap("transform", transform.load(), tokenizer=tokenizer, held_out=setting == "data.eval")
    dropped = 0
    for row in rows:
        try:
            columns = function(row.columns)
        except (Exception, SystemExit) as error:
            detail = transform.describe_error(error)
            raise PacelineError(f"{row}: data.transform={transform} failed: {detail} Correct it or the row.") from error
        if columns is None:
            dropped += 1
        elif isinstance(columns, dict):
            yield row._replace(columns=columns)
        else:
            shown = excerpt(columns, 60)
            raise PacelineError(f"{row}: data.transform={transform} returned {shown}. Return a dict, or None.")
    if dropped:
        log.warning(f"{setting}: data.transform dropped {dropped:,} rows.")


def _shortened(text: str) -> str:
    text = redact(text)
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"
