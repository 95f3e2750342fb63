import itertools
import os
import runpy
import shutil
from functools import partial

import pytest

from paceline import load_config
from paceline.driver.inputs import load_inputs
from paceline.driver.script_objects import take_objects
from paceline.runs.identity import code_digest
from rollout.config import parse_reward
from tests.runs import toy_task


def contents(folder, model):
    return load_inputs(load_config(*toy_task(folder, model))).origin.contents


def test_files_count_by_their_content_and_not_by_their_place(tiny, tmp_path):
    first, task = contents(tmp_path / "first", tiny()), toy_task(tmp_path / "moved", tmp_path / "model")
    shutil.copytree(tiny(), tmp_path / "model")

    def changed_after(file, edit):
        original = file.read_bytes()
        file.write_bytes(edit(original))
        now = load_inputs(load_config(*task)).origin.contents
        file.write_bytes(original)
        return [key for key in first if now[key] != first[key]]

    rewards, rows = tmp_path / "moved" / "rewards.py", tmp_path / "moved" / "rows.jsonl"
    assert changed_after(rewards, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")) == []
    assert changed_after(rows, lambda text: text.replace(b"\n", b"\r\n")) == []
    assert changed_after(rewards, lambda text: text.replace(b"isdigit", b"isalpha")) == ["rewards.functions"]
    assert changed_after(rows, lambda text: text.replace(b"xxxxx", b"y")) == ["data.train"]
    assert changed_after(tmp_path / "model" / "model.safetensors", lambda old: old[:-4] + bytes(4)) == ["model.name"]


@pytest.fixture
def digest_of_script(tmp_path):
    numbers = itertools.count()

    def digest(text, has_source=True):
        file = tmp_path / f"script_{next(numbers)}.py"
        if has_source:
            file.write_text(text)
        script = {"partial": partial, "__name__": "__main__"}
        exec(compile(text, file, "exec"), script)
        _, objects = take_objects(load_config("model.name=m"), script["reward"], None, None, {})
        return code_digest(objects.functions)

    return digest


@pytest.mark.parametrize(
    "script",
    [
        "def reward(completions): return [NUMBER]",
        "def reward(completions, limit=NUMBER, url=TEXT): pass",
        "def reward(completions, *, limit=NUMBER): pass",
        "LIMIT, KEY = NUMBER, TEXT\ndef reward(completions): return LIMIT, KEY",
        "def f(n, url):\n if not n: unset = 1\n return lambda completions: (n, url, unset)\nreward = f(NUMBER, TEXT)",
        "def f(completions, limit, url): pass\nreward = partial(f, limit=NUMBER, url=TEXT)",
        "def f(url, completions): return NUMBER\nreward = partial(f, TEXT)",
        "class R:\n def __call__(self, completions): return NUMBER\nreward = R()",
        "class R:\n def f(self, completions): pass\nr = R()\nr.limit, r.url = NUMBER, TEXT\nreward = r.f",
        "import pydantic\nclass R(pydantic.BaseModel):\n limit: int\n url: str\n"
        " def __call__(self, completions): pass\n"
        "reward = R(limit=NUMBER, url=TEXT)",
        "LIMIT = NUMBER\ndef reward(completions): return list(LIMIT for _ in completions)",
        "count = len(TEXT)\ndef reward(completions): return completions.count(NUMBER)",
        "def d(f): return f\n@d\nasync def reward(completions): return [NUMBER]",
        "other, reward, third = lambda: [TEXT], lambda completions: [NUMBER], lambda: [TEXT]",
        "reward = (lambda url: lambda completions: [url, NUMBER])(TEXT)",
        "reward = dict(\n a=TEXT, b=lambda completions:\n NUMBER)['b']",
    ],
)
def test_a_scripts_reward_counts_by_its_code_and_numbers_and_not_by_the_strings_it_is_given(digest_of_script, script):
    first, moved, changed = (
        digest_of_script(script.replace("NUMBER", number).replace("TEXT", repr(text)))
        for number, text in [("1", "here"), ("1", "there"), ("2", "here")]
    )
    assert first == moved != changed


def test_comments_and_layout_of_a_scripts_reward_do_not_count(digest_of_script):
    first = digest_of_script("def reward(completions): return [text == 'a' for text in completions]")
    tidied = """
import os

def reward(completions: list[str]) -> list[bool]:
    'A docstring.'
    # A comment.
    return [
        (text == "a")
        for text in completions
    ]
"""
    assert digest_of_script(tidied) == first
    assert digest_of_script(tidied.replace("==", "!=")) != first != digest_of_script(tidied.replace('"a"', '"b"'))


def test_a_scripts_reward_without_a_source_counts_by_its_name_and_numbers(digest_of_script, caplog):
    script = "def f(completions, limit=1): return [0]\nreward = f"
    first, other_body, other_name, other_number = (
        digest_of_script(text, has_source=False)
        for text in (script, script.replace("0", "5"), script.replace(" f", " g"), script.replace("1", "2"))
    )
    assert first == other_body
    assert first not in (other_name, other_number)
    assert "a resume will not notice an edit" in caplog.text


@pytest.mark.parametrize("is_newer", [False, True])
def test_a_script_that_was_saved_after_the_program_started_gets_a_warning(tmp_path, caplog, is_newer):
    (file := tmp_path / "script.py").write_text("def reward(completions): return [0]")
    if not is_newer:
        os.utime(file, (0, 0))
    take_objects(load_config("model.name=m"), runpy.run_path(str(file))["reward"], None, None, {})
    assert ("has been saved since this program started" in caplog.text) == is_newer


def test_an_installed_reward_counts_by_its_module():
    assert code_digest([parse_reward("mine.v1:reward")]) != code_digest([parse_reward("mine.v2:reward")])
