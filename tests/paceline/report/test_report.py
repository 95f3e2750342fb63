"""What the report chooses to show. These tests read the page's data, and need no browser."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from paceline.report.kept_steps import MOST_EVEN_STEPS, MOST_MOVES, kept_steps, reward_moves
from paceline.report.labels import run_labels, run_names
from paceline.runs.best_model import Best, BestModel
from paceline.runs.stored import StoredRun
from policy.base.episodes import Prompt
from policy.base.storage import open_path
from tests.paceline.report.folders import episode, report, write_episodes, write_run
from tests.runs import metrics


def data_of(*folders):
    return json.loads(re.search(r'application/json">(.*?)</script>', Path(report(*folders)).read_text())[1])


def noisy(level, steps, seed=0):
    draw = random.Random(seed)
    return [{"step": step, "reward/mean": level(step) + draw.gauss(0, 0.05)} for step in range(1, steps + 1)]


@pytest.mark.parametrize("runs", [1, 3])
def test_ten_thousand_steps_stay_under_ten_megabytes_and_few_of_their_files_are_read(tmp_path, monkeypatch, runs):
    own = [name for index in range(20) for name in (f"logged/{index}", f"reward/source{index}/mean")]
    folders = [
        write_run(tmp_path / str(index), 10_000, "<\x01😀" * 3000, groups=40, metrics=own if runs == 1 else ())
        for index in range(runs)
    ]
    opened, read = [], StoredRun.episodes
    monkeypatch.setattr(StoredRun, "episodes", lambda run, *file: opened.append(file) or read(run, *file))
    assert 6e6 < os.path.getsize(report(*folders)) < 1e7
    assert len(opened) <= runs * (MOST_EVEN_STEPS + 2 * MOST_MOVES + 6)


def test_every_kept_step_has_something_to_read_even_if_its_conversations_are_huge(tmp_path):
    messages = [{"role": role, "content": "x" * 3000} for role in ("assistant", "tool") * 20]
    talks = [episode(messages=messages, advantage=index) for index in range(16)]
    write_episodes(write_run(tmp_path, 64), "episodes/1", talks)
    for step in data_of(tmp_path)["runs"][0]["steps"]:
        assert [one["advantage"] for one in step["groups"][0]["episodes"]] == [14, 15]


def test_a_run_that_learns_only_from_a_teacher_shows_its_kl_and_no_flat_reward(tmp_path):
    write_run(tmp_path, 2, metrics=["teacher_kl", "time/teacher"])
    rows = (row | {"reward/mean": 0} if row["step"] else row for row in metrics(tmp_path))
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_episodes(tmp_path, "episodes/2", [episode(logprobs=[-1, -1], teacher_logprobs=[-1, -2])])
    data = data_of(tmp_path)
    plots = {plot["title"]: plot for plot in data["plots"]}
    assert "KL from the teacher" in plots and "Reward" not in plots
    assert any("teacher" in series["label"] for series in plots["Where the seconds went"]["series"])
    assert data["runs"][0]["steps"][1]["groups"][0]["episodes"][0]["teacherKl"] == 0.5


def test_the_summary_names_the_version_that_is_in_best(tmp_path):
    best_model, best = BestModel(open_path(str(write_run(tmp_path, 3)))), Best(2, 1, "eval/accuracy", 0.75, {})
    assert "Best version" not in Path(report(tmp_path)).read_text()
    best_model.staging_for(best).mkdir(parents=True)
    save_file({"weight": np.zeros(1)}, best_model.staging_for(best) / "model.safetensors")
    best_model.replace_with(best)
    page = Path(report(tmp_path)).read_text()
    assert re.search(r"Best version</dt>\s*<dd[^>]*>Step 2</dd>\s*<dd>eval/accuracy was 0.75", page)


def test_the_output_may_be_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report(write_run(tmp_path / "a", 1), "--output", ".") == "report.html"
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("level", "moves"),
    [
        (lambda step: 0.5, {}),
        (lambda step: 0.8 if step < 4321 else 0.1, {4321: False}),
        (lambda step: 0.1 if step == 777 else 0.8, {777: False, 778: True}),
        (lambda step: 0.3 if 5000 <= step < 5020 else 0.8, {5000: False, 5020: True}),
    ],
    ids=["noise", "collapse", "spike", "dip"],
)
def test_a_move_of_the_reward_is_found_at_its_very_step_and_noise_is_none(level, moves):
    assert {move.after: move.has_risen for move in reward_moves(noisy(level, 10_000), 8)} == moves


def test_compared_runs_all_keep_the_steps_at_which_one_collapsed_after_a_slow_rise():
    collapsing = noisy(lambda step: step / 1000 if step < 901 else 0, 2000)
    first, second = kept_steps([collapsing, noisy(lambda step: 0.5, 1000)])
    assert (first[900], first[901], second[901]) == ("", "reward fell", "")
    assert {step for step in first if step <= 1000} <= second.keys()


def test_runs_get_names_and_labels_that_differ_early():
    assert run_names(["/a/x/run", "/b/y/run", "gs://c/y/other"]) == ["x/run", "y/run", "y/other"]
    assert run_labels(["lora", "lora-2"]) == ["A: lora", "B: lora-2"]
    sweep = [f"qwen3-8b-gsm8k-grpo-lr{rate}-seed0" for rate in ("1e-5", "1e-6")]
    assert run_labels(sweep) == ["A: …lr1e-5…", "B: …lr1e-6…"]


def test_held_out_questions_are_judged_as_the_accuracy_is(tmp_path):
    def answers(ticket, scores, **changes):
        return [episode(ticket, rewards={"math": score}, text=str(score), failed=[]) | changes for score in scores]

    write_run(tmp_path, 1)
    before = [answers(0, [0, 1, 0]), answers(1, [1, 1, 1]), answers(2, [None] * 3), answers(3, [1, 1, 1])]
    after = [
        answers(0, [0, 1, 1]),
        answers(1, [None] * 3, failed=["math"]),
        answers(2, [None] * 3, reward=2),
        answers(3, [1, 1, 1], prompt="a row that has changed"),
    ]
    for name, groups in ("eval/0", before), ("eval/1", after):
        write_episodes(tmp_path, name, [one for group in groups for one in group])
    held_out = data_of(tmp_path)["runs"][0]["heldOut"]
    assert [group["outcome"] for group in held_out["groups"]] == ["fixed", "broken", "higher reward"]
    assert [(one["text"], one["rightSamples"]) for one in held_out["groups"][0]["episodes"]] == [("0", 1), ("1", 2)]
    assert held_out["unpaired"] == 1


def test_the_one_broken_question_of_thousands_is_kept_and_all_are_counted(tmp_path):
    write_run(tmp_path, 1, groups=3000)
    write_episodes(tmp_path, "eval/1", [episode(index, rewards={"math": index < 2999}) for index in range(3000)])
    held_out = data_of(tmp_path)["runs"][0]["heldOut"]
    assert {one["outcome"]: one["count"] for one in held_out["counts"]} == {"still right": 2999, "broken": 1}
    assert len(held_out["groups"]) < 3000 and held_out["groups"][-1]["question"] == "question 2999"


def test_the_question_is_the_users_last_message_and_is_found_in_the_prompts_of_older_runs(tmp_path):
    roles = "system", "user", "assistant", "user", "assistant"
    assert Prompt((), "", [{"role": role, "content": str(at)} for at, role in enumerate(roles)]).question == "3"

    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    write_episodes(write_run(tmp_path, 1), "episodes/1", [episode(prompt=prompt)])
    (group,) = data_of(tmp_path)["runs"][0]["steps"][0]["groups"]
    assert (group["question"], group["prompt"]) == ("Why?", prompt)
