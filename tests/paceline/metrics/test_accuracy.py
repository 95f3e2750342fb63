from itertools import combinations
from statistics import fmean

import pytest
from scipy.stats import binomtest

from paceline.metrics.accuracy import pass_at, wilson
from paceline.metrics.figures import evaluation_metrics
from policy.base.episodes import Episode, Group, Prompt
from rollout.config import RewardsConfig


def accuracy(groups, reward):
    return evaluation_metrics(groups, RewardsConfig(functions=[reward]))


def format_rate(groups):
    return accuracy(groups, *groups[0].episodes[0].rewards)["eval/format_rate"]


def group(*texts):
    episodes = (Episode((), (), 0, "stop", text, rewards={"math": float("4" in text)}) for text in texts)
    return Group(0, Prompt((), "", ""), tuple(episodes))


@pytest.mark.parametrize(("right", "count"), [(0, 100), (64, 100), (5, 5)])
def test_the_interval_is_wilsons(right, count):
    assert wilson(right / count, count) == pytest.approx(tuple(binomtest(right, count).proportion_ci(method="wilson")))


@pytest.mark.parametrize("k", [1, 2, 5, 6])
def test_pass_at_k_is_the_mean_over_all_ways_to_choose_k(k):
    assert pass_at(k, 6, 2) == pytest.approx(fmean(map(any, combinations([1, 1, 0, 0, 0, 0], k))))


def test_votes_go_to_final_answers_and_a_tie_is_shared():
    groups = [group("So 4.", "\\boxed{4.0}", "5"), group("4", "5", "#### 5"), group("4", "5", "6")]
    row = accuracy(groups, "math")
    assert (row["eval/accuracy"], row["eval/majority"]) == pytest.approx((4 / 9, (1 + 0 + 1 / 3) / 3))
    assert (row["eval/pass@1"], row["eval/pass@2"], row["eval/pass@3"]) == pytest.approx((4 / 9, 7 / 9, 1))
    assert format_rate(groups) == 2 / 9


def scored(reward, *answers):
    """Each answer is its text, how it ended, and its score."""
    episodes = (Episode((), (), 0, finish, text, rewards={reward: score}) for text, finish, score in answers)
    return [Group(0, Prompt((), "", ""), tuple(episodes))]


def test_an_answer_that_was_cut_off_votes_only_with_a_finished_mark():
    right, unmarked, marked = ("So 4.", "stop", 1), ("5", "length", 0), ("\\boxed{5}, as", "length", 0)
    assert accuracy(scored("math", right, unmarked, unmarked), "math")["eval/majority"] == 1
    assert accuracy(scored("math", right, marked, marked), "math")["eval/majority"] == 0
    assert accuracy(scored("math", unmarked, unmarked), "math")["eval/majority"] == 0
    assert format_rate(scored("math", marked, ("#### 5", "length", 0))) == 0.5


def test_a_json_answer_votes_for_its_value_and_not_for_its_last_number():
    right = ('{"a": "x", "b": 4}', "stop", 1), ('{"b":4,"a":"x"}', "stop", 1)
    groups = scored("json", *right, ('{"a": "y", "b": 4}', "stop", 0), ("It is 4.", "stop", 0))
    assert accuracy(groups, "json")["eval/majority"] == 1
    assert format_rate(groups) == 0.75
