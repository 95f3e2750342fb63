"""The environment actor's side of the processes that run the user's code. Each open episode borrows one of its own."""

import asyncio
import math
import os
import pickle
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil

from policy.base.environment import temporary_environment
from policy.base.errors import Unreachable
from policy.base.redaction import remember_secrets, secret_variables
from rollout.environments.forking import INTERRUPT, SIZE
from rollout.environments.kinds import EnvironmentCode
from rollout.processes.child import Child, ProcessEnded

INTERRUPT_S = 5
"""How long a call gets to heed an interruption. Code in C may not, and its process is then killed."""
LOOKS, BETWEEN_LOOKS_S = 5, 0.02
"""A process is looked at this often to tell whether it computes or waits."""
BUSY_PERCENT = 10
"""Where the system does not say which threads want a core, a process that uses this much of one is computing."""


class StillComputing(Exception):
    """A call was computing when its time ran out, and has been interrupted. Its process still answers."""


class NoReply(Exception):
    """A call gave no result, and its process is gone. The message says why, as in "its process ended"."""

    def __init__(self, why: str, was_computing: bool = False, is_timeout: bool = False) -> None:
        super().__init__(why)
        self.was_computing = was_computing
        self.is_timeout = is_timeout


class EpisodeProcess:
    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._process = psutil.Process(pid)
        self._reader = reader
        self._writer = writer
        self._is_spoilt = False
        """Whether a call has not ended in the usual way, so that no later episode should get this process."""

    @property
    def is_alive(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    @property
    def is_reusable(self) -> bool:
        return self.is_alive and not self._is_spoilt

    async def ask(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """Calls a method of `Instance`. It raises `StillComputing` or `NoReply` if that gives no result in time."""
        was_spoilt, self._is_spoilt = self._is_spoilt, True
        cpu_before_s = _cpu_seconds(self._process)
        self._writer.write(pickle.dumps((method, arguments)))
        reply = asyncio.create_task(self._read_reply())
        try:
            await asyncio.wait([reply], timeout=timeout_s)
            if not reply.done():
                await self._end_late_call(reply, timeout_s, cpu_before_s)
            result = reply.result()
        except (asyncio.IncompleteReadError, ConnectionError):
            self.kill()
            raise NoReply("its process ended") from None
        finally:
            reply.cancel()
        self._is_spoilt = was_spoilt
        if isinstance(result, Exception):
            raise result
        return result

    def spoil(self) -> None:
        """Keeps later episodes from this process, whose environment may be in any state."""
        self._is_spoilt = True

    def kill(self) -> None:
        """Ends the process, and those that it has started."""
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()
        # If the process has crashed, its children are found only by its group. Another may have its id by now.
        if self._process.is_running() or not psutil.pid_exists(self._process.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._writer.close()

    async def _read_reply(self) -> Any:
        (size,) = SIZE.unpack(await self._reader.readexactly(SIZE.size))
        result, secrets = pickle.loads(await self._reader.readexactly(size))
        remember_secrets(secrets - secret_variables())
        return result

    async def _end_late_call(self, reply: asyncio.Task[Any], timeout_s: float, cpu_before_s: float) -> None:
        """Interrupts a call that computes, and kills one that waits. It returns only if the reply comes meanwhile."""
        while (is_computing := await self._is_computing()) and not reply.done():
            # On a crowded host a call waits for a core, which is not the model's doing. So only its own time counts.
            left_s = timeout_s - (sum(map(_cpu_seconds, self._family())) - cpu_before_s)
            if left_s <= 0:
                break
            await asyncio.wait([reply], timeout=left_s)
        if reply.done():
            return
        if is_computing:
            with suppress(psutil.Error):
                self._process.send_signal(INTERRUPT)
            await asyncio.wait([reply], timeout=INTERRUPT_S)
            if reply.done() and not reply.exception():
                raise StillComputing
        self.kill()
        doing = "computing" if is_computing else "waiting"
        raise NoReply(f"it was still {doing} after {timeout_s:g} seconds", is_computing, is_timeout=True)

    async def _is_computing(self) -> bool:
        """Returns whether the process or one of its children mostly wants a core. That holds on a busy host too."""
        family = self._family()
        busy_looks = 0
        for _ in range(LOOKS):
            busy_looks += any(map(_wants_a_core, family))
            await asyncio.sleep(BETWEEN_LOOKS_S)
        return busy_looks > LOOKS / 2

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.Error:
            return []


class EpisodeProcesses:
    def __init__(self, code: EnvironmentCode) -> None:
        """Imports the code in a process of its own, which may take any time."""
        self._code = code
        self._idle: list[EpisodeProcess] = []
        self._lent = 0
        self._most = math.inf
        self._forking = asyncio.Lock()
        self._start()

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[EpisodeProcess]:
        """Lends a process for one episode. It is used again, with its environment, unless something went wrong."""
        while self._idle and not self._idle[-1].is_reusable:
            self._idle.pop().kill()
        process = self._idle.pop() if self._idle else await self._fork()
        self._lent += 1
        try:
            yield process
        finally:
            self._lent -= 1
            if process.is_reusable:
                self._idle.append(process)
            else:
                process.kill()
            self._kill_surplus()

    def keep_at_most(self, processes: int) -> None:
        """Kills idle processes, now and as episodes end, until no more than this many are left."""
        self._most = processes
        self._kill_surplus()

    def close(self) -> None:
        """Returns once all processes, and all that they have started, have been killed."""
        self._child.close()

    def _kill_surplus(self) -> None:
        while self._idle and len(self._idle) + self._lent > self._most:
            self._idle.pop().kill()

    def _start(self) -> None:
        with temporary_environment(JAX_PLATFORMS="cpu"):
            self._child = Child("rollout.environments.forking:ForkingRequests")
        try:
            self._address: str = self._child.ask("load", self._code)
        except ProcessEnded as error:
            self.close()
            raise Unreachable(
                f"The process that was importing env.tools and env.factory {error}. Check what the code does when it "
                "is imported."
            ) from None
        except BaseException:
            self.close()
            raise

    async def _fork(self) -> EpisodeProcess:
        # If the caller were cancelled between connecting and forking, the next fork would serve the wrong connection.
        return await asyncio.shield(self._connect_and_fork())

    async def _connect_and_fork(self) -> EpisodeProcess:
        async with self._forking:
            if not self._child.is_running:
                await asyncio.to_thread(self.close)
                await asyncio.to_thread(self._start)
            try:
                reader, writer = await asyncio.open_unix_connection(self._address)
                return EpisodeProcess(await asyncio.to_thread(self._child.ask, "fork"), reader, writer)
            except (OSError, ProcessEnded, psutil.Error) as error:
                raise NoReply(f"no process could be started for it ({error})") from None


def _wants_a_core(process: psutil.Process) -> bool:
    try:
        if sys.platform != "linux":
            return process.cpu_percent() > BUSY_PERCENT
        return any(psutil.Process(thread.id).status() == psutil.STATUS_RUNNING for thread in process.threads())
    except psutil.Error:
        return False


def _cpu_seconds(process: psutil.Process) -> float:
    """Returns the time that the process has computed, with that of its children that have ended."""
    try:
        times = process.cpu_times()
    except psutil.Error:
        return 0
    return times.user + times.system + times.children_user + times.children_system
