"""What a `Sandbox` may ask of one of its processes. This runs in that process, and is the only user of `eryx`."""

import json
import math
import os
import resource
import secrets
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import eryx

from rollout.sandbox.outcome import MEMORY_MIB, OUTPUT_BYTES, Outcome, Tests, crashed, out_of_time

MOUNT = "/sandbox"
"""Where the code sees the one folder that it is given, which holds the `guest` package and bytecode."""
PREAMBLE = f"import sys; sys.path.append('{MOUNT}'); sys.pycache_prefix = '{MOUNT}/bytecode'\n"
REPORT_FIELDS = "ending", "stdout", "stderr", "value", "error", "receipt"
START_S = 120


class SandboxRequests:
    def __init__(self, folder: Path) -> None:
        # eryx unpacks machine code into the temporary folder, and would run whatever another user had left there.
        os.environ["TMPDIR"] = str(folder)
        self._mounted = folder / "mounted"

    def start(self) -> None:
        """Loads the runtime, and checks that it works. A crash after this is the code's doing."""
        guest = Path(__file__).parent / "guest"
        shutil.copytree(guest, self._mounted / "guest", ignore=shutil.ignore_patterns("__pycache__"))
        program = "sys.dont_write_bytecode = False; from guest.bytecode import write_bytecode; write_bytecode()"
        self._interpreter(START_S, read_only=False).execute(PREAMBLE + program)
        outcome = self.run("6 * 7", START_S, "", True, None, OUTPUT_BYTES)
        if outcome.value != "42":
            raise RuntimeError(f"A trial run gave {outcome}.")
        # Deep recursion aborts this process, which must leave no core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # eryx hands these two descriptors to the code, which could fill the run's log through them.
        with open(os.devnull, "w") as nowhere:
            for descriptor in 1, 2:
                os.dup2(nowhere.fileno(), descriptor)

    def run(
        self, code: str, timeout_s: float, stdin: str, show_value: bool, tests: Tests | None, output_bytes: int
    ) -> Outcome:
        # The code cannot guess this, so nothing that it prints or returns can pass for the tests' success.
        receipt = secrets.token_hex(16)
        graded = asdict(tests) | {"receipt": receipt} if tests else None
        arguments = (code, stdin, show_value, graded, output_bytes)
        interpreter = self._interpreter(timeout_s, read_only=True)
        try:
            result = interpreter.execute(f"{PREAMBLE}from guest.program import run; result = run{arguments!a}")
        except eryx.TimeoutError:
            return out_of_time(timeout_s)
        except (eryx.ExecutionError, eryx.ResourceLimitError):
            return crashed()
        report = _parsed(result.result_json, output_bytes)
        if report is None:
            return crashed()
        return _outcome(report, output_bytes, has_passed=not tests or report["receipt"] == receipt)

    def _interpreter(self, timeout_s: float, read_only: bool) -> Any:
        """Returns a fresh interpreter. It is given no network, no callbacks and no room for files."""
        limits = eryx.ResourceLimits(
            execution_timeout_ms=math.ceil(timeout_s * 1000), max_memory_bytes=MEMORY_MIB * 2**20, max_vfs_bytes=0
        )
        return eryx.Sandbox(resource_limits=limits, volumes=[(str(self._mounted), MOUNT, read_only)])


def _parsed(text: str | None, output_bytes: int) -> dict[str, str] | None:
    """Returns the guest's report, or None if it is none. The code could have changed it in any way."""
    try:
        report = json.loads(text or "")
        # The round trip replaces lone surrogates, which no tokenizer takes.
        return {name: report[name][:output_bytes].encode(errors="replace").decode() for name in REPORT_FIELDS}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _outcome(report: dict[str, str], output_bytes: int, has_passed: bool) -> Outcome:
    printed = report["stdout"], report["stderr"]
    if report["ending"] == "memory":
        return Outcome("memory", *printed, error=f"MemoryError: the code may use {MEMORY_MIB} MiB.")
    if report["ending"] == "output":
        return Outcome("output", *printed, error=f"The code was stopped after printing {output_bytes:,} bytes.")
    if report["ending"] == "finished" and has_passed:
        return Outcome("finished", *printed, value=report["value"])
    return Outcome("error", *printed, error=report["error"])
