"""Reward functions that were written for verl get verl's arguments, and their results are read as verl reads them."""

import json
from contextlib import closing
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

from paceline import load_config
from paceline.commands.score import score_file
from paceline.metrics.figures import reward_metrics
from paceline.runs.identity import changed_settings, settings_of
from policy.base.episodes import Episode, Group, Prompt
from policy.base.errors import PacelineError
from rollout.config import RewardsConfig, parse_reward
from rollout.rewards.arguments import own_arguments
from rollout.rewards.calls import call_reward
from rollout.rewards.functions import check_arguments, check_keywords
from rollout.rewards.scorer import Scorer
from rollout.setup import ScorerSetup

ROW = {"data_source": "lab/sums", "reward_model": {"style": "rule", "ground_truth": "7"}, "extra_info": {"index": 3}}
ADDED = {"num_turns": 2, "rollout_reward_scores": {}}
REWARDS = """
import asyncio

def compute_score(data_source, solution_str, ground_truth, extra_info=None, right=1.0):
    is_right = int(solution_str) == int(ground_truth)
    return {"score": right * is_right, "acc": is_right, "read": solution_str}

waiting = []

async def judged(solution_str, **kwargs):
    waiting.append(solution_str)
    await asyncio.sleep(0.01)
    return len(waiting)

def of_trl(completions, right):
    return [right] * len(completions)
"""


def group_of(*texts, columns=ROW):
    prompt = Prompt((1,), "q", [{"role": "user", "content": "q"}], None, columns)
    return Group(0, prompt, tuple(Episode((1,), (0.0,), 0, "stop", text) for text in texts))


def code_of(function):
    return replace(parse_reward("python:f"), content=cloudpickle.dumps(function))


def call(function, group=None, **keywords):
    group = group or group_of("7")
    texts = [episode.text for episode in group.episodes]
    arguments = own_arguments(group, range(len(texts)), texts, 0, 1)
    (result,) = call_reward(code_of(function), [arguments], 1, 9, None, keywords)
    return result


def spy(**kwargs):
    return {"score": len(kwargs["solution_str"]), "seen": kwargs}


def test_a_function_gets_verls_four_arguments_and_the_keywords_and_nothing_else():
    (seen,) = call(spy, strict=True).extra["seen"]
    expected = {"data_source": "lab/sums", "solution_str": "7", "ground_truth": "7", "extra_info": {"index": 3} | ADDED}
    assert seen == expected | {"strict": True}


def test_a_column_never_replaces_a_default():
    group = group_of("7", columns=ROW | {"score": 5})
    assert call(lambda solution_str, ground_truth, score=1.0: score, group).values == [1]


@pytest.mark.parametrize(
    ("columns", "truth"),
    [
        ({"answer": "long", "reward_model": {"ground_truth": ["a", "b"]}}, ["a", "b"]),
        ({"answer": {"name": "Liam"}, "reward_model": None, "extra_info": None}, {"name": "Liam"}),
        ({"ground_truth": 0, "solution": "long"}, 0),
    ],
)
def test_rows_of_other_layouts_give_their_answer(columns, truth):
    (seen,) = call(spy, group_of("7", columns=columns)).extra["seen"]
    assert (seen["ground_truth"], seen["data_source"], seen["extra_info"]) == (truth, None, ADDED)


def test_a_conversation_is_scored_by_the_models_last_turn():
    roles = {"look": "assistant", "found": "tool", "so 7": "assistant", "late": "tool"}
    messages = tuple({"role": role, "content": text} for text, role in roles.items())
    group = group_of("so 7")
    group = replace(group, episodes=(replace(group.episodes[0], messages=messages),))
    assert call(spy, group).extra["seen"][0]["solution_str"] == "so 7"


def test_numpys_scalars_are_numbers_and_text_is_only_saved():
    result = call(lambda solution_str: {"score": np.float32(0.5), "acc": np.True_, "n": np.int64(3), "pred": "7"})
    assert (result.values, result.metrics) == ([0.5], [("acc", 1), ("n", 3)])
    assert result.extra == {"acc": [True], "n": [3], "pred": ["7"]}


def test_an_answer_whose_entries_cannot_be_stored_fails_its_own_call_and_does_not_stop_the_run():
    def parsed(solution_str):
        return {"score": 1, "pred": json.loads(solution_str)}

    assert call(parsed, group_of('"a"')).values == [1]
    assert "UnicodeEncodeError" in call(parsed, group_of(r'"\ud83d"')).raised


def test_a_batch_function_gets_lists_and_may_mix_numbers_with_dicts():
    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, ground_truths, extra_infos[1]["index"]) == (["lab/sums"] * 2, ["7", "7"], 3)
        return [int(solution_strs[0]), {"score": int(solution_strs[1]), "acc": 1}]

    result = call(batched, group_of("5", "7"))
    assert (result.values, result.extra) == ([5, 7], {"acc": [None, 1]})


@pytest.mark.parametrize(
    ("returned", "message"),
    [({"reward": 1}, "under the key 'score'"), ("1", "returned '1'. It must return a finite"), ((1, 2), r"\(1, 2\)")],
)
def test_a_result_without_a_score_stops_the_run(returned, message):
    with pytest.raises(PacelineError, match=message):
        call(lambda solution_str: returned)


def test_a_function_of_trls_may_take_a_column_called_solution_str():
    group = group_of("a", "b", columns={"solution_str": 4})
    assert call(lambda completions, solution_str: solution_str, group).values == [4, 4]


def test_what_a_function_cannot_be_given_is_refused_at_the_start():
    code = code_of(lambda solution_str, ground_truth, method: 0)
    check_arguments(code, ROW, "data.train", ["method"])
    with pytest.raises(PacelineError, match=r"Set rewards\.kwargs\.method"):
        check_arguments(code, [*ROW, "method"], "data.train")
    with pytest.raises(PacelineError, match=r"needs ground_truth, but data\.eval has no column"):
        check_arguments(code, ["question"], "data.eval", ["method"])
    with pytest.raises(PacelineError, match=r"rewards\.kwargs has limit"):
        check_keywords([code, parse_reward("length_penalty")], ["method", "limit"])


def test_the_keywords_hold_no_secret_and_do_not_change_in_a_resume():
    with pytest.raises(PacelineError, match="api_key looks like a secret") as error:
        load_config("model.name=m", "rewards.kwargs.api_key=made-up-52f0c8d1")
    assert "made-up" not in str(error.value)
    saved = settings_of(load_config("model.name=m", "rewards.kwargs.answer_key=final_answer"))
    assert list(changed_settings(saved, load_config("model.name=m"))) == ["rewards.kwargs"]


def test_a_scorer_calls_for_each_answer_beside_trls_functions(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    functions = [f"{tmp_path}/r.py:{name}" for name in ("compute_score", "judged", "of_trl")]
    config = RewardsConfig(functions=functions, kwargs={"right": 2}, retries=0, per_call="group")
    with closing(Scorer(ScorerSetup(config, None, steps=1, max_new_tokens=9))) as scorer:
        (scored,) = scorer.score([group_of("7", "8", "no number")], step=0)
    # The failure costs only its own answer a score, and the three async calls were open at once.
    assert [list(episode.rewards.values()) for episode in scored.episodes] == [[2, 3, 2], [0, 3, 2], [None, 3, 2]]
    assert scored.episodes[1].extra == {"acc": False, "read": "8"}
    assert reward_metrics([scored])["logged/acc"] == 0.5


def test_paceline_score_takes_verls_rows(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    (tmp_path / "answers.jsonl").write_text(json.dumps(ROW | {"completion": "7"}))
    arguments = [f"rewards.functions={tmp_path}/r.py:compute_score", "rewards.kwargs.right=3"]
    (result,) = score_file(str(tmp_path / "answers.jsonl"), arguments)
    assert (result["reward"], result["extra"]["acc"]) == (3, True)
