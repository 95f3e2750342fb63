"""Parses as much of Bash as launch scripts use. Anything else is an error that names its line."""

import re
from bisect import bisect_left

from paceline.importers.shell.syntax import (
    Arithmetic,
    Assignment,
    Block,
    Case,
    Chain,
    Command,
    For,
    Function,
    If,
    Node,
    Part,
    Pipeline,
    Substitution,
    Text,
    Variable,
    While,
    Word,
)
from policy.base.errors import PacelineError

NAME = r"[A-Za-z_][A-Za-z_0-9]*"
END_OF_WORD = r"(?=[\s;&|()<>]|\Z)"
BLANKS = r"(?:[ \t]|\\\n)*+(?:#[^\n]*)?"
END_OF_BLOCK = rf"(?:then|elif|else|fi|do|done|esac|\}}){END_OF_WORD}|;;|\)|\Z"
REDIRECTION = r"(?:\d*|&)(?:<<<|>>|[<>]&|>\||[<>])"
IN_BRACES = r"\$\{([#!](?!\}))?([\w.]+|[@*#?$!])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|[:^,@]+)?"
"""Matches `${`, and then any prefix, the variable's name, any index and any operator."""
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
"""The arguments of these commands are assignments."""
SEPARATORS = " \t\n;&|()<>"
ALL_ARGUMENTS: Word = (Variable("@", is_quoted=True),)


def parse(text: str, name: str) -> Block:
    """Parses the text of the script `name`."""
    # A script may have been saved on Windows, or pasted from a page with blanks after its backslashes.
    text = text.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ").replace("\0", "")
    parser = _Parser(re.sub(r"\\[ \t]++\n", "\\\\\n", text), name)
    script = parser.block()
    parser.expect(r"\Z", "a command")
    return script


