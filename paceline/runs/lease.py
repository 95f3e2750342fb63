"""Keeps a second driver out of a live run's folder, with nothing but a file, so that it works on `gs://` too.

A thread rewrites the file every few seconds. It is a thread because loading data keeps the driver busy for longer.
Another driver watches the file: if it changes the run is live, and if not it is free. No two clocks are compared.
"""

import json
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import psutil
from etils import epath

from policy.errors import PacelineError
from policy.storage import is_remote, using, write_whole

# A bucket allows one write a second to an object.
RENEW_S, EXPIRY_S = 2.0, 10.0


class Lease:
    def __init__(self, folder: epath.Path) -> None:
        """Takes it, or raises."""
        self._file, self._lock, self._released = folder / ".lease", threading.Lock(), threading.Event()
        me = psutil.Process()
        self._mine = {"id": uuid.uuid4().hex, "machine": _this_machine(), "pid": me.pid, "began": me.create_time()}
        self._wait_until_free()
        self._write()
        # Of two that found it free at the same moment, the one that wrote last has it.
        time.sleep(1 if is_remote(str(folder)) else 0.05)
        self._check_mine()
        threading.Thread(target=self._keep, daemon=True).start()

    def confirm(self) -> None:
        """Before each write. A driver that was frozen or cut off for a while may have a successor by now."""
        if time.monotonic() - self._renewed > EXPIRY_S / 2:
            self._renew()

    def release(self) -> None:
        with self._lock, suppress(PacelineError, OSError), using(self._file):
            self._released.set()
            self._check_mine()
            self._file.unlink(missing_ok=True)

    def _wait_until_free(self) -> None:
        if not (holder := self._read()):
            return
        if holder["machine"] == self._mine["machine"]:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(holder["pid"])
                if process.create_time() == holder["began"] and process.status() != psutil.STATUS_ZOMBIE:
                    raise self._held_by(holder)
            return
        deadline = time.monotonic() + EXPIRY_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 4)
            if not (now := self._read()):
                return
            if now != holder:
                raise self._held_by(now)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_S):
            # If the fault lasts, `confirm` meets it too, and raises it where it ends the run.
            with suppress(Exception):
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            if not self._released.is_set():
                self._check_mine()
                self._write()

    def _check_mine(self) -> None:
        if not (holder := self._read()):
            raise PacelineError(f"{self._file.parent} was deleted or taken over by another driver, so this one stops.")
        if holder["id"] != self._mine["id"]:
            raise self._held_by(holder)

    def _held_by(self, holder: dict[str, Any]) -> PacelineError:
        return PacelineError(
            f"{self._file.parent} is being trained right now, by process {holder['pid']} on {holder['machine'][0]}. "
            "Wait for that or stop it, or use another run_name."
        )

    def _read(self) -> dict[str, Any] | None:
        with using(self._file), suppress(FileNotFoundError, json.JSONDecodeError):
            return json.loads(self._file.read_text())
        return None

    def _write(self) -> None:
        began = time.monotonic()
        # Always the same size: gcsfs asks for that first, and would read only so much of a renewal in between.
        write_whole(self._file, json.dumps(self._mine | {"renewed": began}).ljust(1024).encode())
        self._renewed = began


def _this_machine() -> list[Any]:
    """Containers may share a host's name, but each has a first process of its own, and its own process ids."""
    return [socket.gethostname(), psutil.Process(min(filter(None, psutil.pids()))).create_time()]
