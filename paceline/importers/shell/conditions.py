"""Evaluates tests and arithmetic. A result of None means that it is not known."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from paceline.importers.shell.gaps import as_tested

type Truth = bool | None

LARGEST = 2**63
"""Bash's numbers wrap around here."""
COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


def _quotient(left: int, right: int) -> int:
    """Divides as Bash does, which rounds towards 0."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


OPERATORS: dict[type[ast.operator], Callable[[int, int], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
    ast.Pow: lambda left, right: left ** min(right, 64),
    ast.LShift: lambda left, right: left << min(right, 64),
}


def negation(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_of(truths: Sequence[Truth]) -> Truth:
    if True in truths:
        return True
    return None if None in truths else False


def holds(words: Sequence[str], matches_patterns: bool) -> Truth:
    """Evaluates the arguments of `test`. In `[[ ... ]]`, which `matches_patterns`, `==` takes a pattern."""
    # Brackets, regular expressions and tests of files are not followed: the files are those of another machine.
    if "(" in words:
        return None
    if len(parts := _split(words, "||", "-o")) > 1:
        return any_of([holds(part, matches_patterns) for part in parts])
    if len(parts := _split(words, "&&", "-a")) > 1:
        return negation(any_of([negation(holds(part, matches_patterns)) for part in parts]))
    match [as_tested(word) for word in words]:
        case ["!", _, *_]:
            return negation(holds(words[1:], matches_patterns))
        case []:
            return False
        case [str(text)] | ["-n", str(text)]:
            return text != ""
        case ["-z", str(text)]:
            return text == ""
        case [str(left), "=" | "==" | "!=" as sign, str(right)]:
            is_equal = fnmatchcase(left, right) if matches_patterns else left == right
            return is_equal != (sign == "!=")
        case [str(left), str(sign), str(right)] if sign in COMPARISONS:
            if re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
                return bool(COMPARISONS[sign](int(left), int(right)))
    return None


def calculate(expression: str, value_of: Callable[[str], str]) -> int | None:
    """Evaluates the inside of `$((...))`. `value_of` gives a variable's text."""

    def evaluate(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return int(value_of(name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -evaluate(operand)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
                result = OPERATORS[type(sign)](evaluate(left), evaluate(right))
                if isinstance(result, int) and abs(result) < LARGEST:
                    return result
        raise ValueError

    try:
        return evaluate(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, MemoryError):
        return None


def _split(words: Sequence[str], *separators: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word in separators:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts
