"""The reward process: what ends with it, what a reward may start in it, and what it prints."""

import os
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cloudpickle
import psutil
import pytest

from policy.base.errors import PacelineError
from rollout.config import parse_reward
from rollout.rewards.process import RewardProcess
from tests.runs import ROOT

REWARDS = """
import asyncio, concurrent.futures, multiprocessing, os, re, subprocess, sys, time
from pathlib import Path

def start_children():
    plain = subprocess.Popen(["sleep", "600"])
    in_own_session = subprocess.Popen(["sleep", "600"], start_new_session=True)
    orphan = subprocess.check_output("sleep 600 > /dev/null & echo $!", shell=True, text=True)
    Path(__file__).with_name("pids").write_text(f"{os.getpid()} {plain.pid} {in_own_session.pid} {orphan}")

def hangs():
    start_children()
    # This holds the interpreter's lock, so no thread of this process can step in.
    re.match("(a+)+b", "a" * 99)

async def hangs_async():
    start_children()
    await asyncio.sleep(600)

def gives_up():
    start_children()
    subprocess.Popen(["sleep", "600"]).wait(0)

def exits():
    start_children()
    os._exit(0)

def hangs_with_a_semaphore():
    lock = multiprocessing.get_context("spawn").Lock()
    Path(__file__).with_name("semaphore").write_text(lock._semlock.name.lstrip("/"))
    hangs()

def double(number):
    return 2 * number

def pooled(method):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return list(pool.map(double, [21]))

hoard = []

def hoards(greedy):
    if greedy:
        hoard.append(1)
    if hoard:
        raise MemoryError
    return [1]

def forks():
    if os.fork() == 0:
        sys.exit(0)
    os.wait()
    return [1]

def talks():
    os.environ["LOADED_KEY"] = "made-up-by-dotenv"
    print(os.environ["LOADED_KEY"])
    subprocess.run("echo child $JUDGE_KEY >&2", shell=True)
    os.write(1, os.environ["JUDGE_KEY"][:15].encode())
    os._exit(3)
"""
SCORER = """
import sys
from rollout.config import parse_reward
from rollout.rewards.process import RewardProcess
RewardProcess([parse_reward(sys.argv[1])], 600, None, {}).call("hangs_with_a_semaphore", [{"completions": "a"}], 1)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "own.v2.py").write_text(REWARDS)
    return tmp_path / "own.v2.py"


def process_for(file, name, timeout_s=60):
    return closing(RewardProcess([parse_reward(f"{file}:{name}").pinned()], timeout_s, None, {}))


def call(process, name, **arguments):
    return process.call(name, [{"completions": ["a"], **arguments}], 1)[0]


def survivors(file):
    return [pid for pid in map(int, file.with_name("pids").read_text().split()) if psutil.pid_exists(pid)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("exits", "exit code 0"),
        pytest.param("gives_up", "TimeoutExpired", marks=pytest.mark.faults),
        pytest.param("hangs", "timeout_s=1", marks=pytest.mark.faults),
        pytest.param("hangs_async", "timeout_s=1", marks=pytest.mark.faults),
    ],
)
def test_nothing_that_a_call_started_outlives_its_timeout_or_crash(file, name, summary):
    with process_for(file, name, timeout_s=1) as process:
        assert summary in call(process, name).summary
        assert not survivors(file)


@pytest.mark.faults
@pytest.mark.parametrize("with_its_children", [False, True])
def test_a_scorer_that_is_killed_leaves_no_process_semaphore_or_folder(file, tmp_path, with_its_children):
    (temporary := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", SCORER, f"{file}:hangs_with_a_semaphore"]
    with psutil.Popen(command, cwd=ROOT, env=os.environ | {"TMPDIR": str(temporary)}) as scorer:
        try:
            wait_until(lambda: file.with_name("pids").exists() and survivors(file))
            # Ray kills an actor's children before the actor.
            for child in scorer.children() if with_its_children else []:
                child.kill()
        finally:
            scorer.kill()
    semaphore = Path("/dev/shm", f"sem.{file.with_name('semaphore').read_text()}")
    wait_until(lambda: not (survivors(file) or semaphore.exists() or any(temporary.iterdir())))


def test_a_pool_runs_the_text_that_was_pinned_with_any_start_method(file):
    with process_for(file, "pooled") as process:
        file.write_text("raise SystemExit")
        for method in "spawn", "forkserver", "fork":
            assert call(process, "pooled", method=method).values == [42]


@pytest.mark.faults
def test_a_scripts_reward_may_hand_the_scripts_functions_to_a_pool():
    exec(REWARDS, script := {"__name__": "__main__"})
    code = replace(parse_reward("python:pooled"), content=cloudpickle.dumps(script["pooled"]))
    with closing(RewardProcess([code], 60, None, {})) as process:
        assert call(process, "pooled", method="spawn").values == [42]


@pytest.mark.faults
def test_the_call_after_one_that_ran_out_of_memory_gets_a_new_process(file):
    with process_for(file, "hoards") as process:
        assert "MemoryError" in call(process, "hoards", greedy=True).summary
        assert call(process, "hoards", greedy=False).values == [1]


@pytest.mark.faults
def test_a_forked_child_does_not_answer_for_its_parent(file):
    with process_for(file, "forks") as process:
        assert [call(process, "forks").values for _ in range(2)] == [[1], [1]]


@pytest.mark.faults
def test_a_crash_at_import_names_the_function(file):
    file.write_text("import os\nos._exit(4)")
    with pytest.raises(PacelineError, match=r"importing .*own\.v2\.py:f ended with exit code 4"):
        process_for(file, "f")


def test_what_a_reward_and_its_children_print_is_redacted(file, capfd, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "made-up-9b27e6f1c05d-token")
    file.write_text(REWARDS + "subprocess.run('echo import $JUDGE_KEY', shell=True)")
    with process_for(file, "talks") as process:
        call(process, "talks")
    assert capfd.readouterr() == ("import $JUDGE_KEY\n$LOADED_KEY\n$JUDGE_KEY", "child $JUDGE_KEY\n")
