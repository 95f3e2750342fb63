"""Turns the `data` settings into the prompts to train on and to evaluate on."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from paceline.driver.named_sources import (
    announce_held_out,
    announce_training,
    check_reward_sources,
    check_rewarded,
    check_weights,
)
from paceline.settings.config import Config
from paceline.settings.keys import setting_of
from policy.base.errors import PacelineError
from policy.base.output import redacting
from policy.base.redaction import excerpt, redact
from rollout.data.chat import Chat, template_variables
from rollout.data.columns import SOURCE_COLUMN
from rollout.data.formats import Row
from rollout.data.prompts import Prompts, Spool, joined
from rollout.data.reader import PromptReader
from rollout.data.sources import numbered, open_source
from rollout.rewards.functions import ENVIRONMENTS, check_arguments, check_keywords
from rollout.user_code import UserCode

log = logging.getLogger("paceline")

SHOWN_CHARACTERS = 1000
"""How much of the first prompt the log shows."""


def sources(config: Config, training: bool = True) -> dict[str, list[str]]:
    """Returns the places that the run reads, by their key: a setting, or a named entry such as `data.train.math`."""
    data = config.data
    if config.eval.every and not (data.eval or data.eval_fraction):
        raise PacelineError(f"eval.every={config.eval.every} needs held-out rows. Set data.eval or data.eval_fraction.")
    settings = []
    if training or data.eval_fraction:
        if not data.train and (config.epochs or data.eval_fraction or not config.env.factory):
            raise PacelineError("data.train is not set. Add data.train=... to the command, or set it in a recipe.")
        settings.append("data.train")
    if data.eval and config.eval.prompts:
        settings.append("data.eval")
    return {_key(setting, name): places for setting in settings for name, places in data.places(setting).items()}


def _key(setting: str, name: str | None) -> str:
    return f"{setting}.{name}" if name else setting


def _setting_and_name(key: str) -> tuple[str, str | None]:
    setting = setting_of(key)
    return setting, key[len(setting) + 1 :] or None


def open_rows(config: Config, key: str) -> Iterator[Row]:
    """Returns the rows of all places that `sources` gives for the key."""
    data = config.data
    setting, name = _setting_and_name(key)
    places = data.places(setting)[name]
    if setting == "data.train" and not places:
        # The environment makes each task by itself, from its seed.
        return numbered([{}], "a run without data.train")
    if setting == "data.train":
        return chain(*[open_source(setting, place, data.subset, data.train_split) for place in places])
    opened = [open_source(setting, place, data.subset, data.eval_split) for place in places]
    # Held-out sources are interleaved, so that the first `eval.prompts` rows have some of each.
    return (row for row in chain.from_iterable(zip_longest(*opened)) if row is not None)


def read_prompts(
    config: Config, rows: dict[str, Iterator[Row]], chat: Chat, functions: Sequence[UserCode], training: bool = True
) -> dict[str, Prompts]:
    """Checks the rows, also against the reward `functions`, and returns the prompts of `data.train` and `data.eval`.

    `rows` has the keys that `sources` gives. A setting is left out if any of its keys is missing.
    """
    data = config.data
    parts: dict[str, dict[str, Prompts]] = {}
    with redacting() if data.parsed_transform else nullcontext():
        for setting in ("data.train", "data.eval"):
            keys = [_key(setting, name) for name in data.places(setting)]
            if all(key in rows for key in keys):
                spool = Spool()
                parts[setting] = {key: _read_key(config, key, rows[key], chat, spool) for key in keys}
    found = {setting: joined(list(of_setting.values())) for setting, of_setting in parts.items()}
    if training:
        _check_names(config, found)
    for setting, prompts in found.items():
        if data.train or setting == "data.eval":
            check_rewarded(config, setting, prompts.counts)
        check_columns(config, functions, prompts.sources, setting)

    if "data.train" in found and data.eval_fraction:
        found["data.train"], rest = _hold_out(parts["data.train"], data.eval_fraction)
        if config.eval.prompts:
            found["data.eval"] = rest.first_of_each_source(config.eval.prompts)
    if "data.train" in found:
        found["data.train"] = _rows_to_draw(config, found["data.train"])
        if training:
            announce_training(config, found["data.train"])
    if held_out := found.get("data.eval"):
        announce_held_out(config, held_out)
        if train := found.get("data.train"):
            overlap = held_out.count_in(train)
            log.log(
                logging.WARNING if overlap else logging.INFO,
                f"{overlap:,} of the {len(held_out):,} held-out prompts are also in data.train",
            )
    return found


def _check_names(config: Config, found: dict[str, Prompts]) -> None:
    """Checks the names in `rewards.sources`, unless rows that were not read may have other names."""
    names: set[str] = set()
    for setting in ("data.train", "data.eval"):
        places = config.data.places(setting)
        if setting in found:
            names.update(found[setting].names)
        elif places.get(None):
            return
        names.update(filter(None, places))
    check_reward_sources(config, names)


def _hold_out(parts: dict[str, Prompts], fraction: float) -> tuple[Prompts, Prompts]:
    """Returns the prompts to train on, and those held out. Each key's rows give up the same fraction."""
    kept, rests = zip(*(prompts.hold_out(fraction, key) for key, prompts in parts.items()), strict=True)
    rest = joined(rests)
    # Two sources may have a prompt in common, which only one of them holds out.
    train = joined(kept).without(rest)
    log.info(f"data.eval_fraction holds out {len(rest):,} prompts, and leaves {len(train):,} rows to train on")
    return train, rest


