import asyncio
import os
import socket
import sys
from contextlib import closing

import psutil
import pytest

from policy.base.errors import PacelineError
from rollout.sandbox import pool
from rollout.sandbox.outcome import OUTPUT_BYTES
from rollout.sandbox.pool import Outcome, Sandbox, SandboxFault, check_installed


def run(sandbox, code, timeout_s=60, **options):
    return asyncio.run(sandbox.run(code, timeout_s, **options))


@pytest.mark.parametrize(
    ("code", "timeout_s", "ending", "words"),
    [
        ("while True: pass", 0.2, "timeout", "0.2 seconds"),
        ("import time; time.sleep(1000)", 0.2, "timeout", "0.2 seconds"),
        ("9 ** 9 ** 8", 0.2, "timeout", "0.2 seconds"),
        ("bytearray(10**9)", 60, "memory", "256 MiB"),
        ("kept = []\nwhile True: kept.append(bytes(10**6))", 60, "memory", "256 MiB"),
        ("while True: print('a' * 1000)", 60, "output", "1,048,576 bytes"),
        ("def f(): f()\nf()", 60, "error", "RecursionError"),
        ("def f(): return sum(f() for _ in [1])\nf()", 60, "crash", "recursion"),
        ("import sys; sys.exit(3)", 60, "error", "SystemExit: 3"),
        ("import os; os._exit(0)", 60, "crash", "os._exit"),
        ("raise KeyboardInterrupt", 60, "error", "KeyboardInterrupt"),
        ("input()", 60, "error", "EOFError"),
        ("a\0b", 60, "error", "null bytes"),
        ("raise ValueError('\\ud800')", 60, "error", "ValueError: ?"),
        ("import json; json.dumps = lambda *a, **k: '[1]'", 60, "crash", "abruptly"),
    ],
)
def test_whatever_the_code_does_is_an_outcome_and_the_next_run_works(sandbox, code, timeout_s, ending, words):
    outcome = run(sandbox, code, timeout_s)
    assert outcome.ending == ending and words in outcome.error
    assert len(outcome.stdout) <= OUTPUT_BYTES
    assert run(sandbox, "print(6 * 7)") == Outcome("finished", "42\n")


def test_the_code_can_neither_read_nor_write_a_file(sandbox, tmp_path):
    (tmp_path / "private").write_text("private")
    assert "FileNotFoundError" in run(sandbox, f"print(open('{tmp_path}/private').read())").error
    for path in tmp_path / "new", "new", "/data/new", "/sandbox/guest/program.py", "/python-stdlib/new.py":
        assert run(sandbox, f"with open('{path}', 'w') as file: file.write('text')").ending == "error", path
    assert os.listdir(tmp_path) == ["private"]


def test_the_code_cannot_reach_a_server(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = run(sandbox, f"import socket; socket.create_connection({server.getsockname()}).send(b'hello')")
        assert outcome.ending == "error" and "create_connection" in outcome.error
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_runs_share_nothing_and_repeat_exactly(sandbox):
    run(sandbox, "import math; math.pi = 3; kept = 1")
    assert run(sandbox, "import math; print(math.pi > 3, 'kept' in globals())").stdout == "True False\n"
    code = "import random; print(random.random(), hash('a'), set('abcdef'), object())"
    assert run(sandbox, code) == run(sandbox, code) != Outcome("finished")


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("from functools import cache\n@cache\ndef f(n): return n and f(n - 1) + 1\nprint(f(990))", "990"),
        ("from fractions import Fraction; import heapq, statistics; print(Fraction(2, 4))", "1/2"),
        ("from dataclasses import dataclass\n@dataclass\nclass A: x: int\nprint(A(1))", "A(x=1)"),
        ("print(sum(map(int, open(0).read().split())))", "3"),
        ("import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); exit()", "1 2"),
        ("print('é' if __name__ == '__main__' else '')", "é"),
        ("a = None\nfor i in range(20000): a = [i, a]\nprint(a[0])", "19999"),
    ],
)
def test_ordinary_python_works(sandbox, code, printed):
    outcome = run(sandbox, code, stdin="1 2")
    assert (outcome.ending, outcome.stdout.strip()) == ("finished", printed)


def test_waiting_does_not_count_against_the_timeout_and_a_cancelled_call_harms_no_other(sandbox):
    async def crowd():
        slow = asyncio.create_task(sandbox.run("import time; time.sleep(1000)", 2.5))
        await asyncio.sleep(0.1)
        waiting = [asyncio.create_task(sandbox.run(f"print({number})", 2)) for number in range(20)]
        slow.cancel()
        return await asyncio.gather(*waiting)

    assert [outcome.stdout for outcome in asyncio.run(crowd())] == [f"{number}\n" for number in range(20)]


def test_a_sandbox_from_start_to_close(monkeypatch, tmp_path, capfd):
    """It has no secret and floods no log. A killed process is a fault, a stuck one a timeout, and nothing is left."""
    monkeypatch.setenv("SOME_TOKEN", "a-secret-of-this-test")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    others = set(psutil.Process().children(recursive=True))

    def processes():
        return [process for process in psutil.Process().children(recursive=True) if process not in others]

    def serving_process():
        return next(process for process in processes() if "spawn_main" in " ".join(process.cmdline()))

    async def interrupted(sandbox, interrupt):
        calls = [asyncio.create_task(sandbox.run("import time; time.sleep(1000)", 600))]
        await asyncio.sleep(0.2)
        interrupt()
        await asyncio.gather(*calls)

    with closing(Sandbox(processes=1)) as sandbox:
        assert not processes()
        asyncio.run(sandbox.warm())
        assert processes() and not any("SOME_TOKEN" in process.environ() for process in processes())
        assert "KeyError" in run(sandbox, "import os; os.environ['SOME_TOKEN']").error
        assert run(sandbox, "import os; os.write(1, b'flood'); os.write(2, b'flood')").ending == "finished"

        with pytest.raises(SandboxFault, match="was killed"):
            asyncio.run(interrupted(sandbox, serving_process().kill))
        assert run(sandbox, "print(1)").stdout == "1\n"

        serving_process().suspend()
        with monkeypatch.context() as patch:
            patch.setattr(pool, "GRACE_S", 0.1)
            assert run(sandbox, "print(1)", 0.1).ending == "timeout"
        assert run(sandbox, "print(1)").stdout == "1\n"

        with pytest.raises(SandboxFault):
            asyncio.run(interrupted(sandbox, sandbox.close))
        with pytest.raises(SandboxFault, match="closed"):
            run(sandbox, "print(1)")
    assert not processes() and not os.listdir(tmp_path)
    assert "flood" not in "".join(capfd.readouterr())


def test_a_library_that_does_not_work_is_a_fault(monkeypatch, tmp_path):
    (tmp_path / "eryx.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Sandbox()) as sandbox, pytest.raises(SandboxFault, match="did not start"):
        run(sandbox, "print(1)")


def test_a_missing_library_is_refused_with_the_name_of_the_extra(monkeypatch):
    check_installed("env.tools=python")
    monkeypatch.setitem(sys.modules, "eryx", None)
    with pytest.raises(PacelineError, match=r"env.tools=python .*\[sandbox\]"):
        check_installed("env.tools=python")


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 6), ("250000 100000", 2), ("50000 100000", 1)])
def test_a_containers_quota_limits_the_processes(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(pool, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert pool.usable_cores() == cores
