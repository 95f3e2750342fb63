"""Starts the process that runs a user's code, and sees to it that nothing which the code starts outlives that process.

    owner ─▶ first child ─▶ keeper ─▶ serving process ─▶ whatever the code starts

The keeper waits for one of two things: the serving process ends, or the owner's end of the lifeline closes. The owner
closes it after a timeout, and the kernel closes it if the owner is killed. The keeper then kills all that is below it.
It runs no user's code, so no such code can hold it up. It is not the owner's own child, since Ray kills those with
SIGKILL when it ends an actor.
"""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def main(connection: int, lifeline: int, requests_class: str) -> None:
    """Runs in the owner's first child. The numbers are the descriptors of two sockets that lead to the owner."""
    # The tracker removes the semaphores and the shared memory of the code's pools. It is started out of the keeper's
    # reach, so that it can do so after they have been killed. That is no leak, so it need not warn of one.
    sys.warnoptions.append("ignore:resource_tracker")
    tracker = resource_tracker.getfd()
    assert tracker is not None
    if os.fork() == 0:
        _keep(socket.socket(fileno=connection), socket.socket(fileno=lifeline), requests_class)
    else:
        for descriptor in connection, lifeline, tracker:
            os.close(descriptor)
        # The two children are the keeper and the tracker.
        os.wait()
        os.wait()
    os._exit(0)


def _keep(connection: socket.socket, lifeline: socket.socket, requests_class: str) -> None:
    """Runs the serving process to its end, sends its exit code down the lifeline, and removes all that it has left."""
    lifeline.set_inheritable(False)
    if sys.platform == "linux":
        # Orphans now become this process's children, so even a daemon that has left the process group is found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        arguments = [connection, Path(folder), requests_class]
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        connection.close()
        assert process.pid
        threading.Thread(target=_kill_all_once_closed, args=[lifeline, process.pid], daemon=True).start()
        exit_code = _wait_for(process.pid)
        with suppress(OSError):
            lifeline.sendall(str(exit_code).encode())
        with suppress(ChildProcessError):
            while True:
                _kill_all(process.pid)
                os.wait()


def _serve(connection: socket.socket, folder: Path, requests_class: str) -> None:
    os.setpgrp()
    # Only the serving process needs these libraries.
    from rollout.processes.server import serve

    serve(connection, folder, requests_class)


def _wait_for(pid: int) -> int:
    """Returns the exit code of one child, and collects any orphans that end before it."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def _kill_all_once_closed(lifeline: socket.socket, group: int) -> None:
    with suppress(OSError):
        lifeline.recv(1)
    _kill_all(group)


def _kill_all(group: int) -> None:
    """Kills the process group, and the descendants that have left it."""
    descendants = psutil.Process().children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
