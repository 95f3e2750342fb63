"""The owner's side of one child process: it starts the process, sends it requests and ends it.

This uses no pool of `multiprocessing`, since a pool's named semaphores stay behind when its owner is killed.
"""

import pickle
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from typing import Any

from policy.base.output import Relay
from policy.base.redaction import remember_secrets, secret_variables

EXIT_S = 10
"""How long to wait for the keeper to report an exit, or to finish killing."""
LONGEST_WAIT_S = 2_000_000
"""A socket counts its timeout in milliseconds, in 32 bits."""


class ProcessEnded(Exception):
    """The process ended before it replied. The message says how, as in "ended with exit code 1"."""


class Child:
    def __init__(self, requests_class: str, environment: dict[str, str] | None = None) -> None:
        """`requests_class` is `module:Class`. The process makes one of these, and `ask` calls its methods.

        If `environment` is given, the process gets those variables in place of this process's own.
        """
        self.exit_code: int | None = None
        """How the process ended, once `ask` has raised `ProcessEnded`. A signal is negative."""
        self._connection, childs_connection = socket.socketpair()
        self._lifeline, childs_lifeline = socket.socketpair()
        self._replies = self._connection.makefile("rb")
        self._relays = ExitStack()
        stdout, stderr = (self._relays.enter_context(closing(Relay(target))) for target in (1, 2))
        with childs_connection, childs_lifeline:
            descriptors = childs_connection.fileno(), childs_lifeline.fileno()
            path = [str(entry) for entry in sys.path]
            arguments = (*descriptors, requests_class)
            program = f"import sys; sys.path = {path!a}; from rollout.processes.keeper import main; main{arguments}"
            # In a session of its own, the keeper survives Ctrl-C and a kill of the owner's process group.
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=stdout.descriptor,
                stderr=stderr.descriptor,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: str, *arguments: Any, timeout_s: float = LONGEST_WAIT_S) -> Any:
        """Calls a method in the process. After `TimeoutError` or `ProcessEnded`, the child must be closed."""
        self._connection.settimeout(min(timeout_s, LONGEST_WAIT_S))
        try:
            self._connection.sendall(pickle.dumps((method, arguments)))
            result, secrets = pickle.load(self._replies)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise ProcessEnded(self._how_it_ended()) from None
        remember_secrets(secrets - secret_variables())
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Returns once the process and all that it has started have been killed."""
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_S)
        self._replies.close()
        self._connection.close()
        self._relays.close()

    def _how_it_ended(self) -> str:
        self._lifeline.settimeout(EXIT_S)
        try:
            exit_code = int(self._lifeline.recv(16))
        except (OSError, ValueError):
            return "was lost"
        self.exit_code = exit_code
        if exit_code == -signal.SIGKILL:
            return "was killed, as happens when the host runs out of memory"
        if exit_code < 0:
            return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        return f"ended with exit code {exit_code}"
