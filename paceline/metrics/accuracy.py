"""Measures how often an evaluation's answers are right. An answer that could not be scored counts as wrong."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from statistics import NormalDist, fmean

from policy.base.episodes import Episode, Group
from policy.base.metric_names import PASS_AT_PREFIX, Metric
from rollout.config import RewardsConfig
from rollout.rewards.answers import final_answers, marked_answers, rational
from rollout.rewards.json_reward import json_answer

Z = NormalDist().inv_cdf(0.975)
"""The half-width of a 95% interval, in standard deviations."""
LONGEST_NUMBER = 100
"""Only this many characters of an answer are read as a number."""


def was_scored_by(group: Group, function: str) -> bool:
    """Returns whether a reward gave one of the group's answers a score, or would have had to but for a failure.

    A reward that gives None to all of a prompt's answers does not apply to that prompt.
    """
    if any(episode.rewards.get(function) is not None for episode in group.episodes):
        return True
    if any(failure.function == function or failure.kind == "environment" for failure in group.failures):
        return True
    # In an environment, the rewards after one that has failed are not called.
    return all(episode.failed and episode.messages for episode in group.episodes)


def judge_of(group: Group, rewards: RewardsConfig) -> str | None:
    """Returns the name of the reward that says which of the group's answers are right, or None if none does."""
    return next((name for name in rewards.correctness_for(group.prompt.source) if was_scored_by(group, name)), None)


def accuracy(judged: Sequence[tuple[Group, str]]) -> dict[str, float | None]:
    """Returns the accuracy with its interval and, if each prompt has several answers, pass@k and the majority's.

    Each group comes with the name of its judge. An answer is right if that reward scored it 1.
    """
    right = [[episode.rewards[judge] == 1 for episode in group.episodes] for group, judge in judged]
    mean = fmean(map(fmean, right))
    # The sample's size is the number of prompts, because the answers to one prompt are not independent.
    low, high = wilson(mean, len(judged))
    row: dict[str, float | None] = {
        Metric.EVAL_ACCURACY: mean,
        Metric.EVAL_ACCURACY_LOW: low,
        Metric.EVAL_ACCURACY_HIGH: high,
    }
    samples = len(right[0])
    if samples > 1:
        for k in pass_at_sizes(samples):
            row[f"{PASS_AT_PREFIX}{k}"] = fmean(pass_at(k, samples, sum(of_prompt)) for of_prompt in right)
        row[Metric.EVAL_MAJORITY] = fmean(_majority(group, judge) for group, judge in judged)
    return row


def format_rate(groups: Sequence[Group], rewards: RewardsConfig) -> float:
    """Returns the share of answers that are in the right format."""
    return fmean(_is_well_formed(one, group.prompt.source, rewards) for group in groups for one in group.episodes)


def _is_well_formed(episode: Episode, source: str | None, rewards: RewardsConfig) -> bool:
    """A reward whose name begins with `format` decides, if one applies to the source.

    Otherwise an answer must be JSON under the `json` reward, and must mark its final answer under any other.
    """
    names = [name for name in episode.rewards if rewards.applies(name, source)]
    if name := min((name for name in names if name.startswith("format")), default=None):
        return episode.rewards[name] == 1
    if "json" in names:
        return json_answer(episode.text, episode.is_unfinished) is not None
    return any(marked_answers(episode.text, episode.is_unfinished))


def wilson(accuracy: float, count: int) -> tuple[float, float]:
    """Returns the 95% score interval (Wilson 1927), which holds near 0 and 1 too."""
    centre = accuracy + Z**2 / (2 * count)
    spread = Z * math.sqrt(accuracy * (1 - accuracy) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max(0, (centre - spread) / scale), min(1, (centre + spread) / scale)


def pass_at_sizes(samples: int) -> list[int]:
    """Returns each k for which pass@k is reported."""
    powers_of_two = {2**exponent for exponent in range(samples.bit_length())}
    return sorted(powers_of_two | {samples})


def pass_at(k: int, samples: int, right: int) -> float:
    """Returns the chance that k of the samples include a right one. It is the estimator of Chen et al. 2021."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _majority(group: Group, correctness: str) -> float:
    """Returns the accuracy of the answer with the most votes. In a tie it is the mean over the tied answers."""
    right_by_vote = defaultdict(list)
    for episode in group.episodes:
        right_by_vote[_vote(episode, correctness)].append(episode.rewards[correctness] == 1)
    abstained = right_by_vote.pop(None, [])
    if not right_by_vote:
        return fmean(abstained)
    most_votes = max(map(len, right_by_vote.values()))
    return fmean(fmean(right) for right in right_by_vote.values() if len(right) == most_votes)


def _vote(episode: Episode, correctness: str) -> Fraction | str | None:
    """Returns what an episode votes for: its final answer, or else its whole text.

    An episode that was cut off before it gave a final answer abstains, and gets None.
    """
    cut_off = episode.is_unfinished
    if correctness == "json":
        if value := json_answer(episode.text, cut_off):
            return value
    elif answers := final_answers(episode.text, cut_off):
        number = rational(answers[-1][:LONGEST_NUMBER])
        return answers[-1] if number is None else number
    return None if cut_off else episode.text.strip()
