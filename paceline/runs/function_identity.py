"""Describes a function that a script passed to `train`, so that a resume can tell whether it has changed.

The description is made of the function's source and the numbers that it is bound to. It is the same in any process and
under any version of Python, which a pickle or bytecode is not. Strings that the function is bound to are left out,
since they may be paths, addresses or keys, and those may change.

run.json keeps a digest of the description, so any change to it is a change to the run folder's format.
"""

import ast
import dis
import inspect
import linecache
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

import psutil

log = logging.getLogger("paceline")

type Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

IGNORED_FIELDS = ("ctx", "kind", "type_comment")
"""These fields of a syntax tree either follow from the others or only record how something was spelled."""


def describe_function(function: Any) -> str:
    """Describes a function, a partial, a bound method or a callable object.

    Pass the script's own object. A copy from cloudpickle no longer knows which file holds its source.
    """
    # `repr` would depend on which characters this Python's version of Unicode can print.
    return ascii(_parts(function))


def describe_for_model(code: Any) -> str:
    """Describes a tool, an environment's class or factory, or a dict of factories.

    The model reads a tool's docstring and type hints, so here those count too.
    """
    if isinstance(code, Mapping):
        return ascii([(name, describe_for_model(factory)) for name, factory in code.items()])
    if isinstance(code, partial):
        return ascii([describe_for_model(code.func), *_numbers(code.args), *_named_numbers(code.keywords)])
    if isinstance(code, type):
        methods = [(name, describe_for_model(method)) for name, method in written_methods(code).items()]
        return ascii([*methods, *_named_numbers(vars(code))])
    shown = [inspect.getdoc(code), repr(inspect.get_annotations(code))] if inspect.isroutine(code) else []
    return ascii([*shown, *_parts(code)])


def written_methods(owner: type) -> dict[str, FunctionType]:
    """Returns a class's methods, without those that were generated, as a dataclass's `__init__` is."""
    methods = inspect.getmembers(owner, inspect.isfunction)
    return {name: method for name, method in methods if inspect.unwrap(method).__code__.co_filename != "<string>"}


def _parts(function: Any) -> list[object]:
    if not (inspect.ismethod(function) or isinstance(function, partial)):
        function = inspect.unwrap(function)
    if isinstance(function, partial):
        return [*_parts(function.func), *_numbers(function.args), *_named_numbers(function.keywords)]
    if inspect.isfunction(function):
        return [_describe_source(function), *_bound_numbers(function)]
    method = function if inspect.ismethod(function) else function.__call__
    if inspect.ismethod(method):
        return [*_parts(method.__func__), *_named_numbers(_attributes(method.__self__))]
    return []


def _attributes(owner: object) -> Mapping[str, object]:
    """Returns an object's attributes, without those that its own `__getstate__` keeps from the scorers."""
    state = None if isinstance(owner, type) else owner.__getstate__()
    if not isinstance(state, dict):
        return getattr(owner, "__dict__", {})
    # A pydantic model's state holds its fields one level down.
    return state.get("__dict__", state)


def _describe_source(function: FunctionType) -> object:
    """Describes the function's parameters and body. Without a source, as after `exec`, it returns the name."""
    definition = _find_definition(function)
    if definition is None:
        log.warning(
            f"Python has no source for {function.__name__}, so a resume will not notice an edit to it. "
            "Define it in a file or a notebook."
        )
        return function.__name__
    file = function.__code__.co_filename
    if os.path.exists(file) and os.path.getmtime(file) > psutil.Process().create_time():
        log.warning(
            f"{file} has been saved since this program started. The run uses {function.__name__} as it was imported, "
            "but a resume compares it as it now stands in the file. If you have edited it, start the program again."
        )
    # Default values are left to `_bound_numbers`, so that a string among them does not count.
    parameters = [node.arg for node in ast.iter_child_nodes(definition.args) if isinstance(node, ast.arg)]
    body: object = definition.body
    if not isinstance(definition, ast.Lambda) and ast.get_docstring(definition) is not None:
        body = definition.body[1:]
    return [type(definition).__name__, parameters, _as_plain_values(body)]


def _find_definition(function: FunctionType) -> Definition | None:
    """Finds the function in the syntax tree of its file or notebook cell.

    `inspect.getsource` would not do: for a lambda it returns whole lines, which hold other code and may not parse.
    """
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    found: Definition | None = None
    # The walk visits outer nodes first, so the innermost of nested lambdas is found last.
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            if first_line == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and _is_lambda_of(node, code):
            found = node
    return found


def _is_lambda_of(node: ast.Lambda, code: CodeType) -> bool:
    """Returns whether the code was compiled from within this lambda. Several lambdas may begin on one line.

    A lambda that only returns a constant has no instruction with columns, and so matches any lambda on its line.
    """
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    body_start = node.body.lineno, node.body.col_offset
    body_end = node.body.end_lineno, node.body.end_col_offset
    for line, end_line, column, end_column in code.co_positions():
        # Instructions that the compiler adds of its own have no columns.
        if end_column and not (body_start <= (line, column) and (end_line, end_column) <= body_end):
            return False
    return True


def _as_plain_values(node: object) -> object:
    """Converts a syntax tree to nested lists, without positions.

    Unlike `ast.dump` in Python 3.12, this leaves out empty fields, so a field that a later Python adds changes nothing.
    """
    if isinstance(node, list):
        return [_as_plain_values(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _as_plain_values(value))
        for name, value in sorted(ast.iter_fields(node))
        if name not in IGNORED_FIELDS and value is not None and value != []
    ]
    return [type(node).__name__, *fields]


def _bound_numbers(function: FunctionType) -> list[object]:
    """Returns the numbers among the function's default values, its closure and the globals that it reads."""
    empty_cell = CellType()
    closure = [cell.cell_contents for cell in function.__closure__ or () if cell != empty_cell]
    named = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
    named.update(function.__kwdefaults__ or {})
    return [*_numbers(function.__defaults__ or ()), *_numbers(closure), *_named_numbers(named)]


def _global_names(code: CodeType) -> Iterator[str]:
    """Yields the globals that the code reads. `co_names` would also list attributes, such as `count`."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _numbers(values: Iterable[object]) -> list[float]:
    return [float(value) for value in values if isinstance(value, int | float)]


def _named_numbers(values: Mapping[str, object]) -> list[tuple[str, float]]:
    return sorted((name, float(value)) for name, value in values.items() if isinstance(value, int | float))
