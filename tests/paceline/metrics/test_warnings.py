"""Each warning appears in a run that was built to have its fault, and none appears for the quickstart's metrics."""

import json
import re
from pathlib import Path

import pytest

from paceline.metrics.warnings import RunWarnings
from paceline.report.page import render
from tests.fakes.in_process import Learner, Scorer
from tests.runs import toy_task

OWN = """
import time

calls = []

def slow_and_constant(completions, trainer_state):
    calls.append(1)
    # Only one call is this slow, since the process that takes this one's place begins to count again.
    time.sleep(9 if trainer_state.global_step == 1 and len(calls) == 5 else 1.5)
    return [0.5] * len(completions)

def sevens(completions):
    return [text.count("7") / 8 for text in completions]

def no_sevens(completions):
    return ["77" not in text for text in completions]
"""


def logged_and_reported(capsys, folder):
    """Returns the warnings that the run printed, which must be the ones in its report too."""
    logged = re.findall(r"warning: (At step \d+: .*)", capsys.readouterr().out)
    page = Path(folder, "report.html").read_text()
    assert re.findall(r'role="alert">(.*?)</p>', page.replace("&#39;", "'")) == logged
    return "\n".join(logged)


@pytest.fixture
def warnings_of(ray_head, tiny, tmp_path, capsys):
    (tmp_path / "own.py").write_text(OWN)

    def run(*arguments):
        result = ray_head.train(*toy_task(tmp_path, tiny()), *arguments)
        return logged_and_reported(capsys, result.folder)

    return run


@pytest.mark.faults
def test_a_slow_constant_reward(warnings_of, tmp_path):
    rewards = f"rewards.functions={tmp_path}/own.py:slow_and_constant", "rewards.per_call=episode", "rewards.retries=0"
    found = warnings_of(
        *rewards,
        "rewards.timeout_s=4",
        "rl.group_size=2",
        "steps=4",
        "eval.prompts=0",
        "rollout.max_new_tokens=2",
        "cluster.placement=fused",
    )
    assert "no group had any reward variance" in found and "rl.group_size" in found
    assert re.search(r"most answers .* were cut off.*rollout.max_new_tokens", found)
    assert re.search(r"At step 2: .* timed out.*rewards.timeout_s", found)
    assert re.search(r"the learner idles .* waiting for the rewards. Raise cluster.scorers", found)


def test_a_reward_that_is_gamed_until_entropy_collapses(warnings_of, tmp_path):
    rewards = f"rewards.functions={tmp_path}/own.py:sevens,{tmp_path}/own.py:no_sevens", "rewards.weights=1,0"
    found = warnings_of(
        *rewards, "rewards.correctness=no_sevens", "steps=40", "optimizer.learning_rate=0.03", "cluster.placement=fused"
    )
    assert re.search(r"entropy has collapsed.*optimizer.learning_rate", found)
    assert re.search(r"the reward rose .* held-out accuracy fell from 1.00 to 0.00.*rewards.weights", found)


def test_a_slow_learner(simulation, capsys):
    simulation.render_report = render
    simulation.run("steps=3", learner=type("Slow", (Learner,), {"learn_s": 40}))
    found = logged_and_reported(capsys, simulation.folder)
    assert re.search(r"the samplers idle .* cluster.learner_chips", found) and "cluster.samplers" not in found


def test_scores_that_are_all_missing_are_not_taken_for_a_lack_of_variance(simulation, capsys):
    simulation.render_report = render
    simulation.run("steps=5", scorer=type("Silent", (Scorer,), {"rewarded": lambda self, group: group.episodes}))
    found = logged_and_reported(capsys, simulation.folder)
    assert "At step 1: nothing was scored" in found and "rl.group_size" not in found


def test_the_quickstart_gets_none():
    rows = list(map(json.loads, Path(__file__).with_name("quickstart-metrics.jsonl").read_text().splitlines()))
    warnings = RunWarnings(10)
    assert len(rows) == 11 and [warning for row in rows for warning in warnings.add(row["step"], row)] == []


def test_answers_that_are_cut_off_get_a_warning_even_while_the_reward_rises():
    warnings = RunWarnings(20)
    for step in range(1, 11):
        warnings.add(step, {"reward/mean": step / 10, "reward/zero_variance": 0, "cut_off": 1, "entropy": 1})
    (warning,) = warnings.found.values()
    assert warning.startswith("At step 10: most answers (100%) were cut off")


@pytest.mark.parametrize(("last_distance", "kinds"), [(0.01, []), (0.9, ["collapsed entropy"])])
def test_with_a_teacher_equal_rewards_are_no_trouble_nor_is_entropy_that_falls_towards_its_own(last_distance, kinds):
    warnings = RunWarnings(10)
    for step in range(1, 11):
        entropy, distance = (0.6, 0.3) if step <= 3 else (0.04, last_distance)
        row = {"reward/mean": None, "reward/zero_variance": 1, "cut_off": 0, "entropy": entropy, "teacher_kl": distance}
        warnings.add(step, row)
    assert list(warnings.found) == kinds


def test_timeouts_in_an_evaluation_count_too():
    (warning,) = RunWarnings(20).add(0, {"eval/reward": 0.5, "eval/reward/timeouts": 3})
    assert warning.startswith("At step 0: 3 of the reward calls timed out")


@pytest.mark.parametrize(
    ("metrics", "said"),
    [
        ({"out_of_turns": 0.8}, "ran out of turns"),
        ({"tools/call_frequency": 0.0}, "no tool was called"),
        ({"tools/failure_frequency": 1.0}, "tool calls gave an error"),
        ({"env/timeouts": 2}, "still computing at env.timeout_s"),
    ],
)
def test_each_trouble_with_turns_gets_its_one_warning(metrics, said):
    healthy = {"reward/mean": 0.5, "reward/zero_variance": 0.2, "cut_off": 0.0, "entropy": 1.0, "turns": 2}
    healthy |= {"out_of_turns": 0.1, "tools/call_frequency": 1.0, "tools/failure_frequency": 0.5, "env/timeouts": 0}
    warnings = RunWarnings(steps=20)
    assert not [text for step in range(1, 11) for text in warnings.add(step, healthy)]
    (text,) = [text for step in range(11, 21) for text in warnings.add(step, healthy | metrics)]
    assert said in text
