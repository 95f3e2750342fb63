"""Runs a row's tests on the model's code inside the sandbox, and refuses the known ways to pass without solving.

The tests have been rewritten by `rollout.rewards.assertions`, so that they call `_compared` and `_asserted`.
"""

import builtins
import importlib
import inspect
import sys
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

# The functions below, and the tests, look up built-ins in this copy, which the model's code does not share.
__builtins__ = dict(vars(builtins))  # type: ignore[assignment]

TESTS_FILE = "<tests>"
SCALARS = {type(None), bool, int, float, complex, str, bytes}
OPERATORS = "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__", "__sub__", "__rsub__"
PRYING_EVENTS = {
    "sys._getframe",
    "sys._current_frames",
    "sys.settrace",
    "sys.setprofile",
    "sys.monitoring.register_callback",
    "gc.get_objects",
    "gc.get_referrers",
}
FRAME_ATTRIBUTES = "tb_frame", "gi_frame", "cr_frame", "ag_frame"


class Refused(BaseException):
    """The code has not passed. A test's `except Exception` does not catch this."""


def grade(code: CodeType, module: ModuleType, source: str, names: list[str], imports: list[str]) -> None:
    """Runs the code in `module`, and then the tests. It returns only if all of them have passed.

    `names` are those that the tests take from the code, and `imports` are the standard modules that they import.
    """
    tests = compile(source, TESTS_FILE, "exec")
    referee = Referee(code.co_filename, names)
    originals = _functions_of(["builtins", "math", *imports])
    for name in [name for name in sys.modules if name.partition(".")[0] == __package__]:
        del sys.modules[name]
    sys.addaudithook(referee.refuse_prying)

    exec(code, vars(module))
    _refuse_replaced(originals)
    namespace = {name: value for name, value in vars(module).items() if name in names}
    namespace.update(__name__="__main__", __builtins__=__builtins__)
    namespace.update(_compared=referee.compared, _asserted=referee.asserted, _run_class=_run_class)
    exec(tests, namespace)
    _refuse_replaced(originals)
    if referee.objection:
        raise Refused(referee.objection)
    if not referee.has_asserted:
        raise Refused("No assertion was reached.")


class Referee:
    """Watches the tests as they run. It remembers an objection, since the code or a test might catch the error."""

    def __init__(self, code_file: str, names: list[str]) -> None:
        self.objection = ""
        self.has_asserted = False
        self._code_file = code_file
        self._names = names
        self._is_looking_at_caller = False

    def asserted(self, value: Any) -> Any:
        self.has_asserted = True
        return value

    def compared(self, value: Any) -> Any:
        """Returns the value, unless it or anything in it could make a wrong comparison come out true."""
        waiting = [value]
        seen = {}
        while waiting:
            item = waiting.pop()
            if type(item) in SCALARS or id(item) in seen:
                continue
            seen[id(item)] = item
            if type(item) not in (list, tuple, set, frozenset, dict) and self._is_rigged(item):
                self._object(f"The tests cannot trust how the class {type(item).__name__} compares.")
            for container in list, tuple, set, frozenset, dict:
                if issubclass(type(item), container):
                    waiting += container.__iter__(item)  # type: ignore[attr-defined, unused-ignore]
            if issubclass(type(item), dict):
                waiting += dict.values(item)
        return value

    def refuse_prying(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook that keeps the code from the tests' frames, which hold the expected values."""
        takes_frame = event == "object.__getattr__" and arguments[1] in FRAME_ATTRIBUTES
        if not (takes_frame or event in PRYING_EVENTS) or self._is_looking_at_caller:
            return
        self._is_looking_at_caller = True
        try:
            caller = sys._getframe(1)
            # These two modules hand frames to whoever calls them.
            while caller.f_back and caller.f_globals.get("__name__") in ("inspect", "traceback"):
                caller = caller.f_back
            file = caller.f_code.co_filename
        finally:
            self._is_looking_at_caller = False
        if file in (self._code_file, "<string>"):
            self._object("The code may not inspect or trace the running tests.")

    def _is_rigged(self, value: Any) -> bool:
        # A class that the tests ask for by name may have operators of its own, as they may be the task.
        if type(value).__name__ not in self._names:
            for name in OPERATORS:
                method = inspect.getattr_static(type(value), name, None)
                if isinstance(method, FunctionType) and method.__code__.co_filename == self._code_file:
                    return True
        with suppress(Exception):
            return bool(value == object())
        return False

    def _object(self, reason: str) -> None:
        self.objection = reason
        raise Refused(reason)


def _run_class(test_class: type) -> None:
    """Runs the tests of a `unittest` class, or of a plain class as pytest would."""
    unittest = sys.modules.get("unittest")
    if not (unittest and issubclass(test_class, unittest.TestCase)):
        for name in dir(test_class):
            if name.startswith("test") and callable(getattr(test_class, name)):
                _run_method(test_class(), name)
        return
    result = unittest.TestResult()
    result.failfast = True
    unittest.defaultTestLoader.loadTestsFromTestCase(test_class).run(result)
    if not result.wasSuccessful():
        raise Refused(f"A test of {test_class.__name__} failed.")
    for test, _ in result.skipped:
        # Only a decorator may skip a test, since the code could raise SkipTest.
        method = getattr(test, getattr(test, "_testMethodName", ""), None)
        if not hasattr(method, "__unittest_skip__") and not getattr(test_class, "__unittest_skip__", False):
            raise Refused(f"A test of {test_class.__name__} was skipped.")


def _run_method(instance: Any, name: str) -> None:
    if hasattr(instance, "setup_method"):
        if inspect.signature(instance.setup_method).parameters:
            instance.setup_method(getattr(instance, name))
        else:
            instance.setup_method()
    getattr(instance, name)()


def _functions_of(module_names: list[str]) -> list[tuple[Any, str, Any]]:
    """Returns the owner, the name and the value of all that the tests may call in these modules."""
    owners: list[Any] = [importlib.import_module(name) for name in module_names]
    if unittest := sys.modules.get("unittest"):
        owners += [unittest.TestCase, unittest.TestResult, unittest.TestSuite, unittest.TestLoader]
    return [(owner, name, value) for owner in owners for name, value in vars(owner).items() if callable(value)]


def _refuse_replaced(originals: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in originals:
        # Fast solutions often replace `input` and `print`, on which no verdict depends.
        if vars(owner).get(name) is not value and name not in ("input", "print"):
            raise Refused(f"The code has replaced {owner.__name__}.{name}.")
        if isinstance(owner, ModuleType) and sys.modules.get(owner.__name__) is not owner:
            raise Refused(f"The code has replaced the module {owner.__name__}.")
