"""Expands a script's words: its variables, arrays, arithmetic and the outputs of commands."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from paceline.importers.shell import gaps
from paceline.importers.shell.conditions import calculate
from paceline.importers.shell.syntax import Arithmetic, Block, Part, Substitution, Text, Variable, Word
from policy.base.errors import PacelineError

type Variables = dict[str, list[str]]
"""Every variable is an array, as in Bash, where `$name` is its first element. `@` holds the script's arguments."""

LONGEST_VALUE = 1_000_000
LONGEST_TRIMMED = 4096
"""`${name%pattern}` tries each end of the text, so it is followed only for a text that could be a path."""
SEPARATOR = re.compile(r"[ \t\n]+")
CASES: dict[str, Callable[[str], str]] = {",,": str.lower, "^^": str.upper}


class Expander:
    def __init__(self, variables: Variables, output_of: Callable[[Block], str]) -> None:
        """`output_of` returns what the commands inside `$(...)` would print."""
        self._variables = variables
        self._output_of = output_of

    def fields(self, words: Iterable[Word]) -> list[str]:
        """Returns the arguments that the words become. What is not quoted is split at its blanks."""
        return bounded([field for word in words for field in self._fields(_with_home(word))])

    def text(self, word: Word) -> str:
        """Returns the word as one text, as in an assignment."""
        return "".join(bounded([" ".join(self._values(part)) for part in _with_home(word)]))

    def _fields(self, word: Word) -> list[str]:
        fields: list[str] = []
        is_open = False
        """Whether the next piece continues the last field."""
        for text, is_quoted, begins_field in self._pieces(word):
            pieces = [text] if is_quoted else SEPARATOR.split(text)
            for position, piece in enumerate(pieces):
                if position or begins_field:
                    is_open = False
                if is_open:
                    fields[-1] += piece
                elif piece or is_quoted:
                    fields.append(piece)
                    is_open = True
        return fields

    def _pieces(self, word: Word) -> Iterable[tuple[str, bool, bool]]:
        """Yields each piece of text, whether it is quoted, and whether it begins a field, as an array's items do."""
        for part in word:
            if isinstance(part, Variable) and (operand := self._chosen_operand(part)) is not None:
                # The operand keeps its own quotes, as in ${extra[@]+"${extra[@]}"}.
                yield from self._pieces(operand or (Text("", part.is_quoted),))
                continue
            is_quoted = isinstance(part, Arithmetic) or part.is_quoted
            for position, value in enumerate(self._values(part)):
                yield value, is_quoted, position > 0

    def _values(self, part: Part) -> list[str]:
        match part:
            case Text():
                return [part.text]
            case Substitution():
                return [self._output_of(part.body)]
            case Arithmetic():
                expression = self.text(part.expression)
                number = self._calculate(expression)
                return [gaps.unknown(f"the value of $(({expression}))") if number is None else str(number)]
            case Variable():
                return self._variable(part)

    def _variable(self, variable: Variable) -> list[str]:
        if (operand := self._chosen_operand(variable)) is not None:
            return [self.text(operand)]
        values = self._stored(variable)
        is_whole_array = "@" in (variable.name, variable.index)
        operator = variable.operator.removeprefix(":") if variable.operator != ":" else ":"
        if operator == "=" and self._is_missing(variable):
            values = self._variables[variable.name] = [self.text(variable.operand)]
        if operator == "length" and is_whole_array:
            return [str(len(values))]
        if not values and not is_whole_array:
            return [gaps.unset(variable.name)]
        if operator in ("", "-", "=", "?"):
            return values
        return [self._edited(value, variable) for value in values]

    def _stored(self, variable: Variable) -> list[str]:
        """Returns the elements that a variable and its index select. There are none if it is not set."""
        name, index = variable.name, variable.index or "0"
        arguments = self._variables["@"]
        if name == "#":
            return [str(len(arguments))]
        if name in ("?", "$", "!", "RANDOM"):
            return [gaps.unknown(f"the value of ${name}")]
        if name.isdecimal() and name != "0":
            return arguments[int(name) - 1 : int(name)]
        values = self._variables.get("@" if name == "*" else name, [])
        if "@" in (name, index):
            return values
        if "*" in (name, index):
            return [" ".join(values)]
        position = self._calculate(index.replace("$", ""))
        if position is None or position < 0:
            return [gaps.unknown(f"an element of ${name}")]
        return values[position : position + 1]

    def _is_missing(self, variable: Variable) -> bool:
        values = self._stored(variable)
        return not values or (variable.operator.startswith(":") and gaps.as_tested("".join(values)) == "")

    def _chosen_operand(self, variable: Variable) -> Word | None:
        """Returns the word that takes the variable's place in `${name:-word}` or `${name:+word}`, if one does."""
        if variable.operator in (":-", "-") and self._is_missing(variable):
            return variable.operand
        if variable.operator in (":+", "+"):
            return () if self._is_missing(variable) else variable.operand
        return None

    def _edited(self, value: str, variable: Variable) -> str:
        """Applies an operator that trims or replaces a part of the value."""
        operator, operand = variable.operator, self.text(variable.operand)
        if gaps.first_gap(value):
            return value
        if operator in CASES:
            return CASES[operator](value)
        if operator in ("#", "##", "%", "%%") and len(value) <= LONGEST_TRIMMED and not gaps.first_gap(operand):
            return _trimmed(value, operator, operand)
        if operator in ("/", "//") and (found := re.fullmatch(r"([^*?\[#%\0][^*?\[\0]*?)(?:/([^\0]*))?", operand)):
            return value.replace(found[1], found[2] or "", 1 if operator == "/" else -1)
        return gaps.unknown(f"an operation on ${variable.name}")

    def _calculate(self, expression: str) -> int | None:
        return calculate(expression, lambda name: self.text((Variable(name, is_quoted=True),)))


def bounded(values: list[str]) -> list[str]:
    """Returns the values, unless they have grown beyond anything that a command line holds."""
    if len(values) + sum(map(len, values)) > LONGEST_VALUE:
        raise PacelineError(f"The script makes a value of over {LONGEST_VALUE:,} characters. Give only its command.")
    return values


def _with_home(word: Word) -> Word:
    """Expands a `~/` at the beginning of a word."""
    if word and isinstance(first := word[0], Text) and not first.is_quoted and first.text.startswith("~/"):
        return (Text(os.path.expanduser(first.text), is_quoted=True), *word[1:])
    return word


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """Removes the shortest match from the start (`#`) or the end (`%`). A doubled operator removes the longest."""
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        if operator[0] == "#" and fnmatchcase(value[:length], pattern):
            return value[length:]
        if operator[0] == "%" and fnmatchcase(value[len(value) - length :], pattern):
            return value[: len(value) - length]
    return value
