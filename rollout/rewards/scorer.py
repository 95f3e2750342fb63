"""A scorer decodes the answers of groups, runs the reward functions on them, and retries the calls that fail."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from policy.base.config import unless_auto
from policy.base.episodes import Episode, Failure, Group
from policy.base.errors import PacelineError
from rollout.config import UNIT_TESTS
from rollout.rewards.arguments import own_arguments
from rollout.rewards.calls import LARGEST_SCORE, Arguments, Scores
from rollout.rewards.decoding import AnswerDecoder
from rollout.rewards.process import RewardProcess
from rollout.setup import ScorerSetup
from rollout.user_code import Kind, UserCode

FIRST_PAUSE_S = 0.25
PAUSE_GROWTH = 4
LONGEST_PAUSE_S = 30
BUILT_IN_RETRIES = 1
"""A built-in reward fails the same way each time. One retry, episode by episode, finds the answer that is to blame."""
LENGTH_BUFFER_DIVISOR = 5
"""`rewards.length_buffer=auto` is `rollout.max_new_tokens` divided by this."""


@dataclass
class _GroupResults:
    """One group's results so far. `texts`, `rewards` and `extra` have an entry for each episode."""

    group: Group
    texts: list[str]
    rewards: list[dict[str, float | None]]
    extra: list[dict[str, Any]]
    failed: set[int] = field(default_factory=set)
    failures: list[Failure] = field(default_factory=list)
    logged: list[tuple[str, float]] = field(default_factory=list)
    retries: int = 0

    @property
    def played_out(self) -> list[int]:
        """The indices of the episodes that their environments saw to an end."""
        return [index for index, episode in enumerate(self.group.episodes) if episode.finish != "fault"]

    def add(self, name: str, indices: list[int], scores: Scores) -> None:
        """Records what the named function gave the episodes at `indices`."""
        self.logged += scores.metrics
        for position, index in enumerate(indices):
            self.rewards[index][name] = scores.values[position]
            self.extra[index] |= {column: values[position] for column, values in scores.extra.items()}


class _Call(NamedTuple):
    """One call of a reward function, on some episodes of one group."""

    results: _GroupResults
    indices: list[int]


