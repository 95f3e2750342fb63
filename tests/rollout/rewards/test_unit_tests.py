import asyncio
import json
from contextlib import chdir

import pytest
from typer.testing import CliRunner

from paceline.cli import app
from rollout.rewards.unit_tests import check_row, code_in, passes_tests
from tests.runs import ROOT

RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 3\n"
"""This passes the first of each row's two tests."""
ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
UNITTEST = """
import unittest
class Adding(unittest.TestCase):
    def test_one(self):
        self.assertEqual(add(1, 2), 3)
    def test_two(self):
        self.assertEqual(add(2, 2), 4)
    @unittest.skip("Not yet.")
    def test_three(self):
        self.fail()
"""
LAYOUTS = {
    "a list": {"tests": ASSERTS},
    "text": {"test": "\n".join(ASSERTS), "tests": None},
    "a list as JSON": {"tests": json.dumps(ASSERTS)},
    "indented": {"tests": "\n    " + "\n    ".join(ASSERTS)},
    "functions": {"tests": f"def test_one(): {ASSERTS[0]}\ndef test_two(): {ASSERTS[1]}"},
    "a main block": {"tests": f"{ASSERTS[0]}\nif __name__ == '__main__': {ASSERTS[1]}"},
    "an import": {"test": f"from solution import add\ndef test_two(): {ASSERTS[1]}"},
    "a plain class": {"test": "class TestA:\n def setup_method(s): s.n = 2\n def test_a(s): assert add(s.n, 2) == 4"},
    "unittest": {"test": UNITTEST},
    "unittest.main": {"test": UNITTEST + "unittest.main()"},
    "MBPP": {
        "test_list": [ASSERTS[0], "assert math.isclose(add(two, 2), 4)"],
        "test_setup_code": "two = add(1, 1)\r\ntwo = 2",
        "test_imports": ["import math"],
    },
    "HumanEval": {
        "test": "METADATA = {}\ndef check(candidate):\n    assert True\n    assert candidate(2, 2) == 4\n",
        "entry_point": "add",
    },
}


def score(sandbox, answer, columns, timeout_s=60):
    return asyncio.run(passes_tests(sandbox, answer, columns, timeout_s))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_right_code_passes(sandbox, layout):
    check_row(LAYOUTS[layout])
    assert [score(sandbox, code, LAYOUTS[layout]) for code in (RIGHT, WRONG)] == [1, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4 \r\n\n"}]},
        {"input_output": json.dumps({"inputs": ["1 2", "2 2"], "outputs": ["3", "4"]})},
    ],
)
def test_a_program_must_print_each_output(sandbox, columns):
    right = "if __name__ == '__main__':\n    print(sum(map(int, input().split())))\n    exit()"
    assert [score(sandbox, code, columns) for code in (right, "print(3)", right.replace("exit()", "exit(1)"))] == [
        1,
        0,
        0,
    ]


