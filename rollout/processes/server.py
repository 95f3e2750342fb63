"""The main loop of a child process. It waits for its owner's requests, and answers each with one reply."""

import multiprocessing
import os
import pickle
import pkgutil
import socket
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle

from policy.base.errors import PacelineError
from policy.base.output import guarded_streams, show
from policy.base.redaction import printable, redact, secret_variables


def serve(connection: socket.socket, folder: Path, requests_class: str) -> NoReturn:
    """Answers requests until the process is killed. `folder` is an empty one that is removed after that.

    `requests_class` is `module:Class`. The class takes the folder, and has a method for each request.
    """
    requests = pkgutil.resolve_name(requests_class)(folder)
    connection.set_inheritable(False)
    # The code's own children start in the platform's default way, and not in the way that this process did.
    multiprocessing.set_start_method(None, force=True)
    ForkingPickler.reducer_override = _pickle_script_code_by_value  # type: ignore[method-assign, assignment]
    for stream in sys.stdout, sys.stderr:
        # What a call has printed must not be lost in a buffer when the process is killed.
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with guarded_streams():
        try:
            _answer_all(connection, requests)
        except (EOFError, ConnectionError):
            # The owner has gone.
            pass
        except BaseException:
            show(printable(redact(traceback.format_exc())), sys.stderr)
        finally:
            # An orderly exit would wait for the code's threads and children.
            os._exit(1)


def _answer_all(connection: socket.socket, requests: object) -> None:
    own_pid = os.getpid()
    incoming = connection.makefile("rb")
    while True:
        method, arguments = pickle.load(incoming)
        result = _result_of(requests, method, arguments)
        if os.getpid() != own_pid:
            # A child that the code forked has left the call, as by `sys.exit`. Its answer is not the call's.
            os._exit(0)
        connection.sendall(pickle.dumps((result, secret_variables())))


def _result_of(requests: object, method: str, arguments: Sequence[Any]) -> Any:
    """Returns what the method returns, or an error for the owner to raise."""
    try:
        return getattr(requests, method)(*arguments)
    except MemoryError:
        # This ends the process, and the next one starts with its memory free.
        raise
    except PacelineError as error:
        return error
    except Exception:
        return RuntimeError(printable(redact(traceback.format_exc())))


def _pickle_script_code_by_value(_pickler: ForkingPickler, value: object) -> Any:
    """Lets a script's function hand the script's other functions to a pool, whose processes cannot import them."""
    if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented
