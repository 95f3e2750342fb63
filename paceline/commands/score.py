"""`paceline score` runs the configured rewards on answers from a file, without a model."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import batched, chain, groupby
from typing import TYPE_CHECKING, Any

from paceline.driver.data import check_columns
from paceline.driver.inputs import scorer_setup
from paceline.driver.named_sources import check_rewarded
from paceline.recipe import load_config, names_a_recipe
from paceline.settings.config import Config
from policy.base.environment import keep_off_accelerators
from policy.base.episodes import Content, Episode, Finish, Group, Message, Prompt
from policy.base.errors import PacelineError
from policy.files.source import find_model
from policy.files.tokenizer import load_tokenizer
from rollout.config import UNIT_TESTS
from rollout.data.columns import PROMPT_COLUMNS, content_of, gold_of, how_to_give_gold, plain, reward_columns, source_of
from rollout.data.formats import Row
from rollout.data.sources import open_source
from rollout.data.tools import as_written
from rollout.rewards.functions import Form, form_of, load_reward, parameters_of, takes_environments
from rollout.rewards.scorer import Scorer
from rollout.rewards.unit_tests import check_row
from rollout.sandbox.pool import check_installed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("paceline")

NO_MODEL = "-"
"""This stands in for `model.name`, which the settings require and this command does not."""
GROUPS_AT_ONCE = 256


def score_file(file: str, arguments: list[str]) -> Iterator[dict[str, Any]]:
    """Yields a result for each row, in order. Neighbouring rows that differ only in their completion are one group."""
    keep_off_accelerators()
    has_recipe = bool(arguments) and names_a_recipe(arguments[0])
    config = load_config(*arguments) if has_recipe else load_config(f"model.name={NO_MODEL}", *arguments)
    rows = list(open_source("FILE", file, config.data.subset, config.data.train_split))
    if not rows:
        raise PacelineError(f'{file} is empty. Write a line such as {{"completion": "So 4.", "answer": "4"}}.')
    if UNIT_TESTS in config.rewards.functions:
        check_installed(f"rewards.functions={UNIT_TESTS}")
    config.rewards.check_sources()
    check_rewarded(config, file, dict.fromkeys(map(source_of, rows)))
    config = _without_live_rewards(config)
    functions = config.rewards.parsed_functions
    by_source: dict[str | None, dict[str, None]] = defaultdict(dict)
    for row in rows:
        by_source[source_of(row)] |= dict.fromkeys(_prompt_columns(config, row))
    check_columns(config, functions, by_source, file)
    groups = _groups(config, rows, dict.fromkeys(chain(*by_source.values())))

    setup = scorer_setup(config, None, functions)
    remaining_rows = iter(rows)
    with closing(Scorer(setup)) as scorer:
        for batch in batched(groups, GROUPS_AT_ONCE if setup.has_async else 1):
            for group in scorer.score(batch, step=0, at_once=config.rewards.max_concurrency):
                for position in range(len(group.episodes)):
                    yield _result(next(remaining_rows), group, position)


def _without_live_rewards(config: Config) -> Config:
    """Leaves out the rewards that need an episode's live environment, which a file does not have."""
    rewards = config.rewards
    weights = rewards.weights or [1.0] * len(rewards.functions)
    kept = {
        str(code): weight
        for code, weight in zip(rewards.parsed_functions, weights, strict=True)
        if not takes_environments(code)
    }
    if not kept:
        raise PacelineError(
            "No reward can score a file: rewards.functions has none that does without a live environment. Name one."
        )
    if config.env.factory or len(kept) < len(weights):
        log.warning(f"The file has no live environments, so it is scored only by {', '.join(kept)}.")
    changes = {"functions": list(kept), "weights": list(kept.values())}
    return config.model_copy(update={"rewards": rewards.model_copy(update=changes)})


def _result(row: Row, group: Group, position: int) -> dict[str, Any]:
    episode = group.episodes[position]
    result: dict[str, Any] = {row.unit: row.number, "reward": episode.reward, "rewards": episode.rewards}
    if episode.extra:
        result["extra"] = _for_json(episode.extra)
    if episode.failed:
        own_failures = [failure for failure in group.failures if position in failure.episodes]
        result["errors"] = [f"{failure.function}: {failure.summary}" for failure in own_failures]
    return result


