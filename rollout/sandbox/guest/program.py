"""Runs one program inside the sandbox, and reports what it printed and how it ended."""

import _functools
import ast
import builtins
import functools
import importlib
import io
import linecache
import sys
import traceback
from types import ModuleType
from typing import Any

CODE_FILE = "<code>"
SHOWN_FRAMES = 4
RECURSION_LIMIT = 2050
"""A cached function takes two frames for each call here, so this is twice the usual 1,000. Freeing a traceback of
2,500 frames would overflow the sandbox's stack."""
SPARE_BYTES = 2**20
"""This much memory is held back, so that a report can be made after the code has used up the rest."""


class OutputFull(BaseException):
    """The code has printed all that it may. `except Exception` does not catch this."""


class Capture(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.is_full = False

    def write(self, data: Any) -> int:
        room = self.limit - self.tell()
        if len(data) > room:
            super().write(data[:room])
            self.is_full = True
            raise OutputFull
        return super().write(data)

    def close(self) -> None:
        """Stays open, so that it can be read after the code has closed or dropped `sys.stdout`."""


def run(code: str, stdin: str, show_value: bool, tests: dict[str, Any] | None, output_bytes: int) -> dict[str, str]:
    """Returns the fields of an `Outcome`, and the `receipt` that came with the tests if all of them have passed."""
    report = {"ending": "finished", "value": "", "error": "", "receipt": ""}
    _use_python_lru_cache()
    if "random" in code or (tests and "random" in tests["source"]):
        importlib.import_module("random").seed(0)
    stdout, stderr = _replace_streams(stdin, output_bytes)
    # Under tests the code is an imported module, so its `if __name__ == "__main__"` block does not run.
    module = ModuleType("solution" if tests else "__main__")
    sys.modules["__main__"] = sys.modules[module.__name__] = module
    sys.argv = ["main.py"]
    linecache.cache[CODE_FILE] = (len(code), None, code.splitlines(keepends=True), CODE_FILE)

    spare = bytes(SPARE_BYTES)
    try:
        if tests:
            from .grading import grade

            grade(compile(code, CODE_FILE, "exec"), module, tests["source"], tests["names"], tests["imports"])
            report["receipt"] = tests["receipt"]
        elif show_value:
            report["value"] = _run_for_value(code, module)[:output_bytes]
        else:
            exec(compile(code, CODE_FILE, "exec"), vars(module))
        # The code may have put a buffered stream of its own there.
        if not getattr(sys.stdout, "closed", True):
            sys.stdout.flush()
    except MemoryError:
        del spare
        report["ending"] = "memory"
    except BaseException as error:
        exited_well = isinstance(error, SystemExit) and error.code in (None, 0)
        if tests or not exited_well:
            report.update(ending="error", error=_short_traceback(error)[:output_bytes])
    if stdout.is_full or stderr.is_full:
        report["ending"] = "output"
    report["stdout"] = stdout.getvalue().decode(errors="replace")
    report["stderr"] = stderr.getvalue().decode(errors="replace")
    return report


def _use_python_lru_cache() -> None:
    """The sandbox's stack holds under 300 calls that pass through C, as those of the usual `lru_cache` do."""
    del _functools._lru_cache_wrapper  # type: ignore[attr-defined, unused-ignore]
    importlib.reload(functools)
    sys.setrecursionlimit(RECURSION_LIMIT)


def _replace_streams(stdin: str, output_bytes: int) -> tuple[Capture, Capture]:
    given = io.BytesIO(stdin.encode(errors="replace"))
    stdout, stderr = Capture(output_bytes), Capture(output_bytes)
    text_in = io.TextIOWrapper(given, "utf-8")
    sys.stdin = text_in
    sys.stdout = io.TextIOWrapper(stdout, "utf-8", "backslashreplace", write_through=True)
    sys.stderr = io.TextIOWrapper(stderr, "utf-8", "backslashreplace", write_through=True)
    vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)

    def open_file_or_stdin(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        # Solutions to contest problems often read their input with `open(0)`.
        if file == 0:
            return given if "b" in mode else text_in
        return io.open(file, mode, *arguments, **options)  # noqa: UP020

    vars(builtins)["open"] = open_file_or_stdin
    return stdout, stderr


def _run_for_value(code: str, module: ModuleType) -> str:
    """Runs the code as a notebook would, and returns the `repr` of a last expression."""
    statements = ast.parse(code, CODE_FILE).body
    last = statements[-1] if statements else None
    if not isinstance(last, ast.Expr):
        exec(compile(code, CODE_FILE, "exec"), vars(module))
        return ""
    exec(compile(ast.Module(statements[:-1], []), CODE_FILE, "exec"), vars(module))
    value = eval(compile(ast.Expression(last.value), CODE_FILE, "eval"), vars(module))
    return "" if value is None else repr(value)


def _short_traceback(error: BaseException) -> str:
    """Returns the error, below the last few frames that are in the code itself."""
    places = [
        traceback.FrameSummary(CODE_FILE, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == CODE_FILE
    ]
    lines = traceback.format_list(places[-SHOWN_FRAMES:])
    if lines:
        lines.insert(0, "Traceback (most recent call last):\n")
    return "".join(lines + traceback.format_exception_only(error)).rstrip()
