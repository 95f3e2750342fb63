import re
from dataclasses import replace
from pathlib import Path

import pytest

from paceline import PacelineError
from paceline.metrics.figures import evaluation_metrics, finite, step_metrics
from paceline.metrics.progress import evaluation_line
from paceline.metrics.reward_watch import RewardWatch
from policy.base.episodes import Episode, Failure, Group, Prompt
from policy.base.metric_names import EVAL_PREFIX, LOGGED_PREFIX, PASS_AT_PREFIX, REWARD_FUNCTION_PREFIX, Metric
from rollout.config import RewardsConfig

DOCS = Path(__file__).parents[3] / "docs"
TIMEOUT = Failure("judge", "timeout", "it was killed.")
JUDGED = RewardsConfig(functions="own.py:judge", correctness="judge")


def group(*rewards, failures=()):
    episodes = (
        Episode(
            (5,) * (i + 1),
            (-1.0,) * (i + 1),
            2 - i % 2,
            "stop" if i else "length",
            reward=r,
            rewards={"judge": r},
            failed=r is None,
        )
        for i, r in enumerate(rewards)
    )
    return Group(0, Prompt((1,), "", ""), tuple(episodes), failures, logged=(("calls", len(rewards)),))


def test_a_steps_row():
    row = step_metrics(3, [group(1, 0.5), group(None, None, None, None, failures=(TIMEOUT,))], [[1, -1], [0] * 4])
    assert row == {
        "reward/mean": 0.75,
        "reward/unscored": 4,
        "reward/timeouts": 1,
        "reward/errors": 0,
        "reward/retries": 0,
        "reward/zero_variance": 0.5,
        "rewards/judge": 0.75,
        "logged/calls": 3,
        "tokens/generated": 13,
        "tokens/per_episode": 13 / 6,
        "cut_off": 2 / 6,
        "entropy": 1,
        "lag/max": 1,
    }
    assert finite({"a": float("nan"), "b": 1}) == {"a": None, "b": 1}


def test_a_row_is_recorded_with_plain_strings_for_names_in_their_order():
    row = evaluation_metrics([group(1, 0)], JUDGED)
    assert list(finite(row)) == list(row)
    assert {type(name) for name in finite(row)} == {str}


def documented(page, heading):
    """Returns all that a section of a page in docs/ sets in backticks."""
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"`([^`\n]+)`", section))


def test_the_docs_describe_every_metric():
    # The table in runs.md leaves most of an evaluation's metrics to the table in results.md, and links to it.
    assert "results.md#evaluating" in (DOCS / "runs.md").read_text()
    described = documented("runs.md", "Metrics")
    described |= {EVAL_PREFIX + name for name in documented("results.md", "Evaluating")}
    names = {*Metric, f"{REWARD_FUNCTION_PREFIX}<function>", f"{LOGGED_PREFIX}<name>", f"{PASS_AT_PREFIX}k"}
    assert names - described == set()


def test_an_evaluation_is_summed_up_in_one_line():
    assert evaluation_line(evaluation_metrics([group(1, 0)], JUDGED)) == (
        "accuracy 0.500 (95%: 0.055 to 0.945)  pass@1 0.500  pass@2 1.000  majority 0.000  reward 0.500  "
        "on 1 held-out prompts"
    )
    assert "format_rate 0.500" in evaluation_line(
        {"eval/reward": 1, "eval/rewards/format": 0.5, "eval/format_rate": 0.5, "eval/prompts": 2}
    )


def test_accuracy_is_the_share_scored_one_and_needs_a_correctness_reward():
    groups = [group(1), group(0.5), group(None, failures=(TIMEOUT,)), group(0)]
    assert evaluation_metrics(groups, JUDGED)["eval/accuracy"] == 0.25
    assert evaluation_metrics(groups, RewardsConfig(functions="own.py:judge"))["eval/reward"] == 0.5
    assert "eval/accuracy" not in evaluation_metrics(groups, RewardsConfig(functions="own.py:judge"))


def test_prompts_that_the_correctness_reward_does_not_apply_to_are_left_out_and_counted():
    of_another_task = replace(group(1), episodes=(replace(group(1).episodes[0], rewards={"judge": None}),))
    row = evaluation_metrics([group(1), group(None, failures=(TIMEOUT,)), of_another_task], JUDGED)
    assert (row["eval/accuracy"], row["eval/unjudged"], row["eval/prompts"]) == (0.5, 1, 3)
    assert "1 left out of the accuracy" in evaluation_line(row)
    assert "eval/accuracy" not in evaluation_metrics([of_another_task], JUDGED)


def test_some_failures_warn_and_all_stop_the_run(caplog):
    watch, failed = RewardWatch(0.5), group(None, None, failures=(TIMEOUT,))
    for _ in range(100):
        watch.check_group(failed)
        watch.check_group(group(1, 0))
    watch.check_batch([group(1, 0), failed, failed])
    assert caplog.text.count("The reward judge failed: it was killed.") == 1
    with pytest.raises(PacelineError, match="None of 2 episodes could be scored"):
        watch.check_batch([failed])
    with pytest.raises(PacelineError, match=r"52 of the last 100 .* rewards.max_failure_rate=0.5. The reward judge"):
        for _ in range(2):
            watch.check_group(failed)
