"""The parts of a parsed Bash script."""

from dataclasses import dataclass

type Part = Text | Variable | Substitution | Arithmetic
type Word = tuple[Part, ...]
type Node = Command | Block | Chain | Pipeline | If | Case | For | While | Function


@dataclass(frozen=True)
class Text:
    text: str
    is_quoted: bool


@dataclass(frozen=True)
class Variable:
    """`$name`, or `${name[index]<operator><operand>}`. The operator `length` stands for `${#name}`."""

    name: str
    is_quoted: bool
    index: str | None = None
    operator: str = ""
    operand: Word = ()


@dataclass(frozen=True)
class Substitution:
    """`$(body)`, which is a command's output."""

    body: "Block"
    is_quoted: bool


@dataclass(frozen=True)
class Arithmetic:
    """`$((expression))`."""

    expression: Word


@dataclass(frozen=True)
class Assignment:
    """`name=value`, or with `is_array` `name=(values)`. With `appends`, it is `+=`."""

    name: str
    values: tuple[Word, ...]
    is_array: bool
    appends: bool


@dataclass(frozen=True)
class Command:
    line: int
    assignments: tuple[Assignment, ...]
    words: tuple[Word, ...]


@dataclass(frozen=True)
class Block:
    """Commands that follow one another. What a subshell assigns is forgotten at its end."""

    nodes: tuple[Node, ...]
    is_subshell: bool = False


@dataclass(frozen=True)
class Chain:
    """`first && second`, or `first || second`."""

    first: Node
    operator: str
    second: Node


@dataclass(frozen=True)
class Pipeline:
    """Commands that are joined by `|`, or preceded by `!`."""

    nodes: tuple[Node, ...]
    is_negated: bool


@dataclass(frozen=True)
class If:
    condition: Block
    then: Block
    otherwise: Node | None


@dataclass(frozen=True)
class Case:
    """Each branch has its patterns and its body."""

    subject: Word
    branches: tuple[tuple[tuple[Word, ...], Block], ...]


@dataclass(frozen=True)
class For:
    name: str
    values: tuple[Word, ...]
    body: Block


@dataclass(frozen=True)
class While:
    condition: Node
    body: Block


@dataclass(frozen=True)
class Function:
    name: str
    body: Node