def _rows_to_draw(config: Config, train: Prompts) -> Prompts:
    """Leaves out the sources whose weight is 0, and the rows beyond `data.max_rows`."""
    data = config.data
    check_weights(config, train)
    if data.weights:
        train = train.of_source(*filter(data.weight_of, train.names))
    if not (data.max_rows and data.max_rows < len(train)):
        return train
    subset = train.random_subset(data.max_rows, config.seed)
    if data.weights and (lost := sorted(set(train.names) - set(subset.names))):
        raise PacelineError(
            f"data.max_rows={data.max_rows} leaves no row of {lost[0]}. Raise it, or set data.weights.{lost[0]}=0."
        )
    log.info(f"data.max_rows keeps {len(subset):,} rows")
    return subset


def show_first_prompt(prompts: dict[str, Prompts]) -> None:
    """Logs a prompt as it is decoded from its ids, so that the log shows whatever the tokenizer does to it."""
    first = prompts.get("data.train") or prompts["data.eval"]
    text = first.chat.tokenizer.backend_tokenizer.decode(first[0].tokens, skip_special_tokens=False)
    log.info(f"The first prompt: {_shortened(text)!r}")


def check_columns(
    config: Config, functions: Sequence[UserCode], columns: Mapping[str | None, Collection[str]], setting: str
) -> None:
    """Refuses a reward function that needs a column which the rows of `setting` lack. `columns` is by source."""
    if config.compat.module:
        # Another trainer's wrapper adds arguments of its own.
        return
    live = [ENVIRONMENTS] if config.env.factory else []
    keywords = config.rewards.kwargs
    of_any_source = list(dict.fromkeys(chain(*columns.values())))
    for code in functions:
        if code.name not in config.rewards.sources:
            check_arguments(code, [*of_any_source, *live], setting, keywords)
            continue
        for source in columns:
            if config.rewards.applies(code.name, source):
                check_arguments(code, [*columns[source], *live], f"the source {source} in {setting}", keywords)
    # `manifests` skips a function that this machine cannot import, and that one may take the keyword.
    if len(functions) == len(config.rewards.functions):
        check_keywords(functions, keywords)


def _read_key(config: Config, key: str, rows: Iterator[Row], chat: Chat, spool: Spool) -> Prompts:
    setting, name = _setting_and_name(key)
    if transform := config.data.parsed_transform:
        rows = _transformed(config, transform, key, _with_source_column(rows, name), chat)
    limit = config.eval.prompts if setting == "data.eval" else None
    reader = PromptReader(key, chat, config.data, config.rewards, bool(config.env.factory), name=name, spool=spool)
    prompts = reader.read(_with_source_column(rows, name), limit)
    if not config.data.drop_duplicates:
        return prompts
    unique = prompts.without_duplicates()
    if dropped := len(prompts) - len(unique):
        log.info(f"{key}: dropped the {dropped:,} duplicates")
    return unique


def _with_source_column(rows: Iterator[Row], name: str | None) -> Iterator[Row]:
    """Gives a named source's rows that name as their `data_source`, so that a transform or a reward can see it."""
    for row in rows:
        if name and row.columns.get(SOURCE_COLUMN) is None:
            yield row._replace(columns=row.columns | {SOURCE_COLUMN: name})
        else:
            yield row


def _transformed(config: Config, transform: UserCode, key: str, rows: Iterator[Row], chat: Chat) -> Iterator[Row]:
    """Yields the rows as `data.transform` returns them, without those that it drops."""
    tokenizer: Any = copy(chat.tokenizer)
    tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, **template_variables(config.data))
    held_out = setting_of(key) == "data.eval"
    function = config.compat.wrap("transform", transform.load(), tokenizer=tokenizer, held_out=held_out)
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
        log.warning(f"{key}: data.transform dropped {dropped:,} rows.")


def _shortened(text: str) -> str:
    text = redact(text)
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"
