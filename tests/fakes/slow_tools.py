"""An engine of fixed latency that always calls a tool, and a tool that takes its time. All around them is real."""

import json
import os
import random
import time
from collections import deque
from pathlib import Path

from tokenizers import Tokenizer

from rollout.engines.interface import Output
from rollout.sampler import Sampler
from tests.fakes.sleeping import SleepingSampler

TOKEN_S = 0.015
QUICKEST_S, SLOWEST_S = 0.1, 5.0
CALL = '<tool_call>\n{"name": "ask", "arguments": {"number": %d}}\n</tool_call><|im_end|>'


def ask(number: int) -> str:
    """Asks a slow service.

    Args:
        number: What to ask about.
    """
    time.sleep(random.Random(number).uniform(QUICKEST_S, SLOWEST_S))
    return "Not yet."


class CallingEngine:
    """Gives each answer in a slot one token a step. It notes in the folder TEST_NOTES how many slots each step used."""

    def __init__(self, slots, tokenizer):
        self._slots, self._tokenizer = slots, tokenizer
        self._waiting, self._running = deque(), []
        self._notes = Path(os.environ["TEST_NOTES"], f"slots-{os.getpid()}").open("w", buffering=1)  # noqa: SIM115

    def add(self, request):
        self._waiting.append(request)

    def forget(self, conversation):
        """It keeps nothing."""

    def step(self):
        while self._waiting and len(self._running) < self._slots:
            request = self._waiting.popleft()
            number = random.Random(repr((request.seed, len(request.sampled)))).randrange(1000, 10_000)
            tokens = tuple(self._tokenizer.encode(CALL % number).ids)
            self._running.append([len(tokens), Output(request.id, tokens, (-1.0,) * len(tokens), "stop")])
        began = time.time()
        time.sleep(TOKEN_S)
        print(json.dumps([began, time.time(), len(self._running)]), file=self._notes)
        for answer in self._running:
            answer[0] -= 1
        finished = [output for left, output in self._running if not left]
        self._running = [answer for answer in self._running if answer[0]]
        return finished


class CallingSampler(SleepingSampler):
    async def start(self, setup, serial):
        tokenizer = Tokenizer.from_file(str(setup.model.folder(weights=False) / "tokenizer.json"))
        self._sampler = Sampler(CallingEngine(setup.concurrent_episodes, tokenizer), setup.concurrent_episodes)
