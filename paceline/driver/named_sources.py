"""Checks the names in `data.weights` and `rewards.sources` against the rows', and says what each source gets."""

import logging
from collections.abc import Collection, Mapping

from paceline.settings.config import Config
from policy.base.episodes import Prompt
from policy.base.errors import PacelineError
from rollout.data.prompts import Prompts

log = logging.getLogger("paceline")

LISTED_SOURCES = 20
"""A message names at most this many sources."""


def check_weights(config: Config, train: Prompts) -> None:
    """Refuses `data.weights` unless all rows have names, and each weight is that of a source with rows."""
    weights = config.data.weights
    if not weights:
        return
    if None in train.counts:
        raise PacelineError(
            f"data.weights is for named sources, and {train.counts[None]:,} rows of data.train have no name. "
            f"{_how_to_name('data.train')} To do without weights, set data.weights=null."
        )
    names = train.names
    for name in weights:
        if name not in names:
            raise PacelineError(
                f"data.weights.{name} names no source that has rows to train on. Use {_listed(names)}, or set "
                f"data.weights.{name}=null."
            )
    if not any(map(config.data.weight_of, names)):
        raise PacelineError("data.weights gives every source the weight 0. Raise one.")


def check_rewarded(config: Config, setting: str, sources: Collection[str | None]) -> None:
    """Refuses rows for which `rewards.sources` cannot say which rewards apply, or leaves none."""
    rewards = config.rewards
    if not rewards.sources:
        return
    if None in sources:
        raise PacelineError(
            f"rewards.sources chooses the rewards by the name of a row's source, and {setting} has rows without one. "
            f"{_how_to_name(setting)}"
        )
    if config.env.factory or config.teacher.name:
        # The environment may give the reward, and a teacher needs none.
        return
    for source in sources:
        if not rewards.for_source(source).functions:
            settings = " or ".join(f"rewards.sources.{function}" for function in rewards.sources)
            raise PacelineError(f"No reward applies to the source {source} in {setting}. Add {source} to {settings}.")


def check_reward_sources(config: Config, names: Collection[str]) -> None:
    """Refuses a name in `rewards.sources` that is not among `names`, which are those of all the run's sources."""
    for function, sources in config.rewards.sources.items():
        if unknown := [source for source in sources if source not in names]:
            choices = f"Use {_listed(names)}." if names else _how_to_name("data.train")
            raise PacelineError(
                f"rewards.sources.{function} names {unknown[0]}, which is no source of data.train or data.eval. "
                f"{choices}"
            )


def announce_training(config: Config, train: Prompts) -> None:
    """Logs each source's share of the prompts, how often that uses its rows, and its rewards."""
    counts = train.counts
    if len(counts) == 1:
        return
    weights = {name: config.data.weight_of(name) if config.data.weights else rows for name, rows in counts.items()}
    tickets = config.for_rows(len(train)).steps * config.rl.prompts_per_step
    for name in train.names[:LISTED_SOURCES]:
        share = weights[name] / sum(weights.values())
        log.info(
            f"{name}: {share:.1%} of the prompts, or {share * tickets / counts[name]:,.2f} epochs of its "
            f"{counts[name]:,} rows{_rewards_of(config, name)}"
        )


def announce_held_out(config: Config, held_out: Prompts) -> None:
    """Logs each held-out set's size, its rewards, and what its accuracy is measured by."""
    counts = held_out.counts
    if len(counts) == 1 and not config.rewards.sources:
        return
    for name in held_out.names[:LISTED_SOURCES]:
        judges = config.rewards.correctness_for(name)
        if judges:
            accuracy = f"accuracy by {' or '.join(judges)}"
        else:
            accuracy = "no accuracy, unless rewards.correctness names one of its rewards"
        log.info(f"Held-out {name}: {counts[name]:,} prompts{_rewards_of(config, name)}; {accuracy}")


def trial_prompts(prompts: Mapping[str, Prompts]) -> list[Prompt]:
    """Returns the prompts to try the rewards on: the very first, and the first of each other named source."""
    first: dict[str | None, Prompt] = {}
    for rows in prompts.values():
        for prompt in rows.first_of_each_source(1):
            if prompt.source or not first:
                first.setdefault(prompt.source, prompt)
    return list(first.values())


def _rewards_of(config: Config, source: str) -> str:
    names = config.rewards.for_source(source).names
    return f"; rewarded by {', '.join(names)}" if names else ""


def _how_to_name(setting: str) -> str:
    if setting in ("data.train", "data.eval"):
        return f"Write {setting}.NAME=..., or give each row a column data_source."
    return "Give each row a column data_source."


def _listed(names: Collection[str]) -> str:
    more = ", …" if len(names) > LISTED_SOURCES else ""
    return " or ".join(sorted(names)[:LISTED_SOURCES]) + more
