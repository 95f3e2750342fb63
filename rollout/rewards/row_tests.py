"""Finds a row's tests, in the layouts that data sets of programming tasks have."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from rollout.rewards.assertions import prepared_tests
from rollout.sandbox.outcome import Tests

TEST_COLUMNS = "tests", "test", "test_list", "input_output"
SETUP_COLUMNS = "test_imports", "test_setup_code"
LONGEST_SOURCE = 1_000_000
LONGEST_EXAMPLE = 10_000_000
"""The most characters in a row's test source, and in one input or output."""


class Example(NamedTuple):
    """What a whole program is given on standard input, and what it must print."""

    stdin: str
    stdout: str


def tests_of(columns: Mapping[str, Any]) -> Tests | list[Example]:
    """Returns the tests in the first column that has any. It raises ValueError, with the fix, if they are unusable."""
    column = next((name for name in TEST_COLUMNS if columns.get(name)), None)
    if column is None:
        raise ValueError(
            "it has no tests for the unit_tests reward. Add a column called tests, such as "
            '["assert add(1, 2) == 3"], or make one in data.transform.'
        )
    tests = _unless_json(columns[column])
    if isinstance(tests, dict) or (isinstance(tests, list) and any(isinstance(test, dict) for test in tests)):
        return _examples(column, tests)

    parts = [_source(name, _unless_json(columns[name])) for name in SETUP_COLUMNS if columns.get(name)]
    parts.append(_source(column, tests))
    entry_point = columns.get("entry_point")
    if entry_point and "def check(" in parts[-1]:
        parts.append(f"check({entry_point})")
    source = "\n".join(parts)
    if len(source) > LONGEST_SOURCE:
        raise ValueError(f"its tests have more than {LONGEST_SOURCE:,} characters. Keep fewer, in data.transform.")
    return prepared_tests(source)


def _unless_json(value: Any) -> Any:
    """Parses a list or an object that is stored as JSON text, as it must be in a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _source(column: str, value: Any) -> str:
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"its column {column} is {value!r:.60}. Give Python source, as text or as a list of texts.")
    # Dedenting also empties blank lines inside strings, so it is done only where it is needed.
    return "\n".join(textwrap.dedent(part) if part.lstrip("\r\n")[:1].isspace() else part for part in parts)


def _examples(column: str, tests: Any) -> list[Example]:
    advice = 'Give pairs of texts, such as [{"input": "1 2", "output": "3"}], or assert statements.'
    if isinstance(tests, list):
        pairs = [(test.get("input"), test.get("output")) if isinstance(test, dict) else (None, None) for test in tests]
    else:
        if tests.get("fn_name"):
            raise ValueError(f"its column {column} has a function's arguments, under fn_name. {advice}")
        inputs, outputs = tests.get("inputs", tests.get("input")), tests.get("outputs", tests.get("output"))
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise ValueError(f"its column {column} lacks two lists of one length, inputs and outputs. {advice}")
        pairs = list(zip(inputs, outputs, strict=True))

    examples = []
    for stdin, stdout in pairs:
        if not isinstance(stdin, str) or not isinstance(stdout, str):
            raise ValueError(f"its column {column} has the input {stdin!r:.30} and the output {stdout!r:.30}. {advice}")
        if max(len(stdin), len(stdout)) > LONGEST_EXAMPLE:
            raise ValueError(f"a test has more than {LONGEST_EXAMPLE:,} characters. Drop it in data.transform.")
        examples.append(Example(stdin, stdout))
    if not any(example.stdout.strip() for example in examples):
        raise ValueError(f"its column {column} expects no output, so code that does nothing would pass. {advice}")
    return examples
