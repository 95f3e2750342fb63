import asyncio

import pytest
from transformers.utils import get_json_schema

from rollout.sandbox.tool import PYTHON_SCHEMA, run_python


def call(sandbox, arguments):
    return asyncio.run(run_python(sandbox, arguments, 60))


def test_the_schema_is_what_transformers_gives_for_such_a_function():
    def python(code: str): ...

    python.__doc__ = PYTHON_SCHEMA["function"]["description"] + "\n\nArgs:\n    code: The Python code to run."
    assert get_json_schema(python) == PYTHON_SCHEMA


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("print('a')\n6 * 7", "a\n42"),
        ("print('a', end='')\n'b'", "a\n'b'"),
        ("0", "0"),
        ("x = 1", "The code ran and printed nothing."),
        ("", "The code ran and printed nothing."),
        ("import sys; print('a', file=sys.stderr); sys.exit()", "a"),
    ],
)
def test_the_result_is_the_output_and_the_last_value(sandbox, code, text):
    assert call(sandbox, {"code": code}) == (text, False)


def test_an_error_follows_the_output_and_shows_only_the_models_own_lines(sandbox):
    text, is_error = call(sandbox, {"code": "import json\nprint('before')\njson.loads('')"})
    assert is_error and text.splitlines() == [
        "before",
        "Traceback (most recent call last):",
        '  File "<code>", line 3, in <module>',
        "    json.loads('')",
        "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
    ]


def test_long_output_keeps_its_two_ends_and_the_error(sandbox):
    text, is_error = call(sandbox, {"code": "print('first', 'x' * 10**5, 'last'); 1 / 0"})
    assert is_error and len(text) < 2500
    assert text.startswith("first") and "left out" in text and "last\n" in text and text.endswith("division by zero")


@pytest.mark.parametrize("arguments", [{}, {"code": 1}, {"source": "1"}, {"code": "1", "more": 2}, ["code"], None])
def test_wrong_arguments_are_an_error_for_the_model(arguments):
    assert call(None, arguments) == ("The python tool takes one argument, code, which is a string.", True)
