import json
import subprocess
from contextlib import chdir

import pytest
from typer.testing import CliRunner

from paceline import PacelineError
from paceline.cli import app
from paceline.commands.score import score_file
from tests.runs import BIN, ROOT


def score(folder, *arguments):
    result = subprocess.run([BIN / "paceline", "score", *arguments], cwd=folder, capture_output=True, text=True)
    return result.returncode, list(map(json.loads, result.stdout.splitlines())), result.stderr


def score_in_this_process(folder, *arguments):
    """This is quicker, but does not capture what a reward prints."""
    with chdir(folder):
        result = CliRunner().invoke(app, ["score", *arguments])
    return result.exit_code, list(map(json.loads, result.stdout.splitlines())), result.stderr


def test_each_row_gets_a_line_and_a_failure_is_no_score(tmp_path):
    rows = [{"completion": text, "answer": "4", "Level": 2} for text in ("So 4.", "5", "")]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "own.py").write_text(
        "def f(completions, level):\n    print('hi')\n    return [level[0] / len(c) for c in completions]"
    )
    status, lines, errors = score(tmp_path, "rows.jsonl", "rewards.functions=math,own.py:f", "rewards.weights=1,10")
    assert [(line["line"], line["reward"]) for line in lines] == [(1, 5), (3, 20), (5, None)]
    assert lines[0]["rewards"] == {"math": 1, "f": 0.4}
    assert "ZeroDivisionError" in lines[2]["errors"][0] and "errors" not in lines[1]
    assert status == 1 and "hi" in errors


def test_a_row_has_only_its_own_errors_and_every_line_is_json(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"completion": text}) for text in ("a", "1", "b")))
    (tmp_path / "own.py").write_text(
        "def f(completions, log_extra):\n"
        "    log_extra('odd', [{b'k': [float('nan'), -1e999, 2.5]}] * len(completions))\n"
        "    return [int(text) for text in completions]"
    )
    _, lines, _ = score_in_this_process(tmp_path, "rows.jsonl", "rewards.functions=own.py:f", "rewards.retries=1")
    assert lines[1]["extra"] == {"odd": {"b'k'": [None, None, 2.5]}}
    for line, text in (lines[0], "'a'"), (lines[2], "'b'"):
        (error,) = line["errors"]
        assert text in error


def test_the_finish_column_says_which_answers_were_cut_off_and_splits_no_group(tmp_path):
    rows = [{"completion": "So 4", "answer": "4"} | finish for finish in ({}, {"finish": "length"}, {"finish": "stop"})]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "own.py").write_text("def size(completions):\n    return [len(completions)] * len(completions)")
    _, lines, _ = score_in_this_process(tmp_path, "rows.jsonl", "rewards.functions=math,own.py:size")
    assert [line["rewards"] for line in lines] == [{"math": math, "size": 3} for math in (1, 0, 1)]


def test_the_example_scores_its_answers_with_a_models_tokens(tiny):
    status, lines, errors = score(
        ROOT / "examples" / "own_task", "answers.jsonl", "recipe.yaml", f"model.name={tiny()}"
    )
    assert (status, errors) == (0, "")
    assert [line["reward"] for line in lines] == [1 - 0.5 * 3 / 12, -0.5]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "4", "answer": 4}, "line 1 of rows.jsonl has no text"),
        ({"completion": "4"}, "no column called answer"),
        ({"completion": "4", "answer": 4, "finish": "cut"}, "finish is 'cut'. Write length"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    status, lines, errors = score_in_this_process(tmp_path, "rows.jsonl")
    assert (status, lines) == (1, []) and message in errors


def test_a_conversation_is_scored_by_its_last_turn_and_a_live_reward_is_left_out(tmp_path):
    calls = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    result = {"role": "tool", "name": "add", "content": "4"}
    conversations = [calls, result, {"role": "assistant", "content": "So 4."}], [calls, result]
    rows = [{"completion": messages, "answer": "4"} for messages in conversations]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "own.py").write_text(
        "def messages(completions):\n    return list(map(len, completions))\n"
        "def live(environments):\n    return [1] * len(environments)\n"
    )
    functions = "rewards.functions=math,own.py:live,own.py:messages"
    status, lines, errors = score(tmp_path, "rows.jsonl", functions, "rewards.weights=10,100,1")
    assert (status, [line["reward"] for line in lines]) == (0, [13, 2])
    assert "scored only by math, own.py:messages" in errors


def test_each_row_is_scored_by_the_rewards_of_its_data_source(tmp_path):
    rows = [
        {"completion": "So 4.", "answer": "4", "data_source": "lab/sums"},
        {"completion": '{"a": 2}', "answer": {"a": 1}, "data_source": "people"},
    ]
    settings = "rewards.functions=math,json", "rewards.sources.math=lab/sums", "rewards.sources.json=people"
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, lines, _ = score_in_this_process(tmp_path, "rows.jsonl", *settings)
    assert [line["rewards"] for line in lines] == [{"math": 1, "json": None}, {"math": None, "json": 0}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"completion": "4", "answer": "4"}))
    with pytest.raises(PacelineError, match=r"rows without one\. Give each row a column data_source"):
        list(score_file(str(tmp_path / "rows.jsonl"), list(settings)))