class Scorer:
    def __init__(self, setup: ScorerSetup) -> None:
        self._setup = setup
        self._config = setup.rewards
        functions = setup.functions or setup.rewards.parsed_functions
        weights = setup.rewards.weights or [1.0] * len(functions)
        self._weights = {code.name: weight for code, weight in zip(functions, weights, strict=True)}
        self._functions = [code for code in functions if code.name not in setup.given_by_environment]
        self._decoder = AnswerDecoder(setup.tokenizer, setup.rewards.format_pattern) if setup.tokenizer else None
        self._process = RewardProcess(self._functions, setup.rewards.timeout_s, setup.compat, setup.rewards.kwargs)

    @property
    def has_async(self) -> bool:
        return any(self._process.is_async.values())

    def score(self, groups: Sequence[Group], step: int, at_once: int | None = None) -> list[Group]:
        """Returns the groups with their texts and rewards filled in.

        `step` is the number of finished steps, which functions see as `trainer_state.global_step`. `at_once` limits
        how many `async` calls are open at a time.
        """
        all_results = [self._empty_results(group) for group in groups]
        for code in self._functions:
            self._run(code, all_results, step, at_once)
        return [self._scored_group(results) for results in all_results]

    def close(self) -> None:
        self._process.close()

    def _empty_results(self, group: Group) -> _GroupResults:
        """Returns results that hold only what the group has brought from its environment."""
        episodes = group.episodes
        return _GroupResults(
            group,
            texts=[self._text_of(episode) for episode in episodes],
            rewards=[dict.fromkeys(self._weights) | episode.rewards for episode in episodes],
            extra=[dict(episode.extra) for episode in episodes],
            failed={index for index, episode in enumerate(episodes) if episode.failed},
            failures=list(group.failures),
            logged=list(group.logged),
            retries=group.retries,
        )

    def _text_of(self, episode: Episode) -> str:
        # Only a conversation's last turn is its answer, and what a tool wrote never is.
        if episode.messages or not self._decoder:
            return episode.text
        return self._decoder.text_of(episode.tokens)

    def _run(self, code: UserCode, all_results: list[_GroupResults], step: int, at_once: int | None) -> None:
        """Runs one function on all groups, and retries the calls that fail."""
        config = self._config
        is_own = code.kind is not Kind.BUILT_IN
        calls = [
            _Call(results, results.played_out)
            for results in all_results
            if results.played_out and config.applies(code.name, results.group.prompt.source)
        ]
        per_call = unless_auto(config.per_call, "episode" if config.max_concurrency else "group")
        takes_one_answer = code.name in self._process.taking_one_answer
        if takes_one_answer or (is_own and per_call == "episode"):
            calls = _one_by_one(calls)
        keeps_groups_whole = is_own and config.per_call == "group"
        retries = config.retries if is_own else BUILT_IN_RETRIES

        if not calls:
            return
        for retries_made in range(retries + 1):
            arguments = [
                self._own_arguments(call, step) if is_own else self._built_in_arguments(call) for call in calls
            ]
            outcomes = self._process.call(code.name, arguments, at_once)
            to_retry = []
            for call, outcome in zip(calls, outcomes, strict=True):
                if isinstance(outcome, Scores):
                    call.results.add(code.name, call.indices, outcome)
                elif retries_made < retries:
                    call.results.retries += 1
                    to_retry.append(call)
                else:
                    call.results.failures.append(replace(outcome, episodes=tuple(call.indices)))
                    call.results.failed.update(call.indices)
            if not to_retry:
                return
            calls = to_retry if keeps_groups_whole else _one_by_one(to_retry)
            if is_own:
                time.sleep(pause_before_retry_s(retries_made))

    def _built_in_arguments(self, call: _Call) -> Arguments:
        """Returns all that a built-in reward may take. Each gets only the arguments that it names."""
        prompt = call.results.group.prompt
        episodes = [call.results.group.episodes[index] for index in call.indices]
        limit = self._setup.max_new_tokens
        # Some chat templates open the thought themselves.
        opening = "<think>" if prompt.text.rstrip().endswith("<think>") else ""
        return {
            "completions": [opening + call.results.texts[index] for index in call.indices],
            "completion_ids": [list(episode.tokens) for episode in episodes],
            "cut_off": [self._is_cut_off(episode) for episode in episodes],
            "gold": [prompt.gold] * len(episodes),
            "columns": prompt.columns if UNIT_TESTS in self._config.functions else {},
            "code_timeout_s": self._setup.code_timeout_s,
            "marked_only": self._config.marked_only,
            "pattern": self._config.format_pattern,
            "limit": limit,
            "buffer": unless_auto(self._config.length_buffer, max(1, limit // LENGTH_BUFFER_DIVISOR)),
        }

    def _is_cut_off(self, episode: Episode) -> bool:
        """A limit of one token leaves no answer room to end by itself, so reaching it says nothing about the answer."""
        if self._setup.eval_max_new_tokens is None:
            had_one_token = self._setup.max_new_tokens == 1
        else:
            # Only its length shows which of the two limits an answer has reached.
            had_one_token = episode.finish == "length" and len(episode.tokens) == 1
        return episode.is_unfinished and not had_one_token

    def _own_arguments(self, call: _Call, step: int) -> Arguments:
        return own_arguments(call.results.group, call.indices, call.results.texts, step, self._setup.steps)

    def _scored_group(self, results: _GroupResults) -> Group:
        return replace(
            results.group,
            episodes=tuple(self._scored_episode(results, index) for index in range(len(results.texts))),
            failures=tuple(results.failures),
            retries=results.retries,
            logged=tuple(results.logged),
        )

    def _scored_episode(self, results: _GroupResults, index: int) -> Episode:
        scores = results.rewards[index]
        # An environment's own reward has the weight 1, as in TRL.
        terms = [self._weights.get(name, 1) * score for name, score in scores.items() if score is not None]
        failed = index in results.failed
        # A failure never counts as a 0, nor does the sum of the other functions stand in for it.
        reward = sum(terms) if terms and not failed else None
        if any(abs(term) > LARGEST_SCORE for term in terms):
            raise PacelineError(
                f"rewards.weights={self._config.weights} makes a reward too large to compute advantages from. "
                "Use smaller weights."
            )
        return replace(
            results.group.episodes[index],
            text=results.texts[index],
            reward=reward,
            rewards=scores,
            extra=results.extra[index],
            failed=failed,
        )


def pause_before_retry_s(retries_made: int) -> float:
    return min(LONGEST_PAUSE_S, FIRST_PAUSE_S * PAUSE_GROWTH**retries_made)


def _one_by_one(calls: list[_Call]) -> list[_Call]:
    """Splits the calls into one for each episode."""
    return [_Call(call.results, [index]) for call in calls for index in call.indices]
