"""Follows a script's assignments, branches and loops, and lists the programs that it would start. It starts none.

A program's output and its success are unknown. Where a condition depends on them, both branches are followed, and each
variable that the branches leave with different values becomes a gap.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from paceline.importers.shell import gaps
from paceline.importers.shell.conditions import Truth, any_of, holds, negation
from paceline.importers.shell.expansion import Expander, Variables, bounded
from paceline.importers.shell.parser import DECLARATIONS, NAME, parse
from paceline.importers.shell.syntax import (
    Assignment,
    Block,
    Case,
    Chain,
    Command,
    For,
    Function,
    If,
    Node,
    Pipeline,
    While,
)
from paceline.settings.yaml_files import read_text
from policy.base.errors import PacelineError

MOST_STEPS = 20_000
SHELLS = ("bash", "sh", "zsh")
READING_COMMANDS = ("read", "mapfile", "readarray", "getopts", "let")
"""These give values that are not followed to the variables that they name."""
SETS_UP_PYTHON = re.compile(r"activate|conda|bashrc|profile")
"""A sourced file of such a name has nothing to do with the job."""
ASCEND_PROBE = "import torch_npu"
"""verl's scripts try this import to tell Ascend's chips from GPUs. They are read as on a machine with GPUs."""


@dataclass(frozen=True)
class Call:
    """A program that the script would start."""

    line: int
    words: list[str]


@dataclass(frozen=True)
class Trace:
    calls: list[Call]
    last_line: int
    """The line of the last command that the script would reach."""
    unread_files: list[str]
    """The files that the script sources and that could not be read."""
    changes_folder: bool


class _Jump(Exception):
    """Leaves the present commands. `kind` is `exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, success: Truth) -> None:
        self.kind = kind
        self.success = success


def trace(text: str, name: str, arguments: Sequence[str] = ()) -> Trace:
    """Follows the script `name`, as if it were started here, with these arguments and this process's environment."""
    try:
        return _Tracer(name, arguments).trace(text)
    except RecursionError:
        raise PacelineError(f"{name} is nested too deeply to follow. Give only its command.") from None


class _Tracer:
    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._name = name
        self._variables: Variables = {key: [value] for key, value in os.environ.items()}
        self._variables |= {"@": list(arguments), "0": [name], "BASH_SOURCE": [name], "PWD": [os.getcwd()]}
        self._expander = Expander(self._variables, self._output_of)
        self._functions: dict[str, Node] = {}
        self._hidden: Variables = {}
        """The values that the present function's `local` variables hide."""
        self._calls: list[Call] = []
        self._unread_files: list[str] = []
        self._output: list[str] = []
        self._line = 1
        self._steps = 0

    def trace(self, text: str) -> Trace:
        with suppress(_Jump):
            self._follow(parse(text, self._name))
        return Trace(self._calls, self._line, self._unread_files, self._variables.get("PWD") != [os.getcwd()])

    def _follow(self, node: Node | None) -> Truth:
        """Follows a node, and returns whether it would succeed."""
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise PacelineError(f"{self._name} takes over {MOST_STEPS:,} steps to follow. Give only its command.")
        match node:
            case Command():
                return self._command(node)
            case Block(is_subshell=True):
                return self._in_subshell(Block(node.nodes))
            case Block():
                results = [self._follow(inner) for inner in node.nodes]
                return results[-1] if results else True
            case Chain():
                return self._chain(node)
            case Pipeline(nodes=[only]):
                return negation(self._follow(only))
            case Pipeline():
                for inner in node.nodes:
                    self._in_subshell(inner)
                return None
            case If():
                condition = self._follow(node.condition)
                return self._branch(condition, partial(self._follow, node.then), partial(self._follow, node.otherwise))
            case Case():
                return self._case(node, self._expander.text(node.subject), 0)
            case For():
                self._for(node)
            case While():
                self._while(node)
            case Function():
                self._functions[node.name] = node.body
        return True

    def _chain(self, chain: Chain) -> Truth:
        first = self._follow(chain.first)
        second = partial(self._follow, chain.second)
        if chain.operator == "&&":
            return self._branch(first, second, lambda: False)
        return self._branch(first, lambda: True, second)

    def _case(self, case: Case, subject: str, position: int) -> Truth:
        """Follows the first branch that matches, from `position` on."""
        if position == len(case.branches):
            return True
        patterns, body = case.branches[position]
        matches = any_of([_matches(subject, self._expander.text(pattern)) for pattern in patterns])
        return self._branch(matches, partial(self._follow, body), partial(self._case, case, subject, position + 1))

    def _for(self, loop: For) -> None:
        with _until("break"):
            for value in self._expander.fields(loop.values):
                # A pattern of file names, or a range in braces, is not expanded.
                is_pattern = re.search(r"[*?]|\{.*(\.\.|,).*\}", gaps.without_gaps(value))
                self._variables[loop.name] = [gaps.unknown(f"what {value} expands to") if is_pattern else value]
                with _until("continue"):
                    self._follow(loop.body)

    def _while(self, loop: While) -> None:
        with _until("break"):
            while condition := self._follow(loop.condition):
                with _until("continue"):
                    self._follow(loop.body)
            self._branch(condition, partial(self._follow, loop.body), lambda: True)

    def _branch(self, condition: Truth, then: Callable[[], Truth], otherwise: Callable[[], Truth]) -> Truth:
        """Follows one branch, or both if the condition is not known."""
        if condition is not None:
            return then() if condition else otherwise()
        gap = gaps.unknown(f"the condition in line {self._line}")
        outcomes = []
        jumps = []
        for branch in (then, otherwise):
            with self._restoring_variables():
                try:
                    branch()
                except _Jump as jump:
                    jumps.append(jump)
                    # A branch that ends the script is taken for a check that passes.
                    if jump.kind == "exit":
                        continue
                outcomes.append(dict(self._variables))
        for name in {name for outcome in outcomes for name in outcome}:
            first, last = outcomes[0].get(name, []), outcomes[-1].get(name, [])
            self._variables[name] = first if first == last else [gap]
        self._output.append(gap)
        if len(jumps) == 2:
            raise jumps[0]
        return None

    def _command(self, command: Command) -> Truth:
        self._line = command.line
        if command.words and self._expander.text(command.words[0][:1]) == "[[":
            return holds([self._expander.text(word) for word in command.words[1:]], matches_patterns=True)
        words = self._expander.fields(command.words)
        self._line = command.line
        if words and words[0] not in DECLARATIONS:
            return self._call(words)
        for assignment in command.assignments:
            if words[:1] == ["local"]:
                self._hidden.setdefault(assignment.name, self._variables.get(assignment.name, []))
            self._assign(assignment)
        return True

    def _assign(self, assignment: Assignment) -> None:
        before = self._variables.get(assignment.name, []) if assignment.appends else []
        if assignment.is_array:
            after = before + self._expander.fields(assignment.values)
        else:
            after = ["".join(before[:1]) + self._expander.text(assignment.values[0]), *before[1:]]
        self._variables[assignment.name] = bounded(after)

    def _call(self, words: list[str]) -> Truth:
        """Follows a function or one of the shell's own commands, or else notes that a program would start."""
        match words:
            case [name, *arguments] if name in self._functions:
                return self._call_function(self._functions[name], arguments)
            case ["[", *operands, "]"] | ["test", *operands]:
                return holds(operands, matches_patterns=False)
            case ["exit" | "return" | "break" | "continue" as kind, *status]:
                raise _Jump(kind, status == ["0"] if status else None)
            case ["false"]:
                return False
            case ["true" | ":" | "printf" | "echo" | "pwd" | "dirname" | "basename" | "realpath", *_]:
                self._output.append(self._printed(words))
            case ["cd", *_, folder]:
                self._variables["PWD"] = [os.path.normpath(os.path.join(self._folder, folder))]
            case ["shift"] | ["shift", "1" | "2" | "3"]:
                self._variables["@"] = self._variables["@"][int(words[1]) if words[1:] else 1 :]
            case ["set", "--", *arguments]:
                self._variables["@"] = arguments
            case ["unset", *names]:
                self._variables.update({name: [] for name in names})
            case ["eval", *text]:
                return self._follow_text(" ".join(text))
            case ["source" | ".", file, *_]:
                self._source(file)
            case _:
                return self._start(words)
        return True

    def _start(self, words: list[str]) -> Truth:
        if words[0] in READING_COMMANDS:
            named = re.findall(NAME, " ".join(words[1:]))
            if words[0] == "let" and not re.search(r"\+\+|--|(?<![<>=!])=(?!=)", words[-1]):
                named = []
            self._variables.update({name: [gaps.unknown(f"line {self._line}")] for name in named})
            return None
        if found := re.match(rf"({NAME})\[.*\]\+?=", words[0]):
            self._variables[found[1]] = [gaps.unknown(f"the element that line {self._line} assigns")]
            return True
        for shell, flag, text in zip(words, words[1:], words[2:], strict=False):
            if os.path.basename(shell) in SHELLS and re.fullmatch(r"-\w*c", flag):
                with self._restoring_variables(), _until("exit"):
                    self._follow_text(text)
                return None
        if ASCEND_PROBE in words:
            return False
        self._calls.append(Call(self._line, words))
        self._output.append(gaps.unknown(f"the output of {words[0]}"))
        return None

    def _call_function(self, body: Node, arguments: list[str]) -> Truth:
        outer = self._hidden
        self._hidden = {"@": self._variables["@"]}
        self._variables["@"] = arguments
        try:
            return self._follow(body)
        except _Jump as jump:
            if jump.kind != "return":
                raise
            return jump.success
        finally:
            self._variables.update(self._hidden)
            self._hidden = outer

    def _follow_text(self, text: str) -> Truth:
        """Follows the commands in a text, as `eval` does. Its gaps become variables, so that they stay gaps."""

        def as_variable(gap: re.Match[str]) -> str:
            name = f"gap.{len(self._variables)}"
            self._variables[name] = [gap[0]]
            return f"${{{name}}}"

        return self._follow(parse(gaps.GAP.sub(as_variable, text), f"The text in line {self._line} of {self._name}"))

    def _source(self, file: str) -> None:
        if SETS_UP_PYTHON.search(os.path.basename(file)):
            return
        path = os.path.join(self._folder, file)
        if not os.path.isfile(path):
            self._unread_files.append(gaps.without_gaps(file))
            return
        with _until("return"):
            self._follow(parse(read_text(path), file))

    def _printed(self, words: list[str]) -> str:
        match words:
            case ["true" | ":", *_]:
                return ""
            case ["echo", *text] if not "".join(text).startswith("-"):
                return " ".join(text) + "\n"
            case ["pwd", *_]:
                return self._folder + "\n"
            case ["dirname", path] | ["dirname", "--", path] if not gaps.first_gap(path):
                return (os.path.dirname(path.rstrip("/")) or ".") + "\n"
            case ["basename", path] if not gaps.first_gap(path):
                return os.path.basename(path.rstrip("/")) + "\n"
            case ["realpath", path]:
                return os.path.normpath(os.path.join(self._folder, path)) + "\n"
        return gaps.unknown(f"the output of {words[0]}")

    def _output_of(self, block: Block) -> str:
        outer = self._output
        self._output = []
        self._in_subshell(block)
        output, self._output = self._output, outer
        # Where a part is unknown, so is what the pipes and the conditions make of the rest.
        is_filtered = any(isinstance(node, Pipeline) for node in block.nodes)
        text = "".join(bounded(output))
        if is_filtered and (gap := gaps.first_gap(text)):
            return gaps.unknown(gap)
        return text.rstrip("\n")

    def _in_subshell(self, node: Node) -> Truth:
        with self._restoring_variables(), suppress(_Jump):
            return self._follow(node)
        return None

    @contextmanager
    def _restoring_variables(self) -> Iterator[None]:
        before = dict(self._variables)
        try:
            yield
        finally:
            self._variables.clear()
            self._variables.update(before)

    @property
    def _folder(self) -> str:
        return "".join(self._variables["PWD"])


@contextmanager
def _until(kind: str) -> Iterator[None]:
    """Ends a jump of this kind, and lets all others go on."""
    try:
        yield
    except _Jump as jump:
        if jump.kind != kind:
            raise


def _matches(subject: str, pattern: str) -> Truth:
    if pattern == "*":
        return True
    text, known_pattern = gaps.as_tested(subject), gaps.as_tested(pattern)
    return None if text is None or known_pattern is None else fnmatchcase(text, known_pattern)
