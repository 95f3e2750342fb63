"""Reads tests that are Python source, checks that they can fail, and rewrites them to run in the sandbox.

Nothing here runs the tests. `rollout.sandbox.guest.grading` does, and has the functions that the rewritten tests call.
"""

import ast
import builtins
import sys
import warnings
from functools import lru_cache

from rollout.sandbox.outcome import Tests

SOLUTION = "solution"
"""Tests may import the model's code under this name."""
MISSING_MODULES = {"ctypes", "mmap", "multiprocessing", "tkinter"}
"""Of the standard modules, these do not work in the sandbox."""

type Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@lru_cache(maxsize=256)
def prepared_tests(source: str) -> Tests:
    """Returns the tests as the sandbox takes them. It raises ValueError, with the fix, if they cannot be used."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            compile(tree, "<tests>", "exec")
        tree.body += ast.parse("\n".join(_calls_of_tests(tree))).body
        if not _reaches_an_assertion(tree):
            raise ValueError(
                "its tests never assert anything, so any code would pass. Write assert statements, on their own or in "
                "test_ functions, or a unittest class. With `def check(candidate)`, add an entry_point column."
            )
        names, imports = _names_from_code(tree), _imports(tree)
        return Tests(ast.unparse(_Rewriter().visit(tree)), names, imports)
    except SyntaxError as error:
        raise ValueError(
            f"its tests are not Python: {error.msg}, in their line {error.lineno}. Correct them."
        ) from None
    except (RecursionError, MemoryError):
        raise ValueError("its tests are nested too deeply to parse. Simplify them.") from None


def _calls_of_tests(tree: ast.Module) -> list[str]:
    """Returns a line that runs each test function and each test class."""
    used = _names_in(tree)
    calls = []
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            methods = [method for method in node.body if _is_test(method)]
            is_unittest = any("Test" in ast.unparse(base) for base in node.bases)
            if is_unittest or (methods and node.name.startswith("Test")):
                _refuse_async(*methods)
                calls.append(f"_run_class({node.name})")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _is_test(node):
            _refuse_async(node)
            needs_arguments = len(node.args.posonlyargs + node.args.args) > len(node.args.defaults)
            # A decorator such as `mock.patch` supplies arguments.
            if node.decorator_list or not needs_arguments:
                calls.append(f"{node.name}()")
            elif node.name not in used:
                raise ValueError(f"its test {node.name} takes arguments, and nothing calls it. Call it in the tests.")
    return calls


def _is_test(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")


def _refuse_async(*tests: ast.AST) -> None:
    for test in tests:
        if isinstance(test, ast.AsyncFunctionDef):
            raise ValueError(f"its test {test.name} is async, and the sandbox has no event loop. Make it a plain one.")


def _reaches_an_assertion(tree: ast.Module) -> bool:
    """Returns whether there is an assertion at the top level, or in a definition that the top level leads to."""
    definitions: dict[str, Definition] = {}
    waiting: list[ast.AST] = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            definitions[node.name] = node
        else:
            waiting.append(node)
    while waiting:
        reached = waiting.pop()
        if any(map(_is_assertion, ast.walk(reached))):
            return True
        waiting += [definitions.pop(name) for name in _names_in(reached) if name in definitions]
    return False


def _is_assertion(node: ast.AST) -> bool:
    """Returns whether the node asserts something that depends on a name, unlike `assert True`."""
    if isinstance(node, ast.Assert):
        # `assert (x == 1, "message")` is always true.
        return not isinstance(node.test, ast.Tuple) and bool(_names_in(node.test))
    if isinstance(node, ast.Call) and _calls_assert_method(node):
        return not node.args or any(map(_names_in, node.args))
    return False


def _calls_assert_method(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr.startswith("assert")


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _names_from_code(tree: ast.Module) -> list[str]:
    """Returns the names that the tests may take from the model's code.

    The code cannot stand in for a built-in such as `abs` or `sorted`, unless the tests have no other name to take from
    it. Then the task is to write a function with a built-in's name.
    """
    used = _names_in(tree) - {"_run_class"}
    own = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.arg):
            own.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            own.add(node.name or "")
        elif isinstance(node, ast.Import | ast.ImportFrom) and not _imports_solution(node):
            own.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
    ordinary = used - vars(builtins).keys()
    return sorted(ordinary if ordinary - own else used)


def _modules_of(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return []


def _imports_solution(node: ast.AST) -> bool:
    return SOLUTION in _modules_of(node)


def _imports(tree: ast.Module) -> list[str]:
    """Returns the standard modules that the tests import, and refuses any others."""
    modules = sorted({module for node in ast.walk(tree) for module in _modules_of(node)} - {SOLUTION})
    for module in modules:
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names or package in MISSING_MODULES:
            raise ValueError(
                f"its tests import {module}, which the sandbox lacks. Use the standard library, and `{SOLUTION}` for "
                "the model's code, or drop the row in data.transform."
            )
    return modules


class _Rewriter(ast.NodeTransformer):
    """Passes each value that the tests compare through `_compared`, and each assertion through `_asserted`."""

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        counts = _is_assertion(node)
        self.generic_visit(node)
        if counts:
            node.test = _through("_asserted", node.test)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if not all(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            node.left = _compared(node.left)
            node.comparators = list(map(_compared, node.comparators))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        # This is for `abs(result - expected) < tolerance`.
        if isinstance(node.op, ast.Sub):
            node.left, node.right = _compared(node.left), _compared(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        # The calls that were added run the classes. `unittest.main` would exit.
        if ast.unparse(node.func) == "unittest.main":
            return ast.Constant(None)
        counts = _is_assertion(node)
        self.generic_visit(node)
        if not counts:
            return node
        node.args = list(map(_compared, node.args))
        node.func = _through("_asserted", node.func)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        # The tests have the code's names already, and a star would bring its stand-ins for built-ins too.
        if _imports_solution(node) and node.names[0].name == "*":
            return ast.Pass()
        return node


def _compared(value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Starred) or not _names_in(value):
        return value
    return _through("_compared", value)


def _through(function: str, value: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function, ast.Load()), [value], [])
