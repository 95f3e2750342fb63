"""A calculator for the model. It walks the expression's syntax tree, and never runs the model's text as code."""

import ast
import operator
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
LONGEST_EXPRESSION = 200
"""With this limit and without powers, no expression takes long."""


def calculate(expression: str) -> str:
    """Returns the value of an arithmetic expression.

    Args:
        expression: Numbers joined by +, -, * and /, with parentheses, such as (12 + 30) * 7.
    """
    # The model reads an exception's text as the result, and may try again.
    if len(expression) > LONGEST_EXPRESSION:
        raise ValueError(f"The expression has more than {LONGEST_EXPRESSION} characters.")
    try:
        value = _value_of(ast.parse(expression.strip(), mode="eval").body)
    except ZeroDivisionError:
        raise ValueError("The expression divides by zero.") from None
    return str(value.numerator if value.is_integer() else float(value))


def _value_of(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value_of(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_value_of(node.left), _value_of(node.right))
    raise ValueError("Use only numbers, +, -, *, / and parentheses.")
