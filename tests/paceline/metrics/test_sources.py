"""The figures, lines and warnings of a run with named sources."""

import pytest
from scipy.stats import binomtest

from paceline import PacelineError
from paceline.metrics.figures import evaluation_metrics, step_metrics
from paceline.metrics.progress import evaluation_line
from paceline.metrics.reward_watch import RewardWatch
from paceline.metrics.warnings import RunWarnings
from policy.base.episodes import Episode, Failure, Group, Prompt
from policy.base.metric_names import held_out_sets, training_sources
from rollout.config import RewardsConfig


def group(source, function, *scores, failed=None):
    """`function` gave the scores. `failed` names the function whose calls failed, if any did."""
    episodes = (
        Episode(
            (5,),
            (-1,),
            0,
            "stop",
            reward=score,
            rewards={"math": None, "own": None, function: score},
            failed=bool(failed),
        )
        for score in scores
    )
    failures = (Failure(failed, "error", "it broke."),) if failed else ()
    return Group(0, Prompt((1,), "", "", source=source), tuple(episodes), failures)


def rewards(**settings):
    return RewardsConfig(functions="math,f.py:own", **settings)


APART = {"math": "lab/sums", "own": "math"}
"""The second source has the name of the first one's reward."""
GROUPS = [group("lab/sums", "math", 1, 0), group("lab/sums", "math", 0, 0), group("math", "own", 1, 1)]


def test_each_set_has_its_own_accuracy_interval_and_pass_at_k():
    row = evaluation_metrics(GROUPS, rewards(sources=APART, correctness="math,own"))
    assert held_out_sets(row) == ["lab/sums", "math"]
    assert (row["eval/lab/sums/accuracy"], row["eval/math/accuracy"], row["eval/accuracy"]) == (0.25, 1, 0.5)
    assert (row["eval/lab/sums/pass@2"], row["eval/math/pass@2"], row["eval/math/prompts"]) == (0.5, 1, 1)
    assert row["eval/math/accuracy_low"] == pytest.approx(binomtest(1, 1).proportion_ci(method="wilson").low)
    assert row["eval/rewards/math"] == 0.25 and "eval/math/rewards/math" not in row
    whole, sums, other = evaluation_line(row).split("\n")
    assert whole.startswith("accuracy 0.500") and sums.startswith("  lab/sums: accuracy 0.250")
    assert other.startswith("  math: accuracy 1.000") and other.endswith("on 1 held-out prompts")
    assert "\n" not in evaluation_line(evaluation_metrics(GROUPS[:2], rewards(sources=APART)))


@pytest.mark.parametrize("sources", [APART, {}], ids=["by its sources", "by returning None"])
def test_another_tasks_prompts_are_left_out_even_if_their_own_reward_failed(sources):
    broken = [group("math", "own", None, None, failed="own"), group("lab/sums", "math", None, None, failed="math")]
    row = evaluation_metrics(GROUPS + broken, rewards(sources=sources))
    assert (row["eval/accuracy"], row["eval/unjudged"]) == (pytest.approx(1 / 6), 2)
    assert (row["eval/math/unjudged"], row["eval/math/reward"]) == (2, 1) and "eval/math/accuracy" not in row


def test_each_source_has_its_own_reward_curve():
    row = step_metrics(1, GROUPS, [[1, -1], [0, 0], [0, 0]])
    assert training_sources(row) == ["lab/sums", "math"]
    assert (row["reward/lab/sums/mean"], row["reward/math/mean"], row["rewards/math"]) == (0.25, 1, 0.25)
    assert (row["reward/lab/sums/zero_variance"], row["reward/math/zero_variance"]) == (0.5, 1)


HEALTHY = {"reward/zero_variance": 0.5, "cut_off": 0, "entropy": 1}


def test_a_source_that_teaches_nothing_is_named():
    warnings, row = RunWarnings(100), HEALTHY | step_metrics(1, GROUPS, [[1, -1], [0, 0], [0, 0]])
    (warning,) = [text for step in range(1, 30) for text in warnings.add(step, row)]
    assert warning.startswith("At step 20: no group of math had any reward variance")


def test_a_set_that_gets_worse_is_named_although_the_pooled_accuracy_holds():
    def evaluation(sums, other):
        groups = [group("lab/sums", "math", sums), group("math", "own", other)] * 20
        return evaluation_metrics(groups, rewards(sources=APART, correctness="math,own"))

    warnings = RunWarnings(100)
    warnings.add(0, evaluation(1, 0))
    for step in range(1, 7):
        warnings.add(step, HEALTHY | {"reward/mean": step / 10})
    (warning,) = warnings.add(6, evaluation(0, 1))
    assert "the accuracy on lab/sums fell from 1.00 to 0.00" in warning


def test_a_small_source_whose_reward_keeps_failing_stops_the_run():
    watch, broken = RewardWatch(0.5), group("math", "own", None, None, failed="own")
    for one in (*GROUPS[:2], *GROUPS[:2], broken) * 25:
        watch.check_group(one)
    with pytest.raises(PacelineError, match="52 of the last 52 episodes of math could not be scored"):
        watch.check_group(broken)
