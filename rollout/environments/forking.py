"""The process that imports the user's tools and environments once, and forks a copy of itself for each open episode.

    environment actor ─▶ keeper ─▶ this process ─▶ one process for each open episode

A plain function may thus block, compute for ever, crash or seed the global generators, and no other episode notices.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from policy.base.errors import PacelineError
from policy.base.output import redacting
from policy.base.redaction import printable, redact, secret_variables
from rollout.environments.instance import Instance
from rollout.environments.kinds import EnvironmentCode
from rollout.rewards.calls import event_loop
from rollout.rewards.functions import load_reward
from rollout.user_code import write_imported_files

SIZE = struct.Struct("!Q")
"""Each reply begins with its size, since the actor reads it without blocking."""
INTERRUPT = signal.SIGUSR1
"""This signal ends the present call, and leaves the environment alive, so that it can still give its reward."""


class Interrupted(BaseException):
    """Raised within a call that has run out of time. It is no `Exception`, so that a tool does not catch it."""


class ForkingRequests:
    """Has a method for each request that the environment actor may make of the forking process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listener = socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)

    def load(self, code: EnvironmentCode) -> str:
        """Imports the code, and returns the address that the actor connects to before it asks for a process."""
        sys.path.append(str(self._folder))
        with redacting():
            self._instance = Instance(code)
            for reward in code.rewards:
                load_reward(reward)
        write_imported_files(self._folder)
        # A collection in a copy would touch every object, and so copy every page of memory.
        gc.freeze()
        # The kernel then removes each copy that has ended.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        return self._listener.getsockname()

    def fork(self) -> int:
        """Starts a process that serves the connection which the actor has just made, and returns its id."""
        connection, _ = self._listener.accept()
        with connection:
            pid = os.fork()
            if pid == 0:
                os.setpgrp()
                self._listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _EpisodeServer(connection, self._instance).serve()
        return pid


class _EpisodeServer:
    def __init__(self, connection: socket.socket, instance: Instance) -> None:
        self._connection = connection
        self._instance = instance
        self._is_calling = False

    def serve(self) -> NoReturn:
        """Answers the actor's requests, one at a time, until the actor hangs up."""
        signal.signal(INTERRUPT, self._interrupt)
        own_pid = os.getpid()
        incoming = self._connection.makefile("rb")
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    event_loop().run(self._until_asked())
                    result = self._result_of(*pickle.load(incoming))
                    if os.getpid() != own_pid:
                        # A child that the code forked has left the call. Its answer is not the call's.
                        break
                    reply = pickle.dumps((result, secret_variables()))
                    self._connection.sendall(SIZE.pack(len(reply)) + reply)
        finally:
            # An orderly exit would wait for the code's threads, and run the forking process's exit handlers.
            os._exit(0)

    async def _until_asked(self) -> None:
        """Waits for a request, and meanwhile lets the code's own tasks run, such as a WebSocket's keep-alive."""
        loop, is_asked = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._connection, is_asked.set)
        try:
            await is_asked.wait()
        finally:
            loop.remove_reader(self._connection)

    def _result_of(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Returns what the method returns, an error for the actor to raise, or None after an interruption."""
        try:
            try:
                self._is_calling = True
                return getattr(self._instance, method)(*arguments)
            finally:
                self._is_calling = False
        except Interrupted:
            return None
        except PacelineError as error:
            return error
        except Exception:
            return RuntimeError(printable(redact(traceback.format_exc())))

    def _interrupt(self, _signal: int, _frame: FrameType | None) -> None:
        if self._is_calling:
            self._is_calling = False
            raise Interrupted
