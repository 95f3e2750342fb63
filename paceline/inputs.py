"""Loads and checks the model's description, the data and the rewards, before any chip is claimed."""

import logging
import os
from dataclasses import dataclass, replace
from unittest import mock

from actors.ledger import Ticket
from cluster.connect import for_actors, has_cluster
from cluster.placement import keep_off_accelerators
from paceline.config import Config
from policy.errors import PacelineError
from policy.source import ModelSource, find_model, load_tokenizer, locate_tensors, stop_tokens
from rollout.config import RewardsConfig
from rollout.prompts import Prompts, check_template_kwargs
from rollout.rewards import BUILT_IN, check_arguments, load_reward
from rollout.setup import Order, Sampling
from rollout.sources import load_rows

log = logging.getLogger("paceline")


@dataclass(frozen=True)
class Inputs:
    config: Config
    model: ModelSource
    tokenizer: str
    stop_tokens: tuple[int, ...]
    rewards: RewardsConfig
    """With paths that actors can follow."""
    train: Prompts
    held_out: Prompts | None

    @property
    def longest_prompt(self) -> int:
        return max(self.train.longest, self.held_out.longest if self.held_out else 0)

    @property
    def longest_episode(self) -> int:
        return self.longest_prompt + self.config.rollout.max_new_tokens

    def order_for(self, ticket: Ticket) -> Order:
        config, number, most = self.config, ticket.number, self.config.rollout.max_new_tokens
        if ticket.evaluates is None:
            prompt, sampling = self.train.for_ticket(number, config.seed), Sampling(most, config.rollout.temperature)
            return Order(number, prompt, config.rl.group_size, sampling, seed=(config.seed, 1, number))
        assert self.held_out
        # Every version gets the same draws, so that a difference between two evaluations is the model's.
        sampling = Sampling(most, config.eval.temperature, config.eval.top_k, config.eval.top_p)
        return Order(number, self.held_out[number], 1, sampling, seed=(config.seed, 2, number))


def load_inputs(config: Config, revision: str | None = None) -> Inputs:
    """`revision` is the model's commit on the hub, if the run has one already. The quickest checks come first."""
    data, functions = config.data, config.rewards.functions
    with mock.patch.dict(os.environ):
        keep_off_accelerators()
        for entry in functions:
            load_reward(entry)
    rows = {"data.train": load_rows("data.train", data.train, data.subset, data.train_split)}
    if data.eval and config.eval.prompts:
        rows["data.eval"] = load_rows("data.eval", data.eval, data.subset, data.eval_split)

    model = find_model(config.model.name, revision)
    tokenizer = load_tokenizer(model)
    if (size := max(tokenizer.get_vocab().values()) + 1) > model.architecture.vocab:
        raise PacelineError(
            f"model.name={model.name} has a tokenizer of {size} tokens but embeddings for {model.architecture.vocab}. "
            "Use the tokenizer that came with the weights."
        )
    check_template_kwargs(tokenizer, data)
    prompts = {}
    for setting, table in rows.items():
        limit = config.eval.prompts if setting == "data.eval" else None
        prompts[setting] = Prompts(table, tokenizer, data, setting=setting, needs_gold="math" in functions, limit=limit)
        for entry in functions:
            check_arguments(entry, prompts[setting].columns, setting)

    entries = [entry if entry in BUILT_IN else for_actors(entry) for entry in functions]
    inputs = Inputs(
        config,
        model if model.revision else replace(model, name=for_actors(model.name)),
        tokenizer.backend_tokenizer.to_str(),
        stop_tokens(model, tokenizer),
        config.rewards.model_copy(update={"functions": entries}),
        prompts["data.train"],
        prompts.get("data.eval"),
    )
    if inputs.longest_episode > model.architecture.context:
        raise PacelineError(
            f"The longest prompt ({inputs.longest_prompt} tokens) and rollout.max_new_tokens="
            f"{config.rollout.max_new_tokens} exceed the model's context of {model.architecture.context}. "
            "Lower rollout.max_new_tokens or data.max_prompt_tokens."
        )
    # On a cluster the weights are fetched by the hosts that need them, which the driver's does not.
    if model.revision and not has_cluster():
        log.info(f"Fetching the weights of {model.name}, unless they are in the cache")
        locate_tensors(model.folder(weights=True), model.architecture, model.name)
    return inputs