class _Parser:
    """Each method reads one construct from the present position, and moves past it."""

    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._position = 0
        self._line_ends = [found.start() for found in re.finditer("\n", text)]
        self._open_documents: list[str] = []
        """The words that end the here-documents which begin after the present line."""

    def block(self) -> Block:
        nodes = []
        self._skip_lines()
        while not self._sees(END_OF_BLOCK):
            nodes.append(self._chain())
            self._take(r";(?!;)|&")
            self._skip_lines()
        return Block(tuple(nodes))

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise self._error(what)

    def _chain(self) -> Node:
        node = self._pipeline()
        while operator := self._take(r"&&|\|\|"):
            self._skip_lines()
            node = Chain(node, operator[0], self._pipeline())
        return node

    def _pipeline(self) -> Node:
        is_negated = self._take_keyword("!")
        nodes = [self._command()]
        while self._take(r"\|(?!\|)&?"):
            self._skip_lines()
            nodes.append(self._command())
        return Pipeline(tuple(nodes), is_negated) if is_negated or len(nodes) > 1 else nodes[0]

    def _command(self) -> Node:
        node = self._compound_command()
        if node is None:
            return self._simple_command()
        while self._skip_redirection():
            pass
        return node

    def _compound_command(self) -> Node | None:
        if self._take_keyword("if"):
            return self._if()
        if self._take_keyword("case"):
            return self._case()
        if self._take_keyword("for"):
            return self._for()
        if self._take_keyword("while"):
            return While(self.block(), self._loop_body())
        if self._take_keyword("until"):
            return While(Pipeline((self.block(),), is_negated=True), self._loop_body())
        if self._take_keyword(r"\{"):
            return self._block_until(r"\}", "}")
        if self._take_keyword(r"\[\["):
            return self._test()
        if self._take(r"\(\("):
            return Command(self._line, (), ((Text("let", False),), self._arithmetic()))
        if self._take(r"\("):
            return Block(self._block_until(r"\)", ")").nodes, is_subshell=True)
        if found := self._take(r"function[ \t]+([\w-]+)(?:[ \t]*\(\))?|([\w-]+)[ \t]*\(\)"):
            self._skip_lines()
            return Function(found[1] or found[2], self._command())
        return None

    def _if(self) -> If:
        condition = self._block_until("then", "then")
        then = self.block()
        if self._take_keyword("elif"):
            return If(condition, then, self._if())
        otherwise = self.block() if self._take_keyword("else") else None
        self.expect("fi", "fi")
        return If(condition, then, otherwise)

    def _case(self) -> Case:
        subject = self._word()
        self._skip_lines()
        self.expect("in", "in")
        self._skip_lines()
        branches = []
        while not self._take_keyword("esac"):
            self._take(r"\(")
            patterns = [self._word()]
            while self._take(r"\|"):
                patterns.append(self._word())
            self.expect(r"\)", ")")
            branches.append((tuple(patterns), self.block()))
            self._take(";;")
            self._skip_lines()
        return Case(subject, tuple(branches))

    def _for(self) -> Node:
        if self._take(r"\(\("):
            counting = Command(self._line, (), ((Text("let", False),), self._arithmetic()))
            return While(counting, self._loop_body())
        name = self.expect(NAME, "a variable's name")[0]
        values = [ALL_ARGUMENTS]
        if self._take_keyword("in"):
            values = []
            while not self._sees(r"[;\n]"):
                values.append(self._word())
        return For(name, tuple(values), self._loop_body())

    def _loop_body(self) -> Block:
        self._take(";")
        self._skip_lines()
        self.expect("do", "do")
        return self._block_until("done", "done")

    def _block_until(self, pattern: str, what: str) -> Block:
        block = self.block()
        self.expect(pattern, what)
        return block

    def _test(self) -> Command:
        """Reads the rest of `[[ ... ]]`, in which `&&` and brackets are ordinary words."""
        line = self._line
        words: list[Word] = [(Text("[[", False),)]
        while not self._take_keyword(r"\]\]"):
            operator = self._take(r"&&|\|\||[()<>|]")
            words.append((Text(operator[0], False),) if operator else self._word())
            self._skip_lines()
        return Command(line, (), tuple(words))

    def _simple_command(self) -> Command:
        line = self._line
        assignments: list[Assignment] = []
        words: list[Word] = []
        while True:
            if self._skip_redirection():
                continue
            if (assignments or words) and self._sees(r"[\n;&|)]|\Z"):
                return Command(line, tuple(assignments), tuple(words))
            declares = not words or any(words[0] == (Text(name, False),) for name in DECLARATIONS)
            if declares and (found := self._take(rf"({NAME})(\+?)=")):
                assignments.append(self._assignment(found[1], appends=bool(found[2])))
            else:
                words.append(self._word())

    def _assignment(self, name: str, appends: bool) -> Assignment:
        if not self._match(r"\("):
            return Assignment(name, (self._parts(SEPARATORS, is_quoted=False),), is_array=False, appends=appends)
        values = []
        self._skip_lines()
        while not self._take(r"\)"):
            values.append(self._word())
            self._skip_lines()
        return Assignment(name, tuple(values), is_array=True, appends=appends)

    def _skip_redirection(self) -> bool:
        if found := self._take(r"""<<-?[ \t]*['"\\]?(\w+)['"]?"""):
            self._open_documents.append(found[1])
            return True
        if self._take(r"[<>]\("):
            self._block_until(r"\)", ")")
            return True
        if self._take(REDIRECTION):
            if not self._sees(r"[<>]\("):
                self._word()
            return True
        return False

    def _word(self) -> Word:
        self._match(BLANKS)
        if word := self._parts(SEPARATORS, is_quoted=False):
            return word
        raise self._error("a word")

    def _parts(self, ends: str, is_quoted: bool) -> Word:
        """Reads up to one of the characters in `ends` that is not itself quoted."""
        parts: list[Part] = []
        while self._position < len(self._text) and self._text[self._position] not in ends:
            if self._match(r"\\\n"):
                continue
            if self._match('"'):
                parts += [*self._parts('"', is_quoted=True)] or [Text("", True)]
                self._close('"')
            elif not is_quoted and self._match("'"):
                parts.append(Text(self._raw_until("'"), True))
            elif found := self._match(r'\\([$`"\\])' if is_quoted else r"\\(.)"):
                parts.append(Text(found[1], True))
            elif expansion := self._expansion(is_quoted):
                parts.append(expansion)
            elif found := self._match(rf"""(?s).[^"'\\$`{re.escape(ends)}]*"""):
                parts.append(Text(found[0], is_quoted))
        return tuple(parts)

    def _expansion(self, is_quoted: bool) -> Part | None:
        if self._match(r"\$\(\("):
            return Arithmetic(self._arithmetic())
        if self._match(r"\$\("):
            return Substitution(self._block_until(r"\)", ")"), is_quoted)
        if self._match("`"):
            return Substitution(parse(self._raw_until("`"), self._name), is_quoted)
        if not is_quoted and self._match(r"\$'"):
            escaped = self._raw_until("'").encode("ascii", "backslashreplace")
            return Text(escaped.decode("unicode_escape", "replace").replace("\0", ""), True)
        if found := self._match(rf"\$({NAME}|[\d@*#?$!])"):
            return Variable(found[1], is_quoted)
        if found := self._match(IN_BRACES):
            operator = {"#": "length", "!": "indirect"}.get(found[1], found[4] or "")
            operand = self._parts("}", is_quoted)
            self._close("}")
            return Variable(found[2], is_quoted, found[3], operator, operand)
        return None

    def _arithmetic(self) -> Word:
        """Reads up to the `))` that closes an expression."""
        parts: list[Part] = []
        depth = 0
        while True:
            parts += self._parts("()", is_quoted=True)
            if depth == 0 and self._match(r"\)\)"):
                return tuple(parts)
            bracket = self.expect(r"[()]", "))")[0]
            depth += 1 if bracket == "(" else -1
            parts.append(Text(bracket, True))

    def _raw_until(self, mark: str) -> str:
        found = self._match(f"([^{mark}]*){mark}")
        if not found:
            raise self._error(f"a closing {mark}")
        return found[1]

    def _close(self, mark: str) -> None:
        if not self._match(re.escape(mark)):
            raise self._error(f"a closing {mark}")

    def _skip_lines(self) -> None:
        while self._take("\n"):
            for end in self._open_documents:
                self._match(rf"(?sm).*?(?:^\t*{end}$|\Z)\n?")
            self._open_documents.clear()

    def _take_keyword(self, pattern: str) -> bool:
        return bool(self._take(pattern + END_OF_WORD))

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Does what `_match` does, after any blanks and any comment."""
        self._match(BLANKS)
        return self._match(pattern)

    def _sees(self, pattern: str) -> bool:
        return bool(self._take(f"(?={pattern})"))

    def _match(self, pattern: str) -> re.Match[str] | None:
        """Moves past the pattern, if the text has it at the present position."""
        found = re.compile(pattern).match(self._text, self._position)
        if found:
            self._position = found.end()
        return found

    @property
    def _line(self) -> int:
        return bisect_left(self._line_ends, self._position) + 1

    def _error(self, expected: str) -> PacelineError:
        # The line is not quoted, since it may hold a token.
        return PacelineError(
            f"{self._name}, line {self._line}, cannot be read as Bash: {expected} is missing. Check its quotes and "
            "brackets, or give only the command that `bash -x` prints for the script."
        )