def _for_json(value: Any) -> Any:
    """Returns a logged value as JSON can hold it: None replaces NaN and infinity, and text replaces bytes."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    return str(value)


def _groups(config: Config, rows: list[Row], columns: dict[str, None]) -> list[Group]:
    """Makes an episode of each row, and a group of each stretch of rows that have the same prompt."""
    tokenizer = _tokenizer_if_needed(config, rows)
    pairs = [(_episode(row, tokenizer), _prompt(config, row, columns)) for row in rows]
    return [
        Group(0, prompt, tuple(episode for episode, _ in members))
        for prompt, members in groupby(pairs, key=lambda pair: pair[1])
    ]


def _prompt(config: Config, row: Row, columns: dict[str, None]) -> Prompt:
    data = config.data
    content: Content = ""
    if data.prompt_column or data.template or any(plain(name) in PROMPT_COLUMNS for name in row.columns):
        content = content_of(row, data, may_be_empty=bool(config.env.factory))
    # Rewards get completions in the form that the prompt has, and the file shows which form they expect.
    if isinstance(_column(row, "completion"), list) and isinstance(content, str):
        content = [{"role": "user", "content": content}]
    source = source_of(row)
    rewards = config.rewards.for_source(source)
    gold = gold_of(row, data, rewards)
    if rewards.needs_gold and gold is None:
        raise PacelineError(f"{row} has no final answer. {how_to_give_gold(rewards)}")
    if UNIT_TESTS in rewards.functions:
        try:
            check_row(_prompt_columns(config, row))
        except ValueError as error:
            raise PacelineError(f"{row}: {error}") from None
    text = content if isinstance(content, str) else ""
    return Prompt((), text, content, gold, columns | _prompt_columns(config, row), source)


def _prompt_columns(config: Config, row: Row) -> dict[str, Any]:
    """Returns the columns that rewards get, but for `finish`: it describes one answer, and must not split a group."""
    columns = reward_columns(row, config.data, config.rewards.needs_gold_only_elsewhere(source_of(row)))
    return {name: value for name, value in columns.items() if plain(name) != "finish"}


def _tokenizer_if_needed(config: Config, rows: list[Row]) -> "PreTrainedTokenizerBase | None":
    """Loads the model's tokenizer, if a reward takes `completion_ids` and some row lacks them."""
    in_trls_form = [code for code in config.rewards.parsed_functions if form_of(load_reward(code)) is Form.TRL]
    parameters = [parameter for code in in_trls_form for parameter in parameters_of(code)]
    names_ids = any(parameter.name == "completion_ids" for parameter in parameters)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if all(_column(row, "completion_ids") is not None for row in rows):
        return None
    if config.model.name != NO_MODEL and (names_ids or takes_all):
        return load_tokenizer(find_model(config.model.name, has_weights=False))
    if names_ids:
        log.warning("completion_ids are the answers' bytes. For tokens, add such a column or set model.name.")
    return None


def _episode(row: Row, tokenizer: "PreTrainedTokenizerBase | None") -> Episode:
    text = _column(row, "completion")
    messages: tuple[Message, ...] = ()
    if isinstance(text, list) and text and all(isinstance(message, dict) for message in text):
        # Rewards get the whole conversation. Its answer is the model's last turn, even if a tool's result follows.
        messages = tuple({"role": "assistant"} | as_written(message, row) for message in text)
        turns = [message for message in messages if message["role"] == "assistant"]
        text = (turns[-1].get("content") or "") if turns else None
    if not isinstance(text, str):
        raise PacelineError(f"{row} has no text in a column called completion. Add the answer to score.")
    ids = _column(row, "completion_ids")
    if ids is None:
        ids = tokenizer.encode(text, add_special_tokens=False) if tokenizer else text.encode(errors="replace")
    elif not isinstance(ids, list):
        raise PacelineError(f"{row}: completion_ids is {ids!r:.40}. Give a list of numbers, or leave it out.")
    return Episode(tuple(ids), (0.0,) * len(ids), 0, _finish(row), text, messages=messages)


def _finish(row: Row) -> Finish:
    finish = _column(row, "finish")
    if finish not in (None, "stop", "length", "turns", "timeout"):
        raise PacelineError(
            f"{row}: finish is {finish!r:.40}. Write length for an answer that was cut off, turns or timeout for a "
            "conversation that ended so, and otherwise stop."
        )
    return finish or "stop"


def _column(row: Row, name: str) -> Any:
    return next((value for own, value in row.columns.items() if plain(own) == name), None)
