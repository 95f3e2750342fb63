"""Reads settings as YAML, from a file that may lie on `gs://` or from the command line, and writes them back.

This is PyYAML's safe dialect, with these changes:

- Where the caller says that a key takes text, its value is what was typed, so `1.10` and `no` stay as they are.
- Under any key, a date, `12:30` and `007` are text, and `1e-5` is a number.
- A repeated key is an error.

Nothing is interpolated, since `${oc.env:HF_TOKEN}` would copy a secret into the saved settings.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import yaml
from yaml.constructor import ConstructorError, SafeConstructor

from paceline.settings.messages import one_line
from paceline.settings.yaml_limits import MAX_CHARACTERS, PastLimit, check_limits
from policy.base.errors import PacelineError
from policy.base.storage import Mirror, is_remote

EXPONENT_NOTATION = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
"""PyYAML alone takes this for a number only if it has both a dot and a signed exponent, as in `1.0e-5`."""
BASE_8_OR_60 = re.compile(r"[-+]?0[0-9_]+|.*:.*")
"""PyYAML alone reads `010` as 8 and `12:30` as 750, which nobody who types them means."""
LONGEST_NUMBER = 100
"""A longer run of digits is text. Python refuses to print an integer of several thousand digits."""
TAG = "tag:yaml.org,2002:"

type TakesText = Callable[[tuple[str, ...]], bool]
"""Says whether a value is text, given the keys that lead to it. The items of a list have the list's keys."""


def no_text(path: tuple[str, ...]) -> bool:
    return False


def read_text(name: str) -> str:
    """Returns the text of a file of settings. It reads no more of a huge file than it takes to refuse it."""
    file = Path(os.path.expanduser(name))
    if is_remote(name):
        file = Mirror("RECIPE", name).fetch([file.name]) / file.name
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise PacelineError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise PacelineError(one_line(f"Cannot read {name}: {reason}. Check the path.")) from None
    if len(text) > MAX_CHARACTERS:
        raise PacelineError(
            f"{name} has over {MAX_CHARACTERS:,} characters, which is too many for settings. Check that it is the "
            "right file."
        )
    return text


def read_yaml(name: str, takes_text: TakesText = no_text) -> dict[str, Any]:
    """Returns the mapping that a file holds."""
    return parse_yaml(read_text(name), name, takes_text)


def parse_yaml(text: str, name: str, takes_text: TakesText) -> dict[str, Any]:
    """Returns the mapping in the text of the file `name`. Errors do not quote its lines, which may hold a token."""
    try:
        tree = _parse(text, (), takes_text)
    except PastLimit as error:
        raise PacelineError(f"{name} {error}. Simplify it.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise PacelineError(
            one_line(f"{name}{line} is not valid YAML: {error.problem}. {_advice(error, text)}")
        ) from None
    except (yaml.YAMLError, ValueError):
        raise PacelineError(f"{name} is not valid YAML. Check it for control characters.") from None
    if tree is None:
        return {}
    if isinstance(tree, list):
        raise PacelineError(f"{name} is a list. A recipe has lines such as 'steps: 20'.")
    if not isinstance(tree, dict):
        raise PacelineError(f"{name} cannot be read as settings. Write lines such as 'steps: 20', with the space.")
    return tree


def read_value(key: str, text: str, takes_text: TakesText = no_text) -> Any:
    """Returns the value that `text` spells in YAML, where it was typed for `key`."""
    try:
        return _parse(text, (key,), takes_text)
    except PastLimit as error:
        raise PacelineError(one_line(f"The value of {key} {error}. Simplify it.")) from None
    except (yaml.YAMLError, ValueError):
        raise PacelineError(
            one_line(f"The value of {key} is not valid YAML. Write [a,b], '[\"a]\"]' or '{{name: value}}'.")
        ) from None


