"""The sandbox as its callers see it: a few processes, each of which runs one piece of code at a time.

A caller waits for one of the pool's threads, of which there are as many as processes. The thread takes an idle process
and waits for its reply. A process stops the code at its time limit itself, and is killed if it fails to.
"""

import asyncio
import importlib.util
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue
from typing import Any

from policy.base.errors import PacelineError
from rollout.processes.child import Child, ProcessEnded
from rollout.sandbox.outcome import OUTPUT_BYTES, Outcome, SandboxFault, Tests, crashed, out_of_time

__all__ = ["Outcome", "Sandbox", "SandboxFault", "check_installed"]

MOST_PROCESSES = 8
START_S = 300
GRACE_S = 5
"""How long after the time limit a process that has not replied is killed."""
PASSED_VARIABLES = "TMPDIR", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"
"""A sandbox process gets only these of its owner's environment variables, and the code gets none of them."""
CRASH_EXIT_CODES = -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL
"""Code that overflows the runtime's stack takes the process with it."""
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def check_installed(setting: str) -> None:
    """Refuses a setting that needs the sandbox, if its library is missing."""
    if importlib.util.find_spec("eryx") is None:
        raise PacelineError(
            f"{setting} runs code in a sandbox, which needs the sandbox extra: pip install '.[sandbox]'"
        )


def usable_cores() -> int:
    """Returns how many cores this process may keep busy. A container's limit shows only in its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.floor(quota / period))
    return max(1, cores)


class Sandbox:
    def __init__(self, processes: int | None = None) -> None:
        """Starts nothing. By default there is a process for each usable core, up to `MOST_PROCESSES`."""
        count = processes or min(usable_cores(), MOST_PROCESSES)
        self._processes = [_Process() for _ in range(count)]
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="sandbox")
        # The process that was used last is used first, so that a light load starts only one.
        self._idle = LifoQueue[_Process]()
        for process in self._processes:
            self._idle.put(process)
        self._is_closed = False

    async def warm(self) -> None:
        """Starts all processes now. Otherwise each starts when it is first needed."""
        await asyncio.gather(*(self._in_thread(process.start) for process in self._processes))

    async def run(
        self,
        code: str,
        timeout_s: float,
        *,
        stdin: str = "",
        show_value: bool = False,
        tests: Tests | None = None,
        output_bytes: int = OUTPUT_BYTES,
    ) -> Outcome:
        """Runs the code in a fresh interpreter, and then the tests if there are any.

        Neither waiting for a process nor starting one counts against `timeout_s`. A cancelled call leaves the queue,
        but code that is already running keeps its process until it ends.
        """
        return await self._in_thread(self._run, code, timeout_s, stdin, show_value, tests, output_bytes)

    def close(self) -> None:
        """Kills the processes. Calls that are running or waiting raise `SandboxFault`, as do all later ones."""
        self._is_closed = True
        for process in self._processes:
            process.is_closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(wait=False)

    async def _in_thread(self, function: Any, *arguments: Any) -> Any:
        if self._is_closed:
            raise SandboxFault("The sandbox has been closed.")
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def _run(self, *arguments: Any) -> Outcome:
        process = self._idle.get()
        try:
            return process.run(*arguments)
        finally:
            self._idle.put(process)


class _Process:
    """One of the sandbox's processes. It is started again whenever it is needed and has ended."""

    def __init__(self) -> None:
        self.is_closed = False
        self._child: Child | None = None
        self._lock = threading.RLock()
        """This is held while the child is started or killed."""

    def start(self) -> Child:
        with self._lock:
            if self.is_closed:
                raise SandboxFault("The sandbox has been closed.")
            if self._child and self._child.is_running:
                return self._child
            self.kill()
            environment = {name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ}
            try:
                self._child = Child("rollout.sandbox.requests:SandboxRequests", environment)
                self._child.ask("start", timeout_s=START_S)
            except (ProcessEnded, OSError, RuntimeError) as error:
                self.kill()
                raise SandboxFault(f"The sandbox did not start: {_described(error)}") from None
            return self._child

    def run(self, code: str, timeout_s: float, *options: Any) -> Outcome:
        child = self.start()
        try:
            return child.ask("run", code, timeout_s, *options, timeout_s=timeout_s + GRACE_S)
        except TimeoutError:
            self.kill()
            return out_of_time(timeout_s)
        except (ProcessEnded, OSError, ValueError, RuntimeError) as error:
            self.kill()
            if child.exit_code in CRASH_EXIT_CODES:
                return crashed()
            raise SandboxFault(f"The sandbox failed: {_described(error)}") from None

    def kill(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()
                self._child = None


def _described(error: Exception) -> str:
    return f"its process {error}." if isinstance(error, ProcessEnded) else str(error)
