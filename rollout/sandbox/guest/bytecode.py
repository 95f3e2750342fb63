"""Compiles the modules that code imports most. The sandbox's standard library comes without bytecode."""

import importlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

COMMON_MODULES = "bisect", "datetime", "decimal", "fractions", "random", "statistics", "unittest"


def write_bytecode() -> None:
    """Fills `sys.pycache_prefix`. Only in this one run can that folder be written to."""
    SourceFileLoader.set_data = _write_whole  # type: ignore[method-assign]
    importlib.reload(importlib.import_module("functools"))
    for name in *COMMON_MODULES, ".program", ".grading":
        importlib.import_module(name, __package__)


def _write_whole(self: SourceFileLoader, path: str, data: Any, *, _mode: int = 0) -> None:
    """Python's own writer makes one system call, which takes only the beginning of a large file here."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