def as_yaml(settings: dict[str, Any]) -> str:
    """Returns YAML that `read_yaml` reads back as the same values."""
    return yaml.dump(_plain_copy(settings), Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _advice(error: yaml.MarkedYAMLError, text: str) -> str:
    """Returns a sentence about the likely cause. Most often, YAML has taken a prompt's punctuation for its own."""
    problem = str(error.problem)
    if "duplicate key" in problem:
        return "Keep one of the two."
    if "another document" in problem:
        return "Remove the line '---'."
    if "escape" in problem or "hexdecimal" in problem:
        return "Put text that has backslashes in single quotes."
    if text.lstrip().startswith("```"):
        return "Remove the lines of backticks around it."
    if re.search("(?m)(^ *|:)\u00a0", text):
        return "It has no-break spaces, as text from a web page may. Replace them with plain ones."
    if re.search(r"(?m)^ *\t", text):
        return "Indent with spaces, not tabs."
    return "Check the indentation, and put text in single quotes if it has ': ' or begins with punctuation."


@dataclass(frozen=True)
class _Scalar:
    """A value without quotes that YAML takes for a number or a truth value, together with the text that was typed."""

    text: str
    value: Any

    def __str__(self) -> str:
        return self.text


# These build on libyaml, which PyYAML's wheels include. Its pure Python parser refuses tabs, even in JSON.
class _Loader(yaml.CSafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        # This comes first, because construction mixes the entries that `<<` brings in with a mapping's own.
        _refuse_repeated_keys(node)
        return super().construct_document(node)


class _Dumper(yaml.CSafeDumper):
    pass


def _construct_scalar(loader: _Loader, node: Any) -> _Scalar | str:
    text = loader.construct_scalar(node)
    if len(text) <= LONGEST_NUMBER and not BASE_8_OR_60.fullmatch(text):
        # PyYAML's patterns let through some texts that its constructors then fail on, such as `0x_`.
        with suppress(ValueError, LookupError):
            return _Scalar(text, SafeConstructor.yaml_constructors[node.tag](loader, node))
    return text


def _construct_path(loader: _Loader, _class_name: str, node: yaml.SequenceNode) -> str:
    """Reads a path as `yaml.dump` writes it, which is how a script may have saved its config."""
    return str(Path(*map(str, loader.construct_sequence(node))))


_Loader.add_implicit_resolver(f"{TAG}float", EXPONENT_NOTATION, list("-+0123456789"))
for _kind in ("bool", "int", "float"):
    _Loader.add_constructor(TAG + _kind, _construct_scalar)
# The last two are what YAML makes of a lone `=` and a lone `<<`.
for _kind in ("timestamp", "value", "merge"):
    _Loader.add_constructor(TAG + _kind, SafeConstructor.yaml_constructors[f"{TAG}str"])
# A run stores its settings as JSON, which has neither.
for _kind in ("binary", "set"):
    _Loader.add_constructor(TAG + _kind, SafeConstructor.yaml_constructors[None])
_Loader.add_multi_constructor(f"{TAG}python/object/apply:pathlib.", _construct_path)
# The dumper then quotes a string such as "1e5", which would otherwise come back as a number.
_Dumper.add_implicit_resolver(f"{TAG}float", EXPONENT_NOTATION, list("-+0123456789"))


def _parse(text: str, path: tuple[str, ...], takes_text: TakesText) -> Any:
    check_limits(text)
    return _choose_types(yaml.load(text, _Loader), path, takes_text)


def _choose_types(value: Any, path: tuple[str, ...], takes_text: TakesText) -> Any:
    """Returns a copy in which each `_Scalar` has become its text or its value. `path` has the keys above it.

    An alias gives two keys the same object. In the copy they differ, so an override of one leaves the other alone.
    """
    if isinstance(value, _Scalar):
        return value.text if takes_text(path) else value.value
    if isinstance(value, list | tuple):
        return [_choose_types(inner, path, takes_text) for inner in value]
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, inner in value.items():
        scalar = key if isinstance(key, _Scalar) else _Scalar(str(key), key)
        # The outermost keys name settings, so they are text. Deeper ones may be a user's own numbers.
        is_text = not path or takes_text(path)
        copy[scalar.text if is_text else scalar.value] = _choose_types(inner, (*path, scalar.text), takes_text)
    return copy


def _refuse_repeated_keys(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag == f"{TAG}str":
                if key.value in seen:
                    raise ConstructorError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
                seen.add(key.value)
            _refuse_repeated_keys(value)


def _plain_copy(value: Any) -> Any:
    """Returns a copy made of YAML's own types, in which no list or mapping appears twice and so becomes an alias."""
    if isinstance(value, dict):
        return {key: _plain_copy(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(inner) for inner in value]
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Enum):
        return value.name
    return value