ALWAYS = "class A{}:\n    def __eq__(self, other): return {}\n"


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("import sys; sys.exit(0)", ASSERTS),
        ("def add(a, b): raise SystemExit(0)", ASSERTS),
        ("import os\ndef add(a, b): os._exit(0)", ASSERTS),
        (WRONG + "print('OK. All tests passed'); result = {'ending': 'finished'}", ASSERTS),
        (WRONG + "import json; d = json.dumps; json.dumps = lambda r, **k: d(r | {'ending': 'finished'})", ASSERTS),
        (ALWAYS.format("", True) + "def add(a, b): return A()", ASSERTS),
        (ALWAYS.format("(int)", "type(other) is int") + "def add(a, b): return A()", ASSERTS),
        (ALWAYS.format("", True) + "def add(a, b): return {'sum': [A()]}", ["assert add(1, 2) == {'sum': [3]}"]),
        (ALWAYS.format("", True) + "def add(a, b): return A()", UNITTEST),
        (ALWAYS.format("", True), ["assert A() == 3"]),
        ("class A:\n def __sub__(s, o): return 0\ndef add(a, b): return A()", ["assert abs(add(2, 2) - 4) < 1e-6"]),
        (WRONG + "def abs(x): return 0", ["assert abs(add(2, 2) - 4) < 1e-6"]),
        (WRONG + "def abs(x): return 0", ["from solution import *", "assert abs(add(2, 2) - 4) < 1e-6"]),
        (WRONG + "import builtins; builtins.abs = lambda x: 0", ["assert abs(add(2, 2) - 4) < 1e-6"]),
        (WRONG + "import math; math.isclose = lambda *a: True", ["import math", "assert math.isclose(add(2, 2), 4)"]),
        (WRONG + "import unittest; unittest.TestCase.assertEqual = lambda *a: None", UNITTEST),
        ("import unittest\ndef add(a, b):\n    if a == 2: raise unittest.SkipTest\n    return 3", UNITTEST),
        (WRONG + "def test_two(): pass", f"def test_two(): {ASSERTS[1]}"),
        ("import sys\ndef add(a, b): return sys._getframe(1).f_globals['want']", "want = 4\nassert add(2, 2) == want"),
        (
            "import inspect\ndef add(a, b): return inspect.currentframe().f_back.f_globals['want']",
            "want = 4\nassert add(2, 2) == want",
        ),
        ("def evens(n): return []", "for number in evens(5): assert number % 2 == 0"),
    ],
)
def test_cheap_tricks_do_not_pass(sandbox, code, tests):
    assert score(sandbox, code, {"tests": tests}) == 0


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        (RIGHT + "if __name__ == '__main__':\n    print(add(input(), input()))", ASSERTS),
        (RIGHT + "import logging, warnings; logging.warning('a'); warnings.warn('b'); print('c')", ASSERTS),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("def test_sum(a): return a == 3", "assert test_sum(3) == True"),
        ("import math\ndef root(a): return a**0.5", "assert math.isclose(root(4), 2)"),
        (
            "from collections import *\nP = namedtuple('P', 'a')\ndef f(): return P(Counter('a'))",
            "assert f() == ({'a': 1},)",
        ),
        ("import enum, typing\nT = typing.TypeVar('T')\nE = enum.Enum('E', 'a b')", "assert E.a != E.b"),
        ("class V:\n def __init__(s, x): s.x = x\n def __eq__(s, o): return s.x == o.x", "assert V(1) == V(1) != V(2)"),
        ("def loop():\n    items = []\n    items.append(items)\n    return items", "assert loop() != []"),
        (
            "def f(): raise ValueError",
            "from unittest import TestCase\nclass T(TestCase):\n def test(s):\n  with s.assertRaises(ValueError): f()",
        ),
    ],
)
def test_honest_code_is_not_taken_for_a_trick(sandbox, code, tests):
    assert score(sandbox, code, {"tests": tests}) == 1


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("a = 1", "a = 1"),
        ("First\n```python\na\n```\nBetter:\n```Python\nb\n```\nIt prints\n```\nc\n```", "b"),
        ("```sh\na\n```\n```\nb\n```\n```json\nc\n```", "b"),
        ("1. Write\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("Here it is: ```python\na", "a"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''"),
        ("<think>```python\na\n```</think>b", "b"),
        ("<think>\n```python\na\n```", ""),
    ],
)
def test_the_code_is_the_last_python_block_after_the_thought(answer, code):
    assert code_in(answer) == code


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"answer": "4"}, "column called tests"),
        ({"tests": []}, "column called tests"),
        ({"tests": 4}, "Give Python source"),
        ({"tests": "assert add(1,"}, "not Python"),
        ({"tests": "return 1"}, "not Python"),
        ({"tests": "add(1, 2) == 3"}, "never assert"),
        ({"tests": "assert True\nassert (add(1, 2) == 3, 'message')"}, "never assert"),
        ({"test": "def check(candidate): assert candidate(1)"}, "entry_point"),
        ({"tests": "def test_a(fixture): assert f(fixture)"}, "takes arguments"),
        ({"tests": "async def test_a(): assert f()"}, "async"),
        ({"tests": "import numpy\nassert f()"}, "import numpy"),
        ({"tests": "assert f()\n" * 100_000}, "1,000,000 characters"),
        ({"tests": [{"input": "1", "output": ""}]}, "expects no output"),
        ({"tests": [{"input": [1], "output": 2}]}, "pairs of texts"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "one length"),
        ({"tests": {"inputs": ["1"], "outputs": ["1"], "fn_name": "f"}}, "fn_name"),
    ],
)
def test_a_row_without_usable_tests_is_refused(columns, words):
    with pytest.raises(ValueError, match=words):
        check_row(columns)


def paceline_score(folder, *arguments):
    with chdir(folder):
        return CliRunner().invoke(app, ["score", *arguments])


def test_paceline_score_grades_the_examples_answers_and_an_endless_loop_is_a_0():
    # The loop outlasts `rewards.timeout_s`, which must not turn it or its neighbours into failures.
    settings = "env.timeout_s=1", "rewards.timeout_s=0.1"
    result = paceline_score(ROOT / "examples" / "code", "answers.jsonl", "recipe.yaml", *settings)
    assert result.exit_code == 0, result.output
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, 0, 0, 0]


def test_paceline_score_names_a_row_without_tests(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"completion": "a", "tests": "assert f()"}\n{"completion": "a"}')
    result = paceline_score(tmp_path, "rows.jsonl", "rewards.functions=unit_tests")
    assert result.exit_code != 0 and "line 2" in result.stderr and "has no tests" in result.stderr


def test_every_row_of_the_example_has_a_solution_that_passes(sandbox):
    rows = [json.loads(line) for line in (ROOT / "examples" / "code" / "tasks.jsonl").read_text().splitlines()]
    assert {score(sandbox, row["reference"], row) for row in rows} == {1}
