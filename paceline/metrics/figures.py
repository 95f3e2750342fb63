"""Computes the metrics of scored groups, and the records of their episodes, for the run folder."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from paceline.metrics.accuracy import accuracy, format_rate, judge_of
from policy.base.episodes import Episode, Group
from policy.base.metric_names import LOGGED_PREFIX, REWARD_FUNCTION_PREFIX, Metric, in_evaluation, of_source
from policy.base.redaction import known_secrets
from rollout.config import RewardsConfig

type Metrics = dict[str, float | None]


def reward_metrics(groups: Sequence[Group]) -> Metrics:
    """Returns the metrics that a step and an evaluation both have."""
    episodes = _episodes(groups)
    failures = [failure.kind for group in groups for failure in group.failures]
    row: Metrics = {
        Metric.REWARD: _mean(episode.reward for episode in episodes),
        Metric.UNSCORED: sum(episode.reward is None for episode in episodes),
        Metric.REWARD_TIMEOUTS: failures.count("timeout"),
        Metric.REWARD_ERRORS: failures.count("error"),
        Metric.REWARD_RETRIES: sum(group.retries for group in groups),
    }
    for function in episodes[0].rewards:
        row[REWARD_FUNCTION_PREFIX + function] = _mean(episode.rewards[function] for episode in episodes)
    for name, values in _logged(groups).items():
        row[f"{LOGGED_PREFIX}{name}"] = fmean(values)
    played = _played_out(groups)
    row[Metric.GENERATED_TOKENS] = sum(episode.sampled_length for episode in played)
    # All of one held-out set's episodes may have ended in a fault.
    row[Metric.TOKENS_PER_EPISODE] = _mean(episode.sampled_length for episode in played)
    row[Metric.CUT_OFF] = _mean(episode.finish == "length" for episode in played)
    return row | _turn_metrics(groups)


def _turn_metrics(groups: Sequence[Group]) -> Metrics:
    """Returns the metrics of conversations and their environments. A run of single turns has none."""
    played = _played_out(groups)
    restarts, faults = sum(group.restarts for group in groups), len(_episodes(groups)) - len(played)
    has_turns = any(episode.messages for episode in played)
    row: Metrics = {}
    if has_turns or restarts or faults:
        row |= {Metric.ENV_RESTARTS: restarts, Metric.ENV_FAULTS: faults}
    if has_turns:
        row[Metric.TURNS] = fmean(episode.turns for episode in played)
        row[Metric.OUT_OF_TURNS] = fmean(episode.finish == "turns" for episode in played)
        row[Metric.ENV_TIMEOUTS] = sum(episode.finish == "timeout" for episode in played)
    if calls := [episode.tool_calls for episode in played if episode.tool_calls is not None]:
        row[Metric.CALL_FREQUENCY] = fmean(calls)
        row[Metric.FAILURE_FREQUENCY] = sum(episode.failed_calls for episode in played) / max(1, sum(calls))
    return row


def step_metrics(step: int, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> Metrics:
    """Returns the metrics of the episodes that a training step learned from."""
    episodes = _played_out(groups)
    total_logprob = sum(sum(episode.logprobs) for episode in episodes)
    tokens = sum(episode.sampled_length for episode in episodes)
    return (
        reward_metrics(groups)
        | {
            Metric.ZERO_VARIANCE: fmean(not any(of_group) for of_group in advantages),
            # Tokens are drawn from the whole distribution, so this is an unbiased estimate.
            Metric.ENTROPY: -total_logprob / tokens,
            Metric.MAX_LAG: max(step - 1 - episode.version for episode in episodes),
        }
        | _source_metrics(groups)
        | _teacher_metrics(episodes)
    )


def _teacher_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns an unbiased estimate of KL(sampler ‖ teacher), in nats a token, if a teacher has read the episodes."""
    gaps = [sum(one.logprobs) - sum(one.teacher_logprobs) for one in episodes if one.teacher_logprobs is not None]
    return {Metric.TEACHER_KL: sum(gaps) / sum(one.sampled_length for one in episodes)} if gaps else {}


def _source_metrics(groups: Sequence[Group]) -> Metrics:
    """Returns the metrics of each named source that has a prompt in the step."""
    row: Metrics = {}
    for source, own in _by_source(groups).items():
        row[of_source(Metric.REWARD, source)] = _mean(episode.reward for episode in _episodes(own))
        row[of_source(Metric.ZERO_VARIANCE, source)] = fmean(map(_has_equal_rewards, own))
    return row


def _has_equal_rewards(group: Group) -> bool:
    return len({episode.reward for episode in group.episodes if episode.tokens} - {None}) < 2


