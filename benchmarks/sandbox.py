"""Measures what it costs to start the sandbox, to call the `python` tool, and to grade an answer by its tests."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import psutil

from rollout.rewards.unit_tests import passes_tests
from rollout.sandbox.pool import Sandbox
from rollout.sandbox.tool import run_python

TIMEOUT_S = 60
REPEATS = 10
ANSWER = "def add(a, b):\n    return a + b"
ASSERTS = {"tests": [f"assert add({number}, 1) == {number + 1}" for number in range(10)]}
UNITTEST = {"tests": "import unittest\nclass T(unittest.TestCase):\n    def test(s): s.assertEqual(add(1, 2), 3)"}
LOOP = "total = 0\nfor number in range(10**6):\n    total += number * number"


def cpu_seconds() -> float:
    """Returns the time that this process and all below it have used."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [own, *own.children(recursive=True)])


async def measure(name: str, call: Callable[[], Awaitable[Any]], repeats: int = REPEATS) -> None:
    cpu_before = cpu_seconds()
    waits = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = await call()
        waits.append(time.perf_counter() - start)
    cpu = (cpu_seconds() - cpu_before) / repeats
    print(f"{name:32} {1000 * statistics.median(waits):7.0f} ms {1000 * cpu:7.0f} ms of CPU   gave {result}")


async def main() -> None:
    async def loop_outside() -> None:
        exec(LOOP, {})

    with closing(Sandbox(processes=1)) as sandbox:
        await measure("starting a process", sandbox.warm, repeats=1)
        await measure("the tool on 6 * 7", lambda: run_python(sandbox, {"code": "6 * 7"}, TIMEOUT_S))
        await measure("ten asserts", lambda: passes_tests(sandbox, ANSWER, ASSERTS, TIMEOUT_S))
        await measure("a unittest class", lambda: passes_tests(sandbox, ANSWER, UNITTEST, TIMEOUT_S))
        await measure("a million turns of a loop", lambda: run_python(sandbox, {"code": LOOP}, TIMEOUT_S), repeats=2)
        await measure("the same loop outside", loop_outside, repeats=2)
        resident = sum(process.memory_info().rss for process in psutil.Process().children(recursive=True))
        print(f"An idle process and its keepers hold {resident / 2**20:.0f} MiB.")


if __name__ == "__main__":
    asyncio.run(main())
