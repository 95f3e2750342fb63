"""Runs the reward functions in a child process, which keeps their modules and their event loop.

The functions run in its main thread, so they may use signals. A call that hangs, even inside C code, is ended by
killing the process and all that it has started. The next call then gets a new process.
"""

import errno
import math
import os
from collections import Counter, deque
from collections.abc import Sequence
from itertools import batched

from policy.base.episodes import Failure
from policy.base.errors import Unreachable
from rollout.config import UNIT_TESTS, CompatConfig
from rollout.processes.child import LONGEST_WAIT_S, Child, ProcessEnded
from rollout.rewards.calls import Arguments, Scores, timed_out
from rollout.user_code import Kind, UserCode

ROUNDS_PER_BATCH = 8
"""How many rounds of concurrent `async` calls are sent to the child together.

The more there are, the longer it takes to notice a call that blocks the event loop.
"""
MOST_TIMEOUTS = 12
"""After this many timeouts in a row, a call fails untried whenever the one before it timed out.

Otherwise a judge that hangs would cost hours.
"""
LASTING_ERRORS = {"MemoryError", "BrokenExecutor"}
LASTING_OS_ERRORS = (errno.ENOMEM, errno.EMFILE)
"""After one of these errors, every later call in the same process is likely to fail too."""


class RewardProcess:
    def __init__(
        self, functions: Sequence[UserCode], timeout_s: float, compat: CompatConfig | None, keywords: Arguments
    ) -> None:
        self._functions = functions
        self._timeout_s = timeout_s
        self._compat = compat
        self._keywords = keywords
        self._timeouts_in_a_row = Counter[str]()
        self._child: Child | None = None
        self.is_async: dict[str, bool] = {}
        self.taking_one_answer: list[str] = []
        self._running_child()

    def call(self, name: str, calls: list[Arguments], at_once: int | None) -> list[Scores | Failure]:
        """Calls the named function once for each set of arguments, and returns a result for each.

        `async` calls run side by side, at most `at_once` at a time. Other calls run one after another.
        """
        at_once = at_once or len(calls)
        batch_size = ROUNDS_PER_BATCH * at_once if self.is_async[name] else 1
        waiting = deque(batched(calls, batch_size))
        results: list[Scores | Failure] = []
        while waiting:
            if results and self._timeouts_in_a_row[name] >= MOST_TIMEOUTS:
                return results + [results[-1]] * (len(calls) - len(results))
            batch = waiting.popleft()
            try:
                done = self._run_batch(name, list(batch), at_once)
            except (TimeoutError, ProcessEnded) as error:
                self.close()
                if len(batch) > 1:
                    # Any of the calls may be to blame, so each is made again alone.
                    waiting.extendleft((arguments,) for arguments in reversed(batch))
                    continue
                done = [self._failure(name, error)]
            if any(map(_needs_new_process, done)):
                self.close()
            results += done
            if all(isinstance(result, Failure) and result.kind == "timeout" for result in done):
                self._timeouts_in_a_row[name] += len(done)
            else:
                self._timeouts_in_a_row[name] = 0
        return results

    def close(self) -> None:
        """Ends the process, and all that the rewards have started."""
        if self._child:
            self._child.close()
            self._child = None

    def _run_batch(self, name: str, batch: list[Arguments], at_once: int) -> list[Scores | Failure]:
        rounds = math.ceil(len(batch) / at_once)
        if self.is_async[name]:
            # The spare round lets the child cancel a late call itself, so that the other calls keep their results.
            rounds += 1
        timeout_s = self._timeout_s
        if any(code.kind is Kind.BUILT_IN and code.name == name == UNIT_TESTS for code in self._functions):
            # The sandbox limits each run itself. An answer that waits behind endless loops has not failed.
            timeout_s = LONGEST_WAIT_S
        arguments = [name, batch, at_once, timeout_s, self._compat, self._keywords]
        return self._running_child().ask("call", *arguments, timeout_s=rounds * timeout_s)

    def _failure(self, name: str, error: TimeoutError | ProcessEnded) -> Failure:
        if isinstance(error, ProcessEnded):
            return Failure(name, "error", f"its process {error}.")
        return timed_out(name, self._timeout_s)

    def _running_child(self) -> Child:
        """Returns a child that has loaded the functions, so that a slow import never counts against a timeout."""
        if self._child and self._child.is_running:
            return self._child
        self.close()
        self._child = Child("rollout.rewards.requests:RewardRequests")
        try:
            self.is_async = self._child.ask("load", self._functions)
            self.taking_one_answer = self._child.ask("taking_one_answer")
        except ProcessEnded as error:
            self.close()
            raise Unreachable(
                f"rewards.functions: the process that was importing {', '.join(map(str, self._functions))} {error}. "
                "Check what the code does when it is imported."
            ) from None
        except BaseException:
            self.close()
            raise
        return self._child


def _needs_new_process(result: Scores | Failure) -> bool:
    if isinstance(result, Scores):
        return False
    # Cancelling an `async` call ends neither the threads nor the processes that it has started.
    if result.kind == "timeout":
        return True
    # The reward has stopped waiting for a subprocess, which may still run.
    if "TimeoutExpired" in result.raised:
        return True
    if LASTING_ERRORS.intersection(result.raised):
        return True
    return any(os.strerror(number) in result.summary for number in LASTING_OS_ERRORS)
