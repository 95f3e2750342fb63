"""The `unit_tests` reward: 1 if the code in the answer passes all of the row's tests in the sandbox, else 0."""

import asyncio
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollout.rewards.answers import after_thought
from rollout.rewards.row_tests import Example, tests_of
from rollout.sandbox.outcome import OUTPUT_BYTES, Tests
from rollout.sandbox.pool import Sandbox

OPENING_FENCE = re.compile(r"(?<!`)(`{3,}+)[ \t]*+([\w+#-]*+)\s*+$")
PYTHON_LABELS = "python", "python3", "py"


def check_row(columns: dict[str, Any]) -> None:
    """Raises ValueError if the row has no usable tests. The message goes after the row's name and a colon."""
    tests_of(columns)


async def passes_tests(sandbox: Sandbox, answer: str, columns: dict[str, Any], timeout_s: float) -> float:
    """Scores one answer. `timeout_s` is for all assertions together, or for each pair of input and output.

    Code that runs into a limit scores 0. A fault of the sandbox raises `SandboxFault`.
    """
    tests = tests_of(columns)
    code = code_in(answer)
    if not code.strip():
        return 0.0
    if isinstance(tests, Tests):
        outcome = await sandbox.run(code, timeout_s, tests=tests)
        return float(outcome.ending == "finished")
    for example in tests:
        if not await _prints_expected(sandbox, code, example, timeout_s):
            return 0.0
    return 1.0


def code_in(answer: str) -> str:
    """Returns the last Python block after any thought, or else the last block without a label, or else all the text."""
    text = after_thought(answer)
    blocks = list(_fenced_blocks(text))
    labelled = [code for label, code in blocks if label in PYTHON_LABELS]
    unlabelled = [code for label, code in blocks if not label]
    return textwrap.dedent((labelled or unlabelled or [text])[-1])


def _fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yields the label and the content of each block. As in Markdown, the end of the text closes an open one."""
    lines = iter(text.split("\n"))
    for line in lines:
        if opening := OPENING_FENCE.search(line):
            fence, label = opening.groups()
            content = []
            for inner in lines:
                if inner.strip().startswith(fence):
                    break
                content.append(inner)
            yield label.lower(), "\n".join(content)


async def _prints_expected(sandbox: Sandbox, code: str, example: Example, timeout_s: float) -> bool:
    """The expected output never enters the sandbox, so the code can neither read it nor rig the comparison."""
    output_bytes = OUTPUT_BYTES + 2 * len(example.stdout.encode(errors="replace"))
    outcome = await sandbox.run(code, timeout_s, stdin=example.stdin, output_bytes=output_bytes)
    return outcome.ending == "finished" and _trimmed_lines(outcome.stdout) == _trimmed_lines(example.stdout)


def _trimmed_lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


class _SharedSandbox:
    """One sandbox for all calls that are open. The last closes it, as a killed reward process would leave its files."""

    def __init__(self) -> None:
        self._sandbox = Sandbox()
        self._open_calls = 0

    @contextmanager
    def borrowed(self) -> Iterator[Sandbox]:
        self._open_calls += 1
        try:
            yield self._sandbox
        finally:
            self._open_calls -= 1
            if not self._open_calls:
                self._sandbox.close()
                self._sandbox = Sandbox()


_shared = _SharedSandbox()


async def unit_tests(completions: list[str], columns: dict[str, Any], code_timeout_s: float) -> list[float]:
    """The reward as `paceline score` calls it. In a run, the environment role calls `passes_tests` itself."""
    with _shared.borrowed() as sandbox:
        return await asyncio.gather(*(passes_tests(sandbox, text, columns, code_timeout_s) for text in completions))