def draw_metrics(groups: Sequence[Group]) -> Metrics:
    """Returns the metrics of dynamic sampling. It keeps groups of mixed reward, so only first draws show progress."""
    return {
        Metric.REDRAWS: sum(len(group.discarded) for group in groups),
        Metric.FIRST_DRAW_REWARD: _mean(_first_draw_reward(group) for group in groups),
    }


def score_metrics(groups: Sequence[Group]) -> Metrics:
    """Returns those of a step's metrics that say how good its answers are. They are known before it learns."""
    return reward_metrics(groups) | draw_metrics(groups) | _source_metrics(groups)


def evaluation_metrics(groups: Sequence[Group], rewards: RewardsConfig) -> Metrics:
    """Returns an evaluation's metrics: those of all its prompts together, and then those of each named set."""
    row = _held_out_metrics(groups, rewards)
    for source, own in _by_source(groups).items():
        others = [function for function in rewards.sources if not rewards.applies(function, source)]
        left_out = {in_evaluation(REWARD_FUNCTION_PREFIX + function) for function in others}
        figures = _held_out_metrics(own, rewards)
        row |= {of_source(name, source): value for name, value in figures.items() if name not in left_out}
    return row


def _held_out_metrics(groups: Sequence[Group], rewards: RewardsConfig) -> Metrics:
    """They include the accuracy of the prompts that a correctness reward applies to, if there are any."""
    row = {in_evaluation(name): value for name, value in reward_metrics(groups).items()}
    row[Metric.EVAL_FORMAT_RATE] = format_rate(groups, rewards)
    row[Metric.EVAL_PROMPTS] = len(groups)
    if rewards.correctness_names:
        judged = [(group, judge) for group in groups if (judge := judge_of(group, rewards))]
        if len(judged) < len(groups):
            row[Metric.EVAL_UNJUDGED] = len(groups) - len(judged)
        if judged:
            row |= accuracy(judged)
    return row


def finite(row: Metrics) -> Metrics:
    """Returns the row as JSON can hold it: its names are plain strings, and None replaces NaN and infinity."""
    return {str(name): value if value is not None and math.isfinite(value) else None for name, value in row.items()}


def episode_records(groups: Sequence[Group], advantages: Sequence[Sequence[float]] | None) -> list[dict[str, Any]]:
    """Returns the contents of an episode file. An evaluation has no `advantages`."""
    secrets = known_secrets()
    return [
        {
            "ticket": group.ticket,
            "draw": len(group.discarded),
            "version": episode.version,
            "segments": episode.segments,
            "prompt": secrets.redact(group.prompt_of(episode).text),
            "prompt_tokens": group.prompt_of(episode).tokens,
            "question": secrets.redact_within(group.prompt_of(episode).question),
            "source": group.prompt.source,
            "answer": secrets.redact_within(group.prompt.answer),
            "text": episode.text,
            "tokens": episode.tokens,
            "logprobs": episode.logprobs,
            "teacher_logprobs": episode.teacher_logprobs,
            "mask": array("b", episode.mask.tobytes()),
            "messages": episode.messages,
            "finish": episode.finish,
            "fault": _fault_of(group, episode_index),
            "failed": [failure.function for failure in group.failures if episode_index in failure.episodes],
            "reward": episode.reward,
            "rewards": episode.rewards,
            "advantage": advantages[group_index][episode_index] if advantages else None,
            "extra": secrets.redact_within(episode.extra),
        }
        for group_index, group in enumerate(groups)
        for episode_index, episode in enumerate(group.episodes)
    ]


def _by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Returns the groups of each named source, in the order of the names."""
    by_source = defaultdict(list)
    for group in groups:
        if group.prompt.source:
            by_source[group.prompt.source].append(group)
    return dict(sorted(by_source.items()))


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _played_out(groups: Sequence[Group]) -> list[Episode]:
    """Returns the episodes that did not end in a fault of their environment."""
    return [episode for episode in _episodes(groups) if episode.finish != "fault"]


def _fault_of(group: Group, index: int) -> str | None:
    """Says how the environment of the group's episode failed, if it did."""
    faults = (failure for failure in group.failures if failure.kind == "environment" and index in failure.episodes)
    return next((f"{failure.function} failed: {failure.summary}" for failure in faults), None)


def _logged(groups: Sequence[Group]) -> dict[str, list[float]]:
    """Collects, by name, the values that reward functions passed to `log_metric`."""
    logged = defaultdict(list)
    for group in groups:
        for name, value in group.logged:
            logged[name].append(value)
    return logged


def _first_draw_reward(group: Group) -> float | None:
    if group.discarded:
        return group.discarded[0]
    return _mean(episode.reward for episode in group.episodes)


def _mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, or None if there are no such values."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
