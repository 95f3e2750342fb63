"""Environments, tools and rewards as a user would write them. Each episode's process imports this file."""

import asyncio
import ctypes
import hashlib
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


class Desk:
    """TRL's form, with a tool for each way in which a tool can behave."""

    def __init__(self):
        self.episodes = 0

    def reset(self, **row):
        self.row, self.score = row, 0
        self.episodes += 1
        if (file := row.get("fails_until")) and not _is_first_of(file, row.get("times", 1)):
            return None
        if file:
            raise ConnectionError("the server is down")
        return row.get("observation")

    def get_reward(self):
        return self.score

    def echo(self, text: str) -> str:
        """Repeats a text.

        Args:
            text: What to repeat.
        """
        self.score += 1
        return text

    async def later(self, text: str) -> str:
        """Repeats a text, after a moment.

        Args:
            text: What to repeat.
        """
        await asyncio.sleep(0.01)
        return text

    def do(self, what: str) -> str:
        """Misbehaves, or tells of itself.

        Args:
            what: How.
        """
        self.score += 1
        return DEEDS[what](self)


def _is_first_of(file, times):
    with open(file, "a") as marks:
        marks.write("x")
    return len(Path(file).read_text()) <= times


def _wait_for_the_other(desk):
    while not Path(desk.row["signal"]).exists():
        time.sleep(0.01)
    return "woken"


def _crash_and_leave_a_child(desk):
    Path(desk.row["signal"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    os._exit(1)


def _compute_on_a_shared_core(desk):
    """Computes for 0.6 s, on the one core that all other episodes have to use too."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    began = time.process_time()
    while time.process_time() < began + 0.6:
        pass
    return "computed"


async def _begin_a_task(desk):
    desk.task = asyncio.create_task(asyncio.sleep(0.05))
    desk.task.add_done_callback(lambda _: Path(desk.row["signal"]).touch())


DEEDS = {
    "begin a task": _begin_a_task,
    "crash and leave a child": _crash_and_leave_a_child,
    "compute on a shared core": _compute_on_a_shared_core,
    "compute in a thread": lambda desk: (
        ThreadPoolExecutor().submit(hashlib.pbkdf2_hmac, "md5", b"", b"", 2**30).result()
    ),
    "raise": lambda desk: 1 / 0,
    "exit": lambda desk: exit("bye"),
    "crash": lambda desk: os._exit(1),
    "compute": lambda desk: 9**9**9,
    "compute in C": lambda desk: sum(range(10**15)),
    "hang": lambda desk: time.sleep(600),
    "hang with the lock": lambda desk: ctypes.PyDLL(None).sleep(600),
    "wait": _wait_for_the_other,
    "wake": lambda desk: Path(desk.row["signal"]).touch(),
    "draw": lambda desk: random.random(),
    "pid": lambda desk: os.getpid(),
    "count": lambda desk: desk.episodes,
    "columns": lambda desk: sorted(desk.row),
    "leak": lambda desk: f"bad key {os.environ['DESK_API_KEY']}",
    "flood": lambda desk: "x" * 50_000_000,
    "parts": lambda desk: [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
}


class Guess:
    """GEM's form. Like GEM and TextArena, it seeds the global generator."""

    def reset(self, seed=None):
        random.seed(seed)
        return f"Guess {random.randrange(10**6)}.", {}

    def step(self, action):
        if action == "break":
            raise RuntimeError("the game is broken")
        if action == "nonsense":
            return "only an observation"
        if action in ("win", "lose"):
            return "Over.", {"win": 1, "lose": -1}[action], True, False, {}
        if action == "walk":
            return "On.", -1, False, False, {}
        if action == "arrive":
            return "Over.", 0, True, False, {}
        return f"No, {random.randrange(10**6)}.", 0, False, False, {}


class OwnTask:
    """Draws its task from a source that no seed reaches."""

    def reset(self):
        return os.urandom(4).hex()

    async def get_reward(self):
        return 0.5


WORLDS = {"desk": Desk, "guess": Guess, "own": lambda: OwnTask()}


def knows_its_world(completions, environments, log_metric, **columns):
    log_metric("messages", len(completions[0]))
    return [float(isinstance(environment, Desk)) for environment in environments]


def looks_in_kwargs(completions, **kwargs):
    return [0.0 for _ in kwargs["environments"]]


def needs_no_world(completions, **kwargs):
    return [float(completion[-1]["content"] == "right") for completion in completions]
